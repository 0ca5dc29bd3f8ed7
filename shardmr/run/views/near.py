"""`distinct_near` as a step of a subset. What it finds is stored as each part's columns are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shardmr.common.errors import FieldError
from shardmr.ops.base import Op
from shardmr.ops.columns import ColumnSpec
from shardmr.ops.fingerprint import digest, has_user_code
from shardmr.ops.near.op import METHOD, DistinctNear, merit_of
from shardmr.run.views.steps import Rows as KeptRows
from shardmr.run.views.steps import WholeCondition
from shardmr.sources.base import Part, Samples
from shardmr.sources.picked import Pick, Picked
from shardmr.storage.columns import StoredColumns
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.run_folders import RunFolder
from shardmr.storage.shard_reader import ReadContext

if TYPE_CHECKING:
    from shardmr.run.views.selector import Rows, Selector
    from shardmr.run.views.subset import Subset


@dataclass(frozen=True, eq=False)
class Near(WholeCondition):
    order: DistinctNear
    ops: tuple[Op, ...]
    against: tuple[Subset, tuple[Op, ...]] | None = None
    run: RunFolder = field(default_factory=RunFolder, compare=False, repr=False)

    @property
    def is_lasting(self) -> bool:
        ops = (*self.ops, *(self.against[1] if self.against else ()))
        return not (callable(self.order.key) or callable(self.order.keep) or any(map(has_user_code, ops)))

    def __str__(self) -> str:
        return str(self.order)

    def keeps(self, rows: KeptRows) -> Any:
        import numpy as np

        return ~np.isin(rows.places, rows.stored_by(self).arrays["places"])

    def _sides(self, selector: Selector) -> list[tuple[Selector, Near | None, tuple[Op, ...]]]:
        others = [self.against] if self.against else []
        return [
            *((own.selector(own.inner.finished_parts()), None, ops) for own, ops in others),
            (selector, self, self.ops),
        ]

    def code(self, selector: Selector) -> str:
        def version(rows: Rows) -> str:
            return digest((rows.content, rows.places, self._column(rows)))

        sides = [(own.each(range(len(own.parts)), version, step), ops) for own, step, ops in self._sides(selector)]
        numbers = range(len(selector.parts) if self.order.keep else 0)
        return digest(
            (METHOD, self.order, sides, *selector.each(numbers, lambda rows: digest(self._merits(rows)), self))
        )

    @functools.cached_property
    def _keep(self) -> ColumnSpec:
        return ColumnSpec.of("keep", self.order.keep, self.ops)

    def _merits(self, rows: Rows) -> Any:
        import numpy as np

        keep, merits = self.order.keep, list[float]()
        values = rows.column(keep, self.ops) if isinstance(keep, str) else rows.computed(self._keep)
        try:
            merits.extend(map(merit_of, values.tolist()))
        except FieldError as error:
            raise FieldError(
                f'{self} failed on sample "{rows.key(len(merits))}" of {rows.part.label}: {error}'
            ) from None
        return np.array(merits)

    def _column(self, rows: Rows) -> Any:
        return (
            rows.named(self.order.key, but_fields=True)
            if isinstance(self.order.key, str) and len(rows.places)
            else None
        )

    def _side(self, selector: Selector, step: Near | None, ops: tuple[Op, ...]) -> tuple[list[Part], tuple[Op, ...]]:
        """The samples that come to this step. Where it compares a column, they hold that alone."""
        numbers = range(len(selector.parts))

        def later(number: int, use: Callable[[Rows], Any]) -> Callable[[], Any]:
            return lambda: selector.each([number], use, step)[0]

        def values(rows: Rows) -> list[dict[str, Any]]:
            pairs = zip(rows.keys().tolist(), self._column(rows) if len(rows.places) else (), strict=True)
            return [{"__key__": key, str(self.order.key): value} for key, value in pairs]

        if any(selector.each(numbers, lambda rows: self._column(rows) is not None and bool(len(rows.keys())), step)):
            return [_Values(selector.whole(n), later(n, values)) for n in numbers], ()
        return [
            Picked(selector.whole(n), later(n, lambda rows: Pick(rows.places, len(rows.places)))) for n in numbers
        ], ops

    def compute(self, selector: Selector, code: str) -> Iterator[StoredColumns]:
        """For each part, its duplicates' `places` and `keys`, and the `numbers` and keys of their clusters' `firsts`."""
        import numpy as np

        from shardmr.run.exchange.coordinator import Exchange
        from shardmr.run.exchange.near_duplicates import led_by_best
        from shardmr.run.exchange.near_signing import Signed
        from shardmr.run.views.job import stages_for

        sides = [self._side(*side) for side in self._sides(selector)]
        wholes = [selector.whole(number) for number in range(len(selector.parts))]
        with stages_for(
            str(self), wholes, self.ops, code if self.is_lasting else None, selector.files(0).folder()
        ) as stages:
            found = list(Exchange(stages).find_near(replace(self.order, keep=None), sides))
            if self.order.keep:
                others = len(found) - len(wholes)
                found = list(led_by_best(found.copy, others, lambda at: selector.each([at], self._merits, self)[0]))
            later = [np.flatnonzero(own.firsts != own.numbers) for own in found]
            heads = np.unique(np.concatenate([own.firsts[at] for own, at in zip(found, later, strict=True)]))
            names: dict[int, str] = {}
            for own in found:
                if len(ours := heads[slice(*np.searchsorted(heads, [own.start, own.start + len(own.firsts)]))]):
                    keys = Signed.load(own.file).keys
                    names.update((head, keys[head - own.start]) for head in ours.tolist())
            for number, (own, at) in enumerate(zip(found, later, strict=True), len(wholes) - len(found)):
                keys = Signed.load(own.file).keys if len(at) and number >= 0 else []
                if number >= 0:
                    yield StoredColumns({
                        "places": selector.each([number], lambda rows: rows.places, self)[0][at],
                        "keys": np.array([keys[row] for row in at], str),
                        "numbers": own.firsts[at],
                        "firsts": np.array([names[head] for head in own.firsts[at].tolist()], str),
                    })  # fmt: skip
            stages.scratch.clear()


class _Values(Part):
    """A column's values as samples. They are loaded when they are needed, so that no list of parts holds them all."""

    def __init__(self, whole: Part, load: Callable[[], list[Any]]) -> None:
        self.name, self.label, self.duplicate_index = whole.name, whole.label, whole.duplicate_index
        self._load: Any = load

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_load": self._load().copy}

    def origin(self, folder: Location) -> Origin:
        return Origin(self.label, "the scratch folder's name stands for the values")

    def samples(self, context: ReadContext) -> Samples:
        yield from self._load()


def clusters_of(subset: Subset) -> list[list[str]]:
    """The keys of each cluster that the subset's last step has found."""
    step, selector = subset.steps[-1], subset.selector(subset.inner.finished_parts())
    assert isinstance(step, Near)
    clusters: dict[int, list[str]] = {}
    for stored in selector.each(range(len(selector.parts)), lambda rows: rows.stored_by(step)):
        for number, first, key in zip(
            *(stored.arrays[name].tolist() for name in ("numbers", "firsts", "keys")), strict=True
        ):
            clusters.setdefault(number, [first]).append(key)
    return [clusters[number] for number in sorted(clusters)]
