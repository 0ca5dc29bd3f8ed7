"""The task of one shard pair: read, process in a pool, write, commit. Running it twice is harmless."""

import functools
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from shardmr.engine import budget
from shardmr.engine.books import check_still_ours, code_id
from shardmr.engine.chunks import Chunker, Guarded, Program
from shardmr.engine.host import Host
from shardmr.engine.pool import imap
from shardmr.engine.quarantine import Quarantine
from shardmr.engine.shipping import Parcel
from shardmr.errors import DisorderError, SampleError, TransientError
from shardmr.ops.chain import Chunk, Outcome
from shardmr.ops.failures import Failure
from shardmr.ops.ops import Op, Shuffle
from shardmr.ops.sources import Part, ShardPart
from shardmr.shards import compression
from shardmr.shards.headers import BLOCK
from shardmr.shards.packing import Archive, Packed, pack
from shardmr.storage import records
from shardmr.storage.folders import JobFiles
from shardmr.storage.location import Location
from shardmr.storage.records import Code, Commit, Ledger, Origin
from shardmr.storage.store import retrying
from shardmr.storage.stored import Tally

_WRITE_BYTES = 2**20
_POOL_PAYS_SECONDS = 1.0


@dataclass(frozen=True)
class Write(Op):
    """The last op of a job. It runs in the pool, so only encoded bytes come back."""

    quality: int

    def __str__(self) -> str:
        return "write"

    def function(self) -> Callable[..., Any]:
        return functools.partial(pack, quality=self.quality)


@dataclass(frozen=True)
class Work:
    """What all of a job's tasks share."""

    program: Parcel[Program]
    early_shuffles: tuple[Shuffle, ...]
    shuffles: tuple[Shuffle, ...]
    code: Code
    blame: str
    batch_size: int | None
    pool: int | None
    ordered: bool
    timeout: float | None
    is_small: bool
    """Whether the job has too few shards for the driver to see in time that every sample fails."""


@dataclass(frozen=True)
class Task:
    part: Parcel[Part]
    output: Location
    origin: Origin
    job: JobFiles
    allowance: float
    """How many more of the job's samples may fail."""
    is_redo: bool


def run_task(work: Work, task: Task, host: Host) -> Commit:
    part = task.part.open()

    def attempt() -> Commit:
        if commit := _committed(work, task):
            return commit
        try:
            return _Attempt(work, task, part, host).run(part.stream)
        except DisorderError:
            if isinstance(part, ShardPart) and part.shard.is_once:
                raise
        return _Attempt(work, task, part, host).run(part.samples)

    # A read resumes by itself, but an upload that fails must start over, which a one-pass input rules out.
    return retrying(attempt) if part.is_repeatable else attempt()


def _committed(work: Work, task: Task) -> Commit | None:
    """The commit of another run of this task, if one has finished."""
    commit = records.load_commit(task.output)
    if commit and code_id(commit.code) == code_id(work.code) and commit.origin == task.origin:
        return records.confirm(task.output, commit)
    return None


class _Attempt:
    def __init__(self, work: Work, task: Task, part: Part, host: Host) -> None:
        self.work, self.task, self.part, self.host = work, task, part, host
        self.tally = Tally(check=host.check)
        self.started = time.monotonic()
        self.read = self.added = self.filtered = 0

    def run(self, read: Callable[[Tally], Generator[Any, None, None]]) -> Commit:
        output = self.task.output
        with ExitStack() as stack:
            draft = stack.enter_context(output.create(records.scratch_of(output.parent)))
            archive = Archive(draft.write, compression.by_name(output.name))
            quarantine = Quarantine(output, stack)
            try:
                self._fill(archive, quarantine, stack.enter_context(closing(self._outcomes(read(self.tally)))))
            except SampleError:
                if read == self.part.stream:
                    self._rule_out_disorder()
                raise
            digest = archive.finish()
            self.host.check()
            check_still_ours(self.task.job, code_id(self.work.code))
            if commit := _committed(self.work, self.task):
                return commit
            quarantine.publish(may_exist=self.task.is_redo)
            version = draft.publish()
        ledger = Ledger(self.read, self.added, len(archive.blocks), self.filtered, quarantine.count, self.tally.skipped)
        commit = Commit(
            archive.size, digest, version, records.home_of(output), ledger, sum(archive.blocks) * BLOCK,
            self.task.origin, self.work.code, time.monotonic() - self.started,
            tuple((failure.key, failure.op, failure.caught.summary[:500]) for failure in quarantine.first),
        )  # fmt: skip
        return _record(output, commit, archive.blocks)

    def _fill(self, archive: Archive, quarantine: Quarantine, outcomes: Iterator[tuple[Chunk, Outcome]]) -> None:
        samples = self._account(outcomes, quarantine)
        for shuffle in self.work.shuffles:
            samples = shuffle.function()(samples, self.part.name)
        held: list[bytes] = []
        size = 0
        for packed in samples:
            if refusal := archive.refusal(packed):
                raise SampleError(f"Cannot write {self.task.output} from {self.part.label}. {refusal}")
            held.append(packed[2])
            size += len(packed[2])
            if size >= _WRITE_BYTES:
                archive.extend(held)
                held, size = [], 0
        archive.extend(held)

    def _account(self, outcomes: Iterator[tuple[Chunk, Outcome]], quarantine: Quarantine) -> Iterator[Packed]:
        for chunk, outcome in outcomes:
            self.read += len(chunk.samples)
            self.added += outcome.added
            self.filtered += outcome.filtered
            for failure in outcome.failures:
                failure = replace(failure, url=failure.url or self.part.label)
                self._admit(failure, quarantine.count + 1)
                quarantine.add(failure, chunk.samples[failure.position - chunk.first])
            self.host.check()
            self.host.report(self.read, self._share_done())
            yield from outcome.values

    def _admit(self, failure: Failure, failed: int) -> None:
        if failed > self.task.allowance:
            spent = (
                f"That is failure {failed:,} in this shard, and one more than max_failures allows. "
                if failed > 1
                else ""
            )
            raise failure.error(spent + budget.ADVICE)
        if self.work.is_small and budget.HOPELESS_SAMPLES <= failed == self.read and self._share_done() < 0.5:
            raise failure.error(f"So did all {failed:,} samples before it. Fix the op, and run again.")

    def _outcomes(self, samples: Generator[Any, None, None]) -> Generator[tuple[Chunk, Outcome], None, None]:
        work, host = self.work, self.host
        chunker = Chunker(work.batch_size or (1 if work.timeout else None))
        for shuffle in work.early_shuffles:
            samples = shuffle.function()(samples, self.part.name)
        chunks = chunker.cut(samples, (0, self.part.draw_name))
        size = max(host.pool_size(work.pool), work.timeout is not None)
        if size == 0:
            run = chunker.timed(host.program(work.program)())
            for chunk in chunks:
                yield run(chunk)
                # Near a job's end cores fall idle, and a shard with much left takes them.
                if (size := host.pool_size(work.pool)) > 1 and self._seconds_left() > _POOL_PAYS_SECONDS:
                    break
            else:
                return
        guarded = Guarded(host.pool(work.program), work.blame, self.task.allowance < 1, work.timeout, host.check)
        yield from imap(chunker.timed(guarded), chunks, size, ordered=work.ordered, check=host.check)

    def _share_done(self) -> float:
        return min(self.tally.consumed / self.part.weight, 1) if self.part.weight else 0

    def _seconds_left(self) -> float:
        share = self._share_done() or 0.5
        return (time.monotonic() - self.started) * (1 - share) / share

    def _rule_out_disorder(self) -> None:
        """A sample may have failed only for lack of a field that comes later in the shard."""
        if isinstance(self.part, ShardPart) and not self.part.shard.is_once and not self.part.shard.record():
            for _ in self.part.stream(Tally(check=self.host.check)):
                self.host.check()


def _record(output: Location, commit: Commit, blocks: list[int]) -> Commit:
    """Write the record, then make sure that it describes the file.

    Two runs of a task can publish in one order and record in the other. Whoever records last checks last, so that
    run finds out, and starts over.
    """
    while True:
        if commit.version is not None:
            records.save_record(output, commit, blocks)
        confirmed = records.confirm(output, commit)
        if confirmed is None:
            raise TransientError(f"{output} was replaced by another writer as it was committed")
        if confirmed.version == commit.version:
            if commit.version is None:  # a store without versions
                records.save_record(output, commit, blocks)
            return commit
        commit = confirmed
