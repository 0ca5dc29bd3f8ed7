"""JSON Lines as a job's output, plain or compressed."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shardmr.formats import compression
from shardmr.ops.base import Op
from shardmr.ops.columns import EvaluateColumns
from shardmr.ops.task_ends import EncodeLine
from shardmr.processes.pickling import Pickled
from shardmr.run.jobs.sinks import HashedFile, Sink, Written, rows_read_back
from shardmr.sources.base import Part, Samples
from shardmr.storage.commits import Commit
from shardmr.storage.location import PendingFile
from shardmr.storage.shard_reader import ReadContext, StoredShard

_NAME = re.compile(r"\.(?:jsonl|ndjson)(\.(?:gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_BLOCK = 2**20


def json_suffix(name: str) -> str:
    """Such as ".jsonl.gz", or "" for another format."""
    return found[0] if (found := _NAME.search(name)) else ""


@dataclass(frozen=True)
class JsonSink(Sink):
    suffix: str = ".jsonl"  # type: ignore[misc]
    columns: Pickled[EvaluateColumns] | None = None

    def is_file(self, name: str) -> bool:
        return bool(json_suffix(name))

    def encoder(self) -> Op:
        return EncodeLine(0, self.columns.open() if self.columns else None)

    def write(self, encoded: Iterable[Any], file: PendingFile, part: Part, spent: Callable[..., None]) -> Written:
        kind = compression.by_name(f".tar.{file.location.name.rpartition('.')[2]}")
        out, packer, held = HashedFile(file), kind and compression.compressor(kind), bytearray()
        for line in encoded:
            since = time.time()
            held += line
            if len(held) >= _BLOCK:
                out.write(packer.compress(held) if packer else held)
                held = bytearray()
            spent(since, items=1)
        out.write(packer.compress(held) + packer.flush() if packer else held)
        return out.written()

    def read_back(self, shard: StoredShard, context: ReadContext, is_ours: bool) -> Samples:
        return rows_read_back(shard, context, is_ours)

    def reread(self, shard: StoredShard, commit: Commit, check: Callable[[], None]) -> Iterator[Any]:
        return _lines(shard, ReadContext(check=check))


def _lines(shard: StoredShard, context: ReadContext) -> Iterator[bytes]:
    with shard.chunks(context) as chunks:
        kind, stored = compression.sniff(chunks)
        rest: list[bytes] = []
        for piece in compression.decompress(stored, kind, shard.location.label):
            *lines, last = piece.split(b"\n")
            for line in lines:
                yield b"".join([*rest, line, b"\n"])
                rest = []
            rest.append(last)
