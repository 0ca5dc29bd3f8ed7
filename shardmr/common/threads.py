"""A bounded map on threads. It is the one way in which shardmr overlaps work within a process."""

import atexit
import contextvars
import gc
import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

from shardmr.common.errors import JobError

T = TypeVar("T")
R = TypeVar("R")

_IO_THREADS = 16
_TICK, _IDLE_SECONDS = 0.1, 1.0
_JOIN_SECONDS = 10.0
_EXIT_SECONDS = 5.0

LINGER_SECONDS = 2.0
"""How long leaving a loop waits for a call that is under way."""
_maps: "weakref.WeakValueDictionary[int, _BoundedMap[Any, Any]]" = weakref.WeakValueDictionary()
_backgrounds: "weakref.WeakValueDictionary[int, Background]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_backgrounds.clear)
_serving: contextvars.ContextVar[tuple["_BoundedMap[Any, Any]", ...]] = contextvars.ContextVar(
    "shardmr_flow", default=()
)


class Concurrency:
    """How many calls of a bounded map run at once, and how many items it holds. A subclass may change both as it goes."""

    lone_bytes = float("inf")
    """While so much is held, nothing more is taken in, even if threads are idle."""
    unfinished = float("inf")
    """How many of the items held may lack their results, whose weight is not known yet."""

    def __init__(self, threads: int, ahead: int, max_bytes: float = float("inf")) -> None:
        self.threads, self.ahead, self.max_bytes = threads, ahead, max_bytes

    def observe(self, waited: float, was_full: bool, weight: int) -> None:
        """The consumer took a result of this weight, after waiting so long for it."""

    def worked(self, started: float, items: int, seconds: float, cpu_seconds: float) -> None:
        """A call has ended. Any thread may say so."""


class StopFlag(threading.Event):
    """Once it is set, `check` raises in the threads that are still at work."""

    def __init__(self, message: str = "The loop has ended.") -> None:
        super().__init__()
        self._message = message

    def check(self) -> None:
        if self.is_set():
            raise JobError(self._message)


class _BoundedMap(Generic[T, R]):
    """A feeder thread, some worker threads, and the account of what lies between them and the consumer."""

    def __init__(self, fn: Callable[[T], R], concurrency: Concurrency, weigh: Callable[[Any], int]) -> None:
        self.fn, self.concurrency, self.weigh = fn, concurrency, weigh
        self.pending: queue.SimpleQueue[tuple[int, T, int] | None] = queue.SimpleQueue()
        self.changed = threading.Condition()
        self.done: dict[int, tuple[Any, BaseException | None, int]] = {}
        self.threads: list[threading.Thread] = []
        self.fed = self.taken = self.bytes = self.workers = 0
        self.exhausted = self.stopped = False
        self.input_error: BaseException | None = None
        _maps[id(self)] = self

    def start(self, name: str, *call: Any) -> None:
        thread = threading.Thread(target=contextvars.copy_context().run, args=call, name=f"shardmr-{name}", daemon=True)
        self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]
        thread.start()

    def add_workers(self) -> None:
        while not self.stopped and self.workers < min(self.concurrency.threads, self.fed - self.taken - len(self.done)):
            self.workers += 1
            self.start("work", self.work)

    def has_room(self) -> bool:
        held, concurrency = self.fed - self.taken, self.concurrency
        return self.stopped or (
            held < concurrency.ahead
            and held - len(self.done) < concurrency.unfinished
            and self.bytes < concurrency.lone_bytes
            and (self.bytes < concurrency.max_bytes or held < min(concurrency.threads, 2))
        )

    def feed(self, items: Iterable[T]) -> None:
        iterator = None
        _serving.set((*_serving.get(), self))
        try:
            iterator = iter(items)
            for item in iterator:
                weight = self.weigh(item)
                with self.changed:
                    self.pending.put((self.fed, item, weight))
                    self.fed += 1
                    self.bytes += weight
                    self.add_workers()
                    self.changed.wait_for(self.has_room)
                if self.stopped:
                    break
        except BaseException as error:
            self.input_error = error
        finally:
            if isinstance(iterator, Generator):
                iterator.close()
            with self.changed:
                self.exhausted = True
                self.changed.notify_all()

    def work(self) -> None:
        _serving.set((*_serving.get(), self))
        while (entry := self.pending.get()) is not None and not self.stopped:
            number, item, weight = entry
            outcome: tuple[Any, BaseException | None, int]
            try:
                result = self.fn(item)
                outcome = (result, None, self.weigh(result))
            except BaseException as error:
                outcome = (None, error, 0)
            with self.changed:
                self.done[number] = outcome
                self.bytes += outcome[2] - weight
                self.changed.notify_all()
                if self.workers > self.concurrency.threads:
                    self.workers -= 1
                    return
            entry = item = result = outcome = None  # type: ignore[assignment]  # an idle thread holds no data

    def take(self, ordered: bool, asked: float) -> tuple[Any, BaseException | None] | None:
        """The next outcome, or None if there is none after a short wait."""

        def ready() -> bool:
            return self.taken in self.done if ordered else bool(self.done)

        with self.changed:
            self.changed.wait_for(lambda: ready() or self.finished(), _TICK)
            if not ready():
                return None
            was_full = len(self.done) >= self.concurrency.ahead
            result, error, weight = self.done.pop(self.taken if ordered else next(iter(self.done)))
            self.taken += 1
            self.bytes -= weight
            self.concurrency.observe(time.perf_counter() - asked, was_full, weight)
            self.add_workers()
            self.changed.notify_all()
            return result, error

    def finished(self) -> bool:
        return self.exhausted and self.taken == self.fed

    def stop(self, linger: float) -> None:
        with self.changed:
            self.stopped = True
            self.done.clear()
            self.changed.notify_all()
            for _ in range(self.workers):
                self.pending.put(None)
        # A thread that is inside a slow call ends when the call does.
        deadline = time.monotonic() + (0 if sys.is_finalizing() else linger)
        for thread in self.threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


def bounded_map(
    fn: Callable[[T], R],
    items: Iterable[T],
    concurrency: Concurrency,
    *,
    ordered: bool = True,
    weigh: Callable[[Any], int] = lambda _: 0,
    check: Callable[[], None] = lambda: None,
    linger: float = 2 * _TICK,
) -> Generator[R, None, None]:
    """Yield `fn(item)` for each item, computed on threads.

    At most `concurrency.ahead` items, and about `concurrency.max_bytes` by `weigh`, lie between the input and the
    consumer. The input is read on a thread of its own, so a slow input never holds back a finished result; its error
    arrives after the results before it. `check` is called while waiting, and may raise. Closing the generator ends the
    threads, and waits `linger` seconds for them at most.
    """
    state = _BoundedMap(fn, concurrency, weigh)
    with state.changed:
        state.start("feed", state.feed, items)
    try:
        asked = time.perf_counter()
        while not state.finished():
            outcome = state.take(ordered, asked)
            if state.stopped:
                break
            if outcome is None:
                check()
            elif outcome[1] is not None:
                raise outcome[1]
            else:
                yield outcome[0]
                asked = time.perf_counter()
        if state.stopped:  # by `_at_exit`, which must not look like the end of the input
            raise SystemExit
        if state.input_error is not None:
            raise state.input_error
    finally:
        state.stop(linger)


@atexit.register
def _at_exit() -> None:
    """A thread that is inside PyTorch or Arrow when Python shuts down aborts the process, so calls get some time to end."""
    if "torch" not in sys.modules and "pyarrow" not in sys.modules:
        return
    gc.set_threshold(0)  # any thread could otherwise start a collection, and be freeing a tensor at that moment
    states = [state for ref in _maps.valuerefs() if (state := ref()) and any(each.is_alive() for each in state.threads)]
    deadline = time.monotonic() + _EXIT_SECONDS
    for state in states:
        state.stop(0)
    for state in states:
        state.stop(deadline - time.monotonic())
    for background in [found for ref in _backgrounds.valuerefs() if (found := ref())]:
        background.close(deadline - time.monotonic())


def is_abandoned() -> bool:
    """Whether this thread works for a bounded map whose consumer has left."""
    return any(state.stopped for state in _serving.get())


def read_ahead(items: Iterable[T], ahead: int, check: Callable[[], None] = lambda: None) -> Generator[T, None, None]:
    """Yield the items, while a thread fetches up to `ahead` more."""
    return bounded_map(lambda item: item, items, Concurrency(1, ahead), check=check)


@contextmanager
def repeating(fn: Callable[[], None] | None, seconds: float) -> Iterator[None]:
    """Call `fn` on a thread every so many seconds, for the length of the block."""
    stop = threading.Event()

    def repeat() -> None:
        while fn and not stop.wait(seconds):
            fn()

    thread = threading.Thread(target=repeat, name="shardmr-repeat", daemon=True)
    if fn:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        if fn and thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(_JOIN_SECONDS)


def map_io(fn: Callable[[T], R], items: Iterable[T], threads: int = _IO_THREADS) -> list[R]:
    """`[fn(item) for item in items]`, with the waits for storage overlapped."""
    pending = deque(items)
    if len(pending) < 2 or threads < 2:
        return [fn(item) for item in pending]
    with closing(bounded_map(fn, pending, Concurrency(threads, 4 * threads))) as results:
        return list(results)


def own_threads() -> int | None:
    """How many threads a library may use here. Worker processes, ours and Dask's, say so in the environment."""
    count = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(count), 1) if count.isdecimal() else None


class Background:
    """Runs calls on up to so many threads. Unlike an executor's, they never keep the process from ending."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.reset()

    def reset(self) -> None:
        """Forget its threads, as a forked process must."""
        self._changed, self._calls = threading.Condition(), deque[tuple[Callable[[], Any], Future[Any]]]()
        self._threads, self._idle, self._is_closed = 0, 0, False

    @property
    def is_short_of_work(self) -> bool:
        return len(self._calls) + self._threads - self._idle < self.most

    def __enter__(self) -> "Background":
        _backgrounds[id(self)] = self
        return self

    def __exit__(self, *_: object) -> None:
        self.close(0)

    def close(self, linger: float) -> None:
        """Start no more calls, and give those under way so many seconds to end."""
        with self._changed:
            self._is_closed = True
            self._calls.clear()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._threads, linger)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._is_closed:
                return future
            self._calls.append((call, future))
            self._changed.notify()
            if is_needed := self._idle < len(self._calls) and self._threads < self.most:
                self._threads += 1
        if is_needed:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=[self._work], name="shardmr-background", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._calls or self._is_closed, _IDLE_SECONDS)
                self._idle -= 1
                if not self._calls:
                    self._threads -= 1
                    if self._is_closed:
                        self._changed.notify_all()
                    return
                call, future = self._calls.popleft()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del call, future


def awaited(future: Future[T], check: Callable[[], None]) -> T:
    while not (future.done() or wait([future], _TICK).done):
        check()
    return future.result()
