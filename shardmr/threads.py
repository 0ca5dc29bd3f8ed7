"""The one way that shardmr overlaps work: a bounded map on threads."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_IO_THREADS = 16
_TICK = 0.1


class _Flow(Generic[T, R]):
    """A feeder thread, some worker threads, and the account of what lies between them and the consumer."""

    def __init__(self, fn: Callable[[T], R], ahead: int, max_bytes: float, weigh: Callable[[Any], int]) -> None:
        self.fn, self.ahead, self.max_bytes, self.weigh = fn, ahead, max_bytes, weigh
        self.todo: queue.SimpleQueue[tuple[int, T, int] | None] = queue.SimpleQueue()
        self.changed = threading.Condition()
        self.done: dict[int, tuple[Any, BaseException | None, int]] = {}
        self.fed = self.taken = self.bytes = 0
        self.exhausted = self.stopped = False
        self.input_error: BaseException | None = None

    def feed(self, items: Iterable[T], threads: int) -> None:
        def has_room() -> bool:
            held = self.fed - self.taken
            return self.stopped or (held < self.ahead and (self.bytes < self.max_bytes or held < min(threads, 2)))

        iterator = None
        try:
            iterator = iter(items)
            for item in iterator:
                weight = self.weigh(item)
                with self.changed:
                    self.todo.put((self.fed, item, weight))
                    self.fed += 1
                    self.bytes += weight
                    self.changed.wait_for(has_room)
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
        while (entry := self.todo.get()) is not None and not self.stopped:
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
            entry = item = result = outcome = None  # type: ignore[assignment]  # an idle thread holds no data

    def take(self, ordered: bool) -> tuple[Any, BaseException | None] | None:
        """The next outcome, or None if there is none after a short wait."""

        def ready() -> bool:
            return self.taken in self.done if ordered else bool(self.done)

        with self.changed:
            self.changed.wait_for(lambda: ready() or self.finished(), _TICK)
            if not ready():
                return None
            result, error, weight = self.done.pop(self.taken if ordered else next(iter(self.done)))
            self.taken += 1
            self.bytes -= weight
            self.changed.notify_all()
            return result, error

    def finished(self) -> bool:
        return self.exhausted and self.taken == self.fed


def bounded_map(
    fn: Callable[[T], R],
    items: Iterable[T],
    *,
    threads: int,
    ahead: int,
    ordered: bool = True,
    max_bytes: float = float("inf"),
    weigh: Callable[[Any], int] = lambda _: 0,
    check: Callable[[], None] = lambda: None,
) -> Generator[R, None, None]:
    """Yield `fn(item)` for each item, computed on threads.

    At most `ahead` items, and about `max_bytes` by `weigh`, lie between the input and the consumer. The input is read
    on a thread of its own, so a slow input never holds back a finished result; its error arrives after the results
    before it. `check` is called while waiting, and may raise. Closing the generator ends the threads.
    """
    flow = _Flow(fn, ahead, max_bytes, weigh)
    crew = [threading.Thread(target=flow.feed, args=(items, threads), name="shardmr-feed", daemon=True)]
    crew += [threading.Thread(target=flow.work, name="shardmr-work", daemon=True) for _ in range(threads)]
    for thread in crew:
        thread.start()
    try:
        while not flow.finished():
            outcome = flow.take(ordered)
            if outcome is None:
                check()
            elif outcome[1] is not None:
                raise outcome[1]
            else:
                yield outcome[0]
        if flow.input_error is not None:
            raise flow.input_error
    finally:
        with flow.changed:
            flow.stopped = True
            flow.done.clear()
            flow.changed.notify_all()
        for _ in range(threads):
            flow.todo.put(None)
        # A thread that is inside a slow call ends when the call does; nobody waits for that.
        if crew[0] is not threading.current_thread():
            crew[0].join(2 * _TICK)


def read_ahead(items: Iterable[T], ahead: int, check: Callable[[], None] = lambda: None) -> Generator[T, None, None]:
    """Yield the items, while a thread fetches up to `ahead` more."""
    return bounded_map(lambda item: item, items, threads=1, ahead=ahead, check=check)


def map_io(fn: Callable[[T], R], items: Iterable[T], threads: int = _IO_THREADS) -> list[R]:
    """`[fn(item) for item in items]`, with the waits for storage overlapped."""
    pending = deque(items)
    if len(pending) < 2 or threads < 2:
        return [fn(item) for item in pending]
    with closing(bounded_map(fn, pending, threads=min(threads, len(pending)), ahead=4 * threads)) as results:
        return list(results)
