"""Fetches the samples of several steps ahead of the workers, in large sequential reads."""

import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardmr import spans
from shardmr.errors import ShardError
from shardmr.formats.tar.headers import BLOCK
from shardmr.loader.schedule import FetchGroup
from shardmr.sources.base import Part
from shardmr.spans import Where
from shardmr.storage import index
from shardmr.storage.backends.errors import storage_error
from shardmr.storage.shard_reader import ReadContext, StoredShard
from shardmr.threads import map_io

_RANGE_BYTES = 16 * 2**20
_RECHECK_SECONDS = 10.0


class FileRange(NamedTuple):
    """A sample that a worker reads itself, from the page cache."""

    shard: StoredShard
    digest: str
    offset: int
    size: int


class TarBytes(NamedTuple):
    """A sample's headers and payloads."""

    data: bytes


class SampleRef(NamedTuple):
    """All that a worker needs to make one sample. `content` is a `FileRange`, `TarBytes`, or the sample itself."""

    label: str
    name: str
    place: int
    branch: int
    content: Any


class _PartReader:
    """Fetches runs of consecutive samples from one part."""

    def __init__(self, part: Part) -> None:
        self.part = part

    def runs(self, places: list[int]) -> Iterator[range]:
        return (range(place, place + 1) for place in places)

    def fetch(self, run: range) -> list[Any]:
        return [self.part.sample(place) for place in run]


class _Ranges(_PartReader):
    def __init__(self, part: Part, shard: StoredShard, offsets: Iterable[int], digest: str | None = None) -> None:
        super().__init__(part)
        self.digest, self.checked = digest, time.monotonic()
        self.shard, self.offsets = shard, np.fromiter(offsets, np.int64)

    def runs(self, places: list[int]) -> Iterator[range]:
        first = places[0]
        for place, following in zip(places, [*places[1:], -1], strict=True):
            if following != place + 1 or self.offsets[following] - self.offsets[first] >= _RANGE_BYTES:
                yield range(first, place + 1)
                first = following

    def fetch(self, run: range) -> list[Any]:
        edges = self.offsets[run.start : run.stop + 1].tolist()
        data = self.read(edges[0], edges[-1])
        if len(data) != edges[-1] - edges[0]:
            raise shard_changed_error(self.part.label)
        if self.digest and time.monotonic() - self.checked > _RECHECK_SECONDS:
            self.checked = time.monotonic()
            check_unchanged(self.shard, self.digest)
        return [self.wrap(data[low - edges[0] : high - edges[0]]) for low, high in pairwise(edges)]

    def read(self, start: int, end: int) -> bytes:
        if copy := self.shard.cached():
            with copy:
                return os.pread(copy.fileno(), end - start, start)
        return self.shard.location.read(start, end)

    def wrap(self, data: bytes) -> Any:
        return TarBytes(data)


class _LocalRanges(_Ranges):
    def fetch(self, run: range) -> list[Any]:
        path, edges = self.shard.location.url, self.offsets[run.start : run.stop + 1].tolist()
        with suppress(OSError, AttributeError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), edges[0], edges[-1] - edges[0], os.POSIX_FADV_WILLNEED)
        return [FileRange(self.shard, self.digest or "", low, high - low) for low, high in pairwise(edges)]


class _Unpacked(_Ranges):
    """A shard without usable ranges, copied sample by sample to a temporary file that has no name."""

    def __init__(self, part: Part, shard: StoredShard, check: Callable[[], None]) -> None:
        try:
            self.file = tempfile.TemporaryFile(prefix="shardmr-")  # noqa: SIM115 - closed with this object
            sizes = [self.file.write(pickle.dumps(sample)) for sample in shard.samples(ReadContext(check=check))]
            self.file.flush()
        except OSError as error:
            where = f"{shard.location} in {tempfile.gettempdir()} (set TMPDIR to use another folder)"
            raise storage_error(error, "unpack", where, {}) from None
        super().__init__(part, shard, accumulate(sizes, initial=0))

    def __del__(self) -> None:
        with suppress(OSError, AttributeError):
            self.file.close()

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self.file.fileno(), end - start, start)

    def wrap(self, data: bytes) -> Any:
        return pickle.loads(data)


class RangeReader:
    """Keeps a reader for each shard of the present window. Several threads may use it."""

    def __init__(self, use_cache: bool) -> None:
        self._use_cache = use_cache
        self._readers: dict[int, _PartReader] = {}

    def fetch(
        self, group: FetchGroup, parts: Mapping[int, Part] | Sequence[Part], epoch: int, check: Callable[[], None]
    ) -> list[list[SampleRef]]:
        """The sample references of each step."""
        readers = {number: reader for number, reader in list(self._readers.items()) if number in group.open_shards}
        wanted: dict[int, list[int]] = {}
        for number, place in np.unique(np.concatenate(group.steps), axis=0).tolist():
            wanted.setdefault(number, []).append(place)

        def open_part(number: int) -> _PartReader:
            with spans.timing("open", Where(parts[number].name, epoch, "loader")):
                return self._open(parts[number], check)

        new = [number for number in wanted if number not in readers]
        readers.update(zip(new, map_io(open_part, new, 8), strict=True))
        self._readers = readers

        def fetch_run(entry: tuple[int, range]) -> list[Any]:
            check()
            with spans.timing("read", Where(parts[entry[0]].name, epoch, "loader"), len(entry[1])):
                return readers[entry[0]].fetch(entry[1])

        runs = [(number, run) for number, places in wanted.items() for run in readers[number].runs(places)]
        fetched = map_io(fetch_run, runs, 1 if all(parts[number].is_nearby for number in wanted) else 16)
        refs = {}
        for (number, run), contents in zip(runs, fetched, strict=True):
            label, name, branch = parts[number].label, parts[number].draw_name, parts[number].branch
            for place, content in zip(run, contents, strict=True):
                refs[number, place] = SampleRef(label, name, place, branch, content)
        return [[refs[number, place] for number, place in step.tolist()] for step in group.steps]

    def _open(self, part: Part, check: Callable[[], None]) -> _PartReader:
        if part.shard is None:
            return _PartReader(part)
        shard = part.shard if self._use_cache else replace(part.shard, cache=None)
        digest = part.digest or ""
        check_unchanged(part.shard, digest)
        found = index.index_of(part.shard)
        if not found.summary.is_direct or not (shard.stat.ranges or shard.cache):
            return _Unpacked(part, shard, check)
        kind = _LocalRanges if shard.location.is_local and not shard.cache else _Ranges
        return kind(part, shard, (BLOCK * blocks for blocks in accumulate(found.blocks, initial=0)), digest)


def check_unchanged(shard: StoredShard, digest: str) -> None:
    if not shard.is_unchanged(digest):
        raise shard_changed_error(shard.location.label)


def shard_changed_error(label: str) -> ShardError:
    return ShardError(
        f"{label} no longer has its samples where its record or index says: it was changed or damaged. "
        "Run `shardmr check` on it, and make a new loader."
    )
