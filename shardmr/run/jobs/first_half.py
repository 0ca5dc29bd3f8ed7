"""The stored state of a job whose exchange is still sorting its input, so that `status` and `cancel` can see it."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from shardmr.common.errors import ShardmrError, StorageError
from shardmr.common.threads import repeating
from shardmr.run.jobs.outputs import Target
from shardmr.run.tasks.work import Work
from shardmr.storage.job_files import HEARTBEAT_SECONDS, JobFiles, State, list_jobs


class FirstHalf:
    def __init__(self, target: Target, work: Work) -> None:
        self.files, self.work = JobFiles.of_first_half(target.first_folder(), str(target)), work
        pattern = target.pattern.name if target.pattern else ""
        self._state = State("running", "", time.time(), time.time(), run=work.id, stage="starting", target=pattern)
        self._heartbeat, self._is_started = ExitStack(), False

    def start(self) -> None:
        self.files.save_state(self._state)
        list_jobs(self.files.folder)
        self.work.save_to([self.files])
        self._is_started = True
        self._heartbeat.enter_context(repeating(self._beat, HEARTBEAT_SECONDS))

    def fail(self, word: str, error: BaseException) -> None:
        self._heartbeat.close()
        if self._is_started:
            with suppress(ShardmrError):
                self.files.save_state(replace(self._state, state=word, error=str(error) if word == "failed" else None))

    def remove(self) -> None:
        """Call this once the second half has a state of its own."""
        self._heartbeat.close()
        self.files.remove()

    def _beat(self) -> None:
        with suppress(StorageError):  # the tasks will meet the same trouble, and report it
            for stage in self.work.view.stages[-1:]:
                words = f"{stage.title}, {stage.progress.done:,} of {stage.progress.total:,} tasks"
                self._state = replace(self._state, stage=words)
            self.files.save_state(replace(self._state, heartbeat=time.time()))
            if self.files.is_asked_to_stop(self.work.id):
                self.work.cancelled.set()
        self.work.save()
