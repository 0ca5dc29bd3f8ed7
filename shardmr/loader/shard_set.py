"""The shards that a loader draws from: their order, their summaries, and what identifies them."""

import copy
import functools
from collections.abc import Callable
from itertools import groupby

from shardmr.errors import UnknownLengthError
from shardmr.loader.schedule import MixSchedule, Run, Schedule
from shardmr.seeds import seed_of
from shardmr.sources.base import Part, Source
from shardmr.storage import index
from shardmr.storage.commits import load_commit, short_hash
from shardmr.storage.index import ShardSummary
from shardmr.storage.job_files import JobFiles, shuffled_place
from shardmr.storage.location import Location
from shardmr.streaming.ops.mix import Mixed
from shardmr.streaming.planning import check_can_seek


class ShardSet:
    def __init__(self, source: Source, shuffle: bool) -> None:
        self._mix = source if isinstance(source, Mixed) else None
        self.parts: list[Part] = []
        self._places: dict[int, range] = {}
        for branch, inner in enumerate([branch.source for branch in self._mix.branches] if self._mix else [source]):
            for part in inner.parts():
                part, places = part.unsliced()
                check_can_seek(part.is_random_access, part.label)  # only now is a named pipe known for one
                if places is not None:
                    self._places[len(self.parts)] = places
                self.parts.append(part := copy.copy(part))
                part.branch = branch
        numbers = [number for number, part in enumerate(self.parts) if part.shard]
        stored = [part.shard for part in self.parts if part.shard]
        commits = index.find_commits(stored)
        are_committed = all(commit or shard.producer for shard, commit in zip(stored, commits, strict=True))
        self._is_from_job = bool(stored) and are_committed and not (self._mix or self._places)
        self._summaries: list[ShardSummary | None] = [None] * len(self.parts)
        unindexed = []
        for at, shard, commit in zip(numbers, stored, commits, strict=True):
            self._summaries[at] = index.from_commit(shard, commit)
            unindexed += [] if self._summaries[at] or shard.producer else [(at, shard)]
        for (at, _), summary in zip(unindexed, index.summarise([shard for _, shard in unindexed]), strict=True):
            self._summaries[at] = summary
        for part, known in zip(self.parts, self._summaries, strict=True):
            if known and part.shard:
                part.digest = known.digest
        self._producers = {shard.producer for shard in stored if shard.producer}
        if self._is_from_job and shuffle:
            order = sorted(range(len(stored)), key=lambda at: shuffled_place(stored[at].location.name))
            self.parts, self._summaries = [self.parts[at] for at in order], [self._summaries[at] for at in order]
        self._cache_share = sum((shard.stat.size or 0) / shard.cache.limit for shard in stored if shard.cache)
        self._identity: tuple[int, str] | None = None

    def schedule(self, global_batch: int, seed: int, shuffle: bool, check: Callable[[], None]) -> Schedule:
        run = functools.partial(self._run, check=check)
        if not self._mix:
            return Schedule(len(self.parts), run, self._is_from_job, global_batch, seed, shuffle)
        seed = seed_of(seed if shuffle else None, self._mix.seed)
        return MixSchedule(len(self.parts), run, False, global_batch, seed, True, self._branches(), self._mix.quotas)

    def _branches(self) -> list[list[int]]:
        return [list(numbers) for _, numbers in groupby(range(len(self.parts)), lambda at: self.parts[at].branch)]

    def _run(self, number: int, check: Callable[[], None] = lambda: None) -> Run:
        summary, places = self.summary(number, check), self._places.get(number)
        run = Run(number, 0, summary.count, summary.bytes, summary.is_direct)
        return run.cut(places.start, places.stop) if places else run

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
                summary = ShardSummary(len(part.entries), part.nbytes(), part.origin(Location("/")).version or "", True)
            self._summaries[number] = summary
        return summary

    def samples(self) -> int:
        for number, part in enumerate(self.parts):
            is_coming = part.shard and part.shard.producer and not self._summaries[number]
            if is_coming and part.location and not load_commit(part.location):
                raise UnknownLengthError(
                    f"The loader has no length yet: {part.label} has not been made. Iterate it, or let its job finish."
                )
            self.summary(number)
        counts = [sum(self._run(number).length for number in numbers) for numbers in self._branches()]
        return sum(self._mix.quotas(counts) if self._mix else counts)

    def jobs(self) -> list[JobFiles]:
        """The jobs that are being followed."""
        return [producer.job for producer in self._producers]

    def check_producers(self) -> None:
        """A job can commit every shard and still fail, for too many failed samples."""
        for producer in self._producers:
            producer.check_ending()
        self._producers = set()

    def fits_cache(self) -> bool:
        """A window is read all over at once, so a cache that cannot hold everything would fetch shards over and over."""
        return self._cache_share <= 1

    def known(self) -> int:
        """How many parts, from the first on, can be identified without waiting."""
        if self._identity and self._identity[0] == len(self.parts):
            return len(self.parts)
        pending = (n for n, part in enumerate(self.parts) if part.shard and not self._summaries[n])
        return next(pending, len(self.parts))

    def identity(self, known: int) -> str:
        """Stands for the parts' names, and for the content of the first `known`. It survives a move or a copy."""
        if self._identity is None or self._identity[0] != known:
            contents = [(summary.count, summary.digest) for summary in map(self.summary, range(known))]
            extras = self._mix and (self._mix.weights, self._mix.seed, self._mix.until_all), str(self._places or "")
            self._identity = (
                known,
                short_hash([part.name for part in self.parts], contents, *filter(None, extras)),
            )
        return self._identity[1]
