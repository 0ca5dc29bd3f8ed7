"""Makes the job of a piece of `split` one task of a job array."""

from collections.abc import Sequence
from typing import Any

from shardmr.common.errors import StaleError, UsageError
from shardmr.run.jobs.outputs import Target
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Part, Piece
from shardmr.storage.commits import Code, code_id
from shardmr.storage.job_arrays import AGREED, JobArray
from shardmr.storage.job_files import Folder


def as_task(piece: Piece, parts: Sequence[Part], target: Target, code: Code, options: Options) -> dict[str, Any] | None:
    """The `task` for its header. The target then numbers its outputs among all the tasks'.

    None if its outputs are named one by one, or if it ran before as a job of its own, whose shards must be reused.
    """
    folder = Folder(target.first_folder())
    alone = {name for job in folder.jobs if not job.header.task for name in job.header.inputs}
    if target.names or (alone and alone == {part.origin(folder.location).name for part in parts}):
        return None
    task = {"number": piece.number, "count": piece.pieces, "code": code_id(code), "inputs": piece.whole}
    array = JobArray.in_folder(folder)
    if (
        array
        and options.existing == "check"
        and (odd := next((own for own in AGREED if array.agreed[own] != task[own]), None))
    ):
        what = {
            "count": f"{array.agreed['count']:,} tasks, and this one is of {piece.pieces:,}",
            "code": "other ops or options than this task",
            "inputs": "other inputs than this task",
        }
        raise StaleError(
            f"{folder.location} holds a job array with {what[odd]}. Make the tasks agree, or write elsewhere. To replace that "
            'array, run all the tasks with existing="overwrite", or with existing="keep" to trust its finished shards.'
        )
    if target.folder and not piece.has_own_names:
        target.pattern, target.folder = target.folder / f"shard-%06d{target.sink.suffix}", None
    if target.pattern and "%" in target.pattern.parent.url:
        raise UsageError(f"The tasks of a job array write into one folder, and {target.pattern} names several.")
    target.first_number = piece.first
    return task
