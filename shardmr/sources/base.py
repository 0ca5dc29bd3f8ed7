"""Where samples come from. A source is a list of parts, and a job makes one shard of each part."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from shardmr.errors import SampleError, ShardmrError
from shardmr.formats.compression import shard_suffix
from shardmr.ops.failures import Caught
from shardmr.ops.fingerprint import digest
from shardmr.storage import index
from shardmr.storage.catalog import Catalog, OwnOutputs
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard, Tally

Samples = Generator[Any, None, None]


class Part:
    """A run of samples that one task reads."""

    name: str
    """The part's output in a folder."""
    namesakes = 0
    """How many earlier parts of its source have the same name."""
    epoch = 0
    """Which epoch of a repeat it was computed in."""
    branch = 0
    """Which dataset of a mix it belongs to."""
    label: str
    location: Location | None = None
    is_portable = True
    """Whether another process can read it."""
    is_repeatable = True
    is_merged = False
    """Whether its samples come from several shards, whose keys may clash."""
    is_nearby = True
    """Whether reading it involves no network."""

    @property
    def draw_name(self) -> str:
        """Seeds the random draws of the part's samples, wherever it is stored."""
        name = f"{self.name}/{self.namesakes}" if self.namesakes else self.name
        return f"{self.branch}:{name}" if self.branch else name

    @property
    def weight(self) -> int:
        """The amount of work, in the unit that `Tally.consumed` counts as the part is read. 0 if unknown."""
        return 0

    def nbytes(self) -> int:
        """The size of its samples where they are stored. 0 if they are not."""
        return 0

    def locations(self) -> list[Location]:
        """The files that it reads."""
        return [self.location] if self.location else []

    def origin(self, folder: Location) -> Origin:
        """What a commit in `folder` records of this part."""
        raise NotImplementedError

    def samples(self, tally: Tally) -> Samples:
        raise NotImplementedError

    def stream(self, tally: Tally) -> Samples:
        """The samples by the quickest way, which may end in a `DisorderError`."""
        return self.samples(tally)


class Source:
    options: Mapping[str, Any] = {}
    protocol = "file"

    def __str__(self) -> str:
        raise NotImplementedError

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        raise NotImplementedError

    def count(self) -> int | None:
        """The number of samples, if it is known without reading them."""
        parts = self.parts()
        listed = [len(part) for part in parts if isinstance(part, Listed)]
        return sum(listed) if len(listed) == len(parts) else None


class ShardPart(Part):
    digest: str | None = None
    """What a loader took the shard's content to be."""

    def __init__(self, shard: StoredShard, number: int) -> None:
        self.shard, self.location, self.label = shard, shard.location, shard.location.label
        name = shard.location.name
        suffix = shard_suffix(name)
        is_nameless = shard.location.is_stream and not suffix
        self.name = numbered_name(number) if is_nameless else name[: len(name) - len(suffix)] + ".tar"
        self.is_nearby = shard.location.is_local
        self.is_repeatable = not shard.is_once or shard.location.url.startswith("pipe:")
        self.is_portable = self.is_repeatable and shard.location.protocol != "memory"

    @property
    def weight(self) -> int:
        return self.nbytes()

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

    def samples(self, tally: Tally) -> Samples:
        return self.shard.samples(tally)

    def stream(self, tally: Tally) -> Samples:
        return self.shard.stream(tally)


@dataclass(frozen=True)
class Shards(Source):
    catalog: Catalog

    def __str__(self) -> str:
        return f"read({self.catalog.label}{', follow=True' if self.catalog.follow else ''})"

    @property
    def options(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self.catalog.items[0][0].options if self.catalog.items else {}

    @property
    def protocol(self) -> str:  # type: ignore[override]
        return self.catalog.items[0][0].protocol if self.catalog.items else "file"

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        parts = [ShardPart(shard, number) for number, shard in enumerate(self.catalog.shards(own))]
        seen: Counter[str] = Counter()
        for part in parts:
            part.namesakes = seen[part.name]
            seen[part.name] += 1
        return parts

    def count(self) -> int | None:
        return sum(summary.count for summary in index.summarise(self.catalog.shards()))


class Listed(Part):
    """A part whose samples can be had by their number."""

    def __init__(self, kind: str, number: int, entries: Sequence[Any], first: int) -> None:
        self.name, self.label = numbered_name(number), f"{kind} {first:,} to {first + len(entries) - 1:,}"
        self.entries, self.first = entries, first

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def weight(self) -> int:
        return len(self.entries)

    def origin(self, folder: Location) -> Origin:
        return Origin("", digest((self.first, self.entries)))

    def sample(self, at: int) -> Any:
        return keyed(self.entries[at], self.first + at)

    def samples(self, tally: Tally) -> Samples:
        for at in range(len(self.entries)):
            tally.consumed += 1
            yield self.sample(at)


@dataclass(frozen=True)
class Items(Source):
    name: str
    items: Sequence[Any]
    per_shard: int

    def __str__(self) -> str:
        return f"{self.name}({len(self.items):,} items)"

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        firsts = range(0, len(self.items) or 1, self.per_shard)
        return [Listed("items", n, self.items[first : first + self.per_shard], first) for n, first in enumerate(firsts)]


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
        self.label, self.location, self.namesakes = whole.label, whole.location, whole.namesakes
        self.is_portable, self.is_nearby = whole.is_portable, whole.is_nearby

    def nbytes(self) -> int:
        return self.whole.nbytes()

    def origin(self, folder: Location) -> Origin:
        name, version = self.whole.origin(folder)
        return Origin(name, version and f"{version}:{self.places.start}:{self.places.stop}")

    def samples(self, tally: Tally) -> Samples:
        if isinstance(self.whole, Listed):
            yield from map(self.whole.sample, self.places)
            return
        with closing(self.whole.samples(tally)) as samples:
            yield from islice(samples, self.places.start, self.places.stop)


def counts_of(parts: Sequence[Part]) -> list[int] | None:
    """Each part's number of samples, from records and indexes. None if one can only be counted by using it up."""
    stored = [part for part in parts if not isinstance(part, Listed | Sliced)]
    shards = [part.shard for part in stored if isinstance(part, ShardPart) and not part.shard.is_once]
    if len(shards) < len(stored):
        return None
    summaries = iter(index.summarise(shards))
    return [
        len(part)
        if isinstance(part, Listed)
        else len(part.places)
        if isinstance(part, Sliced)
        else next(summaries).count
        for part in parts
    ]


class Generated(Part, Source):
    """Whatever an iterable gives, as one part."""

    def __init__(self, label: str, make: Callable[[], Iterable[Any]]) -> None:
        self.name, self.label, self._make = numbered_name(0), label, make

    def __str__(self) -> str:
        return self.label

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return [self]

    def origin(self, folder: Location) -> Origin:
        return Origin("", digest(self._make))

    def samples(self, tally: Tally) -> Samples:
        try:
            for number, item in enumerate(self._make()):
                yield keyed(item, number)
        except ShardmrError:
            raise
        except Exception as error:
            raise SampleError(f"{self.label} failed: {Caught.of(error).summary}") from error


def numbered_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def numbered_key(number: int) -> str:
    return f"{number:09d}"


def keyed(item: Any, number: int) -> Any:
    """An item as a sample: a dict is copied, and gets its number as its key if it has none."""
    return {"__key__": numbered_key(number), **item} if isinstance(item, Mapping) else item
