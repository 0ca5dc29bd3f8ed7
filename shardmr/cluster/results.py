"""Fetches tasks' results in the background, so that a worker that has frozen holds up only its own."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from shardmr.cluster.workers import keys_on, silent_workers

_LOOK_SECONDS = 2.0
_WAIT_SECONDS = 0.1


class Results:
    def __init__(self, client: Any, say: Callable[[str], None]) -> None:
        self._client, self._say = client, say
        self._asked: list[Any] = []
        self._replies: concurrent.futures.Future[Any] | None = None
        self._silent: set[str] = set()
        self._looked = time.monotonic()
        self.stuck: set[Any] = set()
        """The tasks on workers that do not answer. Dask runs them elsewhere once it gives up on those."""

    def of(self, futures: Collection[Any]) -> dict[Any, bytes | None]:
        """Those that have ended, with their replies. One that has none must be asked for by itself, to learn why."""
        self._look_for_stuck(futures)
        if self._replies and any(future in self.stuck or future.status != "finished" for future in self._asked):
            self.close()
        if not self._replies:
            self._asked = [future for future in futures if future.status == "finished" and future not in self.stuck]
            if self._asked:
                self._replies = asyncio.run_coroutine_threadsafe(self._gather(), self._client.loop.asyncio_loop)
        found: dict[Any, bytes | None] = {future: None for future in futures if future.status in ("error", "cancelled")}
        if self._replies and concurrent.futures.wait([self._replies], _WAIT_SECONDS).done:
            found |= dict.fromkeys(self._asked)
            with suppress(Exception):
                found |= zip(self._asked, self._replies.result(), strict=True)
            self._replies = None
        return {future: reply for future, reply in found.items() if future in futures}

    def close(self) -> None:
        if self._replies:
            self._replies.cancel()
        self._replies = None

    async def _gather(self) -> Any:
        return await self._client.gather(list(self._asked), asynchronous=True)

    def _look_for_stuck(self, futures: Collection[Any]) -> None:
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return
        silent = silent_workers(self._client)
        for address in sorted(silent - self._silent):
            self._say(
                f"shardmr: the worker {address} does not answer. Its tasks wait until it does, or Dask gives up on it"
            )
        keys = keys_on(self._client, silent) if silent else set()
        self.stuck = {future for future in futures if future.key in keys}
        self._silent, self._looked = silent, time.monotonic()
