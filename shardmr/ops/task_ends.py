"""The ops that end a task. Each turns a sample into what is stored or sent."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from shardmr.common.errors import FieldError
from shardmr.formats import arrow_columns
from shardmr.formats.json_lines import line_of
from shardmr.formats.kinds import is_array
from shardmr.formats.tar.writer import pack
from shardmr.ops.base import Op
from shardmr.ops.columns import EvaluateColumns, value_at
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

        def encode(sample: Any) -> Any:
            if evaluate and isinstance(sample, Mapping):
                sample = {**sample, **dict(zip(names, evaluate(sample)[1:], strict=True))}
            return self._encoded(sample)

        return encode

    def _encoded(self, sample: Any) -> Any:
        return arrow_columns.row_of(sample, self.quality)


class EncodeLine(EncodeRow, id="EncodeLine"):
    def _encoded(self, sample: Any) -> Any:
        return line_of(sample)


class EncodeTokens(Op, id="EncodeTokens"):
    """Makes a pair of each sample: its key, and its ids."""

    field: str
    dtype: str | None = None

    span_name = "encode"
    label = "write_tokens"
    ends_samples = encodes = True

    def function(self) -> Callable[..., Any]:
        import numpy as np

        def encode(sample: Any) -> tuple[str, Any]:
            value = value_at(sample, self.field)
            ids = np.asarray(value if is_array(value) or isinstance(value, list | tuple | range) else None)
            if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
                what = f"{ids.dtype} of shape {ids.shape}" if ids.ndim else f"a {type(value).__name__}"
                raise FieldError(
                    f'Its "{self.field}" is {what}, and not a row of token ids. Tokenize first, or name another field.'
                )
            return sample.get("__key__"), as_ids(
                ids, self.dtype or ("uint16" if ids.dtype.str[1:] in ("u1", "u2") else "int32")
            )

        return encode


def as_ids(ids: Any, dtype: str) -> Any:
    import numpy as np

    if ids.size and (ids.dtype != dtype or ids.dtype.kind == "i"):
        if (least := ids.min()) < 0:
            raise FieldError(
                f"It has the id {least}, and no token has a negative one. Write the ids, and not the labels."
            )
        if (most := int(ids.max())) > np.iinfo(dtype).max:
            wider = "int32" if most < 2**31 else "int64"
            raise FieldError(f'It has the id {most:,}, which is too large for {dtype}. Pass dtype="{wider}".')
    return ids.astype(dtype, copy=False)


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
