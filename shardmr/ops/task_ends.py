"""The ops that end a task. Each turns a sample into what is stored or sent."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from shardmr.formats import arrow_columns
from shardmr.formats.tar.writer import pack
from shardmr.ops.base import Op
from shardmr.ops.columns import EvaluateColumns
from shardmr.ops.exchange_ops import ExchangeOp
from shardmr.ops.spool import freeze


class EncodeForTar(Op, id="Write"):
    quality: int
    columns: EvaluateColumns | None = None

    span_name = "encode"
    ends_samples = encodes = True

    def __str__(self) -> str:
        return f"write(columns={', '.join(dict(self.columns.readers))})" if self.columns else "write"

    def function(self) -> Callable[..., Any]:
        if self.columns is None:
            return functools.partial(pack, quality=self.quality)
        evaluate = self.columns.function()
        return lambda sample: (pack(sample, self.quality), evaluate(sample))


class EncodeRow(Op, id="EncodeRow"):
    quality: int
    columns: EvaluateColumns | None = None

    span_name = "encode"
    label = "write_table"
    ends_samples = encodes = True

    def function(self) -> Callable[..., Any]:
        evaluate, names = (self.columns.function(), dict(self.columns.readers)) if self.columns else (None, {})

        def encode(sample: Any) -> dict[str, Any]:
            if evaluate and isinstance(sample, Mapping):
                sample = {**sample, **dict(zip(names, evaluate(sample)[1:], strict=True))}
            return arrow_columns.row_of(sample, self.quality)

        return encode


class Rank(Op, id="Rank"):
    """A mapper's last op."""

    order: ExchangeOp
    side: int

    def __str__(self) -> str:
        return str(self.order)

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return any(callable(getattr(self.order, name, None)) for name in ("key", "other_key"))

    def function(self) -> Callable[..., Any]:
        def rank(sample: Any) -> tuple[Any, bytes]:
            value, kept = self.order.rank(sample, self.side)
            return value, freeze(kept)

        return rank


class Freeze(Op, id="_Freeze"):
    label = "sending"

    def function(self) -> Any:
        return freeze
