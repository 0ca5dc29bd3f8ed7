"""An image whose size is known, and whose pixels are decoded only as far as they are needed."""

import math
import threading
from typing import Any

import cykooz_resizer as simd
import numpy as np
from PIL import Image

from shardmr.formats.codecs import jpeg
from shardmr.formats.codecs.arrays import Array
from shardmr.formats.codecs.images import (
    DEEP_MODES,
    channels_last,
    convert_mode,
    decode_array,
    eight_bits,
    open_image,
    stored_values,
    to_uint8,
)

_SIMD_FILTERS = {
    "bilinear": simd.FilterType.bilinear,
    "bicubic": simd.FilterType.catmull_rom,
    "lanczos": simd.FilterType.lanczos3,
}
_PIXEL_TYPES = {1: simd.PixelType.U8, 2: simd.PixelType.U8x2, 3: simd.PixelType.U8x3, 4: simd.PixelType.U8x4}
_OVERSAMPLING = 2  # a scaled decode keeps at least this many pixels for each one wanted; less costs visible quality
_local = threading.local()


class LazyImage:
    def __init__(self, value: Any, mode: str = "RGB", may_be_deep: bool = False) -> None:
        """Bytes are decoded to `mode`: "L", "RGB", "RGBA", or "raw" for their own. With `may_be_deep`, cuts keep 16 bits."""
        value = bytes(value) if isinstance(value, bytearray | memoryview) else value
        self._is_encoded, self._keeps_depth = isinstance(value, bytes), mode == "raw"
        self._jpeg = jpeg.probe(value) if self._is_encoded else None
        self._mode = ("L" if self._jpeg.channels == 1 else "RGB") if self._jpeg and mode == "raw" else mode
        self.value = open_image(value) if self._is_encoded and not self._jpeg else value
        self._array: Array | None = None
        self._may_be_deep = may_be_deep or self._keeps_depth or not self._is_encoded
        if isinstance(self.value, Image.Image):
            self.width, self.height = self.value.size
        else:
            self.height, self.width = self._jpeg.upright_size if self._jpeg else self.pixels().shape[:2]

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

    def mirror(self) -> Array:
        array = self.pixels()
        result = np.empty(array.shape, array.dtype)
        for channel in range(array.shape[2]):  # three times as fast as copying whole pixels
            result[:, :, channel] = array[:, ::-1, channel]
        return result

    def crop(self, top: int, left: int, height: int, width: int) -> Array:
        """The pixels in a box. What lies outside the image is black."""
        bottom, right = max(top + height, 0), max(left + width, 0)
        inside = self._down_to(bottom, 1)[0][max(top, 0) : bottom, max(left, 0) : right]
        result = np.zeros((height, width, inside.shape[2]), inside.dtype)
        result[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
        return result

    def resize(self, top: int, left: int, height: int, width: int, size: tuple[int, int], interpolation: str) -> Array:
        """The pixels in a box, scaled to (height, width) with antialiasing."""
        shrink = 1
        # Turning an image over moves its last, partial block of pixels to the start, where it would shift the rest.
        if self._jpeg and interpolation in _SIMD_FILTERS and self._is_aligned(self._jpeg):
            room = min(height / size[0], width / size[1]) / _OVERSAMPLING
            shrink = next(factor for factor in (8, 4, 2, 1) if factor <= room or factor == 1)
        array, shrink = self._down_to(top + height, shrink)
        y, x, rows, columns = (side / shrink for side in (top, left, height, width))
        region = array[int(y) : math.ceil(y + rows), int(x) : math.ceil(x + columns)]
        if region.dtype != np.uint8 and not self._keeps_depth:
            region = eight_bits(region, wide=isinstance(self.value, Image.Image))
            region = region.repeat(len(self._mode), 2)[:, :, :3] if self._is_encoded else region
        if region.shape[:2] == size:
            return region.copy()
        if region.dtype != np.uint8:
            return _resize_deep(region, size, interpolation)
        if interpolation in _SIMD_FILTERS:
            return _resize(region, simd.CropBox(x % 1, y % 1, columns, rows), size, interpolation)
        image = Image.fromarray(region[:, :, 0] if region.shape[2] == 1 else region)
        return np.atleast_3d(np.array(image.resize(size[::-1], Image.Resampling[interpolation.upper()])))

    @staticmethod
    def _is_aligned(found: jpeg.Jpeg) -> bool:
        return min(found.height, found.width) >= 64 and (found.orientation == 1 or not (found.height | found.width) % 8)

    def _down_to(self, rows: int, shrink: int) -> tuple[Array, int]:
        """At least the first `rows` rows, and the factor by which they were shrunk."""
        array = self._jpeg.decode(self._mode, shrink=shrink, rows=max(rows, 64)) if self._jpeg else None
        return (self.pixels(), 1) if array is None else (array, shrink)


def _resize(array: Array, box: simd.CropBox, size: tuple[int, int], interpolation: str) -> Array:
    if not hasattr(_local, "resizer"):
        _local.resizer = simd.Resizer()
    height, width, channels = array.shape
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(_SIMD_FILTERS[interpolation]), channels in (2, 4), box)
    target = simd.ImageData(size[1], size[0], _PIXEL_TYPES[channels])
    source = simd.ImageData(width, height, _PIXEL_TYPES[channels], array.tobytes())
    _local.resizer.resize(source, target, options)
    return np.frombuffer(bytearray(target.get_buffer()), np.uint8).reshape(*size, channels)


def _resize_deep(array: Array, size: tuple[int, int], interpolation: str) -> Array:
    resample = Image.Resampling[interpolation.upper()]
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize(size[::-1], resample) for plane in array.transpose(2, 0, 1)
    ]
    scaled = np.stack(list(map(np.asarray, planes)), 2)
    if array.dtype.kind in "iu":
        scaled = np.rint(scaled).clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return scaled > 0.5 if array.dtype == bool else scaled.astype(array.dtype)
