"""The samples that an epoch draws, one after the other: which source has each turn, and where that source stands."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.seeds import seed_of
from shardmr.loader.order.interleave import Interleave
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.order.source_order import Arrangement, Check, Layout, Order, Pass, Passes, groups_of
from shardmr.loader.order.strata import Strata
from shardmr.loader.order.windows import Drawn, lane_shape

NONE = np.zeros(0, np.int64)
_LEAST_WIDTH = 64  # where the batches are made by columns


@dataclass(frozen=True, eq=False)
class Cursor:
    """Where a source stands in its order. All before the offset `end` has been handed out, but for the `pending`."""

    arrangement: Arrangement
    end: int = 0
    pending: Any = field(default_factory=NONE.copy)
    starts: Any = field(default_factory=NONE.copy)
    """For each of those, how many of its items have been packed already."""


class Origin(NamedTuple):
    """The start, or the last change of course. Every later step follows from it."""

    epoch: int
    step: int
    cursors: Sequence[Cursor]
    used: Sequence[int]
    """How many samples each source had given in that epoch."""
    turn: int = 0
    """Where the sources' turns go on, so that no change rounds a small share away."""


def goes_on(shards: ShardSet) -> bool:
    """Whether each source keeps its position from epoch to epoch. Otherwise each epoch starts anew."""
    return bool(shards.options.shuffle and (shards.mix or shards.options.is_weighted))


def weights_of(shards: ShardSet) -> list[float]:
    """The sources' shares of the samples."""
    if not shards.mix:
        return [1.0]
    lengths = shards.mean_lengths or [1.0] * len(shards.sources)
    shards.mix.check_none_empty(list(map(math.ceil, lengths)))
    weights = [weight / length for weight, length in zip(shards.mix.weights, lengths, strict=True)]
    return [weight / sum(weights) for weight in weights]


def new_cursors(shards: ShardSet, size: float, seed: int, round: int) -> list[Cursor]:
    options, mix = shards.options, shards.mix
    width = _LEAST_WIDTH if options.max_total else max(int(size), _LEAST_WIDTH * options.regroups)
    cursors = []
    for number, weight in enumerate(weights_of(shards)):
        layout = Layout(math.ceil(width * weight - 1e-9), 2.0 ** math.ceil(math.log2(weight) - 1e-9))
        own = seed_of(seed, mix and (mix.seed, mix.names[number])) % 2**31
        cursors.append(Cursor(Arrangement(own, round, layout, layout, shards.is_from_job)))
    return cursors


class _Source:
    """A source from a cursor on. Its draws are numbered from there, the pending ones first."""

    def __init__(self, shards: ShardSet, numbers: Sequence[int], cursor: Cursor) -> None:
        kind: Any = Strata if shards.options.is_weighted else Passes if shards.mix else Pass
        self.order: Order = kind(shards, numbers, cursor.arrangement)
        self._cursor, self.pending, self._starts, self.first = cursor, NONE, NONE, 0
        if cursor.end:
            turns, are_kept = self.order.turns_of(np.append(cursor.pending, cursor.end - 1))
            self.pending, self._starts = turns[:-1][are_kept[:-1]], cursor.starts[are_kept[:-1]]
            self.first = int(turns[-1] + are_kept[-1])

    def at(self, draws: Any, check: Check) -> tuple[Drawn, frozenset[int], Any]:
        turns, starts = draws + (self.first - len(self.pending)), np.zeros_like(draws)
        early = np.flatnonzero(draws < len(self.pending))
        turns[early], starts[early] = self.pending[draws[early]], self._starts[draws[early]]
        return *self.order.at(turns, check), starts

    def cursor_after(self, count: int, pending: Any, starts: Any) -> Cursor:
        """After so many draws, of which some are pending."""
        are_last = (pending == np.arange(count - len(pending), count)) & (starts == 0)
        kept = int(np.flatnonzero(~are_last).max(initial=-1)) + 1  # those after it are as if never drawn
        count, pending, starts = count - len(pending) + kept, pending[:kept], starts[:kept]
        cursor, later = self._cursor, np.arange(min(count, len(self.pending)), len(self.pending))
        wanted = np.concatenate([pending, later, [count - 1] * (count > len(self.pending))]).astype(np.int64)
        offsets = self.at(wanted, lambda: None)[0].offsets if len(wanted) else NONE
        offsets, end = (offsets[:-1], int(offsets[-1]) + 1) if count > len(self.pending) else (offsets, cursor.end)
        own, size = cursor.arrangement, self.order.pass_size()
        if passes := int(offsets.min(initial=end) // size):
            own = own._replace(round=own.round + passes, layout=own.later, rings=())
            offsets, end = offsets - int(passes * size), end - int(passes * size)
        return Cursor(own, end, offsets, np.concatenate([starts, self._starts[later]]))


class Course:
    """The sources from an origin on."""

    def __init__(self, shards: ShardSet, size: float, origin: Origin) -> None:
        self.shards, self.size, self.origin = shards, size, origin
        self.is_one_pass = not (shards.mix or shards.options.is_weighted)
        self.weights = weights_of(shards)
        if not self.is_one_pass:
            self.counts = [sum(map(shards.count, numbers)) for numbers in shards.sources]
            if shards.mix:
                shards.mix.check_none_empty(self.counts)
        self.sources = [_Source(shards, *own) for own in zip(shards.sources, origin.cursors, strict=True)]

    def length(self, is_first: bool) -> float:
        """The samples of an epoch, or of what the origin has left of its own."""
        counts = [max(count - used * is_first, 0) for count, used in zip(self.counts, self.origin.used, strict=True)]
        return self.shards.mix.length(counts, self.weights) if self.shards.mix else counts[0]

    @functools.cached_property
    def sample_bytes(self) -> float:
        runs = [list(map(self.shards.run, numbers)) for numbers in self.shards.sources]
        means = (sum(run.bytes for run in own) / max(sum(run.length for run in own), 1) for own in runs)
        return sum(mean * weight for mean, weight in zip(means, self.weights, strict=True))


class Taken(NamedTuple):
    """Some of an epoch's draws."""

    drawn: Drawn
    sources: Any
    starts: Any
    open_shards: frozenset[int]


class _Cycle:
    """Consecutive draws in which each source has a whole number of turns. An epoch is one, but for what fills no batch."""

    def __init__(self, first: int, before: Any, quotas: Any, turn: int) -> None:
        """`before` has each source's draws before its `first`. Its turns start at `turn`, and go round."""
        self.first, self._before, self._quotas, self._total = first, before, quotas, int(quotas.sum())
        self._turns, self._turn = Interleave(quotas), turn % self._total
        self._passed = self._turns.counts(self._turn)

    def draws(self, numbers: Any) -> tuple[Any, Any]:
        sources, turns = self._turns.at((numbers - self.first + self._turn) % self._total)
        return sources, self._before[sources] + (turns - self._passed[sources]) % self._quotas[sources]

    def counts(self, number: int) -> Any:
        rounds, turn = divmod(number - self.first + self._turn, self._total)
        return self._before + rounds * self._quotas + self._turns.counts(turn) - self._passed


class Draws:
    """One epoch's, numbered from its start or from the origin."""

    def __init__(self, course: Course, epoch: int) -> None:
        self._course, options, later = course, course.shards.options, epoch - course.origin.epoch
        self._first, self._count, self._cycles = 0, 0, list[_Cycle]()
        if course.is_one_pass:
            return
        rest, each, weights = course.length(True), course.length(False), np.array(course.weights)

        def given(cycles: int) -> Any:
            """Rounding the sum carries each source's share from cycle to cycle."""
            return (np.rint(rest * weights) + np.rint((cycles - 1) * each * weights)).astype(np.int64) * (cycles > 0)

        self._first, end = int(given(later).sum()), int(given(later + 1).sum())
        if options.drop_last and not options.regroups:  # what fills no batch starts the next epoch
            first, other = (int(own) // int(course.size) * int(course.size) for own in (given(1).sum(), round(each)))
            self._first = later and first + (later - 1) * other
            end = self._first + (other if later else first)
        self._count, cycle = end - self._first, max(int((self._first - rest - len(weights)) / each), 0)
        while (start := int(given(cycle).sum())) <= end:
            if (quotas := given(cycle + 1) - given(cycle)).any() and start + quotas.sum() > self._first:
                self._cycles.append(_Cycle(start, given(cycle), quotas, 0 if cycle else course.origin.turn))
            cycle += 1

    def __len__(self) -> int:
        if not self._course.is_one_pass:
            return self._count
        source, shards = self._course.sources[0], self._course.shards
        return sum(map(shards.count, shards.sources[0])) - source.first + len(source.pending)

    def reach(self, start: int, check: Check) -> tuple[int, bool]:
        """How far the draws from this one on are best read together, and whether the epoch ends there."""
        course, source = self._course, self._course.sources[0]
        if not isinstance(source.order, Pass):
            end = start + int(course.size) * math.prod(lane_shape(math.ceil(course.size), course.sample_bytes)) + 1
            return min(end, self._count), end >= self._count
        shift = source.first - len(source.pending)
        end, is_last = source.order.buffer_end(max(start + shift, source.first), check)
        return end - shift, is_last

    def ends_growing_window(self, count: int) -> bool:
        """Whether the next draw needs shards that a running job may have yet to make."""
        source = self._course.sources[0]
        return isinstance(source.order, Pass) and source.order.ends_growing_window(
            count + source.first - len(source.pending)
        )

    def at(self, numbers: Any, check: Check) -> Taken:
        if not len(numbers):
            return Taken(Drawn(np.zeros((0, 3), np.int64), *[NONE] * 4), NONE, NONE.copy(), frozenset())
        sources, draws = self._draws(numbers)
        pieces, starts, open_shards = [], np.zeros_like(numbers), frozenset[int]()
        for source, rows in groups_of(sources):
            drawn, shards, starts[rows] = self._course.sources[source].at(draws[rows], check)
            pieces.append((rows, drawn))
            open_shards |= shards
        return Taken(Drawn.of(pieces), sources, starts, open_shards)

    def handed_out(self, count: int, pending: Any) -> list[int]:
        """By source, of so many draws less the pending."""
        held = np.bincount(self._draws(pending)[0], minlength=len(self._course.sources))
        return (self._counts(count) - self._counts(0) - held).tolist()

    def cursors_after(self, count: int, pending: Any, starts: Any) -> list[Cursor]:
        """`pending` is in order."""
        counts, (sources, draws) = self._counts(count), self._draws(pending)
        return [
            source.cursor_after(int(counts[at]), draws[sources == at], starts[sources == at])
            for at, source in enumerate(self._course.sources)
        ]

    def _draws(self, numbers: Any) -> tuple[Any, Any]:
        """The source of each, and its number among that source's draws since the origin."""
        sources, draws = np.zeros_like(numbers), numbers + self._first
        firsts = [cycle.first for cycle in self._cycles]
        for at, rows in groups_of(np.searchsorted(firsts, draws, "right") - 1) if firsts else ():
            sources[rows], draws[rows] = self._cycles[at].draws(draws[rows])
        return sources, draws

    def _counts(self, count: int) -> Any:
        cycle = next((own for own in reversed(self._cycles) if own.first <= self._first + count), None)
        return cycle.counts(self._first + count) if cycle else np.array([count])


def rearranged(cursor: Cursor, new: Cursor, size: float) -> Cursor:
    """With the layout of a new cursor for the passes that it has not begun. `size` is that of a pass."""
    own, layout = cursor.arrangement, new.arrangement.layout
    own = own._replace(layout=own.layout if cursor.end else layout, later=own.later if cursor.end > size else layout)
    return replace(cursor, arrangement=own)
