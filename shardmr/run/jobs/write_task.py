"""The task that makes one shard: it reads, runs the ops, writes, and commits. Running it twice is harmless."""

import functools
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import ChangedError, ShardError, TableError, TransientError
from shardmr.formats.tar_headers import BLOCK
from shardmr.processes.pickling import Pickled
from shardmr.run.jobs.earlier_downloads import load_notes, save_notes
from shardmr.run.jobs.retry import Retry
from shardmr.run.jobs.sinks import Sink
from shardmr.run.jobs.state_writer import check_still_ours
from shardmr.run.tasks.download_reuse import DownloadReuse, Downloads
from shardmr.run.tasks.failed_samples import Quarantine
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.removed_samples import RemovedSamples
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.sources.base import Part
from shardmr.sources.evidence import Witness
from shardmr.sources.shards import ShardPart
from shardmr.storage import commits, removals
from shardmr.storage.commits import Code, Commit, Origin, code_id
from shardmr.storage.job_files import JobFiles
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard

_SLOW_TO_SYNC = 8 * 2**20


class WriteTask(NamedTuple):
    part: Pickled[Part] | ShardPart
    """A plain shard has none of the user's code, and is quicker to send as it is."""
    output: Location
    origin: Origin
    job: JobFiles
    allowance: float
    """How many more of the job's samples may fail."""
    sink: Sink
    inputs: str | None
    """Tells its job from one with the same code and outputs."""
    merges: bool = False
    """Whether the output is there, and only its failed samples need to run."""
    evidence: str | None = None
    """Of the input, if an earlier stage has read that."""
    downloads: Pickled[Downloads] | None = None
    tombstones: tuple[str, ...] = ()
    """The names of the folder's."""


def run_write_task(shared: tuple[StageConfig, Code], task: WriteTask, context: TaskContext) -> Commit:
    config, code = shared
    if context.name:  # it is on a worker
        config.program.adopt_settings()
    part = task.part.open() if isinstance(task.part, Pickled) else task.part
    return with_retries([part], lambda once: _committed(code, task) or _make(config, code, task, part, context, once))


def _committed(code: Code, task: WriteTask) -> Commit | None:
    """The commit of another run of this task, if one has finished."""
    commit = commits.load_commit(task.output)
    if commit and code_id(commit.code) == code_id(code) and commit.origin == task.origin:
        return commits.confirm_commit(task.output, commit)
    return None


def _make(
    config: StageConfig, code: Code, task: WriteTask, part: Part, context: TaskContext, in_one_pass: bool
) -> Commit:
    output, started = task.output, time.monotonic()
    with ExitStack() as stack:
        file = stack.enter_context(output.create(commits.scratch_of(output.parent)))
        quarantine = Quarantine(output, stack)
        retry = _retry_of(task) if task.merges and config.is_traced and part.has_stable_rows else None
        witness, only = Witness(part), retry.failed_at if retry else None
        tombstones = removals.tombstones_in(output.parent, task.tombstones)
        removed = RemovedSamples(tombstones, output, task.origin, task.inputs, bool(task.downloads))
        reuse = (
            DownloadReuse(task.downloads.open(), task.sink.encoder().function(), removed if tombstones else None)
            if task.downloads
            else None
        )
        runner = PartRunner(config, part, context, task.allowance, quarantine, None, only, witness, reuse)
        spent = functools.partial(context.spent, "write", where=runner.where)
        values: Iterator[Any] = stack.enter_context(closing(runner.values(in_one_pass)))
        if retry and runner.trace:
            old = stack.enter_context(closing(_kept(task, retry.commit, context)))
            values = retry.merged(old, values, runner.trace)
        values = removed.others(values) if tombstones else values
        size, digest, blocks = task.sink.write(reuse.listing(values) if reuse else values, file, part, spent)
        if reuse:
            kept = load_notes(output, retry.commit.digest) if retry else {}
            save_notes(output, digest, kept | reuse.notes, reuse.keys)
        ledger, failed_at = runner.ledger(), runner.trace.failed_at() if runner.trace and part.has_stable_rows else None
        if retry and runner.trace:
            ledger, failed_at = retry.ledger(ledger), retry.still_failed_at(runner.trace)
        ledger, failed_at = removals.without(ledger, failed_at, removed.places)
        since = time.time()
        context.check()
        check_still_ours(task.job, code_id(code), task.inputs)
        if commit := _committed(code, task):
            return commit
        if size > _SLOW_TO_SYNC:
            context.give_way()
        quarantine.publish()  # the driver removes one that a shard has no use for
        version = file.publish()
    if quarantine.is_replaced():
        raise TransientError(f"The failed samples of {output} were replaced by another writer as it was committed")
    commit = Commit(
        size, digest, version, commits.home_of(output), ledger, sum(blocks) * BLOCK,
        task.origin, code, time.monotonic() - started, tuple(quarantine.summary()),
        task.evidence or witness.evidence(failed_at or ()),
    )  # fmt: skip
    commit = _record(output, commit, blocks, failed_at)
    if task.merges:
        commits.retry_record_of(output).remove()
    spent(since, items=0)
    return commit


def _retry_of(task: WriteTask) -> Retry | None:
    retry = Retry.load(commits.retry_record_of(task.output))
    return retry if retry and commits.confirm_commit(task.output, retry.commit) else None


def _kept(task: WriteTask, commit: Commit, context: TaskContext) -> Generator[Any, None, None]:
    """The output's present samples, encoded. If the file is not as recorded, the task starts over without it."""
    try:
        yield from task.sink.reread(StoredShard(task.output, task.output.stat()), commit, context.check)
    except (ShardError, TableError, ChangedError) as error:
        commits.retry_record_of(task.output).remove()
        raise TransientError(str(error)) from None


def _record(output: Location, commit: Commit, blocks: list[int], failed_at: dict[int, int] | None) -> Commit:
    """Write the record, then make sure that it describes the file.

    Two runs of a task can publish in one order and record in the other. Whoever records last checks last, so that
    run finds out, and starts over.
    """
    while True:
        if commit.version is not None:
            commits.save_record(output, commit, blocks, failed_at)
        confirmed = commits.confirm_commit(output, commit)
        if confirmed is None:
            raise TransientError(f"{output} was replaced by another writer as it was committed")
        if confirmed.version == commit.version:
            if commit.version is None:  # a store without versions
                commits.save_record(output, commit, blocks, failed_at)
            return commit
        commit = confirmed
