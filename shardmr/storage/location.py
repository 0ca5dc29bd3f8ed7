"""A file or folder in any store. All storage calls go through here, to get retries and errors without secrets."""

import functools
import importlib
import os
import re
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar
from urllib.parse import unquote

from shardmr.common.errors import MissingError, StorageError, TransientError, UsageError
from shardmr.formats.compression import joined
from shardmr.storage.backends.base import Backend, Listing, Stat, Upload
from shardmr.storage.backends.errors import scrub
from shardmr.storage.backends.local import LocalBackend, LocalUpload, write_quickly
from shardmr.storage.backends.pipes import PipeBackend, pipe_label
from shardmr.storage.backends.retry import Explained, back_off, retrying
from shardmr.storage.origins import options_for

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_SIGNING = re.compile(
    r"(?i)(x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(signature|token|accessid|keyid|pair-id)|expires|policy|sig|s[a-z]|sk\w+)="
)
_PLAIN_URL = re.compile(r"\w+://[\w.:-]+/[\w./-]*")
_ALIASES = {
    "s3a://": "s3://",
    "gcs://": "gs://",
    "dav://": "webdav://",
    "davs://": "webdavs://",
    "file://": "",
    "local://": "",
}
_BACKENDS = {
    **dict.fromkeys(("http", "https"), "http.HttpBackend"),
    **dict.fromkeys(("webdav", "webdavs"), "http.WebdavBackend"),
    **dict.fromkeys(("abfs", "abfss", "az"), "azure.AzureBackend"),
    "s3": "s3.S3Backend",
    "gs": "gcs.GcsBackend",
    "hf": "hub.HubBackend",
}
_LOCAL, _PIPES = LocalBackend(), PipeBackend()


@dataclass(frozen=True, repr=False, slots=True)
class Location:
    """A URL or an absolute path, with the options that open it. Show `label`; `url` may hold secrets."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    chunks_ahead: ClassVar[int] = 8
    """How far a reader of a remote file runs ahead, to hide the latency."""

    @classmethod
    def of(cls, name: PathLike, options: Mapping[str, Any] | None = None) -> "Location":
        """The location that a user named. A `Path` is always a file's name."""
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise UsageError(f"{name!r} is not a path or a URL.")
        if isinstance(name, str):
            if (scheme := name[: name.find("://") + 3]) in _ALIASES:
                name = _ALIASES[scheme] + name[len(scheme) :]
            if name == "-" or name.startswith("pipe:"):
                return cls(name)
            if "://" in name:
                return cls(name if "?" in name else name.rstrip("/"), options_for(name, options))
        return cls(os.path.abspath(os.path.expanduser(name)))

    def __repr__(self) -> str:
        return self.label

    def __truediv__(self, name: str) -> "Location":
        return type(self)(f"{self.url.rstrip('/')}/{name}", self.options)

    @property
    def is_local(self) -> bool:
        return self.url[:1] == "/"

    @property
    def is_stream(self) -> bool:
        return self.url == "-" or self.url.startswith("pipe:")

    @property
    def protocol(self) -> str:
        return "file" if self.is_local else "pipe" if self.is_stream else self.url.partition("://")[0]

    @property
    def lent_options(self) -> Mapping[str, Any]:
        """Its options, for a second location. That gets them only if it has the same origin."""
        return {self.url: self.options} if self.options else {}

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
        if self.url[0] == "/" or _PLAIN_URL.fullmatch(self.url):
            return self.url.rpartition("/")[2]
        name = (self.label.split()[-1] if self.is_stream else self.label).rpartition("/")[2]
        return unquote(name).replace("/", "_") if self.protocol in ("http", "https") else name

    @property
    def parent(self) -> "Location":
        url = self.url.partition("?")[0] if self.is_signed else self.url
        return type(self)(url.rpartition("/")[0] or "/", self.options)

    @property
    def can_list(self) -> bool:
        return not self.url.startswith(("http://", "https://")) and self._store.can_list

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

    def entries(self) -> Listing:
        """What a folder holds. One that does not exist holds nothing."""
        try:
            found = self._call("list", lambda: self._store.entries(self.url))
        except MissingError:
            return Listing()
        return found if isinstance(found, Listing) else Listing(found.items())

    def names(self) -> Iterable[str]:
        """The same, without their sizes and versions."""
        try:
            return self._call("list", lambda: self._store.names(self.url))
        except MissingError:
            return ()

    def glob(self) -> list["Location"]:
        return [Location(url, self.options) for url in sorted(self._call("list", lambda: self._store.glob(self.url)))]

    def refresh(self) -> None:
        """Make new files in this folder visible. NFS remembers that a name was missing until the folder is opened."""
        if self.is_local:
            with suppress(OSError), os.scandir(self.url) as entries:
                next(entries, None)

    def chunks(self, start: int = 0, end: int | None = None, stat: Stat | None = None) -> Generator[bytes, None, None]:
        """The bytes from `start` to `end`. A dropped connection resumes at its offset.

        With the file's `stat`, a body that ends early in silence is resumed too, and every byte is of one version.
        """
        if end is None and stat and not self.is_local:
            end = stat.size
        failures = 0
        while start != end:
            before = start
            chunks = self._store.chunks(self.url, start, end, stat.version if stat else None)
            try:
                while True:
                    with self._explained("read"):
                        chunk = next(chunks, None)
                    if chunk is None:
                        break
                    start += len(chunk)
                    yield chunk
                if end is None or start == before or self.is_local:
                    break
            except TransientError as error:
                failures = 1 if start > before else failures + 1
                if self.is_stream:
                    raise StorageError(f"{error}.") from None
                back_off(error, failures)
            finally:
                chunks.close()

    def read(self, start: int = 0, end: int | None = None, stat: Stat | None = None) -> bytes:
        return joined(self.chunks(start, end, stat))

    def create(self, scratch: "Location | None" = None, durable: bool = True) -> "PendingFile":
        return PendingFile(
            self, self._call("write", lambda: self._store.create(self.url, scratch.url if scratch else None, durable))
        )

    def write(self, data: bytes, scratch: "Location | None" = None, durable: bool = True) -> None:
        """Publish a small file whole."""

        if self.is_local and scratch and not durable:
            return self._call("write", lambda: write_quickly(self.url, data, scratch.url))

        def attempt() -> None:
            with self.create(scratch, durable) as file:
                file.write(data)
                file.publish()

        retrying(attempt)

    def copy_to(self, other: "Location") -> None:
        with other.create() as file:
            for chunk in self.chunks():
                file.write(chunk)
            file.publish()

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
        return _PIPES if self.is_stream else _backend_class(self.protocol)(self.options)

    def _call(self, verb: str, call: Callable[[], T]) -> T:
        def attempt() -> T:
            with self._explained(verb):
                return call()

        return retrying(attempt)

    def _explained(self, verb: str) -> AbstractContextManager[None]:
        if self.url[:1] == "/":
            return Explained(verb, self.url, self.options, False)
        label = "stdout" if (self.url, verb) == ("-", "write") else self.label
        return Explained(verb, label, self.options, is_watched=self.url != "-")


@functools.lru_cache(maxsize=256)
def _way(to: str, start: str) -> str:
    return "" if to == start else os.path.relpath(to, start) + "/"


@functools.cache
def _backend_class(protocol: str) -> Callable[[Mapping[str, Any]], Backend]:
    module, name = _BACKENDS.get(protocol, "object_store.FsspecBackend").split(".")
    return getattr(importlib.import_module(f"shardmr.storage.backends.{module}"), name)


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

    def publish(self, mode: int | None = None) -> str | None:
        """`mode` has the permissions of a local file."""
        with self.location._explained("write"):
            if mode is not None and isinstance(self._upload, LocalUpload):
                self._upload.set_mode(mode)
            version = self._upload.publish()
        self._open = False
        return version

    def publish_as(self, other: Location) -> None:
        """Publish under another name in the same folder. A store that cannot rename needs its first name to be free."""
        if isinstance(self._upload, LocalUpload):
            self._upload.path = other.url
            self.publish()
            return
        if self.location.stat_or_none():
            raise StorageError(f"{self.location} exists.")
        self.publish()
        try:
            self.location.copy_to(other)
        finally:
            self.location.remove()

    def discard(self) -> None:
        if self._open:
            self._open = False
            self._upload.discard()
