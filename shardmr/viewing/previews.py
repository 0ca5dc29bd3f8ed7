"""Turns a sample into what a person can look at: pictures with their masks and boxes, sound, clips and text."""

import colorsys
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from shardmr.common.errors import FieldError, ShardmrError
from shardmr.formats import codecs
from shardmr.formats.codecs import images
from shardmr.formats.codecs.arrays import as_array
from shardmr.formats.entries import spread
from shardmr.formats.kinds import Kind, is_array, tag_of
from shardmr.formats.names import BOXES_NAME, MASK_NAME, is_meta
from shardmr.monitor.progress import size
from shardmr.viewing import players

_LIKE_A_MASK = {"P": 2, "1": 2, "L": 1, "I": 1, "I;16": 1}
"""By an image's mode. The least so is the one to draw on."""
_COLOURS = np.array([colorsys.hsv_to_rgb(number * 0.618 % 1, 0.85, 255) for number in range(256)], np.uint8)


class Detail(NamedTuple):
    """How much of a sample is shown."""

    side: int
    played_bytes: int
    """A larger file is not given to the browser whole."""
    letters: int


SMALL, LARGE = Detail(320, 2**20, 300), Detail(1100, 64 * 2**20, 100_000)


class Part(NamedTuple):
    """One field, as any of a picture, a file to play and text."""

    field: str
    text: str = ""
    picture: Image.Image | None = None
    played: tuple[str, bytes] | None = None
    """A media type and its file."""
    is_damaged: bool = False


def parts_of(sample: Any, detail: Detail, masks: Collection[str] = (), boxes: Collection[str] = ()) -> list[Part]:
    """Masks and boxes are drawn on the main image. They are those named, or else known by their tags or names."""
    fields = fields_of(sample)
    kinds = {name: _kind(name, value, masks, boxes) for name, value in fields.items()}
    pictures = [name for name, kind in kinds.items() if kind is Kind.IMAGE]
    first = min(pictures, key=lambda name: _LIKE_A_MASK.get(_mode_of(name, fields[name]), 0)) if pictures else None
    parts: dict[str, Part] = {}
    drawn: dict[str, str] = {}
    for name in sorted(fields, key=lambda name: name != first):
        if drawn.get(name) == "" and detail is SMALL:
            continue
        try:
            if name == first:
                picture, drawn = _annotated(fields, kinds, name, detail)
                parts[name] = Part(name, picture=picture)
            else:
                part = _part(name, fields[name], kinds[name], detail)
                parts[name] = (
                    part._replace(text=f"{drawn.get(name, '')} {part.text}".strip(" ")) if drawn.get(name) else part
                )
        except (ShardmrError, ValueError, TypeError) as error:
            words = str(error) if "cannot be decoded" in str(error) else f"It cannot be decoded: {error}"
            parts[name] = Part(name, words, is_damaged=True)
    return [parts[name] for name in fields if name in parts]


def fields_of(sample: Any) -> dict[str, Any]:
    """A tuple's slots, and an image's views, are named by their numbers."""
    entries = (
        spread(sample).items()
        if isinstance(sample, Mapping)
        else enumerate(sample)
        if isinstance(sample, tuple)
        else [("value", sample)]
    )
    fields: dict[str, Any] = {}
    for name, value in entries:
        if isinstance(value, tuple) and value and all(is_array(own) or images.is_picture(own) for own in value):
            fields |= {f"{name}[{at}]": own for at, own in enumerate(value)}
        elif not is_meta(str(name)):
            fields[str(name)] = value
    return fields


def as_text(value: Any, letters: int) -> str:
    """With room for many letters, numbers have all their digits."""
    is_exact = letters > SMALL.letters
    if is_array(value):
        head = (array := as_array(value)).ravel()[: letters // 25 if is_exact else letters // 20]
        numbers = ", ".join(f"{own:.4g}" if head.dtype.kind == "f" and not is_exact else str(own) for own in head)
        more = f", ... ({array.size:,} values)" * (array.size > len(head))
        text = f"{array.dtype} {array.shape}: [{numbers}{more}]" if array.ndim else numbers
    elif isinstance(value, bytes):
        text = (
            f"{value[:16]!r}... ({size(len(value))})"
            if b"\0" in value[:letters]
            else value.decode("utf-8-sig", "replace")
        )
    elif isinstance(value, dict | list):
        indent = 1 if is_exact else None
        text = json.dumps(value, ensure_ascii=False, indent=indent, default=repr, skipkeys=True)
    else:
        text = f"{value:.6g}" if isinstance(value, float) and not is_exact else str(value)
    return text if len(text) <= letters else f"{text[:letters]}... ({len(text):,} characters)"


def _kind(name: str, value: Any, masks: Collection[str], boxes: Collection[str]) -> Kind | None:
    tag, extension = tag_of(value), codecs.extension(name)
    if name in boxes or (not boxes and BOXES_NAME.fullmatch(name)):
        return Kind.BOXES
    if name in masks or (not masks and MASK_NAME.fullmatch(name) and (codecs.is_image(name) or extension == "npy")):
        return Kind.MASK
    if tag and tag.kind:
        return None if tag.layout else tag.kind
    if isinstance(value, bytes) and extension in (*codecs.AUDIO_EXTENSIONS, *codecs.VIDEO_EXTENSIONS):
        return Kind.AUDIO if extension in codecs.AUDIO_EXTENSIONS else Kind.VIDEO
    if codecs.is_image(name):
        return Kind.IMAGE if isinstance(value, bytes | Image.Image) or getattr(value, "ndim", 0) in (2, 3) else None
    return codecs.kind_of(name) or (Kind.IMAGE if images.is_picture(value) else None)


def _part(name: str, value: Any, kind: Kind | None, detail: Detail) -> Part:
    if kind is Kind.IMAGE:
        return Part(name, picture=_fitted(_picture(name, value), detail.side))
    if kind is Kind.MASK:
        return Part(name, picture=_fitted(_coloured(name, value).convert("RGB"), detail.side, is_mask=True))
    if kind is Kind.AUDIO:
        return Part(name, *players.sound(name, value, detail.played_bytes))
    if kind is Kind.VIDEO:
        return Part(
            name, *players.clip(name, value, detail.played_bytes, lambda own: _fitted(_picture("", own), detail.side))
        )
    return Part(name, as_text(_decoded(name, value), detail.letters))


def _decoded(name: str, value: Any) -> Any:
    """What needs a pickle stays bytes."""
    is_safe = isinstance(value, bytes) and codecs.kind_of(name) not in (None, Kind.OBJECT)
    is_name = codecs.kind_of(name) is Kind.INTEGER
    value = images.still(value) if codecs.is_image(name) and isinstance(value, bytes) else value
    return codecs.decode(name, value, "raw", False) if is_safe and not is_name else value


def _picture(name: str, value: Any) -> Image.Image:
    if isinstance(value, bytes):
        return codecs.decode(name if codecs.is_image(name) else "png", images.still(value), "pil", False)
    if (
        is_array(value)
        and (array := images.channels_last(value)).dtype.kind == "f"
        and not 0 <= array.min() <= array.max() <= 1
    ):
        value = (array - array.min()) / (np.ptp(array) or 1)  # normalised for a model
    pixels = images.grey_or_rgb(value)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def _fitted(image: Image.Image, side: int, is_mask: bool = False) -> Image.Image:
    """A tiny image grows by whole pixels."""
    scale = side / max(image.size)
    scale = scale if scale < 1 else max(SMALL.side // max(image.size), 1)
    filter = Image.Resampling.NEAREST if is_mask or scale > 1 else Image.Resampling.BICUBIC
    return image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), filter)


def _annotated(
    fields: Mapping[str, Any], kinds: Mapping[str, Kind | None], name: str, detail: Detail
) -> tuple[Image.Image, dict[str, str]]:
    """The image, and for each of its masks and boxes, why it is not all drawn, or "" if it is."""
    whole = _picture(name, fields[name])
    picture, drawn = _fitted(whole, detail.side), {}
    for other, value in fields.items():
        if kinds[other] is Kind.MASK or (
            other != name and kinds[other] is Kind.IMAGE and _mode_of(other, value) == "P"
        ):
            with suppress(ShardmrError, ValueError, TypeError):  # it is then shown by itself, with the error
                if (layer := _coloured(other, value, whole.size)).size == whole.size:
                    layer = layer.resize(picture.size, Image.Resampling.NEAREST)
                    picture.paste(layer, mask=layer)
                    drawn[other] = ""
                elif kinds[other] is Kind.MASK:
                    drawn[other] = "Not drawn on the image: it is {} x {}, and that is {} x {}.".format(
                        *layer.size, *whole.size
                    )
    for other in (other for other, kind in kinds.items() if kind is Kind.BOXES):
        drawn[other] = _draw_boxes(picture, whole.size, other, fields[other])
    return picture, drawn


def _draw_boxes(picture: Image.Image, size: tuple[int, int], name: str, value: Any) -> str:
    try:
        value = _decoded(name, value)
        corners = np.asarray(as_array(value) if is_array(value) else value, float)
        corners = corners.reshape(1 if corners.shape == (4,) else len(corners), 4)
    except (ShardmrError, ValueError, TypeError):
        return "Not drawn: boxes are rows of x1, y1, x2, y2."
    if len(corners) and 0 < corners.max() <= 1 < min(size):
        return "Not drawn: boxes are in pixels, and these are from 0 to 1."
    are_sound = (
        (corners[:, 2:] > np.maximum(corners[:, :2], 0)).all(1)
        & (corners[:, :2] < size).all(1)
        & np.isfinite(corners).all(1)
    )
    pen = ImageDraw.Draw(picture)
    for at in np.flatnonzero(are_sound):
        box = (corners[at].clip(-max(size), 2 * max(size)) * picture.width / size[0]).tolist()
        pen.rectangle(box, outline="black", width=4)
        pen.rectangle(box, outline=tuple(_COLOURS[(at + 2) % 256].tolist()), width=3)
    lost = f"{(~are_sound).sum():,} of {len(corners):,} are not drawn: as x1, y1, x2, y2 they are empty, or outside the image."
    return lost * (not are_sound.all())


def _mode_of(name: str, value: Any) -> str:
    """As Pillow has it, or "". A GIF has a palette whatever it shows, so that says nothing."""
    with suppress(ShardmrError, ValueError, TypeError, OSError):
        image = images.open_header(value) if isinstance(value, bytes) else value
        if getattr(image, "format", None) != "GIF" and codecs.extension(name) != "gif":
            has_palette = (tag := tag_of(value)) and tag.palette
            return "P" if has_palette else image.mode if isinstance(image, Image.Image) else "L" * (image.ndim == 2)
    return ""


def _coloured(name: str, value: Any, size: tuple[int, int] | None = None) -> Image.Image:
    """A mask with a colour for each value, half transparent. Zero is black, and wholly so. `size` is its image's."""
    is_converted = (tag := tag_of(value)) and tag.is_converted
    values = images.to_uint8(value) if is_converted else as_array(images.decode_mask(value, name))
    if values.ndim == 3 and values.shape[2] == 3 and (values == values[:, :, :1]).all():  # a decoder has made it RGB
        values = values[:, :, 0]
    if (
        values.ndim == 3 and values.shape[2] == 3 and values.dtype == np.uint8 and values.max() > 1
    ):  # it has its own colours
        colours, is_set = values, values.any(axis=2)
    else:
        if values.ndim == 3:  # one channel, or a plane for each object
            fit = [own[::-1] == size for own in (values.shape[1:], values.shape[:2])]
            are_last = fit[1] if fit[0] != fit[1] else values.shape[2] < values.shape[0]
            planes = values.transpose(2, 0, 1) if are_last else values
            values = planes[0] if len(planes) == 1 else np.where(planes.any(axis=0), planes.argmax(axis=0) + 1, 0)
        if values.ndim != 2:
            raise FieldError(f"a mask cannot have the shape {values.shape}.")
        is_set = values != 0
        colours = _COLOURS[np.ceil(values).astype(np.int64) % 256] * is_set[:, :, None]
    return Image.fromarray(np.dstack([colours, is_set * 130]).astype(np.uint8))
