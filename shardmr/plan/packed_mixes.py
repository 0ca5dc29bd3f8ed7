"""Makes the weights of a mix count tokens, where its datasets are packed alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shardmr.ops.base import Op, after_last
from shardmr.run.loops.mix import Mixed
from shardmr.sources.base import Pipeline


def packed_after_mixing(pipeline: Pipeline, allows: Callable[[Sequence[Op]], bool]) -> Pipeline:
    """A mix of datasets that are packed alike, as one packed mix whose weights count items.

    `allows` says whether that can be done to a dataset with these ops, which end with its pack.
    """
    source, ops = pipeline
    if not isinstance(source, Mixed):
        return pipeline
    cuts = [after_last(branch.ops, lambda op: op.packs) - 2 for branch in source.branches]
    tails = [branch.ops[cut:] for branch, cut in zip(source.branches, cuts, strict=True)]
    if (
        min(cuts) < 0
        or any(tail != tails[0] for tail in tails)
        or not all(allows(own.ops[: cut + 2]) for own, cut in zip(source.branches, cuts, strict=True))
    ):
        return pipeline
    branches = tuple(
        Pipeline(branch.source, branch.ops[:cut]) for branch, cut in zip(source.branches, cuts, strict=True)
    )
    return Pipeline(replace(source, branches=branches, by_length=True), (*tails[0], *ops))
