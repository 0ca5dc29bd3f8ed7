"""Where each part of an exchange starts in each spill. That is spills times parts, so a large table is kept on disk."""

import tempfile
import threading
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from shardmr.storage.location import Location

_ROWS_TOGETHER = 128
_MEMORY_BYTES = 4 * 2**20


class OffsetTable:
    """It is filled a spill at a time, in any order, and read a part at a time."""

    def __init__(self, spills: Sequence[Location], rows: Iterable[tuple[int, Any]]) -> None:
        """Each row has a spill's number, and its offset of each boundary between parts, with the first and the last."""
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, prefix="shardmr-")  # noqa: SIM115 - closed with this object
        self._spills, self._lock = spills, threading.Lock()
        self._groups: list[tuple[int, tuple[int, ...]]] = []
        self.sizes: Any = 0
        """Each part's bytes."""
        arrays = ((number, np.asarray(offsets, np.int64)) for number, offsets in rows)
        while group := dict(islice(arrays, _ROWS_TOGETHER)):
            by_boundary = np.stack(list(group.values()), 1)
            self.sizes += np.diff(by_boundary.sum(axis=1))
            self._groups.append((self._file.tell(), tuple(group)))
            self._file.write(by_boundary.tobytes())

    def ranges(self, part: int) -> list[tuple[Location, int, int]]:
        found: list[tuple[int, int, int]] = []
        for start, numbers in self._groups:
            with self._lock:
                self._file.seek(start + 8 * part * len(numbers))
                edges = np.frombuffer(self._file.read(16 * len(numbers)), np.int64).reshape(2, -1)
            found += zip(numbers, *edges.tolist(), strict=True)
        return [(self._spills[number], start, end) for number, start, end in sorted(found) if start < end]

    def __del__(self) -> None:
        self._file.close()
