"""Each training rank's speed. A loader reports it to `train`, and through their folders to the jobs that it follows."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from shardmr.errors import ShardmrError
from shardmr.storage.commits import load_json
from shardmr.storage.job_files import JobFiles, io_threads
from shardmr.threads import map_io, repeating

_SECONDS = 1.0
listeners: list[Callable[[dict[str, Any]], None]] = []


def reporting_speed(jobs: Iterable[JobFiles], measure: Callable[[], tuple[int, int, int, float]]) -> Any:
    """A context in which a thread passes on `measure()`: the rank, the epoch, the step, and the seconds waited."""
    running = set(jobs)
    last = [time.perf_counter(), *measure()[2:]]

    def speed() -> None:
        rank, epoch, step, waited = measure()
        seconds = time.perf_counter() - last[0]
        news = {"rank": rank, "host": os.uname().nodename, "epoch": epoch, "step": step}
        rates = {"steps_per_second": (step - last[1]) / seconds, "wait_share": min((waited - last[2]) / seconds, 1)}
        last[:] = last[0] + seconds, step, waited
        for listener in listeners:
            listener({**news, **rates})
        for job in list(running):
            running.remove(job)
            with suppress(ShardmrError):  # a reader may have no right to write
                if (state := job.state()) and state.state == "running":
                    job.save(f"rank-{rank}", {**news, **rates}, durable=False)
                    running.add(job)

    return repeating(speed if running or listeners else None, _SECONDS)


def collect(job: JobFiles) -> list[dict[str, Any]]:
    """The reports that have come since the last call."""
    folder = job.file("state").parent
    files = [folder / name for name in folder.entries() if name.startswith(f"{job.id}.rank-")]

    def take(file: Any) -> dict[str, Any] | None:
        speed = load_json(file)
        file.remove()
        return speed

    return [speed for speed in map_io(take, files, io_threads(folder)) if speed]
