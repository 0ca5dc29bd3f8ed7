"""Lists the shards that a path, a pattern or a URL names, and refuses those of an unfinished job."""

import fnmatch
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardmr.common.errors import JobError, MissingError, UsageError
from shardmr.common.lazy import collector_paused
from shardmr.common.settings import limits, past_limit
from shardmr.common.threads import map_io
from shardmr.formats.compression import shard_suffix
from shardmr.storage import patterns
from shardmr.storage.backends.base import Stat, unpacked_stat
from shardmr.storage.cache import ShardCache
from shardmr.storage.commits import OURS
from shardmr.storage.follow import Producer
from shardmr.storage.job_arrays import JobArray
from shardmr.storage.job_files import HEARTBEAT_SECONDS, SILENT_SECONDS, Folder, JobFiles, State, io_threads
from shardmr.storage.location import Location, PathLike
from shardmr.storage.shard_reader import StoredShard

Names = PathLike | Iterable[PathLike | Location]
OwnOutputs = Callable[[Folder], set[str]]
"""Names the files in a folder that the job about to run wrote earlier."""

_GLOB = re.compile(r"[*?]|\[.+\]")
_JOINER = re.compile(r"::(?![0-9a-fA-F:]*\])")  # but not within an IPv6 address
_FEW = 8


def locate(source: Names, options: Mapping[str, Any] | None) -> list[tuple[Location, bool]]:
    """The locations in a source, with braces expanded, and whether each may be a glob. Touches no remote store."""
    if not isinstance(source, str | os.PathLike | Iterable) or isinstance(source, bytes):
        raise UsageError(f"{source!r} does not name shards. Give a path, a URL, a pattern or a list of them.")
    found = []
    for item in [source] if isinstance(source, str | os.PathLike) else source:
        if isinstance(item, Location):
            found.append((item, False))
        elif not isinstance(item, str) or os.path.lexists(item):
            found.append((Location.of(item, options), False))
        else:
            for part in _JOINER.split(item):
                for name in patterns.expand(part):
                    location = Location.of(name, options)
                    is_glob = bool(_GLOB.search(name.partition("://")[2].partition("/")[2] or name))
                    found.append((location, is_glob and location.can_list and not os.path.lexists(name)))
    return found


@dataclass(frozen=True)
class Catalog:
    """A source of stored shards, and how to read them."""

    items: tuple[tuple[Location, bool], ...]
    follow: bool = False
    follow_timeout: float = SILENT_SECONDS
    partial: bool = False
    cache: ShardCache | None = None
    indexes: Location | bool = True

    @property
    def label(self) -> str:
        more = f" and {len(self.items) - 1:,} more" if len(self.items) > 1 else ""
        return (self.items[0][0].label if self.items else "an empty list") + more

    def shards(self, own: OwnOutputs | None = None, lazily: bool = False) -> list[StoredShard]:
        """The shards as they stand now. A followed source also has those that are yet to come.

        `lazily` makes no request for each shard: one that no listing has is taken to be there, and has an empty `Stat`.
        """
        return list(self.packed_shards(own, lazily))

    def packed_shards(self, own: OwnOutputs | None = None, lazily: bool = False) -> "ShardList":
        """The same, in a fraction of the memory."""
        if not self.items:
            raise UsageError("The source is an empty list. Name at least one shard.")
        deadline = time.monotonic() + self.follow_timeout
        while True:
            try:
                return _Search(self, own, lazily).run()
            except _UnplannedError as error:
                patience = self.follow_timeout if error.is_queued else 1.5 * HEARTBEAT_SECONDS
                may_restart = time.monotonic() < deadline - self.follow_timeout + patience
                if not self.follow or not (error.is_running or may_restart):
                    raise JobError(str(error)) from None
                deadline = time.monotonic() + self.follow_timeout if error.is_running else deadline
                time.sleep(0.2)
            except MissingError as error:
                if not self.follow:
                    raise
                if time.monotonic() > deadline:
                    raise MissingError(f"{error} No job began to write it within {self.follow_timeout:g} s.") from None
                time.sleep(0.2)
                for location, _ in self.items[:_FEW]:
                    for folder in (location.parent, location, location / OURS):
                        folder.refresh()


class ShardList(Sequence[StoredShard]):
    """A listed shard is kept as its folder, its name and its packed `Stat`, and made anew at each access."""

    def __init__(self, indexes: Location | bool) -> None:
        self.cache: ShardCache | None = None
        self._indexes, self._homes, self._names, self._stats = indexes, list[Any](), list[str](), list[bytes]()

    def add(self, shard: StoredShard) -> None:
        self.add_listed(shard, shard.location.name, b"")

    def add_listed(self, home: Location | StoredShard, name: str, stat: bytes) -> None:
        self._homes.append(home)
        self._names.append(name)
        self._stats.append(stat)

    @property
    def names(self) -> Sequence[str]:
        return self._names

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[StoredShard]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, at: Any) -> Any:
        if stat := self._stats[at]:
            return StoredShard(self._homes[at] / self._names[at], unpacked_stat(stat), self.cache, None, self._indexes)
        shard = self._homes[at]
        shard.cache, shard.indexes = self.cache, self._indexes
        return shard


def check_shard_count(count: int, what: object) -> None:
    if count > limits.shards:
        raise UsageError(
            f"{what} has {count:,} shards, {past_limit('shards')} Fewer and larger shards are also quicker."
        )


def _may_have_jobs(shard: Location) -> bool:
    return not (shard.is_stream or shard.is_signed)


class _UnplannedError(Exception):
    """A job has yet to name some of the shards."""

    def __init__(self, message: str, is_running: bool, is_queued: bool = False) -> None:
        super().__init__(message)
        self.is_running, self.is_queued = is_running, is_queued


def _in_first_half(folder: Location, state: State) -> _UnplannedError:
    return _UnplannedError(
        f"{folder} holds an unfinished job ({state.word} in {state.stage}), so its shards are missing or out of date. "
        "Run the job again to finish it, pass follow=True to read while it runs, or pass partial=True (--partial) to read the "
        f"shards that are there. {state.error or ''}".strip(),
        state.word == "running",
    )


@dataclass
class _Search:
    catalog: Catalog
    own: OwnOutputs | None
    is_lazy: bool
    folders: dict[Location, Folder] = field(default_factory=dict)
    unfinished: dict[Location, dict[str, JobFiles]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.found = ShardList(self.catalog.indexes)

    @collector_paused()
    def run(self) -> ShardList:
        check_shard_count(len(self.catalog.items), self.catalog.label)
        stats, found = self._stats([location for location, is_glob in self.catalog.items if not is_glob]), self.found
        for location, is_glob in self.catalog.items:
            if is_glob:
                self._glob(location)
            elif (stat := stats[location]) is None:
                self._absent(location)
            elif stat.is_folder:
                self._whole(location)
            else:
                folder = self._folder(location.parent) if _may_have_jobs(location) else None
                if folder and folder.first_halves:
                    self._check_first_halves(folder, location.name.__eq__)
                found.add(self._shard(location, stat) if folder and folder.jobs else StoredShard(location, stat))
        found.cache = self.catalog.cache and self.catalog.cache.keeping((own.location, own.stat) for own in found)
        return found

    def _folder(self, location: Location) -> Folder:
        if location not in self.folders:
            self.folders[location] = Folder(location)
        return self.folders[location]

    def _stats(self, locations: list[Location]) -> dict[Location, Stat | None]:
        def stat(location: Location) -> Stat | None:
            is_unlisted = self.is_lazy and not (location.is_local or location.is_stream or self.catalog.partial)
            if (
                is_unlisted
                and len(locations) > _FEW
                and not (location.can_list and self._folder(location.parent).can_list)
            ):
                return Stat()
            if not location.can_list:
                return location.stat_or_none() if _may_have_jobs(location) else location.stat()
            if (
                len(locations) > _FEW
                and not location.is_local
                and shard_suffix(location.name)
                and self._folder(location.parent).can_list
            ):
                return self._folder(location.parent).files.get(location.name)
            return location.stat_or_none()

        threads = (
            1
            if not locations or locations[0].can_list or (self.is_lazy and len(locations) > _FEW)
            else io_threads(locations[0])
        )
        return dict(zip(locations, map_io(stat, locations, threads), strict=True))

    def _check_first_halves(self, folder: Folder, wanted: Callable[[str], bool]) -> None:
        """Refuse the shards that a job will make or replace once its exchange has sorted the input."""
        for job in () if self.catalog.partial else folder.first_halves:
            if state := job.state():
                earlier = [own.header for own in folder.jobs if set(own.header.inputs) == {"an exchange"}]
                names = [patterns.numbered(state.target or "shard-%06d.tar", 0)]
                names += [
                    name
                    for header in earlier
                    for name in header.outputs
                    if not state.target or header.target == state.target
                ]
                if any(map(wanted, set(names) - (self.own(folder) if self.own else set()))):
                    raise _in_first_half(folder.location, state)

    def _absent(self, location: Location) -> None:
        self._check_first_halves(self._folder(location.parent), location.name.__eq__)
        if location.name in self._unfinished(location.parent):
            if not self.catalog.partial:
                self.found.add(self._shard(location, None))
        elif location.can_list and (self._folder(location).jobs or self._folder(location).first_halves):
            self._whole(location)  # an object store has no folder until something is in it
        elif (stat := location.stat()).is_folder:  # it was made a moment ago
            del self.folders[location]
            self._whole(location)
        else:
            self.found.add(self._shard(location, stat))

    def _whole(self, location: Location) -> None:
        folder, before = self._folder(location), len(self.found)
        planned = {name for job in folder.jobs for name in job.header.outputs}
        self._select(folder, lambda name: name in planned or bool(shard_suffix(name)))
        if len(self.found) == before and not (self.catalog.partial and (planned or folder.first_halves)):
            hint = "For loose files, use from_files or `shardmr pack`; for subfolders, a glob such as **/*.tar."
            raise MissingError(f"{location} holds no shards. {hint if folder.files else 'Check the name.'}")

    def _glob(self, pattern: Location) -> None:
        matches: dict[Location, set[str]] = {} if _GLOB.search(pattern.parent.url) else {pattern.parent: set()}
        for match in pattern.glob():
            if f"/{OURS}/" in pattern.url or f"/{OURS}/" not in match.url:
                matches.setdefault(match.parent, set()).add(match.name)
        if _GLOB.search(pattern.parent.url):  # a job's folder counts even if it has no shard yet
            for header in (pattern.parent / f"{OURS}/jobs/*.header.json").glob():
                matches.setdefault(header.parent.parent.parent, set())
        last = pattern.url.rpartition("/")[2]
        # A glob such as data/* also matches the side files that tools put beside their shards.
        only_tars = any(shard_suffix(name) for names in matches.values() for name in names)

        def wanted(name: str) -> bool:
            return fnmatch.fnmatchcase(name, last) and (bool(shard_suffix(name)) or not only_tars)

        before = len(self.found)
        for parent in matches:
            self._select(self._folder(parent), wanted)
        if len(self.found) == before:
            raise MissingError(
                f"The pattern {pattern} matches no file. Check it and the working directory; for folders, add /*.tar."
            )

    def _select(self, folder: Folder, wanted: Callable[[str], bool]) -> None:
        """Add the wanted shards of a folder: those that are there, and those that its jobs say should be."""
        self._check_first_halves(folder, wanted)
        own = self.own(folder) if self.own else set()
        planned = {name for job in folder.jobs for name in job.header.outputs}
        array = None if self.catalog.partial else JobArray.in_folder(folder)
        if (
            array
            and array.absent
            and any(map(wanted, {name for job in array.tasks.values() for name in job.header.outputs} - own))
        ):
            waits = "raise follow_timeout" if self.catalog.follow else "pass follow=True"
            ways = f"{waits} to wait for them, or pass partial=True (--partial) to read the shards that are there"
            raise _UnplannedError(array.refusal(folder, ways), bool(array.running()), True)
        files, unfinished = folder.files.packed, self._unfinished(folder.location)
        present = {name for name in folder.files.names_of_files() if not name.startswith(".")}
        names = sorted(filter(wanted, (present | planned) - own))
        check_shard_count(len(self.found) + len(names), self.catalog.label)
        for name in names:
            if name in present and name not in unfinished:
                self.found.add_listed(folder.location, name, files[name])
                continue
            is_coming = name in unfinished and name not in folder.recorded
            if self.catalog.partial and (is_coming or name not in present):
                continue
            if name not in present and name not in unfinished:
                raise JobError(
                    f"{folder.location / name} is missing, though a job wrote it. Run that job again to restore it, "
                    "or pass partial=True (--partial) to read the shards that are there."
                )
            self.found.add(self._shard(folder.location / name, folder.files.get(name)))

    def _shard(self, location: Location, stat: Stat | None) -> StoredShard:
        catalog = self.catalog
        job = self._unfinished(location.parent).get(location.name) if _may_have_jobs(location) else None
        if job is None or catalog.partial:
            return StoredShard(location, stat or location.stat())
        if catalog.follow:
            return StoredShard(location, producer=Producer(job, catalog.follow_timeout))
        state, total = job.state(), len(job.header.outputs)
        raise JobError(
            f"{job.folder} holds an unfinished job ({state.word if state else 'vanished'}): "
            f"{total - len(self._folder(job.folder).missing(job)):,} of its {total:,} shards are done, so reading it "
            "would miss samples. Run the job again to finish it, pass follow=True to read while it runs, or pass "
            "partial=True (--partial) to read the shards that are there."
        )

    def _unfinished(self, location: Location) -> dict[str, JobFiles]:
        """The outputs of a folder's unfinished jobs."""
        if location not in self.unfinished:
            folder = self._folder(location)
            jobs = [job for job in folder.jobs if folder.is_unfinished(job)]
            self.unfinished[location] = {name: job for job in jobs for name in job.header.outputs}
        return self.unfinished[location]
