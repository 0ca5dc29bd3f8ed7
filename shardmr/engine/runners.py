"""Run calls as Dask delayed tasks in a sliding window, or inline. Everything that shardmr distributes comes here."""

import functools
import queue
import sys
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from shardmr.engine import host, preflight
from shardmr.engine.host import Host, Load
from shardmr.engine.local_cluster import LocalCluster
from shardmr.engine.options import is_inline
from shardmr.engine.preflight import Needs
from shardmr.engine.processes import cpu_count
from shardmr.engine.session import WORKER_DEATHS, First, NotReadyError, Session, TaskFunction, WorkerDiedError, host_of
from shardmr.errors import JobError, UsageError
from shardmr.ops.failures import Caught

_TICK_SECONDS = 0.1
_CENSUS_SECONDS = 1.0


@dataclass(frozen=True)
class Call:
    name: str
    argument: Any


@dataclass(frozen=True)
class Batch:
    """Calls of one function. Each is made only when the window has room for it."""

    fn: TaskFunction
    shared: Any
    shared_bytes: int
    calls: Iterable[Call]
    count: int
    tick: Callable[[], None] = lambda: None
    """Called several times a second. It may raise, to stop."""
    on_report: Callable[[int, int, float], None] = lambda number, samples, share: None
    title: str = "task"
    needs: Needs = field(default_factory=Needs)
    most: int | None = None
    """How many calls may run at once."""
    first: TaskFunction | None = None
    """Runs before each call, as a task that needs no GPU."""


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

    def prepare(self, needs: Needs, check: Callable[[], None] = lambda: None) -> None:
        if not self.own_workers:
            preflight.prepare(self.client, needs, check)

    def run(self, batch: Batch) -> Generator[tuple[int, Any], None, None]:
        self.prepare(batch.needs, batch.tick)
        return _Window(self, batch).run()


class _Window:
    """Keeps a few calls for each worker thread on the scheduler. One graph of them all would take long to start."""

    def __init__(self, runner: DaskRunner, batch: Batch) -> None:
        self.batch, self.own_workers = batch, runner.own_workers
        self.session = Session(
            runner.client,
            batch.fn,
            batch.shared,
            batch.shared_bytes,
            batch.title,
            is_our_cluster=bool(self.own_workers),
        )
        self.waiting = enumerate(batch.calls)
        self.again: deque[tuple[int, Call]] = deque()
        self.flying: dict[Any, tuple[int, Call]] = {}
        self.finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.deaths: Counter[int] = Counter()
        self.left = batch.count
        self.threads: Counter[str] = Counter({"127.0.0.1": self.own_workers} if self.own_workers else {})
        self.counted = -_CENSUS_SECONDS
        self.first: First | None = None

    def run(self) -> Generator[tuple[int, Any], None, None]:
        self.session.listen(self.batch.on_report)
        if self.batch.needs.gpus:
            self.session.keep_warm()
        try:
            while self.left:
                self.batch.tick()
                self._take_census()
                self._submit()
                yield from self._collect()
        finally:
            self.session.close()

    def _take_census(self) -> None:
        if time.monotonic() - self.counted < _CENSUS_SECONDS:
            return
        self.session.check_connection()
        self.counted = time.monotonic()
        if not self.own_workers:
            self.threads = Counter()
            for address, threads in self.session.client.nthreads().items():
                self.threads[host_of(address)] += threads
        if self.batch.first:
            without_gpus = [address for address, (_, gpus) in preflight.census(self.session.client).items() if not gpus]
            self.first = First(self.batch.first, "prepare", without_gpus)
        busy = min(self.left / max(self.threads.total(), 1), 1)
        tasks_per_host = {name: threads * busy for name, threads in self.threads.items()}
        if tasks_per_host != self.session.load.tasks_per_host:
            self.session.announce(self.session.load._replace(tasks_per_host=tasks_per_host))

    def _submit(self) -> None:
        resources = {"GPU": gpus} if (gpus := self.batch.needs.gpus) else None
        while len(self.flying) < (self.batch.most or 2 * self.threads.total() + 4):
            entry = self.again.popleft() if self.again else next(self.waiting, None)
            if entry is None:
                return
            number, call = entry
            # The priority keeps shards in the order that a following loader takes them.
            future = self.session.submit(
                call.name, call.argument, number, self.first, priority=-number, resources=resources
            )
            self.flying[future] = entry
            future.add_done_callback(self.finished.put)

    def _collect(self) -> Iterator[tuple[int, Any]]:
        try:
            future = self.finished.get(timeout=_TICK_SECONDS)
            result = self.session.take(future, _CENSUS_SECONDS)
        except queue.Empty:
            return
        except NotReadyError:  # its worker has died since, and it runs again
            future.add_done_callback(self.finished.put)
        except WorkerDiedError:
            # Tasks that merely shared the dead worker come here too.
            self.again.append(entry := self.flying.pop(future))
            self.deaths[entry[0]] += 1
            if self.deaths[entry[0]] == WORKER_DEATHS:
                raise
            self.session.isolate()
        else:
            self.left -= 1
            yield self.flying.pop(future)[0], result


def current_client() -> Any:
    if "distributed" in sys.modules:  # otherwise there cannot be one, and the import is slow
        from distributed import Client

        with suppress(ValueError):
            client = Client.current()
            return client if client.status == "running" else None
    return None


@contextmanager
def connect(client: Any, workers: int | None = None, gpus: int = 0, cores: int | None = None) -> Iterator[Runner]:
    """A runner on what `client=` names. With none and no current one, a local cluster of at most `workers`."""
    if is_inline(client):
        yield InlineRunner(use_cores=False)
        return
    client = current_client() if client is None else client
    with ExitStack() as stack:
        local = None
        if client is None:
            local = LocalCluster(min(cores or cpu_count(), workers or cpu_count()), gpus and preflight.local_gpus(gpus))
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
