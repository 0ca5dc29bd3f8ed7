"""Quantiles and a histogram of any number of numbers, in bounded memory."""

import math
from array import array
from typing import Any

_EXACT = 2**20
_QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
_BINS = 20
_INFINITE = 1e150  # a larger number has no square


class Numbers:
    """Past 2^20 values, every other one in sorted order is kept with twice the weight. Ranks are then off by about 0.001%."""

    def __init__(self) -> None:
        self._levels = [array("d")]
        self._low, self._high, self._not_finite, self._are_whole = math.inf, -math.inf, 0, True

    def add(self, value: float) -> None:
        self._levels[0].append(value)
        if len(self._levels[0]) > _EXACT:
            self._compact()

    def extend(self, values: Any) -> None:
        self._levels[0].frombytes(values.astype(float).tobytes())
        self._compact()

    def absorb(self, other: "Numbers") -> None:
        self._levels += [array("d") for _ in other._levels[len(self._levels) :]]
        for ours, theirs in zip(self._levels, other._levels, strict=False):
            ours.extend(theirs)
        self._low, self._high = min(self._low, other._low), max(self._high, other._high)
        self._not_finite, self._are_whole = self._not_finite + other._not_finite, self._are_whole and other._are_whole
        self._compact()

    def summary(self) -> dict[str, Any]:
        """`count` is of the finite values. Whole numbers get bins that start at whole numbers."""
        import numpy as np

        levels = [self._finite(at) for at in range(len(self._levels))]
        values, weights = np.concatenate(levels), np.repeat(2 ** np.arange(len(levels)), [*map(len, levels)])
        found: dict[str, Any] = {"count": int(weights.sum()), "not_finite": self._not_finite}
        if not len(values):
            return found
        low, high, mean = self._low, self._high, float(np.average(values, weights=weights))
        if levels[1:]:
            order = np.argsort(values)
            quantiles = np.interp(_QUANTILES, np.cumsum(weights[order]) / weights.sum(), values[order])
        else:
            quantiles = np.quantile(values, _QUANTILES)
        if self._are_whole and high - low < 2**50:
            step = (high - low) // _BINS + 1
            edges = low + step * np.arange((high - low) // step + 2)
        else:
            edges = np.linspace(low, high, _BINS + 1 if high > low else 2)
        return found | {
            "mean": mean, "std": float(np.average((values - mean) ** 2, weights=weights) ** 0.5), "min": low, "max": high,
            "quantiles": dict(zip(_QUANTILES, quantiles.tolist(), strict=True)), "whole": self._are_whole,
            "histogram": {"edges": edges.tolist(), "counts": np.histogram(values, edges, weights=weights)[0].tolist()},
        }  # fmt: skip

    def _finite(self, level: int) -> Any:
        """A level's values, once what must be known exactly is noted of them."""
        import numpy as np

        values = (everything := np.array(self._levels[level]))[abs(everything) < _INFINITE]
        self._levels[level], self._not_finite = (
            array("d", values.tobytes()),
            self._not_finite + len(everything) - len(values),
        )
        self._low, self._high = float(values.min(initial=self._low)), float(values.max(initial=self._high))
        self._are_whole &= bool((values == values.round()).all())
        return values

    def _compact(self) -> None:
        for at, level in enumerate(self._levels):  # which grows on the way
            if len(level) > _EXACT:
                (values := self._finite(at)).sort()
                self._levels += [array("d")] * (at + 1 == len(self._levels))
                odd = len(values) % 2
                self._levels[at + 1].frombytes(values[odd + at % 2 :: 2].tobytes())
                self._levels[at] = array("d", values[:odd].tobytes())
