"""Many commits in little memory, and the *manifests* that store them together. docs/formats.md describes those."""

import json
import marshal
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from shardmr.storage.blobs import Blobs
from shardmr.storage.commits import Code, Commit, Ledger, Origin, Tallies, load_json_lines
from shardmr.storage.location import Location

FORMAT = 2
NONE = -1
"""In place of a commit's number."""
_PAGE_ROWS = 200
_MEMORY = 2**25
_NO_TALLIES = Ledger().tallies

_Shared = tuple[str, Code]
"""A home and a code, which a job's commits have in common."""


def _row_of(commit: Commit, shared: dict[_Shared, int]) -> tuple[Any, ...]:
    size, digest, version, home, ledger, tar_bytes, origin, code, seconds, failures, evidence = commit
    counts = (*ledger[:-1], dict(ledger.tallies)) if ledger.tallies else ledger[:-1]
    number = shared.setdefault((home, code), len(shared))
    return number, size, digest, version, counts, tar_bytes, *origin, round(seconds, 3), failures, evidence


def _commit_of(row: Any, shared: list[_Shared]) -> Commit:
    number, size, digest, version, counts, tar_bytes, name, input_version, seconds, failures, evidence = row
    has_tallies, (home, code), new = type(counts[-1]) is dict, shared[number], tuple.__new__  # twice as quick as a call
    ledger = new(Ledger, (*counts[:-1], Tallies(counts[-1])) if has_tallies else (*counts, _NO_TALLIES))
    origin, failures = new(Origin, (name, input_version)), tuple(map(tuple, failures)) if failures else ()
    return new(Commit, (size, digest, version, home, ledger, tar_bytes, origin, code, seconds, failures, evidence))


class CommitTable:
    """Commits by the numbers that `add` gives. Any thread may use it."""

    def __init__(self) -> None:
        self._rows, self._numbers, self._shared = Blobs(_MEMORY), dict[_Shared, int](), list[_Shared]()
        self._lock = threading.Lock()

    def add(self, commit: Commit) -> int:
        with self._lock:
            self._rows.append(marshal.dumps(_row_of(commit, self._numbers)))
            self._shared = self._shared if len(self._shared) == len(self._numbers) else list(self._numbers)
            return len(self._rows) - 1

    def get(self, number: int) -> Commit | None:
        return None if number == NONE else _commit_of(marshal.loads(self._rows[number]), self._shared)

    def add_manifest(self, file: Location) -> Iterator[tuple[str, int]]:
        """Gives each shard's name and number."""
        for page in load_json_lines(file, FORMAT):
            if page["format"] == 1:
                yield from ((name, self.add(Commit.from_json(own))) for name, own in page["shards"].items())
            else:
                yield from zip(page["names"], self._add_page(page), strict=True)

    def _add_page(self, page: dict[str, Any]) -> range:
        with self._lock:
            shared = ((home, tuple(map(tuple, code))) for home, code in page["shared"])
            numbers = [self._numbers.setdefault(own, len(self._numbers)) for own in shared]
            self._shared, first = list(self._numbers), len(self._rows)
            for row in page["rows"]:
                row[0] = numbers[row[0]]
            self._rows.extend(map(marshal.dumps, page["rows"]))
            return range(first, len(self._rows))


def manifest_lines(commits: Iterable[tuple[str, Commit]]) -> Iterator[bytes]:
    rest = iter(commits)
    while some := list(islice(rest, _PAGE_ROWS)):
        shared: dict[_Shared, int] = {}
        rows = [_row_of(commit, shared) for _, commit in some]
        page = {"format": FORMAT, "shared": list(shared), "names": [name for name, _ in some], "rows": rows}
        yield json.dumps(page, separators=(",", ":")).encode() + b"\n"
