"""The rows of CSV and TSV. Every cell is text, and one way of quoting holds for the whole file."""

import csv
import math
import re
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from shardmr.common.errors import TableError
from shardmr.common.settings import limits
from shardmr.formats import printed
from shardmr.sources.table_formats.csv_dialect import Record, find_header, records
from shardmr.sources.table_formats.table_file import Dialect, Reader, Row, Span, TableFile, column_name

_LINES_LOOKED_AT = 500
_TOTAL = re.compile(r"(?i)\s*((grand |sub ?)?totals?|sum|summe|gesamt)\s*:?\s*")
_TOTALS = (
    "this last row adds up the others. If it holds totals, remove it; if it is a sample, pass the columns as names=, "
    "with header_line={header_line}."
)


class Delimited(Reader):
    name, suffixes = "CSV", (".csv", ".tsv", ".tab")
    options = "names", "quoting", "delimiter", "header_line", "encoding"
    counts_skipped = True

    @classmethod
    def reads(cls, file: TableFile, suffix: str) -> bool:
        return True

    @classmethod
    def open(cls, file: TableFile, dialect: Dialect, suffix: str) -> Reader:
        return cls(file, dialect, "\t" if suffix in (".tsv", ".tab") else ",", suffix == ".csv")

    def __init__(self, file: TableFile, dialect: Dialect, own: str, is_named_csv: bool) -> None:
        _allow_long_cells()
        with file.lines() as lines:
            head = list(islice(lines, _LINES_LOOKED_AT + (dialect.header_line or 0)))
        self._delimiter, header, below = find_header(head, own, dialect, file.label)
        self._header, self._is_named_csv = header, is_named_csv and self._delimiter == "\t"
        self._names = list(dialect.names or map(column_name, header.cells))
        self.columns = [name or f"column{at}" for at, name in enumerate(self._names, 1)]
        self._guesses = not dialect.names
        is_tab = self._delimiter == "\t"
        # `shardmr tsv` starts with this column. It ends its TSV's lines with LF, and its CSV's with CRLF.
        is_ours = header.raw.startswith("__key__") and header.raw.endswith("\r\n") != is_tab
        self._is_printed = dialect.quoting == "shardmr" or (is_ours and dialect.quoting is None)
        is_open = dialect.quoting is None and self._delimiter not in ",; "
        self._is_quoted = None if is_open else dialect.quoting is True if is_tab else dialect.quoting is not False
        """None until a row makes it matter. Files with tabs or bars are often written without quoting."""
        self._is_spaced = (
            self._delimiter not in "\t "
            and all(  # written as "a, b, c"
                row.raw.partition(self._delimiter)[2][:1] in (" ", '"', "\r", "\n", "", self._delimiter)
                for row in below
            )
        )
        self._is_spaced &= f"{self._delimiter} " in (header.raw or "".join(row.raw for row in below[:1]))
        self._first_line = header.line + len(re.findall(r"\r\n?|\n", header.raw.rstrip("\r\n"))) + 1
        if not header.line and below:
            self._first_line = below[0].line
        self._totals_line = 0

    def rows(self, file: TableFile, span: Span) -> Generator[Row, None, None]:
        _allow_long_cells()
        names, columns, width = self._names, self.columns or (), len(self._names)
        for record in self._records(file, span):
            line, raw, cells, error = record
            if error:
                problem = f"its quotes do not pair up ({error}). Double a quote within a cell, or pass quoting=False."
                yield Row(line, None, problem, raw)
            elif self._is_header_again(record):
                file.context.skipped += 1
            elif problem := file.not_text(raw, line) or (self._misfit(cells) if len(cells) != width else ""):
                yield Row(line, None, problem, raw)
            elif self._guesses and self._is_totals(file, record):
                yield Row(line, None, _TOTALS.format(header_line=self._header.line), raw)
            else:
                values: list[Any] = cells
                if self._is_printed:
                    values = list(map(printed.from_tsv if self._delimiter == "\t" else printed.from_csv, cells))
                named = zip(names, columns, values, strict=False)
                yield Row(line, {column: value for name, column, value in named if name or value}, "", raw)

    def _records(self, file: TableFile, span: Span) -> Iterator[Record]:
        with file.lines(span) as lines:
            number = max(span.line, self._first_line)
            lines = islice(lines, number - span.line, None)
            while self._is_quoted is None and (line := next(lines, None)) is not None:
                if '"' in line or (self._is_printed and "\\" in line):
                    self._settle_quoting(file)
                    lines = chain([line], lines)
                    break
                if line.replace(self._delimiter, "").strip().strip("\ufeff\x1a"):
                    cells = line.lstrip("\ufeff").rstrip("\r\n").split(self._delimiter)
                    yield Record(number, line, [cell.lstrip(" ") for cell in cells] if self._is_spaced else cells)
                number += 1
            yield from self._parsed(lines, number, bool(self._is_quoted))

    def _parsed(self, lines: Iterator[str], number: int, is_quoted: bool) -> Iterator[Record]:
        quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        return records(lines, number, delimiter=self._delimiter, quoting=quoting, skipinitialspace=self._is_spaced)

    def _whole(self, file: TableFile, is_quoted: bool) -> Iterator[Record]:
        with file.lines() as lines:
            yield from self._parsed(islice(lines, self._first_line - 1, None), self._first_line, is_quoted)

    def _settle_quoting(self, file: TableFile) -> None:
        """Read the whole file both ways. A caption may start with a quote."""
        bad_plain = bad_quoted = merged = 0
        has_bare, has_doubled = False, self._header.raw.startswith('"')
        for record in self._whole(file, False):
            bad_plain += bool(self._misfit(record.cells))
            self._is_printed = self._is_printed and printed.may_be_tsv(record.raw)
        for record in self._whole(file, True):
            bad_quoted += bool(record.error or self._misfit(record.cells))
            if '"' in record.raw:
                merged = merged or (record.line if re.search(r"[\r\n]", record.raw.rstrip("\r\n")) else 0)
                for cell in (cell for cell in record.cells if '"' in cell):
                    is_doubled = '"{}"'.format(cell.replace('"', '""')) in record.raw
                    has_bare, has_doubled = has_bare or not is_doubled, has_doubled or is_doubled
        if bad_plain or bad_quoted:
            is_quoted = bad_quoted < bad_plain
        elif self._is_printed and not has_doubled:
            is_quoted = False
        elif merged and not (has_bare or has_doubled or self._is_named_csv):
            raise TableError(
                f"{file.label}, line {merged:,}: a quote here either opens a cell of several lines, or is only text. "
                "Pass quoting=True for the first, or quoting=False for the second."
            )
        else:
            is_quoted = not has_bare
        self._is_quoted, self._is_printed = is_quoted, self._is_printed and not is_quoted

    def _misfit(self, cells: list[str]) -> str:
        width = len(self._names)
        if not ("".join(cells[width:]).strip() or any(self._names[len(cells) :])):
            return ""
        header = f"the header on line {self._header.line}" if self._guesses else "names="
        return (
            f"the row has {len(cells)} cells, and {header} has {width}, split at {self._delimiter!r}. Quote cells that "
            "hold the delimiter, remove lines that are not data, or pass delimiter=, quoting= or header_line=."
        )

    def _is_header_again(self, record: Record) -> bool:
        """As where two files were joined. In a table of one column, that is as likely a value."""
        is_same = record.cells == self._header.cells or record.raw.rstrip("\r\n") == self._header.raw.rstrip("\r\n")
        return is_same and len(self._names) > 1

    def _is_totals(self, file: TableFile, record: Record) -> bool:
        """Whether a row is the last, has the sum of a column, and beside its numbers only a word such as "Total"."""
        if record.cells[0].strip() and not _TOTAL.fullmatch(record.cells[0]):
            return False
        if not all(_TOTAL.fullmatch(cell) or _number(cell) is not None for cell in record.cells if cell.strip()):
            return False
        self._totals_line = self._totals_line or self._find_totals(file)
        return record.line == self._totals_line

    def _find_totals(self, file: TableFile) -> int:
        """The last row's line if it adds up the others, and otherwise -1."""
        sums, last, count = [0.0] * len(self._names), Record(-1, "", []), 0
        for record in self._whole(file, bool(self._is_quoted)):
            for at, cell in enumerate(last.cells[: len(sums)]):
                sums[at] += _number(cell) or 0
            last, count = record, count + 1
        stated = [(n, total) for n, total in zip(map(_number, last.cells), sums, strict=False) if n is not None]
        adds_up = count > 2 and any(n and math.isclose(n, total, abs_tol=0.005) for n, total in stated)
        return last.line if adds_up else -1


def _number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", "" if "." in cell else "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.decompressed_bytes, 2**31 - 1)))
