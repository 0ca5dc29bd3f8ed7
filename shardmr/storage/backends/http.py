"""HTTP and WebDAV.

Requests go through the session of fsspec's HTTP file system, but not through its files, which report every status as
"not found", need Range support, and time out under a slow consumer.
"""

import base64
import os
import re
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import fsspec
from fsspec.asyn import sync

from shardmr.common.errors import StorageError, UsageError, changed_error, needs_extra
from shardmr.storage.backends.base import CHUNK, Backend, Stat, Upload
from shardmr.storage.backends.errors import StatusError, scrub
from shardmr.storage.backends.object_store import FsspecBackend

_SILENCE_SECONDS, _GATHER_SECONDS = 60, 0.02


class HttpBackend(Backend):
    can_list = False

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def stat(self, url: str) -> Stat:
        # A GET of one byte, since a URL signed for GET refuses HEAD, and HEAD does not prove Range support.
        with self.get(url, "bytes=0-0") as (response, _):
            return stat_from_reply(response)

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        def check(response: Any) -> None:
            replied = stat_from_reply(response).version
            if version and replied and replied.removeprefix("W/") != version.removeprefix("W/"):
                raise changed_error(scrub(url))

        return self.checked_chunks(url, start, end, check)

    def checked_chunks(
        self, url: str, start: int, end: int | None, check: Callable[[Any], None]
    ) -> Generator[bytes, None, None]:
        """`check` sees the reply before any of its bytes are given."""
        span = f"bytes={start}-{'' if end is None else end - 1}" if start or end is not None else None
        with self.get(url, span) as (response, loop):
            check(response)
            if response.status == 416:
                return
            stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            at = int(stated[1]) if stated and response.status == 206 else 0  # a server may ignore the range
            if at > start:
                raise StorageError(f"{scrub(url)} was asked for byte {start:,} and sent byte {at:,}. Check the server.")
            while (end is None or at < end) and (chunk := sync(loop, _read_some, response)):
                wanted = chunk[max(start - at, 0) : None if end is None else end - at]
                at += len(chunk)
                if wanted:
                    yield wanted

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        raise UsageError(f"{scrub(url)} is read-only. To write to a WebDAV server, use webdav:// or webdavs://.")

    @contextmanager
    def get(self, url: str, span: str | None) -> Iterator[tuple[Any, Any]]:
        try:
            import aiohttp
            from yarl import URL
        except ImportError:
            raise needs_extra("http", "Reading over HTTP") from None
        options, client = dict(self.options), dict(self.options.get("client_kwargs", {}))
        options.pop("client_kwargs", None)
        credentials = _take_credentials(client) | _take_credentials(options)
        headers = {"Accept-Encoding": "identity", **({"Range": span} if span else {})}
        client = {
            "auto_decompress": False, "read_bufsize": 4 * CHUNK, "trust_env": _has_settings(),
            "requote_redirect_url": False, **client,
        }  # fmt: skip
        fs = fsspec.filesystem("http", client_kwargs=client, get_client=_new_session)
        options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS))

        # A signature covers the exact spelling, so a URL with a query, or from a redirect, is sent as it is.
        asked = URL(url, encoded="?" in url)
        upgraded = asked.with_scheme("https") if asked.is_default_port() else asked
        origins = {(each.scheme, each.host, each.port) for each in (asked, upgraded)}

        async def add_credentials(request: Any, send: Callable[[Any], Any]) -> Any:
            """For each request apart, since a redirect may lead elsewhere. They win over those of a .netrc."""
            if (request.url.scheme, request.url.host, request.url.port) in origins:
                request.headers.update(credentials)
            return await send(request)

        async def get() -> Any:
            return await (await fs.set_session()).get(asked, headers=headers, middlewares=(add_credentials,), **options)

        response = sync(fs.loop, get)
        try:
            if response.status not in (200, 206, 416):
                raise StatusError(response.status, response.headers)
            yield response, fs.loop
        finally:
            fs.loop.call_soon_threadsafe(response.release)


def _has_settings() -> bool:
    """Whether there may be a proxy or a .netrc. aiohttp looks anew for each request, which doubles its cost."""
    names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NETRC")
    return sys.platform != "linux" or any(map(os.environ.get, names)) or os.path.exists(os.path.expanduser("~/.netrc"))


async def _new_session(**options: Any) -> Any:
    """Without aiohttp's limit of 100 connections, at which the lanes of a stream would wait for each other."""
    import aiohttp

    return aiohttp.ClientSession(**{"connector": options.get("connector") or aiohttp.TCPConnector(limit=0), **options})


def _take_credentials(options: dict[str, Any]) -> dict[str, str]:
    """Take the user's headers, login and cookies out of the options, all as headers."""
    headers = dict(options.pop("headers", None) or {})
    if login := options.pop("auth", None):
        headers["Authorization"] = "Basic " + base64.b64encode(":".join(login[:2]).encode()).decode()
    if cookies := options.pop("cookies", None):
        headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in dict(cookies).items())
    return headers


def stat_from_reply(response: Any) -> Stat:
    version = response.headers.get("ETag") or response.headers.get("Last-Modified")
    if response.status == 200:
        return Stat(response.content_length, version, ranges=False)
    total = response.headers.get("Content-Range", "/0").rpartition("/")[2]
    return Stat(int(total) if total.isdigit() else None, version)


def bare_etag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


async def _read_some(response: Any) -> bytes:
    """What arrives in a moment, since each call costs two switches of thread."""
    pieces, deadline = [await _read_once(response)], time.monotonic() + _GATHER_SECONDS
    with suppress(Exception):  # the next call raises it
        while pieces[-1] and sum(map(len, pieces)) < 8 * CHUNK and time.monotonic() < deadline:
            pieces.append(await _read_once(response))
    return b"".join(pieces)


async def _read_once(response: Any) -> bytes:
    # Once a connection breaks, aiohttp withholds what came before. On a link that always breaks, that is all progress.
    if response.content.exception() and (held := getattr(response.content, "_read_nowait", lambda _: b"")(-1)):
        return held
    return await response.content.read(8 * CHUNK)


class WebdavBackend(FsspecBackend):
    """`webdav://host/path` over HTTP and `webdavs://` over HTTPS, or a path below the option `base_url`."""

    def open(self, url: str) -> tuple[Any, str]:
        try:
            from webdav4.fsspec import WebdavFileSystem
        except ImportError:
            raise needs_extra("webdav", "WebDAV") from None
        path, options = self._split(url)
        return WebdavFileSystem(**{"retry": False, "timeout": _SILENCE_SECONDS, **options}), path

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        def check(response: Any) -> None:
            # The version comes from a listing, which may spell it another way.
            if version and version != bare_etag(response.headers.get("ETag", "")) and version != self.stat(url).version:
                raise changed_error(scrub(url))

        path, options = self._split(url)
        passed: dict[str, Any] = {name: options[name] for name in ("auth", "headers") if name in options}
        if options.get("verify") is False:
            passed["ssl"] = False
        yield from HttpBackend(passed).checked_chunks(
            f"{options['base_url'].rstrip('/')}/{quote(path)}", start, end, check
        )

    def _split(self, url: str) -> tuple[str, dict[str, Any]]:
        scheme, _, rest = url.partition("://")
        if "base_url" in self.options:
            return rest.strip("/"), dict(self.options)
        authority, _, path = rest.partition("/")
        user = urlsplit(f"//{authority}")
        login = {"auth": (unquote(user.username), unquote(user.password or ""))} if user.username else {}
        base_url = f"{'https' if scheme.endswith('s') else 'http'}://{authority.rpartition('@')[2]}"
        return path.strip("/"), {"base_url": base_url, **login, **self.options}
