"""`Pad`, the `collate` for sequences of different lengths."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from shardmr.common.arguments import checked_count
from shardmr.common.errors import FieldError, UsageError
from shardmr.formats.codecs.arrays import as_array
from shardmr.formats.kinds import ARRAY, tag_of, tagged
from shardmr.ops.collate import Collator, deliver, to_numpy
from shardmr.ops.sequences import check_fill


class Pad:
    """A loader's `collate` that pads fields at the end of their first axis, each with its own value.

    They become as long as the batch's longest, rounded up to a `multiple`. A number names a tuple's slot.

        dataset.decode().loader(16, collate=shardmr.Pad({"ids.npy": 0}, multiple=8))
    """

    def __init__(self, fields: Mapping[Any, float], multiple: int = 1) -> None:
        if not (isinstance(fields, Mapping) and fields and all(isinstance(fill, Real) for fill in fields.values())):
            raise UsageError(f'Pad takes a number for each field, as in Pad({{"ids.npy": 0}}), and got {fields!r}.')
        self._fills, self._multiple = dict(fields), checked_count("multiple", multiple)

    def __repr__(self) -> str:
        return f"Pad({self._fills}, multiple={self._multiple})"

    def __call__(self, samples: Sequence[Any]) -> Any:
        """The padded batch, as NumPy arrays."""
        return deliver(Collator()(self._padded(samples, ())[0]), to_numpy)

    def _padded(self, samples: Sequence[Any], slots: Sequence[str]) -> tuple[list[Any], float]:
        """The samples, and the share of their items that is padding. `slots` are the fields that tuples were made from."""
        is_tuple = isinstance(samples[0], tuple)
        if not (is_tuple or isinstance(samples[0], Mapping)):
            raise FieldError(f"Pad needs dicts or tuples, and a sample is a {type(samples[0]).__name__}.")
        rows = [dict(enumerate(sample) if is_tuple else sample) for sample in samples]
        real = total = 0
        for name, fill in self._fills.items():
            named = (at for at, slot in enumerate(slots) if is_tuple and name in (slot, *slot.split(";")))
            place = next(named, name)
            arrays = [_sequence(row, place, name) for row in rows]
            longest, filled = max(map(len, arrays)), [array for array in arrays if len(array)] or arrays
            dtype, item = np.result_type(*{array.dtype for array in filled}), filled[0].shape[1:]
            if not longest and isinstance(rows[0][place], list):  # which has no type of its own
                dtype = np.result_type(fill)
            check_fill(fill, dtype, name)
            padded = np.full((len(rows), longest + -longest % self._multiple, *item), fill, dtype)
            real, total = real + sum(map(len, arrays)), total + len(rows) * padded.shape[1]
            for row, array, own in zip(rows, arrays, padded, strict=True):
                if len(array) and array.shape[1:] != item:
                    raise FieldError(
                        f"Pad pads the first axis, and {name!r} has the shapes {filled[0].shape} and {array.shape}, in "
                        f'sample "{row.get("__key__", "?")}". Transpose it, or give collate a function of your own.'
                    )
                own[: len(array)] = array.reshape(len(array), *item)
                row[place] = tagged(own, tag_of(row[place]) or ARRAY)
        made: list[Any] = [getattr(samples[0], "_make", tuple)(row.values()) for row in rows] if is_tuple else rows
        return made, 1 - real / total if total else 0


def _sequence(row: Mapping[Any, Any], place: Any, name: Any) -> Any:
    sample = f'Sample "{row["__key__"]}"' if "__key__" in row else "A sample"
    if place not in row:
        raise FieldError(f"{sample} has no {name!r} to pad, and only {list(row)}. Name a field or a slot's number.")
    array = None
    with suppress(ValueError):  # lists of several lengths within one sample
        array = None if isinstance(row[place], bytes | str) else as_array(row[place])
    if array is None or not array.ndim or array.dtype.kind not in "biufc":
        raise FieldError(f"{sample} has a {type(row[place]).__name__} in {name!r}. Pad needs numbers: decode() first.")
    return array
