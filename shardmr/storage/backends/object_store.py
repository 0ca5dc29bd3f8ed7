"""Object stores, and any other file system that fsspec knows."""

import errno
import posixpath
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import fsspec

from shardmr.errors import UsageError, needs_extra
from shardmr.storage.backends.base import Backend, Stat, Upload, temporary_name
from shardmr.storage.backends.errors import scrub
from shardmr.threads import Concurrency, bounded_map, map_io

_EXTRAS = {"s3": "s3", "gs": "gcs"}
_VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "modified", "created")
_BLOCK = 4 * 2**20
_BLOCKS_AHEAD = 4
_PART = 16 * 2**20  # with 10,000 parts at most, a shard can reach 160 GB


def stat_from_info(info: Mapping[str, Any]) -> Stat:
    if info.get("type") == "directory":
        return Stat(is_folder=True)
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)
    return Stat(info.get("size"), version)


class FsspecBackend(Backend):
    """Keeps only options: a file system object does not survive a fork, and fsspec caches them by process."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def open(self, url: str) -> tuple[Any, str]:
        """The file system of a URL, and the path within it."""
        protocol = url.partition("://")[0]
        # With a cache of listings, files that other processes add stay unseen.
        uncached = {"use_listings_cache": False} if protocol in _EXTRAS else {}
        try:
            return fsspec.core.url_to_fs(url, **{**uncached, **self.options})
        except ImportError as error:
            if protocol in _EXTRAS:
                raise needs_extra(_EXTRAS[protocol], f"{protocol}://") from None
            raise UsageError(f"{scrub(url)} needs a driver for fsspec: {error}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"Cannot open {scrub(url)}: {scrub(str(error), self.options)}. Check the URL and storage_options."
            ) from None

    def stat(self, url: str) -> Stat:
        fs, path = self.open(url)
        return stat_from_info(fs.info(path))

    def chunks(self, url: str, start: int, end: int | None) -> Iterator[bytes]:
        fs, path = self.open(url)
        if start == 0 and end is None:  # a small file: shards come with their size
            yield fs.cat_file(path)
            return
        stop = fs.size(path) if end is None else end

        def fetch(at: int) -> bytes:
            return fs.cat_file(path, start=at, end=min(at + _BLOCK, stop))

        starts = range(start, stop, _BLOCK)
        if len(starts) < 2:
            yield from map(fetch, starts)
            return
        with closing(bounded_map(fetch, starts, Concurrency(_BLOCKS_AHEAD, _BLOCKS_AHEAD))) as blocks:
            for block in blocks:
                yield block
                if len(block) < _BLOCK:
                    return

    def entries(self, url: str) -> dict[str, Stat]:
        fs, path = self.open(url)
        return {
            posixpath.basename(name): stat_from_info(info)
            for info in fs.ls(path, detail=True)
            if (name := info["name"].strip("/")) != path.strip("/")
        }

    def glob(self, pattern: str) -> list[str]:
        fs, path = self.open(pattern)
        root = pattern.removesuffix(path.lstrip("/"))
        return [root + name.lstrip("/") for name, info in fs.glob(path, detail=True).items() if info["type"] == "file"]

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        fs, path = self.open(url)
        protocol = url.partition("://")[0]
        if protocol in _EXTRAS:
            return _ObjectUpload(fs, path, _EXTRAS[protocol] == "s3")
        return _RenamedUpload(fs, path, self.open(scratch)[1] if scratch else posixpath.dirname(path))

    def put(self, url: str, data: bytes) -> bool:
        if url.partition("://")[0] not in _EXTRAS:
            return False
        fs, path = self.open(url)
        fs.pipe_file(path, data, chunksize=_PART * (len(data) // _PART + 1))
        return True

    def remove(self, url: str) -> None:
        fs, path = self.open(url)
        fs.rm_file(path)

    def abort_uploads(self, folder: str, names: Collection[str], likely: Collection[str]) -> None:
        if _EXTRAS.get(folder.partition("://")[0]) != "s3":
            return
        fs, path = self.open(folder)
        bucket, _, prefix = f"{path.rstrip('/')}/".partition("/")

        def abort(start: str) -> None:
            for upload in fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=start).get("Uploads", []):
                if upload["Key"].removeprefix(prefix) in names:
                    with suppress(FileNotFoundError):
                        fs.call_s3(
                            "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )

        with suppress(PermissionError):  # listing uploads is a right of its own, and the job works without it
            abort(prefix)
            map_io(abort, [prefix + name for name in likely])  # MinIO lists uploads by their whole key only


class _ObjectUpload:
    """An object appears whole when its upload completes. Left alone, fsspec would complete a failed one."""

    def __init__(self, fs: Any, path: str, is_s3: bool) -> None:
        self._fs, self._path, self._is_s3 = fs, path, is_s3
        self._tag = {"shardmr-upload": uuid.uuid4().hex}
        tagged = {"Metadata" if is_s3 else "metadata": self._tag}
        self._file = fs._open(path, "wb", block_size=_PART, autocommit=False, **tagged)

    def write(self, data: bytes) -> None:
        with _lost_upload_is_transient(self._file):
            self._file.write(data)

    def publish(self) -> str | None:
        with _lost_upload_is_transient(self._file):
            self._file.close()
            self._file.commit()
        if self._is_s3:
            bucket, key, _ = self._fs.split_path(self._path)
            info = self._fs.call_s3("head_object", Bucket=bucket, Key=key)
        else:
            info = self._fs.info(self._path)
        tags = {name.lower(): value for name, value in (info.get("Metadata") or info.get("metadata") or {}).items()}
        return stat_from_info(info).version if self._tag.items() <= tags.items() else None

    def discard(self) -> None:
        with suppress(Exception):
            self._file.discard()
        self._file.closed = True


@contextmanager
def _lost_upload_is_transient(file: Any) -> Iterator[None]:
    """Another run's clean-up may abort an upload under way. That calls for another try."""
    try:
        yield
    except FileNotFoundError:
        if getattr(file, "mpu", None):
            raise OSError(errno.ESTALE, "its upload was aborted") from None
        raise


class _RenamedUpload:
    """For stores that can rename, and that show a file while it is being written."""

    def __init__(self, fs: Any, path: str, scratch: str) -> None:
        for folder in {scratch, posixpath.dirname(path)} - {""}:
            fs.makedirs(folder, exist_ok=True)
        self._fs, self._path = fs, path
        self._temporary = posixpath.join(scratch, temporary_name(posixpath.basename(path)))
        self._file = fs.open(self._temporary, "wb")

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
