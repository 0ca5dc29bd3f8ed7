"""Runs `take`, `skip`, `batch`, `unbatch` and `prefetch`."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby, islice
from typing import Any

from shardmr.common import spans
from shardmr.common.errors import FieldError
from shardmr.common.threads import LINGER_SECONDS, Concurrency, bounded_map
from shardmr.ops.base import AUTOTUNE
from shardmr.ops.loop_ops import Batch, Prefetch, Skip, Take, Unbatch
from shardmr.processes.autotune import TunedDepth
from shardmr.processes.pool import weigh
from shardmr.run.loops.blocks import (
    BlockId,
    Blocks,
    IterationContext,
    MakeBlocks,
    Pairs,
    flattened,
    regrouped,
)
from shardmr.sources.base import Pipeline


def sliced(op: Take | Skip, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
    def pairs() -> Pairs:
        with closing(flattened(upstream(epoch))) as everything:
            yield from islice(everything, *((0, op.count) if isinstance(op, Take) else (op.count, None)))

    return regrouped(pairs())


def batched(op: Batch, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
    return regrouped(_batches(op, upstream(epoch), context))


def _batches(op: Batch, stream: Blocks, context: IterationContext) -> Pairs:
    from shardmr.ops.collate import CONVERTERS, BatchWatcher, Collator, deliver

    collate, watcher = Collator(is_ragged=True), BatchWatcher()
    with closing(flattened(stream)) as pairs:
        for _, rest in groupby(pairs, lambda pair: context.by_epoch and pair[0].epoch):
            while len(held := list(islice(rest, op.size))) >= (op.size if op.drop_remainder else 1):
                with spans.timing(op.span_name, held[0][0].where(), len(held)):
                    batch = watcher.check(collate([sample for _, sample in held]))
                yield held[0][0], deliver(batch, CONVERTERS[op.format])


def unbatched(op: Unbatch, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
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


def prefetched(op: Prefetch, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
    concurrency = TunedDepth(context.budget) if op.depth == AUTOTUNE else Concurrency(1, op.depth)
    pairs = flattened(upstream(epoch))
    options: dict[str, Any] = {"check": context.stop.check, "linger": LINGER_SECONDS}
    return regrouped(bounded_map(lambda pair: pair, pairs, concurrency, weigh=lambda pair: weigh(pair[1]), **options))
