"""The result of an exchange as a source."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardmr.errors import UsageError
from shardmr.ops.exchange_ops import ExchangeOp, Join, Rekey
from shardmr.ops.per_sample import Decode, Rename, Select
from shardmr.sources.base import Part, Pipeline, Source
from shardmr.storage.catalog import OwnOutputs


@dataclass(frozen=True)
class Exchanged(Source):
    """The result of an exchange. It has parts only once the engine has run the first half."""

    branches: tuple[Pipeline, ...] = field()
    order: ExchangeOp
    rekey: Rekey = False
    ordered: bool = True

    def __str__(self) -> str:
        others = "".join(f" with {branch}" for branch in self.branches[1:])
        return f"{self.branches[0]}.{self.order}{others}"

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        raise self.not_stored()

    def not_stored(self) -> UsageError:
        return UsageError(
            f"{self.order} moves samples between shards, so its result has to be stored first: write(folder)."
        )

    def joins_on_stored_keys(self) -> bool:
        """Whether it is a join on `__key__`, after only ops that keep every sample and its key."""
        keeps_keys = all(
            isinstance(op, Decode | Select) or (isinstance(op, Rename) and "__key__" not in dict(op.new_from_old))
            for branch in self.branches
            for op in branch.ops
        )
        order = self.order
        return (
            keeps_keys and isinstance(order, Join) and order.how != "anti" and order.key == order.other_key == "__key__"
        )
