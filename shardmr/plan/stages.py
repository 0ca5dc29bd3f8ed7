"""Lists the stages of a plan in words, for `explain`."""

from collections.abc import Iterator
from typing import NamedTuple

from shardmr.common.errors import UsageError
from shardmr.ops.base import Op, OpKind, shown
from shardmr.ops.columns import ColumnSpec
from shardmr.ops.exchange_ops import InOrder
from shardmr.ops.loop_ops import Repeat, Window
from shardmr.ops.per_sample import MapAsync, Shuffle, is_model
from shardmr.ops.rewriting import fused
from shardmr.plan.for_stream import for_stream
from shardmr.plan.planner import Needs, plan
from shardmr.run.loops.whole_stream import Streamed
from shardmr.run.stored import Cached, Stored
from shardmr.run.views.near import Near
from shardmr.run.views.steps import Filtered
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Pipeline, Source
from shardmr.sources.exchanged import Exchanged

_NOTES = {
    OpKind.SEEDED: "random draws repeat",
    OpKind.FILTER: "drops samples",
    OpKind.FLAT: "changes the number of samples",
    OpKind.BATCH: "runs on batches within a shard",
}


class Stage(NamedTuple):
    runs: str
    stores: str
    why: str
    """Why it ends there."""


def stages_before(source: Source) -> Iterator[Stage]:
    """The stages that make a source, in the order in which they run."""
    for branch in source.branches:
        yield from stages_before(branch.source)
    match source:
        case Exchanged(order=InOrder()):
            for branch in source.branches:
                if branch.ops or not branch.source.can_seek():
                    yield Stage(str(branch), "spills", f"{source.order} has to count its samples")
        case Exchanged():
            for branch in source.branches:
                yield Stage(str(branch), "spills", f"{source.order} moves samples between shards")
            if source.order.groups and source.ordered:
                yield Stage(str(source.order), "spills", "its results go back into the input's order")
        case Stored():
            yield from stages_before(source.pipeline.source)
            yield Stage(str(source), "shards, for this run", source.why)
        case Cached():
            yield from stages_before(source.pipeline.source)
            yield Stage(str(source.pipeline), f"shards, in {source.folder}", "cache(path) asks for it")
        case Streamed():
            yield from stages_before(source.pipeline.source)
        case Subset():
            yield from stages_before(source.inner)
            for step in source.steps:
                definer = step.column if isinstance(step, Filtered) else step
                if isinstance(definer, ColumnSpec | Near):
                    stores = "a column, for later runs too" if definer.is_lasting else "a column, for this run"
                    yield Stage(
                        f"{getattr(definer, 'name', definer)} on {source.inner}",
                        stores,
                        "samples are chosen before they are read",
                    )


class _Text(str):
    """Shows as itself in a notebook or at a prompt."""

    __repr__ = str.__str__


def explain(pipeline: Pipeline) -> str:
    lines = [str(pipeline.source)]
    lines += [
        f"  {n}. {op}" + (f"  [{note}]" if (note := _note(op)) else "") for n, op in enumerate(fused(pipeline.ops), 1)
    ]
    for needs in (Needs("write", "shards"), Needs("loader", "any order")):
        try:
            last = plan(pipeline, needs).pipeline
        except UsageError as error:
            lines.append(f"{needs.terminal}: refused. {error}")
            continue
        lines.append(f"{needs.terminal}: {_job(pipeline, last) if needs.reads == 'shards' else 'exact and resumable'}")
        for n, stage in enumerate(stages_before(last.source), 1):
            lines.append(
                f"  stage {n}, before that, runs {stage.runs}\n    It stores {stage.stores}, since {stage.why}."
            )
    try:
        for_stream(pipeline)
        lines.append("stream: exact and resumable, with the ops on the fly")
    except UsageError as error:
        lines.append(f"stream: refused. {error}")
    return _Text("\n".join(lines))


def _job(pipeline: Pipeline, last: Pipeline) -> str:
    in_task = {id(op) for op in last.ops if op.kind is not OpKind.STREAM and not is_model(op)}
    numbers = ", ".join(str(n) for n, op in enumerate(pipeline.ops, 1) if id(op) in in_task)
    tasks = "one Dask task for the whole stream" if isinstance(last.source, Streamed) else "one Dask task a shard"
    work = f"runs {numbers} and the encoding together in its pool" if numbers else "copies the fields untouched"
    if models := ", ".join(str(n) for n, op in enumerate(pipeline.ops, 1) if is_model(op) and op in last.ops):
        work = f"{work if numbers else 'encodes the results'}, and sends batches to the loaded copies of {models}"
    shuffles = any(isinstance(op, Shuffle) for op in last.ops)
    return f"{tasks}, which {work}{', then shuffles the shard' if shuffles else ''}"


def _note(op: Op) -> str | None:
    if isinstance(op, MapAsync):
        return f"up to {op.calls:,} calls in flight"
    if is_model(op):
        needs = f"{op.gpus:g} GPU{'s' * (op.gpus > 1)} for each copy" if op.gpus else "a copy for each thread"
        return f"{needs}, with batches {'across shards' if op.across_shards else 'within a shard'}"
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
