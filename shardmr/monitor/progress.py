"""A job's progress on stderr: a bar on a terminal, and a plain line now and then elsewhere."""

import shutil
import sys
import threading
import time
from collections import deque

_BAR_SECONDS, _LINE_SECONDS = 0.1, 5.0
_RATE_SECONDS = 20.0
_BAR_WIDTH = 24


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


class Progress:
    """Counts work as tasks report and finish. `weights` gives each task's amount of work, in any unit."""

    def __init__(
        self, weights: list[int], done: int = 0, *, shown: bool = True, noun: str = "shards", title: str = ""
    ) -> None:
        self.done, self.total = done, done + len(weights)
        self.failed = 0
        self._weights = weights if all(weights) else [1] * len(weights)
        self._work, self._work_done, self._samples = sum(self._weights), 0, 0
        self._running: dict[int, tuple[int, float]] = {}
        self._finished: set[int] = set()
        self._shown, self._noun, self._title = shown, noun, f"{title}: " if title else ""
        self._is_terminal = shown and sys.stderr.isatty()
        self._drawn = time.monotonic()
        self._history = deque([(self._drawn, 0, 0.0)])
        self._lock = threading.Lock()

    @property
    def in_progress(self) -> int:
        return sum(samples for samples, _ in list(self._running.values()))

    @property
    def samples(self) -> int:
        return self._samples + self.in_progress

    def left(self) -> float | None:
        """The seconds to go, at the recent rate."""
        return self._rates()[1]

    def say(self, message: str) -> None:
        if self._shown:
            print("\r\x1b[K" * self._is_terminal + message, file=sys.stderr, flush=True)

    def report(self, task: int, samples: int, share: float) -> None:
        with self._lock:
            if task not in self._finished:  # reports travel apart from results, and can come later
                self._running[task] = (samples, share)

    def finish(self, task: int, samples: int = 0, failed: int = 0) -> None:
        with self._lock:
            self._running.pop(task, None)
            self._finished.add(task)
            self._work_done += self._weights[task]
            self._samples += samples
            self.failed += failed
            self.done += 1

    def draw(self) -> None:
        if self._shown and time.monotonic() - self._drawn >= (_BAR_SECONDS if self._is_terminal else _LINE_SECONDS):
            self._print(last=False)

    def close(self) -> None:
        if self._shown and self._weights:
            self._print(last=True)

    def _rates(self) -> tuple[float, float | None, float]:
        """Samples a second, seconds left, and the work done."""
        with self._lock:
            now, samples = time.monotonic(), self.samples
            work = self._work_done + sum(self._weights[task] * share for task, (_, share) in self._running.items())
            first = self._history[0]
            self._history.append((now, samples, work))
            while len(self._history) > 2 and now - self._history[1][0] > _RATE_SECONDS:
                self._history.popleft()
        seconds = max(now - first[0], 1e-6)
        left = (self._work - work) * seconds / (work - first[2]) if work > first[2] else None
        return (samples - first[1]) / seconds, left, work

    def _print(self, last: bool) -> None:
        self._drawn = time.monotonic()
        rate, left, work = self._rates()
        parts = [f"{self.done:,}/{self.total:,} {self._noun}"]
        if self._noun == "shards":
            parts += [counted(self.samples, "sample"), f"{rate:,.0f} samples/s"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if left is not None and (not last or self.done == self.total):
            parts.append(f"{duration(left)} left")
        line = self._title + ", ".join(parts)
        if self._is_terminal:
            filled = round(_BAR_WIDTH * work / self._work)
            line = f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)} {line}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="\n" if last else "", file=sys.stderr, flush=True)
        else:
            print(f"shardmr: {line}", file=sys.stderr, flush=True)
