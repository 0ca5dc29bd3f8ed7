"""Per-sample ops within a loop: in its own thread, on threads, or in child processes."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from shardmr.common.threads import LINGER_SECONDS
from shardmr.ops.base import Op, Parallel, count_draws
from shardmr.ops.chain import Chain, Chunk, run_chain
from shardmr.ops.loop_ops import InPool
from shardmr.ops.per_sample import MapAsync, batch_size_of
from shardmr.processes.autotune import concurrency_of
from shardmr.run.loops.blocks import BlockId, Blocks, IterationContext, MakeBlocks, rejoined
from shardmr.sources.base import Pipeline


def in_turn(ops: Sequence[Op], first_draw: int, stream: Blocks, context: IterationContext) -> Blocks:
    with closing(stream):
        chain = Chain(ops, first_draw)
        for block_id, block in stream:
            salt = context.salt(block_id.epoch), block_id.block
            yield block_id, run_chain(chain, block, salt, block_id.where(), context.tally)


def in_parallel(
    ops: Sequence[Op], first_draw: int, parallel: Parallel, stream: Blocks, context: IterationContext
) -> Blocks:
    return rejoined(_results(tuple(ops), first_draw, parallel, stream, context))


def in_pool(op: InPool, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
    parallel = Parallel(op.size, processes=True, ordered=False)
    return in_parallel(op.ops, count_draws(before.ops), parallel, upstream(epoch), context)


def _results(
    ops: tuple[Op, ...], first_draw: int, parallel: Parallel, stream: Blocks, context: IterationContext
) -> Blocks:
    from shardmr.processes.chunk_runner import (
        Chunker,
        CrashIsolatingRunner,
        Program,
        names_of_ops,
        one_for_each_thread,
    )
    from shardmr.processes.pickling import Pickled
    from shardmr.processes.pool import Pool

    program = Program(ops, True, first_draw)
    parallel, size = ops[-1].threads if isinstance(ops[-1], MapAsync) else (parallel, 1)
    chunker = Chunker(batch_size_of(ops) or (None if parallel.processes else size))
    concurrency = concurrency_of(str(ops[-1]), parallel, context.budget)
    block_ids: deque[BlockId] = deque()  # results take the ids in turn, so that blocks stay whole in any order
    settled = threading.Condition()

    def chunks() -> Iterator[Chunk]:
        with closing(stream):
            for block_id, block in stream:
                with settled:  # but no result may stray into another epoch or window
                    while not parallel.ordered and block_ids and block_ids[-1][:2] != block_id[:2] and not has_left:
                        settled.wait()
                for chunk in chunker.cut(block, (context.salt(block_id.epoch), block_id.block), block_id.where()):
                    block_ids.append(block_id)
                    yield chunk

    has_left = False
    with ExitStack() as stack:
        run = one_for_each_thread(program)
        if parallel.processes:
            pool = stack.enter_context(closing(Pool(Pickled(program))))
            run = CrashIsolatingRunner(
                pool, names_of_ops(ops), True, check=context.stop.check, has_batches=bool(batch_size_of(ops))
            )
        results = chunker.map(
            run, chunks(), concurrency, ordered=parallel.ordered, check=context.stop.check, linger=LINGER_SECONDS
        )
        stack.enter_context(closing(results))
        try:
            for _, outcome in results:
                with settled:
                    block_id = block_ids.popleft()
                    settled.notify()
                context.tally(outcome.tallies)
                yield block_id, outcome.values
                if outcome.failures:
                    raise outcome.failures[0].error()
        finally:
            with settled:
                has_left = True
                settled.notify()
