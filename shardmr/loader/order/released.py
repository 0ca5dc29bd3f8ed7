"""The order of the loader states of formats 1 and 2. Such a state finishes its epoch here, and the next has today's order.

Nothing in this file may change: `tests/test_released.py` holds it to what the releases recorded.

An epoch takes the shards in windows. A window's samples are cut into cells of consecutive samples, which are dealt into
fetch groups, each with one cell for every place in the global batch. Subsets, weights and a change of course say how
often each sample comes, and the schedule then runs on *virtual* places, which count the samples that are taken.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, pairwise, zip_longest
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmr.common.errors import FieldError, UsageError
from shardmr.common.seeds import seed_of, split_mix
from shardmr.loader.order.batching import START, STARTS_ROW, STOP, Batcher, Items, Steps, split_rows, too_few_for_ranks
from shardmr.loader.order.options import different_options
from shardmr.loader.order.places import FetchGroup, Places, by_shard, real_of_batches
from shardmr.loader.order.selection import ShardColumns, ShardTotals
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.order.shuffles import even_edges, growing_edges, permutation, scramble
from shardmr.ops.fitting import best_fit
from shardmr.ops.packing import Pack
from shardmr.storage.commits import short_hash

_WINDOW_SHARDS, _UNPACKED_BYTES = 256, 4 * 2**30
_CELL_BYTES, _LEAST_CELL_BYTES, _GROUP_BYTES, _CELL_SAMPLES = 2 * 2**20, 2**20, 256 * 2**20, 64
_LEAST_WIDTH, _LEAST_STRETCH_STEPS = 64, 32
STRETCH_SAMPLES = _STRETCH_ROWS = 2**19
_MIX_REPEATS, _AFTER_A_CHANGE = 2**20, 4099  # these keep the numbers of repeats apart
_PLAN = ("global_batch_size", "shards", "shards_known", "data")
_LOOSELY = "pass strict=False to go on with the samples that are left"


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
            edges = growing_edges(self.shards)
        else:
            order = permutation(self.shards, seed_of(self.seed, epoch)).tolist()
            edges = even_edges(self.shards, _WINDOW_SHARDS)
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
        edges = even_edges(self.steps, min(max(cell_bytes // self._sample_bytes, 1), _CELL_SAMPLES))
        lengths = np.repeat(np.diff(edges), width)
        dealt = permutation(len(lengths), self._seed)
        if self._schedule.is_stratified:  # each stretch of the window gives one cell to every group
            cells = scramble(len(lengths), self._seed).reshape(-1, width).argsort(axis=1)
            cells += width * np.arange(len(cells))[:, None]
            dealt = np.take_along_axis(cells.T, dealt.reshape(width, -1).argsort(axis=1), axis=1).ravel()
        cell_starts = np.empty_like(lengths)
        cell_starts[dealt] = np.cumsum(lengths[dealt]) - lengths[dealt]
        open_shards = frozenset(self._runs[:, 0].tolist())
        for group, (low, high) in enumerate(pairwise(edges)):
            if first_step + high <= start:
                continue
            if self._schedule.shuffle and not self._schedule.is_full:
                draws = scramble((high - low) * width, seed_of(self._seed, group)).reshape(-1, width)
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


def _permuted(places: NDArray[np.int64], count: int, seed: int) -> NDArray[np.int64]:
    """Where a random permutation of `count` numbers takes these. It is a Feistel cipher, so it needs no table."""
    bits = np.uint64(max((count.bit_length() + 1) // 2, 4))
    mask, result = (np.uint64(1) << bits) - np.uint64(1), places.astype(np.uint64).ravel()
    pending = np.arange(result.size)
    while pending.size:  # what lands past the end is enciphered again
        left, right = result[pending] >> bits, result[pending] & mask
        for key in scramble(8, seed):
            left, right = right, left ^ (split_mix(right + key) & mask)
        result[pending] = (left << bits) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64).reshape(places.shape)


@functools.cache
def _spread(count: int) -> NDArray[np.int64]:
    """The numbers up to `count`, by their reversed bits. Any stretch of them lies evenly over the whole range."""
    return np.array(sorted(range(count), key=lambda number: f"{number:032b}"[::-1]))


class Weighting:
    """Draws as many samples as one dataset has, by weight. Each comes as often as expected, rounded up or down."""

    def __init__(self, totals: Mapping[int, ShardTotals], seed: int, label: str) -> None:
        self._seed = seed
        self._by_class: Counter[int] = Counter()
        for own in totals.values():
            self._by_class.update(dict(zip(own.classes.tolist(), own.weights.tolist(), strict=True)))
        shares = np.array([own.weights @ self._class_weights(own.classes) for own in totals.values()])
        if not shares.any():
            raise FieldError(f"Every sample of {label} has the weight 0. Give some of them more.")
        counts = _rounded(shares, sum(own.count for own in totals.values()), seed)
        self.counts = dict(zip(totals, counts.tolist(), strict=True))

    def times(self, number: int, columns: ShardColumns) -> Any:
        times, seed = np.zeros(len(columns.places), np.int64), seed_of(self._seed, number)
        if self.counts[number]:
            weights = np.ones(len(times)) if columns.weights is None else columns.weights
            if columns.balance is not None:
                classes, numbers = np.unique(columns.balance, return_inverse=True)
                weights = weights * self._class_weights(classes)[numbers]
            order = permutation(len(times), seed)
            times[order] = _rounded(weights[order], self.counts[number], seed)
        return times

    def _class_weights(self, classes: Any) -> Any:
        return np.array([1 / total if (total := self._by_class[each]) else 0 for each in classes.tolist()])


def _rounded(weights: Any, total: int, seed: int) -> Any:
    """Whole numbers in proportion to the weights that add up to `total`: systematic sampling."""
    ends = np.cumsum(weights)
    return np.diff(np.floor(ends / ends[-1] * total + seed % 2**16 / 2**16).astype(np.int64), prepend=0)


def virtual_places(times: Any, before: Any) -> tuple[Any, Any]:
    """For each virtual place, its row and the number of its repeat. A row's repeats lie as far apart as they can."""
    rows = np.repeat(np.arange(len(times), dtype=np.int32), times)
    repeats = (np.arange(len(rows)) - (np.cumsum(times) - times)[rows]).astype(np.int32)
    order = np.argsort((repeats + rows / max(len(times), 1)) / times[rows], kind="stable")
    return rows[order], (repeats + _AFTER_A_CHANGE * before[rows].astype(np.int32))[order]


@dataclass
class _Batcher(Batcher):
    """One epoch's. Give it the stretches in order."""

    _left: Items | None = None
    _unfinished_row: Places | None = None

    def steps(self, samples: Items, is_last: bool) -> Iterator[Steps]:
        pack = self.options.pack
        pieces = max(int(samples.lengths.sum()) // (pack.length * _STRETCH_ROWS), 1) if pack else 1
        for low, high in pairwise(samples.size * edge // pieces for edge in range(pieces + 1)):
            self.seed, ends = seed_of(self.seed), is_last and high == samples.size
            items = self._rows(pack, samples.take(slice(low, high)), ends) if pack else samples
            items = _after(items, self._left)
            steps, left = self.batches(items, ends and not self.options.drop_last)
            self._left = items.take(left)
            yield steps

    def _pivot(self, lengths: Any) -> int:
        return self.seed % (len(lengths) + 1)

    def _order_of(self, order: Any, steps: Any) -> Any:
        return permutation(len(steps), self.seed)

    def _rows(self, pack: Pack, samples: Items, is_last: bool) -> Items:
        spans = np.zeros((samples.size, STOP + 1), np.int64)
        spans[:, :STARTS_ROW], spans[:, STOP] = samples.places, samples.lengths
        spans = spans[samples.lengths > 0]
        if pack.splits:
            spans = spans if self._unfinished_row is None else np.concatenate([self._unfinished_row, spans])
            spans, self._unfinished_row = split_rows(spans, pack.length)
            spans = np.concatenate([spans, self._unfinished_row]) if is_last and not self.options.drop_last else spans
        else:
            numbers = best_fit(spans[:, STOP], pack.length)
            spans = spans[order := np.argsort(numbers, kind="stable")]
            spans[:, STARTS_ROW] = np.diff(numbers[order], prepend=-1) != 0
        rows = Items.of(spans)
        return rows.take(permutation(rows.size, self.seed)) if self.options.shuffle else rows


def _after(items: Items, earlier: Items | None) -> Items:
    if earlier is None:
        return items
    both = (
        None if own is None else np.concatenate([old, own]) for old, own in zip(earlier[:3], items[:3], strict=True)
    )
    return Items(*both) if items.edges is None else Items.of(next(both))  # type: ignore[arg-type]


class Earlier(NamedTuple):
    """The plan that began the epoch, up to a change of course."""

    plan: "EpochPlan"
    step: int
    world_size: int
    offsets: Sequence[int]
    """For each dataset, how many parts have since been added before its own."""


@dataclass
class EpochPlan:
    shards: ShardSet
    size: float
    """The global batch size, or the global `max_total`."""
    seed: int
    epoch: int
    earlier: Earlier | None = None
    check: Callable[[], None] = lambda: None
    _open: dict[int, tuple[ShardColumns, Any, Any]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.options = self.shards.options
        self._first_step = self.earlier.step if self.earlier else 0
        self._selects = self.shards.selects or self.earlier is not None
        self._order_epoch = self.epoch * bool(self.options.shuffle)

    def length(self, rank: int, world: int) -> int:
        self.shards.check_complete()
        if not self.options.regroups:
            return self._first_step + self._rank_slice(rank, world).length(self.samples())
        count = 0
        for steps, _ in self._regrouped():
            for step in range(len(steps.bounds), steps.length):
                steps.numbers(step, world, self.options.pad_last)  # which raises if ranks would fall out of step
            count += steps.length
        return self._first_step + count

    def samples(self) -> int:
        counts = [sum(self._run(number).length for number in numbers) for numbers in self.shards.branches]
        return sum(self._quotas(counts))

    def groups(self, rank: int, world: int, start: int, earlier_world: int) -> Iterator[FetchGroup]:
        """One rank's steps from `start` on. `earlier_world` ranks took the step before."""
        start -= self._first_step
        if self.options.regroups:
            groups = self._of_rank(rank, world, start, earlier_world)
        else:
            own = self._rank_slice(rank, world).groups(self._schedule(), self._order_epoch, start, earlier_world)
            groups = map(self._real_group, own)
        for group in groups:
            if steps := group.steps[(passed := max(start - group.first_step, 0)) :]:
                real = {step + self._first_step: count for step, count in group.real.items()}
                first = self._first_step + group.first_step + passed
                yield FetchGroup(first, steps, group.open_shards, real=real)

    # The selection

    def _run(self, number: int) -> Run:
        if not self._selects:
            return Run(*self.shards.run(number, self.check))
        if self.earlier:
            count = int(self._times(number, self.shards.columns(number, self.check))[0].sum())
        elif self.options.is_weighted:
            count = self._weightings[self.shards.origins[number][0]].counts[number]
        else:
            count = self.shards.totals(number, self.check).count
        whole = self.shards.summary(number)
        size = whole.bytes * count // max(whole.count, 1) if whole.is_direct else whole.bytes * (count > 0)
        return Run(number, 0, count, size, whole.is_direct)

    @functools.cached_property
    def _weightings(self) -> list[Weighting]:
        seed, label = seed_of(self.seed, self._order_epoch, "weights"), str(self.shards.pipeline.source)
        return [Weighting({n: self.shards.totals(n) for n in own}, seed, label) for own in self.shards.branches]

    def _times(self, number: int, columns: ShardColumns) -> tuple[Any, Any]:
        """How often each of a shard's rows is to come, and how often it came before a change of course."""
        if self.options.is_weighted:
            times = self._weightings[self.shards.origins[number][0]].times(number, columns)
        else:
            times = np.ones(len(columns.places), np.int64)
        taken, left = self._handed_out
        before = taken[number][columns.places] if number in taken else np.zeros_like(times)
        if left is not None:
            return (left[number][columns.places].astype(np.int64) if number in left else 0 * times), before
        if self.shards.mix and self.shards.mix.until_all and self.earlier:
            rounds = self._rounds_done[self.shards.origins[number][0]]
            return np.maximum(times * (rounds + 1) - before, 0), before
        return np.maximum(times - before, 0), before

    @functools.cached_property
    def _rounds_done(self) -> list[int]:
        """For each dataset of a mix, how many times all that it has was handed out."""
        taken, rounds = self._handed_out[0], []
        for own in self.shards.branches:
            count = sum(self.shards.totals(number).count for number in own)
            rounds.append(sum(int(taken[number].sum()) for number in own if number in taken) // max(count, 1))
        return rounds

    def _opened(self, number: int) -> tuple[ShardColumns, Any, Any]:
        """A shard's columns, and unless each of its rows comes once, the row and the repeat of each virtual place."""
        if (found := self._open.get(number)) is None:
            columns = self.shards.columns(number, self.check)
            is_plain = not (self.earlier or self.options.is_weighted)
            rows, repeats = (None, None) if is_plain else virtual_places(*self._times(number, columns))
            found = self._open[number] = columns, rows, repeats
        return found

    def _close_others(self, numbers: frozenset[int]) -> None:
        if not numbers.issuperset(list(self._open)):
            self._open = {number: own for number, own in list(self._open.items()) if number in numbers}

    def _real(self, virtual: Places) -> Items:
        places = np.zeros((len(virtual), 3), np.int64)
        places[:, : virtual.shape[1]] = virtual
        lengths = np.empty(len(places)) if self.options.length or self.options.pack else None
        buckets = np.empty(len(places), np.uint64) if self.options.bucket_by else None
        for number, own in by_shard(places):
            (columns, rows, repeats), at = self._opened(number), places[own, 1]
            if rows is not None:
                places[own, 2], at = places[own, 2] * _MIX_REPEATS + repeats[at], rows[at]
            places[own, 1] = columns.places[at]
            for wanted, values in ((lengths, columns.length), (buckets, columns.bucket_by)):
                if wanted is not None:
                    wanted[own] = values[at]
        return Items(places, lengths, buckets)

    def _real_group(self, group: FetchGroup) -> FetchGroup:
        if not self._selects:
            return group
        self._close_others(group.open_shards)
        places = self._real(np.concatenate(group.steps)).places
        return replace(group, steps=np.split(places, np.cumsum([len(step) for step in group.steps[:-1]], dtype=int)))

    # The schedule and the batcher

    def _rank_slice(self, rank: int, world: int) -> RankSlice:
        return RankSlice(rank, world, int(self.size) // world, self.options.drop_last, self.options.pad_last)

    def _schedule(self) -> Schedule:
        width = _LEAST_WIDTH if self.options.max_total else max(int(self.size), _LEAST_WIDTH * self.options.regroups)
        shards, shuffle, is_full = self.shards, bool(self.options.shuffle), self.options.is_full
        if not shards.mix:
            return Schedule(
                len(shards.parts), self._run, shards.is_from_job, width, self.seed, shuffle, is_full=is_full
            )
        return MixSchedule(
            len(shards.parts), self._run, False, width, seed_of(self.seed if shuffle else None, shards.mix.seed), True,
            shards.branches, self._quotas, is_full=is_full, is_spread=shards.mix.each_rank,
        )  # fmt: skip

    def _quotas(self, counts: Sequence[int]) -> list[int]:
        if not (mix := self.shards.mix) or self._handed_out[1] is not None:
            return list(counts)
        return [0] * len(counts) if self.earlier and 0 in counts else _quotas_of(mix, counts, self.shards.mean_lengths)

    def _regrouped(self) -> Iterator[tuple[Steps, int]]:
        """The steps of each stretch, and how many of them to fetch together."""
        schedule, seed = self._schedule(), seed_of(self.seed, self._order_epoch, "batches")
        batcher, held = _Batcher(self.options, self.size, seed), list[Items]()
        virtual, count, together = list[Places](), 0, 1
        least = 0 if self.options.shuffle else _LEAST_STRETCH_STEPS * schedule.global_batch
        for group in schedule.groups(self._order_epoch, 0):
            self.check()
            places, is_last = np.concatenate(group.steps), len(group.steps[0]) < schedule.global_batch
            virtual.append(places[permutation(len(places), seed)] if is_last and self.options.shuffle else places)
            count, together = count + len(places), max(together, len(group.steps))
            if not (is_last or group.is_followed_by_window or count >= STRETCH_SAMPLES):
                continue
            held, virtual = [*held, self._real(np.concatenate(virtual))], []
            self._close_others(frozenset() if group.is_followed_by_window else group.open_shards)
            if is_last or count >= min(least, STRETCH_SAMPLES):
                items = functools.reduce(lambda earlier, later: _after(later, earlier), held)
                held, count = [], 0
                yield from ((steps, together) for steps in batcher.steps(items, is_last))

    def _of_rank(self, rank: int, world: int, start: int, earlier_world: int) -> Iterator[FetchGroup]:
        first, pads = 0, self.options.pad_last
        for steps, together in self._regrouped():
            firsts = range(max(start - first, 0), steps.length, together)
            open_shards = frozenset(np.flatnonzero(np.bincount(steps.items.places[:, 0])).tolist() if firsts else ())
            for low in firsts:
                own, real = [], {}
                for step in range(low, min(low + together, steps.length)):
                    numbers, is_short = steps.numbers(step, world, pads)
                    if is_short and first + step == start:
                        numbers = steps.numbers(step, earlier_world, pads)[0]
                    if is_short and pads:
                        real[first + step] = len(numbers)
                        size = len(numbers) + -len(numbers) % world if self.options.max_total else int(self.size)
                        numbers = np.resize(numbers, size)
                    if len(numbers) < world:
                        raise too_few_for_ranks(len(numbers), world)
                    own.append(steps.items.take(np.array_split(numbers, world)[rank]).places)
                yield FetchGroup(first + low, own, open_shards, real=real)
            first += steps.length

    # Changing course

    @functools.cached_property
    def _handed_out(self) -> tuple[dict[int, Any], dict[int, Any] | None]:
        """For each shard and place, how often earlier plans gave it. For an unchanged mix, also how often they would."""
        if self.earlier is None:
            return {}, None
        plan, step, world, offsets = self.earlier
        own = {origin: number for number, origin in enumerate(self.shards.origins)}
        numbers = [own[branch, at + offsets[branch]] for branch, at in plan.shards.origins]
        taken = {numbers[number]: counts.copy() for number, counts in plan._handed_out[0].items()}
        mix, was = self.shards.mix, plan.shards.mix
        is_same_mix = mix and was and (mix.weights, self.shards.sizes) == (was.weights, plan.shards.sizes)
        left: dict[int, Any] | None = {} if is_same_mix else None
        for places, is_taken in _gathered(plan._walk(step - plan._first_step, world, left is not None)):
            for number, rows in by_shard(places):
                counts, size = taken if is_taken else left, plan.shards.summary(number).count
                assert counts is not None
                counts.setdefault(numbers[number], np.zeros(size, np.uint16))
                counts[numbers[number]] += np.bincount(places[rows, 1], minlength=size).astype(np.uint16)
        return taken, left

    def _walk(self, taken: int, world: int, to_the_end: bool) -> Iterator[tuple[Places, bool]]:
        """All ranks' samples, and whether they lie in the first `taken` steps."""
        if self.options.regroups:
            first = 0
            for steps, _ in self._regrouped():
                for step in range(steps.length if to_the_end else min(steps.length, taken - first)):
                    yield (
                        steps.items.take(steps.numbers(step, world, self.options.pad_last)[0]).places,
                        first + step < taken,
                    )
                if (first := first + steps.length) >= taken and not to_the_end:
                    return
            return
        rank_slice, held_back = self._rank_slice(0, world), np.empty(0, np.int64)
        if not self.options.drop_last and taken == (samples := self.samples()) // self.size:
            held_back = rank_slice.held_back(samples % int(self.size), world)
        for group in map(self._real_group, self._schedule().groups(self._order_epoch, 0)):
            for step, places in enumerate(group.steps, group.first_step):
                is_taken = np.full(len(places), step < taken)
                is_taken[held_back[: len(places) * (step == taken - 1)]] = False
                yield places[is_taken], True
                yield from [(places[~is_taken], False)] * to_the_end
            if group.first_step + len(group.steps) >= taken and not to_the_end:
                return


def _gathered(pieces: Iterable[tuple[Places, bool]]) -> Iterator[tuple[Places, bool]]:
    """The same samples in fewer and larger arrays."""
    held: tuple[list[Places], list[Places]] = [], []
    count = 0
    for places, flag in pieces:
        held[flag].append(places)
        if (count := count + len(places)) >= STRETCH_SAMPLES:
            yield from ((np.concatenate(own), bool(flag)) for flag, own in enumerate(held) if own)
            held, count = ([], []), 0
    yield from ((np.concatenate(own), bool(flag)) for flag, own in enumerate(held) if own)


def _quotas_of(mix: Any, counts: Sequence[int], mean_lengths: Sequence[float] | None) -> list[int]:
    mix.check_none_empty(list(map(math.ceil, mean_lengths or counts)))
    weights = [weight / length for weight, length in zip(mix.weights, mean_lengths or [1] * len(counts), strict=True)]
    scale = (max if mix.until_all else min)(count / weight for count, weight in zip(counts, weights, strict=True))
    return [round(scale * weight) for weight in weights]


class ReleasedEpoch:
    """An epoch in that order, with the methods of today's plan. Each batch of an accumulated step is that of one more rank."""

    def __init__(self, state: Mapping[str, Any], shards: ShardSet, size: float, world: int, strict: bool) -> None:
        """`world` counts such ranks too."""
        options, changes = _options(shards), list(state.get("changes", ()))
        # torch.distributed.checkpoint gives back only the keys that all formats have. The hash covers the columns.
        if (was := state.get("options", [] if state["format"] == 1 else options)) != options:
            raise different_options(was, options)
        if why := _difference(state, shards, size, world):
            if strict:
                raise UsageError(why)
            if shards.options.pack and shards.options.pack.splits:
                raise UsageError(
                    f"With a state of an earlier release, {shards.options.pack} can change only between epochs."
                )
            changes.append({name: state[name] for name in ("world_size", "step", *_PLAN, "mix") if name in state})
        self._changes, self._accumulate = changes, shards.options.accumulate
        self._plan = EpochPlan(shards, size, state["seed"], state["epoch"], _rebuilt(changes, shards, state))

    def state(self, step: int, world: int) -> dict[str, Any]:
        return released_state(self._plan, step, world, self._changes)

    def samples(self) -> int:
        return self._plan.samples()

    def length(self, rank: int, world: int) -> int:
        return sum(self._plan.length(at * world + rank, world * self._accumulate) for at in range(self._accumulate))

    def groups(
        self, rank: int, world: int, start: int, earlier_world: int, check: Callable[[], None]
    ) -> Iterator[FetchGroup]:
        times = self._accumulate
        streams = (
            replace(self._plan, check=check).groups(at * world + rank, world * times, start // times, earlier_world)
            for at in range(times)
        )
        for found in zip_longest(*streams):
            groups = [group for group in found if group]
            steps = [step for each in zip(*(group.steps for group in groups), strict=True) for step in each]
            first = groups[0].first_step
            real = real_of_batches(groups[0].real, times, lambda step: len(groups[0].steps[step - first]) * world)  # noqa: B023
            shards = frozenset().union(*(group.open_shards for group in groups))
            yield FetchGroup(max(first * times, start), steps[max(start - first * times, 0) :], shards, real=real)

    def handed_out(self, step: int, world: int) -> list[int]:
        """How many samples of each dataset the epoch has had before a step."""
        plan = self._plan
        counts, branches = np.zeros(len(plan.shards.sizes), int), np.array([own for own, _ in plan.shards.origins])
        for number, taken in plan._handed_out[0].items():
            counts[branches[number]] += taken.sum()
        for places, _ in plan._walk(step // self._accumulate - plan._first_step, world, False) if step else ():
            is_first = places[:, START] == 0 if places.shape[1] > START else slice(None)
            counts += np.bincount(branches[places[is_first, 0]], minlength=len(counts))
        return counts.tolist()


def released_state(plan: EpochPlan, step: int, world: int, changes: Sequence[Any] = ()) -> dict[str, Any]:
    shards, known = plan.shards, plan.shards.known(range(len(plan.shards.parts)))
    state = {
        "format": 1, "seed": plan.seed, "shuffle": bool(shards.options.shuffle), "world_size": world, "epoch": plan.epoch,
        "step": step, "global_batch_size": plan.size, "shards": len(shards.parts), "shards_known": known,
        "data": _identity(shards, known),
    }  # fmt: skip
    if shards.mix:
        state["mix"] = {"weights": list(shards.mix.weights), "shards": shards.sizes}
    if (options := _options(shards)) or changes:
        state |= {"format": 2, "options": options, "changes": list(changes)}
    return state


def _identity(shards: ShardSet, known: int) -> str:
    """Stands for the parts' names, and for the content of the first `known`."""
    shards.index_claimed()
    contents, mix = [(summary.count, summary.digest) for summary in map(shards.summary, range(known))], shards.mix
    own = mix and (mix.weights, mix.seed, mix.until_all, *["by length"] * mix.by_length)
    extras = own, str(shards.slices or ""), [shards.totals(n).digest for n in range(known) if shards.selects]
    return short_hash([part.name for part in shards.parts], contents, *filter(None, extras))


def _options(shards: ShardSet) -> list[str]:
    return [
        *shards.options.signature(),
        *["each_rank"] * bool(shards.mix and shards.mix.each_rank),
        *["columns"] * shards.selects,
    ]


def _is_on(state: Mapping[str, Any], shards: ShardSet) -> bool:
    return state["shards"] == len(shards.parts) and state["data"] == _identity(shards, state["shards_known"])


def _difference(state: Mapping[str, Any], shards: ShardSet, size: float, world: int) -> str | None:
    """Why a state does not name a step of this loader's plan, if it does not."""
    if shards.mix and "mix" in state and (was := state["mix"]["weights"]) != list(shards.mix.weights):
        return f"This state was saved with the mix weights {was}, and not {list(shards.mix.weights)}. Use those, or {_LOOSELY}."
    if not _is_on(state, shards):
        also = ", or in their subset or columns" * shards.selects + ", or in the mix's weights or seed" * bool(
            shards.mix
        )
        return (
            f"This state was saved on other data: {state['shards']:,} shards that differ in name, number or content from "
            f"these {len(shards.parts):,}{also}. Read the same shards, or start a new epoch here with set_epoch. If "
            f"shards were added, {_LOOSELY}."
        )
    if not state["step"] or (was := state["global_batch_size"]) == size:
        return None
    if shards.options.max_total:
        what, cure = "max_total", f"max_total={was / world:g}"
    else:
        what, cure = (
            "batch size",
            f"a number of ranks that divides {was}" if was % world else f"batch_size={was // world}",
        )
    return (
        f"This state was saved mid-epoch with a global {what} of {was}, and {world} ranks of {size / world:g} make {size}. "
        f"Use {cure}, change the size between epochs, or {_LOOSELY}."
    )


def _rebuilt(changes: Sequence[Mapping[str, Any]], shards: ShardSet, position: Mapping[str, Any]) -> Earlier | None:
    """The plan of the last of these states, on those of the shards that it had."""
    if not changes:
        return None
    state, pipeline = changes[-1], shards.pipeline
    sizes = state["mix"]["shards"] if "mix" in state else shards.sizes if shards.mix else [state["shards"]]
    if shards.mix and "mix" in state and len(sizes) == len(shards.sizes):
        pipeline = pipeline._replace(source=replace(shards.mix, weights=tuple(state["mix"]["weights"])))
    options = replace(shards.options, max_total=shards.options.max_total and state["global_batch_size"])
    added = [now - was for now, was in zip(shards.sizes, sizes, strict=False)]
    for offsets in ([0] * len(added), added) if len(sizes) == len(shards.sizes) and min(added) >= 0 else ():
        only = [
            slice(own.start + first, own.start + first + size)
            for own, first, size in zip(shards.only, offsets, sizes, strict=True)
        ]
        before = ShardSet(pipeline, options, only)
        if _is_on(state, before):
            earlier = _rebuilt(changes[:-1], before, position)
            plan = EpochPlan(before, state["global_batch_size"], position["seed"], position["epoch"], earlier)
            return Earlier(plan, state["step"], state["world_size"], offsets)
    raise UsageError(
        f"The {state['shards']:,} shards of this state, with their columns, are not the first or the last of these "
        f"{len(shards.parts):,}. Mid-epoch, shards can only be added: list the new ones after the old. A state that does "
        "not note its mix's weights needs the same ones. Or start a new epoch here, with set_epoch."
    )
