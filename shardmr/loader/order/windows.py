"""The order within a *window*: some shards that are open together.

A window's samples are cut into *cells* of consecutive samples, each worth one read. The cells are dealt evenly into
*buffers*, and within a buffer into as many *lanes* as a step has samples. Each lane takes turns among its cells. So
neighbouring steps come from different cells, reads stay large, and a rank that keeps to its lanes needs no other's bytes.

The order covers all stored samples, and those that a subset leaves out are then passed over. So a position in it still
holds when the subset changes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.seeds import seed_of
from shardmr.loader.order.places import Run
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.order.shuffles import GOLDEN, even_edges, hashed, joined_ranges, permuted, scramble

_CELL_BYTES, _CELL_SAMPLES = 2**19, 64
_LEAST_CELLS, _MOST_CELLS = 4, 16  # in a lane
_LANE_BYTES, _NARROW_BYTES = 2 * 2**20, 128 * 2**20
_BUFFER_SAMPLES = 2**18


class Drawn(NamedTuple):
    """Some samples in a source's order, with a row of each array for each."""

    places: Any
    offsets: Any
    """In that order, counting those that are passed over."""
    lanes: Any
    """A number from 0 to 1 for each lane."""
    lengths: Any = None
    buckets: Any = None
    amounts: Any = None

    def take(self, rows: Any) -> "Drawn":
        return Drawn(*(None if values is None else values[rows] for values in self))

    @classmethod
    def of(cls, pieces: Sequence[tuple[Any, "Drawn"]]) -> "Drawn":
        """Each piece comes with the rows that it fills."""
        if len(pieces) == 1:
            return pieces[0][1]
        rows, arrays = np.concatenate([own for own, _ in pieces]), list[Any]()
        for values in zip(*(piece for _, piece in pieces), strict=True):
            arrays.append(None if any(own is None for own in values) else np.concatenate(values))
            if arrays[-1] is not None:
                arrays[-1][rows] = arrays[-1].copy()
        return cls(*arrays)


def lane_shape(width: int, sample_bytes: float) -> tuple[int, int]:
    """How many cells a lane of a buffer has, and how many samples a cell."""
    budget, sample_bytes = min(max(_NARROW_BYTES / width, _LANE_BYTES), 4 * _LANE_BYTES), max(sample_bytes, 1)
    most = max(_BUFFER_SAMPLES // width, _CELL_SAMPLES)
    samples = int(min(max(_CELL_BYTES // sample_bytes, 1), _CELL_SAMPLES, most // _LEAST_CELLS))
    return int(min(max(budget // (samples * sample_bytes), _LEAST_CELLS), _MOST_CELLS, most // samples)), samples


def in_portion(run: Run, is_late: bool) -> Any:
    """Which of a run's samples are among the quarter that waits for the end of the pass, or among the others.

    A shard that must be unpacked keeps none back, since it would be fetched twice.
    """
    stripe = min(max(run.length // 8, 1), _CELL_SAMPLES)
    return ((np.arange(run.length) // stripe % 4 == 3) & run.is_direct) == is_late


class Table:
    """The samples of some runs, numbered through, with their columns. With `is_late`, only that portion of them."""

    def __init__(
        self, shards: ShardSet, runs: Sequence[Run], check: Callable[[], None], is_late: bool | None = None
    ) -> None:
        self._shard_set, self.shards = shards, frozenset(run.shard for run in runs)
        self.starts = np.cumsum([0, *(run.length for run in runs)])
        self.size, self.bytes = int(self.starts[-1]), sum(run.bytes for run in runs)
        self._runs = np.array([(run.shard, run.first) for run in runs], np.int64).reshape(-1, 2)
        options = shards.options
        is_all = all(shards.count(run.shard, check) == run.length for run in runs)
        self.is_kept = None if is_all else np.zeros(self.size, bool)
        self._lengths = np.zeros(self.size) if options.length or options.pack else None
        self._buckets = np.zeros(self.size, np.uint64) if options.bucket_by else None
        limits = len(options.pack.limits) if options.pack else 0
        self._amounts = np.zeros((self.size, limits), np.int64) if limits else None
        for run, start in zip(runs, self.starts, strict=False) if options.regroups or not is_all else ():
            columns = shards.columns(run.shard, check)
            for values, own in (
                (self.is_kept, True),
                (self._lengths, columns.length),
                (self._buckets, columns.bucket_by),
                (self._amounts, columns.amounts),
            ):
                if values is not None:
                    values[shards.kept(run.shard, columns.places) + start] = own
        self._portion = None
        if is_late is not None:
            self._portion = own = np.flatnonzero(np.concatenate([in_portion(run, is_late) for run in runs]))
            self.size, self.bytes = len(own), self.bytes * len(own) // max(self.size, 1)
            self.is_kept = None if self.is_kept is None else self.is_kept[own]

    def drawn(self, numbers: Any, offsets: Any, width: int = 2**40) -> Drawn:
        numbers = numbers if self._portion is None else self._portion[numbers]
        runs, places = np.searchsorted(self.starts, numbers, "right") - 1, np.zeros((len(numbers), 3), np.int64)
        places[:, 0], places[:, 1] = self._runs[runs, 0], numbers + (self._runs[:, 1] - self.starts[:-1])[runs]
        self._shard_set.to_stored_places(places)
        return Drawn(
            places,
            offsets,
            offsets % width * GOLDEN % 1,
            *(None if own is None else own[numbers] for own in (self._lengths, self._buckets, self._amounts)),
        )


class Window:
    """Without a `seed` the samples keep their order. With `is_full` it is any permutation, and has no cells."""

    def __init__(self, table: Table, width: int, seed: int | None, is_full: bool) -> None:
        self.table, self._width, self._seed, self._is_full = table, width, seed, is_full
        self._cells, samples = lane_shape(width, table.bytes / max(table.size, 1))
        turns = np.array(even_edges(-(-table.size // width), self._cells * samples))
        self.edges = np.minimum(turns * width, table.size)
        self._kept_edges = [0]
        self._latest: dict[int, Drawn] = {}

    def buffers_of(self, kept: Any) -> tuple[Any, Any]:
        """For numbers among the samples that are kept: their buffers, and where each buffer starts among those."""
        edges = self.edges if self.table.is_kept is None else self._kept_edges
        while edges[-1] <= kept.max():
            edges = self._kept_edges = [*edges, edges[-1] + len(self._stored(len(edges) - 1)[0])]
        return np.searchsorted(edges, kept, "right") - 1, edges

    def kept_before(self, offsets: Any) -> tuple[Any, Any]:
        """How many samples are kept before each offset, and whether its own is."""
        if self.table.is_kept is None:
            return offsets, np.ones(len(offsets), bool)
        found, are_kept, buffers = (
            np.zeros_like(offsets),
            np.zeros(len(offsets), bool),
            self.edges.searchsorted(offsets, "right") - 1,
        )
        count = 0
        for number in range(buffers.max() + 1):
            rows, own = buffers == number, self._stored(number)[1]
            found[rows], are_kept[rows] = count + own.searchsorted(offsets[rows]), np.isin(offsets[rows], own)
            count += len(own)
        return found, are_kept

    def buffer(self, number: int) -> Drawn:
        if (found := self._latest.get(number)) is None:
            self._latest = {number: (found := self.table.drawn(*self._stored(number), self._width))}
        return found

    def _stored(self, number: int) -> tuple[Any, Any]:
        """A buffer's samples that are kept: their numbers in the table, and their offsets."""
        stored = offsets = np.arange(self.edges[number], self.edges[number + 1])
        if self._seed is not None:
            stored = permuted(offsets, self.table.size, self._seed) if self._is_full else self._in_lanes(number)
        if self.table.is_kept is None:
            return stored, offsets
        are_kept = self.table.is_kept[stored]
        return stored[are_kept], offsets[are_kept]

    def _cell_lengths(self, sizes: Any) -> Any:
        """For buffers of these sizes, by lane and then by cell."""
        lanes = sizes[:, None] // self._width + (np.arange(self._width) < sizes[:, None] % self._width)
        lengths = lanes[:, :, None] // self._cells + (np.arange(self._cells) < lanes[:, :, None] % self._cells)
        return lengths.reshape(len(sizes), -1)

    @functools.cached_property
    def _cell_starts(self) -> Any:
        """Each stripe of the table gives one cell to every buffer, so each buffer has its share of all that is stored."""
        lengths = self._cell_lengths(np.diff(self.edges))
        stripes = scramble(lengths.size, seed_of(self._seed, "stripes")).reshape(lengths.shape).argsort(axis=1)
        stripes += np.arange(len(lengths))[:, None] * lengths.shape[1]
        within = scramble(lengths.size, seed_of(self._seed, "buffers")).reshape(lengths.T.shape).argsort(axis=1)
        cells = np.take_along_axis(stripes.T, within, axis=1).ravel()
        starts, dealt = np.empty(lengths.size, np.int64), lengths.ravel()[cells]
        starts[cells] = np.cumsum(dealt) - dealt
        return starts.reshape(lengths.shape)

    def _in_lanes(self, number: int) -> Any:
        """A cell is read on from a random place, and round to that, so any run of steps takes one or two pieces of it."""
        seed, size = seed_of(self._seed, number), self.edges[number + 1] - self.edges[number]
        lengths = self._cell_lengths(np.array([size]))[0]
        cells, rounds = np.repeat(np.arange(len(lengths)), lengths), joined_ranges(0 * lengths, lengths)
        draws = (scramble(size, seed) >> np.uint64(44)).astype(np.int64)
        # Sorted by lane and then by time, with the cell and the round in the lowest bits.
        times = ((rounds << 20) + draws) // lengths[cells]
        keys = np.sort(cells // self._cells << 32 | times << 12 | cells % self._cells << 8 | rounds)
        lanes = keys >> 32
        cells = lanes * self._cells + (keys >> 8 & 15)
        shifts = (hashed(np.arange(len(lengths)), seed ^ 1) >> np.uint64(44)).astype(np.int64)
        stored = self._cell_starts[number][cells] + ((keys & 255) + shifts[cells]) % lengths[cells]
        per_lane, found = np.bincount(lanes), np.empty_like(stored)
        found[joined_ranges(0 * per_lane, per_lane) * self._width + lanes] = stored
        # Starting at a random sample gives each pass other cells.
        return (found + seed_of(self._seed, "start") % self.table.size) % self.table.size
