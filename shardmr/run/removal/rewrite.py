"""The task that writes one shard again without some samples."""

import os
import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise

from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import ShardError, changed_error
from shardmr.formats import compression
from shardmr.formats.tar.cutting import ranges_without
from shardmr.formats.tar.writer import Archive
from shardmr.formats.tar_headers import BLOCK
from shardmr.run.jobs.retry import failed_at_of
from shardmr.run.jobs.sinks import TarSink
from shardmr.storage import commits, index, pending_cuts, removals, shared_indexes
from shardmr.storage.backends.retry import retrying
from shardmr.storage.columns import DOWNLOADS, WRITTEN, ColumnFiles, StoredColumns
from shardmr.storage.commits import Commit
from shardmr.storage.location import Location
from shardmr.storage.removals import Cut
from shardmr.storage.shard_reader import ReadContext, StoredShard

_COPIED_BYTES = 2**22


@dataclass(frozen=True)
class Rewrite:
    shard: StoredShard
    keys: frozenset[str]
    cut: Cut
    """Its `digest` is still to be found."""
    column_codes: tuple[str, ...]
    """Of the computed columns that can be carried over."""


def rewrite(_: None, task: Rewrite, context: TaskContext) -> shared_indexes.Entry | None:
    """A shard without a record gets an index in its place, so that no count which another tool has left is believed."""
    location = task.shard.location
    if not _is_done(task):  # as by another run of this task
        retrying(lambda: _replace(task, context))
    pending_cuts.finish(location)
    shard = StoredShard(location, location.stat())
    if shard.record() or not shard.has_version:
        return None
    made = index.index_of(shard)
    entry = shared_indexes.Entry.of(shard, made.summary)
    shared_indexes.save(location.parent / commits.OURS / "index", entry, made.blocks)
    return entry


def _is_done(task: Rewrite) -> bool:
    location = task.shard.location
    if location.stat()[:2] == task.shard.stat[:2]:
        return False
    pending_cuts.finish(location)
    if not any(own.time == task.cut.time for own in removals.history_of(location)):
        raise changed_error(location.label)
    return True


def _replace(task: Rewrite, context: TaskContext) -> None:
    shard, location, places = task.shard, task.shard.location, task.cut.places
    record = shard.record()
    with location.create(commits.scratch_of(location.parent)) as file:
        if record:
            archive = _copy_ours(shard, record[0], task.keys, file.write, context)
        else:
            archive = _copy_foreign(shard, task.keys, file.write, context)
        digest, commit, failed_at = archive.finish(), None, None
        if record:
            _carry_columns(location, task.cut, digest, task.column_codes)
            ledger, failed_at = removals.without(record[0].ledger, failed_at_of(location), places)
            commit = record[0]._replace(
                size=archive.size, digest=digest, version=None, home=commits.home_of(location), ledger=ledger,
                tar_bytes=sum(archive.blocks) * BLOCK,
            )  # fmt: skip
        if _is_done(task):
            return
        mode = stat.S_IMODE(os.stat(location.url).st_mode) if location.is_local else None
        pending_cuts.save(location, task.cut._replace(digest=digest), archive.size, commit, archive.blocks, failed_at)
        file.publish(mode)
    pending_cuts.finish(location, is_published=True)


def _copy_ours(
    shard: StoredShard, commit: Commit, keys: Collection[str], write: Callable[[bytes], object], context: TaskContext
) -> Archive:
    """It gets the bytes that its job would now write."""
    archive = Archive(write, compression.by_name(shard.location.name))
    for packed in TarSink().reread(shard, commit, context.check):
        if packed[0] not in keys:
            if archive.refusal(packed):
                raise _would_merge(shard, packed[0])
            archive.extend([packed[2]])
    return archive


def _copy_foreign(
    shard: StoredShard, keys: Collection[str], write: Callable[[bytes], object], context: TaskContext
) -> Archive:
    archive = Archive(write, compression.by_content(shard.location.read(0, BLOCK, shard.stat)))
    with shard.table(ReadContext(check=context.check)) as (table, file, _):
        kept = [key for key in table.keys() if key not in keys]  # noqa: SIM118 - it is no dict
        if twice := next((key for key, later in pairwise(kept) if key == later), None):
            raise _would_merge(shard, twice)
        for start, end in ranges_without(file, keys, shard.location.label):
            for at in range(start, end, _COPIED_BYTES):
                archive.extend([os.pread(file.fileno(), min(_COPIED_BYTES, end - at), at)])
                context.check()
    return archive


def _would_merge(shard: StoredShard, key: str) -> ShardError:
    return ShardError(
        f'{shard.location} has several samples with the key "{key}". Without those between them, two would read as one. Give '
        "the samples keys of their own first, as with reshard(..., rekey=True)."
    )


def _carry_columns(shard: Location, cut: Cut, digest: str, computed: Collection[str]) -> None:
    import numpy as np

    old, new = ColumnFiles(cut.content, shard), ColumnFiles(digest, shard)
    for code in (WRITTEN, DOWNLOADS, *computed):
        if stored := old.load(code):
            kept = np.delete(np.arange(cut.summary[0]), cut.places)
            carried = StoredColumns({name: own[kept] for name, own in stored.arrays.items()}, stored.notes)
            new.save(code, carried) if code in computed else new.publish(carried, code)
