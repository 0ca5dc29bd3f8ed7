"""Megatron's token files as a job's output. The `.bin` has the commit record, and its `.idx` is published first."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from shardmr.common.errors import FieldError, SampleError, ShardError, UsageError
from shardmr.formats.tar.writer import digest_of
from shardmr.formats.token_index import DTYPES, Layout, index_for
from shardmr.ops.base import Op
from shardmr.ops.task_ends import EncodeTokens, as_ids
from shardmr.run.jobs.sinks import HashedFile, Sink, Written
from shardmr.sources.base import Part, Samples
from shardmr.sources.tokens import FIELD, SUFFIX, TokenPart, index_of, open_tokens
from shardmr.storage.commits import Commit, scratch_of
from shardmr.storage.location import Location, PendingFile
from shardmr.storage.shard_reader import ReadContext, StoredShard


@dataclass(frozen=True)
class TokenSink(Sink):
    field: str = FIELD
    dtype: str | None = None
    suffix: ClassVar[str] = SUFFIX

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES.values()):
            raise UsageError(
                f'Megatron\'s files have no type {self.dtype}. Use "uint16" or "int32", or leave dtype out.'
            )

    def encoder(self) -> Op:
        return EncodeTokens(self.field, self.dtype)

    def companions(self, output: Location, samples: int) -> dict[Location, int]:
        return {index_of(output): Layout("", samples, samples).size}

    def write(self, encoded: Iterable[Any], file: PendingFile, part: Part, spent: Callable[..., None]) -> Written:
        out, lengths, dtype = HashedFile(file), list[int](), self.dtype
        for key, ids in encoded:
            since, dtype = time.time(), dtype or ids.dtype.name
            try:
                out.write(as_ids(ids, dtype).tobytes())
            except FieldError as error:
                raise SampleError(f'Cannot write sample "{key}" of {part.label} to {file.location}. {error}') from None
            lengths.append(len(ids))
            spent(since, items=1)
        index_of(file.location).write(index_for(lengths, dtype or "int32"), scratch_of(file.location.parent))
        return out.written()

    def read_back(self, shard: StoredShard, context: ReadContext, is_ours: bool) -> Samples:
        with shard.chunks(context) as chunks:
            deque(chunks if is_ours else (), 0)
        file = open_tokens(shard.location)
        return TokenPart(file, 0, range(file.count)).samples(ReadContext(check=context.check))

    def reread(self, shard: StoredShard, commit: Commit, check: Callable[[], None]) -> Iterator[Any]:
        if digest_of(shard.location.chunks()) != commit.digest or not index_of(shard.location).stat_or_none():
            raise ShardError(f"{shard.location} does not match its commit record")
        return (("", sample[FIELD]) for sample in self.read_back(shard, ReadContext(check=check), False))
