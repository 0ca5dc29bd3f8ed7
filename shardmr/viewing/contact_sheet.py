"""A grid's tiles as one PNG: small pictures, each over its key and labels."""

import functools
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from shardmr.common.errors import printable
from shardmr.viewing.previews import Part

_SIDE, _GAP, _LINE, _COLUMNS = 160, 10, 15, 8
_KEY_LINES, _LABEL_LINES = 3, 2
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc")


def png(tiles: Sequence[tuple[str, list[Part]]]) -> bytes:
    cells = []
    for key, (_, parts) in zip(_told_apart([key for key, _ in tiles]), tiles, strict=True):
        pictures = [part for part in parts if part.picture or part.is_damaged] or [Part("")]
        labels = [
            line
            for part in parts
            if not part.picture and not part.is_damaged
            for line in _lines(part.text, _LABEL_LINES)
        ]
        for part in pictures:
            notes = [part.field] * (len(pictures) > 1) + ["cannot be decoded"] * part.is_damaged
            lines = [*_lines(key, _KEY_LINES), *(line for note in notes for line in _lines(note, 1))]
            cells.append((part, [(*line, "#57606a") for line in lines] + [(*line, "black") for line in labels]))
    columns, width = max(min(len(cells), _COLUMNS), 1), _SIDE + _GAP
    height = _SIDE + _GAP + 4 + _LINE * max((len(lines) for _, lines in cells), default=0)
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + -(-len(cells) // columns) * height), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (part, texts) in enumerate(cells):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        image = (part.picture or Image.new("RGB", (_SIDE, _SIDE), "#f6d5d2" if part.is_damaged else "#f4f6f8")).convert(
            "RGBA"
        )
        image.thumbnail((_SIDE, _SIDE))
        sheet.paste(image, (left + (_SIDE - image.width) // 2, top + _SIDE - image.height), image)
        for at, (text, font, colour) in enumerate(texts):
            pen.text((left + (_SIDE - font.getlength(text)) // 2, top + _SIDE + 4 + at * _LINE), text, colour, font)
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _told_apart(keys: list[str]) -> list[str]:
    """Long keys lose most of the start and the end that they all share."""
    if len(set(keys)) < 2 or max(map(len, keys)) < 24:
        return keys
    start = max(len(_shared(keys)) - 8, 0)
    end = max(len(_shared([key[start + 8 :][::-1] for key in keys])) - 4, 0)
    return [f"{'...' * bool(start)}{key[start : len(key) - end]}{'...' * bool(end)}" for key in keys]


def _shared(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - letters are meant, and not folders


def _lines(text: str, most: int) -> list[tuple[str, Any]]:
    """The text in lines, each with its font. If it is too long, its middle is left out."""
    text = printable(" ".join(text.split()))
    font = min(_fonts(), key=lambda font: sum(not _has(font, letter) for letter in set(text)))
    text = "".join(letter if _has(font, letter) else f"\\u{ord(letter):04x}" for letter in text)
    widths = {letter: font.getlength(letter) for letter in {*text, "."}}
    for kept in range(min(len(text), 50 * most), 0, -1):
        lines, width = [""], 0.0
        for letter in text if kept == len(text) else f"{text[: kept - kept // 3]}...{text[len(text) - kept // 3 :]}":
            if (width := width + widths[letter]) > _SIDE:
                lines, width = [*lines, ""], widths[letter]
            lines[-1] += letter
        if len(lines) <= most:
            return [(line, font) for line in lines]
    return []


@functools.cache
def _fonts() -> list[Any]:
    """Pillow's scalable font has only ASCII, and its bitmap font Latin-1."""
    found: list[Any] = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            found.append(ImageFont.truetype(name, 11))
    return [*found, ImageFont.load_default(12), ImageFont.load_default_imagefont()]


@functools.cache
def _has(font: Any, letter: str) -> bool:
    if not isinstance(font, ImageFont.FreeTypeFont):
        return ord(letter) < 256
    return letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask("\uffff"))
