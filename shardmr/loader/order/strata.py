"""A source's order under `weights` and `balance`.

Samples with the same class and weight make a *stratum*. The strata take turns by their weights, and each goes through its
own samples in a new order every time. So every stretch has the shares, and no sample repeats before its like have come.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmr.common.errors import FieldError
from shardmr.common.seeds import seed_of
from shardmr.loader.order.interleave import Interleave
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.order.shuffles import hashed, joined_ranges, permutation, permuted
from shardmr.loader.order.source_order import UNPACKED_BYTES, Arrangement, Check
from shardmr.loader.order.windows import Drawn, Table

_WEIGHT_BITS = 8  # weights that agree in so many count as their mean


class Strata:
    def __init__(self, shards: ShardSet, numbers: Sequence[int], own: Arrangement) -> None:
        self._seed = own.seed
        runs = [shards.run(numbers[at]) for at in permutation(len(numbers), own.seed).tolist()]
        self._table = Table(shards, runs, lambda: None)
        found = [_strata_of(shards, run.shard) for run in runs]
        keys, numbered = np.unique(np.concatenate([each[0] for each in found]), return_inverse=True)
        classes: Any = np.zeros(len(keys), np.uint64)
        classes[numbered] = np.concatenate([each[1] for each in found])
        by_class = np.argsort(np.argsort(classes, kind="stable"))
        numbered, classes = by_class[numbered], np.sort(classes)
        sizes, weights = (
            np.bincount(numbered, np.concatenate([each[at] for each in found]), len(keys)) for at in (2, 3)
        )
        if not weights.any():
            raise FieldError(f"Every sample of {shards.pipeline.source} has the weight 0. Give some of them more.")
        classes = np.unique(classes, return_inverse=True)[1]
        shares = weights / np.maximum(np.bincount(classes, weights), 1e-300)[classes]
        # If a step cannot have every stratum, the same ones must not always share a step.
        self._turns = Interleave(shares, seed_of(own.seed, "strata") if len(keys) > own.layout.width else None)
        self._sizes = sizes.astype(np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._members = np.empty(self._sizes.sum(), np.min_scalar_type(self._table.size))
        # Shards that have to be unpacked cannot all be open. A stratum then ends one window of them before the next.
        unpacked = np.cumsum([0, *(run.bytes * (not run.is_direct) for run in runs)])
        self._windows = (unpacked[:-1] // (UNPACKED_BYTES * own.layout.share)).astype(int)
        self._shards = np.array([run.shard for run in runs])
        filled, edges, passed = self._starts.copy(), [], 0
        for at, (own_keys, _, counts, _, places) in enumerate(found):
            if not at or self._windows[at] != self._windows[at - 1]:
                edges.append(filled.copy())
            strata, passed = numbered[passed : passed + len(own_keys)], passed + len(own_keys)
            self._members[joined_ranges(filled[strata], counts)] = places.astype(np.int64) + self._table.starts[at]
            filled[strata] += counts
        self._edges = np.unique(np.concatenate([*edges, filled]))

    def at(self, turns: Any, check: Check) -> tuple[Drawn, frozenset[int]]:
        strata, own = self._turns.at(turns)
        rounds, own = np.divmod(own, self._sizes[strata])
        own += self._starts[strata]
        pieces = np.searchsorted(self._edges, own, "right") - 1
        low, high = self._edges[pieces], self._edges[pieces + 1]
        stored = self._members[low + permuted(own - low, high - low, hashed(rounds, hashed(low, self._seed)))].astype(
            np.int64
        )
        drawn = self._table.drawn(stored, turns)
        drawn.places[:, 2] = rounds
        windows = self._windows[np.searchsorted(self._table.starts, stored, "right") - 1] if self._windows[-1] else 0
        return drawn, frozenset(self._shards[np.isin(self._windows, windows)].tolist())

    def turns_of(self, offsets: Any) -> tuple[Any, Any]:
        return offsets, np.ones(len(offsets), bool)

    def pass_size(self) -> float:
        return math.inf


def _strata_of(shards: ShardSet, number: int) -> tuple[Any, Any, Any, Any, Any]:
    """For each stratum of a shard: its key, class, number of samples and weight. Then their places, by stratum."""
    columns = shards.columns(number)
    count, places = len(columns.places), shards.kept(number, columns.places)
    classes = np.zeros(count, np.uint64) if columns.balance is None else columns.balance
    weights = np.ones(count) if columns.weights is None else columns.weights
    keys = classes ^ hashed(weights.view(np.uint64) >> np.uint64(52 - _WEIGHT_BITS), 0)
    keys, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    order = np.argsort(which.astype(np.min_scalar_type(len(keys))), kind="stable")
    places = places[order].astype(np.min_scalar_type(places.max(initial=0)))
    return (
        keys,
        classes[order[np.cumsum(counts) - counts]],
        counts.astype(np.int32),
        np.bincount(which, weights, len(keys)),
        places,
    )
