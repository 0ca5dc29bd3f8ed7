"""Runs a subset's steps over one part at a time. What they need and is not stored yet, a job computes for all parts."""

from __future__ import annotations

import functools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import takewhile
from typing import Any, TypeVar, cast

import numpy as np

from shardmr.common.errors import FieldError, ShardError, UsageError
from shardmr.common.threads import map_io
from shardmr.monitor.progress import say
from shardmr.ops.base import Op
from shardmr.ops.columns import KEYS, ColumnSpec, ReadPath
from shardmr.ops.fingerprint import digest
from shardmr.run.views.steps import Condition, KeyList, NotComputedError, WholeCondition
from shardmr.run.views.tables import TableColumns
from shardmr.sources.base import Part
from shardmr.sources.evidence import evidence_now
from shardmr.sources.picked import Pick, Picked, samples_at
from shardmr.storage import index
from shardmr.storage.columns import WRITTEN, ColumnFiles, StoredColumns, is_text
from shardmr.storage.index import ShardSummary
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

T = TypeVar("T")
Definer = ColumnSpec | TableColumns
Step = Definer | Condition
Maker = Definer | WholeCondition
_SLOW_SECONDS = 10


class _Missing(NotComputedError):
    """Which columns of a part have to be computed, and for which places."""

    def __init__(self, number: int, definers: tuple[Definer, ...], places: Any) -> None:
        self.number, self.definers, self.places = number, definers, places


class Selector:
    """Any thread may use it. It holds a few numbers for each part, and no column."""

    def __init__(
        self, parts: Sequence[Part], steps: Sequence[Step], label: str, kept: dict[Any, Any], writes_beside: bool = True
    ) -> None:
        """`kept` takes the columns that have no file: those of samples in memory, or for which no disk has room."""
        self.parts, self.steps, self.label, self._kept = parts, steps, label, kept
        self._writes_beside = writes_beside
        self.summaries: dict[int, ShardSummary] = {}
        self.failures: dict[tuple[str, str], str] = {}
        """The samples that a filter which may fail has failed on, by URL and key."""
        self._lock = threading.RLock()
        self._files: dict[int, ColumnFiles] = {}
        self._codes: dict[int, tuple[Definer, str]] = {}
        self._specs: dict[tuple[str, tuple[int, ...], type], ColumnSpec] = {}
        self._kinds: dict[str, tuple[object, str]] = {}
        self.whole_codes: dict[Step, str] = {}
        self._sums: dict[Condition, list[int]] = {}
        self._searches: dict[KeyList, tuple[set[str], set[int]]] = {}

    def each(self, numbers: Iterable[int], use: Callable[[Rows], T], before: Step | None = None) -> list[T]:
        """What `use` makes of the rows of each of these parts. It may be called again, after columns were computed.

        With `before`, the rows are those that come to that step.
        """
        numbers = list(numbers)
        self._summarise(numbers)
        for step in takewhile(lambda step: step is not before, self.steps):
            if isinstance(step, WholeCondition):
                self._prepare(step)
        results: dict[int, T] = {}

        def attempt(number: int) -> tuple[tuple[Definer, ...], int, int] | None:
            try:
                results[number] = use(self.rows(number, before))
            except _Missing as missing:
                return missing.definers, missing.number, number
            return None

        def attempt_rest() -> list[tuple[tuple[Definer, ...], int, int]]:
            rest = [number for number in numbers if number not in results]
            return [*filter(None, map_io(attempt, rest, 1 if all(self.parts[n].is_nearby for n in rest) else 16))]

        while wants := attempt_rest():
            definers = wants[0][0]
            with self._computing(definers[0]):
                wants = attempt_rest()  # another rank may have computed them meanwhile
                askers = {owner: asker for wanted, owner, asker in wants if self._same(wanted, definers)}
                if askers:
                    self._compute(definers, askers, lambda number: use(self.rows(number, before)))
        return [results[number] for number in numbers]

    def _same(self, ours: Sequence[Definer], theirs: Sequence[Definer]) -> bool:
        return [self.code(each, None) for each in ours] == [self.code(each, None) for each in theirs]

    def rows(self, number: int, before: Step | None = None) -> Rows:
        rows = Rows(self, number)
        for step in self.steps:
            if step is before:
                break
            rows.apply(step)
        return rows

    def count(self, number: int) -> int:
        """The samples of a stored shard, before any step."""
        self._summarise([number])
        return self.summaries[number].count

    def whole(self, number: int) -> Part:
        return self.parts[number].unsliced()[0]

    def files(self, number: int) -> ColumnFiles:
        if number not in self._files:
            part = self.whole(number)
            if not part.is_repeatable or not (content := part.origin(Location("/")).version):
                raise UsageError(f"{part.label} can be read only once, so it has no columns. write(folder) it first.")
            content += (evidence_now(part) or "") if part.names_files else ""
            if shard := part.shard:
                self._summarise([number])
                own = self.summaries[number].digest  # of a shard without a record, this covers only some bytes
                content = f"{own}:{content}" if own.startswith("probes:") else own
            cache = shard.cache.folder if shard and shard.cache else None
            self._files[number] = ColumnFiles(content, shard.location if shard else None, cache, self._writes_beside)
        return self._files[number]

    def load(self, number: int, code: str, maker: Maker | None = None) -> StoredColumns | None:
        files, kept = self._places_for(number, maker)
        return kept.get((files.content, code)) or (files.load(code) if self.whole(number).locations() else None)

    def _places_for(self, number: int, maker: Maker | None) -> tuple[ColumnFiles, dict[Any, Any]]:
        """Where a part's columns are kept: in files, and in memory."""
        files = self.files(number)
        if maker is None or maker.is_lasting:
            return files, self._kept
        if self.whole(number).locations():
            key = digest(maker.ops) if isinstance(maker, WholeCondition) else self.code(maker, None)
            files = ColumnFiles(files.content, None, maker.run.path(key))
        return files, maker.run.in_memory

    def _computing(self, maker: Maker, code: str | None = None) -> AbstractContextManager[Any]:
        first = 0 if 0 in self._files else min(self._files)
        if not self.whole(first).locations():
            return self._lock
        name = maker.name if isinstance(maker, ColumnSpec) else maker
        code = code or self.code(cast(Definer, maker), None)
        return self._places_for(first, maker)[0].computing(code, f"{name} of {self.label}")

    def code(self, definer: Definer, places: Any) -> str:
        """Stands for a definition, and for the samples that it was applied to, unless those are all."""
        if id(definer) not in self._codes:
            if isinstance(definer, TableColumns):
                definer.check(self.parts)
            own = (
                definer.version() + "+gaps" * definer.fills_gaps
                if isinstance(definer, TableColumns)
                else definer.code()
            )
            self._codes[id(definer)] = definer, own
        return self._codes[id(definer)][1] + ("" if places is None else digest(places))

    def spec_of_field(self, name: str, ops: Sequence[Op], path: type[ReadPath]) -> ColumnSpec:
        key = name, tuple(map(id, ops)), path
        return self._specs.get(key) or self._specs.setdefault(key, ColumnSpec.of(name, name, ops, path))

    def check_kind(self, rows: Rows, name: str, values: Any) -> None:
        kind = "text" if is_text(values) else f"{values.shape[1]} numbers" if values.ndim > 1 else "a number"
        if len(values) and (first := self._kinds.setdefault(name, (kind, rows.part.label)))[0] != kind:
            raise FieldError(
                f'The column "{name}" is {first[0]} in {first[1]}, and {kind} for sample "{rows.key(0)}" of '
                f"{rows.part.label}. Give a function that makes them alike."
            )

    def forget_kind(self, name: str) -> None:
        self._kinds.pop(name, None)

    def count_before(self, number: int, step: Condition, enough: int) -> int:
        with self._lock:
            sums = self._sums.setdefault(step, [0])
            while len(sums) <= number and sums[-1] < enough:
                sums.append(sums[-1] + len(self.rows(len(sums) - 1, step).places))
            return sums[min(number, len(sums) - 1)]

    def note_keys(self, number: int, step: KeyList, keys: Callable[[], list[str]]) -> None:
        """Once every part has been searched, report the keys that none had."""
        unknown, searched = self._searches.get(step) or self._searches.setdefault(step, (set(step.keys), set()))
        if number not in searched:
            found = keys()
            with self._lock:
                unknown.difference_update(found)
                searched.add(number)
        if unknown and len(searched) == len(self.parts):
            step.report_unknown(unknown, self.label)
            unknown.clear()

    def _prepare(self, step: WholeCondition) -> None:
        if step in self.whole_codes:
            return
        code, numbers = step.code(self), range(len(self.parts))

        def is_stored() -> bool:
            threads = 1 if all(part.is_nearby for part in self.parts) else 16
            return all(map_io(lambda number: self.load(number, f"{code}:{number}", step) is not None, numbers, threads))

        if not is_stored():
            with self._computing(step, code):
                for number, made in enumerate(() if is_stored() else step.compute(self, code)):
                    self._save(number, f"{code}:{number}", made, step)
        self.whole_codes[step] = code

    def _summarise(self, numbers: Sequence[int]) -> None:
        new = {
            n: shard
            for n in numbers
            if n not in self.summaries and (shard := self.whole(n).shard) and not shard.is_once
        }
        if new:
            self.summaries.update(zip(new, index.summarise(list(new.values())), strict=True))

    def _compute(self, definers: tuple[Definer, ...], askers: Mapping[int, int], use: Callable[[int], Any]) -> None:
        """`askers` has, for each part that lacks the columns, the part whose steps ran into that."""
        from shardmr.run.views.job import compute

        numbers, codes = list(askers), {}
        random.Random().shuffle(numbers)  # so that hosts which share no lock start on different parts

        def wanted(number: int) -> Any:
            """The places are found again, and not held for all parts at once."""
            places = None
            try:
                use(askers[number])
            except _Missing as missing:
                places = missing.places if missing.number == number else None
            codes[number] = [self.code(definer, places) for definer in definers]
            return places

        def part(number: int) -> Part:
            whole, places = self.whole(number), wanted(number)
            return whole if places is None else Picked(whole, Pick(places, len(places)))

        if isinstance(table := definers[0], TableColumns):
            match = table.matcher()
            for number in numbers:
                places, keys = wanted(number), Rows(self, number).all_keys()
                made = match((keys if places is None else keys[places]).tolist(), self.parts[number].label)
                self._save(number, codes[number][0], made, table)
            return
        specs = [definer for definer in definers if isinstance(definer, ColumnSpec)]
        started = time.monotonic()
        with closing(compute(specs, [self.whole(number) for number in numbers], map(part, numbers))) as results:
            for at, made in results:
                for spec, code, array in zip(specs, codes.pop(numbers[at]), made.arrays.values(), strict=True):
                    self._save(numbers[at], code, StoredColumns({"values": array}, made.notes), spec)
        if not specs[0].is_lasting and (seconds := time.monotonic() - started) > _SLOW_SECONDS:
            say(
                f"{specs[0].name} took {seconds:.0f} s, and runs again in each run. with_columns(name=...) would keep it."
            )

    def _save(self, number: int, code: str, columns: StoredColumns, maker: Maker) -> None:
        files, kept = self._places_for(number, maker)
        if not (self.whole(number).locations() and files.save(code, columns) and files.load(code)):
            kept[files.content, code] = columns


class Rows:
    """The samples of one part that the steps so far have kept, and their columns."""

    def __init__(self, selector: Selector, number: int) -> None:
        self._selector, self.number = selector, number
        self._loaded: dict[str, StoredColumns | None] = {}
        self._defined: list[tuple[Definer, Any]] = []
        self.part, places = selector.parts[number].unsliced()
        selector.files(number)
        known = selector.summaries[number].count if self.part.shard else self.part.length
        self._total = len(self.all_keys()) if known is None else known
        self.places: Any = np.arange(self._total, dtype=np.int32) if places is None else np.array(places, np.int32)
        self.among = len(self.places)
        self.tallies: Counter[str] = Counter()

    def apply(self, step: Step) -> None:
        if isinstance(step, Condition):
            self.places = self.places[step.keeps(self)]
        else:
            self._defined.append((step, self._narrowed()))

    def column(self, name: str, ops: Sequence[Op], path: type[ReadPath] = ReadPath) -> Any:
        """The column of that name, or else the field, as `ops` leave it."""
        if not isinstance(name, str):
            raise UsageError(f"{name!r} is no column's name.")
        field = self._selector.spec_of_field(name, ops, path)
        values = self.keys() if name == "__key__" else self.named(name, is_after_ops=bool(field.ops))
        values = self.computed(field) if values is None else values
        self._selector.check_kind(self, name, values)
        return values

    def named(self, name: str, but_fields: bool = False, is_after_ops: bool = False) -> Any:
        """The latest column of that name, or None.

        `but_fields` passes over one that is just the field of its name. `is_after_ops` does so for a written one, since
        they may have changed the field.
        """
        for definer, places in reversed(self._defined):
            if isinstance(definer, TableColumns):
                stored, own = self._stored(definer, places)
                if name in stored.notes:
                    raise FieldError(stored.notes[name])
                if name in stored.arrays:
                    return self._own(stored.arrays[name], own)
            elif definer.name == name:
                is_field = definer.reader == ReadPath(name) and name not in self._written.arrays
                return None if but_fields and is_field else self._values(definer, places)
        if name not in self._written.arrays or ((but_fields or is_after_ops) and self._written.notes.get(name) == name):
            return None
        return self._written.arrays[name][self.places]

    def names(self) -> list[str]:
        names = list(self._written.arrays)
        for definer, places in self._defined:
            stored = self._stored(definer, places)[0] if isinstance(definer, TableColumns) else None
            names += [*stored.arrays, *stored.notes] if stored else [getattr(definer, "name", "")]
        return list(dict.fromkeys(names))

    def table_names(self) -> set[str]:
        """The columns from tables that have a value for each sample."""
        tables = [own for own in self._defined if isinstance(own[0], TableColumns)]
        return {name for table in tables for name in self._stored(*table)[0].arrays}

    def computed(self, spec: ColumnSpec, for_all: bool = False) -> Any:
        return self._values(spec, None if for_all else self._narrowed())

    def stored_by(self, step: WholeCondition) -> StoredColumns:
        """What a step that depends on all parts has found for this one."""
        if (stored := self._load(f"{self._selector.whole_codes[step]}:{self.number}", step)) is None:
            raise ShardError(f"The columns of {self.part.label} were removed while they were in use. Run again.")
        return stored

    @property
    def content(self) -> str:
        return self._selector.files(self.number).content

    def keys(self) -> Any:
        return self.all_keys()[self.places]

    def all_keys(self) -> Any:
        if name := next((name for name, path in self._written.notes.items() if path == "__key__"), None):
            return self._written.arrays[name]
        return self._stored(KEYS, None)[0].arrays["values"]

    def key(self, at: int) -> str:
        """The key of a row, for an error."""
        with closing(samples_at(self.part, [int(self.places[at])], ReadContext())) as samples:
            sample = next(samples)
        return str(sample.get("__key__") if isinstance(sample, Mapping) else self.places[at])

    def count_before(self, step: Condition, enough: int) -> int:
        """How many samples of earlier parts come to a step. Counting stops at `enough`."""
        return self._selector.count_before(self.number, step, enough)

    def note_keys(self, step: KeyList) -> None:
        self._selector.note_keys(self.number, step, lambda: self.all_keys().tolist())

    @functools.cached_property
    def _written(self) -> StoredColumns:
        return (self.part.shard and self._load(WRITTEN)) or StoredColumns({})

    def _narrowed(self) -> Any:
        return None if len(self.places) == self._total else self.places

    def _values(self, spec: ColumnSpec, places: Any) -> Any:
        if not len(self.places):
            return np.zeros(0)
        if type(spec.reader) is ReadPath and not spec.ops:
            for name, array in self._written.arrays.items():
                if spec.reader.path in (name, self._written.notes.get(name)):
                    return array[self.places]
        stored, own = self._stored(spec, places)
        self._selector.failures.update({(self.part.label, key): error for key, error in stored.notes.items()})
        return self._own(stored.arrays["values"], own)

    def _stored(self, definer: Definer, places: Any) -> tuple[StoredColumns, Any]:
        """A definition's values, and the places that they are for. Those for all samples do for any."""
        for own in [None] if places is None else [None, places]:
            if (stored := self._load(self._selector.code(definer, own), definer)) and (
                own is places or not stored.notes
            ):
                return stored, own
        if isinstance(definer, TableColumns):
            self.all_keys()
            raise _Missing(self.number, (definer,), places)
        together = [
            other
            for other, own in self._defined
            if isinstance(other, ColumnSpec) and other is not definer and own is places and definer is not KEYS
            and other.ops == definer.ops and not self._load(self._selector.code(other, places), other)
        ]  # fmt: skip
        raise _Missing(self.number, (definer, *together), places)

    def _load(self, code: str, maker: Maker | None = None) -> StoredColumns | None:
        if self._loaded.get(code) is None:
            self._loaded[code] = self._selector.load(self.number, code, maker)
        return self._loaded[code]

    def _own(self, values: Any, places: Any) -> Any:
        return values[self.places if places is None else np.searchsorted(places, self.places)]
