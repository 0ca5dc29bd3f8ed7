"""The weights of a mix, as they change with the number of samples handed out."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from shardmr.common.errors import UsageError

Weights = Iterable[float] | Mapping[str, float]


class Schedule:
    """Weights for `mix` that change during a stream or a loop.

        shardmr.Schedule({0: [0.9, 0.1], 50_000_000: [0.5, 0.5]})

    Args:
        points: For a number of samples handed out on all ranks, the weights from then on. The first is 0. Packed rows
            count as samples.
        interpolate: Move in a straight line from each point's weights to the next one's.
    """

    def __init__(self, points: Mapping[int, Weights], interpolate: bool = False) -> None:
        def is_count(start: Any) -> bool:
            return (isinstance(start, Integral) or (isinstance(start, float) and start.is_integer())) and int(
                start
            ) >= 0

        is_sound = isinstance(points, Mapping) and 0 in points and all(map(is_count, points))
        if not (is_sound and all(isinstance(own, Iterable) for own in points.values())):
            raise UsageError(
                f"A Schedule takes weights by numbers of samples, from 0 on, as in {{0: [9, 1], 1000: [1, 1]}}: got {points!r:.99}."
            )
        self._starts, self._interpolates = tuple(sorted(map(int, points))), bool(interpolate)
        self._weights: list[Any] = [
            own if isinstance(own := points[at], Mapping) else tuple(own) for at in self._starts
        ]

    def __repr__(self) -> str:
        return f"Schedule({dict(zip(self._starts, self._weights, strict=True))}{', interpolate=True' * self._interpolates})"


class Shares:
    """A mix's weights over time, checked, with each point's adding up to 1. Fixed weights are one point."""

    def __init__(self, weights: Schedule | Weights, names: Sequence[Any]) -> None:
        schedule = weights if isinstance(weights, Schedule) else Schedule({0: weights})
        self.starts, self.interpolates = schedule._starts, schedule._interpolates
        self.points = [_shares(own, names) for own in schedule._weights]

    def __repr__(self) -> str:
        return repr((self.starts, self.interpolates, self.points))

    def at(self, samples: float, just_before: bool = False) -> Sequence[float]:
        point = max(bisect_right(self.starts, samples - 0.5 * just_before) - 1, 0)
        if not self.interpolates or point + 1 == len(self.starts):
            return self.points[point]
        way = (samples - self.starts[point]) / (self.starts[point + 1] - self.starts[point])
        return [low * (1 - way) + high * way for low, high in zip(*self.points[point : point + 2], strict=True)]

    def without_unused(self) -> list[bool]:
        """Drop the datasets that never have a weight, and say which stay."""
        are_used = list(map(any, zip(*self.points, strict=True)))
        self.points = [tuple(share for share, stays in zip(own, are_used, strict=True) if stays) for own in self.points]
        return are_used


def _shares(weights: Any, names: Sequence[Any]) -> tuple[float, ...]:
    if isinstance(weights, Mapping):
        if weights.keys() != set(names):
            raise UsageError(
                f"The weights are for {list(weights)}, and the mix has {list(names)}. Give one to each of those."
            )
        weights = [weights[name] for name in names]
    are_numbers = all(isinstance(share, Real) and 0 <= float(share) < math.inf for share in weights)
    if len(weights) != len(names) or not are_numbers or not any(weights):
        raise UsageError(
            f"mix needs a weight of 0 or more for each of its {len(names)} datasets, not all 0: got {list(weights)}."
        )
    return tuple(float(share / sum(weights)) for share in weights)
