"""Lets a loader start on what others say of its shards. Each such *claim* is checked when its shard is read."""

import logging
import operator
from collections.abc import Sequence
from typing import NamedTuple

from shardmr.common.errors import ShardError
from shardmr.common.threads import map_io
from shardmr.formats.tar_headers import BLOCK
from shardmr.storage import index, published, shared_indexes
from shardmr.storage.commits import home_of
from shardmr.storage.index import Index, ShardSummary
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard

QUICK_BYTES = 2**30
"""Fewer bytes than this are quickly indexed, so no claim is used. A remote byte counts many times."""
_REMOTE_COST = 32
_MOST_PADDING = 2**20


class Claim(NamedTuple):
    summary: ShardSummary
    """It has no digest."""
    file: Location
    entry: shared_indexes.Entry | None = None
    """If it is our own index, of the same shard in another place or under another URL, where it has another version."""

    def error(self, shard: StoredShard, what: str) -> ShardError:
        return ShardError(
            f"{shard.location} is not as {self.file} says: {what}. Correct or remove that file, run `shardmr index --beside` "
            "on the shards, or pass index=False to read. Then start the epoch again."
        )


def claims_on(shards: Sequence[StoredShard]) -> list[Claim | None]:
    """For shards that have no record. The answer depends on nothing of this host's, so ranks agree."""
    found: list[Claim | None] = [None] * len(shards)
    if sum((own.stat.size or 0) * (1 if own.location.is_local else _REMOTE_COST) for own in shards) < QUICK_BYTES:
        return found
    asked: dict[Location, dict[int, str]] = {}
    for at, (shard, entries) in enumerate(zip(shards, shared_indexes.listed(shards), strict=True)):
        folder, location = shared_indexes.folder_of(shard), shard.location
        if not (folder and shard.stat.size) or any(own.describes(shard) for own in entries):
            continue
        is_outdated = any(own.home == home_of(location) for own in entries)
        if entry := None if is_outdated else next((own for own in entries[::-1] if own.size == shard.stat.size), None):
            found[at] = Claim(ShardSummary(*entry.summary)._replace(digest=""), entry.file_in(folder), entry)
        elif location.name.endswith(".tar") and not location.is_signed:
            asked.setdefault(location.parent, {})[at] = location.name
    answers = map_io(lambda folder: published.counts_in(folder, list(asked[folder].values())), asked)
    for names, counts in zip(asked.values(), answers, strict=True):
        for at, name in names.items():
            if own := counts.get(name):
                found[at] = Claim(ShardSummary(own.count, shards[at].stat.size or 0, "", True), own.file)
    return found if _is_first_true(shards, found) else [None] * len(shards)


def _is_first_true(shards: Sequence[StoredShard], claims: Sequence[Claim | None]) -> bool:
    """Files that outlived a rewrite of the shards show here, and not as an error in the middle of training."""
    for shard, claim in zip(shards, claims, strict=True):
        if claim:
            summary = index.index_of(shard).summary
            if not (is_true := summary._replace(digest="") == claim.summary):
                message = "%s does not describe %s, which has %s samples, so all the shards are indexed."
                logging.getLogger("shardmr").warning(message, claim.file, shard.location, f"{summary.count:,}")
            return is_true
    return True


def checked_index(shard: StoredShard, claim: Claim) -> Index:
    """The shard's index, which has the claimed count. If it has no digest, its offsets are still to be checked."""
    found = index.cached_index(shard) or _claimed_index(shard, claim) or index.index_of(shard)
    if found.summary.count != claim.summary.count:
        raise claim.error(shard, f"it has {found.summary.count:,} samples, and not {claim.summary.count:,}")
    return found


def _claimed_index(shard: StoredShard, claim: Claim) -> Index | None:
    """From the claimed offsets, if they cover the file. A local shard is quickly scanned."""
    if shard.location.is_local or not (shard.stat.ranges and claim.summary.is_direct):
        return None
    if claim.entry:
        blocks = (shared_indexes.load(claim.file.parent, claim.entry) or (None, []))[1]
    else:
        ends = [end // BLOCK for end in published.ends_in(claim.file) or ()]
        blocks = list(map(operator.sub, ends, [0, *ends]))
    end, size = BLOCK * sum(blocks), shard.stat.size or 0
    if len(blocks) != claim.summary.count or min(blocks, default=0) < 1 or not 0 < size - end < _MOST_PADDING:
        return None
    return None if any(shard.location.read(end, size, shard.stat)) else Index(claim.summary, blocks)
