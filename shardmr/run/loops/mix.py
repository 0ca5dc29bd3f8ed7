"""Draw from several datasets by weight."""

import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, islice, takewhile
from typing import NamedTuple

from shardmr.common.errors import UsageError
from shardmr.common.seeds import seed_of
from shardmr.run.loops.blocks import IterationContext
from shardmr.run.loops.schedule import Shares
from shardmr.sources.base import Pipeline, Samples, Source

Name = str | int


class Ending(NamedTuple):
    until_all: bool
    members: tuple["Ending | Name", ...]

    def under(self, name: Name) -> "Ending":
        members = (own.under(name) if isinstance(own, Ending) else f"{name}/{own}" for own in self.members)
        return Ending(self.until_all, tuple(members))

    def of(self, ends: Mapping[Name, float]) -> float | None:
        """When the mix ends, given when each dataset that it draws from does."""
        found = (own.of(ends) if isinstance(own, Ending) else ends.get(own) for own in self.members)
        return (max if self.until_all else min)((own for own in found if own is not None), default=None)


@dataclass(frozen=True)
class Mixed(Source):
    branches: tuple[Pipeline, ...] = field()
    weights: tuple[float, ...]
    seed: int
    until_all: bool
    """Whether the datasets that run out start again, until every one has. Otherwise the first ends the mix."""
    each_rank: bool = False
    """Whether each rank's part of a loader's batch has the weights, and not only the global batch."""

    by_length: bool = False
    """Whether a loader gives the weights to the items that it packs, and not to the samples."""
    unfiltered: tuple[Source, ...] = ()
    """If a filter after the mix was moved into each dataset, those without it. A loader scales the weights by them."""
    names: tuple[Name, ...] = field(default=(), compare=False)
    """Of the branches, and then of the datasets with the weight 0. One without a name has its number."""
    ending: Ending | None = field(default=None, compare=False)
    """If it was made of nested mixes, how those end."""
    schedule: Shares | None = None
    """If the weights change. `weights` are then the first."""
    is_mix = True

    def __str__(self) -> str:
        return f"mix({', '.join(f'{weight:g} of {branch}' for branch, weight in zip(self.branches, self.weights, strict=True))})"

    def samples(self, context: IterationContext, epoch: int) -> Samples:
        rng = random.Random(seed_of(self.seed, context.salt(epoch)))
        numbers, bounds = range(len(self.branches)), list(accumulate(self.weights))
        rounds = [0] * len(numbers)

        def start(at: int) -> Samples:
            return context.samples(self.branches[at], replace(context, seed=(context.seed, at, rounds[at])), epoch)

        with ExitStack() as stack:
            streams = [start(at) for at in numbers]
            for at in numbers:
                stack.callback(lambda at: streams[at].close(), at)
            # One sample is read ahead, so that a dataset counts as finished with its last sample.
            heads = [list(islice(stream, 1)) for stream in streams]
            self.check_none_empty(list(map(len, heads)))
            for handed in takewhile(lambda _: all(heads), count()):
                bounds = list(accumulate(self.schedule.at(handed))) if self.schedule else bounds
                (at,) = rng.choices(numbers, cum_weights=bounds)
                yield heads[at][0]
                heads[at] = list(islice(streams[at], 1))
                if not heads[at] and self.until_all:
                    rounds[at] += 1
                    is_late = self.schedule and handed >= self.schedule.starts[-1]
                    if all(own or (is_late and not self.schedule.points[-1][at]) for at, own in enumerate(rounds)):  # type: ignore[union-attr]
                        return
                    streams[at] = start(at)
                    heads[at] = list(islice(streams[at], 1))

    def length(self, counts: Sequence[int], weights: Sequence[float]) -> float:
        """How many samples make an epoch of a loader, if the datasets have so many to give. The weights add up to 1."""
        ends = {name: count / weight for name, count, weight in zip(self.names, counts, weights, strict=False)}
        return (self.ending or Ending(self.until_all, self.names)).of(ends) or 0.0

    def check_none_empty(self, counts: Sequence[int]) -> None:
        if 0 in counts:
            raise UsageError(
                f"{self.branches[counts.index(0)]} has no samples to mix. Leave it out, or give it the weight 0."
            )
