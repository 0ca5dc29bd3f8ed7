"""Byte strings in memory, which move to a temporary file when they grow many."""

import os
import tempfile
from array import array
from collections.abc import Iterable
from typing import Any

from shardmr.storage.backends.errors import storage_error


class Blobs:
    """Byte strings by their number. The first `memory` bytes stay in memory. One thread may add, while any reads."""

    def __init__(self, memory: float, folder: str | None = None) -> None:
        self._room, self._folder = memory, folder
        self._held: list[bytes] = []
        self._file: Any = None
        self._ends = array("q", [0])
        self._flushed = 0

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
        try:
            if at >= self._flushed:
                count = len(self._ends) - 1
                self._file.flush()
                self._flushed = count
            return os.pread(self._file.fileno(), self._ends[at + 1] - self._ends[at], self._ends[at])
        except OSError as error:
            raise self._explain(error) from None

    def _explain(self, error: OSError) -> Exception:
        where = self._folder or f"{tempfile.gettempdir()} (set TMPDIR to use another folder)"
        return storage_error(error, "spill to", where, {})
