"""Take a loop apart into its epochs or windows, or compute all of it now."""

from collections.abc import Generator, Iterable, Iterator
from itertools import groupby
from typing import Any

from shardmr.errors import UsageError
from shardmr.ops.across import Branch
from shardmr.ops.sources import Generated, Part, Samples, numbered_name
from shardmr.ops.spool import Blobs, Kept, freeze
from shardmr.pipeline.flow import Mark, Unread
from shardmr.pipeline.loop import walking
from shardmr.pipeline.repeats import KEPT_BYTES
from shardmr.storage.location import Location
from shardmr.storage.records import Origin
from shardmr.storage.stored import Tally


def apart(branch: Branch, by_window: bool) -> Generator["Stretch", None, None]:
    """Each epoch's samples, or each window's."""
    with walking(branch, by_epoch=not by_window) as flow:
        for _, blocks in groupby(flow, lambda entry: entry[0].scope if by_window else entry[0].epoch):
            yield (stretch := Stretch(blocks))
            stretch.keep()


class Stretch:
    """Some consecutive blocks of a loop, to be iterated once. If the loop moves on first, they are kept."""

    def __init__(self, blocks: Iterator[tuple[Mark, Iterable[Any]]]) -> None:
        self._blocks: Iterable[tuple[Mark, Iterable[Any]]] = blocks
        self._state = "new"

    def keep(self) -> None:
        if self._state == "new":
            self._blocks, self._state = (
                [(mark, Unread(part, mark.where())) for mark, part in kept(self._blocks)],
                "kept",
            )
        else:
            self._state = "passed"

    def __call__(self) -> Samples:
        if self._state not in ("new", "kept"):
            raise UsageError("An epoch or a window can be iterated only once. To keep its samples, make a list of it.")
        self._state = "begun"
        for _, block in self._blocks:
            for sample in block:
                yield sample
                if self._state == "passed":
                    raise UsageError("The loop has moved on from this epoch or window. Finish one before the next.")


class Once(Generated):
    """A stretch as a source."""

    is_portable = is_repeatable = False

    def origin(self, folder: Location) -> Origin:
        return Origin("", None)

    def samples(self, tally: Tally) -> Samples:
        yield from self._make()


def kept(blocks: Iterable[tuple[Mark, Iterable[Any]]]) -> Iterator[tuple[Mark, Part]]:
    blobs = Blobs(KEPT_BYTES)
    for mark, block in blocks:
        start = len(blobs)
        blobs.extend(map(freeze, block))
        yield mark, Kept(mark.block, blobs, start)


def executed(branch: Branch) -> list[Part]:
    """All the samples, computed now."""
    with walking(branch) as flow:
        parts = [part for _, part in kept(flow)] or [Kept("", Blobs(0))]
    for number, part in enumerate(parts):
        part.name = numbered_name(number)
    return parts
