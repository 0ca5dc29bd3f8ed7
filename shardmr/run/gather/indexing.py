"""Index shards in parallel, and store the indexes where `read` finds them."""

from collections.abc import Sequence
from typing import Any

from shardmr.cluster.connect import inline_if_small
from shardmr.cluster.runners import TaskCall, Tasks, run_tasks
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import UsageError
from shardmr.monitor.progress import Progress
from shardmr.storage import index, shared_indexes
from shardmr.storage.index import Index, ShardSummary
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard


def index_shards(shards: Sequence[StoredShard], shares: bool, client: Any, shown: bool) -> list[ShardSummary]:
    """Unless it `shares` them, the indexes go to this host's cache. Those that exist are not made again."""
    found = [index.from_commit(*pair) for pair in zip(shards, index.find_commits(shards), strict=True)]
    own = [at for at, summary in enumerate(found) if not summary]
    for at in own:
        _check(shards[at], shares)
    for at, summary in zip(own, index.listed_summaries([shards[at] for at in own]), strict=True):
        found[at] = summary or (None if shares or not (known := index.cached_index(shards[at])) else known.summary)
    left = [at for at in own if not found[at]]
    sizes = [shards[at].stat.size or 0 for at in left]
    read = sum(size / (64 if shards[at].location.is_local else 8) for at, size in zip(left, sizes, strict=True))
    tasks = Tasks(_index, shares, (TaskCall(shards[at].location.name, shards[at]) for at in left), len(left), "index")
    progress = Progress(sizes, shown=shown, counts=lambda made: (made.summary.count, 0))
    entries: dict[Location, list[shared_indexes.Entry]] = {}
    try:
        for number, made in run_tasks(inline_if_small(client, read), tasks, progress) if left else ():
            found[left[number]], shard = made.summary, shards[left[number]]
            if shares and (folder := shared_indexes.folder_of(shard)):
                entries.setdefault(folder, []).append(shared_indexes.Entry.of(shard, made.summary))
            else:
                index.keep_on_host(shard, made)
    finally:
        for folder, listed in entries.items():
            shared_indexes.add_to_listing(folder, listed)
    return [summary for summary in found if summary]


def _check(shard: StoredShard, shares: bool) -> None:
    if shard.is_once:
        raise UsageError(f"{shard.location} can be read only once, so an index is no use. Save it as a file first.")
    if shares and not shard.has_version:
        raise UsageError(
            f"The server of {shard.location} tells no size or version, so an index could go stale unseen. Copy it."
        )
    if shares and not ((folder := shared_indexes.folder_of(shard)) and folder.can_list):
        raise UsageError(
            f"Indexes cannot be written to {folder or shard.location.parent}. Name another folder, with -o."
        )


def _index(shares: bool, shard: StoredShard, context: TaskContext) -> Index:
    context.check()
    made = index.index_of(shard)
    if shares and (folder := shared_indexes.folder_of(shard)):
        shared_indexes.save(folder, shared_indexes.Entry.of(shard, made.summary), made.blocks)
    return Index(made.summary, []) if shares else made
