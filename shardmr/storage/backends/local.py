"""The local file system. It bypasses fsspec, whose local writes are neither atomic nor synced."""

import errno
import glob
import os
import stat
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

from shardmr.common import cleanup
from shardmr.common.errors import changed_error
from shardmr.storage.backends.base import CHUNK, Backend, Listing, Stat, Upload, temporary_name
from shardmr.storage.backends.pipes import StreamUpload

_WRITE_BACK, _SMALL = 8 * 2**20, 2**14


def _describe(found: os.stat_result) -> Stat:
    if stat.S_ISREG(found.st_mode):
        return Stat(found.st_size, str(found.st_mtime_ns))
    return Stat(is_folder=stat.S_ISDIR(found.st_mode), ranges=False)


def _entries_in(folder: int) -> Iterator[tuple[str, tuple[Any, ...]]]:
    for name in os.listdir(folder):
        try:
            found = os.stat(name, dir_fd=folder)
        except FileNotFoundError:
            with suppress(FileNotFoundError):  # keep a broken link, so that reading it fails aloud
                os.lstat(name, dir_fd=folder)
                yield name, Stat(0)
        else:
            is_file = stat.S_ISREG(found.st_mode)
            yield name, (found.st_size, str(found.st_mtime_ns), False, True) if is_file else _describe(found)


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
        descriptor = os.open(url, os.O_RDONLY)
        try:
            before = _describe(os.fstat(descriptor))
            is_whole = not start and end is None  # so a file that was replaced before it was opened does no harm
            if version and not is_whole and before.version != version:
                raise changed_error(url)
            if start:
                os.lseek(descriptor, start, os.SEEK_SET)
            while start != end:
                chunk = os.read(descriptor, CHUNK if end is None else min(end - start, 64 * CHUNK))
                if _describe(os.fstat(descriptor)) != before:
                    raise changed_error(url)
                start += len(chunk)
                if chunk:
                    yield chunk
                if not chunk or start == before.size:
                    return
        finally:
            os.close(descriptor)

    def entries(self, url: str) -> Listing:
        folder = os.open(url, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return Listing(_entries_in(folder))
        finally:
            os.close(folder)

    def names(self, url: str) -> list[str]:
        return os.listdir(url)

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


def _create(temporary: str, path: str) -> int:
    """A descriptor of the new file. Each call on the system costs a turn at the GIL, so folders are made only if need be."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    if not temporary.startswith(f"{(folder := os.path.dirname(path))}/") and not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    try:
        return os.open(temporary, flags, 0o666)
    except (FileNotFoundError, NotADirectoryError):
        os.makedirs(os.path.dirname(temporary), exist_ok=True)
        return os.open(temporary, flags, 0o666)


def _move(temporary: str, path: str) -> None:
    try:
        os.replace(temporary, path)
    except FileNotFoundError:
        raise OSError(errno.ESTALE, "another run cleaned up its temporary file") from None


def write_quickly(path: str, data: bytes, scratch: str) -> None:
    """Publish one of our small files, which needs neither syncing nor a version."""
    descriptor = _create(temporary := f"{scratch}/{temporary_name(os.path.basename(path)[:200])}", path)
    try:
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)
        _move(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def read_quickly(path: str) -> bytes | None:
    """One of our JSON files, which are never changed in place, or b"" if there is none. None if it is large or odd."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return data if len(data := os.read(descriptor, _SMALL)) < _SMALL and data.endswith(b"}") else None
        finally:
            os.close(descriptor)
    except OSError as error:
        return b"" if error.errno == errno.ENOENT else None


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
        self.path, self._durable = path, durable
        self._temporary = os.path.join(scratch or folder, temporary_name(name[:200]))
        if scratch is None:  # a job clears its own scratch folder
            cleanup.remove_at_exit(self._temporary)
        self._file = open(_create(self._temporary, path), "wb", buffering=CHUNK)  # noqa: SIM115 - closed by publish or discard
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
        _move(self._temporary, self.path)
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
