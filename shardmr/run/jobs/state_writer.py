"""Writes a job's header, heartbeat and manifest into each folder that the job writes to."""

import itertools
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardmr.common.errors import JobError, StorageError
from shardmr.common.lazy import Lazy
from shardmr.common.threads import map_io
from shardmr.run.jobs.pairs import Pair, Pairs
from shardmr.run.jobs.plan import JobPlan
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
)
from shardmr.storage.location import Location

_LIKELY_UPLOADS = 64
_LEAST_PIECE, _LARGEST_PIECE = 2000, 50_000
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
        reused = plan.pairs.table.reasons.count(None)
        inputs = commits.short_hash_of_list(pair.origin for pair in plan.pairs)
        self.state = State(
            "running", code_id(plan.code), time.time(), time.time(), run=run, reused=reused, inputs=inputs
        )
        self.jobs = {location: JobFiles(location, pairs.job_id) for location, (_, pairs) in plan.folders.items()}
        self.lost: JobError | None = None
        """Set by the heartbeat if the folder is no longer this job's."""
        self._unlisted = {location: array("i") for location in self.jobs}
        """The finished pairs that are in no manifest yet."""
        self._stop, self._pieces = threading.Event(), itertools.count()
        self._heartbeat = threading.Thread(target=self._beat, name="shardmr-heartbeat", daemon=True)

    def open(self) -> None:
        """Claim the outputs. From here on, any record that one of them has is current."""
        self._each(self._open)
        self._heartbeat.start()

    def note_commit(self, pair: Pair) -> None:
        self._unlisted[pair.folder].append(pair.number)

    def close(self, word: str, error: str | None = None) -> None:
        self._stop.set()
        self._heartbeat.join()
        self.state = replace(self.state, state=word, error=error, heartbeat=time.time(), in_progress=0)
        self._each(self._close)

    def _each(self, act: Callable[[JobFiles, Folder, Pairs], None]) -> None:
        map_io(lambda location: act(self.jobs[location], *self._plan.folders[location]), self.jobs)

    def _open(self, job: JobFiles, folder: Folder, pairs: Pairs) -> None:
        names, table, numbers = pairs.names(), pairs.table, pairs.numbers
        order = array("i", sorted(range(len(names)), key=lambda at: table.places[numbers[at]]))
        redone = [names[at] for at in order if table.reasons[numbers[at]]]
        covered = {*names, *(leftover.name for leftover in self._plan.leftovers)}
        others = [other for other in folder.jobs if other.id != job.id and not covered.isdisjoint(other.header.outputs)]
        if folder.jobs:
            folder.sweep(covered, redone[:_LIKELY_UPLOADS], job if self._plan.task else None)
        is_first = job is next(iter(self.jobs.values())) and any(self._plan.upstream)
        upstream = self._plan.upstream.to_json() if is_first else None
        job.save_state(self.state)
        plan, inputs = self._plan, Lazy(lambda pair: pair.origin.name, pairs)
        job.save_header(
            Header(plan.pattern, names, inputs, order, upstream, plan.was_extended, plan.began_with_one, plan.task)
        )
        list_jobs(folder.location)
        is_stale = bool(redone and (others or not folder.listed.keys().isdisjoint(redone)))
        for stale in [job, *others] if is_stale else []:
            stale.remove_manifests()
        listed = folder.listed if redone and not is_stale else {}
        self._unlisted[job.folder].extend(own for own in pairs.done().numbers if table.names[own] not in listed)
        map_io(set_record_aside, [pair.output for pair in pairs.having(table.merging)], io_threads(folder.location))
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
        plan.folders[job.folder] = Folder(job.folder), pairs  # its listings are large, and out of date

    def _save_piece(self, job: JobFiles, pairs: Pairs) -> None:
        """So that a rerun of a large job, or its status, need not read every record."""
        unlisted = self._unlisted[job.folder]
        if len(some := unlisted[:_LARGEST_PIECE]) >= _LEAST_PIECE:
            job.save_manifest(_named_commits(Pairs(pairs.table, some)), f"{self.state.run}-{next(self._pieces)}")
            del unlisted[: len(some)]

    def _close(self, job: JobFiles, _: Folder, pairs: Pairs) -> None:
        try:
            check_still_ours(job, self.state.code, self.state.inputs)
        except JobError:
            if self.state.state == "done":
                raise
            return
        folder = Folder(job.folder)
        likely = pairs.done(False).in_order_of_work()[:_LIKELY_UPLOADS].names()
        folder.sweep(set(pairs.names()), likely, job if self._plan.task else None)
        _remove_unused_quarantines(pairs)
        if self.state.state == "done":
            try:
                for pair, commit in pairs.made():
                    if not ((stat := folder.files.get(pair.name)) and commit.describes(stat)):
                        pair.commit = _final_commit(pair.output, commit, stat is not None)
            except JobError as error:
                job.save_state(replace(self.state, state="failed", error=str(error)))
                raise
            job.save_manifest(_named_commits(pairs))
            job.remove_manifests("manifest-")
        job.save_state(self.state)
        list_jobs(job.folder)

    def _beat(self) -> None:
        def beat(job: JobFiles, _: Folder, pairs: Pairs) -> None:
            check_still_ours(job, self.state.code, self.state.inputs)
            job.save_state(replace(self.state, heartbeat=time.time()))
            self._on_beat(job)
            self._save_piece(job, pairs)

        while not self._stop.wait(HEARTBEAT_SECONDS):
            try:
                with suppress(StorageError):  # the tasks will meet the same trouble, and report it
                    self._each(beat)
            except JobError as error:
                self.lost = error
                return


def _remove_unused_quarantines(pairs: Pairs) -> None:
    """Those of an earlier run, or of a rival whose shard did not stay."""
    present = commits.quarantine_of(pairs[0].output).parent.entries()
    for pair in pairs if present else ():
        if pair.is_done and (file := commits.quarantine_of(pair.output)).name in present:
            commit = commits.load_commit(pair.output)
            if commit and not commit.ledger.failed:
                file.remove()


def _named_commits(pairs: Pairs) -> Sequence[tuple[str, Any]]:
    return Lazy(lambda pair: (pair.name, pair.commit), pairs)


def _final_commit(shard: Location, ours: Commit, is_there: bool) -> Commit:
    """The commit of the file that is there now, which a second run of the task has replaced."""
    # That run publishes its file first and its record next, so the record may still be on its way.
    deadline = time.monotonic() + (_RECORD_SECONDS if is_there else 0)
    while (commit := _recorded_commit(shard)) is None:
        if time.monotonic() >= deadline:
            raise JobError(f"{shard} was removed or replaced while the job ran. Run the job again to restore it.")
        time.sleep(0.1)
    if commit.origin.version != ours.origin.version:
        raise JobError(f"Another job has replaced {shard}, from {commit.origin.name}. Write elsewhere.")
    return commit


def _recorded_commit(shard: Location) -> Commit | None:
    """What the record says, if that is true of the file."""
    record = commits.load_record(shard)
    commit = commits.confirm_commit(shard, record[0]) if record else None
    if record and commit and commit != record[0]:
        commits.save_record(shard, commit, record[1], failed_at_of(shard))
    return commit
