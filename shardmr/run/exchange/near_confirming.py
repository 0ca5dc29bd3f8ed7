"""The last stages of finding near duplicates: the candidates are read again, and each group of them is compared."""

import pickle
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import ShardError
from shardmr.formats.codecs.arrays import Array
from shardmr.ops.base import Op
from shardmr.ops.exchange_ops import Entry, ExchangeOp
from shardmr.ops.fingerprint import digest
from shardmr.ops.near.clusters import Bands, Edges
from shardmr.ops.near.comparing import duplicates
from shardmr.ops.near.op import Detail, DistinctNear
from shardmr.ops.near.signatures import PLANE_BYTES, VECTOR
from shardmr.ops.spool import thaw
from shardmr.processes.pickling import Pickled
from shardmr.run.exchange.near_signing import Signed
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Part, Samples, numbered_name
from shardmr.sources.picked import samples_at
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

Regroup = Callable[[ExchangeOp, list[Part]], Sequence[Part]]


class Candidates(NamedTuple):
    """Those of one part."""

    part: Part
    ops: Sequence[Op]
    signed: Location
    start: int
    """The number of the part's first signature."""
    rows: Array
    groups: Array

    @property
    def file(self) -> Location:
        """For their details."""
        return self.signed.parent / f"{short_hash(self.signed.name, digest(self.rows))}.details"


def confirmed(
    stages: StageRunner,
    order: DistinctNear,
    bands: Bands,
    found: Sequence[Candidates],
    protected: int,
    regroup: Regroup,
) -> Iterator[Edges]:
    """The duplicates, each with the sample that stays for it."""
    if not found:
        return
    for _, side in groupby(() if bands.kind == VECTOR else found, lambda own: id(own.ops)):
        _read_again(stages, order, list(side))
    parts: list[Part] = [_Details(number, own, bands.kind) for number, own in enumerate(found)]
    buckets = regroup(_ByGroup(bands.kind, bands.threshold, protected), parts)
    calls, weights = (TaskCall(own.name, Pickled(own)) for own in buckets), [own.weight for own in buckets]
    yield from (edges for _, edges in stages.run(_compare, None, calls, weights, f"{order}, comparing"))


def _read_again(stages: StageRunner, order: DistinctNear, found: Sequence[Candidates]) -> None:
    options = replace(stages.options, ordered=True, max_failures=0, max_failure_rate=None)
    config = StageConfig.of(found[0].ops, Detail(order.key), options, len(found))
    calls = (TaskCall(own.part.name, (Pickled(own.part), own.signed, own.rows, own.file)) for own in found)
    weights, names = [own.part.weight for own in found], [own.part.name for own in found]
    deque(stages.run(_write_details, config, calls, weights, f"{order}, the candidates", int, names), 0)


def _write_details(
    config: StageConfig, argument: tuple[Pickled[Part], Location, Array, Location], context: TaskContext
) -> int:
    part, (signed, rows, file) = argument[0].open(), argument[1:]

    def attempt(_: bool) -> None:
        runner = PartRunner(config, _Some(part, Signed.load(signed).positions[rows].tolist()), context)
        with closing(runner.values(False)) as values:
            details = list(values)
        if len(details) != len(rows):
            raise ShardError(f"{part.label} gave other samples when it was read again. Store it first, with write.")
        file.write(pickle.dumps(details, 5))

    if not file.stat_or_none():
        with_retries([part], attempt)
    return len(rows)


class _Some(Part):
    """The samples at some positions of a part, as reading it counts them."""

    def __init__(self, whole: Part, positions: list[int]) -> None:
        self.name, self.label, self._whole, self._positions = whole.name, whole.label, whole, positions

    @property
    def weight(self) -> int:
        return self._whole.weight

    def samples(self, context: ReadContext) -> Samples:
        context.set_aside = lambda sample, error: None  # the first pass has counted those
        return samples_at(self._whole, self._positions, context)


class _Details(Part):
    """A part's candidates, as (group, numbers, detail). Equal ones go once."""

    def __init__(self, number: int, found: Candidates, kind: str) -> None:
        self.name, self.label, self._kind = numbered_name(number), "details", kind
        self._file = found.signed if kind == VECTOR else found.file
        self._start, self._rows, self._groups = found.start, found.rows, found.groups

    def nbytes(self) -> int:
        return len(self._rows) * 2**11

    def origin(self, folder: Location) -> Origin:
        return Origin(self._file.name, digest((self._start, self._rows, self._groups)))

    def samples(self, context: ReadContext) -> Samples:
        if self._kind == VECTOR:
            details = [row.tobytes() for row in Signed.load(self._file).signatures[self._rows, PLANE_BYTES:]]
        else:
            details = pickle.loads(self._file.read())
        numbers = defaultdict[tuple[int, bytes], list[int]](list)
        for group, detail, row in zip(self._groups.tolist(), details, self._rows.tolist(), strict=True):
            numbers[group, detail].append(self._start + row)
        context.consumed = self.nbytes()
        yield from ((group, own, detail) for (group, detail), own in numbers.items())


class _ByGroup(ExchangeOp, id="ByGroup"):
    compares: str
    threshold: float
    protected: int

    groups = True
    label = "distinct_near, grouping the candidates"

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        return (sample[0], 0), sample[1:]

    def merge(self, entries: Iterable[Entry], context: ReadContext) -> Iterator[tuple[int, tuple[list[int], int]]]:
        """Some duplicates' numbers, with that of the sample that stays for them."""
        for _, group in groupby(entries, lambda entry: entry[0][0]):
            members = (thaw(blob) for _, _, blob in group)
            yield from ((0, found) for found in duplicates(self.compares, self.threshold, members, self.protected))


def _compare(_: None, bucket: Pickled[Part], context: TaskContext) -> Edges:
    later, firsts, part = array("q"), array("q"), bucket.open()
    for numbers, first in part.samples(reading := ReadContext(check=context.check)):
        context.report(0, reading.consumed / (part.weight or 1))
        later.extend(numbers)
        firsts.extend([first] * len(numbers))
    return np.array(later, np.int64), np.array(firsts, np.int64)
