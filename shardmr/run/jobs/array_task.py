"""Makes the job of a piece of `split` one task of a job array."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from shardmr.common.errors import StaleError, UsageError
from shardmr.run.jobs.outputs import Target
from shardmr.run.jobs.plan import JobPlan, other_jobs
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Part, Piece
from shardmr.storage.commits import Code, code_id, short_hash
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
    shares, names = piece.whole.names, list(chain(*piece.whole.names))
    # Whole shards are independent of each other. Pieces of anything else add up only if they were cut from the same data.
    versions = [part.origin(folder.location).version for part in piece.whole.parts if not part.shard]
    task = {
        "number": piece.number,
        "count": len(shares),
        "code": code_id(code),
        "inputs": short_hash(shares, *versions),
    }
    array = JobArray.in_folder(folder)
    if (
        array
        and options.existing == "check"
        and (odd := next((own for own in AGREED if array.agreed[own] != task[own]), None))
    ):
        what = {
            "count": f"{array.agreed['count']:,} tasks, and this one is of {len(shares):,}",
            "code": "other ops or options than this task",
            "inputs": "other inputs than this task",
        }
        raise StaleError(
            f"{folder.location} holds a job array with {what[odd]}. Make the tasks agree, or write elsewhere. To replace that "
            'array, run all the tasks with existing="overwrite", or with existing="keep" to trust its finished shards.'
        )
    if target.folder and len(set(names)) < len(names):
        target.pattern, target.folder = target.folder / f"shard-%06d{target.sink.suffix}", None
    if target.pattern and "%" in target.pattern.parent.url:
        raise UsageError(f"The tasks of a job array write into one folder, and {target.pattern} names several.")
    target.first_number = sum(map(len, shares[: piece.number]))
    return task


def replace_earlier_layout(plan: JobPlan, piece: Piece | None, target: Target, options: Options) -> None:
    """Add to the plan's leftovers what an array of other pieces made of the same inputs, or a job that the array replaces."""
    location = plan.pairs[0].folder
    folder, pairs = plan.folders[location]
    if not (plan.task or any(job.header.task for job in other_jobs(folder, pairs))) or (piece and not plan.task):
        return
    outputs, inputs = set(plan.pairs.names()), {pair.origin.name for pair in plan.pairs}
    if piece:
        outputs = set(target.names_for(list(chain(*piece.whole.names))))
        inputs |= {part.origin(location).name for part in piece.whole.parts}
    for job in folder.jobs:
        task = job.header.task
        if task and plan.task:
            is_replaced = any(task[name] != plan.task[name] for name in ("count", "inputs"))
        else:
            is_replaced = bool(task or plan.task) and inputs.issuperset(job.header.inputs)
        stale = sorted((folder.files.keys() & job.header.outputs) - outputs) if is_replaced else []
        if stale and options.existing == "check":
            raise StaleError(
                f"{location / stale[0]} was made from the same input by {'a job array' if task else 'one job'}, and its samples "
                'would be there twice. Write elsewhere, or pass existing="overwrite" to replace it.'
            )
        plan.leftovers += [location / name for name in stale if location / name not in plan.leftovers]
        plan.superseded += [job] * bool(is_replaced and (task or stale))
