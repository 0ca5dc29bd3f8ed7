"""Stored tar shards as a source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardmr.common.lazy import Lazy, collector_paused
from shardmr.formats.compression import shard_suffix
from shardmr.sources.base import Part, Samples, Source, numbered_name
from shardmr.storage import index
from shardmr.storage.catalog import Catalog, OwnOutputs
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard


def _part_name(name: str) -> str:
    return name if name.endswith(".tar") else name[: len(name) - len(shard_suffix(name))] + ".tar"


class ShardPart(Part):
    shard: StoredShard

    def __init__(self, shard: StoredShard, number: int) -> None:
        self.shard, self.location = shard, (location := shard.location)
        if location.is_local and shard.stat.ranges:  # which is worth a short way, for a million
            self.label, self.name = location.url, _part_name(location.url.rpartition("/")[2])
            return
        self.label, self.is_nearby = location.label, location.is_local
        is_nameless = location.is_stream and not shard_suffix(location.name)
        self.name = numbered_name(number) if is_nameless else _part_name(location.name)
        self.is_repeatable = not shard.is_once or location.url.startswith("pipe:")
        self.is_portable = self.is_repeatable and location.protocol != "memory"

    @property
    def program(self) -> Literal["command"] | None:  # type: ignore[override]
        return "command" if self.shard.lacks_version else None

    def nbytes(self) -> int:
        return self.shard.stat.size or 0

    def origin(self, folder: Location) -> Origin:
        location, stat = self.shard.location, self.shard.stat
        if location.url.startswith("pipe:"):
            return Origin(self.label, short_hash(location.url))
        version = None if self.shard.is_once else f"{stat.size}:{stat.version}"
        if version and (query := location.unsigned_query):
            version += f":{short_hash(query)}"
        return Origin(location.relative_to(folder), version)

    def samples(self, context: ReadContext) -> Samples:
        return self.shard.samples(context)

    def stream(self, context: ReadContext) -> Samples:
        return self.shard.stream(context)


@dataclass(frozen=True)
class Shards(Source):
    catalog: Catalog

    def __str__(self) -> str:
        return f"read({self.catalog.label}{', follow=True' if self.catalog.follow else ''})"

    def home(self) -> Location:
        return self.catalog.items[0][0] if self.catalog.items else super().home()

    def can_seek(self) -> bool:
        return self.can_reread()

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return self._parts(self.catalog.packed_shards(own))

    def unread_parts(self) -> Sequence[Part]:
        return self._parts(self.catalog.packed_shards(lazily=True))

    def parts_for_job(self, own: OwnOutputs | None) -> Sequence[Part]:
        if self.catalog.follow or not self.can_reread():
            return self.finished_parts(own)
        shards = self.catalog.packed_shards(own)
        if len(set(map(_part_name, shards.names))) < len(shards):
            return self._parts(shards)
        return Lazy(lambda number: ShardPart(shards[number], number), range(len(shards)))

    @collector_paused()
    def _parts(self, shards: Sequence[StoredShard]) -> Sequence[Part]:
        parts = [ShardPart(shard, number) for number, shard in enumerate(shards)]
        seen: Counter[str] = Counter()
        for part in parts if len({part.name for part in parts}) < len(parts) else ():
            part.duplicate_index = seen[part.name]
            seen[part.name] += 1
        return parts

    def can_reread(self) -> bool:
        return not any(location.is_stream for location, _ in self.catalog.items)

    def count(self) -> int | None:
        return sum(summary.count for summary in index.summarise(self.catalog.shards()))
