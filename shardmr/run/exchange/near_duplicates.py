"""Finds near duplicates in three stages: signatures, an exchange of those by their buckets, and a search of each.

Samples are known by their numbers. Those of a dataset to compare `against` come first, so that they head their clusters.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import MissingError, SampleError, with_cause
from shardmr.formats.codecs.arrays import Array
from shardmr.ops.base import Op
from shardmr.ops.exchange_ops import Entry, ExchangeOp, Rekey
from shardmr.ops.fingerprint import digest
from shardmr.ops.near.clusters import Bands, Clusters, Edges
from shardmr.ops.near.op import DistinctNear, Sign
from shardmr.ops.near.signatures import PLANE_BYTES, THRESHOLDS, VECTOR
from shardmr.ops.spool import thaw
from shardmr.processes.pickling import Pickled
from shardmr.run.exchange.spills import rekeyed
from shardmr.run.tasks.failed_samples import NotedFailures
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Part, Samples, numbered_name
from shardmr.sources.evidence import needs_evidence
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

Side = tuple[Sequence[Part], Sequence[Op]]
_ROWS_AT_ONCE = 2**15


class Signed(NamedTuple):
    """One part's signatures, as a file in scratch holds them."""

    keys: list[str]
    positions: Array
    """Of their samples in the part, since a filter or a failure leaves gaps."""
    signatures: Array
    form: tuple[str, int] | None
    """Their kind and width."""
    failures: dict[int, tuple[str, str]]
    """The error and its cause, by position."""
    read: int

    @classmethod
    def load(cls, file: Location) -> "Signed":
        return pickle.loads(file.read())


class _Summary(NamedTuple):
    signed: int
    read: int
    failed: int
    form: tuple[str, int] | None
    example: str


class Found(NamedTuple):
    """What was found for one part."""

    file: Location
    start: int
    """The number of its first signature."""
    firsts: Array
    """For each signature, the number of its cluster's first."""
    has_failures: bool


def find(
    stages: StageRunner,
    order: DistinctNear,
    sides: Sequence[Side],
    regroup: Callable[[ExchangeOp, list[Part]], Sequence[Part]],
) -> Iterator[Found]:
    """For each part of each side. Only the last side's samples may fail. `regroup` runs an exchange."""
    files, summaries = list[Location](), list[_Summary]()
    for side, (parts, ops) in enumerate(sides, 1 - len(sides)):
        files += (own := [_file_for(stages, part, (*ops, Sign(order.key))) for part in parts])
        summaries += _sign(stages, order, parts, ops, own, may_fail=not side)
    starts = [0, *accumulate(summary.signed for summary in summaries)]
    clusters = Clusters(starts[-1])
    if forms := {summary.form: summary.example for summary in reversed(summaries) if summary.form}:
        ((kind, width),) = _alike(order, forms)
        bands = Bands(kind, order.threshold or THRESHOLDS[kind], width, starts[-1])
        blocks: list[Part] = [
            _Blocks(*entry, bands) for entry in enumerate(zip(files, starts, summaries, strict=False))
        ]
        buckets = regroup(_ByPartition(bands), blocks)
        calls, weights = (TaskCall(own.name, Pickled(own)) for own in buckets), [own.weight for own in buckets]
        for _, found in stages.run(_search, None, calls, weights, f"{order}, comparing"):
            for edges in found:
                clusters.join(*edges)
    for file, start, summary in zip(files, starts, summaries, strict=False):
        yield Found(file, start, clusters.firsts(np.arange(start, start + summary.signed)), bool(summary.failed))


def _file_for(stages: StageRunner, part: Part, ops: Sequence[Op]) -> Location:
    origin = part.origin(stages.scratch.folder)
    is_known = origin.version and not needs_evidence(part)
    name = short_hash(origin, part.draw_name, origin.version if is_known else stages.scratch.nonce, digest(ops))
    return stages.scratch.folder / f"{name}.signatures"


def _sign(
    stages: StageRunner,
    order: DistinctNear,
    parts: Sequence[Part],
    ops: Sequence[Op],
    files: list[Location],
    may_fail: bool,
) -> list[_Summary]:
    options = replace(stages.options, ordered=True, **{} if may_fail else {"max_failures": 0, "max_failure_rate": None})  # type: ignore[arg-type]
    config = StageConfig.of(ops, Sign(order.key), options, len(parts), traces=True)
    calls = (
        TaskCall(part.name, (Pickled(part), file, options.failure_cap, options.retry_failed))
        for part, file in zip(parts, files, strict=True)
    )
    title = f"{order}{', the other side' * (not may_fail)}"
    weights, names = [part.weight for part in parts], [part.name for part in parts]
    results = dict(stages.run(_sign_part, config, calls, weights, title, lambda own: own.read, names))
    return [results[number] for number in range(len(parts))]


def _sign_part(
    config: StageConfig, argument: tuple[Pickled[Part], Location, float, bool], context: TaskContext
) -> _Summary:
    part, (file, allowance, retries) = argument[0].open(), argument[1:]

    def attempt(in_one_pass: bool) -> Signed:
        failures: Any = NotedFailures()
        runner = PartRunner(config, part, context, allowance, failures if allowance else None)
        keys, data, forms = [], bytearray(), dict[tuple[str, int], str]()
        with closing(runner.values(in_one_pass)) as values:
            for key, kind, signature in values:
                keys.append(key)
                data += signature
                if (kind, len(signature)) not in forms:
                    _alike(config.title, forms := {**forms, (kind, len(signature)): f'"{key}" of {part.label}'})
        assert runner.trace
        rows = np.frombuffer(data, np.uint8).reshape(len(keys), len(data) // (len(keys) or 1))
        errors = {own.position: (str(own), own.caught.cause) for own in failures if own.op != "reading"}
        made = Signed(keys, np.array(runner.trace.origins), rows, next(iter(forms), None), errors, runner.ledger().read)
        file.write(pickle.dumps(made, 5))
        return made

    try:
        made = Signed.load(file)
    except MissingError:
        made = None
    if made is None or len(made.failures) > (0 if retries else allowance):
        made = with_retries([part], attempt)
    return _Summary(
        len(made.keys), made.read, len(made.failures), made.form, f'"{"".join(made.keys[:1])}" of {part.label}'
    )


def _alike(what: object, examples: dict[tuple[str, int], str]) -> dict[tuple[str, int], str]:
    if len(examples) > 1:
        words = (
            f"{kind}{f' of {width - PLANE_BYTES:,} numbers' * (kind == VECTOR)} for sample {example}"
            for (kind, width), example in examples.items()
        )
        raise SampleError(f"{what} cannot compare {' with '.join(words)}. Give a function that makes them alike.")
    return examples


class _Blocks(Part):
    """A part's signatures, as one sample for each partition. Equal ones go once, and the rest of them as edges."""

    def __init__(self, number: int, source: tuple[Location, int, _Summary], bands: Bands) -> None:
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
        _, positions, _, _, failures, _ = Signed.load(self.file)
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
