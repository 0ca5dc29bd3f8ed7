"""Memory in which a child builds arrays, so that its parent gets them without a copy.

A segment is an anonymous file: it takes no room in /dev/shm, and goes with the last process that has it. The parent
lends one for each call, and lends it again only when every array in it is gone. Without one, arrays go by the socket.
"""

import itertools
import math
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

_ALIGNMENT = 64
_LEAST_BYTES = 2**16  # less is sent quicker than it is shared
_numbers = itertools.count()


class Segment:
    def __init__(self, size: int) -> None:
        self.number, self.size, self.descriptor = next(_numbers), size, os.memfd_create("shardmr-batch")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        self._memory = mmap.mmap(self.descriptor, size)


class Segments:
    """The parent's side: at most `most` segments, each as large as the largest reply so far. Any thread may use it."""

    def __init__(self, most: int) -> None:
        self._room = threading.Semaphore(most if hasattr(os, "memfd_create") else 0)
        self._free: deque[Segment] = deque()
        self._size = 0

    def expect(self, size: int) -> None:
        """A reply had so many bytes of arrays."""
        if size > max(self._size, _LEAST_BYTES):
            self._size = size + size // 4 + 2**16  # pages that stay unused cost nothing

    def borrow(self) -> tuple[Segment, Any] | None:
        """A segment and its bytes. It is free again once that array, and every view of it, is gone."""
        segment = None
        with suppress(IndexError):
            while (segment := self._free.pop()).size < self._size:
                segment = None
                self._room.release()
        if segment is None:
            if not self._size or not self._room.acquire(blocking=False):
                return None
            try:
                segment = Segment(self._size)
            except OSError:  # such as a limit on the size of files, or on their number
                return None
        whole = np.frombuffer(segment._memory, np.uint8)
        # It holds these weakly, so that a batch that is kept does not keep all the other segments.
        weakref.finalize(whole, _give_back, weakref.ref(self), segment, _forks).atexit = False
        return segment, whole


def _give_back(owner: "weakref.ref[Segments]", segment: Segment, forks: int) -> None:
    if (segments := owner()) and forks == _forks:
        segments._free.append(segment)
    elif segments:  # a process that was forked meanwhile may still hold the batch
        segments._room.release()


def _note_fork() -> None:
    global _forks
    _forks += 1


_forks = 0
os.register_at_fork(before=_note_fork)


class Arena:
    """The child's side: it hands out the bytes of the segment that it was lent."""

    def __init__(self) -> None:
        self._mapped: dict[int, Any] = {}
        self._whole: Any = None
        self._used = 0

    def start(self, number: int | None, descriptor: int | None) -> None:
        """Use this segment for the next call, or none. The parent sends the descriptor only the first time."""
        if number is not None and descriptor is not None:
            self._mapped[number] = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
            os.close(descriptor)
        self._whole, self._used = None if number is None else self._mapped[number], 0

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            del self._mapped[number]

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """As `np.empty`, in the segment if there is room."""
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if self._whole is None or dtype.kind not in "biufc" or not 0 < size <= len(self._whole) - start:
            return np.empty(shape, dtype)
        self._used += size + -size % _ALIGNMENT
        return self._whole[start : start + size].view(dtype).reshape(shape)

    def offset_of(self, buffer: memoryview) -> int | None:
        """Where some bytes lie in the segment, if they do."""
        if self._whole is None or not buffer.nbytes:
            return None
        offset = np.frombuffer(buffer, np.uint8).ctypes.data - self._whole.ctypes.data
        return offset if 0 <= offset < len(self._whole) else None


arena = Arena()
