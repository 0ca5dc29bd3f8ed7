"""Find the delimiter and the header of CSV and TSV, as people save them."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from shardmr.common.errors import TableError
from shardmr.formats import codecs
from shardmr.sources.table_formats.table_file import Dialect, column_name, repeated

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20
_WORD = re.compile(r"[a-z_][a-z\d_.]*")
_FILE = re.compile(r"(?i).+\.(jpe?g|png|webp|tiff?|bmp|gif|wav|flac|mp3|ogg|opus|mp4|avi|mkv|npy|txt|pdf)")


class Record(NamedTuple):
    line: int
    raw: str
    cells: list[str]
    error: str = ""


class Header(NamedTuple):
    delimiter: str
    record: Record
    """Its line is 0 if the file has no header."""
    below: list[Record]
    """The rows that follow it in the first lines."""


def records(lines: Iterator[str], number: int, **options: Any) -> Iterator[Record]:
    """The rows that are not blank. Broken quotes cost only the line that they start on."""
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line if taken else line.lstrip("\ufeff"))
            yield taken[-1]

    while True:
        try:
            for cells in csv.reader(feed(), strict=True, **options):
                if "".join(cells).strip() not in ("", "\x1a"):
                    yield Record(number, "".join(taken), cells)
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            yield Record(number, taken[0], [], str(error))
            again.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()


def find_header(head: list[str], own: str, dialect: Dialect, label: str) -> Header:
    """The header among a file's first lines. `own` is the delimiter that its extension stands for."""
    given, skipped = dialect.delimiter, (dialect.header_line or 1) - 1
    if hint := re.fullmatch(r'\ufeff?"?sep=(.)"?[,;\t]*\r?\n?', head[0]):  # as Excel writes it
        given, skipped = given or hint[1], max(skipped, 1)
    candidates = given or own + _DELIMITERS.replace(own, "")
    known = {*dialect.key_columns, *dialect.required}
    quoting = csv.QUOTE_NONE if dialect.quoting is False else csv.QUOTE_MINIMAL
    found = []
    for delimiter in candidates:
        options = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": delimiter not in "\t "}
        rows = [
            row._replace(cells=row.raw.rstrip("\r\n").split(delimiter)) if row.error else row
            for row in records(iter(head[skipped:]), skipped + 1, **options)
        ]
        at = 0
        if rows and not (dialect.header_line or dialect.names):
            at = _below_title(rows, delimiter, delimiter == candidates[0], known)
        width = len(rows[at].cells) if rows else 0
        fits = width == len(dialect.names) if dialect.names else width > 1 and _usual_width(rows[at:]) > 1
        found.append(((fits, fits and _names_one_of(rows[at], known), -at if fits else 0), delimiter, rows, at))
    _, delimiter, rows, at = max(found, key=lambda each: each[0])
    if dialect.names and not dialect.header_line:
        return Header(delimiter, Record(0, "", list(dialect.names)), rows)
    if not rows:
        raise TableError(f"{label} has no header row. Its first row must name the columns.")
    header = Header(delimiter, rows[at], rows[at + 1 :])
    if problem := not dialect.names and repeated(list(filter(None, map(column_name, header.record.cells)))):
        raise TableError(f"{label}, line {header.record.line}: {problem} If that line is data, pass names=.")
    if not (dialect.header_line or _names_one_of(header.record, known)):
        _check_is_header(header, label)
        if at and rows[at - 1].line == rows[at].line - 1:
            logging.getLogger("shardmr").warning(
                "%s: taking line %d for the header, and what is above it for a title. header_line= settles it.",
                label, header.record.line,
            )  # fmt: skip
    return header


def _usual_width(rows: list[Record]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _names_one_of(row: Record, known: set[str]) -> bool:
    """Whether a row names a column that the user expects, or one such as the @jpg of a plan for `shardmr create`."""
    names = map(column_name, row.cells)
    return any(name in known or (name.startswith("@") and codecs.is_image(name[1:])) for name in names)


def _below_title(rows: list[Record], delimiter: str, is_own: bool, known: set[str]) -> int:
    """Which row is the header: one that names a known column, or else the first that is as full as the table."""
    width = _usual_width(rows)
    filled = [sum(bool(cell.strip()) for cell in row.cells) for row in rows[:_TITLE_ROWS]]
    usual = min(2, max(filled))
    if width == len(rows[0].cells) == 2 and not rows[0].cells[0] and rows[0].line == 1:  # as pandas heads its index
        usual = 1
    full = next((at for at, count in enumerate(filled) if len(rows[at].cells) >= width and count >= usual), 0)
    for at, count in enumerate(filled):
        # Past a full row, a cell that says "key" is data, unless all that came before has fewer cells.
        is_plan = at < 3 and _names_one_of(rows[at], set())
        if is_plan or (_names_one_of(rows[at], known) and (at <= full or max(filled[:at]) < count)):
            return at
    if len(rows) > full + 2 and _heads_groups(*(row.cells for row in rows[full : full + 3])):
        return full + 1
    if not full or len(rows[0].cells) > 1:
        return full
    # One cell above wider rows is a title, or else the name of the only column, whose text holds the delimiter.
    names = [cell.strip().lower() for cell in rows[full].cells]
    if _WORD.fullmatch(rows[0].cells[0]) and rows[1].line == rows[0].line + 1:
        is_tight = f"{delimiter} " not in rows[full].raw
        return full if is_own and is_tight and all(map(_WORD.fullmatch, names)) else 0
    is_even = all(len(row.cells) == width for row in rows[full:]) and f"{delimiter} " not in rows[full].raw
    return full if is_own or is_even or any(map(codecs.codec_of, filter(str.isalpha, names))) else 0


def _heads_groups(row: list[str], names: list[str], values: list[str]) -> bool:
    """Whether a row with gaps, as merged cells leave, lies above the columns' own names and their numbers."""
    are_names = all(_WORD.fullmatch(column_name(name)) for name in names)
    return are_names and "" in row[1 : len(names)] and any(_shape(cell) == "0" for cell in values)


def _shape(cell: str) -> str | None:
    """What marks a cell as data: a file's extension, or where it has digits."""
    if found := _FILE.fullmatch(cell):
        return found[1].lower()
    shape = re.sub(r"-?\d+([.,]\d+)?", "0", cell)
    return shape if "0" in shape else None


def _check_is_header(header: Header, label: str) -> None:
    names = list(map(column_name, header.record.cells))
    if any(codecs.codec_of(name) for name in names if name.isalpha()):
        return
    below: Sequence[str] = header.below[0].cells if header.below else ()
    numbers = [int(name) for name in names if name.isdecimal()]
    # Columns may be headed by years, or be numbered.
    are_labels = all(1900 <= n < 2100 for n in numbers) or numbers[:2] in ([0, 1], [1, 2])
    alike = [
        name
        for name, cell in zip(names, map(column_name, below), strict=False)
        if _shape(name) and _shape(name) == _shape(cell) and not (are_labels and name.isdecimal())
    ]
    data = [name for name in names if "://" in name] or alike
    if data or all(re.fullmatch(r"[-+\d.,]*", name) for name in names):
        raise TableError(
            f"{label} has no header row: line {header.record.line} holds data, such as {(data or names)[-1]!r:.80}. Name "
            f'the columns, as in names=["txt", "url"], or pass header_line={header.record.line} if it is the header.'
            + " If line 1 is, quote the cells that hold the delimiter, since the rows are wider."
            * (header.record.line > 1)
        )
    body = [row.cells for row in islice(header.below, 100) if row.cells != header.record.cells]
    columns = [list(map(column_name, column)) for column in zip(*body, strict=False)]
    pairs = list(zip(names, columns, strict=False))
    if any(not _shape(name) and all(map(_shape, filter(None, column))) and any(column) for name, column in pairs):
        return  # a word above numbers or file names
    if like_data := next((name for name, column in pairs if name and (name in column or len(name.split()) > 3)), None):
        raise TableError(
            f"{label}, line {header.record.line} could be the header or a sample, since it has {like_data!r:.80}. If it is "
            f'the header, pass header_line={header.record.line}; if not, name the columns, as in names=["txt", "url"].'
        )
