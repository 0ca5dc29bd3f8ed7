"""Draw spans as a timeline with one lane a step, as SVG or PNG."""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from shardmr.common.spans import Span

_WIDTH, _MARGIN, _LANE, _ROW = 900, 12, 26, 48
_FONT, _LETTER = 13, 7.0
_MOST_ROWS, _MOST_LETTERS = 8, 48  # a line of that many fits a phone
_COLOURS = ("#4269d0", "#3ca951", "#a463f2", "#e8822a", "#2aa8b8", "#c0578c", "#9c6b4e")
_FIXED_COLOURS = {"wait": "#d9483b", "train": "#77828f"}
_INK, _GREY = "#1f2328", "#808a96"
_STYLE = (
    f".smr-timeline{{background:#fff;fill:{_INK};max-width:100%;font:{_FONT}px Helvetica,Arial,sans-serif}}"
    "@media(prefers-color-scheme:dark){.smr-timeline{background:#181d24;fill:#e6edf3}}"
    "@media(max-width:700px){.smr-timeline .extra{display:none}}"
)


@dataclass
class Drawing:
    height: float = 0
    boxes: list[tuple[float, float, float, float, str, float]] = field(default_factory=list)
    """Each with its colour and opacity."""
    texts: list[tuple[float, float, str, str, bool]] = field(default_factory=list)
    """Each with its anchor, "start" or "middle", and whether a narrow screen leaves it out."""

    def svg(self) -> str:
        """Places are shares of the width, so on a narrow screen the bars shrink and the letters do not."""
        boxes = (
            f'<rect x="{x / _WIDTH:.2%}" y="{y:.1f}" width="{width / _WIDTH:.2%}" height="{height:.1f}" fill="{colour}" '
            f'opacity="{opacity:.2f}"/>'
            for x, y, width, height, colour, opacity in self.boxes
        )
        texts = (
            f'<text x="{x / _WIDTH:.2%}" y="{y + 4.5:.1f}" text-anchor="{anchor}" class="{"extra" * is_extra}">'
            f"{escape(text)}</text>"
            for x, y, text, anchor, is_extra in self.texts
        )
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="smr-timeline" width="{_WIDTH}" height="{self.height:.0f}">'
        )
        return "\n".join([head, f"<style>{_STYLE}</style>", *boxes, *texts, "</svg>\n"])

    def png(self) -> bytes:
        from PIL import Image, ImageColor, ImageDraw, ImageFont

        image = Image.new("RGB", (2 * _WIDTH, round(2 * self.height)), "white")
        pen, font = ImageDraw.Draw(image, "RGBA"), ImageFont.load_default(2 * _FONT)
        for x, y, width, height, colour, opacity in self.boxes:
            corners = 2 * x, 2 * y, max(2 * (x + width) - 1, 2 * x), max(2 * (y + height) - 1, 2 * y)
            pen.rectangle(corners, (*ImageColor.getrgb(colour), round(255 * opacity)))
        for x, y, text, anchor, _ in self.texts:
            pen.text((2 * x, 2 * y), text, _INK, font, {"start": "lm", "middle": "mm"}[anchor])
        image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


def draw(spans: Sequence[Span], steps: list[str], title: str, annotate: bool) -> Drawing:
    lines = textwrap.wrap(title, _MOST_LETTERS)
    drawing = Drawing(texts=[(_MARGIN, 18 + 17 * at, line, "start", False) for at, line in enumerate(lines)])
    tops = [40 + 17 * len(lines) + number * _ROW for number in range(len(steps))]
    bottom, room = max(tops, default=0) + _LANE, _WIDTH - 2 * _MARGIN
    drawing.height = bottom + 28
    origin = min((span.start for span in spans), default=0)
    seconds = max(max((span.end for span in spans), default=0) - origin, 1e-3)
    drawing.boxes += [(_MARGIN, top, room, _LANE, _GREY, 0.1) for top in tops]
    unit = 10 ** math.floor(math.log10(seconds / 10))
    tick = next(size * unit for size in (1, 2, 5, 10) if size * unit >= seconds / 10)
    for number in range(int(0.95 * seconds / tick) + 1):
        x = _MARGIN + room * number * tick / seconds
        drawing.boxes += [(x, top, 1.5, _LANE, _GREY, 0.35) for top in tops]
        drawing.texts.append(
            (x, bottom + 12, f"{number * tick:g} s", "middle" if number else "start", bool(number % 2))
        )
    by_step = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        by_step[span.step].append(span)
    for number, (step, top) in enumerate(zip(steps, tops, strict=True)):
        label = step if len(step) <= _MOST_LETTERS else step[: _MOST_LETTERS - 3] + "..."
        drawing.texts.append((_MARGIN, top - 9, label, "start", False))
        rows = _bars(by_step[step], origin, room / seconds)
        height, colour = _LANE / len(rows), _FIXED_COLOURS.get(step, _COLOURS[number % len(_COLOURS)])
        for row, bars in enumerate(rows):
            for bar in bars:
                width, y = max(bar.end - bar.start, 1), top + row * height
                share = min(bar.busy / width, 1) * (0.75 if bar.span.epoch % 2 else 1)  # paler where it was idle more
                drawing.boxes.append(
                    (_MARGIN + bar.start, y, width, height - (len(rows) > 1), colour, 0.25 + 0.6 * share)
                )
                notes = (f"epoch {bar.span.epoch}, {bar.span.shard}", f"epoch {bar.span.epoch}", f"e{bar.span.epoch}")
                note = next((note for note in notes if _LETTER * len(note) + 4 < width), None)
                if annotate and note and height >= _FONT - 1:
                    drawing.texts.append((_MARGIN + bar.start + width / 2, y + height / 2, note, "middle", True))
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
