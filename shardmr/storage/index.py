"""How many samples a shard has, and where they lie: from its commit record, or from a scan that is kept."""

import functools
import logging
import operator
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from shardmr.common.errors import ShardmrError, StorageError
from shardmr.common.lazy import collector_paused
from shardmr.common.threads import map_io
from shardmr.formats import compression
from shardmr.formats.tar.reader import plain_sample_ends
from shardmr.formats.tar_headers import BLOCK, padded
from shardmr.storage import shared_indexes
from shardmr.storage.cache import cache_key, kind_folder, making, mark_used
from shardmr.storage.commits import Commit, load_json, save_json
from shardmr.storage.copies import is_as_recorded
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

_PROBES, _PROBE_BYTES = 16, 4096
_TRIED = 16


class ShardSummary(NamedTuple):
    count: int  # type: ignore[assignment]  # shadows tuple.count
    bytes: int
    digest: str
    """Tells this shard from others, wherever it is copied."""
    is_direct: bool
    """Whether each sample is one range of the stored file."""


@dataclass(frozen=True)
class Index:
    summary: ShardSummary
    blocks: list[int]
    """The length of each sample's range in tar blocks, if the shard is direct."""


@collector_paused()
def find_commits(shards: Sequence[StoredShard]) -> list[Commit | None]:
    """Each shard's commit, whether or not it still describes the file. None for a shard that is yet to come."""
    found: list[Commit | None] = [None] * len(shards)
    by_folder: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for at, shard in enumerate(shards):
        if not (shard.producer or shard.is_once or shard.location.is_signed):
            home, _, name = shard.location.url.rpartition("/")
            by_folder[home][at] = name
    for names in by_folder.values():
        folder = Folder(shards[next(iter(names))].location.parent)
        if _may_have_commits(folder, list(names.values())):
            commits = folder.each_commit(names.values(), (shards[at].stat for at in names))
            for at, (_, commit) in zip(names, commits, strict=True):
                found[at] = commit
    return found


def _may_have_commits(folder: Folder, names: Sequence[str]) -> bool:
    """Where each costs a request, a few shards tell whether any has one. `index_of` still finds one that is passed over."""
    return bool(
        len(names) <= _TRIED or folder.can_list or folder.jobs or folder.commits(names[:: len(names) // _TRIED])
    )


def from_commit(shard: StoredShard, commit: Commit | None) -> ShardSummary | None:
    if commit is None or not is_as_recorded(shard.location, shard.stat, commit):
        return None
    return ShardSummary(
        commit.ledger.written, commit.tar_bytes, commit.digest, not compression.by_name(shard.location.name)
    )


def summarise(shards: Sequence[StoredShard]) -> list[ShardSummary]:
    """Each shard's summary. Those without one are indexed in parallel."""

    for shard in shards:
        shard.wait()
    found = map_io(lambda pair: from_commit(*pair), zip(shards, find_commits(shards), strict=True), threads=8)
    others = [shard for shard, summary in zip(shards, found, strict=True) if not summary]
    pairs = zip(others, listed_summaries(others), strict=True)
    rest = iter(map_io(lambda pair: pair[1] or index_of(pair[0]).summary, pairs, threads=8))
    return [summary or next(rest) for summary in found]


def listed_summaries(shards: Sequence[StoredShard]) -> list[ShardSummary | None]:
    """Those that `shardmr index` has stored for all hosts."""
    return [
        next((ShardSummary(*own.summary) for own in entries if own.describes(shard)), None)
        for shard, entries in zip(shards, shared_indexes.listed(shards), strict=True)
    ]


def index_of(shard: StoredShard) -> Index:
    record = shard.record()
    if record and (summary := from_commit(shard, record[0])):
        return Index(summary, record[1])
    return cached_index(shard) or _scan_once(shard)


def cached_index(shard: StoredShard) -> Index | None:
    file = _index_file(shard)
    with suppress(StorageError, KeyError, TypeError):
        if file and (data := load_json(file)):
            mark_used(file.url)
            return Index(ShardSummary(data["count"], data["bytes"], data["digest"], data["is_direct"]), data["blocks"])
    return None


def _scan_once(shard: StoredShard) -> Index:
    """Scan under a lock, so that the ranks of a host share the work. A cache that cannot be written is no error."""
    file = _index_file(shard)
    with making(file) if file else nullcontext():
        index = cached_index(shard)
        if index is None:
            keep_on_host(shard, index := _shared_index(shard))
        return index


def keep_on_host(shard: StoredShard, index: Index) -> None:
    if file := _index_file(shard):
        with suppress(StorageError):
            save_json(file, {**index.summary._asdict(), "blocks": index.blocks}, durable=False)


def _shared_index(shard: StoredShard) -> Index:
    """A new one is stored only in a folder that the user has named."""
    folder = shared_indexes.folder_of(shard) if shard.has_version else None
    stored = shared_indexes.load(folder, shared_indexes.Entry.of(shard, ())) if folder else None
    if stored and stored[0].describes(shard):
        return Index(ShardSummary(*stored[0].summary), stored[1])
    index = _scan(shard)
    if folder and folder == shard.indexes:
        try:
            shared_indexes.save(folder, shared_indexes.Entry.of(shard, index.summary), index.blocks)
        except ShardmrError:
            _warn_of_unwritable(folder)
    return index


@functools.cache
def _warn_of_unwritable(folder: Location) -> None:
    logging.getLogger("shardmr").warning(
        "%s lacks some indexes and cannot be written, so this host makes its own.", folder
    )


def _scan(shard: StoredShard) -> Index:
    if shard.is_once:
        count = sum(1 for _ in shard.samples())
        return Index(ShardSummary(count, 0, "", False), [])
    with suppress(OSError):  # the general way reports it
        if shard.location.is_local and not shard.cache:
            with open(shard.location.url, "rb", buffering=0) as local:
                if ends := plain_sample_ends(local.fileno()):
                    return _index_from(ends, local.fileno(), True)
    with shard.table(ReadContext()) as (table, file, is_plain):
        return _index_from([padded(end) // BLOCK for end in table.ends()], file.fileno(), is_plain and table.contiguous)


def _index_from(ends: list[int], descriptor: int, is_direct: bool) -> Index:
    size = os.fstat(descriptor).st_size
    # The layout and some probes of the content tell datasets apart, without reading all of a local one.
    state = xxhash.xxh3_128(repr(ends).encode())
    for probe in range(_PROBES):
        state.update(os.pread(descriptor, _PROBE_BYTES, size * probe // _PROBES))
    blocks = list(map(operator.sub, ends, [0, *ends])) if is_direct else []
    return Index(ShardSummary(len(ends), size, f"probes:{state.hexdigest()}", is_direct), blocks)


def _index_file(shard: StoredShard) -> Location | None:
    if not shard.has_version:
        return None  # nothing would tell when the index is out of date
    return (
        kind_folder("index", shard.cache.folder if shard.cache else None)
        / f"{cache_key(shard.location, shard.stat)}.json"
    )
