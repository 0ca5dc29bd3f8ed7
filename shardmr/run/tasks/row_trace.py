"""Follows a part's rows through a task, so that a later task can run only those that failed.

A *row* is a sample of the part, or an input that the part could make no sample of.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any


class RowTrace:
    """A sample's *position* counts the samples that went into the ops. With `only`, those are just these rows."""

    def __init__(self, only: Collection[int] | None = None) -> None:
        self.only = only
        self.origins = array("q")
        """For each result so far, the position of the sample that it came from."""
        self._rows = 0
        self._left_out: list[int] = []  # for each row that was no sample, how many samples came before it
        self._numbers = array("q")
        self._failed: list[int] = []

    def entering(self, samples: Iterator[Any]) -> Iterator[Any]:
        def is_wanted(_: Any) -> bool:
            row, self._rows = self._rows, self._rows + 1
            if self.only is not None and row in self.only:
                self._numbers.append(row - len(self._left_out))
            return self.only is None or row in self.only

        return filter(is_wanted, samples)

    def reject(self) -> bool:
        """Note a row that is no sample. Returns whether it is one of those that are wanted."""
        row, self._rows = self._rows, self._rows + 1
        self._left_out.append(row - len(self._left_out))
        if is_wanted := self.only is None or row in self.only:
            self._failed.append(row)
        return is_wanted

    def fail(self, position: int) -> None:
        self._failed.append(self.row(position))

    def number(self, position: int) -> int:
        """The position that a sample would have among all of the part's."""
        return position if self.only is None else self._numbers[position]

    def row(self, position: int) -> int:
        return (number := self.number(position)) + bisect_right(self._left_out, number)

    def failed_at(self) -> dict[int, int]:
        """Each failed row in order, with the number of results before it."""
        rows = sorted(self._failed)
        return dict(
            zip(rows, accumulate((bisect_left(self.origins, row, key=self.row) for row in rows), max), strict=True)
        )
