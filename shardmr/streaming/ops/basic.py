"""`take`, `skip`, `batch`, `unbatch` and `prefetch`."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby, islice
from typing import Any

from shardmr import spans
from shardmr.engine.processes.autotune import TunedDepth, shown
from shardmr.engine.processes.pool import weigh
from shardmr.errors import FieldError
from shardmr.ops.base import AUTOTUNE
from shardmr.sources.base import Pipeline
from shardmr.streaming.blocks import (
    BlockId,
    Blocks,
    IterationContext,
    MakeBlocks,
    Pairs,
    StreamOp,
    flattened,
    regrouped,
)
from shardmr.threads import LINGER_SECONDS, Concurrency, bounded_map


class Take(StreamOp, id="Take"):
    count: int

    label = "take({count})"

    def is_endless(self, is_input_endless: bool) -> bool:
        return False

    def apply(self, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
        return regrouped(_sliced(upstream(epoch), 0, self.count))


class Skip(StreamOp, id="Skip"):
    count: int

    label = "skip({count})"

    def apply(self, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
        return regrouped(_sliced(upstream(epoch), self.count, None))


def _sliced(stream: Blocks, start: int, stop: int | None) -> Pairs:
    with closing(flattened(stream)) as pairs:
        yield from islice(pairs, start, stop)


class Batch(StreamOp, id="Batch"):
    size: int
    drop_remainder: bool = False
    format: str = "numpy"
    is_local = True

    def __str__(self) -> str:
        form = ", format='torch'" * (self.format == "torch")
        return f"batch({self.size}{', drop_remainder=True' * self.drop_remainder}{form})"

    def apply(self, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
        return regrouped(self._batches(upstream(epoch), context))

    def _batches(self, stream: Blocks, context: IterationContext) -> Pairs:
        from shardmr.ops.collate import CONVERTERS, BatchWatcher, Collator, deliver

        collate, watcher = Collator(is_ragged=True), BatchWatcher()
        with closing(flattened(stream)) as pairs:
            for _, rest in groupby(pairs, lambda pair: context.by_epoch and pair[0].epoch):
                while len(held := list(islice(rest, self.size))) >= (self.size if self.drop_remainder else 1):
                    with spans.timing(self.span_name, held[0][0].where(), len(held)):
                        batch = watcher.check(collate([sample for _, sample in held]))
                    yield held[0][0], deliver(batch, CONVERTERS[self.format])


class Unbatch(StreamOp, id="Unbatch"):
    is_local = True
    label = "unbatch()"

    def apply(self, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
        with closing(upstream(epoch)) as stream:
            for block_id, block in stream:
                yield block_id, _unbatched(block, block_id)


def _unbatched(block: Iterable[Any], block_id: BlockId) -> Iterator[Any]:
    from shardmr.ops.collate import uncollate

    for batch in block:
        try:
            samples = uncollate(batch)
        except FieldError as error:
            raise FieldError(f"unbatch() failed in {block_id.block}: {error}") from None
        yield from samples


class Prefetch(StreamOp, id="Prefetch"):
    depth: int
    is_hint = is_local = True

    def __str__(self) -> str:
        return f"prefetch({shown(self.depth)})"

    def apply(self, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
        concurrency = TunedDepth(context.budget) if self.depth == AUTOTUNE else Concurrency(1, self.depth)
        pairs = flattened(upstream(epoch))
        options: dict[str, Any] = {"check": context.stop.check, "linger": LINGER_SECONDS}
        return regrouped(
            bounded_map(lambda pair: pair, pairs, concurrency, weigh=lambda pair: weigh(pair[1]), **options)
        )
