"""Reads what packing needs of one sample: its sequences, the fields to keep, and what it uses of each limit."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from numbers import Number
from typing import Any

import numpy as np

from shardmr.common.errors import FieldError, MissingValueError
from shardmr.formats import codecs
from shardmr.formats.cells import number_in
from shardmr.formats.codecs.arrays import Array, as_array, npy_view
from shardmr.formats.names import COLUMNS, is_pattern, matching
from shardmr.ops import sightings
from shardmr.ops.base import Op, OpKind
from shardmr.ops.columns import ReadLength, value_at
from shardmr.ops.packing import POSITIONS, SEGMENTS, Pack, Sequences, in_steps


class ReadSequences(Op, id="ReadSequences"):
    pack: Pack
    may_lack: bool = field(default=False, compare=False)
    """Whether all its samples may lack what the pack names, as the plain text of a mix does."""

    label = "reading the sequences"

    @property
    def ends_samples(self) -> bool:  # type: ignore[override]
        return not self.pack.keep

    @property
    def column_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for name in (*self.pack.keep, *dict(self.pack.limits)) if not is_pattern(name))

    @property
    def sought(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys([*self.pack.keep, *dict(self.pack.limits)]))

    def sightings(self, sample: Any) -> list[tuple[str, int]]:
        def has(name: str) -> bool:
            if name in self.pack.keep or is_pattern(name):
                return any(value is not None for value in self._kept(sample, [name]).values())
            return _value_or_none(sample, name) is not None

        is_excused = self.may_lack and not any(map(codecs.is_media, sample))
        return [sightings.tally(name, is_there) for name in self.sought if (is_there := has(name)) or not is_excused]

    def function(self) -> Callable[..., Any]:
        pack, readers = self.pack, list(map(self._reader, range(len(self.pack.fields))))
        is_plain, names = not pack.lists_samples, list(dict(pack.limits))

        def read(sample: Mapping[str, Any]) -> Sequences:
            arrays = tuple([reader(sample) for reader in readers])
            if len(arrays) > 1 and len(set(map(len, arrays))) > 1:
                lengths = ", ".join(f"{name} has {len(own)}" for name, own in zip(pack.fields, arrays, strict=True))
                raise FieldError(
                    f"The fields to pack must be equally long, but {lengths}. Make them so, or name the odd one in keep=."
                )
            key = str(sample.get("__key__"))
            if is_plain and (pack.splits or len(arrays[0]) <= pack.length):
                return Sequences(key, arrays)
            if pack.too_long == "cut" and len(arrays[0]) > pack.length:
                kept = pack.length - bool(pack.ends)
                arrays = tuple(np.concatenate([own[:kept], own[len(own) - bool(pack.ends) :]]) for own in arrays)
            amounts = tuple(in_steps([amount_of(sample, name) for name in names]).tolist())
            if refusal := pack.refusal((len(arrays[0]), *amounts)):
                if pack.too_long != "skip":
                    raise FieldError(refusal)
                return Sequences(key, tuple(own[:0] for own in arrays), is_skipped=True)
            return Sequences(key, arrays, str(sample.get("__url__", "")), amounts, self._kept(sample, pack.keep))

        return read

    def _kept(self, sample: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """A field that is named outright is there in every row."""
        values = {**sample, **sample[COLUMNS]} if COLUMNS in sample else sample
        made = (*self.pack.fields, SEGMENTS, *[POSITIONS] * self.pack.positions)
        kept = {}
        for name in names:
            found = matching(values, name) or [name] * (not is_pattern(name) and ";" not in name)
            kept.update({own: values.get(own) for own in found if own not in made})
        return kept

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


class ReadSize(Op, id="ReadSize"):
    """For a loader's column: the length of a field, and then the amount for each of some limits."""

    field: str
    limits: tuple[str, ...]

    label = "the size of {field}"

    def function(self) -> Callable[..., Any]:
        length = ReadLength(self.field).function()
        return lambda sample: [float(length(sample)), *(amount_of(sample, name) for name in self.limits)]


class IsPackable(Op, id="IsPackable"):
    """A filter that fails on the samples that packing would fail on. It sees no columns, so it skips limits that it lacks."""

    pack: Pack

    kind = OpKind.FILTER
    label = "finding bad samples"

    def function(self) -> Callable[..., Any]:
        @functools.cache
        def reader(*limits: tuple[str, float]) -> Callable[..., Any]:
            return ReadSequences(replace(self.pack, limits=limits)).function()

        def is_known(sample: Any, name: str) -> bool:
            return is_pattern(name) or name.partition(".")[0] in sample or name in sample

        return lambda sample: bool(reader(*(own for own in self.pack.limits if is_known(sample, own[0])))(sample))


def amount_of(sample: Mapping[str, Any], name: str) -> float:
    """A number as it is, the length of a list, and for a pattern or a file the number of files."""
    if is_pattern(name) or (codecs.is_media(name) and name not in sample.get(COLUMNS, ())):
        return float(sum(_files_in(sample[own]) for own in matching(sample, name)))
    value = _value_or_none(sample, name)
    if value is None:  # as in plain text that is mixed in
        if media := next(filter(codecs.is_media, sample), None):
            raise FieldError(
                f'The sample has "{media}" and no "{name}" for limits=. Give it one, or count its files, as in '
                f'limits={{"*.{codecs.extension(media)}": ...}}.'
            )
        return 0.0
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, str | bytes):
        amount: Any = number_in(value.decode(errors="replace") if isinstance(value, bytes) else value)
    else:
        amount = value if isinstance(value, Number) else len(value) if hasattr(value, "__len__") else None
    if amount is None or not 0 <= float(amount) < math.inf:
        raise FieldError(
            f'limits= needs a number of 0 or more, or a list, and "{name}" is {value!r:.40}. Use map to make one of it.'
        )
    return float(amount)


def _files_in(value: Any) -> int:
    return sum(map(_files_in, value)) if isinstance(value, list) else value is not None


def _value_or_none(sample: Any, path: str) -> Any:
    try:
        return value_at(sample, path)
    except MissingValueError:
        return None


def check_fill(value: float, dtype: Any, name: object) -> None:
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    if dtype.kind in "biu" and not (low <= value <= high and value == int(value)):
        raise FieldError(f"{name!r} is {dtype}, which cannot hold {value}. Convert it first, with astype.")
