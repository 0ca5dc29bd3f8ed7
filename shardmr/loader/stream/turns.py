"""Says which branch of a mix has each place of the sequence. It follows from the place alone, so ranks need not talk."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmr.loader.order.shuffles import GOLDEN
from shardmr.plan.for_stream import Branch

_ROUNDS = 64  # that are worked out together
_RAMP_PIECES = 32
_HALF = 0.5 + 2**-20 * GOLDEN  # no plain weight lands on it exactly


class Turns:
    """A branch's n-th turn is due when its weight has added up to n and a half. The turns come as they are due.

    The turns of each round of the lanes are then rotated, or a source might always fall on the same lanes.
    """

    def __init__(self, branches: Sequence[Branch], lanes: int) -> None:
        mixes = [shares for branch in branches for shares, _ in branch.shares]
        knots = sorted({0, *(start for shares in mixes for start in shares.starts)})
        if any(shares.interpolates for shares in mixes):  # nested ramps make curves
            pieces = ((low, high, at) for low, high in itertools.pairwise(knots) for at in range(_RAMP_PIECES))
            knots = sorted({knots[-1], *(low + (high - low) * at // _RAMP_PIECES for low, high, at in pieces)})
        self._lanes, self._knots, spans = lanes, np.array(knots), np.diff(knots)[:, None]
        self._weights = np.array([[branch.weight(knot) for branch in branches] for knot in knots])
        ends = np.array([[branch.weight(knot, True) for branch in branches] for knot in knots])[1:]
        none = np.zeros((1, len(branches)))
        self._slopes = np.concatenate([(ends - self._weights[:-1]) / spans, none])
        self._sums = np.concatenate([none, np.cumsum((self._weights[:-1] + ends) / 2 * spans, 0)])
        self._pages: dict[int, tuple[Any, Any, list[int]]] = {}

    def at(self, place: int) -> int:
        page, within = divmod(place, _ROUNDS * self._lanes)
        return self._page(page)[2][within]

    def counts(self, places: int) -> list[int]:
        """How many of the first places each branch has."""
        page, within = divmod(places, _ROUNDS * self._lanes)
        before, turns, _ = self._page(page)
        return (before + np.bincount(turns[:within], minlength=len(before))).tolist()

    def _page(self, page: int) -> tuple[Any, Any, list[int]]:
        if (found := self._pages.get(page)) is None:
            self._pages = dict([*list(self._pages.items())[-2:], (page, found := self._worked_out(page))])
        return found

    def _worked_out(self, page: int) -> tuple[Any, Any, list[int]]:
        size, count = _ROUNDS * self._lanes, self._weights.shape[1]
        times = np.arange(max(page * size - count, 0), (page + 1) * size + count + 1)
        knots = self._knots.searchsorted(times, "right") - 1
        since = (times - self._knots[knots])[:, None]
        sums = self._sums[knots] + since * (self._weights[knots] + self._slopes[knots] * since / 2) + _HALF
        had = np.maximum.accumulate(np.floor(sums).astype(np.int64))
        ticks, branches = np.nonzero(np.diff(had, axis=0))
        way = (had[ticks + 1, branches] - sums[ticks, branches]) / (sums[ticks + 1, branches] - sums[ticks, branches])
        due, first = branches[np.lexsort((way, ticks))], page * size - had[0].sum()
        turns = self._rotated(due[first : first + size].reshape(_ROUNDS, -1), page * _ROUNDS).ravel()
        return had[0] + np.bincount(due[:first], minlength=count), turns, turns.tolist()

    def _rotated(self, rounds: Any, first: int) -> Any:
        """By as little as spreads each branch over the lanes, since each rotation may cost a stretch a sample of its share."""
        lanes, numbers = np.arange(self._lanes), np.arange(first, first + _ROUNDS)[:, None]

        def within(most: int) -> tuple[Any, Any]:
            step = next(own for own in itertools.count(round(most * GOLDEN)) if math.gcd(own, most) == 1)
            turns = np.take_along_axis(rounds, (lanes + numbers * step % most) % self._lanes, 1)
            counts = np.bincount((turns * self._lanes + lanes).ravel(), minlength=(rounds.max() + 1) * self._lanes)
            return turns, counts.reshape(-1, self._lanes).var(1)

        best = within(self._lanes)[1]
        tried = (within(most) for most in range(1, self._lanes + 1) if not self._lanes % most)
        return next(turns for turns, spread in tried if (spread <= 1.5 * best + 0.25).all())
