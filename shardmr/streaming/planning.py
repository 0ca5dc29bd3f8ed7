"""The planning pass. It puts a pipeline in the form that a terminal runs, or says why it cannot. No sample is read."""

import math
from dataclasses import replace
from typing import NamedTuple

from shardmr.engine.processes.autotune import shown
from shardmr.errors import UsageError
from shardmr.ops.base import Op, OpKind, after_last, count_draws
from shardmr.ops.per_sample import Shuffle, gpus_of
from shardmr.ops.rewriting import fused
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.memory import Generated
from shardmr.streaming import subsets
from shardmr.streaming.blocks import StreamOp
from shardmr.streaming.ops.basic import Batch, Skip, Take, Unbatch
from shardmr.streaming.ops.memory_cache import Cache, Repeat
from shardmr.streaming.ops.mix import Mixed
from shardmr.streaming.ops.windows import Window
from shardmr.streaming.whole_stream import Streamed

_LOGGED_EPOCHS = 100


class Plan(NamedTuple):
    """What a terminal runs, and how, in words."""

    pipeline: Pipeline
    summary: str


def plan(pipeline: Pipeline, terminal: str, *, shuffle: bool = True) -> Plan:
    """The pipeline in the form that a terminal can run, or a `UsageError` that says why there is none.

    `terminal` is "loader", "write", or the name of anything else that runs as tasks. `shuffle` is the loader's.
    """
    if terminal == "loader":
        return Plan(_for_loader(pipeline, shuffle), "exact and resumable")
    last = after_last(pipeline.ops, lambda op: isinstance(op, Batch | Unbatch) or op.runs_user_code)
    if terminal == "write" and last and isinstance(batch := pipeline.ops[last - 1], Batch):
        raise UsageError(f"A shard holds samples, and {batch} makes batches. Add unbatch() before write.")
    check_ends(pipeline, terminal)
    # A task does the ops to one part. Those that need the whole stream become the one part of a new source.
    source, ops = pipeline
    cut = after_last(ops, lambda op: isinstance(op, StreamOp) and not op.is_hint)
    is_one_part = cut > 0 or source.is_mix
    rest = tuple(op for op in ops[cut:] if not isinstance(op, StreamOp))
    numbers = ", ".join(str(n) for n, op in enumerate(ops, 1) if n > cut and op.kind is not OpKind.STREAM)
    summary = (
        f"one Dask task {'for the whole stream' if is_one_part else 'a shard'}, which "
        + (f"runs {numbers} and the encoding together in its pool" if numbers else "copies the fields untouched")
        + ", then shuffles the shard" * any(isinstance(op, Shuffle) for op in rest)
    )
    if gpus_of(rest):
        summary = (
            "two Dask tasks a shard: one prepares the samples, and one on a GPU worker runs map_batches and writes"
        )
    return Plan(Pipeline(Streamed(Pipeline(source, ops[:cut])) if is_one_part else source, rest), summary)


def _for_loader(pipeline: Pipeline, shuffle: bool, is_branch: bool = False) -> Pipeline:
    """A subset, and ops that make one sample of each. The loader has its own ways to shuffle, cache and run ahead."""
    source, ops = _packed_after_mixing(pipeline)
    kept: list[Op] = []
    for at, op in enumerate(ops):
        is_packed = any(each.packs for each in kept)
        if isinstance(op, Repeat):
            raise UsageError(f"A loader counts the epochs itself: loop over it once for each. Leave {op} out.")
        if isinstance(op, Batch):
            raise UsageError(f"A loader makes the batches itself. Leave {op} out, or use to_torch().")
        if isinstance(op, Cache) and count_draws(ops[:at]):
            raise UsageError("A loader cannot keep random draws in cache(). Store them first, with cache(path).")
        if op.packs and (is_branch or count_draws(kept)):
            raise UsageError(
                f"A loader measures the samples for {op} once, so put it before random ops. In a mix, end every dataset "
                "with the same pack_sequences, or pack the mix."
            )
        is_of_shuffled = isinstance(op, Take | Skip) and any(isinstance(each, Shuffle) for each in ops[:at])
        if op.kind in (OpKind.MAP, OpKind.SEEDED, OpKind.BATCH) or (
            (op.packs or subsets.chooses(op)) and not (is_packed or is_of_shuffled)
        ):
            kept.append(op)
        elif isinstance(op, Shuffle) and not shuffle:
            raise UsageError(f"A loader does the shuffling itself. Leave {op} out, or leave shuffle=False out.")
        elif not keeps_count(op):
            raise not_one_to_one(op)
    if isinstance(source, Exchanged) or any(map(subsets.chooses, kept)):
        cut = after_last(kept, subsets.chooses)
        subset, first = subsets.as_subset(Pipeline(source, tuple(kept[:cut])), str(kept[cut - 1]) if cut else "loader")
        source, kept = subset, [*first, *kept[cut:]]
    if isinstance(source, Mixed):
        if any(branch.source.is_mix for branch in source.branches):
            raise UsageError("A mix within a mix cannot be loaded. Put all the datasets in one mix.")
        source = replace(source, branches=tuple(_for_loader(branch, shuffle, True) for branch in source.branches))
    else:
        check_can_seek(source.can_seek(), str(source))
    return Pipeline(source, tuple(kept))


def _packed_after_mixing(pipeline: Pipeline) -> Pipeline:
    """A mix of datasets that are packed alike, as one packed mix whose weights count items."""
    source, ops = pipeline
    if not isinstance(source, Mixed):
        return pipeline
    cuts = [after_last(branch.ops, lambda op: op.packs) - 2 for branch in source.branches]
    tails = [branch.ops[cut:] for branch, cut in zip(source.branches, cuts, strict=True)]
    if (
        min(cuts) < 0
        or any(tail != tails[0] for tail in tails)
        or any(count_draws(own.ops[:cut]) for own, cut in zip(source.branches, cuts, strict=True))
    ):
        return pipeline
    branches = tuple(
        Pipeline(branch.source, branch.ops[:cut]) for branch, cut in zip(source.branches, cuts, strict=True)
    )
    return Pipeline(replace(source, branches=branches, by_length=True), (*tails[0], *ops))


def check_can_seek(can_seek: bool, label: str) -> None:
    if not can_seek:
        raise UsageError(
            f"A loader needs samples that it can fetch in any order, and {label} can only be read from start to end. "
            "Store it first with write(folder), or use to_torch(), which has no exact resume."
        )


def not_one_to_one(op: Op) -> UsageError:
    return UsageError(
        f"{op} changes the number or the order of samples, so it cannot sit between stored shards and a loader. Store "
        "its result first, with write(folder) or cache(path), or use to_torch(), which has no exact resume."
    )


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
        window.log([source.parts()] * (epochs if epochs <= _LOGGED_EPOCHS else 1))
        window = replace(window, is_logged=True)
    return Pipeline(source, (*ops[:at], window, *ops[at:]))


def keeps_count(op: Op) -> bool:
    return (
        op.kind in (OpKind.MAP, OpKind.SEEDED)
        or op.is_per_sample
        or isinstance(op, Shuffle)
        or (isinstance(op, StreamOp) and op.is_hint)
    )


def mixes_slices(pipeline: Pipeline) -> bool:
    inner = pipeline.source.branches * pipeline.source.is_mix
    return any(mixes_slices(each) or any(isinstance(op, Take | Skip) for op in each.ops) for each in inner)


_NOTES = {
    OpKind.SEEDED: "random draws repeat",
    OpKind.FILTER: "drops samples",
    OpKind.FLAT: "changes the number of samples",
    OpKind.BATCH: "runs on batches within a shard",
}


class _Text(str):
    """Shows as itself in a notebook or at a prompt."""

    __repr__ = str.__str__


def explain(pipeline: Pipeline) -> str:
    lines = [str(pipeline.source)]
    if isinstance(pipeline.source, Exchanged):
        lines.append("  [an exchange: one Dask task a shard spills to scratch, and what follows reads the spills]")
    lines += [
        f"  {n}. {op}" + (f"  [{note}]" if (note := _note(op)) else "") for n, op in enumerate(fused(pipeline.ops), 1)
    ]
    for terminal in ("write", "loader"):
        try:
            lines.append(f"{terminal}: {plan(pipeline, terminal).summary}")
        except UsageError as error:
            lines.append(f"{terminal}: refused. {error}")
    return _Text("\n".join(lines))


def _note(op: Op) -> str | None:
    if parallel := getattr(op, "parallel", None):
        where = "in a loop or a job" if op.runs_user_code or op.downloads or parallel.processes else "in a loop"
        return f"{where}, on {shown(parallel.calls)} {'processes' if parallel.processes else 'threads'}"
    if getattr(op, "defers", False):
        return "fused with the next op, so that a JPEG is decoded and scaled once"
    if isinstance(op, Repeat) and op.keeps:
        return "what comes before runs once, and is kept"
    if op.packs:
        return "makes rows of each shard, or before a loader, anew each epoch"
    return "in a loop, later per-sample ops run on Dask" if isinstance(op, Window) else _NOTES.get(op.kind)
