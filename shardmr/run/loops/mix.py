"""Draw from several datasets by weight."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

from shardmr.common.errors import UsageError
from shardmr.common.seeds import seed_of
from shardmr.run.loops.blocks import IterationContext
from shardmr.sources.base import Pipeline, Samples, Source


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
            self._check_none_empty(list(map(len, heads)))
            while all(heads):
                (at,) = rng.choices(numbers, cum_weights=bounds)
                yield heads[at][0]
                heads[at] = list(islice(streams[at], 1))
                if not heads[at] and self.until_all:
                    rounds[at] += 1
                    if all(rounds):
                        return
                    streams[at] = start(at)
                    heads[at] = list(islice(streams[at], 1))

    def quotas(self, counts: Sequence[int], mean_lengths: Sequence[float] | None = None) -> list[int]:
        """How many samples of each dataset make an epoch of a loader."""
        self._check_none_empty(counts)
        weights = list(self.weights)
        if mean_lengths:
            self._check_none_empty(list(map(math.ceil, mean_lengths)))
            weights = [weight / length for weight, length in zip(weights, mean_lengths, strict=True)]
        scale = (max if self.until_all else min)(count / weight for count, weight in zip(counts, weights, strict=True))
        return [round(scale * weight) for weight in weights]

    def _check_none_empty(self, counts: Sequence[int]) -> None:
        if 0 in counts:
            raise UsageError(
                f"{self.branches[counts.index(0)]} has no samples to mix. Leave it out, or give it the weight 0."
            )
