"""Byte strings in memory, which move to a temporary file when they grow many."""

import os
import tempfile
from array import array
from collections.abc import Iterable
from typing import Any

from shardmr.storage.backends.errors import storage_error

_READ_AHEAD = 2**16


class Blobs:
    """Byte strings by their number. The first `memory` bytes stay in memory. One thread may add, while any reads."""

    def __init__(self, memory: float, folder: str | None = None) -> None:
        self._room, self._folder = memory, folder
        self._held: list[bytes] = []
        self._file: Any = None
        self._ends = array("q", [0])
        self._flushed = 0
        self._last_read = 0, b""
        """Where it began in the file, and what it gave."""

    def __len__(self) -> int:
        return len(self._held) + len(self._ends) - 1

    def __del__(self) -> None:
        if self._file:
            self._file.raw.close()

    def append(self, blob: bytes) -> None:
        self._room -= len(blob) + 64
        if self._room >= 0:
            return self._held.append(blob)
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="shardmr-", dir=self._folder)  # noqa: SIM115
            self._ends.append(self._ends[-1] + self._file.write(blob))
        except OSError as error:
            raise self._explain(error) from None

    def extend(self, blobs: Iterable[bytes]) -> None:
        for blob in blobs:
            self.append(blob)

    def bytes_from(self, start: int) -> int:
        return sum(map(len, self._held[start:])) + self._ends[-1] - self._ends[max(start - len(self._held), 0)]

    def __getitem__(self, at: int) -> bytes:
        if at < len(self._held):
            return self._held[at]
        at -= len(self._held)
        start, end, (first, data) = self._ends[at], self._ends[at + 1], self._last_read
        if first <= start and end <= first + len(data):
            return data[start - first : end - first]
        try:
            if at >= self._flushed:
                count = len(self._ends) - 1
                self._file.flush()
                self._flushed = count
            is_in_order = first <= start <= first + len(data)
            data = os.pread(self._file.fileno(), max(end - start, _READ_AHEAD * is_in_order), start)
        except OSError as error:
            raise self._explain(error) from None
        self._last_read = start, data[:_READ_AHEAD]
        return data[: end - start]

    def _explain(self, error: OSError) -> Exception:
        where = self._folder or f"{tempfile.gettempdir()} (set TMPDIR to use another folder)"
        return storage_error(error, "spill to", where, {})
