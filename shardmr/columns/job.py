"""Computes columns, with a task for each part. A part's are stored as it finishes, so an interrupted run resumes."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext

from shardmr.engine.cluster.runners import TaskCall
from shardmr.engine.cluster.session import is_on_worker
from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.tasks.options import Options, current_options
from shardmr.engine.tasks.part_runner import PartRunner, with_retries
from shardmr.engine.tasks.scratch import Scratch
from shardmr.engine.tasks.stage_config import StageConfig
from shardmr.engine.tasks.stage_runner import StageRunner
from shardmr.engine.tasks.work import Work, current_work
from shardmr.errors import UsageError
from shardmr.ops.base import Op
from shardmr.ops.columns import KEYS, ColumnSpec, EvaluateColumns, as_array
from shardmr.ops.per_sample import Decode, gpus_of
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
        config = StageConfig.of(ops, last, stages.options, len(wholes))
        calls = (TaskCall(part.name, (Pickled(part), tuple(specs) == (KEYS,))) for part in parts)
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


def _compute_part(config: StageConfig, argument: tuple[Pickled[Part], bool], context: TaskContext) -> StoredColumns:
    part, last = argument[0].open(), context.program(config.program).ops[-1]
    if argument[1] and part.shard:
        keys = part.shard.keys(ReadContext(check=context.check))
        return StoredColumns({"0": as_array("__key__", keys, keys, part.label)})

    def attempt(in_one_pass: bool) -> StoredColumns:
        runner = PartRunner(config, part, context)
        with closing(runner.values(in_one_pass)) as values:
            rows = list(values)
        wanted = runner.ledger().read if part.length is None else part.length
        if len(rows) != wanted:
            raise UsageError(
                f"{config.op_names} made {len(rows):,} samples of the {wanted:,} in {part.label}, and a column needs "
                "one value for each. Store the result first, with write(folder)."
            )
        return StoredColumns({str(at): array for at, array in enumerate(last.arrays(rows, part.label))})

    return with_retries([part], attempt)
