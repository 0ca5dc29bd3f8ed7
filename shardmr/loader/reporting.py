"""Tells the dashboard how a loader is doing: through `train`, through the jobs that it follows, or else directly."""

import atexit
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardmr.cluster.connect import default_client, is_running_apart
from shardmr.cluster.session import is_on_worker
from shardmr.common.errors import ShardmrError
from shardmr.common.threads import repeating
from shardmr.monitor import rank_speed
from shardmr.storage.commits import short_hash
from shardmr.storage.job_files import JobFiles

_SECONDS, _RECENT_REPORTS = 1.0, 30
_IDLE_SECONDS, _EXIT_SECONDS = 2.0, 3.0
_NAMES_OF_A_LAUNCH = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "MASTER_ADDR", "MASTER_PORT")

Report = dict[str, Any]


_holders: weakref.WeakValueDictionary[tuple[str, int, int], Any] = weakref.WeakValueDictionary()


def number_among(name: str, rank: int, feed: Any) -> int:
    """Tells apart loaders that are alike. One that is made anew for each epoch gets its forerunner's row."""
    return next(number for number in itertools.count() if _holders.setdefault((name, rank, number), feed) is feed)


@contextmanager
def reporting(
    kind: str,
    name: str,
    number: int,
    world_size: int,
    client: Any,
    jobs: Iterable[JobFiles],
    measure: Callable[[], Report],
) -> Iterator[None]:
    """Pass on `measure()` each second, and at the end. Its `steps`, `waited` and `seconds` count from the loader's start.

    `name` is the same on all the ranks of one loader, and so is its `number` among those of that name.
    `client` is one that the loader was given.
    """
    following, listeners = set(jobs), list(rank_speed.listeners)
    if not listeners and _has_dashboard(client := client or default_client()):
        launch = (
            [os.environ.get(own) for own in _NAMES_OF_A_LAUNCH]
            if world_size > 1
            else [os.uname().nodename, os.getpid()]
        )
        card = {"id": short_hash(name, number, world_size, launch)[:12], "name": kind, "pipeline": name}
        listeners.append(lambda report: _sender.send(client, card, report))
    if not (following or listeners):
        yield
        return
    recent = deque([measure()], _RECENT_REPORTS)

    def rates(now: Report, since: Report) -> Report:
        steps, waited, seconds = (now[own] - since.get(own, 0) for own in ("steps", "waited", "seconds"))
        return {
            "steps_per_second": steps / max(seconds, 1e-9),
            "wait_share": min(max(waited / max(seconds, 1e-9), 0), 1),
        }

    def tell(has_ended: bool = False) -> None:
        now = measure()
        report = {
            **now, **rates(now, {} if has_ended else recent[0]), "overall": rates(now, {}), "host": os.uname().nodename,
            "state": "ended" if has_ended else "running", "loader": short_hash(name, number)[:8], "pipeline": name[:300],
        }  # fmt: skip
        recent.append(now)
        for listener in listeners:
            listener(report)
        following.difference_update([job for job in list(following) if not rank_speed.send(job, report)])

    try:
        with repeating(tell, _SECONDS):
            yield
    finally:
        tell(has_ended=True)


def _has_dashboard(client: Any) -> bool:
    try:
        return is_running_apart(client) and not is_on_worker()
    except ShardmrError:  # a bad cluster file is no reason to stop training
        return False


class _Sender:
    """Sends to schedulers on a thread, so that training never waits for one. Only a rank's latest report is kept."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._unsent: dict[tuple[str, int], tuple[Any, Report, Report]] = {}
        self._thread: threading.Thread | None = None
        self._is_exiting = False
        atexit.register(self._at_exit)

    def send(self, client: Any, card: Report, report: Report) -> None:
        with self._changed:
            self._unsent[card["id"], report["rank"]] = client, card, report
            self._changed.notify()
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._serve, name="shardmr-reports", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        from shardmr.cluster.scheduler_client import scheduler_client

        entry = self._take()
        while entry:
            client = entry[0]
            with suppress(ShardmrError, OSError), scheduler_client(client, timeout=0) as scheduler:
                while entry and entry[0] == client:
                    scheduler.ask("rank", 5, card=entry[1], report=entry[2])
                    entry = self._take()
                continue
            time.sleep(0 if self._is_exiting else _IDLE_SECONDS)
            entry = entry and self._take()

    def _take(self) -> tuple[Any, Report, Report] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._is_exiting, _IDLE_SECONDS)
            if self._unsent:
                return self._unsent.pop(next(iter(self._unsent)))
            self._thread = None
            return None

    def _at_exit(self) -> None:
        with self._changed:
            self._is_exiting, thread = True, self._thread
            self._changed.notify()
        if thread and thread.is_alive():
            thread.join(_EXIT_SECONDS)


_sender = _Sender()
