"""Stored tar shards as a source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardmr.formats.compression import shard_suffix
from shardmr.sources.base import Part, Samples, Source, numbered_name
from shardmr.storage import index
from shardmr.storage.catalog import Catalog, OwnOutputs
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard


class ShardPart(Part):
    shard: StoredShard

    def __init__(self, shard: StoredShard, number: int) -> None:
        self.shard, self.location, self.label = shard, shard.location, shard.location.label
        name = shard.location.name
        suffix = shard_suffix(name)
        is_nameless = not suffix and shard.location.is_stream
        self.name = numbered_name(number) if is_nameless else name[: len(name) - len(suffix)] + ".tar"
        self.is_nearby = shard.location.is_local
        self.is_repeatable = not shard.is_once or shard.location.url.startswith("pipe:")
        self.is_portable = self.is_repeatable and shard.location.protocol != "memory"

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
        return self._parts(self.catalog.shards(own))

    def unread_parts(self) -> Sequence[Part]:
        return self._parts(self.catalog.shards(lazily=True))

    def _parts(self, shards: Sequence[StoredShard]) -> Sequence[Part]:
        parts = [ShardPart(shard, number) for number, shard in enumerate(shards)]
        seen: Counter[str] = Counter()
        for part in parts:
            part.duplicate_index = seen[part.name]
            seen[part.name] += 1
        return parts

    def can_reread(self) -> bool:
        return not any(location.is_stream for location, _ in self.catalog.items)

    def count(self) -> int | None:
        return sum(summary.count for summary in index.summarise(self.catalog.shards()))
