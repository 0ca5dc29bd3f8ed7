"""A source with columns, or with only some of its samples."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shardmr.common.errors import needs_extra
from shardmr.ops.columns import ColumnSpec
from shardmr.run.views.steps import Condition
from shardmr.sources.base import Part, Piece, Source
from shardmr.sources.picked import Pick, Picked
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.columns import WRITTEN, ColumnFiles
from shardmr.storage.commits import load_commit
from shardmr.storage.location import Location

if TYPE_CHECKING:
    from shardmr.run.views.selector import Rows, Selector, Step


@dataclass(frozen=True, eq=False)
class Subset(Source):
    inner: Source
    steps: tuple[Step, ...] = ()
    attached: tuple[str, ...] = ()
    """The names in a later `select` or `to_tuple`. Those that are columns travel with the samples."""
    _kept: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        steps = (f"with_columns({step.name})" if isinstance(step, ColumnSpec) else str(step) for step in self.steps)
        return ".".join([str(self.inner), *steps])

    @property
    def narrows(self) -> bool:
        return any(isinstance(step, Condition) for step in self.steps)

    def then(self, *steps: Step) -> Subset:
        return replace(self, steps=(*self.steps, *steps))

    def home(self) -> Location:
        return self.inner.home()

    def can_seek(self) -> bool:
        return self.inner.can_seek()

    def can_reread(self) -> bool:
        return self.inner.can_reread()

    def count(self) -> int | None:
        if not self.narrows:
            return self.inner.count()
        selector = self.selector(self.inner.finished_parts())
        return sum(selector.each(range(len(selector.parts)), lambda rows: len(rows.places)))

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return self._picked(self.inner.parts(own))

    def finished_parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return self._picked(self.inner.finished_parts(own))

    @property
    def piece(self) -> Piece | None:  # type: ignore[override]
        return self.inner.piece

    def selector(self, parts: Sequence[Part]) -> Selector:
        from shardmr.run.views.selector import Selector

        return Selector(parts, self.steps, str(self.inner), self._kept)

    def may_attach(self, parts: Sequence[Part]) -> bool:
        """Whether any of the `attached` names can be a column."""
        if not (self.attached and parts):
            return False
        if not all(isinstance(step, Condition) for step in self.steps):
            return True
        if (shard := parts[0].shard) is None or shard.producer:
            return shard is not None
        commit = None if shard.is_once else load_commit(shard.location)
        return bool(commit and ColumnFiles(commit.digest, shard.location).load(WRITTEN))

    def check_names(self, parts: Sequence[Part]) -> None:
        """Before samples are handed out, refuse a column that differs from the field of its name."""
        from shardmr.run.views.namesakes import check_namesakes, fields_of_first

        numbers = [number for number, part in enumerate(parts) if not (part.shard and part.shard.producer)]
        if numbers and not all(isinstance(step, Condition) for step in self.steps):
            check_namesakes(self.selector(parts), numbers, fields_of_first([parts[number] for number in numbers]))

    def columns_to_attach(self, rows: Rows) -> dict[str, Any]:
        found = {name: rows.named(name, but_fields=True) for name in self.attached}
        return {name: values for name, values in found.items() if values is not None}

    def to_table(self) -> Any:
        try:
            import pyarrow
        except ImportError:
            raise needs_extra("parquet", "to_table") from None

        def piece(rows: Rows) -> Any:
            columns = {name: rows.column(name, ()) for name in ["__key__", *rows.names()]}
            return pyarrow.table({name: own if own.ndim == 1 else own.tolist() for name, own in columns.items()})

        selector = self.selector(self.inner.finished_parts())
        pieces = selector.each(range(len(selector.parts)), piece)
        return pyarrow.concat_tables([own for own in pieces if len(own)] or pieces[:1], promote_options="permissive")

    def _picked(self, parts: Sequence[Part]) -> Sequence[Part]:
        self.check_names(parts)
        attaches = self.may_attach(parts)
        if not (self.narrows or attaches):
            return parts
        selector = self.selector(parts)

        def pick(rows: Rows) -> Pick:
            return Pick(rows.places, rows.among, self.columns_to_attach(rows) if attaches else {}, rows.tallies)

        def pick_of(number: int) -> Pick:
            return selector.each([number], pick)[0]

        finished = [number for number, part in enumerate(parts) if not (part.shard and part.shard.producer)]
        selector.each(finished, lambda rows: pick(rows).among)  # one job for all that is missing, and errors up front
        return [Picked(part, functools.partial(pick_of, number)) for number, part in enumerate(parts)]
