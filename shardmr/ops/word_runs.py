"""Finds the texts that share a run of words with a test item.

A text is reduced to its letters and digits, without case, and to where its words start. A run matches if its letters do,
so "e-mail" matches "email". The first letters after each start are hashed, and only a hit is compared in full.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmr import native
from shardmr.ops.near.signatures import LETTERS, SIGNS, WORD_LETTERS

FEWEST_WORDS = 8
"""A test item with fewer words than a run is looked for whole, if it has so many. Less than that proves nothing."""
_SKIPPED, _BETWEEN, _IN_WORD, _SIGN, _LETTER = range(5)
_TABLED = 0x20000
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_PREFIXES = (8, 16, 32)


@functools.cache
def _classes(count: int) -> Any:
    """Of the first code points, and then that of all the later ones, which are nearly all Chinese signs."""
    by_category = {"L": _IN_WORD, "M": _IN_WORD, "N": _IN_WORD}
    characters = "".join(map(chr, range(count)))
    categories = list(map(unicodedata.category, characters))
    classes = np.array([*(by_category.get(own[0], _BETWEEN * (own != "Cf")) for own in categories), _SIGN], np.uint8)
    for kind, script in ((_SIGN, SIGNS), (_LETTER, LETTERS)):
        for found in re.finditer(f"[{script}]+", characters):
            own = classes[found.start() : found.end()]
            own[own == _IN_WORD] = kind
    for found in re.finditer("['`\u2018\u2019\u02bc\ufe00-\ufe0f]", characters):  # apostrophes, and choices of a glyph
        classes[found.start()] = _SKIPPED
    return classes


class _Words(NamedTuple):
    letters: Any
    starts: Any
    """Of the words among the letters. In a script without spaces, each letter starts one."""
    classes: Any
    """Of the letters."""


def _folded(text: str) -> tuple[str, Any]:
    """With the table of its classes."""
    if text.isascii():
        return text.lower(), _classes(128)
    return unicodedata.normalize("NFKC", text).casefold(), _classes(_TABLED)


def _words(text: str, table: Any) -> _Words:
    encoding, dtype = ("ascii", "u1") if text.isascii() else ("utf-32-le", "<u4")
    codes: Any = np.frombuffer(text.encode(encoding, "surrogatepass"), dtype)
    classes = table.take(codes, mode="clip")
    if not classes.all():
        codes, classes = codes[are_seen := classes != _SKIPPED], classes[are_seen]
    are_letters, go_on = classes > _BETWEEN, np.zeros(len(classes), bool)
    go_on[1:] = (classes[1:] == _IN_WORD) & (classes[:-1] == _IN_WORD)
    return _Words(codes[are_letters], np.flatnonzero(~go_on[are_letters]), classes[are_letters])


def _prefix_hashes(letters: Any, starts: Any, sizes: Sequence[int]) -> Iterator[Any]:
    """For each size, of so many letters from each start on. Sizes rise, and are multiples of 8 but for a first."""
    low = np.zeros(len(letters) + _PREFIXES[-1] + 8, np.uint8)
    low[: len(letters)] = letters
    eights = np.ndarray(len(low) - 7, "<u8", low, strides=(1,))
    hashes, done = np.zeros(len(starts), np.uint64), 0
    for size in sizes:
        if size < 8:
            yield (eights[starts] << np.uint64(64 - 8 * size) >> np.uint64(64 - 8 * size)) * _FACTOR
            continue
        for at in range(done, size, 8):
            hashes = (hashes + (hashes >> np.uint64(29)) + eights[at:][starts]) * _FACTOR
        done = size
        yield hashes


def runs_of(text: str, size: int) -> tuple[Any, Any, Any]:
    """A test item's letters, and where each of its runs starts and ends among them."""
    letters, starts, classes = _words(*_folded(text))
    weights = np.append(0, np.where(classes[starts] == _LETTER, 1, WORD_LETTERS).cumsum())
    wanted = size * WORD_LETTERS if weights[-1] < FEWEST_WORDS * WORD_LETTERS else min(size * WORD_LETTERS, weights[-1])
    lasts = np.searchsorted(weights, weights[:-1] + wanted)
    fit = lasts < len(weights)
    return letters, starts[fit], np.append(starts, len(letters))[lasts[fit]]


class RunIndex:
    def __init__(self, texts: Sequence[str], size: int) -> None:
        letters, starts, ends = zip(*(runs_of(text, size) for text in texts), strict=True)
        self._edges = np.cumsum([0, *map(len, letters)])
        shifts = np.repeat(self._edges[:-1], list(map(len, starts)))
        self._letters, first, last = (
            np.concatenate(letters),
            np.concatenate(starts) + shifts,
            np.concatenate(ends) + shifts,
        )
        sizes = [min(int((last - first).min()), 8), *_PREFIXES]
        tiers = np.searchsorted(sizes, last - first, "right") - 1
        self._sizes, hashes = [sizes[tier] for tier in np.unique(tiers)], np.zeros(len(first), np.uint64)
        for tier in np.unique(tiers):
            (hashes[tiers == tier],) = _prefix_hashes(self._letters, first[tiers == tier], [sizes[tier]])
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._starts, self._ends = hashes[order], first[order], last[order]
        self._shift = np.uint64(64 - min(len(hashes).bit_length() + 4, 28))
        self._may_have = np.zeros(2 ** (64 - int(self._shift)), bool)
        self._may_have[hashes >> self._shift] = True
        self._runs_at = functools.lru_cache(2**12)(self._runs_with_hash)

    def match(self, text: str) -> int | None:
        """The number of the test item that has the text's first shared run."""
        folded = _folded(text)
        if native.words and not native.words.may_match(
            *folded, bytes(self._sizes), self._may_have, self._hashes, int(self._shift)
        ):
            return None
        letters, starts, _ = _words(*folded)
        hashes = np.concatenate(list(_prefix_hashes(letters, starts, self._sizes)))
        maybe = np.flatnonzero(self._may_have[hashes >> self._shift])
        places = self._hashes.searchsorted(hashes[maybe])
        are_hits = self._hashes.take(places, mode="clip") == hashes[maybe]
        if not are_hits.any():
            return None
        wide, edges = letters.astype(np.uint32), {*starts.tolist(), len(letters)}
        for start, place in sorted(
            zip(starts[maybe[are_hits] % len(starts)].tolist(), places[are_hits].tolist(), strict=True)
        ):
            lengths, runs = self._runs_at(place)
            for end in (start + length for length in lengths if start + length in edges):
                if (at := runs.get(wide[start:end].tobytes())) is not None:
                    return int(self._edges.searchsorted(at, "right")) - 1
        return None

    def _runs_with_hash(self, first: int) -> tuple[list[int], dict[bytes, int]]:
        """Their lengths, and the earliest start of each by its letters."""
        own = slice(first, self._hashes.searchsorted(self._hashes[first], "right"))
        spans = list(zip(self._starts[own].tolist(), self._ends[own].tolist(), strict=True))
        runs = {self._letters[start:end].astype(np.uint32).tobytes(): start for start, end in reversed(spans)}
        return sorted({end - start for start, end in spans}), runs
