"""Applies a dataset's ops in turn. One that needs the whole dataset ends a stage, whose result is a new source."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardmr.ops.base import Op
from shardmr.ops.columns import ColumnSpec, checked_name
from shardmr.ops.dataset_ops import Across, CacheAt, KeepKeys, KeepShare, KeepWhere, WithColumns
from shardmr.ops.loop_ops import Cache, Repeat, Window
from shardmr.ops.near.op import DistinctNear
from shardmr.ops.rewriting import appended
from shardmr.ops.storing import LoadFromCache
from shardmr.plan import epochs, near, subsets
from shardmr.plan.for_tasks import as_one_task, in_parallel
from shardmr.run.stored import Cached
from shardmr.run.views.steps import KeyList, Where
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged


def followed_by(pipeline: Pipeline, op: Op) -> Pipeline:
    """The result has only ops that a loop can run."""
    match op:
        case Across():
            return _across(pipeline, op)
        case CacheAt():
            tasks, one_task = in_parallel(_for_tasks(pipeline, "cache"))
            return Pipeline(Cached(tasks, op.folder, op.version, one_task), (LoadFromCache(),))
        case WithColumns():
            what = "with_columns" if op.table or op.definitions else "split_by_hash"
            return subsets.with_steps(pipeline, what, lambda earlier: _definitions(op, earlier))
        case KeepWhere():
            return subsets.with_steps(pipeline, "where", lambda earlier: [Where(op.fn, tuple(earlier))])
        case KeepKeys():
            missed: Any = [None] * subsets.datasets_in(pipeline) if subsets.is_by_dataset(pipeline) else None
            return subsets.with_steps(pipeline, "subset", lambda _: [KeyList(op.keys, op.excludes, missed=missed)])
        case KeepShare() if subsets.is_by_dataset(pipeline):
            branches = tuple(followed_by(branch, op) for branch in pipeline.source.branches)
            return Pipeline(replace(pipeline.source, branches=branches), pipeline.ops)  # type: ignore[type-var]
        case KeepShare():
            subset, ops = subsets.as_subset(subsets.attaching(pipeline), "split_by_hash")
            return Pipeline(subset.then(subsets.hash_ranges(op.shares, op.seed, subset)[op.name]), ops)
        case Repeat():
            return epochs.repeated(subsets.attaching(pipeline), op.times)
        case Window():
            return epochs.windowed(subsets.attaching(pipeline), op)
        case Cache():
            epochs.check_ends(pipeline, "cache")
    return Pipeline(pipeline.source, appended(pipeline.ops, op))


def _for_tasks(pipeline: Pipeline, what: str) -> Pipeline:
    return as_one_task(subsets.attaching(pipeline), what)


def _across(pipeline: Pipeline, op: Across) -> Pipeline:
    first, *others = (_for_tasks(side, str(op.order)) for side in (pipeline, op.other) if side)
    if isinstance(op.order, DistinctNear):
        return near.distinct_near(first, op.order, others[0] if others else None, op.rekey)
    return Pipeline(Exchanged((first, *others), op.order, op.rekey, op.ordered), ())


def _definitions(op: WithColumns, earlier: Sequence[Op]) -> list[object]:
    specs = (
        ColumnSpec.of(checked_name(name), definition, earlier).named(op.version if callable(definition) else None)
        for name, definition in op.definitions.items()
    )
    return [*filter(None, [op.table]), *specs]
