"""Folders for results that the user did not name. Each lasts as long as some process of this run uses it.

A hash of code cannot see the files that a function reads, so it must not carry a result from one run to the next. Here
it only lets processes that start together, as ranks do, find each other's work.
"""

import fcntl
import glob
import itertools
import os
import shutil
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, BinaryIO

from shardmr.common import cleanup
from shardmr.common.access import private_folder
from shardmr.common.errors import StorageError

_TOGETHER_SECONDS = 120
_used: set[bytes] = set()
"""The folders that this process has had. A second request for the same work is a new run of it."""
_lock = threading.Lock()


class RunFolder:
    """It is made on first use. A copy in another process starts without one."""

    def __init__(self) -> None:
        self.in_memory: dict[Any, Any] = {}
        """For results that need no file."""
        self._path: str | None = None

    def __reduce__(self) -> Any:
        return RunFolder, ()

    def path(self, key: str) -> str:
        """`key` stands for the work, and counts only in the first call."""
        with _lock:
            if self._path is None:
                scratch = os.environ.get("SHARDMR_SCRATCH", "")
                root = os.path.abspath(scratch) if scratch and "://" not in scratch else tempfile.gettempdir()
                try:
                    self._path, hold = _join_or_make(f"{root}/shardmr-run-{os.getuid()}-", key)
                except OSError as error:
                    raise StorageError(f"Cannot use {root}: {error}. Name another folder in SHARDMR_SCRATCH.") from None
                cleanup.remove_at_exit(self._path)
                weakref.finalize(self, _leave, self._path, hold)
            return self._path


def _join_or_make(prefix: str, key: str) -> tuple[str, BinaryIO]:
    """A folder, and its file on which each user of it has a shared lock."""
    import psutil

    for abandoned in glob.glob(f"{glob.escape(prefix)}*"):
        cleanup.remove_unless_held(abandoned)
    earliest = max(time.time() - _TOGETHER_SECONDS, _start_time(psutil.Process()))
    for number in itertools.count():
        path = f"{prefix}{key}-{number}"
        while (hold := _hold(path)) is None:
            pass
        hold.seek(0)
        stamp = hold.read()
        if stamp not in _used and float(stamp.split()[0]) >= earliest:
            _used.add(stamp)
            return path, hold
        hold.close()
    raise AssertionError


def _start_time(process: Any) -> float:
    """By the system's uptime, since the time of its boot is known only to a second."""
    import psutil

    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + process.create_time() - psutil.boot_time()


def _hold(path: str) -> BinaryIO | None:
    """None if the folder was removed meanwhile. Its file notes when the work began."""
    try:
        hold = open(f"{private_folder(path)}/{cleanup.HOLD_FILE}", "a+b", buffering=0)  # noqa: SIM115 - see `_leave`
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError):
        fcntl.flock(hold, fcntl.LOCK_EX | fcntl.LOCK_NB)  # nobody has it, so it is new or left over
        if os.fstat(hold.fileno()).st_size:
            shutil.rmtree(path, ignore_errors=True)
        else:
            hold.write(f"{time.time()} {os.urandom(8).hex()}".encode())
    fcntl.flock(hold, fcntl.LOCK_SH)
    with suppress(FileNotFoundError):
        if (found := os.fstat(hold.fileno())).st_size and os.path.samestat(found, os.stat(hold.name)):
            return hold
    hold.close()
    return None


def _leave(path: str, hold: BinaryIO) -> None:
    hold.close()
    cleanup.remove_unless_held(path)
