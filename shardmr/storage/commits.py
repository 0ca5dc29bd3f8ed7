"""Commit records: one JSON file for each finished output shard. docs/formats.md describes them."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import xxhash

from shardmr.common.errors import MissingError, RefusedError, ShardmrError
from shardmr.formats.tar.writer import digest_of
from shardmr.storage.backends.base import Stat
from shardmr.storage.backends.local import read_quickly
from shardmr.storage.location import Location

FORMAT = 1
OURS = ".shardmr"


TOKENIZED, PACKED, PADDED, TOKENS_WRITTEN = "tokens made", "tokens packed", "tokens padded", "tokens written"
FAILED_BY, FILTERED_BY = "failed: ", "filtered: "
"""These start the names of the tallies of each cause of failure, and of each named filter."""


class Tallies(dict[str, int]):
    """Counts by name, which add up as numbers do."""

    def __add__(self, other: "Mapping[str, int] | int") -> "Tallies":
        if isinstance(other, int) or not other:
            return self
        return Tallies({**self, **{name: self.get(name, 0) + count for name, count in other.items()}})

    __radd__ = __add__

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def under(self, start: str) -> dict[str, int]:
        """Those whose names start so, by the rest of their names, with the largest first."""
        found = [(name[len(start) :], count) for name, count in self.items() if name.startswith(start)]
        return dict(sorted(found, key=lambda entry: (-entry[1], entry[0])))


class Ledger(NamedTuple):
    """The account of samples: `read + added == written + filtered + failed`."""

    read: int = 0
    added: int = 0
    written: int = 0
    filtered: int = 0
    failed: int = 0
    skipped: int = 0
    """Tar members, loose files and repeated headers that belong to no sample. They stand outside the equation."""
    unmatched: int = 0
    """Samples that a join found no partner for. An inner join also counts them as filtered."""
    unmatched_other: int = 0
    """Rows or samples of a join's other side that no sample matched."""
    tallies: Tallies = Tallies()

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value or name != "tallies"}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Ledger":
        ledger = cls(**data)
        return ledger._replace(tallies=Tallies(ledger.tallies)) if ledger.tallies else ledger

    def then(self, later: "Ledger") -> "Ledger":
        """The account of two stages as one. The later reads what this one wrote."""
        both = Ledger.total([self, later])
        return both._replace(read=both.read - self.written, written=later.written)

    def failures_alone(self) -> "Ledger":
        """The account of the samples that failed, and of no others."""
        causes = {name: count for name, count in self.tallies.items() if name.startswith(FAILED_BY)}
        return Ledger(read=self.failed, failed=self.failed, tallies=Tallies(causes))

    @classmethod
    def total(cls, ledgers: Iterable["Ledger"]) -> "Ledger":
        total, rest = cls(), iter(ledgers)
        while some := list(islice(rest, 200)):
            *counts, tallies = zip(total, *some, strict=True)
            total = cls._make([*map(sum, counts), sum(filter(None, tallies), cls().tallies)])
        return total


class Origin(NamedTuple):
    """Where a shard's samples came from, and a token that changes when they do (None if nothing can tell)."""

    name: str
    version: str | None


Code = tuple[tuple[str, str], ...]
"""What produced a shard: a description and a hash for each op."""


class Commit(NamedTuple):
    size: int
    digest: str
    version: str | None
    """The store's version of the file, which holds only in the folder that `home` stands for."""
    home: str
    ledger: Ledger
    tar_bytes: int
    """The samples' size before compression."""
    origin: Origin
    code: Code
    seconds: float
    failures: tuple[tuple[str, str, str], ...] = ()
    """The key, op and error of the first few quarantined samples."""
    evidence: str | None = None
    """A hash of what `origin` does not cover of the input: the files that a table names, or what a program gave."""

    def describes(self, stat: Stat) -> bool:
        """Whether the file has the recorded version. A copy may have lost that, and still have the content."""
        return stat.size == self.size and stat.version == self.version

    def may_describe(self, shard: Location, stat: Stat) -> bool:
        """Whether it describes the file, or the file may be a true copy."""
        return self.describes(stat) or (stat.size == self.size and self.home != home_of(shard))

    def to_json(self) -> dict[str, Any]:
        return {
            "size": self.size, "digest": self.digest, "version": self.version, "home": self.home,
            "ledger": self.ledger.to_json(), "tar_bytes": self.tar_bytes, "input": self.origin._asdict(),
            "code": self.code, "seconds": round(self.seconds, 3), "failures": self.failures,
            **({"evidence": self.evidence} if self.evidence else {}),
        }  # fmt: skip

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Commit":
        return cls(
            data["size"], data["digest"], data["version"], sys.intern(data["home"]), Ledger.from_json(data["ledger"]),
            data["tar_bytes"], Origin(**data["input"]), shared_code(tuple(map(tuple, data["code"]))), data["seconds"],
            tuple(map(tuple, data["failures"])), data.get("evidence"),
        )  # fmt: skip


@lru_cache(maxsize=64)
def shared_code(code: Code) -> Code:
    """One copy of what a whole job's records repeat."""
    return code


def short_hash(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def short_hash_of_list(items: Iterable[Any]) -> str:
    """`short_hash(list(items))`, with few of them in memory."""
    state = xxhash.xxh3_64()
    for piece in chain([b"["], json_list(items), [b"]"]):
        state.update(piece)
    return state.hexdigest()


def json_list(items: Iterable[Any]) -> Iterator[bytes]:
    """`json.dumps(list(items))`, in pieces."""
    rest, comma = iter(items), ""
    yield b"["
    while some := list(islice(rest, 1000)):
        yield (comma + json.dumps(some)[1:-1]).encode()
        comma = ", "
    yield b"]"


@lru_cache(maxsize=64)
def code_id(code: Code) -> str:
    return short_hash([digest for _, digest in code])


def code_change(earlier: Code, present: Code) -> str | None:
    for old, new in zip_longest(earlier, present):
        if old is None or new is None:
            return f"{new[0]} is new" if new else f"{old[0]} is gone"
        if old[1] != new[1]:
            return f"{new[0]} is different" if old[0] == new[0] else f"{old[0]} is now {new[0]}, and different"
    return None


def home_of(shard: Location) -> str:
    return _hash_of(shard.parent.label)


_hash_of = lru_cache(maxsize=256)(short_hash)


def record_of(shard: Location) -> Location:
    return shard.parent / f"{OURS}/{shard.url.rpartition('/')[2]}.json"


def quarantine_of(shard: Location) -> Location:
    return shard.parent / OURS / "failed" / f"{shard.name}.failed.tar"


def retry_record_of(shard: Location) -> Location:
    """Where a shard's record is kept while its failed samples run again."""
    return shard.parent / OURS / "retry" / f"{shard.name}.json"


def scratch_of(folder: Location) -> Location:
    return folder / f"{OURS}/tmp"


def load_json(file: Location) -> dict[str, Any] | None:
    """One of our JSON files, or None if it is absent or unreadable, which a rerun repairs."""
    content = read_quickly(file.url) if file.is_local else None
    return _parsed(file, b"".join(_chunks_of(file)) if content is None else content, FORMAT)


def load_json_lines(file: Location, newest: int) -> Iterator[dict[str, Any]]:
    """The same for each line of a file, whose format may be up to `newest`."""
    start: list[bytes] = []
    for chunk in chain(_chunks_of(file), [b"\n"]):
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            if data := _parsed(file, b"".join([*start, end]), newest):
                yield data
            start = []
        start.append(rest)


def _chunks_of(file: Location) -> Iterator[bytes]:
    try:
        for number, chunk in enumerate(file.chunks()):
            if not (number or chunk.startswith(b"{")):
                return
            yield chunk
    except ShardmrError as error:
        # A web server may refuse a file that is not there in any way.
        if not (isinstance(error, MissingError) or (not file.can_list and isinstance(error, RefusedError))):
            raise


def _parsed(file: Location, content: bytes, newest: int) -> dict[str, Any] | None:
    try:
        data = json.loads(content) if content.startswith(b"{") else {}
    except ValueError:
        return None
    if not isinstance(data.get("format"), int):
        return None
    if data["format"] > newest:
        raise ShardmrError(f"{file} has format {data['format']}, from a newer shardmr. Upgrade shardmr to read it.")
    return data


def save_json(file: Location, data: Mapping[str, Any], scratch: Location | None = None, durable: bool = True) -> None:
    file.write(_encode({"format": FORMAT, **data}).encode(), scratch, durable)


_encode = json.JSONEncoder(separators=(",", ":")).encode


def load_record(shard: Location) -> tuple[Commit, list[int]] | None:
    """A shard's commit, and the length of each of its samples in tar blocks."""
    try:
        data = None if shard.is_stream or shard.is_signed else load_json(record_of(shard))
        return (Commit.from_json(data), data["blocks"]) if data else None
    except (KeyError, TypeError):
        return None
    except RefusedError:  # without the right to list a bucket, that is its answer for a missing file
        if shard.is_local:
            raise
        return None


def load_commit(shard: Location) -> Commit | None:
    record = load_record(shard)
    return record[0] if record else None


def save_record(
    shard: Location,
    commit: Commit,
    blocks: list[int],
    failed_at: Mapping[int, int] | None = None,
    durable: bool = False,
) -> None:
    """`failed_at` has the number of each failed row of the input, and of the samples that the shard has before it."""
    # A job does not sync it: the shard is synced, and a record lost to a power cut only means that its shard is made again.
    data = {"shard": shard.name, **commit.to_json(), "blocks": blocks}
    data |= {"failed_at": list(failed_at.items())} if failed_at else {}
    save_json(record_of(shard), data, scratch_of(shard.parent), durable)


def confirm_commit(shard: Location, commit: Commit) -> Commit | None:
    """The commit, with the file's present version, if the file has the recorded content. May read it all."""
    stat = shard.stat_or_none()
    if stat is None or stat.size != commit.size:
        return None
    if stat.version != commit.version and digest_of(shard.chunks(stat=stat)) != commit.digest:
        return None
    return commit._replace(version=stat.version)
