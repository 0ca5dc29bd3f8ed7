"""Join shards that hold the same keys in the same order, without an exchange."""

from collections.abc import Sequence
from contextlib import closing
from itertools import zip_longest
from typing import Any

from shardmr.engine.cluster.runners import TaskCall
from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.exchange.spills import rekeyed
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.tasks.stage_runner import StageRunner
from shardmr.errors import ShardError
from shardmr.ops.chain import Chain, run_chain
from shardmr.ops.exchange_ops import Join
from shardmr.ops.per_sample import Decode, Rename, Select
from shardmr.sources.base import Part, Samples
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.shards import ShardPart
from shardmr.spans import Where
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
    keeps_keys = all(
        isinstance(op, Decode | Select) or (isinstance(op, Rename) and "__key__" not in dict(op.new_from_old))
        for op in ops
    )
    is_stored = all(part.shard and part.is_random_access for side in sides for part in side)
    may_fail = bool(ops) and stages.options.failure_cap > 0  # only an exchange could set such samples aside
    if (
        not (order.key == order.other_key == "__key__" and keeps_keys and is_stored)
        or may_fail
        or len(sides[0]) != len(sides[1])
    ):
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


class JoinedPart(Part):
    is_merged = True

    def __init__(
        self, order: Join, pair: tuple[Part, Part], ops: Any, number: int, version: str | None, rekey: Any
    ) -> None:
        self.name, self.label = pair[0].name, f"{order} of {pair[0].label}"
        self._order, self._pair, self._ops, self._number, self._version, self._rekey = (
            order,
            pair,
            ops,
            number,
            version,
            rekey,
        )

    @property
    def weight(self) -> int:
        return sum(part.weight for part in self._pair)

    def nbytes(self) -> int:
        return self.weight

    def origin(self, folder: Location) -> Origin:
        return Origin("an exchange", self._version)

    def samples(self, context: ReadContext) -> Samples:
        sides = (
            run_chain(Chain(ops), part.samples(ReadContext()), None, Where(part.name, 0, "job"))
            for part, ops in zip(self._pair, self._ops, strict=True)
        )
        for at, (sample, other) in enumerate(zip_longest(*sides, fillvalue={})):
            if sample.get("__key__") != other.get("__key__"):
                raise ShardError(f"{self._pair[0].label} or {self._pair[1].label} changed during the join. Run again.")
            yield rekeyed(self._order.joined(sample, other), self._rekey, self._number, at)
