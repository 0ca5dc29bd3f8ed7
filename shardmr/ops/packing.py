"""Packs sequences into rows of one length. Jobs and loops do it shard by shard, and the loader from sizes alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.arguments import checked_count, checked_fields
from shardmr.common.errors import FieldError, UsageError
from shardmr.formats.codecs.arrays import Array
from shardmr.formats.entries import Entries, Keys
from shardmr.formats.kinds import ARRAY, tagged
from shardmr.formats.names import KEYS, is_meta
from shardmr.ops.base import Op, OpKind
from shardmr.ops.fitting import best_fit, filled_rows
from shardmr.storage.commits import FILTERED_BY, PACKED, PADDED

SEGMENTS, POSITIONS = "segments.npy", "positions.npy"
_ROWS_FITTED_TOGETHER = 1024
_STEPS = 10**6  # amounts are added up as whole millionths, so that every machine gets the same sums
_LARGEST_LIMIT = 10**10


class Sequences(NamedTuple):
    """What a row takes from one sample."""

    key: str
    arrays: tuple[Array, ...]
    """One for each field, with the end mark. They are empty if the sample is skipped."""
    url: str = ""
    amounts: tuple[int, ...] = ()
    """What it uses of each limit, from `in_steps`."""
    kept: Mapping[str, Any] | None = None
    is_skipped: bool = False

    @property
    def size(self) -> tuple[int, ...]:
        return len(self.arrays[0]), *self.amounts


Span = tuple[Sequences, int, int]


def in_steps(amounts: Any) -> Any:
    return np.ceil(np.minimum(amounts, 2 * _LARGEST_LIMIT) * _STEPS - 1e-3).astype(np.int64)


class Pack(Op, id="Pack"):
    """It follows a `ReadSequences`."""

    fields: tuple[str, ...]
    length: int
    splits: bool
    ends: tuple[float, ...] | None
    pads: tuple[float, ...]
    keep: tuple[str, ...] = ()
    limits: tuple[tuple[str, float], ...] = ()
    positions: bool = False
    too_long: str = "error"

    kind = OpKind.STREAM
    packs = True

    @classmethod
    def of(
        cls,
        field: Any,
        length: Any,
        split: Any,
        eos: Any,
        pad: Any,
        keep: Any,
        limits: Any,
        positions: Any,
        too_long: Any,
    ) -> "Pack":
        """From the arguments of `pack_sequences`."""
        fields = checked_fields([field])

        def by_field(name: str, given: Any, defaults: Sequence[float]) -> tuple[float, ...]:
            own = given if isinstance(given, Mapping) else dict.fromkeys(fields, given)
            if own.keys() - fields or not all(isinstance(value, Real) for value in own.values()):
                raise UsageError(f"{name}={given!r} must be a number, or a dict of numbers for some of {list(fields)}.")
            return tuple(np.array(own.get(field, other)).item() for field, other in zip(fields, defaults, strict=True))

        keep, limits = checked_fields([keep]) if keep else (), _checked_limits(limits)
        made = (*fields, SEGMENTS, *[POSITIONS] * bool(positions))
        if taken := next((name for name in keep if name in made or is_meta(name)), None):
            raise UsageError(f'A row has its own "{taken}". Leave it out of keep=, or rename the field first.')
        if positions and POSITIONS in fields:
            raise UsageError(f'positions=True would replace the packed "{POSITIONS}". Leave one of the two out.')
        if too_long not in ("error", "cut", "skip"):
            raise UsageError(f'too_long={too_long!r} must be "error", "cut" or "skip".')
        if split and (limits or too_long != "error"):
            what = "limits=" if limits else f"too_long={too_long!r}"
            raise UsageError(f"{what} is for samples that stay whole. Pass split=False.")
        splits = not (keep or limits or too_long != "error") if split is None else bool(split)
        pads = by_field("pad", pad, [0] * len(fields))
        ends = None if eos is None else by_field("eos", eos, pads)
        return cls(fields, checked_count("length", length), splits, ends, pads, keep, limits, bool(positions), too_long)

    def __str__(self) -> str:
        options = {
            "split=False": not self.splits,
            f"keep={' '.join(self.keep)!r}": self.keep,
            f"limits={dict(self.limits)}": self.limits,
            "positions=True": self.positions,
            f"too_long={self.too_long!r}": self.too_long != "error",
        }
        given = "".join(f", {option}" for option, is_given in options.items() if is_given)
        return f"pack_sequences({' '.join(self.fields)!r}, {self.length}{given})"

    @property
    def lists_samples(self) -> bool:
        """Whether its rows have `__keys__`."""
        return bool(self.keep or self.limits or self.positions or self.too_long != "error")

    @property
    def fills_rows(self) -> bool:
        """Whether a shard's rows come from `fill_row`, which knows of limits and holds few samples, or from `best_fit`."""
        return bool(self.keep or self.limits) and not self.splits

    @cached_property
    def room(self) -> tuple[int, ...]:
        """What a row holds, in the form of a sample's `size`."""
        return self.length, *(int(most * _STEPS + 1e-3) for _, most in self.limits)

    def refusal(self, size: Sequence[int]) -> str | None:
        """Why no row can hold a sample of this size, if none can."""
        for (name, most), amount, room in zip(self.limits, size[1:], self.room[1:], strict=True):
            if amount > room:
                return (
                    f'"{name}" is {amount / _STEPS:,.10g}, and the limit for a row is {most:,.10g}. Raise the limit, filter '
                    'the sample out, or pass too_long="skip".'
                )
        if size[0] <= self.length or self.splits:
            return None
        ways = ', or pass too_long="skip" or "cut"' if self.limits else ', or pass split=True, too_long="skip" or "cut"'
        return (
            f'"{self.fields[0]}" has {size[0]:,} items{" with eos" * bool(self.ends)}, and a row holds {self.length:,}. '
            f"Make rows longer, filter the sample out{ways}."
        )

    def rows(self, samples: Iterable[Sequences], shard: str) -> Iterator[dict[str, Any]]:
        """No item is lost: the last row is padded."""
        stem = shard.removesuffix(".tar").replace(".", "_").replace("/", "_").replace(":", "_")
        for number, spans in enumerate((self._split if self.splits else self._whole)(samples)):
            yield self.row(f"{stem}-{number:07d}", spans)

    def row_from(self, spans: Sequence[Span]) -> dict[str, Any]:
        """A row that is named for its first span."""
        return self.row(f"{spans[0][0].key}_{spans[0][1]}", spans)

    def row(self, key: str, spans: Sequence[Span]) -> dict[str, Any]:
        made: dict[str, Any] = {"__key__": key}
        samples = [sample for sample, _, _ in spans]
        segments, used = np.zeros(self.length, np.int32), 0
        for number, (_, start, stop) in enumerate(spans, 1):
            segments[used : (used := used + stop - start)] = number
        for at, name in enumerate(self.fields):
            pieces = [sample.arrays[at][start:stop] for sample, start, stop in spans]
            if used < self.length:
                pieces.append(np.full((self.length - used, *pieces[0].shape[1:]), self.pads[at], pieces[0].dtype))
            try:
                made[name] = tagged(np.concatenate(pieces), ARRAY)
            except ValueError:
                odd = next(own.key for own in samples if own.arrays[at].shape[1:] != pieces[0].shape[1:])
                raise FieldError(
                    f'"{name}" has items of another shape in sample "{odd}" than in "{samples[0].key}".'
                ) from None
        made[SEGMENTS] = segments
        if self.positions:
            counts = [np.arange(stop - start, dtype=np.int32) for _, start, stop in spans]
            made[POSITIONS] = np.concatenate([*counts, np.zeros(self.length - used, np.int32)])
        if self.lists_samples:
            made[KEYS] = Keys([own.key for own in samples], [own.url for own in samples])
            kept = [own.kept or {} for own in samples]
            for name in dict.fromkeys(name for own in kept for name in own):
                made[name] = Entries(own.get(name) for own in kept)
        return made

    def spans_of(self, row: Mapping[str, Any]) -> list[Span]:
        """What a row that lists its samples was made of."""
        kept = {name: value for name, value in row.items() if isinstance(value, Entries)}
        spans = []
        for at, (key, url) in enumerate(zip(row[KEYS], row[KEYS].urls, strict=True)):
            arrays = tuple(row[name][row[SEGMENTS] == at + 1] for name in self.fields)
            own = {name: values[at] for name, values in kept.items() if values[at] is not None or name in self.keep}
            spans.append((Sequences(key, arrays, url, kept=own), 0, len(arrays[0])))
        return spans

    @staticmethod
    def padding_of(row: Mapping[str, Any]) -> int:
        return 0 if row[SEGMENTS][-1] else int(np.count_nonzero(row[SEGMENTS] == 0))

    def tallied_rows(self, samples: Iterable[Sequences], name: str, tally: Callable[[Any], object]) -> Iterator[Any]:
        """The rows. `tally` hears of each sample's items, and of each row's padding."""

        def entering() -> Iterator[Sequences]:
            for sample in samples:
                is_skipped = sample.is_skipped
                tally([(FILTERED_BY + "too_long", 1) if is_skipped else (PACKED, sample.size[0] - bool(self.ends))])
                yield sample

        for row in self.rows(entering(), name):
            tally([(PADDED, self.padding_of(row))])
            yield row

    def _split(self, samples: Iterable[Sequences]) -> Iterator[list[Span]]:
        spans: list[Span] = []
        room = self.length
        for sample in samples:
            start, size = 0, len(sample.arrays[0])
            while start < size:
                spans.append((sample, start, stop := min(start + room, size)))
                start, room = stop, room - (stop - start)
                if not room:
                    yield spans
                    spans, room = [], self.length
        if spans:
            yield spans

    def _whole(self, samples: Iterable[Sequences]) -> Iterator[list[Span]]:
        spans = ((sample, 0, size) for sample in samples if (size := len(sample.arrays[0])))
        if self.fills_rows:
            yield from filled_rows(spans, lambda span: span[0].size, self.room)
            return
        while held := self._some(spans):
            rows: dict[int, list[Span]] = {}
            numbers = best_fit(np.array([span[2] for span in held]), self.length)
            for number, span in zip(numbers.tolist(), held, strict=True):
                rows.setdefault(number, []).append(span)
            yield from rows.values()

    def _some(self, spans: Iterator[Span]) -> list[Span]:
        held, total = [], 0
        for span in spans:
            held.append(span)
            if (total := total + span[2]) >= _ROWS_FITTED_TOGETHER * self.length:
                break
        return held


def _checked_limits(limits: Any) -> tuple[tuple[str, float], ...]:
    def is_limit(name: Any, most: Any) -> bool:
        is_number = isinstance(most, Real) and not isinstance(most, bool)
        return isinstance(name, str) and bool(name) and is_number and 1 / _STEPS <= most <= _LARGEST_LIMIT

    if limits is not None and not (isinstance(limits, Mapping) and all(map(is_limit, limits, limits.values()))):
        raise UsageError(
            f'limits={limits!r} must be a dict of columns, fields or paths, as in {{"json.images": 18}}. Each limit is above '
            f"0, and at most {_LARGEST_LIMIT:.0e}."
        )
    return tuple((name, np.array(most).item()) for name, most in (limits or {}).items())
