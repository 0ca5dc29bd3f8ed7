"""The rows of a Parquet file, a few at a time, from any store."""

import io
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardmr.common.errors import TableError, needs_extra
from shardmr.formats import arrow_columns
from shardmr.formats.table_values import Timestamp
from shardmr.sources.table_formats.table_file import Dialect, Reader, Row, Span, TableFile, column_name, repeated
from shardmr.storage.backends.base import Stat
from shardmr.storage.location import Location

_BATCH_ROWS, _BATCH_BYTES = 1024, 4 * 2**20
_LOCAL_READ, _REMOTE_READ = 2**18, 4 * 2**20


class Parquet(Reader):
    name, suffixes = "Parquet", (".parquet", ".pq")
    unit = "row"

    @classmethod
    def reads(cls, file: TableFile, suffix: str) -> bool:
        is_parquet = file.start.startswith(b"PAR1") and (b"\0" in file.start or b"\x15" in file.start)
        if suffix in cls.suffixes and not is_parquet:
            start = file.first_text()
            raise TableError(f"{file.label} is not a Parquet file: it starts with {start!r:.40}. Fetch it again.")
        return is_parquet

    @classmethod
    def open(cls, file: TableFile, dialect: Dialect, suffix: str) -> Reader:
        return cls(file, dialect)

    def __init__(self, file: TableFile, dialect: Dialect) -> None:
        with opened(file) as parquet:
            self.groups = [parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups)]
            self._total = sum(self.groups)  # some writers leave the file's own total at 0
            self._footer = parquet.metadata if file.tracked else None
            self._has_int96 = any(column.physical_type == "INT96" for column in parquet.schema)
            self.take_schema(parquet.schema_arrow, dialect, file.label)

    def take_schema(self, schema: Any, dialect: Dialect, label: str) -> None:
        self._names = {field.name: _name_of(field) for field in schema}
        self.columns = list(self._names.values())
        wanted = {*dialect.required, *dialect.key_columns, *dialect.optional} if dialect.columns else set(self.columns)
        self._read = [name for name in schema.names if self._names[name] in wanted]
        if problem := repeated(list(map(column_name, self._read))):
            raise TableError(f"{label}: {problem}")
        self.binary = {column_name(field.name) for field in schema if "binary" in str(field.type)}

    def spans(self, file: TableFile, size: int) -> list[Span]:
        return [Span(first, min(size, self._total - first)) for first in range(0, self._total, size)]

    def rows(self, file: TableFile, span: Span) -> Generator[Row, None, None]:
        end = self._total if span.rows is None else span.first + span.rows
        with opened(file, footer=self._footer) as parquet, ExitStack() as stack:
            in_microseconds, most = None, _LOCAL_READ if file.tracked else _BATCH_BYTES
            if self._has_int96:
                in_microseconds = self._batches(stack.enter_context(opened(file, "us")), span.first, end, most)
            for number, batch in self._batches(parquet, span.first, end, most):
                rows = self.rows_of(batch, number, file.label)
                if in_microseconds:
                    rows = map(_in_range, rows, self.rows_of(next(in_microseconds)[1], number, file.label))
                yield from rows
                if span.rows is None:
                    file.context.consumed += (file.stored.stat.size or 0) * len(batch) // self._total
        file.check_unchanged()

    def rows_of(self, batch: Any, first: int, label: str) -> Iterator[Row]:
        columns = {self._names[name]: _column(label, batch, name) for name in self._read}
        return (Row(first + at + 1, {name: column[at] for name, column in columns.items()}) for at in range(len(batch)))

    def _batches(self, parquet: Any, first: int, end: int, most: int) -> Iterator[tuple[int, Any]]:
        """The rows from `first` to `end`, each batch with its first row's number. Only their row groups are read."""
        number = 0
        for at in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(at)
            if number + group.num_rows <= first:
                number += group.num_rows
                continue
            size = min(max(group.num_rows * most // (group.total_byte_size + 1), 1), _BATCH_ROWS)
            for batch in parquet.iter_batches(size, [at], self._read, use_threads=False):
                start, stop = max(first - number, 0), min(end - number, len(batch))
                if start < stop:
                    yield number + start, batch.slice(start, stop - start)
                number += len(batch)
                if number >= end:
                    return


def _name_of(field: Any) -> str:
    """pandas' name for an index would pass for metadata, which is not written. That is right only for row numbers."""
    is_index = field.name.startswith("__index_level_") and "int" not in str(field.type)
    return field.name.strip("_") if is_index else column_name(field.name)


def _in_range(fine: Any, coarse: Any) -> Any:
    """Of a row that was read twice. INT96 has nanoseconds and all years, and an Arrow timestamp only one of those."""
    if isinstance(fine, Timestamp):
        return fine if fine[:19] == coarse[:19] else coarse
    if isinstance(fine, dict):
        return type(fine)({name: _in_range(value, coarse[name]) for name, value in fine.items()})
    if isinstance(fine, list | tuple):
        return getattr(fine, "_make", type(fine))(map(_in_range, fine, coarse))
    return fine


@contextmanager
def opened(file: TableFile, int96_unit: str = "ns", footer: Any = None) -> Iterator[Any]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise needs_extra("parquet", f"Reading {file.label}") from None
    location = file.stored.location
    with ExitStack() as stack:
        source: Any = location.url if location.is_local else _Ranges(location, file.stored.stat)
        if not file.has_ranges:
            source = stack.enter_context(tempfile.TemporaryFile(prefix="shardmr-"))
            source.writelines(file.chunks())
        size = _LOCAL_READ if location.is_local else _REMOTE_READ // (4 if file.tracked else 1)
        try:
            yield stack.enter_context(
                pq.ParquetFile(
                    source,
                    metadata=footer,
                    buffer_size=size,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=int96_unit,
                )
            )
        except (pa.ArrowException, OSError) as error:
            raise TableError(f"{file.label} is a damaged Parquet file: {error}. Fetch it again.") from None


class _Ranges(io.RawIOBase):
    """A remote file, of which only what is asked for is fetched."""

    def __init__(self, location: Location, stat: Stat) -> None:
        self._location, self._stat, self._size, self._at = location, stat, stat.size or 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, self._size if size < 0 else min(self._at + size, self._size)
        return self._location.read(start, self._at, self._stat) if start < self._at else b""


def _column(label: str, batch: Any, name: str) -> list[Any]:
    try:
        return arrow_columns.restored(batch.schema.field(name), batch.column(name))
    except (ValueError, OverflowError, KeyError, NotImplementedError) as error:
        raise TableError(
            f'{label}: the column "{name}" has a value that Python cannot hold ({error}). Leave it out with columns=.'
        ) from None
