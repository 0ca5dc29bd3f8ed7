"""How a training rank's reports reach a job that it follows: through files in that job's folder."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardmr.common.errors import ShardmrError
from shardmr.common.threads import map_io
from shardmr.storage.commits import load_json
from shardmr.storage.job_files import JobFiles, io_threads

listeners: list[Callable[[dict[str, Any]], None]] = []
"""These get every report of this process. `train` adds one."""


def send(job: JobFiles, report: dict[str, Any]) -> bool:
    """Whether the job is still there to hear more."""
    with suppress(ShardmrError):  # a reader may have no right to write
        if (state := job.state()) and state.state == "running":
            job.save(f"rank-{report['rank']}-{report['loader']}", {**report, "run": state.run}, durable=False)
            return True
    return False


def collect(job: JobFiles, run: str, removes: bool) -> list[dict[str, Any]]:
    """The latest report to this run from each rank of each loader."""
    folder = job.file("state").parent
    files = [folder / name for name in folder.entries() if name.startswith(f"{job.id}.rank-")]
    reports = map_io(load_json, files, io_threads(folder))
    if removes:
        map_io(lambda file: file.remove(), files, io_threads(folder))
    return [report for report in reports if report and report.get("run", run) == run]
