"""Try again after a failure that may pass, with longer and longer pauses, and say so while a store keeps us waiting."""

import logging
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from shardmr.common.errors import ShardmrError, StorageError, TransientError
from shardmr.common.settings import limits
from shardmr.storage.backends.errors import storage_error

T = TypeVar("T")

_LONGEST_WAIT = 600
_NOTICE_SECONDS = 20.0
_last_notice = -math.inf


def pause_after(failures: int, first: float = 0.1) -> None:
    """Sleep for about `first` seconds after one failure, and twice as long after each further one, up to 30."""
    if failures:
        time.sleep(min(first * 2 ** min(failures - 1, 20), 30) * random.SystemRandom().uniform(0.75, 1))


def back_off(error: TransientError, failures: int) -> None:
    """Wait before another try, or raise if there have been enough."""
    global _last_notice
    if failures > limits.io_retries or (not threading.main_thread().is_alive() and threading.current_thread().daemon):
        raise StorageError(f"{error}, in {failures} tries. Run again when it is back; a job resumes.") from None
    if error.retry_after > _LONGEST_WAIT:
        raise StorageError(
            f"{error}, and asks to wait {error.retry_after:,.0f} s. Run again then; a job resumes."
        ) from None
    if error.retry_after or time.monotonic() - _last_notice > _NOTICE_SECONDS:
        _last_notice = time.monotonic()
        plan = f"Waiting {error.retry_after:.0f} s, as it asks" if error.retry_after else "Trying again"
        logging.getLogger("shardmr").warning("%s. %s.", error, plan)
    time.sleep(error.retry_after)
    pause_after(failures)


def retrying(call: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return call()
        except TransientError as error:
            failures += 1
            back_off(error, failures)


class _StallWatcher:
    """Logs the requests that are long unanswered. Its thread runs only while there are requests."""

    def __init__(self) -> None:
        self._lock, self._is_running = threading.Lock(), False
        self._waits: dict[object, tuple[str, float, float]] = {}

    @contextmanager
    def watching(self, label: str) -> Iterator[None]:
        with self._lock:
            self._waits[token := object()] = label, (now := time.monotonic()), now + _NOTICE_SECONDS
            if not self._is_running and not sys.is_finalizing():
                self._is_running = True
                threading.Thread(target=self._watch, name="shardmr-stalls", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._waits.pop(token, None)

    def _watch(self) -> None:
        while True:
            time.sleep(0.1)
            with self._lock:
                if not self._waits:
                    self._is_running = False
                    return
                now, stalled = time.monotonic(), {}
                for token, (label, since, due) in self._waits.items():
                    if now >= due:
                        self._waits[token], stalled[label] = (label, since, now + 3 * _NOTICE_SECONDS), now - since
            for label, seconds in stalled.items():
                logging.getLogger("shardmr").warning("%s has sent nothing for %.0f s. Still waiting.", label, seconds)


stalls = _StallWatcher()
os.register_at_fork(after_in_child=stalls.__init__)  # type: ignore[misc]


class Explained:
    """Around one request to a store: a stall is logged, and the library's errors become ours."""

    def __init__(self, verb: str, label: str, options: Mapping[str, Any], is_watched: bool = True) -> None:
        self._request, self._watch = (verb, label, options), stalls.watching(label) if is_watched else None

    def __enter__(self) -> None:
        if self._watch:
            self._watch.__enter__()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._watch:
            self._watch.__exit__(None, None, None)
        if not isinstance(error, Exception) or isinstance(error, ShardmrError | MemoryError):
            return
        if not (isinstance(error, BrokenPipeError) and self._request[1] == "stdout"):  # which commands take quietly
            raise storage_error(error, *self._request) from None
