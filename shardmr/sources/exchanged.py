"""The result of an exchange as a source."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardmr.common.errors import UsageError
from shardmr.ops.base import Op, OpKind, count_draws
from shardmr.ops.exchange_ops import ExchangeOp, InOrder, Join, Rekey
from shardmr.ops.per_sample import Decode, Rename, Select
from shardmr.sources.base import Part, Pipeline, Source
from shardmr.storage.catalog import OwnOutputs


def keeps_keys(ops: Sequence[Op]) -> bool:
    """Whether it is sure that each sample keeps its key."""
    return all(
        isinstance(op, Decode | Select)
        or op.kind in (OpKind.FILTER, OpKind.STREAM)
        or (isinstance(op, Rename) and "__key__" not in dict(op.new_from_old))
        for op in ops
    )


@dataclass(frozen=True)
class Exchanged(Source):
    """The result of an exchange. It has parts only once the engine has run the first half."""

    branches: tuple[Pipeline, ...] = field()
    order: ExchangeOp
    rekey: Rekey = False
    ordered: bool = True

    def __str__(self) -> str:
        if isinstance(self.order, InOrder) and self.order.weights:
            return str(self.order).replace("()", f"({', '.join(map(str, self.branches))})", 1)
        others = "".join(f" with {branch}" for branch in self.branches[1:])
        return f"{self.branches[0]}.{self.order}{others}"

    def earlier_draws(self) -> int:
        """The number of the next random op. It goes on from the earlier ones where samples keep their seeds."""
        first = self.branches[0]
        return first.source.earlier_draws() + count_draws(first.ops) if isinstance(self.order, InOrder) else 0

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        raise UsageError(
            f"{self.order} moves samples between shards, so its result has to be stored first: write(folder)."
        )

    def matches_by_key(self) -> bool:
        """Whether it is a join on `__key__`, with another side whose keys are those that it was read with."""
        order = self.order
        is_by_key = isinstance(order, Join) and order.key == order.other_key == "__key__"
        return is_by_key and not self.branches[1].source.branches and keeps_keys(self.branches[1].ops)

    def joins_on_stored_keys(self) -> bool:
        """Whether it is a join on `__key__`, after only ops that keep every sample and its key."""
        ops = [op for branch in self.branches for op in branch.ops]
        keeps_all = keeps_keys(ops) and all(op.kind is OpKind.MAP for op in ops)
        order = self.order
        return (
            keeps_all and isinstance(order, Join) and order.how != "anti" and order.key == order.other_key == "__key__"
        )
