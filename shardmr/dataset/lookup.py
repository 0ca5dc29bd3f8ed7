"""Finds the sample with a key."""

from typing import Any

from shardmr.common.errors import UsageError
from shardmr.ops.base import OpKind
from shardmr.ops.chain import Chain, Chunk
from shardmr.plan.subsets import as_subset, attaching
from shardmr.run.views.steps import KeyList
from shardmr.sources.base import Pipeline
from shardmr.sources.picked import Pick, Picked
from shardmr.storage.shard_reader import ReadContext


def get(pipeline: Pipeline, key: str) -> Any:
    """The sample with that key, with the draws that it has in a loop over all. A mix looks in each of its datasets."""
    found = [(part, ops) for each in _datasets(pipeline) for part, ops in _parts_with(each, key, each is pipeline)]
    if (count := sum(part.length for part, _ in found)) != 1:
        labels = ", ".join(part.label for part, _ in found[:3])
        raise UsageError(
            f'{count:,} samples have the key "{key}", in {labels}. Use subset([key]).'
            if count
            else f'The sample "{key}" is not among those of {pipeline.source}.'
        )
    part, ops = found[0]
    chunk = Chunk((0, part.draw_name), int(part.pick.places[0]), list(part.samples(ReadContext())))
    outcome = Chain([op for op in ops if op.kind is not OpKind.STREAM]).run(chunk, stop_at_failure=True)
    if outcome.failures:
        raise outcome.failures[0].error()
    return outcome.values[0]


def _datasets(pipeline: Pipeline) -> list[Pipeline]:
    source, ops = pipeline
    if not source.is_mix or any(op.kind is OpKind.STREAM for op in ops):
        return [pipeline]
    return [each for branch in source.branches for each in _datasets(Pipeline(branch.source, (*branch.ops, *ops)))]


def _parts_with(pipeline: Pipeline, key: str, must_have: bool) -> list[tuple[Picked, Any]]:
    subset, ops = as_subset(attaching(pipeline), "get")
    selector = subset.then(KeyList(frozenset([key]), False, must_have)).selector(subset.inner.finished_parts())
    subset.check_names(selector.parts)
    picks = selector.each(
        range(len(selector.parts)),
        lambda rows: Pick(rows.places, 0, subset.columns_to_attach(rows)) if len(rows.places) else None,
    )
    return [(Picked(part, pick), ops) for part, pick in zip(selector.parts, picks, strict=True) if pick]
