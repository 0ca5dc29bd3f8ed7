"""Decides which samples of a group of candidates are duplicates, from their *details*.

A sample is dropped only if it is near to an earlier one that stays. So no chain of links joins two that are unlike.
"""

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import xxhash

from shardmr.formats.codecs.arrays import Array
from shardmr.ops.near.signatures import DETAIL_SIDE, IMAGE, TEXT, THRESHOLDS, VECTOR
from shardmr.ops.spool import Blobs

_LOOKED_AHEAD = 256
_HELD_BYTES = 32 * 2**20
_LEAST_FAMILY = 8
_WORD_RUNS = 7  # two words in a row make so many runs
_INDEXED_RUNS, _CANDIDATES = 6, 8
_LATEST = 2**14
_BLOCK = 8


def duplicates(
    kind: str, threshold: float, members: Iterator[tuple[list[int], bytes]], protected: int
) -> Iterator[tuple[list[int], int]]:
    """Each member is a detail, with the numbers of the samples that have it. Gives those with the one that stays.

    Samples with numbers below `protected` are all compared with, even if they are duplicates themselves.
    """
    head = list(islice(members, _LOOKED_AHEAD))
    kept, firsts = _KEPT[kind](threshold, [detail for _, detail in head]), list[int]()
    settled: dict[int, int] = {}
    for numbers, detail in chain(head, members):
        if (hashed := xxhash.xxh3_128_intdigest(detail)) not in settled:
            at = kept.match(detail)
            settled[hashed] = numbers[0] if at is None else firsts[at]
            if at is None or numbers[0] < protected:
                kept.add(detail)
                firsts.append(settled[hashed])
        if numbers != [settled[hashed]]:
            yield numbers, settled[hashed]


class _Kept:
    """The samples of a group that stay, by their places among those."""

    def __init__(self, threshold: float, firsts: Sequence[bytes]) -> None:
        self._threshold, self._details = threshold, Blobs(_HELD_BYTES)

    def add(self, detail: bytes) -> None:
        self._details.append(detail)

    def match(self, detail: bytes) -> int | None:
        candidates = range(len(self._details)) if len(self._details) <= _CANDIDATES else self._candidates(detail)
        return next((at for at in candidates if self._are_near(self._details[at], detail)), None)

    def _candidates(self, detail: bytes) -> Iterable[int]:
        raise NotImplementedError

    def _are_near(self, one: bytes, other: bytes) -> bool:
        raise NotImplementedError


class _Texts(_Kept):
    """A detail is the sorted hashes of a text's runs of words.

    The runs that most of a large group share are a prompt or a template. Texts that fill it differently are distinct,
    however long it is. Edits tell themselves from that by destroying some of the shared runs.
    """

    def __init__(self, threshold: float, firsts: Sequence[bytes]) -> None:
        super().__init__(threshold, firsts)
        self._template, self._index = np.zeros(0, np.uint32), defaultdict[int, list[int]](list)
        if len(distinct := set(firsts)) >= _LEAST_FAMILY:
            runs, counts = np.unique(np.concatenate([*map(_runs, distinct)]), return_counts=True)
            self._template = runs[2 * counts > len(distinct)]

    def add(self, detail: bytes) -> None:
        for run in self._own(_runs(detail))[:_INDEXED_RUNS].tolist():
            self._index[run].append(len(self._details))
        super().add(detail)

    def _candidates(self, detail: bytes) -> Iterable[int]:
        own = self._own(_runs(detail))[:_INDEXED_RUNS].tolist()
        return sorted({0, 1, *chain.from_iterable(self._index.get(run, ())[-_CANDIDATES:] for run in own)})

    def _own(self, runs: Array) -> Array:
        return _without(runs, self._template)

    def _are_near(self, one: bytes, other: bytes) -> bool:
        ours, theirs = _runs(one), _runs(other)
        if not self._overlap(ours, theirs):
            return False
        if not len(self._template):
            return True
        extra = [_without(ours, theirs), _without(theirs, ours)]
        new = [len(self._own(runs)) for runs in extra]
        filled = max(new[side] - 2 * (len(extra[1 - side]) - new[1 - side]) for side in (0, 1))
        return filled <= _WORD_RUNS or self._overlap(self._own(ours), self._own(theirs))

    def _overlap(self, ours: Array, theirs: Array) -> bool:
        either = len(theirs) + len(_without(ours, theirs))
        return len(ours) + len(theirs) - either >= self._threshold * either - 1e-9


def _runs(detail: bytes) -> Array:
    return np.frombuffer(detail, np.uint32)


def _without(ours: Array, theirs: Array) -> Array:
    """Both are sorted."""
    return ours[theirs.take(theirs.searchsorted(ours), mode="clip") != ours] if len(theirs) else ours


class _ByDirection(_Kept):
    """The candidates are the first, and those of the latest whose outlines have the greatest cosines."""

    def __init__(self, threshold: float, firsts: Sequence[bytes]) -> None:
        super().__init__(threshold, firsts)
        self._outlines = np.zeros((2 * _CANDIDATES, len(self._outline(firsts[0]))), np.float32)

    def add(self, detail: bytes) -> None:
        if (count := len(self._details)) == len(self._outlines) < _LATEST:
            self._outlines = np.concatenate([self._outlines, np.zeros_like(self._outlines)])
        self._outlines[count % _LATEST] = _unit(self._outline(detail))
        super().add(detail)

    def _candidates(self, detail: bytes) -> Iterable[int]:
        count = len(self._details)
        cosines = self._outlines[:count] @ _unit(self._outline(detail))
        slots = np.argpartition(-cosines, _CANDIDATES // 2)[: _CANDIDATES // 2]
        return sorted({0, *(slots + (count - 1 - slots) // _LATEST * _LATEST).tolist()})

    def _outline(self, detail: bytes) -> Array:
        raise NotImplementedError


def _unit(vector: Array) -> Array:
    return vector / (np.linalg.norm(vector) or 1)


class _Vectors(_ByDirection):
    def _outline(self, detail: bytes) -> Array:
        return np.frombuffer(detail, np.int8).astype(np.float32)

    def _are_near(self, one: bytes, other: bytes) -> bool:
        ours, theirs = (np.frombuffer(own, np.int8).astype(float) for own in (one, other))
        return bool(ours @ theirs >= (self._threshold - 1e-9) * math.sqrt((ours @ ours) * (theirs @ theirs)))


class _Images(_ByDirection):
    """A detail is a small copy in grey, and then a smaller one of the colours. They are compared block by block.

    In a page or a screenshot a few words are all that tells one from the next, so no block may differ. In a photo a few
    may, as under a watermark. The bounds come from `tests/hard_sets.py`, where they lie about midway between the most
    unlike copies and the most alike distinct images.
    """

    def _outline(self, detail: bytes) -> Array:
        coarse = _shrunk(_planes(detail)[0], _BLOCK).ravel()
        return coarse - coarse.mean()

    def _are_near(self, one: bytes, other: bytes) -> bool:
        (ours, our_colours), (theirs, their_colours) = _planes(one), _planes(other)
        slack = max((1 - self._threshold) / (1 - THRESHOLDS[IMAGE]), 1)
        tones = _shrunk(ours - theirs, DETAIL_SIDE // len(our_colours[0]))
        shifts = np.abs([tones - np.median(tones), *(our_colours - their_colours)]).max(axis=0) > 24 * slack
        if not shifts.any() and _match_everywhere(ours, theirs, slack):
            return True
        if slack == 1 and (_is_drawn(ours) or _is_drawn(theirs)):
            return False
        blocks = _differing(_edges(_shrunk(ours, 4)), _edges(_shrunk(theirs, 4)), _BLOCK // 2, 2 * slack, 0.25 * slack)
        return bool(max(blocks.mean(), shifts.mean()) <= 0.2 * slack)


def _planes(detail: bytes) -> tuple[Array, Array]:
    grey, colours = np.split(np.frombuffer(zlib.decompress(detail), np.uint8).astype(np.float32), [DETAIL_SIDE**2])
    return grey.reshape(DETAIL_SIDE, -1), colours.reshape(2, math.isqrt(len(colours) // 2), -1)


def _shrunk(plane: Array, by: int) -> Array:
    return plane.reshape(len(plane) // by, by, -1).sum(axis=1).reshape(len(plane) // by, -1, by).sum(axis=2) / by**2


def _edges(plane: Array) -> Array:
    """Each value less the mean of the 5 x 5 around it, which a change of brightness leaves alone."""
    padded = np.pad(plane, 2, "edge")
    rows = functools.reduce(np.add, (padded[at : at + len(plane)] for at in range(5)))
    return plane - functools.reduce(np.add, (rows[:, at : at + len(plane)] for at in range(5))) / 25


def _gain(ours: Array, theirs: Array) -> float:
    return math.sqrt(((ours**2).sum() + 1) / ((theirs**2).sum() + 1))


def _match_everywhere(ours: Array, theirs: Array, slack: float) -> bool:
    """Where one is much the sharper, the other was smaller, and they are compared at half the size."""
    edges = _edges(ours), _edges(theirs)
    if 0.75 < _gain(*edges) < 1 / 0.75:
        return not _differing(*edges, _BLOCK, 5 * slack, 0.3 * slack).any()
    return not _differing(
        _edges(_shrunk(ours, 2)), _edges(_shrunk(theirs, 2)), _BLOCK // 2, 4 * slack, 0.3 * slack
    ).any()


def _differing(ours: Array, theirs: Array, block: int, noise: float, share: float) -> Array:
    """For each block that has edges, whether they differ by more than the `noise` and a `share` of their strength."""
    theirs = theirs * np.clip(_gain(ours, theirs), 0.7, 1.4)
    strengths = np.sqrt(np.maximum(_shrunk(ours**2, block), _shrunk(theirs**2, block)))
    differs = np.sqrt(_shrunk((ours - theirs) ** 2, block)) > noise + share * strengths
    return differs[strengths >= min(noise, strengths.max())]


def _is_drawn(plane: Array) -> bool:
    """Whether much of it is a plain background of one tone. Borders all along a side do not count."""
    has_edges = _shrunk(np.abs(_edges(plane)), 2) > 2
    rows, columns = (2 * np.flatnonzero(has_edges.any(axis=axis)) for axis in (1, 0))
    inner = plane[rows[0] : rows[-1] + 2, columns[0] : columns[-1] + 2] if len(rows) else plane
    counts = np.bincount(inner.astype(np.intp).ravel())
    return bool(np.convolve(counts, np.ones(9)).max() > 0.45 * inner.size)


_KEPT: dict[str, type[_Kept]] = {TEXT: _Texts, IMAGE: _Images, VECTOR: _Vectors}
