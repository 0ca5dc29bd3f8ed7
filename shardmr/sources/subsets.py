"""Parts that were picked from another source, whole or in slices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from shardmr.sources.base import Part, RandomAccessPart, Samples, Source
from shardmr.sources.shards import ShardPart
from shardmr.storage import index
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext


@dataclass(frozen=True, eq=False)
class Chosen(Source):
    """Parts that were picked from another source, or made from it."""

    label: str
    chosen: Sequence[Part]
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    protocol: str = "file"

    def __str__(self) -> str:
        return self.label

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return self.chosen

    def count(self) -> int | None:
        counts = counts_of(self.chosen)
        return None if counts is None else sum(counts)


class Sliced(Part):
    """Some consecutive samples of a part."""

    whole: Part
    places: range

    def __init__(self, whole: Part, places: range) -> None:
        if isinstance(whole, Sliced):
            places, whole = whole.places[places.start : places.stop], whole.whole
        self.whole, self.places = whole, places
        self.name = f"{whole.name.removesuffix('.tar')}-{places.start:07d}.tar"
        self.label, self.location, self.duplicate_index = whole.label, whole.location, whole.duplicate_index
        self.is_portable, self.is_nearby = whole.is_portable, whole.is_nearby

    def nbytes(self) -> int:
        return self.whole.nbytes()

    def origin(self, folder: Location) -> Origin:
        name, version = self.whole.origin(folder)
        return Origin(name, version and f"{version}:{self.places.start}:{self.places.stop}")

    def samples(self, context: ReadContext) -> Samples:
        if isinstance(self.whole, RandomAccessPart):
            yield from map(self.whole.sample, self.places)
            return
        with closing(self.whole.samples(context)) as samples:
            yield from islice(samples, self.places.start, self.places.stop)


def counts_of(parts: Sequence[Part]) -> list[int] | None:
    """Each part's number of samples, from records and indexes. None if one can only be counted by using it up."""
    stored = [part for part in parts if not isinstance(part, RandomAccessPart | Sliced)]
    shards = [part.shard for part in stored if isinstance(part, ShardPart) and not part.shard.is_once]
    if len(shards) < len(stored):
        return None
    summaries = iter(index.summarise(shards))
    return [
        len(part)
        if isinstance(part, RandomAccessPart)
        else len(part.places)
        if isinstance(part, Sliced)
        else next(summaries).count
        for part in parts
    ]
