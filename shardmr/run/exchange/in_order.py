"""`take`, `skip` and `mix` as tasks: each input is counted, and each output is then some ranges of them.

An input without ops is counted by its indexes. Any other goes through mappers first. Both happen in rounds of doubling
size, so that little more is read than the result needs.
"""

import random
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import accumulate, chain, count, islice, pairwise

from shardmr.common.errors import UsageError
from shardmr.common.seeds import seed_of
from shardmr.ops.exchange_ops import InOrder
from shardmr.sources.base import Part, Samples, counts_of, numbered_name, quick_count
from shardmr.sources.picked import sliced
from shardmr.storage.commits import Ledger, Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

Counted = list[tuple[Part, int]]
RunMappers = Callable[[Sequence[Part], int | None], tuple[Counted, Ledger]]
"""Takes some parts, and how many results are enough. Gives a part with its count for each one's results."""


@dataclass
class Side:
    """One input, as far as it has been counted."""

    label: str
    parts: Sequence[Part]
    upstream: Ledger
    run_mappers: RunMappers
    has_ops: bool
    counted: list[Part] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])
    ledger: Ledger = Ledger()
    done: int = 0
    """How many of `parts` have been counted."""

    def has(self, wanted: float, enough: int | None) -> bool:
        """Whether it has so many samples. Nobody will ask for more than `enough`."""
        while self.starts[-1] < wanted and self.done < len(self.parts):
            parts = self.parts[self.done : None if wanted == float("inf") else 2 * self.done + 1]
            counts = None if self.has_ops else counts_of(parts)
            if counts is None:
                counted, ledger = self.run_mappers(parts, None if enough is None else enough - self.starts[-1])
            else:
                counted, ledger = list(zip(parts, counts, strict=True)), Ledger(read=sum(counts), written=sum(counts))
            self.done, self.ledger = self.done + len(parts), Ledger.total([self.ledger, ledger])
            for part, length in counted:
                if length:
                    self.counted.append(part)
                    self.starts.append(self.starts[-1] + length)
        return self.starts[-1] >= wanted

    def between(self, start: int, stop: int) -> Iterator[Part]:
        """Parts with those samples. Past its end, the input starts again."""
        while start < stop:
            number = bisect_right(self.starts, place := start % self.starts[-1]) - 1
            first, length = place - self.starts[number], min(self.starts[number + 1] - place, stop - start)
            yield sliced(self.counted[number], range(first, first + length))
            start += length

    def account(self, used: int) -> Ledger:
        """What was left out counts as filtered, even unread if its number is known. What came again counts as added."""
        has_upstream = any(self.upstream)
        unread = max((self.upstream.written if has_upstream else quick_count(self.parts)) - self.ledger.read, 0)
        spare = self.ledger.written - used
        rest = Ledger(read=unread, added=max(-spare, 0), written=-spare, filtered=unread + max(spare, 0))
        ledger = Ledger.total([self.ledger, rest])
        return self.upstream.then(ledger)


@dataclass
class Drawn(Part):
    """An output: consecutive samples of each input, and for a mix, which input each sample comes from."""

    number: int
    label: str
    version: str | None
    sources: list[list[Part]]
    picks: "array[int] | None" = None

    is_merged = may_repeat_keys = True

    def __post_init__(self) -> None:
        self.name, self._pieces = numbered_name(self.number), list(chain.from_iterable(self.sources))
        self.length = sum(piece.length or 0 for piece in self._pieces)
        self.is_portable = all(piece.is_portable for piece in self._pieces)
        if self.picks is None and self._pieces:  # so that draws and packed rows are those of a loop
            self.drawn_as = self._pieces[0].unsliced()[0].draw_name

    @property
    def weight(self) -> int:
        return self.length or 0

    def origin(self, folder: Location) -> Origin:
        return Origin("an exchange", self.version)

    def samples(self, context: ReadContext) -> Samples:
        def read(pieces: list[Part]) -> Samples:
            for piece in pieces:
                yield from piece.samples(ReadContext(check=context.check))

        with ExitStack() as stack:
            streams = [stack.enter_context(closing(read(pieces))) for pieces in self.sources]
            for sample in streams[0] if self.picks is None else (next(streams[pick]) for pick in self.picks):
                context.consumed += 1
                yield sample


def parts_in_order(order: InOrder, sides: Sequence[Side], version: str | None) -> tuple[list[Drawn], Ledger]:
    if not order.weights:
        return _sliced(order, sides[0], version)
    picks = _picks(order, sides)
    used = [picks.count(number) for number in range(len(sides))]
    shards = sum(len(list(side.between(0, total))) for side, total in zip(sides, used, strict=True))
    taken, kept = [picks[: order.start].count(number) for number in range(len(sides))], picks[order.start :]
    shards = max(min(shards * len(kept) // max(len(picks), 1), len(kept)), 1)
    ledger = Ledger.total(
        side.account(total - skipped) for side, total, skipped in zip(sides, used, taken, strict=True)
    )
    parts = []
    for number, (low, high) in enumerate(pairwise(len(kept) * at // shards for at in range(shards + 1))):
        its_picks = kept[low:high]
        ends = [first + its_picks.count(side) for side, first in enumerate(taken)]
        sources = [list(side.between(*span)) for side, *span in zip(sides, taken, ends, strict=True)]
        parts.append(Drawn(number, str(order), version, sources, its_picks))
        taken = ends
    return parts, ledger


def _sliced(order: InOrder, side: Side, version: str | None) -> tuple[list[Drawn], Ledger]:
    """One output for each input that has any of the samples."""
    side.has(float("inf") if order.stop is None else order.stop, order.stop)
    stop = side.starts[-1] if order.stop is None else min(order.stop, side.starts[-1])
    sources = [[piece] for piece in side.between(order.start, stop)] or [[]]
    parts = [Drawn(number, str(order), version, [pieces]) for number, pieces in enumerate(sources)]
    return parts, side.account(max(stop - order.start, 0))


def _picks(order: InOrder, sides: Sequence[Side]) -> "array[int]":
    """The input of each sample, as a loop over the mix draws them."""
    enough = None if order.stop is None else order.stop + 1
    if empty := next((side for side in sides if not side.has(1, enough)), None):
        raise UsageError(f"{empty.label} has no samples to mix. Leave it out, or give it the weight 0.")
    rng, bounds = random.Random(seed_of(order.seed, 0)), list(accumulate(order.weights))
    draws = chain.from_iterable(rng.choices(range(len(sides)), cum_weights=bounds, k=4096) for _ in count())
    picks, taken, ended = array("H"), [0] * len(sides), set()
    for pick in islice(draws, order.stop):
        picks.append(pick)
        taken[pick] += 1
        if taken[pick] == sides[pick].starts[-1] and not sides[pick].has(taken[pick] + 1, enough):
            ended.add(pick)
            if not order.until_all or len(ended) == len(sides):
                break
    return picks
