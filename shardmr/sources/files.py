"""Loose files as samples."""

import logging
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardmr.common.arguments import checked_count
from shardmr.common.errors import MissingError, TableError, UsageError
from shardmr.common.threads import Concurrency, bounded_map
from shardmr.formats import codecs
from shardmr.formats.names import NAME_FIELD, is_meta, raw, split_path
from shardmr.ops.fingerprint import digest
from shardmr.sources import class_folders
from shardmr.sources.base import Part, RandomAccessPart, Samples, Source
from shardmr.sources.dotted_names import joining_dotted_fields, split_at_first_dot
from shardmr.sources.table_formats.table_file import Dialect
from shardmr.sources.tables import TablePart
from shardmr.storage.backends.base import Stat
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.job_files import Folder, io_threads
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

Classes = Iterable[str] | Mapping[str, int] | Literal[False]

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_RESERVED = re.compile(r"__[^/]*__(/|$)")  # other tar readers skip these
_SHARD_BYTES = 10**9
_MAX_DEPTH = 40

logger = logging.getLogger("shardmr")


class _Entry(NamedTuple):
    key: str
    files: dict[str, tuple[str, Stat]]  # field -> path below the folder
    extra: dict[str, Any]


class FilesPart(RandomAccessPart):
    def __init__(self, folder: Location, number: int, entries: Sequence[_Entry], first: int, skipped: int) -> None:
        """`skipped` is the number of files in the folder that are in no sample. The first part counts them."""
        super().__init__(f"{folder}, samples", number, entries, first)
        self._skipped = 0 if number else skipped
        self._folder, self.is_nearby = folder, folder.is_local

    def origin(self, folder: Location) -> Origin:
        listed = [
            (key, [(path, *stat[:2]) for path, stat in files.values()], {name: _hashed(more[name]) for name in more})
            for key, files, more in self.entries
        ]
        return Origin("", digest(listed))

    def nbytes(self) -> int:
        return sum(stat.size or 0 for entry in self.entries for _, stat in entry.files.values())

    def sample(self, at: int) -> Any:
        key, files, extra = self.entries[at]
        fields = {field: (self._folder / path).read() for field, (path, _) in files.items()}
        return {"__key__": key, "__url__": self._folder.label, **fields, **extra}

    def samples(self, context: ReadContext) -> Samples:
        context.skipped += self._skipped
        if self._folder.is_local:
            yield from super().samples(context)
            return
        threads = io_threads(self._folder)
        for sample in bounded_map(
            self.sample, range(len(self.entries)), Concurrency(threads, 2 * threads), check=context.check
        ):
            context.consumed += 1
            yield sample


def _hashed(value: Any) -> Any:
    """A value of a metadata table as commit records hash it: within a class of one of these names."""
    return _HASHED_AS[type(value)](value) if type(value) in _HASHED_AS else value


_HASHED_AS: dict[type, Any] = {
    kind: type(name, (int if kind is bool else kind,), {})
    for kind, name in {
        int: "_IntCell",
        float: "_FloatCell",
        list: "_ListCell",
        dict: "_DictCell",
        bool: "BoolCell",
    }.items()
}


def checked_classes(classes: Classes | None) -> tuple[tuple[str, int], ...] | None:
    """Each class folder's name with its number. There are none for False."""
    if classes is None or classes is False:
        return None if classes is None else ()
    names = classes.split() if isinstance(classes, str) else list(classes) if isinstance(classes, Iterable) else []
    are_names = not isinstance(classes, set | frozenset) and all(isinstance(name, str) for name in names)
    if not names or not are_names or len(set(names)) < len(names):
        raise UsageError('classes= lists the class folders in order, once each, as in classes=["cat", "dog"].')
    if isinstance(classes, Mapping):
        return tuple((name, checked_count(f"classes[{name!r}]", classes[name], 0)) for name in names)
    return tuple((name, number) for number, name in enumerate(names))


@dataclass(frozen=True)
class Files(Source):
    folder: Location
    per_shard: int
    classes: tuple[tuple[str, int], ...] | None = None
    dotted_fields: bool | None = None
    metadata: bool | None = None

    def __str__(self) -> str:
        return f"from_files({self.folder})"

    def home(self) -> Location:
        return self.folder

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        if not self.folder.stat().is_folder:
            raise UsageError(f"{self.folder} is a file, not a folder. For a shard, use read.")
        litter: list[str] = []
        found = dict(_walk(self.folder, "", own, litter))
        files = {path: stat for path, stat in found.items() if not stat.is_folder}
        subfolders = found.keys() - files.keys()
        tables = {path: files.pop(path) for path in self._metadata_in(files)}
        entries = self._entries(files, subfolders)
        if tables:
            _add_metadata(self.folder, tables, entries)
        if not entries:
            raise MissingError(f"{self.folder} holds no files with an extension. Check the name.")
        skipped = len(litter) + len(files) - sum(len(entry.files) for entry in entries)
        parts: list[Part] = []
        first = size = 0
        for end, entry in enumerate(entries, 1):
            size += sum(stat.size or 0 for _, stat in entry.files.values())
            if end - first == self.per_shard or size >= _SHARD_BYTES or end == len(entries):
                parts.append(FilesPart(self.folder, len(parts), entries[first:end], first, skipped))
                first, size = end, 0
        return parts

    def _metadata_in(self, files: Mapping[str, Stat]) -> list[str]:
        """The tables that describe the files. One that shares its stem with another kind of file is part of a sample."""
        found = [path for path in files if posixpath.basename(path).lower() in _METADATA and self.metadata is not False]
        stems = {split_path(path)[0] for path in files.keys() - set(found)} if found else set()
        found = [path for path in found if split_path(path)[0] not in stems]
        if self.metadata and not found:
            raise MissingError(f"{self.folder} holds none of {', '.join(_METADATA)}. Leave metadata= out.")
        return found

    def _entries(self, files: dict[str, Stat], subfolders: set[str]) -> list[_Entry]:
        names = {path: (split_at_first_dot if self.dotted_fields else split_path)(path) for path in files}
        if self.dotted_fields is None:
            names = joining_dotted_fields(self.folder, names)
        label = self._labeller({path: field for path, (_, field) in names.items()}, subfolders)
        strays = [
            path for path, (_, field) in names.items() if not field or is_meta(field) or (label and "/" not in path)
        ]
        if len(bare := [path for path in strays if not names[path][1]]) > max(len(files) / 2, 2):
            raise UsageError(
                f"Most files in {self.folder} have no extension, such as {bare[0]}, and a field is named by its extension. "
                "Rename them, or list them in a table and use from_table(files=)."
            )
        if strays:
            logger.warning(
                "%s: leaving out %d files that have no extension or lie beside the class folders, such as %s",
                self.folder, len(strays), strays[0],
            )  # fmt: skip
        samples: list[tuple[str, dict[str, tuple[str, Stat]]]] = []
        latest: dict[str, dict[str, tuple[str, Stat]]] = {}
        for path in sorted(files.keys() - set(strays)):
            stem, field = names[path]
            if stem not in latest or field in latest[stem]:  # a.jpg and a.JPG are two samples
                latest[stem] = {}
                samples.append((stem, latest[stem]))
            latest[stem][field] = (path, files[path])
        keys = _safe_keys([stem for stem, _ in samples])
        is_renamed = any(key != stem for key, (stem, _) in zip(keys, samples, strict=True))
        entries = []
        for key, (stem, found) in zip(keys, samples, strict=True):
            number = label(stem) if label and "cls" not in found else None
            extra = {} if number is None else {"cls": b"%d" % number}
            if is_renamed:  # for every sample, so that all have the same fields
                extra[NAME_FIELD] = raw(next(iter(found.values()))[0])
            entries.append(_Entry(key, found, extra))
        return entries

    def _labeller(self, fields: Mapping[str, str], subfolders: set[str]) -> class_folders.Labeller | None:
        nested = sum("/" in path for path in fields)
        if self.classes and not nested:
            raise UsageError(f"{self.folder} has no files in subfolders, so classes= cannot apply. Check the folder.")
        if self.classes is not None:
            return class_folders.by_names(self.folder, dict(self.classes)) if self.classes else None
        # Beside class folders there may be a README, a table of labels or a preview, but not most of the samples.
        kinds = {field for path, field in fields.items() if "/" in path}
        if nested > sum(
            "/" not in path and (field in kinds or codecs.is_image(field)) for path, field in fields.items()
        ):
            return class_folders.by_order(self.folder, subfolders)
        if nested:
            logger.warning("%s: most files lie outside its subfolders, so those are not taken for classes", self.folder)
        return None


def _walk(location: Location, prefix: str, own: OwnOutputs | None, litter: list[str]) -> Iterator[tuple[str, Stat]]:
    """Each file, and the folders that may be classes. Hidden files and the like go to `litter`."""
    if prefix.count("/") > _MAX_DEPTH:
        raise UsageError(f"{location} lies over {_MAX_DEPTH} folders deep. Remove the link that leads in a circle.")
    folder = Folder(location)
    outputs = own(folder) if own and ".shardmr" in folder.files else set()
    for name, stat in sorted(folder.files.items()):
        if name.startswith(".") or name in outputs or name.lower() in ("__macosx", "thumbs.db", "desktop.ini"):
            litter += [] if name in outputs or stat.is_folder else [prefix + name]
            continue
        if not stat.is_folder:
            yield prefix + name, stat
        elif not (own and (inner := Folder(location / name)).jobs and inner.files.keys() <= {".shardmr", *own(inner)}):
            if prefix.count("/") < 2:  # an empty class still has its number, also below a split
                yield prefix + name, stat
            yield from _walk(location / name, f"{prefix}{name}/", own, litter)


def _add_metadata(folder: Location, tables: Mapping[str, Stat], entries: list[_Entry]) -> None:
    """Give each sample the columns of the row whose `file_name` is one of its files."""
    by_path = {path: entry for entry in entries for path, _ in entry.files.values()}
    described: set[str] = set()
    idle = []
    for path, stat in tables.items():
        for row in _metadata_rows(folder / path, stat):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(path), row["__key__"].replace("\\", "/")))
            if not (entry := by_path.get(name)):
                idle.append(name)
                continue
            if entry.key in described:
                raise TableError(f'{folder / path} has two rows for the sample "{entry.key}". Keep one, or use join.')
            if clash := entry.files.keys() & row.keys():
                raise TableError(
                    f'{folder / path} has a column "{min(clash)}", as is a file of "{entry.key}". Rename it.'
                )
            entry.extra.update({column: value for column, value in row.items() if not is_meta(column)})
            described.add(entry.key)
    if idle and not described:
        raise TableError(
            f"No row of {folder / next(iter(tables))} names a file there. The first has the file_name {idle[0]!r}, and "
            "those start at the table's folder."
        )
    if idle:
        logger.warning("%s: %d rows of its metadata name no sample's file, such as %r", folder, len(idle), idle[0])
    if bare := [entry.key for entry in entries if entry.key not in described]:
        logger.warning("%s: %d samples have no row in its metadata, such as %r", folder, len(bare), bare[0])


def _metadata_rows(table: Location, stat: Stat) -> Samples:
    try:
        yield from TablePart(StoredShard(table, stat), 0, Dialect("file_name")).samples(ReadContext())
    except TableError as error:
        words = str(error).partition(" Check key=")[0]
        raise TableError(f"{words} If it does not describe the files, pass metadata=False (--no-metadata).") from None


def _safe_keys(stems: list[str]) -> list[str]:
    """Unique keys without a dot in their last part. A stem that is safe already stays as it is."""
    taken, used, keys = set(stems), set(), []
    for stem in stems:
        folder, slash, name = stem.rpartition("/")
        base = key = folder + slash + name.replace(".", "_")
        if _RESERVED.match(key):
            base = key = "k" + key
        number = 1
        while key in used or (key != stem and key in taken):
            number += 1
            key = f"{base}_{number}"
        used.add(key)
        keys.append(key)
    return keys
