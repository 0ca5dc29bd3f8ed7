"""The local file system. It bypasses fsspec, whose local writes are neither atomic nor synced."""

import errno
import glob
import os
import stat
import time
from collections.abc import Callable, Generator
from contextlib import suppress

from shardmr.common import cleanup
from shardmr.common.errors import changed_error
from shardmr.storage.backends.base import CHUNK, Backend, Stat, Upload, temporary_name
from shardmr.storage.backends.pipes import StreamUpload

_WRITE_BACK = 8 * 2**20


def _describe(found: os.stat_result) -> Stat:
    if stat.S_ISREG(found.st_mode):
        return Stat(found.st_size, str(found.st_mtime_ns))
    return Stat(is_folder=stat.S_ISDIR(found.st_mode), ranges=False)


def change_check(descriptor: int, path: str) -> Callable[[], None]:
    """A function that raises if an open file has been written to since now. A new file under its name does no harm."""
    before = _describe(os.fstat(descriptor))

    def check() -> None:
        if _describe(os.fstat(descriptor)) != before:
            raise changed_error(path)

    return check


class LocalBackend(Backend):
    def stat(self, url: str) -> Stat:
        return _describe(os.stat(url))

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        with open(url, "rb", buffering=0) as file:
            check = change_check(file.fileno(), url)
            is_whole = not start and end is None  # so a file that was replaced before it was opened does no harm
            if version and not is_whole and _describe(os.fstat(file.fileno())).version != version:
                raise changed_error(url)
            if start:
                file.seek(start)
            while start != end and (chunk := file.read(CHUNK if end is None else min(end - start, 64 * CHUNK))):
                start += len(chunk)
                check()
                yield chunk
            check()

    def entries(self, url: str) -> dict[str, Stat]:
        found = {}
        with os.scandir(url) as entries:
            for entry in entries:
                try:
                    found[entry.name] = _describe(entry.stat())
                except FileNotFoundError:
                    if entry.is_symlink():  # keep a broken link, so that reading it fails aloud
                        found[entry.name] = Stat(0)
        return found

    def glob(self, pattern: str) -> list[str]:
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        with suppress(FileNotFoundError):
            if url.startswith(("/dev/fd/", "/dev/stdout", "/proc/self/fd/")) or stat.S_IFMT(os.stat(url).st_mode) in (
                stat.S_IFIFO,
                stat.S_IFCHR,
            ):
                return _DeviceUpload(url)  # a rename would replace it
        return LocalUpload(url, scratch, durable)

    def remove(self, url: str) -> None:
        os.unlink(url)


class _DeviceUpload(StreamUpload):
    def __init__(self, path: str) -> None:
        super().__init__(open(path, "ab", buffering=0))  # noqa: SIM115 - closed by publish or discard
        if self._stream.isatty():
            raise OSError(errno.EINVAL, "it is a terminal")

    def publish(self) -> None:
        self._stream.close()

    def discard(self) -> None:
        super().discard()
        self._stream.close()


class LocalUpload:
    def __init__(self, path: str, scratch: str | None, durable: bool) -> None:
        folder, name = os.path.split(path)
        for needed in {folder, scratch or folder}:
            if not os.path.isdir(needed):
                os.makedirs(needed, exist_ok=True)
        self.path, self._durable = path, durable
        self._temporary = os.path.join(scratch or folder, temporary_name(name[:200]))
        if scratch is None:  # a job clears its own scratch folder
            cleanup.remove_at_exit(self._temporary)
        self._file = open(self._temporary, "xb", buffering=CHUNK)  # noqa: SIM115 - closed by publish or discard
        self._written = self._flushed = 0

    def write(self, data: bytes) -> None:
        self._written += self._file.write(data)
        if self._durable and self._written - self._flushed > _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This starts writing to disk and does not wait, so the final fsync has little left to do.
            os.posix_fadvise(self._file.fileno(), self._flushed, self._written - self._flushed, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def set_mode(self, mode: int) -> None:
        with suppress(PermissionError):  # some network file systems have none
            os.fchmod(self._file.fileno(), mode)

    def publish(self) -> str | None:
        self._file.flush()
        with suppress(OSError):
            # The time is the file's version, and the kernel's may tick so slowly that two writers get the same.
            os.utime(self._temporary, ns=(now := time.time_ns(), now))
        if self._durable:
            os.fsync(self._file.fileno())
        version = _describe(os.fstat(self._file.fileno())).version
        self._file.close()
        try:
            os.replace(self._temporary, self.path)
        except FileNotFoundError:
            raise OSError(errno.ESTALE, "another run cleaned up its temporary file") from None
        if self._durable:
            folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
            with suppress(OSError):  # some network file systems cannot sync a folder
                os.fsync(folder)
            os.close(folder)
        return version

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._temporary)
