"""Images to pixels and back: upright, scaled to 8 bits, and blended onto white where alpha is dropped."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shardmr.errors import FieldError
from shardmr.formats.codecs import jpeg
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.codecs.registry import IMAGE_FORMATS
from shardmr.settings import limits, past_limit

_DEEP_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")
_CHANNELS = (1, 2, 3, 4)


def decode_image(data: bytes, form: str, mode: str) -> Any:
    """An image in one of the forms and modes of `codecs.DECODERS`."""
    if form == "pil":
        return convert_mode(open_image(data), mode)
    if mode == "raw":
        image = open_image(data)
        array = np.array(image)
        # Pillow widens some 16-bit formats to 32 bits.
        return array.astype(np.uint16) if image.mode[0] == "I" and image.format != "TIFF" else array
    array = decode_array(data, mode)
    if form.endswith("float"):
        array = array / np.float32(255)
    if form.startswith("torch"):
        import torch

        return torch.from_numpy(np.ascontiguousarray(array.transpose(2, 0, 1)))
    return array[:, :, 0] if mode == "L" else array


def decode_array(data: bytes, mode: str) -> Array:
    """uint8 HWC pixels in mode L, RGB or RGBA."""
    found = jpeg.probe(data)
    array = found.decode(mode) if found else None
    return np.atleast_3d(np.array(convert_mode(open_image(data), mode))) if array is None else array


def open_image(data: bytes) -> Image.Image:
    """A loaded, upright image in its own mode. The format is told by content."""
    if Image.MAX_IMAGE_PIXELS and limits.image_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = limits.image_pixels  # the user raised our limit past Pillow's
    try:
        image = Image.open(io.BytesIO(data), formats=_readable(data))
    except UnidentifiedImageError:
        raise FieldError(f"it is not an image; its {len(data):,} bytes start with {data[:24]!r}.") from None
    except Image.DecompressionBombError:
        raise FieldError(f"its number of pixels is {past_limit('image_pixels')}") from None
    if image.width * image.height > limits.image_pixels:
        raise FieldError(f"its {image.width:,} x {image.height:,} pixels are {past_limit('image_pixels')}")
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # broken metadata is common, and no reason to lose sound pixels
        image.info.pop("exif", None)
    return image


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """The image in mode L, RGB or RGBA."""
    if image.mode in _DEEP_MODES:
        image = Image.fromarray(_eight_bits(np.array(image), wide=True))
    if mode != "RGBA" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def is_picture(value: Any) -> bool:
    """Whether a value has the look of a decoded image."""
    if isinstance(value, Image.Image):
        return True
    shape = getattr(value, "shape", ())
    return len(shape) == 3 and shape[2 if isinstance(value, np.ndarray) else 0] in (1, 3, 4)


def to_uint8(value: Any) -> Array:
    """uint8 HWC pixels from a PIL image, an HW or HWC array, or a CHW tensor."""
    if isinstance(value, Image.Image):
        if value.mode not in ("L", "RGB", "RGBA"):
            value = convert_mode(value, "L" if value.mode in ("1", "LA", *_DEEP_MODES) else "RGB")
        return np.atleast_3d(np.array(value))
    return _eight_bits(_channels_last(value))


def grey_or_rgb(value: Any) -> Array:
    """uint8 HWC pixels from bytes or any decoded form, with one channel if the image is grey."""
    if not isinstance(value, bytes):
        array = to_uint8(value)
        if array.shape[2] in (1, 3):
            return array
        value = Image.fromarray(array)
    image = open_image(value) if isinstance(value, bytes) else value
    return to_uint8(convert_mode(image, "L" if image.mode in ("1", "L", "LA", *_DEEP_MODES) else "RGB"))


def encode_image(value: Any, extension: str, quality: int) -> bytes:
    """The bytes of an image in the format that an extension names."""
    kind = IMAGE_FORMATS[extension]
    if isinstance(value, Image.Image):
        image = value
    else:
        array = _channels_last(value)
        deep = array.shape[2] == 1 and (
            (array.dtype == np.uint16 and (kind in ("PNG", "TIFF") or extension == "pgm"))
            or (array.dtype in (np.float32, np.int32) and kind == "TIFF")
        )
        array = array if deep else _eight_bits(array)
        if kind == "JPEG" and array.shape[2] in (1, 3):
            return jpeg.encode(array, quality)
        image = Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array)
    if extension == "pgm":
        image = image if image.mode in ("I;16", "I") else convert_mode(image, "L")
    elif not _holds(kind, image.mode):
        alpha = kind in ("PNG", "WEBP", "AVIF", "GIF") and image.has_transparency_data
        image = convert_mode(image, "RGBA" if alpha else "L" if image.mode in _DEEP_MODES else "RGB")
    lossy = {"quality": quality} if kind in ("JPEG", "WEBP", "AVIF") else {}
    image.save(buffer := io.BytesIO(), kind, **lossy)
    return buffer.getvalue()


def _holds(kind: str, mode: str) -> bool:
    more = {"PNG": ("1", "P", "LA", "RGBA", "I;16", "I;16B", "I"), "GIF": ("1", "P"), "BMP": ("1", "P")}
    return kind == "TIFF" or mode in ("L", "RGB", *more.get(kind, ()))


def _readable(data: bytes) -> list[str]:
    """The formats to try. Others stay out, since some of Pillow's run outside programs."""
    if data.startswith((b"\xff\xd8", b"\x89PNG")):
        return ["JPEG", "PNG"]
    Image.init()
    return [kind for kind in dict.fromkeys(IMAGE_FORMATS.values()) if kind in Image.OPEN]


def _channels_last(value: Any) -> Array:
    array = as_array(value)
    if array.ndim == 3 and hasattr(value, "detach") and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or not array.size or (array.ndim == 3 and array.shape[2] not in _CHANNELS):
        raise FieldError(
            f"a {type(value).__name__} of shape {array.shape} is not an image. "
            "Give a PIL image, an HW or HWC array, or a CHW tensor."
        )
    return np.atleast_3d(array)


def _eight_bits(array: Array, wide: bool = False) -> Array:
    """Scale to uint8. Integers are 16-bit values if they are uint16 or `wide`."""
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.bool_:
        return (array != 0) * np.uint8(255)
    is_float = array.dtype.kind == "f"
    top = 1 if is_float else 65535 if wide or array.dtype == np.uint16 else 255
    low, high = array.min(), array.max()
    slack = 0.01 if is_float else 0
    if not -slack <= low <= high <= top + slack:
        raise FieldError(
            f"its {array.dtype} pixels span {low} to {high}, outside 0 to {top}. "
            'Scale them first, or keep them as they are with decode("raw") or an npy field.'
        )
    return np.rint(np.clip(array * (255 / top), 0, 255)).astype(np.uint8)
