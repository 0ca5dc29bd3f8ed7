"""What a task needs from the process that it runs in: children, word from the driver, and a way to report."""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmr import spans
from shardmr.engine.processes.pickling import Parcel
from shardmr.engine.processes.pool import Pool
from shardmr.engine.processes.spawn import cpu_count
from shardmr.errors import JobError
from shardmr.spans import Where

_REPORT_SECONDS = 0.25
IDLE_SECONDS = 10.0


class Load(NamedTuple):
    """How busy the cluster is with a job, as its driver last said."""

    serial: int = 0
    tasks_per_host: Mapping[str, float] = {}
    isolate: bool = False
    """Whether the user's code must stay out of the worker's own process."""


@dataclass
class Resident:
    """What a job keeps in one process from task to task: its loaded code, and its children."""

    load: Load = field(default_factory=Load)
    tasks: int = 0
    is_stopped: bool = False
    parcels: dict[str, Parcel[Any]] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    idle_since: float = 0.0
    cores: int = field(default_factory=cpu_count)


_residents: dict[str, Resident] = {}
_lock = threading.RLock()
_serving: ContextVar["Host | None"] = ContextVar("shardmr_host", default=None)


class Host:
    def __init__(
        self,
        resident: Resident,
        name: str = "",
        *,
        memory: int | None = None,
        least_pool: int = 0,
        gpus: int = 0,
        interrupt: Callable[[], None] = lambda: None,
        send: Callable[..., None] = lambda *values: None,
    ) -> None:
        self._resident, self.name, self._memory, self._interrupt, self.send = resident, name, memory, interrupt, send
        self._least_pool, self._cores = least_pool, resident.cores
        self._gpus, self._reported = gpus, time.monotonic()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """What the task has spent on each of its stages."""

    def spent(self, step: str, since: float, where: Where, items: int) -> None:
        now = time.time()
        self.seconds["read" if step == "open" else step] += now - since
        if spans.recording():
            spans.record(step, since, now, where, items)

    def check(self) -> None:
        """Raise if the task should stop. Cancelling a Dask future does not end a running task."""
        if self._resident.is_stopped:
            raise JobError("The job was stopped.")
        self._interrupt()

    def report(self, samples: int, share: float) -> None:
        if time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            self.send(samples, share)

    def pool_size(self, asked: int | None) -> int:
        """The children that a task should use now. By default, its share of the host's cores."""
        load = self._resident.load
        if asked is None:
            share = self._cores // max(math.ceil(load.tasks_per_host.get(self.name, self._cores)), 1)
            asked = share if share > 1 else self._least_pool
        return max(asked, load.isolate)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Let a pool that the user's task starts by hand take the task's share of the cores, and no more."""
        token = _serving.set(self)
        try:
            yield
        finally:
            _serving.reset(token)

    def program(self, parcel: Parcel[Any]) -> Any:
        """The parcel's value, opened once in this process."""
        with _lock:
            return self._resident.parcels.setdefault(parcel.token, parcel).open()

    def keep(self, name: str, make: Callable[[], Any]) -> Any:
        """A value that the job's later tasks in this process get too."""
        with _lock:
            if name not in self._resident.kept:
                self._resident.kept[name] = make()
            return self._resident.kept[name]

    def pool(self, parcel: Parcel[Any], gpus: int = 0) -> Pool:
        """The children that run a parcel. If the worker has more GPUs than each needs, they share them out."""
        with _lock:
            self.check()
            if parcel.token not in self._resident.pools:
                visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(self._gpus)))).split(",")
                firsts = range(0, min(self._gpus, len(visible)) - gpus + 1, gpus) if 0 < gpus < self._gpus else ()
                places = [{"CUDA_VISIBLE_DEVICES": ",".join(visible[first : first + gpus])} for first in firsts]
                self._resident.pools[parcel.token] = Pool(parcel, self._memory, places)
            return self._resident.pools[parcel.token]


def default_pool_size() -> int:
    host = _serving.get()
    return max(host.pool_size(None), 1) if host else cpu_count()


@contextmanager
def residence(run: str, load: Load) -> Iterator[Resident]:
    """The job's resident, for the length of a task."""
    with _lock:
        if not _residents:
            threading.Thread(target=_evict_idle, name="shardmr-evict", daemon=True).start()
        resident = _residents[run] = _residents.get(run) or Resident()
        resident.tasks += 1
        update(run, load)
    try:
        yield resident
    finally:
        with _lock:
            resident.tasks -= 1
            resident.idle_since = time.monotonic()


def update(run: str, load: Load) -> None:
    if (resident := _residents.get(run)) and load.serial >= resident.load.serial:
        resident.load, resident.idle_since = load, time.monotonic()


def release(run: str) -> int:
    """Stop a job's tasks in this process and end its children. Returns how many tasks have yet to notice."""
    with _lock:
        resident = _residents.get(run)
        if resident is None:
            return 0
        resident.is_stopped = True
        for pool in resident.pools.values():
            pool.close()
        if not resident.tasks:
            del _residents[run]
        return resident.tasks


def _evict_idle() -> None:
    """A driver that dies releases nothing, so what has long been idle goes by itself."""
    while True:
        time.sleep(0.2)
        with _lock:
            for run, resident in list(_residents.items()):
                if not resident.tasks and (
                    resident.is_stopped or time.monotonic() - resident.idle_since > IDLE_SECONDS
                ):
                    release(run)
            if not _residents:
                return
