"""The browser's forms and links, as HTML."""

import json
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any
from urllib.parse import urlencode

from shardmr.common.errors import UsageError
from shardmr.monitor.progress import counted
from shardmr.viewing.filters import conditions_in
from shardmr.viewing.grid import text_html
from shardmr.viewing.queries import Page

PAGE_SAMPLES = 24

Query = Mapping[str, str]


def address(path: str, query: Mapping[str, Any]) -> str:
    given = {name: value for name, value in query.items() if value != ""}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def link(path: str, query: Mapping[str, Any], text: str, attributes: str = "") -> str:
    return f'<a href="{escape(address(path, query))}"{attributes}>{text_html(text)}</a>'


def kept(query: Query, names: str = "where sort descending") -> dict[str, str]:
    return {name: query[name] for name in names.split() if name in query}


def whole(query: Query, name: str, least: int) -> int:
    if not (text := query.get(name, str(least))).isdecimal() or len(text) > 15 or int(text) < least:
        raise UsageError(f"{name} must be a whole number from {least} on.")
    return int(text)


def start_of(query: Query) -> int:
    return (whole(query, "page", 1) - 1) * PAGE_SAMPLES


def error_html(text: str) -> str:
    return f'<pre class="error">{text_html(text)}</pre>'


def search_forms(query: Query, names: list[str]) -> str:
    options = "".join(f'<option value="{text_html(name)}">' for name in dict.fromkeys([*names, "__key__"]))
    example = f"{names[0] if names else 'score'} > 0.3"
    return (
        f'<form class="smr-form" action="./">{_input(query, "where", f"Filter, such as {example}")}'
        f'{_input(query, "sort", "Sort by", "columns")}<datalist id="columns">{options}</datalist>'
        f'<label><input type="checkbox" name="descending"{" checked" * ("descending" in query)}> descending</label>'
        f"<button>Apply</button></form>"
        f'<form class="smr-form" action="./">{_input(query, "key", "Key")}<button>Go to key</button></form>'
    )


def column_form(query: Query) -> str:
    fields = _input(query, "column", "A column, a field, or a path such as json.score") + _input(
        query, "where", "Filter"
    )
    return f'<form class="smr-form" action="columns">{fields}<button>Show</button></form>'


def _input(query: Query, name: str, label: str, choices: str = "") -> str:
    words = f'placeholder="{text_html(label)}" aria-label="{text_html(label)}"' + f' list="{choices}"' * bool(choices)
    return f'<input name="{name}" value="{escape(query.get(name, ""))}" {words} autocapitalize="off">'


def conditions_html(path: str, query: Query) -> str:
    """Each is a link that takes it out of the filter."""
    texts = [own.text for own in conditions_in(query.get("where", ""))]
    links = (
        link(
            path,
            {**query, "where": " and ".join(texts[:at] + texts[at + 1 :]), "page": ""},
            f"{text} \u00d7",
            ' title="Drop this"',
        )
        for at, text in enumerate(texts)
    )
    return f'<p class="smr-conditions">{"".join(links)}</p>' * bool(texts)


def row(parts: Iterable[str]) -> str:
    return f'<nav class="smr-pages">{"".join(parts)}</nav>'


def pager(path: str, query: Query, page: Page, *more: str) -> str:
    number, start = whole(query, "page", 1), start_of(query)
    last = -(-(page.total or 0) // PAGE_SAMPLES)
    steps = [("First", 1, number > 2), ("Previous", number - 1, number > 1), ("Next", number + 1, page.has_more)]
    links = (
        link(path, {**query, "page": to}, text)
        for text, to, is_on in [*steps, ("Last", last, last > number + 1)]
        if is_on
    )
    total = "" if page.total is None else f" of {counted(page.total, 'sample')}"
    shown = f"{start + 1:,} to {start + len(page.places):,}{total}" if page.places else "No samples"
    return row([f"<span>{shown}</span>", *links, *(more if page.places else ())])


def tick_box(key: str, is_ticked: bool) -> str:
    return f'<input type="checkbox" data-key="{escape(json.dumps(key))}" aria-label="Tick"{" checked" * is_ticked}>'


TICK_BUTTONS = '<button data-ticks="all">Tick this page</button><button data-ticks="none">Untick it</button>'
