"""Wait for the commits of a running job, and notice when it has stopped making them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from shardmr.common.errors import JobError
from shardmr.storage.commits import OURS, Commit, load_commit
from shardmr.storage.job_files import HEARTBEAT_SECONDS, Folder, JobFiles, State
from shardmr.storage.location import Location

_LAST_WORD_SECONDS = 1.5 * HEARTBEAT_SECONDS  # a second driver, or a restarted one, speaks within this time


@dataclass(frozen=True)
class Producer:
    """The job that makes a shard. Its silence is timed by our own clock, so the hosts' clocks need not agree."""

    job: JobFiles
    timeout: float

    def wait_for(self, shard: Location, check: Callable[[], None]) -> Commit:
        job, heard = self.job, None
        since = time.monotonic()
        pause = 0.02
        while (commit := load_commit(shard)) is None:
            state = job.state()
            if state is None:  # a job over more shards has taken its place
                job = next((job for job in Folder(shard.parent).jobs if shard.name in job.header.outputs), job)
            elif state != heard:
                heard, since = state, time.monotonic()
            is_final = heard is not None and heard.state in ("done", "failed", "cancelled")
            if time.monotonic() - since > (min(_LAST_WORD_SECONDS, self.timeout) if is_final else self.timeout):
                raise JobError(
                    f"{shard} will not arrive: {self._fate(heard)}\nRun that job again; it resumes, and so does this "
                    "reader when you iterate again."
                )
            check()
            time.sleep(pause)
            for folder in (shard.parent, shard.parent / OURS):
                folder.refresh()
            pause = min(1.5 * pause, 0.1 if shard.is_local else 1)
        shard.parent.refresh()
        return commit

    def check_ending(self) -> None:
        """Raise if the job, whose shards have arrived, has failed. Its driver gets a moment to say so."""
        deadline = time.monotonic() + _LAST_WORD_SECONDS
        while (state := self.job.state()) and state.state == "running" and time.monotonic() < deadline:
            if Folder(self.job.folder).missing(self.job):
                return  # the reader wanted only some of its shards
            time.sleep(0.02)
        if state and state.state == "failed":
            raise JobError(f"The data in {self.job.folder} is not sound: {self._fate(state)}")

    def _fate(self, state: State | None) -> str:
        if state is None or state.state == "running":
            return (
                f"the job that makes it has vanished, with no heartbeat for {self.timeout:g} s. "
                "To wait longer for a restart, raise follow_timeout."
            )
        if state.state == "done":
            return "its job is done, but its commit record is gone."
        return f"the job that makes it {'failed' if state.state == 'failed' else 'was ' + state.state}. {state.error or ''}"
