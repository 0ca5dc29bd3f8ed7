"""Run the stages that come before a terminal's own, on one cluster, with one scratch folder and one failure budget."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Any

from shardmr.engine.cluster.connect import default_client, is_inline, is_local
from shardmr.engine.cluster.runners import InlineRunner, Runner, TaskCall, Tasks, open_runner
from shardmr.engine.cluster.session import TaskFunction
from shardmr.engine.cluster.workers import Requirements
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.tasks.options import Options
from shardmr.engine.tasks.scratch import Scratch
from shardmr.errors import JobError
from shardmr.monitor.progress import Progress
from shardmr.monitor.view import JobView, Running
from shardmr.sources.base import Part
from shardmr.sources.shards import ShardPart
from shardmr.storage.location import Location

_SMALL_BYTES = 32 * 2**20


def is_small(parts: Iterable[Part]) -> bool:
    """Whether a cluster would take longer to start than these take to read."""
    return sum(part.nbytes() for part in parts) < _SMALL_BYTES


def first_inputs(parts: Sequence[Part]) -> list[Location]:
    """Files by which to tell whether a worker can reach the input."""
    return [
        location
        for part in parts[:1]
        for location in part.locations()[:1]
        if not location.is_stream and not (isinstance(part, ShardPart) and part.shard.producer)
    ]


class StageRunner:
    """Connects on first use. With `modest`, small inputs run in this thread unless there is a client."""

    def __init__(self, options: Options, scratch: Scratch, *, modest: bool = False, gpus: int = 0) -> None:
        self.options, self.scratch = options, scratch
        self._modest = modest and not gpus
        self._client = options.client or default_client()
        self._stack = ExitStack()
        self._runner: Runner | None = None
        self._inputs: list[Location] = []
        self._gpus = gpus

    def close(self) -> None:
        self._runner = None
        self._stack.close()

    def start(self, parts: Sequence[Part]) -> None:
        """Choose where to run, given the first stage's input."""
        self._inputs = first_inputs(parts)
        if self._runner is not None and (
            isinstance(self._runner, InlineRunner) or all(part.is_portable for part in parts)
        ):
            return
        is_bound = not all(part.is_portable for part in parts) or (
            self.scratch.is_lasting and self.scratch.folder.protocol == "memory"
        )
        if is_bound or is_inline(self._client) or (self._modest and is_local(self._client) and is_small(parts)):
            self._runner = InlineRunner(use_cores=False)
            return
        self._runner = self._stack.enter_context(
            open_runner(self._client, gpus=self._gpus, timeout=self.options.worker_timeout)
        )
        if self._runner.dashboard_link:
            Progress([], shown=self.options.progress is not False).say(f"Dask dashboard: {self._runner.dashboard_link}")

    def pickled(self, value: Any) -> Pickled[Any]:
        pickled = Pickled(value)
        self.size_of(pickled)
        return pickled

    def size_of(self, pickled: Pickled[Any]) -> int:
        return 0 if isinstance(self._runner, InlineRunner) else pickled.seal()

    def run(
        self,
        fn: TaskFunction,
        shared: Any,
        code: Pickled[Any] | None,
        calls: Iterable[TaskCall],
        weights: list[int],
        title: str | None,
        samples_of: Callable[[Any], int] = lambda result: 0,
    ) -> Generator[tuple[int, Any], None, None]:
        """Each call's number and result. `code` is the parcel within `shared`; a stage with a `title` shows progress."""
        assert self._runner is not None
        is_quiet = self.options.progress is False or (self._modest and isinstance(self._runner, InlineRunner))
        progress = Progress(weights, shown=bool(title) and not is_quiet, title=title or "")
        batch = Tasks(
            fn,
            shared,
            self.size_of(code) if code else 0,
            calls,
            len(weights),
            progress.draw,
            progress.report,
            title=(title or fn.__name__.strip("_")).partition("(")[0].replace(" ", "_"),
            requirements=Requirements(
                getattr(shared, "gpus", 0), self.options.worker_timeout, self._inputs, say=progress.say
            ),
        )
        identity = {"id": batch.id, "kind": "stage", "name": title}
        view = JobView(identity, [f"task {number}" for number in range(len(weights))])
        is_cancelled = threading.Event()

        def tick() -> None:
            if is_cancelled.is_set():
                raise JobError("The job was cancelled. Run it again to resume.")
            progress.draw()

        batch = replace(batch, seconds=view.seconds, tick=tick)

        def snapshot(running: list[Running]) -> dict[str, Any]:
            return view.snapshot(
                "cancelled" if is_cancelled.is_set() else "running", progress.samples, progress.left(), running
            )

        with (
            closing(progress),
            self._runner.showing(snapshot, is_cancelled.set) if title and weights else nullcontext(),
            closing(self._runner.run(batch)) as results,
        ):
            for number, result in results if weights else ():
                view.finish(number)
                progress.finish(number, samples_of(result))
                yield number, result
