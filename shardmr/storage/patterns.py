"""Brace patterns, such as `train-{0000..0999}.tar` and `{a,b}.tar`, and numbered names."""

import math
import re
from collections.abc import Sequence
from itertools import product

from shardmr.common.errors import UsageError
from shardmr.common.settings import limits, past_limit
from shardmr.storage.backends.errors import scrub

_RANGE = re.compile(r"(\d+)\.\.(\d+)(?:\.\.(\d+))?|([a-zA-Z])\.\.([a-zA-Z])")
_NUMBERED = re.compile(r"%(0\d+|)d|\{shard(?::(0\d+|)d?)?\}")


def expand(pattern: str) -> list[str]:
    """The names of a brace pattern, in order. Braces without a range or a comma stay as they are."""
    return _expand(pattern, pattern)


def _expand(text: str, pattern: str) -> list[str]:
    parts: list[Sequence[str] | tuple[range, str]] = []
    depth = literal_from = 0
    cuts: list[int] = []
    for at, character in enumerate(text):
        if character == "{":
            cuts = [at] if not depth else cuts
            depth += 1
        elif character == "," and depth == 1:
            cuts.append(at)
        elif character == "}" and depth:
            depth -= 1
            if not depth and text[cuts[0] - 1 : cuts[0]] != "$":
                pieces = [text[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], at], strict=True)]
                if (choices := _choices(pieces, pattern)) is not None:
                    parts += [[text[literal_from : cuts[0]]], choices]
                    literal_from = at + 1
    parts.append([text[literal_from:]])
    _check(math.prod(_count(part[0]) if isinstance(part, tuple) else len(part) for part in parts), pattern)
    listed = [[format(n, part[1]) for n in part[0]] if isinstance(part, tuple) else part for part in parts]
    return ["".join(choice) for choice in product(*listed)]


def _choices(pieces: list[str], pattern: str) -> list[str] | tuple[range, str] | None:
    if len(pieces) > 1:
        names: list[str] = []
        for piece in pieces:
            names += _expand(piece, pattern)
            _check(len(names), pattern)
        return names
    found = _RANGE.fullmatch(pieces[0])
    if not found:
        return None
    first, last = (ord(found[4]), ord(found[5])) if found[4] else (int(found[1]), int(found[2]))
    sign = 1 if first <= last else -1
    is_padded = not found[4] and any(len(end) > 1 and end[0] == "0" for end in (found[1], found[2]))
    style = "c" if found[4] else f"0{max(len(found[1]), len(found[2]))}d" if is_padded else "d"
    return range(first, last + sign, sign * max(int(found[3] or 1), 1)), style


def _count(numbers: range) -> int:
    return (abs(numbers.stop - numbers.start) - 1) // abs(numbers.step) + 1  # len overflows on a huge range


def _check(count: int, pattern: str) -> None:
    if count > limits.pattern_names:
        raise UsageError(f"{scrub(pattern)} stands for {count:,} names or more, {past_limit('pattern_names')}")


def is_numbered(pattern: str) -> bool:
    """Whether a name holds `%06d` or `{shard:06d}`."""
    return _NUMBERED.search(pattern) is not None


def numbered(pattern: str, number: int) -> str:
    return _NUMBERED.sub(lambda found: format(number, f"{found[1] or found[2] or ''}d"), pattern)


def matches_numbered(pattern: str, name: str) -> bool:
    return re.fullmatch(r"\d+".join(map(re.escape, _NUMBERED.split(pattern)[::3])), name) is not None
