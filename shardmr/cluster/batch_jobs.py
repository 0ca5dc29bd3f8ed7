"""Keeps a dask-jobqueue cluster's batch jobs coming.

Dask takes a batch job with several workers to be there for ever, and never hears of one that ends before they join.
"""

import logging
import shutil
import subprocess
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

_TICK_SECONDS, _ASK_SECONDS = 1.0, 10.0
_MOST_FAILURES = 3
_KEEPERS: "weakref.WeakKeyDictionary[Any, Keeper]" = weakref.WeakKeyDictionary()
_STARTING = threading.Lock()


@dataclass
class _Seen:
    id: str
    """Not the job itself: Dask fails as it closes if an ended one is still referred to."""
    has_joined: bool = False
    at: float = field(default_factory=time.monotonic)


class Keeper:
    def __init__(self, cluster: Any) -> None:
        self.is_queueing = False
        """Whether Slurm has a batch job whose workers are yet to join."""
        self._cluster, self._seen = weakref.ref(cluster), dict[str, _Seen]()
        self._failed, self._asked = list[str](), time.monotonic()
        threading.Thread(target=self._watch, name="batch-jobs", daemon=True).start()

    @classmethod
    def of(cls, cluster: Any) -> "Keeper | None":
        """None for any other kind of cluster."""
        if not hasattr(cluster, "job_cls") or cluster.asynchronous:
            return None
        with _STARTING:
            return _KEEPERS.get(cluster) or _KEEPERS.setdefault(cluster, cls(cluster))

    @property
    def why_hopeless(self) -> str | None:
        if len(self._failed) < _MOST_FAILURES or self.is_queueing:
            return None
        return (
            f"The cluster's batch jobs end before their workers join it, as {', '.join(self._failed[-_MOST_FAILURES:])} did. "
            "Look at their logs, correct the cluster's options, and run again."
        )

    def _watch(self) -> None:
        while (cluster := self._cluster()) and cluster.status.name not in ("closing", "closed"):
            try:
                if ended := self._ended(cluster):
                    cluster.sync(_replace, cluster, ended)
            except Exception as error:
                logging.getLogger("shardmr").debug("Could not look after the batch jobs: %r", error)
            del cluster
            time.sleep(_TICK_SECONDS)

    def _ended(self, cluster: Any) -> list[str]:
        """The names of the batch jobs to submit again."""
        import dask

        patience = dask.utils.parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        present, now = {str(own["name"]) for own in list(cluster.scheduler_info["workers"].values())}, time.monotonic()
        specs, ids = dict(cluster.worker_spec), {name: str(job.job_id) for name, job in list(cluster.workers.items())}
        self._seen = {
            name: own for name, own in self._seen.items() if name in specs and ids.get(name, own.id) == own.id
        }
        for name in ids.keys() & specs.keys():
            seen = self._seen.setdefault(name, _Seen(ids[name]))
            if any(f"{name}{suffix}" in present for suffix in specs[name].get("group", [""])):
                seen.has_joined, seen.at, self._failed = True, now, []
        ended = [name for name, own in self._seen.items() if own.has_joined and now - own.at > patience]
        if now - self._asked > _ASK_SECONDS and cluster.job_cls.submit_command == "sbatch":
            waiting = {own.id: name for name, own in self._seen.items() if not own.has_joined}
            queued, self._asked = _in_slurms_queue() if waiting else set(), now
            if queued is not None:
                self._failed += [id for id in waiting if id not in queued and id not in self._failed]
                self.is_queueing = not queued.isdisjoint(waiting)
                ended += [
                    name for id, name in waiting.items() if id not in queued and len(self._failed) < _MOST_FAILURES
                ]
        self._seen = {name: own for name, own in self._seen.items() if name not in ended}
        return ended


async def _replace(cluster: Any, names: list[str]) -> None:
    for job in filter(None, [cluster.workers.pop(name, None) for name in names]):
        await job.close()
    await cluster  # which submits whatever it has a spec for and lacks


def _in_slurms_queue() -> set[str] | None:
    with suppress(OSError, subprocess.SubprocessError):
        if shutil.which("squeue"):
            return set(
                subprocess.check_output(
                    ["squeue", "--me", "-h", "-o", "%i"], text=True, timeout=30, stderr=subprocess.DEVNULL
                ).split()
            )
    return None
