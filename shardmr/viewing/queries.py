"""Finds the samples for a page of the browser, through indexes and columns. It reads only the samples that it gives."""

import functools
import json
import operator
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import FieldError, ShardmrError, UsageError
from shardmr.common.threads import map_io
from shardmr.formats.codecs.arrays import Array
from shardmr.run.views.selector import Rows, Selector
from shardmr.sources.base import Part
from shardmr.sources.picked import samples_at
from shardmr.sources.shards import Shards
from shardmr.storage import index
from shardmr.storage.catalog import Catalog
from shardmr.storage.columns import is_text
from shardmr.storage.commits import quarantine_of
from shardmr.storage.shard_reader import ReadContext
from shardmr.viewing.description import Description, Reading, column_names, describe, reading_of

_COMPARISONS = {
    "<=": operator.le, ">=": operator.ge, "!=": operator.ne, "==": operator.eq, "=": operator.eq, "<": operator.lt,
    ">": operator.gt, "contains": lambda values, text: np.array([text.lower() in each.lower() for each in values.tolist()], bool),
}  # fmt: skip
_CONDITION = re.compile(
    r"""\s*([^\s<>=!]+)\s*(<=|>=|!=|==|=|<|>|\bcontains\b)\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^\s"']+)\s*(?:\band\b|$)""",
    re.IGNORECASE,
)
_SORTED_LETTERS = 64


class Place(NamedTuple):
    shard: int
    place: int


class Page(NamedTuple):
    places: list[Place]
    has_more: bool
    total: int | None
    """None while the shards are still being counted."""


class Samples:
    """Stored samples by their places. One thread at a time may use it, while another counts the shards."""

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self._total: int | None = None
        self._counter = threading.Thread(target=self._count, name="shardmr-count", daemon=True)
        self.described: dict[str, Description] = {}
        self._reader = functools.cache(lambda name: reading_of(selector, name, name in self.columns))
        self._chosen = functools.lru_cache(2)(self._choose)

    @functools.cached_property
    def columns(self) -> list[str]:
        return column_names(self.selector)

    def page(self, start: int, size: int, where: str = "", sort: str = "", descending: bool = False) -> Page:
        if where or sort:
            chosen = self._chosen(where, sort, descending)
            return Page(
                [Place(*own) for own in chosen[start : start + size].tolist()], len(chosen) > start + size, len(chosen)
            )
        found = list(islice(self._in_order(start), size + 1))
        if self._counter.ident is None:
            self._counter.start()
        self._counter.join(0.3)
        return Page(found[:size], len(found) > size, self._total)

    def find(self, key: str) -> list[Place]:
        found: list[Any] = self.selector.each(
            range(len(self.selector.parts)), lambda rows: rows.places[rows.keys() == key] if len(rows.places) else []
        )
        return [Place(shard, int(place)) for shard, places in enumerate(found) for place in places]

    def read(self, places: Sequence[Place], names: Sequence[str] = ()) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each sample, with its values in these columns."""

        # Whether a column's text spells numbers takes all shards to tell, and does not matter for showing it.
        readers = {name: Reading() if name in self.columns else self._reader(name) for name in names}

        def of_shard(shard: int) -> dict[Place, Any]:
            own = sorted(place for number, place in places if number == shard)

            def values(rows: Rows) -> list[dict[str, Any]]:
                if not 0 <= own[0] <= own[-1] < len(rows.places):
                    raise UsageError(f"{rows.part.label} has {len(rows.places):,} samples.")
                columns = {}
                for name in names:
                    with suppress(FieldError):  # the column's own page says why
                        columns[name] = readers[name].values(rows, name)
                return [{name: column[place] for name, column in columns.items()} for place in own]

            (found,) = self.selector.each([shard], values)
            samples = list(samples_at(self.selector.whole(shard), own, ReadContext()))
            return {Place(shard, place): pair for place, *pair in zip(own, samples, found, strict=True)}

        if not all(0 <= shard < len(self.selector.parts) for shard, _ in places):
            raise UsageError(f"The dataset has {len(self.selector.parts):,} shards.")
        read = {place: pair for own in map_io(of_shard, {shard for shard, _ in places}) for place, pair in own.items()}
        return [read[place] for place in places]

    def failed(self) -> "Samples":
        """The samples that the job which made these shards has set aside, in its last stage or an earlier one."""
        shards = [part.shard for part in self.selector.parts if part.shard]
        pairs = [
            (quarantine_of(shard.location), own)
            for shard, own in zip(shards, index.find_commits(shards), strict=True)
            if own
        ]
        files = dict.fromkeys(file for file, commit in pairs if commit.ledger.failed)
        exchanged = {file.parent for file, commit in pairs if commit.origin.name == "an exchange"}
        found = [file for file in files if not file.can_list]
        for folder in sorted({*exchanged, *(file.parent for file in files)}, key=str):
            for name in sorted(folder.entries() if folder.can_list else ()):
                own = re.sub(r"^stage\d+-", "", name)
                found += [folder / name] * (
                    folder / name in files or (own != name and (folder in exchanged or folder / own in files))
                )
        parts: Sequence[Part] = Shards(Catalog(tuple((file, False) for file in found))).parts() if found else []
        return Samples(Selector(parts, (), "the failed samples", {}))

    def describe(self, name: str) -> Description:
        if name not in self.described:
            self.described[name] = describe(self.selector, [name])
        return self.described[name]

    def _count(self) -> None:
        with suppress(ShardmrError):  # the page that reaches that shard reports it
            shards = [part.shard for part in self.selector.parts if part.shard]
            self._total = sum(summary.count for summary in index.summarise(shards))

    def _in_order(self, start: int) -> Iterator[Place]:
        """Only the shards up to the page are indexed for it."""
        for shard in range(len(self.selector.parts)):
            count = self.selector.count(shard)
            yield from (Place(shard, place) for place in range(start, count))
            start = max(start - count, 0)

    def _choose(self, where: str, sort: str, descending: bool) -> Array:
        conditions = conditions_in(where)
        readers = {name: self._reader(name) for name in (sort, *(name for name, _, _ in conditions)) if name}

        def choose(rows: Rows) -> tuple[Array, Array | None]:
            kept = np.ones(len(rows.places), bool)
            for name, comparison, text in conditions if len(kept) else ():
                values = _flat(rows, name, readers[name])
                kept &= _COMPARISONS[comparison](values, _like(values, name, comparison, text))
            keys = _flat(rows, sort, readers[sort])[kept] if sort and kept.any() else None
            if (
                keys is not None
                and is_text(keys)
                and not (keys.dtype.kind == "U" and keys.itemsize < 4 * _SORTED_LETTERS)
            ):
                keys = keys.astype(f"U{_SORTED_LETTERS}")
            return np.stack([np.full_like(rows.places, rows.number), rows.places], 1)[kept], keys

        found = self.selector.each(range(len(self.selector.parts)), choose)
        places = np.concatenate([own for own, _ in found])
        if not (sort and len(places)):
            return places
        keys = np.concatenate([own for _, own in found if own is not None])
        order = (
            len(keys) - 1 - np.argsort(keys[::-1], kind="stable")[::-1]
            if descending
            else np.argsort(keys, kind="stable")
        )
        return places[order[np.argsort((keys != keys)[order], kind="stable")]]  # with NaN last


def conditions_in(where: str) -> list[tuple[str, str, str]]:
    """The column, comparison and value of each condition. Nothing in the text is run."""
    conditions, at = list[tuple[str, str, str]](), 0
    while where[at:].strip():
        if not (match := _CONDITION.match(where, at)):
            raise UsageError(
                f'"{where[at:].strip()}" is no filter. Write one like: score > 0.3 and lang = en and txt contains "a cat"'
            )
        name, comparison, text = match.groups()
        try:
            text = json.loads(text) if text[0] == '"' else text[1:-1] if text[0] == "'" else text
        except ValueError:
            text = text[1:-1]
        conditions, at = [*conditions, (name, comparison.lower(), text)], match.end()
    return conditions


def _flat(rows: Rows, name: str, reading: Reading) -> Array:
    if (values := reading.values(rows, name)).ndim > 1:
        raise UsageError(
            f'The column "{name}" has {values.shape[1]} numbers for each sample, so it cannot be compared.'
        )
    return values


def _like(values: Array, name: str, comparison: str, text: str) -> Any:
    """What the text means beside these values."""
    if is_text(values):
        return text
    if comparison != "contains":
        with suppress(ValueError):
            truth = {"true": 1, "false": 0}.get(text.lower())
            return truth if truth is not None else int(text) if re.fullmatch(r"-?\d{1,20}", text) else float(text)
    raise UsageError(f'The column "{name}" holds numbers. Compare it with one, as in: {name} > 0.3')
