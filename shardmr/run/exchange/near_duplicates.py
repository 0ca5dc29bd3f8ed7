"""Finds near duplicates. Signatures go through an exchange by their buckets, and a search of each gives the candidates.

Samples are known by their numbers. Those of a dataset to compare `against` come first, so that they head their clusters.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import SampleError, with_cause
from shardmr.formats.codecs.arrays import Array
from shardmr.ops.base import Op
from shardmr.ops.exchange_ops import Entry, ExchangeOp, Rekey
from shardmr.ops.fingerprint import digest
from shardmr.ops.near.clusters import Bands, Clusters, Edges
from shardmr.ops.near.op import DistinctNear, Sign
from shardmr.ops.near.signatures import THRESHOLDS
from shardmr.ops.spool import thaw
from shardmr.processes.pickling import Pickled
from shardmr.run.exchange.near_confirming import Candidates, Regroup, confirmed
from shardmr.run.exchange.near_signing import Signed, Summary, alike, file_for, sign
from shardmr.run.exchange.spills import rekeyed
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Part, Samples, numbered_name
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

Side = tuple[Sequence[Part], Sequence[Op]]
_ROWS_AT_ONCE = 2**15


class Found(NamedTuple):
    """What was found for one part."""

    file: Location
    start: int
    """The number of its first signature."""
    firsts: Array
    """For each signature, the number of its cluster's first."""
    has_failures: bool

    @property
    def numbers(self) -> Array:
        return self.start + np.arange(len(self.firsts))


def find(
    stages: StageRunner,
    order: DistinctNear,
    sides: Sequence[Side],
    regroup: Regroup,
) -> Iterator[Found]:
    """For each part of each side. Only the last side's samples may fail. `regroup` runs an exchange."""
    files, summaries = list[Location](), list[Summary]()
    for side, (parts, ops) in enumerate(sides, 1 - len(sides)):
        signed = replace(order, keep=None) if side else order
        files += (own := [file_for(stages, part, (*ops, Sign(order.key, signed.keep))) for part in parts])
        summaries += sign(stages, signed, parts, ops, own, may_fail=not side)
    starts = [0, *accumulate(summary.signed for summary in summaries)]
    clusters = Clusters(starts[-1])
    if forms := {summary.form: summary.example for summary in reversed(summaries) if summary.form}:
        ((kind, width),) = alike(order, forms)
        bands = Bands(kind, order.threshold or THRESHOLDS[kind], width, starts[-1])
        blocks: list[Part] = [
            _Blocks(*entry, bands) for entry in enumerate(zip(files, starts, summaries, strict=False))
        ]
        buckets = regroup(_ByPartition(bands), blocks)
        calls, weights = (TaskCall(own.name, Pickled(own)) for own in buckets), [own.weight for own in buckets]
        for _, results in stages.run(_search, None, calls, weights, f"{order}, searching"):
            for edges in results:
                clusters.join(*edges)
        inputs = [(part, ops) for parts, ops in sides for part in parts]
        candidates = [
            Candidates(part, ops, file, start, rows, groups)
            for (part, ops), file, start, (rows, groups) in zip(
                inputs, files, starts, clusters.shared(starts), strict=False
            )
            if len(rows)
        ]
        clusters, protected = Clusters(starts[-1]), starts[len(inputs) - len(sides[-1][0])]
        for edges in confirmed(stages, order, bands, candidates, protected, regroup):
            clusters.join(*edges)

    def found() -> Iterator[Found]:
        for file, start, summary in zip(files, starts, summaries, strict=False):
            yield Found(file, start, clusters.firsts(np.arange(start, start + summary.signed)), bool(summary.failed))

    others = len(files) - len(sides[-1][0])
    yield from led_by_best(found, others, lambda at: Signed.load(files[others + at]).merits) if order.keep else found()


def led_by_best(found: Callable[[], Iterable[Found]], others: int, merits_of: Callable[[int], Any]) -> Iterator[Found]:
    """The same clusters, with the sample of the greatest merit as each one's first.

    The first `others` parts are those to compare against. Their samples stay first, and `merits_of` does not count them.
    """
    heads = np.unique(np.concatenate([own.firsts[own.firsts != own.numbers] for own in found()]))
    leaders, greatest, protected = heads.copy(), np.full(len(heads), -np.inf), 0

    def members(own: Found) -> tuple[Array, Array]:
        places = heads.searchsorted(own.firsts)
        rows = np.flatnonzero((places < len(heads)) & (own.firsts >= protected))
        rows = rows[heads[places[rows]] == own.firsts[rows]]
        return rows, places[rows]

    for at, own in enumerate(found(), -others):
        protected = protected if at >= 0 else own.start + len(own.firsts)
        rows, clusters = members(own)
        if len(rows) and at >= 0:
            merits = np.asarray(merits_of(at), float)[rows]
            order = np.lexsort((-merits, clusters))
            best = order[np.unique(clusters[order], return_index=True)[1]]
            best = best[merits[best] > greatest[clusters[best]]]
            leaders[clusters[best]], greatest[clusters[best]] = own.start + rows[best], merits[best]
    for own in found():
        (rows, clusters), firsts = members(own), own.firsts.copy()
        firsts[rows] = leaders[clusters]
        yield own._replace(firsts=firsts)


class _Blocks(Part):
    """A part's signatures, as one sample for each partition. Equal ones go once, and the rest of them as edges."""

    def __init__(self, number: int, source: tuple[Location, int, Summary], bands: Bands) -> None:
        self.name, self.label = numbered_name(number), "signatures"
        self._file, self._start, self._count, self._bands = source[0], source[1], source[2].signed, bands

    def nbytes(self) -> int:
        return self._count * self._bands.width

    def origin(self, folder: Location) -> Origin:
        return Origin(self._file.name, digest((self._start, self._bands)))

    def samples(self, context: ReadContext) -> Samples:
        whole = Signed.load(self._file).signatures
        for start in range(0, len(whole), _ROWS_AT_ONCE):
            rows = whole[start : start + _ROWS_AT_ONCE]
            numbers = self._start + start + np.arange(len(rows))
            _, firsts, which = np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_index=True, return_inverse=True)
            if (repeats := numbers[firsts[which]] != numbers).any():
                yield -1 - int(numbers[0]), numbers[repeats], numbers[firsts[which]][repeats]
            firsts.sort()
            for partition, members in self._bands.members(rows[firsts]).items():
                yield partition, numbers[firsts[members]], rows[firsts[members]]
            context.consumed += rows.size


class _ByPartition(ExchangeOp, id="ByPartition"):
    bands: Bands

    groups = True
    label = "distinct_near, grouping the signatures"

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        return (sample[0], 0), sample[1:]

    def merge(self, entries: Iterable[Entry], context: ReadContext) -> Iterator[tuple[int, tuple[bool, Edges]]]:
        """Each partition's edges, and whether they are those of equal signatures."""
        for partition, group in groupby(entries, lambda entry: entry[0][0]):
            numbers, rows = map(np.concatenate, zip(*(thaw(blob) for _, _, blob in group), strict=True))
            if partition < 0:
                yield 0, (True, (numbers, rows))
                continue
            context.check()
            later, firsts = self.bands.search(rows, partition)
            yield 0, (False, (numbers[later], numbers[firsts]))


def _search(_: None, bucket: Pickled[Part], context: TaskContext) -> list[Edges]:
    edges, reading, part = np.zeros((2, 0), np.int64), ReadContext(check=context.check), bucket.open()
    repeats = []
    for are_equal, found in part.samples(reading):
        context.report(0, reading.consumed / (part.weight or 1))
        if are_equal:  # each of these is found only once
            repeats.append(found)
            continue
        # A pair is found in many of its bands, so the edges are kept as few as their clusters allow.
        numbers, ends = np.unique(np.concatenate([edges, found], axis=1), return_inverse=True)
        (clusters := Clusters(len(numbers))).join(*ends.reshape(2, -1))
        firsts = numbers[clusters.firsts(np.arange(len(numbers)))]
        edges = np.stack([numbers, firsts])[:, firsts != numbers]
    return [*repeats, (edges[0], edges[1])]


@dataclass
class KeptPart(Part):
    """A part without its near duplicates. It is read again from where it is."""

    whole: Part
    order: DistinctNear
    file: Location
    dropped: Array
    """A bit for each signature."""
    number: int
    version: str | None
    rekey: Rekey
    has_stable_rows: bool

    is_merged = True

    def __post_init__(self) -> None:
        self.name, self.label = self.whole.name, f"{self.order} of {self.whole.label}"

    @property
    def weight(self) -> int:
        return self.whole.weight

    def nbytes(self) -> int:
        return self.whole.nbytes()

    def origin(self, folder: Location) -> Origin:
        return Origin("an exchange", self.version)

    def samples(self, context: ReadContext) -> Samples:
        _, positions, _, _, failures, *_ = Signed.load(self.file)
        dropped = set(positions[np.flatnonzero(np.unpackbits(self.dropped))].tolist())
        with closing(self.whole.samples(context)) as samples:
            for position, sample in enumerate(samples):
                if position in failures:
                    context.reject(sample, with_cause(SampleError(failures[position][0]), failures[position][1]))
                elif position in dropped:
                    context.filtered += 1
                else:
                    yield rekeyed(sample, self.rekey, self.number, position)
        if self.whole.shard:
            self.whole.shard.check_version()


def kept_parts(
    order: DistinctNear, parts: Sequence[Part], found: Iterable[Found], version: str | None, rekey: Rekey
) -> list[Part]:
    own = [
        (file, np.packbits(firsts != start + np.arange(len(firsts))), failed) for file, start, firsts, failed in found
    ]
    own, is_stable = own[len(own) - len(parts) :], not any(failed for _, _, failed in own)
    # Outputs are named as their inputs, unless that would give two the same name.
    made = [KeptPart(part, order, *own[at][:2], at, version, rekey, is_stable) for at, part in enumerate(parts)]
    if len({part.name for part in made}) < len(made):
        for at, part in enumerate(made):
            part.name = numbered_name(at)
    return list(made)
