"""Finds the samples for a page of the browser, through indexes and columns. It reads only the samples that it gives."""

import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from shardmr.storage.commits import OURS, quarantine_of
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext
from shardmr.viewing.description import Description, Reading, column_names, describe, reading_of
from shardmr.viewing.filters import conditions_in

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
        self.described: dict[str, None] = {}
        self._described = functools.lru_cache(256)(self._describe)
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

    def find(self, keys: set[str]) -> list[Place]:
        def places_in(rows: Rows) -> list[Place]:
            listed = rows.keys().tolist() if len(rows.places) else []
            found = () if keys.isdisjoint(listed) else zip(rows.places.tolist(), listed, strict=True)
            return [Place(rows.number, place) for place, key in found if key in keys]

        return [place for own in self.selector.each(range(len(self.selector.parts)), places_in) for place in own]

    def number_of(self, place: Place) -> int:
        return sum(map(self.selector.count, range(place.shard))) + place.place

    def keys(self, where: str) -> list[str]:
        """Those of the samples that match. It refuses if one would also name a sample that does not."""
        matches, numbers = self._matcher(where), range(len(self.selector.parts))
        found: Iterable[list[str]] = self.selector.each(
            numbers, lambda rows: rows.keys()[matches(rows)].tolist() if len(rows.places) else []
        )
        keys = dict.fromkeys(key for own in found for key in own)

        def shared(rows: Rows) -> list[str]:
            others = rows.keys()[~matches(rows)].tolist() if len(rows.places) else []
            return [f'"{key}" in {rows.part.label}' for key in others if key in keys][:1]

        if clash := next(filter(None, self.selector.each(numbers if where else (), shared)), None):
            raise UsageError(
                f"A list of these keys would also name samples that do not match, such as {clash[0]}. Give each sample a key "
                "of its own first, as with `shardmr reshard --rekey`."
            )
        return list(keys)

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

    def failed(self, folders: Sequence[Location]) -> "Samples":
        """The samples that the job which made these shards has set aside, in its last stage or an earlier one."""
        shards = [part.shard for part in self.selector.parts if part.shard]
        pairs = [
            (quarantine_of(shard.location), own)
            for shard, own in zip(shards, index.find_commits(shards), strict=True)
            if own
        ]
        files = dict.fromkeys(file for file, commit in pairs if commit.ledger.failed)
        exchanged = {file.parent for file, commit in pairs if commit.origin.name == "an exchange"}
        exchanged |= {
            own.location / OURS / "failed"
            for own in map(Folder, folders)
            if own.first_halves or any("an exchange" in job.header.inputs[:1] for job in own.jobs)
        }
        found = [file for file in files if not file.can_list]
        for folder in sorted({*exchanged, *(file.parent for file in files)}, key=str):
            for name in sorted(folder.entries() if folder.can_list else ()):
                own = re.sub(r"^stage\d+-", "", name)
                found += [folder / name] * (
                    folder / name in files or (own != name and (folder in exchanged or folder / own in files))
                )
        parts: Sequence[Part] = Shards(Catalog(tuple((file, False) for file in found))).parts() if found else []
        return Samples(Selector(parts, (), "the failed samples", {}))

    def describe(self, name: str, where: str = "") -> Description:
        """Of the samples that match."""
        found = self._described(name, where)
        self.described.setdefault(name)
        return found

    def _describe(self, name: str, where: str) -> Description:
        return describe(self.selector, [name], (), self._matcher(where), {name: self._reader(name)})

    def _matcher(self, where: str) -> Callable[[Rows], Array]:
        conditions = [(own, self._reader(own.name)) for own in conditions_in(where)]

        def matches(rows: Rows) -> Array:
            kept = np.ones(len(rows.places), bool)
            for condition, reader in conditions if len(kept) else ():
                kept &= condition.keeps(_flat(rows, condition.name, reader))
            return kept

        return matches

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
        matches, reader = self._matcher(where), self._reader(sort) if sort else Reading()

        def choose(rows: Rows) -> tuple[Array, Array | None]:
            kept = matches(rows)
            keys = _flat(rows, sort, reader)[kept] if sort and kept.any() else None
            if (
                keys is not None
                and is_text(keys)
                and not (keys.dtype.kind == "U" and keys.itemsize < 4 * _SORTED_LETTERS)
            ):
                keys = keys.astype(f"U{_SORTED_LETTERS}")
            return np.stack([np.full_like(rows.places, rows.number), rows.places], 1)[kept], keys

        found = self.selector.each(range(len(self.selector.parts)), choose)
        places = np.concatenate([np.zeros((0, 2), np.int32), *(own for own, _ in found)])
        if not (sort and len(places)):
            return places
        keys = np.concatenate([own for _, own in found if own is not None])
        order = (
            len(keys) - 1 - np.argsort(keys[::-1], kind="stable")[::-1]
            if descending
            else np.argsort(keys, kind="stable")
        )
        return places[order[np.argsort((keys != keys)[order], kind="stable")]]  # with NaN last


def _flat(rows: Rows, name: str, reading: Reading) -> Array:
    if (values := reading.values(rows, name)).ndim > 1:
        raise UsageError(
            f'The column "{name}" has {values.shape[1]} numbers for each sample, so it cannot be compared.'
        )
    return values
