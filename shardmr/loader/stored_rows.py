"""Packs stored tokens straight into a batch. An earlier batch, made the usual way, shows what this one is like."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from shardmr.common import spans
from shardmr.formats.codecs.arrays import NPY_HEADER, copy_pieces, npy_lengths
from shardmr.loader.order.batching import START, STARTS_ROW, STOP
from shardmr.loader.order.places import Places
from shardmr.ops.base import Op
from shardmr.ops.collate import Column
from shardmr.ops.packing import SEGMENTS, Pack
from shardmr.processes.shared_memory import arena

_TRIES = 4


class StoredRows:
    def __init__(self, ops: Sequence[Op]) -> None:
        """It works if the ops do nothing but pack arrays."""
        self._pack: Any = ops[-1] if len(ops) == 2 and isinstance(ops[-1], Pack) else None
        is_plain = (
            self._pack and not self._pack.lists_samples and all(name.endswith("npy") for name in self._pack.fields)
        )
        self._tries, self._like = _TRIES * bool(is_plain), dict[str, Column]()

    @property
    def may_work(self) -> bool:
        return bool(self._like) and self._tries > 0 and not spans.recording()

    def learn_from(self, batch: Any) -> None:
        if self._tries > 0 and isinstance(batch, dict):
            columns = {name: batch[name] for name in (*self._pack.fields, SEGMENTS)}
            if all(isinstance(own, Column) and own.array.ndim == 2 for own in columns.values()):
                self._like = {name: replace(own, array=own.array[:0].copy()) for name, own in columns.items()}

    def __call__(self, samples: Sequence[Any], places: Places) -> dict[str, Any] | None:
        """The batch, or None if any sample is unusual."""
        try:
            batch = self._batch(samples, places)
        except Exception:  # the usual way words the error
            batch = None
        self._tries = self._tries - 1 if batch is None else _TRIES
        return batch

    def _batch(self, samples: Sequence[Any], places: Places) -> dict[str, Any] | None:
        pack, starts, stops = self._pack, places[:, START], places[:, STOP]
        firsts, rows = places[:, STARTS_ROW].nonzero()[0], places[:, STARTS_ROW].cumsum() - 1
        sizes, shape = stops - starts, (len(firsts), pack.length)
        before = sizes.cumsum() - sizes
        targets = before - before[firsts][rows] + rows * pack.length
        keys = [
            f"{samples[at]['__key__']}_{start}"
            for at, start in zip(firsts.tolist(), starts[firsts].tolist(), strict=True)
        ]
        made: dict[str, Any] = {"__key__": keys}
        lengths = None
        for name, pad, end in zip(pack.fields, pack.pads, pack.ends or [None] * len(pack.fields), strict=True):
            files, like = list(map(itemgetter(name), samples)), self._like[name]
            own = npy_lengths(files, like.array.dtype)
            if own is None or not (lengths is None or np.array_equal(own, lengths)):
                return None
            beyond = (lengths := own) + bool(pack.ends) - stops
            if beyond.min() < 0 or (not pack.splits and beyond.any()):
                return None
            (array := arena.empty(shape, like.array.dtype))[...], each = pad, like.array.itemsize
            counts = np.minimum(stops, lengths) - starts
            copy_pieces(array, files, targets * each, NPY_HEADER + starts * each, counts * each)
            if end is not None:
                array.reshape(-1)[(targets + counts)[counts < sizes]] = end
            made[name] = replace(like, array=array)
        numbers = np.arange(1, len(rows) + 1) - firsts[rows]
        return made | {SEGMENTS: replace(self._like[SEGMENTS], array=_segments(shape, targets, sizes, numbers))}


def _segments(shape: tuple[int, int], targets: Any, sizes: Any, numbers: Any) -> Any:
    """Each span has its number, and the gaps around the spans have 0."""
    edges, values = np.zeros(2 * len(sizes) + 2, np.int64), np.zeros(2 * len(sizes) + 1, np.int32)
    edges[1:-1:2], edges[2::2], edges[-1], values[1::2] = targets, targets + sizes, shape[0] * shape[1], numbers
    (segments := arena.empty(shape, values.dtype)).reshape(-1)[:] = values.repeat(edges[1:] - edges[:-1])
    return segments
