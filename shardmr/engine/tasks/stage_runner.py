"""Runs the stages of an exchange or a reduction, one after the other, on one cluster."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from shardmr.engine.cluster.connect import default_client, inline_if_small, is_inline
from shardmr.engine.cluster.runners import Runner, TaskCall, Tasks, open_runner, run_tasks
from shardmr.engine.cluster.session import TaskFunction
from shardmr.engine.cluster.workers import Requirements
from shardmr.engine.tasks.options import Options
from shardmr.engine.tasks.scratch import Scratch
from shardmr.monitor.progress import Listener, Progress, StatusLine
from shardmr.monitor.view import JobView, Running
from shardmr.sources.base import Part
from shardmr.storage.location import Location
from shardmr.threads import StopFlag


def first_inputs(parts: Sequence[Part]) -> list[Location]:
    """Files by which to tell whether a worker can reach the input."""
    return [
        location
        for part in parts[:1]
        for location in part.locations()[:1]
        if not location.is_stream and not (part.shard and part.shard.producer)
    ]


class StageRunner:
    """Connects on first use. If the work `is_light`, small inputs run in this thread unless there is a client."""

    def __init__(
        self,
        options: Options,
        scratch: Scratch,
        *,
        is_light: bool = False,
        gpus: int = 0,
        listener: Listener | None = None,
    ) -> None:
        self.options, self.scratch = options, scratch
        self._is_light, self._gpus = is_light and not gpus, gpus
        self._client = options.client or default_client()
        self._stack = ExitStack()
        self._runner: Runner | None = None
        self._is_inline = False
        self._inputs: list[Location] = []
        self._listener = listener or Listener()
        self._stage: tuple[str, Progress] | None = None

    @property
    def summary(self) -> str:
        return (
            f"{self._stage[0]}, {self._stage[1].done:,} of {self._stage[1].total:,} tasks"
            if self._stage
            else "starting"
        )

    def close(self) -> None:
        self._stack.close()

    def start(self, parts: Sequence[Part]) -> None:
        """Choose where to run, given the first stage's input."""
        self._inputs, is_portable = first_inputs(parts), all(part.is_portable for part in parts)
        if self._runner and (self._is_inline or is_portable):
            return
        client = inline_if_small(self._client, sum(part.nbytes() for part in parts)) if self._is_light else self._client
        if not is_portable or (self.scratch.is_lasting and self.scratch.folder.protocol == "memory"):
            client = "inline"
        self._is_inline, say = is_inline(client), StatusLine(self.options.progress is not False).say
        self._runner = self._stack.enter_context(
            open_runner(client, None, self._gpus, self.options.worker_timeout, say)
        )

    def run(
        self,
        fn: TaskFunction,
        shared: Any,
        calls: Iterable[TaskCall],
        weights: list[int],
        title: str | None,
        samples_of: Callable[[Any], int] = lambda result: 0,
    ) -> Generator[tuple[int, Any], None, None]:
        """Each call's number and result. A stage with a `title` shows its progress, also on the dashboard."""
        if not (self._runner and weights):
            return
        shown = bool(title) and self.options.progress is not False and not (self._is_light and self._is_inline)
        progress = Progress(weights, shown=shown, title=title or "", counts=lambda result: (samples_of(result), 0))
        name = (title or fn.__name__.strip("_")).partition("(")[0].replace(" ", "_")
        requirements = Requirements(getattr(shared, "gpus", 0), self.options.worker_timeout, self._inputs)
        tasks = Tasks(fn, shared, calls, len(weights), name, requirements)
        self._stage = (title, progress) if title else self._stage
        card = _StageCard(tasks, title, progress)
        with self._runner.showing(card.snapshot, card.cancelled.set) if title else nullcontext():
            yield from run_tasks(self._runner, tasks, progress, card, self._listener)


class _StageCard(Listener):
    """A stage on the dashboard, from where it can be cancelled."""

    def __init__(self, tasks: Tasks, title: str | None, progress: Progress) -> None:
        names = [f"task {number}" for number in range(tasks.count)]
        self._view, self._progress = JobView({"id": tasks.id, "kind": "stage", "name": title}, names), progress
        self._view.seconds, self.cancelled = tasks.seconds, StopFlag("The job was cancelled. Run it again to resume.")

    def tick(self) -> None:
        self.cancelled.check()

    def finish(self, task: int, result: Any) -> None:
        self._view.finish(task)

    def snapshot(self, running: list[Running]) -> dict[str, Any]:
        state = "cancelled" if self.cancelled.is_set() else "running"
        return self._view.snapshot(state, self._progress.samples, self._progress.left(), running)
