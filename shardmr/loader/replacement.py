"""Puts another sample in the place of one that fails. The pick depends on that sample, and not on its rank.

A packed row only loses the sample, unless it has no other.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmr.common.errors import ChildError, SampleError
from shardmr.common.seeds import seed_of
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.loader.batch_builder import BadSamples, BuiltBatch, read_samples
from shardmr.loader.order.attaching import Attacher
from shardmr.loader.order.batching import START, STARTS_ROW, Items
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
        failures, starts = list[Failure](), Items.of(request.places).edges
        planned = request.places if starts is None else request.places[starts[:-1]]
        tries = np.zeros(len(planned), np.int64)
        while isinstance(made := self._attempt(request, make), BadSamples):
            places = np.zeros((len(request.places), max(request.places.shape[1], STARTS_ROW)), np.int64)
            places[:, : request.places.shape[1]] = request.places
            rows = np.arange(len(places)) if starts is None else np.cumsum(places[:, STARTS_ROW]) - 1
            is_kept = np.ones(len(places), bool)
            for failure in made.failures:
                at = failure.position or 0
                failures.append(replace(failure, url=failure.url or request.parts[int(places[at, 0])][0]))
                if is_kept[rows == (row := rows[at])].sum() > 1:  # a packed row goes on with its other samples
                    is_kept[at] = False
                    continue
                pick = (
                    self._pick(planned[row, :STARTS_ROW].tolist(), int(tries[row]))
                    if tries[row] < _MOST_TRIES
                    else None
                )
                if pick is None:
                    raise failures[-1].error(f"After {tries[row]} others like it, none is left to try. Fix the op.")
                places[at, :STARTS_ROW], tries[row] = pick, tries[row] + 1
                if pack := self._shards.options.pack:
                    columns = self._shards.columns(pick[0], self._check)
                    places[at, START:] = 0, min(columns.length[columns.at(pick[1])], pack.length)
            if starts is not None:
                places = places[is_kept]
                places[:, STARTS_ROW] = np.diff(rows[is_kept], prepend=-1)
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
                alone = request.take([at])
                alone.places[:, STARTS_ROW:START] = 1
                make(alone)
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
            fits &= True if self._shards.options.pack is None else columns.length > 0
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
