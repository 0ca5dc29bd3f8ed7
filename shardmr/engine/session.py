"""Tasks that belong together on one Dask cluster: how they are sent, run, heard from and stopped."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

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


class Session:
    def __init__(
        self, client: Any, fn: TaskFunction, shared: Any, shared_bytes: int, *, is_our_cluster: bool = False
    ) -> None:
        self.client, self._fn, self._is_our_cluster = client, fn, is_our_cluster
        self.id = uuid.uuid4().hex[:12]
        self.load = Load()
        self._serial = itertools.count()
        self._flying: dict[Any, str] = {}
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

    def submit(self, name: str, argument: Any, tag: Any = None, **placement: Any) -> Any:
        """Start one delayed task, and return its future."""
        from dask.delayed import delayed

        order = _Opaque((self._fn, argument, self.id, tag, self.load, self._is_our_cluster))
        key = f"shardmr-{name}-{self.id}-{next(self._serial)}"
        task = delayed(_on_worker, pure=False)(self._shared, order, dask_key_name=key)
        future = self.client.compute(task, optimize_graph=False, **placement)
        self._flying[future] = name
        return future

    def take(self, future: Any, timeout: float) -> Any:
        """A task's result, or its error."""
        from distributed import KilledWorker

        try:
            result, caught = future.result(timeout=timeout)
        except (TimeoutError, asyncio.TimeoutError):
            self.check_connection()
            raise NotReadyError from None
        except KilledWorker:
            raise WorkerDiedError(
                f"The workers of {self._flying.pop(future)} keep dying. Look in their logs for the cause, often a "
                "memory limit, and run again."
            ) from None
        except (Exception, asyncio.CancelledError) as error:
            raise JobError(
                f"Dask could not run {self._flying.get(future, 'a task')}: {type(error).__name__}: "
                f"{scrub(str(error))}. Check the cluster and that its workers have shardmr, and run again; a job resumes."
            ) from error
        name = self._flying.pop(future)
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

    def check_connection(self) -> None:
        if self.client.status != "running":
            raise JobError("The connection to the Dask scheduler is lost. Run again; a job resumes.")

    def close(self) -> None:
        """Stop what still runs, and free what the tasks keep on the workers."""
        with suppress(Exception):  # the cluster may be what failed
            if self._is_listening:
                self.client.unsubscribe_topic(self.id)
            if self._flying:
                self.client.cancel(list(self._flying))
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


def _on_worker(shared: _Opaque, order: _Opaque) -> tuple[Any, Caught | None]:
    """Errors come back as values: Dask would log a failed task's arguments, and those can hold credentials."""
    from distributed import get_worker

    fn, argument, session, tag, load, is_our_cluster = order.value
    worker = get_worker()
    state = worker.state.tasks.get(worker.get_current_task())

    def interrupt() -> None:
        if state is not None and state.state == "cancelled":
            raise JobError("The task was cancelled.")

    try:
        with host.residence(session, load) as resident:
            place = Host(
                resident,
                host_of(worker.address),
                memory=worker.memory_manager.memory_limit,
                # On the user's cluster, threads share an interpreter, and a crash should not cost them a worker.
                least_pool=0 if is_our_cluster else 1,
                interrupt=interrupt,
                send=lambda *values: worker.log_event(session, (tag, *values)),
            )
            return fn(shared.value, argument, place), None
    except (Exception, SystemExit) as error:
        return None, Caught.of(error)


def host_of(address: str) -> str:
    return address.partition("://")[2].partition("/")[0].rsplit(":", 1)[0]
