"""Join shards that hold the same keys in the same order, without an exchange."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.task_context import TaskContext
from shardmr.common.spans import Where
from shardmr.ops.chain import Chain, run_chain
from shardmr.ops.exchange_ops import Join, JoinSides, Rekey
from shardmr.processes.pickling import Pickled
from shardmr.run.exchange.spills import rekeyed
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Part, Samples
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.pairs import Pair, are_aligned, keys_hash, may_pair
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
    may_fail = bool(ops) and stages.options.failure_cap > 0  # only an exchange could set such samples aside
    if may_fail or not (source.joins_on_stored_keys() and may_pair(*sides)):
        return None
    pairs = list(zip(*sides, strict=True))
    if len({left.name for left, _ in pairs}) < len(pairs):
        return None
    calls = (TaskCall(pair[0].name, Pickled(pair)) for pair in pairs)
    with closing(stages.run(_is_aligned, None, calls, [1] * len(pairs), None)) as results:
        if not all(result for _, result in results):
            return None
    op = JoinSides(order, *(branch.ops for branch in source.branches))
    return [JoinedPart(Pair(pair), op, number, version, source.rekey) for number, pair in enumerate(pairs)]


def _is_aligned(_: None, pair: Pickled[tuple[ShardPart, ShardPart]], context: TaskContext) -> bool:
    return are_aligned(*(keys_hash(part.shard.keys(ReadContext(check=context.check))) for part in pair.open()))


@dataclass
class JoinedPart(Part):
    pair: Pair
    op: JoinSides
    number: int
    version: str | None
    rekey: Rekey

    is_merged = True

    def __post_init__(self) -> None:
        self.name, self.label = self.pair.name, f"{self.op.order} of {self.pair.label}"

    def nbytes(self) -> int:
        return self.pair.nbytes()

    def origin(self, folder: Location) -> Origin:
        return Origin("an exchange", self.version)

    def samples(self, context: ReadContext) -> Samples:
        joined = run_chain(Chain([self.op]), self.pair.samples(ReadContext()), None, Where(self.name, 0, "job"))
        for at, sample in enumerate(joined):
            yield rekeyed(sample, self.rekey, self.number, at)
