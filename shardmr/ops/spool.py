"""Samples held in memory, which move to a temporary file when they grow large."""

import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from shardmr.common.errors import FieldError, nested_error
from shardmr.formats.kinds import list_tags, restore_tags
from shardmr.storage.backends.errors import storage_error


def freeze(value: Any) -> bytes:
    """Any value, exactly. Bytes are not re-encoded, and decoded values are not encoded. Tags follow the pickle."""
    try:
        data = pickle.dumps(value, 5)
    except RecursionError:
        raise nested_error(value) from None
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        try:
            data = cloudpickle.dumps(value, 5)
        except Exception as error:
            raise FieldError(f"A sample cannot be kept for later, since it cannot be pickled: {error}.") from error
    tags = list_tags(value)
    return b"%b%b%020d" % (data, pickle.dumps(tags, 5), len(data)) if tags else data


def without_tags(frozen: bytes) -> bytes:
    return frozen if frozen.endswith(pickle.STOP) else frozen[: int(frozen[-20:])]


def thaw(frozen: bytes) -> Any:
    value = pickle.loads(frozen)
    return value if frozen.endswith(pickle.STOP) else restore_tags(value, pickle.loads(frozen[int(frozen[-20:]) :]))


class Blobs:
    """Byte strings by their number. The first `memory` bytes stay in memory."""

    def __init__(self, memory: float, folder: str | None = None) -> None:
        self._room, self._folder = memory, folder
        self._held: list[bytes] = []
        self._file: Any = None
        self._ends = array("q", [0])
        self._is_flushed = True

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
        self._is_flushed = False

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
            if not self._is_flushed:
                self._file.flush()
                self._is_flushed = True
            return os.pread(self._file.fileno(), self._ends[at + 1] - self._ends[at], self._ends[at])
        except OSError as error:
            raise self._explain(error) from None

    def _explain(self, error: OSError) -> Exception:
        where = self._folder or f"{tempfile.gettempdir()} (set TMPDIR to use another folder)"
        return storage_error(error, "spill to", where, {})


class Spool(Sequence[Any]):
    """Each access gives a fresh copy, so that changing a sample does not change the spool."""

    def __init__(self, memory: float) -> None:
        self.blobs = Blobs(memory)

    def __len__(self) -> int:
        return len(self.blobs)

    def __getitem__(self, at: Any) -> Any:
        chosen = range(len(self))[at]
        return [self[number] for number in chosen] if isinstance(chosen, range) else thaw(self.blobs[chosen])
