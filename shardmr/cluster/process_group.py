"""Starts one long-lived process for each training rank on Dask workers, and stops them all if one fails."""

import math
import queue
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from shardmr.cluster.gpus import using
from shardmr.cluster.session import NotReadyError, Session, WorkerDiedError
from shardmr.cluster.task_context import TaskContext
from shardmr.cluster.workers import host_of, task_counts, threads_of, worker_resources
from shardmr.common.errors import ChildError, JobError, ShardmrError
from shardmr.ops.failures import Caught, Raised
from shardmr.processes.pickling import Pickled
from shardmr.processes.pool import Child
from shardmr.processes.spawn import cpu_count

_POLL_SECONDS = 0.05
_COUNT_SECONDS = 0.5
_AFTERMATH_SECONDS = 1.0
_BEFORE_ALL_ELSE = 10**9


@dataclass(frozen=True)
class Member:
    """One process's place in its group."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    worker: str
    first_gpu: int
    """The first of its GPUs, counted among its worker's."""
    gpus: int
    meeting: tuple[str, int] | None
    """Where rank 0 listens. Rank 0 itself gets None, and must notify ("meeting", host, port)."""


class MemberFailedError(JobError):
    def __init__(self, rank: int, caught: Caught, is_death: bool) -> None:
        super().__init__(f"Rank {rank} {'died' if is_death else 'failed'}: {caught.summary}")
        self.caught, self.is_death = caught, is_death


class Slots:
    """Where members can run. A place is `gpus` of a worker's GPU resource, or without GPUs one of its threads."""

    def __init__(self, client: Any, wanted: int, gpus: int) -> None:
        self._client, self._wanted, self._gpus = client, wanted, gpus
        self._per_thread = 0

    def now(self) -> list[str]:
        """The worker of each place, spread over as many workers as there are.

        A member starts only when its worker has a free thread, so the least busy workers come first.
        """
        workers, tasks = worker_resources(self._client), task_counts(self._client)
        if not self._gpus and not self._per_thread and workers:
            # More members than threads may share them, but later losses are not made up by crowding further.
            self._per_thread = math.ceil(self._wanted / sum(threads for threads, _ in workers.values()))
        room = {
            address: int(gpus // self._gpus) if self._gpus else threads * self._per_thread
            for address, (threads, gpus) in workers.items()
        }
        load = {address: tasks.get(address, 0) / threads for address, (threads, _) in workers.items()}
        places = sorted((n, load[address], address) for address, count in room.items() for n in range(count))
        return [address for *_, address in places]

    def wait(self, count: int, seconds: float) -> list[str]:
        deadline = time.monotonic() + seconds
        while len(places := self.now()) < count and time.monotonic() < deadline:
            time.sleep(_COUNT_SECONDS / 2)
        return places


def run_process_group(
    client: Any,
    program: Pickled[Any],
    workers: list[str],
    gpus: int,
    hear: Callable[..., None],
    check: Callable[[], None],
) -> list[Any]:
    """Call `program()(member)` in a child on each worker, and return the results. One failure ends them all."""
    workers = sorted(workers)
    hosts = [host_of(worker) for worker in workers]
    session = Session(client, _run_member, program, "train")
    notes: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    running: dict[int, Any] = {}

    def start(rank: int, meeting: tuple[str, int] | None) -> None:
        worker, host = workers[rank], hosts[rank]
        first_gpu = workers[:rank].count(worker) * gpus
        member = Member(
            rank, len(workers), hosts[:rank].count(host), hosts.count(host), worker, first_gpu, gpus, meeting
        )
        placement: dict[str, Any] = {
            "workers": [worker],
            "priority": _BEFORE_ALL_ELSE,
            "resources": {"GPU": gpus} if gpus else None,
        }
        (running[rank],) = session.submit([(f"rank-{rank}", member, rank)], **placement)

    results: dict[int, Any] = {}
    failures: list[tuple[float, MemberFailedError]] = []
    heard: Counter[int] = Counter()
    counted, deadline = time.monotonic(), math.inf
    with closing(session):
        session.listen(lambda *note: notes.put(note))
        start(0, None)
        while running and time.monotonic() < deadline:
            with suppress(queue.Empty):
                while True:
                    rank, number, kind, *values = notes.get(timeout=_POLL_SECONDS if notes.empty() else None)
                    if kind == "meeting":
                        for other in range(1, len(workers)):
                            start(other, (values[0], values[1]))
                    elif kind == "speed":
                        hear(rank, kind, *values)
                    elif number >= heard[rank]:
                        heard[rank] = number + 1
                        hear(rank, kind, *values)
                    if notes.empty():
                        break
            check()
            alive = None
            if time.monotonic() - counted > _COUNT_SECONDS:
                alive, counted = threads_of(client), time.monotonic()
            for rank, future in list(running.items()):
                ending = _ending(session, future, alive is not None and workers[rank] not in alive)
                if ending is None:
                    continue
                del running[rank]
                for note in ending.notes[heard[rank] :]:  # events can come after the result
                    heard[rank] += 1
                    if note[0] != "meeting":
                        hear(rank, *note)
                results[rank] = ending.result
                if ending.caught:
                    failures.append((ending.time, MemberFailedError(rank, ending.caught, ending.is_death)))
                    deadline = min(deadline, time.monotonic() + _AFTERMATH_SECONDS)
    if failures:
        # When one member goes, the others fail for want of it. The cause is a death, or else the earliest error.
        raise min(failures, key=lambda failure: (not failure[1].is_death, failure[0]))[1]
    return [results[rank] for rank in range(len(workers))]


@dataclass
class _Ending:
    notes: list[tuple[Any, ...]]
    result: Any = None
    caught: Caught | None = None
    is_death: bool = False
    time: float = 0.0


def _ending(session: Session, future: Any, is_worker_gone: bool) -> _Ending | None:
    try:
        if future.done():
            return session.take(future, _COUNT_SECONDS)
    except NotReadyError:
        pass
    except WorkerDiedError:
        is_worker_gone = True
    gone = ShardmrError("Its Dask worker is gone.")
    return _Ending([], caught=Caught.of(gone), is_death=True) if is_worker_gone else None


def _run_member(program: Pickled[Any], member: Member, context: TaskContext) -> _Ending:
    from distributed import secede

    secede()  # gives the worker's thread back, so that the job which feeds this member goes on
    ending = _Ending([])

    def hear(*values: Any) -> None:
        context.send(len(ending.notes), *values)
        if values[0] != "speed":  # those are of no use later
            ending.notes.append(values)

    threads = str(max(cpu_count() // (2 * member.local_world_size), 1))
    child = Child(environment=dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads))
    try:
        with using(member.worker, member.gpus, member.first_gpu):  # so that models take the others
            child.call(program, check=context.check)
            ending.result = child.call(member, check=context.check, hear=hear)
    except Raised as raised:
        ending.caught = raised.caught
    except ChildError as error:
        ending.caught, ending.is_death = Caught.of(error), True
    finally:
        ending.time = time.time()
        child.kill()
    return ending
