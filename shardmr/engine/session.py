"""Tasks that belong together on one Dask cluster: how they are sent, run, heard from and stopped."""

import asyncio
import itertools
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from shardmr import spans
from shardmr.engine import host
from shardmr.engine.host import Host, Load
from shardmr.errors import JobError
from shardmr.ops.failures import Caught
from shardmr.storage.store import scrub

TaskFunction = Callable[[Any, Any, Host], Any]
"""Takes what the tasks share, the task's own argument, and its host. It is ours; the user's code is in parcels."""

WORKER_DEATHS = 8
_LARGE_BYTES = 100_000
_STOP_SECONDS = 3.0


class WorkerDiedError(JobError):
    """A task's worker died, perhaps for another task's sake."""


class NotReadyError(JobError):
    """A task has no result yet."""


class First(NamedTuple):
    """A task that comes before another, with the same argument, on one of `workers` if it can."""

    fn: TaskFunction
    title: str
    workers: list[str]


class Session:
    def __init__(
        self, client: Any, fn: TaskFunction, shared: Any, shared_bytes: int, title: str, *, is_our_cluster: bool = False
    ) -> None:
        self._title, self._closed = title, threading.Event()
        self._reminder: threading.Thread | None = None
        self.client, self._fn, self._is_our_cluster = client, fn, is_our_cluster
        self.id = uuid.uuid4().hex[:12]
        self.load = Load()
        self._serial = itertools.count()
        self._flying: dict[Any, tuple[str, list[Any]]] = {}
        self._is_listening = False
        self._shared: Any = _Opaque(shared)
        if shared_bytes > _LARGE_BYTES:  # a task's result travels once to each worker
            self._shared = client.submit(_first, [self._shared], key=f"shardmr-code-{self.id}")

    def listen(self, hear: Callable[..., None]) -> None:
        """Have `hear(tag, *values)` called, on another thread, with what the tasks send."""
        self._is_listening = True
        self.client.subscribe_topic(self.id, lambda event: hear(*event[1]))

    def announce(self, load: Load) -> None:
        self.load = load._replace(serial=self.load.serial + 1)
        if self._flying:
            self.client.run(host.update, self.id, self.load, on_error="ignore")

    def isolate(self) -> None:
        """From now on, run the user's code in children, where a crash costs no worker."""
        if not self.load.isolate:
            self.announce(self.load._replace(isolate=True))

    def keep_warm(self) -> None:
        """Tell the workers now and then that more tasks will come, so that they keep their children and models."""

        def remind() -> None:
            while not self._closed.wait(host.IDLE_SECONDS / 3):
                with suppress(Exception):
                    self.client.run(host.update, self.id, self.load, on_error="ignore", callback_timeout=_STOP_SECONDS)

        self._reminder = threading.Thread(target=remind, name="shardmr-remind", daemon=True)
        self._reminder.start()

    def submit(self, name: str, argument: Any, tag: Any = None, first: First | None = None, **placement: Any) -> Any:
        """Start one delayed task, and return its future. With `first`, it gets (argument, that task's result)."""
        earlier = []
        if first:
            where = {"workers": first.workers or None, "allow_other_workers": bool(first.workers)}
            task = self._task(first.fn, first.title, name, argument, tag)
            earlier.append(self.client.compute(task, optimize_graph=False, priority=placement["priority"], **where))
        task = self._task(self._fn, self._title, name, argument, tag, *earlier)
        future = self.client.compute(task, optimize_graph=False, **placement)
        self._flying[future] = name, earlier
        return future

    def _task(self, fn: TaskFunction, title: str, name: str, argument: Any, tag: Any, *earlier: Any) -> Any:
        from dask.delayed import delayed

        order = _Opaque((fn, argument, self.id, tag, self.load, self._is_our_cluster, spans.recording()))
        key = f"shardmr:{title}-{next(self._serial)}-{name}-{self.id}"  # Dask shows what precedes the first number
        return delayed(_on_worker, pure=False)(self._shared, order, *earlier, dask_key_name=key)

    def take(self, future: Any, timeout: float) -> Any:
        """A task's result, or its error."""
        from distributed import KilledWorker

        try:
            result, caught, recorded = future.result(timeout=timeout)
        except (TimeoutError, asyncio.TimeoutError):
            self.check_connection()
            raise NotReadyError from None
        except KilledWorker:
            raise WorkerDiedError(
                f"The workers of {self._flying.pop(future)[0]} keep dying. Look in their logs for the cause, often a "
                "memory limit, and run again."
            ) from None
        except (Exception, asyncio.CancelledError) as error:
            raise JobError(
                f"Dask could not run {self._flying.get(future, ['a task'])[0]}: {type(error).__name__}: "
                f"{scrub(str(error))}. Check the cluster and that its workers have shardmr, and run again; a job resumes."
            ) from error
        name, _ = self._flying.pop(future)
        spans.adopt(recorded)
        future.release()  # a held result is computed again if its worker dies
        if caught:
            caught.reraise(name)
        return result

    def call(self, name: str, argument: Any, check: Callable[[], None], **placement: Any) -> Any:
        """Run one task to its end, on another worker if its own dies. Any thread may call this."""
        for deaths in itertools.count(1):
            check()
            future = self.submit(name, argument, **placement)
            try:
                while not future.done():
                    check()
                    with suppress(NotReadyError):
                        return self.take(future, 1.0)
                return self.take(future, 600.0)
            except WorkerDiedError:
                if deaths == WORKER_DEATHS:
                    raise
                self.isolate()

    def check_connection(self) -> None:
        if self.client.status != "running":
            raise JobError("The connection to the Dask scheduler is lost. Run again; a job resumes.")

    def close(self) -> None:
        """Stop what still runs, and free what the tasks keep on the workers."""
        self._closed.set()
        if self._reminder:
            self._reminder.join(_STOP_SECONDS)
        if self._is_our_cluster:  # it is about to end, with all that runs on it
            return
        with suppress(Exception):  # the cluster may be what failed
            if self._is_listening:
                self.client.unsubscribe_topic(self.id)
            if self._flying:
                self.client.cancel(
                    [each for last, (_, earlier) in list(self._flying.items()) for each in (last, *earlier)]
                )
            self._shared = None
            deadline = time.monotonic() + _STOP_SECONDS
            while time.monotonic() < deadline:
                busy = self.client.run(host.release, self.id, on_error="ignore", callback_timeout=_STOP_SECONDS)
                if not any(busy.values()):
                    break
                time.sleep(0.05)


class _Opaque:
    """Hides a value from `delayed`, which would search dataclasses and containers for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _first(values: list[Any]) -> Any:
    return values[0]


_Reply = tuple[Any, Caught | None, list[spans.Span]]


def _on_worker(shared: _Opaque, order: _Opaque, earlier: _Reply | None = None) -> _Reply:
    """Errors come back as values: Dask would log a failed task's arguments, and those can hold credentials."""
    from distributed import get_worker
    from distributed.metrics import context_meter

    fn, argument, session, tag, load, is_our_cluster, is_profiled = order.value
    if earlier and earlier[1]:
        return earlier
    worker = get_worker()
    state = worker.state.tasks.get(worker.get_current_task())

    def interrupt() -> None:
        if state is not None and state.state == "cancelled":
            raise JobError("The task was cancelled.")

    try:
        with host.residence(session, load) as resident, spans.collecting(is_profiled) as recorded:
            recorded += earlier[2] if earlier else []
            place = Host(
                resident,
                host_of(worker.address),
                memory=worker.memory_manager.memory_limit,
                # On the user's cluster, threads share an interpreter, and a crash should not cost them a worker.
                least_pool=0 if is_our_cluster else 1,
                gpus=int(worker.state.total_resources.get("GPU", 0)),
                interrupt=interrupt,
                send=lambda *values: worker.log_event(session, (tag, *values)),
            )
            result = fn(shared.value, (argument, earlier[0]) if earlier else argument, place)
    except (Exception, SystemExit) as error:
        return None, Caught.of(error), []
    for stage, seconds in place.seconds.items():
        context_meter.digest_metric(f"shardmr-{stage}", seconds, "seconds")
    return result, None, recorded


def is_on_worker() -> bool:
    """Whether this is a task on a Dask worker, or a DataLoader's worker. Neither should start a cluster."""
    data, worker = sys.modules.get("torch.utils.data"), sys.modules.get("distributed.worker")
    return bool((data and data.get_worker_info()) or (worker and hasattr(worker.thread_state, "execution_state")))


def host_of(address: str) -> str:
    return address.partition("://")[2].partition("/")[0].rsplit(":", 1)[0]
