"""The fast path for ordinary JPEGs. Whatever it declines goes to Pillow."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from shardmr.common.settings import limits
from shardmr.formats.codecs.arrays import Array

_BASELINE, _EXTENDED, _PROGRESSIVE, _APP1, _SCAN = 0xC0, 0xC1, 0xC2, 0xE1, 0xDA
_ORIENTATION = 0x0112
_MARGIN_ROWS = 4


class Jpeg(NamedTuple):
    """An 8-bit grey or colour JPEG, and what its header says."""

    data: bytes
    height: int
    width: int
    channels: int
    orientation: int
    height_at: int  # where the height is stored; 0 if decoding cannot stop early

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)

    def decode(self, mode: str = "RGB", *, shrink: int = 1, rows: int | None = None) -> Array | None:
        """Upright pixels at 1/`shrink` scale, or None if the data is not clean. Only the first `rows` are promised."""
        data, height, strict = self.data, self.height, True
        if rows is not None and self.height_at and self.orientation == 1 and data.endswith(b"\xff\xd9"):
            # A smaller stated height stops the decoder early; it then warns of unread data. The margin keeps
            # chroma upsampling exact.
            height = min(height, rows + _MARGIN_ROWS * shrink)
            strict = height == self.height
            view = memoryview(data)
            data = b"".join((view[: self.height_at], height.to_bytes(2, "big"), view[self.height_at + 2 :]))
        scaled = {"min_height": -(-height // shrink), "min_width": -(-self.width // shrink)} if shrink > 1 else {}
        try:
            array = simplejpeg.decode_jpeg(data, "GRAY" if mode == "L" else mode, strict=strict, **scaled)
        except ValueError:
            return None
        return array if self.orientation == 1 else _upright(array, self.orientation)


def probe(data: bytes) -> Jpeg | None:
    """Read a header. None if this is no JPEG, or an unusual one."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, orientation = 2, None
    frame = None
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", data, at)
            if lead != 0xFF or marker == 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame = (*struct.unpack_from(">BHHB", data, at + 4), 0 if marker == _PROGRESSIVE else at + 5)
            elif marker == _APP1 and orientation is None and data.startswith(b"Exif\0\0", at + 4):
                orientation = _exif_orientation(data[at + 10 : at + 2 + length])
            at += 2 + length
        scan_channels = data[at + 4]
    except (struct.error, IndexError):
        return None
    if frame is None or (orientation is None and data.find(b"tiff:Orientation", 0, at) >= 0):
        return None
    bits, height, width, channels, height_at = frame
    if bits != 8 or channels not in (1, 3) or not 0 < height * width <= limits.image_pixels:
        return None
    upright = orientation if orientation is not None and 1 <= orientation <= 8 else 1
    return Jpeg(data, height, width, channels, upright, height_at if scan_channels == channels else 0)


def encode(array: Array, quality: int) -> bytes:
    """Encode uint8 HWC pixels with 1 or 3 channels, with Pillow's default chroma subsampling."""
    space, subsampling = ("GRAY", "Gray") if array.shape[2] == 1 else ("RGB", "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(array), quality, space, subsampling, fastdct=False)


def _exif_orientation(tiff: bytes) -> int | None:
    order = "<" if tiff.startswith(b"II") else ">"
    (directory,) = struct.unpack_from(order + "I", tiff, 4)
    (count,) = struct.unpack_from(order + "H", tiff, directory)
    for at in range(directory + 2, directory + 2 + 12 * count, 12):
        tag, kind = struct.unpack_from(order + "HH", tiff, at)
        if tag == _ORIENTATION:
            return struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, at + 8)[0]
    return None


def _upright(array: Array, orientation: int) -> Array:
    if orientation > 4:
        array = array.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    if orientation in (3, 4, 7, 8):
        array = array[::-1]
    return np.ascontiguousarray(array)
