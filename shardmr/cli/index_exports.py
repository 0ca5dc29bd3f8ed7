"""Indexes in the formats of wids and DALI. Both tools need plain tars in which each sample's files are adjacent."""

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from shardmr.common.errors import UsageError
from shardmr.common.threads import map_io
from shardmr.formats.names import raw, suffix_of
from shardmr.storage.index import ShardSummary
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard


def check_direct(shards: Sequence[StoredShard], summaries: Sequence[ShardSummary]) -> None:
    for shard, summary in zip(shards, summaries, strict=True):
        if not summary.is_direct:
            raise UsageError(
                f"{shard.location} is compressed, unsorted or holds links, so wids and DALI cannot seek in it. "
                "Make plain shards first, with `shardmr reshard` or `shardmr cat`."
            )


def write_wids(shards: Sequence[StoredShard], summaries: Sequence[ShardSummary], file: Location) -> None:
    def entry(at: int) -> dict[str, object]:
        state, size = hashlib.md5(usedforsecurity=False), 0
        with shards[at].chunks(ReadContext()) as chunks:
            for chunk in chunks:
                state.update(chunk)
                size += len(chunk)
        url = shards[at].location.relative_to(file.parent)
        return {"url": url, "nsamples": summaries[at].count, "filesize": size, "md5sum": state.hexdigest()}

    index = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": file.name.removesuffix(".json")}
    file.write(json.dumps({**index, "shardlist": map_io(entry, range(len(shards)), 8)}, indent=2).encode())


def write_dali(shards: Sequence[StoredShard], folder: Location) -> None:
    files = {folder / f"{shard.location.name.removesuffix('.tar')}.idx": shard for shard in shards}
    if len(files) < len(shards):
        raise UsageError(
            f"Some shards have the same name, so their indexes in {folder} would too. Index each folder alone."
        )
    map_io(lambda file: file.write(_dali(files[file])), files, 8)


def _dali(shard: StoredShard) -> bytes:
    lines = []
    with shard.table(ReadContext()) as (table, _, _):
        for key, members in groupby(table.members(), itemgetter(0)):
            words = [
                word
                for _, field, at, size, _ in members
                for word in (raw(field), b"%d" % at, b"%d" % size, key + raw(suffix_of(field)))
            ]
            lines.append(b" ".join(words))
            if len(lines[-1].split()) != len(words):
                raise UsageError(
                    f"The key {key!r} of {shard.location} has a space, which a DALI index cannot hold. Rename it."
                )
    return b"".join(line + b"\n" for line in [b"v1.2 %d" % len(lines), *lines])
