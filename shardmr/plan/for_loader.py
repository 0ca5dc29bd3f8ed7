"""Plans a pipeline for a loader: samples that can be fetched in any order, and ops that make one sample of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmr.common.errors import UsageError
from shardmr.ops.base import Op, OpKind, after_last, before_draws, count_draws
from shardmr.ops.columns import DropColumns
from shardmr.ops.loop_ops import Batch, Cache, Repeat, Skip, StreamOp, Take
from shardmr.ops.per_sample import Decode, MapImage, Select, Shuffle
from shardmr.plan import subsets
from shardmr.plan.for_tasks import stored
from shardmr.plan.packed_mixes import packed_after_mixing
from shardmr.plan.side_data import looked_up
from shardmr.run.loops.mix import Ending, Mixed, Name
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged


def for_loader(pipeline: Pipeline, shuffles: bool, max_failures: float, columns: tuple[str, ...]) -> Pipeline:
    return _Planner(shuffles, max_failures, columns).planned(
        packed_after_mixing(_flattened(_into_datasets(looked_up(pipeline))), _can_measure)
    )


@dataclass(frozen=True)
class _Planner:
    shuffles: bool
    max_failures: float
    columns: tuple[str, ...]

    def planned(self, pipeline: Pipeline, is_branch: bool = False) -> Pipeline:
        source, ops = self._with_stored_start(pipeline, is_branch)
        kept = self._without_loop_ops(ops)
        cut = after_last(kept, subsets.chooses)
        if isinstance(source, Mixed):
            return Pipeline(self._mix(source, kept[:cut]), kept[cut:])
        if isinstance(source, Exchanged) or cut:
            what = str(kept[cut - 1]) if cut else "loader"
            subset, first = subsets.as_subset(Pipeline(source, kept[:cut]), what, bool(self.max_failures))
            return Pipeline(subset, (*first, *kept[cut:]))
        return Pipeline(source, kept)

    def _with_stored_start(self, pipeline: Pipeline, is_branch: bool) -> Pipeline:
        """The stage ends after the last op that a loader cannot do, or else after a source that it cannot read."""
        source, ops = pipeline
        reasons = [(at + 1, why) for at in range(len(ops)) if (why := _obstacle(pipeline, at, is_branch))]
        if not reasons and not self._can_fetch(pipeline, is_branch):
            reasons = [(0, "a loader fetches samples in any order, and these can only be read from start to end")]
        if not reasons:
            return pipeline
        cut, why = reasons[-1]
        source, before = subsets.attaching(Pipeline(source, ops[:cut]), ops[cut:])
        last: tuple[Op, ...] = ()
        if isinstance(source, Subset) and self.columns:  # they would not outlast the stage otherwise
            source, last = replace(source, attached=(*source.attached, *self.columns)), (DropColumns(),)
        source, first = stored(Pipeline(source, before), why, self.max_failures, needs_keys=False)
        return Pipeline(source, (*first, *ops[cut:], *last))

    def _can_fetch(self, pipeline: Pipeline, is_branch: bool) -> bool:
        source = pipeline.source
        if isinstance(source, Exchanged):
            in_place = subsets.in_place(pipeline)
            return in_place is not None and in_place.source.can_seek()
        return not is_branch if source.is_mix else source.can_seek()

    def _without_loop_ops(self, ops: tuple[Op, ...]) -> tuple[Op, ...]:
        """The loader has its own ways to repeat, batch, shuffle, cache and run ahead."""
        kept: list[Op] = []
        for op in ops:
            if isinstance(op, Repeat):
                raise UsageError(f"A loader counts the epochs itself: loop over it once for each. Leave {op} out.")
            if isinstance(op, Batch):
                raise UsageError(f"A loader makes the batches itself. Leave {op} out, or use to_torch().")
            if isinstance(op, Shuffle) and not self.shuffles:
                raise UsageError(f"A loader does the shuffling itself. Leave {op} out, or leave shuffle=False out.")
            if op.packs and not _can_measure(kept):
                raise UsageError(
                    f"A loader measures the samples for {op} once, so a random op may come before it only if that is a "
                    "built-in one for images, and no function follows. Move the random op after it, or use stream."
                )
            if op.packs and self.max_failures:  # a bad sample cannot be measured, so those are found first
                from shardmr.ops.sequences import IsPackable

                kept.insert(min(before_draws(kept), len(kept) - 1), IsPackable(op))  # type: ignore[arg-type]
            if not (isinstance(op, Shuffle) or (isinstance(op, StreamOp) and op.is_hint)):
                kept.append(op)
        return tuple(kept)

    def _mix(self, mix: Mixed, first: tuple[Op, ...]) -> Mixed:
        """`first` are the ops after the mix, up to its last filter. Each dataset gets them, and loses weight by them."""
        whole = tuple(self.planned(_flattened(branch), True) for branch in mix.branches)
        if not first:
            return replace(mix, branches=whole)
        branches = tuple(self.planned(Pipeline(source, (*ops, *first)), True) for source, ops in whole)
        return replace(mix, branches=branches, unfiltered=tuple(branch.source for branch in whole))


def _can_measure(ops: Sequence[Op]) -> bool:
    """Whether a sample's lengths after these ops are the same in every epoch."""
    return all(
        isinstance(op, MapImage | Select | Shuffle)
        or (isinstance(op, Decode) and not op.runs_user_code)
        or op.stable_id in ("ReadSequences", "Pack")
        for op in ops[before_draws(ops) :]
    )


def _obstacle(pipeline: Pipeline, at: int, is_branch: bool) -> str | None:
    """Why a loader cannot do an op by itself, if it cannot."""
    op, earlier = pipeline.ops[at], pipeline.ops[:at]
    is_packed, is_slice = any(each.packs for each in earlier), isinstance(op, Take | Skip)
    if type(op) is Cache and count_draws(earlier):
        return "cache() keeps random draws"
    if op.packs and (is_branch or is_packed):
        return f"a loader packs only once, and in a mix only if every dataset ends with the same {op}"
    if subsets.chooses(op) and is_packed:
        return f"{op} chooses among packed rows"
    if is_slice and (pipeline.source.is_mix or any(isinstance(each, Shuffle | Repeat) for each in earlier)):
        return f"{op} depends on the order of a mix, a shuffle or a repeat"
    is_stream = isinstance(op, StreamOp) and not (op.is_hint or is_slice or isinstance(op, Repeat | Batch))
    return f"{op} changes the number of samples" if op.kind is OpKind.FLAT or is_stream else None


def _into_datasets(pipeline: Pipeline) -> Pipeline:
    """A `flat_map` after a mix goes to each of its datasets. Storing the mix would keep one draw of it, for all epochs."""
    source, ops = pipeline
    cut = after_last(ops, lambda op: op.kind is OpKind.FLAT)
    if not (isinstance(source, Mixed) and cut) or any(op.kind is OpKind.STREAM for op in ops[:cut]):
        return pipeline
    branches = tuple(_into_datasets(Pipeline(own.source, (*own.ops, *ops[:cut]))) for own in source.branches)
    return Pipeline(replace(source, branches=branches), ops[cut:])


def _flattened(pipeline: Pipeline) -> Pipeline:
    """A mix of mixes as one mix, where only ops that make one sample of each lie between them."""
    source = pipeline.source
    if not isinstance(source, Mixed):
        return pipeline
    if source.schedule:
        raise UsageError(
            "A loader's epochs have fixed shares, so it cannot follow a Schedule. Use stream in place of loader."
        )
    weighted: list[tuple[Pipeline, float, Name]] = []
    idle, members = list(source.names[len(source.branches) :]), list[Ending | Name]()
    for branch, weight, name in zip(map(_flattened, source.branches), source.weights, source.names, strict=False):
        inner = branch.source
        if isinstance(inner, Mixed) and all(op.kind in (OpKind.MAP, OpKind.SEEDED) for op in branch.ops):
            names: list[Name] = [f"{name}/{own}" for own in inner.names]
            branches = (Pipeline(each.source, (*each.ops, *branch.ops)) for each in inner.branches)
            weighted += zip(branches, (weight * share for share in inner.weights), names, strict=False)
            idle += names[len(inner.branches) :]
            members.append((inner.ending or Ending(inner.until_all, inner.names)).under(name))
        else:
            weighted.append((branch, weight, name))
            members.append(name)
    pipelines, weights, used = zip(*weighted, strict=True)
    ending = Ending(source.until_all, tuple(members)) if source.ending is None else source.ending
    return Pipeline(
        replace(source, branches=pipelines, weights=weights, names=(*used, *idle), ending=ending), pipeline.ops
    )
