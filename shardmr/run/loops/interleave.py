"""Read several inner datasets at once, and take from them in turn."""

import queue
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from shardmr.common.errors import ShardmrError, UsageError
from shardmr.common.spans import Where
from shardmr.common.threads import LINGER_SECONDS, Concurrency, bounded_map
from shardmr.ops.base import AUTOTUNE
from shardmr.ops.failures import Failure
from shardmr.ops.loop_ops import Interleave
from shardmr.processes.autotune import TunedCalls
from shardmr.processes.pool import weigh
from shardmr.run.loops.blocks import BlockId, Blocks, IterationContext, MakeBlocks, flattened, reading
from shardmr.sources.base import Pipeline, Samples

_Turn = tuple[Samples, list[Any], Exception | None]


def interleaved(
    op: Interleave, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int
) -> Blocks:
    with closing(flattened(upstream(epoch))) as pairs:
        for (its_epoch, window), group in groupby(pairs, lambda pair: pair[0][:2]):
            inners = (_inner(op, sample, n, context, block_id) for n, (block_id, sample) in enumerate(group))
            with closing(_in_turn(op, inners, context)) as samples:
                yield BlockId(its_epoch, window, "interleaved" + f" {window}" * (window is not None)), samples


def _inner(op: Interleave, sample: Any, number: int, context: IterationContext, block_id: BlockId) -> Samples:
    try:
        made = op.fn(sample)
        if isinstance(made, Mapping | str | bytes) or not isinstance(made, Iterable):
            raise UsageError(f"It returned a {type(made).__name__}. Return a Dataset or a list, or yield samples.")
        if hasattr(made, "_pipeline"):
            yield from context.samples(
                made._pipeline(), replace(context, seed=(context.seed, block_id.window, number)), block_id.epoch
            )
        else:
            yield from reading(made, Where(f"input {number}", block_id.epoch))
    except Exception as error:
        if isinstance(error, ShardmrError) and not isinstance(error, UsageError):
            raise
        raise Failure.of(number, sample, str(op), error).error() from error


def _in_turn(op: Interleave, inners: Iterator[Samples], context: IterationContext) -> Samples:
    """An open input waits in line for its turn, and rejoins the line once its samples are taken."""
    line: queue.SimpleQueue[Samples | None] = queue.SimpleQueue()
    opened = set()
    for inner in islice(inners, op.cycle_length):
        opened.add(inner)
        line.put(inner)
    try:
        with closing(_turns(op, iter(line.get, None), context)) as turns:
            try:
                while opened:
                    inner, samples, error = next(turns)
                    if error:
                        yield from samples
                        raise error
                    if len(samples) == op.block_length:
                        line.put(inner)
                    else:
                        opened.remove(inner)
                        for inner in islice(inners, 1):
                            opened.add(inner)
                            line.put(inner)
                    yield from samples
            finally:
                line.put(None)
    finally:
        for inner in opened:
            with suppress(ValueError):  # a thread is still inside it
                inner.close()


def _turn(op: Interleave, inner: Samples) -> _Turn:
    samples: list[Any] = []
    try:
        samples.extend(islice(inner, op.block_length))
    except Exception as error:
        return inner, samples, error
    return inner, samples, None


def _turns(op: Interleave, line: Iterator[Samples], context: IterationContext) -> Generator[_Turn, None, None]:
    if op.parallel is None:
        return (_turn(op, inner) for inner in line)
    calls, most = op.parallel.calls, op.cycle_length
    concurrency = (
        TunedCalls(str(op), min(2, most), most, context.budget) if calls == AUTOTUNE else Concurrency(calls, most)
    )

    def turn(inner: Samples) -> _Turn:
        started, cpu_started = time.perf_counter(), time.thread_time()
        taken = _turn(op, inner)
        concurrency.worked(started, 1, time.perf_counter() - started, time.thread_time() - cpu_started)
        return taken

    return bounded_map(
        turn, line, concurrency, ordered=op.parallel.ordered, weigh=lambda turn: weigh(turn, 4), check=context.stop.check,
        linger=LINGER_SECONDS,
    )  # fmt: skip
