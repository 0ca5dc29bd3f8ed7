"""The rows of CSV, TSV, JSON Lines and Parquet files as samples."""

import codecs
import io
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from shardmr.errors import MissingError, TableError, needs_extra
from shardmr.formats import compression
from shardmr.formats.codecs.registry import writable
from shardmr.formats.names import numbered_key
from shardmr.ops.fingerprint import digest
from shardmr.sources import csv_dialect
from shardmr.sources.base import Part, Samples, Source, numbered_name
from shardmr.sources.csv_dialect import column_name
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", ".pq")
_KEY_COLUMNS = ("__key__", "key")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
}  # fmt: skip


def is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").removesuffix(".zst").endswith(SUFFIXES)


@dataclass(frozen=True)
class Dialect:
    """What the user said about a table, in place of what would be worked out."""

    key: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header_line: int | None = None


class TablePart(Part):
    def __init__(self, file: StoredShard, number: int, dialect: Dialect, is_one_of_many: bool) -> None:
        self.name, self.label, self.location = numbered_name(number), file.location.label, file.location
        self.is_repeatable = not file.is_once or file.location.url.startswith("pipe:")
        self.is_portable = self.is_repeatable and file.location.protocol != "memory"
        self._file, self._dialect = file, dialect
        self._prefix = f"{number:05d}_" if is_one_of_many else ""

    def nbytes(self) -> int:
        return self._file.stat.size or 0

    def origin(self, folder: Location) -> Origin:
        version = None if self._file.is_once else digest((self._file.stat[:2], self._dialect))
        return Origin(self._file.location.relative_to(folder), version)

    def samples(self, context: ReadContext) -> Samples:
        wanted = (column_name(self._dialect.key),) if self._dialect.key else _KEY_COLUMNS
        column = None
        with closing(self._rows(context, wanted)) as rows:
            for number, (where, row) in enumerate(rows):
                if number == 0:
                    column = next((name for name in wanted if name in row), None)
                    if self._dialect.key and not column:
                        raise TableError(
                            f'{self.label} has no column "{wanted[0]}"; it has {", ".join(row)}. Check key=.'
                        )
                key = str(row.pop(column, "")).strip() if column else self._prefix + numbered_key(number)
                if not key:
                    raise TableError(f'{self.label}, {where}: the column "{column}" is empty. Give every row its key.')
                yield {"__key__": key, "__url__": self.label, **row}

    def _rows(
        self, context: ReadContext, key_columns: Sequence[str]
    ) -> Generator[tuple[str, dict[str, Any]], None, None]:
        with self._file.chunks(context) as stored:
            kind, rest = compression.sniff(stored)
            _, chunks = compression.sniff(compression.decompress(rest, kind, self.label))
            start = next(chunks)
            if start.startswith(b"PAR1") and (b"\0" in start or b"\x15" in start):
                yield from self._parquet(None if self._file.location.is_local and not kind else chain([start], chunks))
                return
            if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
                raise TableError(f"{self.label} is a spreadsheet or a zip archive. Save it as CSV.")
            lines = self._lines(chain([start], chunks), self._dialect.encoding or encoding_of(start))
            head = [next(lines, "")]
            while head[-1] and not head[-1].strip():
                head.append(next(lines, ""))
            if not head[-1]:
                raise TableError(f"{self.label} is empty. Fetch or save it again.")
            name = self._file.location.name.lower()
            looks_like_json = head[-1].lstrip().replace(" ", "").startswith(('{"', "[{", "[\n", "[\r"))
            if ".json" in name or ".ndjson" in name or (looks_like_json and ".csv" not in name and ".tsv" not in name):
                yield from self._json(chain(head, lines), is_array=head[-1].lstrip().startswith("["))
                return
            delimiter, header_line = self._dialect.delimiter, self._dialect.header_line
            prefers = "\t" if ".tsv" in name or ".tab" in name else ","
            yield from csv_dialect.rows(chain(head, lines), self.label, key_columns, delimiter, prefers, header_line)

    def _lines(self, chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
        pending, count = "", 0
        try:
            for text in codecs.iterdecode(chunks, encoding):
                *lines, pending = io.StringIO(pending + text, newline="").readlines()
                for line in lines:
                    count += 1
                    yield line.lstrip("\ufeff")
        except UnicodeError as error:
            at = getattr(error, "start", 0)
            data = getattr(error, "object", b"")
            raise TableError(
                f"{self.label} is not {encoding.removesuffix('-sig')} text near line {count + data[:at].count(10) + 1:,}: "
                f'{bytes(data[max(at - 20, 0) : at + 20])!r}. Save it as UTF-8, or name its encoding, as in encoding="cp1252".'
            ) from None
        except LookupError:
            raise TableError(f"There is no encoding {encoding!r} to read {self.label} with. Check the name.") from None
        if pending.strip("\ufeff\x1a"):
            yield pending.lstrip("\ufeff")

    def _json(self, lines: Iterable[str], is_array: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        number = 1
        try:
            if is_array:
                for number, value in enumerate(json.loads("".join(lines)), 1):
                    yield f"item {number:,}", self._record(value, f"item {number:,}")
                return
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield f"line {number:,}", self._record(json.loads(line), f"line {number:,}")
        except json.JSONDecodeError as error:
            raise TableError(
                f"{self.label}, line {error.lineno if is_array else number:,}: this is not JSON ({error.msg}, at column "
                f"{error.colno}). JSON Lines has one whole object a line."
            ) from None

    def _parquet(self, chunks: Iterable[bytes] | None) -> Iterator[tuple[str, dict[str, Any]]]:
        try:
            import pyarrow as pa
            import pyarrow.parquet as pq
        except ImportError:
            raise needs_extra("parquet", f"Reading {self.label}") from None
        try:
            with pq.ParquetFile(self._file.location.url if chunks is None else io.BytesIO(b"".join(chunks))) as file:
                rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield f"row {number:,}", self._record(row, f"row {number:,}")
        except (pa.ArrowException, OSError) as error:
            raise TableError(f"{self.label} is a damaged Parquet file: {error}. Fetch it again.") from None

    def _record(self, value: Any, where: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise TableError(f"{self.label}, {where}: a row must be an object with named values, not {value!r:.60}.")
        names = csv_dialect.unique(list(map(column_name, value)), f"{self.label}, {where}")
        return {name: writable(cell) for name, cell in zip(names, value.values(), strict=True) if cell is not None}


def encoding_of(start: bytes) -> str:
    marked = next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
    even, odd = start[:200:2].count(0), start[1:200:2].count(0)
    return marked or (
        "utf-8" if max(even, odd) <= len(start[:200]) // 8 else "utf-16-le" if odd > even else "utf-16-be"
    )


@dataclass(frozen=True)
class Tables(Source):
    items: tuple[tuple[Location, bool], ...]
    dialect: Dialect

    def __str__(self) -> str:
        return f"from_table({self.items[0][0]}{f' and {len(self.items) - 1:,} more' if self.items[1:] else ''})"

    def home(self) -> Location:
        return self.items[0][0]

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        files = []
        for location, is_glob in self.items:
            found = location.glob() if is_glob else [location]
            if not is_glob and location.stat().is_folder:
                found = [
                    location / name for name in sorted(location.entries()) if is_table(name) and name[0] not in "._"
                ]
                found = [file for file in found if not file.name.endswith(".json")] or found  # those are side files
            if not found:
                raise MissingError(f"{location} names no table. Check it, and the working directory.")
            files += [StoredShard(file, file.stat()) for file in found]
        return [TablePart(file, number, self.dialect, len(files) > 1) for number, file in enumerate(files)]
