"""Within a task, takes what an earlier run has downloaded in place of asking for it again.

Each stored sample has three hashes: two for its URL, and one for the rest of the row that it was made from.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from shardmr.common.errors import FieldError, JobError, SampleError, ShardmrError
from shardmr.formats import codecs
from shardmr.formats.names import is_meta, raw
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.formats.tar.writer import Packed, pack
from shardmr.ops.failures import Caught, Failure
from shardmr.run.tasks.removed_samples import RemovedSamples
from shardmr.storage.columns import StoredColumns
from shardmr.storage.location import Location
from shardmr.storage.removals import mark_of, url_mark

if TYPE_CHECKING:
    from shardmr.ops.fetch.op import Fetch

Hashes = tuple[int, int, int]
INDEX_ROWS = 7
"""An index is this many rows of 64-bit numbers: the hashes, the shard, and the sample's number, start and end in it."""
UNCLAIMED = "rows failed that may have had a download"
"""The tally of the failures in a rerun that are not those of new URLs, as of a row that cannot be read."""
_MOST_AHEAD = 8 * 2**20


@dataclass(frozen=True)
class Downloads:
    """What a job's tasks know of its `fetch`."""

    fetch: "Fetch"
    changes_only_download: bool
    """Whether the later ops neither read nor change the other fields."""
    has_columns: bool
    index: Location | None = None
    """Of the earlier shards, which lie beside it."""


def hashes_of(fetch: "Fetch", row: Any) -> Hashes | None:
    """None for a row without a URL. A row that cannot be stored as it is has the hash 0, which matches no other."""
    try:
        url = xxhash.xxh3_128_intdigest(ascii(fetch.wanted(row)).encode())
    except FieldError:
        return None
    whole = 0
    with suppress(FieldError, TypeError):
        whole = xxhash.xxh3_64_intdigest(pack({**{name: row[name] for name in sorted(row)}, "__key__": "k"})[2])
    return url >> 64, url & (2**64 - 1), whole


def _with_key(row_hash: int, key: Any) -> int:
    return row_hash and row_hash ^ xxhash.xxh3_64_intdigest(ascii(key).encode())


@functools.lru_cache(maxsize=1)
def _index(file: Location) -> Any:
    import numpy as np

    numbers = np.memmap(file.url, "<u8", "r") if file.is_local else np.frombuffer(file.read(), "<u8")
    return np.asarray(numbers).reshape(INDEX_ROWS, -1)


class _Entry(NamedTuple):
    row: int
    shard: int
    number: int
    start: int
    end: int


class _Withheld(NamedTuple):
    origin: Any
    entry: _Entry
    key: Any
    """The sample's new key, or None if it keeps the stored one."""
    row: Mapping[str, Any] | None
    """The new fields, if only the download is reused."""


class DownloadReuse:
    """Rows that need no download leave the stages before `fetch`, and their results join the others at the end.

    A pair is a row's origin, which has its `position` in the part, then its value, and its place for random draws.
    """

    def __init__(self, downloads: Downloads, encode: Callable[[Any], Any], removed: RemovedSamples | None) -> None:
        self._removed = removed
        self.notes: dict[str, Hashes] = {}
        """For the key of each result."""
        self.failed_new_urls = 0
        self.keys: list[str] = []
        self._downloads, self._encode = downloads, encode
        self._rows: dict[int, tuple[Hashes, Any]] = {}
        self._known: set[int] = set()
        self._withheld: deque[_Withheld] = deque()
        self._parse = SampleParser()
        self._held = 0, 0, b""
        self._columns = functools.lru_cache(maxsize=4)(self._columns_of)

    def to_download(self, pairs: Iterator[Any], count: Callable[[bool], None]) -> Iterator[Any]:
        """`count` is called for each row that is withheld, with whether that is for good."""
        for pair in pairs:
            origin, row, _ = pair
            if hashes := hashes_of(self._downloads.fetch, row):
                if self._removed and self._removed.has_download(row.get("__key__"), self._url_marks(row, hashes)):
                    count(True)
                    continue
                self._rows[origin.position] = hashes, row.get("__key__")
                if entries := self._entries(hashes):
                    if withheld := self._reusable(origin, row, hashes[2], entries):
                        origin.sample = None
                        self._withheld.append(withheld)
                        count(False)
                        continue
                    self._known.add(origin.position)
            yield pair

    def _url_marks(self, row: Any, hashes: Hashes) -> tuple[str, str]:
        return url_mark(*hashes[:2]), mark_of(raw(self._downloads.fetch.wanted(row)[0].strip()))

    def note_failure(self, position: int, failure: Failure, is_download: bool) -> None:
        """Raises if the row had a download, and its URL is dead now."""
        self.failed_new_urls += position in self._rows and position not in self._known
        if is_download and position in self._known and (index := self._downloads.index):
            raise JobError(
                f"{str(failure.error()).splitlines()[0]}\nAn earlier run downloaded that URL, but its row or its key "
                "has changed, and the ops after fetch need the original. The job stops so as not to lose the sample, "
                f"which is kept in {index.parent}. Put the row back as it was, or take it out; or pass "
                'existing="overwrite" to download everything anew.'
            )

    def unclaimed(self, failed: int) -> dict[str, int]:
        return (
            {UNCLAIMED: failed - self.failed_new_urls}
            if self._downloads.index and failed > self.failed_new_urls
            else {}
        )

    def with_reused(self, pairs: Iterator[Any]) -> Iterator[Any]:
        """The encoded results, with those of the withheld rows in their places."""
        for pair in pairs:
            while self._withheld and self._withheld[0].origin.position < pair[0].position:
                yield self._noted(self._result(self._withheld.popleft()))
            yield self._noted(pair)
        while self._withheld:
            yield self._noted(self._result(self._withheld.popleft()))

    def listing(self, values: Iterator[Any]) -> Iterator[Any]:
        """The values that go into the shard, whose `keys` it notes."""
        for value in values:
            self.keys.append(self._packed(value)[0])
            yield value

    def _packed(self, value: Any) -> Packed:
        return value[0] if self._downloads.has_columns else value

    def _entries(self, hashes: Hashes) -> list[_Entry]:
        if self._downloads.index is None:
            return []
        index = _index(self._downloads.index)
        high = index.dtype.type(hashes[0])
        found = index[1:, index[0].searchsorted(high) : index[0].searchsorted(high, "right")]
        return [_Entry(*own) for own in found[1:, found[0] == index.dtype.type(hashes[1])].T[-256:].tolist()]

    def _reusable(self, origin: Any, row: Any, row_hash: int, entries: Sequence[_Entry]) -> _Withheld | None:
        downloads, key = self._downloads, row.get("__key__")
        if not (row_hash and isinstance(key, str)) or downloads.fetch.to in row.keys() - {downloads.fetch.url.lower()}:
            return None
        for entry in entries:
            if entry.row in (row_hash, _with_key(row_hash, key)):
                return _Withheld(origin, entry, key if entry.row == row_hash else None, None)
        has_other_images = any(codecs.is_image(name) for name in row if not is_meta(name))
        if downloads.changes_only_download and not has_other_images:
            return _Withheld(origin, entries[-1], key, row)
        return None

    def _result(self, withheld: _Withheld) -> Any:
        origin, entry, key, row = withheld
        stored, to = self._parse(self._read(entry), str(self._file(entry, "tar"))), self._downloads.fetch.to
        try:
            if row is not None:
                return origin, self._encode({**row, to: stored[to]}), None
            packed = pack(stored if key is None else {**stored, "__key__": key})
        except Exception as error:
            raise SampleError(f'Sample "{key}" cannot be written: {Caught.of(error).summary}') from error
        if not self._downloads.has_columns:
            return origin, packed, None
        return origin, (packed, (packed[0], *self._columns(entry.shard)[entry.number])), None

    def _noted(self, pair: Any) -> Any:
        """A result that depends on its key can be reused only for the same key."""
        packed = self._packed(pair[1])
        if (own := self._rows.pop(pair[0].position, None)) is not None:
            (*url, row), key = own
            is_free = self._downloads.changes_only_download or not self._holds_its_key(packed)
            self.notes[packed[0]] = url[0], url[1], row if is_free and key == packed[0] else _with_key(row, key)
        return pair

    def _holds_its_key(self, packed: Packed) -> bool:
        key, values = raw(packed[0]), (value for name, value in self._parse(packed[2], "").items() if not is_meta(name))
        return any(key in (value if isinstance(value, bytes) else raw(str(value))) for value in values)

    def _file(self, entry: _Entry, kind: str) -> Location:
        assert self._downloads.index
        return self._downloads.index.parent / f"{entry.shard:016x}.{kind}"

    def _read(self, entry: _Entry) -> bytes:
        """Rows mostly keep their order, so each read that follows on the last takes more."""
        shard, start, data = self._held
        if not (shard == entry.shard and start <= entry.start and entry.end <= start + len(data)):
            follows = shard == entry.shard and start <= entry.start <= start + 2 * len(data)
            end = entry.end + (min(2 * len(data), _MOST_AHEAD) if follows else 0)
            file = self._file(entry, "tar")
            start, data = entry.start, file.read(entry.start, min(end, _size_of(file)))
            self._held = entry.shard, start, data
        return data[entry.start - start : entry.end - start]

    def _columns_of(self, shard: int) -> list[tuple[Any, ...]]:
        file = self._file(_Entry(0, shard, 0, 0, 0), "columns")
        if (stored := StoredColumns.decode(file.read(), file.label)) is None:
            raise ShardmrError(f'{file} is damaged. Pass existing="overwrite" to download everything anew.')
        return list(zip(*(array.tolist() for array in stored.arrays.values()), strict=True))


@functools.lru_cache(maxsize=256)
def _size_of(file: Location) -> int:
    """These files are named after their content."""
    return file.stat().size or 0
