"""Takes turns among weighted sources, so that every stretch has their shares to about one sample.

The sources are split into two halves of about equal weight, those again, and so on. Each split carries its rounding from
turn to turn. So the source of any turn, and each one's count before it, follow from the turn's number alone.
"""

from typing import Any

import numpy as np

from shardmr.loader.order.shuffles import hashed

_BITS = 24


class Interleave:
    def __init__(self, weights: Any, seed: int | None = None) -> None:
        """With a `seed`, each source's turn lies at random within the stretch in which it is due, and no pattern repeats."""
        self._seed, weights = seed, np.asarray(weights, float)
        self._size, self._sources = len(weights), np.flatnonzero(weights > 0)
        sums = np.append(0, np.cumsum(weights[self._sources]))
        # Each level has, for each of its nodes, its first source, whether it is one alone, and where its halves lie in
        # the next level: the lighter one, which has that share, and the other.
        self._levels = []
        low, high = np.zeros(1, int), np.full(1, len(self._sources))
        while len(self._sources) and (high - low > 1).any():
            half, is_leaf = (sums[low] + sums[high]) / 2, high - low == 1
            middle = np.searchsorted(sums, half)
            middle -= sums[middle] - half > half - sums[middle - 1]
            middle = np.where(is_leaf, high, np.minimum(np.maximum(middle, low + 1), high - 1))
            shares = np.where(is_leaf, 1, (sums[middle] - sums[low]) / (sums[high] - sums[low] + 1e-300))
            left = np.cumsum(2 - is_leaf) - (2 - is_leaf)
            is_left = shares <= 0.5
            light, heavy = left + (~is_left & ~is_leaf), left + is_left
            self._levels.append((light, heavy, np.minimum(shares, 1 - shares)))
            low = np.stack([low, middle], 1)[np.stack([np.ones_like(is_leaf), ~is_leaf], 1)]
            high = np.append(low[1:], high[-1])

    def at(self, turns: Any) -> tuple[Any, Any]:
        """The source of each turn, and how many turns it has had before."""
        nodes = np.zeros(len(turns), int)
        for depth, (light, heavy, shares) in enumerate(self._levels):
            before, is_light = self._of_lighter(turns, shares[nodes], nodes, depth)
            nodes, turns = np.where(is_light, light[nodes], heavy[nodes]), np.where(is_light, before, turns - before)
        return self._sources[nodes], turns

    def counts(self, turns: int) -> Any:
        """How many of the first turns each source has."""
        own, found = np.array([turns]), np.zeros(self._size, np.int64)
        for depth, (light, heavy, shares) in enumerate(self._levels):
            before = self._of_lighter(own, shares, np.arange(len(own)), depth)[0]
            below = np.zeros(max(light[-1], heavy[-1]) + 1, np.int64)
            below[light] = before
            below[heavy], own = own - before, below
        found[self._sources] = own[: len(self._sources)]
        return found

    def _of_lighter(self, turns: Any, shares: Any, nodes: Any, depth: int) -> tuple[Any, Any]:
        """How many turns the lighter half has had before each of these, and whether it has that one."""
        if self._seed is None:
            before = (turns * shares + 0.5).astype(np.int64)
            return before, ((turns + 1) * shares + 0.5).astype(np.int64) > before
        parts = np.maximum(np.rint(shares * 2**_BITS).astype(np.int64), 1)
        due = turns * parts >> _BITS
        first, end = (-(-(own << _BITS) // parts) for own in (due, due + 1))
        draws = hashed(due, hashed(nodes * 256 + depth, self._seed)) >> np.uint64(1)
        chosen, is_split = first + draws.astype(np.int64) % (end - first), shares > 0
        return (due + (turns > chosen)) * is_split, (turns == chosen) & is_split
