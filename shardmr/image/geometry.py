"""What an image op does to the plane, and the same movement for an image, a mask and boxes."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import FieldError, ShardmrError
from shardmr.common.settings import limits, past_limit
from shardmr.formats import codecs
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.codecs.images import decode_mask, to_uint8
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.formats.kinds import ARRAY, IMAGE, Kind, Tag, is_tensor, tag_of, tagged
from shardmr.image.lazy_image import SMOOTH_FILTERS, Axis, LazyImage


class Geometry(NamedTuple):
    """Cut a box, which may reach outside the image; scale it to `size`, if there is one; and perhaps mirror it."""

    top: int
    left: int
    height: int
    width: int
    size: tuple[int, int] | None = None
    interpolation: str = "nearest"
    mirrors: bool = False
    window: tuple[int, int, int, int] | None = None
    """The box to keep of the scaled image, before mirroring. Only ops that were fused have one."""

    @property
    def result_box(self) -> tuple[int, int, int, int]:
        return self.window or (0, 0, *(self.size or (self.height, self.width)))

    def then(self, later: "Geometry", image: LazyImage) -> "Geometry | None":
        """This and one op's geometry after it as one, if that gives the same image."""
        top, left, height, width = self.result_box
        if not later.is_within(height, width):
            return None
        top, left = top + later.top, left + (width - later.left - later.width if self.mirrors else later.left)
        mirrors = self.mirrors != later.mirrors
        if self.size:
            window = top, left, later.height, later.width
            return None if later.size else Geometry(*self[:6], mirrors, window)
        if later.size and not (self.is_within(image.height, image.width) and later.interpolation in SMOOTH_FILTERS):
            return None
        return Geometry(self.top + top, self.left + left, *later[2:6], mirrors)

    def is_within(self, height: int, width: int) -> bool:
        return 0 <= self.top <= height - self.height and 0 <= self.left <= width - self.width

    def check_size(self, frames: int | None = None) -> None:
        (height, width), limit = self.result_box[2:], "video_pixels" if frames else "image_pixels"
        if height * width * (frames or 1) > getattr(limits, limit):
            raise FieldError(
                f"it would get {width:,} x {height:,} pixels{f' in {frames} frames' * bool(frames)}, {past_limit(limit)}"
            )

    def move_image(self, image: LazyImage) -> Array:
        (height, width), kept = self.size or (self.height, self.width), self.result_box
        rows, columns = (
            Axis(self.top, self.height, height, kept[0], kept[2]),
            Axis(self.left, self.width, width, kept[1], kept[3]),
        )
        return image.render(rows, columns, self.size and self.interpolation, self.mirrors)

    def move_mask(self, mask: Any, image_size: tuple[int, int], fill: float) -> Any:
        """By nearest neighbour. The mask is HW, HWC, or a stack of HW planes, and keeps its class and dtype."""
        shape = tuple(mask.shape)
        is_stack = shape[-2:] == image_size and (is_tensor(mask) or shape[:2] != image_size)
        if not is_stack and shape[:2] != image_size:
            raise FieldError(
                f"its shape is {shape}, and the image's height and width are {image_size}. Make them agree."
            )
        array, first_axis = as_array(mask), len(shape) - 2 if is_stack else 0
        for axis, (start, length) in enumerate([(self.top, self.height), (self.left, self.width)]):
            count = self.size[axis] if self.size else length
            # Summed step by step, as Pillow does, so that ties fall the same way.
            picks = start + np.cumsum([length / count / 2, *[length / count] * (count - 1)]).astype(np.int64)
            picks = picks[::-1] if axis and self.mirrors else picks
            array = array.take(picks, first_axis + axis, mode="clip")
            if (outside := (picks < 0) | (picks >= image_size[axis])).any():
                np.moveaxis(array, first_axis + axis, 0)[outside] = fill
        return mask.new_tensor(array) if is_tensor(mask) else array

    def move_boxes(self, boxes: Any) -> Any:
        """Clipped to the result. A box that lies outside it stays, with no area, so that labels keep their places."""
        array = as_array(boxes)
        array = array if array.size else array.reshape(0, 4)
        if array.ndim != 2 or array.shape[1] != 4 or array.dtype.kind not in "fiu":
            raise FieldError(
                f"it has the shape {array.shape} and the dtype {array.dtype}. Give (n, 4) numbers, as xyxy."
            )
        height, width = self.size or (self.height, self.width)
        moved = (array - np.tile([self.left, self.top], 2)) * np.tile([width / self.width, height / self.height], 2)
        moved = moved.clip(0, np.tile([width, height], 2))
        if self.mirrors:
            moved[:, [0, 2]] = width - moved[:, [2, 0]]
        moved = moved.astype(np.float32 if self.size and array.dtype.kind != "f" else array.dtype)
        return sys.modules["torch"].from_numpy(moved) if is_tensor(boxes) else moved


@dataclass(slots=True)
class Deferred:
    """A JPEG between fused ops. It is decoded and moved once, by the last of them."""

    image: LazyImage
    geometry: Geometry


def transform(
    sample: Mapping[str, Any],
    fields: tuple[Sequence[str], Sequence[str], Sequence[str]],
    geometry_of: Callable[[int, int], tuple[Any, ...]],
    mode_of: Callable[[str], str],
    mask_fill: float,
    defers: bool,
    is_stored: bool,
) -> dict[str, Any]:
    """The new values of a sample's images, masks and boxes. `geometry_of` takes a height and a width.

    Masks and boxes follow the first image. `mode_of` gives the mode to decode a field to. With `defers`, JPEGs are left
    for the next op. If the result `is_stored` as it is, a deep image keeps its depth.
    """
    results: dict[str, Any] = {}
    first: tuple[Geometry, tuple[int, int]] | None = None
    name, role = "", "an image"
    try:
        for name in fields[0]:
            value, mode = sample[name], mode_of(name)
            tag, is_pixels = tag_of(value) or IMAGE, tag_by_name(name) is not ARRAY
            if tag.kind is Kind.VIDEO or getattr(value, "ndim", 0) == 4:
                results[name], moved_by = _moved_clip(value, geometry_of, tag)
                first = first or moved_by
                continue
            earlier = value if isinstance(value, Deferred) else None
            image = earlier.image if earlier else _opened(value, name, tag, mode, is_stored)
            size = earlier.geometry.result_box[2:] if earlier else (image.height, image.width)
            geometry = Geometry(*geometry_of(*size))
            geometry.check_size()
            first = first or (geometry, size)
            if tag.palette or tag.kind is Kind.MASK or (image.has_palette and (len(fields[0]) > 1 or mode == "raw")):
                results[name] = _moved_mask(value if tag_of(value) else image.value, name, geometry, size, mask_fill)
                continue
            if earlier:
                fused = earlier.geometry.then(geometry, image)
                image, geometry = (image, fused) if fused else (LazyImage(earlier.geometry.move_image(image)), geometry)
            if defers and image.is_jpeg:
                results[name] = Deferred(image, geometry)
                continue
            made_from = "bytes" if earlier or isinstance(value, bytes) else tag.made_from or "pixels"
            moved = geometry.move_image(image).view()
            bits = (tag.stored_bits or image.stored_bits) if moved.dtype == np.uint8 else None
            made = Tag(Kind.IMAGE, tag.view, made_from=made_from, stored_bits=bits)
            results[name] = tagged(moved, made if is_pixels else ARRAY)
        assert first is not None
        role = "a mask"
        for name in fields[1]:
            results[name] = _moved_mask(sample[name], name, *first, mask_fill)
        role = "boxes"
        for name in fields[2]:
            value = sample[name]
            boxes = codecs.decode(name, value, "raw", False) if isinstance(value, bytes) else value
            results[name] = tagged(first[0].move_boxes(boxes), Tag(Kind.BOXES, (tag_of(value) or IMAGE).view))
    except (ShardmrError, OSError, SyntaxError, ValueError, OverflowError) as error:
        raise FieldError(f'Field "{name}" does not work as {role}: {error}') from error
    return results


def _moved_clip(
    clip: Any, geometry_of: Callable[[int, int], tuple[Any, ...]], tag: Tag
) -> tuple[Array, tuple[Geometry, tuple[int, int]]]:
    """Every frame with the same geometry."""
    frames = as_array(clip)
    if frames.ndim != 4 or frames.shape[3] not in (1, 3, 4) or not len(frames):
        raise FieldError(f"its shape is {frames.shape}, and a clip's is (frames, height, width, channels).")
    geometry = Geometry(*geometry_of(*(size := frames.shape[1:3])))
    geometry.check_size(len(frames))
    moved = np.stack([geometry.move_image(LazyImage(frame)) for frame in frames])
    return tagged(moved, Tag(Kind.VIDEO, tag.view)), (geometry, size)


def _opened(value: Any, name: str, tag: Tag, mode: str, is_stored: bool) -> LazyImage:
    if isinstance(value, bytes):
        if tag_by_name(name) is ARRAY:
            value = codecs.decode(name, value, "raw", False)
        elif name.endswith(".gz"):
            value = codecs.gunzip(name, value)
    elif tag.is_converted and "float" in str(getattr(value, "dtype", "")):
        value = to_uint8(value)  # which is what the decoder made it from
    return LazyImage(value, mode, _holds_16_bits(name), is_stored)


def _moved_mask(value: Any, name: str, geometry: Geometry, image_size: tuple[int, int], fill: float) -> Any:
    mask = decode_mask(value, name)
    return tagged(geometry.move_mask(mask, image_size, fill), tag_of(mask) or IMAGE)


@functools.lru_cache(maxsize=1024)
def _holds_16_bits(field: str) -> bool:
    return codecs.IMAGE_FORMATS.get(codecs.extension(field)) in ("PNG", "TIFF", "PPM")
