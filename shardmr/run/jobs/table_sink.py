"""Parquet as a job's output. All of a job's files end up with one schema, so that any reader takes their folder."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

from shardmr.common.errors import FieldError, SampleError, UsageError
from shardmr.common.threads import map_io
from shardmr.formats import arrow_columns
from shardmr.ops.base import Op
from shardmr.ops.columns import EvaluateColumns
from shardmr.ops.spool import Spool, freeze
from shardmr.ops.task_ends import EncodeRow
from shardmr.processes.pickling import Pickled
from shardmr.processes.pool import weigh
from shardmr.run.jobs.json_sink import JsonSink, json_suffix
from shardmr.run.jobs.retry import failed_at_of
from shardmr.run.jobs.sinks import HashedFile, Sink, Written, columns_of, rows_read_back
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Part, Samples
from shardmr.sources.table_fields import field_of
from shardmr.sources.table_formats import parquet_rows
from shardmr.sources.table_formats.table_file import Dialect, Span, TableFile
from shardmr.storage import commits
from shardmr.storage.catalog import Names
from shardmr.storage.commits import Commit
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location, PendingFile
from shardmr.storage.shard_reader import ReadContext, StoredShard

_GROUP_ROWS, _GROUP_BYTES = 2**15, 32 * 2**20


def table_sink(out: Names, form: str | None, options: Options) -> Sink:
    first = out if isinstance(out, str | os.PathLike) else next(iter(out), "") if isinstance(out, Sequence) else ""
    name, asked = (first.url if isinstance(first, Location) else os.fspath(first)), f".{str(form).lower().lstrip('.')}"
    if form is not None and asked != TableSink.suffix and asked != json_suffix(asked):
        raise UsageError(f'format={form!r} must be "parquet", "jsonl", or that with ".gz", ".zst", ".bz2" or ".xz".')
    if (named := json_suffix(name)) and form is not None and named.lower() != asked:
        raise UsageError(f"format={form!r} is not what the name {Location.of(name)} says. Leave format out.")
    suffix = named or json_suffix(asked)
    return JsonSink(suffix, columns_of(options)) if suffix else TableSink.of(options)


@dataclass(frozen=True)
class TableSink(Sink):
    quality: int = 90
    columns: Pickled[EvaluateColumns] | None = None
    suffix: ClassVar[str] = ".parquet"

    @classmethod
    def of(cls, options: Options) -> "TableSink":
        arrow_columns.pyarrow()
        return cls(options.quality, columns_of(options))

    def encoder(self) -> Op:
        return EncodeRow(self.quality, self.columns.open() if self.columns else None)

    def write(self, encoded: Iterable[Any], file: PendingFile, part: Part, spent: Callable[..., None]) -> Written:
        """The last row may widen a column's type, so the groups of rows wait in a spool."""
        groups, schemas = Spool(_GROUP_BYTES), {}
        try:
            for rows in _grouped(encoded):
                since, table = time.time(), arrow_columns.table_of(rows)
                schemas[f'the rows from "{rows[0]["__key__"]}" on' if rows else ""] = table.schema
                groups.blobs.append(freeze(table))
                spent(since, items=len(rows))
            return _written(groups, arrow_columns.common_schema(schemas), file)
        except FieldError as error:
            raise SampleError(f"Cannot write {file.location} from {part.label}. {error}") from None

    def read_back(self, shard: StoredShard, context: ReadContext, is_ours: bool) -> Samples:
        return rows_read_back(shard, context, is_ours)

    def reread(self, shard: StoredShard, commit: Commit, check: Callable[[], None]) -> Iterator[Any]:
        with closing(TableFile(shard, None, ReadContext(check=check))) as file:
            for row in parquet_rows.Parquet(file, Dialect()).rows(file, Span()):
                values = {name: cell for name, cell in (row.cells or {}).items() if cell is not None}
                values |= {name: field_of(name, cell) for name, cell in values.items() if type(cell) is str}
                yield arrow_columns.row_of(values, self.quality)

    def finish(self, shards: Iterable[tuple[Location, Commit]]) -> dict[Location, Commit]:
        """Write those files again that lack a column, or have a narrower type for one than others do."""
        threads = io_threads(next(iter(made := dict(shards))))
        schemas = dict(zip(made, map_io(_schema_of, made, threads), strict=True))
        schema = arrow_columns.common_schema({output.label: own for output, own in schemas.items()})
        unlike = [output for output, own in schemas.items() if not own.equals(schema, check_metadata=True)]
        return dict(zip(unlike, map_io(lambda own: _rewritten(own, made[own], schema), unlike, threads), strict=True))


def _grouped(rows: Iterable[Any]) -> Iterator[Sequence[Any]]:
    """At least one group, which may be empty."""
    held, size, is_first = [], 0, True
    for row in rows:
        held.append(row)
        if len(held) == _GROUP_ROWS or (size := size + weigh(row)) >= _GROUP_BYTES:
            yield held
            held, size, is_first = [], 0, False
    if held or is_first:
        yield held


def _written(tables: Iterable[Any], schema: Any, file: PendingFile) -> Written:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(out := HashedFile(file), schema, compression="zstd", write_page_checksum=True) as writer:
        for table in tables:
            writer.write_table(arrow_columns.conformed(table, schema))
    return out.written()


def _schema_of(output: Location) -> Any:
    with (
        closing(TableFile(StoredShard(output, output.stat()), None, ReadContext())) as file,
        parquet_rows.opened(file) as parquet,
    ):
        return parquet.schema_arrow.remove_metadata()


def _rewritten(output: Location, commit: Commit, schema: Any) -> Commit:
    with (
        closing(TableFile(StoredShard(output, output.stat()), None, ReadContext())) as old,
        parquet_rows.opened(old) as parquet,
        output.create(commits.scratch_of(output.parent)) as file,
    ):
        size, digest, _ = _written(map(parquet.read_row_group, range(parquet.num_row_groups)), schema, file)
        commit = commit._replace(size=size, digest=digest, version=file.publish() or output.stat().version)
    commits.save_record(output, commit, [], failed_at_of(output))
    return commit
