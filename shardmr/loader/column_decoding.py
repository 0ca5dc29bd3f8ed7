"""Makes a batch of stored arrays and labels field by field, which takes a fraction of the time of sample by sample.

The first sample goes the usual way, and shows what the batch is like. Whatever is unusual is left to the usual way too.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from shardmr.common import spans
from shardmr.formats import codecs
from shardmr.formats.codecs.arrays import copy_pieces, npy_view
from shardmr.formats.names import is_meta
from shardmr.ops.base import Op
from shardmr.ops.chain import Chain, Chunk
from shardmr.ops.collate import Collator, Column
from shardmr.ops.per_sample import Decode, Select, ToTuple
from shardmr.processes.shared_memory import arena

_TRIES = 4


class ColumnDecoder:
    def __init__(self, ops: tuple[Op, ...], collator: Collator) -> None:
        is_plain = all(type(op) in (Decode, Select, ToTuple) and not (op.runs_user_code or op.sought) for op in ops)
        self._chain, self._collator = Chain(ops if is_plain else ()), collator
        self._tries = _TRIES * (is_plain and Decode in map(type, ops))

    @property
    def may_work(self) -> bool:
        return self._tries > 0 and not spans.recording()

    def __call__(self, samples: Sequence[Any]) -> Any:
        """The collated batch of these samples as they are stored, or None."""
        batch = self._batch(samples) if set(map(type, samples)) == {dict} else None
        self._tries = self._tries - 1 if batch is None else _TRIES
        return batch

    def _batch(self, samples: Sequence[dict[str, Any]]) -> Any:
        if len(set(map(tuple, samples))) > 1 or not (first := self._chain.run(Chunk(None, 0, [samples[0]])).values):
            return None
        like = self._collator(first)
        parts = like.items() if isinstance(like, dict) else list(zip(self._collator.slots, like, strict=True))
        made = []
        for name, part in parts:
            if name not in samples[0] or (column := _column(name, list(map(itemgetter(name), samples)), part)) is None:
                return None
            made.append(column)
        return dict(zip(like, made, strict=True)) if isinstance(like, dict) else tuple(made)


def _column(name: str, values: list[Any], like: Any) -> Any:
    kinds = set(map(type, values))
    if is_meta(name):
        return values if kinds == {str} else None
    if kinds != {bytes}:
        return None
    if isinstance(like, Column) and codecs.extension(name) == "npy" and not name.endswith(".gz"):
        return _arrays(values, like)
    is_label = isinstance(like, np.ndarray) and like.dtype == np.int64 and codecs.extension(name) in ("cls", "cls2")
    if is_label and all(map(bytes.isdigit, values)) and max(map(len, values)) < 19:
        return np.array(list(map(int, values)), np.int64)
    return None


def _arrays(files: list[bytes], like: Column) -> Column | None:
    first = npy_view(files[0])
    if first is None or (first.shape, first.dtype) != (like.array.shape[1:], like.array.dtype):
        return None
    size, start = len(files[0]), 10 + int.from_bytes(files[0][8:10], "little")
    header = files[0][:start]
    is_alike = set(map(len, files)) == {size} and all(map(bytes.startswith, files, repeat(header)))
    if size != start + first.nbytes or not is_alike:
        return None
    stacked = arena.empty((len(files), *first.shape), first.dtype)
    copy_pieces(stacked, files, np.arange(len(files)) * first.nbytes, start, first.nbytes)
    return replace(like, array=stacked)
