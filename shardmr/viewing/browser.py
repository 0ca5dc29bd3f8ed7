"""The pages of `shardmr browse`."""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

from shardmr.common.errors import ChangedError, MissingError, ShardError, ShardmrError, UsageError
from shardmr.formats.names import raw
from shardmr.monitor import pages
from shardmr.monitor.progress import counted
from shardmr.run.removal.traces import failed_key
from shardmr.run.tasks.failed_samples import ERROR_FIELD
from shardmr.run.tasks.options import Options, planning_with
from shardmr.run.views.selector import Selector
from shardmr.sources.key_files import key_line
from shardmr.storage.commits import OURS
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext
from shardmr.viewing import controls
from shardmr.viewing.controls import PAGE_SAMPLES, Query, address, error_html, kept, link, pager, row, start_of, whole
from shardmr.viewing.description import numbers_in, plots_html
from shardmr.viewing.filters import conditions_in, narrowed
from shardmr.viewing.grid import Tile, document, grid_html, text_html, tile_html
from shardmr.viewing.previews import LARGE, SMALL, Detail, Part, as_text, fields_of, parts_of
from shardmr.viewing.queries import Page, Place, Samples

_MOST_FOLDERS = 8
_TRIED_SAMPLES = 200


class Reply(NamedTuple):
    body: bytes
    kind: str = "html"
    file: str = ""
    """The name to download it under."""
    status: int = HTTPStatus.OK


class Browser:
    def __init__(
        self, listing: Callable[[], Selector], home: Location, options: Options, masks: list[str], boxes: list[str]
    ) -> None:
        """`listing` gives the shards as they are now. `options` say where missing columns are computed."""
        self._listing, self._home, self._options, self._masks, self._boxes = listing, home, options, masks, boxes
        self._lock, self._ticked = threading.Lock(), dict[str, None]()
        self._open()
        self._check_names()

    def _open(self) -> None:
        self._samples = Samples(self._listing())
        self._failed_samples = functools.cache(lambda: self._samples.failed(self._folders))
        found = dict.fromkeys(part.location.parent for part in self._samples.selector.parts if part.location)
        self._folders = [own for own in found or [self._home] if own.can_list][:_MOST_FOLDERS]
        self._stamp = self._job_files()

    def _job_files(self) -> list[Any]:
        """They change whenever a job or a removal does."""
        with suppress(ShardmrError):
            return [(folder / OURS / name).entries() for folder in self._folders for name in ("jobs", "removed")]
        return []

    def _check_names(self) -> None:
        named = {
            name: option for option, names in (("--masks", self._masks), ("--boxes", self._boxes)) for name in names
        }
        fields: dict[str, Any] = {}
        for start in range(0, _TRIED_SAMPLES, PAGE_SAMPLES):
            if named.keys() <= fields.keys():
                return
            for sample, _ in self._samples.read(self._samples.page(start, PAGE_SAMPLES).places):
                fields |= dict.fromkeys(fields_of(sample))
        if fields and (wrong := min(named.keys() - fields.keys(), default=None)):
            raise UsageError(f'{named[wrong]} names "{wrong}", and the first samples have only {", ".join(fields)}.')

    def tick(self, ticks: Mapping[str, Any]) -> Reply:
        for key, is_ticked in ticks.items():
            self._ticked.setdefault(key) if is_ticked else self._ticked.pop(key, None)
        return Reply(f"Ticked ({len(self._ticked):,})".encode(), "plain")

    def answer(self, path: str, query: Query) -> Reply:
        if path == "/ticks.js":
            return Reply(pages.asset("ticks.js", __package__).encode(), "javascript")
        makers: dict[str, Callable[[Query], Any]] = {
            "/": self._grid, "/sample": self._sample, "/columns": self._columns, "/failed": self._failed,
            "/ticked": self._ticks, "/keys": self._keys,
        }  # fmt: skip
        status, body, notice = HTTPStatus.NOT_FOUND, '<p class="error">There is no such page.</p>', ""
        if path in makers:
            with self._lock, planning_with(self._options):
                try:
                    if self._job_files() != self._stamp:
                        self._open()
                    notice = self._notice(is_whole=path == "/failed")
                    status, body = HTTPStatus.OK, self._made_afresh(lambda: makers[path](query))
                except ShardmrError as error:
                    forms = {"/": controls.search_forms(query, []), "/columns": controls.column_form(query)}
                    status, body = HTTPStatus.BAD_REQUEST, forms.get(path, "") + error_html(str(error))
        return body if isinstance(body, Reply) else Reply(self._page(query, notice + body), status=status)

    def _made_afresh(self, make: Callable[[], Any]) -> Any:
        """A shard that was written again since it was listed would pass for damaged."""
        with suppress(ShardError, ChangedError, MissingError):
            return make()
        self._open()
        return make()

    def _page(self, query: Query, body: str) -> bytes:
        links = (
            link("./", kept(query), "Samples") + link("columns", kept(query), "Histograms") + link("failed", {}, "Failed samples")
            + link("ticked", {}, self.tick({}).body.decode(), ' id="ticked"')
        )  # fmt: skip
        label = self._samples.selector.label[:300]
        head = f'<header><h1>shardmr</h1>{links}<code class="dim">{text_html(label)}</code></header>'
        return document(label, f'{head}<main>{body}</main><script src="ticks.js"></script>')

    def _notice(self, is_whole: bool) -> str:
        """Of the jobs that have not finished. An error's first line does for most pages."""
        jobs = [job for folder in map(Folder, self._folders) for job in (*folder.first_halves, *folder.jobs)]
        notices = []
        for state in [state for job in jobs[:100] if (state := job.state()) and state.state != "done"][:3]:
            words = "is still running" if state.word == "running" else f"did not finish ({state.word})"
            error = error_html(state.error if is_whole else state.error.partition("\n")[0]) if state.error else ""
            notices.append(f"<section>The job that writes here {words}, so samples are missing.{error}</section>")
        return "".join(notices)

    def _grid(self, query: Query) -> str:
        where, sort, start = query.get("where", ""), query.get("sort", "").strip(), start_of(query)
        if key := query.get("key", ""):
            if not (places := self._samples.find({key}) or self._samples.find({key.strip()})):
                raise UsageError(f'No sample has the key "{key}".')
            steps = self._steps({}, self._samples.number_of(places[0]), self._samples)
            return self._forms(query, []) + steps + self._details(places[:PAGE_SAMPLES])
        page = self._samples.page(start, PAGE_SAMPLES, where, sort, "descending" in query)
        used = list(dict.fromkeys(filter(None, [sort, *(own.name for own in conditions_in(where))])))
        read = self._samples.read(page.places, list(dict.fromkeys([*used, *self._samples.columns])))
        links = (address("sample", {**kept(query), "at": at}) for at in range(start, start + len(read)))
        tiles = [self._tile_html(*pair, SMALL, own) for pair, own in zip(read, links, strict=True)]
        plots = {
            name: own
            for column in used
            if column != "__key__"
            for name, own in self._samples.describe(column, where).items()
        }
        shown = f"<section>{self._plots(plots, query)}</section>" * bool(plots and page.places)
        download = link("keys", kept(query, "where"), "Download these keys" if where else "Download all keys")
        names = [name for sample, _ in read[:1] for name, _ in numbers_in(sample)]
        return (
            self._forms(query, names) + controls.conditions_html("./", query) + shown
            + pager("./", query, page, download, controls.TICK_BUTTONS) + grid_html(tiles) + pager("./", query, page) * bool(tiles)
        )  # fmt: skip

    def _plots(self, plots: Mapping[str, Any], query: Query) -> str:
        return plots_html(
            plots, lambda own: address("./", {**kept(query), "where": narrowed(query.get("where", ""), own)})
        )

    def _sample(self, query: Query) -> str:
        samples = self._failed_samples() if "failed" in query else self._samples
        if "at" in query:
            choice = query.get("where", ""), query.get("sort", "").strip(), "descending" in query
            if not (places := samples.page(at := whole(query, "at", 0), 1, *choice).places):
                raise UsageError("There are not so many samples.")
        else:
            places, query = [Place(whole(query, "shard", 0), whole(query, "place", 0))], kept(query, "failed")
            samples.read(places)
            at = samples.number_of(places[0])
        shown = (
            grid_html([self._failed_html(samples.read(places)[0][0], LARGE)], True)
            if "failed" in query
            else self._details(places)
        )
        return self._steps(kept(query, "where sort descending failed"), at, samples) + shown

    def _steps(self, query: Query, at: int, samples: Samples) -> str:
        page = samples.page(at, 1, query.get("where", ""), query.get("sort", "").strip(), "descending" in query)
        steps = [("Previous", at - 1, at > 0), ("Next", at + 1, page.has_more)]
        return row([
            f"<span>Sample {at + 1:,}{'' if page.total is None else f' of {page.total:,}'}</span>",
            *(link("sample", {**query, "at": to}, text) for text, to, is_on in steps if is_on),
            link("failed" if "failed" in query else "./", {**kept(query), "page": at // PAGE_SAMPLES + 1}, "Back to the grid"),
        ])  # fmt: skip

    def _details(self, places: Sequence[Place]) -> str:
        read = self._samples.read(places, self._samples.columns)
        return grid_html(
            [self._tile_html(own, {**columns, "shard": own["__url__"]}, LARGE) for own, columns in read], True
        )

    def _columns(self, query: Query) -> str:
        known, where = [*self._samples.columns, *self._samples.described], query.get("where", "")
        first = self._samples.read(self._samples.page(0, 1, where).places)
        others = [name for sample, _ in first for name, _ in numbers_in(sample) if name not in known]
        plots, errors = dict[str, Any](), ""
        for name in dict.fromkeys([*query.get("column", "").split(), *known]):
            try:
                plots |= self._samples.describe(name, where)
            except ShardmrError as error:
                errors += error_html(str(error))
        links = " ".join(link("columns", {**kept(query), "column": name}, name) for name in others)
        offer = f'<p class="dim">These take one pass over the data the first time: {links}</p>' * bool(links)
        shown = self._plots(plots, query) if plots else "These shards have no stored columns."
        return f"{controls.column_form(query)}{controls.conditions_html('columns', query)}{offer}{errors}<section>{shown}</section>"

    def _failed(self, query: Query) -> str:
        page = (failed := self._failed_samples()).page(start := start_of(query), PAGE_SAMPLES)
        if not page.places:
            return "<section>No failed samples are kept with these shards.</section>"
        tiles = [
            self._failed_html(sample, SMALL, address("sample", {"failed": 1, "at": at}))
            for at, (sample, _) in enumerate(failed.read(page.places), start)
        ]
        return pager("failed", query, page, link("keys", {"failed": 1}, "Download these keys")) + grid_html(tiles)

    def _failed_html(self, sample: dict[str, Any], detail: Detail, opens: str = "") -> str:
        name, key = (
            max((name for name in sample if name.endswith(ERROR_FIELD)), key=len, default=None),
            failed_key(sample),
        )
        note = json.loads(sample.pop(name)) if name else {}
        error = f'<div class="smr-line smr-damaged">{text_html(as_text(note.get("error"), max(detail.letters, 2000)))}</div>'
        where, trace = (
            text_html(f"{note.get('op')}, in {note.get('shard')}"),
            text_html(as_text(note.get("traceback"), 20_000)),
        )
        trace = f"<details{' open' * (not opens)}><summary>Traceback</summary><pre>{trace}</pre></details>"
        html = self._tile_html(
            {**sample, "__key__": key}, {}, detail, opens, f'{error}<div class="dim">{where}</div>{trace}'
        )
        return html.replace("<figure>", '<figure class="smr-text">', 1)

    def _ticks(self, query: Query) -> str:
        if not (keys := list(self._ticked)):
            return "<section>No sample is ticked. Ticks last until shardmr browse ends.</section>"
        places, start = self._samples.find(set(keys)), start_of(query)
        page = Page(places[start : start + PAGE_SAMPLES], len(places) > start + PAGE_SAMPLES, len(places))
        read = self._samples.read(page.places, self._samples.columns)
        tiles = [
            self._tile_html(*pair, SMALL, address("sample", own._asdict()))
            for own, pair in zip(page.places, read, strict=True)
        ]
        download = link("keys", {"ticked": 1}, f"Download {counted(len(keys), 'ticked key')}")
        return row([download]) + pager("ticked", query, page, controls.TICK_BUTTONS) + grid_html(tiles)

    def _keys(self, query: Query) -> Reply:
        keys: Iterable[str] = list(self._ticked)
        if "failed" in query:
            keys = (
                failed_key(own) for part in self._failed_samples().selector.parts for own in part.samples(ReadContext())
            )
        elif "ticked" not in query:
            keys = self._samples.keys(query.get("where", ""))
        name = "failed" if "failed" in query else "ticked" if "ticked" in query else "keys"
        return Reply(raw("".join(map(key_line, ["__key__", *keys]))), "plain", f"{name}.txt")

    def _tile_html(
        self, sample: dict[str, Any], columns: Mapping[str, Any], detail: Detail, opens: str = "", more: str = ""
    ) -> str:
        notes = [
            Part(name, as_text(value.item() if getattr(value, "ndim", 1) == 0 else value, detail.letters))
            for name, value in columns.items()
            if name not in sample
        ]
        tile = Tile(key := sample["__key__"], parts_of(sample, detail, self._masks, self._boxes) + notes)
        return tile_html(tile, opens, more, controls.tick_box(key, key in self._ticked))

    def _forms(self, query: Query, names: list[str]) -> str:
        return controls.search_forms(query, [*self._samples.columns, *names])
