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
_CHART_WIDTH = 720
_KEY_LINES, _LABEL_LINES = 3, 2
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc")


def png(tiles: Sequence[tuple[str, list[Part]]]) -> bytes:
    cells = []
    for key, (_, parts) in zip(_told_apart([key for key, _ in tiles]), tiles, strict=True):
        pictures = [part for part in parts if part.picture or part.is_damaged] or [Part("")]
        texts = [
            f"{part.field}: {part.text}".removeprefix(": ")
            for part in parts
            if not part.picture and not part.is_damaged
        ]
        has_pictures = pictures[0].picture or pictures[0].is_damaged
        labels = [line for text in texts for line in _lines(text, _LABEL_LINES)] if has_pictures else []
        pictures = pictures if has_pictures else [Part("", picture=_text_square(texts))]
        for part in pictures:
            notes = [part.field] * (len(pictures) > 1) + ["cannot be decoded"] * part.is_damaged
            lines = [*_lines(key, _KEY_LINES), *(line for note in notes for line in _lines(note, 1))]
            cells.append((part, [(*line, "#57606a") for line in lines] + [(*line, "black") for line in labels]))
    columns, width = max(min(len(cells), _COLUMNS), 1), _SIDE + _GAP
    height = _SIDE + _GAP + 4 + _LINE * max((len(lines) for _, lines in cells), default=0)
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + -(-len(cells) // columns) * height), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (part, below) in enumerate(cells):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        image = (part.picture or Image.new("RGB", (_SIDE, _SIDE), "#f6d5d2" if part.is_damaged else "#f4f6f8")).convert(
            "RGBA"
        )
        image.thumbnail((_SIDE, _SIDE))
        sheet.paste(image, (left + (_SIDE - image.width) // 2, top + _SIDE - image.height), image)
        for at, (text, font, colour) in enumerate(below):
            pen.text((left + (_SIDE - font.getlength(text)) // 2, top + _SIDE + 4 + at * _LINE), text, colour, font)
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _text_square(texts: Sequence[str]) -> Image.Image:
    """Short texts leave their room to the long ones."""
    square, room, lines = Image.new("RGB", (_SIDE, _SIDE), "#f4f6f8"), _SIDE // _LINE, dict[int, Any]()
    texts, pen = texts[:room], ImageDraw.Draw(square)
    for done, at in enumerate(sorted(range(len(texts)), key=lambda at: len(texts[at]))):
        lines[at] = _lines(texts[at], room // (len(texts) - done))
        room -= len(lines[at])
    for number, (text, font) in enumerate(line for at in sorted(lines) for line in lines[at]):
        pen.text((0, 4 + number * _LINE), text, "black", font)
    return square


def bar_charts(charts: Sequence[tuple[str, Sequence[tuple[Any, ...]]]]) -> bytes:
    """Each has a heading, and bars that start with a label and a count."""
    sheet = Image.new("RGB", (_CHART_WIDTH, 2 * _GAP + _LINE * sum(len(bars) + 2 for _, bars in charts)), "white")
    pen, top = ImageDraw.Draw(sheet), _GAP
    for heading, bars in charts:
        for text, font in _lines(heading, 1, _CHART_WIDTH - 2 * _GAP):
            pen.text((_GAP, top), text, "black", font)
        for label, count, *_ in bars:
            top, left = top + _LINE, _SIDE + 2 * _GAP
            right = left + (_CHART_WIDTH - left - 90) * count / max(1, *(own[1] for own in bars))
            pen.rectangle((left, top + 2, right, top + _LINE - 2), "#3b7dd8" if count else "#d8dee4")
            pen.text((right + 5, top), f"{count:,}", "#57606a", _fonts()[0])
            for text, font in _lines(label or "(empty)", 1):
                pen.text((left - _GAP - font.getlength(text), top), text, "#57606a", font)
        top += 2 * _LINE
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


def _lines(text: str, most: int, room: int = _SIDE) -> list[tuple[str, Any]]:
    """The text in lines, each with its font. If it is too long, its middle is left out."""
    text = printable(" ".join(text.split()))
    font = min(_fonts(), key=lambda font: sum(not _has(font, letter) for letter in set(text)))
    text = "".join(letter if _has(font, letter) else f"\\u{ord(letter):04x}" for letter in text)
    widths = {letter: font.getlength(letter) for letter in {*text, "."}}
    for kept in range(min(len(text), room * most // 3), 0, -1):
        lines, width = [""], 0.0
        for letter in text if kept == len(text) else f"{text[: kept - kept // 3]}...{text[len(text) - kept // 3 :]}":
            if (width := width + widths[letter]) > room:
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
