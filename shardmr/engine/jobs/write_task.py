"""The task that makes one shard: it reads, runs the ops, writes, and commits. Running it twice is harmless."""

import functools
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass

from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.jobs.sinks import Sink
from shardmr.engine.jobs.state_writer import check_still_ours, code_id
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.tasks.failed_samples import Quarantine
from shardmr.engine.tasks.part_runner import PartRunner, with_retries
from shardmr.engine.tasks.stage_config import StageConfig
from shardmr.errors import TransientError
from shardmr.formats.tar.headers import BLOCK
from shardmr.sources.base import Part
from shardmr.storage import commits
from shardmr.storage.commits import Code, Commit, Ledger, Origin
from shardmr.storage.job_files import JobFiles
from shardmr.storage.location import Location


@dataclass(frozen=True)
class WriteTask:
    part: Pickled[Part]
    output: Location
    origin: Origin
    job: JobFiles
    allowance: float
    """How many more of the job's samples may fail."""
    sink: Sink
    inputs: str | None
    """Tells its job from one with the same code and outputs."""


Earlier = tuple[Ledger, tuple[tuple[str, str, str], ...]]
"""The account and the failures of a task that prepared the samples."""


def run_write_task(
    shared: tuple[StageConfig, Code], task: WriteTask, context: TaskContext, earlier: Earlier = (Ledger(), ())
) -> Commit:
    config, code = shared
    part = task.part.open()
    return with_retries(
        [part], lambda once: _committed(code, task) or _make(config, code, task, part, context, once, earlier)
    )


def _committed(code: Code, task: WriteTask) -> Commit | None:
    """The commit of another run of this task, if one has finished."""
    commit = commits.load_commit(task.output)
    if commit and code_id(commit.code) == code_id(code) and commit.origin == task.origin:
        return commits.confirm_commit(task.output, commit)
    return None


def _make(
    config: StageConfig,
    code: Code,
    task: WriteTask,
    part: Part,
    context: TaskContext,
    in_one_pass: bool,
    earlier: Earlier,
) -> Commit:
    output, started = task.output, time.monotonic()
    with ExitStack() as stack:
        file = stack.enter_context(output.create(commits.scratch_of(output.parent)))
        quarantine = Quarantine(output, stack)
        runner = PartRunner(config, part, context, task.allowance, quarantine)
        spent = functools.partial(context.spent, "write", where=runner.where)
        size, digest, blocks = task.sink.write(
            stack.enter_context(closing(runner.values(in_one_pass))), file, part, spent
        )
        since = time.time()
        context.check()
        check_still_ours(task.job, code_id(code), task.inputs)
        if commit := _committed(code, task):
            return commit
        quarantine.publish()  # the driver removes one that a shard has no use for
        version = file.publish()
    if quarantine.is_replaced():
        raise TransientError(f"The failed samples of {output} were replaced by another writer as it was committed")
    commit = Commit(
        size, digest, version, commits.home_of(output), earlier[0].then(runner.ledger()), sum(blocks) * BLOCK,
        task.origin, code, time.monotonic() - started, (*earlier[1], *quarantine.summary()),
    )  # fmt: skip
    commit = _record(output, commit, blocks)
    spent(since, items=0)
    return commit


def _record(output: Location, commit: Commit, blocks: list[int]) -> Commit:
    """Write the record, then make sure that it describes the file.

    Two runs of a task can publish in one order and record in the other. Whoever records last checks last, so that
    run finds out, and starts over.
    """
    while True:
        if commit.version is not None:
            commits.save_record(output, commit, blocks)
        confirmed = commits.confirm_commit(output, commit)
        if confirmed is None:
            raise TransientError(f"{output} was replaced by another writer as it was committed")
        if confirmed.version == commit.version:
            if commit.version is None:  # a store without versions
                commits.save_record(output, commit, blocks)
            return commit
        commit = confirmed
