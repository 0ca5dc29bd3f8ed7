"""An image whose size is known, and whose pixels are decoded only as far as they are needed."""

import math
import threading
from typing import Any

import cykooz_resizer as simd
import numpy as np
from PIL import Image

from shardmr.formats.codecs import jpeg
from shardmr.formats.codecs.arrays import Array
from shardmr.formats.codecs.images import decode_array, to_uint8

_SIMD_FILTERS = {
    "bilinear": simd.FilterType.bilinear,
    "bicubic": simd.FilterType.catmull_rom,
    "lanczos": simd.FilterType.lanczos3,
}
_PIXEL_TYPES = {1: simd.PixelType.U8, 2: simd.PixelType.U8x2, 3: simd.PixelType.U8x3, 4: simd.PixelType.U8x4}
_OVERSAMPLING = 2  # a scaled decode keeps at least this many pixels for each one wanted; less costs visible quality
_local = threading.local()


class LazyImage:
    def __init__(self, value: Any) -> None:
        self._value = bytes(value) if isinstance(value, bytearray | memoryview) else value
        self._jpeg = jpeg.probe(self._value) if isinstance(self._value, bytes) else None
        self._array: Array | None = None
        self.height, self.width = self._jpeg.upright_size if self._jpeg else self.pixels().shape[:2]

    def pixels(self) -> Array:
        if self._array is None:
            value = self._value
            self._array = decode_array(value, "RGB") if isinstance(value, bytes) else to_uint8(value)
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
        result = np.zeros((height, width, inside.shape[2]), np.uint8)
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
        if region.shape[:2] == size:
            return region.copy()
        if interpolation in _SIMD_FILTERS:
            return _resize(region, simd.CropBox(x % 1, y % 1, columns, rows), size, interpolation)
        image = Image.fromarray(region[:, :, 0] if region.shape[2] == 1 else region)
        return np.atleast_3d(np.array(image.resize(size[::-1], Image.Resampling[interpolation.upper()])))

    @staticmethod
    def _is_aligned(found: jpeg.Jpeg) -> bool:
        return min(found.height, found.width) >= 64 and (found.orientation == 1 or not (found.height | found.width) % 8)

    def _down_to(self, rows: int, shrink: int) -> tuple[Array, int]:
        """At least the first `rows` rows, and the factor by which they were shrunk."""
        array = self._jpeg.decode(shrink=shrink, rows=max(rows, 64)) if self._jpeg else None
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
