"""Deals a source's shards to the lanes, anew for each pass. Saved states name its pieces, so it must never change.

The shards lie on a line in their listed order. A pass has some *phases*, and in each a lane reads one stretch of the line. So at
any time the lanes read from all over the data, even if it is stored by class. And in a pass each lane does, so that a filter
leaves about as much to each. A shard that a cut falls in is shared.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.seeds import seed_of
from shardmr.loader.order.shuffles import evenly_shuffled, growing_edges, permutation


class Piece(NamedTuple):
    """A part's samples from `low` to `high`, if all of it measures `whole`."""

    part: int
    low: int
    high: int
    whole: int

    @property
    def is_whole(self) -> bool:
        return self.high - self.low == self.whole

    def within(self, size: int) -> tuple[int, int]:
        """The same share of another measure."""
        return self.low * size // self.whole, self.high * size // self.whole


class Dealer:
    def __init__(
        self, sizes: Any, lanes: int, phases: int, seed: int, can_enter: bool, job_order: Sequence[int] = ()
    ) -> None:
        """With a `job_order`, the first pass takes the shards in that, a few at a time.

        Unless a reader `can_enter` a shard anywhere, lanes that share one are put on the same rank where that is possible.
        """
        self._sizes, self._lanes, self._seed = np.asarray(sizes, np.int64), lanes, seed
        self._phases, self._can_enter, self._job_order = phases, can_enter, np.array(job_order, np.int64)
        self._lines: dict[int, list[tuple[Any, Any, Any, int]]] = {}
        self._kept = 255 if len(self._sizes) < lanes else 7  # in very small data, the lanes are many passes apart

    def pieces(self, round: int, lane: int) -> list[Piece]:
        """A lane's share of a pass, in the order in which it reads them."""
        if (lines := self._lines.get(round)) is None:
            self._lines = dict([*list(self._lines.items())[-self._kept :], (round, lines := self._lines_of(round))])
        found = []
        for parts, edges, stretches, start in lines:
            total = int(edges[-1])
            for phase, (low, high) in enumerate((stretches[lane] + start).tolist()):
                if low == high:
                    continue
                own = [
                    *_between(parts, edges, low, min(high, total)),
                    *_between(parts, edges, max(low - total, 0), high - total),
                ]
                if len(own) > 1:
                    own = [own[at] for at in permutation(len(own), seed_of(self._seed, round, lane, phase)).tolist()]
                found += own
        return found

    def _lines_of(self, round: int) -> list[tuple[Any, Any, Any, int]]:
        seed, count = seed_of(self._seed, round), len(self._sizes)
        if len(self._job_order) and not round:
            return [
                self._line(self._job_order[low:high], 0, seed + low, 1) for low, high in pairwise(growing_edges(count))
            ]
        is_shared = count < self._lanes and not self._can_enter
        return [self._line(evenly_shuffled(count, seed) if is_shared else np.arange(count), round, seed, self._phases)]

    def _line(self, parts: Any, round: int, seed: int, phases: int) -> tuple[Any, Any, Any, int]:
        """The parts, their edges, each lane's stretch in each phase, and where the stretches start."""
        edges, lanes = np.append(0, np.cumsum(self._sizes[parts])), np.arange(self._lanes)
        total = int(edges[-1])
        # A lane gets as many as it has places in this pass of the sequence. With counts, passes are then exact epochs.
        shares = total // self._lanes + ((lanes - round * total % self._lanes) % self._lanes < total % self._lanes)
        is_shared = len(parts) < self._lanes and not self._can_enter
        order = _by_rank(self._lanes, seed) if is_shared else permutation(self._lanes, seed % 2**64)
        sizes = np.diff(shares[:, None] * np.arange(phases + 1) // phases)
        # The line has a slot for each lane, with a stretch for each phase. From phase to phase, all lanes move on by some slots.
        owners = order[(lanes[:, None] + np.arange(phases) * self._lanes // phases) % self._lanes], np.arange(phases)
        ends = np.empty_like(sizes)
        ends[owners] = np.cumsum(sizes[owners]).reshape(sizes.shape)
        stretches = np.stack([ends - sizes, ends], 2)[:, evenly_shuffled(phases, seed)]
        return parts, edges, stretches, 0 if is_shared else seed % total


def _between(parts: Any, edges: Any, low: int, high: int) -> list[Piece]:
    first, end = int(edges.searchsorted(low, "right")) - 1, int(edges.searchsorted(high))
    bounds = (
        zip(parts[first:end].tolist(), pairwise(edges[first : end + 1].tolist()), strict=False) if low < high else ()
    )
    return [
        Piece(part, max(low, start) - start, min(high, stop) - start, stop - start)
        for part, (start, stop) in bounds
        if stop > start
    ]


def _by_rank(lanes: int, seed: int) -> Any:
    return (_grouped(lanes) + seed % lanes) % lanes


@functools.cache
def _grouped(lanes: int) -> Any:
    """The lanes, so that those of one rank are neighbours for 2, 4 or 8 ranks, and for as many more as can be."""
    return np.array(sorted(range(lanes), key=lambda lane: (lane % 2, lane % 4, lane % 8, lane % 24, lane % 48)))
