"""Writes a job's header, heartbeat and manifest into each folder that the job writes to."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from shardmr.common.errors import JobError, StorageError
from shardmr.common.threads import map_io
from shardmr.run.jobs.plan import JobPlan, Pair
from shardmr.run.jobs.retry import failed_at_of, set_record_aside
from shardmr.storage import commits
from shardmr.storage.commits import Commit, code_id
from shardmr.storage.job_files import (
    HEARTBEAT_SECONDS,
    Folder,
    Header,
    JobFiles,
    State,
    io_threads,
    list_jobs,
    shuffled_place,
)
from shardmr.storage.location import Location

_LIKELY_UPLOADS = 64
_RECORD_SECONDS = 15.0  # longer than the retries of one write, and shorter than a silence that means "vanished"


def check_still_ours(job: JobFiles, code: str, inputs: str | None) -> None:
    state = job.state()
    if state is None or state.code != code or state.inputs not in (inputs, None):
        raise JobError(
            f"Another job has taken over {job.folder}, or its records were removed, so this one stops. "
            "Let that job finish, or write elsewhere."
        )


class JobStateWriter:
    def __init__(self, plan: JobPlan, run: str, on_beat: Callable[[JobFiles], None]) -> None:
        self._plan, self._on_beat = plan, on_beat
        reused = sum(not pair.reason for pair in plan.pairs)
        inputs = commits.short_hash([pair.origin for pair in plan.pairs])
        self.state = State(
            "running", code_id(plan.code), time.time(), time.time(), run=run, reused=reused, inputs=inputs
        )
        self.jobs = {
            location: JobFiles(location, commits.short_hash(sorted(pair.output.name for pair in pairs)))
            for location, (_, pairs) in plan.folders.items()
        }
        self.lost: JobError | None = None
        """Set by the heartbeat if the folder is no longer this job's."""
        self._stop = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="shardmr-heartbeat", daemon=True)

    def open(self) -> None:
        """Claim the outputs. From here on, any record that one of them has is current."""
        self._each(self._open)
        self._heartbeat.start()

    def close(self, word: str, error: str | None = None) -> None:
        self._stop.set()
        self._heartbeat.join()
        self.state = replace(self.state, state=word, error=error, heartbeat=time.time(), in_progress=0)
        self._each(self._close)

    def _each(self, act: Callable[[JobFiles, Folder, list[Pair]], None]) -> None:
        map_io(lambda location: act(self.jobs[location], *self._plan.folders[location]), self.jobs)

    def _open(self, job: JobFiles, folder: Folder, pairs: list[Pair]) -> None:
        names = [pair.output.name for pair in pairs]
        order = sorted(range(len(names)), key=lambda at: shuffled_place(names[at]))
        redone = [names[at] for at in order if pairs[at].reason]
        covered = {*names, *(leftover.name for leftover in self._plan.leftovers)}
        others = [other for other in folder.jobs if other.id != job.id and not covered.isdisjoint(other.header.outputs)]
        if folder.jobs:
            folder.sweep(set(names), redone[:_LIKELY_UPLOADS], job if self._plan.task else None)
        is_first = job is next(iter(self.jobs.values())) and any(self._plan.upstream)
        upstream = self._plan.upstream.to_json() if is_first else None
        job.save_state(self.state)
        plan, inputs = self._plan, [pair.origin.name for pair in pairs]
        job.save_header(
            Header(plan.pattern, names, inputs, order, upstream, plan.was_extended, plan.began_with_one, plan.task)
        )
        list_jobs(folder.location)
        for stale in [job, *others] if redone else []:
            stale.file("manifest").remove()
        map_io(set_record_aside, [pair.output for pair in pairs if pair.merges], io_threads(folder.location))
        recorded = [commits.record_of(folder.location / name) for name in redone if name in folder.recorded]
        map_io(Location.remove, recorded, io_threads(folder.location))
        for leftover in (own for own in plan.leftovers if own.parent == folder.location):
            for file in (commits.record_of(leftover), commits.quarantine_of(leftover), leftover):
                file.remove()
        for other in (own for own in plan.superseded if own.folder == folder.location and own.id != job.id):
            other.remove()
        for other in others:
            # This job replaces an earlier one if it covers all that the other has made.
            is_live = (state := other.state()) is not None and state.word == "running"
            if covered.issuperset(other.header.outputs if is_live else folder.files.keys() & other.header.outputs):
                other.remove()

    def _close(self, job: JobFiles, _: Folder, pairs: list[Pair]) -> None:
        try:
            check_still_ours(job, self.state.code, self.state.inputs)
        except JobError:
            if self.state.state == "done":
                raise
            return
        folder = Folder(job.folder)
        unfinished = sorted((pair.output.name for pair in pairs if not pair.commit), key=shuffled_place)
        folder.sweep(
            {pair.output.name for pair in pairs}, unfinished[:_LIKELY_UPLOADS], job if self._plan.task else None
        )
        _remove_unused_quarantines(pairs)
        if self.state.state == "done":
            try:
                for pair in pairs:
                    pair.commit = _final_commit(folder, pair)
            except JobError as error:
                job.save_state(replace(self.state, state="failed", error=str(error)))
                raise
            job.save_manifest({pair.output.name: pair.commit for pair in pairs if pair.commit})
        job.save_state(self.state)
        list_jobs(job.folder)

    def _beat(self) -> None:
        def beat(job: JobFiles, *_: object) -> None:
            check_still_ours(job, self.state.code, self.state.inputs)
            job.save_state(replace(self.state, heartbeat=time.time()))
            self._on_beat(job)

        while not self._stop.wait(HEARTBEAT_SECONDS):
            try:
                with suppress(StorageError):  # the tasks will meet the same trouble, and report it
                    self._each(beat)
            except JobError as error:
                self.lost = error
                return


def _remove_unused_quarantines(pairs: list[Pair]) -> None:
    """Those of an earlier run, or of a rival whose shard did not stay."""
    present = commits.quarantine_of(pairs[0].output).parent.entries()
    for pair in pairs if present else ():
        if pair.commit and (file := commits.quarantine_of(pair.output)).name in present:
            commit = commits.load_commit(pair.output)
            if commit and not commit.ledger.failed:
                file.remove()


def _final_commit(folder: Folder, pair: Pair) -> Commit:
    """The commit of the file that is there now, which a second run of the task may have replaced."""
    assert pair.commit is not None
    stat = folder.files.get(pair.output.name)
    if stat and pair.commit.describes(stat):
        return pair.commit
    # That run publishes its file first and its record next, so the record may still be on its way.
    deadline = time.monotonic() + (_RECORD_SECONDS if stat else 0)
    while (commit := _recorded_commit(pair.output)) is None:
        if time.monotonic() >= deadline:
            raise JobError(f"{pair.output} was removed or replaced while the job ran. Run the job again to restore it.")
        time.sleep(0.1)
    if commit.origin.version != pair.commit.origin.version:
        raise JobError(f"Another job has replaced {pair.output}, from {commit.origin.name}. Write elsewhere.")
    return commit


def _recorded_commit(shard: Location) -> Commit | None:
    """What the record says, if that is true of the file."""
    record = commits.load_record(shard)
    commit = commits.confirm_commit(shard, record[0]) if record else None
    if record and commit and commit != record[0]:
        commits.save_record(shard, commit, record[1], failed_at_of(shard))
    return commit
