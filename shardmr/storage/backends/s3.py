"""S3, and the stores that speak its protocol, such as MinIO and R2."""

import functools
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from fsspec.asyn import sync

from shardmr.common.threads import map_io
from shardmr.storage.backends.base import Upload
from shardmr.storage.backends.object_store import FsspecBackend, PartUpload


class S3Backend(FsspecBackend):
    extra = "s3"
    defaults: ClassVar[Mapping[str, Any]] = {"use_listings_cache": False}

    def __init__(self, options: Mapping[str, Any]) -> None:
        # The client's own retries would multiply ours, in silence, and ignore Retry-After.
        config = {"retries": {"total_max_attempts": 1}, **options.get("config_kwargs", {})}
        super().__init__({**options, "config_kwargs": config})

    def open(self, url: str) -> tuple[Any, str]:
        fs, path = super().open(url)
        fs.retries = 1
        return fs, path

    def get(self, url: str, span: tuple[int, int] | None) -> tuple[bytes, str | None]:
        fs, path = self.open(url)
        bucket, key, version_id = fs.split_path(path)
        more = {"Range": span and f"bytes={span[0]}-{span[1] - 1}", "VersionId": version_id, **fs.req_kw}

        async def get() -> tuple[bytes, str | None]:
            given = {name: value for name, value in more.items() if value}
            reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, **given)
            try:
                return await reply["Body"].read(), reply.get("ETag", "").strip('"')
            finally:
                reply["Body"].close()

        return sync(fs.loop, get)

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        return _MultipartUpload(self, url)

    def remove(self, url: str) -> None:
        fs, path = self.open(url)
        bucket, key, _ = fs.split_path(path)
        fs.call_s3("delete_object", Bucket=bucket, Key=key)

    def abort_uploads(self, folder: str, names: Collection[str], likely: Collection[str]) -> None:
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


class _MultipartUpload(PartUpload):
    def __init__(self, backend: S3Backend, url: str) -> None:
        super().__init__(url, backend.options)
        fs, path = backend.open(url)
        bucket, key, _ = fs.split_path(path)
        self._call = functools.partial(fs.call_s3, Bucket=bucket, Key=key, **fs.req_kw)
        self._id: str | None = None

    def send_whole(self, data: bytes) -> str:
        return self._call("put_object", Body=data)["ETag"]

    def send_part(self, data: bytes) -> Any:
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]
        number = len(self.parts) + 1
        reply = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=data)
        return {"PartNumber": number, **{name: reply[name] for name in ("ETag", "ChecksumSHA256") if name in reply}}

    def complete(self) -> str:
        return self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self.parts})["ETag"]

    def is_lost(self, error: Exception) -> bool:
        return bool(self._id) and isinstance(error, FileNotFoundError)

    def discard(self) -> None:
        super().discard()
        if self._id:
            with suppress(Exception):
                self._call("abort_multipart_upload", UploadId=self._id)
