"""One piece of work, such as a job. Its stages share one connection to a cluster, and one card on the dashboard."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from shardmr.cluster.connect import is_inline
from shardmr.cluster.runners import InlineRunner, Runner, open_runner
from shardmr.common.errors import ShardmrError
from shardmr.common.threads import StopFlag
from shardmr.monitor.progress import Listener
from shardmr.monitor.view import WorkView
from shardmr.storage.job_files import JobFiles

_LONGEST_PIPELINE = 2000

current_work: ContextVar["Work | None"] = ContextVar("shardmr_work", default=None)


class Work(Listener):
    """As a context manager, it ends with its block."""

    def __init__(self, kind: str, name: str, pipeline: str = "", hint: str = "Run it again to resume.") -> None:
        self.id = uuid.uuid4().hex[:12]
        self.view = WorkView(id=self.id, kind=kind, name=name, pipeline=pipeline[:_LONGEST_PIPELINE])
        self.cancelled = StopFlag(f"The {kind} was cancelled. {hint}")
        self._files: JobFiles | None = None
        self._stack, self._saving = ExitStack(), threading.Lock()
        self._runner: Runner | None = None
        self._gpus = 0

    def __enter__(self) -> "Work":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.end(error)

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Columns that have to be computed within the block become stages of this work."""
        token = current_work.set(self)
        try:
            yield
        finally:
            current_work.reset(token)

    def connect(
        self, client: Any, workers: int | None, gpus: int, timeout: float | None, say: Callable[[str], None]
    ) -> Runner:
        """As `open_runner`. An earlier stage's runner serves, unless that was opened for fewer GPUs."""
        if is_inline(client):
            return InlineRunner(use_cores=False)
        if self._runner is None or gpus > self._gpus:
            self.disconnect()
            self._runner, self._gpus = self._stack.enter_context(open_runner(client, workers, gpus, timeout, say)), gpus
            self._stack.enter_context(self._runner.showing(self.view.snapshot, self._hear))
        return self._runner

    def disconnect(self) -> None:
        self._runner = None
        self._stack.close()

    def tick(self) -> None:
        self.cancelled.check()

    def conclude(self, error: BaseException | None, word: str | None = None) -> str:
        """Note and save how the work has ended, and return the word for that."""
        stopped = (
            "cancelled" if self.cancelled.is_set() else "failed" if isinstance(error, Exception) else "interrupted"
        )
        word, view = "done" if error is None else word or stopped, self.view
        view.ended, view.error, view.state = time.time(), str(error) if word == "failed" else None, word
        for stage in view.stages:
            stage.ended = stage.ended or view.ended
        self.save()
        return word

    def end(self, error: BaseException | None, word: str | None = None) -> str:
        """Conclude, unless that is done and nothing has gone wrong since, and leave the cluster."""
        try:
            return self.view.state if self.view.ended and error is None else self.conclude(error, word)
        finally:
            self.disconnect()

    def save_to(self, jobs: Sequence[JobFiles]) -> None:
        """From now on the view is saved with the first of these jobs, or with none, nowhere."""
        with self._saving:
            self._files = jobs[0] if jobs else None
        if jobs:
            self.view.identity["files"] = [(job.folder.label, job.id) for job in jobs]

    def save(self) -> None:
        with self._saving, suppress(ShardmrError):  # it is only for show
            if self._files:
                self._files.save("view", self.view.snapshot(), durable=False)

    def _hear(self, answer: dict[str, Any]) -> None:
        self.view.notice = answer["notice"]
        if answer["cancel"]:
            self.cancelled.set()
        for stage in self.view.stages:
            if stage.tasks_id == answer["tasks"] and self.view.state == "running":
                stage.running = answer["running"]
                if self._files and self._files.folder.is_local:  # elsewhere, each heartbeat is often enough
                    self.save()
