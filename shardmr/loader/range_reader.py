"""Fetches the samples of several steps ahead of the workers, in large sequential reads."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from shardmr.common import spans
from shardmr.common.errors import ShardError, printable
from shardmr.common.spans import Where
from shardmr.common.threads import map_io
from shardmr.formats.tar.grouping import KeyTable
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.formats.tar_headers import BLOCK
from shardmr.loader.order.places import FetchGroup, Places
from shardmr.sources.base import Part
from shardmr.sources.pairs import pair_of
from shardmr.storage import index
from shardmr.storage.claims import checked_index
from shardmr.storage.ranges import LocalFile, check_unchanged, cut_run, read_range, runs_of, shard_changed_error
from shardmr.storage.shard_reader import StoredShard
from shardmr.storage.unpacked import UnpackedShard

Salt = tuple[int, int]
"""The seed and the epoch."""


class PartInfo(NamedTuple):
    """What a worker needs to know of a part."""

    label: str
    name: str
    """Seeds the draws of its samples."""
    branch: int
    is_tar: bool
    """Whether its samples come as their headers and payloads, and not as values."""
    file: LocalFile | None
    """The worker reads such a shard itself, from the page cache."""


class BatchRequest(NamedTuple):
    """All that a worker needs to make one batch. Each array has a row for each sample."""

    salt: Salt
    parts: dict[int, tuple[Any, ...]]
    """The fields of each `PartInfo`, since plain tuples pickle faster."""
    places: Places
    ranges: Places
    """The offset and the size of a sample in a local shard."""
    contents: Any
    """Any other sample. None if there is no such one."""
    columns: Mapping[tuple[int, int], Mapping[str, Any]]

    def take(self, rows: Any) -> "BatchRequest":
        contents = None if self.contents is None else self.contents[rows]
        return self._replace(places=self.places[rows], ranges=self.ranges[rows], contents=contents)

    def branches(self) -> Any:
        return np.array([self.parts[number][2] for number in self.places[:, 0].tolist()])


class _PartReader:
    """Fetches runs of consecutive samples from one part."""

    is_tar = False

    def __init__(self, part: Part) -> None:
        self.part = part

    def runs(self, places: list[int], is_dense: bool = False) -> Iterator[Sequence[int]]:
        return ([place] for place in places)

    def fetch(self, run: Sequence[int]) -> list[Any]:
        return [self.part.sample(place) for place in run]


class _Ranges(_PartReader):
    is_tar = True

    def __init__(self, part: Part, shard: StoredShard, offsets: Any, digest: str = "") -> None:
        super().__init__(part)
        self.digest = digest
        self.shard, self.offsets = shard, offsets

    def runs(self, places: list[int], is_dense: bool = False) -> Iterator[Sequence[int]]:
        return runs_of(places, self.offsets, is_dense)

    def fetch(self, run: Sequence[int]) -> list[Any]:
        data = self.read(int(self.offsets[run[0]]), int(self.offsets[run[-1] + 1]))
        return list(map(self.wrap, cut_run(data, run, self.offsets)))

    def read(self, start: int, end: int) -> bytes:
        return read_range(self.shard, start, end, self.digest)

    def wrap(self, data: bytes) -> Any:
        return data


class _LocalRanges(_Ranges):
    def locate(self, places: Any) -> Any:
        """The offset and size of the samples at these places, which are in order. The kernel starts to read them."""
        starts, ends = self.offsets[places], self.offsets[places + 1]
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        with suppress(OSError, AttributeError), open(self.shard.location.url, "rb", buffering=0) as file:
            for start, end in zip(
                starts[np.append(0, gaps + 1)].tolist(), ends[np.append(gaps, -1)].tolist(), strict=True
            ):
                os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_WILLNEED)
        return np.stack([starts, ends - starts], 1)


class _ClaimedRanges(_Ranges):
    """Its offsets are from a file that may be out of date. They cover the shard, so it is enough that each is one sample."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parse, self._keys, self._lock = SampleParser(), KeyTable(), threading.Lock()

    def wrap(self, data: bytes) -> Any:
        try:
            sample = self._parse(data, self.part.label)
        except (ShardError, ValueError):
            raise self.shard.claim.error(self.shard, "its samples lie elsewhere, or it is damaged") from None
        with self._lock:
            if self._keys.continues(sample["__key__"], tuple(sample)):
                raise self.shard.claim.error(
                    self.shard, f'the files of sample "{printable(sample["__key__"])}" lie apart'
                )
        return data


class _Unpacked(_Ranges):
    """A shard without usable ranges, read from a local copy."""

    is_tar = False

    def __init__(self, part: Part, shard: StoredShard, check: Callable[[], None]) -> None:
        self._copy = UnpackedShard(shard, part.digest or "", check)
        super().__init__(part, shard, np.array(self._copy.offsets))

    def read(self, start: int, end: int) -> bytes:
        return self._copy.read(start, end)

    def wrap(self, data: bytes) -> Any:
        return pickle.loads(data)


class _Pairs(_PartReader):
    """The two sides of an aligned join."""

    def __init__(self, part: Part, sides: list[_PartReader]) -> None:
        super().__init__(part)
        self._sides, self._parse = sides, SampleParser()

    def runs(self, places: list[int], is_dense: bool = False) -> Iterator[Sequence[int]]:
        return self._sides[0].runs(places, is_dense)

    def fetch(self, run: Sequence[int]) -> list[Any]:
        return list(map(pair_of, *(self._samples(side, list(run)) for side in self._sides)))

    def _samples(self, side: _PartReader, places: list[int]) -> list[Any]:
        found = [each for run in side.runs(places) for each in side.fetch(run)]
        try:
            return [self._parse(each, side.part.label) for each in found] if side.is_tar else found
        except (ShardError, ValueError) as error:
            raise shard_changed_error(side.part.label) from error


class RangeReader:
    """Keeps a reader for each shard of the present window. Several threads may use it."""

    def __init__(self) -> None:
        self._readers: dict[int, _PartReader] = {}

    def fetch(
        self, group: FetchGroup, parts: Mapping[int, Part] | Sequence[Part], salt: Salt, check: Callable[[], None]
    ) -> list[BatchRequest]:
        """The request of each step."""
        places = np.concatenate(group.steps)
        order = np.lexsort(places.T[1::-1])
        by_part = np.split(order, np.flatnonzero(np.diff(places[order, 0])) + 1) if len(order) else []
        wanted = {int(places[rows[0], 0]): rows for rows in by_part}
        readers = {number: reader for number, reader in list(self._readers.items()) if number in group.open_shards}

        def open_part(number: int) -> _PartReader:
            with spans.timing("open", Where(parts[number].name, salt[1], "loader")):
                return self._open(parts[number], check)

        def fetch_run(entry: tuple[int, Sequence[int]]) -> list[Any]:
            check()
            with spans.timing("read", Where(parts[entry[0]].name, salt[1], "loader"), len(entry[1])):
                return readers[entry[0]].fetch(entry[1])

        new = [number for number in wanted if number not in readers]
        readers.update(zip(new, map_io(open_part, new, 8), strict=True))
        self._readers = readers
        ranges, infos, runs = np.zeros((len(places), 2), np.int64), {}, []
        for number, rows in wanted.items():
            reader, part, file = readers[number], parts[number], None
            if isinstance(reader, _LocalRanges):
                with spans.timing("read", Where(part.name, salt[1], "loader"), len(rows)):
                    ranges[rows] = reader.locate(places[rows, 1])
                file = reader.shard.location.url, *reader.shard.stat[:2], reader.digest
            else:
                runs += [(number, run) for run in reader.runs(np.unique(places[rows, 1]).tolist(), group.is_dense)]
            infos[number] = tuple(PartInfo(part.label, part.draw_name, part.branch, reader.is_tar, file))
        fetched = map_io(fetch_run, runs, 1 if all(parts[number].is_nearby for number in wanted) else 32)
        found = {
            (number, place): each
            for (number, run), own in zip(runs, fetched, strict=True)
            for place, each in zip(run, own, strict=True)
        }
        # An array for each step, so that a step's samples are freed with it.
        contents = (
            np.fromiter(map(found.get, map(tuple, step[:, :2].tolist())), object, len(step)) if found else None
            for step in group.steps
        )
        own_ranges = np.split(ranges, np.cumsum([len(step) for step in group.steps[:-1]], dtype=int))
        return [
            BatchRequest(
                salt,
                {number: infos[number] for number in set(step[:, 0].tolist())},
                step,
                own,
                content,
                columns_of(group, step),
            )
            for step, own, content in zip(group.steps, own_ranges, contents, strict=True)
        ]

    def close(self) -> None:
        """Give up the temporary copies of shards now, since something else may still refer to this reader."""
        self._readers = {}

    def _open(self, part: Part, check: Callable[[], None]) -> _PartReader:
        if part.sides:
            return _Pairs(part, [self._open(side, check) for side in part.sides])
        if part.shard is None:
            return _PartReader(part)
        shard, digest = part.shard, part.digest or ""
        if shard.location.is_local:  # elsewhere each reply shows the version
            check_unchanged(shard, digest)
        found = checked_index(shard, shard.claim) if shard.claim else index.index_of(shard)
        if not (found.summary.is_direct and shard.can_seek()):
            return _Unpacked(part, shard, check)
        is_local = shard.location.is_local and not shard.cache
        kind = _LocalRanges if is_local else _Ranges if found.summary.digest else _ClaimedRanges
        offsets = BLOCK * np.cumsum([0, *found.blocks])
        return kind(part, shard, offsets.astype(np.uint32) if offsets[-1] < 2**32 else offsets, digest)


def columns_of(group: FetchGroup, places: Places) -> dict[tuple[int, int], Mapping[str, Any]]:
    """Those of a group's columns that travel with these samples."""
    wanted = map(tuple, places[:, :2].tolist()) if group.columns else ()
    return {place: group.columns[place] for place in wanted if place in group.columns}
