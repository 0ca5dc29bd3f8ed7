"""What passes between the steps of a loop: blocks of samples, each with its epoch and its window.

A block must be used up, or dropped, before the next is asked for. Only an `Unread` one may be held.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

from shardmr import spans
from shardmr.errors import JobError
from shardmr.ops.base import Kind, Op
from shardmr.sources.base import Branch, Part, Samples
from shardmr.sources.memory import Kept
from shardmr.sources.shards import ShardPart
from shardmr.spans import Where
from shardmr.storage.shard_reader import Tally
from shardmr.threads import Pace, bounded_map

LINGER_SECONDS = 2.0
"""How long leaving a loop waits for a call that is under way."""


class Mark(NamedTuple):
    epoch: int
    window: object
    block: str

    @property
    def scope(self) -> object:
        """Equal for the blocks that a shuffle may mix."""
        return self.epoch if self.window is None else self.window

    def where(self, runner: str = "loop") -> Where:
        return Where(self.block, self.epoch, runner)


Flow = Generator[tuple[Mark, Iterable[Any]], None, None]
Pairs = Generator[tuple[Mark, Any], None, None]
Make = Callable[[int], Flow]
"""Starts a flow, given the number of its first epoch."""


@dataclass(frozen=True)
class Unread:
    """A block that can be read later, or elsewhere."""

    part: Part
    where: Where

    def __iter__(self) -> Samples:
        samples = self.part.samples(Tally())
        is_kept = isinstance(self.part, Kept)
        return (
            spans.timed(samples, self.where, "cache") if is_kept and spans.recording() else reading(samples, self.where)
        )


def reading(samples: Any, where: Where) -> Any:
    return spans.timed(samples, where, "read", first="open") if spans.recording() else samples


@dataclass
class Walk:
    """What the steps of one loop share."""

    samples: Callable[[Branch, "Walk", int], Samples]
    """Runs a dataset within this loop."""
    seed: object = 0
    by_epoch: bool = False
    """Whether the consumer takes the epochs apart."""
    client: Any = None
    """If set, it replaces every op's own."""
    budget: float = 0
    """Bytes for each tuned step."""
    resources: ExitStack = field(default_factory=ExitStack)
    runners: dict[int, Any] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    stop: threading.Event = field(default_factory=threading.Event)

    def salt(self, epoch: int) -> object:
        return (self.seed, epoch) if epoch else self.seed

    def check(self) -> None:
        if self.stop.is_set():
            raise JobError("The loop has ended.")


@dataclass(frozen=True)
class Step(Op):
    """An op on the stream of samples."""

    kind = Kind.STREAM
    is_hint: ClassVar[bool] = False
    """Whether it changes only how a loop runs, so that other terminals can leave it out."""
    is_local: ClassVar[bool] = False
    """Whether it may as well be done to each piece of a split."""

    def flow(self, upstream: Make, before: Branch, walk: Walk, epoch: int) -> Flow:
        raise NotImplementedError

    def is_endless(self, is_input_endless: bool) -> bool:
        return is_input_endless


def flattened(flow: Flow) -> Pairs:
    with closing(flow):
        for mark, block in flow:
            for sample in block:
                yield mark, sample


def regrouped(pairs: Generator[tuple[Mark, Any], None, None]) -> Flow:
    with closing(pairs):
        for mark, group in groupby(pairs, itemgetter(0)):
            yield mark, map(itemgetter(1), group)


def rejoined(pieces: Flow) -> Flow:
    """One block of each run of pieces with the same mark."""
    with closing(regrouped(pieces)) as groups:
        for mark, lists in groups:
            yield mark, chain.from_iterable(lists)


def within_scopes(flow: Flow, reorder: Callable[[Iterator[Any], Mark], Iterable[Any]]) -> Pairs:
    """Reorder the samples of each window, or of each epoch. The blocks keep their sizes."""
    with closing(flattened(flow)) as pairs:
        for _, group in groupby(pairs, lambda pair: pair[0].scope):
            marks: deque[Mark] = deque()
            first = next(group)
            for sample in reorder(_noting(chain([first], group), marks), first[0]):
                yield marks.popleft(), sample


def _noting(pairs: Iterable[tuple[Mark, Any]], marks: deque[Mark]) -> Iterator[Any]:
    for mark, sample in pairs:
        marks.append(mark)
        yield sample


def opened_ahead(parts: Sequence[Part]) -> Generator[Samples, None, None]:
    """Each part's samples. While one is read, the next is opened on a thread if that takes a download."""

    def is_slow(part: Part) -> bool:
        return isinstance(part, ShardPart) and not (part.is_nearby or part.shard.is_once or part.shard.producer)

    if len(parts) < 2 or not all(map(is_slow, parts)):
        yield from (part.samples(Tally()) for part in parts)
        return
    stop = threading.Event()

    def check() -> None:
        if stop.is_set():
            raise JobError("The reader has left.")

    def start(part: Part) -> Samples:
        samples = part.samples(Tally(check=check))
        return _resume(list(islice(samples, 1)), samples)

    with closing(bounded_map(start, parts, Pace(1, 1))) as opened:
        try:
            yield from (samples for samples in opened)
        finally:
            stop.set()


def _resume(first: list[Any], rest: Samples) -> Samples:
    yield from first
    yield from rest


@dataclass(frozen=True)
class Tail:
    """The per-sample ops at the end of a dataset, and the runs of samples that enter them, each with its salt."""

    ops: tuple[Op, ...]
    first_draw: int
    runs: Generator[tuple[object, Where, Iterable[Any]], None, None]
