"""Plans `repeat` and `window`: what runs once, what runs in every epoch, and whether a pipeline ends."""

import math
from dataclasses import replace

from shardmr.common.errors import UsageError
from shardmr.ops.base import OpKind, after_last
from shardmr.ops.loop_ops import Cache, Repeat, Skip, StreamOp, Take, Window
from shardmr.ops.per_sample import Shuffle
from shardmr.run.loops.mix import Mixed
from shardmr.sources.base import Pipeline
from shardmr.sources.memory import Generated

_LOGGED_EPOCHS = 100


def is_endless(pipeline: Pipeline) -> bool:
    source, endless = pipeline.source, False
    if isinstance(source, Mixed):
        endless = (any if source.until_all else all)(map(is_endless, source.branches))
    for op in pipeline.ops:
        endless = op.is_endless(endless) if isinstance(op, StreamOp) else endless
    return endless


def check_ends(pipeline: Pipeline, terminal: str) -> None:
    if is_endless(pipeline):
        raise UsageError(f"An endless repeat() never ends, so {terminal} cannot follow it. Use repeat(n), or take(n).")


def repeated(pipeline: Pipeline, times: int | None) -> Pipeline:
    """The ops before a repeat run once, up to the first random one. A bare read runs again, if it can."""
    source, ops = _cached_before_draws(pipeline) if times != 1 and not is_endless(pipeline) else pipeline
    keeps = _first_random(pipeline) is None and not (_is_cheap(pipeline) or times == 1 or is_endless(pipeline))
    return Pipeline(source, (*ops, Repeat(times, keeps)))


def _is_cheap(pipeline: Pipeline) -> bool:
    work = [op for op in pipeline.ops if isinstance(op, Cache) or not (isinstance(op, StreamOp) and op.is_hint)]
    return isinstance(work[-1], Cache) if work else pipeline.source.can_reread()


def _first_random(pipeline: Pipeline) -> int | None:
    """The place of the first op whose draws no `cache()` keeps, or -1 for a mix."""
    start = after_last(pipeline.ops, lambda op: isinstance(op, Cache) and not isinstance(op, Repeat))
    if pipeline.source.is_mix and not start:
        return -1
    are_random = [op.kind is OpKind.SEEDED or isinstance(op, Shuffle) for op in pipeline.ops]
    return are_random.index(True, start) if any(are_random[start:]) else None


def _cached_before_draws(pipeline: Pipeline) -> Pipeline:
    (source, ops), at = pipeline, _first_random(pipeline)
    if at is None:
        return pipeline
    if isinstance(source, Mixed) and at < 0:
        return Pipeline(replace(source, branches=tuple(map(_kept_for_epochs, source.branches))), ops)
    return pipeline if _is_cheap(Pipeline(source, ops[:at])) else Pipeline(source, (*ops[:at], Cache(), *ops[at:]))


def _kept_for_epochs(branch: Pipeline) -> Pipeline:
    if is_endless(branch) or _is_cheap(branch):
        return branch
    return (
        Pipeline(branch.source, (*branch.ops, Cache()))
        if _first_random(branch) is None
        else _cached_before_draws(branch)
    )


def windowed(pipeline: Pipeline, window: Window) -> Pipeline:
    """The first window goes before the per-sample ops that precede it, so that those run on the cluster too."""
    source, ops = pipeline
    earlier = [op for op in ops if isinstance(op, Window)]
    at = len(ops) if earlier else after_last(ops, lambda op: op.kind is OpKind.STREAM)
    window = replace(window, client=earlier[-1].client) if earlier and window.client is None else window
    # Where the blocks are the stored shards, the windows are known now. Otherwise the first pass logs them.
    if not (source.branches or isinstance(source, Generated)) and all(
        op.kind is not OpKind.STREAM or isinstance(op, Window | Repeat) for op in ops[:at]
    ):
        epochs = math.prod(op.times or 1 for op in ops[:at] if isinstance(op, Repeat))
        window = replace(window, known_epochs=epochs if epochs <= _LOGGED_EPOCHS else 1)
    return Pipeline(source, (*ops[:at], window, *ops[at:]))


def mixes_slices(pipeline: Pipeline) -> bool:
    inner = pipeline.source.branches * pipeline.source.is_mix
    return any(mixes_slices(each) or any(isinstance(op, Take | Skip) for op in each.ops) for each in inner)
