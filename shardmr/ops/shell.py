"""Run a shell command on a sample, laid out as files in a folder of its own."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from typing import IO, Any

from shardmr.common import cleanup
from shardmr.common.errors import FieldError, JobError, SampleError
from shardmr.common.threads import is_abandoned
from shardmr.formats.codecs.registry import encode_marked
from shardmr.formats.names import is_meta, numbered_key, raw, suffix_of, text
from shardmr.ops.base import Op, OpKind, Parallel

DROP_STATUS = 77
"""The exit status by which a command drops its sample."""
SHELL = (shutil.which("bash") or "/bin/sh", "-c")
_SHOWN_BYTES = 600


class Shell(Op, id="Shell"):
    command: str
    base: str = "sample"
    subdirs: bool = False
    on_error: str = "abort"
    timeout: float | None = field(default=None, compare=False)
    parallel: Parallel | None = field(default=None, compare=False)
    kind = OpKind.FLAT
    runs_user_code = True

    def __str__(self) -> str:
        return f"shell({self.command if len(self.command) < 60 else self.command[:57] + '...'!r})"

    def function(self) -> Callable[..., Any]:
        cleanup.remove_abandoned()
        return self._run

    def _run(self, sample: Any) -> list[dict[str, Any]]:
        if not isinstance(sample, Mapping):
            raise FieldError(f"The sample is a {type(sample).__name__}, not a dict. Put shell before to_tuple.")
        key = str(sample.get("__key__", numbered_key(0)))
        with (
            tempfile.TemporaryDirectory(prefix=cleanup.owner_prefix()) as folder,
            tempfile.TemporaryFile() as said,
        ):
            cleanup.remove_at_exit(folder)
            typed = {}
            for name, value in sample.items():
                if "/" in name or "\0" in name:
                    raise FieldError(f"The field {name!r} cannot be part of a file's name. Rename it.")
                if name == "__key__" or not is_meta(name):
                    data, mark = (raw(key), None) if name == "__key__" else encode_marked(name, value, 100, key)
                    with open(f"{folder}/{self.base}{suffix_of(name)}", "wb") as file:
                        file.write(data)
                    if mark:
                        typed[name] = data, value
            status = run_command([*SHELL, self.command], folder, said, self.timeout)
            last_words = _relay(said)
            if status == DROP_STATUS:
                return []
            try:
                if status != 0 and self.on_error != "ignore":
                    raise SampleError(
                        f"The command {outcome(status, self.timeout)}{f': {last_words}' if last_words else '.'}"
                    )
                meta = {name: value for name, value in sample.items() if is_meta(name)}
                return [{**meta, **_typed(found, typed)} for found in self._gather(folder, key, list(sample))]
            except SampleError as error:
                if self.on_error != "skip":
                    raise
                logging.getLogger("shardmr").warning('Skipped sample "%s" of %s. %s', key, sample.get("__url__"), error)
                return []

    def _gather(self, folder: str, key: str, order: list[str]) -> Iterator[dict[str, Any]]:
        inner = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False))
        if self.subdirs and not inner:
            raise SampleError(f"The command left no subfolder. To drop a sample, exit with {DROP_STATUS}.")
        for name in inner if self.subdirs else [""]:
            files = {}
            for entry in os.scandir(os.path.join(folder, name)):
                if entry.name.startswith(f"{self.base}.") and not entry.is_dir():
                    if not entry.is_file():
                        raise SampleError(f"The command left {entry.name}, which is not a file.")
                    with open(entry.path, "rb") as file:
                        files[entry.name[len(self.base) + 1 :]] = file.read()
            own = f"{key}/{name.replace('.', '_')}" if name else key
            written = text(files.pop("__key__", raw(own)))
            names = sorted(files, key=lambda field: (order.index(field) if field in order else len(order), field))
            if not names:
                raise SampleError(
                    f"The command left no file {self.base}.* in {name or 'its folder'}. To drop a sample, exit with {DROP_STATUS}."
                )
            yield {
                "__key__": own if written == own else written.rstrip("\r\n"),
                **{field: files[field] for field in names},
            }


def _typed(found: dict[str, Any], typed: Mapping[str, tuple[bytes, Any]]) -> dict[str, Any]:
    """Plain values keep their types if the command left them as they were."""
    return found | {name: value for name, (data, value) in typed.items() if data == found.get(name)}


def run_command(
    arguments: Sequence[str],
    folder: str | None,
    output: IO[bytes],
    timeout: float | None,
    check: Callable[[], None] = lambda: None,
) -> int | None:
    """The exit status, or None after the timeout. The command and all that it starts end with this process."""
    local = {**os.environ, "SHARDMR_CLUSTER": "local"}  # a task that waited for tasks of its own cluster could block it
    process = cleanup.start_command(
        arguments, cwd=folder, env=local, stdin=subprocess.DEVNULL, stdout=output, stderr=output
    )
    ended, deadline = threading.Event(), time.monotonic() + (timeout or float("inf"))

    def watch() -> None:  # wait(timeout) would only poll
        process.wait()
        ended.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        while not ended.wait(0.05):
            check()
            if is_abandoned():
                raise JobError("The loop has ended.")
            if time.monotonic() > deadline:
                return None
        return process.returncode
    finally:
        kill_command(process)


def outcome(status: int | None, timeout: float | None) -> str:
    if status is None:
        return f"timed out after {timeout:g} s"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def kill_command(process: "subprocess.Popen[bytes]") -> None:
    """End a command that still runs, with its descendants and any group that it leads."""
    if process.returncode is None:
        import psutil

        with suppress(psutil.Error):
            for each in [top := psutil.Process(process.pid), *top.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _relay(said: IO[bytes]) -> str:
    """Pass a command's output on to stderr in one piece, and return its end."""
    size = said.seek(0, os.SEEK_END)
    said.seek(0)
    while data := said.read(2**20):
        sys.stderr.write(data.decode(errors="replace"))
    said.seek(max(size - _SHOWN_BYTES, 0))
    return said.read().decode(errors="replace").strip()
