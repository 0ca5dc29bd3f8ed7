"""Turns the ops that only choose samples into the steps of a subset, which reads nothing but what they keep."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from shardmr.formats import codecs
from shardmr.formats.names import is_meta
from shardmr.ops.base import Op, OpKind
from shardmr.ops.columns import ColumnSpec
from shardmr.ops.exchange_ops import Staged
from shardmr.ops.loop_ops import Cache, Prefetch, Skip, Take, Window
from shardmr.ops.near.op import DistinctNear, Sign
from shardmr.ops.per_sample import Select, Shuffle, ToTuple
from shardmr.plan.for_tasks import stored
from shardmr.plan.side_data import looked_up
from shardmr.run.loops.mix import Mixed
from shardmr.run.views.near import Near
from shardmr.run.views.paired import paired
from shardmr.run.views.steps import Filtered, HashRange, Slice
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.shards import Shards


def chooses(op: Op) -> bool:
    return op.kind is OpKind.FILTER or isinstance(op, Take | Skip)


def as_subset(pipeline: Pipeline, what: str, may_fail: bool = False) -> tuple[Subset, tuple[Op, ...]]:
    """The same samples, as a subset and the ops that make one sample of each. What is no such op is stored first.

    `what` is the caller. With `may_fail`, a filter leaves out the samples that it fails on.
    """
    pipeline = looked_up(pipeline)
    if cut := _ops_to_store(pipeline.ops):
        why = f"{what} works on stored samples, and {pipeline.ops[cut - 1]} changes which there are"
    else:
        why = f"{what} works on stored samples"
    direct = None if cut or pipeline.source.is_mix else in_place(pipeline)
    if direct is None:
        first = stored(attaching(Pipeline(pipeline.source, pipeline.ops[:cut])), why)
        direct = Pipeline(first.source, (*first.ops, *pipeline.ops[cut:]))
    source, ops = direct
    subset, kept = source if isinstance(source, Subset) else Subset(source), list[Op]()
    for op in ops:
        if op.kind is OpKind.FILTER:
            subset = subset.then(Filtered(replace(ColumnSpec.of(str(op), op, kept), may_fail=may_fail)))
        elif isinstance(op, Take | Skip):
            subset = subset.then(Slice(0, op.count) if isinstance(op, Take) else Slice(op.count, None))
        else:
            kept.append(op)
    return subset, with_own_caches(kept)


def is_direct(pipeline: Pipeline) -> bool:
    """Whether `as_subset` has nothing to store."""
    return not _ops_to_store(pipeline.ops) and not pipeline.source.is_mix and in_place(pipeline) is not None


def _ops_to_store(ops: Sequence[Op]) -> int:
    """How many of the first ops have to run before a subset can be taken."""
    return max((at + 1 for at in range(len(ops)) if not _leaves_places(ops, at)), default=0)


def _leaves_places(ops: Sequence[Op], at: int) -> bool:
    """Whether each sample after an op is known to be one of the source's."""
    op = ops[at]
    if isinstance(op, Take | Skip):
        return not any(isinstance(each, Shuffle) for each in ops[:at])
    return op.kind not in (OpKind.FLAT, OpKind.STREAM) or type(op) in (Shuffle, Prefetch, Cache, Window)


def in_place(pipeline: Pipeline) -> Pipeline | None:
    """The same samples without an exchange. None if there is no such form."""
    source, ops = pipeline
    if not isinstance(source, Exchanged):
        return pipeline
    if isinstance(source.order, DistinctNear) and not source.rekey:
        inner, *against = map(_unstaged, source.branches)
        subset, first = with_near(inner, source.order, against[0] if against else None)
        return Pipeline(subset, (*first, *ops[len(source.branches[0].ops) :]))  # its own ops begin with those again
    pair = paired(source, stored(Pipeline(source, ()), "the two sides of the join are not aligned").source)
    return pair and Pipeline(pair.source, (*pair.ops, *ops))


def with_near(pipeline: Pipeline, order: DistinctNear, against: Pipeline | None) -> tuple[Subset, tuple[Op, ...]]:
    def side(own: Pipeline) -> tuple[Subset, tuple[Op, ...]]:
        subset, ops = as_subset(own, str(order))
        return subset, ColumnSpec.of(str(order), Sign(order.key), ops).ops

    subset, ops = as_subset(pipeline, str(order))
    return subset.then(Near(order, side(pipeline)[1], side(against) if against else None)), ops


def _unstaged(pipeline: Pipeline) -> Pipeline:
    source = pipeline.source
    return source.branches[0] if isinstance(source, Exchanged) and isinstance(source.order, Staged) else pipeline


def with_own_caches(ops: Iterable[Op]) -> tuple[Op, ...]:
    """The ops for other samples, which must not come from the same `cache()`."""
    return tuple(replace(op) if isinstance(op, Cache) else op for op in ops)


def is_by_dataset(pipeline: Pipeline) -> bool:
    """Whether a step goes to each dataset of a mix. Storing the mix would keep one draw of it, for all epochs."""
    return (
        isinstance(pipeline.source, Mixed) and not any(map(chooses, pipeline.ops)) and not _ops_to_store(pipeline.ops)
    )


def datasets_in(pipeline: Pipeline) -> int:
    return sum(map(datasets_in, pipeline.source.branches)) if is_by_dataset(pipeline) else 1


def with_steps(pipeline: Pipeline, what: str, make: Callable[[Sequence[Op]], Iterable[Any]]) -> Pipeline:
    """The pipeline with more steps, which `make` builds from the ops before them."""
    source, ops = pipeline = attaching(looked_up(pipeline))
    if is_by_dataset(pipeline):
        branches = (with_steps(branch, what, lambda own: make((*own, *ops))) for branch in source.branches)
        return Pipeline(replace(source, branches=tuple(branches)), ops)  # type: ignore[type-var]
    subset, kept = as_subset(pipeline, what)
    return Pipeline(subset.then(*make(kept)), kept)


def attaching(pipeline: Pipeline, later: Sequence[Op] = ()) -> Pipeline:
    """The pipeline, with its source knowing the names in the first `select` or `to_tuple` and in a pack: they may be columns."""
    source, ops = pipeline
    if isinstance(source, Mixed):
        return Pipeline(replace(source, branches=tuple(attaching(own, (*ops, *later)) for own in source.branches)), ops)
    fields = next((op.fields for op in (*ops, *later) if isinstance(op, Select | ToTuple)), ())
    fields += tuple(name for op in (*ops, *later) for name in op.column_names)
    names = tuple(name for each in fields for name in each.split(";") if not is_meta(name))
    if isinstance(source, Shards) and not all(map(codecs.kind_of, names)):  # their job may have written columns
        source = Subset(source)
    return Pipeline(replace(source, attached=names), ops) if isinstance(source, Subset) else pipeline


def hash_ranges(shares: Mapping[str, float], seed: int, subset: Subset) -> dict[str, HashRange]:
    """A part of an earlier split has only some of the hashes, and those are divided."""
    earlier = [step for step in subset.steps if isinstance(step, HashRange) and step.seed == seed]
    low, high = (earlier[-1].low, earlier[-1].high) if earlier else (0.0, 1.0)
    names = sorted(shares, key=str)
    sums = [0, *accumulate(shares[name] for name in names)]
    edges = (high if own == sums[-1] else low + (high - low) * own / sums[-1] for own in sums)
    bounds = dict(zip(names, pairwise(edges), strict=True))
    return {name: HashRange(seed, *bounds[name], name) for name in shares}
