"""Reads chosen samples of a plain tar by their offsets, in as few requests as is worth it."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from shardmr.common.errors import ChangedError, ShardError
from shardmr.storage.shard_reader import StoredShard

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
