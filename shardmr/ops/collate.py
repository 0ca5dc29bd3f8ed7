"""Collates samples into a batch with the same structure, and takes a batch apart again.

Whether an array is an image is decided here alone: by what the user declared, by its tag, by its field's name, and only
then by its shape.
"""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from PIL import Image

from shardmr.common.errors import FieldError, UsageError, nested_error
from shardmr.formats.codecs.arrays import Array, as_array, is_torch_only
from shardmr.formats.codecs.images import is_picture, to_uint8
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.formats.entries import Entries
from shardmr.formats.kinds import ARRAY, IMAGE, Kind, Tag, is_tensor, tag_of, tagged
from shardmr.formats.names import KEYS


@dataclass
class Column:
    """The arrays of one field or slot, stacked."""

    array: Array
    tag: Tag
    name: str
    is_images: bool = False
    """Whether it is NHWC, and becomes NCHW as a tensor."""
    is_guess: bool = False
    """Whether only its shape says so."""
    torch_dtype: str | None = None
    """The dtype that it had, if NumPy lacks that."""

    @property
    def is_clips(self) -> bool:
        """Whether it is NTHWC, and becomes NCTHW as a tensor."""
        return self.tag.kind is Kind.VIDEO and self.array.ndim == 5 and self.array.shape[4] in (1, 3)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


class EncodedImages(list[bytes]):
    """A batch of images that are still bytes."""


@dataclass(frozen=True)
class Collator:
    slots: tuple[str, ...] = ()
    """The fields that a tuple was made from."""
    is_ragged: bool = False
    """Whether arrays of different shapes are listed, and not refused."""
    declared: Mapping[str | int, Kind] = field(default_factory=dict)
    """The fields or slots that the user named as images, masks or boxes."""
    has_all_images: bool = False
    """Whether nothing but the declared images is one."""
    allocate: Callable[[tuple[int, ...], Any], Array] = np.empty
    """Gives the memory for a column, by shape and dtype."""

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Stack numbers and arrays, and list all else."""
        first = samples[0]
        places = first if isinstance(first, Mapping) else range(len(first)) if isinstance(first, tuple) else [0]
        if missing := [place for place in self.declared if place not in places]:
            raise UsageError(
                f"{missing[0]!r} was named as {self.declared[missing[0]].value}, and the samples have only "
                f"{list(places)}. Name a field, or the number of a tuple's slot."
            )
        is_bare = not isinstance(first, Mapping | tuple)
        try:
            return self._collate(samples, "", False, self.declared.get(0) if is_bare else None, is_top=True)
        except RecursionError:
            raise nested_error(first) from None

    def _collate(self, values: Sequence[Any], name: str, is_slot: bool, kind: Kind | None, is_top: bool = False) -> Any:
        first, declared, classes = values[0], self.declared if is_top else {}, set(map(type, values))

        def are_all(wanted: Any) -> bool:
            return all(issubclass(each, wanted) for each in classes)

        if are_all(Mapping):
            keys = first.keys()
            odd = next((value for value in values if value.keys() != keys), None)
            if odd is None:
                return {
                    key: self._collate([value[key] for value in values], str(key), False, declared.get(key, kind))
                    for key in first
                }
            if is_top and (rows := _with_all_lists(values)):
                return self._collate(rows, name, is_slot, kind, is_top)
            if is_top:
                raise FieldError(
                    f'The samples "{first.get("__key__")}" and "{odd.get("__key__")}" differ in the fields '
                    f"{sorted(first.keys() ^ odd.keys())}, so they make no batch. Use select, rename or to_tuple first."
                )
        elif are_all(tuple) and len(set(map(len, values))) == 1:
            names = self.slots if is_top and len(self.slots) == len(first) else [""] * len(first)
            columns = [
                self._collate(column, names[at], True, declared.get(at, kind))
                for at, column in enumerate(zip(*values, strict=True))
            ]
            return getattr(first, "_make", tuple)(columns)
        elif are_all(int | float | np.number | np.bool_):
            return _numbers(values)
        elif are_all((np.ndarray, Image.Image, getattr(sys.modules.get("torch"), "Tensor", ()))):
            return self._stack(values, name, is_slot, kind)
        elif are_all(bytes):
            is_named = tag_by_name(name) is IMAGE and not self.has_all_images
            return EncodedImages(values) if kind is Kind.IMAGE or (is_named and not kind) else list(values)
        return list(values)

    def _stack(self, values: Sequence[Any], name: str, is_slot: bool, declared: Kind | None) -> Any:
        first, named = values[0], tag_by_name(name)
        is_pil = isinstance(first, Image.Image)
        tag = tag_of(first) or (IMAGE if is_pil else named) or Tag(None)
        if named is ARRAY and tag.kind in (Kind.IMAGE, None) and not (is_slot or is_pil):
            tag = ARRAY  # an image in an npy field was put there to stay as it is
        if declared:
            is_images, tag = declared is Kind.IMAGE, tag._replace(kind=declared)
        elif self.has_all_images or tag.kind not in (Kind.IMAGE, None):
            is_images = False
        else:
            is_images = is_picture(first) or (tag.kind is Kind.IMAGE and named is IMAGE and first.ndim == 2)
            if tag.kind is None and isinstance(first, np.ndarray) and first.dtype != np.uint8:
                is_images = False  # it may as well be points or features, whose axes must stay
        are_ready = set(map(type, values)) == {np.ndarray} and not (
            is_images and set(map(attrgetter("ndim"), values)) != {3}
        )
        arrays = values if are_ready else list(map(_pixels if is_images else as_array, values))
        if odd := list(set(map(attrgetter("shape"), arrays)) - {arrays[0].shape}):
            if self.is_ragged:
                return list(values)
            cure = (
                "Resize((height, width)), CenterCrop or RandomResizedCrop"
                if is_images or tag.kind is Kind.VIDEO
                else "collate=shardmr.Pad(...), or a map that pads them"
            )
            raise FieldError(
                f"{f'The field {name!r}' if name else 'A value'} has the shapes {arrays[0].shape} and {odd[0]} in one "
                f"batch. Give them one size first, with {cure}."
            )
        stacked = self.allocate((len(arrays), *arrays[0].shape), np.result_type(*set(map(attrgetter("dtype"), arrays))))
        if arrays[0].ndim and stacked.size:  # quicker than np.stack, which makes a view of each
            np.concatenate(arrays, out=stacked.reshape(-1, *stacked.shape[2:]))
        else:
            np.stack(arrays, out=stacked)
        is_guess = is_images and tag.kind is None
        if is_images and not is_pil and (is_guess or first.ndim == 2):
            tag = tag._replace(layout=(is_tensor(first), first.ndim))
        has_one_dtype = is_torch_only(first) and all(getattr(value, "dtype", None) == first.dtype for value in values)
        return Column(stacked, tag, name, is_images, is_guess, str(first.dtype)[6:] if has_one_dtype else None)


def _with_all_lists(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]] | None:
    """Packed rows with the same fields, if they differ only in lists that none of a row's samples has an entry for."""
    fields = {name: value for row in rows for name, value in row.items()}
    if not all(
        KEYS in row and all(isinstance(fields[name], list) for name in fields.keys() - row.keys()) for row in rows
    ):
        return None
    return [{name: row[name] if name in row else Entries([None] * len(row[KEYS])) for name in fields} for row in rows]


def _numbers(values: Sequence[Any]) -> Any:
    numbers = np.array(values)
    is_lossy = numbers.dtype.kind == "f" and any(
        isinstance(n, int | np.integer) and abs(int(n)) > 2**53 for n in values
    )
    if is_lossy and all(isinstance(n, int | np.integer) and 0 <= int(n) < 2**64 for n in values):
        return np.array([int(n) for n in values], np.uint64)
    return list(values) if is_lossy or numbers.dtype == object else numbers


def _pixels(value: Any) -> Array:
    """HWC, in the image's own dtype."""
    if isinstance(value, Image.Image):
        return to_uint8(value)
    array = as_array(value)
    if array.ndim not in (2, 3):
        raise FieldError(
            f"A value of shape {array.shape} was named as an image. Give an HW or HWC array, or a CHW tensor."
        )
    return array.transpose(1, 2, 0) if array.ndim == 3 and is_tensor(value) else np.atleast_3d(array)


def deliver(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """A collated batch with `convert` applied to each column, array of numbers and list of encoded images."""
    if isinstance(batch, Column | np.ndarray | EncodedImages):
        return convert(batch)
    if isinstance(batch, dict):
        parts = {name: deliver(part, convert) for name, part in batch.items()}
        return _GuardedBatch(parts, batch.changes) if isinstance(batch, _GuardedBatch) else parts
    return (
        getattr(batch, "_make", tuple)([deliver(part, convert) for part in batch])
        if isinstance(batch, tuple)
        else batch
    )


def to_numpy(value: Any) -> Any:
    if isinstance(value, Column):
        if value.is_guess and value.array.dtype != np.uint8:  # these were tensors, and keep their axes
            return tagged(value.array.transpose(0, 3, 1, 2), value.tag._replace(layout=None))
        return tagged(value.array, value.tag)
    return list(value) if isinstance(value, list) else value


def to_tensor(value: Any) -> Any:
    """A tensor over the array's memory. Images become NCHW, and stay channels-last in memory."""
    import torch

    array = value.array if isinstance(value, Column) else value
    if isinstance(array, list) or array.dtype.kind not in "biufc":
        return list(array) if isinstance(array, list) else array.tolist()
    tensor = torch.from_numpy(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))
    if not isinstance(value, Column):
        return tensor
    tensor = tensor.to(getattr(torch, value.torch_dtype)) if value.torch_dtype else tensor
    if value.is_clips:
        return tagged(tensor.permute(0, 4, 1, 2, 3), value.tag._replace(layout=(False, 4)))
    return tagged(tensor.permute(0, 3, 1, 2) if value.is_images else tensor, value.tag)


CONVERTERS = {"numpy": to_numpy, "torch": to_tensor}


class BatchWatcher:
    """Keeps a value from having one form in one batch and another in the next, as a dict of batches and a list are."""

    def __init__(self) -> None:
        self._forms: dict[tuple[Any, ...], str] = {}

    def check(self, batch: Any) -> Any:
        """The batch, in which a field that has changed its form is an error to take. A slot is one at once."""
        batch, change = self._checked(batch, ())
        if change:
            raise FieldError(change)
        return batch

    def _checked(self, batch: Any, path: tuple[Any, ...]) -> tuple[Any, str | None]:
        if isinstance(batch, Column) or (isinstance(batch, list) and hasattr(batch[0], "shape")):
            return batch, None  # arrays of several shapes come as a list
        form = next(name for kind, name in _FORMS if isinstance(batch, kind))
        if (earlier := self._forms.setdefault(path, form)) != form:
            return batch, (
                f"{_label(path)} is {earlier} in one batch and {form} in another, because its samples differ in their keys "
                "or types. Use map to give them all the same ones, or to put each value in a list, as in [value]."
            )
        if not isinstance(batch, dict | tuple):
            return batch, None
        steps = batch.items() if isinstance(batch, dict) else enumerate(batch)
        found = {step: self._checked(part, (*path, step)) for step, part in steps}
        parts = {step: part for step, (part, _) in found.items()}
        changes = {step: change for step, (_, change) in found.items() if change}
        if isinstance(batch, tuple):
            return getattr(batch, "_make", tuple)(parts.values()), next(iter(changes.values()), None)
        return _GuardedBatch(parts, changes) if changes else parts, None


_FORMS = (np.ndarray, "an array"), (dict, "a dict"), (tuple, "a tuple"), (object, "a list")


class _GuardedBatch(dict[Any, Any]):
    """Some of its fields have changed their form. Passing them on or leaving them unused does no harm."""

    def __init__(self, fields: Any = (), changes: Mapping[Any, str] | None = None) -> None:
        super().__init__(fields)
        self.changes = changes or {}

    def __getitem__(self, name: Any) -> Any:
        if name in self.changes:
            raise FieldError(self.changes[name])
        return super().__getitem__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _label(path: tuple[Any, ...]) -> str:
    return f"sample{''.join(f'[{step!r}]' for step in path)}"


def uncollate(batch: Any) -> list[Any]:
    """The samples of a batch."""
    if isinstance(batch, Mapping | tuple):
        parts = dict(batch) if isinstance(batch, Mapping) else dict(enumerate(batch))
        columns = {name: uncollate(part) for name, part in parts.items() if not _is_hollow(part)}
        if len({len(column) for column in columns.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise FieldError(f"The parts of a batch must be equally long, but {lengths}.")
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if len(columns) < len(parts):
            rows = [{name: row[name] if name in row else copy.deepcopy(parts[name]) for name in parts} for row in rows]
        return rows if isinstance(batch, Mapping) else [getattr(batch, "_make", tuple)(row.values()) for row in rows]
    if isinstance(batch, list):
        return batch
    if not getattr(batch, "ndim", 0):
        raise FieldError(
            f"A {type(batch).__name__} is not a batch. Give a dict of lists or arrays, or a list of samples."
        )
    if batch.ndim == 1:
        return batch.tolist()
    tag, rows = tag_of(batch), list(batch.detach().cpu() if is_tensor(batch) else batch)
    if tag and tag.layout:
        rows = [_in_layout(row, *tag.layout) for row in rows]
    return [tagged(row, tag._replace(layout=None)) for row in rows] if tag and tag.kind else rows


def _is_hollow(batch: Any) -> bool:
    """Whether it has only empty dicts and tuples, and so no length."""
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return isinstance(batch, Mapping | tuple) and all(map(_is_hollow, parts))


def _in_layout(image: Any, as_tensor: bool, dimensions: int) -> Any:
    """A row of a batch of images, as its sample had it."""
    if dimensions == 4:
        return as_array(image).transpose(1, 2, 3, 0)
    array = _pixels(image)
    array = array[:, :, 0] if dimensions == 2 else array.transpose(2, 0, 1) if as_tensor else array
    if not as_tensor:
        return array
    tensor = sys.modules["torch"].from_numpy(array)
    return tensor.to(image.dtype) if is_tensor(image) else tensor
