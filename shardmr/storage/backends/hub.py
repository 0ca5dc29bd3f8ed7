"""The Hugging Face Hub. Its API lists the files, and their bytes come over plain HTTP, in exact ranges.

A file's version is the hash of its content, so a commit to another file of the repository changes nothing.
"""

import math
import posixpath
import time
from collections.abc import Generator, Mapping
from typing import Any

from shardmr.common.errors import changed_error
from shardmr.storage.backends.base import Stat
from shardmr.storage.backends.errors import StatusError, scrub
from shardmr.storage.backends.http import HttpBackend, bare_etag, stat_from_reply
from shardmr.storage.backends.object_store import FsspecBackend, stat_from_info

_LINK_SECONDS = 600
_MOST_LINKS = 10_000
_links: dict[tuple[str, str], tuple[str, float]] = {}
"""The Hub limits requests, and its download servers do not. So each version's address there is used for a while."""


class HubBackend(FsspecBackend):
    extra = "hf"

    def stat(self, url: str) -> Stat:
        if address := self._address(url):
            try:
                with self._http().get(address, "bytes=0-0") as (response, _):
                    stat, version = stat_from_reply(response), _version_in(response)
                return stat._replace(version=version or self.listed(url).version)
            except StatusError as error:
                if error.status != 404:
                    raise
        if url.startswith("hf://buckets/"):
            self.open(url)[0].dircache.clear()
            return super().stat(url)
        if address and not self.entries(url):
            raise FileNotFoundError(url)
        return Stat(is_folder=True)

    def entries(self, url: str) -> dict[str, Stat]:
        fs, path = self.open(url)
        return {
            posixpath.basename(info["name"]): _stat_of(info)
            for info in fs.ls(path, detail=True, refresh=True)
            if info["name"] != path.strip("/")
        }

    def glob(self, pattern: str) -> list[str]:
        self.open(pattern)[0].dircache.clear()
        return super().glob(pattern)

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        if not (address := self._address(url)):
            yield from super().chunks(url, start, end, version)
            return
        key = address, version or ""
        link, since = _links.get(key, ("", -math.inf))
        if time.monotonic() - since < _LINK_SECONDS:
            try:  # it names the content, and gets no token
                yield from HttpBackend({}).checked_chunks(link, start, end, lambda response: None)
                return
            except StatusError as error:
                _links.pop(key, None)
                if error.status not in (401, 403, 404, 410):
                    raise

        def check(response: Any) -> None:
            if version and _version_in(response) != version:
                if self.listed(url).version != version:  # a mirror may leave the hash out of its replies
                    raise changed_error(scrub(url))
            elif version and response.history and response.url.origin() != response.history[0].url.origin():
                if len(_links) > _MOST_LINKS:
                    _links.clear()
                _links[key] = str(response.url), time.monotonic()

        yield from self._http().checked_chunks(address, start, end, check)

    def _address(self, url: str) -> str | None:
        """Where a file of a repository is downloaded from. None for a repository itself, and in a storage bucket."""
        fs, path = self.open(url)
        from huggingface_hub import hf_hub_url

        found = fs.resolve_path(path)
        if not getattr(found, "path_in_repo", None) or not hasattr(found, "repo_id"):
            return None
        return hf_hub_url(
            found.repo_id, found.path_in_repo, repo_type=found.repo_type, revision=found.revision, endpoint=fs.endpoint
        )

    def _http(self) -> HttpBackend:
        from huggingface_hub.utils import build_hf_headers

        return HttpBackend({"headers": build_hf_headers(token=self.options.get("token"))})


def _version_in(response: Any) -> str | None:
    """A large file's reply is a redirect, which has the hash."""
    linked = next(filter(None, (reply.headers.get("X-Linked-ETag") for reply in (*response.history, response))), None)
    return bare_etag(linked or response.headers.get("ETag", "")) or None


def _stat_of(info: Mapping[str, Any]) -> Stat:
    version = info["lfs"].sha256 if info.get("lfs") else info.get("blob_id")
    return Stat(info["size"], version) if version else stat_from_info(info)
