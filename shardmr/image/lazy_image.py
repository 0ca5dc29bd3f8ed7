"""An image whose size is known, and whose pixels are decoded only as far as they are needed."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardmr import native
from shardmr.formats.codecs import jpeg
from shardmr.formats.codecs.arrays import Array
from shardmr.formats.codecs.images import (
    DEEP_MODES,
    channels_last,
    check_can_keep_depth,
    convert_mode,
    decode_array,
    eight_bits,
    open_image,
    stored_bits,
    stored_values,
    to_uint8,
)

_OVERSAMPLING = 2  # a scaled decode keeps at least this many pixels for each one wanted; less costs visible quality

SMOOTH_FILTERS = ("bilinear", "bicubic", "lanczos")
"""Those of the kernel, in its order."""


class Axis(NamedTuple):
    """One direction of a resize: `length` pixels from `start` become `size`, of which `count` from `first` are wanted."""

    start: float
    length: float
    size: int
    first: int
    count: int  # type: ignore[assignment]  # shadows tuple.count

    def whole_pixels(self) -> slice:
        return slice(int(self.start), math.ceil(self.start + self.length))

    def shrunk(self, factor: int) -> "Axis":
        return self if factor == 1 else Axis(self.start / factor, self.length / factor, *self[2:])


class LazyImage:
    def __init__(self, value: Any, mode: str = "RGB", may_be_deep: bool = False, stays_deep: bool = False) -> None:
        """Bytes are decoded to `mode`: "L", "RGB", "RGBA", or "raw" for their own.

        With `may_be_deep`, cuts keep more than 8 bits. If it also `stays_deep`, so does scaling.
        """
        value = bytes(value) if isinstance(value, bytearray | memoryview) else value
        self._is_encoded, self._keeps_depth = isinstance(value, bytes), mode == "raw"
        self._jpeg = jpeg.probe(value) if self._is_encoded else None
        self._mode = ("L" if self._jpeg.channels == 1 else "RGB") if self._jpeg and mode == "raw" else mode
        self.value = open_image(value) if self._is_encoded and not self._jpeg else value
        self._array: Array | None = None
        is_pil = isinstance(self.value, Image.Image)
        self.stored_bits = (
            stored_bits(self.value) if is_pil else 16 if getattr(value, "dtype", "") == np.uint16 else None
        )
        if self._keeps_depth and is_pil:
            check_can_keep_depth(self.value)
        self._keeps_depth |= (
            stays_deep and may_be_deep and (self.value.mode in DEEP_MODES if is_pil else self._is_deep_grey())
        )
        self._may_be_deep = may_be_deep or self._keeps_depth or not self._is_encoded
        if isinstance(self.value, Image.Image):
            self.width, self.height = self.value.size
        else:
            self.height, self.width = self._jpeg.upright_size if self._jpeg else self.pixels().shape[:2]

    def _is_deep_grey(self) -> bool:
        value: Any = self.value
        is_deep = isinstance(value, np.ndarray) and value.dtype in (np.uint16, np.int32, np.float32)
        return is_deep and np.shape(value)[2:] in ((), (1,))

    @property
    def has_palette(self) -> bool:
        return getattr(self.value, "mode", None) == "P"

    def pixels(self) -> Array:
        """All of them, HWC. An array or a tensor keeps its dtype."""
        if self._array is None:
            value = self.value
            if isinstance(value, bytes):
                self._array = decode_array(value, self._mode)
            elif not isinstance(value, Image.Image):
                self._array = channels_last(value)
            elif (value.mode in DEEP_MODES and self._may_be_deep) or (
                self._keeps_depth and value.mode in ("1", "L", "LA", "RGB", "RGBA")
            ):
                self._array = np.atleast_3d(stored_values(value))
            else:
                self._array = to_uint8(
                    convert_mode(value, self._mode) if self._is_encoded and not self._keeps_depth else value
                )
        return self._array

    @property
    def is_jpeg(self) -> bool:
        return self._jpeg is not None

    def render(self, rows: Axis, columns: Axis, interpolation: str | None, mirrors: bool) -> Array:
        """Those pixels. Without an `interpolation` they are only cut out, and black where they lie outside the image."""
        if interpolation is None:
            if (
                min(rows.start, columns.start) < 0
                or rows.start + rows.size > self.height
                or columns.start + columns.size > self.width
            ):
                return _mirrored(self._padded(int(rows.start), int(columns.start), rows.size, columns.size), mirrors)
            if not (self._jpeg or mirrors) and (rows.size, columns.size) == (self.height, self.width):
                return self.pixels()
        array = None
        if found := self._jpeg:
            shrink = _shrink_for(found, rows, columns) if interpolation in SMOOTH_FILTERS else 1
            small = rows.shrunk(shrink), columns.shrunk(shrink)
            if found.orientation == 1 and self._mode != "RGBA":
                result = _by_kernel(found.data, len(self._mode), *small, interpolation, mirrors, shrink)
                if result is not None:
                    return result
            # Where the kernel has declined, the file may be damaged, which a partial decode would not show.
            needed = None if native.image else max(int(rows.start + rows.length), 64)
            if (array := found.decode(self._mode, shrink=shrink, rows=needed)) is not None:
                rows, columns = small
        array = (self.pixels() if array is None else array)[rows.whole_pixels(), columns.whole_pixels()]
        rows, columns = rows._replace(start=rows.start % 1), columns._replace(start=columns.start % 1)
        if interpolation and array.dtype != np.uint8 and not self._keeps_depth:
            array = eight_bits(array, wide=isinstance(self.value, Image.Image))
            array = array.repeat(len(self._mode), 2)[:, :, :3] if self._is_encoded else array
        if array.shape[:2] == (rows.size, columns.size) and not mirrors:
            return array[rows.first :, columns.first :][: rows.count, : columns.count].copy()
        if array.dtype == np.uint8:
            array = array if array.strides[1:] == (array.shape[2], 1) else np.ascontiguousarray(array)
            if (result := _by_kernel(array, array.shape[2], rows, columns, interpolation, mirrors, 1)) is not None:
                return result
        return _mirrored(_by_pillow(array, rows, columns, interpolation) if interpolation else array, mirrors)

    def _padded(self, top: int, left: int, height: int, width: int) -> Array:
        inside = self.pixels()[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        result = np.zeros((height, width, inside.shape[2]), inside.dtype)
        result[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
        return result


def _shrink_for(found: jpeg.Jpeg, rows: Axis, columns: Axis) -> int:
    """By what factor the decoder may scale an image down."""
    # Turning an image over moves its last, partial block of pixels to the start, where it would shift the rest.
    is_aligned = found.orientation == 1 or not (found.height | found.width) % 8
    room = min(rows.length / rows.size, columns.length / columns.size) / _OVERSAMPLING
    if room < 2 or not is_aligned or min(found.height, found.width) < 64:
        return 1
    return 8 if room >= 8 else 4 if room >= 4 else 2


def _by_kernel(
    source: Any, channels: int, rows: Axis, columns: Axis, interpolation: str | None, mirrors: bool, shrink: int
) -> Array | None:
    if native.image is None or (interpolation and interpolation not in SMOOTH_FILTERS):
        return None
    out, number = (
        np.empty((rows.count, columns.count, channels), np.uint8),
        SMOOTH_FILTERS.index(interpolation or "bilinear"),
    )
    return out if native.image.render(source, out, rows[:4], columns[:4], number, mirrors, shrink) else None


def _by_pillow(array: Array, rows: Axis, columns: Axis, interpolation: str) -> Array:
    box = columns.start, rows.start, columns.start + columns.length, rows.start + rows.length

    def resized(pixels: Array) -> Array:
        image = Image.fromarray(pixels).resize((columns.size, rows.size), Image.Resampling[interpolation.upper()], box)
        return np.atleast_3d(np.asarray(image))[rows.first :, columns.first :][: rows.count, : columns.count]

    if array.dtype == np.uint8:
        return resized(array[:, :, 0] if array.shape[2] == 1 else array).copy()
    scaled = np.concatenate([resized(plane.astype(np.float32)) for plane in array.transpose(2, 0, 1)], 2)
    if array.dtype.kind in "iu":
        scaled = np.rint(scaled).clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return scaled > 0.5 if array.dtype == bool else scaled.astype(array.dtype)


def _mirrored(array: Array, mirrors: bool) -> Array:
    if not mirrors:
        return array
    result = np.empty(array.shape, array.dtype)
    for channel in range(array.shape[2]):  # three times as fast as copying whole pixels
        result[:, :, channel] = array[:, ::-1, channel]
    return result
