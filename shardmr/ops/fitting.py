"""Chooses which whole samples share a row. Saved states depend on these choices, so a change needs a new format."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress
from operator import add
from typing import TypeVar

import numpy as np

from shardmr import native
from shardmr.formats.codecs.arrays import Array

T = TypeVar("T")

_WAITING_ROWS, _WAITING_SAMPLES = 8, 256
_WHOLE = 2**24  # a row's room, as a share
_SWAPS, _SWAPPED = 8, 8


def filled_rows(samples: Iterable[T], size_of: Callable[[T], Sequence[int]], room: Sequence[int]) -> Iterator[list[T]]:
    """Rows within several limits, from a few samples that wait at a time."""
    rest, limits = iter(samples), np.array(room)
    waiting, sizes = list[T](), np.zeros((0, len(room)), np.int64)
    while True:
        new, total = list[Sequence[int]](), sizes.sum(0).tolist()
        while wants_more(len(waiting), total, room, _WAITING_ROWS, _WAITING_SAMPLES):
            if (sample := next(rest, None)) is None:
                break
            waiting.append(sample)
            new.append(size_of(sample))
            total = list(map(add, total, new[-1]))
        if not waiting:
            return
        sizes = np.concatenate([sizes, new]) if new else sizes
        are_chosen = fill_row(sizes, limits)
        yield list(compress(waiting, are_chosen.tolist()))
        waiting, sizes = list(compress(waiting, (~are_chosen).tolist())), sizes[~are_chosen]


def row_numbers(sizes: Array, room: Sequence[int]) -> Array:
    """The same for sizes alone: the number of each one's row."""
    rows = list(filled_rows(range(len(sizes)), sizes.tolist().__getitem__, room))
    return np.repeat(np.arange(len(rows)), list(map(len, rows)))[np.argsort(list(chain.from_iterable(rows)))]


def wants_more(count: int, total: Sequence[int], room: Sequence[int], rows: int, samples: int) -> bool:
    """Whether those that wait are fewer than so many samples, or would not fill so many rows."""
    return count < samples or all(used < rows * most for used, most in zip(total, room, strict=True))


def fill_row(sizes: Array, room: Array) -> Array:
    """Which samples make the next row. `sizes` has a line for each, oldest first, and a column for each limit.

    The oldest starts the row, so that none waits long. Large samples come next, while small ones are left to fill gaps,
    and then the others as they came, which keeps the data's own balance between the limits. Last, samples are swapped for
    ones that fill the row better. A limit counts the more, the more of it the waiting samples need.
    No sample may be larger than a row.
    """
    if native.fit:
        return np.frombuffer(native.fit.fill_row(*(np.ascontiguousarray(own, np.int64) for own in (sizes, room))), bool)
    shares = (sizes / room * _WHOLE).astype(np.int64)
    needs = shares.sum(0)
    worth = (shares * ((needs * 256 // max(needs.max(), 1)) ** 4 >> 24)).sum(1)
    firsts = np.where(shares.max(1) > _WHOLE // 3, -worth, 0)
    firsts[0] = -(2**62)
    order = np.argsort(firsts, kind="stable")
    sizes, worth, is_free = sizes[order], worth[order], np.ones(len(order), bool)
    for swaps in range(_SWAPS + 1):
        while len(fitting := np.flatnonzero(is_free & (sizes <= room).all(1))):
            fitting = fitting[(sizes[fitting].cumsum(0) <= room).all(1)]
            is_free[fitting], room = False, room - sizes[fitting].sum(0)
        inside, outside = np.flatnonzero(~is_free)[1:][-_SWAPPED:], np.flatnonzero(is_free)
        fits = (sizes[outside] - sizes[inside, None] <= room).all(2)
        gains = fits * (worth[outside] - worth[inside, None])
        if swaps == _SWAPS or gains.max(initial=0) <= 0:
            break
        old, new = divmod(int(gains.argmax()), len(outside))
        is_free[inside[old]], is_free[outside[new]] = True, False
        room = room + sizes[inside[old]] - sizes[outside[new]]
    are_chosen = np.empty(len(order), bool)
    are_chosen[order] = ~is_free
    return are_chosen


def best_fit(lengths: Array, capacity: int) -> Array:
    """By length alone, a row for each sequence: the longest first, each into the row that it fills best."""
    order = np.argsort(-lengths, kind="stable")
    negated, counts = np.unique(-lengths, return_counts=True)
    rows = np.empty(len(lengths), np.int64)
    rows_by_room: dict[int, list[Array]] = {}
    rooms: list[int] = []
    made = done = 0
    for length, left in zip((-negated).tolist(), counts.tolist(), strict=True):
        while left:
            if (at := bisect_left(rooms, length)) == len(rooms):
                room, own = capacity, np.arange(made, made := made - (-left // (capacity // length)))
            else:
                room, own = rooms[at], rows_by_room[rooms[at]].pop()
                if not rows_by_room[room]:
                    del rows_by_room[rooms.pop(at)]
            each = room // length
            taken = min(len(own) * each, left)
            rows[order[done : done + taken]] = own[:taken] if each == 1 else own[np.arange(taken) // each]
            done, left, (filled, rest) = done + taken, left - taken, divmod(taken, each)
            begun = filled + bool(rest)
            for used, some in ((each, own[:filled]), (rest, own[filled:begun]), (0, own[begun:])):
                if len(some) and (remains := room - used * length):
                    if remains not in rows_by_room:
                        insort(rooms, remains)
                    rows_by_room.setdefault(remains, []).append(some)
    return rows
