"""Asks the scheduler about its workers, waits for them, and checks that they can do a job's work."""

import asyncio
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from shardmr.cluster import dask_internals
from shardmr.cluster.batch_jobs import Keeper
from shardmr.cluster.gpus import Workers, place_copies
from shardmr.common.errors import JobError, ShardmrError, UsageError
from shardmr.common.settings import VERSION
from shardmr.monitor.progress import counted, duration
from shardmr.ops.per_sample import whole_gpus
from shardmr.processes.model_process import Model
from shardmr.storage.backends.base import temporary_name
from shardmr.storage.commits import scratch_of
from shardmr.storage.location import Location

TIMEOUT_VARIABLE = "SHARDMR_WORKER_TIMEOUT"
WAIT_SECONDS, _QUEUE_SECONDS = 60.0, 3600.0
_SAY_SECONDS, _ANSWER_SECONDS, _SILENT_SECONDS = 30.0, 20.0, 5.0
# Text, since a function could not even be unpickled where Python or shardmr differs.
_VERSIONS = "(__import__('sys').version_info[:2], __import__('shardmr').__version__)"


@dataclass(frozen=True)
class Requirements:
    models: Sequence[Model] = ()
    timeout: float | None = None
    """Seconds to wait for a fitting worker. By default an hour if the cluster is expecting some, and else a minute."""
    readable: Sequence[Location] = ()
    writable: Sequence[Location] = ()
    """Folders."""
    say: Callable[[str], None] = lambda message: print(message, file=sys.stderr)
    gpus: int = 0
    """What each task holds itself."""

    @property
    def shares(self) -> list[float]:
        return [share for share in (self.gpus, *(model.gpus for model in self.models)) if share]

    @property
    def wanted(self) -> str:
        if len(self.shares) > 1:
            each = " and ".join(f"{model.gpus:g} for {model.label}" for model in self.models if model.gpus)
            return f"workers with {counted(whole_gpus(self.shares), 'GPU')} ({each})"
        return f"a worker with {counted(whole_gpus(self.shares), 'GPU')}" if self.shares else "a worker"

    def are_met_by(self, workers: Workers) -> bool:
        return bool(place_copies(self.shares, workers) if self.shares else workers)

    def placeholder(self, client: Any) -> Any:
        """An adaptive cluster starts workers only for tasks that are waiting."""
        return client.submit(int, pure=False, resources={"GPU": max(self.shares)} if self.shares else None)


def is_fixed(client: Any) -> bool:
    """Whether the cluster is a stock local one with all its workers up, so that waiting is pointless."""
    cluster = client.cluster
    is_local = type(cluster).__name__ in ("LocalCluster", "LocalCUDACluster") and not getattr(
        cluster, "_adaptive", None
    )
    return is_local and 0 < len(cluster.worker_spec) <= len(threads_of(client))


def _gets_no_more(client: Any, shares: Sequence[float]) -> bool:
    """Whether the cluster starts its own workers, and those to come will not bring the GPUs that these lack."""
    cluster, workers = client.cluster, worker_resources(client)
    if not (shares and workers and hasattr(cluster, "worker_spec")):
        return False
    if not getattr(cluster, "_adaptive", None) and len(cluster.plan) <= len(workers):
        return True
    specs = [*cluster.worker_spec.values(), cluster.new_spec]
    return all(spec == specs[0] for spec in specs) and max(gpus for _, gpus in workers.values()) < max(shares)


def _is_given(timeout: float | None) -> bool:
    return timeout is not None or bool(os.environ.get(TIMEOUT_VARIABLE))


def worker_wait_seconds(client: Any, timeout: float | None) -> float:
    if timeout is not None:
        return timeout
    usual = WAIT_SECONDS if client.cluster is None else _QUEUE_SECONDS
    try:
        return float(os.environ.get(TIMEOUT_VARIABLE) or usual)
    except ValueError:
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds.") from None


def check_scheduler(client: Any) -> None:
    try:
        _check_versions("The Dask scheduler", client.run_on_scheduler(eval, _VERSIONS))
    except ImportError as error:
        _check_versions("The Dask scheduler", error)


def check_workers(client: Any, requirements: Requirements, check: Callable[[], None]) -> None:
    placeholders: list[Any] = []
    try:
        workers = _await_workers(client, requirements, check, placeholders)
    finally:
        for future in placeholders:
            future.release()
    for address, found in _on_workers(client, eval, _VERSIONS).items():
        if not isinstance(found, OSError):  # one that has just left
            _check_versions(f"The worker {address}", found)
    if requirements.readable or requirements.writable:
        one_a_host = list({host_of(address): address for address in workers}.values())
        found = _on_workers(
            client, _reach, list(requirements.readable), list(requirements.writable), workers=one_a_host
        )
        for address, problem in found.items():
            if isinstance(problem, str):
                raise JobError(
                    f"The worker {address} cannot reach what this process can. {problem}\nEvery worker needs the input "
                    "and the output: use a shared file system or an object store, and give the workers its credentials."
                )


def _on_workers(client: Any, fn: Any, *arguments: Any, **where: Any) -> dict[str, Any]:
    """Each worker's result or exception. If one is too busy or cut off to answer, the tasks will have to find out."""
    with scheduler_request(client), suppress(TimeoutError, asyncio.TimeoutError):
        return client.run(fn, *arguments, on_error="return", callback_timeout=_ANSWER_SECONDS, **where)
    return {}


def _await_workers(
    client: Any, requirements: Requirements, check: Callable[[], None], placeholders: list[Any]
) -> list[str]:
    wanted, shares = requirements.wanted, requirements.shares
    timeout, started = worker_wait_seconds(client, requirements.timeout), time.monotonic()
    said = -_SAY_SECONDS
    while not requirements.are_met_by(workers := worker_resources(client)):
        check()
        _check_hope(client)
        waited = time.monotonic() - started
        is_pointless = is_fixed(client) or (not _is_given(requirements.timeout) and _gets_no_more(client, shares))
        if waited >= timeout or (is_pointless and worker_resources(client) == workers):
            has = " and ".join(
                f"{counted(n, 'worker')} with {gpus:g} GPU{'s' * (gpus != 1)}"
                for gpus, n in Counter(own for _, own in workers.values()).items()
            )
            cure = f'Start one more with --resources "GPU={math.ceil(max(shares))}"' if shares else "Start one"
            cure += ", or let the models share a GPU, with fractions such as gpus=0.5" * (len(shares) > 1)
            raise JobError(
                f"The job needs {wanted}, and the cluster has no such worker{'s' * (len(shares) > 1)} after "
                f"{duration(waited)}{f': it has {has}' * bool(has)}. {cure}{'' if shares else ', or look at the batch queue'}. "
                "To wait longer, raise worker_timeout (--worker-timeout)."
            )
        placeholders[:] = placeholders or [requirements.placeholder(client)]
        if waited - said >= _SAY_SECONDS:
            said = waited
            requirements.say(
                f"shardmr: waiting for {wanted} to join the cluster, for {duration(timeout - waited)} at most"
            )
        time.sleep(0.1)
    return list(workers)


def _check_hope(client: Any) -> None:
    if why := (keeper := Keeper.of(client.cluster)) and keeper.why_hopeless:
        raise JobError(why)


def check_workers_may_return(client: Any, timeout: float | None, seconds: float, wanted: str = "") -> None:
    """For a job that has had no worker for so many seconds. It waits longer than for its first, since it has had some."""
    _check_hope(client)
    is_given = _is_given(timeout)
    is_queueing = (keeper := Keeper.of(client.cluster)) and keeper.is_queueing
    if seconds > (worker_wait_seconds(client, timeout) if is_given else _QUEUE_SECONDS) and (
        is_given or not is_queueing
    ):
        raise JobError(
            f"The cluster has {f'lacked {wanted}' if wanted else 'had no worker'} for {duration(seconds)}. Start some, and run "
            "again; a job resumes. To wait longer, raise worker_timeout (--worker-timeout)."
        )


def _check_versions(who: str, found: Any) -> None:
    if isinstance(found, Exception):
        raise JobError(f"{who} cannot import shardmr: {found}. Install shardmr {VERSION} in its environment.")
    if (tuple(found[0]), found[1]) != (sys.version_info[:2], VERSION):
        theirs, ours = (
            "Python {}.{} and shardmr {}".format(*python, own)
            for python, own in (found, (sys.version_info[:2], VERSION))
        )
        raise JobError(f"{who} has {theirs}, and this process has {ours}. Install the same versions on both.")


async def _reach(readable: list[Location], writable: list[Location]) -> str | None:
    def attempt() -> str | None:
        try:
            for location in readable:
                location.stat()
            for folder in writable:
                (probe := scratch_of(folder) / temporary_name("probe.state")).write(b"", durable=False)
                probe.remove()
        except ShardmrError as error:
            return str(error)
        return None

    return await asyncio.to_thread(attempt)


def local_gpus(needed: int) -> int:
    import torch

    if (found := torch.cuda.device_count()) < needed:
        fewer = "Ask for fewer, as with gpus=0.5 for models that share one" if found else "Run on the CPU, with gpus=0"
        raise JobError(
            f"This needs {counted(needed, 'GPU')}, and this machine has {found} that PyTorch can use. {fewer}, "
            'or pass a client whose workers have --resources "GPU=N".'
        )
    return found


def host_of(address: str) -> str:
    return address.partition("://")[2].partition("/")[0].rsplit(":", 1)[0]


_LOST = "The connection to the Dask scheduler is lost. Check that it runs, and run again; a job resumes."


def check_connection(client: Any) -> None:
    if client.status != "running":
        raise JobError(_LOST) from None


@contextmanager
def scheduler_request(client: Any) -> Iterator[None]:
    """Around a request to the scheduler. Dask has many errors for its being gone, and they become one."""
    check_connection(client)
    try:
        yield
    except OSError:
        raise JobError(_LOST) from None
    except (Exception, asyncio.CancelledError):
        check_connection(client)
        raise


def threads_of(client: Any) -> dict[str, int]:
    """Each worker's threads. On a large cluster this is a much smaller answer than `worker_resources`."""
    with scheduler_request(client):
        return client.nthreads()


def worker_resources(client: Any) -> dict[str, tuple[int, float]]:
    """Each worker's threads and GPUs."""
    return {address: (info["nthreads"], info["resources"].get("GPU", 0)) for address, info in _workers(client).items()}


def task_counts(client: Any) -> dict[str, int]:
    """How many tasks each worker has been given and has not finished."""
    with scheduler_request(client):
        return {address: len(keys) for address, keys in client.processing().items()}


def silent_workers(client: Any) -> set[str]:
    """Those that have missed several heartbeats, while others have not. A large cluster's beat less often."""
    seen = {address: info["last_seen"] for address, info in _workers(client).items()}
    oldest = max(seen.values(), default=0) - _SILENT_SECONDS - len(seen) / 25
    return {address for address, last in seen.items() if last < oldest}


def keys_on(client: Any, workers: Collection[str]) -> set[str]:
    """Of the tasks that these workers have been given, or whose results they hold."""
    with scheduler_request(client):
        found = client.processing(list(workers)), client.has_what(list(workers))
    return {key for each in found for keys in each.values() for key in keys}


def is_paused(client: Any) -> bool:
    """Whether there are workers, and Dask has paused them all for their memory."""
    return {info["status"] for info in _workers(client).values()} == {"paused"}


def _workers(client: Any) -> dict[str, Any]:
    with scheduler_request(client):
        return dask_internals.worker_infos(client)
