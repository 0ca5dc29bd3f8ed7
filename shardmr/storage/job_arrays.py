"""A job array: tasks that each write a share of one job into a folder, and know of each other only through it."""

from itertools import groupby
from typing import Any, NamedTuple

from shardmr.storage.job_files import Folder, JobFiles

AGREED = ("count", "code", "inputs")


class JobArray(NamedTuple):
    agreed: dict[str, Any]
    tasks: dict[int, JobFiles]
    """Those that have begun, by their numbers."""

    @classmethod
    def in_folder(cls, folder: Folder) -> "JobArray | None":
        """The one that a task was last started for. It replaces any earlier one."""
        jobs = [(job, job.header.task) for job in folder.jobs if job.header.task]
        if len({tuple(task[name] for name in AGREED) for _, task in jobs}) > 1:
            jobs.sort(key=lambda pair: state.started if (state := pair[0].state()) else 0)
        if not jobs:
            return None
        agreed = {name: jobs[-1][1][name] for name in AGREED}
        return cls(agreed, {task["number"]: job for job, task in jobs if agreed.items() <= task.items()})

    @property
    def absent(self) -> list[int]:
        return [number for number in range(self.agreed["count"]) if number not in self.tasks]

    def running(self) -> set[int]:
        return {number for number, job in self.tasks.items() if (state := job.state()) and state.word == "running"}

    def to_submit(self, folder: Folder) -> list[int]:
        """The tasks that are neither done nor running."""
        unfinished = {number for number, job in self.tasks.items() if folder.is_unfinished(job)}
        return sorted([*self.absent, *(unfinished - self.running() if unfinished else ())])

    def refusal(self, folder: Folder, otherwise: str) -> str:
        return (
            f"{folder.location} holds an unfinished job array: {len(self.absent):,} of its {self.agreed['count']:,} tasks "
            f"have not begun, so reading it would miss samples. Run them (--array={in_ranges(self.to_submit(folder)):.200}), "
            f"{otherwise}."
        )


def in_ranges(numbers: list[int]) -> str:
    """As `sbatch --array` takes them."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
