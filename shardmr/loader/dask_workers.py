"""Builds a loader's batches on the CPU workers of a Dask cluster.

A task takes some of a fetch group's cells (see `schedule`), reads them itself and returns finished samples. So reads stay
large, and no byte is fetched twice. The training process only collates.
"""

import functools
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np

from shardmr.engine.cluster.cluster_map import cluster_map
from shardmr.engine.cluster.runners import TaskCall, open_runner
from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.processes.pickling import Pickled
from shardmr.loader.batch_builder import BatchBuilder, BuiltBatch
from shardmr.loader.local_workers import EpochRest, InProcessWorkers, build_in
from shardmr.loader.range_reader import BatchRequest, RangeReader, Salt
from shardmr.loader.schedule import FetchGroup
from shardmr.loader.shard_set import ShardSet
from shardmr.ops.base import OpKind
from shardmr.ops.chain import Outcome
from shardmr.sources.base import Part

_TASK_SAMPLES = 128
_MOST_IN_FLIGHT = 64
_BEFORE_SHARD_TASKS = 1000


@dataclass(frozen=True)
class _GroupSlice:
    group: FetchGroup
    parts: Pickled[dict[int, Part]]
    salt: Salt
    use_cache: bool
    is_last: bool
    """Whether it completes its group."""


class DaskWorkers(InProcessWorkers):
    runs_apart = True

    def __init__(self, builder: BatchBuilder, client: Any) -> None:
        super().__init__(builder)
        self._client = client

    def batches(self, rest: EpochRest) -> Generator[BuiltBatch, None, None]:
        calls = (TaskCall("batches", piece, _BEFORE_SHARD_TASKS) for piece in self._pieces(rest))
        program, held = Pickled(functools.partial(_sample_maker, self._builder)), []

        def limits_for(threads: int) -> tuple[int, int]:
            return (size := min(2 * threads + 1, _MOST_IN_FLIGHT)), size

        with (
            open_runner(self._client) as runner,
            closing(cluster_map(runner, _build_slice, program, "loader", calls, limits_for, rest.check)) as results,
        ):
            for call, steps in results:
                held.append((call.argument, pickle.loads(steps)))
                if call.argument.is_last:
                    yield from self._stack(held, rest.shard_set, rest.salt)
                    held = []

    def _pieces(self, rest: EpochRest) -> Iterator[_GroupSlice]:
        shard_set, groups, salt, start, *_ = rest
        needs_whole_batches = any(op.kind is OpKind.BATCH for ops in self._builder.branches for op in ops)
        for group in groups:
            steps = group.steps[max(start - group.first_step, 0) :]
            width = max(map(len, steps))
            count = 1 if needs_whole_batches else min(max(width * len(steps) // _TASK_SAMPLES, 1), width)
            for low, high in pairwise(width * edge // count for edge in range(count + 1)):
                cells = [step[low:high] for step in steps]
                parts = Pickled({n: shard_set.parts[n] for step in cells for n in step[:, 0].tolist()})
                own = FetchGroup(group.first_step, cells, group.open_shards)
                yield _GroupSlice(own, parts, salt, shard_set.fits_cache(), high == width)

    def _stack(
        self, held: list[tuple[_GroupSlice, list[Outcome]]], shard_set: ShardSet, salt: Salt
    ) -> Iterator[BuiltBatch]:
        for step in range(len(held[0][1])):
            places = np.concatenate([piece.group.steps[step] for piece, _ in held])
            batch = self._builder.collate([sample for _, steps in held for sample in steps[step].values])
            parts = {n: (shard_set.parts[n].label, shard_set.parts[n].draw_name) for n in places[:, 0].tolist()}
            yield BuiltBatch(batch, salt, parts, places)


def _build_slice(program: Pickled[Callable[[], Any]], piece: _GroupSlice, context: TaskContext) -> bytes:
    reader = context.keep("fetcher", lambda: RangeReader(piece.use_cache))
    steps = reader.fetch(piece.group, piece.parts.open(), piece.salt, context.check)
    # Always in a child: the ops seed global generators, which a worker's threads would share.
    pool = context.pool(program)
    return cloudpickle.dumps(
        [build_in(pool, request, context.check) if request.parts else Outcome() for request in steps], 5
    )


def _sample_maker(builder: BatchBuilder) -> Callable[[BatchRequest], Outcome]:
    """An outcome takes its samples' tags along to another process."""
    make = builder.samples()
    return lambda request: Outcome(make(request))
