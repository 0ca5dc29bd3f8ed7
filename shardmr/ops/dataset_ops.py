"""The ops that need the whole dataset. They never run as they are: the planner turns each into a new source."""

from collections.abc import Callable, Mapping
from typing import Any

from shardmr.ops.base import Op, OpKind
from shardmr.ops.columns import Definition
from shardmr.ops.exchange_ops import ExchangeOp, Rekey
from shardmr.storage.location import Location


class DatasetOp(Op, id="DatasetOp"):
    kind = OpKind.STREAM


class Across(DatasetOp, id="Across"):
    """An op that moves samples between shards."""

    order: ExchangeOp
    other: Any = None
    """The pipeline of a join's other side, or of `against=`."""
    rekey: Rekey = False
    ordered: bool = True


class CacheAt(DatasetOp, id="CacheAt"):
    folder: Location
    version: object = None


class WithColumns(DatasetOp, id="WithColumns"):
    table: Any
    """The `TableColumns` of a side table, or None."""
    definitions: Mapping[str, Definition]
    version: object = None


class KeepWhere(DatasetOp, id="KeepWhere"):
    fn: Callable[[Mapping[str, Any]], Any]


class KeepKeys(DatasetOp, id="KeepKeys"):
    keys: frozenset[str]
    excludes: bool


class KeepShare(DatasetOp, id="KeepShare"):
    """One part of a `split_by_hash`."""

    shares: Mapping[str, float]
    seed: int
    name: str
