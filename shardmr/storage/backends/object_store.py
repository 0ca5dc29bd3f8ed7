"""Any file system that fsspec knows, and what the object stores share."""

import errno
import os
import posixpath
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from typing import Any, ClassVar

import fsspec

from shardmr.common.errors import UsageError, changed_error, needs_extra
from shardmr.common.threads import Concurrency, bounded_map
from shardmr.storage.backends.base import Backend, Stat, Upload, temporary_name
from shardmr.storage.backends.errors import scrub, status_code
from shardmr.storage.backends.retry import Explained, retrying

_VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "modified", "created")
_BLOCK = 4 * 2**20
_BLOCKS_AHEAD = 4
PART = 16 * 2**20  # with 10,000 parts at most, a shard can reach 160 GB


def stat_from_info(info: Mapping[str, Any]) -> Stat:
    if info.get("type") == "directory":
        return Stat(is_folder=True)
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)
    return Stat(info.get("size"), version)


class FsspecBackend(Backend):
    """Keeps only options: a file system object does not survive a fork, and fsspec caches them by process."""

    extra: ClassVar[str | None] = None
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Options that the user's may replace. A cache of listings would hide the files that other processes add."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def open(self, url: str) -> tuple[Any, str]:
        """The file system of a URL, and the path within it."""
        try:
            return fsspec.core.url_to_fs(url, **{**self.defaults, **self.options})
        except ImportError as error:
            if self.extra:
                raise needs_extra(self.extra, f"{url.partition('://')[0]}://") from None
            raise UsageError(f"{scrub(url)} needs a driver for fsspec: {error}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"Cannot open {scrub(url)}: {scrub(str(error), self.options)}. Check the URL and storage_options."
            ) from None

    def stat(self, url: str) -> Stat:
        fs, path = self.open(url)
        return stat_from_info(fs.info(path))

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        if start == 0 and end is None:  # a small file: shards come with their size
            yield self._checked(url, None, version)
            return
        stop = self.stat(url).size or 0 if end is None else end

        def fetch(at: int) -> bytes:
            return self._checked(url, (at, min(at + _BLOCK, stop)), version)

        starts = range(start, stop, _BLOCK)
        if len(starts) < 2:
            yield from map(fetch, starts)
            return
        with closing(bounded_map(fetch, starts, Concurrency(_BLOCKS_AHEAD, _BLOCKS_AHEAD))) as blocks:
            for block in blocks:
                yield block
                if len(block) < _BLOCK:
                    return

    def get(self, url: str, span: tuple[int, int] | None) -> tuple[bytes, str | None]:
        """Some bytes or all, and their version if the reply tells it."""
        fs, path = self.open(url)
        return fs.cat_file(path, start=span[0], end=span[1]) if span else fs.cat_file(path), None

    def _checked(self, url: str, span: tuple[int, int] | None, version: str | None) -> bytes:
        try:
            data, replied = self.get(url, span)
        except Exception as error:  # such as for a range past the end of a shorter version
            if version and status_code(error) == 416 and self.stat(url).version != version:
                raise changed_error(scrub(url)) from None
            raise
        if version and not (replied == version if replied else self.has_version(url, version)):
            raise changed_error(scrub(url))
        return data

    def has_version(self, url: str, version: str) -> bool:
        """Some drivers spell a version one way for a file, and another in a listing."""
        return self.stat(url).version == version or self.listed(url).version == version

    def listed(self, url: str) -> Stat:
        folder, _, name = url.rpartition("/")
        return self.entries(folder).get(name, Stat())

    def entries(self, url: str) -> dict[str, Stat]:
        fs, path = self.open(url)
        return {
            posixpath.basename(name): stat_from_info(info)
            for info in fs.ls(path, detail=True)
            if (name := info["name"].strip("/")) != path.strip("/")
        }

    def glob(self, pattern: str) -> list[str]:
        fs, path = self.open(pattern)
        # The driver spells the start of a name in its own way, and the results keep the user's.
        path = path.lstrip("/")
        shared = len(os.path.commonprefix([pattern[::-1], path[::-1]]))  # noqa: RUF071 - letter by letter
        root, cut = pattern[: len(pattern) - shared], len(path) - shared
        found = fs.glob(self.open(pattern)[1], detail=True)
        return [root + name.lstrip("/")[cut:] for name, info in found.items() if info["type"] == "file"]

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        fs, path = self.open(url)
        return RenamedUpload(fs, path, self.open(scratch)[1] if scratch else posixpath.dirname(path))

    def remove(self, url: str) -> None:
        fs, path = self.open(url)
        fs.rm_file(path)


class RenamedUpload:
    """For stores that can rename, and that show a file while it is being written."""

    def __init__(self, fs: Any, path: str, scratch: str, **options: Any) -> None:
        for folder in {scratch, posixpath.dirname(path)} - {""}:
            fs.makedirs(folder, exist_ok=True)
        self._fs, self._path = fs, path
        self._temporary = posixpath.join(scratch, temporary_name(posixpath.basename(path)))
        self._file = fs.open(self._temporary, "wb", **options)

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def publish(self) -> str | None:
        self._file.close()
        try:
            version = stat_from_info(self._fs.info(self._temporary)).version
            self._move()
        except FileNotFoundError:
            raise OSError(errno.ESTALE, "another run cleaned up its temporary file") from None
        return version

    def _move(self) -> None:
        if "webdav" in self._fs.protocol:  # its mv refuses to replace a file
            self._fs.client.move(self._temporary, self._path, overwrite=True)
        else:
            self._fs.mv(self._temporary, self._path)

    def discard(self) -> None:
        with suppress(Exception):
            self._file.close()
            self._fs.rm_file(self._temporary)


class PartUpload:
    """An object that is sent in equal parts, as R2 demands, and appears whole at the end. Each request is retried."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._label, self._options, self._held = scrub(url), options, bytearray()
        self.parts: list[Any] = []

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while len(self._held) + len(rest) >= PART:
            room = PART - len(self._held)
            part, rest, self._held = b"".join((self._held, rest[:room])), rest[room:], bytearray()
            self.parts.append(self._request(self.send_part, part))
        self._held += rest

    def publish(self) -> str | None:
        if not self.parts:
            return self._request(self.send_whole, bytes(self._held)).strip('"')
        if self._held:
            self.parts.append(self._request(self.send_part, bytes(self._held)))
        return self._request(self.complete).strip('"')

    def discard(self) -> None:
        self._held.clear()

    def send_whole(self, data: bytes) -> str:
        """Returns the ETag, as `complete` does."""
        raise NotImplementedError

    def send_part(self, data: bytes) -> Any:
        raise NotImplementedError

    def complete(self) -> str:
        raise NotImplementedError

    def is_lost(self, error: Exception) -> bool:
        """Whether the error says that the store has dropped the parts, as it does for another writer."""
        raise NotImplementedError

    def _request(self, send: Callable[..., Any], *data: bytes) -> Any:
        def attempt() -> Any:
            with Explained("write", self._label, self._options, is_watched=False):
                try:
                    return send(*data)
                except Exception as error:
                    if not self.is_lost(error):
                        raise
            return None

        if (reply := retrying(attempt)) is None:
            raise OSError(errno.ESTALE, "its upload was aborted")  # which calls for a new upload
        return reply
