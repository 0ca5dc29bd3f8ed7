"""Describe a dataset without running it."""

from collections.abc import Sequence

from shardmr.ops.across import Exchanged
from shardmr.ops.ops import Kind, Op, Shuffle
from shardmr.ops.sources import Source

_NOTES = {
    Kind.SEEDED: "random draws repeat",
    Kind.FILTER: "drops samples",
    Kind.FLAT: "changes the number of samples",
    Kind.BATCH: "runs on batches within a shard",
}


class _Text(str):
    """Shows as itself in a notebook or at a prompt."""

    __repr__ = str.__str__


def explain(source: Source, ops: Sequence[Op]) -> str:
    lines = [str(source)]
    lines += [
        f"  {number}. {op}" + (f"  [{_NOTES[op.kind]}]" if op.kind in _NOTES else "")
        for number, op in enumerate(ops, 1)
    ]
    in_pool = [str(number) for number, op in enumerate(ops, 1) if op.kind is not Kind.STREAM]
    work = (
        f"runs {', '.join(in_pool)} and the encoding together in its pool" if in_pool else "copies the fields untouched"
    )
    shuffles = ", then shuffles the shard" if any(isinstance(op, Shuffle) for op in ops) else ""
    lines.append(f"write: one Dask task a shard, which {work}{shuffles}")
    if isinstance(source, Exchanged):
        lines.insert(1, "  [an exchange: one Dask task a shard spills to scratch, and what follows reads the spills]")
    obstacle = (
        source.order
        if isinstance(source, Exchanged)
        else next((op for op in ops if op.kind in (Kind.FILTER, Kind.FLAT)), None)
    )
    lines.append(f"loader: not past {obstacle}; write its result first" if obstacle else "loader: exact and resumable")
    return _Text("\n".join(lines))
