"""A DataFrame, or another table in memory, as a source. Its rows give the samples that its Parquet file would."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardmr.common.errors import TableError, UsageError, import_extra
from shardmr.formats.names import numbered_key
from shardmr.ops.fingerprint import digest
from shardmr.sources.base import Part, Samples, Source, numbered_name
from shardmr.sources.segments import Segments
from shardmr.sources.table_fields import versions_of_files
from shardmr.sources.table_formats.parquet_rows import Parquet
from shardmr.sources.table_formats.table_file import Dialect, column_name
from shardmr.sources.tables import check_columns, sample_of_row
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

_LABEL = "the DataFrame"
_BATCH_ROWS = 1024


def is_frame(value: Any) -> bool:
    return isinstance(value, dict) or hasattr(value, "columns")


def with_index(frame: Any) -> Any:
    """pandas' index as a column if it has a name, and otherwise as the keys if it is text."""
    if not hasattr(frame, "reset_index"):
        return frame
    if any(frame.index.names) and not {*frame.index.names} & {*frame.columns}:
        return frame.reset_index()
    has_keys = {"__key__", "key"} & {column_name(str(name)) for name in frame.columns}
    is_text = len(frame) and all(isinstance(key, str) for key in frame.index)
    return frame.reset_index(names="__key__") if is_text and not has_keys else frame.reset_index(drop=True)


class _Columns(Parquet):
    def __init__(self, schema: Any, dialect: Dialect) -> None:
        self.take_schema(schema, dialect, _LABEL)


@dataclass(frozen=True, eq=False)
class Frame(Source):
    table: Any
    dialect: Dialect
    per_shard: int | None = None

    @classmethod
    def of(cls, frame: Any, dialect: Dialect, per_shard: int | None = None) -> "Frame":
        pa = import_extra("pyarrow", "parquet", "A DataFrame")
        for option in ("delimiter", "encoding", "header_line", "names", "quoting"):
            if getattr(dialect, option) is not None:
                raise UsageError(f"{option}= is for files, and this table is in memory. Leave it out.")
        try:
            table = pa.table(with_index(frame))
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise TableError(f"The DataFrame cannot be read: {error}. Give each column one type.") from None
        check_columns("The DataFrame", set(dialect.required), _Columns(table.schema, dialect).columns or ())
        return cls(table.replace_schema_metadata(), dialect, per_shard)

    def __str__(self) -> str:
        return f"from_table({len(self.table):,} rows)"

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        size = self.per_shard or len(self.table) or 1
        firsts = range(0, len(self.table) or 1, size)
        return [
            _Rows(self.table.slice(first, size), number, first, self.dialect) for number, first in enumerate(firsts)
        ]


class _Rows(Part):
    def __init__(self, table: Any, number: int, first: int, dialect: Dialect) -> None:
        self.name, self.label = numbered_name(number), _LABEL
        self._table, self._first, self._dialect = table, first, dialect
        self.names_files = bool(dialect.files)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_table": self._own_rows()}

    def nbytes(self) -> int:
        return self._table.nbytes

    def origin(self, folder: Location) -> Origin:
        batches = [memoryview(batch.serialize()) for batch in self._own_rows().combine_chunks().to_batches()]
        return Origin("", digest((self._first, str(self._table.schema), batches, self._dialect)))

    def lacks_keys(self) -> bool:
        return set(self._dialect.key_columns).isdisjoint(_Columns(self._table.schema, self._dialect).columns or ())

    def file_versions(self) -> Sequence[int]:
        reader = _Columns(self._table.schema, self._dialect)
        rows = (row for batch in self._table.to_batches(_BATCH_ROWS) for row in reader.rows_of(batch, 0, _LABEL))
        return versions_of_files(rows, self._dialect, Location.of(".") / "table")

    def samples(self, context: ReadContext) -> Samples:
        reader, number, here = _Columns(self._table.schema, self._dialect), self._first, Location.of(".") / "table"
        column = next((name for name in self._dialect.key_columns if name in (reader.columns or ())), None)
        with closing(Segments()) as cutter:
            for batch in self._table.to_batches(_BATCH_ROWS):
                for row in reader.rows_of(batch, number, _LABEL):
                    key = numbered_key(row.line - 1)
                    sample, error = sample_of_row(key, row, column, self._dialect, reader, here, _LABEL, cutter)
                    if error:
                        context.reject(sample, error)
                    else:
                        yield sample
                number, context.consumed = number + len(batch), context.consumed + batch.nbytes

    def _own_rows(self) -> Any:
        """A slice holds the buffers of the whole table, and pickles them."""
        import numpy as np

        return self._table.take(np.arange(len(self._table)))
