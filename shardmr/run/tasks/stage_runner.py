"""Runs the stages of an exchange or a reduction, one after the other, on one cluster."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from shardmr.cluster.connect import default_client, inline_if_small, is_inline
from shardmr.cluster.runners import TaskCall, Tasks, run_tasks
from shardmr.cluster.session import TaskFunction
from shardmr.cluster.workers import Requirements
from shardmr.monitor.progress import Progress, StatusLine
from shardmr.monitor.view import StageView
from shardmr.run.tasks.options import Options
from shardmr.run.tasks.scratch import Scratch
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.run.tasks.work import Work
from shardmr.sources.base import Part
from shardmr.storage.location import Location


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
        self, work: Work, options: Options, scratch: Scratch, *, is_light: bool = False, gpus: int = 0
    ) -> None:
        self.work, self.options, self.scratch = work, options, scratch
        self._is_light, self._gpus = is_light and not gpus, gpus
        self._client = options.client or default_client()
        self._is_inline: bool | None = None
        self._chosen: Any = None
        self._part_gpus = 0
        self._inputs: list[Location] = []

    def start(self, parts: Sequence[Part]) -> None:
        """Choose where to run, given the first stage's input."""
        self._part_gpus = max((part.gpus for part in parts), default=0)
        self._inputs, is_portable = first_inputs(parts), all(part.is_portable for part in parts)
        if self._is_inline or (self._is_inline is not None and is_portable):
            return
        is_light = self._is_light and not self._part_gpus
        client = inline_if_small(self._client, sum(part.nbytes() for part in parts)) if is_light else self._client
        if not is_portable or self.scratch.is_in_memory:
            client = "inline"
        self._is_inline, self._chosen = is_inline(client), client

    def run(
        self,
        fn: TaskFunction,
        shared: Any,
        calls: Iterable[TaskCall],
        weights: list[int],
        title: str | None,
        samples_of: Callable[[Any], int] = lambda result: 0,
        names: Sequence[str] = (),
        reused: Sequence[tuple[str, bool]] = (),
    ) -> Generator[tuple[int, Any], None, None]:
        """Each call's number and result. A stage with a `title` shows its progress, also on the dashboard.

        There `names` are the calls' inputs, and `reused` is as `StageView` takes it.
        """
        if self._is_inline is None or not weights:
            return
        shown = bool(title) and self.options.progress is not False and not (self._is_light and self._is_inline)
        progress = Progress(weights, shown=shown, title=title or "", counts=lambda result: (samples_of(result), 0))
        name = (title or fn.__name__.strip("_")).partition("(")[0].replace(" ", "_")
        models, gpus = (shared.models, self._part_gpus) if isinstance(shared, StageConfig) else ((), 0)
        requirements = Requirements(models, self.options.worker_timeout, self._inputs, gpus=gpus)
        view = StageView(title or "", names or [f"task {number}" for number in range(len(weights))], progress, reused)
        tasks = Tasks(fn, shared, calls, len(weights), name, requirements, seconds=view.seconds)
        view.tasks_id, view.gpus = tasks.id, max(requirements.shares, default=0)
        self.work.view.stages += [view] * bool(title)
        say = StatusLine(self.options.progress is not False).say
        runner = self.work.connect(self._chosen, None, self._gpus + self._part_gpus, self.options.worker_timeout, say)
        yield from run_tasks(runner, tasks, progress, view, self.work)
        view.ended = time.time()
