"""The methods of `Dataset` for columns and subsets."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardmr.arguments import checked_count
from shardmr.columns.steps import Where
from shardmr.columns.tables import TableColumns
from shardmr.dataset.base import DatasetBase
from shardmr.errors import UsageError
from shardmr.ops.base import Op
from shardmr.ops.columns import ColumnSpec, Definition, checked_name
from shardmr.sources import tables
from shardmr.storage.catalog import locate
from shardmr.streaming import subsets

if TYPE_CHECKING:
    from typing_extensions import Self


class ColumnMethods(DatasetBase):
    """None copies a sample, and keys are those that the samples are stored with."""

    def with_columns(self, table: Any = None, /, **columns: Definition) -> Self:
        """Add columns, which are computed once and stored: each a field, a path into a JSON field, or a function.

        `table` gives more, matched on its column `key`: a path, a DataFrame, or a dataset from `from_table`.

            dataset.with_columns(score="json.score", size=lambda sample: len(sample["txt"]))
        """
        if table is None and not columns:
            raise UsageError('with_columns needs a table, or columns such as score="json.score".')
        tables = [] if table is None else [self._table_columns(table)]

        def steps(ops: Sequence[Op]) -> list[Any]:
            return [*tables, *(ColumnSpec.of(checked_name(name), own, ops) for name, own in columns.items())]

        return type(self)(*subsets.with_steps(self._pipeline(), "with_columns", steps))

    def _table_columns(self, table: Any) -> TableColumns:
        if isinstance(table, str | os.PathLike):
            table = type(self)(tables.Tables(tuple(locate(table, self._source.home().lent_options)), tables.Dialect()))
        return (
            subsets.table_columns(table._pipeline(), table.__iter__)
            if isinstance(table, DatasetBase)
            else TableColumns.of_frame(table)
        )

    def where(self, fn: Callable[[Mapping[str, Any]], Any]) -> Self:
        """Keep the samples for which `fn(columns)` is true. It gets one shard's columns, as NumPy arrays.

        dataset.where(lambda columns: columns["score"] > 0.3)
        """
        if not callable(fn):
            raise UsageError(f'where needs a function, such as lambda columns: columns["cls"] < 10, and got {fn!r}.')
        return type(self)(*subsets.with_steps(self._pipeline(), "where", lambda ops: [Where(fn, tuple(ops))]))

    def subset(self, keys: Iterable[str], exclude: bool = False) -> Self:
        """Keep the samples with these keys, in their stored order, or with `exclude` all the others."""
        return type(self)(*subsets.with_steps(self._pipeline(), "subset", lambda _: [subsets.key_list(keys, exclude)]))

    def split_by_hash(self, shares: Mapping[str, float], seed: int = 0) -> dict[str, Self]:
        """Disjoint subsets with about these shares. A sample's depends on its key alone, so it stays as shards are added.

        parts = dataset.split_by_hash({"train": 0.95, "val": 0.05})
        """
        subset, ops = subsets.as_subset(self._pipeline(), "split_by_hash")
        ranges = subsets.hash_ranges(shares, checked_count("seed", seed, 0), subset)
        return {name: type(self)(subset.then(step), subsets.with_own_caches(ops)) for name, step in ranges.items()}

    def get(self, key: str) -> Any:
        """The sample with this key, after the ops. No other is read, once the keys are stored."""
        return subsets.get(self._pipeline(), key)

    def to_table(self) -> Any:
        """A pyarrow Table of `__key__` and the columns. It needs the `parquet` extra."""
        return subsets.as_subset(self._pipeline(), "to_table")[0].to_table()
