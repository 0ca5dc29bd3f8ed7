"""The columns of each shard that a loader's options name, for the samples that its subset keeps."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmr.common.errors import FieldError
from shardmr.formats.names import is_pattern
from shardmr.loader.order.options import OrderOptions
from shardmr.ops.base import Op, after_last
from shardmr.ops.columns import ColumnSpec, ReadLength, ReadNumber, ReadPath
from shardmr.ops.keys import identity, may_spell_numbers
from shardmr.ops.packing import Pack, in_steps
from shardmr.ops.sequences import ReadSize
from shardmr.run.views.selector import Rows
from shardmr.run.views.subset import Subset
from shardmr.storage.columns import is_text, spelled_numbers

_LONGEST_NUMBER = 32


class ShardColumns(NamedTuple):
    """The samples of a shard that a subset keeps, and their values in the columns that the loader uses."""

    places: Any
    weights: Any
    balance: Any
    bucket_by: Any
    """This and `balance` hold a hash of each value."""
    length: Any
    amounts: Any
    """What each sample uses of each of a pack's limits."""
    attached: Mapping[str, Any]

    def at(self, places: Any) -> Any:
        """The rows of these places."""
        is_all = not len(self.places) or self.places[-1] == len(self.places) - 1
        return places if is_all else np.searchsorted(self.places, places)


class ShardTotals(NamedTuple):
    """What is kept of every shard's columns."""

    count: int  # type: ignore[assignment]  # shadows tuple.count
    digest: str
    classes: Any
    weights: Any
    """The sum for each class."""
    length: float

    @classmethod
    def of(cls, columns: ShardColumns) -> "ShardTotals":
        state, count = xxhash.xxh3_64(), len(columns.places)
        for values in columns[:6]:
            state.update(b"" if values is None else values.tobytes())
        classes, numbers = np.zeros(1, np.uint64), np.zeros(count, np.int64)
        if columns.balance is not None:
            classes, numbers = np.unique(columns.balance, return_inverse=True)
        weights = np.bincount(numbers, columns.weights, len(classes))
        return cls(count, state.hexdigest(), classes, weights, 0 if columns.length is None else columns.length.sum())


class ColumnReader:
    """Reads and checks the columns that a loader's options name, for one dataset."""

    def __init__(self, subset: Subset, ops: Sequence[Op], options: OrderOptions, attaches: bool) -> None:
        self.subset, self._options, self._attaches = subset, options, attaches
        self._ops = ops[: after_last(ops, lambda op: op.packs) - 2] if options.pack else ops
        self._columns: dict[str, Any] = {
            option: column if isinstance(column, str) else ColumnSpec.of(option, column, self._ops)
            for option, column in options.columns.items()
        }
        self._sizes: dict[tuple[str, ...], ColumnSpec] = {}
        self._has_warned = False

    def __call__(self, rows: Rows) -> ShardColumns:
        found: dict[str, Any] = dict.fromkeys(("weights", "balance", "bucket_by", "length", "amounts"))
        for option, column in self._columns.items():
            path = ReadLength if option == "length" else ReadPath
            values = rows.column(column, self._ops, path) if isinstance(column, str) else rows.computed(column)
            if option == "length" and self._may_be_digits(rows, column, values):
                spelled = rows.column(column, self._ops, ReadNumber)
                values = values if np.isnan(spelled).any() else spelled
            found[option] = (
                self._amounts(rows, option, column, values) if option in ("weights", "length") else _hashed(values)
            )
        if (most := self._options.max_total) and (lengths := found["length"]).max(initial=0) > most:
            raise FieldError(
                f'Sample "{rows.key(int(lengths.argmax()))}" of {rows.part.label} has the length {lengths.max():g} in '
                f"{_named(self._columns['length'])}, which is more than max_total={most:g}. Raise that, or leave it out with where."
            )
        if pack := self._options.pack:
            found["length"], found["amounts"] = self._sizes_for(pack, rows)
        return ShardColumns(
            rows.places, **found, attached=self.subset.columns_to_attach(rows) if self._attaches else {}
        )

    def _sizes_for(self, pack: Pack, rows: Rows) -> tuple[Any, Any]:
        """The samples' lengths and amounts. One that is skipped has the length 0."""
        named = {name: None if is_pattern(name) else rows.named(name, but_fields=True) for name, _ in pack.limits}
        read, field = tuple(name for name in named if named[name] is None), pack.fields[0]
        if read not in self._sizes:
            spec = ColumnSpec.of(field, field, self._ops, ReadLength)
            self._sizes[read] = replace(spec, name="sizes", reader=ReadSize(field, read)) if read else spec
        lengths, *measured = rows.computed(self._sizes[read]).reshape(-1, 1 + len(read)).T
        lengths = self._amounts(rows, "length", field, lengths).astype(np.int64) + bool(pack.ends)
        own = dict(zip(read, measured, strict=True))
        lengths = np.minimum(lengths, pack.length) if pack.too_long == "cut" else lengths
        amounts = [own[name] if name in own else self._amounts(rows, "limits=", name, named[name]) for name in named]
        sizes = np.column_stack([lengths, *map(in_steps, amounts)])
        are_refused = (sizes > pack.room).any(1) & (not pack.splits)
        if are_refused.any() and pack.too_long == "skip" and not self._has_warned:
            self._has_warned = True
            logging.getLogger("shardmr").warning(
                "%s leaves out %d of the %d samples of %s as too long, and any such in later shards.",
                pack, are_refused.sum(), len(lengths), rows.part.label,
            )  # fmt: skip
        elif are_refused.any() and pack.too_long != "skip":
            at = int(are_refused.argmax())
            raise FieldError(
                f'{pack} cannot pack sample "{rows.key(at)}" of {rows.part.label}: {pack.refusal(sizes[at].tolist())}'
            )
        return lengths * ~are_refused, sizes[:, 1:] if pack.limits else None

    def _may_be_digits(self, rows: Rows, column: Any, lengths: Any) -> bool:
        """Whether a field's lengths may be those of numbers that are stored as text, as a CSV's are."""
        is_field = isinstance(column, str) and may_spell_numbers(column) and rows.named(column) is None
        return is_field and lengths.dtype.kind == "i" and len(lengths) > 0 and lengths.max() <= _LONGEST_NUMBER

    def _amounts(self, rows: Rows, option: str, column: Any, values: Any) -> Any:
        if is_text(values) and (numbers := spelled_numbers(values)) is not None:
            values = numbers
        are_numbers = values.ndim == 1 and values.dtype.kind in "biuf"
        bad = np.flatnonzero(~(np.isfinite(values) & (values >= 0))) if are_numbers else np.arange(len(values))
        if len(bad):
            raise FieldError(
                f"{option} needs numbers of 0 or more, and {_named(column)} is {values[bad[:1]].tolist()[0]!r:.40} for "
                f'sample "{rows.key(int(bad[0]))}" of {rows.part.label}. Correct it, or leave it out with where.'
            )
        return values.astype(np.float64)


def _named(column: Any) -> str:
    return f'the column "{column}"' if isinstance(column, str) else f"the result of {column.reader}"


def _hashed(values: Any) -> Any:
    distinct, numbers = np.unique(values, axis=0 if values.ndim > 1 else None, return_inverse=True)
    hashes = b"".join(map(_hash_of if values.ndim == 1 else _hash_of.__wrapped__, distinct.tolist()))
    return np.frombuffer(hashes, "<u8")[numbers.ravel()]


@functools.lru_cache(2**16, typed=True)
def _hash_of(value: Any) -> bytes:
    """Most shards have the same values."""
    return identity(value)[:8]
