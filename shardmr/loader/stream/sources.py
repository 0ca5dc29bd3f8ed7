"""Lists a source's parts for a stream, measures them as far as that is cheap, and opens each when a lane needs it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from shardmr.common.errors import ShardError, TableError, UsageError
from shardmr.common.lazy import collector_paused
from shardmr.common.threads import map_io
from shardmr.formats import compression
from shardmr.loader.stream.blocks import Block, Indexed, Listed, Opened, Size, damage, outline_of
from shardmr.loader.stream.dealing import Dealer, Piece
from shardmr.loader.stream.sequential import Sequential, Spools, Table
from shardmr.loader.stream.tar_blocks import Head, Unindexed
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Part, RandomAccessPart, Source
from shardmr.sources.shards import Shards
from shardmr.sources.table_folders import is_parquet
from shardmr.sources.tables import TablePart
from shardmr.storage import index
from shardmr.storage.backends.base import Stat
from shardmr.storage.commit_table import NONE, CommitTable
from shardmr.storage.commits import Commit, load_commit, load_record, short_hash
from shardmr.storage.hedging import hedged
from shardmr.storage.job_files import Folder, shuffled_place
from shardmr.storage.location import Location
from shardmr.storage.ranges import LocalFile
from shardmr.storage.removals import histories
from shardmr.storage.shard_reader import StoredShard

Measure = Literal["counts", "sizes", "split", "whole", "job"]
"""What the parts are dealt by. The last three take them to be equal: cut anywhere, not cut, or in a running job's order."""

_SPLIT_SHARDS = 8  # for each lane. With more, one shard more or less matters little
_MOST_RECORDS = 2000
_PHASES, _GROUPS_IN_A_STRETCH, _SMALL_BYTES = 8, 4, 2**26
_SCANNED_SHARDS, _SCANNED_BYTES = 256, 2**26
_THREADS = 48


class _Damaged(Opened):
    def __init__(self, label: str, error: ShardError | TableError) -> None:
        self._block = Block(None, [], [], "sample", 0, "", 1, [damage(label, error)])

    def blocks(self, piece: Piece, round: int, start: Any, size: Size) -> Any:
        return iter([self._block])


class StreamSource:
    """Any thread may use it."""

    def __init__(self, source: Source, lanes: int) -> None:
        self.label, self._lanes = str(source), lanes
        inner = source.inner if isinstance(source, Subset) else source
        self.parts = inner.unread_parts()
        if isinstance(source, Subset) and (source.steps or source.may_attach(self.parts)):
            self.parts = source.parts()
        if not self.parts:
            raise self._empty()
        self._files = [part.shard or (part.file if isinstance(part, TablePart) else None) for part in self.parts]
        self._follows = isinstance(inner, Shards) and inner.catalog.follow
        self._producers = {file.producer for file in self._files if file and file.producer}
        self.jobs, self.is_nearby = {own.job for own in self._producers}, all(part.is_nearby for part in self.parts)
        self.is_nearby &= all(file.location.is_local for file in self._files if file) and not self._follows
        self._names = [
            file.location.name if file else part.name for part, file in zip(self.parts, self._files, strict=True)
        ]
        self.names_hash, self.home_hash = short_hash(self._names)[:10], short_hash(source.home().label)[:6]
        self.spools, self._lock = Spools(), threading.Lock()
        self.is_shared = False
        """Whether the workers see this host's files."""
        self._group_count, self._digests = 0, list[str]()
        self._opened: dict[int, Future[Opened]] = {}
        self._scanned: dict[Location, index.Index] = {}
        self._is_counted = False
        self._measured: dict[Measure, tuple[Sequence[int], str] | None] = {}
        self._has_records = self._follows or any(part.shard and self._commit(part.shard) for part in self.parts[:1])

    def measure(self) -> Measure:
        """The best way to deal it. It must be the same on every rank, so it does not depend on how far a job is."""
        if self._follows:
            return "job"
        is_distant_table = not self._has_records and any(
            file and not file.location.is_local for file in self._files[:1]
        )
        are_few = len(self.parts) <= (self._lanes if is_distant_table else _MOST_RECORDS)
        are_few |= len(self.parts) <= _SCANNED_SHARDS and bool(self.parts[0].shard)
        if (are_few or self._has_records or not self._files[0]) and self.measured("counts"):
            return "counts"
        if len(self.parts) < self._lanes:
            return "sizes" if self.measured("sizes") else "split"
        return "split" if self._can_enter() and len(self.parts) < _SPLIT_SHARDS * self._lanes else "whole"

    def measured(self, measure: Measure) -> tuple[Sequence[int], str] | None:
        """Each part's measure, and a hash of what is known of their content. None if they cannot be measured so."""
        if measure not in self._measured:
            if measure == "counts":
                found = self._counts()
            elif measure == "sizes":
                sizes: list[Any] = map_io(lambda file: file and self._with_stat(file).stat.size, self._files, _THREADS)
                is_known = None not in sizes and not any(file and file.is_once for file in self._files)
                found = ([max(size, 1) for size in sizes], sizes) if is_known else None
            else:
                sizes = [file and file.stat.size for file in self._files]
                found = (
                    [1 if measure == "whole" else self._lanes] * len(sizes),
                    None if None in sizes or self._follows else sizes,
                )
            if found and not any(found[0]):
                raise self._empty()
            self._measured[measure] = found and (found[0], short_hash(found[1])[:10] if found[1] else "")
        return self._measured[measure]

    def phases(self, measure: Measure, is_uneven: bool) -> int:
        """Each costs a lane two more cuts. That is worth it if equal stretches may give unequally many samples."""
        most = len(self.parts) // self._lanes
        if (is_uneven or measure in ("sizes", "split")) and self._cuts_cheaply():
            return _PHASES
        if is_uneven and is_parquet(self._names[0]):
            most = max(most, self._row_groups(measure) // (_GROUPS_IN_A_STRETCH * self._lanes))
        if is_uneven and len(self.parts) < 2 * self._lanes and measure != "job" and (sizes := self.measured("sizes")):
            most = _PHASES if sum(sizes[0]) < _SMALL_BYTES else most  # each rank then reads all of it
        return min(max(most, 1), _PHASES)

    def _row_groups(self, measure: Measure) -> int:
        """At least so many. They are known where the rows have been counted."""
        return max(self._group_count * (measure == "counts"), len(self.parts))

    def counts_before_removals(self, content: str) -> Sequence[int] | None:
        """The parts' counts when their content had this hash, if only removals have changed it since."""
        if not (self.measured("counts") and self._digests):
            return None
        counts, digests = list((self.measured("counts") or [()])[0]), list(self._digests)
        found = histories([part.shard.location for part in self.parts if part.shard])
        cuts = sorted(((cut, at) for at, own in enumerate(found) for cut in own), key=lambda entry: -entry[0].time)
        for _, together in groupby(cuts, lambda entry: entry[0].time):
            for cut, at in together:
                counts[at], _, digests[at], _ = cut.summary
            if short_hash(digests)[:10] == content:
                return counts
        return None

    def dealer(self, measure: Measure, phases: int, seed: int, dealt_as: str = "") -> Dealer:
        measured, order = self.measured(measure), list[int]()
        assert measured
        if self._is_counted != (measure == "counts") and self._scanned:
            self._opened = {}
        self._is_counted = measure == "counts"
        sizes = (dealt_as and self.counts_before_removals(dealt_as)) or measured[0]
        self.spools.hold_row_groups = self._row_groups(measure) < self._lanes * phases
        if measure == "job":
            order = sorted(range(len(self.parts)), key=lambda at: shuffled_place(self._names[at]))
        return Dealer(sizes, self._lanes, phases, seed, self._cuts_cheaply(), order)

    def _cuts_cheaply(self) -> bool:
        """Whether a lane can start at any sample. In Parquet it can start only at a row group."""
        return self._can_enter() and not is_parquet(self._names[0])

    def check_producers(self) -> None:
        while self._producers:
            with suppress(KeyError):
                self._producers.pop().check_ending()

    def open(self, number: int, check: Callable[[], None] = lambda: None) -> Opened:
        if (file := self._files[number]) and file.producer:
            file.wait(check)
        with self._lock:
            is_new = (future := self._opened.pop(number, None)) is None
            self._opened[number] = future = future or Future()
            if len(self._opened) > 2 * self._lanes:
                del self._opened[next(iter(self._opened))]
        if is_new:
            try:
                future.set_result(self._open(self.parts[number], file))
            except (ShardError, TableError) as error:
                future.set_result(_Damaged(self.parts[number].label, error))
            except BaseException as error:
                self._opened.pop(number, None)
                future.set_exception(error)
        return future.result()

    def _open(self, part: Part, file: StoredShard | None) -> Opened:
        if isinstance(part, RandomAccessPart):
            return Listed(part)
        if file is None or file.is_once:
            return Sequential(part, self.spools, part.samples, part.length)
        file = self._hedged(file)
        if isinstance(part, TablePart):
            return Opened() if (table := part.reading(file)).is_empty() else Table(table, self.spools)
        record = load_record(hedged(file.location)) if self._has_records and not file.location.is_signed else None
        has_ranges = bool(file.stat.size and file.can_seek())
        if record and record[0].may_describe(file.location, file.stat):
            if has_ranges and not compression.by_name(file.location.name):
                return Indexed(file, record[1], record[0].digest, self._local_file(file, record[0].digest))
            return Sequential(part, self.spools, file.stream, record[0].ledger.written)
        if self._is_counted and (found := self._scanned.get(part.locations()[0])):
            if has_ranges and found.summary.is_direct:
                return Indexed(file, found.blocks, found.summary.digest, self._local_file(file, found.summary.digest))
            return Sequential(part, self.spools, file.regrouped, found.summary.count)
        head = Head(file) if has_ranges else None
        if head and head.is_in_order and head.can_cut and not head.compression:
            return Unindexed(file, head, self._local_file(file, ""))
        return Sequential(part, self.spools, file.regrouped if head and not head.is_in_order else file.stream, None)

    def _local_file(self, file: StoredShard, digest: str) -> LocalFile | None:
        is_local = self.is_shared and file.location.is_local and not file.cache
        return (file.location.url, file.stat.size, file.stat.version, digest) if is_local else None

    def _can_enter(self) -> bool:
        """As far as the names tell."""
        return all(
            not file.is_once and (name.lower().endswith(".tar") or is_parquet(name))
            if file
            else isinstance(part, RandomAccessPart)
            for part, file, name in zip(self.parts, self._files, self._names, strict=True)
        )

    @collector_paused()
    def _counts(self) -> tuple[Sequence[int], Any] | None:
        if all(part.length is not None for part in self.parts):
            counts, first = [part.length or 0 for part in self.parts], self.parts[0]
            return counts, (counts, outline_of(first.sample(0)) if first.entries else "")
        if all(map(is_parquet, self._names)) and all(self._files):
            tables = map_io(self.open, range(len(self.parts)), 1 if self.parts[0].locations()[0].is_local else _THREADS)
            self._group_count = sum(len(own.groups or ()) for own in tables if isinstance(own, Table))
            # A damaged file gets one place, so that a lane finds it.
            counts = [sum(own.groups or [0]) if isinstance(own, Table) else 1 for own in tables]
            return counts, counts
        shards = [part.shard for part in self.parts if part.shard]
        if len(shards) < len(self.parts):
            return None
        if not self._has_records:
            return self._scan(shards)
        table, homes = CommitTable(), [shard.location.url.rpartition("/")[0] for shard in shards]
        folders = {
            home: _listed(shard.location.parent, table) for home, shard in dict(zip(homes, shards, strict=True)).items()
        }
        numbers = [folders[home].get(name, NONE) for home, name in zip(homes, self._names, strict=True)]
        if numbers.count(NONE) > _MOST_RECORDS:
            return None
        others = iter(
            map_io(self._commit, [own for own, at in zip(shards, numbers, strict=True) if at == NONE], _THREADS)
        )
        counts, digests = [], []
        for shard, number in zip(shards, numbers, strict=True):
            if not (commit := table.get(number) or next(others)):
                return None
            # A shard that was replaced since must be opened, even if its record says that it was empty.
            counts.append(commit.ledger.written or int(shard.stat.size not in (None, commit.size)))
            digests.append(commit.digest)
        self._digests = digests
        return counts, digests

    def _scan(self, shards: Sequence[StoredShard]) -> tuple[Sequence[int], Any] | None:
        """Counts small tars. They have too few samples for each lane for their sizes to even out."""
        if len(shards) > _SCANNED_SHARDS or not self._cuts_cheaply():
            return None
        if (self._with_stat(shards[0]).stat.size or 0) >= _SCANNED_BYTES:  # which mostly spares the other requests
            return None
        if not (sizes := self.measured("sizes")) or sum(sizes[0]) >= _SCANNED_BYTES:
            return None
        try:
            found = map_io(index.index_of, list(map(self._hedged, shards)), 8)
        except ShardError:  # the lane that comes to the damage reports it
            return None
        self._scanned = {shard.location: own for shard, own in zip(shards, found, strict=True)}
        self._digests = [own.summary.digest for own in found]
        return [own.summary.count for own in found], self._digests

    @staticmethod
    def _commit(shard: StoredShard) -> Commit | None:
        return None if shard.is_once else load_commit(hedged(shard.location))

    @staticmethod
    def _with_stat(file: StoredShard) -> StoredShard:
        if file.stat == Stat() and not file.is_once:
            file.stat = hedged(file.location).stat()
        return file

    def _hedged(self, file: StoredShard) -> StoredShard:
        return replace(file, location=hedged(file.location, self._with_stat(file).stat))

    def _empty(self) -> UsageError:
        return UsageError(f"{self.label} has no samples to stream.")


def _listed(folder: Location, table: CommitTable) -> dict[str, int]:
    """Only finished jobs' manifests count, since every rank must find the same."""
    return dict(entry for job in Folder(hedged(folder)).jobs for entry in table.add_manifest(job.file("manifest")))
