"""Columns from a table, matched to the samples by key."""

import functools
import math
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from shardmr.common.errors import FieldError, UsageError
from shardmr.formats.cells import number_in
from shardmr.formats.names import is_meta
from shardmr.ops.columns import as_array, plain_value
from shardmr.ops.fingerprint import digest, has_user_code
from shardmr.sources.base import Part, Pipeline
from shardmr.sources.evidence import evidence_now, needs_evidence
from shardmr.sources.exchanged import keeps_keys
from shardmr.sources.frames import with_index
from shardmr.sources.numbered_keys import check_same_rows
from shardmr.storage.columns import StoredColumns
from shardmr.storage.location import Location
from shardmr.storage.run_folders import RunFolder


@dataclass(frozen=True, eq=False)
class TableColumns:
    label: str
    rows: Callable[[], Iterable[Mapping[str, Any]]]
    version: Callable[[], str]
    is_all_text: Callable[[], bool] = bool
    """Whether its format has no types, so that a column of digits stands for numbers."""
    check: Callable[[Sequence[Part]], None] = lambda parts: None
    """Raises if its keys are not those of these parts."""
    is_lasting: bool = True
    """False if the user's code makes its rows."""
    fills_gaps: bool = False
    """Whether a missing value is NaN or empty text, for looking at the data, and no error."""
    run: RunFolder = field(default_factory=RunFolder, compare=False, repr=False)

    @classmethod
    def of_frame(cls, frame: Any) -> "TableColumns":
        columns = _columns_of(frame)

        def rows() -> Iterable[Mapping[str, Any]]:
            return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

        return cls("the table", rows, lambda: xxhash.xxh3_128_hexdigest(repr(columns).encode()))

    def __str__(self) -> str:
        return f"with_columns({self.label})"

    def matcher(self) -> Callable[[Sequence[str], str], StoredColumns]:
        """Read the table. The result takes a part's keys and its label."""
        numbers: dict[str, int] = {}
        columns: dict[str, dict[int, Any]] = {}
        for number, row in enumerate(self.rows()):
            if numbers.setdefault(key := str(row["__key__"]), number) != number:
                raise FieldError(f'{self.label} has two rows with the key "{key}". Keep one of them.')
            for name, value in row.items():
                if not is_meta(name) and name != "key":
                    columns.setdefault(name, {})[number] = value
        if self.is_all_text():
            columns = {name: _as_numbers(cells) for name, cells in columns.items()}
        return functools.partial(self._matched, numbers, columns)

    def _matched(
        self, numbers: Mapping[str, int], columns: Mapping[str, Mapping[int, Any]], keys: Sequence[str], label: str
    ) -> StoredColumns:
        """A column that cannot be made is an error only when it is used."""

        def value(name: str, key: str) -> Any:
            if key not in numbers:
                raise FieldError(
                    f'The column "{name}" has no value for sample "{key}" of {label}: {self.label} has no row with that '
                    f'key, and its first is "{next(iter(numbers))}". Name its keys "key", or take a subset(keys) first.'
                )
            try:
                return plain_value(columns[name].get(numbers[key]))
            except (FieldError, UnicodeError) as error:
                why = str(error).partition(" Give")[0]
                raise FieldError(
                    f'The column "{name}" of {self.label} has no value for sample "{key}" of {label}. {why} Fill it '
                    "in, or take a subset(keys) first."
                ) from None

        def filled(name: str) -> list[Any]:
            like = next((own for own in columns[name].values() if own is not None), "")
            gap = (
                ""
                if isinstance(like, str | bytes | bool)
                else [math.nan] * len(like)
                if hasattr(like, "__len__")
                else math.nan
            )
            found = (gap if columns[name].get(numbers.get(key, -1)) is None else value(name, key) for key in keys)
            return [str(own).lower() if type(own) is bool else own for own in found]

        arrays, problems = {}, {}
        for name in columns:
            try:
                values = filled(name) if self.fills_gaps else [value(name, key) for key in keys]
                arrays[name] = as_array(name, values, keys, self.label)
            except FieldError as error:
                problems[name] = str(error)
        return StoredColumns(arrays, problems)


def _as_numbers(cells: dict[int, Any]) -> dict[int, Any]:
    """Numbers or bools, if every cell that is not empty spells one. "007" is text."""
    filled = {number: text.strip().lower() for number, text in cells.items() if isinstance(text, str) and text.strip()}
    if filled and set(filled.values()) <= {"true", "false"}:
        return {number: text == "true" for number, text in filled.items()}
    found = {number: number_in(text) for number, text in filled.items()}
    if not found or None in found.values():
        return cells
    are_whole = all(type(value) is int for value in found.values())
    return found if are_whole else {number: float(text) for number, text in filled.items()}


def _columns_of(frame: Any) -> dict[str, list[Any]]:
    """The columns of a DataFrame, a pyarrow Table or a dict of columns."""
    frame = with_index(frame)
    if hasattr(frame, "to_pydict"):
        frame = frame.to_pydict()
    if not (isinstance(frame, Mapping) or hasattr(frame, "columns")):
        raise UsageError(f"with_columns takes a table's path, a DataFrame or a Table, and got {frame!r:.60}.")
    columns = {str(name): list(frame[name]) for name in getattr(frame, "columns", frame)}
    keys = columns.pop("__key__") if "__key__" in columns else columns.pop("key", None)
    if keys is None:
        raise UsageError(f'The table has the columns {", ".join(columns)}. Name the one with the keys "key".')
    return {"__key__": keys, **columns}


def version_of(table: Pipeline) -> str:
    parts = table.source.finished_parts()
    origins = [part.origin(Location("/")) for part in parts]
    unseen = [evidence_now(part) for part in parts if needs_evidence(part)]
    unseen += [secrets.token_hex() for origin in origins if origin.version is None]
    return digest((origins, table.ops, *unseen))


def table_columns(table: Pipeline, rows: Callable[[], Iterable[Any]]) -> TableColumns:
    def is_all_text() -> bool:
        return all(re.search(r"\.[ct]sv(\.\w+)?$", part.label.lower()) for part in table.source.parts())

    def check(parts: Sequence[Part]) -> None:
        if keeps_keys(table.ops):
            check_same_rows(parts, table.source.parts(), "with_columns")

    return TableColumns(
        str(table), rows, lambda: version_of(table), is_all_text, check, not any(map(has_user_code, table.ops))
    )
