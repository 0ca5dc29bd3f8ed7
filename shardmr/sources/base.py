"""Where samples come from. A source is a list of parts, and a job makes one shard of each part."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

from shardmr.formats.names import numbered_key
from shardmr.ops.base import Op
from shardmr.ops.fingerprint import digest
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

Samples = Generator[Any, None, None]


class Part:
    """A run of samples that one task reads."""

    name: str
    """The part's output in a folder."""
    duplicate_index = 0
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
        name = f"{self.name}/{self.duplicate_index}" if self.duplicate_index else self.name
        return f"{self.branch}:{name}" if self.branch else name

    @property
    def weight(self) -> int:
        """The amount of work, in the unit that `ReadContext.consumed` counts as the part is read. 0 if unknown."""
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

    def samples(self, context: ReadContext) -> Samples:
        raise NotImplementedError

    def stream(self, context: ReadContext) -> Samples:
        """The samples by the quickest way, which may end in a `DisorderError`."""
        return self.samples(context)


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
        listed = [len(part) for part in parts if isinstance(part, RandomAccessPart)]
        return sum(listed) if len(listed) == len(parts) else None


class RandomAccessPart(Part):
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

    def samples(self, context: ReadContext) -> Samples:
        for at in range(len(self.entries)):
            context.consumed += 1
            yield self.sample(at)


def numbered_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def keyed(item: Any, number: int) -> Any:
    """An item as a sample: a dict is copied, and gets its number as its key if it has none."""
    return {"__key__": numbered_key(number), **item} if isinstance(item, Mapping) else item


class Pipeline(NamedTuple):
    """A source, and the ops that follow it."""

    source: Source
    ops: tuple[Op, ...]

    def __str__(self) -> str:
        return ".".join(map(str, [self.source, *self.ops]))
