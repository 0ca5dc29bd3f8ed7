"""`plan` gives the stages that a terminal runs, or says why there are none."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardmr.common.errors import UsageError
from shardmr.ops.base import after_last
from shardmr.ops.loop_ops import Batch, Unbatch
from shardmr.plan.for_loader import for_loader
from shardmr.plan.for_tasks import as_one_task, in_parallel
from shardmr.plan.subsets import attaching
from shardmr.sources.base import Pipeline


@dataclass(frozen=True)
class Needs:
    """What a terminal asks of its input."""

    terminal: str
    """Its name, for errors."""
    reads: Literal["parts", "shards", "any order"] = "parts"
    """A task for each part; the same, to write samples; or single samples, as a loader does."""
    shuffles: bool = True
    max_failures: float = 0
    """For a loader, how many bad samples it may go on without."""
    columns: tuple[str, ...] = ()
    """And the names in its options, which may be columns."""


class Plan(NamedTuple):
    """The last stage. Its source holds the earlier ones, which `stages.stages_before` lists."""

    pipeline: Pipeline
    as_one_task: Pipeline | None = None
    """For a job that could also give one shard, that form of it."""


def plan(pipeline: Pipeline, needs: Needs) -> Plan:
    if needs.reads == "any order":
        return Plan(attaching(for_loader(pipeline, needs.shuffles, needs.max_failures, needs.columns)))
    if needs.reads == "parts":
        return Plan(in_parallel(as_one_task(pipeline, needs.terminal))[0])
    last = after_last(pipeline.ops, lambda op: isinstance(op, Batch | Unbatch) or op.runs_user_code)
    if last and isinstance(batch := pipeline.ops[last - 1], Batch):
        raise UsageError(f"A shard holds samples, and {batch} makes batches. Add unbatch() before write.")
    return Plan(*in_parallel(as_one_task(pipeline, needs.terminal)))
