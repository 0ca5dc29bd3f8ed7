"""Connects a dataset's ops into one generator of blocks, and runs it for a consumer in this process."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

from shardmr.common import spans
from shardmr.common.settings import limits
from shardmr.monitor.empty_results import warn_if_nothing_matched
from shardmr.ops.base import AUTOTUNE, Op, OpKind, after_last, count_draws, stage_starts
from shardmr.ops.loop_ops import (
    Batch,
    Boxed,
    Cache,
    InPool,
    Interleave,
    Prefetch,
    Repeat,
    Skip,
    StreamOp,
    Take,
    Unbatch,
    Window,
)
from shardmr.ops.per_sample import Shuffle
from shardmr.ops.sightings import check_all_seen
from shardmr.run.loops import basic, interleave, memory_cache, windows
from shardmr.run.loops.blocks import (
    BlockId,
    Blocks,
    IterationContext,
    LazyBlock,
    MakeBlocks,
    opened_ahead,
    reading,
    regrouped,
    within_scopes,
)
from shardmr.run.loops.mix import Mixed
from shardmr.run.loops.parallel_map import in_parallel, in_pool, in_turn
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Pipeline, Samples, Source, quick_count
from shardmr.sources.exchanged import Exchanged
from shardmr.storage.commits import Ledger
from shardmr.storage.shard_reader import ReadContext

_RUNNERS: dict[type[Op], Callable[..., Blocks]] = {
    Take: basic.sliced, Skip: basic.sliced, Batch: basic.batched, Unbatch: basic.unbatched, Prefetch: basic.prefetched,
    Cache: memory_cache.cached, Repeat: memory_cache.repeated, Window: windows.windowed,
    Interleave: interleave.interleaved, InPool: in_pool,
}  # fmt: skip


def iterate(pipeline: Pipeline, seed: object = 0, client: Any = None, **settings: Any) -> Samples:
    """The samples. A task of a job passes `client="inline"`, so that it starts no tasks of its own."""
    with open_blocks(pipeline, client is None, seed=seed, client=client, **settings) as stream:
        for block_id, block in stream:
            yield from consumed(block_id, block) if client is None else block


def map_in_pool(pipeline: Pipeline, seed: object, fn: Callable[[Any], Any], size: int) -> Iterator[Any]:
    """`fn` of each sample, in completion order. The last ops move into the pool too: bytes are far cheaper to send."""
    source, ops = pipeline
    cut = after_last(ops, lambda op: op.kind is OpKind.STREAM)
    cut += stage_starts(ops[cut:])[-1]
    pooled = InPool((*ops[cut:], Boxed(fn)), size)
    return (result for (result,) in iterate(Pipeline(source, (*ops[:cut], pooled)), seed))


def consumed(block_id: BlockId, block: Iterable[Any]) -> Iterable[Any]:
    return spans.timed(block, block_id.where(), "wait", between="train") if spans.recording() else block


def _awaited(stream: Blocks) -> Blocks:
    """A step may need a block's first sample to know its id, so the wait for a block counts too."""
    start = time.time()
    for block_id, block in stream:
        spans.record("wait", start, time.time(), block_id.where(), 0)
        yield block_id, block
        start = time.time()


def _checked(stream: Blocks, context: IterationContext) -> Blocks:
    """After a whole epoch, every name that an op seeks must have been seen."""
    first = None
    with closing(stream):
        for block_id, block in stream:
            first = block_id.epoch if first is None else first
            if block_id.epoch > first + 1:  # since steps run ahead and behind
                check_all_seen(context.sighted.copy())
            yield block_id, block
    check_all_seen(context.sighted.copy())


@contextmanager
def open_blocks(
    pipeline: Pipeline, is_consumed: bool = False, is_whole: bool = True, **settings: Any
) -> Iterator[Blocks]:
    """`is_whole` is false for one reader's share of a dataset."""
    context = IterationContext(_samples, budget=limits.autotune_bytes / max(_tuned(pipeline), 1), **settings)
    stream = _composed(pipeline, context)(0)
    if is_whole and not pipeline.source.piece and not any(isinstance(op, Take) for op in pipeline.ops):
        stream = _checked(stream, context)
    with context.resources, closing(stream):
        try:
            yield _awaited(stream) if is_consumed and spans.recording() else stream
        finally:
            context.stop.set()


def _samples(pipeline: Pipeline, context: IterationContext, epoch: int) -> Samples:
    with closing(_composed(pipeline, replace(context, by_epoch=False, input_count=None))(epoch)) as stream:
        for _, block in stream:
            yield from block


def _composed(pipeline: Pipeline, context: IterationContext) -> MakeBlocks:
    source, ops = pipeline
    make: MakeBlocks = functools.partial(_read, source, any(isinstance(op, Window) for op in ops), context)
    window = None
    for start, stop in _groups(ops):
        op = ops[start]
        window = op if isinstance(op, Window) else window
        if isinstance(op, StreamOp):
            make = functools.partial(_RUNNERS[type(op)], op, make, Pipeline(source, ops[:start]), context)
        elif op.packs:
            make = functools.partial(_packed, op, make, context)
        elif isinstance(op, Shuffle):
            make = functools.partial(_shuffled, op, make, context)
        else:
            for low, high in pairwise([*(start + at for at in stage_starts(ops[start:stop])), stop]):
                make = functools.partial(_mapped, ops[low:high], count_draws(ops[:low]), window, make, context)
    return make


def _groups(ops: Sequence[Op]) -> Iterator[tuple[int, int]]:
    """The bounds of the ops that run together. A parallel op takes along the built-in ones before it, such as decode."""
    start, is_windowed = 0, False
    for at, op in enumerate(ops):
        is_windowed |= isinstance(op, Window)
        is_parallel = getattr(op, "parallel", None) and not is_windowed
        if op.kind is OpKind.STREAM or is_parallel:
            own = at
            while op.kind is not OpKind.STREAM and own > start and not (ops[own - 1].runs_user_code or op.downloads):
                own -= 1
            yield from [(start, own)] * (start < own)
            yield own, at + 1
            start = at + 1
    yield from [(start, len(ops))] * (start < len(ops))


def _read(source: Source, is_windowed: bool, context: IterationContext, epoch: int) -> Blocks:
    count = context.input_count
    counted: Callable[[Any], Iterable[Any]] = count.counting if count else lambda samples: samples
    if isinstance(source, Mixed):
        with closing(source.samples(context, epoch)) as samples:
            yield BlockId(epoch, None, "mix"), counted(samples)
        return
    upstream = Ledger()
    if isinstance(source, Exchanged):
        from shardmr.run.gather.reduce import exchanged

        # The spills must outlast this step, since later ones may hold blocks that are still unread.
        parts, upstream = context.resources.enter_context(exchanged(source, Options(client=context.client)))
    else:
        parts = source.parts()
    if count and count.known is None:
        count.known = upstream.read or quick_count(parts)
    is_timed = any(part.is_computed and not part.is_repeatable for part in parts[:1])  # by the loop that it comes from
    ids = (BlockId(epoch + part.epoch, None, part.draw_name) for part in parts)
    if is_windowed:
        yield from ((id, LazyBlock(part, id.where())) for id, part in zip(ids, parts, strict=True))
        return
    with closing(opened_ahead(parts, read := ReadContext(set_aside=context.set_aside))) as opened:
        for block_id, samples in zip(ids, opened, strict=False):
            with closing(samples):
                yield block_id, counted(samples if is_timed else reading(samples, block_id.where()))
    warn_if_nothing_matched(read.unmatched, upstream.written)


def _shuffled(op: Shuffle, upstream: MakeBlocks, context: IterationContext, epoch: int) -> Blocks:
    def shuffle(samples: Iterator[Any], block_id: BlockId) -> Iterable[Any]:
        return op.function()(
            samples, context.salt(block_id.epoch) if block_id.window is None else (context.seed, block_id.window)
        )

    return regrouped(within_scopes(upstream(epoch), shuffle))


def _packed(op: Any, upstream: MakeBlocks, context: IterationContext, epoch: int) -> Blocks:
    with closing(upstream(epoch)) as stream:
        for block_id, block in stream:
            yield (
                block_id,
                (
                    op.tallied_rows(block, block_id.block, context.tally)
                    if context.input_count
                    else op.rows(block, block_id.block)
                ),
            )


def _mapped(
    ops: Sequence[Op],
    first_draw: int,
    window: Window | None,
    upstream: MakeBlocks,
    context: IterationContext,
    epoch: int,
) -> Blocks:
    if window:
        from shardmr.run.loops.dask_map import on_cluster

        return on_cluster(ops, first_draw, window.client, upstream(epoch), context)
    if parallel := getattr(ops[-1], "parallel", None):
        return in_parallel(ops, first_draw, parallel, upstream(epoch), context)
    return in_turn(ops, first_draw, upstream(epoch), context)


def _tuned(pipeline: Pipeline) -> int:
    settings = [
        op.depth if isinstance(op, Prefetch) else (getattr(op, "parallel", None) or [0])[0] for op in pipeline.ops
    ]
    return settings.count(AUTOTUNE) + sum(map(_tuned, pipeline.source.branches * pipeline.source.is_mix))
