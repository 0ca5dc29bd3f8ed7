"""Helpers for a million items, which as plain objects would take gigabytes and much of the collector's time."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Lazy(Sequence[T]):
    """`make` of each of `keys`. Each access makes the item anew, so a change to it does not last."""

    def __init__(self, make: Callable[[Any], T], keys: Sequence[Any]) -> None:
        self._make, self._keys = make, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[T]:
        return map(self._make, self._keys)

    def __getitem__(self, at: Any) -> Any:
        return Lazy(self._make, self._keys[at]) if isinstance(at, slice) else self._make(self._keys[at])


@contextmanager
def collector_paused() -> Iterator[None]:
    """While objects for very many shards are made. Python would look through them all again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
