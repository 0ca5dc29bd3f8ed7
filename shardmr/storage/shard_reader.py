"""Read one stored shard, in the cheapest way that gives exactly its samples."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

from shardmr.common.errors import DisorderError, ShardError, ShardmrError, TruncatedError, changed_error
from shardmr.common.threads import read_ahead
from shardmr.formats import compression
from shardmr.formats.compression import ChunkReader
from shardmr.formats.tar.grouping import MemberTable, Sample, stream_samples
from shardmr.formats.tar.reader import Scanner
from shardmr.formats.tar_headers import BLOCK
from shardmr.storage.backends.base import CHUNK, Stat
from shardmr.storage.backends.errors import storage_error
from shardmr.storage.backends.local import change_check
from shardmr.storage.cache import ShardCache
from shardmr.storage.commits import Commit, confirm_commit, load_commit, load_record
from shardmr.storage.copies import is_as_recorded
from shardmr.storage.follow import Producer
from shardmr.storage.location import Location


@dataclass
class ReadContext:
    """What a reader has seen besides samples."""

    consumed: int = 0
    """How much of the input has been read, in bytes for a shard."""
    skipped: int = 0
    added: int = 0
    filtered: int = 0
    unmatched: int = 0
    unmatched_other: int = 0
    tallies: Counter[str] = field(default_factory=Counter)
    check: Callable[[], None] = lambda: None
    """Called while waiting for the store. It may raise, to stop."""
    watch: Callable[[bytes], None] = lambda chunk: None
    """Gets the stored bytes of a shard that is streamed."""
    set_aside: Callable[[dict[str, Any], ShardmrError], None] | None = None

    def reject(self, sample: dict[str, Any], error: ShardmrError) -> None:
        """For a source that cannot make a sample of its input. A job may count it as failed; otherwise this raises.

        `sample` has a `__key__`, a `__url__`, and the input as it was, for the quarantine.
        """
        if self.set_aside is None:
            raise error
        self.set_aside(sample, error)


@dataclass(slots=True)
class StoredShard:
    location: Location
    stat: Stat = Stat()  # noqa: RUF009 - immutable
    cache: ShardCache | None = None
    producer: Producer | None = None
    """Set while a job has yet to commit the shard."""
    indexes: Location | bool = True
    """Where shared indexes are: in this folder, beside the shard, or nowhere."""
    claim: Any = None
    """The `Claim` that a loader has taken its count from."""
    is_turned_away: bool = False
    """Whether the cache has had no room for it."""

    @property
    def has_version(self) -> bool:
        return not (self.is_once or self.stat.size is None or self.stat.version is None)

    def can_seek(self) -> bool:
        """A server without Range support needs a cached copy, which this fetches."""
        if self.stat.ranges:
            return True
        with self.cached() or nullcontext() as copy:
            return copy is not None

    @property
    def is_once(self) -> bool:
        """Whether the shard can be read only once: a pipe, named or not."""
        return self.location.is_stream or (self.location.is_local and not self.stat.ranges)

    @property
    def lacks_version(self) -> bool:
        """Whether only its content can show a change: a command's output, or a file of a server that tells nothing."""
        is_silent = self.stat.version is None and not (self.is_once or self.producer)
        return is_silent or self.location.url.startswith("pipe:")

    def wait(self, check: Callable[[], None] = lambda: None) -> None:
        """Return once the shard is there."""
        if producer := self.producer:
            producer.wait_for(self.location, check)
            self.stat, self.producer = self.location.stat(), None

    def record(self) -> tuple[Commit, list[int]] | None:
        """The shard's record, if it has one that describes it. To know that, a copy may have to be read."""
        record = None if self.is_once else load_record(self.location)
        return record if record and is_as_recorded(self.location, self.stat, record[0]) else None

    def is_known_in_order(self) -> bool:
        """Whether a job wrote it, so that each sample's members are together. A local copy is not read to prove that."""
        if not self.location.is_local:
            return self.record() is not None
        return (commit := load_commit(self.location)) is not None and commit.describes(self.stat)

    def is_unchanged(self, digest: str) -> bool:
        """Whether the file is as it was found, or was only written again with the content that `digest` names."""
        stat = self.location.stat()
        if (stat.size, stat.version) == (self.stat.size, self.stat.version):
            return True
        commit = load_commit(self.location)
        return commit is not None and commit.digest == digest and confirm_commit(self.location, commit) is not None

    def check_version(self) -> None:
        """Before a result is recorded as made from this version. In other stores, each reply has been checked."""
        if self.location.is_local and not self.is_once and self.location.stat() != self.stat:
            raise changed_error(self.location.label)

    def samples(self, context: ReadContext | None = None) -> Generator[Sample, None, None]:
        """The shard's samples, whole, whatever the order of its members."""
        context = context or ReadContext()
        self.wait(context.check)
        if self.is_once or self.is_known_in_order():
            return self.stream(context)
        return self.regrouped(context)

    def keys(self, context: ReadContext) -> list[str]:
        """The samples' keys. Of a local plain tar, only the headers are read."""
        if not self.location.is_local:
            return [sample["__key__"] for sample in self.samples(context)]
        with self.table(context) as (table, _, _):
            return table.keys()

    def stream(self, context: ReadContext) -> Generator[Sample, None, None]:
        """The samples in one pass. Some may be incomplete if a `DisorderError` follows."""
        with self._forgetting_damage(), self.chunks(context) as chunks:
            kind, stored = compression.sniff(chunks)
            label = self.location.label
            scanner = Scanner(ChunkReader(compression.decompress(stored, kind, label)).read, label)
            yield from stream_samples(scanner, label, once=self.is_once)
            context.skipped += scanner.skipped

    @contextmanager
    def chunks(self, context: ReadContext) -> Iterator[Iterator[bytes]]:
        """The stored bytes. A remote store is read ahead, to hide its latency."""

        def counted(chunks: Iterable[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                context.consumed += len(chunk)
                context.watch(chunk)
                yield chunk

        if copy := self.cached():
            with copy:
                yield counted(iter(partial(copy.read, CHUNK), b""))
            return
        chunks = self.location.chunks(stat=self.stat)
        if self.location.chunks_ahead and not self.location.is_local and not self.location.is_stream:
            chunks = read_ahead(chunks, self.location.chunks_ahead, context.check)
        with closing(chunks):
            yield counted(chunks)

    @contextmanager
    def table(self, context: ReadContext) -> Iterator[tuple[MemberTable, BinaryIO, bool]]:
        """The shard's table, a plain local file that it refers to, and whether the shard itself is plain."""
        label = self.location.label
        with self._forgetting_damage(), ExitStack() as stack:
            file = self.cached() or self._open_local()
            if file:
                stack.enter_context(file)
            is_plain = file is not None and compression.by_content(os.pread(file.fileno(), BLOCK, 0)) is None
            cut = None
            if file is None or not is_plain:
                file = stack.enter_context(tempfile.TemporaryFile(prefix="shardmr-"))
                is_plain, cut = self._unpack(file, context)
            size = os.fstat(file.fileno()).st_size

            def skip(count: int) -> int:
                start = file.tell()
                return file.seek(min(start + count, size)) - start

            check = self._change_check(file)
            table = MemberTable(Scanner(file.read, label, skip=skip))
            check()
            table.error = cut or table.error
            context.skipped += table.skipped
            yield table, file, is_plain

    def cached(self) -> BinaryIO | None:
        if not self.cache or self.is_once or self.is_turned_away:
            return None
        copy = self.cache.open(self.location, self.stat)
        self.is_turned_away = copy is None
        return copy

    def regrouped(self, context: ReadContext | None = None) -> Generator[Sample, None, None]:
        """The samples by way of the table. A stream is saved to a temporary file first."""
        with self.table(context or ReadContext()) as (table, file, _):
            check = self._change_check(file)

            def read(size: int, offset: int) -> bytes:
                data = os.pread(file.fileno(), size, offset)
                check()
                return data

            try:
                yield from table.samples(read, self.location.label)
            except OSError as error:
                raise storage_error(error, "read", self.location.label, {}) from None

    def _open_local(self) -> BinaryIO | None:
        try:
            return open(self.location.url, "rb", buffering=0) if self.location.is_local and not self.is_once else None
        except OSError as error:
            raise storage_error(error, "read", self.location.label, {}) from None

    def _change_check(self, file: BinaryIO) -> Callable[[], None]:
        """A cached copy never changes, but each use of it sets its time."""
        return (lambda: None) if self.cache else change_check(file.fileno(), self.location.label)

    def _unpack(self, file: BinaryIO, context: ReadContext) -> tuple[bool, TruncatedError | None]:
        cut = None
        with self.chunks(context) as chunks:
            kind, stored = compression.sniff(chunks)
            try:
                try:
                    for piece in compression.decompress(stored, kind, self.location.label):
                        file.write(piece)
                        context.check()
                except TruncatedError as error:
                    cut = error
                file.seek(0)
            except OSError as error:
                where = f"{self.location} in {tempfile.gettempdir()} (set TMPDIR to use another folder)"
                raise storage_error(error, "unpack", where, {}) from None
        return kind is None, cut

    @contextmanager
    def _forgetting_damage(self) -> Iterator[None]:
        try:
            yield
        except ShardError as error:
            if self.cache and not isinstance(error, DisorderError):
                self.cache.forget(self.location, self.stat)
            raise
