"""A job's pairs of an input and an output. They are kept in columns, since a million objects would take gigabytes."""

import marshal
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from shardmr.common.lazy import Lazy
from shardmr.sources.base import Part
from shardmr.sources.evidence import needs_evidence
from shardmr.storage.blobs import Blobs
from shardmr.storage.commit_table import NONE, CommitTable
from shardmr.storage.commits import Commit, Origin, short_hash_of_list
from shardmr.storage.job_files import shuffled_place
from shardmr.storage.location import Location

_MEMORY = 2**24


class PairTable:
    def __init__(self, parts: Sequence[Part], outputs: Iterable[tuple[Part, Location, str]]) -> None:
        """`outputs` has each of the parts again, with the folder and the name of its output."""
        self.parts, self.names, self.folders = parts, list[str](), list[Location]()
        self.weights, self.places, self.origins = array("q"), array("Q"), Blobs(_MEMORY)
        self.by_folder: dict[Location, array[int]] = {}
        self.with_evidence, self.bound = set[int](), set[int]()
        """The pairs whose input needs evidence, and those that only this process can reach."""
        last, numbers = None, array("i")
        for number, (part, folder, name) in enumerate(outputs):
            if folder is not last:
                last, numbers = folder, self.by_folder.setdefault(folder, array("i"))
            numbers.append(number)
            self.names.append(name)
            self.folders.append(folder)
            self.weights.append(part.weight)
            self.places.append(int(shuffled_place(name), 16))
            self.origins.append(marshal.dumps(tuple(part.origin(folder))))
            if needs_evidence(part):
                self.with_evidence.add(number)
            if not part.is_portable or folder.url.startswith("memory:"):
                self.bound.add(number)
        self.other_origins: dict[int, Origin] = {}
        self.reasons: list[str | None] = [None] * len(parts)
        self.merging: set[int] = set()
        self.commits, self.present, self.earlier = (
            CommitTable(),
            array("i", [NONE]) * len(parts),
            array("i", [NONE]) * len(parts),
        )


class Pair:
    """One row of the table."""

    __slots__ = ("_table", "number")

    def __init__(self, table: PairTable, number: int) -> None:
        self._table, self.number = table, number

    @property
    def part(self) -> Part:
        return self._table.parts[self.number]

    @property
    def name(self) -> str:
        return self._table.names[self.number]

    @property
    def folder(self) -> Location:
        return self._table.folders[self.number]

    @property
    def output(self) -> Location:
        return self.folder / self.name

    @property
    def weight(self) -> int:
        return self._table.weights[self.number]

    @property
    def origin(self) -> Origin:
        table = self._table
        return table.other_origins.get(self.number) or Origin(*marshal.loads(table.origins[self.number]))

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self._table.other_origins[self.number] = origin

    @property
    def reason(self) -> str | None:
        """Why the output has to be made. None if it is reused."""
        return self._table.reasons[self.number]

    @property
    def merges(self) -> bool:
        """Whether only its failed samples have to run."""
        return self.number in self._table.merging

    @property
    def is_done(self) -> bool:
        return self._table.present[self.number] != NONE

    @property
    def commit(self) -> Commit | None:
        return self._table.commits.get(self._table.present[self.number])

    @commit.setter
    def commit(self, commit: Commit) -> None:
        self._table.present[self.number] = self._table.commits.add(commit)

    @property
    def earlier(self) -> Commit | None:
        """The commit of the file that was there, whether or not that is reused."""
        return self._table.commits.get(self._table.earlier[self.number])

    def note_earlier(self, commit: int) -> None:
        """By its number among the table's commits."""
        self._table.earlier[self.number] = commit

    def reuse(self) -> None:
        self._table.present[self.number] = self._table.earlier[self.number]

    def redo(self, reason: str, merges: bool = False) -> None:
        table = self._table
        table.present[self.number], table.reasons[self.number] = NONE, reason
        table.merging.add(self.number) if merges else table.merging.discard(self.number)


class Pairs(Sequence[Pair]):
    """Some rows of the table."""

    def __init__(self, table: PairTable, numbers: Sequence[int]) -> None:
        self.table, self.numbers = table, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Pair]:
        return (Pair(self.table, number) for number in self.numbers)

    def __getitem__(self, at: Any) -> Any:
        return Pairs(self.table, self.numbers[at]) if isinstance(at, slice) else Pair(self.table, self.numbers[at])

    def names(self) -> list[str]:
        return list(map(self.table.names.__getitem__, self.numbers))

    @cached_property
    def job_id(self) -> str:
        """Of the job that writes just these outputs."""
        return short_hash_of_list(sorted(self.names()))

    def weights(self) -> Sequence[int]:
        return array("q", map(self.table.weights.__getitem__, self.numbers))

    def having(self, column: Sequence[Any] | set[int]) -> "Pairs":
        """Those with a true value in a column of the table, or within a set of it."""
        has = column.__contains__ if isinstance(column, set) else column.__getitem__
        return Pairs(self.table, array("i", filter(has, self.numbers if column else ())))

    def done(self, is_done: bool = True) -> "Pairs":
        present = self.table.present
        return Pairs(self.table, array("i", (own for own in self.numbers if (present[own] != NONE) == is_done)))

    def in_order_of_work(self) -> "Pairs":
        return Pairs(self.table, array("i", sorted(self.numbers, key=self.table.places.__getitem__)))

    def commits(self) -> Sequence[tuple[Location, Commit | None]]:
        """Each output with the commit that it has now."""
        table, present = self.table, self.table.present[:]
        return Lazy(lambda at: (table.folders[at] / table.names[at], table.commits.get(present[at])), self.numbers)

    def made(self) -> Iterator[tuple[Pair, Commit]]:
        return ((pair, commit) for pair in self if (commit := pair.commit))
