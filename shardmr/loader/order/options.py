"""The options of a loader that decide its order, checked once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from shardmr.common.arguments import checked_count
from shardmr.common.errors import UsageError
from shardmr.ops.columns import Definition
from shardmr.ops.packing import Pack


@dataclass(frozen=True)
class OrderOptions:
    """See `Dataset.loader`."""

    batch_size: int | None
    shuffle: bool | str
    drop_last: bool
    pad_last: bool
    weights: Definition | None
    balance: Definition | None
    bucket_by: Definition | None
    length: Definition | None
    max_total: float | None
    pack: Pack | None
    accumulate: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.shuffle, str) and self.shuffle != "full":
            raise UsageError(f'shuffle={self.shuffle!r} must be True, False or "full".')
        object.__setattr__(self, "accumulate", checked_count("accumulate", self.accumulate))
        if self.max_total is None:
            object.__setattr__(self, "batch_size", checked_count("batch_size", self.batch_size))
        elif not (isinstance(self.max_total, Real) and 0 < self.max_total < math.inf):
            raise UsageError(f"max_total={self.max_total!r} must be a positive number.")
        elif self.batch_size is not None or self.length is None:
            raise UsageError('max_total sets the size of each batch: loader(None, length="tokens", max_total=8000).')
        for option, column in self.columns.items():
            if not (callable(column) or (isinstance(column, str) and column)):
                raise UsageError(
                    f"{option} takes a column's or a field's name, or a function of the sample, and got {column!r:.60}. "
                    "To use values that you have, give them to with_columns as a table."
                )
        if self.pad_last and self.drop_last:
            raise UsageError("pad_last fills the last batch, which drop_last leaves out. Pass drop_last=False too.")
        if self.pack and (self.bucket_by or self.length):
            raise UsageError(f"The rows of {self.pack} are all alike. Leave out bucket_by, length and max_total.")

    @property
    def columns(self) -> dict[str, Definition]:
        names = ("weights", "balance", "bucket_by", "length")
        return {name: column for name in names if (column := getattr(self, name)) is not None}

    @property
    def is_full(self) -> bool:
        return self.shuffle == "full"

    @property
    def is_weighted(self) -> bool:
        return bool(self.weights or self.balance)

    @property
    def regroups(self) -> bool:
        """Whether batches are made by the samples' columns, and not taken from the schedule as they come."""
        return bool(self.bucket_by or self.length or self.pack)

    def signature(self) -> list[str]:
        """The options that a saved state must agree on. The columns' values are hashed with the data."""
        flags = {'shuffle="full"': self.is_full, "pad_last": self.pad_last, "max_total": self.max_total}
        flags["drop_last=False"] = self.regroups and not self.drop_last
        return [*self.columns, *(name for name, is_on in flags.items() if is_on), *[str(self.pack)] * bool(self.pack)]


def different_options(was: Sequence[str], now: Sequence[str]) -> UsageError:
    words = (
        ", ".join(own).replace("columns", "a subset or columns") or "no option that changes the order"
        for own in (was, now)
    )
    return UsageError(
        "This state was saved with {}, and the loader has {}. Make them agree, or change them between epochs, with "
        "strict=False.".format(*words)
    )
