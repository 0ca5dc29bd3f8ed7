"""Takes a loop apart into its epochs or windows, or computes all of it now."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby, islice
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.ops.loop_ops import KEPT_BYTES
from shardmr.ops.spool import freeze
from shardmr.run.loops.blocks import BlockId, LazyBlock
from shardmr.run.loops.iterate import open_blocks
from shardmr.sources.base import Part, Pipeline, Samples, numbered_name
from shardmr.sources.memory import Generated, MemoryPart
from shardmr.storage.blobs import Blobs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

Blocks = Iterable[tuple[BlockId, Iterable[Any]]]


def epochs_or_windows(pipeline: Pipeline, by_window: bool) -> Generator["BlockRun", None, None]:
    """Each epoch's samples, or each window's."""
    with closing(_groups(pipeline, by_window)) as groups:
        for number, blocks in enumerate(groups):
            run = BlockRun(blocks)
            try:
                yield run
                run.move_on(lambda: [(block_id, LazyBlock(part, block_id.where())) for block_id, part in kept(blocks)])  # noqa: B023
            except BaseException:
                # The loop ends here, with its threads. If this run of blocks is wanted after all, a new loop gets to it.
                run.move_on(functools.partial(_again, pipeline, by_window, number))
                raise


def _groups(pipeline: Pipeline, by_window: bool) -> Generator[Blocks, None, None]:
    with open_blocks(pipeline, by_epoch=not by_window) as stream:
        for _, blocks in groupby(stream, lambda entry: entry[0].scope if by_window else entry[0].epoch):
            yield blocks


def _again(pipeline: Pipeline, by_window: bool, number: int) -> Blocks:
    with closing(_groups(pipeline, by_window)) as groups:
        yield from next(islice(groups, number, None), ())


class BlockRun:
    """Some consecutive blocks of a loop, to be iterated once."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._is_begun, self._is_passed = blocks, False, False

    def move_on(self, replacement: Callable[[], Blocks]) -> None:
        self._is_passed = self._is_begun
        self._blocks = () if self._is_begun else replacement()

    def __call__(self) -> Samples:
        if self._is_begun:
            raise UsageError("An epoch or a window can be iterated only once. To keep its samples, make a list of it.")
        self._is_begun = True
        for _, block in self._blocks:
            for sample in block:
                yield sample
                if self._is_passed:
                    raise UsageError("The loop has moved on from this epoch or window. Finish one before the next.")


class LoopSamples(Generated):
    """The samples of another loop in this process."""

    is_portable = is_repeatable = False
    is_computed = True

    def origin(self, folder: Location) -> Origin:
        return Origin("", None)

    def samples(self, context: ReadContext) -> Samples:
        yield from self._make()


def kept(blocks: Blocks) -> Iterator[tuple[BlockId, Part]]:
    blobs = Blobs(KEPT_BYTES)
    for block_id, block in blocks:
        start = len(blobs)
        blobs.extend(map(freeze, block))
        (part := MemoryPart(block_id.block, blobs, start)).epoch = block_id.epoch
        yield block_id, part


def executed(pipeline: Pipeline) -> list[Part]:
    """All the samples, computed now."""
    with open_blocks(pipeline) as stream:
        parts = [part for _, part in kept(stream)] or [MemoryPart("", Blobs(0))]
    for number, part in enumerate(parts):
        part.name = numbered_name(number)
    return parts
