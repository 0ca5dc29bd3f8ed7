"""What a running task can use: its job's child processes on this worker, the stop flag, and a way to report."""

import functools
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmr.common import spans
from shardmr.common.errors import JobError
from shardmr.common.spans import Where
from shardmr.processes.pickling import Pickled, restore_settings
from shardmr.processes.pool import Pool
from shardmr.processes.spawn import cpu_count

_REPORT_SECONDS = 0.25
IDLE_SECONDS = 10.0


class ClusterLoad(NamedTuple):
    """How busy the cluster is with a job, as its driver last said."""

    serial: int = 0
    tasks_per_host: Mapping[str, float] = {}
    isolate: bool = False
    """Whether the user's code must stay out of the worker's own process."""
    news: Any = None
    """Whatever else the tasks need to know while they run."""


@dataclass
class WorkerJobState:
    """What a job keeps in one process from task to task: its loaded code, and its children."""

    load: ClusterLoad = field(default_factory=ClusterLoad)
    tasks: int = 0
    is_stopped: bool = False
    is_warm: bool = False
    """Whether a task has ended here, so that modules and models are loaded."""
    pickles: dict[str, Pickled[Any]] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    idle_since: float = 0.0

    @functools.cached_property
    def cores(self) -> int:
        return cpu_count()


_jobs: dict[str, WorkerJobState] = {}
_lock = threading.RLock()
_current: ContextVar["TaskContext | None"] = ContextVar("shardmr_host", default=None)


@dataclass
class TaskContext:
    _job: WorkerJobState
    _interrupt: Callable[[], None]
    send: Callable[..., None]
    """Passes values to the driver's listener."""
    name: str = ""
    _memory: int | None = None
    threads: int = 1
    """How many tasks its worker runs at once."""
    _least_pool: int = 0
    models: Any = None
    """On a cluster, the `ModelCalls` of a stage that has models."""
    give_way: Callable[[], None] = lambda: None
    """Call this when the task has only to wait for storage. Its worker then starts the next."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """What the task has spent on each of its stages."""
    _reported: float = field(default_factory=time.monotonic)
    _started: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_isolating(self) -> bool:
        return self._job.load.isolate

    @property
    def news(self) -> Any:
        return self._job.load.news

    @property
    def running_tasks(self) -> float:
        """About how many of the job's tasks run in the whole cluster."""
        return sum(self._job.load.tasks_per_host.values())

    def spent(self, step: str, since: float, where: Where, items: int) -> None:
        now = time.time()
        self.seconds["read" if step == "open" else step] += now - since
        if spans.recording():
            spans.record(step, since, now, where, items)

    def check(self) -> None:
        """Raise if the task should stop. Cancelling a Dask future does not end a running task."""
        if self._job.is_stopped:
            raise JobError("The job was stopped.")
        self._interrupt()

    def report(self, samples: int, share: float) -> None:
        if time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            self.send(samples, share)

    def pool_size(self, asked: int | None) -> int:
        """The children that a task should use now. By default, its share of the host's cores."""
        load = self._job.load
        if asked is None:
            tasks = load.tasks_per_host.get(self.name)
            share = 1 if tasks is None else self._job.cores // max(math.ceil(tasks), 1)
            asked = share if share > 1 else self._least_pool
        # Tasks that wait for a model run beside the next ones, and the user's code need not be safe for threads.
        return max(asked, load.isolate, bool(self.models))

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Let a pool that the user's task starts by hand take the task's share of the cores, and no more."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def program(self, pickled: Pickled[Any]) -> Any:
        """The pickled value, opened once in this process."""
        with _lock:
            return self._job.pickles.setdefault(pickled.token, pickled).open()

    def keep(self, name: str, make: Callable[[], Any]) -> Any:
        """A value that the job's later tasks in this process get too."""
        with _lock:
            if name not in self._job.kept:
                self._job.kept[name] = make()
            return self._job.kept[name]

    def pool(self, pickled: Pickled[Any], size: int | None = None) -> Pool:
        """The children that run a pickled program, of which each of the worker's threads needs `size`."""
        with _lock:
            self.check()
            pool = self._job.pools[pickled.token] = self._job.pools.get(pickled.token) or Pool(pickled, self._memory)
            if size and self.models:
                pool.most = max(pool.most or 0, size * self.threads)
            return pool


def default_pool_size() -> int:
    host = _current.get()
    return max(host.pool_size(None), 1) if host else cpu_count()


@contextmanager
def job_state(run: str, load: ClusterLoad) -> Iterator[WorkerJobState]:
    """The job's state in this process, for the length of a task."""
    with _lock:
        if not _jobs:
            threading.Thread(target=_evict_idle, name="shardmr-evict", daemon=True).start()
        job = _jobs[run] = _jobs.get(run) or WorkerJobState()
        job.tasks += 1
        update(run, load)
    try:
        yield job
    finally:
        with _lock:
            job.tasks, job.is_warm = job.tasks - 1, True
            job.idle_since = time.monotonic()


def _is_news(record: logging.LogRecord) -> bool:
    """Dask would log each of the many calls of `update`."""
    return not (str(record.msg).startswith("Run out-of-band") and record.args == ("update",))


def update(run: str, load: ClusterLoad) -> None:
    logging.getLogger("distributed.worker").addFilter(_is_news)
    if (job := _jobs.get(run)) and load.serial >= job.load.serial:
        job.load, job.idle_since = load, time.monotonic()


def release(run: str) -> int:
    """Stop a job's tasks in this process and end its children. Returns how many tasks have yet to notice."""
    with _lock:
        job = _jobs.get(run)
        if job is None:
            return 0
        job.is_stopped = True
        for pool in job.pools.values():
            pool.close()
        if not job.tasks:
            del _jobs[run]
        if not _jobs:
            restore_settings()
        return job.tasks


def _evict_idle() -> None:
    """A driver that dies releases nothing, so what has long been idle goes by itself."""
    while True:
        time.sleep(0.2)
        with _lock:
            for run, job in list(_jobs.items()):
                if not job.tasks and (job.is_stopped or time.monotonic() - job.idle_since > IDLE_SECONDS):
                    release(run)
            if not _jobs:
                return
