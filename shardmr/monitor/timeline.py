"""Draw spans as a timeline with one lane a step, as SVG or PNG."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from shardmr.spans import Span

_WIDTH, _MARGIN, _TOP, _LANE, _GAP = 1100, 16, 40, 28, 6
_FONT, _LETTER = 13, 7.0
_MOST_ROWS, _MOST_LETTERS = 8, 40
_COLOURS = ("#4269d0", "#3ca951", "#a463f2", "#e8822a", "#2aa8b8", "#c0578c", "#9c6b4e")
_FIXED_COLOURS = {"wait": "#d9483b", "train": "#55606e"}
_INK, _LINE, _BAND = "#1f2328", "#d0d7de", "#f4f6f8"


@dataclass
class Drawing:
    height: int
    boxes: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    texts: list[tuple[float, float, str, str, str]] = field(default_factory=list)
    """Each with its anchor: "start", "middle" or "end"."""

    def svg(self) -> str:
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{self.height}" viewBox="0 0 {_WIDTH} '
                f'{self.height}" font-family="Helvetica, Arial, sans-serif" font-size="{_FONT}">',
                '<rect width="100%" height="100%" fill="white"/>',
                *(
                    f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'
                    for x, y, width, height, colour in self.boxes
                ),
                *(
                    f'<text x="{x:.1f}" y="{y + 4.5:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'
                    for x, y, text, anchor, colour in self.texts
                ),
                "</svg>\n",
            ]
        )

    def png(self) -> bytes:
        from PIL import Image, ImageDraw, ImageFont

        image = Image.new("RGB", (2 * _WIDTH, 2 * self.height), "white")
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(2 * _FONT)
        for x, y, width, height, colour in self.boxes:
            pen.rectangle((2 * x, 2 * y, max(2 * (x + width) - 1, 2 * x), max(2 * (y + height) - 1, 2 * y)), colour)
        for x, y, text, anchor, colour in self.texts:
            pen.text((2 * x, 2 * y), text, colour, font, {"start": "lm", "middle": "mm", "end": "rm"}[anchor])
        image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


def draw(spans: Sequence[Span], steps: list[str], title: str, annotate: bool) -> Drawing:
    bottom = _TOP + len(steps) * (_LANE + _GAP)
    drawing = Drawing(bottom + 30, texts=[(_MARGIN, 20, title, "start", _INK)])
    labels = [step if len(step) <= _MOST_LETTERS else step[: _MOST_LETTERS - 3] + "..." for step in steps]
    left = 2 * _MARGIN + _LETTER * max(map(len, labels), default=0)
    room = _WIDTH - left - 2 * _MARGIN
    origin = min((span.start for span in spans), default=0)
    seconds = max(max((span.end for span in spans), default=0) - origin, 1e-3)
    tops = [_TOP + number * (_LANE + _GAP) for number in range(len(steps))]
    drawing.boxes += [(left, top, room, _LANE, _BAND) for top in tops]
    unit = 10 ** math.floor(math.log10(seconds / 10))
    tick = next(size * unit for size in (1, 2, 5, 10) if size * unit >= seconds / 10)
    for number in range(int(seconds / tick) + 1):
        x = left + room * number * tick / seconds
        drawing.boxes.append((x, _TOP, 1, bottom - _TOP, _LINE))
        drawing.texts.append((x, bottom + 12, f"{number * tick:g} s", "middle", _INK))
    by_step = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        by_step[span.step].append(span)
    for number, (step, label, top) in enumerate(zip(steps, labels, tops, strict=True)):
        drawing.texts.append((left - 8, top + _LANE / 2, label, "end", _INK))
        rows = _bars(by_step[step], origin, room / seconds)
        height, colour = _LANE / len(rows), _FIXED_COLOURS.get(step, _COLOURS[number % len(_COLOURS)])
        for row, bars in enumerate(rows):
            for bar in bars:
                width, y = max(bar.end - bar.start, 1), top + row * height
                share = min(bar.busy / width, 1) * (0.75 if bar.span.epoch % 2 else 1)
                drawing.boxes.append((left + bar.start, y, width, height - (len(rows) > 1), _tint(colour, share)))
                notes = (f"epoch {bar.span.epoch}, {bar.span.shard}", f"epoch {bar.span.epoch}", f"e{bar.span.epoch}")
                note = next((note for note in notes if _LETTER * len(note) + 4 < width), None)
                if annotate and note and height >= _FONT:
                    ink = "white" if share > 0.6 else _INK
                    drawing.texts.append((left + bar.start + width / 2, y + height / 2, note, "middle", ink))
    return drawing


@dataclass
class _Bar:
    """Spans that touch on the page, in pixels."""

    start: float
    end: float
    busy: float
    span: Span


def _bars(spans: list[Span], origin: float, scale: float) -> list[list[_Bar]]:
    """Spans that overlap get rows of their own, as far as there is room."""

    def is_thin(span: Span) -> bool:
        return scale * span.busy < 0.2

    rows: list[list[_Bar]] = []
    for span in spans:
        bar = _Bar(scale * (span.start - origin), scale * (span.end - origin), scale * span.busy, span)
        free = [row for row in rows if row[-1].end <= bar.start + 1e-6]
        if not free and len(rows) < _MOST_ROWS:
            rows.append([bar])
            continue
        own = (row for row in free if (row[-1].span.shard, row[-1].span.epoch) == (span.shard, span.epoch))
        row = next(own, None) or (free[0] if free else min(rows, key=lambda row: row[-1].end))
        last = row[-1]
        is_alike = (last.span.epoch, last.span.shard) == (span.epoch, span.shard) or last.end - last.start < 3
        if bar.start - last.end < 1.5 and is_alike and is_thin(last.span) == is_thin(span):
            last.end, last.busy = max(last.end, bar.end), last.busy + bar.busy
        else:
            row.append(bar)
    return rows


def _tint(colour: str, share: float) -> str:
    """Paler where the step was at work for less of the time."""
    channels = (255 - (255 - int(colour[at : at + 2], 16)) * (0.25 + 0.75 * share) for at in (1, 3, 5))
    return "#" + "".join(f"{round(channel):02x}" for channel in channels)
