"""The task of one shard pair: read, process in a pool, write, commit. Running it twice is harmless."""

import functools
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.jobs.state_writer import check_still_ours, code_id
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.tasks.failed_samples import Quarantine
from shardmr.engine.tasks.part_runner import PartRunner, StageConfig, with_retries
from shardmr.errors import SampleError, TransientError
from shardmr.formats import compression
from shardmr.formats.tar.headers import BLOCK
from shardmr.formats.tar.writer import Archive, Packed, pack
from shardmr.ops.base import Op
from shardmr.sources.base import Part
from shardmr.storage.commits import (
    Code,
    Commit,
    Ledger,
    Origin,
    confirm_commit,
    home_of,
    load_commit,
    save_record,
    scratch_of,
)
from shardmr.storage.job_files import JobFiles
from shardmr.storage.location import Location

_WRITE_BYTES = 2**20


@dataclass(frozen=True)
class Write(Op, id="Write"):
    """The last op of a job. It runs in the pool, so only encoded bytes come back."""

    quality: int
    span_name = "encode"

    def __str__(self) -> str:
        return "write"

    def function(self) -> Callable[..., Any]:
        return functools.partial(pack, quality=self.quality)


@dataclass(frozen=True)
class WriteTask:
    part: Pickled[Part]
    output: Location
    origin: Origin
    job: JobFiles
    allowance: float
    """How many more of the job's samples may fail."""
    is_redo: bool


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
    commit = load_commit(task.output)
    if commit and code_id(commit.code) == code_id(code) and commit.origin == task.origin:
        return confirm_commit(task.output, commit)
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
        file = stack.enter_context(output.create(scratch_of(output.parent)))
        archive = Archive(file.write, compression.by_name(output.name))
        quarantine = Quarantine(output, stack)
        runner = PartRunner(config, part, context, task.allowance, quarantine)
        spent = functools.partial(context.spent, "write", where=runner.where)
        _fill(archive, stack.enter_context(closing(runner.values(in_one_pass))), part, output, spent)
        since = time.time()
        digest = archive.finish()
        context.check()
        check_still_ours(task.job, code_id(code))
        if commit := _committed(code, task):
            return commit
        quarantine.publish(may_exist=task.is_redo)
        version = file.publish()
    commit = Commit(
        archive.size, digest, version, home_of(output), earlier[0].then(runner.ledger()), sum(archive.blocks) * BLOCK,
        task.origin, code, time.monotonic() - started, (*earlier[1], *quarantine.summary()),
    )  # fmt: skip
    commit = _record(output, commit, archive.blocks)
    spent(since, items=0)
    return commit


def _fill(
    archive: Archive, samples: Iterable[Packed], part: Part, output: Location, spent: Callable[..., None]
) -> None:
    held: list[bytes] = []
    size = 0

    def flush() -> None:
        since = time.time()
        archive.extend(held)
        spent(since, items=len(held))

    for packed in samples:
        if part.is_merged and archive.has_key(packed[0]):
            raise SampleError(
                f'Keys clash: {output} would hold two samples with the key "{packed[0]}", from {part.label}. '
                "Pass rekey=True to that op (--rekey) to give every sample a new key, or a function that makes one."
            )
        if refusal := archive.refusal(packed):
            raise SampleError(f"Cannot write {output} from {part.label}. {refusal}")
        held.append(packed[2])
        size += len(packed[2])
        if size >= _WRITE_BYTES:
            flush()
            held, size = [], 0
    flush()


def _record(output: Location, commit: Commit, blocks: list[int]) -> Commit:
    """Write the record, then make sure that it describes the file.

    Two runs of a task can publish in one order and record in the other. Whoever records last checks last, so that
    run finds out, and starts over.
    """
    while True:
        if commit.version is not None:
            save_record(output, commit, blocks)
        confirmed = confirm_commit(output, commit)
        if confirmed is None:
            raise TransientError(f"{output} was replaced by another writer as it was committed")
        if confirmed.version == commit.version:
            if commit.version is None:  # a store without versions
                save_record(output, commit, blocks)
            return commit
        commit = confirmed
