"""The shards that a loader draws from: their order, their summaries, and what identifies them."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby
from typing import Any, TypeVar

from shardmr.common.errors import UnknownLengthError, UsageError
from shardmr.common.lazy import collector_paused
from shardmr.loader.order.options import OrderOptions
from shardmr.loader.order.places import Run
from shardmr.loader.order.selection import ColumnReader, ShardColumns, ShardTotals
from shardmr.run.loops.mix import Mixed
from shardmr.run.views.selector import Selector
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Part, Pipeline
from shardmr.storage import index
from shardmr.storage.claims import claims_on
from shardmr.storage.commits import load_commit, short_hash
from shardmr.storage.index import ShardSummary
from shardmr.storage.job_files import JobFiles, shuffled_place
from shardmr.storage.location import Location
from shardmr.storage.removals import histories

T = TypeVar("T")


class ShardSet:
    @collector_paused()
    def __init__(self, pipeline: Pipeline, options: OrderOptions, only: Sequence[slice] | None = None) -> None:
        """With `only`, it has just those parts of each dataset."""
        source = pipeline.source
        self.pipeline, self.options, self.mix = pipeline, options, source if isinstance(source, Mixed) else None
        self.only = only or [slice(0, None)] * max(len(source.branches), 1)
        self.parts: list[Part] = []
        self.origins: list[tuple[int, int]] = []
        """For each part, its dataset and its number there."""
        self.sizes: list[int] = []
        """Each dataset's number of parts."""
        self.slices: dict[int, range] = {}
        self._selectors: list[tuple[Selector, ColumnReader]] = []
        self._totals: dict[int, ShardTotals] = {}
        self.selects, self.attaches = bool(options.columns or options.pack), False
        """Whether the order depends on columns, and whether any travel with the samples."""
        for branch, (inner, ops) in enumerate(self.mix.branches if self.mix else [Pipeline(source, ())]):
            subset = inner if isinstance(inner, Subset) else Subset(inner)
            listed = subset.inner.parts()[self.only[branch]]
            subset.check_names(listed)
            attaches = subset.may_attach(listed)
            reader = ColumnReader(subset, (*ops, *pipeline.ops), options, attaches)
            self._selectors.append((subset.selector(listed), reader))
            self.selects, self.attaches = self.selects or subset.narrows, self.attaches or attaches
            self.sizes.append(len(listed))
            for at, part in enumerate(listed):
                part, places = part.unsliced()
                if not part.is_random_access:  # only now is a named pipe known for one
                    raise UsageError(f"{part.label} can be read only once. Put cache(path) before the loader.")
                if isinstance(places, range):
                    self.slices[len(self.parts)] = places
                self.selects |= not (places is None or isinstance(places, range))
                self.parts.append(part := copy.copy(part))
                self.origins.append((branch, at))
                part.branch = branch
        numbers = [number for number, part in enumerate(self.parts) if part.shard]
        stored = [part.shard for part in self.parts if part.shard]
        commits = index.find_commits(stored)
        are_committed = all(commit or shard.producer for shard, commit in zip(stored, commits, strict=True))
        self.is_from_job = bool(stored) and are_committed and not (self.mix or self.slices)
        self._summaries: list[ShardSummary | None] = [None] * len(self.parts)
        unindexed = []
        for at, shard, commit in zip(numbers, stored, commits, strict=True):
            self._summaries[at] = index.from_commit(shard, commit)
            unindexed += [] if self._summaries[at] or shard.producer else [(at, shard)]
        if not (self.selects or self.attaches or self.slices):  # columns are stored by a shard's digest
            for (at, shard), claim in zip(unindexed, claims_on([shard for _, shard in unindexed]), strict=True):
                shard.claim, self._summaries[at] = claim, claim and claim.summary
        self._index([at for at, shard in unindexed if not shard.claim])
        for part, known in zip(self.parts, self._summaries, strict=True):
            if known and part.shard:
                part.digest = known.digest
        self._producers = {shard.producer for shard in stored if shard.producer}
        if self.is_from_job and options.shuffle:
            order = self.in_job_order(range(len(stored)))
            self.parts, self._summaries = [self.parts[at] for at in order], [self._summaries[at] for at in order]
            self.origins = [self.origins[at] for at in order]
        self._former: dict[int, tuple[ShardSummary, Any]] = {}
        """For a shard that is ordered as it was before some removals: its summary then, and its samples' places in that."""
        self._identities: dict[object, tuple[str, str]] = {}
        self._check_options()
        if self.selects or self.attaches:
            self._read_totals([number for number in range(len(self.parts)) if not self._is_coming(number)])

    @functools.cached_property
    def branches(self) -> list[list[int]]:
        """The numbers of each dataset's parts."""
        return [list(numbers) for _, numbers in groupby(range(len(self.parts)), lambda at: self.parts[at].branch)]

    @functools.cached_property
    def mean_lengths(self) -> list[float] | None:
        """Of each dataset's samples, if the mix goes by length."""
        if not (self.mix and self.mix.by_length):
            return None
        totals = [list(map(self.totals, numbers)) for numbers in self.branches]
        return [sum(each.length for each in own) / max(sum(each.count for each in own), 1) for own in totals]

    def run(self, number: int, check: Callable[[], None] = lambda: None) -> Run:
        """A part's samples as the order numbers them, without regard to columns."""
        summary, places = self._ordered_as(number, check), self.slices.get(number)
        first, length = (places.start, len(places)) if places else (0, summary.count)
        return Run(number, first, length, summary.bytes * length // (summary.count or 1), summary.is_direct)

    def count(self, number: int, check: Callable[[], None] = lambda: None) -> int:
        """The samples of a part that its subset keeps."""
        if self.selects:
            return self.totals(number, check).count
        return self.summary(number).count if number in self._former else self.run(number, check).length

    def kept(self, number: int, places: Any) -> Any:
        """Places of a part, as numbers in its run."""
        return self._former[number][1][places] if number in self._former else places - self.run(number).first

    def to_stored_places(self, places: Any) -> None:
        """The reverse, for the rows of an array of parts and places."""
        for number in self._former.keys() & set(places[:, 0].tolist()) if self._former else ():
            rows = places[:, 0] == number
            places[rows, 1] = self._former[number][1].searchsorted(places[rows, 1])

    def _ordered_as(self, number: int, check: Callable[[], None] = lambda: None) -> ShardSummary:
        return self._former[number][0] if number in self._former else self.summary(number, check)

    def go_back(self, numbers: Sequence[int], is_wanted: Callable[[], bool]) -> bool:
        """Order these parts as they were before the latest removals, if that gives what is wanted.

        The removed samples then keep their turns, and are passed over as those outside a subset are.
        """
        import numpy as np

        shards = {n: shard.location for n in numbers if (shard := self.parts[n].shard) and not shard.producer}
        cuts = [(cut, n) for n, own in zip(shards, histories(list(shards.values())), strict=True) for cut in own]
        now, self._former = self._former, {n: own for n, own in self._former.items() if n not in shards}
        rounds = groupby(sorted(cuts, key=lambda entry: -entry[0].time), lambda entry: entry[0].time)
        for _, together in chain([(0.0, ())], rounds) if cuts else ():
            for cut, n in together:
                later, places = self._former.get(n) or (self.summary(n), np.arange(self.summary(n).count))
                before = ShardSummary(*cut.summary)
                is_result = later.digest == cut.digest or not later.digest.startswith(
                    "xxh"
                )  # other digests are of probes
                if is_result and later.count == before.count - len(cut.places) and n not in self.slices:
                    self._former[n] = before, np.delete(np.arange(before.count), cut.places)[places]
            self._identities = {}
            if is_wanted():
                return True
        self._former, self._identities = now, {}
        return False

    def in_job_order(self, numbers: Iterable[int]) -> list[int]:
        def place(number: int) -> Any:
            part = self.parts[number]
            return shuffled_place(part.shard.location.name if part.shard else part.name)

        return sorted(numbers, key=place)

    @functools.cached_property
    def sources(self) -> list[list[int]]:
        """The numbers of each dataset's parts, as it lists them."""
        return [sorted(numbers, key=self.origins.__getitem__) for numbers in self.branches]

    def columns(self, number: int, check: Callable[[], None] = lambda: None) -> ShardColumns:
        return self._with_columns([number], lambda columns: columns, check)[0]

    def totals(self, number: int, check: Callable[[], None] = lambda: None) -> ShardTotals:
        if number not in self._totals:
            self._read_totals([number], check)
        return self._totals[number]

    def _read_totals(self, numbers: Sequence[int], check: Callable[[], None] = lambda: None) -> None:
        self._totals.update(zip(numbers, self._with_columns(numbers, ShardTotals.of, check), strict=True))
        for own, (_, reader) in zip(self.branches, self._selectors, strict=False):
            if self.selects and all(number in self._totals and not self._totals[number].count for number in own):
                self._totals.clear()
                raise UsageError(
                    f"The subset is empty: {reader.subset} has no samples. Loosen its conditions, or check a join's keys."
                )

    def _with_columns(
        self, numbers: Sequence[int], use: Callable[[ShardColumns], T], check: Callable[[], None]
    ) -> list[T]:
        results: list[T] = []
        for branch, group in groupby(numbers, lambda number: self.origins[number][0]):
            selector, reader = self._selectors[branch]
            summaries = {self.origins[number][1]: self.summary(number, check) for number in group}
            selector.summaries.update(summaries)
            results += selector.each(summaries, lambda rows: use(reader(rows)))  # noqa: B023 - called at once
        return results

    def _check_options(self) -> None:
        needs_all = self.options.is_weighted or self.options.is_full
        if needs_all and (coming := next(filter(self._is_coming, range(len(self.parts))), None)) is not None:
            raise UsageError(
                f'weights, balance and shuffle="full" need all the shards, and {self.parts[coming].label} has not been '
                "made yet. Let its job finish first."
            )
        for number, part in enumerate(self.parts if self.options.is_full else ()):
            if part.shard and not (self.summary(number).is_direct and (part.shard.stat.ranges or part.shard.cache)):
                raise UsageError(
                    f'shuffle="full" reads each sample by itself, and {part.label} is compressed, unsorted or on a '
                    "server without Range support. Copy it with write(folder), or use shuffle=True."
                )

    def _is_coming(self, number: int) -> bool:
        shard = self.parts[number].shard
        return bool(shard and shard.producer and not self._summaries[number] and not load_commit(shard.location))

    def summary(self, number: int, check: Callable[[], None] = lambda: None) -> ShardSummary:
        """A part's summary, waiting for its commit if need be."""
        summary = self._summaries[number]
        if summary is None:
            part = self.parts[number]
            if part.shard:
                part.shard.wait(check)
                summary = index.index_of(part.shard).summary
                part.digest = summary.digest
            else:
                version = part.digest or part.origin(Location("/")).version or ""
                summary = ShardSummary(part.length or 0, part.nbytes(), version, True)
            self._summaries[number] = summary
        return summary

    def check_complete(self) -> None:
        for number, part in enumerate(self.parts):
            if self._is_coming(number):
                raise UnknownLengthError(
                    f"The loader has no length yet: {part.label} has not been made. Iterate it, or let its job finish."
                )
            self.summary(number)

    def left_out(self, beyond: int) -> dict[tuple[str, str], str]:
        """The bad samples that a filter has met so far, by URL and key, each with its error, if there are more than `beyond`."""
        if sum(len(selector.failures) for selector, _ in self._selectors) <= beyond:
            return {}
        return {name: error for selector, _ in self._selectors for name, error in list(selector.failures.items())}

    def jobs(self) -> list[JobFiles]:
        """The jobs that are being followed."""
        return [producer.job for producer in self._producers]

    def check_producers(self) -> None:
        """A job can commit every shard and still fail, for too many failed samples."""
        for producer in self._producers:
            producer.check_ending()
        self._producers = set()

    def index_claimed(self) -> None:
        """For a state that knows its shards by their digests alone."""
        self._index([at for at, part in enumerate(self.parts) if part.shard and part.shard.claim])

    def _index(self, numbers: Sequence[int]) -> None:
        shards = [shard for at in numbers if (shard := self.parts[at].shard)]
        for at, shard, summary in zip(numbers, shards, index.summarise(shards), strict=True):
            self._summaries[at], self.parts[at].digest, shard.claim = summary, summary.digest, None

    def known(self, numbers: Sequence[int]) -> int:
        """How many of these parts, from the first on, can be identified without waiting."""
        pending = (at for at, number in enumerate(numbers) if self.parts[number].shard and not self._summaries[number])
        return next(pending, len(numbers))

    def identity(self, numbers: Sequence[int], known: int) -> tuple[str, str]:
        """Hashes of these parts' names with the content of the first `known`, and of their subset and columns.

        They survive a move or a copy. The first ends before its part for the digests if some counts are only claimed.
        """
        if (key := (tuple(numbers), known)) not in self._identities:
            summaries, slices = (
                list(map(self._ordered_as, numbers[:known])),
                [str(self.slices.get(n)) for n in numbers[:known]],
            )
            shapes = [
                (own.count, own.bytes, own.is_direct) if self.parts[n].shard else own.count
                for n, own in zip(numbers, summaries, strict=False)
            ]
            content = short_hash([self.parts[n].name for n in numbers], shapes, slices)[:8]
            if not any((shard := self.parts[n].shard) and shard.claim for n in numbers):
                content += short_hash([own.digest for own in summaries])[:8]
            columns = short_hash([self.totals(number).digest for number in numbers[:known]]) if self.selects else ""
            if cut := [(n, self.count(n)) for n in numbers[:known] if n in self._former]:
                columns = short_hash(columns, [count for _, count in cut])
            self._identities = dict(list(self._identities.items())[-len(self.sizes) :])
            self._identities[key] = content, columns[:8]
        return self._identities[key]
