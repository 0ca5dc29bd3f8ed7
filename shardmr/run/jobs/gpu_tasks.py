"""The two tasks of a shard with a GPU op. Any worker runs the earlier ops into a spill, and a GPU worker the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmr.cluster.task_context import TaskContext
from shardmr.ops.base import Op, count_draws
from shardmr.ops.exchange_ops import Staged
from shardmr.ops.per_sample import gpus_of
from shardmr.ops.task_ends import Rank
from shardmr.processes.pickling import Pickled
from shardmr.run.exchange import spills
from shardmr.run.exchange.spills import Bucket, Mapper, SpillSummary
from shardmr.run.jobs.write_task import WriteTask, run_write_task
from shardmr.run.tasks.options import Options
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.sources.base import Part
from shardmr.storage.commits import Code, Commit
from shardmr.storage.location import Location


@dataclass(frozen=True)
class GpuStages:
    """What the tasks of such a job share."""

    before: StageConfig
    after: StageConfig
    code: Code

    @classmethod
    def of(cls, ops: Sequence[Op], last: Op, options: Options, parts: int, code: Code) -> "GpuStages":
        cut = next(at for at, op in enumerate(ops) if gpus_of([op]))
        draws = count_draws(ops[:cut])
        before = StageConfig.of(ops[:cut], Rank(Staged(None, None), 0), replace(options, ordered=True), parts)
        return cls(before, StageConfig.of(ops[cut:], last, options, parts, first_draw=draws), code)


def prepare(stages: GpuStages, argument: tuple[WriteTask, Location], context: TaskContext) -> SpillSummary:
    task, spill = argument
    filed = task.output.parent / f"stage0-{task.output.name}"
    mapper = Mapper(Pickled([task.part.open()]), 0, spill, 1, task.allowance, filed)
    return spills.run_mapper(stages.before, mapper, context)


def finish(
    stages: GpuStages, argument: tuple[tuple[WriteTask, Location], SpillSummary], context: TaskContext
) -> Commit:
    (task, spill), summary = argument
    whole: Part = task.part.open()
    part = Bucket(Staged(None, None), 0, [(spill, 0, summary.size)], None, summary.size)
    part.name, part.label, part.duplicate_index, part.is_merged = whole.name, whole.label, whole.duplicate_index, False
    task = replace(task, part=Pickled(part), allowance=task.allowance - summary.ledger.failed)
    task = replace(task, evidence=task.evidence or summary.evidence[0])
    commit = run_write_task((stages.after, stages.code), task, context, (summary.ledger, summary.failures))
    spill.remove()
    return commit
