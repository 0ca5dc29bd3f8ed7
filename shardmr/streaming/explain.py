"""Describe a dataset without running it."""

from collections.abc import Callable

from shardmr.errors import UsageError
from shardmr.ops.exchange_ops import Branch, Exchanged
from shardmr.ops.per_sample import Kind, Op, Shuffle, gpus_of
from shardmr.streaming import planning
from shardmr.streaming.autotune import shown
from shardmr.streaming.ops.memory_cache import Repeat
from shardmr.streaming.ops.windows import Window

_NOTES = {
    Kind.SEEDED: "random draws repeat",
    Kind.FILTER: "drops samples",
    Kind.FLAT: "changes the number of samples",
    Kind.BATCH: "runs on batches within a shard",
}


class _Text(str):
    """Shows as itself in a notebook or at a prompt."""

    __repr__ = str.__str__


def explain(branch: Branch) -> str:
    lines = [str(branch.source)]
    if isinstance(branch.source, Exchanged):
        lines.append("  [an exchange: one Dask task a shard spills to scratch, and what follows reads the spills]")
    lines += [f"  {n}. {op}" + (f"  [{note}]" if (note := _note(op)) else "") for n, op in enumerate(branch.ops, 1)]
    return _Text(
        "\n".join([*lines, f"write: {_or_refusal(_writing, branch)}", f"loader: {_or_refusal(_loading, branch)}"])
    )


def _note(op: Op) -> str | None:
    if parallel := getattr(op, "parallel", None):
        return f"in a loop, on {shown(parallel.calls)} {'processes' if parallel.processes else 'threads'}"
    if isinstance(op, Repeat) and op.keeps:
        return "what comes before runs once, and is kept"
    return "in a loop, later per-sample ops run on Dask" if isinstance(op, Window) else _NOTES.get(op.kind)


def _or_refusal(describe: Callable[[Branch], str], branch: Branch) -> str:
    try:
        return describe(branch)
    except UsageError as error:
        return f"refused. {error}"


def _writing(branch: Branch) -> str:
    source, ops = planning.for_writing(branch)
    numbers = [
        str(n) for n, op in enumerate(branch.ops, 1) if op.kind is not Kind.STREAM and any(op is own for own in ops)
    ]
    work = (
        f"runs {', '.join(numbers)} and the encoding together in its pool" if numbers else "copies the fields untouched"
    )
    shuffles = ", then shuffles the shard" * any(isinstance(op, Shuffle) for op in ops)
    if gpus_of(ops):
        return "two Dask tasks a shard: one prepares the samples, and one on a GPU worker runs map_batches and writes"
    tasks = "one Dask task for the whole stream" if isinstance(source, planning.Streamed) else "one Dask task a shard"
    return f"{tasks}, which {work}{shuffles}"


def _loading(branch: Branch) -> str:
    source, ops = planning.for_loader(branch)
    obstacles = [op for op in ops if not planning.keeps_count(op) and op.kind is not Kind.BATCH]
    obstacle = source.order if isinstance(source, Exchanged) else next(iter(obstacles), None)
    return f"not past {obstacle}; write its result first" if obstacle else "exact and resumable"
