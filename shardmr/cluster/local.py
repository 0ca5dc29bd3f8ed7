"""The cluster that shardmr starts when it is given none: a scheduler and workers, as processes on loopback.

Dask's `LocalCluster` needs a `__main__` guard and changes the caller's environment. Here one supervisor imports Dask
once and forks the rest, which is also quicker. It restarts a worker that dies, and ends everything with its parent.
Only their owner gets in: see `security`.
"""

import asyncio
import functools
import gc
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from shardmr.cluster import dask_internals, security
from shardmr.common import cleanup
from shardmr.common.errors import JobError
from shardmr.processes.spawn import YOUNG_OBJECTS, die_with, end_process, start_process

_LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "DASK_LOGGING__DISTRIBUTED": "critical",
    # A shard that kills its worker goes straight back to the driver, which runs it again in a child.
    "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0",
    "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING_INTERVAL": "100ms",
    "DASK_DISTRIBUTED__WORKER__PROFILE__INTERVAL": "100ms",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "200ms",
}


class LocalCluster:
    """Starts at once, in the background. `client` waits until the scheduler listens."""

    def __init__(self, workers: int, gpus: int = 0) -> None:
        """With `gpus`, there is one more worker, which has them all."""
        self.workers = workers
        self._news, theirs = os.pipe()
        settings = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
        self._process = start_process(__name__, [os.getpid(), workers, gpus], theirs, settings)
        os.close(theirs)

    def client(self) -> Any:
        from distributed import Client

        with open(self._news) as news:
            line = news.readline()
        if not line:
            raise JobError(
                'The local Dask cluster did not start; its error is above. client="inline" runs without one.'
            )
        address, key = json.loads(line)
        return Client(address, security=security.security_of(key), set_as_default=False)

    def close(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        end_process(self._process)


def main(arguments: list[Any], descriptor: int) -> None:
    parent, workers, gpus = arguments
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    die_with(parent, signal.SIGTERM)
    gc.disable()
    folder = tempfile.mkdtemp(prefix=cleanup.owner_prefix())
    children: dict[int, int | None] = {}  # each worker's GPUs
    try:
        children[key_maker := _fork(lambda: _make_key(folder), descriptor)] = None
        import distributed.worker  # noqa: F401 - imported before forking, so that it is done once

        importlib.import_module("shardmr.run.jobs.write_task")  # what the workers will run
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        gc.enable()
        cleanup.remove_abandoned()
        del children[os.waitpid(key_maker, 0)[0]]
        ours, theirs = os.pipe()
        children[scheduler := _fork(lambda: _scheduler(theirs, folder), descriptor)] = None
        os.close(theirs)
        with open(ours) as news, open(descriptor, "w") as driver:
            driver.write(line := news.readline())
        while line and scheduler in children:
            for own in (Counter([0] * workers + [gpus] * bool(gpus)) - Counter(children.values())).elements():
                address, key = json.loads(line)
                children[_fork(functools.partial(_worker, address, key, folder, own or 0), None)] = own
            children.pop(os.wait()[0], None)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        import psutil

        for descendant in psutil.Process().children(recursive=True):  # shell commands too
            with suppress(psutil.Error):
                descendant.kill()
        for child in children:
            os.waitpid(child, 0)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _fork(serve: Callable[[], Coroutine[Any, Any, None]], unwanted: int | None) -> int:
    parent = os.getpid()
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        die_with(parent)
        if unwanted is not None:
            os.close(unwanted)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # workers are killed, not asked to leave
        asyncio.run(serve())
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


async def _make_key(folder: str) -> None:
    """In a process of its own, so that importing Dask goes on meanwhile."""
    security.write_key(f"{folder}/key.pem")


async def _scheduler(descriptor: int, folder: str) -> None:
    from distributed import Scheduler
    from distributed.diagnostics.task_stream import TaskStreamPlugin

    from shardmr.cluster import scheduler_plugin

    key = f"{folder}/key.pem"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the usual port is taken; the link that we print has the real one
        scheduler = Scheduler(
            host=_LOOPBACK, port=0, protocol="tls", security=security.security_of(key), dashboard=False,
            dashboard_address=f"{_LOOPBACK}:8787",
        )  # fmt: skip
    security.guard_dashboard(scheduler, folder)  # before the first request can be answered
    await scheduler
    security.share_key(key, scheduler)
    scheduler.add_plugin(TaskStreamPlugin(scheduler))
    dask_internals.load_dashboard_on_first_visit(scheduler, scheduler_plugin.install)
    scheduler_plugin.install(scheduler)
    with open(descriptor, "w") as news:
        print(json.dumps([scheduler.address, key]), file=news)
    await scheduler.finished()


async def _worker(address: str, key: str, folder: str, gpus: int) -> None:
    from distributed import Worker

    on_loopback: dict[str, Any] = {"host": _LOOPBACK, "protocol": "tls", "dashboard_address": f"{_LOOPBACK}:0"}
    sizes: dict[str, Any] = {"nthreads": gpus or 1, "memory_limit": 0, "resources": {"GPU": gpus} if gpus else None}
    worker = await Worker(address, local_directory=folder, security=security.security_of(key), **on_loopback | sizes)
    dask_internals.close_worker_pages(worker)
    await worker.finished()
