"""What every source offers. A source is a list of parts, and a job makes one output shard of each part."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardmr.common.errors import ShardError
from shardmr.formats.names import numbered_key
from shardmr.ops.base import Op
from shardmr.ops.fingerprint import digest
from shardmr.storage import index
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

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
    shard: StoredShard | None = None
    """The tar that it is, if it is a whole one."""
    digest: str | None = None
    """What a loader took that tar's content to be."""
    entries: Sequence[Any] = ()
    """One entry for each sample, if it lists them."""
    sides: Sequence[Part] = ()
    """The aligned shards that it joins."""
    length: int | None = None
    """Its number of samples, if that is known without asking storage."""
    is_bounded = True
    """Whether it is small enough for a task to return all of it."""
    is_computed = False
    """Whether it holds results that this process kept."""
    is_portable = True
    """Whether another process can read it."""
    is_repeatable = True
    gpus = 0
    """How many the task needs that reads it, because that runs a model."""
    is_merged = False
    """Whether its samples come from several shards, whose keys may clash."""
    may_repeat_keys = False
    """Whether such a clash is as the user asked, as in a mix."""
    drawn_as: str | None = None
    """The `draw_name` of the part that it is a piece of, if it is to have the same draws."""
    run_folder: object = None
    """Keeps a temporary file that it reads from being removed."""
    has_stable_rows = True
    """Whether every reading of this version of it numbers its samples alike."""
    is_nearby = True
    """Whether reading it involves no network."""
    names_files = False
    """Whether it reads files that its origin does not cover. `file_versions` does."""
    program: Literal["function", "command"] | None = None
    """What gives its samples, if only running that can tell whether they have changed. A server that tells no
    version counts as a command."""

    def __copy__(self) -> Part:
        """As `copy` would do it, in a third of the time."""
        vars(made := object.__new__(type(self))).update(vars(self))
        return made

    @property
    def draw_name(self) -> str:
        """Seeds the random draws of the part's samples, wherever it is stored."""
        if self.drawn_as:
            return self.drawn_as
        name = f"{self.name}/{self.duplicate_index}" if self.duplicate_index else self.name
        return f"{self.branch}:{name}" if self.branch else name

    @property
    def weight(self) -> int:
        """The amount of work, in the unit that `ReadContext.consumed` counts as the part is read. 0 if unknown."""
        return self.nbytes()

    @property
    def is_random_access(self) -> bool:
        """Whether its samples can be fetched in any order."""
        return self.shard is not None and not self.shard.is_once

    def sample(self, at: int) -> Any:
        """One of the samples that `entries` lists."""
        raise NotImplementedError

    def unsliced(self) -> tuple[Part, Any]:
        """The part that this is some of, and the places in it: a range, an array, or None for all."""
        return self, None

    def nbytes(self) -> int:
        """The size of its samples where they are stored. 0 if they are not."""
        return 0

    def locations(self) -> list[Location]:
        """The files that it reads."""
        return [self.location] if self.location else []

    def origin(self, folder: Location) -> Origin:
        """What a commit in `folder` records of this part."""
        raise NotImplementedError

    def lacks_keys(self) -> bool:
        """Whether it is a table without a column of keys."""
        return False

    def file_versions(self) -> Sequence[int]:
        """If it `names_files`, a 64-bit hash of their sizes and versions for each row."""
        raise NotImplementedError

    def samples(self, context: ReadContext) -> Samples:
        raise NotImplementedError

    def stream(self, context: ReadContext) -> Samples:
        """The samples by the quickest way, which may end in a `DisorderError`."""
        return self.samples(context)


@dataclass
class Split:
    """The parts of each piece. Only their names go along to another process."""

    names: list[list[str]]
    parts: Sequence[Part] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {"names": self.names}


class Piece(NamedTuple):
    number: int
    whole: Split


class Source:
    """Callers ask a source what it can do, and not what class it is."""

    branches: tuple[Pipeline, ...] = ()
    """The datasets that it is made from, for a mix or an exchange. Such a source cannot list its parts by itself."""
    is_mix = False
    """Whether it draws from its branches sample by sample, so that it is one stream."""
    piece: Piece | None = None
    """If `split` made it."""

    def __str__(self) -> str:
        raise NotImplementedError

    def home(self) -> Location:
        """A location in its store. A second location with the same origin gets the same options."""
        return self.branches[0].source.home() if self.branches else Location("/")

    def earlier_ops(self) -> list[Op]:
        """The ops that its samples have been through."""
        return [*self.branches[0].source.earlier_ops(), *self.branches[0].ops] if self.branches else []

    def earlier_draws(self) -> int:
        """The number that the first random op after it gets."""
        return 0

    def can_seek(self) -> bool:
        """Whether its samples can be fetched in any order, as far as can be told without asking storage."""
        return False

    def can_reread(self) -> bool:
        """Whether a second pass works, and only has to read."""
        return not self.branches

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        raise NotImplementedError

    def unread_parts(self) -> Sequence[Part]:
        """The parts, with no request for each of them. A file's `Stat` may be empty, and a table is not cut into spans."""
        return self.parts()

    def finished_parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        """The parts, once a job that is being followed has made them all."""
        parts = self.parts(own)
        for part in parts:
            if part.shard:
                part.shard.wait()
        return parts

    def parts_for_job(self, own: OwnOutputs | None) -> Sequence[Part]:
        """The finished parts. To save memory, each access may make a part anew."""
        return self.finished_parts(own)

    def count(self) -> int | None:
        """The number of samples, if it is known without reading them."""
        counts = counts_of(self.parts()) if self.can_seek() else None
        return None if counts is None else sum(counts)


class RandomAccessPart(Part):
    """A part whose samples can be had by their number."""

    is_random_access = True

    def __init__(self, kind: str, number: int, entries: Sequence[Any], first: int) -> None:
        self.name, self.label = numbered_name(number), f"{kind} {first:,} to {first + len(entries) - 1:,}"
        self.entries, self.first = entries, first

    @property
    def length(self) -> int:  # type: ignore[override]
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


def counts_of(parts: Sequence[Part]) -> list[int] | None:
    """Each part's number of samples, from records and indexes. None if one can only be counted by using it up."""
    if not all(part.length is not None or part.is_random_access for part in parts):
        return None
    summaries = iter(index.summarise([part.shard for part in parts if part.shard]))
    return [next(summaries).count if part.length is None else part.length for part in parts]


def quick_count(parts: Sequence[Part]) -> int:
    """The samples of the parts whose counts are at hand: in memory, in commit records, or in small local shards."""
    shards = [part.shard for part in parts if part.shard and part.is_random_access]
    recorded = list(map(index.from_commit, shards, index.find_commits(shards)))
    rest = [shard for shard, summary in zip(shards, recorded, strict=True) if not summary and shard.location.is_local]
    with suppress(ShardError):  # damage past what the caller reads is none of its business
        recorded += index.summarise(rest) if sum(shard.stat.size or 0 for shard in rest) < 2**28 else []
    return sum(part.length or 0 for part in parts) + sum(summary.count for summary in recorded if summary)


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


@dataclass(frozen=True, eq=False)
class Chosen(Source):
    """Parts that were picked from another source, or made from it."""

    label: str
    chosen: Sequence[Part]
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    url: str = field(default="/", compare=False, repr=False)
    """With `options`, that source's `home`."""
    piece: Piece | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.label

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return self.chosen

    def home(self) -> Location:
        return Location(self.url, self.options)

    def can_seek(self) -> bool:
        return all(part.unsliced()[0].is_random_access for part in self.chosen)

    @classmethod
    def of(cls, source: Source, parts: Sequence[Part], label: str | None = None) -> Chosen:
        return cls(label or str(source), parts, source.home().options, source.home().url)
