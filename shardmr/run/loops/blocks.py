"""What passes between the ops of a loop: blocks of samples, usually one a shard, each with its epoch and window.

A block must be used up or dropped before the next is asked for. Only a `LazyBlock` may be kept for later.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from shardmr.common import spans
from shardmr.common.errors import ShardmrError
from shardmr.common.spans import Where
from shardmr.common.threads import Concurrency, StopFlag, bounded_map
from shardmr.sources.base import Part, Pipeline, Samples
from shardmr.storage.shard_reader import ReadContext


class BlockId(NamedTuple):
    epoch: int
    window: object
    block: str

    @property
    def scope(self) -> object:
        """Equal for the blocks that a shuffle may mix."""
        return self.epoch if self.window is None else self.window

    def where(self, runner: str = "loop") -> Where:
        return Where(self.block, self.epoch, runner)


Blocks = Generator[tuple[BlockId, Iterable[Any]], None, None]
Pairs = Generator[tuple[BlockId, Any], None, None]
MakeBlocks = Callable[[int], Blocks]
"""Starts the blocks, given the number of their first epoch."""


@dataclass(frozen=True)
class LazyBlock:
    """A block that can be read later, or elsewhere."""

    part: Part
    where: Where

    def __iter__(self) -> Samples:
        samples = self.part.samples(ReadContext())
        is_cached = self.part.is_computed and self.part.is_repeatable and spans.recording()
        return spans.timed(samples, self.where, "cache") if is_cached else reading(samples, self.where)


def reading(samples: Any, where: Where) -> Any:
    return spans.timed(samples, where, "read", first="open") if spans.recording() else samples


@dataclass
class InputCount:
    """How many samples a loop's source has: as far as that is `known` beforehand, and as far as the loop has `seen`."""

    known: int | None = None
    seen: int = 0
    tallies: list[tuple[str, int]] = field(default_factory=list)
    """What the loop's ops have counted, and its consumer has yet to add up."""

    def counting(self, samples: Iterable[Any]) -> Iterator[Any]:
        for sample in samples:
            self.seen += 1
            yield sample


@dataclass
class IterationContext:
    """What the steps of one loop share."""

    samples: Callable[[Pipeline, "IterationContext", int], Samples]
    """Runs a dataset within this loop."""
    seed: object = 0
    by_epoch: bool = False
    """Whether the consumer takes the epochs apart."""
    client: Any = None
    """If set, it replaces every op's own."""
    budget: float = 0
    """Bytes for each tuned step."""
    input_count: InputCount | None = None
    set_aside: Callable[[dict[str, Any], ShardmrError], None] | None = None
    """A job's way to take a source's bad input as a failed sample."""
    sighted: set[str] = field(default_factory=set)
    """The names of all the tallies so far."""
    resources: ExitStack = field(default_factory=ExitStack)
    runners: dict[int, Any] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    stop: StopFlag = field(default_factory=StopFlag)

    def tally(self, counts: Sequence[tuple[str, int]]) -> None:
        self.sighted.update(map(itemgetter(0), counts))
        if self.input_count:
            self.input_count.tallies.extend(counts)

    def salt(self, epoch: int) -> object:
        return (self.seed, epoch) if epoch else self.seed


def flattened(stream: Blocks) -> Pairs:
    with closing(stream):
        for block_id, block in stream:
            for sample in block:
                yield block_id, sample


def regrouped(pairs: Generator[tuple[BlockId, Any], None, None]) -> Blocks:
    with closing(pairs):
        for block_id, group in groupby(pairs, itemgetter(0)):
            yield block_id, map(itemgetter(1), group)


def rejoined(pieces: Blocks) -> Blocks:
    """One block of each run of pieces with the same id."""
    with closing(regrouped(pieces)) as groups:
        for block_id, lists in groups:
            yield block_id, chain.from_iterable(lists)


def within_scopes(stream: Blocks, reorder: Callable[[Iterator[Any], BlockId], Iterable[Any]]) -> Pairs:
    """Reorder the samples of each window, or of each epoch. The blocks keep their sizes."""
    with closing(flattened(stream)) as pairs:
        for _, group in groupby(pairs, lambda pair: pair[0].scope):
            block_ids: deque[BlockId] = deque()
            first = next(group)
            for sample in reorder(_noting(chain([first], group), block_ids), first[0]):
                yield block_ids.popleft(), sample


def _noting(pairs: Iterable[tuple[BlockId, Any]], block_ids: deque[BlockId]) -> Iterator[Any]:
    for block_id, sample in pairs:
        block_ids.append(block_id)
        yield sample


def opened_ahead(parts: Sequence[Part], context: ReadContext) -> Generator[Samples, None, None]:
    """Each part's samples. While one is read, the next is opened on a thread if that takes a download."""

    def is_slow(part: Part) -> bool:
        return part.shard is not None and not (part.is_nearby or part.shard.is_once or part.shard.producer)

    if len(parts) < 2 or not all(map(is_slow, parts)):
        yield from (part.samples(context) for part in parts)
        return
    stop = StopFlag()

    def start(part: Part) -> Samples:
        samples = part.samples(ReadContext(check=stop.check))
        return _resume(list(islice(samples, 1)), samples)

    with closing(bounded_map(start, parts, Concurrency(1, 1))) as opened:
        try:
            yield from (samples for samples in opened)
        finally:
            stop.set()


def _resume(first: list[Any], rest: Samples) -> Samples:
    yield from first
    yield from rest
