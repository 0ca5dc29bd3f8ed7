"""Sources in this process: lists, generators, and samples that were computed earlier."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shardmr.common.errors import SampleError, ShardmrError
from shardmr.ops.failures import Caught
from shardmr.ops.fingerprint import digest
from shardmr.ops.spool import thaw, without_tags
from shardmr.sources.base import Part, RandomAccessPart, Samples, Source, keyed, numbered_name
from shardmr.storage.blobs import Blobs
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext


@dataclass(frozen=True)
class Items(Source):
    name: str
    items: Sequence[Any]
    per_shard: int

    def __str__(self) -> str:
        return f"{self.name}({len(self.items):,} items)"

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        firsts = range(0, len(self.items) or 1, self.per_shard)
        return [
            RandomAccessPart("items", n, self.items[first : first + self.per_shard], first)
            for n, first in enumerate(firsts)
        ]


class Generated(Part, Source):
    """Whatever an iterable gives, as one part."""

    is_bounded = False
    program = "function"

    def __init__(self, label: str, make: Callable[[], Iterable[Any]]) -> None:
        self.name, self.label, self._make = numbered_name(0), label, make

    def __str__(self) -> str:
        return self.label

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return [self]

    def origin(self, folder: Location) -> Origin:
        return Origin("", digest(self._make))

    def samples(self, context: ReadContext) -> Samples:
        try:
            for number, item in enumerate(self._make()):
                yield keyed(item, number)
        except ShardmrError:
            raise
        except Exception as error:
            raise SampleError(f"{self.label} failed: {Caught.of(error).summary}") from error


class MemoryPart(RandomAccessPart):
    """A part whose samples have been computed. Sent to another process, it takes its own samples along, and no others."""

    is_computed = True

    def __init__(self, name: str, blobs: Blobs, start: int = 0) -> None:
        """The blobs from `start` to their present end."""
        self.name = self.label = name
        self._blobs: Any = blobs
        self.entries, self._bytes = range(start, len(blobs)), blobs.bytes_from(start)

    def __copy__(self) -> "MemoryPart":
        vars(part := object.__new__(MemoryPart)).update(vars(self))
        return part

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_blobs": [self._blobs[at] for at in self.entries], "entries": range(len(self.entries))}

    def sliced(self, places: range) -> "MemoryPart":
        part = self.__copy__()
        part.entries = self.entries[places.start : places.stop]
        part._bytes = self._bytes * len(places) // len(self.entries)
        return part

    def nbytes(self) -> int:
        return self._bytes

    def origin(self, folder: Location) -> Origin:
        return Origin("", digest([digest(without_tags(self._blobs[at])) for at in self.entries]))

    def sample(self, at: int) -> Any:
        return thaw(self._blobs[self.entries[at]])
