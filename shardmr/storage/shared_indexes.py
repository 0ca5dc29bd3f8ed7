"""Indexes that all hosts share: beside the shards, or in a folder that the user names. docs/formats.md has the files."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shardmr.common.errors import RefusedError
from shardmr.common.threads import map_io
from shardmr.storage.commits import OURS, home_of, load_json, save_json
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard

_LISTING = "all.json"


class Entry(NamedTuple):
    """The file that an index was made of, and its summary."""

    name: str
    home: str
    size: int
    version: str
    summary: Sequence[Any]

    @classmethod
    def of(cls, shard: StoredShard, summary: Sequence[Any]) -> "Entry":
        return cls(
            shard.location.name, home_of(shard.location), shard.stat.size or 0, shard.stat.version or "", summary
        )

    def describes(self, shard: StoredShard) -> bool:
        return (self.home, self.size, self.version) == (home_of(shard.location), shard.stat.size, shard.stat.version)

    def file_in(self, folder: Location) -> Location:
        return folder / f"{self.name}.{self.home}.json"


def folder_of(shard: StoredShard) -> Location | None:
    if shard.is_once or not shard.indexes:
        return None
    if isinstance(shard.indexes, Location):
        return shard.indexes
    return None if shard.location.is_signed else shard.location.parent / OURS / "index"


def load(folder: Location, like: Entry) -> tuple[Entry, list[int]] | None:
    """The index of the shard with this name and home, as an entry and the samples' lengths in blocks."""
    data = _load(like.file_in(folder))
    with suppress(KeyError):
        return Entry(*(data[name] for name in Entry._fields)), data["blocks"]
    return None


def save(folder: Location, entry: Entry, blocks: Sequence[int]) -> None:
    save_json(entry.file_in(folder), {**entry._asdict(), "blocks": blocks}, durable=False)


def listed(shards: Sequence[StoredShard]) -> list[list[Entry]]:
    """For each shard, the entries with its name, oldest first. It takes one request for a whole folder."""
    folders = list(map(folder_of, shards))
    distinct = [folder for folder in dict.fromkeys(folders) if folder]
    by_name: dict[tuple[Location | None, str], list[Entry]] = {}
    for folder, entries in zip(distinct, map_io(_listing, distinct), strict=True):
        for entry in entries:
            by_name.setdefault((folder, entry.name), []).append(entry)
    return [by_name.get((folder, shard.location.name), []) for folder, shard in zip(folders, shards, strict=True)]


def add_to_listing(folder: Location, entries: Iterable[Entry]) -> None:
    """If two runs do this at once, one's entries may be lost. Their indexes are then found one by one."""
    new = {entry[:2]: entry for entry in entries}
    save_json(folder / _LISTING, {"shards": [*(own for own in _listing(folder) if own[:2] not in new), *new.values()]})


def _listing(folder: Location) -> list[Entry]:
    return [Entry(*entry) for entry in _load(folder / _LISTING).get("shards", ())]


def _load(file: Location) -> Mapping[str, Any]:
    with suppress(RefusedError):  # without the right to list a bucket, that is its answer for a missing file
        return load_json(file) or {}
    return {}
