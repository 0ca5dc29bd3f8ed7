"""Packs sequences into rows of one length. Jobs and loops do it shard by shard, and the loader from lengths alone."""

import functools
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from shardmr.common.errors import FieldError, UsageError
from shardmr.formats.codecs.arrays import Array, as_array, npy_view
from shardmr.formats.kinds import ARRAY, tagged
from shardmr.ops.base import Op, OpKind
from shardmr.ops.columns import value_at
from shardmr.storage.commits import PACKED, PADDED

SEGMENTS = "segments.npy"
_ROWS_FITTED_TOGETHER = 1024

Sequences = tuple[str, tuple[Array, ...]]
"""A sample's key, and its array for each field, with the end mark."""
Span = tuple[Sequences, int, int]


class Pack(Op, id="Pack"):
    """It follows a `ReadSequences`."""

    fields: tuple[str, ...]
    length: int
    splits: bool
    ends: tuple[float, ...] | None
    pads: tuple[float, ...]

    kind = OpKind.STREAM
    packs = True

    @classmethod
    def of(cls, fields: tuple[str, ...], length: int, splits: bool, eos: Any, pad: Any) -> "Pack":
        def by_field(name: str, given: Any, defaults: Sequence[float]) -> tuple[float, ...]:
            own = given if isinstance(given, Mapping) else dict.fromkeys(fields, given)
            if own.keys() - fields or not all(isinstance(value, Real) for value in own.values()):
                raise UsageError(f"{name}={given!r} must be a number, or a dict of numbers for some of {list(fields)}.")
            return tuple(np.array(own.get(field, other)).item() for field, other in zip(fields, defaults, strict=True))

        pads = by_field("pad", pad, [0] * len(fields))
        return cls(fields, length, splits, None if eos is None else by_field("eos", eos, pads), pads)

    def __str__(self) -> str:
        return f"pack_sequences({' '.join(self.fields)!r}, {self.length}{', split=False' * (not self.splits)})"

    def too_long(self, length: int) -> str:
        return (
            f'"{self.fields[0]}" has {length:,} items{" with eos" * bool(self.ends)}, and a row holds {self.length:,}. '
            "Cut it, filter it out, or pass split=True."
        )

    def rows(self, samples: Iterable[Sequences], shard: str) -> Iterator[dict[str, Any]]:
        """No item is lost: the last row is padded."""
        stem = shard.removesuffix(".tar").replace(".", "_").replace("/", "_").replace(":", "_")
        for number, spans in enumerate((self._split if self.splits else self._fitted)(samples)):
            yield self.row(f"{stem}-{number:07d}", spans)

    def row(self, key: str, spans: Sequence[Span]) -> dict[str, Any]:
        made: dict[str, Any] = {"__key__": key}
        segments, used = np.zeros(self.length, np.int32), 0
        for number, (_, start, stop) in enumerate(spans, 1):
            segments[used : (used := used + stop - start)] = number
        for at, name in enumerate(self.fields):
            pieces = [arrays[at][start:stop] for (_, arrays), start, stop in spans]
            if used < self.length:
                pieces.append(np.full((self.length - used, *pieces[0].shape[1:]), self.pads[at], pieces[0].dtype))
            try:
                made[name] = tagged(np.concatenate(pieces), ARRAY)
            except ValueError:
                odd = next(key for (key, arrays), _, _ in spans if arrays[at].shape[1:] != pieces[0].shape[1:])
                raise FieldError(
                    f'"{name}" has items of another shape in sample "{odd}" than in "{spans[0][0][0]}".'
                ) from None
        made[SEGMENTS] = segments
        return made

    @staticmethod
    def padding_of(row: Mapping[str, Any]) -> int:
        return 0 if row[SEGMENTS][-1] else int(np.count_nonzero(row[SEGMENTS] == 0))

    def tallied_rows(self, samples: Iterable[Any], name: str, tally: Callable[[Any], object]) -> Iterator[Any]:
        """The rows. `tally` hears of each sample's items, and of each row's padding."""

        def entering() -> Iterator[Any]:
            for sample in samples:
                tally([(PACKED, len(sample[1][0]) - bool(self.ends))])
                yield sample

        for row in self.rows(entering(), name):
            tally([(PADDED, self.padding_of(row))])
            yield row

    def _split(self, samples: Iterable[Sequences]) -> Iterator[list[Span]]:
        spans: list[Span] = []
        room = self.length
        for sample in samples:
            start, size = 0, len(sample[1][0])
            while start < size:
                spans.append((sample, start, stop := min(start + room, size)))
                start, room = stop, room - (stop - start)
                if not room:
                    yield spans
                    spans, room = [], self.length
        if spans:
            yield spans

    def _fitted(self, samples: Iterable[Sequences]) -> Iterator[list[Span]]:
        rest = iter(samples)
        while True:
            held: list[Span] = []
            total = 0
            for sample in rest:
                if size := len(sample[1][0]):
                    held.append((sample, 0, size))
                if (total := total + size) >= _ROWS_FITTED_TOGETHER * self.length:
                    break
            if not held:
                return
            rows: dict[int, list[Span]] = {}
            for row, span in zip(
                best_fit(np.array([span[2] for span in held]), self.length).tolist(), held, strict=True
            ):
                rows.setdefault(row, []).append(span)
            yield from rows.values()


class ReadSequences(Op, id="ReadSequences"):
    pack: Pack

    ends_samples = True
    label = "reading the sequences"

    def function(self) -> Callable[..., Any]:
        pack, readers = self.pack, list(map(self._reader, range(len(self.pack.fields))))

        def read(sample: Mapping[str, Any]) -> Sequences:
            arrays = tuple([reader(sample) for reader in readers])
            if len(arrays) > 1 and len(set(map(len, arrays))) > 1:
                lengths = ", ".join(f"{name} has {len(own)}" for name, own in zip(pack.fields, arrays, strict=True))
                raise FieldError(f"The fields to pack must be equally long, but {lengths}.")
            if not pack.splits and len(arrays[0]) > pack.length:
                raise FieldError(pack.too_long(len(arrays[0])))
            return str(sample.get("__key__")), arrays

        return read

    def _reader(self, at: int) -> Callable[[Any], Array]:
        name, pack = self.pack.fields[at], self.pack
        is_npy = name.rpartition(".")[2] == "npy"

        @functools.cache
        def ending(dtype: Any, item: tuple[int, ...]) -> Array | None:
            check_fill(pack.pads[at], dtype, name)
            if pack.ends is None:
                return None
            check_fill(pack.ends[at], dtype, name)
            return np.full((1, *item), pack.ends[at], dtype)

        def read(sample: Any) -> Array:
            value, array = sample.get(name) if type(sample) is dict else None, None
            if type(value) is bytes and is_npy:
                try:
                    array = npy_view(value)
                except Exception:  # the general way words the error
                    array = None
            if array is None:
                value = value_at(sample, name)
                array = np.zeros(0, np.int64) if isinstance(value, list) and not value else as_array(value)
            if not array.ndim or array.dtype.kind not in "biuf":
                raise FieldError(
                    f'"{name}" is a {type(value).__name__}, and not a sequence of numbers. Tokenize it first.'
                )
            end = ending(array.dtype, array.shape[1:])
            return array if end is None else np.concatenate([array, end])

        return read


def check_fill(value: float, dtype: Any, name: object) -> None:
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    if dtype.kind in "biu" and not (low <= value <= high and value == int(value)):
        raise FieldError(f"{name!r} is {dtype}, which cannot hold {value}. Convert it first, with astype.")


def best_fit(lengths: Array, capacity: int) -> Array:
    """A row for each sequence: the longest first, each into the row that it fills best. Equal ones go together."""
    order = np.argsort(-lengths, kind="stable")
    negated, counts = np.unique(-lengths, return_counts=True)
    rows = np.empty(len(lengths), np.int64)
    rows_by_room: dict[int, list[Array]] = {}
    rooms: list[int] = []
    made = done = 0
    for length, left in zip((-negated).tolist(), counts.tolist(), strict=True):
        while left:
            if (at := bisect_left(rooms, length)) == len(rooms):
                room, own = capacity, np.arange(made, made := made - (-left // (capacity // length)))
            else:
                room, own = rooms[at], rows_by_room[rooms[at]].pop()
                if not rows_by_room[room]:
                    del rows_by_room[rooms.pop(at)]
            each = room // length
            taken = min(len(own) * each, left)
            rows[order[done : done + taken]] = own[:taken] if each == 1 else own[np.arange(taken) // each]
            done, left, (filled, rest) = done + taken, left - taken, divmod(taken, each)
            begun = filled + bool(rest)
            for used, some in ((each, own[:filled]), (rest, own[filled:begun]), (0, own[begun:])):
                if len(some) and (remains := room - used * length):
                    if remains not in rows_by_room:
                        insort(rooms, remains)
                    rows_by_room.setdefault(remains, []).append(some)
    return rows
