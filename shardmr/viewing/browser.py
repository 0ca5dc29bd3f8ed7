"""The server behind `shardmr browse`. Its pages have no scripts, and no address names a file."""

import functools
import json
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlencode

from shardmr.common.access import PageGuard
from shardmr.common.errors import ShardmrError, UsageError
from shardmr.monitor.progress import counted
from shardmr.run.tasks.failed_samples import ERROR_FIELD
from shardmr.run.tasks.options import Options, planning_with
from shardmr.run.views.selector import Selector
from shardmr.viewing.description import numbers_in, plots_html
from shardmr.viewing.grid import Tile, document, grid_html, text_html, tile_html
from shardmr.viewing.previews import LARGE, SMALL, Detail, Part, as_text, parts_of
from shardmr.viewing.queries import Page, Place, Samples, conditions_in

_PAGE_SAMPLES = 24
_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; "
    "form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Query = Mapping[str, str]


class Browser(ThreadingHTTPServer):
    """Listens on loopback, and asks for the token in its `url`. `options` say where missing columns are computed."""

    def __init__(self, selector: Selector, port: int, options: Options, masks: list[str], boxes: list[str]) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.guard = PageGuard()
        self.url = f"http://127.0.0.1:{self.server_address[1]}/?token={self.guard.token}"
        self._samples, self._options, self._masks, self._boxes = Samples(selector), options, masks, boxes
        self._lock = threading.Lock()

    def answer(self, path: str, query: Query) -> tuple[int, bytes]:
        pages: dict[str, Callable[[Query], str]] = {
            "/": self._grid, "/sample": self._sample, "/columns": self._columns, "/failed": self._failed,
        }  # fmt: skip
        status, body = HTTPStatus.NOT_FOUND, '<p class="error">There is no such page.</p>'
        if path in pages:
            try:
                with self._lock, planning_with(self._options):
                    status, body = HTTPStatus.OK, pages[path](query)
            except ShardmrError as error:
                form = self._forms(query, []) if path == "/" else _column_form(query) if path == "/columns" else ""
                status, body = HTTPStatus.BAD_REQUEST, f'{form}<pre class="error">{text_html(str(error))}</pre>'
        links = '<a href="./">Samples</a><a href="columns">Histograms</a><a href="failed">Failed samples</a>'
        label = self._samples.selector.label[:300]
        head = f'<header><h1>shardmr</h1>{links}<code class="dim">{text_html(label)}</code></header>'
        return status, document(label, f"{head}<main>{body}</main>")

    def _grid(self, query: Query) -> str:
        where, sort, start = query.get("where", ""), query.get("sort", "").strip(), _start(query)
        if key := query.get("key", ""):
            if not (places := self._samples.find(key) or self._samples.find(key.strip())):
                raise UsageError(f'No sample has the key "{key}".')
            return self._forms(query, []) + self._details(places[:_PAGE_SAMPLES])
        page = self._samples.page(start, _PAGE_SAMPLES, where, sort, "descending" in query)
        used = list(dict.fromkeys(filter(None, [sort, *(name for name, _, _ in conditions_in(where))])))
        read = self._samples.read(page.places, list(dict.fromkeys([*used, *self._samples.columns])))
        tiles = (
            tile_html(self._tile(*pair, SMALL), f"sample?{urlencode(place._asdict())}")
            for place, pair in zip(page.places, read, strict=True)
        )
        plots = {
            name: own for column in used if column != "__key__" for name, own in self._samples.describe(column).items()
        }
        shown = (
            f"<section>{plots_html(plots, lambda own: './?' + urlencode({**query, 'where': own, 'page': 1}))}</section>"
        )
        pager = _pager("./", query, page)
        names = [name for sample, _ in read[:1] for name, _ in numbers_in(sample)]
        return self._forms(query, names) + shown * bool(plots) + pager + grid_html(tiles) + pager * bool(page.places)

    def _sample(self, query: Query) -> str:
        return self._details([Place(_whole(query, "shard", 0), _whole(query, "place", 0))])

    def _details(self, places: list[Place]) -> str:
        tiles = []
        for sample, columns in self._samples.read(places, self._samples.columns):
            tiles.append(tile_html(self._tile(sample, {**columns, "shard": sample["__url__"]}, LARGE)))
        return grid_html(tiles, is_wide=True)

    def _columns(self, query: Query) -> str:
        known = [*self._samples.columns, *self._samples.described]
        first = self._samples.read(self._samples.page(0, 1).places)
        others = [name for sample, _ in first for name, _ in numbers_in(sample) if name not in known]
        plots, errors = dict[str, Any](), ""
        for name in dict.fromkeys([*query.get("column", "").split(), *known]):
            try:
                plots |= self._samples.describe(name)
            except ShardmrError as error:
                errors += f'<pre class="error">{text_html(str(error))}</pre>'
        links = " ".join(_link("columns", {"column": name}, name) for name in others)
        offer = f'<p class="dim">These take one pass over the data the first time: {links}</p>' * bool(links)
        shown = (
            plots_html(plots, lambda where: "./?" + urlencode({"where": where}))
            if plots
            else "These shards have no stored columns."
        )
        return f"{_column_form(query)}{offer}{errors}<section>{shown}</section>"

    def _failed(self, query: Query) -> str:
        failed = self._failed_samples
        page, tiles = failed.page(_start(query), _PAGE_SAMPLES), []
        for sample, _ in failed.read(page.places):
            name = max((name for name in sample if name.endswith(ERROR_FIELD)), key=len, default=None)
            note = json.loads(sample.pop(name)) if name else {}
            error = f'<div class="smr-line smr-damaged">{text_html(as_text(note.get("error"), 2000))}</div>'
            where = text_html(f"{note.get('op')}, in {note.get('shard')}")
            trace = text_html(as_text(note.get("traceback"), 20_000))
            trace = f"<details><summary>Traceback</summary><pre>{trace}</pre></details>"
            tile = self._tile(sample, {}, SMALL)._replace(key=str(note.get("key", sample["__key__"])))
            tiles.append(
                tile_html(tile, more=f'{error}<div class="dim">{where}</div>{trace}').replace(
                    "<figure>", '<figure class="smr-text">', 1
                )
            )
        return (
            _pager("failed", query, page) + grid_html(tiles)
            if page.places
            else "<section>No failed samples are kept with these shards.</section>"
        )

    @functools.cached_property
    def _failed_samples(self) -> Samples:
        return self._samples.failed()

    def _tile(self, sample: dict[str, Any], columns: Mapping[str, Any], detail: Detail) -> Tile:
        notes = [
            Part(name, as_text(value.item() if getattr(value, "ndim", 1) == 0 else value, detail.letters))
            for name, value in columns.items()
            if name not in sample
        ]
        return Tile(sample["__key__"], parts_of(sample, detail, self._masks, self._boxes) + notes)

    def _forms(self, query: Query, names: list[str]) -> str:
        with suppress(ShardmrError):
            names = [*self._samples.columns, *names]
        options = "".join(f'<option value="{text_html(name)}">' for name in dict.fromkeys([*names, "__key__"]))
        example = f"{names[0] if names else 'score'} > 0.3"
        return (
            f'<form class="smr-form" action="./">{_input(query, "where", f"Filter, such as {example}")}'
            f'{_input(query, "sort", "Sort by", "columns")}<datalist id="columns">{options}</datalist>'
            f'<label><input type="checkbox" name="descending"{" checked" * ("descending" in query)}> descending</label>'
            f"<button>Apply</button></form>"
            f'<form class="smr-form" action="./">{_input(query, "key", "Key")}<button>Go to key</button></form>'
        )


def _column_form(query: Query) -> str:
    field = _input(query, "column", "A column, a field, or a path such as json.score")
    return f'<form class="smr-form" action="columns">{field}<button>Show</button></form>'


def _input(query: Query, name: str, label: str, choices: str = "") -> str:
    words = f'placeholder="{text_html(label)}" aria-label="{text_html(label)}"' + f' list="{choices}"' * bool(choices)
    return f'<input name="{name}" value="{escape(query.get(name, ""))}" {words} autocapitalize="off">'


def _link(path: str, query: Mapping[str, Any], text: str) -> str:
    return f'<a href="{path}?{escape(urlencode(query, errors="replace"))}">{text_html(text)}</a>'


def _pager(path: str, query: Query, page: Page) -> str:
    number, start = _whole(query, "page", 1), _start(query)
    last = -(-(page.total or 0) // _PAGE_SAMPLES)
    steps = [("First", 1, number > 2), ("Previous", number - 1, number > 1), ("Next", number + 1, page.has_more)]
    links = (
        _link(path, {**query, "page": to}, text)
        for text, to, is_on in [*steps, ("Last", last, last > number + 1)]
        if is_on
    )
    total = "" if page.total is None else f" of {counted(page.total, 'sample')}"
    shown = f"{start + 1:,} to {start + len(page.places):,}{total}" if page.places else "No samples"
    return f'<nav class="smr-pages"><span>{shown}</span>{"".join(links)}</nav>'


def _start(query: Query) -> int:
    return (_whole(query, "page", 1) - 1) * _PAGE_SAMPLES


def _whole(query: Query, name: str, least: int) -> int:
    if not (text := query.get(name, str(least))).isdecimal() or len(text) > 15 or int(text) < least:
        raise UsageError(f"{name} must be a whole number from {least} on.")
    return int(text)


class _Handler(BaseHTTPRequestHandler):
    server: Browser

    def do_GET(self) -> None:
        refusal, cookie = self.server.guard.admit(
            self.path, {name.title(): text for name, text in self.headers.items()}
        )
        if refusal:
            return self.send_error(HTTPStatus.FORBIDDEN, explain=refusal.rstrip("."))
        path, _, query = self.path.partition("?")
        status, body = self.server.answer(path, {name: text for name, text in parse_qsl(query) if name != "token"})
        headers = {**_HEADERS, "Content-Length": str(len(body))} | ({"Set-Cookie": cookie} if cookie else {})
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
