"""Shards that hold the same keys in the same order, so that a join needs no exchange."""

from collections.abc import Mapping, Sequence
from itertools import starmap, zip_longest
from typing import Any

from shardmr.common.errors import ShardError
from shardmr.formats.names import SIDES
from shardmr.ops.fingerprint import digest
from shardmr.sources.base import Part, Samples
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext


def may_pair(left: Sequence[Part], right: Sequence[Part]) -> bool:
    """Whether the sides are as many stored shards. Only `are_aligned` can tell the rest."""
    return len(left) == len(right) and all(part.shard and part.is_random_access for part in (*left, *right))


def keys_hash(keys: Sequence[str]) -> str | None:
    """Stands for a shard's keys in their order. None if one repeats."""
    return digest("\0".join(keys)) if len(set(keys)) == len(keys) else None


def are_aligned(left_hash: str | None, right_hash: str | None) -> bool:
    return left_hash is not None and left_hash == right_hash


def pair_of(left: Mapping[str, Any], right: Mapping[str, Any]) -> dict[str, Any]:
    """What `JoinSides` takes."""
    if left.get("__key__") != right.get("__key__"):
        shards = " or ".join(side["__url__"] for side in (left, right) if side)
        raise ShardError(f"{shards} changed during the join. Run again.")
    return {"__key__": left["__key__"], "__url__": left["__url__"], SIDES: (left, right)}


class Pair(Part):
    """Two aligned shards. Each of its samples is a `pair_of` theirs."""

    is_random_access = True

    def __init__(self, sides: Sequence[Part], length: int | None = None, digest: str | None = None) -> None:
        self.sides, self.length, self.digest = sides, length, digest
        self.name, self.label, self.duplicate_index = sides[0].name, sides[0].label, sides[0].duplicate_index
        self.is_nearby, self.is_portable = all(s.is_nearby for s in sides), all(s.is_portable for s in sides)

    def nbytes(self) -> int:
        return sum(side.nbytes() for side in self.sides)

    def locations(self) -> list[Location]:
        return [location for side in self.sides for location in side.locations()]

    def origin(self, folder: Location) -> Origin:
        return Origin(
            self.sides[0].origin(folder).name, short_hash([side.origin(folder).version for side in self.sides])
        )

    def samples(self, context: ReadContext) -> Samples:
        ended: dict[str, Any] = {}
        yield from starmap(pair_of, zip_longest(*(side.samples(context) for side in self.sides), fillvalue=ended))
