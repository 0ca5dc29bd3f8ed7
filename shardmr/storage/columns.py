"""The files that hold a shard's columns. docs/formats.md describes them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from shardmr.common.errors import MissingError, RefusedError, ShardmrError, StorageError, UsageError
from shardmr.common.threads import map_io
from shardmr.formats.cells import number_in
from shardmr.storage.cache import kind_folder, locked, mark_used, note_file
from shardmr.storage.commits import OURS, load_json, save_json, scratch_of, short_hash
from shardmr.storage.location import Location

FORMAT = 1
WRITTEN = "written"
"""In place of a code's hash, for the columns that the job which made the shard computed."""
DOWNLOADS = "downloads"
"""And for its notes of which URL and row each sample came from."""
CLUSTERS = ("places", "keys", "numbers", "firsts")
"""The columns that `distinct_near` stores."""
_MOST_COMPUTED = 64


def text_array(texts: Sequence[str]) -> Any:
    """NumPy's usual text has one width for all values. Where one long value would make that large, widths vary."""
    import numpy as np

    lengths = list(map(len, texts))
    is_compact = max(lengths, default=0) * len(lengths) <= max(4 * sum(lengths), 2**20)
    return np.array(texts, str if is_compact else getattr(np.dtypes, "StringDType", object))


def is_text(array: Any) -> bool:
    return array.dtype.kind in "UTO"


def spelled_numbers(texts: Any) -> Any:
    """An array of text as numbers, or None unless every value spells one."""
    import numpy as np

    numbers = list(map(number_in, texts.tolist()))
    return None if None in numbers else np.array(numbers)


@dataclass(frozen=True)
class StoredColumns:
    arrays: Mapping[str, Any]
    notes: Mapping[str, str] = field(default_factory=dict)
    """For a written column, the path that defines it. For a table's column that has no array, why not."""

    def encode(self) -> bytes:
        import msgpack

        columns = {
            name: array.tolist()
            if is_text(array)
            else {"dtype": array.dtype.str, "shape": array.shape, "data": array.tobytes()}
            for name, array in self.arrays.items()
        }
        return msgpack.packb(
            {"format": FORMAT, "columns": columns, "notes": self.notes}, unicode_errors="surrogatepass"
        )

    @classmethod
    def decode(cls, data: bytes, label: str) -> "StoredColumns | None":
        """None if the file is damaged, so that it is computed again."""
        import msgpack
        import numpy as np

        with suppress(ValueError, KeyError, TypeError):
            found = msgpack.unpackb(data, unicode_errors="surrogatepass")
            if found["format"] > FORMAT:
                raise ShardmrError(f"{label} has format {found['format']}, from a newer shardmr. Upgrade shardmr.")
            arrays = {
                name: text_array(own)
                if isinstance(own, list)
                else np.frombuffer(own["data"], own["dtype"]).reshape(own["shape"])
                for name, own in found["columns"].items()
            }
            return cls(arrays, found["notes"])
        return None


@dataclass(frozen=True)
class ColumnFiles:
    """Where the columns of one part are kept: beside its shard if that can be written, and otherwise in the cache."""

    content: str
    """Stands for the part's samples."""
    shard: Location | None
    cache_folder: str | None = None
    writes_beside: bool = True

    def load(self, code: str) -> StoredColumns | None:
        for file in self._files(code)[::-1]:
            if not file.is_local or os.path.exists(file.url):
                with suppress(MissingError, RefusedError):
                    if found := StoredColumns.decode(file.read(), file.label):
                        if not file.parent.parent.url.endswith(OURS):
                            mark_used(file.url)
                        return found
        return None

    def save(self, code: str, columns: StoredColumns) -> bool:
        """Whether any place took them."""
        for file in self._writable(code):
            with suppress(StorageError, UsageError):
                if self.shard and file.parent != _folder_of(self.shard):
                    note_file(self.shard, file.url)
                file.write(columns.encode(), durable=False)
                if self.shard and file.parent == _folder_of(self.shard):
                    _keep_only(self.shard, self.content, file.name)
                return True
        return False

    def publish(self, columns: StoredColumns, code: str = WRITTEN) -> None:
        """Store written columns, which could not be computed again."""
        assert self.shard
        self._files(code)[0].write(columns.encode(), scratch_of(self.shard.parent))

    def published_names(self) -> list[str]:
        return [self._files(code)[0].name for code in (WRITTEN, DOWNLOADS)]

    @contextmanager
    def computing(self, code: str, what: str) -> Iterator[None]:
        """Keeps the other ranks of a host, or of a shared file system, from computing the same."""
        with ExitStack() as stack:
            for file in self._writable(code):
                with suppress(OSError):
                    if file.is_local:
                        os.makedirs(file.parent.url, exist_ok=True)
                        stack.enter_context(
                            locked(f"{file.url}.lock", waiting_for=f"another process to compute {what}")
                        )
                        stack.callback(Location(f"{file.url}.lock").remove)  # whoever waits looks again, once it is in
                        break
            yield

    def folder(self) -> Location:
        """One that can be written, for the work of computing."""
        *beside, cached = self._files("probe")
        for file in beside:
            with suppress(StorageError, UsageError):
                file.write(b"", durable=False)
                file.remove()
                return file.parent.parent
        return cached.parent

    def _writable(self, code: str) -> list[Location]:
        return self._files(code)[0 if self.writes_beside else -1 :]

    def _files(self, code: str) -> list[Location]:
        name = f"{short_hash(self.content, code)}.columns"
        cached = kind_folder("columns", self.cache_folder) / name
        if self.shard is None or self.shard.is_signed:
            return [cached]
        return [_folder_of(self.shard) / name, cached]


def remove_outdated(replaced: Mapping[Location, str], present: Mapping[Location, str]) -> None:
    """Remove the columns of what a job has replaced or removed. Both mappings have each shard's digest."""
    in_use = set(present.values())
    listings = {folder: folder.entries() for folder in set(map(_folder_of, replaced))}
    for shard, digest in replaced.items():
        if (listed := listings[folder := _folder_of(shard)]) and digest not in in_use:
            for name in listed.keys() & ColumnFiles(digest, shard).published_names():
                (folder / name).remove()
            if f"{shard.name}.json" in listed:
                _keep_only(shard, present.get(shard), None)


def remove_clusters(location: Location) -> None:
    """What `distinct_near` stores for a shard has keys of other shards, and is out of date once any has changed."""
    folder = location / OURS / "columns"

    def remove_if_clusters(name: str) -> None:
        with suppress(MissingError):
            if b"\xa6places" in (folder / name).read(0, 32):
                stored = StoredColumns.decode((folder / name).read(), name)
                if stored and tuple(stored.arrays) == CLUSTERS:
                    (folder / name).remove()

    map_io(
        remove_if_clusters,
        [name for name in folder.entries() if name.endswith(".columns")],
        1 if folder.is_local else 16,
    )


def _folder_of(shard: Location) -> Location:
    return shard.parent / OURS / "columns"


def _keep_only(shard: Location, content: str | None, added: str | None) -> None:
    """A list names a shard's computed columns. Those of its earlier content go, and the oldest of too many."""
    listing = _folder_of(shard) / f"{shard.name}.json"
    earlier = load_json(listing) or {}
    names = [name for name in earlier.get("files", ()) if re.fullmatch(r"[0-9a-f]{16}\.columns", name)]
    kept = [name for name in names if name != added and earlier.get("content") == content]
    kept = [*kept, *filter(None, [added])][-_MOST_COMPUTED:]
    for name in set(names).difference(kept):
        (listing.parent / name).remove()
    if kept:
        save_json(listing, {"content": content, "files": kept}, durable=False)
    else:
        listing.remove()
