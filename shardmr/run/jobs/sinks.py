"""The format of a job's outputs. A sink names them, encodes samples, writes a file, and reads one back to verify it."""

import io
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import xxhash

from shardmr.common.errors import SampleError, ShardError
from shardmr.formats import compression
from shardmr.formats.tar.writer import Archive, format_digest, pack
from shardmr.ops.base import Op
from shardmr.ops.columns import ColumnSpec, EvaluateColumns, ReadPath, checked_name
from shardmr.ops.task_ends import EncodeForTar
from shardmr.processes.pickling import Pickled
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Part, Samples
from shardmr.sources.table_formats.table_file import Dialect
from shardmr.sources.tables import TablePart
from shardmr.storage.columns import WRITTEN, ColumnFiles, StoredColumns
from shardmr.storage.commits import Commit
from shardmr.storage.location import Location, PendingFile
from shardmr.storage.shard_reader import ReadContext, StoredShard

_WRITE_BYTES = 2**20


class Written(NamedTuple):
    """What a commit record says of a file."""

    size: int
    digest: str
    blocks: list[int]
    """Each sample's length in blocks of 512 bytes, if the format lets a loader seek by that."""


class HashedFile(io.RawIOBase):
    """Counts and hashes what goes into a file."""

    def __init__(self, file: PendingFile) -> None:
        self._file, self._state, self._size = file, xxhash.xxh3_128(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data := bytes(data))
        self._state.update(data)
        self._size += len(data)
        return len(data)

    def written(self) -> Written:
        return Written(self._size, format_digest(self._state), [])


class Sink:
    suffix: ClassVar[str]

    def is_file(self, name: str) -> bool:
        """Whether a name given as `out` is one file of this format, and not a folder."""
        return name.lower().endswith(self.suffix)

    def companions(self, output: Location, samples: int) -> dict[Location, int]:
        """The files that belong to an output with so many samples, with their sizes."""
        return {}

    def encoder(self) -> Op:
        """The job's last op. It runs in the pool, so only its results come back to the task."""
        raise NotImplementedError

    def write(self, encoded: Iterable[Any], file: PendingFile, part: Part, spent: Callable[..., None]) -> Written:
        """Write the encoder's results, and report the time of each write as `spent(since, items=count)`."""
        raise NotImplementedError

    def read_back(self, shard: StoredShard, context: ReadContext, is_ours: bool) -> Samples:
        """A file's samples, with its structure verified. If it `is_ours`, all its bytes go to `context.watch`."""
        raise NotImplementedError

    def reread(self, shard: StoredShard, commit: Commit, check: Callable[[], None]) -> Iterator[Any]:
        """A file's samples as the encoder gave them, for writing them again."""
        raise NotImplementedError

    def finish(self, shards: Iterable[tuple[Location, Commit]]) -> dict[Location, Commit]:
        """Called once all files are committed. Returns the new commits of any that it has written again."""
        return {}


def rows_read_back(shard: StoredShard, context: ReadContext, is_ours: bool) -> Samples:
    """`read_back`, for a table."""
    with shard.chunks(context) as chunks:
        deque(chunks if is_ours else (), 0)
    if not (part := TablePart(shard, 0, Dialect())).is_empty():
        yield from part.samples(ReadContext(check=context.check))


def columns_of(options: Options) -> Pickled[EvaluateColumns] | None:
    specs = [ColumnSpec.of(checked_name(name), own, ()) for name, own in (options.columns or {}).items()]
    return Pickled(EvaluateColumns(tuple((spec.name, spec.reader) for spec in specs))) if specs else None


@dataclass(frozen=True)
class TarSink(Sink):
    quality: int = 90
    columns: Pickled[EvaluateColumns] | None = None
    suffix: ClassVar[str] = ".tar"

    @classmethod
    def of(cls, options: Options) -> "TarSink":
        return cls(options.quality, columns_of(options))

    def is_file(self, name: str) -> bool:
        return bool(compression.shard_suffix(name))

    def encoder(self) -> Op:
        return EncodeForTar(self.quality, self.columns.open() if self.columns else None)

    def write(self, encoded: Iterable[Any], file: PendingFile, part: Part, spent: Callable[..., None]) -> Written:
        output = file.location
        archive = Archive(file.write, compression.by_name(output.name))
        held: list[bytes] = []
        size, rows = 0, []
        for packed in encoded:
            if self.columns:
                packed, row = packed
                rows.append(row)
            if part.is_merged and not part.may_repeat_keys and archive.has_key(packed[0]):
                raise SampleError(
                    f'Keys clash: {output} would hold two samples with the key "{packed[0]}", from {part.label}. '
                    "Pass rekey=True to that op (--rekey) to give every sample a new key, or a function that makes one."
                )
            if refusal := archive.refusal(packed):
                raise SampleError(f"Cannot write {output} from {part.label}. {refusal}")
            held.append(packed[2])
            size += len(packed[2])
            if size >= _WRITE_BYTES:
                since = time.time()
                archive.extend(held)
                spent(since, items=len(held))
                held, size, packed = [], 0, None
        since = time.time()
        archive.extend(held)
        digest = archive.finish()
        if self.columns:  # they are filed by the shard's digest, so they may come before it
            ColumnFiles(digest, output).publish(_stored(self.columns.open(), rows, part.label))
        spent(since, items=len(held))
        return Written(archive.size, digest, archive.blocks)

    def read_back(self, shard: StoredShard, context: ReadContext, is_ours: bool) -> Samples:
        return shard.stream(context) if is_ours else shard.samples(context)

    def reread(self, shard: StoredShard, commit: Commit, check: Callable[[], None]) -> Iterator[Any]:
        state, stored = xxhash.xxh3_128(), self.columns and ColumnFiles(commit.digest, shard.location).load(WRITTEN)
        if self.columns and not stored:
            raise ShardError(f"{shard.location} has lost its columns")
        rows = zip(*(array.tolist() for array in stored.arrays.values()), strict=True) if stored else None
        for sample in shard.stream(ReadContext(check=check, watch=state.update)):
            yield (pack(sample), (sample["__key__"], *next(rows))) if rows else pack(sample)
        if format_digest(state) != commit.digest:
            raise ShardError(f"{shard.location} does not match its commit record")


def _stored(columns: EvaluateColumns, rows: list[Any], label: str) -> StoredColumns:
    arrays = zip(dict(columns.readers), columns.arrays(rows, label), strict=True)
    return StoredColumns(dict(arrays), {name: own.path for name, own in columns.readers if isinstance(own, ReadPath)})
