"""`AUTOTUNE`: choose a step's parallelism and buffer depth from how long its consumer waits."""

import logging
import threading
import time

from shardmr.common.threads import Concurrency
from shardmr.ops.base import AUTOTUNE, Parallel
from shardmr.processes.spawn import cpu_count

_MOST_AHEAD = 4096
_PERIOD_SECONDS = 0.01
_WAIT_SHARE = 0.02  # a consumer that waits less than this is content
_MOST_GROWTH = 8
_LEAST_GAIN = 1.15
_HOLD_SECONDS = 2.0
_MOST_THREADS = 256
_MOST_CHILDREN_A_CORE = 8
_AHEAD_A_CALL = 64
_WAITING_BYTES = 128 * 2**20
logger = logging.getLogger("shardmr")


def concurrency_of(name: str, parallel: Parallel, budget: float) -> Concurrency:
    """For a map with `num_parallel_calls`. A tuned one holds about `budget` bytes."""
    if parallel.calls == AUTOTUNE:
        cores = cpu_count()
        first, most = (cores, _MOST_CHILDREN_A_CORE * cores) if parallel.processes else (1, _MOST_THREADS)
        return TunedCalls(name, first, most, budget)
    if not parallel.has_stragglers:
        return Concurrency(parallel.calls, 3 * parallel.calls + 1)
    concurrency = Concurrency(parallel.calls, _AHEAD_A_CALL * parallel.calls, _WAITING_BYTES)
    concurrency.unfinished = parallel.calls + 1
    return concurrency


class TunedDepth(Concurrency):
    """Doubles a buffer that has been full and then runs dry. A deeper one is no help if the producer is just slow."""

    def __init__(self, budget: float) -> None:
        super().__init__(1, 2, budget)
        self._has_filled = False

    def observe(self, waited: float, was_full: bool, weight: int) -> None:
        self._has_filled |= was_full
        if self._has_filled and waited > 5e-4 and self.ahead < _MOST_AHEAD:
            self.ahead, self._has_filled = 2 * self.ahead, False
            logger.debug("AUTOTUNE: prefetch holds up to %d", self.ahead)


class TunedCalls(Concurrency):
    """Runs more calls at once while the consumer waits and cores are free, and goes back if that did not pay."""

    def __init__(self, name: str, first: int, most: int, budget: float) -> None:
        super().__init__(first, 2 * first, budget)
        self._name, self._most, self._cores = name, most, cpu_count()
        self._lock = threading.Lock()
        self._weight = 0.0
        self._trial: tuple[int, float] | None = None  # the calls and the rate before the last growth
        self._hold, self._held_until = _HOLD_SECONDS, 0.0
        self._changed = time.perf_counter()
        self._restart()

    def worked(self, started: float, items: int, seconds: float, cpu_seconds: float) -> None:
        with self._lock:
            self._busy += seconds
            if started >= self._changed:  # earlier calls ran in less of a crowd
                self._calls.append((items, seconds, cpu_seconds))

    def observe(self, waited: float, was_full: bool, weight: int) -> None:
        self._waited += waited
        self._weight = max(weight, 0.9 * self._weight)
        now = time.perf_counter()
        if now - self._since > _PERIOD_SECONDS and len(self._calls) >= min(self.threads, 8):
            with self._lock:
                self._decide(now)
                self._restart()
        # Calls under way count too, since each will bring a result of about this weight.
        self.ahead = int(min(3 * self.threads + 1, max(self.max_bytes // (self._weight + 1), 1)))

    def _decide(self, now: float) -> None:
        items, seconds, cpu_seconds = (sum(column) + 1e-9 for column in zip(*self._calls, strict=True))
        rate, period = self.threads * items / seconds, now - self._since
        trial, self._trial = self._trial, None
        if trial and rate < _LEAST_GAIN * trial[1]:
            self._held_until, self._hold = now + self._hold, 2 * self._hold
            return self._change(trial[0], now)
        room = min(self._cores * seconds / (self.threads * cpu_seconds), _MOST_GROWTH)
        is_needed = self._waited > _WAIT_SHARE * period and self._busy > 0.25 * self.threads * period
        more = min(round(self.threads * room), self._most)
        if is_needed and now > self._held_until and room > 1.3 and self.threads < min(more, self.ahead):
            self._trial = self.threads, rate
            self._change(more, now)

    def _change(self, threads: int, now: float) -> None:
        self.threads, self._changed = threads, now
        logger.debug("AUTOTUNE: %s runs %d calls at once", self._name, threads)

    def _restart(self) -> None:
        self._since, self._waited, self._busy = time.perf_counter(), 0.0, 0.0
        self._calls: list[tuple[int, float, float]] = []
