"""Start Python processes that need no `__main__` guard, work under a daemonic worker, and die with their parent."""

import ctypes
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardmr.common.errors import Terminated

_ENVIRONMENT = {
    # Each process has one core's worth of work.
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}
_ALLOCATOR = {
    # By default glibc hands every image-sized buffer back to the kernel, and pays to fault it in again.
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_ARENA_MAX": "2",
}
_PR_SET_PDEATHSIG = 1
YOUNG_OBJECTS = 20_000
"""In our own processes, the collector runs after so many. With Python's 700, it looks at every chunk of samples."""

_starters: dict[int, "_Starter"] = {}


def cpu_count() -> int:
    """The cores that this process may use, by its affinity and its cgroup's quota.

    Dask has a function for this, but importing it takes as long as a small stream command takes to run.
    """
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2 and v1
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in Path("/sys/fs/cgroup", name).read_text().split())
            count = min(count, -(-quota // period)) if quota > 0 else count
    return count


def start_process(
    module: str, argument: Any, descriptor: int, environment: Mapping[str, str] = {}
) -> "subprocess.Popen[bytes]":
    """Run `module.main(argument, descriptor)` in a session of its own, where the terminal's Ctrl-C does not reach."""
    code = f"import json, sys; sys.path[:], *rest = json.loads(sys.argv.pop()); import {module} as m; m.main(*rest)"
    arguments = [sys.executable, "-c", code, json.dumps([list(map(str, sys.path)), argument, descriptor])]
    options: dict[str, Any] = {
        "env": {**_ENVIRONMENT, **os.environ, **_ALLOCATOR, **environment},
        "stdin": subprocess.DEVNULL,
        "pass_fds": [descriptor],
        "start_new_session": True,
    }
    return _starters.setdefault(os.getpid(), _Starter()).start(lambda: subprocess.Popen(arguments, **options))


class _Starter:
    """The death signal fires when the starting thread ends, so one thread starts all processes and outlives them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._running: set[subprocess.Popen[bytes]] = set()

    def start(self, popen: Callable[[], "subprocess.Popen[bytes]"]) -> "subprocess.Popen[bytes]":
        started: Future[subprocess.Popen[bytes]] = Future()
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="shardmr-starter", daemon=True)
                self._thread.start()
            self._requests.put((started, popen))
            self._running.add(process := started.result())
        return process

    def forget(self, process: "subprocess.Popen[bytes]") -> None:
        self._running.discard(process)
        if self._lock.acquire(blocking=False):  # the collector may close a pool at any time, even within `start`
            try:
                if self._thread and not self._running and not sys.is_finalizing():
                    self._requests.put(None)
                    self._thread.join()
                    self._thread = None
            finally:
                self._lock.release()

    def _serve(self) -> None:
        for started, popen in iter(self._requests.get, None):
            try:
                started.set_result(popen())
            except Exception as error:
                started.set_exception(error)


def end_process(process: "subprocess.Popen[bytes]") -> None:
    """Kill a process from `start_process`, and whatever it started."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    if starter := _starters.get(os.getpid()):
        starter.forget(process)


def die_with(parent: int, by: signal.Signals = signal.SIGKILL) -> None:
    """Get the signal `by` when `parent` ends, and go first when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(by))
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("500")
        if os.getppid() != parent:
            os.kill(os.getpid(), by)
        return

    def watch() -> None:  # type: ignore[unreachable, unused-ignore]
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), by)

    threading.Thread(target=watch, daemon=True).start()


def stop_on_sigterm() -> bool:
    """Turn SIGTERM into `SystemExit`, so that clean-up runs. False if the program handles the signal itself."""
    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )

    def leave(number: int, frame: object) -> None:
        raise Terminated(128 + number)

    if is_ours:
        signal.signal(signal.SIGTERM, leave)
    return is_ours


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    is_ours = stop_on_sigterm()
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
