"""The other side of a join, in an SQLite file on this host, so that any process finds a row by its key with little memory."""

import functools
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import quote

from shardmr.common import cleanup
from shardmr.common.errors import JobError, StorageError
from shardmr.formats.names import is_meta, text
from shardmr.monitor.progress import say
from shardmr.ops import keys
from shardmr.ops.exchange_ops import Join
from shardmr.ops.fingerprint import digest, has_user_code
from shardmr.ops.spool import freeze, thaw
from shardmr.run.loops.iterate import iterate
from shardmr.run.views.tables import version_of
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.numbered_keys import check_same_rows
from shardmr.storage.backends.base import temporary_name
from shardmr.storage.cache import kind_folder, locked, mark_used, note_file
from shardmr.storage.removals import may_be_row_number
from shardmr.storage.run_folders import RunFolder

FORMAT = 1
_MANY_ROWS = 500_000
_MOST_SENT_BYTES = 32 * 2**20


class SideData:
    """Each host makes the file once. It lasts until the data changes, or if the user's code makes the rows, for one run."""

    def __init__(self, join: Exchanged) -> None:
        assert isinstance(join.order, Join)
        self._order, self._label = join.order, str(join.branches[1])
        self._join: Exchanged | None = join
        self._side: Pipeline | None = join.branches[1]
        self._path, self._run, self._thread = "", RunFolder(), threading.local()

    def __getstate__(self) -> dict[str, Any]:
        """A large table in memory is not copied to every worker. Those on this host need only the file."""
        self.prepare()
        parts = self._side.source.parts() if self._side and not self._side.source.branches else ()
        is_large = sum(part.nbytes() for part in parts if not part.locations()) > _MOST_SENT_BYTES
        return {**vars(self), "_join": None, "_thread": None, "_side": None if is_large else self._side}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=threading.local())

    @functools.cached_property
    def content_version(self) -> str:
        """Stands for it in a hash."""
        return self._version() or os.urandom(8).hex()

    def _version(self) -> str | None:
        side, key = self._side, self._order.other_key
        if not side or side.source.branches or not side.source.can_reread():
            return None
        return digest((FORMAT, version_of(side), key, type(key).__name__, self._order.how == "anti"))

    def prepare(self) -> None:
        if os.path.exists(self._path):
            return
        if self._side is None or (self._path and self._version() not in (None, self.content_version)):
            why = "has changed since the join began" if self._side else "is too large to send to another host"
            raise JobError(f"{self._label} {why}. Store it where every worker can read it, and start again.")
        is_lasting = not (
            callable(self._order.other_key) or any(map(has_user_code, self._side.ops)) or self._side.source.branches
        )
        folder = kind_folder("joins").url if is_lasting and self._side.source.can_reread() else None
        if folder is None or not _can_write(folder):
            folder = self._run.path(self.content_version)
        with locked(f"{folder}/{self.content_version}.lock", waiting_for=f"another process to index {self._label}"):
            if not os.path.exists(path := f"{folder}/{self.content_version}.sqlite"):
                self._make(path, self._side)
        mark_used(path)
        if self._join and self._join.matches_by_key() and not self._join.branches[0].source.branches:
            with closing(_opened(path)) as database:
                first = database.execute("SELECT key FROM rows WHERE rowid = 1").fetchone()
            if first and may_be_row_number(text(first[0])):
                check_same_rows(self._join.branches[0].source.parts(), self._side.source.parts(), "join")
        self._path = path

    def __len__(self) -> int:
        self.prepare()
        with closing(_opened(self._path)) as database:
            return database.execute("SELECT max(rowid) FROM rows").fetchone()[0] or 0

    def find(self, key: Any) -> Mapping[str, Any] | None:
        if getattr(self._thread, "process", None) != os.getpid():
            self.prepare()
            self._thread.process, self._thread.cursor = os.getpid(), _opened(self._path).cursor()
        row = self._thread.cursor.execute("SELECT fields FROM rows WHERE key = ?", (_stored(key),)).fetchone()
        return row and thaw(row[0])

    def _make(self, path: str, side: Pipeline) -> None:
        folder, name = os.path.split(path)
        cleanup.remove_at_exit(temporary := f"{folder}/{temporary_name(name)}")
        for location in (
            () if side.source.branches else (own for part in side.source.parts() for own in part.locations())
        ):
            note_file(location, path)
        try:
            with closing(sqlite3.connect(temporary)) as database:
                database.executescript(
                    "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32000; CREATE TABLE rows (key, fields)"
                )
                database.executemany("INSERT INTO rows VALUES (?, ?)", self._rows(side))
                database.executescript("CREATE INDEX by_key ON rows (key)")
                twice = database.execute("SELECT key FROM rows GROUP BY key HAVING count(*) > 1 LIMIT 1").fetchone()
            if twice and self._order.how != "anti":
                raise self._order.twice_error(text(twice[0]), self._label)
            os.replace(temporary, path)
        except sqlite3.Error as error:
            raise StorageError(
                f"Cannot index {self._label} in {folder}: {error}. Name a roomier folder in SHARDMR_CACHE."
            ) from None
        finally:
            if os.path.exists(temporary):
                os.unlink(temporary)

    def _rows(self, side: Pipeline) -> Iterator[tuple[bytes, bytes]]:
        is_field, key_of = functools.cache(lambda name: not is_meta(name)), self._order.key_of
        for number, row in enumerate(iterate(side)):
            if number == _MANY_ROWS:
                say(f"Indexing {self._label} by key, once for this host.")
            yield _stored(key_of(row, 1)), freeze({name: row[name] for name in row if is_field(name)})


def _stored(key: Any) -> bytes:
    return key if type(key) is bytes else keys.identity(key)


def _opened(path: str) -> sqlite3.Connection:
    return sqlite3.connect(f"file:{quote(path)}?immutable=1", uri=True)


def _can_write(folder: str) -> bool:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK) and os.stat(folder).st_uid == os.getuid()  # the rows are pickles
