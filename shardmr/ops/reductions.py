"""Reductions as ops: the user's own, by key, and the ready-made ones."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardmr.common.errors import FieldError, SampleError, UsageError
from shardmr.formats.entries import values_in
from shardmr.formats.names import is_pattern, matching
from shardmr.image.transforms import image_fields
from shardmr.ops import keys
from shardmr.ops.base import Op, describe
from shardmr.ops.failures import Caught
from shardmr.ops.keys import Key

_folding = threading.local()


class Fold(Op, id="Fold"):
    init: Callable[[], Any]
    step: Callable[[Any, Any], Any]
    combine: Callable[[Any, Any], Any]
    title: str = ""

    runs_user_code = ends_samples = True

    def __post_init__(self) -> None:
        if not all(map(callable, (self.init, self.step, self.combine))):
            raise UsageError(
                "init, step and combine must be functions. init makes the starting value, as in init=list."
            )

    def __str__(self) -> str:
        return self.title or f"reduce({describe(self.step)})"

    def start(self) -> Any:
        return self.init()

    @contextmanager
    def folding(self) -> Iterator[list[Any]]:
        """A list of one value, into which this op folds the samples that it gets in this thread."""
        _folding.state = [self.start()]
        try:
            yield _folding.state
        finally:
            del _folding.state

    def function(self) -> Callable[..., Any]:
        def fold(sample: Any) -> bool:
            _folding.state[0] = self._folded(_folding.state[0], sample)
            return True

        return fold

    def combined(self, first: Any, second: Any) -> Any:
        try:
            return _returned(self.combine(first, second), "combine", first)
        except Exception as error:
            raise SampleError(f"combine, of {self}, failed: {Caught.of(error).summary}") from error

    def _folded(self, state: Any, sample: Any) -> Any:
        return _returned(self.step(state, sample), "step", state)


def _returned(value: Any, name: str, before: Any) -> Any:
    if value is None and before is not None:
        raise FieldError(f"{name} returned None. Return the value, even if it was changed in place.")
    return value


class FoldBy(Fold, id="FoldBy"):
    """Keeps a value for each key, so that only those travel."""

    key: Key = ""

    def __str__(self) -> str:
        return self.title or f"reduce_by({keys.name_of(self.key)}, {describe(self.step)})"

    def start(self) -> Any:
        return {}

    def combined(self, first: Any, second: Any) -> Any:
        for key, value in second.items():
            first[key] = super().combined(first[key], value) if key in first else value
        return first

    def _folded(self, state: Any, sample: Any) -> Any:
        key = keys.value_of(self.key, sample)
        state[key] = super()._folded(state[key] if key in state else self.init(), sample)
        return state


def add_one(count: int, sample: Any) -> int:
    return count + 1


@dataclass(frozen=True)
class ChannelStats:
    """The mean and standard deviation of each channel, over all pixels, on a scale from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    images: int
    pixels: int


@dataclass(frozen=True)
class ChannelSums:
    """Sums of 8-bit values and their squares. As integers they are exact, however they are combined."""

    images: int = 0
    pixels: int = 0
    sums: tuple[int, ...] = (0,)
    squares: tuple[int, ...] = (0,)

    def __add__(self, other: "ChannelSums") -> "ChannelSums":
        channels = max(len(self.sums), len(other.sums))  # among colour images, a grey one counts in each channel

        def added(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(first[at % len(first)] + second[at % len(second)] for at in range(channels))

        sums, squares = added(self.sums, other.sums), added(self.squares, other.squares)
        return ChannelSums(self.images + other.images, self.pixels + other.pixels, sums, squares)

    def with_image(self, sample: Any, field: str | None) -> "ChannelSums":
        """With a pattern, or in a packed row, a sample may have any number."""
        if not isinstance(sample, dict):
            return self._with(sample)
        names = (
            matching(sample, field) if field and is_pattern(field) else image_fields(sample, field, "channel_stats")[:1]
        )
        return functools.reduce(ChannelSums._with, (own for name in names for own in values_in(sample[name])), self)

    def _with(self, image: Any) -> "ChannelSums":
        import numpy as np

        from shardmr.formats.codecs.images import grey_or_rgb

        array = grey_or_rgb(image)
        levels = np.arange(256, dtype=np.int64)
        counts = np.array([np.bincount(array[:, :, at].ravel(), minlength=256) for at in range(array.shape[2])])
        return self + ChannelSums(
            1, array[:, :, 0].size, tuple((counts @ levels).tolist()), tuple((counts @ levels**2).tolist())
        )

    def stats(self) -> ChannelStats:
        if not self.pixels:
            raise UsageError("The dataset has no images to take statistics of.")
        scale = 255 * self.pixels
        spreads = (
            math.sqrt(self.pixels * square - total**2) for total, square in zip(self.sums, self.squares, strict=True)
        )
        mean, std = tuple(total / scale for total in self.sums), tuple(spread / scale for spread in spreads)
        return ChannelStats(mean, std, self.images, self.pixels)
