"""Run calls as Dask delayed tasks in a sliding window, or inline. Everything that shardmr distributes comes here."""

import asyncio
import functools
import queue
import sys
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from shardmr.engine import host
from shardmr.engine.host import Host, Load
from shardmr.engine.local_cluster import LocalCluster
from shardmr.engine.processes import cpu_count
from shardmr.errors import JobError, UsageError
from shardmr.ops.failures import Caught
from shardmr.storage.store import scrub

_TICK_SECONDS = 0.1
_CENSUS_SECONDS = 1.0
_LARGE_BYTES = 100_000
_WORKER_DEATHS = 8
_STOP_SECONDS = 3.0


@dataclass(frozen=True)
class Call:
    """`fn(shared, argument, host)`, where `fn` is ours and the user's code is inside parcels."""

    name: str
    argument: Any


@dataclass(frozen=True)
class Batch:
    """Calls of one function. Each is made only when the window has room for it."""

    fn: Callable[[Any, Any, Host], Any]
    shared: Any
    shared_bytes: int
    calls: Iterable[Call]
    count: int
    tick: Callable[[], None] = lambda: None
    """Called several times a second. It may raise, to stop."""
    on_report: Callable[[int, int, float], None] = lambda number, samples, share: None


class Runner:
    dashboard_link: str | None = None

    def run(self, batch: Batch) -> Generator[tuple[int, Any], None, None]:
        """Each call's number and result, as they finish. The first exception is raised, and stops the others."""
        raise NotImplementedError


class InlineRunner(Runner):
    def __init__(self, use_cores: bool) -> None:
        self._load = Load(tasks_per_host={"": 1} if use_cores else {})

    def run(self, batch: Batch) -> Generator[tuple[int, Any], None, None]:
        run = uuid.uuid4().hex
        try:
            for number, call in enumerate(batch.calls):
                batch.tick()
                with host.residence(run, self._load) as resident:
                    send = functools.partial(batch.on_report, number)
                    try:
                        result = batch.fn(batch.shared, call.argument, Host(resident, interrupt=batch.tick, send=send))
                    except Exception as error:
                        Caught.of(error).reraise(call.name)
                yield number, result
        finally:
            host.release(run)


class DaskRunner(Runner):
    def __init__(self, client: Any, own_workers: int = 0) -> None:
        self.client, self.own_workers = client, own_workers
        with suppress(Exception):  # not every deployment can say
            self.dashboard_link = client.dashboard_link or None

    def run(self, batch: Batch) -> Generator[tuple[int, Any], None, None]:
        return _Window(self, batch).run()


class _Window:
    """Keeps a few calls for each worker thread on the scheduler. One graph of them all would take long to start."""

    def __init__(self, runner: DaskRunner, batch: Batch) -> None:
        self.client, self.batch, self.own_workers = runner.client, batch, runner.own_workers
        self.id = uuid.uuid4().hex[:12]
        self.waiting = enumerate(batch.calls)
        self.again: deque[tuple[int, Call]] = deque()
        self.flying: dict[Any, tuple[int, Call]] = {}
        self.finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.deaths: Counter[int] = Counter()
        self.left = batch.count
        self.load = Load()
        self.threads: Counter[str] = Counter({"127.0.0.1": self.own_workers} if self.own_workers else {})
        self.counted = -_CENSUS_SECONDS
        self.shared: Any = _Opaque(batch.shared)

    def run(self) -> Generator[tuple[int, Any], None, None]:
        client = self.client
        client.subscribe_topic(self.id, lambda event: self.batch.on_report(*event[1]))
        try:
            if self.batch.shared_bytes > _LARGE_BYTES:  # a task's result travels once to each worker
                self.shared = client.submit(_first, [self.shared], key=f"shardmr-code-{self.id}")
            while self.left:
                self.batch.tick()
                self._take_census()
                self._submit()
                yield from self._collect()
        finally:
            with suppress(Exception):  # the cluster may be what failed
                self._stop()

    def _take_census(self) -> None:
        if time.monotonic() - self.counted < _CENSUS_SECONDS:
            return
        if self.client.status != "running":
            raise JobError("The connection to the Dask scheduler is lost. Run the job again; it resumes.")
        self.counted = time.monotonic()
        if not self.own_workers:
            self.threads = Counter()
            for address, threads in self.client.nthreads().items():
                self.threads[_host_of(address)] += threads
        busy = min(self.left / max(self.threads.total(), 1), 1)
        tasks_per_host = {name: threads * busy for name, threads in self.threads.items()}
        if tasks_per_host != self.load.tasks_per_host:
            self.load = self.load._replace(serial=self.load.serial + 1, tasks_per_host=tasks_per_host)
            if self.flying:
                self.client.run(host.update, self.id, self.load, on_error="ignore")

    def _submit(self) -> None:
        from dask.delayed import delayed

        while len(self.flying) < 2 * self.threads.total() + 4:
            entry = self.again.popleft() if self.again else next(self.waiting, None)
            if entry is None:
                return
            number, call = entry
            key = f"shardmr-{call.name}-{self.id}-{number}" + "-again" * self.deaths[number]
            order = _Order(self.batch.fn, call.argument, self.id, number, self.load, bool(self.own_workers))
            task = delayed(_on_worker, pure=False)(self.shared, order, dask_key_name=key)
            # The priority keeps shards in the order that a following loader takes them.
            future = self.client.compute(task, optimize_graph=False, priority=-number)
            self.flying[future] = entry
            future.add_done_callback(self.finished.put)

    def _collect(self) -> Iterator[tuple[int, Any]]:
        from distributed import KilledWorker

        try:
            future = self.finished.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        try:
            result, caught = future.result(timeout=_CENSUS_SECONDS)
        except (TimeoutError, asyncio.TimeoutError):  # its worker has died since, and it runs again
            future.add_done_callback(self.finished.put)
            return
        except KilledWorker:
            self._run_again(*self.flying.pop(future))
            return
        except (Exception, asyncio.CancelledError) as error:
            raise JobError(
                f"Dask could not run {self.flying[future][1].name}: {type(error).__name__}: {scrub(str(error))}. "
                "Check the cluster and that its workers have shardmr installed, and run the job again; it resumes."
            ) from error
        number, call = self.flying.pop(future)
        future.release()  # a held result is computed again if its worker dies
        if caught:
            caught.reraise(call.name)
        self.left -= 1
        yield number, result

    def _run_again(self, number: int, call: Call) -> None:
        """Tasks that merely shared the dead worker come here too. From now on the user's code runs in children."""
        self.deaths[number] += 1
        if self.deaths[number] >= _WORKER_DEATHS:
            raise JobError(
                f"The workers of {call.name} keep dying. Look in their logs for the cause, often a memory limit, "
                "and run again."
            )
        self.load = self.load._replace(serial=self.load.serial + 1, isolate=True)
        self.again.append((number, call))

    def _stop(self) -> None:
        if self.own_workers and not self.flying:
            return
        self.client.unsubscribe_topic(self.id)
        self.client.cancel(list(self.flying))
        deadline = time.monotonic() + _STOP_SECONDS
        while not self.own_workers and time.monotonic() < deadline:
            answers = self.client.run(host.release, self.id, on_error="ignore", callback_timeout=_STOP_SECONDS)
            if not any(answers.values()):
                break
            time.sleep(0.05)


class _Opaque:
    """Hides a value from `delayed`, which would search dataclasses and containers for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Order:
    def __init__(self, fn: Any, argument: Any, run: str, number: int, load: Load, is_our_cluster: bool) -> None:
        self.fn, self.argument, self.run, self.number = fn, argument, run, number
        self.load, self.is_our_cluster = load, is_our_cluster


def _first(values: list[Any]) -> Any:
    return values[0]


def _on_worker(shared: _Opaque, order: _Order) -> tuple[Any, Caught | None]:
    """Errors come back as values: Dask would log a failed task's arguments, and those can hold credentials."""
    from distributed import get_worker

    worker = get_worker()
    state = worker.state.tasks.get(worker.get_current_task())

    def interrupt() -> None:
        if state is not None and state.state == "cancelled":
            raise JobError("The task was cancelled.")

    def send(samples: int, share: float) -> None:
        worker.log_event(order.run, (order.number, samples, share))

    try:
        with host.residence(order.run, order.load) as resident:
            place = Host(
                resident,
                _host_of(worker.address),
                memory=worker.memory_manager.memory_limit,
                # On the user's cluster, threads share an interpreter, and a crash should not cost them a worker.
                least_pool=0 if order.is_our_cluster else 1,
                interrupt=interrupt,
                send=send,
            )
            return order.fn(shared.value, order.argument, place), None
    except (Exception, SystemExit) as error:
        return None, Caught.of(error)


def _host_of(address: str) -> str:
    return address.partition("://")[2].partition("/")[0].rsplit(":", 1)[0]


def is_inline(client: Any) -> bool:
    return isinstance(client, str) and client == "inline"


def current_client() -> Any:
    if "distributed" in sys.modules:  # otherwise there cannot be one, and the import is slow
        from distributed import Client

        with suppress(ValueError):
            client = Client.current()
            return client if client.status == "running" else None
    return None


@contextmanager
def connect(client: Any, workers: int | None = None) -> Iterator[Runner]:
    """A runner on what `client=` names. With none and no current one, a local cluster of at most `workers`."""
    if is_inline(client):
        yield InlineRunner(use_cores=False)
        return
    client = current_client() if client is None else client
    with ExitStack() as stack:
        local = None
        if client is None:
            local = LocalCluster(min(cpu_count(), workers or cpu_count()))
            stack.callback(local.close)
        from distributed import Client

        if not isinstance(client, Client):
            if not (local or isinstance(client, str) or hasattr(client, "scheduler_address")):
                raise UsageError(f'client={client!r} must be a Dask client, a cluster, an address, "inline" or None.')
            try:
                client = Client(local.address() if local else client, set_as_default=False)
            except (OSError, ValueError) as error:
                raise JobError(f"Cannot reach the Dask scheduler at {client}: {error}. Check the address.") from None
            stack.callback(client.close)
        yield DaskRunner(client, local.workers if local else 0)
