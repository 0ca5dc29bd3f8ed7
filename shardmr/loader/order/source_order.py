"""One source's order: pass after pass over all its samples, each shuffled anew. No batch size or weight changes it.

A sample has two numbers there. Its *offset* counts all stored samples, and is what a state saves. Its *turn* counts those
that the subset keeps.
"""

import functools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardmr.common.seeds import seed_of
from shardmr.loader.order.places import Run
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.order.shuffles import even_edges, growing_edges, hashed, permutation, permuted
from shardmr.loader.order.windows import Drawn, Table, Window, in_portion

WINDOW_SHARDS, UNPACKED_BYTES = 256, 4 * 2**30
_LEAST_WINDOW_SHARDS = 32
_FEW = 256

Check = Callable[[], None]


class Layout(NamedTuple):
    """How a pass is arranged for reading."""

    width: int
    """Its number of lanes: about the source's samples in a step."""
    share: float
    """Of all the shards that may be open at once."""


class Arrangement(NamedTuple):
    """All that decides a source's order, besides its shards."""

    seed: int
    round: int
    """The number of the pass from whose start offsets count."""
    layout: Layout
    later: Layout
    """For the passes after that."""
    is_from_job: bool
    """Whether pass 0 takes the shards in the order in which a job makes them."""
    rings: tuple[tuple[int, int], ...] = ()
    """If shards were added during that pass, the first and the number of those that it had at each time. It ends those first."""


class Order(Protocol):
    def at(self, turns: Any, check: Check) -> tuple[Drawn, frozenset[int]]:
        """With the shards that are open for those turns."""

    def turns_of(self, offsets: Any) -> tuple[Any, Any]:
        """For each offset, the number of turns before it, and whether it has one."""

    def pass_size(self) -> float:
        """In offsets."""


def groups_of(keys: Any) -> Iterator[tuple[int, Any]]:
    """Each value, with its rows."""
    if len(keys) and keys.min() == keys.max():
        return iter([(int(keys[0]), np.arange(len(keys)))])
    order = np.argsort(keys, kind="stable")
    return (
        (int(keys[rows[0]]), rows) for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(rows)
    )


class _Span(NamedTuple):
    """Where a window ends: among a pass's shards, in offsets, and in turns."""

    shards: int
    offset: int
    turn: int


class Pass:
    """It asks for a shard no sooner than needed, since a job may have yet to make it. Any thread may use it."""

    def __init__(self, shards: ShardSet, numbers: Sequence[int], own: Arrangement, is_mixed: bool = False) -> None:
        self._shards, self._own, options = shards, own, shards.options
        self._order, self._edges = list[int](), [0]
        self._seeds: list[tuple[int, bool]] = []
        """For each edge: a seed, and whether it starts a full permutation."""
        self._are_late: list[bool | None] = []
        """For each shard of the order, which portion of it comes there, if not all."""
        inner = range(0)
        for first, count in (*own.rings, (0, len(numbers))):
            ring = [numbers[at] for at in range(first, first + count) if at not in inner]
            inner, seed = range(first, first + count), int(_seeds_of(own, [own.round], count)[0])
            is_full = options.is_full or (is_mixed and _are_few(shards, ring))
            are_late: list[bool | None] = [None] * len(ring)
            if is_full or not options.shuffle:
                edges = [0, len(ring)] if is_full else list(range(len(ring) + 1))
            elif own.is_from_job and not own.round:
                ring, edges = shards.in_job_order(ring), growing_edges(len(ring))
                if (
                    len(edges) > 2 and len(ring) <= WINDOW_SHARDS
                ):  # these windows are small, so one over all ends the pass
                    are_late = [at >= len(ring) for at in range(2 * len(ring))]
                    ring, edges = ring * 2, [*edges, 2 * len(ring)]
            else:
                ring = [ring[at] for at in permutation(len(ring), seed).tolist()]
                edges = even_edges(len(ring), max(round(WINDOW_SHARDS * own.layout.share), _LEAST_WINDOW_SHARDS))
            self._seeds += [(seed if is_full else seed_of(seed, edge), is_full) for edge in edges[:-1]]
            self._edges += [len(self._order) + edge for edge in edges[1:]]
            self._order += ring
            self._are_late += are_late
        self._spans, self._windows = [_Span(0, 0, 0)], dict[int, Window]()

    def at(self, turns: Any, check: Check) -> tuple[Drawn, frozenset[int]]:
        pieces, open_shards = [], frozenset[int]()
        spans = self._reaching(lambda span: span.turn > turns.max(), check)
        for number, rows in groups_of(np.searchsorted([span.turn for span in spans], turns, "right") - 1):
            window, own = self._window(number, check), turns[rows] - spans[number].turn
            buffers, edges = window.buffers_of(own)
            for buffer, inside in groups_of(buffers):
                drawn = window.buffer(buffer).take(own[inside] - edges[buffer])
                pieces.append((rows[inside], drawn._replace(offsets=drawn.offsets + spans[number].offset)))
            open_shards |= window.table.shards
        return Drawn.of(pieces), open_shards

    def turns_of(self, offsets: Any) -> tuple[Any, Any]:
        turns, are_kept = np.zeros_like(offsets), np.zeros(len(offsets), bool)
        spans = self._reaching(lambda span: span.offset > offsets.max(), lambda: None)
        for number, rows in groups_of(np.searchsorted([span.offset for span in spans], offsets, "right") - 1):
            turns[rows] = spans[number].turn
            if number < len(spans) - 1:
                own, are_kept[rows] = self._window(number, lambda: None).kept_before(
                    offsets[rows] - spans[number].offset
                )
                turns[rows] += own
        return turns, are_kept

    def pass_size(self) -> float:
        """It is the only one."""
        return math.inf

    def buffer_end(self, turn: int, check: Check) -> tuple[int, bool]:
        """The turn after the buffer that has this one, and whether the pass ends there."""
        spans = self._reaching(lambda span: span.turn > turn, check)
        if (end := spans[-1].turn) > turn:
            number = bisect_right(spans, turn, key=lambda span: span.turn) - 1
            buffers, edges = self._window(number, check).buffers_of(np.array([turn - spans[number].turn]))
            end = spans[number].turn + int(edges[buffers[0] + 1])
        return end, end == spans[-1].turn and spans[-1].shards == len(self._order)

    def ends_growing_window(self, turn: int) -> bool:
        is_growing = self._shards.options.shuffle and self._own.is_from_job and not self._own.round
        return bool(is_growing) and any(span.turn == turn for span in self._spans)

    def _reaching(self, is_enough: Callable[[_Span], bool], check: Check) -> list[_Span]:
        spans = list(self._spans)
        while not is_enough(spans[-1]) and spans[-1].shards < len(self._order):
            (at, offset, turn), unpacked = spans[-1], 0
            stop = self._edges[edge := bisect_right(self._edges, at)]
            while at < stop and (unpacked < UNPACKED_BYTES * self._own.layout.share or self._seeds[edge - 1][1]):
                run, at = self._shards.run(self._order[at], check), at + 1
                length, count = self._sizes(run, self._are_late[at - 1], check)
                offset, turn, unpacked = (
                    offset + length,
                    turn + count,
                    unpacked + run.bytes * (count and not run.is_direct),
                )
            spans.append(_Span(at, offset, turn))
        self._spans = max(spans, self._spans, key=len)
        return spans

    def _sizes(self, run: Run, is_late: bool | None, check: Check) -> tuple[int, int]:
        """How many samples a portion stores, and how many of them are kept."""
        count = self._shards.count(run.shard, check)
        if is_late is None:
            return run.length, count
        are_in = in_portion(run, is_late)
        kept = are_in if count == run.length else are_in[self._kept(run, check)]
        return int(are_in.sum()), int(kept.sum())

    def _kept(self, run: Run, check: Check) -> Any:
        return self._shards.kept(run.shard, self._shards.columns(run.shard, check).places)

    def _window(self, number: int, check: Check) -> Window:
        if (window := self._windows.get(number)) is None:
            low, high = (span.shards for span in self._spans[number : number + 2])
            runs, options = [self._shards.run(own, check) for own in self._order[low:high]], self._shards.options
            edge = bisect_right(self._edges, low) - 1
            seed, is_full = self._seeds[edge]
            seed = (seed + low - self._edges[edge]) % 2**64
            window = Window(
                Table(self._shards, runs, check, self._are_late[low]),
                self._own.layout.width,
                seed if options.shuffle else None,
                is_full,
            )
            self._windows = dict([*list(self._windows.items())[-1:], (number, window)])
        return window


class Passes:
    """One after the other, for ever. All the shards must be there."""

    def __init__(self, shards: ShardSet, numbers: Sequence[int], own: Arrangement) -> None:
        self._shards, self._numbers, self._own = shards, numbers, own
        self._size = sum(shards.run(number).length for number in numbers)
        self._count = sum(map(shards.count, numbers))
        self._pass = functools.lru_cache(2)(self._made)
        self._few = Table(shards, list(map(shards.run, numbers)), lambda: None) if _are_few(shards, numbers) else None

    def pass_size(self) -> float:
        return self._size

    def at(self, turns: Any, check: Check) -> tuple[Drawn, frozenset[int]]:
        rounds, turns = np.divmod(turns, self._count)
        pieces, open_shards = [], frozenset[int]()
        # The passes of a small source are made all at once, but for one that has rings.
        for number, rows in groups_of(np.where(rounds >= bool(self._own.rings), -1, 0) if self._few else rounds):
            drawn, shards = (
                self._of_few(rounds[rows], turns[rows]) if number < 0 else self._pass(number).at(turns[rows], check)
            )
            pieces.append((rows, drawn))
            open_shards |= shards
        drawn = Drawn.of(pieces)
        drawn.places[:, 2] = rounds + self._own.round
        return drawn._replace(offsets=drawn.offsets + rounds * self._size), open_shards

    def turns_of(self, offsets: Any) -> tuple[Any, Any]:
        rounds, offsets = np.divmod(offsets, self._size)
        turns, are_kept = rounds * self._count, np.zeros(len(offsets), bool)
        for number, rows in groups_of(rounds):
            own, are_kept[rows] = self._pass(number).turns_of(offsets[rows])
            turns[rows] += own
        return turns, are_kept

    def _made(self, number: int) -> Pass:
        own = self._own
        own = own._replace(round=own.round + number, layout=own.later, rings=()) if number else own
        return Pass(self._shards, self._numbers, own, is_mixed=True)

    def _of_few(self, rounds: Any, turns: Any) -> tuple[Drawn, frozenset[int]]:
        """As their `Pass` has them."""
        table, (rounds, rows) = self._few, np.unique(rounds, return_inverse=True)
        assert table
        offsets = np.tile(np.arange(self._size), len(rounds))
        seeds = _seeds_of(self._own, rounds + self._own.round, len(self._numbers))
        stored = permuted(offsets, self._size, seeds.repeat(self._size))
        if table.is_kept is not None:
            stored, offsets = stored[table.is_kept[stored]], offsets[table.is_kept[stored]]
        rows = rows * self._count + turns
        return table.drawn(stored[rows], offsets[rows]), table.shards


def _are_few(shards: ShardSet, numbers: Sequence[int]) -> bool:
    return bool(shards.options.shuffle) and sum(shards.run(number).length for number in numbers) <= _FEW


def _seeds_of(own: Arrangement, rounds: Any, shards: int) -> Any:
    return hashed(rounds, seed_of(own.seed, shards))
