"""Join shards that hold the same keys in the same order, without an exchange."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import ShardError
from shardmr.common.spans import Where
from shardmr.ops.base import Op
from shardmr.ops.chain import Chain, run_chain
from shardmr.ops.exchange_ops import Join, Rekey
from shardmr.processes.pickling import Pickled
from shardmr.run.exchange.spills import rekeyed
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Part, Samples
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.shards import ShardPart
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext


def join(
    source: Exchanged, sides: Sequence[Sequence[Part]], stages: StageRunner, version: str | None
) -> list[Part] | None:
    """The joined parts, if a check of every pair of shards finds them aligned."""
    order = source.order
    assert isinstance(order, Join)
    ops = [op for branch in source.branches for op in branch.ops]
    is_stored = all(part.shard and part.is_random_access for side in sides for part in side)
    may_fail = bool(ops) and stages.options.failure_cap > 0  # only an exchange could set such samples aside
    if may_fail or not (source.joins_on_stored_keys() and is_stored) or len(sides[0]) != len(sides[1]):
        return None
    pairs = list(zip(*sides, strict=True))
    if len({left.name for left, _ in pairs}) < len(pairs):
        return None
    calls = (TaskCall(pair[0].name, Pickled(pair)) for pair in pairs)
    with closing(stages.run(_is_aligned, None, calls, [1] * len(pairs), None)) as results:
        if not all(result for _, result in results):
            return None
    light = [branch.ops for branch in source.branches]
    return [JoinedPart(order, pair, light, number, version, source.rekey) for number, pair in enumerate(pairs)]


def _is_aligned(_: None, pair: Pickled[tuple[ShardPart, ShardPart]], context: TaskContext) -> bool:
    left, right = (part.shard.keys(ReadContext(check=context.check)) for part in pair.open())
    return left == right and len(set(left)) == len(left)


@dataclass
class JoinedPart(Part):
    order: Join
    pair: tuple[Part, Part]
    ops: Sequence[Sequence[Op]]
    number: int
    version: str | None
    rekey: Rekey

    is_merged = True

    def __post_init__(self) -> None:
        self.name, self.label = self.pair[0].name, f"{self.order} of {self.pair[0].label}"

    def nbytes(self) -> int:
        return sum(part.nbytes() for part in self.pair)

    def origin(self, folder: Location) -> Origin:
        return Origin("an exchange", self.version)

    def samples(self, context: ReadContext) -> Samples:
        sides = (
            run_chain(Chain(ops), part.samples(ReadContext()), None, Where(part.name, 0, "job"))
            for part, ops in zip(self.pair, self.ops, strict=True)
        )
        for at, (sample, other) in enumerate(zip_longest(*sides, fillvalue={})):
            if sample.get("__key__") != other.get("__key__"):
                raise ShardError(f"{self.pair[0].label} or {self.pair[1].label} changed during the join. Run again.")
            yield rekeyed(self.order.joined(sample, other), self.rekey, self.number, at)
