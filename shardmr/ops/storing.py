"""The two ops around a stored result, from which values come back exactly as they were."""

from collections.abc import Callable, Mapping
from typing import Any

from shardmr.formats import lossless
from shardmr.formats.names import COLUMNS
from shardmr.ops.base import Op, OpKind


class StoreInCache(Op, id="Store"):
    extends_keys: bool = False
    """Whether each key is made unique, since a shard cannot hold every run of keys that a loop can give."""

    kind = OpKind.SEEDED  # for a key, where a value has none
    reads_kinds = True
    label = "storing the cache"

    def function(self) -> Callable[..., Any]:
        def store(value: Any, seed: int) -> Any:
            sample = lossless.to_sample(value, f"{seed:016x}")
            return {**sample, "__key__": f"{sample['__key__']}_{seed:016x}"} if self.extends_keys else sample

        return store


class LoadFromCache(Op, id="Load"):
    extends_keys: bool = False

    passes_key = False
    label = "loading the cache"

    def function(self) -> Callable[..., Any]:
        if self.extends_keys:
            return lambda sample: loaded({**sample, "__key__": sample["__key__"].rpartition("_")[0]})
        return loaded


def loaded(sample: Mapping[str, Any]) -> Any:
    """The value that was stored, with any columns that travel with the sample."""
    value = lossless.from_sample(sample)
    return {**value, COLUMNS: sample[COLUMNS]} if COLUMNS in sample and isinstance(value, dict) else value
