"""A join of aligned shards as a source whose samples can be fetched in any order."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardmr.common.errors import ShardError
from shardmr.formats.names import COLUMNS
from shardmr.ops.base import Op
from shardmr.ops.exchange_ops import Join
from shardmr.ops.fingerprint import digest
from shardmr.ops.storing import loaded
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Part, Pipeline, Samples, Source
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.numbered_keys import check_same_rows
from shardmr.storage import index
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

_SIDES = "__sides__"


def paired(source: Exchanged, otherwise: Source) -> Pipeline | None:
    """The same samples without an exchange, if the join allows that.

    Only listing the parts shows whether they are aligned. If not, those of `otherwise` stand in: the stored join.
    """
    order, sides = source.order, source.branches
    are_whole = all(side.source.can_seek() and not getattr(side.source, "steps", ()) for side in sides)
    if not isinstance(order, Join) or source.rekey or not (source.joins_on_stored_keys() and are_whole):
        return None
    return Pipeline(
        _Paired(sides[0].source, sides[1].source, otherwise), (_JoinSides(order, sides[0].ops, sides[1].ops),)
    )


def pair_of(left: Mapping[str, Any], right: Mapping[str, Any]) -> dict[str, Any]:
    if left["__key__"] != right["__key__"]:
        raise ShardError(f"{left['__url__']} or {right['__url__']} changed during the join. Run again.")
    return {"__key__": left["__key__"], "__url__": left["__url__"], _SIDES: (left, right)}


class _JoinSides(Op, id="JoinSides"):
    order: Join
    left: tuple[Op, ...]
    right: tuple[Op, ...]

    label = "join"

    def function(self) -> Callable[..., Any]:
        steps = [[op.function() for op in ops] for ops in (self.left, self.right)]

        def join(pair: Mapping[str, Any]) -> dict[str, Any]:
            if _SIDES not in pair:
                return loaded(pair)
            sides = (
                functools.reduce(lambda value, fn: fn(value), own, side)
                for own, side in zip(steps, pair[_SIDES], strict=True)
            )
            return self.order.joined(*sides) | ({COLUMNS: pair[COLUMNS]} if COLUMNS in pair else {})

        return join


@dataclass(frozen=True)
class _Paired(Source):
    left: Source
    right: Source
    otherwise: Source = field(compare=False)

    def __str__(self) -> str:
        return f"{self.left} paired with {self.right}"

    def home(self) -> Location:
        return self.left.home()

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        sides = [source.parts(own) for source in (self.left, self.right)]
        if len(sides[0]) != len(sides[1]) or not all(part.shard for side in sides for part in side):
            return self.otherwise.parts()
        if any(part.shard and part.shard.producer for side in sides for part in side):
            return self.otherwise.parts()
        check_same_rows(sides[0], sides[1], "join")
        left, right = (
            Subset(source).selector(parts).each(range(len(parts)), lambda rows: _keys_digest(rows.keys()))
            for source, parts in zip((self.left, self.right), sides, strict=True)
        )
        pairs = list(zip(*sides, strict=True))
        if left != right or not all(are_distinct for _, are_distinct in left):
            return self.otherwise.parts()
        summaries = [index.summarise([part.shard for part in side if part.shard]) for side in sides]
        return [
            _Pair(pair, ours.count, short_hash(ours.digest, theirs.digest))
            for pair, ours, theirs in zip(pairs, *summaries, strict=True)
        ]


def _keys_digest(keys: Any) -> tuple[str, bool]:
    listed = keys.tolist()
    return digest("/".join(listed)), len(set(listed)) == len(listed)


class _Pair(Part):
    is_random_access = True

    def __init__(self, sides: Sequence[Part], length: int, digest: str) -> None:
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
        for left, right in zip(*(side.samples(context) for side in self.sides), strict=True):
            yield pair_of(left, right)
