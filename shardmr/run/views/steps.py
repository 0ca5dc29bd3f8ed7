"""The steps of a subset. Each defines columns, or keeps some of the samples that the steps before it left."""

from __future__ import annotations

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shardmr.common.errors import ShardmrError, UsageError
from shardmr.ops.base import Op, describe
from shardmr.ops.columns import ColumnSpec, HashKey
from shardmr.ops.failures import Caught
from shardmr.sources.base import Part
from shardmr.storage.columns import StoredColumns, is_text, spelled_numbers
from shardmr.storage.run_folders import RunFolder

_ON_NUMBERS = re.compile(
    r"(less|greater)(_equal)?|add|subtract|multiply|.*divide|remainder|power|m..imum|absolute|sqrt|log.*"
)


class NotComputedError(Exception):
    """A step has asked for a column that is not stored yet. The selector computes it, and runs the step again."""


class Rows(Protocol):
    """What a step sees: the samples of one part that the steps before it have kept."""

    part: Part
    places: Any
    tallies: Counter[str]

    def column(self, name: str, ops: Sequence[Op]) -> Any: ...
    def names(self) -> list[str]: ...
    def computed(self, spec: ColumnSpec, for_all: bool = False) -> Any: ...
    def stored_by(self, step: WholeCondition) -> StoredColumns: ...
    def keys(self) -> Any: ...
    def key(self, at: int) -> str: ...
    def count_before(self, step: Condition, enough: int) -> int: ...
    def note_keys(self, step: KeyList) -> None: ...


class Condition:
    def keeps(self, rows: Rows) -> Any:
        """A mask or a slice of one part's rows."""
        raise NotImplementedError


class WholeCondition(Condition):
    """It depends on all parts. So it is worked out for all of them, before any one goes through it."""

    ops: tuple[Op, ...]
    run: RunFolder

    @property
    def is_lasting(self) -> bool:
        raise NotImplementedError

    def code(self, selector: Any) -> str:
        """Stands for all that the result depends on."""
        raise NotImplementedError

    def compute(self, selector: Any, code: str) -> Iterator[StoredColumns]:
        """What `keeps` needs, for each part."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Where(Condition):
    fn: Callable[[Mapping[str, Any]], Any]
    ops: tuple[Op, ...]
    """The ops before it, for a field that stands in for a column."""

    def __str__(self) -> str:
        return f"where({describe(self.fn)})"

    def keeps(self, rows: Rows) -> Any:
        import numpy as np

        if not (count := len(rows.places)):
            return slice(0)
        mask, half = self._mask(rows, slice(count)), slice(count // 2)
        if mask.dtype != bool or mask.shape != (count,):
            raise UsageError(
                f"{self} must give one bool for each of the {count:,} samples of {rows.part.label}, and gave "
                f'{mask.dtype} of shape {mask.shape}. Compare columns, as in columns["score"] > 0.3.'
            )
        if count > 1 and not np.array_equal(self._mask(rows, half), mask[half]):
            raise UsageError(
                f"{self} gets the columns of one shard at a time, so it must judge each sample alone, and not at "
                "random. Work out a median or a quantile first, from to_table()."
            )
        return mask

    def _mask(self, rows: Rows, shown: slice) -> Any:
        import numpy as np

        columns = _Columns(rows, self.ops, shown)
        try:
            with columns:
                return np.asarray(self.fn(columns))
        except (ShardmrError, NotComputedError):
            raise
        except Exception as error:
            used = ", ".join(f'"{name}" is {own[:1].tolist()[0]!r:.40}' for name, own in columns.used.items())
            raise UsageError(
                f'{self} failed on {rows.part.label}, where for sample "{rows.key(0)}" {used or "it used no column"}: '
                f"{Caught.of(error).summary}\nColumns are NumPy arrays, so join conditions with & and |."
            ) from error


class _Columns(Mapping[str, Any]):
    """What a `where` gets. A column is read when it is asked for.

    If one could not be had, leaving the `with` block says so, whatever the user's function has made of that.
    """

    def __init__(self, rows: Rows, ops: tuple[Op, ...], shown: slice) -> None:
        self._rows, self._ops, self._shown = rows, ops, shown
        self.used: dict[str, Any] = {}
        self._lacking: NotComputedError | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._lacking:
            raise self._lacking

    def __getitem__(self, name: str) -> Any:
        values = self._ask(lambda: self._rows.column(name, self._ops))
        self.used[name] = values[self._shown].copy().view(_strict_array())
        return self.used[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ask(self._rows.names))

    def __len__(self) -> int:
        return len(self._ask(self._rows.names))

    def _ask(self, question: Callable[[], Any]) -> Any:
        try:
            return question()
        except NotComputedError as error:
            self._lacking = self._lacking or error
            raise


@functools.cache
def _strict_array() -> type:
    import numpy as np

    class Column(np.ndarray):  # type: ignore[type-arg, unused-ignore]
        """Text that spells numbers, as from a CSV, counts as numbers unless it meets text that does not."""

        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
            plain = [np.asarray(own) if isinstance(own, Column) else own for own in inputs]
            if _ON_NUMBERS.fullmatch(ufunc.__name__):
                numbers = list(map(_as_numbers, inputs))
                plain = plain if any(own is None for own in numbers) else numbers
            if "out" in options:
                options["out"] = tuple(map(np.asarray, options["out"]))
            return getattr(ufunc, method)(*plain, **options)

        def __eq__(self, other: object) -> Any:
            """NumPy finds text unequal to every number, where the user has surely mistaken the column's type."""
            sides = [np.asarray(self), np.asarray(other)]
            if is_text(sides[0]) != is_text(sides[1]):
                sides = [_as_numbers(self), _as_numbers(other)]
                if any(side is None for side in sides):
                    raise TypeError(f"It compares text with what is not text: {other!r:.40}")
            return sides[0] == sides[1]

        def __ne__(self, other: object) -> Any:
            return ~(self == other)

    def _as_numbers(value: Any) -> Any:
        """None for text, unless it is a column of numbers."""
        if not is_text(array := np.asarray(value)):
            return array if isinstance(value, Column) else value
        return spelled_numbers(array) if isinstance(value, Column) else None

    return Column


@dataclass(frozen=True, eq=False)
class Filtered(Condition):
    """A `filter`, as a column of bools."""

    column: ColumnSpec

    def __str__(self) -> str:
        return self.column.name

    def keeps(self, rows: Rows) -> Any:
        mask = rows.computed(self.column).astype(bool)
        if (tally := getattr(self.column.reader, "tally", None)) and not mask.all():
            rows.tallies[tally] += int((~mask).sum())
        return mask


@dataclass(frozen=True, eq=False)
class HashRange(Condition):
    seed: int
    low: float
    high: float
    name: str

    def __str__(self) -> str:
        return f"split_by_hash()[{self.name!r}]"

    def keeps(self, rows: Rows) -> Any:
        hashes = rows.computed(ColumnSpec("hash", HashKey(self.seed)), for_all=True)
        return (self.low <= hashes) & (hashes < self.high)


@dataclass(frozen=True, eq=False)
class Slice(Condition):
    """A `take` or a `skip`."""

    start: int
    stop: int | None

    def __str__(self) -> str:
        return f"skip({self.start})" if self.stop is None else f"take({self.stop})"

    def keeps(self, rows: Rows) -> Any:
        before = rows.count_before(self, self.start if self.stop is None else self.stop)
        return slice(max(self.start - before, 0), None if self.stop is None else max(self.stop - before, 0))


@dataclass(frozen=True, eq=False)
class KeyList(Condition):
    keys: frozenset[str]
    excludes: bool
    reports_unknown: bool = True
    missed: list[set[str] | None] | None = None
    """If it is for each dataset of a mix, a place for the keys that each of them lacks."""

    def __str__(self) -> str:
        return f"subset({len(self.keys):,} keys{', exclude=True' * self.excludes})"

    def keeps(self, rows: Rows) -> Any:
        import numpy as np

        if self.reports_unknown:
            rows.note_keys(self)
        return np.array([(key in self.keys) != self.excludes for key in rows.keys().tolist()], bool)

    def report_unknown(self, unknown: set[str], where: str) -> None:
        if self.missed is not None:
            if None in self.missed:
                self.missed[self.missed.index(None)] = set(unknown)
            if None in self.missed or not (unknown := set.intersection(*filter(None, self.missed))):
                return
            where = "the mix"
        others = f", nor {len(unknown) - 1:,} more of those given" * (len(unknown) > 1)
        words = f'No sample of {where} has the key "{min(unknown)}"{others}. A key is a name without its extension.'
        if not self.excludes or len(unknown) == len(self.keys):
            raise UsageError(words)
        logging.getLogger("shardmr").warning("%s", words)
