"""Put a dataset's steps together, and run them for a consumer in this process."""

import functools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from shardmr import spans
from shardmr.engine.tasks.options import Options
from shardmr.ops.base import AUTOTUNE, Kind, Op
from shardmr.ops.per_sample import Shuffle
from shardmr.settings import limits
from shardmr.sources.base import Branch, Samples, Source
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.memory import Generated
from shardmr.streaming.blocks import (
    Flow,
    Make,
    Mark,
    Step,
    Tail,
    Unread,
    Walk,
    opened_ahead,
    reading,
    regrouped,
    within_scopes,
)
from shardmr.streaming.ops.basic import Prefetch
from shardmr.streaming.ops.mix import Mixed
from shardmr.streaming.ops.windows import Window
from shardmr.streaming.parallel_map import in_parallel, in_turn


def iterate(branch: Branch, seed: object = 0, client: Any = None) -> Samples:
    """The samples. A task of a job passes `client="inline"`, so that it starts no tasks of its own."""
    with walking(branch, client is None, seed=seed, client=client) as flow:
        for mark, block in flow:
            yield from consumed(mark, block) if client is None else block


def tail_of(branch: Branch, seed: object = 0) -> Tail:
    """The last per-sample ops, for a pool to take over, and what enters them."""
    cut = max((at + 1 for at, op in enumerate(branch.ops) if op.kind is Kind.STREAM), default=0)

    def runs() -> Generator[tuple[object, spans.Where, Iterable[Any]], None, None]:
        with walking(Branch(branch.source, branch.ops[:cut]), seed=seed) as flow:
            for mark, block in flow:
                yield ((seed, mark.epoch) if mark.epoch else seed, mark.block), mark.where("job"), block

    return Tail(branch.ops[cut:], _draws(branch.ops[:cut]), runs())


def consumed(mark: Mark, block: Iterable[Any]) -> Iterable[Any]:
    return spans.timed(block, mark.where(), "wait", between="train") if spans.recording() else block


def _awaited(flow: Flow) -> Flow:
    """A step may need a block's first sample to know its mark, so the wait for a block counts too."""
    start = time.time()
    for mark, block in flow:
        spans.record("wait", start, time.time(), mark.where(), 0)
        yield mark, block
        start = time.time()


@contextmanager
def walking(branch: Branch, is_consumed: bool = False, **settings: Any) -> Iterator[Flow]:
    walk = Walk(_samples, budget=limits.autotune_bytes / max(_tuned(branch), 1), **settings)
    with walk.resources, closing(_composed(branch, walk)(0)) as flow:
        try:
            yield _awaited(flow) if is_consumed and spans.recording() else flow
        finally:
            walk.stop.set()


def _samples(branch: Branch, walk: Walk, epoch: int) -> Samples:
    with closing(_composed(branch, replace(walk, by_epoch=False))(epoch)) as flow:
        for _, block in flow:
            yield from block


def _composed(branch: Branch, walk: Walk) -> Make:
    source, ops = branch
    make: Make = functools.partial(_read, source, any(isinstance(op, Window) for op in ops), walk)
    window = None
    for start, stop in _groups(ops):
        op = ops[start]
        window = op if isinstance(op, Window) else window
        if isinstance(op, Step):
            make = functools.partial(op.flow, make, Branch(source, ops[:start]), walk)
        elif isinstance(op, Shuffle):
            make = functools.partial(_shuffled, op, make, walk)
        else:
            make = functools.partial(_mapped, ops[start:stop], _draws(ops[:start]), window, make, walk)
    return make


def _groups(ops: Sequence[Op]) -> Iterator[tuple[int, int]]:
    """The bounds of the ops that run together. A parallel op takes along the built-in ones before it, such as decode."""
    start, is_windowed = 0, False
    for at, op in enumerate(ops):
        is_windowed |= isinstance(op, Window)
        is_parallel = getattr(op, "parallel", None) and not is_windowed
        if op.kind is Kind.STREAM or is_parallel:
            own = at
            while op.kind is not Kind.STREAM and own > start and not ops[own - 1].runs_user_code:
                own -= 1
            yield from [(start, own)] * (start < own)
            yield own, at + 1
            start = at + 1
    yield from [(start, len(ops))] * (start < len(ops))


def _read(source: Source, is_windowed: bool, walk: Walk, epoch: int) -> Flow:
    if isinstance(source, Mixed):
        with closing(source.samples(walk, epoch)) as samples:
            yield Mark(epoch, None, "mix"), samples
        return
    if isinstance(source, Exchanged):
        from shardmr.engine.jobs.reduce import exchanged

        # The spills must outlast this step, since later ones may hold blocks that are still unread.
        parts = walk.resources.enter_context(exchanged(source, Options(client=walk.client)))
    else:
        parts = source.parts()
    is_computed = isinstance(source, Generated) and not source.is_repeatable  # by another loop, which has its own spans
    marks = (Mark(epoch + part.epoch, None, part.draw_name) for part in parts)
    if is_windowed:
        yield from ((mark, Unread(part, mark.where())) for mark, part in zip(marks, parts, strict=True))
        return
    with closing(opened_ahead(parts)) as opened:
        for mark, samples in zip(marks, opened, strict=False):
            with closing(samples):
                yield mark, samples if is_computed else reading(samples, mark.where())


def _shuffled(op: Shuffle, upstream: Make, walk: Walk, epoch: int) -> Flow:
    def shuffle(samples: Iterator[Any], mark: Mark) -> Iterable[Any]:
        return op.function()(samples, walk.salt(mark.epoch) if mark.window is None else (walk.seed, mark.window))

    return regrouped(within_scopes(upstream(epoch), shuffle))


def _mapped(ops: Sequence[Op], first_draw: int, window: Window | None, upstream: Make, walk: Walk, epoch: int) -> Flow:
    if window:
        from shardmr.streaming.dask_map import on_cluster

        return on_cluster(ops, first_draw, window.client, upstream(epoch), walk)
    if parallel := getattr(ops[-1], "parallel", None):
        return in_parallel(ops, first_draw, parallel, upstream(epoch), walk)
    return in_turn(ops, first_draw, upstream(epoch), walk)


def _draws(ops: Sequence[Op]) -> int:
    return sum(op.kind is Kind.SEEDED for op in ops)


def _tuned(branch: Branch) -> int:
    settings = [
        op.depth if isinstance(op, Prefetch) else (getattr(op, "parallel", None) or [0])[0] for op in branch.ops
    ]
    return settings.count(AUTOTUNE) + sum(
        map(_tuned, branch.source.branches if isinstance(branch.source, Mixed) else ())
    )
