"""The grid behind `Dataset.show` and `shardmr show --sheet`: a tile for each sample, as HTML or as a picture."""

import base64
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from html import escape
from itertools import islice
from typing import Any, NamedTuple

from PIL import Image

from shardmr.common.arguments import Fields, checked_count
from shardmr.common.errors import FieldError, UsageError, printable
from shardmr.formats.names import COLUMNS
from shardmr.monitor import pages
from shardmr.monitor.progress import counted
from shardmr.ops.base import after_last
from shardmr.ops.columns import value_at
from shardmr.ops.loop_ops import Batch, Unbatch
from shardmr.run.loops.iterate import iterate
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Pipeline
from shardmr.sources.shards import Shards
from shardmr.storage.location import Location, PathLike
from shardmr.viewing import contact_sheet
from shardmr.viewing.previews import SMALL, Part, as_text, fields_of, parts_of

_MOST_SAMPLES = 1000


class Tile(NamedTuple):
    key: str
    parts: list[Part]


class Grid:
    """Samples to look at, from `Dataset.show`. A notebook displays it."""

    def __init__(self, _tiles: Sequence[Tile], _title: str) -> None:
        self._tiles, self._title = _tiles, _title

    def __repr__(self) -> str:
        def line(tile: Tile) -> str:
            return printable(
                "  ".join([tile.key, *(f"{part.field}: {part.text[:60] or 'an image'}" for part in tile.parts)])
            )

        head = f'{counted(len(self._tiles), "sample")}. To see them, use a notebook, or save("samples.html").'
        return "\n  ".join([head, *map(line, self._tiles)])

    def _repr_html_(self) -> str:
        return f"<style>{style()}</style>{grid_html(map(tile_html, self._tiles))}"

    def save(self, path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write one `.html` file that needs no other, or a `.png` contact sheet."""
        data = contact_sheet.png(self._tiles) if check_name(path) == ".png" else self._page()
        Location.of(path, storage_options).write(data)

    def save_html(self, path: PathLike) -> None:
        """Write the page under any name, as `Job.save_html` does."""
        Location.of(path).write(self._page())

    def _page(self) -> bytes:
        head = f'<header><h1>{counted(len(self._tiles), "sample")}</h1><code class="dim">{text_html(self._title)}</code></header>'
        return document("Samples", f"{head}<main>{grid_html(map(tile_html, self._tiles))}</main>")


def check_name(path: PathLike) -> str:
    if (suffix := os.path.splitext(path)[1].lower()) not in (".png", ".html", ".htm"):
        raise UsageError(f"A sheet cannot be saved as {os.fspath(path)}. End the name in .png or .html.")
    return suffix


def show(
    pipeline: Pipeline, n: int, labels: Fields | Callable[[Any], Any] | None, masks: Fields, boxes: Fields
) -> Grid:
    if checked_count("n", n) > _MOST_SAMPLES:
        raise UsageError(f"n={n} is past the limit of {_MOST_SAMPLES:,}. To page through more, use `shardmr browse`.")
    (source, ops), named = pipeline, {"labels": () if callable(labels) else _names("labels", labels)}
    named |= {"masks": _names("masks", masks), "boxes": _names("boxes", boxes)}
    if named["labels"] and isinstance(source, Shards | Subset):  # they may be columns
        subset = source if isinstance(source, Subset) else Subset(source)
        source = replace(subset, attached=(*subset.attached, *named["labels"]))
    if after_last(ops, lambda op: isinstance(op, Batch)) > after_last(ops, lambda op: isinstance(op, Unbatch)):
        ops = (*ops, Unbatch())
    with closing(iterate(Pipeline(source, ops))) as samples:
        shown = list(islice(samples, n))
    for argument, names in named.items():
        for name in names:
            if shown and not any(label_of(sample, name) for sample in shown):
                raise FieldError(
                    f'{argument}= names "{name}", and these samples have only {", ".join(fields_of(shown[0]))}.'
                )

    def tile(number: int, sample: Any) -> Tile:
        parts = parts_of(sample, SMALL, named["masks"], named["boxes"])
        if labels is not None:
            notes = [Part("", as_text(labels(sample), SMALL.letters))] if callable(labels) else []
            notes += filter(None, (label_of(sample, name) for name in named["labels"]))
            parts = [part for part in parts if part.picture or part.played or part.is_damaged] + notes
        return Tile(str(sample.get("__key__", number) if isinstance(sample, Mapping) else number), parts)

    return Grid([tile(*entry) for entry in enumerate(shown)], str(pipeline))


def label_of(sample: Any, name: str) -> Part | None:
    """A column, a field or a path into one, as text. None if the sample has no such thing."""
    values = {**fields_of(sample), **(sample.get(COLUMNS, {}) if isinstance(sample, Mapping) else {})}
    try:
        return Part(name, as_text(value_at(values, name), SMALL.letters))
    except FieldError:
        return Part(name, as_text(values[name], SMALL.letters)) if name in values else None


def _names(argument: str, given: Any) -> tuple[str, ...]:
    names = given.split() if isinstance(given, str) else [given] if isinstance(given, int) else given or ()
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | int) for name in names):
        raise UsageError(f'{argument}= takes names of fields or columns, as in "cls txt", and got {given!r:.60}.')
    return tuple(map(str, names))


def style() -> str:
    return pages.asset("grid.css", __package__)


def document(title: str, body: str) -> bytes:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{text_html(title)}</title><link rel="icon" href="data:,">'
        f"<style>{pages.asset('style.css')}{style()}</style>\n{body}</html>"
    ).encode()


def text_html(text: str) -> str:
    return escape(printable(text, "\n\t").encode(errors="backslashreplace").decode())


def grid_html(tiles: Iterable[str], is_wide: bool = False) -> str:
    return f'<div class="smr-grid{" smr-wide" * is_wide}">{"".join(tiles)}</div>'


def tile_html(tile: Tile, link: str = "", more: str = "", box: str = "") -> str:
    """`more` is HTML that goes at its end, and `box` before its key."""
    media = [part for part in tile.parts if part.picture or part.played]
    key = f'<a href="{escape(link)}">{text_html(tile.key)}</a>' if link else text_html(tile.key)
    lines = "".join(
        f'<div class="smr-line{" smr-damaged" * part.is_damaged}"><span>{text_html(part.field)}</span> '
        f'<div dir="auto">{text_html(part.text)}</div></div>'
        for part in tile.parts
        if part.text or part not in media or media[1:]
    )
    shown = "".join(_media_html(part, link) for part in media)
    kind = "" if media else ' class="smr-text"'
    return f"<figure{kind}>{shown}<figcaption>{box}<b>{key}</b>{lines}{more}</figcaption></figure>\n"


def _media_html(part: Part, link: str) -> str:
    kind, name = part.played[0].partition("/")[0] if part.played else "", text_html(part.field)
    played, picture = _data_url(*part.played) if part.played else "", _picture_url(part.picture) if part.picture else ""
    if kind == "video":
        return f'<video controls preload="none" title="{name}" poster="{picture}" src="{played}"></video>'
    image = f'<img alt="{name}" title="{name}" src="{played if kind == "image" else picture}">' if picture else ""
    image = f'<a href="{escape(link)}">{image}</a>' if link and image else image
    return f'<div class="smr-sound">{image}<audio controls src="{played}"></audio></div>' if kind == "audio" else image


def _picture_url(picture: Image.Image) -> str:
    kind = "jpeg" if picture.mode == "RGB" else "png"
    picture.save(buffer := io.BytesIO(), kind, quality=85)
    return _data_url(f"image/{kind}", buffer.getvalue())


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
