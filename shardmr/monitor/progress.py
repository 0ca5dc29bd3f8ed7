"""A job's progress on stderr: a bar on a terminal, and a plain line now and then elsewhere."""

import functools
import logging
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardmr.common.errors import printable

_RATE_SECONDS = 20.0

_BAR_SECONDS, _LINE_SECONDS = 0.1, 5.0


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def size(count: float) -> str:
    unit = min(max(len(str(int(count))) - 1, 0) // 3, 5)
    return f"{count / 1000**unit:.1f} {'kMGTP'[unit - 1]}B" if unit else f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(line: str) -> None:
    """Tell the user what was decided: through their logging if that shows INFO, and else on stderr."""
    logger = logging.getLogger("shardmr")
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info("%s", line)
    elif logger.level <= logging.INFO:
        print(f"shardmr: {line}", file=sys.stderr)


class StatusLine:
    """A line on stderr. On a terminal tqdm redraws it in place, and elsewhere it is printed now and then."""

    def __init__(self, shown: bool) -> None:
        self.shown, self._is_terminal = shown, shown and sys.stderr.isatty()
        self._period = _BAR_SECONDS if self._is_terminal else _LINE_SECONDS if shown else float("inf")
        self._due = time.monotonic() + self._period
        self._bar: Any = None

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def say(self, message: str) -> None:
        if self.shown:
            if self._bar is not None:
                self._bar.clear()
            print(printable(message, "\n"), file=sys.stderr, flush=True)

    def draw(self, text: str, share: float | None = None, last: bool = False) -> None:
        """With a `share` of the work that is done, a terminal gets a bar before the text."""
        self._due = time.monotonic() + self._period
        if not self._is_terminal:
            return self.say(f"shardmr: {text}")
        if self._bar is None:
            from tqdm import tqdm

            form, (columns, rows) = "{desc}" if share is None else "{bar:24} {desc}", shutil.get_terminal_size()
            self._bar = tqdm(desc=text, total=1, bar_format=form, ascii="░█", ncols=columns - 1, nrows=rows)
        self._bar.n = min(share or 0, 1)
        self._bar.set_description_str(text)
        if last:
            self._bar.close()


class Listener:
    """Hears from `run_tasks` how its tasks go. Tasks are known by their numbers."""

    def tick(self) -> None:
        """Called several times a second. It may raise, to stop the tasks."""

    def start(self, task: int, is_first: bool, is_here: bool) -> None:
        """A task has begun. This is said only if it is its worker's first, or runs in this process."""

    def took(self, task: int, seconds: float) -> None:
        """A task that is about to be reported as finished has run for so long."""

    def fail(self, task: int) -> None:
        """A task has raised, which stops them all."""

    def report(self, task: int, samples: int, share: float) -> None:
        """A running task has read so many samples, which is this share of its input. Any thread may call this."""

    def finish(self, task: int, result: Any) -> None:
        """A task has ended. This may raise, too."""


class Listeners(Listener):
    """Passes each event on to several listeners, in their order."""

    def __init__(self, *listeners: Listener) -> None:
        for event in ("tick", "start", "took", "fail", "report", "finish"):
            setattr(self, event, functools.partial(self._tell, [getattr(own, event) for own in listeners]))

    @staticmethod
    def _tell(methods: list[Callable[..., None]], *values: Any) -> None:
        for method in methods:
            method(*values)


class _Report(NamedTuple):
    """What a running task last said, with the time, and the same of its first report."""

    samples: int
    share: float
    time: float
    first: tuple[int, float]


class Progress(Listener):
    """Counts and shows the work. `weights` gives each task's amount of it, in any unit.

    `counts(result)` gives a finished task's number of samples, and its number of failures.
    """

    def __init__(
        self,
        weights: Sequence[int],
        done: int = 0,
        *,
        shown: bool = True,
        noun: str = "shards",
        title: str = "",
        counts: Callable[[Any], tuple[int, int]] = lambda result: (0, 0),
    ) -> None:
        self.done, self.total = done, done + len(weights)
        self._weights = weights if all(weights) else [1] * len(weights)
        self._work, self._work_done, self._samples, self._failed = sum(self._weights), 0, 0, 0
        self._running: dict[int, _Report] = {}
        self._started = self._heard = time.monotonic()
        self._finished = bytearray(len(weights))
        self._line, self._noun, self._title, self._counts = StatusLine(shown), noun, title and f"{title}: ", counts
        self._history = deque([(time.monotonic(), 0, 0.0)])
        self._lock = threading.Lock()
        self.say = self._line.say

    @property
    def in_progress(self) -> int:
        return sum(own.samples for own in list(self._running.values()))

    @property
    def samples(self) -> int:
        return self._samples + self.in_progress

    def left(self) -> float | None:
        """The seconds to go, at the recent rate. None if that has no basis, or has already proved wrong."""
        return self._rates()[1]

    def report(self, task: int, samples: int, share: float) -> None:
        with self._lock:
            if not self._finished[task]:  # reports travel apart from results, and can come later
                now, earlier = time.monotonic(), self._running.get(task)
                self._running[task] = _Report(samples, share, now, earlier.first if earlier else (samples, now))
                self._heard = now

    def finish(self, task: int, result: Any) -> None:
        samples, failed = self._counts(result)
        with self._lock:
            self._running.pop(task, None)
            self._finished[task] = True
            self._heard = time.monotonic()
            self._work_done += self._weights[task]
            self._samples += samples
            self._failed += failed
            self.done += 1

    def tick(self) -> None:
        if self._line.is_due():
            self._draw(last=False)

    def close(self) -> None:
        if self._line.shown and self._weights:
            self._draw(last=True)

    def _rates(self) -> tuple[float, float | None, float]:
        """Samples a second, seconds left, and the work done."""
        with self._lock:
            now, samples = time.monotonic(), self.samples
            work = self._work_done + sum(self._weights[task] * own.share for task, own in self._running.items())
            tails = [self._seconds_for(task, own, now) for task, own in self._running.items()]
            first = self._history[0]
            self._history.append((now, samples, work))
            while len(self._history) > 2 and now - self._history[1][0] > _RATE_SECONDS:
                self._history.popleft()
        seconds = max(now - first[0], 1e-6)
        overall = (
            (self._work - work) * seconds / (work - first[2]) if work > first[2] else None if work < self._work else 0
        )
        left = None if overall is None else max([overall, *tails])
        overdue = max([now - self._heard, *(-tail for tail in tails)])
        return (samples - first[1]) / seconds, None if left is None or overdue > left + 1 else left, work

    def _seconds_for(self, task: int, report: _Report, now: float) -> float:
        """Until a task ends, at its own rate. Below zero, it should have ended so long ago.

        A small shard is read all at once, so its number of samples is also estimated from the finished ones.
        """
        usual = self._weights[task] * self._samples / self._work_done if self._work_done else 0
        total = max(report.samples / report.share if report.share else 0, usual)
        if not (done := report.samples - report.first[0]):
            return report.time - now
        return (
            report.time + (total - report.samples) * (report.time - report.first[1]) / done - now
            if total > report.samples
            else report.first[1] - now
        )

    def _draw(self, last: bool) -> None:
        rate, left, work = self._rates()
        rate = self.samples / max(time.monotonic() - self._started, 1e-6) if last else rate
        parts = [f"{self.done:,}/{self.total:,} {self._noun}"]
        if self._noun == "shards":
            parts += [counted(self.samples, "sample"), f"{rate:,.0f} samples/s"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        if left is not None and not last:
            parts.append(f"{duration(left)} left")
        self._line.draw(self._title + ", ".join(parts), work / self._work, last)
