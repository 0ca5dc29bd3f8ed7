"""`run_tasks`: runs calls as Dask delayed tasks, a few for each worker at a time, or else in this thread."""

import functools
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from shardmr.cluster import connect, task_context
from shardmr.cluster.batch_jobs import Keeper
from shardmr.cluster.models.copies import serving_models
from shardmr.cluster.models.host import NEEDED
from shardmr.cluster.results import Results
from shardmr.cluster.scheduler_client import Hear, SchedulerClient, Snapshot
from shardmr.cluster.session import (
    NotReadyError,
    Session,
    TaskFunction,
    WorkerDiedError,
    add_seconds,
)
from shardmr.cluster.task_context import ClusterLoad, TaskContext
from shardmr.cluster.workers import (
    Requirements,
    check_connection,
    check_workers,
    check_workers_may_return,
    host_of,
    threads_of,
)
from shardmr.monitor.progress import Listener, Listeners, Progress
from shardmr.ops.failures import Caught
from shardmr.ops.per_sample import whole_gpus
from shardmr.processes.spawn import cpu_count

_TICK_SECONDS = 0.1
_POLL_SECONDS = 0.01
_COUNT_SECONDS = 1.0
_QUICK_GROUP = 4
_AHEAD_SECONDS, _MOST_AHEAD = 1.5, 1000


@dataclass(frozen=True)
class TaskCall:
    name: str
    argument: Any
    priority: int = 0
    """For `cluster_map`. `run_tasks` runs calls in their order."""


@dataclass(frozen=True)
class Tasks:
    """Calls of one function. Each is made only when the window has room for it."""

    fn: TaskFunction
    shared: Any
    calls: Iterable[TaskCall]
    count: int
    title: str = "task"
    requirements: Requirements = field(default_factory=Requirements)
    most: int | None = None
    """How many calls may run at once."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    seconds: dict[str, float] = field(default_factory=dict)
    """Gets the tasks' time by stage."""


class Runner:
    dashboard_link: str | None = None

    def run(self, tasks: Tasks, listener: Listener) -> Generator[tuple[int, Any], None, None]:
        raise NotImplementedError

    def showing(self, snapshot: Snapshot, hear: Hear) -> AbstractContextManager[None]:
        """Show the work of the block on the cluster's page, where it can be cancelled too."""
        return nullcontext()


class InlineRunner(Runner):
    def __init__(self, use_cores: bool) -> None:
        self._load = ClusterLoad(tasks_per_host={"": 1} if use_cores else {})

    def run(self, tasks: Tasks, listener: Listener) -> Generator[tuple[int, Any], None, None]:
        run = uuid.uuid4().hex
        try:
            for number, call in enumerate(tasks.calls):
                listener.tick()
                listener.start(number, not number, True)
                with task_context.job_state(run, self._load) as job:
                    context = TaskContext(job, listener.tick, functools.partial(listener.report, number))
                    try:
                        result = tasks.fn(tasks.shared, call.argument, context)
                    except Exception as error:
                        listener.fail(number)
                        Caught.of(error).reraise(call.name)
                add_seconds(tasks.seconds, context.seconds)
                listener.took(number, context.elapsed)
                yield number, result
        finally:
            task_context.release(run)


class DaskRunner(Runner):
    def __init__(self, client: Any, own_workers: int = 0) -> None:
        self.client, self.own_workers = client, own_workers
        Keeper.of(client.cluster)
        self._scheduler = SchedulerClient(client, is_installed=bool(own_workers))
        self.dashboard_link = self._scheduler.dashboard_link()

    def showing(self, snapshot: Snapshot, hear: Hear) -> AbstractContextManager[None]:
        return self._scheduler.showing(snapshot, hear, bool(self.own_workers))

    def prepare(self, requirements: Requirements, check: Callable[[], None] = lambda: None) -> None:
        if not self.own_workers:
            check_workers(self.client, requirements, check)

    def run(self, tasks: Tasks, listener: Listener) -> Generator[tuple[int, Any], None, None]:
        self.prepare(tasks.requirements, listener.tick)
        return _SubmitLoop(self, tasks, listener).run()


class _SubmitLoop:
    """Keeps a few calls for each worker thread on the scheduler. One graph of them all would take long to start."""

    def __init__(self, runner: DaskRunner, tasks: Tasks, listener: Listener) -> None:
        self.tasks, self.listener, self.own_workers = tasks, listener, runner.own_workers
        self.session = Session(runner.client, tasks.fn, tasks.shared, tasks.title, bool(self.own_workers), tasks.id)
        self.session.seconds, self.session.listener = tasks.seconds, listener
        self.waiting = enumerate(tasks.calls)
        self.again: deque[tuple[int, TaskCall]] = deque()
        self.in_flight: dict[Any, tuple[int, TaskCall]] = {}
        self.results = Results(runner.client, tasks.requirements.say)
        self.left = self.left_then = tasks.count
        self.rate = 0.0
        self.threads: Counter[str] = Counter({"127.0.0.1": self.own_workers} if self.own_workers else {})
        self.counted, self.had_workers = -_COUNT_SECONDS, time.monotonic()

    def run(self) -> Generator[tuple[int, Any], None, None]:
        self.session.listen(self._hear, starts=True)
        if self.tasks.requirements.models:
            self.session.keep_warm()
        models = serving_models(self.session, self.tasks.requirements, self.listener.tick)
        with closing(self.session), models, closing(self.results):
            while self.left:
                self.listener.tick()
                self.session.check()
                self._count_workers()
                self._submit()
                yield from self._collect()

    def _hear(self, task: int, *values: Any) -> None:
        if values:
            self.listener.report(task, *values)
        else:
            self.listener.start(task, True, False)

    def _count_workers(self) -> None:
        if time.monotonic() - self.counted < _COUNT_SECONDS:
            return
        check_connection(self.session.client)
        self.rate, self.left_then = (self.left_then - self.left) / (time.monotonic() - self.counted), self.left
        self.counted = time.monotonic()
        if not self.own_workers:
            self.threads, allowed = Counter(), set(self.session.workers)
            for address, threads in threads_of(self.session.client).items():
                if address in allowed or not allowed:
                    self.threads[host_of(address)] += threads
        self.had_workers = self.counted if self.threads else self.had_workers
        if not self.threads:
            check_workers_may_return(
                self.session.client, self.tasks.requirements.timeout, self.counted - self.had_workers
            )
        if not self.rate:
            self.session.warn_if_paused()
        busy = min(self.left / max(self.threads.total(), 1), 1)
        self.session.announce(tasks_per_host={name: threads * busy for name, threads in self.threads.items()})

    def _submit(self) -> None:
        """Quick tasks go in groups, since a graph costs the scheduler more than a task does."""
        least = 2 * self.threads.total() + 4 + min(self.session.more_ahead, _MOST_AHEAD)
        spare = min(int(self.rate * _AHEAD_SECONDS), _MOST_AHEAD)
        room = (self.tasks.most or least + spare + len(self.results.stuck)) - len(self.in_flight)
        if room <= spare // 2 and not self.tasks.most:
            return
        entries = [self.again.popleft() for _ in range(min(room, len(self.again)))]
        entries += islice(self.waiting, room - len(entries))
        gpus = self.tasks.requirements.gpus
        where: dict[str, Any] = {"resources": {"GPU": gpus}, "workers": None} if gpus else {}
        size = 1 if spare < least else max(spare // 2, 1)
        if size > _QUICK_GROUP * least and not (where or self.session.workers):
            # Dask holds back tasks that may run anywhere, and hands a worker the next more slowly than it ends such a one.
            where = {"workers": list(self.threads), "allow_other_workers": True}
        for group in (entries[at : at + size] for at in range(0, len(entries), size)):
            calls = [(call.name, call.argument, number) for number, call in group]
            # The priority keeps shards in the order that a following loader takes them.
            futures = self.session.submit(calls, priority=NEEDED if gpus else -group[0][0], **where)
            self.in_flight.update(zip(futures, group, strict=True))

    def _collect(self) -> Iterator[tuple[int, Any]]:
        # The more tasks are waiting their turn, the longer results can be left to gather.
        time.sleep(min(max(_POLL_SECONDS, (len(self.in_flight) - self.threads.total()) * 1e-3), 2 * _TICK_SECONDS))
        stranded = dict.fromkeys(filter(self.session.is_stranded, self.in_flight if self.session.workers else ()))
        for future, reply in (stranded | self.results.of(self.in_flight)).items():
            try:
                result = self.session.take(future, _COUNT_SECONDS, reply)
            except NotReadyError:  # its worker has died since, and it runs again
                self.listener.tick()
            except WorkerDiedError as death:  # tasks that merely shared the dead worker come here too
                self.again.append(entry := self.in_flight.pop(future))
                self.session.allow_retry(entry[0], death)
            else:
                self.left -= 1
                yield self.in_flight.pop(future)[0], result


@contextmanager
def open_runner(
    client: Any,
    workers: int | None = None,
    gpus: int = 0,
    timeout: float | None = None,
    say: Callable[[str], None] = lambda message: None,
) -> Iterator[Runner]:
    """A runner on what `client=` names, or the runner that it is. A local cluster has `workers`, or one a core."""
    client = connect.default_client() if client is None else client
    if isinstance(client, Runner) or connect.is_inline(client):
        yield client if isinstance(client, Runner) else InlineRunner(use_cores=False)
        return
    with connect.dask_client(client, workers or cpu_count(), gpus, timeout) as found:
        runner = DaskRunner(*found)
        if runner.dashboard_link:
            say(f"Dask dashboard: {runner.dashboard_link}")
        yield runner


def run_tasks(
    client: Any, tasks: Tasks, progress: Progress, *others: Listener
) -> Generator[tuple[int, Any], None, None]:
    """Run the calls where `client` says, and yield each one's number and result as it finishes.

    The listeners hear of each result first. The first exception is raised, and stops the other calls.
    """

    tasks = replace(tasks, requirements=replace(tasks.requirements, say=progress.say))
    workers, listener = min(tasks.count, tasks.most or cpu_count()), Listeners(progress, *others)
    with (
        closing(progress),
        open_runner(client, workers, whole_gpus(tasks.requirements.shares), say=progress.say) as runner,
        closing(runner.run(tasks, listener)) as results,
    ):
        for number, result in results:
            listener.finish(number, result)
            yield number, result
