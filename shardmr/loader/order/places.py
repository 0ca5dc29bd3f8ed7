"""How the loader names samples, and the steps that it fetches together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int64]
"""Samples, each as a shard's number and a place in that shard, along the last axis.

A third number tells a sample's repeats apart. Three more make it a span of a packed row: whether it starts the row, and
its first and last item.
"""


class Run(NamedTuple):
    """The consecutive samples of a shard that a loader may draw from."""

    shard: int
    first: int
    length: int
    bytes: int
    is_direct: bool


@dataclass(frozen=True)
class FetchGroup:
    """Consecutive steps that are fetched together."""

    first_step: int
    steps: Sequence[Places]
    open_shards: frozenset[int]
    """The shards that this group and later ones of its window may need."""
    is_followed_by_window: bool = False
    """Whether the next group belongs to another window, whose shards may have to be waited for."""
    real: Mapping[int, int] = field(default_factory=dict)
    """For each step that was padded, how many samples of the global batch count."""
    columns: Mapping[tuple[int, int], Mapping[str, Any]] = field(default_factory=dict)
    """The values that travel with each sample."""
    is_dense: bool = False
    """Whether its samples lie in stretches whose neighbours other groups or ranks will fetch."""


def real_of_batches(real: Mapping[int, int], times: int, size_of: Callable[[int], int]) -> dict[int, int]:
    """From the samples that count in each padded step, those in each of its `times` batches of all ranks."""
    return {
        step * times + at: min(max(count - at * size_of(step), 0), size_of(step))
        for step, count in real.items()
        for at in range(times)
    }


def by_shard(places: Places) -> Iterator[tuple[int, Any]]:
    """Each shard's number, with the positions of its samples."""
    shards = places[:, 0]
    order = np.argsort(shards.astype(np.uint16) if shards.max(initial=0) < 2**16 else shards, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1) if len(order) else ():
        yield int(shards[own[0]]), own
