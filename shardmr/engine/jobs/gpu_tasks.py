"""A shard with a GPU op takes two tasks: any worker prepares its samples into a spill, and a GPU worker finishes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmr.engine.cluster.task_context import Host
from shardmr.engine.exchange import spills
from shardmr.engine.exchange.spills import Bucket, Mapper, Rank, Summary
from shardmr.engine.jobs.write_task import Task, run_task
from shardmr.engine.processes.pickling import Parcel
from shardmr.engine.tasks.options import Options
from shardmr.engine.tasks.part_runner import Work
from shardmr.ops.base import Kind, Op
from shardmr.ops.exchange_ops import Reshard
from shardmr.ops.per_sample import gpus_of
from shardmr.sources.base import Part
from shardmr.storage.commits import Code, Commit
from shardmr.storage.location import Location


@dataclass(frozen=True)
class _InOrder(Reshard):
    def __str__(self) -> str:
        return "preparing for the GPU"


@dataclass(frozen=True)
class Relay:
    """What the tasks of such a job share."""

    before: Work
    after: Work
    code: Code

    @classmethod
    def of(cls, ops: Sequence[Op], last: Op, options: Options, parts: int, code: Code) -> "Relay":
        cut = next(at for at, op in enumerate(ops) if gpus_of([op]))
        draws = sum(op.kind is Kind.SEEDED for op in ops[:cut])
        before = Work.of(ops[:cut], Rank(_InOrder(None, None), 0), replace(options, ordered=True), parts)
        return cls(before, Work.of(ops[cut:], last, options, parts, first_draw=draws), code)


def prepare(relay: Relay, argument: tuple[Task, Location], host: Host) -> Summary:
    task, spill = argument
    filed = task.output.parent / f"stage0-{task.output.name}"
    mapper = Mapper(Parcel([task.part.open()]), 0, spill, 1, task.allowance, filed)
    return spills.run_mapper(relay.before, mapper, host)


def finish(relay: Relay, argument: tuple[tuple[Task, Location], Summary], host: Host) -> Commit:
    (task, spill), summary = argument
    whole: Part = task.part.open()
    part = Bucket(_InOrder(None, None), 0, [(spill, 0, summary.size)], None, summary.size)
    part.name, part.label, part.namesakes, part.is_merged = whole.name, whole.label, whole.namesakes, False
    task = replace(task, part=Parcel(part), allowance=task.allowance - summary.ledger.failed)
    commit = run_task((relay.after, relay.code), task, host, (summary.ledger, summary.failures))
    spill.remove()
    return commit
