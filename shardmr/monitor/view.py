"""What the dashboard shows of one piece of work, as plain data of bounded size. page.js draws it."""

import heapq
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from shardmr.monitor.progress import Listener, Progress
from shardmr.storage.commits import Ledger

_WAITING, _DONE, _REUSED, _WITH_FAILURES, _RUNNING, _FAILED = b"wdufrx"
_CELLS, _POINTS = 2000, 240
_FAILURES, _STRAGGLERS, _STAGES = 50, 8, 20
_RATE_SECONDS = 10.0
_STRAGGLING = 2.0  # times the usual shard's time
_LONE_START_SECONDS = 15.0  # allowed for a worker's start-up, if no other worker shows what that takes
_OF_EARLIER_STAGES = ("stage", "shards", "shards_done", "stage_seconds", "samples", "history")

Running = tuple[int, float, str]
"""A task's number, how long it has run, and its worker."""


class StageView(Listener):
    """One round of tasks. They are numbered in the order of work. `reused` names the rest, and says which have failures."""

    def __init__(
        self, title: str, names: Sequence[str], progress: Progress, reused: Sequence[tuple[str, bool]] = ()
    ) -> None:
        self.title, self.progress, self._names, self._reused = title, progress, names, reused
        self.seconds: dict[str, float] = {}
        """The tasks' time in reading, in the ops and in writing."""
        self.running: list[Running] = []
        self.tasks_id, self.gpus, self.bytes, self.ended = "", 0.0, 0, 0.0
        self._states = bytearray(_WITH_FAILURES if has_failures else _REUSED for _, has_failures in reused)
        self._states += bytes([_WAITING]) * len(names)
        self._started, self._history = time.time(), [(0.0, 0, 0)]
        self._recent: deque[float] = deque(maxlen=500)
        self._slowest: list[tuple[float, int]] = []
        self._firsts: dict[int, float | None] = {}  # each worker's first task, with its time once it has ended
        self._here: tuple[int, float] | None = None
        self._failed: int | None = None
        self._lock = threading.Lock()

    def start(self, task: int, is_first: bool, is_here: bool) -> None:
        if is_here:
            self._here = task, time.time()
        if is_first:
            with self._lock:
                self._firsts.setdefault(task, next((own for own, at in self._slowest if at == task), None))

    def took(self, task: int, seconds: float) -> None:
        with self._lock:
            if task in self._firsts:
                self._firsts[task] = seconds
            else:
                self._recent.append(seconds)
                push = heapq.heappush if len(self._slowest) < _STRAGGLERS else heapq.heappushpop
                push(self._slowest, (seconds, task))

    def finish(self, task: int, result: Any) -> None:
        self._states[len(self._reused) + task] = _DONE

    def fail(self, task: int) -> None:
        self._failed = task

    def mark_failures(self, task: int) -> None:
        self._states[len(self._reused) + task] = _WITH_FAILURES

    def snapshot(self, state: str) -> dict[str, Any]:
        with self._lock:
            is_running = state == "running" and not self.ended
            states, first = self._states.copy(), len(self._reused)
            here = [(own[0], (self.ended or time.time()) - own[1], "this process") for own in [self._here] if own]
            tasks = [task for task in (*self.running, *here) if states[first + task[0]] == _WAITING]
            stragglers = self._stragglers(
                tasks if is_running else [(task, seconds, "stopped") for task, seconds, _ in tasks]
            )
            tasks = tasks if is_running else []
            for number, _, _ in tasks:
                states[first + number] = _RUNNING
            if state == "failed" and self._failed is not None:
                states[first + self._failed] = _FAILED
            return {
                "stage": self.title, "tasks": self.tasks_id, "gpus": self.gpus, "stages": dict(self.seconds),
                "shards": len(states), "shards_done": len(states) - self._states.count(_WAITING),
                "shards_running": len(tasks), "left": self.progress.left() if is_running else None,
                "per_cell": self._per_cell, "names": self._cell_names,
                "cells": "".join(_cell(states[at : at + self._per_cell]) for at in range(0, len(states), self._per_cell)),
                **self._rates(is_running), "stragglers": stragglers,
            }  # fmt: skip

    @cached_property
    def _per_cell(self) -> int:
        return max(-(-len(self._states) // _CELLS), 1)

    @cached_property
    def _cell_names(self) -> list[str]:
        first, starts = len(self._reused), range(0, len(self._states), self._per_cell)
        return [self._reused[at][0] if at < first else self._names[at - first] for at in starts]

    def _rates(self, is_running: bool) -> dict[str, Any]:
        now, samples, history = (self.ended or time.time()) - self._started, self.progress.samples, self._history
        if now - history[-1][0] >= (max(now / _POINTS, 0.4) if is_running else 0.01):
            history.append((round(now, 2), max(samples, history[-1][1]), self.bytes))
        if len(history) > _POINTS:
            del history[1:-1:2]
        then = next((point for point in history[:-1] if now - point[0] <= _RATE_SECONDS), history[-2:][0])
        return {
            "stage_seconds": now, "samples": samples, "bytes": self.bytes, "history": list(history),
            "samples_per_second": max(samples - then[1], 0) / (now - then[0] + 1e-9),
            "bytes_per_second": (self.bytes - then[2]) / (now - then[0] + 1e-9),
        }  # fmt: skip

    def _stragglers(self, running: list[Running]) -> list[list[Any]]:
        """A worker's first task also imports and loads models, so it is compared with the other workers' first."""
        times = {task: (seconds, "") for seconds, task in self._slowest}
        times |= {task: (seconds, "") for task, seconds in self._firsts.items() if seconds is not None}
        times |= {task: (seconds, worker) for task, seconds, worker in running}
        usual = statistics.median(self._recent or [seconds for seconds, _ in times.values()] or [0])
        firsts = [times[task][0] for task in self._firsts if task in times]
        usual_first = (
            max(statistics.median_low(firsts), usual) if firsts[1:] else usual + _LONE_START_SECONDS / _STRAGGLING
        )
        slow = (
            [seconds, self._names[task], worker, self.title, usual if self._recent else usual_first]
            for task, (seconds, worker) in times.items()
            if seconds > _STRAGGLING * (usual_first if task in self._firsts else usual) + 1
        )
        return heapq.nlargest(_STRAGGLERS, slow)


class WorkView:
    """A job, a reduction or a training run, through all of its stages."""

    def __init__(self, **identity: Any) -> None:
        self.identity, self.started = identity, time.time()
        self.state, self.ended, self.ledger = "running", 0.0, Ledger()
        self.error: str | None = None
        self.notice: str | None = None
        self.stages: list[StageView] = []
        self.ranks: dict[tuple[str, int], dict[str, Any]] = {}
        self.to_come = 0
        """Samples that an exchange has read, and that its job has yet to write."""
        self.failures: list[list[str]] = []
        """The shard, key, op and error of the first failed samples."""
        self.failed_earlier = 0
        """How many of those are from before an exchange, so that no commit record names them."""

    def note_rank(self, report: dict[str, Any]) -> None:
        """A rank that was killed leaves its last report behind, so only a new one shows that it lives."""
        row = report.get("loader", ""), report["rank"]
        if self.ranks.get(row, {}).get("seconds") != report["seconds"]:
            self.ranks[row] = {**report, "heard": time.time()}

    def note_failures(self, shard: str, failures: Iterable[Sequence[str]]) -> None:
        self.failures += [[shard, *failure] for failure in failures][: _FAILURES - len(self.failures)]

    def snapshot(self) -> dict[str, Any]:
        """The figures of the latest stage stand at the top. Once the work has ended, the rates are its overall means."""
        state, now = self.state, time.time()
        seconds, stages = (self.ended or now) - self.started, [own.snapshot(state) for own in self.stages[-_STAGES:]]
        found = {
            **self.identity, "state": state, "error": self.error, "notice": self.notice if state == "running" else None,
            "started": self.started, "seconds": seconds, "as_of": now,
            "ranks": [speed for _, speed in sorted(self.ranks.copy().items())],
        }  # fmt: skip
        if not stages:
            return found
        found |= {
            **stages[-1], "earlier": [*map(_in_short, stages[:-1])],
            "stages": dict(sum((Counter(own["stages"]) for own in stages), Counter[str]())),
            "ledger": self.ledger.to_json(), "to_come": self.to_come,
            "failures": list(self.failures), "failed_earlier": self.failed_earlier,
            "stragglers": heapq.nlargest(_STRAGGLERS, (slow for own in stages for slow in own["stragglers"])),
        }  # fmt: skip
        if state != "running":
            found["samples_per_second"] = max(own["samples"] for own in stages) / (seconds + 1e-9)
            found["bytes_per_second"] = stages[-1]["bytes"] / (seconds + 1e-9)
        return found


def _in_short(stage: dict[str, Any]) -> dict[str, Any]:
    """An earlier stage keeps its cells only if they tell where samples failed."""
    return {
        name: stage[name] for name in (*_OF_EARLIER_STAGES, *("cells", "names", "per_cell") * ("f" in stage["cells"]))
    }


def _cell(states: bytearray) -> str:
    """Of several shards in one cell, the state that matters most. Partly done counts as running."""
    if _WAITING in states and _WITH_FAILURES not in states and _FAILED not in states:
        return "w" if states.count(_WAITING) == len(states) else "r"
    return chr(next(state for state in (_FAILED, _WITH_FAILURES, _RUNNING, _DONE, _REUSED) if state in states))
