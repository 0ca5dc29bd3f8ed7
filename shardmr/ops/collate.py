"""Collates samples into a batch with the same structure, and takes a batch apart again."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardmr.errors import FieldError
from shardmr.formats import codecs
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.codecs.images import is_picture, to_uint8


class Images:
    """A batch of images, NHWC. The mark tells `deliver` which arrays to turn into NCHW."""

    def __init__(self, array: Array) -> None:
        self.array, self.nbytes = array, array.nbytes


class EncodedImages(list[bytes]):
    """A batch of images that are still bytes."""


def collate(samples: Sequence[Any], names: Any = None, *, ragged: bool = False) -> Any:
    """Stack numbers and arrays, and list all else. `names` is the field, or a tuple's fields, where known.

    With `ragged`, arrays of different shapes are listed and not refused.
    """
    first = samples[0]
    if isinstance(first, Mapping) and all(isinstance(sample, Mapping) for sample in samples):
        odd = next((sample for sample in samples if sample.keys() != first.keys()), None)
        if odd is None:
            return {name: collate([sample[name] for sample in samples], name, ragged=ragged) for name in first}
        if names is None:
            raise FieldError(
                f'The samples "{first.get("__key__")}" and "{odd.get("__key__")}" differ in the fields '
                f"{sorted(first.keys() ^ odd.keys())}, so they make no batch. Use select, rename or to_tuple first."
            )
    elif isinstance(first, tuple) and all(
        isinstance(sample, tuple) and len(sample) == len(first) for sample in samples
    ):
        slots = names if isinstance(names, tuple) and len(names) == len(first) else [""] * len(first)
        columns = [
            collate(column, slot, ragged=ragged) for column, slot in zip(zip(*samples, strict=True), slots, strict=True)
        ]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    elif all(isinstance(sample, int | float | np.number | np.bool_) for sample in samples):
        numbers = np.array(samples)
        is_lossy = numbers.dtype.kind == "f" and any(
            isinstance(n, int | np.integer) and abs(int(n)) > 2**53 for n in samples
        )
        if is_lossy and all(isinstance(n, int | np.integer) and 0 <= int(n) < 2**64 for n in samples):
            return np.array([int(n) for n in samples], np.uint64)
        return list(samples) if is_lossy or numbers.dtype == object else numbers
    elif all(isinstance(sample, np.ndarray | Image.Image) or _is_tensor(sample) for sample in samples):
        return _stack(samples, names if isinstance(names, str) else "", ragged)
    elif (
        isinstance(names, str)
        and any(map(codecs.is_image, names.split(";")))
        and all(isinstance(sample, bytes) for sample in samples)
    ):
        return EncodedImages(samples)
    return list(samples)


def deliver(batch: Any, convert: Callable[[Any, bool], Any]) -> Any:
    """A collated batch with `convert(array, is_images)` applied to each array and each list of encoded images."""
    if isinstance(batch, Images):
        return convert(batch.array, True)
    if isinstance(batch, EncodedImages):
        return convert(list(batch), True)
    if isinstance(batch, np.ndarray):
        return convert(batch, False)
    return map_structure(batch, lambda part: deliver(part, convert)) if isinstance(batch, dict | tuple) else batch


def map_structure(batch: dict[str, Any] | tuple[Any, ...], fn: Callable[[Any], Any]) -> Any:
    if isinstance(batch, dict):
        return {name: fn(part) for name, part in batch.items()}
    return type(batch)(*map(fn, batch)) if hasattr(batch, "_fields") else tuple(map(fn, batch))


def to_numpy(array: Array, is_images: bool) -> Array:
    return array


def to_tensor(array: Any, is_images: bool) -> Any:
    """A tensor over the array's memory. Images become NCHW, and stay channels-last in memory."""
    import torch

    if isinstance(array, list):
        return array
    if array.dtype.kind not in "biufc":
        return array.tolist()
    tensor = torch.from_numpy(array)
    return tensor.permute(0, 3, 1, 2) if is_images else tensor


def uncollate(batch: Any) -> list[Any]:
    """The samples of a batch."""
    if isinstance(batch, Mapping | tuple):
        parts = dict(batch) if isinstance(batch, Mapping) else dict(enumerate(batch))
        columns = {name: uncollate(part) for name, part in parts.items()}
        if len({len(column) for column in columns.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise FieldError(f"The parts of a batch must be equally long, but {lengths}.")
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows] if isinstance(batch, Mapping) else list(rows)
    if isinstance(batch, list):
        return batch
    if getattr(batch, "ndim", 0):
        return batch.tolist() if batch.ndim == 1 else list(batch.detach().cpu() if _is_tensor(batch) else batch)
    raise FieldError(f"A {type(batch).__name__} is not a batch. Give a dict of lists or arrays, or a list of samples.")


def call_on_batch(fn: Callable[[Any], Any], samples: list[Any], form: str) -> list[Any]:
    """The samples that `fn` makes of a batch. If it keeps their number, they keep their keys."""
    convert = to_tensor if form == "torch" else to_numpy
    results = uncollate(fn(samples if form == "list" else deliver(collate(samples, ragged=True), convert)))
    if len(results) != len(samples):
        return results
    return [
        {"__key__": sample["__key__"], **result}
        if isinstance(result, dict) and isinstance(sample, Mapping) and "__key__" in sample
        else result
        for sample, result in zip(samples, results, strict=True)
    ]


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _stack(values: Sequence[Any], name: str, ragged: bool) -> Any:
    alternatives = name.split(";")
    named_image = any(map(codecs.is_image, alternatives))
    first = values[0]
    if is_picture(first):
        is_images = isinstance(first, Image.Image) or named_image or not any(map(codecs.codec_of, alternatives))
    else:
        is_images = named_image and first.ndim == 2
    arrays = [_pixels(value) if is_images else as_array(value) for value in values]
    odd = next((array for array in arrays if array.shape != arrays[0].shape), None)
    if odd is None:
        stacked = np.empty((len(arrays), *arrays[0].shape), np.result_type(*{array.dtype for array in arrays}))
        np.stack(arrays, out=stacked)
        return Images(stacked) if is_images else stacked
    if ragged:
        return list(values)
    cure = "Resize((height, width)), CenterCrop or RandomResizedCrop" if is_images else "a map that pads them"
    raise FieldError(
        f"{f'The field {name!r}' if name else 'A value'} has the shapes {arrays[0].shape} and {odd.shape} in one batch. "
        f"Give them one size first, with {cure}."
    )


def _pixels(value: Any) -> Array:
    """HWC, in the image's own dtype."""
    if isinstance(value, Image.Image):
        return to_uint8(value)
    array = as_array(value)
    return array.transpose(1, 2, 0) if array.ndim == 3 and _is_tensor(value) else np.atleast_3d(array)
