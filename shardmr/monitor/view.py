"""What the dashboard shows of a job, as plain data of bounded size. page.html draws it."""

import heapq
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardmr.storage.commits import Commit, Ledger

_WAITING, _DONE, _REUSED, _WITH_FAILURES, _RUNNING = b"wdufr"
_CELLS = 2000
_POINTS = 240
_FAILURES, _STRAGGLERS = 50, 8
_RATE_SECONDS = 10.0
_STRAGGLING = 2.0  # times the usual shard's time
Running = tuple[int, float, str]
"""A task's number, how long it has run, and its worker."""


class JobView:
    """Tasks are numbered in the order of work, after the `reused` shards."""

    def __init__(
        self, identity: Mapping[str, Any], names: Sequence[str], reused: Sequence[tuple[str, Commit]] = ()
    ) -> None:
        self.identity, self._names, self._reused = dict(identity), names, len(reused)
        self._states = bytearray(_WITH_FAILURES if commit.ledger.failed else _REUSED for _, commit in reused)
        self._states += bytes([_WAITING]) * len(names)
        self.ledger = Ledger.total(commit.ledger for _, commit in reused)
        self.seconds: dict[str, float] = {}
        self.ranks: list[dict[str, Any]] = []
        self._failures: list[list[str]] = []
        for name, commit in reused:
            self._note_failures(name, commit)
        self._started, self._bytes, self._done = time.time(), 0, len(reused)
        self._recent: deque[float] = deque(maxlen=500)
        self._slowest: list[tuple[float, str]] = []
        self._history = [(0.0, 0, 0)]
        self._lock = threading.Lock()

    def finish(self, number: int, commit: Commit | None = None) -> None:
        with self._lock:
            self._done += 1
            self._states[self._reused + number] = _WITH_FAILURES if commit and commit.ledger.failed else _DONE
            if commit:
                self.ledger, self._bytes = Ledger.total([self.ledger, commit.ledger]), self._bytes + commit.size
                self._recent.append(commit.seconds)
                self._note_failures(self._names[number], commit)
                push = heapq.heappush if len(self._slowest) < _STRAGGLERS else heapq.heappushpop
                push(self._slowest, (commit.seconds, self._names[number]))

    def snapshot(
        self, state: str, samples: int, left: float | None, running: Iterable[Running] = (), error: str | None = None
    ) -> dict[str, Any]:
        """`samples` counts this run's, in open shards too, and `left` is the seconds to go."""
        with self._lock:
            now = time.time() - self._started
            states, tasks = (
                self._states.copy(),
                [task for task in running if self._states[self._reused + task[0]] == _WAITING],
            )
            for number, _, _ in tasks:
                states[self._reused + number] = _RUNNING
            if now - self._history[-1][0] >= max(now / _POINTS, 0.4) or state != "running":
                self._history.append((round(now, 2), max(samples, self._history[-1][1]), self._bytes))
            if len(self._history) > _POINTS:
                del self._history[1:-1:2]
            then = next((point for point in self._history if now - point[0] <= _RATE_SECONDS), self._history[-1])
            then = min(then, self._history[-2]) if state == "running" and len(self._history) > 1 else self._history[0]
            usual = statistics.median(self._recent or [seconds for _, seconds, _ in tasks] or [0])
            slow = [(seconds, self._names[n], worker) for n, seconds, worker in tasks] + [
                (*done, "") for done in self._slowest
            ]
            size = max(-(-len(states) // _CELLS), 1)
            return {
                **self.identity, "state": state, "error": error, "started": self._started, "seconds": now, "left": left,
                "shards": len(states), "shards_done": self._done, "shards_running": len(tasks), "per_cell": size,
                "cells": "".join(_cell(states[at : at + size]) for at in range(0, len(states), size)),
                "ledger": self.ledger.to_json(), "bytes": self._bytes, "history": list(self._history),
                "samples_per_second": max(samples - then[1], 0) / (now - then[0] + 1e-9),
                "bytes_per_second": (self._bytes - then[2]) / (now - then[0] + 1e-9),
                "stages": dict(self.seconds), "failures": list(self._failures),
                "ranks": sorted(self.ranks, key=lambda rank: rank["rank"]), "usual": usual,
                "stragglers": heapq.nlargest(_STRAGGLERS, (entry for entry in slow if entry[0] > _STRAGGLING * usual + 1)),
            }  # fmt: skip

    def _note_failures(self, name: str, commit: Commit) -> None:
        if commit.failures:
            self._failures += [[name, *failure] for failure in commit.failures][: _FAILURES - len(self._failures)]


def _cell(states: bytearray) -> str:
    """Of several shards in one cell, the state that matters most. Partly done counts as running."""
    if _WAITING in states and _WITH_FAILURES not in states:
        return "w" if states.count(_WAITING) == len(states) else "r"
    return chr(next(state for state in (_WITH_FAILURES, _RUNNING, _DONE, _REUSED) if state in states))
