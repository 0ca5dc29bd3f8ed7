"""The methods of `Dataset` for columns and subsets."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shardmr.common.arguments import checked_count
from shardmr.common.errors import UsageError
from shardmr.dataset import lookup
from shardmr.dataset.base import DatasetBase
from shardmr.ops.columns import Definition
from shardmr.ops.dataset_ops import KeepKeys, KeepShare, KeepWhere, WithColumns
from shardmr.plan import subsets
from shardmr.run.views.tables import TableColumns, table_columns
from shardmr.sources import tables
from shardmr.sources.key_files import keys_in
from shardmr.storage.catalog import locate
from shardmr.storage.location import PathLike

if TYPE_CHECKING:
    from typing_extensions import Self


class ColumnMethods(DatasetBase):
    """None copies a sample, and keys are those that the samples are stored with."""

    def with_columns(self, table: Any = None, /, *, version: Any = None, **columns: Definition) -> Self:
        """Add columns, which are computed once and stored: each a field, a path into a JSON field, or a function.

        `table` gives more, matched on its column `key`: a path, a DataFrame, or a dataset from `from_table`. A stored
        column is reused until its code changes, or if you give a `version` beside a function, until that does.

            dataset.with_columns(score="json.score", size=lambda sample: len(sample["txt"]))
        """
        if version is not None and not any(map(callable, columns.values())):  # then it is a column's name
            version, columns = None, {**columns, "version": version}
        if table is None and not columns:
            raise UsageError('with_columns needs a table, or columns such as score="json.score".')
        return self._then(WithColumns(None if table is None else self._table_columns(table), columns, version))

    def _table_columns(self, table: Any) -> TableColumns:
        if isinstance(table, str | os.PathLike):
            table = type(self)(tables.Tables(tuple(locate(table, self._source.home().lent_options)), tables.Dialect()))
        return (
            table_columns(table._pipeline(), table.__iter__)
            if isinstance(table, DatasetBase)
            else TableColumns.of_frame(table)
        )

    def where(self, fn: Callable[[Mapping[str, Any]], Any]) -> Self:
        """Keep the samples for which `fn(columns)` is true. It gets one shard's columns, as NumPy arrays.

        dataset.where(lambda columns: columns["score"] > 0.3)
        """
        if not callable(fn):
            raise UsageError(f'where needs a function, such as lambda columns: columns["cls"] < 10, and got {fn!r}.')
        return self._then(KeepWhere(fn))

    def subset(self, keys: Iterable[str] | PathLike, exclude: bool = False) -> Self:
        """Keep the samples with these keys, in their stored order, or with `exclude` all the others.

        `keys` is a list, or a file with a key on each line or with a column of keys.
        """
        return self._then(KeepKeys(keys_in(keys, "subset", self._source.home().lent_options), bool(exclude)))

    def split_by_hash(self, shares: Mapping[str, float], seed: int = 0) -> dict[str, Self]:
        """Disjoint subsets with about these shares. A sample's depends on its key alone, so it stays as shards are added.

        parts = dataset.split_by_hash({"train": 0.95, "val": 0.05})
        """
        are_shares = isinstance(shares, Mapping) and all(isinstance(n, int | float) and n >= 0 for n in shares.values())
        if not are_shares or abs(sum(shares.values()) - 1) > 1e-6:
            raise UsageError(
                f'split_by_hash takes shares that add up to 1, as in {{"train": 0.9, "val": 0.1}}: {shares}'
            )
        whole = self._then(WithColumns(None, {}))  # so that the parts share what has to be computed or stored
        return {name: whole._then(KeepShare(shares, checked_count("seed", seed, 0), name)) for name in shares}

    def get(self, key: str) -> Any:
        """The sample with this key, after the ops. No other is read, once the keys are stored."""
        if not isinstance(key, str):
            raise UsageError(f'get takes a key, as text, such as "0050"; got {key!r:.60}.')
        return lookup.get(self._pipeline(), key)

    def to_table(self) -> Any:
        """A pyarrow Table of `__key__` and the columns. It needs the `parquet` extra."""
        return subsets.as_subset(self._pipeline(), "to_table")[0].to_table()
