"""Submits the tasks that share one function to a cluster, collects their results, and stops them."""

import asyncio
import functools
import itertools
import logging
import pickle
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from isal import isal_zlib

from shardmr.cluster import dask_internals, task_context
from shardmr.cluster.task_context import ClusterLoad, TaskContext
from shardmr.cluster.workers import check_connection, host_of, is_paused, scheduler_request
from shardmr.common import spans
from shardmr.common.errors import JobError
from shardmr.common.threads import repeating
from shardmr.monitor.progress import Listener
from shardmr.ops.failures import Caught
from shardmr.storage.backends.errors import scrub

TaskFunction = Callable[[Any, Any, TaskContext], Any]
"""Takes what the tasks share, the task's own argument, and its context. The user's code is inside, as `Pickled`."""

_Reply = tuple[Any, Caught | None, list[spans.Span], dict[str, float], float]
"""A task's result or error, its spans, its seconds by step, and its whole time."""

_WORKER_DEATHS = 8
_LARGE_BYTES = 100_000
_STOP_SECONDS = 3.0
_PAUSE_CHECK_SECONDS = 2.0


class WorkerDiedError(JobError):
    """A task's worker died, perhaps for another task's sake."""


class NotReadyError(JobError):
    """A task has no result yet."""


class _Submitted(NamedTuple):
    name: str
    number: int
    workers: list[str]


class Session:
    def __init__(
        self,
        client: Any,
        fn: TaskFunction,
        shared: Any,
        title: str,
        is_our_cluster: bool = False,
        id: str | None = None,
    ) -> None:
        self._title, self._reminder = title, ExitStack()
        self.seconds: dict[str, float] = {}
        self.listener = Listener()
        self.client, self.fn, self._is_our_cluster = client, fn, is_our_cluster
        self.id = id or uuid.uuid4().hex[:12]
        self.load = ClusterLoad()
        self._serial = itertools.count()
        self._in_flight: dict[Any, _Submitted] = {}
        self.workers: list[str] = []
        """Where its tasks may run, if not anywhere."""
        self._alive: Container[str] | None = None
        self.more_ahead = 0
        """How many tasks should be submitted beyond those that the workers' threads need."""
        self.failure: Exception | None = None
        """Set this from any thread, and `check` raises it."""
        self._announcing = threading.Lock()
        self._deaths: Counter[object] = Counter()
        self._is_listening = self._says_start = False
        self._next_pause_check = time.monotonic() + _PAUSE_CHECK_SECONDS
        # As bytes, which the scheduler passes on. If it saw "__main__" in them, it would pickle each task twice.
        self._shared: Any = isal_zlib.compress(data := pickle.dumps(shared), 1)
        if len(data) > _LARGE_BYTES:  # a task's result travels once to each worker
            self._shared = client.submit(bytes, self._shared, key=f"shardmr-code-{self.id}")

    def listen(self, hear: Callable[..., None], starts: bool = False) -> None:
        """Have `hear(tag, *values)` called, on another thread, with what the tasks send.

        With `starts`, it also gets the tag alone as each worker's first task begins.
        """
        self._is_listening, self._says_start = True, starts
        self.client.subscribe_topic(self.id, lambda event: hear(*event[1]))

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def announce(self, **changes: Any) -> None:
        """Change fields of the `ClusterLoad` that the tasks see."""
        with self._announcing:
            if (load := self.load._replace(**changes)) == self.load:
                return
            self.load = load._replace(serial=load.serial + 1)
        if self._in_flight:
            self._tell_workers()

    def confine(self, workers: list[str], alive: Container[str]) -> None:
        """Run later tasks on these workers. An earlier one fails as if its worker had died, once none of its own is alive."""
        self.workers, self._alive = workers, alive

    def is_stranded(self, future: Any) -> bool:
        workers, alive = self._in_flight[future].workers, self._alive
        return bool(workers and alive is not None and not any(address in alive for address in workers))

    def _tell_workers(self) -> None:
        """Without waiting, since a worker that is cut off would take minutes to fail."""

        async def tell() -> None:
            with suppress(Exception):
                await self.client.run(task_context.update, self.id, self.load, on_error="ignore")

        self.client.loop.add_callback(tell)

    def allow_retry(self, task: object, death: WorkerDiedError) -> None:
        """Count a death of a task's worker, and raise after too many. From now on the user's code runs in children."""
        self._deaths[task] += 1
        if self._deaths[task] == _WORKER_DEATHS:
            raise death
        self.announce(isolate=True)

    def keep_warm(self) -> None:
        """Tell the workers now and then that more tasks will come, so that they keep their children and models."""
        self._reminder.enter_context(repeating(self._tell_workers, task_context.IDLE_SECONDS / 3))

    def submit(self, calls: Sequence[tuple[str, Any, int]], **placement: Any) -> list[Any]:
        """Start a delayed task for each name, argument and number."""
        tasks, workers = [self._task(*call) for call in calls], [] if "workers" in placement else self.workers
        placement = {"workers": workers or None, **placement}
        with scheduler_request(self.client):
            if len(tasks) == 1:
                futures = self.client.compute(tasks, optimize_graph=False, **placement)
            else:  # as one graph: compute would keep one for each task, which costs as much as a quick task does
                graph = {task.key: task.dask[task.key] for task in tasks}
                futures = self.client.get(graph, list(graph), sync=False, **placement)
        self._in_flight.update(
            (future, _Submitted(call[0], call[2], workers)) for future, call in zip(futures, calls, strict=True)
        )
        return futures

    def _task(self, name: str, argument: Any, number: int) -> Any:
        from dask.delayed import Delayed
        from dask.task_spec import DataNode, Task, TaskRef

        order = self.fn, argument, self.id, number, self.load, self._is_our_cluster, spans.recording(), self._says_start
        # Dask calls a task by what precedes the first number. The plugin finds a job's tasks by that number and the id.
        key = f"shardmr:{self._title.replace('-', '_')}-{number}-{name}-{self.id}-{next(self._serial)}"
        shared = DataNode(None, self._shared) if isinstance(self._shared, bytes) else TaskRef(self._shared.key)
        task = Task(key, _on_worker, shared, DataNode(None, pickle.dumps(order)))
        return Delayed(key, {key: dask_internals.with_token(task, key)})

    def take(self, future: Any, timeout: float, reply: bytes | None = None) -> Any:
        """A task's result, or its error. Its `reply` may have been fetched already."""
        from distributed import KilledWorker

        name, number, _ = self._in_flight[future]
        try:
            if not reply and self.is_stranded(future):
                raise WorkerDiedError
            reply = reply or future.result(timeout=timeout)
        except (TimeoutError, asyncio.TimeoutError):
            check_connection(self.client)
            raise NotReadyError from None
        except (KilledWorker, WorkerDiedError):
            self.release(future)
            raise WorkerDiedError(
                f"The workers of {name} keep dying. Look in their logs for the cause, often a "
                "memory limit, and run again."
            ) from None
        except (Exception, asyncio.CancelledError) as error:
            check_connection(self.client)
            raise JobError(
                f"Dask could not run {name}: {type(error).__name__}: "
                f"{scrub(str(error))}. Check the cluster and that its workers have shardmr, and run again; a job resumes."
            ) from error
        self.release(future)
        result, caught, recorded, seconds, elapsed = pickle.loads(reply)
        spans.adopt(recorded)
        add_seconds(self.seconds, seconds)
        if caught:
            self.listener.fail(number)
            caught.reraise(name)
        self.listener.took(number, elapsed)
        return result

    def release(self, future: Any) -> None:
        """Have the scheduler forget a task, or cancel it. It would run a held one again if its worker died."""
        self._in_flight.pop(future, None)
        future.release()

    def call(self, name: str, argument: Any, check: Callable[[], None], **placement: Any) -> Any:
        """Run one task to its end, on another worker if its own dies. Any thread may call this."""
        task = object()
        while True:
            check()
            (future,) = self.submit([(name, argument, 0)], **placement)
            try:
                while not future.done():
                    check()
                    self.check()
                    with suppress(NotReadyError):
                        return self.take(future, 1.0)
                    self.warn_if_paused()
                return self.take(future, 600.0)
            except WorkerDiedError as death:
                self.allow_retry(task, death)

    def warn_if_paused(self) -> None:
        """Call this while no result comes. It warns once."""
        if self._is_our_cluster or time.monotonic() < self._next_pause_check:
            return
        self._next_pause_check = time.monotonic() + _PAUSE_CHECK_SECONDS
        if is_paused(self.client):
            self._next_pause_check = float("inf")
            logging.getLogger("shardmr").warning(
                "Dask has paused every worker, since each is near its memory limit. The work waits until one has "
                "room. If that lasts, start workers with a higher --memory-limit."
            )

    def close(self) -> None:
        """Stop what still runs, and free what the tasks keep on the workers."""
        self._reminder.close()
        if self._is_our_cluster or self.client.status != "running":  # ours is about to end, with all that runs on it
            return
        with suppress(Exception):  # the cluster may be what failed
            if self._is_listening:
                self.client.unsubscribe_topic(self.id)
            if self._in_flight:
                self.client.cancel(list(self._in_flight))
            self._shared = None
            deadline = time.monotonic() + _STOP_SECONDS
            while time.monotonic() < deadline:
                busy = self.client.run(task_context.release, self.id, on_error="ignore", callback_timeout=_STOP_SECONDS)
                if not any(busy.values()):
                    break
                time.sleep(0.05)


def add_seconds(total: dict[str, float], more: Mapping[str, float]) -> None:
    total.update({stage: total.get(stage, 0) + seconds for stage, seconds in more.items()})


def _on_worker(shared: bytes, order: bytes) -> bytes:
    """Errors come back as values: Dask would log a failed task's arguments, and those can hold credentials."""
    return pickle.dumps(_serve(shared, pickle.loads(order)))


def _serve(shared: bytes, order: tuple[Any, ...]) -> _Reply:
    from distributed import get_worker
    from distributed.metrics import context_meter

    fn, argument, session, tag, load, is_our_cluster, is_profiled, says_start = order
    worker = get_worker()
    is_cancelled, memory, threads = dask_internals.current_task(worker)

    def send(*values: Any) -> None:
        worker.log_event(session, (tag, *values))

    def interrupt() -> None:
        if is_cancelled():
            raise JobError("The task was cancelled.")

    try:
        with (
            task_context.job_state(session, load) as job,
            spans.collecting(is_profiled) as recorded,
            ExitStack() as held,
        ):
            if says_start and not job.is_warm:
                send()
            # On the user's cluster, threads share an interpreter, and a crash should not cost them a worker.
            least_pool = 0 if is_our_cluster else 1
            context = TaskContext(job, interrupt, send, host_of(worker.address), memory, threads, least_pool)
            context.give_way = functools.partial(_give_way, context, threading.get_ident(), held)
            opened = context.keep("shared", lambda: pickle.loads(isal_zlib.decompress(shared)))
            result = fn(opened, argument, context)
    except (Exception, SystemExit) as error:
        return None, Caught.of(error), [], {}, 0
    for stage, seconds in context.seconds.items():
        context_meter.digest_metric(f"shardmr-{stage}", seconds, "seconds")
    return result, None, recorded, dict(context.seconds), context.elapsed


def _give_way(context: TaskContext, thread: int, held: ExitStack) -> None:
    """Only a task's own thread can. If storage is slower than the work, so many tasks must not pile up."""
    from distributed import secede

    room = context.keep("waiting", lambda: threading.Semaphore(context.threads))
    if thread == threading.get_ident() and room.acquire(blocking=False):
        held.callback(room.release)
        context.give_way = lambda: None
        secede()


def is_on_worker() -> bool:
    """Whether this is a task on a Dask worker, or a DataLoader's worker. Neither should start a cluster."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info()) or dask_internals.is_in_task()
