"""A file or folder in any store. All storage calls go through here, to get retries and errors without secrets."""

import functools
import os
import re
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote

from shardmr.errors import MissingError, ShardmrError, StorageError, TransientError, UsageError
from shardmr.storage.backends.base import Backend, Stat, Upload
from shardmr.storage.backends.errors import scrub, storage_error
from shardmr.storage.backends.local import LocalBackend
from shardmr.storage.backends.pipes import PipeBackend, pipe_label
from shardmr.storage.backends.retry import back_off, retrying

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_SIGNING = re.compile(
    r"(?i)(x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(signature|token|accessid|keyid|pair-id)|expires|policy|sig|s[a-z]|sk\w+)="
)
_ALIASES = {
    "s3a://": "s3://",
    "gcs://": "gs://",
    "dav://": "webdav://",
    "davs://": "webdavs://",
    "file://": "",
    "local://": "",
}
_LOCAL, _PIPES = LocalBackend(), PipeBackend()


@dataclass(frozen=True, repr=False, slots=True)
class Location:
    """A URL or an absolute path, with the options that open it. Show `label`; `url` may hold secrets."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, name: PathLike, options: Mapping[str, Any] | None = None) -> "Location":
        """The location that a user named. A `Path` is always a file's name."""
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise UsageError(f"{name!r} is not a path or a URL.")
        if isinstance(name, str):
            name = next((new + name[len(old) :] for old, new in _ALIASES.items() if name.startswith(old)), name)
            if name == "-" or name.startswith("pipe:"):
                return cls(name)
            if "://" in name:
                return cls(name if "?" in name else name.rstrip("/"), options or {})
        return cls(os.path.abspath(os.path.expanduser(name)))

    def __repr__(self) -> str:
        return self.label

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}", self.options)

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/")

    @property
    def is_stream(self) -> bool:
        return self.url == "-" or self.url.startswith("pipe:")

    @property
    def protocol(self) -> str:
        return "file" if self.is_local else "pipe" if self.is_stream else self.url.partition("://")[0]

    @property
    def is_signed(self) -> bool:
        """Whether the URL has a query, which opens this file and none beside it."""
        return "?" in self.url and self.protocol in ("http", "https")

    @property
    def unsigned_query(self) -> list[str]:
        """The parts of the query that may choose the file, as opposed to those that sign the request."""
        parts = self.url.partition("?")[2].split("&") if self.is_signed else []
        return [part for part in parts if not _SIGNING.match(part)]

    @property
    def label(self) -> str:
        if self.is_local:
            return self.url
        if self.is_stream:
            return "stdin" if self.url == "-" else pipe_label(self.url)
        return scrub(self.url.partition("?")[0] if self.is_signed else self.url)

    @property
    def name(self) -> str:
        if self.url[0] == "/":
            return self.url.rpartition("/")[2]
        name = (self.label.split()[-1] if self.is_stream else self.label).rpartition("/")[2]
        return unquote(name).replace("/", "_") if self.protocol in ("http", "https") else name

    @property
    def parent(self) -> "Location":
        url = self.url.partition("?")[0] if self.is_signed else self.url
        return Location(url.rpartition("/")[0] or "/", self.options)

    @property
    def can_list(self) -> bool:
        return self._store.can_list

    def relative_to(self, folder: "Location") -> str:
        """A name for records in `folder`: relative on a local disk, so that the two can move together."""
        if not (self.is_local and folder.is_local):
            return self.label
        parent, _, name = self.url.rpartition("/")
        return _way(parent or "/", folder.url) + name

    def stat(self) -> Stat:
        return self._call("read", lambda: self._store.stat(self.url))

    def stat_or_none(self) -> Stat | None:
        try:
            return self.stat()
        except MissingError:
            return None

    def entries(self) -> dict[str, Stat]:
        """What a folder holds. One that does not exist holds nothing."""
        try:
            return self._call("list", lambda: self._store.entries(self.url))
        except MissingError:
            return {}

    def glob(self) -> list["Location"]:
        return [Location(url, self.options) for url in sorted(self._call("list", lambda: self._store.glob(self.url)))]

    def chunks(self, start: int = 0, end: int | None = None, stat: Stat | None = None) -> Generator[bytes, None, None]:
        """The bytes from `start` to `end`. A dropped connection resumes at its offset.

        With the file's `stat`, a body that ends early in silence is resumed too, and a file that changes is refused.
        """
        if end is None and stat and not self.is_local:
            end = stat.size
        failures = 0
        resumed = False
        while start != end:
            before = start
            try:
                with self._explained("read"):
                    for chunk in self._store.chunks(self.url, start, end):
                        start += len(chunk)
                        yield chunk
                if end is None or start == before or self.is_local:
                    break
            except TransientError as error:
                failures = 1 if start > before else failures + 1
                if self.is_stream:
                    raise StorageError(f"{error}.") from None
                back_off(error, failures)
            resumed = resumed or start != end
        # Several requests may have read several versions.
        several = resumed or (self.protocol not in ("file", "http", "https") and start > 4 * 2**20)
        if stat and stat.version and several and self.stat().version != stat.version:
            raise StorageError(f"{self.label} changed while it was being read. Run again once it is complete.")

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        return b"".join(self.chunks(start, end))

    def create(self, scratch: "Location | None" = None, durable: bool = True) -> "PendingFile":
        return PendingFile(
            self, self._call("write", lambda: self._store.create(self.url, scratch.url if scratch else None, durable))
        )

    def write(self, data: bytes, scratch: "Location | None" = None, durable: bool = True) -> None:
        """Publish a small file whole."""

        def attempt() -> None:
            with self.create(scratch, durable) as file:
                file.write(data)
                file.publish()

        if not self._call("write", lambda: self._store.put(self.url, data)):
            retrying(attempt)

    def remove(self) -> None:
        with suppress(MissingError):
            self._call("remove", lambda: self._store.remove(self.url))

    def abort_uploads(self, names: Collection[str], likely: Collection[str]) -> None:
        with suppress(MissingError):
            self._call("clean", lambda: self._store.abort_uploads(self.url, names, likely))

    @property
    def _store(self) -> Backend:
        if self.is_local:
            return _LOCAL
        if self.is_stream:
            return _PIPES
        from shardmr.storage.backends.http import HttpBackend, WebdavBackend
        from shardmr.storage.backends.object_store import FsspecBackend

        if self.protocol in ("http", "https"):
            return HttpBackend(self.options)
        is_dav = self.protocol in ("webdav", "webdavs")
        return (WebdavBackend if is_dav else FsspecBackend)(self.options)

    def _call(self, verb: str, call: Callable[[], T]) -> T:
        def attempt() -> T:
            with self._explained(verb):
                return call()

        return retrying(attempt)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (ShardmrError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, BrokenPipeError) and self.url == "-":
                raise  # the reader has gone, which commands take quietly
            label = "stdout" if (self.url, verb) == ("-", "write") else self.label
            raise storage_error(error, verb, label, self.options) from None


@functools.lru_cache(maxsize=256)
def _way(to: str, start: str) -> str:
    return "" if to == start else os.path.relpath(to, start) + "/"


class PendingFile:
    """A file being written. Leaving its `with` block before `publish` discards it."""

    def __init__(self, location: Location, upload: Upload) -> None:
        self.location, self._upload = location, upload
        self._open = True

    def __enter__(self) -> "PendingFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def write(self, data: bytes) -> None:
        with self.location._explained("write"):
            self._upload.write(data)

    def publish(self) -> str | None:
        with self.location._explained("write"):
            version = self._upload.publish()
        self._open = False
        return version

    def discard(self) -> None:
        if self._open:
            self._open = False
            self._upload.discard()
