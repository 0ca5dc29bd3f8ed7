"""Summaries of columns, as text for a terminal and as plots for a notebook or the browser."""

import functools
import json
import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from html import escape
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardmr.common.errors import FieldError, SampleError, UsageError, printable
from shardmr.formats import cells, codecs
from shardmr.formats.kinds import Kind
from shardmr.formats.names import is_meta
from shardmr.monitor.progress import counted
from shardmr.ops.base import Op
from shardmr.ops.columns import ReadPath, value_at
from shardmr.ops.keys import may_spell_numbers
from shardmr.run.views.selector import Rows, Selector
from shardmr.storage.columns import is_text
from shardmr.storage.location import Location, PathLike
from shardmr.viewing import contact_sheet, grid
from shardmr.viewing.numbers import Numbers

_TOP_VALUES, _MOST_COMPONENTS, MOST_PATHS = 10, 4, 100
_BAR_LETTERS, _BAR_PIXELS = 36, 84

Summary = Mapping[str, Any]


class Description(dict[str, dict[str, Any]]):
    """A summary for each column, from `Dataset.describe`. It prints as text, and a notebook displays it as plots.

    One of numbers has `count`, `not_finite`, `mean`, `std`, `min`, `max`, `quantiles` and a `histogram` of `edges` and
    `counts`. One of text has `count`, `distinct` and the commonest `values`.
    """

    def __repr__(self) -> str:
        return "\n".join(line for name, summary in self.items() for line in _lines(name, summary))

    def _repr_html_(self) -> str:
        return f"<style>{grid.style()}</style>{plots_html(self)}"

    def save(self, path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write the plots as one `.html` file that needs no other, or as a `.png`."""
        if grid.check_name(path) == ".png":
            data = contact_sheet.bar_charts(
                [(f"{name}: {_heading(own)}", _bars(name, own)) for name, own in self.items()]
            )
        else:
            data = grid.document(
                "Histograms", f"<header><h1>Histograms</h1></header><main><section>{plots_html(self)}</section></main>"
            )
        Location.of(path, storage_options).write(data)


class _NumberOrNaN(ReadPath, id="NumberOrNaN"):
    gap: ClassVar[Any] = math.nan

    def function(self) -> Callable[..., Any]:
        def read(sample: Any) -> Any:
            with suppress(FieldError):
                if (value := value_at(sample, self.path)) is not None:
                    return value
            return self.gap

        return read


class _TextOrEmpty(_NumberOrNaN, id="TextOrEmpty"):
    gap = ""


class Reading(NamedTuple):
    """How to get the values of a column or a field, to look at them."""

    path: type[ReadPath] = ReadPath
    spells_numbers: bool = False
    """Whether it is text that stands for numbers, as a CSV's column of them is."""

    def values(self, rows: Rows, name: str, ops: Sequence[Op] = ()) -> Any:
        values = rows.column(name, ops, self.path)
        return _spelled_numbers(values) if self.spells_numbers else values


def reading_of(selector: Selector, name: str, is_column: bool, ops: Sequence[Op] = ()) -> Reading:
    """A field's value that is missing or null may stand as NaN, or as no text."""
    path = ReadPath if is_column else _path_for_gaps(selector, name, ops)

    def has_numbers(rows: Rows) -> bool | None:
        """None if there are only empty cells."""
        values = rows.column(name, ops, path) if len(rows.places) else np.array([], str)
        if not is_text(values) or (numbers := _spelled_numbers(values)) is None:
            return False
        return bool((numbers == numbers).any()) or None

    is_field = "." not in name or not codecs.kind_of(name.partition(".")[0])
    found = set()
    for number in range(len(selector.parts)) if is_field and may_spell_numbers(name) else ():
        found.update(selector.each([number], has_numbers))
        if False in found:
            break
    return Reading(path, found - {None} == {True})


def _spelled_numbers(texts: Any) -> Any:
    """With NaN for an empty cell. None if any other cell is no number."""
    numbers = []
    for text in texts.tolist():
        if (number := cells.number_in(text) if text.strip() else math.nan) is None:
            return None
        numbers.append(number)
    return np.array(numbers, None if all(abs(number) < 2**63 for number in numbers) else float)


def _path_for_gaps(selector: Selector, name: str, ops: Sequence[Op]) -> type[ReadPath]:
    def has_values(reader: type[ReadPath], rows: Rows) -> bool:
        values = rows.column(name, ops, reader) if len(rows.places) else None
        return values is not None and bool((values != "" if is_text(values) else values == values).any())

    numbers = range(len(selector.parts))
    try:
        selector.each(numbers, functools.partial(has_values, ReadPath))
    except (SampleError, FieldError) as error:
        for reader in (_NumberOrNaN, _TextOrEmpty):
            with suppress(SampleError, FieldError):
                selector.forget_kind(name)
                if any(selector.each(numbers, functools.partial(has_values, reader))):
                    return reader
                if there := re.search(r"The fields are [^;]*|there is only .*(?=\.)", str(error)):
                    columns = f" The columns are {', '.join(names)}." if (names := column_names(selector)) else ""
                    hint = there[0].replace("there is only", "Beside it there is only")
                    raise UsageError(f'There is no column or field "{name}" in any sample. {hint}.{columns}') from None
                break
        raise
    return ReadPath


def describe(
    selector: Selector,
    names: Sequence[str],
    ops: Sequence[Op] = (),
    matches: Callable[[Rows], Any] = lambda rows: slice(None),
    readers: Mapping[str, Reading] | None = None,
) -> Description:
    """A column of a few numbers, such as a shape, is described part by part, and a longer vector as all its numbers."""
    found: dict[str, Any] = {}
    lock, stored = threading.Lock(), column_names(selector)
    readers = readers or {name: reading_of(selector, name, name in stored, ops) for name in names}

    def add(rows: Rows) -> None:
        columns = {name: readers[name].values(rows, name, ops)[matches(rows)] for name in names if len(rows.places)}
        with lock:
            for name, values in columns.items():
                if (is_text(values) or values.dtype == bool) and values.ndim == 1:
                    found.setdefault(name, Counter()).update(values.tolist())
                    continue
                is_short = values.ndim == 2 and values.shape[1] <= _MOST_COMPONENTS
                for label, own in (
                    [(f"{name}[{at}]", own) for at, own in enumerate(values.T)] if is_short else [(name, values)]
                ):
                    found.setdefault(label, Numbers()).extend(own)

    selector.each(range(len(selector.parts)), add)
    summaries = {
        name: own.summary()
        if isinstance(own, Numbers)
        else {"count": own.total(), "distinct": len(own), "values": dict(own.most_common(_TOP_VALUES))}
        for name, own in found.items()
    }
    return Description(summaries or {name: {"count": 0} for name in names})


def column_names(selector: Selector) -> list[str]:
    """Those of the first shard that has samples."""
    found = (
        selector.each([at], lambda rows: rows.names() if rows.among else None)[0] for at in range(len(selector.parts))
    )
    return next((names for names in found if names is not None), [])


def names_to_describe(selector: Selector, given: Sequence[Any], first: Callable[[], Any]) -> list[str]:
    """Without any that are given, all the columns, or else the numbers of the `first` sample."""
    if not all(isinstance(name, str) for name in given):
        raise UsageError('describe takes names, as in describe("cls", "json.score"). with_columns names a function.')
    names = [name for own in given for name in own.split()] or column_names(selector)
    if not (names := names or [name for name, _ in numbers_in(first() or {})]):
        raise UsageError(
            'These samples have no columns and no numbers. Add one, as in with_columns(size=lambda s: len(s["txt"])).'
        )
    return list(dict.fromkeys(names))


def numbers_in(sample: Mapping[str, Any]) -> list[tuple[str, float]]:
    """The numbers in a sample's fields and within its JSON, each with its path."""

    def within(path: str, value: Any) -> Iterator[tuple[str, float]]:
        if isinstance(value, Mapping):
            for name, inner in value.items():
                yield from within(f"{path}.{name}", inner)
        elif isinstance(value, int | float) and not isinstance(value, bool) and not abs(value) > 1e300:
            yield path, value

    found: list[tuple[str, float]] = []
    for name, value in sample.items() if isinstance(sample, Mapping) else ():
        with suppress(FieldError, RecursionError):
            if isinstance(value, bytes) and codecs.kind_of(name) in (Kind.INTEGER, Kind.DATA):
                value = codecs.decode(name, value, "raw", False)
            if isinstance(value, str) and may_spell_numbers(name):
                value = cells.number_in(value)
            if not is_meta(name):
                found += within(name, float(value) if isinstance(value, Decimal) else value)
    return found[:MOST_PATHS]


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _heading(summary: Summary) -> str:
    words = [counted(summary["count"], "value")]
    words += [f"{summary['not_finite']:,} more that are missing, NaN or infinite"] if summary.get("not_finite") else []
    words += [f"{summary['distinct']:,} distinct"] if "distinct" in summary else []
    return ", ".join([*words, *(f"{name} {_number(summary[name])}" for name in ("mean", "std") if name in summary)])


def _quantiles(summary: Summary) -> list[str]:
    marks = {
        "min": summary["min"],
        **{f"{at:.0%}": own for at, own in summary["quantiles"].items()},
        "max": summary["max"],
    }
    return [f"{name}: {_number(value)}" for name, value in marks.items()]


def _bars(name: str, summary: Summary) -> list[tuple[str, int, str]]:
    """Each bar's label and count, and the browser's filter for its samples."""
    if "histogram" not in summary:
        return [
            (str(value), count, f"{name} = {json.dumps(value, ensure_ascii=False)}")
            for value, count in summary.get("values", {}).items()
        ]
    bars, edges = [], summary["histogram"]["edges"]
    for (low, high), count in zip(pairwise(edges), summary["histogram"]["counts"], strict=True):
        last = high - 1 if summary["whole"] and high > low else high
        label = _number(low) if last == low else f"{_number(low)} to {_number(last)}"
        bars.append(
            (label, count, f"{name} >= {low!r} and {name} {'<=' if last < high or high == edges[-1] else '<'} {last!r}")
        )
    return bars


def _lines(name: str, summary: Summary) -> list[str]:
    bars = [(printable(label[:50]), count) for label, count, _ in _bars(name, summary)]
    most, width = max((count for _, count in bars), default=1), max((len(label) for label, _ in bars), default=0)
    return [
        f"{printable(name)}: {_heading(summary)}",
        *(["  " + ", ".join(_quantiles(summary))] if "quantiles" in summary else []),
        *(
            f"  {label:>{width}}  {count:>{len(f'{most:,}')},}  {'#' * -(-_BAR_LETTERS * count // most)}".rstrip()
            for label, count in bars
        ),
    ]


def plots_html(description: Mapping[str, Summary], link: Callable[[str], str] | None = None) -> str:
    """`link` gives the address for a bar's filter."""

    def linked(html: str, name: str, where: str) -> str:
        return (
            f'<a href="{escape(link(where))}">{html}</a>'
            if link and not name.endswith("]") and len(where) < 1000
            else html
        )

    def plot(name: str, summary: Summary) -> str:
        bars = _bars(name, summary)
        most, body = max([1, *(count for _, count, _ in bars)]), ""
        if "histogram" in summary:
            for at, (label, count, where) in enumerate(bars):
                height, across = (
                    -(-_BAR_PIXELS * count // most),
                    f'x="{100 * at / len(bars):.2f}%" width="{94 / len(bars):.2f}%"',
                )
                shapes = (
                    f'<g><title>{label}: {count:,}</title><rect {across} y="16" height="{_BAR_PIXELS}" fill="#8881"/>'
                    f'<rect class="smr-bar" {across} y="{100 - height}" height="{height}"/></g>'
                )
                body += linked(shapes, name, where)
            body = (
                f'<svg role="img">{body}<text y="11" opacity=".65">the tallest bar is {most:,}</text>'
                f'<text y="114">{_number(summary["min"])}</text>'
                f'<text x="100%" y="114" text-anchor="end">{_number(summary["max"])}</text></svg>'
                + ", ".join(mark.replace(" ", "&nbsp;") for mark in _quantiles(summary)[1:-1])
            )
        else:
            rows = (
                f"<div>{linked(grid.text_html(label[:80]) or '(empty)', name, where)}</div><div>{count:,}</div>"
                f'<div class="smr-bar" style="width:{100 * count / most:.1f}%"></div>'
                for label, count, where in bars
            )
            body = f'<div class="smr-values">{"".join(rows)}</div>'
        gaps = (
            linked("Show the missing ones.", name, f"{name} is missing") if link and summary.get("not_finite") else ""
        )
        return f"<div><b>{grid.text_html(name)}</b> {_heading(summary)}{'. ' * bool(gaps)}{gaps}{body}</div>"

    return f'<div class="smr-plots">{"".join(plot(*entry) for entry in description.items())}</div>'
