"""Reads chosen samples of a plain tar by their offsets, in as few requests as is worth it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardmr import native
from shardmr.common.errors import ChangedError, ShardError
from shardmr.storage.backends.base import Stat
from shardmr.storage.backends.errors import storage_error
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard

LocalFile = tuple[str, int | None, str | None, str]
"""A local shard's path, size, version and digest."""

_MOST_OPEN = 256
_TOGETHER_BYTES = 2 * 2**20
_RANGE_BYTES = 16 * 2**20
_GAP_BYTES = 32 * 2**10  # less than this costs less to read than another request does


def runs_of(places: Sequence[int], offsets: Any, is_dense: bool = False) -> Iterator[Sequence[int]]:
    """Divide places, which are in order, into the runs that are each read at once. With `is_dense`, others read the gaps."""
    starts, ends = offsets[places].tolist(), offsets[1:][places].tolist()
    first = 0
    for at in range(1, len(starts)):
        if starts[at] - ends[at - 1] > _GAP_BYTES * (not is_dense) or ends[at] - starts[first] > _RANGE_BYTES:
            yield places[first:at]
            first = at
    if starts:
        yield places[first:]


def read_range(shard: StoredShard, start: int, end: int, digest: str) -> bytes:
    """Bytes of the content that `digest` names. Only a second run of the shard's task may have written it again."""
    if copy := shard.cached():
        with copy:
            return os.pread(copy.fileno(), end - start, start)
    try:
        return shard.location.read(start, end, shard.stat)
    except ChangedError:
        stat = shard.location.stat()
        check_unchanged(shard, digest)
        if stat != shard.location.stat():
            raise
        shard.stat = stat
        return shard.location.read(start, end, stat)


class LocalFiles:
    """Reads ranges of local shards.

    At the end of its block it checks that they are unchanged, so that a change at any time is seen.
    """

    def __init__(self) -> None:
        self._descriptors: dict[LocalFile, int] = {}

    def __enter__(self) -> "LocalFiles":
        return self

    def read_all(self, files: Sequence[LocalFile], ranges: Any) -> Iterable[bytes]:
        """Given the file of each range, and its offset and size. Large ones are read one by one, as they are asked for."""
        import numpy as np

        plan = np.empty((len(files), 3), np.int64)
        plan[:, 1:], distinct = ranges, dict.fromkeys(files)
        if native.copy and len(self._descriptors) + len(distinct) <= _MOST_OPEN and plan[:, 2].sum() <= _TOGETHER_BYTES:
            plan[:, 0] = list(map({file: self._opened(file) for file in distinct}.__getitem__, files))
            if (found := native.copy.read_pieces(plan)) is not None:
                return found
        return map(self._read, files, *plan[:, 1:].T.tolist())

    def _opened(self, file: LocalFile) -> int:
        if (descriptor := self._descriptors.get(file)) is None:
            if len(self._descriptors) == _MOST_OPEN:
                self.__exit__(None)
            try:
                descriptor = self._descriptors[file] = os.open(file[0], os.O_RDONLY)
            except OSError as error:
                raise storage_error(error, "read", file[0], {}) from None
        return descriptor

    def _read(self, file: LocalFile, offset: int, size: int) -> bytes:
        descriptor = self._opened(file)
        try:
            return os.pread(descriptor, size, offset)
        except OSError as error:
            raise storage_error(error, "read", file[0], {}) from None

    def __exit__(self, failure: object, *_: object) -> None:
        descriptors, self._descriptors = self._descriptors, {}
        try:
            for (path, size, version, digest), descriptor in () if failure else descriptors.items():
                if ((found := os.fstat(descriptor)).st_size, str(found.st_mtime_ns)) != (size, version):
                    check_unchanged(StoredShard(Location(path), Stat(size, version)), digest)
        except OSError as error:
            raise storage_error(error, "read", path, {}) from None
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)


def cut_run(data: bytes, run: Sequence[int], offsets: Any) -> list[bytes]:
    """The bytes of each sample, given those from the run's first to its last."""
    base = offsets[run[0]]
    edges = zip((offsets[run] - base).tolist(), (offsets[1:][run] - base).tolist(), strict=True)
    return [data[start:end] for start, end in edges]


def check_unchanged(shard: StoredShard, digest: str) -> None:
    if not shard.is_unchanged(digest):
        raise shard_changed_error(shard.location.label)


def shard_changed_error(label: str) -> ShardError:
    return ShardError(
        f"{label} no longer has its samples where its record or index says: it was changed or damaged. "
        "Run `shardmr check` on it, and make a new loader."
    )
