"""Packs stored tokens straight into a batch. An earlier batch, made the usual way, shows what this one is like."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardmr.common import spans
from shardmr.formats.codecs.arrays import npy_view
from shardmr.loader.order.batching import START, STARTS_ROW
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
        pack, keys, targets, at, number = self._pack, list[str](), list[tuple[int, int, int]](), 0, 0
        shape = int(np.count_nonzero(places[:, STARTS_ROW])), pack.length
        segments, gaps = arena.empty(shape, np.dtype(np.int32)), list[slice]()
        flat = segments.reshape(-1)
        for sample, starts_row, (start, stop) in zip(
            samples, places[:, STARTS_ROW].tolist(), places[:, START:].tolist(), strict=True
        ):
            if starts_row:
                gaps += [slice(at, len(keys) * pack.length)] if at < len(keys) * pack.length else []
                at = len(keys) * pack.length
                keys.append(f"{sample['__key__']}_{start}")
                number = 0
            targets.append((at, start, stop))
            number += 1
            flat[at : (at := at + stop - start)] = number
        gaps.append(slice(at, None))
        made: dict[str, Any] = {"__key__": keys}
        lengths = None
        for name, pad, end in zip(pack.fields, pack.pads, pack.ends or [None] * len(pack.fields), strict=True):
            like, arrays = self._like[name], [npy_view(sample[name]) for sample in samples]
            if {(own.ndim, own.dtype) for own in arrays} != {(1, like.array.dtype)}:  # type: ignore[union-attr]
                return None
            if (own := list(map(len, arrays))) != (lengths := lengths or own):  # type: ignore[arg-type]
                return None
            made[name] = replace(like, array=_rows(arrays, targets, gaps, shape, pad, end))
        beyond = np.array(lengths) + bool(pack.ends) - places[:, START + 1]
        if beyond.min() < 0 or (beyond.any() and not pack.splits):
            return None
        for gap in gaps:
            flat[gap] = 0
        return made | {SEGMENTS: replace(self._like[SEGMENTS], array=segments)}


def _rows(
    arrays: list[Any],
    targets: list[tuple[int, int, int]],
    gaps: list[slice],
    shape: tuple[int, int],
    pad: float,
    end: float | None,
) -> Any:
    flat = (rows := arena.empty(shape, arrays[0].dtype)).reshape(-1)
    for array, (at, start, stop) in zip(arrays, targets, strict=True):
        piece = array[start:stop]
        flat[at : at + len(piece)] = piece
        if end is not None and stop > len(array):
            flat[at + len(piece)] = end
    for gap in gaps:
        flat[gap] = pad
    return rows
