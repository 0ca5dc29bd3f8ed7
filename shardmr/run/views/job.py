"""Computes columns, with a task for each part. A part's are stored as it finishes, so an interrupted run resumes."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.session import is_on_worker
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import UsageError
from shardmr.ops.base import Op
from shardmr.ops.columns import KEYS, ColumnSpec, EvaluateColumns, as_array
from shardmr.ops.per_sample import Decode, gpus_of
from shardmr.processes.pickling import Pickled
from shardmr.run.tasks.failed_samples import NotedFailures
from shardmr.run.tasks.options import Options, current_options
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.scratch import Scratch
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.run.tasks.work import Work, current_work
from shardmr.sources.base import Part
from shardmr.storage.columns import StoredColumns
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext


def compute(
    specs: Sequence[ColumnSpec], wholes: Sequence[Part], parts: Iterable[Part]
) -> Generator[tuple[int, StoredColumns], None, None]:
    """Each part's number and columns, which are named by their places in `specs`. All of those have the same ops.

    `parts` are the samples that are wanted of each of the `wholes`.
    """
    decode = next((op for op in specs[0].ops[-1:] if isinstance(op, Decode)), None)
    ops = specs[0].ops[:-1] if decode else specs[0].ops
    last = EvaluateColumns(tuple((spec.name, spec.reader) for spec in specs), decode)
    title = f"columns({', '.join(spec.name for spec in specs)})"
    with stages_for(title, wholes, ops) as stages:
        options = replace(stages.options, max_failure_rate=1) if specs[0].may_fail else stages.options
        config = replace(StageConfig.of(ops, last, options, len(wholes)), is_small=False)
        calls = (TaskCall(part.name, (Pickled(part), tuple(specs) == (KEYS,), specs[0].may_fail)) for part in parts)
        weights, names = [part.weight for part in wholes], [part.name for part in wholes]
        yield from stages.run(_compute_part, config, calls, weights, title, lambda made: len(made.arrays["0"]), names)


@contextmanager
def stages_for(
    title: str, parts: Sequence[Part], ops: Sequence[Op], name: str | None = None, beside: Location | None = None
) -> Iterator[StageRunner]:
    """Runs where the job or the reduction that needs the result does. With a `name`, its scratch outlasts a failure."""
    asked = current_options.get() or Options()
    is_here = is_on_worker() or (len(parts) == 1 and not gpus_of(ops) and name is None)
    options = Options(
        "inline" if is_here else asked.client,
        progress=asked.progress,
        scratch=asked.scratch,
        worker_timeout=asked.worker_timeout,
    )
    outer = current_work.get()
    with nullcontext(outer) if outer else Work("columns", title, parts[0].label if parts else "") as work:
        stages = StageRunner(work, options, Scratch(options, name, beside), is_light=True, gpus=gpus_of(ops))
        stages.start(parts)
        yield stages


def _compute_part(
    config: StageConfig, argument: tuple[Pickled[Part], bool, bool], context: TaskContext
) -> StoredColumns:
    part, last = argument[0].open(), context.program(config.program).ops[-1]
    if argument[1] and part.shard:
        keys = part.shard.keys(ReadContext(check=context.check))
        return StoredColumns({"0": as_array("__key__", keys, keys, part.label)})

    def attempt(in_one_pass: bool) -> StoredColumns:
        failures: Any = NotedFailures() if argument[2] and config.is_traced else None
        runner = PartRunner(config, part, context, 0 if failures is None else math.inf, failures)
        with closing(runner.values(in_one_pass)) as values:
            rows = list(values)
        for failure in sorted(failures or (), key=lambda failure: failure.position):
            rows.insert(failure.position, (failure.key, False))
        wanted = runner.ledger().read if part.length is None else part.length
        if len(rows) != wanted:
            raise UsageError(
                f"{config.op_names} made {len(rows):,} samples of the {wanted:,} in {part.label}, and a column needs "
                "one value for each. Store the result first, with write(folder)."
            )
        arrays = {str(at): array for at, array in enumerate(last.arrays(rows, part.label))}
        return StoredColumns(arrays, {failure.key: failure.caught.summary for failure in failures or ()})

    return with_retries([part], attempt)
