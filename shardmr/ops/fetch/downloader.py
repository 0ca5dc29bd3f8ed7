"""Downloads untrusted URLs through aiohttp, within limits. One event loop serves all the threads of a process."""

import asyncio
import errno
import logging
import math
import random
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as NotDoneError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import aiohttp
from yarl import URL

from shardmr.common.errors import JobError, SampleError, ShardmrError, with_cause
from shardmr.common.settings import VERSION
from shardmr.common.threads import is_abandoned
from shardmr.ops.fetch.addresses import is_public
from shardmr.ops.fetch.headers import Headers
from shardmr.storage.backends.errors import retry_after, scrub

_AGENT = "shardmr"
_OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none"}
_WITH_VALUES = ("max-snippet", "max-image-preview", "max-video-preview", "unavailable_after")
_REDIRECTS = (301, 302, 303, 307, 308)
_LONGEST_WAIT = 120
_IDLE_SECONDS = 1.0
_REFUSAL = "shardmr refuses this address"


class Settings(NamedTuple):
    timeout: float
    retries: int
    per_host: int
    max_bytes: int
    max_redirects: int
    allow_private: bool
    honor_opt_outs: bool
    headers: Headers


class _Failed(Exception):
    """One try failed. If another may pass, `wait` is how long the server asks us to wait for it."""

    def __init__(self, cause: str, detail: str = "", wait: float | None = None) -> None:
        self.cause, self.detail, self.wait = cause, detail, wait


@dataclass
class _Host:
    slots: asyncio.Semaphore
    users: int = 0
    paused_until: float = 0.0


def is_opted_out(tags: Iterable[str]) -> bool:
    """Whether `X-Robots-Tag` headers forbid the use. Each may address one crawler, as in "googlebot: noindex"."""
    for tag in tags:
        agent = _AGENT
        for rule in tag.lower().split(","):
            name, colon, rest = (text.strip() for text in rule.partition(":"))
            if colon and name not in _WITH_VALUES and " " not in name:
                agent, name = name, rest
            if name in _OPT_OUTS and agent in (_AGENT, "img2dataset", "*"):
                return True
    return False


def _public_socket(info: Any) -> socket.socket:
    """The guard sees the very address that is connected to, whatever DNS said before, and however a URL spells it."""
    family, kind, protocol, _, address = info
    if not is_public(address[0]):
        raise PermissionError(errno.EACCES, _REFUSAL)
    return socket.socket(family, kind, protocol)


@dataclass
class Downloader:
    """Any thread may call `get`. The loop's thread ends when it has been idle for a moment."""

    settings: Settings
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _started: "Future[tuple[asyncio.AbstractEventLoop, aiohttp.ClientSession]] | None" = None
    _hosts: dict[str, _Host] = field(default_factory=dict)
    _users: int = 0
    _last_use: float = 0.0

    @contextmanager
    def opened(self) -> Iterator[Callable[[str], "Future[bytes]"]]:
        """Gives a function that starts a download."""
        with self._lock:
            self._users += 1
            if self._started is None:
                self._started = Future()
                threading.Thread(
                    target=asyncio.run, args=[self._serve(self._started)], name="shardmr-fetch", daemon=True
                ).start()
            started = self._started
        try:
            loop, session = started.result()
            yield lambda url: asyncio.run_coroutine_threadsafe(self._with_retries(session, url), loop)
        finally:
            with self._lock:
                self._users, self._last_use = self._users - 1, time.monotonic()

    def get(self, url: str) -> bytes:
        with self.opened() as start:
            request = start(url)
            while not is_abandoned():
                with suppress(NotDoneError):
                    return request.result(0.5)
            request.cancel()
            raise JobError("The loop has ended.")

    async def _serve(self, started: "Future[Any]") -> None:
        loop, settings = asyncio.get_running_loop(), self.settings
        loop.set_default_executor(ThreadPoolExecutor(64, "shardmr-dns"))
        guard = None if settings.allow_private else _public_socket
        try:
            # Neither a proxy, which would get past the guard, nor cookies or ~/.netrc, which would leak to any host.
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2, socket_factory=guard),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": f"Mozilla/5.0 (compatible; {_AGENT}/{VERSION})", "Accept-Encoding": "identity"},
                read_bufsize=2**20,
            )
        except Exception as error:
            return started.set_exception(error)
        async with session:
            started.set_result((loop, session))
            while True:
                await asyncio.sleep(_IDLE_SECONDS / 4)
                with self._lock:
                    if not self._users and time.monotonic() - self._last_use > _IDLE_SECONDS:
                        self._started, self._hosts = None, {}
                        return

    async def _with_retries(self, session: aiohttp.ClientSession, url: str) -> bytes:
        tries = 0
        while True:
            try:
                return await self._following_redirects(session, url)
            except _Failed as failed:
                if failed.wait is None or tries == self.settings.retries or failed.wait > _LONGEST_WAIT:
                    raise _error(url, failed, tries + 1) from None
            await asyncio.sleep(min(0.25 * 2**tries, 10) * random.SystemRandom().uniform(0.5, 1))
            tries += 1

    async def _following_redirects(self, session: aiohttp.ClientSession, text: str) -> bytes:
        url, left = _checked_url(text), self.settings.timeout
        first = str(url)
        for _ in range(self.settings.max_redirects + 1):
            headers = self.settings.headers.of(str(url), first)
            reply, seconds = await self._in_turn(session, url, headers, left)
            if isinstance(reply, bytes):
                return reply
            url, left = reply, left - seconds
        raise _Failed("too many redirects", "To follow more, raise max_redirects.")

    async def _in_turn(
        self, session: aiohttp.ClientSession, url: URL, headers: Mapping[str, str], timeout: float
    ) -> tuple[bytes | URL, float]:
        """The body or the next URL, and the seconds that it took once the host was free."""
        name = url.host or ""
        host = self._hosts.get(name) or self._hosts.setdefault(name, _Host(asyncio.Semaphore(self.settings.per_host)))
        host.users += 1
        try:
            async with host.slots:
                while (pause := host.paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                # Most hosts of a crawl come once, and their idle connections would use up the file descriptors.
                headers, started = headers if host.users > 1 else {**headers, "Connection": "close"}, time.monotonic()
                return await self._request(session, url, headers, timeout), time.monotonic() - started
        except _Failed as failed:
            if failed.wait and failed.wait <= _LONGEST_WAIT:
                if time.monotonic() > host.paused_until:
                    logging.getLogger("shardmr").warning(
                        "%s sent %s. Waiting %.0f s, as it asks.", name, failed.cause, failed.wait
                    )
                host.paused_until = max(host.paused_until, time.monotonic() + failed.wait)
            raise
        except asyncio.TimeoutError:
            raise _Failed("timeout", f"It took over {self.settings.timeout:g} s.", 0) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _network_failure(error) from None
        finally:
            host.users -= 1
            if not host.users and host.paused_until < time.monotonic():
                del self._hosts[name]

    async def _request(
        self, session: aiohttp.ClientSession, url: URL, headers: Mapping[str, str], timeout: float
    ) -> bytes | URL:
        limit = aiohttp.ClientTimeout(max(timeout, 1e-3), ceil_threshold=math.inf)
        async with session.get(url, headers=headers, allow_redirects=False, timeout=limit) as reply:
            status, most = reply.status, self.settings.max_bytes
            if status in _REDIRECTS and "Location" in reply.headers:
                return _checked_url(reply.headers["Location"], url)
            if status not in (200, 203):
                may_pass = status in (408, 425, 429) or status >= 500
                raise _Failed(f"HTTP {status}", "", retry_after(reply.headers) if may_pass else None)
            if self.settings.honor_opt_outs and is_opted_out(reply.headers.getall("X-Robots-Tag", ())):
                raise _Failed("opted out", "Its X-Robots-Tag forbids the use.")
            pieces, size = list[bytes](), 0
            while (reply.content_length or 0) <= most and size <= most:
                if not (piece := await reply.content.readany()):
                    return b"".join(pieces)
                pieces.append(piece)
                size += len(piece)
            raise _Failed("too large", f"It has over {most:,} bytes. To allow it, raise max_bytes.")


def _checked_url(text: str, base: URL | None = None) -> URL:
    """Escapes stay as they are spelled, since a signature may cover them."""
    try:
        url = URL(quote(text.strip().partition("#")[0], safe="%/:?@!$&'()*+,;=[]~"), encoded=True)
        url = base.join(url) if base else url
        if url.raw_host and "%" in url.raw_host:
            url = url.with_host(unquote(url.raw_host))
        if url.scheme.lower() in ("http", "https") and url.host and url.port:
            return url.with_scheme(url.scheme.lower())
    except ValueError:
        pass
    raise _Failed("bad URL", f"{'It redirects to what' if base else 'It'} is no http or https URL.")


def _network_failure(error: Exception) -> Exception:
    text = f"{error}."
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):  # our trouble, and not the sample's
        return OSError(errno.EMFILE, "too many open files. Lower concurrency, or raise `ulimit -n`")
    if _REFUSAL in text:
        return _Failed(
            "private address",
            "It leads to no public address. For your own network, pass allow_private=True and retry_failed=True "
            "(--allow-private --retry-failed).",
        )
    if isinstance(error, aiohttp.ClientSSLError):
        return _Failed("TLS error", text)
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return _Failed("unknown host", text, None if error.errno == socket.EAI_NONAME else 0)
    if isinstance(error, ValueError):
        return _Failed("bad URL", text)
    return _Failed("cut short" if isinstance(error, aiohttp.ClientPayloadError) else "connection failed", text, 0)


def _error(url: str, failed: _Failed, tries: int) -> ShardmrError:
    asks = f"It asks to wait {failed.wait:,.0f} s." if failed.wait else ""
    words = f"{scrub(url)[:300]}: {failed.cause}{f', in {tries} tries' * (tries > 1)}. {failed.detail or asks}"
    return with_cause(SampleError(words.strip()), failed.cause)
