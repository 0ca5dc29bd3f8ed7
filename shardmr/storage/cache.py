"""The cache of a host, shared safely among its processes: copies of remote shards, and what was learned of shards."""

import fcntl
import functools
import hashlib
import logging
import math
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from shardmr.storage.backends.base import Stat
from shardmr.storage.backends.errors import storage_error
from shardmr.storage.location import Location

_ENTRY = re.compile(r"[0-9a-f]{40}\.(shard|part)")
_NOTE = re.compile(r"[0-9a-f]{16,40}\.(json|columns|sqlite)")
_QUIET_SECONDS = 5
_DAY = 24 * 3600
UNUSED_DAYS = 30


@contextmanager
def locked(path: str, wait: bool = True, waiting_for: str | None = None) -> Iterator[None]:
    """Hold a lock among this host's processes and threads. The system releases it if the holder dies."""
    with open(path, "a") as file:
        notice = threading.Timer(_QUIET_SECONDS, logging.getLogger("shardmr").warning, ["Waiting for %s.", waiting_for])
        if waiting_for:
            notice.start()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        finally:
            notice.cancel()
        yield


@contextmanager
def making(file: Location) -> Iterator[None]:
    """Keeps the other ranks of a host from making the same small file. A cache that cannot be written is no error."""
    with ExitStack() as stack:
        with suppress(OSError):
            os.makedirs(file.parent.url, exist_ok=True)
            stack.enter_context(locked(f"{file.parent.url}/{file.name[:3]}.lock"))
        yield


def kind_folder(kind: str, root: str | None = None) -> Location:
    """Where the cache keeps one kind of small file, such as indexes. Those that have long gone unused are removed."""
    folder = (
        Location.of(root or os.environ.get("SHARDMR_CACHE") or _default_root(os.environ.get("XDG_CACHE_HOME"))) / kind
    )
    _prune(folder.url)
    return folder


@functools.cache
def _default_root(caches: str | None) -> str:
    """It is private, since columns hold values of the data."""
    root = os.path.expanduser(f"{caches or '~/.cache'}/shardmr")
    with suppress(OSError):
        os.makedirs(root, 0o700)
    return root


def mark_used(path: str) -> None:
    with suppress(OSError):
        if os.stat(path).st_mtime < time.time() - _DAY:
            os.utime(path)


@functools.cache
def _prune(folder: str) -> None:
    """One process a day does it."""
    stamp, now = os.path.join(folder, "pruned"), time.time()
    with suppress(OSError):
        if not os.path.exists(stamp) or os.stat(stamp).st_mtime < now - _DAY:
            open(stamp, "w").close()
            for entry in os.scandir(folder):
                with suppress(FileNotFoundError):
                    if _NOTE.fullmatch(entry.name) and entry.stat().st_mtime < now - UNUSED_DAYS * _DAY:
                        os.unlink(entry.path)


def note_file(shard: Location, path: str) -> None:
    """Remember that a file in some cache of this host has data of a shard, so that `remove` can find it."""
    with suppress(OSError):
        os.makedirs(os.path.dirname(notes := _notes_on(shard)), exist_ok=True)
        with open(notes, "ab+") as file:
            file.seek(0)
            if (line := os.fsencode(path) + b"\n") not in file:
                file.write(line)


def forget_all_of(shard: Location) -> None:
    """Remove the files that were noted for any version of a shard."""
    with suppress(FileNotFoundError), open(notes := _notes_on(shard), "rb") as file:
        for path in map(os.fsdecode, file.read().splitlines()):
            if _ENTRY.fullmatch(name := os.path.basename(path)) or _NOTE.fullmatch(name):
                Location(path).remove()
        os.unlink(notes)


def _notes_on(shard: Location) -> str:
    return (kind_folder("files") / cache_key(shard, Stat())).url


def cache_key(shard: Location, stat: Stat) -> str:
    """Stands for a full URL, the server behind it and a version, and reveals none of them."""
    options = {**shard.options, **shard.options.get("client_kwargs", {})}
    server = options.get("endpoint_url") or options.get("base_url") or options.get("host")
    return hashlib.sha256(repr((shard.url, server, stat.size, stat.version)).encode()).hexdigest()[:40]


@dataclass(frozen=True)
class ShardCache:
    """Whole shards in a folder, `limit` bytes at most, downloads under way included. The least recently used go.

    But no shard makes room for another of its own dataset: a pass over more than fits would then never find one.
    """

    folder: str
    limit: float
    since: float = math.inf
    """Copies that were used from then on stay. It is in nanoseconds, by the folder's own clock."""

    def keeping(self, shards: Iterable[tuple[Location, Stat]]) -> "ShardCache":
        """The cache for a dataset with these shards. Their copies count as used now."""
        with suppress(OSError):
            os.makedirs(self.folder, exist_ok=True)
            (stamp := Path(self.folder, "room.lock")).touch()
            since, names = stamp.stat().st_mtime_ns, set(os.listdir(self.folder))
            for name in names.intersection(f"{cache_key(*shard)}.shard" for shard in shards if shard[1].size):
                with suppress(FileNotFoundError):
                    os.utime(os.path.join(self.folder, name))
            return replace(self, since=since)
        return self

    def open(self, shard: Location, stat: Stat) -> BinaryIO | None:
        """The cached copy, fetched if need be, or None if it does not fit. An open file outlives its eviction."""
        if not stat.size or stat.size > self.limit:
            return None
        stem = os.path.join(self.folder, cache_key(shard, stat))
        try:
            os.makedirs(self.folder, exist_ok=True)
            with locked(self._lock_of(stem)):
                with suppress(FileNotFoundError):
                    os.utime(stem + ".shard")
                    if os.path.getsize(stem + ".shard") == stat.size:
                        return open(stem + ".shard", "rb", buffering=0)
                return self._fetch(shard, stat, stem)
        except OSError as error:
            raise storage_error(error, "use the cache in", self.folder, {}) from None

    def forget(self, shard: Location, stat: Stat) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, cache_key(shard, stat) + ".shard"))

    def _fetch(self, shard: Location, stat: Stat, stem: str) -> BinaryIO | None:
        part = stem + ".part"
        note_file(shard, stem + ".shard")
        try:
            with locked(os.path.join(self.folder, "room.lock")):
                with suppress(FileNotFoundError):
                    os.unlink(part)
                if not self._make_room(stat.size or 0):
                    return None
                with open(part, "wb") as file:
                    file.truncate(stat.size)  # so that others count it in full
            with open(part, "r+b") as file:
                for chunk in shard.chunks(stat=stat):
                    file.write(chunk)
                if file.tell() != stat.size:
                    return None
                file.flush()
                os.fsync(file.fileno())
            copy = open(part, "rb", buffering=0)  # noqa: SIM115 - the caller closes it
            with locked(os.path.join(self.folder, "room.lock")):
                os.replace(part, stem + ".shard")
            return copy
        finally:
            with suppress(FileNotFoundError):
                os.unlink(part)

    def _make_room(self, size: int) -> bool:
        entries = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name):
                    entries.append(
                        (entry.name.endswith(".shard"), entry.stat().st_mtime_ns, entry.stat().st_size, entry.path)
                    )
        excess = sum(entry[2] for entry in entries) + size - self.limit
        for is_whole, used, length, path in sorted(entries):
            with suppress(BlockingIOError, FileNotFoundError):
                if not is_whole:
                    with locked(self._lock_of(path), wait=False):  # if it is free, the downloader has died
                        os.unlink(path)
                    excess -= length
                elif excess > 0 and used < self.since:
                    os.unlink(path)
                    excess -= length
        return excess <= 0

    def _lock_of(self, path: str) -> str:
        # Locks are shared by key prefix, so that their number is bounded and none has to be removed.
        return os.path.join(self.folder, os.path.basename(path)[:3] + ".lock")
