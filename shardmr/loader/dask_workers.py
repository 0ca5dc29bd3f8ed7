"""Builds a loader's batches on the CPU workers of a Dask cluster.

A task takes some of a fetch group's cells (see `order/windows`), reads them itself and returns finished samples. So reads stay
large, and no byte is fetched twice. The training process only collates. Where a batch cannot be made in pieces, a task
makes a few whole ones.
"""

import functools
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np

from shardmr.cluster.cluster_map import calls_on, cluster_map
from shardmr.cluster.runners import TaskCall, open_runner
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import ChildError
from shardmr.loader.batch_builder import BadSamples, BatchBuilder, BuiltBatch
from shardmr.loader.local_workers import EpochRest, InProcessWorkers, build_in, call_in
from shardmr.loader.order.places import FetchGroup, Places
from shardmr.loader.range_reader import BatchRequest, RangeReader, Salt, columns_of
from shardmr.ops.chain import Outcome
from shardmr.processes.pickling import Pickled
from shardmr.processes.pool import Pool
from shardmr.sources.base import Part

_TASK_SAMPLES = 128
_MOST_STEPS = 64  # that are built together, so that the first is soon there
_MOST_IN_FLIGHT = 64
_BEFORE_SHARD_TASKS = 1000


@dataclass(frozen=True)
class _GroupSlice:
    group: FetchGroup
    parts: Pickled[dict[int, Part]]
    salt: Salt
    is_last: bool
    """Whether it completes its group."""
    replaces: bool


class DaskWorkers(InProcessWorkers):
    runs_apart = True

    def __init__(self, builder: BatchBuilder, client: Any) -> None:
        super().__init__(builder)
        self.client = client

    def batches(self, rest: EpochRest) -> Generator[BuiltBatch, None, None]:
        calls = (TaskCall("batches", piece, _BEFORE_SHARD_TASKS) for piece in self._pieces(rest))
        is_whole, held = self._builder.needs_whole_batches, []
        program: Pickled[Any] = Pickled(self._builder if is_whole else functools.partial(_sample_maker, self._builder))

        def limits_for(threads: int) -> tuple[int, int]:
            return (size := min(2 * threads + 1, _MOST_IN_FLIGHT)), size

        with (
            open_runner(self.client) as runner,
            closing(Pool(program)) as spare,
            closing(cluster_map(runner, _build_slice, program, "loader", calls, limits_for, rest.check)) as results,
        ):
            for call, steps in results:
                held.append((call.argument, pickle.loads(steps)))
                if call.argument.is_last:
                    yield from self._whole(*held[0], rest, spare) if is_whole else self._stack(held, rest)
                    held = []

    @contextmanager
    def calling(self, check: Callable[[], None]) -> Iterator[tuple[Callable[[Any], Any], int]]:
        with (
            open_runner(self.client) as runner,
            calls_on(runner, _run_task, Pickled(self._builder), "stream", check) as (run, threads),
        ):

            def call(task: Any) -> Any:
                result = pickle.loads(run(TaskCall("batches", cloudpickle.dumps(task, 5), _BEFORE_SHARD_TASKS)))
                if isinstance(result, ChildError):
                    raise result
                return result

            yield call, min(2 * threads() + 1, _MOST_IN_FLIGHT)

    def _pieces(self, rest: EpochRest) -> Iterator[_GroupSlice]:
        spans = ((group, low) for group in rest.groups for low in range(0, len(group.steps), _MOST_STEPS))
        for group, first in spans:
            width = max(map(len, steps := group.steps[first : first + _MOST_STEPS]))
            if is_whole := self._builder.needs_whole_batches:
                count = max(_TASK_SAMPLES // width, 1)
                pieces = [steps[low : low + count] for low in range(0, len(steps), count)]
            else:
                count = min(max(width * len(steps) // _TASK_SAMPLES, 1), width)
                edges = pairwise(width * edge // count for edge in range(count + 1))
                pieces = [[step[low:high] for step in steps] for low, high in edges]
            for piece in pieces:
                places = np.concatenate(piece)
                parts = Pickled({n: rest.shard_set.parts[n] for n in places[:, 0].tolist()})
                own = FetchGroup(
                    group.first_step,
                    piece,
                    group.open_shards,
                    columns=columns_of(group, places),
                    is_dense=group.is_dense,
                )
                is_last = is_whole or piece is pieces[-1]
                yield _GroupSlice(own, parts, rest.salt, is_last, bool(rest.replacer))

    def _whole(self, piece: _GroupSlice, batches: list[Any], rest: EpochRest, spare: Pool) -> Iterator[BuiltBatch]:
        """A batch with a bad sample is made again in a child of this process, which knows what may replace it."""
        for places, batch in zip(piece.group.steps, batches, strict=True):
            if rest.replacer and isinstance(batch, BadSamples):
                yield rest.replacer.build(rest.replacer.fetch(places), functools.partial(call_in, spare))
            else:
                yield _built(batch, places, rest)

    def _stack(self, held: list[tuple[_GroupSlice, list[Outcome]]], rest: EpochRest) -> Iterator[BuiltBatch]:
        for step in range(len(held[0][1])):
            places = np.concatenate([piece.group.steps[step] for piece, _ in held])
            samples = [sample for _, steps in held for sample in steps[step].values]
            yield _built(self._builder.collator(samples), places, rest)


def _built(batch: Any, places: Places, rest: EpochRest) -> BuiltBatch:
    parts = {n: (rest.shard_set.parts[n].label, rest.shard_set.parts[n].draw_name) for n in places[:, 0].tolist()}
    return BuiltBatch.of(batch, BatchRequest(rest.salt, parts, places, places, None, {}))


def _build_slice(program: Pickled[Callable[[], Any]], piece: _GroupSlice, context: TaskContext) -> bytes:
    reader = context.keep("fetcher", RangeReader)
    steps = reader.fetch(piece.group, piece.parts.open(), piece.salt, context.check)
    # Always in a child: the ops seed global generators, which a worker's threads would share.
    pool = context.pool(program)

    def build(request: BatchRequest) -> Any:
        try:
            return (call_in if piece.replaces else build_in)(pool, request, context.check)
        except ChildError:
            return BadSamples([])

    return cloudpickle.dumps([build(request) if request.parts else Outcome() for request in steps], 5)


def _run_task(program: Pickled[Callable[[], Any]], task: bytes, context: TaskContext) -> bytes:
    try:
        return cloudpickle.dumps(call_in(context.pool(program), pickle.loads(task), context.check), 5)
    except ChildError as error:
        return pickle.dumps(error)


def _sample_maker(builder: BatchBuilder) -> Callable[[BatchRequest], Outcome]:
    """An outcome takes its samples' tags along to another process."""
    make = builder.samples()
    return lambda request: Outcome(make(request))
