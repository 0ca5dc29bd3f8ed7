"""Locations whose requests are short, and are sent again if they stall. A stream waits for its slowest lane."""

import os
import queue
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, TypeVar

from shardmr.common.threads import Background
from shardmr.storage.backends.base import Backend, Stat
from shardmr.storage.location import Location

T = TypeVar("T")

_FIRST_BYTES, _LATER_BYTES, _WHOLE_BYTES = 2**16, 2**20, 4 * 2**20
_FIRST_PATIENCE, _LEAST_PATIENCE, _MOST_ATTEMPTS = 1.0, 0.1, 3
_latencies: deque[float] = deque(maxlen=64)
_threads = Background(10_000)
os.register_at_fork(after_in_child=_threads.reset)


class HedgedLocation(Location):
    """Only for a small file, or one that can be read in ranges."""

    __slots__ = ()
    chunks_ahead = 0

    @property
    def _store(self) -> Any:
        return _Hedging(Location(self.url, self.options)._store)


def hedged(location: Location, stat: Stat = Stat()) -> Location:  # noqa: B008 - immutable
    is_distant = not (location.is_local or location.is_stream) and stat.ranges and (stat == Stat() or stat.size)
    return (HedgedLocation if is_distant else Location)(location.url, location.options)


class _Hedging:
    def __init__(self, store: Backend) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def stat(self, url: str) -> Stat:
        return _first_reply(lambda _: self._store.stat(url))

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        def fetch(is_wanted: Callable[[], bool]) -> tuple[bytes, Exception | None]:
            pieces, (low, high) = [], span
            try:
                with closing(self._store.chunks(url, low, high, version)) as chunks:
                    for chunk in chunks:
                        pieces.append(chunk)
                        if not is_wanted():
                            break
            except Exception as error:  # what came before it need not be fetched again
                return b"".join(pieces), error
            return b"".join(pieces), None

        size = _WHOLE_BYTES if end is None or end - start <= _WHOLE_BYTES else _FIRST_BYTES
        while start != end:
            span = start, end and min(start + size, end)
            data, error = _first_reply(fetch)
            yield from [data] * bool(data)
            if error:
                raise error
            if (start := start + len(data)) != span[1]:
                return
            size = min(2 * size, _LATER_BYTES)


def _first_reply(request: Callable[[Callable[[], bool]], T]) -> T:
    """The request calls its argument whenever bytes arrive, and hears whether they are still wanted."""
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
    recent = sorted(_latencies.copy())
    patience = max(3 * recent[len(recent) * 3 // 4], _LEAST_PATIENCE) if len(recent) >= 8 else _FIRST_PATIENCE
    heard, is_wanted, attempts = time.monotonic(), True, 0

    def attempt() -> T:
        sent: float | None = time.monotonic()

        def hear() -> bool:
            nonlocal heard, sent
            heard = time.monotonic()
            _latencies.extend([heard - sent] if sent else [])
            sent = None
            return is_wanted

        result = request(hear)
        hear()
        return result

    while True:
        if not attempts or (attempts < _MOST_ATTEMPTS and time.monotonic() - heard >= patience * attempts):
            heard, attempts = time.monotonic(), attempts + 1
            _threads.submit(attempt).add_done_callback(replies.put)
        with suppress(queue.Empty):
            reply = replies.get(timeout=patience / 4)
            is_wanted = False
            return reply.result()
