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
from shardmr.storage.blobs import Blobs

_LOOKED_AHEAD = 256
_HELD_BYTES = 32 * 2**20
_LEAST_FAMILY, _LARGE_FAMILY = 3, 8
_WORD_RUNS, _FOOTER_RUNS = 7, 23  # two words in a row make so many runs, and ten words so many
_INDEXED_RUNS, _CANDIDATES = 6, 8
_LATEST = 2**14
_BLOCK, _MOST_BLURS = 8, 8
_MARK_SHARE = 0.02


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
    """A detail is the sorted hashes of a text's runs of words. Those of three words are odd.

    The runs that most of a group share are a prompt or a template. Texts that fill it differently are distinct,
    however long it is. Edits tell themselves from that by destroying some of the shared runs.
    """

    def __init__(self, threshold: float, firsts: Sequence[bytes]) -> None:
        super().__init__(threshold, firsts)
        self._template, self._index = np.zeros(0, np.uint32), defaultdict[int, list[int]](list)
        self._family = len(distinct := set(firsts))
        if self._family >= _LEAST_FAMILY:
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
        new = [self._own(runs) for runs in extra]
        filled = [len(new[side]) - 2 * (len(extra[1 - side]) - len(new[1 - side])) for side in (0, 1)]
        side = int(filled[1] > filled[0])
        if filled[side] <= _WORD_RUNS:
            return True
        own = self._own(ours), self._own(theirs)
        if (
            len(new[1 - side]) < _WORD_RUNS - 2
        ):  # one only has more, which is a footer unless the other is a bare prompt
            return filled[side] <= _FOOTER_RUNS and (self._family < _LARGE_FAMILY or len(own[1 - side]) > _WORD_RUNS)
        return _are_scattered(new[side]) and self._overlap(*own)

    def _overlap(self, ours: Array, theirs: Array) -> bool:
        either = len(theirs) + len(_without(ours, theirs))
        return len(ours) + len(theirs) - either >= self._threshold * either - 1e-9


def _are_scattered(runs: Array) -> bool:
    """Whether new runs come from single words. Each stretch of new words has one more run of three than of two."""
    pairs = len(runs) - int((runs & 1).sum())
    stretches = len(runs) - 2 * pairs
    return pairs - stretches <= 2 * stretches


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

    A few words may be all that tells a page, a screenshot or a meme from the next, so no block may differ. Only a photo
    may have a small mark that the other lacks. The bounds come from `tests/hard_sets.py`, where they lie about midway
    between the most unlike copies and the most alike distinct images.
    """

    def _outline(self, detail: bytes) -> Array:
        return _edges(_shrunk(_planes(detail)[0], _BLOCK)).ravel()

    def _are_near(self, one: bytes, other: bytes) -> bool:
        (ours, our_colours), (theirs, their_colours) = _planes(one), _planes(other)
        slack = max((1 - self._threshold) / (1 - THRESHOLDS[IMAGE]), 1)
        tones = _shrunk(ours - theirs, DETAIL_SIDE // len(our_colours[0]))
        shifts = np.abs([tones - np.median(tones), *(our_colours - their_colours)]).max(axis=0) > 24 * slack
        edges = _equally_sharp(_edges(ours), _edges(theirs))
        strengths = np.sqrt(np.maximum(*(_shrunk(own**2, _BLOCK) for own in edges)))
        gaps = np.sqrt(_shrunk((edges[0] - edges[1]) ** 2, _BLOCK)) / (4.5 + 0.3 * strengths) / slack
        share = max((differs := gaps > 1).mean(), shifts.mean())
        if share <= 0.1 * (slack - 1):
            return True
        if share > _MARK_SHARE or not differs.any() or _is_drawn(ours):
            return False
        is_grain = gaps.max() < 1.5 and share < _MARK_SHARE / 4  # as a photo's finest texture leaves
        return bool(is_grain or _is_added(*edges, differs))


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


def _blurred(plane: Array) -> Array:
    padded = np.pad(plane, 1, "edge")
    rows = padded[:-2] + 6 * padded[1:-1] + padded[2:]
    return (rows[:, :-2] + 6 * rows[:, 1:-1] + rows[:, 2:]) / 64


def _equally_sharp(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """A copy that was smaller is more blurred. So the sharper is blurred too, and both get the same contrast."""
    sharp, soft = sorted((ours, theirs), key=lambda own: -float((own**2).sum()))
    for _ in range(_MOST_BLURS):
        if (sharp**2).sum() < 1.3 * (soft**2).sum():
            break
        sharp = _blurred(sharp)
    sharp, soft = _blurred(sharp), _blurred(soft)  # against the differences between ways of scaling
    return sharp, soft * min(max(math.sqrt(((sharp**2).sum() + 1) / ((soft**2).sum() + 1)), 0.7), 1.4)


def _is_added(ours: Array, theirs: Array, blocks: Array) -> bool:
    """Whether in these blocks one has all the other's edges. Two different words each have edges that the other lacks."""
    inside = blocks.repeat(_BLOCK, 0).repeat(_BLOCK, 1)
    weaker, stronger = sorted((ours[inside], theirs[inside]), key=lambda own: float(own @ own))
    difference = stronger - weaker
    return bool(-(difference @ weaker) < 0.3 * (difference @ difference))


def _is_drawn(plane: Array) -> bool:
    """Whether much of it is a plain background of one tone. Borders all along a side do not count."""
    has_edges = _shrunk(np.abs(_edges(plane)), 2) > 2
    rows, columns = (2 * np.flatnonzero(has_edges.any(axis=axis)) for axis in (1, 0))
    inner = plane[rows[0] : rows[-1] + 2, columns[0] : columns[-1] + 2] if len(rows) else plane
    counts = np.bincount(inner.astype(np.intp).ravel())
    return bool(np.convolve(counts, np.ones(9)).max() > 0.45 * inner.size)


_KEPT: dict[str, type[_Kept]] = {TEXT: _Texts, IMAGE: _Images, VECTOR: _Vectors}
