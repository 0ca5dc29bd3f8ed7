"""Contact sheets: small images in a grid, each over its labels."""

import base64
import io
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import shardmr
from shardmr.errors import FieldError
from shardmr.formats import codecs
from shardmr.video import Clip

_SIDE, _GAP, _LINE, _COLUMNS = 160, 10, 15, 8


class Tile(NamedTuple):
    image: Image.Image
    labels: list[str]

    @classmethod
    def of(cls, field: str, data: bytes, labels: list[str]) -> "Tile":
        try:
            image = _picture(field, data)
        except FieldError:
            return cls(Image.new("RGB", (_SIDE, _SIDE), "#f6d5d2"), [*labels, "cannot be decoded"])
        scale = _SIDE / max(image.size)
        size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        return cls(image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BICUBIC), labels)


def can_draw(field: str) -> bool:
    return codecs.is_image(field) or codecs.extension(field) in (*codecs.AUDIO_EXTENSIONS, *codecs.VIDEO_EXTENSIONS)


def _picture(field: str, data: bytes) -> Image.Image:
    """An image, a video's middle frame, or a sound's waveform."""
    if codecs.extension(field) in codecs.VIDEO_EXTENSIONS:
        return Image.fromarray(Clip(1)({field: data})[field][0])
    if codecs.extension(field) not in codecs.AUDIO_EXTENSIONS:
        return codecs.decode(field if codecs.is_image(field) else "png", data, "pil", False)
    pieces = np.array_split(np.abs(shardmr.audio.Decode(mono=True)({field: data})[field]), _SIDE)
    peaks = np.array([piece.max(initial=0) for piece in pieces])
    is_wave = np.abs(np.linspace(-1, 1, _SIDE // 2 + 1))[:, None] <= peaks / (peaks.max() or 1)
    return Image.fromarray(np.where(is_wave[:, :, None], [59, 125, 216], [238, 242, 247]).astype(np.uint8))


def png(tiles: Sequence[Tile]) -> bytes:
    columns = min(len(tiles), _COLUMNS)
    width, height = _SIDE + _GAP, _SIDE + _GAP + 4 + _LINE * max(len(tile.labels) for tile in tiles)
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + -(-len(tiles) // columns) * height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for number, (image, labels) in enumerate(tiles):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        sheet.paste(image, (left + (_SIDE - image.width) // 2, top + _SIDE - image.height))
        for line, label in enumerate(labels):
            label = label[:60]
            while font.getlength(label) > _SIDE:
                label = label[:-4] + "..."
            pen.text(
                (left + _SIDE / 2, top + _SIDE + 4 + line * _LINE), label, "black" if line else "#57606a", font, "ma"
            )
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def html(tiles: Sequence[Tile]) -> bytes:
    def figure(tile: Tile) -> str:
        data = base64.b64encode(codecs.encode("jpg", tile.image, 90, "")).decode()
        caption = "<br>".join(escape(label[:500]) for label in tile.labels)
        return f'<figure><img alt="" src="data:image/jpeg;base64,{data}"><figcaption>{caption}</figcaption></figure>\n'

    style = (
        f"body{{font:12px sans-serif;display:flex;flex-wrap:wrap;gap:{_GAP}px}}figure{{margin:0;width:{_SIDE}px;text-align:center;"
        f"overflow-wrap:anywhere}}img{{width:{_SIDE}px;height:{_SIDE}px;object-fit:contain;object-position:bottom}}"
    )
    head = f'<!doctype html><meta charset="utf-8"><title>Contact sheet</title><style>{style}</style>\n'
    return (head + "".join(map(figure, tiles))).encode()
