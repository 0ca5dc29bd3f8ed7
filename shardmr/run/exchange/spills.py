"""The files of an exchange: a mapper writes its samples in rank order, and each reducer reads one range of them.

A spill is frames, then each frame's end, the ranks, a summary, and the sizes of those three. It is published whole, so
its existence is its commit. Spills hold pickles: they are for the job that wrote them, and are not a stored format.
"""

import functools
import heapq
import pickle
import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, count, islice, starmap
from typing import Any, NamedTuple

import xxhash

from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import JobError, MissingError, SampleError
from shardmr.common.threads import map_io
from shardmr.ops.exchange_ops import Entry, ExchangeOp, GroupBy, Rekey
from shardmr.ops.spool import freeze
from shardmr.processes.pickling import Pickled
from shardmr.run.tasks.failed_samples import Quarantine
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.sources.base import Part, Samples, numbered_name
from shardmr.sources.evidence import Witness
from shardmr.storage.blobs import Blobs
from shardmr.storage.commits import Ledger, Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

_FRAME = struct.Struct("<QQQ")  # the rank's size, the sample's size, a checksum
_FOOTER = struct.Struct("<QQQ8s")
_MAGIC = b"shardmr2"
PLACE_BITS = 40
_SORT_BYTES = 32 * 2**20
_MERGE_BYTES = 32 * 2**20
_WRITE_BYTES = 2**20


class SpillSummary(NamedTuple):
    ledger: Ledger
    failures: tuple[tuple[str, str, str], ...]
    probes: list[tuple[tuple[Any, int], float]]
    """Some (rank, place) pairs, each with the number of samples that it stands for."""
    size: int
    """Where the frames end."""
    has_numbers: bool
    """Whether it is sorted by numbers, which may have been text."""
    evidence: list[str | None]
    """Of each of its parts."""


@dataclass(frozen=True)
class Mapper:
    parts: Pickled[Sequence[Part]]
    first_number: int
    spill: Location
    probes: int
    allowance: float
    quarantine: Location | None
    """The output that its failed samples are filed under."""
    keeps_text: bool = False
    """Whether a sort's keys stay text even if all of this mapper's spell numbers, since another's do not."""
    enough: int | None = None
    """It may stop after this many results."""


def run_mapper(config: StageConfig, mapper: Mapper, context: TaskContext) -> SpillSummary:
    parts = mapper.parts.open()
    return with_retries(parts, lambda in_one_pass: _spill(config, mapper, parts, context, in_one_pass))


def _spill(
    config: StageConfig, mapper: Mapper, parts: Sequence[Part], context: TaskContext, in_one_pass: bool
) -> SpillSummary:
    last = context.program(config.program).ops[-1]
    spill = mapper.spill
    with ExitStack() as stack:
        file = stack.enter_context(spill.create(durable=False))  # each frame has a checksum
        quarantine = Quarantine(mapper.quarantine, stack) if mapper.quarantine else None
        blobs = Blobs(_SORT_BYTES, spill.parent.url if spill.is_local else None)
        ranks: list[tuple[Any, int]] = []
        ledgers, evidence = [], []
        for number, part in enumerate(parts, mapper.first_number):
            witness = Witness(part)
            runner = PartRunner(config, part, context, mapper.allowance, quarantine, _witness=witness)
            values = stack.enter_context(closing(runner.values(in_one_pass)))
            place = number << PLACE_BITS
            for rank, blob in islice(values, None if mapper.enough is None else mapper.enough - len(ranks)):
                ranks.append((last.order.placed(rank, place), place))
                blobs.append(blob)
                place, blob = place + 1, b""
            ledgers.append(runner.ledger())
            evidence.append(witness.evidence())
        if numbers := not mapper.keeps_text and last.order.as_numbers([rank for rank, _ in ranks]):
            ranks = [(number, place) for number, (_, place) in zip(numbers, ranks, strict=True)]
        probes = ranks[:: len(ranks) // mapper.probes + 1]
        failures = quarantine.summary() if quarantine else ()
        order: Sequence[int] = range(len(ranks))
        if last.order.sorts:
            order = in_order(order, ranks.__getitem__, last.order)
        ends, pending = array("q", [0]), bytearray()
        for at in order:
            rank, blob = freeze(ranks[at]), blobs[at]
            pending += _FRAME.pack(
                len(rank), len(blob), xxhash.xxh3_64_intdigest(blob) ^ xxhash.xxh3_64_intdigest(rank)
            )
            pending += rank
            ends.append(ends[-1] + _FRAME.size + len(rank) + len(blob))
            if len(pending) + len(blob) < _WRITE_BYTES:
                pending += blob
                continue
            context.check()
            file.write(bytes(pending))
            file.write(blob)
            pending, blob = bytearray(), b""
        weighted = [(probe, len(ranks) / len(probes)) for probe in probes]
        summary = SpillSummary(Ledger.total(ledgers), failures, weighted, ends[-1], bool(numbers), evidence)
        tail = ends.tobytes(), freeze([ranks[at] for at in order]), freeze(summary)
        file.write(b"".join([pending, *tail, _FOOTER.pack(*map(len, tail), _MAGIC)]))
        if earlier := summary_of(spill):  # another run of this task came first, and may be in use
            return earlier
        if quarantine:
            quarantine.publish(may_exist=True)
        file.publish()
    return summary


def in_order(items: Iterable[Any], key: Callable[[Any], Any], order: ExchangeOp) -> list[Any]:
    try:
        return sorted(items, key=key)
    except TypeError as error:
        raise SampleError(
            f"{order} cannot compare its keys: {error}. Give a key of one type for all samples."
        ) from None


def _tail(spill: Location, first: int, count: int) -> list[bytes]:
    """Some of the three sections after the frames."""
    end = (spill.stat().size or 0) - _FOOTER.size
    *sizes, magic = _FOOTER.unpack(spill.read(max(end, 0), end + _FOOTER.size).rjust(_FOOTER.size, b"\0"))
    if magic != _MAGIC:
        raise MissingError(f"The spill {spill} is damaged. Run again, and it is made anew.")
    starts = [end - sum(sizes[at:]) for at in range(4)]
    return [spill.read(starts[at], starts[at + 1]) for at in range(first, first + count)]


def summary_of(spill: Location) -> SpillSummary | None:
    try:
        return pickle.loads(_tail(spill, 2, 1)[0])
    except (MissingError, pickle.UnpicklingError, EOFError):
        return None


def table_of(spill: Location) -> tuple["array[int]", list[tuple[Any, int]]]:
    """Where each frame starts, with the end of the last, and the frames' ranks."""
    try:
        ends, ranks = _tail(spill, 0, 2)
    except MissingError as error:
        raise _lost(spill) from error
    return array("q", ends), pickle.loads(ranks)


def find_cuts(boundaries: Pickled[list[Any]], spill: Location, context: TaskContext) -> "array[int]":
    """The offsets in a spill at which each part starts, and the end."""
    ends, ranks = table_of(spill)
    return array("q", [0, *(ends[bisect_left(ranks, boundary)] for boundary in context.program(boundaries)), ends[-1]])


def _lost(spill: Location) -> JobError:
    return JobError(
        f"The spill {spill} cannot be found. Every worker must reach the scratch folder: set scratch= (--scratch, "
        "SHARDMR_SCRATCH) to shared storage, and run again."
    )


@dataclass
class Bucket(Part):
    """One part of an exchange's result: a range of each spill, merged."""

    order: ExchangeOp
    number: int
    ranges: Callable[[int], list[tuple[Location, int, int]]] | list[tuple[Location, int, int]]
    """A function gives them on demand, so that the driver need not hold every part's."""
    version: str | None
    size: int = 0
    rekey: Rekey = False
    keeps_places: bool = False

    is_merged = True

    def __post_init__(self) -> None:
        self.name, self.label = numbered_name(self.number), str(self.order)
        self.has_stable_rows = not isinstance(self.order, GroupBy)  # a group that failed may give any number

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "ranges": self._ranges()}

    def nbytes(self) -> int:
        return self.size

    def origin(self, folder: Location) -> Origin:
        return Origin("an exchange", self.version)

    def samples(self, context: ReadContext) -> Samples:
        ranges = self._ranges()
        block = min(max(_MERGE_BYTES // max(len(ranges), 1), 2**14), 4 * 2**20)
        is_remote = any(not spill.is_local for spill, _, _ in ranges)
        firsts = map_io(
            lambda span: _read(span[0], span[1], min(span[1] + block, span[2])), ranges, 16 if is_remote else 1
        )
        streams = [_entries(*span, first, block, context) for span, first in zip(ranges, firsts, strict=True)]
        del firsts
        entries = heapq.merge(*streams) if self.order.sorts else chain.from_iterable(streams)
        numbers = count()

        def finished(place: int, sample: Any) -> Any:
            at = next(numbers)
            return ((place, at), sample) if self.keeps_places else rekeyed(sample, self.rekey, self.number, at)

        yield from starmap(finished, self.order.merge(map(_with_sample, entries), context))

    def _ranges(self) -> list[tuple[Location, int, int]]:
        return self.ranges(self.number) if callable(self.ranges) else self.ranges


def rekeyed(sample: Any, rekey: Rekey, number: int, at: int) -> Any:
    if not rekey or not isinstance(sample, dict):
        return sample
    return {**sample, "__key__": rekey(sample) if callable(rekey) else f"{number:06d}_{at:07d}"}


def _read(spill: Location, start: int, end: int) -> bytes:
    try:
        return spill.read(start, end)
    except MissingError as error:
        raise _lost(spill) from error


def _entries(spill: Location, start: int, end: int, buffer: bytes, block: int, context: ReadContext) -> Iterator[Any]:
    """A sample larger than a block is left in the spill until its turn, and a function stands for it."""
    at, fetched = 0, start + len(buffer)
    while at < len(buffer) or fetched < end:
        sizes = _FRAME.unpack_from(buffer, at) if at + _FRAME.size <= len(buffer) else (0, 0, 0)
        middle = at + _FRAME.size + sizes[0]
        stop = middle + sizes[1]
        is_left = stop > len(buffer) and sizes[1] > block
        if (needed := (middle if is_left else stop) - len(buffer)) > 0 and fetched < end:
            more = _read(spill, fetched, min(fetched + max(block, needed), end))
            if more:
                buffer, at, fetched = buffer[at:] + more, 0, fetched + len(more)
                continue
        rank = buffer[at + _FRAME.size : middle]
        checksum = sizes[2] ^ xxhash.xxh3_64_intdigest(rank)
        context.consumed += stop - at
        blob: Any
        if is_left:
            first = fetched - len(buffer) + middle
            blob = functools.partial(_read_checked, spill, first, min(first + sizes[1], end), checksum)
            buffer, at, fetched = b"", 0, first + sizes[1]
        else:
            blob, at = _checked(spill, buffer[middle:stop], checksum), stop
        try:
            value, place = pickle.loads(rank)
        except Exception:
            raise _damaged(spill) from None
        yield value, place, blob


def _with_sample(entry: Any) -> Entry:
    return entry if type(entry[2]) is bytes else (*entry[:2], entry[2]())


def _read_checked(spill: Location, start: int, end: int, checksum: int) -> bytes:
    return _checked(spill, _read(spill, start, end), checksum)


def _checked(spill: Location, blob: bytes, checksum: int) -> bytes:
    if xxhash.xxh3_64_intdigest(blob) != checksum:
        raise _damaged(spill)
    return blob


def _damaged(spill: Location) -> JobError:
    spill.remove()
    return JobError(f"The spill {spill} is damaged. Run again, and it is made anew.")
