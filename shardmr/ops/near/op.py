"""The ops behind `Dataset.distinct_near`."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

from shardmr.common.errors import FieldError, UsageError
from shardmr.formats import codecs
from shardmr.formats.cells import number_in
from shardmr.ops import keys
from shardmr.ops.base import Op
from shardmr.ops.columns import value_at
from shardmr.ops.exchange_ops import ExchangeOp
from shardmr.ops.keys import Key

METHOD = 2
"""Goes up when signatures, their search or their comparison change, so that stored results are not mixed with new ones."""


class DistinctNear(ExchangeOp, id="DistinctNear"):
    key: Key
    threshold: float | None = None
    keep: Key | None = None

    hashed_if_set = ("keep",)

    def __post_init__(self) -> None:
        keys.checked_key(self.key)
        keys.checked_key(self.key if self.keep is None else self.keep)
        if self.threshold is not None and not (isinstance(self.threshold, int | float) and 0 < self.threshold <= 1):
            raise UsageError(f"threshold={self.threshold!r} must be a similarity above 0 and up to 1, such as 0.8.")

    def __str__(self) -> str:
        keep = f", keep={keys.name_of(self.keep)}" if self.keep else ""
        return f"distinct_near({keys.name_of(self.key)}{f', threshold={self.threshold}' * bool(self.threshold)}{keep})"


def merit_of(value: Any) -> float:
    """A value of `keep`, as a number. A table without types has text."""
    value = keys.plain(value)
    number = number_in(value.strip()) if isinstance(value, str) else value
    if not isinstance(number, Real | Decimal) or number != number:
        raise FieldError(
            f"keep= needs a number, and it has {value!r:.40}. Give a function that makes one, or filter the sample."
        )
    return float(number)


class Sign(Op, id="Sign"):
    """Makes a tuple of each sample: its key, its merit, and its signature's kind and bytes."""

    key: Key
    keep: Key | None = None

    span_name = "signatures"
    runs_user_code = ends_samples = reads_kinds = True

    def __str__(self) -> str:
        return f"distinct_near({keys.name_of(self.key)})"

    def function(self) -> Callable[..., Any]:
        from shardmr.ops.near.signatures import signature_of

        def sign(sample: Any) -> tuple[str, float, str, bytes]:
            key = str(sample.get("__key__")) if isinstance(sample, Mapping) else ""
            merit = self.keep(sample) if callable(self.keep) else value_at(sample, self.keep) if self.keep else 0
            return key, merit_of(merit), *signature_of(*self._value(sample))

        return sign

    def _value(self, sample: Any) -> tuple[str, Any]:
        if not isinstance(self.key, str):
            return "", self.key(sample)
        name = codecs.find_field(sample, self.key) if ";" in self.key else self.key
        return name, value_at(sample, name)


class Detail(Sign, id="Detail"):
    """Makes the detail of each sample."""

    span_name = "details"

    def function(self) -> Callable[..., Any]:
        from shardmr.ops.near.signatures import detail_of

        return lambda sample: detail_of(*self._value(sample))
