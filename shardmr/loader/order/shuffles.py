"""Seeded permutations, and ways to divide a range. NumPy does not promise that its own random streams stay the same."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmr.common.seeds import split_mix

GOLDEN = 0.6180339887498949
"""Any run of its multiples lies evenly between whole numbers."""
_STEP = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6


def hashed(numbers: Any, seed: Any) -> NDArray[np.uint64]:
    """Distinct random numbers for distinct ones. `seed` may be an array too."""
    return split_mix(np.asarray(numbers).astype(np.uint64) * _STEP + np.asarray(seed, np.uint64))


def scramble(count: int, seed: int) -> NDArray[np.uint64]:
    return hashed(np.arange(1, count + 1), seed)


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    return scramble(count, seed).argsort()


def evenly_shuffled(count: int, seed: int) -> NDArray[np.int64]:
    """A permutation of which any few neighbours lie all over the range."""
    return ((np.arange(count) * GOLDEN + seed % 2**32 / 2**32) % 1).argsort(kind="stable")


def permuted(places: Any, counts: Any, seeds: Any) -> NDArray[np.int64]:
    """Where random permutations of `counts` numbers take these. It is a Feistel cipher, so it needs no table."""
    counts, seeds = (np.broadcast_to(np.asarray(own, np.uint64), len(places)) for own in (counts, seeds))
    bits = np.maximum((np.frexp(counts - np.uint64(1))[1] + 1) // 2, 2).astype(np.uint64)
    result, pending = places.astype(np.uint64), np.arange(len(places))
    while pending.size:  # what lands past the end is enciphered again
        own_bits, key = bits[pending], seeds[pending]
        mask = (np.uint64(1) << own_bits) - np.uint64(1)
        left, right = result[pending] >> own_bits, result[pending] & mask
        for _ in range(_ROUNDS):
            key += _STEP
            left, right = right, left ^ (split_mix(right ^ key) & mask)
        result[pending] = (left << own_bits) | right
        pending = pending[result[pending] >= counts[pending]]
    return result.astype(np.int64)


def joined_ranges(starts: Any, lengths: Any) -> NDArray[np.int64]:
    """The numbers of several ranges, one after the other."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def even_edges(total: int, most: int) -> list[int]:
    parts = -(-total // most)
    return [total * part // parts for part in range(parts + 1)] if total else [0]


def growing_edges(total: int) -> list[int]:
    """A small first window, so that training starts early in a running job, and then larger ones, which mix better."""
    size = min(max(-(-total // 10), min(4, -(-total // 2))), 16)
    largest = min(max(total // 3, 8), 128)
    edges = [0]
    while edges[-1] < total:
        edges.append(total if total - edges[-1] < 1.5 * size else edges[-1] + size)
        size = min(2 * size, largest)
    return edges
