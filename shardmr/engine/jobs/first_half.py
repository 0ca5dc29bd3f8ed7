"""The stored state of a job whose exchange is still sorting its input, so that `status` and `cancel` can see it."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from shardmr.engine.jobs.outputs import Target
from shardmr.errors import ShardmrError, StorageError
from shardmr.monitor.progress import Listener
from shardmr.storage.job_files import HEARTBEAT_SECONDS, JobFiles, State
from shardmr.threads import StopFlag, repeating


class FirstHalf(Listener):
    def __init__(self, target: Target, run: str) -> None:
        self.files = JobFiles.of_first_half(target.first_folder(), str(target))
        self._state = State(
            "running",
            "",
            time.time(),
            time.time(),
            run=run,
            stage="starting",
            target=target.pattern.name if target.pattern else "",
        )
        self._heartbeat, self._is_started = ExitStack(), False
        self._cancelled = StopFlag("The job was cancelled. Run it again to resume.")

    def start(self, stage: Callable[[], str]) -> None:
        def beat() -> None:
            with suppress(StorageError):  # the tasks will meet the same trouble, and report it
                self._state = replace(self._state, heartbeat=time.time(), stage=stage())
                self.files.save_state(self._state)
                if self.files.is_asked_to_stop(self._state.run):
                    self._cancelled.set()

        self.files.save_state(self._state)
        self._is_started = True
        self._heartbeat.enter_context(repeating(beat, HEARTBEAT_SECONDS))

    def tick(self) -> None:
        self._cancelled.check()

    def fail(self, error: BaseException) -> None:
        self._heartbeat.close()
        if self._is_started:
            word = (
                "interrupted"
                if not isinstance(error, Exception)
                else "cancelled"
                if self._cancelled.is_set()
                else "failed"
            )
            with suppress(ShardmrError):
                self.files.save_state(replace(self._state, state=word, error=str(error) if word == "failed" else None))

    def remove(self) -> None:
        """Call this once the second half has a state of its own."""
        self._heartbeat.close()
        self.files.remove()
