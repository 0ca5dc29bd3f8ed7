"""CSV and TSV as people save them: find the delimiter and the header, and keep every cell as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from shardmr.errors import TableError
from shardmr.formats import codecs
from shardmr.settings import limits

_DELIMITERS = ",\t;|"
_LINES_LOOKED_AT = 500
_TITLE_ROWS = 20


def column_name(cell: str) -> str:
    return " ".join(cell.replace("\ufeff", "").split()).strip('"').lower()


def unique(names: list[str], where: str) -> list[str]:
    if len(set(names)) < len(names):
        raise TableError(f'{where}: there are two columns "{Counter(names).most_common(1)[0][0]}". Rename one of them.')
    return names


class _Reading(NamedTuple):
    """The start of a table, as it reads with one delimiter."""

    options: dict[str, Any]
    rows: list[tuple[int, list[str]]]
    header_at: int

    @property
    def fit(self) -> tuple[bool, bool, float]:
        """Whether it has several columns, whether every row has the header's, and what share of rows do."""
        body = [row for _, row in self.rows[self.header_at :]]
        width = len(body[0]) if body else 0
        share = sum(len(row) == width for row in body) / max(len(body), 1)
        return width > 1 and (len(body) > 1 or self.header_at == 0), share == 1, share


def rows(
    lines: Iterator[str],
    label: str,
    key_columns: Sequence[str],
    delimiter: str | None,
    prefers: str,
    header_line: int | None,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place in the file, and its cells by column."""
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.decompressed_bytes, 2**31 - 1)))
    head = list(islice(lines, _LINES_LOOKED_AT))
    if hint := re.fullmatch(r'"?sep=(.)"?[,;\t]*\r?\n?', head[0]):  # as Excel writes it
        delimiter, head[0] = delimiter or hint[1], "\n"
    head[: (header_line or 1) - 1] = ["\n"] * ((header_line or 1) - 1)
    candidates = delimiter or prefers + _DELIMITERS.replace(prefers, "")
    readings = [_read_start(head, candidate, key_columns, header_line is not None) for candidate in candidates]
    several = [reading for reading in readings if reading.fit[0]]
    reading = max(several or readings[:1], key=lambda reading: (reading.fit[1:], -reading.header_at))
    if not reading.rows:
        raise TableError(f"{label} has no header row. Its first row must name the columns.")
    start, header = reading.rows[reading.header_at]
    names = list(map(column_name, header))
    unique([name for name in names if name], f"{label}, line {start}")
    if all(re.fullmatch(r"[-+\d.,]*", name) for name in names):
        raise TableError(
            f"{label} has no header row: line {start} holds only numbers. Add a row that names the columns."
        )
    width = len(names)
    for line, row in _records(chain(head, lines), reading.options, label):
        if line <= start or row == header:
            continue
        if any(cell.strip() for cell in row[width:]) or any(names[len(row) :]):
            raise TableError(
                f"{label}, line {line:,}: the row has {len(row)} cells, and the header on line {start} has {width}, "
                f"split at {reading.options['delimiter']!r}. Quote cells that hold the delimiter, remove lines that are "
                "not data, or pass delimiter= or header_line=."
            )
        named = zip(names, row, strict=False)
        yield (
            f"line {line:,}",
            {name or f"column{at}": cell for at, (name, cell) in enumerate(named, 1) if name or cell},
        )


def _records(lines: Iterable[str], options: dict[str, Any], label: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""
    reader = csv.reader(lines, strict=True, **options)
    start = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        raise TableError(
            f"{label}, line {start:,}: its quotes do not pair up ({error}). Double a quote within a cell."
        ) from None


def _read_start(head: list[str], delimiter: str, key_columns: Sequence[str], header_is_first: bool) -> _Reading:
    options: dict[str, Any] = {"delimiter": delimiter}
    found, is_sound = _sample(head, options)
    if not is_sound and delimiter == "\t":  # many tools write TSV without quoting, and a caption may start with a quote
        options["quoting"] = csv.QUOTE_NONE
        found, _ = _sample(head, options)
    header_at = 0 if header_is_first else _find_header([row for _, row in found], key_columns)
    later_cells = [cell for _, row in found[header_at:] for cell in row[1:] if cell]
    if (
        delimiter != "\t"
        and later_cells
        and all(
            row[1:2] == [""] or "".join(row[1:2]).startswith(" ") or delimiter in "".join(row[1:2])
            for _, row in found[header_at:]
        )
    ):
        options["skipinitialspace"] = True  # written as "a, b, c"
        found, _ = _sample(head, options)
    return _Reading(options, found, header_at)


def _sample(head: list[str], options: dict[str, Any]) -> tuple[list[tuple[int, list[str]]], bool]:
    found: list[tuple[int, list[str]]] = []
    try:
        for record in _records(head, options, ""):
            found.append(record)
    except TableError as error:
        return found, "unexpected end" in str(error) and len(head) == _LINES_LOOKED_AT
    return found, True


def _find_header(rows: list[list[str]], key_columns: Sequence[str]) -> int:
    """The first row that names the key column, or else the first that is as full as the table's rows."""
    if not rows:
        return 0
    for at, row in enumerate(rows[:3]):  # a plan for `shardmr create` has columns such as @jpg
        if any(name.startswith("@") and codecs.is_image(name[1:]) for name in map(column_name, row)):
            return at
    width = Counter(map(len, rows[::-1])).most_common(1)[0][0]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = min(2, max(filled))
    first = next((at for at, row in enumerate(rows[:_TITLE_ROWS]) if len(row) >= width and filled[at] >= usual), 0)
    named = (at for at, row in enumerate(rows[:_TITLE_ROWS]) if set(key_columns).intersection(map(column_name, row)))
    # Past a full row, a cell that says "key" is data, unless a blank cell or a narrower row marked what came before as a title.
    return next(
        (at for at in named if at <= first or all(filled[earlier] < filled[at] for earlier in range(at))), first
    )
