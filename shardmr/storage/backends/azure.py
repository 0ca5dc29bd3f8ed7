"""Azure Blob Storage and Data Lake Gen2, through adlfs and the client that it holds."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

from fsspec.asyn import sync

from shardmr.storage.backends.base import Upload
from shardmr.storage.backends.object_store import FsspecBackend, PartUpload


class AzureBackend(FsspecBackend):
    extra = "azure"

    def open(self, url: str) -> tuple[Any, str]:
        fs, path = super().open(url.replace("abfss://", "abfs://", 1))
        fs.dircache.use_listings_cache = False  # adlfs ignores the option of this name
        return fs, path

    def on_blob(self, url: str, call: Callable[[Any], Any]) -> Any:
        fs, path = self.open(url)

        async def run() -> Any:
            async with fs.service_client.get_blob_client(*fs.split_path(path)[:2]) as blob:
                return await call(blob)

        return sync(fs.loop, run)

    def get(self, url: str, span: tuple[int, int] | None) -> tuple[bytes, str | None]:
        if "?versionid=" in url:
            return super().get(url, span)

        async def download(blob: Any) -> tuple[bytes, str | None]:
            reply = await blob.download_blob(*(span[0], span[1] - span[0]) if span else (), retry_total=0)
            return await reply.readall(), reply.properties.etag.strip('"')

        return self.on_blob(url, download)

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        return _BlockUpload(self, url)


class _BlockUpload(PartUpload):
    """Blocks that are never committed stay unseen, and Azure drops them after a week."""

    def __init__(self, backend: AzureBackend, url: str) -> None:
        super().__init__(url, backend.options)
        self._on_blob = functools.partial(backend.on_blob, url)

    def send_whole(self, data: bytes) -> str:
        return self._on_blob(lambda blob: blob.upload_blob(data, overwrite=True, retry_total=0))["etag"]

    def send_part(self, data: bytes) -> Any:
        block = uuid.uuid4().hex  # so that two writers of one blob never take each other's
        self._on_blob(lambda blob: blob.stage_block(block, data, retry_total=0))
        return block

    def complete(self) -> str:
        return self._on_blob(lambda blob: blob.commit_block_list(self.parts, retry_total=0))["etag"]

    def is_lost(self, error: Exception) -> bool:
        return getattr(error, "error_code", None) == "InvalidBlockList"
