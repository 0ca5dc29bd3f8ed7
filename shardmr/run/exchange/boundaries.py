"""Picks the boundaries between an exchange's output parts, so that those come out even."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shardmr.formats.tar.writer import RECORD
from shardmr.formats.tar_headers import END_MARKER


def quantiles(probes: Sequence[tuple[Any, float]], parts: int) -> list[Any]:
    """Boundaries between about equally heavy parts, from probes in order. None of the parts is empty."""
    before = np.cumsum([0, *(weight for _, weight in probes)])
    picks = np.searchsorted(before, np.arange(1, parts) * before[-1] / parts - 1e-6)
    return [probes[at][0] for at in dict.fromkeys(picks.tolist()) if 0 < at < len(probes)]


def by_count(total: int, most: int) -> list[int]:
    """The edges of the fewest parts of at most `most` samples, which differ by one sample at most."""
    parts = max(-(-total // most), 1)
    return [-(-total * part // parts) for part in range(parts + 1)]


def by_size(sizes: Any, size: int, most: int | None) -> list[int]:
    """The edges of the fewest parts whose tars fit in `size` bytes, as even as they can be.

    A sample that alone is larger gets a part of its own.
    """
    before = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    total, most = len(sizes), most or len(sizes) or 1

    def furthest(start: int, room: int) -> int:
        fitting = int(np.searchsorted(before, before[start] + room, side="right")) - 1
        return min(max(fitting, start + 1), start + most, total)

    def greedy(room: int) -> list[int]:
        edges = [0]
        while edges[-1] < total:
            edges.append(furthest(edges[-1], room))
        return edges

    room = size // RECORD * RECORD - len(END_MARKER)
    packed = greedy(room)
    parts = len(packed) - 1
    if parts < 2:
        return [0, total]
    even = np.searchsorted(before, np.arange(parts + 1) * before[-1] / parts - before[-1] / total / 2).tolist()
    even[0], even[-1] = 0, total
    if all(start < end <= furthest(start, room) for start, end in pairwise(even)):
        return even
    low, high = 0, room  # the least room that needs no more parts
    while low < high:
        middle = (low + high) // 2
        is_enough = before[-1] <= middle * parts * 2 and len(greedy(middle)) <= parts + 1
        low, high = (low, middle) if is_enough else (middle + 1, high)
    return greedy(high)
