"""The rows of CSV, TSV, JSON Lines and Parquet files as samples."""

import copy
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from shardmr.common.errors import ShardmrError, TableError, UsageError, with_cause
from shardmr.common.threads import Concurrency, bounded_map, map_io
from shardmr.formats.compression import shard_suffix
from shardmr.formats.names import numbered_key, raw
from shardmr.formats.table_values import in_json
from shardmr.ops.fingerprint import digest
from shardmr.sources.base import Part, Samples, Source, numbered_name
from shardmr.sources.segments import Segments
from shardmr.sources.shards import Shards
from shardmr.sources.table_fields import fields_of, versions_of_files
from shardmr.sources.table_folders import find_tables, is_parquet, is_table
from shardmr.sources.table_formats.choice import reader_for
from shardmr.sources.table_formats.table_file import Dialect, Reader, Row, Span, TableFile
from shardmr.sources.tokens import Tokens
from shardmr.storage.backends.base import Stat
from shardmr.storage.catalog import Catalog, OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

_EMPTY_BYTES = 512


def check_not_a_table(output: Location, suffix: str = ".tar") -> None:
    """Refuse an output whose name promises a table, when it would be another format."""
    if suffix != ".tar" and shard_suffix(output.name):
        raise UsageError(f"{output} is named as a shard, but would be none. End the name in {suffix}, or use write.")
    if is_table(output.name) and not output.is_stream and suffix.lower() not in output.name[-len(suffix) - 4 :].lower():
        raise UsageError(
            f"{output} is named as a table, but would be written as {suffix}. Name a folder, ending in /, or use "
            f"{suffix}. write_table writes .parquet and .jsonl, and `shardmr tsv` prints CSV and TSV."
        )


class _Plan(NamedTuple):
    """How to read one span, as was worked out from its whole file."""

    reader: Reader
    key_column: str | None
    span: Span
    nbytes: int


def _key_column(row: Row, dialect: Dialect) -> str | None:
    """The file's first sound row says whether it has keys."""
    named = (name for name in dialect.key_columns if dialect.key or (row.cells or {}).get(name) is not None)
    return next(named, None)


def _is_sound(row: Row) -> bool:
    return row.cells is not None and not row.problem


def _key_column_of(file: TableFile, reader: Reader, dialect: Dialect) -> str | None:
    column = _key_column(Row(0, None), dialect)
    if not column and (reader.columns is None or set(dialect.key_columns) & set(reader.columns)):
        with closing(reader.rows(file, Span())) as rows:
            column = _key_column(next(filter(_is_sound, rows), Row(0, None)), dialect)
    return column


@lru_cache(maxsize=4096)
def _plans(location: Location, stat: Stat, dialect: Dialect, size: int) -> Sequence[_Plan | None]:
    """The spans of a file. Text is read through for them, once in a process."""
    with closing(TableFile(StoredShard(location, stat), dialect.encoding, ReadContext())) as file:
        reader = reader_for(file, dialect)
        spans = reader.spans(file, size)
        if len(spans) < 2:
            return [None]
        column = _key_column_of(file, reader, dialect)
    total = spans[-1].first + (spans[-1].rows or 0)
    return [_Plan(reader, column, span, max((stat.size or 0) * (span.rows or 0) // total, 1)) for span in spans]


class TablePart(Part):
    """A file, or with a `plan` one span of it. If there are several files, keys start with the `file_number`."""

    def __init__(
        self,
        file: StoredShard,
        number: int,
        dialect: Dialect,
        file_number: int | None = None,
        partition: Mapping[str, Any] | None = None,
        plan: _Plan | None = None,
    ) -> None:
        self.name, self.label, self.location = numbered_name(number), file.location.label, file.location
        self.is_repeatable = not file.is_once or file.location.url.startswith("pipe:")
        self.is_portable = self.is_repeatable and file.location.protocol != "memory"
        self.program = "command" if file.lacks_version and not file.is_once else None
        self.names_files = bool(dialect.files) and not file.is_once
        self.file, self._dialect, self._partition, self._plan = file, dialect, partition, plan
        self.file_number, self._prefix = file_number, "" if file_number is None else f"{file_number:05d}_"

    def renumbered(self, number: int, file_number: int | None) -> "TablePart":
        return TablePart(self.file, number, self._dialect, file_number, self._partition, self._plan)

    def reading(self, file: StoredShard) -> "TablePart":
        """The same table, through another handle on its file."""
        part = copy.copy(self)
        part.file = file
        return part

    def is_empty(self) -> bool:
        return _is_empty(self.file)

    def planned(self) -> "TablePart":
        """The whole file, with its format worked out once, for `rows_from`."""
        with closing(TableFile(self.file, self._dialect.encoding, ReadContext())) as file:
            file.tracked = Span()
            reader, part = reader_for(file, self._dialect), copy.copy(self)
            span = Span(end=self.file.stat.size if reader.unit == "line" and file.can_enter else None)
            part._plan = _Plan(reader, _key_column_of(file, reader, self._dialect), span, 0)
        return part

    @property
    def row_groups(self) -> Sequence[int] | None:
        return self._plan.reader.groups if self._plan else None

    def rows_from(self, first: int, count: int | None, place: Sequence[int] | None) -> Generator[Any, None, None]:
        """Each sample from row `first` on, with what is wrong with it, and the `place` of the next: its line and its byte."""
        assert self._plan
        line, start = place if place and place[0] else (1, 0)
        part = copy.copy(self)
        part._plan = self._plan._replace(span=Span(first, count, line, start, self._plan.span.end))
        return part._made(ReadContext(), is_frugal=True)

    def nbytes(self) -> int:
        return self._plan.nbytes if self._plan else self.file.stat.size or 0

    def origin(self, folder: Location) -> Origin:
        version = None if self.file.is_once else digest((self.file.stat[:2], self._dialect))
        if self._plan:
            version = f"{version}:{self._prefix}{self._plan.span.first}:{self._plan.span.rows}"
        if version and self._dialect.optional and "offset" in chain(*islice(self.named_columns(), 2)):
            version += ":segments"  # a job that stored whole recordings for these rows is not reused
        return Origin(self.file.location.relative_to(folder), version)

    def lacks_keys(self) -> bool:
        with closing(TableFile(self.file, self._dialect.encoding, ReadContext())) as file:
            reader = self._plan.reader if self._plan else reader_for(file, self._dialect)
            with closing(self._rows(file, reader)) as rows:
                return next((column is None for _, row, column in rows if _is_sound(row)), False)

    def file_versions(self) -> Sequence[int]:
        with closing(TableFile(self.file, self._dialect.encoding, ReadContext())) as file:
            reader = self._plan.reader if self._plan else reader_for(file, self._dialect)
            rows = (row for _, row, _ in self._rows(file, reader))
            return versions_of_files(rows, self._dialect, self.file.location)

    def samples(self, context: ReadContext) -> Samples:
        with closing(self._made(context)) as made:
            for sample, error in made:
                if error:
                    context.reject(sample, error)
                else:
                    yield sample

    def _made(self, context: ReadContext, is_frugal: bool = False) -> Generator[Any, None, None]:
        location = self.file.location
        with closing(TableFile(self.file, self._dialect.encoding, context)) as file, closing(Segments()) as cutter:
            reader = self._plan.reader if self._plan else reader_for(file, self._dialect)
            file.tracked = self._plan.span if self._plan and is_frugal else None

            dialect, label, prefix = self._dialect, self.label, self._prefix

            def make(found: tuple[int, Row, str | None]) -> tuple[dict[str, Any], ShardmrError | None]:
                number, row, column = found
                return sample_of_row(
                    prefix + numbered_key(number), row, column, dialect, reader, location, label, cutter
                )

            rows = self._rows(file, reader)
            if is_frugal:
                yield from ((*make(found), file.place) for found in rows)
            elif dialect.files and not (location.is_local or location.is_stream):
                threads = io_threads(location)
                yield from bounded_map(make, rows, Concurrency(threads, 2 * threads), check=context.check)
            else:
                yield from map(make, rows)

    def _rows(self, file: TableFile, reader: Reader) -> Generator[tuple[int, Row, str | None], None, None]:
        """Each row with its number and its key's column."""
        plan, dialect, partition = self._plan, self._dialect, self._partition or {}
        span, column, is_decided = (plan.span, plan.key_column, True) if plan else (Span(), None, False)
        unseen = set(dialect.required) - partition.keys()
        if reader.columns is not None:
            check_columns(self.label, unseen, reader.columns)
            unseen = set()
        if plan:
            file.check_unchanged()
        seen: dict[str, Any] = {}
        with closing(reader.rows(file, span)) as rows:
            for number, row in enumerate(islice(rows, span.rows), span.first):
                if row.cells is not None and (partition or unseen or not is_decided):
                    row.cells.update({name: value for name, value in partition.items() if name not in row.cells})
                    if not is_decided and _is_sound(row):
                        column, is_decided = _key_column(row, dialect), True
                    if unseen:
                        unseen -= row.cells.keys()
                        seen |= dict.fromkeys(row.cells if len(seen) < 100 else ())
                yield number, row, column
                if plan:
                    file.context.consumed += plan.nbytes // (span.rows or 1)
            if reader.counts_skipped:
                next(rows, None)  # to count a repeated header that lies between two spans
        if plan:
            file.check_unchanged()
        if seen and not (plan or self._prefix):  # otherwise `Tables` has looked through all of the table
            check_columns(self.label, unseen, seen)

    def named_columns(self) -> Iterator[Iterable[str]]:
        """The columns of the file, or if only its rows can tell, those of each row in turn."""
        with closing(TableFile(self.file, self._dialect.encoding, ReadContext())) as file:
            reader = self._plan.reader if self._plan else reader_for(file, self._dialect)
            yield [*(self._partition or ()), *(reader.columns or ())]
            if reader.columns is None:
                yield from (row.cells or () for row in reader.rows(file, Span()))


def _key(values: Mapping[str, Any], column: str) -> str:
    if column not in values:
        raise TableError(f'the row has no column "{column}"; it has {", ".join(values)}. Check key=.')
    value = "" if values[column] is None else values[column]
    try:
        if isinstance(value, list | dict):
            raise TypeError
        value = value if isinstance(value, str | bytes | int | float) else in_json(value)
        key = (value.decode() if isinstance(value, bytes) else f"{value}").strip()
    except (TypeError, UnicodeError):
        raise TableError(
            f'the column "{column}" holds {value!r:.60}, which makes no key. Pass another as key=.'
        ) from None
    if not key:
        raise TableError(f'the column "{column}" is empty. Give every row its key.')
    return key


@dataclass(frozen=True)
class Tables(Source):
    items: tuple[tuple[Location, bool], ...]
    dialect: Dialect
    recursive: bool = False
    per_shard: int | None = None

    def __str__(self) -> str:
        return f"from_table({self.items[0][0]}{f' and {len(self.items) - 1:,} more' if self.items[1:] else ''})"

    def home(self) -> Location:
        return self.items[0][0]

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        found = find_tables(self.items, self.recursive, bool(self.dialect.files))
        files = [file for file, _ in found]
        are_empty = map_io(_is_empty, files, io_threads(files[0].location))
        kept = [
            None if is_empty and not all(are_empty) else file for file, is_empty in zip(files, are_empty, strict=True)
        ]
        plans = map_io(lambda file: self._split(file) if file else [], kept, 4 if self.per_shard else 1)
        return self._parts(found, plans)

    def unread_parts(self) -> Sequence[Part]:
        found = find_tables(self.items, self.recursive, bool(self.dialect.files), lazily=True)
        if found[0][0].stat == Stat() and not found[0][0].is_once:
            found[0][0].stat = found[0][0].location.stat()
        return self._parts(found, [[None]] * len(found), least=0)

    def _parts(
        self, found: Sequence[tuple[StoredShard, Any]], plans: Sequence[Sequence[_Plan | None]], least: int = 1
    ) -> list[TablePart]:
        """Columns are looked for at once if there are more than `least` parts. A single one looks as it is read."""
        parts: list[TablePart] = []
        named = [location.url for location, is_glob in self.items if not is_glob and self.dialect.files]
        dialect = replace(
            self.dialect, roots=(*self.dialect.roots, *{*named} - {file.location.url for file, _ in found})
        )
        for number, (file, partition) in enumerate(found):
            for plan in plans[number]:
                parts.append(TablePart(file, len(parts), dialect, number if found[1:] else None, partition, plan))
        if len(parts) > least and self.dialect.required and not any(file.is_once for file, _ in found):
            self._check_columns({part.file_number: part for part in parts}.values())
        return parts

    def _check_columns(self, files: Iterable[TablePart]) -> None:
        """Some row must have each column that the options name. Mostly the first has."""
        wanted, seen = set(self.dialect.required), dict[str, None]()
        for names in chain.from_iterable(file.named_columns() for file in files):
            seen |= dict.fromkeys(names)
            if wanted <= seen.keys():
                return
        check_columns(str(self.items[0][0]), wanted, seen)

    def _split(self, file: StoredShard) -> Sequence[_Plan | None]:
        if self.per_shard is None:
            return [None]
        if file.is_once:
            raise UsageError(
                f"{file.location} can be read only once, so samples_per_shard= cannot split it. Save it as a file, or "
                "use reshard."
            )
        return (_plans if file.stat.version else _plans.__wrapped__)(
            file.location, file.stat, self.dialect, self.per_shard
        )


def _is_empty(stored: StoredShard) -> bool:
    """Whether it is text without rows, as a writer leaves a part that got none."""
    if (
        stored.is_once
        or stored.stat.size is None
        or stored.stat.size > _EMPTY_BYTES
        or is_parquet(stored.location.name)
    ):
        return False
    with closing(TableFile(stored, None, ReadContext())) as file:
        return not file.first_text(may_be_empty=True)


def stored_source(catalog: Catalog) -> Source:
    """The files as tables or tokens if they are named so, or are a folder of nothing else. Otherwise they are shards."""
    first, is_glob = catalog.items[0] if catalog.items else (None, True)
    names = [first.name] if first else []
    if first and not is_glob and "." not in first.name and first.can_list:
        names = [name for name in first.entries() if name[0] not in "._"]
    if names and all(name.endswith((".bin", ".idx")) for name in names):
        return Tokens(catalog.items)
    return Tables(catalog.items, Dialect()) if names and all(map(is_table, names)) else Shards(catalog)


def sample_of_row(
    key: str,
    row: Row,
    column: str | None,
    dialect: Dialect,
    reader: Reader,
    table: Location,
    label: str,
    cutter: Segments,
) -> tuple[dict[str, Any], ShardmrError | None]:
    """A row's sample, or the row as it was with what is wrong with it. It has `key` unless a `column` gives one."""
    sample = {"__key__": key, "__url__": label}
    try:
        if row.cells is None or row.problem:
            raise TableError(row.problem)
        values = dict(row.cells)
        if column:
            sample["__key__"] = _key(values, column)
            if column not in dict(dialect.files).values():
                del values[column]
            values.pop("__key__", None)
        return sample | fields_of(values, dialect, reader.binary, table, cutter), None
    except TableError as error:
        found = {"line.txt": raw(row.raw)} if row.raw else {"row": row.cells}
        return sample | found, with_cause(TableError(f"{label}, {reader.unit} {row.line:,}: {error}"), error._cause)


def check_columns(label: str, wanted: set[str], present: Iterable[str]) -> None:
    if missing := wanted.difference(present):
        raise TableError(
            f'{label} has no column "{min(missing)}"; it has {", ".join(present)}. Check key=, columns= and files=.'
        )
