"""The two ops around a stored result, from which values come back exactly as they were."""

from collections.abc import Callable, Mapping
from typing import Any

from shardmr.formats import lossless
from shardmr.formats.names import COLUMNS
from shardmr.ops.base import Op, OpKind


class StoreInCache(Op, id="Store"):
    kind = OpKind.SEEDED  # for a key, where a value has none
    reads_kinds = True
    label = "storing the cache"

    def function(self) -> Callable[..., Any]:
        return lambda value, seed: lossless.to_sample(value, f"{seed:016x}")


class LoadFromCache(Op, id="Load"):
    passes_key = False
    label = "loading the cache"

    def function(self) -> Callable[..., Any]:
        return loaded


def loaded(sample: Mapping[str, Any]) -> Any:
    """The value that was stored, with any columns that travel with the sample."""
    value = lossless.from_sample(sample)
    return {**value, COLUMNS: sample[COLUMNS]} if COLUMNS in sample and isinstance(value, dict) else value
