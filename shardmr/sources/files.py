"""Loose files as samples."""

import logging
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmr.errors import MissingError, UsageError
from shardmr.formats import codecs
from shardmr.formats.names import is_litter, is_meta, raw
from shardmr.ops.fingerprint import digest
from shardmr.sources.base import Part, RandomAccessPart, Samples, Source
from shardmr.storage.backends.base import Stat
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.job_files import Folder, io_threads
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext
from shardmr.threads import Concurrency, bounded_map

NAME_FIELD = "name.txt"
_SHARD_BYTES = 10**9
_MAX_DEPTH = 40

logger = logging.getLogger("shardmr")


class _Entry(NamedTuple):
    key: str
    files: dict[str, tuple[str, Stat]]  # field -> path below the folder
    extra: dict[str, bytes]


class FilesPart(RandomAccessPart):
    def __init__(self, folder: Location, number: int, entries: Sequence[_Entry], first: int) -> None:
        super().__init__(f"{folder}, samples", number, entries, first)
        self._folder, self.is_nearby = folder, folder.is_local

    def origin(self, folder: Location) -> Origin:
        listed = [
            (key, [(path, *stat[:2]) for path, stat in files.values()], more) for key, files, more in self.entries
        ]
        return Origin("", digest(listed))

    def nbytes(self) -> int:
        return sum(stat.size or 0 for entry in self.entries for _, stat in entry.files.values())

    def sample(self, at: int) -> Any:
        key, files, extra = self.entries[at]
        fields = {field: (self._folder / path).read() for field, (path, _) in files.items()}
        return {"__key__": key, "__url__": self._folder.label, **fields, **extra}

    def samples(self, context: ReadContext) -> Samples:
        if self._folder.is_local:
            yield from super().samples(context)
            return
        threads = io_threads(self._folder)
        for sample in bounded_map(
            self.sample, range(len(self.entries)), Concurrency(threads, 2 * threads), check=context.check
        ):
            context.consumed += 1
            yield sample


@dataclass(frozen=True)
class Files(Source):
    folder: Location
    per_shard: int

    def __str__(self) -> str:
        return f"from_files({self.folder})"

    def home(self) -> Location:
        return self.folder

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        if not self.folder.stat().is_folder:
            raise UsageError(f"{self.folder} is a file, not a folder. For a shard, use read.")
        found = dict(_walk(self.folder, "", own))
        files = {path: stat for path, stat in found.items() if not stat.is_folder}
        entries = _entries(self.folder, files, sorted(found.keys() - files.keys()))
        if not entries:
            raise MissingError(f"{self.folder} holds no files with an extension. Check the name.")
        parts: list[Part] = []
        first = size = 0
        for end, entry in enumerate(entries, 1):
            size += sum(stat.size or 0 for _, stat in entry.files.values())
            if end - first == self.per_shard or size >= _SHARD_BYTES or end == len(entries):
                parts.append(FilesPart(self.folder, len(parts), entries[first:end], first))
                first, size = end, 0
        return parts


def _walk(location: Location, prefix: str, own: OwnOutputs | None) -> Iterator[tuple[str, Stat]]:
    if prefix.count("/") > _MAX_DEPTH:
        raise UsageError(f"{location} lies over {_MAX_DEPTH} folders deep. Remove the link that leads in a circle.")
    folder = Folder(location)
    outputs = own(folder) if own and ".shardmr" in folder.files else set()
    for name, stat in sorted(folder.files.items()):
        if name.startswith(".") or name in outputs or name.lower() in ("__macosx", "thumbs.db", "desktop.ini"):
            continue
        if not stat.is_folder:
            yield prefix + name, stat
        elif not (own and (inner := Folder(location / name)).jobs and inner.files.keys() <= {".shardmr", *own(inner)}):
            if not prefix:  # an empty class still has its number
                yield name, stat
            yield from _walk(location / name, f"{prefix}{name}/", own)


def _split(path: str) -> tuple[str, str]:
    """A file's stem and field."""
    is_zipped = path.lower().endswith(".gz") and "." in posixpath.basename(path[:-3])
    stem, extension = posixpath.splitext(path[:-3] if is_zipped else path)
    field = extension[1:].lower() + (".gz" if is_zipped else "")
    return stem, "jpg" if field == "jpeg" else field


def _entries(folder: Location, files: dict[str, Stat], subfolders: list[str]) -> list[_Entry]:
    fields = {path: _split(path)[1] for path in files}
    nested = sum("/" in path for path in files)
    # Beside class folders there may be a README, a table of labels or a preview, but not most of the samples.
    kinds = {field for path, field in fields.items() if "/" in path}
    has_classes = nested > sum(
        "/" not in path and (field in kinds or codecs.is_image(field)) for path, field in fields.items()
    )
    if nested and not has_classes:
        logger.warning("%s: most files lie outside its subfolders, so those are not taken for classes", folder)
    strays = [
        path for path, field in fields.items() if not field or is_meta(field) or (has_classes and "/" not in path)
    ]
    if strays:
        logger.warning(
            "%s: leaving out %d files that have no extension or lie beside the class folders, such as %s",
            folder, len(strays), strays[0],
        )  # fmt: skip
    samples: list[tuple[str, dict[str, tuple[str, Stat]]]] = []
    latest: dict[str, dict[str, tuple[str, Stat]]] = {}
    for path in sorted(files.keys() - set(strays)):
        stem, field = _split(path)
        if stem not in latest or field in latest[stem]:  # a.jpg and a.JPG are two samples
            samples.append((stem, latest.setdefault(stem, {}) if stem not in latest else {}))
            latest[stem] = samples[-1][1]
        latest[stem][field] = (path, files[path])
    keys = _safe_keys([stem for stem, _ in samples])
    is_renamed = any(key != stem for key, (stem, _) in zip(keys, samples, strict=True))
    classes = {name: n for n, name in enumerate(subfolders)}
    entries = []
    for key, (stem, found) in zip(keys, samples, strict=True):
        extra = {"cls": b"%d" % classes[stem.partition("/")[0]]} if has_classes and "cls" not in found else {}
        if is_renamed:  # for every sample, so that all have the same fields
            extra[NAME_FIELD] = raw(next(iter(found.values()))[0])
        entries.append(_Entry(key, found, extra))
    return entries


def _safe_keys(stems: list[str]) -> list[str]:
    """Unique keys without a dot in their last part. A stem that is safe already stays as it is."""
    taken, used, keys = set(stems), set(), []
    for stem in stems:
        folder, slash, name = stem.rpartition("/")
        base = key = folder + slash + name.replace(".", "_")
        if is_litter(raw(key)):
            base = key = "k" + key
        number = 1
        while key in used or (key != stem and key in taken):
            number += 1
            key = f"{base}_{number}"
        used.add(key)
        keys.append(key)
    return keys
