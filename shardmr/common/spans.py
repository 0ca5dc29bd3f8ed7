"""Records when each step runs, for `shardmr.profile`. While no profile is open, only `recording` is called."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple

_GROUP_SECONDS = 0.001
_GROUP_ITEMS = 256
_SENT_SPANS = 4000


class Where(NamedTuple):
    shard: str = ""
    epoch: int = 0
    runner: str = "loop"
    """What ran the step, which decides the setting that speeds it up: "loop", "window", "job" or "loader"."""


class Span(NamedTuple):
    """A step at work, in seconds since 1970. Quick calls share a span, in which they were `busy` for a part."""

    step: str
    start: float
    end: float
    busy: float
    items: int
    shard: str
    epoch: int
    runner: str
    process: str
    thread: int


open_profiles: list[list[Span]] = []
_borrowed: ContextVar[list[Span] | None] = ContextVar("shardmr_spans", default=None)


def recording() -> bool:
    return bool(open_profiles) or _borrowed.get() is not None


def record(step: str, start: float, end: float, where: Where, items: int = 1) -> None:
    adopt([Span(step, start, end, end - start, items, *where, f"{_HOST}:{os.getpid()}", threading.get_native_id())])


def adopt(spans: Iterable[Span]) -> None:
    borrowed = _borrowed.get()
    for kept in open_profiles if borrowed is None else [borrowed]:
        kept.extend(spans)


@contextmanager
def collecting(is_wanted: bool) -> Iterator[list[Span]]:
    """Gather this thread's spans, and those of the threads that it starts, for a profile in another process."""
    spans: list[Span] = []
    token = _borrowed.set(spans if is_wanted else None)
    try:
        yield spans
    finally:
        _borrowed.reset(token)
        spans[:] = thinned(spans, _SENT_SPANS)


@contextmanager
def timing(step: str, where: Where, items: int = 1) -> Iterator[None]:
    start = time.time()
    try:
        yield
    finally:
        if recording():
            record(step, start, time.time(), where, items)


def group_size(size: int, seconds: float) -> int:
    """How many items to time together next, after `size` took this long. Quick ones cost too much to time singly."""
    return max(min(int(size * _GROUP_SECONDS / (seconds + 1e-7)), 2 * size, _GROUP_ITEMS), 1)


def timed(
    items: Iterable[Any], where: Where, step: str, *, first: str | None = None, between: str | None = None
) -> Generator[Any, None, None]:
    """The items. Getting them counts as `step`, or as `first` for the first, and using them as `between`."""
    iterator, size, name = iter(items), 1, first or step
    try:
        while True:
            start, error = time.time(), None
            group: list[Any] = []
            try:
                group.extend(islice(iterator, size))
            except Exception as caught:
                error = caught
            got = time.time()
            record(name, start, got, where, len(group))
            try:
                yield from group
            finally:
                if between and group:
                    record(between, got, time.time(), where, len(group))
            if error:
                raise error
            if len(group) < size:
                return
            size, name = group_size(size, time.time() - start), step
    finally:
        if isinstance(iterator, Generator):
            iterator.close()


def thinned(spans: list[Span], most: int) -> list[Span]:
    """About `most` spans with the same totals, made by joining neighbours of one step, shard and thread."""
    if len(spans) <= most:
        return spans
    lanes: defaultdict[object, list[Span]] = defaultdict(list)
    for span in spans:
        lanes[span.step, span.shard, span.epoch, span.process, span.thread].append(span)
    size = -(-len(spans) // most)
    groups = (lane[at : at + size] for lane in lanes.values() for at in range(0, len(lane), size))
    return [
        group[0]._replace(end=group[-1].end, busy=sum(s.busy for s in group), items=sum(s.items for s in group))
        for group in groups
    ]


_HOST = os.uname().nodename
