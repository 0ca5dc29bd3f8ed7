"""Gives fetch groups the columns that travel with their samples."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardmr.loader.order.places import FetchGroup, by_shard
from shardmr.loader.order.selection import ShardColumns
from shardmr.loader.order.shard_set import ShardSet


class Attacher:
    """It holds the columns of the shards that are open."""

    def __init__(self, shards: ShardSet, check: Callable[[], None]) -> None:
        self._shards, self._check, self._open = shards, check, dict[int, ShardColumns]()

    def __call__(self, group: FetchGroup) -> FetchGroup:
        if not self._shards.attaches:
            return group
        places, found = np.concatenate(group.steps), {}
        self._open = held = {number: own for number, own in list(self._open.items()) if number in group.open_shards}
        for number, own in by_shard(places):
            columns = held[number] = held.get(number) or self._shards.columns(number, self._check)
            wanted = places[own, 1]
            rows = zip(*(values[columns.at(wanted)].tolist() for values in columns.attached.values()), strict=True)
            for place, row in zip(wanted.tolist(), rows, strict=False):
                found[number, place] = dict(zip(columns.attached, row, strict=True))
        return replace(group, columns=found)
