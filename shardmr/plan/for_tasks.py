"""Plans a pipeline as tasks, each of which does per-sample ops to one part."""

from dataclasses import replace

from shardmr.common.errors import UsageError
from shardmr.ops.base import Op, OpKind, after_last, count_draws
from shardmr.ops.exchange_ops import InOrder
from shardmr.ops.loop_ops import Cache, Skip, StreamOp, Take, keeps_count
from shardmr.ops.media import counting_tokens
from shardmr.ops.near.op import DistinctNear
from shardmr.ops.per_sample import Shuffle
from shardmr.ops.storing import LoadFromCache, StoreInCache
from shardmr.plan.epochs import check_ends, is_endless
from shardmr.run.loops.mix import Mixed
from shardmr.run.loops.whole_stream import Streamed
from shardmr.run.stored import Stored
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Pipeline, Source
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.memory import Generated


def as_one_task(pipeline: Pipeline, terminal: str) -> Pipeline:
    """The ops that need the whole stream, with all before them, become the one part of a new source."""
    check_ends(pipeline, terminal)
    source, ops = pipeline
    cut = after_last(ops, lambda op: isinstance(op, StreamOp) and not op.is_hint)
    rest = tuple(op for op in ops[cut:] if not isinstance(op, StreamOp))
    return Pipeline(Streamed(Pipeline(source, ops[:cut])) if cut or source.is_mix else source, rest)


def in_parallel(pipeline: Pipeline) -> tuple[Pipeline, Pipeline | None]:
    """A result of `as_one_task` with `take`, `skip` and `mix` spread over tasks, and if that changed it, the original."""
    spread = _spread(pipeline)
    return spread, None if spread is pipeline else pipeline


def stored(pipeline: Pipeline, why: str, max_failures: float = 0, needs_keys: bool = True) -> Pipeline:
    """The same samples, from a stage that stores them for this run. If it `needs_keys`, they are stored under theirs."""
    if random := _random_op(pipeline):
        raise UsageError(
            f"The samples have to be stored first, since {why}. That would keep the draws of {random} for every epoch. "
            "Move it further on, or to keep its draws, put cache() after it."
        )
    tasks = as_one_task(pipeline, f"a stage that stores the samples, as it must since {why},")
    source = Stored(_spread(tasks), why, max_failures, StoreInCache(not needs_keys))
    return Pipeline(source, (LoadFromCache(not needs_keys),))


def _random_op(pipeline: Pipeline) -> Op | None:
    source, ops = pipeline
    start = after_last(ops, lambda op: type(op) is Cache)
    found = [op for op in ops[start:] if op.kind is OpKind.SEEDED]
    inner = source.branches if source.is_mix and not start else ()
    return next(filter(None, [*found, *map(_random_op, inner)]), None)


def _spread(pipeline: Pipeline) -> Pipeline:
    """The very same object if nothing changes."""
    source, rest = pipeline
    if isinstance(source, Exchanged) and not isinstance(source.order, DistinctNear):
        branches = tuple(map(_spread, source.branches))
        is_same = all(new is old for new, old in zip(branches, source.branches, strict=True))
        return pipeline if is_same else Pipeline(replace(source, branches=branches), rest)
    if not isinstance(source, Streamed):
        return pipeline
    inner, ops = source.pipeline
    cut = after_last(ops, lambda op: not (isinstance(op, Take | Skip) or _can_follow_a_take(op)))
    slices = [op for op in ops[cut:] if isinstance(op, Take | Skip)]
    moved = tuple(op for op in ops[cut:] if not isinstance(op, StreamOp))
    is_scheduled = isinstance(inner, Mixed) and inner.schedule is not None
    if is_scheduled or (not slices and (ops or not isinstance(inner, Mixed))):
        return pipeline
    order, before = InOrder.of(slices), Pipeline(inner, ops[:cut])
    if isinstance(inner, Mixed) and not cut:
        order, inputs = (
            replace(order, weights=inner.weights, seed=inner.seed, until_all=inner.until_all),
            inner.branches,
        )
    else:
        inputs = (before,)
    tasks = [None if is_endless(each) or _needs_one_stream(each) else _spread(as_one_task(each, "")) for each in inputs]
    if all(each and _has_bounded_parts(each.source) for each in tasks):
        return Pipeline(Exchanged(tuple(filter(None, tasks)), order), (*moved, *rest))
    if not moved or count_draws(ops[:cut]):
        return pipeline
    return Pipeline(Streamed(Pipeline(inner, (*ops[:cut], *slices))), (*moved, *rest))


def _can_follow_a_take(op: Op) -> bool:
    """One that gives a sample for each can, and then runs only on those that are kept. Tokens are reported for all."""
    return keeps_count(op) and not isinstance(op, Shuffle) and len(counting_tokens([op])) == 1


def _needs_one_stream(pipeline: Pipeline) -> bool:
    """A task's shuffle stays within its shard, so the first samples would all be of one."""
    return any(isinstance(op, Shuffle) for op in pipeline.ops)


def _has_bounded_parts(source: Source) -> bool:
    """A generator or a pipe may never end, so only a loop can stop in time."""
    inner = source.inner if isinstance(source, Subset) else source
    return isinstance(inner, Exchanged) or (inner.can_reread() and not isinstance(inner, Generated | Streamed))
