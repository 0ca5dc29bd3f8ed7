"""Google Cloud Storage, through gcsfs."""

import posixpath
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from shardmr.storage.backends.base import Upload
from shardmr.storage.backends.object_store import PART, FsspecBackend, RenamedUpload, stat_from_info


class GcsBackend(FsspecBackend):
    extra = "gcs"
    defaults: ClassVar[Mapping[str, Any]] = {"use_listings_cache": False}

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        fs, path = self.open(url)
        tag = {"shardmr-upload": uuid.uuid4().hex}
        file = fs._open(path, "wb", block_size=PART, autocommit=False, metadata=tag)
        if not hasattr(file, "finalize_on_close"):
            return _ResumableUpload(fs, path, file, tag)
        # A zonal bucket shows an object from its first byte on, and cannot discard it. This one has sent none yet.
        file.closed = True
        folder = self.open(scratch)[1] if scratch else posixpath.dirname(path)
        return RenamedUpload(fs, path, folder, finalize_on_close=True)


class _ResumableUpload:
    """An object appears whole when its upload completes. Left alone, fsspec would complete a failed one."""

    def __init__(self, fs: Any, path: str, file: Any, tag: Mapping[str, str]) -> None:
        self._fs, self._path, self._file, self._tag = fs, path, file, tag

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def publish(self) -> str | None:
        self._file.close()
        self._file.commit()
        info = self._fs.info(self._path)
        return stat_from_info(info).version if self._tag.items() <= (info.get("metadata") or {}).items() else None

    def discard(self) -> None:
        with suppress(Exception):
            self._file.discard()
        self._file.closed = True
