"""What a folder remembers of the samples that `remove` took out of it. It is hashes and numbers, and no sample's data.

*Tombstones* keep jobs from writing those samples again. A shard's *history* lets a saved loader state find its place.
"""

import functools
import hashlib
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from shardmr.common.errors import ShardmrError
from shardmr.common.threads import map_io
from shardmr.formats.names import is_meta, raw
from shardmr.storage.commits import FILTERED_BY, OURS, Ledger, load_json, save_json, scratch_of, short_hash
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location

REMOVED = f"{FILTERED_BY}remove"
"""The tally of the samples that are not in a shard for that reason."""
_NUMBERED = re.compile(r"(\d{5,}_)?\d{9,}")
_TOMBSTONES = re.compile(r"[0-9a-f]{16}\.keys\.json")


def may_be_row_number(key: str) -> bool:
    """Such a key names another sample once the rows before it change."""
    return bool(_NUMBERED.fullmatch(key))


def key_hash(key: str) -> str:
    return hashlib.sha256(raw(key)).hexdigest()[:32]


def payload_of(sample: Mapping[str, Any]) -> bytes:
    """A stored sample's largest field, by which it is known under another number."""
    fields = (sample[name] for name in sample if not is_meta(name))
    return max((own if isinstance(own, bytes) else raw(str(own)) for own in fields), key=len, default=b"")


def mark_of(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def url_mark(high: int, low: int) -> str:
    """Of the hashes that a job notes for a download."""
    return f"{high:016x}{low:016x}"


def url_marks_in(row: Mapping[str, Any]) -> list[str]:
    """For a row that has no such note, since it failed."""
    cells = (raw(own) if isinstance(own, str) else own for name, own in row.items() if not is_meta(name))
    return [mark_of(own.strip()) for own in cells if isinstance(own, bytes) and re.match(rb"(?i)\s*https?://", own)]


def folder_of(location: Location) -> Location:
    return location / OURS / "removed"


class Numbered(NamedTuple):
    """What is known of a removed sample whose key may be a row number."""

    shard: str
    origin: str | None
    """A hash of that shard's input at the time."""
    payload: str
    urls: Sequence[str]
    """If a job downloaded it, hashes that stand for its URL."""


@dataclass(frozen=True)
class Tombstones:
    """Those of one removal."""

    keys: Mapping[str, Sequence[str]]
    """Each with the marks of its sample's payload and URLs."""
    numbered: Mapping[str, Numbered] = field(default_factory=dict)
    """Both go by `key_hash`."""
    inputs: Collection[str] = ()
    """The hashes of the inputs of the folder's jobs, at the time."""
    only: Collection[str] | None = None
    """The shards that it is for, if those were not all of the folder's."""

    def is_for(self, shard: Location) -> bool:
        return self.only is None or shard.name in self.only

    def has(self, key: str) -> bool:
        return (hashed := key_hash(key)) in self.keys or hashed in self.numbered

    def save(self, folder: Location) -> None:
        data = {
            "keys": dict(sorted(self.keys.items())), "numbered": dict(sorted(self.numbered.items())), "inputs": sorted(self.inputs),
            "only": self.only and sorted(self.only),
        }  # fmt: skip
        save_json(folder_of(folder) / f"{short_hash(data)}.keys.json", data, scratch_of(folder))


def tombstones_in(location: Location, names: Collection[str] | None = None) -> list[Tombstones]:
    """`names` are those in its folder of removals, if that has been listed."""
    found = tombstone_names(folder_of(location).entries() if names is None else names)
    return [_tombstones(folder_of(location) / name) for name in found]


def tombstone_names(names: Collection[str]) -> tuple[str, ...]:
    return tuple(filter(_TOMBSTONES.fullmatch, names))


@functools.lru_cache(maxsize=1024)
def _tombstones(file: Location) -> Tombstones:
    """The file is named after its content."""
    if (data := load_json(file)) is None:
        raise ShardmrError(
            f"{file} is damaged, so removed samples could come back. Restore it, or delete it and remove again."
        )
    numbered = {key: Numbered(*own) for key, own in data["numbered"].items()}
    return Tombstones(data["keys"], numbered, data["inputs"], data["only"] and frozenset(data["only"]))


class Cut(NamedTuple):
    """One rewriting of a shard."""

    time: float
    """Of the removal, which is the same for all of its shards."""
    places: Sequence[int]
    summary: Sequence[Any]
    """The shard's before it, as in its index."""
    content: str
    """What its columns were filed under."""
    stat: Sequence[Any]
    """Its size and version."""
    digest: str
    """Of what it became."""


def history_file(shard: Location) -> Location:
    return folder_of(shard.parent) / f"{shard.name}.cuts.json"


def history_of(shard: Location) -> list[Cut]:
    """The oldest first."""
    return [Cut(*own) for own in (load_json(history_file(shard)) or {}).get("cuts", ())]


def histories(shards: Sequence[Location]) -> list[list[Cut]]:
    """With one request for a folder, and one for each shard that has any."""
    listed = {own: folder_of(own).entries() if own.can_list else None for own in {shard.parent for shard in shards}}

    def history(shard: Location) -> list[Cut]:
        names = listed[shard.parent]
        return (
            []
            if shard.is_signed or (names is not None and history_file(shard).name not in names)
            else history_of(shard)
        )

    return map_io(history, shards, max(map(io_threads, listed), default=1))


def without(
    ledger: Ledger, failed_at: Mapping[int, int] | None, places: Sequence[int]
) -> tuple[Ledger, dict[int, int] | None]:
    """A shard's account, and the places of its failed rows, once the samples at `places` are gone."""
    if count := len(places):
        tallies = ledger.tallies + {REMOVED: count}
        ledger = ledger._replace(written=ledger.written - count, filtered=ledger.filtered + count, tallies=tallies)
    return ledger, None if failed_at is None else {row: at - bisect_left(places, at) for row, at in failed_at.items()}
