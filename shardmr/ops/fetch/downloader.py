"""Downloads untrusted URLs through aiohttp, within limits. One event loop serves all the threads of a process."""

import asyncio
import errno
import logging
import math
import random
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as NotDoneError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from shardmr.common.errors import JobError
from shardmr.common.settings import VERSION
from shardmr.common.threads import is_abandoned
from shardmr.ops.fetch.addresses import is_public
from shardmr.ops.fetch.headers import Headers
from shardmr.ops.fetch.lenient import LONGEST_LINE, Connector
from shardmr.ops.fetch.proxies import Proxies
from shardmr.ops.fetch.replies import AGENT, REFUSAL, Failed, body_or_next_url, checked_url, network_failure, not_public

_USER_AGENT = f"Mozilla/5.0 (compatible; {AGENT}/{VERSION})"
_LONGEST_WAIT = 120
_IDLE_SECONDS = 1.0
_ROBOTS_HOSTS, _ROBOTS_BYTES = 2**16, 512 * 2**10

Reply = bytes | None
"""None if robots.txt forbids the URL."""


class Settings(NamedTuple):
    timeout: float
    retries: int
    per_host: int
    max_bytes: int
    max_redirects: int
    allow_private: bool
    honor_opt_outs: bool
    headers: Headers
    proxy: str | bool | None = None
    robots: bool = False


class _Sessions(NamedTuple):
    direct: aiohttp.ClientSession
    proxied: aiohttp.ClientSession
    """It has no guard on its sockets, since a proxy's own address is mostly private."""


@dataclass
class _Host:
    slots: asyncio.Semaphore
    users: int = 0
    paused_until: float = 0.0


def _public_socket(info: Any) -> socket.socket:
    """The guard sees the very address that is connected to, whatever DNS said before, and however a URL spells it."""
    family, kind, protocol, _, address = info
    if not is_public(address[0]):
        raise PermissionError(errno.EACCES, REFUSAL)
    return socket.socket(family, kind, protocol)


@dataclass
class Downloader:
    """Any thread may call `get`. The loop's thread ends when it has been idle for a moment."""

    settings: Settings
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _started: "Future[tuple[asyncio.AbstractEventLoop, _Sessions]] | None" = None
    _hosts: dict[str, _Host] = field(default_factory=dict)
    _robots: "OrderedDict[URL, asyncio.Future[Any]]" = field(default_factory=OrderedDict)
    _users: int = 0
    _last_use: float = 0.0

    @contextmanager
    def opened(self) -> Iterator[Callable[[str], "Future[Reply]"]]:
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
            loop, sessions = started.result()
            yield lambda url: asyncio.run_coroutine_threadsafe(self._download(sessions, url), loop)
        finally:
            with self._lock:
                self._users, self._last_use = self._users - 1, time.monotonic()

    def get(self, url: str) -> Reply:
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
        try:
            sessions = _Sessions(_session(None if settings.allow_private else _public_socket), _session(None))
            self._proxies = Proxies(settings.proxy)
        except Exception as error:
            return started.set_exception(error)
        async with sessions.direct, sessions.proxied:
            started.set_result((loop, sessions))
            while True:
                await asyncio.sleep(_IDLE_SECONDS / 4)
                with self._lock:
                    if not self._users and time.monotonic() - self._last_use > _IDLE_SECONDS:
                        self._started, self._hosts = None, {}
                        self._robots = OrderedDict(own for own in self._robots.items() if own[1].done())
                        return

    async def _download(self, sessions: _Sessions, text: str) -> Reply:
        tries = 0
        while True:
            try:
                return await self._following_redirects(sessions, checked_url(text), is_file=True)
            except Failed as failed:
                if not await self._wait_to_retry(failed, tries := tries + 1):
                    raise failed.error(text, tries) from None

    async def _wait_to_retry(self, failed: Failed, tries: int) -> bool:
        if failed.wait is None or tries > self.settings.retries or failed.wait > _LONGEST_WAIT:
            return False
        await asyncio.sleep(min(0.125 * 2**tries, 10) * random.SystemRandom().uniform(0.5, 1))
        return True

    async def _following_redirects(self, sessions: _Sessions, url: URL, is_file: bool) -> Reply:
        """What is no file is a robots.txt."""
        first, left = str(url), self.settings.timeout
        for _ in range((self.settings.max_redirects if is_file else 5) + 1):
            headers = self.settings.headers.of(str(url), first)
            if is_file and self.settings.robots and not await self._is_allowed(sessions, url, headers):
                return None
            reply, seconds = await self._in_turn(sessions, url, headers, left, is_file)
            if isinstance(reply, bytes):
                return reply
            url, left = reply, left - seconds
        raise Failed("too many redirects", "To follow more, raise max_redirects.")

    async def _is_allowed(self, sessions: _Sessions, url: URL, headers: Mapping[str, str]) -> bool:
        if (origin := url.origin()) not in self._robots:
            self._robots[origin] = asyncio.ensure_future(self._rules(sessions, origin))
            if len(self._robots) > _ROBOTS_HOSTS:
                self._robots.popitem(last=False)
        self._robots.move_to_end(origin)
        rules = await asyncio.shield(self._robots[origin])
        if isinstance(rules, Failed):
            raise Failed(rules.cause, f"That was for its robots.txt. {rules.detail}")
        own = [value for name, value in headers.items() if name.lower() == "user-agent"]
        return all(rules.can_fetch(str(url), agent) for agent in (AGENT, *own))

    async def _rules(self, sessions: _Sessions, origin: URL) -> Any:
        """As RFC 9309 has it, a missing file allows all, and one that cannot be had now allows nothing."""
        from protego import Protego

        tries = 0
        while True:
            try:
                found = await self._following_redirects(sessions, origin / "robots.txt", is_file=False)
                return Protego.parse((found or b"")[:_ROBOTS_BYTES].decode("utf-8-sig", "replace"))
            except Failed as failed:
                if failed.wait is None and failed.cause.startswith(("HTTP", "too many redirects")):
                    return Protego.parse("")
                if not await self._wait_to_retry(failed, tries := tries + 1):
                    return failed.with_traceback(None)

    async def _in_turn(
        self, sessions: _Sessions, url: URL, headers: Mapping[str, str], timeout: float, is_file: bool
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
                return await self._request(sessions, url, headers, timeout, is_file), time.monotonic() - started
        except Failed as failed:
            if failed.wait and failed.wait <= _LONGEST_WAIT:
                if time.monotonic() > host.paused_until:
                    logging.getLogger("shardmr").warning(
                        "%s sent %s. Waiting %.0f s, as it asks.", name, failed.cause, failed.wait
                    )
                host.paused_until = max(host.paused_until, time.monotonic() + failed.wait)
            raise
        except asyncio.TimeoutError:
            raise Failed("timeout", f"It took over {self.settings.timeout:g} s.", 0) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise network_failure(error) from None
        finally:
            host.users -= 1
            if not host.users and host.paused_until < time.monotonic():
                del self._hosts[name]

    async def _request(
        self, sessions: _Sessions, url: URL, headers: Mapping[str, str], timeout: float, is_file: bool
    ) -> bytes | URL:
        settings, started = self.settings, time.monotonic()
        proxy = self._proxies.of(url.scheme, f"{url.raw_host}:{url.port}")
        if proxy and not settings.allow_private:
            await asyncio.wait_for(_check_public(url), timeout)
        limit = aiohttp.ClientTimeout(max(started + timeout - time.monotonic(), 1e-3), ceil_threshold=math.inf)
        unpacks = any(name.lower() == "accept-encoding" for name in headers)
        async with (sessions.proxied if proxy else sessions.direct).get(
            url, headers=headers, allow_redirects=False, timeout=limit, proxy=proxy, auto_decompress=unpacks
        ) as reply:
            most = settings.max_bytes if is_file else 100 * _ROBOTS_BYTES
            return await body_or_next_url(reply, url, most, settings.honor_opt_outs and is_file)


def _session(guard: Callable[[Any], socket.socket] | None) -> aiohttp.ClientSession:
    """Without cookies or ~/.netrc, which would leak to any host."""
    return aiohttp.ClientSession(
        connector=Connector(limit=0, keepalive_timeout=2, socket_factory=guard),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": _USER_AGENT, "Accept-Encoding": "identity"},
        read_bufsize=2**20,
        max_field_size=LONGEST_LINE,
    )


async def _check_public(url: URL) -> None:
    """A proxy makes the connection itself, so the name is looked up here first."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise not_public(error) from None
    if not all(is_public(str(address[0])) for *_, address in found):
        raise not_public()
