"""Leaves no command and no temporary file behind, however this process ends.

Signal handlers belong to the user's program, and SIGKILL has none. So the first use starts a small process that is told
what to end and remove, and does that when its pipe from this process closes. If both are killed, the folders' names
tell a later run whose they were. This file is also that process's script, so it imports nothing of shardmr.
"""

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

HOLD_FILE = "held"
"""A folder with this file stays as long as any process has a lock on that."""
_lock = threading.Lock()
_pipes: list[int] = []


def start_command(arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """`Popen`, in a process group that is killed if it is still there when this process ends."""
    _tell(b"")  # which starts the watcher first
    process = subprocess.Popen(arguments, start_new_session=True, **options)
    _tell(b"%d" % process.pid)
    return process


def remove_at_exit(path: str) -> None:
    """Have a folder removed when this process ends, or a file, unless another process has a lock on it."""
    _tell(os.fsencode(os.path.abspath(path)))


def remove_unless_locked(path: str | bytes) -> None:
    with (
        suppress(OSError),
        open(path, "r+b") as file,
    ):  # on NFS, an exclusive lock needs a file that is open for writing
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)


def remove_unless_held(folder: str) -> None:
    with suppress(OSError), open(os.path.join(folder, HOLD_FILE), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)


def owner_prefix() -> str:
    """The start of a name that says which process it belongs to."""
    return f"{_host_prefix()}{os.getpid()}-"


def is_abandoned(name: str) -> bool:
    """Whether a name has the `owner_prefix` of a process on this host that has ended."""
    try:
        if name.startswith(start := _host_prefix()):
            os.kill(int(name.removeprefix(start).partition("-")[0]), 0)
    except ProcessLookupError:
        return True
    except (OSError, ValueError, OverflowError):
        pass
    return False


def remove_abandoned() -> None:
    """Clear up the temporary folder after processes that were killed."""
    with suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            if is_abandoned(entry.name):
                shutil.rmtree(entry.path, ignore_errors=True)


def temporary_folder() -> str:
    """A new folder that goes with this process at the latest."""
    remove_abandoned()
    remove_at_exit(folder := tempfile.mkdtemp(prefix=owner_prefix()))
    return folder


def _host_prefix() -> str:
    namespace = os.stat("/proc/self/ns/pid").st_ino if sys.platform == "linux" else 0
    return f"shardmr-{namespace}@{os.uname().nodename}+"


def _tell(item: bytes) -> None:
    with _lock, suppress(OSError):  # without the watcher, a later run still clears up
        if not _pipes:
            theirs, ours = os.pipe()
            _pipes.append(ours)
            with open(theirs, "rb") as pipe:
                quiet = subprocess.DEVNULL
                command = [sys.executable, "-I", "-S", __file__]
                subprocess.call(command, stdin=pipe, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
        os.write(_pipes[0], item + b"\0")


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _pipes:
        os.close(_pipes.pop())


os.register_at_fork(after_in_child=_after_fork)


def _exists(item: bytes) -> bool:
    if not item.isdigit():
        return os.path.lexists(item)
    with suppress(OSError):
        os.killpg(int(item), 0)
        return True
    return False


def _remove(path: bytes) -> None:
    if os.path.exists(os.path.join(folder := os.fsdecode(path), HOLD_FILE)):
        return remove_unless_held(folder)
    shutil.rmtree(path, ignore_errors=True)
    return remove_unless_locked(path)


def _watch() -> None:
    items: dict[bytes, float] = {}
    rest, pruned = b"", time.monotonic()
    while True:
        if select.select([0], [], [], 0.5 if items else None)[0]:
            if not (data := os.read(0, 2**16)):
                break
            *new, rest = (rest + data).split(b"\0")
            items |= dict.fromkeys(new, time.monotonic())
        if time.monotonic() - pruned > 0.5:  # long before a group's number could be used again
            pruned = time.monotonic()
            # A file may be named some time before it is made.
            items = {
                item: since
                for item, since in items.items()
                if _exists(item) or (not item.isdigit() and pruned - since < 5)
            }
    for group in filter(bytes.isdigit, items):
        with suppress(OSError):
            os.killpg(int(group), signal.SIGKILL)
    paths = [item for item in items if not item.isdigit() and _exists(item)]
    for pause in (0, 0.3) if paths else ():  # the owner's workers take a moment to die
        time.sleep(pause)
        for path in paths:
            _remove(path)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a batch system sends them to every process
        signal.signal(number, signal.SIG_IGN)
    if not os.fork():  # so that nobody has to wait for it, and killing the owner's descendants spares it
        _watch()
