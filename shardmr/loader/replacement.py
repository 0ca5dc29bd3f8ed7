"""Puts another sample in the place of one that fails. The pick depends on that sample, and not on its rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmr.common.errors import ChildError, SampleError
from shardmr.common.seeds import seed_of
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.loader.batch_builder import BadSamples, BuiltBatch, read_samples
from shardmr.loader.order.attaching import Attacher
from shardmr.loader.order.places import FetchGroup, Places
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.range_reader import BatchRequest, RangeReader, Salt
from shardmr.ops.failures import Failure

_MOST_TRIES, _TRIES_A_SHARD = 48, 8
_SHARDS_FOR_A_SHORTER = 8


@dataclass(frozen=True)
class FailedSample:
    """An entry of `Loader.failures`."""

    key: str
    url: str
    error: str


class Replacer:
    def __init__(self, shards: ShardSet, salt: Salt, check: Callable[[], None]) -> None:
        self._shards, self._salt, self._check = shards, salt, check
        self._attach, self._reader = Attacher(shards, check), RangeReader()

    def fetch(self, places: Places) -> BatchRequest:
        group = self._attach(FetchGroup(0, [places], frozenset(places[:, 0].tolist())))
        return self._reader.fetch(group, self._shards.parts, self._salt, self._check)[0]

    def build(self, request: BatchRequest, make: Callable[[BatchRequest], Any]) -> BuiltBatch:
        """`make` gives a batch or `BadSamples`, and raises `ChildError` if its process dies twice."""
        planned, failures = request.places, list[Failure]()
        tries = np.zeros(len(planned), np.int64)
        while isinstance(made := self._attempt(request, make), BadSamples):
            places = np.zeros((len(planned), 3), np.int64)
            places[:, : request.places.shape[1]] = request.places
            for failure in made.failures:
                at = failure.position or 0
                failures.append(replace(failure, url=failure.url or request.parts[int(places[at, 0])][0]))
                pick = self._pick(planned[at].tolist(), int(tries[at])) if tries[at] < _MOST_TRIES else None
                if pick is None:
                    raise failures[-1].error(f"After {tries[at]} others like it, none is left to try. Fix the op.")
                places[at], tries[at] = pick, tries[at] + 1
            request = self.fetch(places)
        return BuiltBatch.of(made, request, tuple(failures))

    def _attempt(self, request: BatchRequest, make: Callable[[BatchRequest], Any]) -> Any:
        try:
            return make(request)
        except ChildError as error:
            death = error
        failures = []
        for at in range(len(request.places)):
            try:
                make(alone := request.take([at]))
            except ChildError as error:
                sample = read_samples(alone, SampleParser())[0]
                failures.append(
                    Failure.of(at, sample if isinstance(sample, Mapping) else {}, "A loader's worker", error)
                )
        if not failures:
            raise SampleError(f"A loader's worker died twice on a batch, and on none of its samples alone. {death}")
        return BadSamples(failures)

    def _pick(self, planned: list[int], tries: int) -> tuple[int, int, int] | None:
        """A sample of the same dataset, bucket and class. If one is at hand, it is no longer."""
        number, place, *repeat = planned
        own = self._shards.columns(number, self._check)
        row, seed = own.at(place), seed_of(*self._salt, number, place, sum(repeat), tries)
        shards = next(numbers for numbers in self._shards.branches if number <= numbers[-1])
        longer = None
        for back in range(len(shards)):  # on a running job, the earlier shards are there already
            other = shards[(number - shards[0] - tries // _TRIES_A_SHARD - back) % len(shards)]
            columns = own if other == number else self._shards.columns(other, self._check)
            fits = (columns.places != place) | (other != number)
            fits &= True if columns.weights is None else columns.weights > 0
            for ours, theirs in ((own.balance, columns.balance), (own.bucket_by, columns.bucket_by)):
                fits &= True if ours is None else theirs == ours[row]
            if own.length is not None and fits.any():
                by_length = np.argsort(np.where(fits, columns.length, np.inf), kind="stable")
                longer = longer or (other, int(columns.places[by_length[tries % int(fits.sum())]]), -1 - seed % 2**31)
                fits &= (columns.length <= own.length[row]) & (tries < _MOST_TRIES // 2)
            if fits.any():
                return other, int(columns.places[fits][seed % int(fits.sum())]), -1 - seed % 2**31
            if longer and back >= _SHARDS_FOR_A_SHORTER:
                break
        return longer
