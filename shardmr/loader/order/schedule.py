"""Decides which samples make each step. It is pure arithmetic, so any process can work out any step.

An epoch takes the shards in windows of up to 256. A window's samples are cut into *cells* of consecutive samples. The
cells are dealt at random into *fetch groups*, each with one cell for every place in the global batch. A group makes a
few steps, each of which takes one sample from every cell. So a batch mixes the whole window, reads stay large, and no two
ranks need the same bytes. What does not fill a batch moves on to the next window.

Saved loader states name a step of this arithmetic. Changing any of it needs a new state format.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmr.common.seeds import seed_of, split_mix

Places = NDArray[np.int64]
"""Samples, each as a shard's number and a place in that shard, along the last axis.

A third number counts how often the sample came before in the epoch. Three more make it a span of a packed row: whether it
starts the row, and its first and last item.
"""

_WINDOW_SHARDS = 256
_UNPACKED_BYTES = 4 * 2**30  # of shards in a window that must be unpacked to a temporary file
_CELL_BYTES, _LEAST_CELL_BYTES, _GROUP_BYTES = 2 * 2**20, 2**20, 256 * 2**20
_CELL_SAMPLES = 64


class Run(NamedTuple):
    """Consecutive samples of a shard."""

    shard: int
    first: int
    length: int
    bytes: int
    is_direct: bool
    passed: int = 0
    period: int = 2**62
    """Its dataset has given `passed` samples of the epoch before it, and starts again after every `period`."""

    def cut(self, low: int, high: int) -> "Run":
        return self._replace(first=self.first + low, length=high - low, bytes=self.bytes * (high - low) // self.length)


@dataclass(frozen=True)
class FetchGroup:
    """Consecutive steps that are fetched together."""

    first_step: int
    steps: Sequence[Places]
    open_shards: frozenset[int]
    """The shards that this group and later ones of its window may need."""
    is_followed_by_window: bool = False
    """Whether the next group belongs to another window, whose shards may have to be waited for."""
    real: Mapping[int, int] = field(default_factory=dict)
    """For each step that was padded, how many samples of the global batch count."""
    columns: Mapping[tuple[int, int], Mapping[str, Any]] = field(default_factory=dict)
    """The values that travel with each sample."""


@dataclass(frozen=True)
class Schedule:
    shards: int
    run: Callable[[int], Run]
    """A shard's samples. For a followed shard this waits, so it is asked no sooner than needed."""
    is_from_job: bool
    """Whether the shards are numbered in the order that a job makes them."""
    global_batch: int
    seed: int
    shuffle: bool
    is_full: bool = field(default=False, kw_only=True)
    """Whether the order is a permutation of all samples, without windows or cells."""
    is_spread: bool = field(default=False, kw_only=True)
    """Whether each stretch of a stratified batch is stratified too."""
    is_stratified: ClassVar[bool] = False
    """Whether each batch takes evenly from all along its window."""

    def groups(self, epoch: int, start: int) -> Iterator[FetchGroup]:
        """The global batches from the group that holds step `start`. The last is the short remainder, even if empty."""
        carried: Places = np.empty((0, 2 + self.is_stratified), np.int64)
        step, windows = 0, self._windows(epoch)
        if self.is_full:
            windows = iter([([run for runs, _ in windows for run in runs], True)])
        for number, (runs, is_last) in enumerate(windows):
            window = _WindowOrder(self, runs, carried, seed_of(self.seed, epoch, number), is_last)
            if step + window.steps > start:
                yield from window.groups(step, start)
            step += window.steps
            carried = window.remainder()
        yield FetchGroup(step, [carried], frozenset(carried[:, 0].tolist()))

    def _windows(self, epoch: int) -> Iterator[tuple[list[Run], bool]]:
        """Each window, and whether it is the last."""
        order = list(range(self.shards))
        if not self.shuffle:
            edges = list(range(self.shards + 1))
        elif self.is_from_job and epoch == 0:
            edges = _growing_edges(self.shards)
        else:
            order = permutation(self.shards, seed_of(self.seed, epoch)).tolist()
            edges = _even_edges(self.shards, _WINDOW_SHARDS)
        for low, high in pairwise(edges):
            window: list[Run] = []
            unpacked = 0
            for shard in order[low:high]:
                window.append(run := self.run(shard))
                unpacked += 0 if run.is_direct else run.bytes
                if unpacked >= _UNPACKED_BYTES or shard == order[high - 1]:
                    yield window, shard == order[-1]
                    window, unpacked = [], 0


@dataclass(frozen=True)
class MixSchedule(Schedule):
    """Every window, and every batch, has each dataset's share. A dataset that an epoch does not use up goes on in the next."""

    branches: Sequence[Sequence[int]]
    """Each dataset's shards."""
    quotas: Callable[[Sequence[int]], list[int]]
    is_stratified = True

    def _windows(self, epoch: int) -> Iterator[tuple[list[Run], bool]]:
        datasets = [list(map(self.run, shards)) for shards in self.branches]
        totals = [sum(run.length for run in runs) for runs in datasets]
        quotas = self.quotas(totals)
        whole = [quota == total for quota, total in zip(quotas, totals, strict=True)]
        orders = [
            [runs[at] for at in permutation(len(runs), seed_of(self.seed, number, epoch * whole[number])).tolist()]
            for number, runs in enumerate(datasets)
        ]
        used = [
            (quota / (total or 1), run)
            for quota, total, runs in zip(quotas, totals, datasets, strict=True)
            for run in runs
        ]
        load = (
            share * max(1 / _WINDOW_SHARDS, (not run.is_direct) * run.bytes / _UNPACKED_BYTES) for share, run in used
        )
        count = math.ceil(sum(load))
        for window in range(count):
            shares = [
                _around(runs, epoch * quota, quota * window // count, quota * (window + 1) // count)
                for runs, quota in zip(orders, quotas, strict=True)
                if quota
            ]
            yield [run for share in shares for run in share], window == count - 1


def _around(runs: list[Run], first: int, low: int, high: int) -> Iterator[Run]:
    """The samples from `low` up to `high` after the epoch's `first`, counted round and round the runs."""
    low, high, total = first + low, first + high, sum(run.length for run in runs)
    at = low - low % total
    for run in cycle(runs):
        if at >= high:
            return
        if max(low, at) < min(high, at + run.length):
            cut = run.cut(max(low - at, 0), min(high - at, run.length))
            yield cut._replace(passed=max(low, at) - first, period=total)
        at += run.length


class _WindowOrder:
    def __init__(self, schedule: Schedule, runs: list[Run], carried: Places, seed: int, is_last: bool) -> None:
        self._schedule, self._seed, self._is_last = schedule, seed, is_last
        width = carried.shape[1]
        own = np.array([(run.shard, run.first, run.passed) for run in runs], np.int64).reshape(-1, 3)
        self._runs = np.concatenate([carried, own[:, :width]])
        self._periods = np.array([*[1] * len(carried), *(run.period for run in runs)])
        self._starts = np.cumsum([0, *[1] * len(carried), *(run.length for run in runs)])
        self._total = int(self._starts[-1])
        self._sample_bytes = max(sum(run.bytes for run in runs) // max(self._total - len(carried), 1), 1)
        # Starting at a random sample makes the remainder a different one each time.
        self._offset = seed % self._total if schedule.shuffle and self._total else 0
        self.steps = self._total // schedule.global_batch

    def groups(self, first_step: int, start: int) -> Iterator[FetchGroup]:
        width = self._schedule.global_batch
        cell_bytes = min(_CELL_BYTES, max(_GROUP_BYTES // width, _LEAST_CELL_BYTES))
        edges = _even_edges(self.steps, min(max(cell_bytes // self._sample_bytes, 1), _CELL_SAMPLES))
        lengths = np.repeat(np.diff(edges), width)
        dealt = permutation(len(lengths), self._seed)
        if self._schedule.is_stratified:  # each stretch of the window gives one cell to every group
            cells = _scramble(len(lengths), self._seed).reshape(-1, width).argsort(axis=1)
            cells += width * np.arange(len(cells))[:, None]
            dealt = np.take_along_axis(cells.T, dealt.reshape(width, -1).argsort(axis=1), axis=1).ravel()
        cell_starts = np.empty_like(lengths)
        cell_starts[dealt] = np.cumsum(lengths[dealt]) - lengths[dealt]
        open_shards = frozenset(self._runs[:, 0].tolist())
        for group, (low, high) in enumerate(pairwise(edges)):
            if first_step + high <= start:
                continue
            if self._schedule.shuffle and not self._schedule.is_full:
                draws = _scramble((high - low) * width, seed_of(self._seed, group)).reshape(-1, width)
                places = cell_starts[group * width : (group + 1) * width] + draws.argsort(axis=0)
            else:
                places = np.arange(low * width, high * width).reshape(-1, width)
            places = places[:, _spread(width)] if self._schedule.is_spread else places
            is_followed = high == self.steps and not self._is_last
            yield FetchGroup(first_step + low, list(self._refs(places)), open_shards, is_followed)

    def remainder(self) -> Places:
        return self._refs(np.arange(self.steps * self._schedule.global_batch, self._total))

    def _refs(self, places: NDArray[np.int64]) -> Places:
        places = _permuted(places, self._total, self._seed) if self._schedule.is_full else places
        places = (places + self._offset) % max(self._total, 1)
        runs = np.searchsorted(self._starts, places, side="right") - 1
        refs = self._runs[runs]
        refs[..., 1:] += (places - self._starts[runs])[..., None]
        if self._schedule.is_stratified:
            refs[..., 2] //= self._periods[runs]
        return refs


@dataclass(frozen=True)
class RankSlice:
    """One rank's part of each global batch."""

    rank: int
    world_size: int
    batch_size: int
    drop_last: bool
    pad_last: bool = False

    def length(self, samples: int) -> int:
        steps, left = divmod(samples, self.batch_size * self.world_size)
        if self.pad_last:
            return steps + (left > 0)
        return steps + (
            not self.drop_last and (self.rank < left or (steps > 0 and self.held_back(left, self.world_size).size > 0))
        )

    def groups(self, schedule: Schedule, epoch: int, start: int, earlier_world: int) -> Iterator[FetchGroup]:
        """This rank's groups, from the one that holds step `start`. `earlier_world` ranks took the step before it."""
        mine = slice(self.rank * self.batch_size, (self.rank + 1) * self.batch_size)
        looks_ahead = not (self.drop_last or self.pad_last) and max(self.world_size, earlier_world) > 1
        held: FetchGroup | None = None
        for group in schedule.groups(epoch, max(start - looks_ahead, 0)):
            if len(group.steps[0]) < schedule.global_batch:
                yield from self._ending(
                    held, group, mine, earlier_world if start == group.first_step else self.world_size
                )
                return
            if looks_ahead:
                group, held = held, group  # type: ignore[assignment]
            if group:
                yield FetchGroup(group.first_step, [step[mine] for step in group.steps], group.open_shards)

    def _ending(self, last_full: FetchGroup | None, rest: FetchGroup, mine: slice, world: int) -> Iterator[FetchGroup]:
        left = rest.steps[0]
        if last_full:
            # With fewer samples left than ranks, the ranks that would go without keep one back from the step before.
            step = last_full.steps[-1]
            held_back = self.held_back(len(left), world)
            left = np.concatenate([left, step[held_back]])
            kept = np.isin(np.arange(len(step)), held_back, invert=True)
            steps = [*(earlier[mine] for earlier in last_full.steps[:-1]), step[mine][kept[mine]]]
            yield FetchGroup(last_full.first_step, steps, last_full.open_shards)
        if self.pad_last and len(left):
            part, real = left[np.arange(mine.start, mine.stop) % len(left)], {rest.first_step: len(left)}
            yield FetchGroup(rest.first_step, [part], frozenset(part[:, 0].tolist()), real=real)
            return
        part = np.array_split(left, self.world_size)[self.rank]
        if len(part) and not self.drop_last:
            yield FetchGroup(rest.first_step, [part], frozenset(part[:, 0].tolist()))

    def held_back(self, left: int, world: int) -> NDArray[np.int64]:
        """The places in the last full batch that are kept back."""
        size = self.batch_size * self.world_size // world
        return (
            (np.arange(left, world) + 1) * size - 1
            if left and size > 1 and not (self.drop_last or self.pad_last)
            else np.empty(0, np.int64)
        )


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    return _scramble(count, seed).argsort()


def _permuted(places: NDArray[np.int64], count: int, seed: int) -> NDArray[np.int64]:
    """Where a random permutation of `count` numbers takes these. It is a Feistel cipher, so it needs no table."""
    bits = np.uint64(max((count.bit_length() + 1) // 2, 4))
    mask, result = (np.uint64(1) << bits) - np.uint64(1), places.astype(np.uint64).ravel()
    pending = np.arange(result.size)
    while pending.size:  # what lands past the end is enciphered again
        left, right = result[pending] >> bits, result[pending] & mask
        for key in _scramble(8, seed):
            left, right = right, left ^ (split_mix(right + key) & mask)
        result[pending] = (left << bits) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64).reshape(places.shape)


@functools.cache
def _spread(count: int) -> NDArray[np.int64]:
    """The numbers up to `count`, by their reversed bits. Any stretch of them lies evenly over the whole range."""
    return np.array(sorted(range(count), key=lambda number: f"{number:032b}"[::-1]))


def _scramble(count: int, seed: int) -> NDArray[np.uint64]:
    """Distinct random numbers. NumPy does not promise that its own streams stay the same."""
    return split_mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed))


def _even_edges(total: int, most: int) -> list[int]:
    parts = -(-total // most)
    return [total * part // parts for part in range(parts + 1)] if total else [0]


def _growing_edges(total: int) -> list[int]:
    """A small first window, so that training starts early in a running job, and then larger ones, which mix better."""
    size = min(max(-(-total // 10), min(4, -(-total // 2))), 16)
    largest = min(max(total // 3, 8), _WINDOW_SHARDS // 2)
    edges = [0]
    while edges[-1] < total:
        edges.append(total if total - edges[-1] < 1.5 * size else edges[-1] + size)
        size = min(2 * size, largest)
    return edges
