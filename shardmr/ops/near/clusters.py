"""Finds the pairs of signatures that are near without comparing all, and joins them into groups.

Each signature is cut into *bands*. Those that agree in a band share a *bucket*, and are candidates. In a large bucket
each is compared only with its next few in sorted order, so the work stays linear whatever the data is.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardmr.common.seeds import split_mix
from shardmr.formats.codecs.arrays import Array
from shardmr.ops.near.signatures import PLANE_BYTES, TEXT

Edges = tuple[Array, Array]

_NEIGHBOURS = 32
_COMPARED_BYTES = 2**22
_PARTITION_BYTES = 32 * 2**20
_RECALL = 0.98  # of the pairs that lie exactly at the threshold


class Clusters:
    """Disjoint sets of the numbers up to `count`. Each is known by its lowest."""

    def __init__(self, count: int) -> None:
        self._parents: Array = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)

    def firsts(self, numbers: Array) -> Array:
        found = self._parents[numbers]
        while not np.array_equal(higher := self._parents[found], found):
            self._parents[numbers] = found = higher
        return found

    def shared(self, starts: Sequence[int]) -> Iterator[Edges]:
        """For each range of numbers, the rows in it that are not alone in their set, and the sets."""
        has_others = np.zeros(len(self._parents), bool)
        for start, end in pairwise(starts):
            firsts = self.firsts(numbers := np.arange(start, end))
            has_others[firsts[firsts != numbers]] = True
        for start, end in pairwise(starts):
            rows = np.flatnonzero(has_others[firsts := self.firsts(np.arange(start, end))])
            yield rows.astype(np.uint32), firsts[rows]

    def join(self, left: Array, right: Array) -> None:
        while len(left):
            left, right = self.firsts(left), self.firsts(right)
            left, right = np.minimum(left, right)[left != right], np.maximum(left, right)[left != right]
            np.minimum.at(self._parents, right, left)
            self.firsts(right)


@dataclass(frozen=True)
class Bands:
    """How to search `count` signatures of `width` bytes."""

    kind: str
    threshold: float
    width: int
    count: int

    @property
    def _shape(self) -> tuple[int, int]:
        """The number of bands, and each one's length: in bytes for text, and otherwise in bits."""
        if self.kind == TEXT:
            sure = (n for n in range(8, 1, -1) if (1 - self.threshold**n) ** (self.width // n) < 1 - _RECALL)
            return self.width // (length := next(sure, 2)), length
        agreement, bands = 1 - math.acos(self.threshold) / math.pi, PLANE_BYTES // 2
        sure = (n for n in range(16, 1, -1) if (1 - agreement**n) ** bands < (1 - _RECALL) / 10)
        return bands, max(next(sure, 1), self.count.bit_length() - 12)  # so that a bucket fits in memory

    @property
    def partitions(self) -> int:
        """Buckets are dealt to so many partitions, each of which is searched in memory."""
        size = self.count * (self.width + 8)
        return 1 if size <= _PARTITION_BYTES // 4 else -(-size * self._shape[0] // _PARTITION_BYTES)

    def members(self, signatures: Array) -> dict[int, Array]:
        """For each partition, the rows that have a bucket in it."""
        rows = np.arange(count := len(signatures))
        found = (
            self._partition(self._bucket(signatures, band)[0], band) * count + rows for band in range(self._shape[0])
        )
        partitions, rows = np.divmod(np.unique(np.concatenate(list(found))), count)
        numbers, starts = np.unique(partitions, return_index=True)
        return dict(zip(numbers.tolist(), np.split(rows, starts[1:]), strict=True))

    def search(self, signatures: Array, partition: int) -> Edges:
        """Each row that is in a cluster with an earlier one, and that cluster's first."""
        clusters = Clusters(len(signatures))
        for band in range(self._shape[0]):
            buckets, order = self._bucket(signatures, band)
            rows = np.flatnonzero(self._partition(buckets, band) == partition)
            rows = rows[np.lexsort((order[rows], buckets[rows]))]
            buckets, at = buckets[rows], np.arange(len(rows))
            for distance in range(1, _NEIGHBOURS + 1):
                at = at[at < len(rows) - distance]
                at = at[buckets[at] == buckets[at + distance]]
                left, right = rows[at], rows[at + distance]
                are_apart = clusters.firsts(left) != clusters.firsts(right)
                if not (are_apart.any() or (distance > 1 and len(at))):
                    break
                clusters.join(*self._near(signatures, left[are_apart], right[are_apart]))
        firsts = clusters.firsts(rows := np.arange(len(signatures)))
        return rows[firsts != rows], firsts[firsts != rows]

    def _bucket(self, signatures: Array, band: int) -> tuple[Array, Array]:
        """Each row's bucket, and its place in the order within that."""
        length = self._shape[1]
        if self.kind == TEXT:
            start, end = band * length, (band + 1) * length
            return _word(signatures, start, self.width) >> np.uint64(64 - 8 * length), _word(
                signatures, end, self.width
            )
        word = _word(signatures, 2 * band, PLANE_BYTES)
        return word >> np.uint64(64 - length), word

    def _partition(self, buckets: Array, band: int) -> Array:
        return (split_mix(buckets * np.uint64(67) + np.uint64(band)) % np.uint64(self.partitions)).astype(np.int64)

    def _near(self, signatures: Array, left: Array, right: Array) -> Edges:
        are_near, step = np.zeros(len(left), bool), _COMPARED_BYTES // self.width
        for start in range(0, len(left), step):
            own = slice(start, start + step)
            are_near[own] = self._are_near(signatures, left[own], right[own])
        return left[are_near], right[are_near]

    def _are_near(self, signatures: Array, left: Array, right: Array) -> Array:
        if self.kind == TEXT:
            # The share of equal bytes is only an estimate, so this bound lies two deviations below the threshold.
            least = self.threshold * self.width - 2 * math.sqrt(self.threshold * (1 - self.threshold) * self.width)
            return (signatures[left] == signatures[right]).sum(axis=1) >= least
        # The planes rule out most pairs cheaply. This bound lies four deviations past the threshold.
        expected = 8 * PLANE_BYTES * math.acos(self.threshold) / math.pi
        differences = _bit_counts(signatures[left, :PLANE_BYTES] ^ signatures[right, :PLANE_BYTES])
        are_near = differences <= expected + 4 * math.sqrt(expected) + 2
        ours, theirs = (signatures[rows[are_near], PLANE_BYTES:].view(np.int8) for rows in (left, right))
        both, own, other = (
            np.einsum("ij,ij->i", *pair, dtype=np.int32) for pair in ((ours, theirs), (ours, ours), (theirs, theirs))
        )
        are_near[are_near] = both >= (self.threshold - 1e-9) * np.sqrt(own.astype(float) * other)
        return are_near


def _word(signatures: Array, start: int, end: int) -> Array:
    """Eight bytes of each row as a number. At `end` they go on from the row's start."""
    return np.ascontiguousarray(signatures[:, np.arange(start, start + 8) % end]).view(">u8")[:, 0].astype(np.uint64)


def _bit_counts(rows: Array) -> Array:
    words = rows.view(np.uint64)
    for shift, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        words = (words & np.uint64(mask)) + (words >> np.uint64(shift) & np.uint64(mask))
    return (words * np.uint64(0x0101010101010101) >> np.uint64(56)).sum(axis=1)
