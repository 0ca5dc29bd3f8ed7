"""The steps of one epoch: the selection, the schedule and the batcher put together."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.seeds import seed_of
from shardmr.loader.order.batching import STRETCH_SAMPLES, Batcher, Items, Steps, too_few_for_ranks
from shardmr.loader.order.schedule import FetchGroup, Places, RankSlice, Run, Schedule, permutation
from shardmr.loader.order.selection import ShardColumns, Weighting, by_shard, virtual_places
from shardmr.loader.order.shard_set import ShardSet

_LEAST_WIDTH = 64  # of the schedule that feeds a batcher
_LEAST_STRETCH_STEPS = 32  # without shuffling, a window is only one shard
_MIX_REPEATS = 2**20  # keeps the repeats of a mix apart from those of weights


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
                yield self.attached(FetchGroup(first, steps, group.open_shards, real=real))

    def attached(self, group: FetchGroup) -> FetchGroup:
        """The group, with the columns that travel with its samples."""
        if not self.shards.attaches:
            return group
        places, found = np.concatenate(group.steps), {}
        self._close_others(group.open_shards)
        for number, own in by_shard(places):
            columns, wanted = self.columns(number), places[own, 1]
            rows = zip(*(values[columns.at(wanted)].tolist() for values in columns.attached.values()), strict=True)
            for place, row in zip(wanted.tolist(), rows, strict=False):
                found[number, place] = dict(zip(columns.attached, row, strict=True))
        return replace(group, columns=found)

    def columns(self, number: int) -> ShardColumns:
        return self._opened(number)[0]

    # The selection

    def _run(self, number: int) -> Run:
        if not self._selects:
            return self.shards.run(number, self.check)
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
        return self.shards.schedule(self._run, width, self.seed, self._quotas)

    def _quotas(self, counts: Sequence[int]) -> list[int]:
        if not (mix := self.shards.mix) or self._handed_out[1] is not None:
            return list(counts)
        return [0] * len(counts) if self.earlier and 0 in counts else mix.quotas(counts, self.shards.mean_lengths)

    def _regrouped(self) -> Iterator[tuple[Steps, int]]:
        """The steps of each stretch, and how many of them to fetch together."""
        schedule, seed = self._schedule(), seed_of(self.seed, self._order_epoch, "batches")
        batcher, held = Batcher(self.options, self.size, seed), list[Items]()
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
                items = functools.reduce(lambda earlier, later: later.after(earlier), held)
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
