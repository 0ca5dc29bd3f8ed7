"""Completes a loader's plan with what only the data can tell: the weights of a mix after a filter."""

from dataclasses import replace

from shardmr.common.errors import UsageError
from shardmr.plan.planner import Needs, plan
from shardmr.run.loops.mix import Mixed
from shardmr.sources.base import Pipeline


def planned_for_loader(pipeline: Pipeline, needs: Needs) -> Pipeline:
    planned = plan(pipeline, needs).pipeline
    mix = planned.source
    return Pipeline(_reweighted(mix), planned.ops) if isinstance(mix, Mixed) and mix.unfiltered else planned


def _reweighted(mix: Mixed) -> Mixed:
    """A dataset that loses half of its samples to a filter after the mix has half of its weight, as in a loop."""
    shares = [
        weight * (branch.source.count() or 0) / (whole.count() or 1)
        for weight, branch, whole in zip(mix.weights, mix.branches, mix.unfiltered, strict=True)
    ]
    if not any(shares):
        raise UsageError(f"The filter after {mix} keeps no sample. Loosen it.")
    branches = tuple(branch for branch, share in zip(mix.branches, shares, strict=True) if share)
    used = [name for name, share in zip(mix.names, shares, strict=False) if share]
    names = (*used, *(name for name in mix.names if name not in used))
    return replace(mix, branches=branches, weights=tuple(share / sum(shares) for share in shares if share), names=names)
