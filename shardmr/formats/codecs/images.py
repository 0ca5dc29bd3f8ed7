"""Images to pixels and back: upright, scaled to 8 bits, and blended onto white where alpha is dropped."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from shardmr.common.errors import FieldError, with_cause
from shardmr.common.settings import limits, past_limit
from shardmr.formats.codecs import jpeg, registry
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.codecs.registry import IMAGE_FORMATS, codec_of
from shardmr.formats.kinds import IMAGE, Kind, Tag, alias, is_array, is_tensor, tag_of, tagged

DEEP_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")
_CHANNELS = (1, 2, 3, 4)
_DEEP_FORMATS = ("PNG", "TIFF", "PPM")
_DEEP_COLOUR = "shardmr: deep colour"
"""In an image's `info`: its file has 16 bits a channel, of which Pillow has read 8."""
_ASK_FOR_8_BITS = "To cut it to 8 bits, put map(shardmr.image.EightBits()) first (--eight-bits)"


def decode_image(data: bytes, form: str, mode: str) -> Any:
    """An image in one of the forms and modes of `codecs.DECODERS`."""
    found = jpeg.probe(data) if form != "pil" and mode != "raw" else None
    if found and (array := found.decode(mode)) is not None:
        return tagged(_in_form(array, form, mode), Tag(Kind.IMAGE, is_converted=True) if "float" in form else IMAGE)
    image = open_image(data)
    if mode == "raw":
        check_can_keep_depth(image)
        return tagged(stored_values(image), Tag(Kind.IMAGE, palette=palette_of(image)))
    tag = Tag(Kind.IMAGE, is_converted=image.mode != mode or form.endswith("float"), stored_bits=stored_bits(image))
    if image.format == "PNG" and image.mode in ("P", "L", "1") and tag.is_converted:
        tag = tag._replace(source=(data, form, mode))
    image = convert_mode(image, mode)
    return tagged(image if form == "pil" else _in_form(np.atleast_3d(np.array(image)), form, mode), tag)


def _in_form(array: Array, form: str, mode: str) -> Any:
    if form.endswith("float"):
        array = array / np.float32(255)
    if form.startswith("torch"):
        import torch

        return torch.from_numpy(np.ascontiguousarray(array.transpose(2, 0, 1)))
    return array[:, :, 0] if mode == "L" else array


def stored_values(image: Image.Image) -> Array:
    """An image's own values, in its own depth. For a palette image they are the indices."""
    array = np.array(image)
    # Pillow widens some 16-bit formats to 32 bits.
    return array.astype(np.uint16) if image.mode[0] == "I" and image.format not in ("TIFF", None) else array


def palette_of(image: Image.Image) -> bytes | None:
    return bytes(image.getpalette() or [0]).ljust(768, b"\0") if image.mode == "P" else None


def decode_mask(value: Any, field: str) -> Any:
    """A mask's values as an array or a tensor, from bytes or any decoded form."""
    tag = tag_of(value) or IMAGE
    if tag.is_converted:
        raise FieldError(
            'a decoder has changed its values. Leave it out of decode with only=, or use decode("raw") for it.'
        )
    if isinstance(value, bytes):
        value = registry.decode(field if codec_of(field) else "png", value, "raw", False)
        tag = tag_of(value) or tag
    if isinstance(value, Image.Image):
        value, tag = stored_values(value), tag._replace(palette=palette_of(value))
    array = alias(value) if is_array(value) else np.asarray(value)
    return tagged(array, Tag(Kind.MASK, tag.view, tag.palette, made_from="bytes"))


def mask_as_stored(value: Any, source: tuple[bytes, str, str]) -> bytes | None:
    """The bytes that a converted mask came from, if it is unchanged. Colours cannot be turned back into classes."""
    if np.array_equal(np.asarray(value), np.asarray(decode_image(*source))):
        return source[0]
    if open_header(source[0]).mode == "P":
        raise FieldError('decode has turned its classes into colours. To change a mask, use decode("raw") for it.')
    return None


def as_decoded(value: Any, tag: Tag, form: str, mode: str) -> Any:
    """An image op's result in a decoder's form. A mask gets that form's class, and keeps its values."""
    if tag.kind is Kind.MASK:
        if form == "pil" and value.ndim == 2:
            value = _mask_image(as_array(value), tag)
        elif form.startswith("torch"):
            import torch

            value = torch.as_tensor(value if is_tensor(value) else np.ascontiguousarray(value))
    elif mode == "raw":
        value = value[:, :, 0] if value.shape[2] == 1 else value
    elif form != "pil" and value.dtype == np.uint8 and value.shape[2] == len(mode):
        value = _in_form(value, form, mode)
    else:
        tag = tag if value.dtype == np.uint8 else tag._replace(stored_bits=16)
        array = eight_bits(value, wide=value.dtype == np.int32)
        image = convert_mode(Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array), mode)
        value = image if form == "pil" else _in_form(np.atleast_3d(np.array(image)), form, mode)
    return tagged(value if isinstance(value, Image.Image) else alias(value), Tag(*tag[:4], stored_bits=tag.stored_bits))


def _mask_image(array: Array, tag: Tag) -> Image.Image:
    if array.dtype.kind in "iu" and array.dtype.itemsize > 1 and array.dtype not in (np.uint16, np.int32):
        array = array.astype(np.uint8 if array.min() >= 0 and array.max() < 256 else np.int32)
    image = Image.fromarray(array)
    if tag.palette and image.mode == "L":
        image.putpalette(tag.palette)
    return image


def decode_array(data: bytes, mode: str) -> Array:
    """uint8 HWC pixels in mode L, RGB or RGBA."""
    found = jpeg.probe(data)
    array = found.decode(mode) if found else None
    return np.atleast_3d(np.array(convert_mode(open_image(data), mode))) if array is None else array


def open_header(data: bytes) -> Image.Image:
    """An image whose pixels are not loaded yet. The format is told by content."""
    if Image.MAX_IMAGE_PIXELS and limits.image_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = limits.image_pixels  # the user raised our limit past Pillow's
    try:
        image = Image.open(io.BytesIO(data), formats=_readable(data))
    except UnidentifiedImageError:
        error = FieldError(f"it is not an image; its {len(data):,} bytes start with {data[:24]!r}.")
        raise with_cause(error, "not an image") from None
    except Image.DecompressionBombError:
        raise FieldError(f"its number of pixels is {past_limit('image_pixels')}") from None
    if image.width * image.height > limits.image_pixels:
        raise FieldError(f"its {image.width:,} x {image.height:,} pixels are {past_limit('image_pixels')}")
    return image


def open_image(data: bytes, takes_first_frame: bool = False) -> Image.Image:
    """A loaded, upright image in its own mode."""
    image = open_header(data)
    if not takes_first_frame and _has_several_frames(image):
        words = (
            f"it has {getattr(image, 'n_frames', 2):,} frames or pages. To keep only the first, put "
            "map(shardmr.image.FirstFrame()) first (--first-frame). To get them all, give decode(codecs=) a decoder."
        )
        raise with_cause(FieldError(words), "several frames")
    image.info[_DEEP_COLOUR] = _has_deep_colour(image)
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # broken metadata is common, and no reason to lose sound pixels
        image.info.pop("exif", None)
    return image


def load_every_frame(data: bytes) -> None:
    """Raises if any is damaged."""
    image = open_header(data)
    for frame in ImageSequence.Iterator(image) if _has_several_frames(image) else [image]:
        frame.load()


def _has_several_frames(image: Any) -> bool:
    """A photo's preview or depth map, and a TIFF's smaller copies of its page, do not count."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    pages = sum(not page.tag_v2.get(254, 0) & 5 for page in ImageSequence.Iterator(image))  # type: ignore[attr-defined]
    image.seek(0)
    return pages > 1


def _has_deep_colour(image: Any) -> bool:
    """Only an image that is not loaded yet can tell."""
    if image.format not in _DEEP_FORMATS or image.mode in DEEP_MODES or not image.tile:
        return False
    if image.format == "TIFF":
        return max(image.tag_v2.get(258, (8,))) > 8
    how = image.tile[0].args
    return ";16" in how if isinstance(how, str) else image.format == "PPM" and len(how) == 2 and how[1] > 255


def stored_bits(image: Image.Image) -> int | None:
    """For a tag."""
    return 16 if image.mode in DEEP_MODES or image.info.get(_DEEP_COLOUR) else None


def check_can_keep_depth(image: Image.Image) -> None:
    if image.info.get(_DEEP_COLOUR):
        words = (
            f"it has 16 bits in each of its colours. {_ASK_FOR_8_BITS}. To keep them, give decode(codecs=) a decoder."
        )
        raise with_cause(FieldError(words), "16-bit colour")


def first_frame(data: bytes) -> bytes:
    """The same bytes, unless the image has several frames. Those that are no image stay too, for a decoder to refuse."""
    with suppress(FieldError, OSError, SyntaxError, ValueError, EOFError):
        if not data.startswith(b"\xff\xd8") and _has_several_frames(open_header(data)):
            check_can_keep_depth(image := open_image(data, takes_first_frame=True))
            return _saved_without_loss(image, image.format)
    return data


def with_eight_bits(data: bytes, takes_first_frame: bool = False) -> bytes:
    """The same bytes, unless the image has more than 8 bits a channel."""
    try:
        header = None if data.startswith(b"\xff\xd8") else open_header(data)
    except (FieldError, OSError, SyntaxError, ValueError):
        return data
    if header is None or not (header.mode in DEEP_MODES or _has_deep_colour(header)):
        return data
    image = open_image(data, takes_first_frame)
    return _saved_without_loss(convert_mode(image, "L") if image.mode in DEEP_MODES else image, header.format)


def still(data: bytes) -> bytes:
    """An image that any decoder takes, for looking at it or comparing it."""
    data = first_frame(data)
    with suppress(FieldError, OSError, SyntaxError, ValueError):
        return with_eight_bits(data, True) if _has_deep_colour(open_header(data)) else data
    return data


def _saved_without_loss(image: Image.Image, format: str | None) -> bytes:
    (copy := image.copy()).info = {
        name: image.info[name] for name in ("transparency", "icc_profile") if name in image.info
    }
    copy.save(buffer := io.BytesIO(), format if format in ("GIF", "WEBP", *_DEEP_FORMATS) else "PNG", lossless=True)
    return buffer.getvalue()


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """The image in mode L, RGB or RGBA."""
    if image.mode in DEEP_MODES:
        image = Image.fromarray(eight_bits(np.array(image), wide=True))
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
            value = convert_mode(value, "L" if value.mode in ("1", "LA", *DEEP_MODES) else "RGB")
        return np.atleast_3d(np.array(value))
    return eight_bits(channels_last(value))


def grey_or_rgb(value: Any) -> Array:
    """uint8 HWC pixels from bytes or any decoded form, with one channel if the image is grey."""
    if not isinstance(value, bytes):
        array = to_uint8(value)
        if array.shape[2] in (1, 3):
            return array
        value = Image.fromarray(array)
    image = open_image(value, takes_first_frame=True) if isinstance(value, bytes) else value
    return to_uint8(convert_mode(image, "L" if image.mode in ("1", "L", "LA", *DEEP_MODES) else "RGB"))


def encode_image(value: Any, extension: str, quality: int) -> bytes:
    """The bytes of an image in the format that an extension names."""
    kind = IMAGE_FORMATS[extension]
    tag = tag_of(value)
    if tag and tag.kind is Kind.MASK and kind != "JPEG" and getattr(value, "ndim", 2) == 2:
        return _encode_mask(value if isinstance(value, Image.Image) else _mask_image(as_array(value), tag), kind)
    if kind in _DEEP_FORMATS and tag and tag.stored_bits:
        words = (
            f"its file had more than 8 bits, and it would now be stored with 8. {_ASK_FOR_8_BITS}. To keep a grey "
            'image\'s bits, use decode("raw").'
        )
        raise with_cause(FieldError(words), "16-bit image")
    if isinstance(value, Image.Image):
        image = value
    else:
        array = channels_last(value)
        deep = array.shape[2] == 1 and (
            (array.dtype == np.uint16 and (kind in ("PNG", "TIFF") or extension == "pgm"))
            or (array.dtype in (np.float32, np.int32) and (kind == "TIFF" or extension == "pfm"))
        )
        if not deep and array.dtype == np.uint16 and kind in _DEEP_FORMATS:
            raise FieldError(
                f'it has 16 bits, which shardmr can store only in a grey PNG, TIFF or PGM. Name it "{extension}.npy".'
            )
        array = array if deep else eight_bits(array)
        if kind == "JPEG" and array.shape[2] in (1, 3):
            return jpeg.encode(array, quality)
        image = Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array)
    if extension == "pgm":
        image = image if image.mode in ("I;16", "I") else convert_mode(image, "L")
    elif extension in ("pbm", "pfm"):
        image = image.convert("1" if extension == "pbm" else "F")
    elif not _holds(kind, image.mode) or (kind == "QOI" and image.mode == "L"):
        alpha = kind in ("PNG", "WEBP", "AVIF", "GIF", "JPEG2000", "QOI", "TGA", "ICO") and image.has_transparency_data
        image = convert_mode(image, "RGBA" if alpha else "L" if image.mode in DEEP_MODES else "RGB")
    options: dict[str, Any] = {"quality": quality} if kind in ("JPEG", "WEBP", "AVIF") else {}
    if kind == "ICO" and max(image.size) > 256:
        raise FieldError("an icon has at most 256 pixels a side. Resize it, or use another format.")
    image.save(buffer := io.BytesIO(), kind, **options, sizes=[image.size], no_jp2=extension in ("j2k", "j2c", "jpc"))
    return buffer.getvalue()


def _encode_mask(image: Image.Image, kind: str) -> bytes:
    if image.mode == "I" and kind != "TIFF" and 0 <= (values := np.array(image)).min() <= values.max() < 2**16:
        image = Image.fromarray(values.astype(np.uint16))
    keeps = kind == "TIFF" or (kind, image.mode) == ("PPM", "I;16") or (_holds(kind, image.mode) and image.mode != "I")
    if not keeps or kind in ("AVIF", "ICO", "WEBP", "QOI"):
        raise FieldError(f"{kind} would change the values of this mask. Rename the field to end in .png, .tif or .npy.")
    image.save(buffer := io.BytesIO(), kind, optimize=False)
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


def channels_last(value: Any) -> Array:
    array = as_array(value)
    if array.ndim == 3 and hasattr(value, "detach") and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or not array.size or (array.ndim == 3 and array.shape[2] not in _CHANNELS):
        raise FieldError(
            f"a {type(value).__name__} of shape {array.shape} is not an image. "
            "Give a PIL image, an HW or HWC array, or a CHW tensor."
        )
    return np.atleast_3d(array)


def eight_bits(array: Array, wide: bool = False) -> Array:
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
