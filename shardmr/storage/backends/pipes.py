"""Streams that pass once: `-` and `pipe:COMMAND`."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import suppress
from typing import IO, Any

from shardmr.common import cleanup
from shardmr.common.errors import StorageError
from shardmr.formats.compression import shard_suffix
from shardmr.storage.backends.base import CHUNK, Backend, Stat
from shardmr.storage.backends.errors import scrub


def pipe_label(url: str) -> str:
    """A command cut down to its program and its shard, since any other word may be a secret."""
    command = re.sub(r"""=("[^"]*"|'[^']*'|`[^`]*`|\$\([^)]*\)|\\.|\S)*""", "=", scrub(url.removeprefix("pipe:")))
    words = [word.strip("'\"") for word in command.split()]
    program = next((word for word in words if "=" not in word), "")
    return " ".join(["pipe:" + program, *[word for word in words[1:] if shard_suffix(word) and "=" not in word][-1:]])


class _Command:
    def __init__(self, url: str, **streams: Any) -> None:
        self._url = url
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by kill
        command = url.removeprefix("pipe:")
        bash = shutil.which("bash")
        arguments = [bash, "-o", "pipefail", "-c", command] if bash else ["/bin/sh", "-c", command]
        self.process = cleanup.start_command(arguments, stderr=self._errors, bufsize=0, **streams)

    def wait(self) -> None:
        """Raise if the command failed, which it can do after its last byte."""
        if status := self.process.wait():
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 500))
            said = scrub(self._errors.read().decode(errors="replace").strip())
            said = re.sub(r"(?i)(authorization:|bearer|password[=:]|token[=:])\s*\S+( \S+)?", r"\1 ***", said)
            raise StorageError(
                f"{pipe_label(self._url)} failed with exit status {status}{f': {said}' if said else ''}. "
                "Try the command in a shell."
            )

    def kill(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._errors):
            if stream:
                stream.close()


class PipeBackend(Backend):
    can_list = False

    def stat(self, url: str) -> Stat:
        return Stat(ranges=False)

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        if url == "-":
            if sys.stdin.isatty():
                raise StorageError("stdin is a terminal, not a shard. Pipe a tar into the command, or name a file.")
            yield from iter(lambda: sys.stdin.buffer.read(CHUNK), b"")
            return
        command = _Command(url, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        assert command.process.stdout is not None
        descriptor = command.process.stdout.fileno()
        try:
            yield from iter(lambda: os.read(descriptor, CHUNK), b"")
            command.wait()
        finally:
            command.kill()

    def create(self, url: str, scratch: str | None, durable: bool) -> "StreamUpload":
        if url != "-":
            return _CommandUpload(_Command(url, stdin=subprocess.PIPE))
        if sys.stdout.isatty():
            raise StorageError("stdout is a terminal, and a tar is binary. Redirect it, or name an output file.")
        return StreamUpload(sys.stdout.buffer)


class StreamUpload:
    """A stream cannot take bytes back. A discarded one lacks its end marker, so readers see that it is cut."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            written = self._stream.write(rest)
            rest = rest[len(rest) if written is None else written :]

    def publish(self) -> None:
        self._stream.flush()

    def discard(self) -> None:
        # tarfile takes a cut between members for the end, so the stream ends in a header that promises more.
        from shardmr.formats.tar_headers import build

        with suppress(OSError, ValueError):
            self._stream.write(build(b"shardmr-failed.incomplete", 2**20))
            self._stream.flush()


class _CommandUpload(StreamUpload):
    def __init__(self, command: _Command) -> None:
        assert command.process.stdin is not None
        super().__init__(command.process.stdin)
        self._command = command

    def write(self, data: bytes) -> None:
        try:
            super().write(data)
        except BrokenPipeError:
            self._command.wait()
            raise

    def publish(self) -> None:
        self._stream.close()
        self._command.wait()
        self._command.kill()

    def discard(self) -> None:
        self._command.kill()  # before its input closes, which it would take for the end
