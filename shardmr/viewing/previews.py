"""Turns a sample into what a person can look at: pictures with their masks and boxes, sound, clips and text."""

import colorsys
import io
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from shardmr.audio import Decode
from shardmr.common.errors import FieldError, MissingExtraError, ShardmrError
from shardmr.formats import codecs
from shardmr.formats.codecs import images
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.codecs.media import measure
from shardmr.formats.entries import spread
from shardmr.formats.kinds import Kind, Tag, is_array, tag_of, tagged
from shardmr.formats.names import BOXES_NAME, MASK_NAME, is_meta
from shardmr.monitor.progress import size
from shardmr.video import Clip

_PLAYED = {
    "wav": "audio/wav", "flac": "audio/flac", "mp3": "audio/mpeg", "ogg": "audio/ogg", "oga": "audio/ogg",
    "opus": "audio/ogg", "m4a": "audio/mp4", "mp4": "video/mp4", "m4v": "video/mp4", "webm": "video/webm",
}  # fmt: skip
_COLOURS = np.array([colorsys.hsv_to_rgb(number * 0.618 % 1, 0.85, 255) for number in range(256)], np.uint8)
_CLIP_FRAMES, _FRAME_MILLISECONDS = 16, 150
_WAVE_WIDTH = 320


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
    """Masks and boxes are drawn on the first image. They are those named, or else known by their tags or names."""
    fields = fields_of(sample)
    kinds = {name: _kind(name, value, masks, boxes) for name, value in fields.items()}
    first = next((name for name, kind in kinds.items() if kind is Kind.IMAGE), None)
    parts: dict[str, Part] = {}
    drawn: set[str] = set()
    for name in sorted(fields, key=lambda name: name != first):
        if name in drawn and detail is SMALL:
            continue
        try:
            if name == first:
                picture, drawn = _annotated(fields, kinds, name, detail)
                parts[name] = Part(name, picture=picture)
            else:
                parts[name] = _part(name, fields[name], kinds[name], detail)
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
    if is_array(value):
        array = as_array(value)
        head = np.array2string(array.ravel()[: letters // 20], precision=3, separator=", ", max_line_width=10**6)
        text = (
            head[1:-1]
            if not array.ndim
            else f"{array.dtype} {array.shape}: {head[:-1]}{', ...' * (array.size > letters // 20)}]"
        )
    elif isinstance(value, bytes):
        text = (
            f"{value[:16]!r}... ({size(len(value))})"
            if b"\0" in value[:letters]
            else value[: 4 * letters].decode("utf-8-sig", "replace")
        )
    elif isinstance(value, dict | list):
        indent = 1 if letters > SMALL.letters else None
        text = json.dumps(value, ensure_ascii=False, indent=indent, default=repr, skipkeys=True)
    else:
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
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
        return _sound(name, value, detail)
    if kind is Kind.VIDEO:
        return _clip(name, value, detail)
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
) -> tuple[Image.Image, set[str]]:
    """The image, and the fields that are drawn on it. One that does not fit it is left to be shown by itself."""
    whole = _picture(name, fields[name])
    picture, drawn = _fitted(whole, detail.side), set()
    for other, value in fields.items():
        with suppress(ShardmrError, ValueError, TypeError):
            is_mask = kinds[other] is Kind.MASK or (
                other != name and kinds[other] is Kind.IMAGE and _has_palette(value)
            )
            if is_mask and (layer := _coloured(other, value)).size == whole.size:
                layer = layer.resize(picture.size, Image.Resampling.NEAREST)
                picture.paste(layer, mask=layer)
                drawn.add(other)
    pen = ImageDraw.Draw(picture)
    for other in (other for other, kind in kinds.items() if kind is Kind.BOXES):
        with suppress(ShardmrError, ValueError, TypeError):
            value = _decoded(other, fields[other])
            corners = np.asarray(as_array(value) if is_array(value) else value, float)
            for at, box in enumerate(corners.reshape(len(corners), 4) * picture.width / whole.width):
                if box[2] > box[0] and box[3] > box[1]:
                    pen.rectangle(box.tolist(), outline="black", width=4)
                    pen.rectangle(box.tolist(), outline=tuple(_COLOURS[(at + 2) % 256].tolist()), width=3)
            drawn.add(other)
    return picture, drawn


def _has_palette(value: Any) -> bool:
    if isinstance(value, bytes):
        return images.open_header(value).mode == "P"
    return getattr(value, "mode", "") == "P" or bool((tag := tag_of(value)) and tag.palette)


def _coloured(name: str, value: Any) -> Image.Image:
    """A mask with a colour for each value, half transparent. Zero is black, and wholly so."""
    is_converted = (tag := tag_of(value)) and tag.is_converted
    values = images.to_uint8(value) if is_converted else as_array(images.decode_mask(value, name))
    if values.ndim == 3 and values.shape[2] == 3 and (values == values[:, :, :1]).all():  # a decoder has made it RGB
        values = values[:, :, 0]
    if values.ndim == 3 and values.shape[2] == 3 and values.dtype == np.uint8:  # it has its own colours
        colours, is_set = values, values.any(axis=2)
    else:
        if values.ndim == 3:  # one channel, or a plane for each object
            planes = values.transpose(2, 0, 1) if values.shape[2] == 1 else values
            values = planes[0] if len(planes) == 1 else np.where(planes.any(axis=0), planes.argmax(axis=0) + 1, 0)
        if values.ndim != 2:
            raise FieldError(f"a mask cannot have the shape {values.shape}.")
        is_set = values != 0
        colours = _COLOURS[np.ceil(values).astype(np.int64) % 256] * is_set[:, :, None]
    return Image.fromarray(np.dstack([colours, is_set * 130]).astype(np.uint8))


def _sound(name: str, value: Any, detail: Detail) -> Part:
    from shardmr.formats.codecs import audio

    played = _as_it_is(name, value, detail)
    try:
        frames, rate = audio.as_frames(Decode(field=name)({name: value})[name] if isinstance(value, bytes) else value)
    except MissingExtraError:
        if played is None:
            raise
        return Part(name, played=played)
    peaks = np.array([piece.max(initial=0) for piece in np.array_split(np.abs(frames), _WAVE_WIDTH)])
    is_wave = np.abs(np.linspace(-1, 1, _WAVE_WIDTH // 4 + 1))[:, None] <= peaks / (peaks.max() or 1)
    wave = Image.fromarray(np.where(is_wave[:, :, None], [59, 125, 216, 255], [128, 140, 160, 40]).astype(np.uint8))
    text = f"{len(frames) / rate:.1f} s, {rate:,} Hz"
    if played is None:
        start = frames[: detail.played_bytes // (2 * frames.shape[1])].clip(-1, 1)
        played = "audio/wav", audio.encode(tagged(start, Tag(Kind.AUDIO, rate=rate)), "wav")
        text += f"; the first {len(start) / rate:.0f} s play" * (len(start) < len(frames))
    return Part(name, text, wave, played)


def _clip(name: str, value: Any, detail: Detail) -> Part:
    """A file that no browser plays, or that is large, becomes an animation of a few of its frames."""
    played, text = _as_it_is(name, value, detail), ""
    if isinstance(value, bytes):
        try:
            text = str(measure(name, value) or "")
            value = Clip(1 if played else _CLIP_FRAMES, field=name)({name: value})[name]
        except MissingExtraError:
            if played is None:
                raise
            return Part(name, played=played)
    clip: Array = as_array(value)
    clip = clip if clip.shape[-1] in (1, 3) else clip.transpose(1, 2, 3, 0)
    frames = [_fitted(_picture("", frame), detail.side) for frame in clip[:: -(-len(clip) // (4 * _CLIP_FRAMES))]]
    if played is None:
        frames[0].save(
            buffer := io.BytesIO(),
            "WEBP",
            save_all=True,
            append_images=frames[1:],
            duration=_FRAME_MILLISECONDS,
            method=0,
        )
        played = "image/webp", buffer.getvalue()
    return Part(name, text or f"{len(clip)} frames", frames[len(frames) // 2], played)


def _as_it_is(name: str, value: Any, detail: Detail) -> tuple[str, bytes] | None:
    kind = _PLAYED.get(name.rpartition(".")[2])
    return (kind, value) if kind and isinstance(value, bytes) and len(value) <= detail.played_bytes else None
