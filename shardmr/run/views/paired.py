"""A join of aligned shards as a source whose samples can be fetched in any order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardmr.ops.exchange_ops import Join, JoinSides
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Part, Pipeline, Source
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.numbered_keys import check_same_rows
from shardmr.sources.pairs import Pair, are_aligned, keys_hash, may_pair
from shardmr.storage import index
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import short_hash
from shardmr.storage.location import Location


def paired(source: Exchanged, otherwise: Source) -> Pipeline | None:
    """The same samples without an exchange, if the join allows that.

    Only listing the parts shows whether they are aligned. If not, those of `otherwise` stand in: the stored join.
    """
    order, sides = source.order, source.branches
    are_whole = all(side.source.can_seek() and not getattr(side.source, "steps", ()) for side in sides)
    if not isinstance(order, Join) or source.rekey or not (source.joins_on_stored_keys() and are_whole):
        return None
    return Pipeline(
        _Paired(sides[0].source, sides[1].source, otherwise), (JoinSides(order, sides[0].ops, sides[1].ops),)
    )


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
        if not may_pair(*sides) or any(part.shard and part.shard.producer for side in sides for part in side):
            return self.otherwise.parts()
        check_same_rows(sides[0], sides[1], "join")
        left, right = (
            Subset(source).selector(parts).each(range(len(parts)), lambda rows: keys_hash(rows.keys().tolist()))
            for source, parts in zip((self.left, self.right), sides, strict=True)
        )
        pairs = list(zip(*sides, strict=True))
        if not all(map(are_aligned, left, right)):
            return self.otherwise.parts()
        summaries = [index.summarise([part.shard for part in side if part.shard]) for side in sides]
        return [
            Pair(pair, ours.count, short_hash(ours.digest, theirs.digest))
            for pair, ours, theirs in zip(pairs, *summaries, strict=True)
        ]
