"""The rows of a Parquet file, a few at a time, from any store."""

import io
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from shardmr.common.errors import TableError, needs_extra
from shardmr.formats import arrow_columns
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
            self._total = parquet.metadata.num_rows
            self.take_schema(parquet.schema_arrow, dialect, file.label)

    def take_schema(self, schema: Any, dialect: Dialect, label: str) -> None:
        self.columns = list(map(column_name, schema.names))
        wanted = {*dialect.required, *dialect.key_columns} if dialect.columns else set(self.columns)
        self._read = [name for name in schema.names if column_name(name) in wanted]
        if problem := repeated(list(map(column_name, self._read))):
            raise TableError(f"{label}: {problem}")
        self.binary = {column_name(field.name) for field in schema if "binary" in str(field.type)}

    def spans(self, file: TableFile, size: int) -> list[Span]:
        return [Span(first, min(size, self._total - first)) for first in range(0, self._total, size)]

    def rows(self, file: TableFile, span: Span) -> Generator[Row, None, None]:
        end = self._total if span.rows is None else span.first + span.rows
        with opened(file) as parquet:
            for number, batch in self._batches(parquet, span.first, end):
                yield from self.rows_of(batch, number, file.label)
                if span.rows is None:
                    file.context.consumed += (file.stored.stat.size or 0) * len(batch) // self._total
        file.check_unchanged()

    def rows_of(self, batch: Any, first: int, label: str) -> Iterator[Row]:
        columns = {column_name(name): _column(label, batch, name) for name in self._read}
        return (Row(first + at + 1, {name: column[at] for name, column in columns.items()}) for at in range(len(batch)))

    def _batches(self, parquet: Any, first: int, end: int) -> Iterator[tuple[int, Any]]:
        """The rows from `first` to `end`, each batch with its first row's number. Only their row groups are read."""
        number = 0
        for at in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(at)
            if number + group.num_rows <= first:
                number += group.num_rows
                continue
            size = min(max(group.num_rows * _BATCH_BYTES // (group.total_byte_size + 1), 1), _BATCH_ROWS)
            for batch in parquet.iter_batches(size, [at], self._read, use_threads=False):
                start, stop = max(first - number, 0), min(end - number, len(batch))
                if start < stop:
                    yield number + start, batch.slice(start, stop - start)
                number += len(batch)
                if number >= end:
                    return


@contextmanager
def opened(file: TableFile) -> Iterator[Any]:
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
        size = _LOCAL_READ if location.is_local else _REMOTE_READ
        try:
            yield stack.enter_context(
                pq.ParquetFile(source, buffer_size=size, pre_buffer=False, page_checksum_verification=True)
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
        return arrow_columns.restored(batch.schema.field(name), batch.column(name), _values)
    except (ValueError, OverflowError, KeyError, NotImplementedError) as error:
        raise TableError(
            f'{label}: the column "{name}" has a value that Python cannot hold ({error}). Leave it out with columns=.'
        ) from None


def _values(array: Any) -> list[Any]:
    """As `to_pylist`, which needs pandas for nanoseconds. Those become text, or for a duration seconds."""
    import pyarrow as pa

    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        is_known = kind.extension_name in ("arrow.uuid", "arrow.bool8")
        return array.to_pylist() if is_known else _values(array.storage)
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if types.is_duration(kind):
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[kind.unit]
        return [None if n is None else n / per_second for n in array.view(pa.int64()).to_pylist()]
    if getattr(kind, "unit", None) == "ns":
        return _nanoseconds(array)
    if not any(word in str(kind) for word in ("[ns", "duration[", "extension<")):
        return array.to_pylist()
    present = array.is_valid().to_pylist()
    if types.is_struct(kind):
        rows = zip(*map(_values, array.flatten()), strict=True)
        found: list[Any] = [dict(zip((field.name for field in kind), row, strict=True)) for row in rows]
    elif types.is_map(kind):
        pairs, edges = list(zip(_values(array.keys), _values(array.items), strict=True)), array.offsets.to_pylist()
        found = [pairs[edges[at] : edges[at + 1]] for at in range(len(array))]
    else:
        items = iter(_values(array.flatten()))
        found = [list(islice(items, len(scalar))) if scalar.is_valid else None for scalar in array]
    return [value if is_there else None for value, is_there in zip(found, present, strict=True)]


def _nanoseconds(array: Any) -> list[str | None]:
    import pyarrow as pa

    counts = array.view(pa.int64()).to_pylist()
    coarse = pa.timestamp("us", array.type.tz) if pa.types.is_timestamp(array.type) else pa.time64("us")
    moments = pa.array([None if n is None else n // 1000 for n in counts], pa.int64()).view(coarse).to_pylist()

    def spelled(moment: Any, rest: int) -> str:
        if not rest:
            return moment.isoformat()
        whole, _, fraction = moment.isoformat(timespec="microseconds").partition(".")
        return f"{whole}.{fraction[:6]}{rest:03d}{fraction[6:]}"

    return [None if n is None else spelled(moment, n % 1000) for moment, n in zip(moments, counts, strict=True)]
