"""Find the tables that a path names, and the columns that Hive-style folders such as `lang=en/` stand for."""

import functools
import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from shardmr.common.errors import JobError, MissingError, UsageError, printable
from shardmr.common.threads import map_io
from shardmr.formats import codecs
from shardmr.sources.table_formats.choice import SUFFIXES
from shardmr.storage.job_arrays import JobArray
from shardmr.storage.job_files import Folder, io_threads
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard

_MAX_DEPTH, _NAMED = 40, 10
_PACKING = re.compile(r"\.(gz|gzip|zstd?|bz2|xz)$")
_OF_JOBS = re.compile(r"\.(parquet|jsonl|ndjson)\b", re.IGNORECASE)
_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_table(name: str) -> bool:
    return _PACKING.sub("", name.lower()).endswith(SUFFIXES) or is_parquet(name)


def is_parquet(name: str) -> bool:
    """Some writers name the compression within the file after its extension."""
    return bool(re.search(r"\.(parquet|pq)(\.(snappy|gzip|gz|br|brotli|lz4|zstd?))?$", name.lower()))


def find_tables(
    items: Sequence[tuple[Location, bool]], recursive: bool, names_files: bool = False, lazily: bool = False
) -> list[tuple[StoredShard, dict[str, Any]]]:
    """Each file, with the columns that its folders give it. With `names_files`, media and folders lie there by design.

    `lazily` takes a remote name such as a.parquet for a file without asking, and leaves its `Stat` empty.
    """
    files: list[Location] = []
    roots, whole = [], set[Location]()
    for location, is_glob in items:
        is_taken = lazily and len(items) > 1 and not location.is_local and is_table(location.name)
        is_folder = not (is_glob or is_taken) and location.stat().is_folder
        found = location.glob() if is_glob else [location]
        if is_folder or (is_glob and recursive):
            others: list[str] = []
            found = [own for at in found for own in (_walk(at, recursive, 0, others) if at.stat().is_folder else [at])]
            if any(not file.name.endswith(".json") for file in found):  # then those are side files
                others += [file.label for file in found if file.name.endswith(".json")]
                found = [file for file in found if not file.name.endswith(".json")]
            others = [name for name in others if not (names_files and _may_be_named(name))]
            if found and others:
                _name_left_out(location.label, tuple(name.removeprefix(f"{location.label}/") for name in others))
        if not found:
            hint = " For its subfolders, pass recursive=True." * (is_folder and not recursive)
            raise MissingError(f"{location} names no table. Check it, and the working directory.{hint}")
        files += found
        whole |= {file.parent for file in found if _OF_JOBS.search(file.name)} if is_folder or is_glob else set()
        fixed = re.split(r"[*?\[]", location.label)[0] if is_glob else location.label
        roots.append((fixed if is_folder else posixpath.dirname(fixed)).split("/"))
    map_io(check_finished, whole, io_threads(files[0]))
    depth = len(posixpath.commonprefix(roots))
    if lazily and not (files[0].is_local or files[0].is_stream):
        stored = list(map(StoredShard, files))
    else:
        stored = map_io(lambda file: StoredShard(file, file.stat()), files, io_threads(files[0]))
    return list(zip(stored, _partitions(files, depth), strict=True))


def _may_be_named(name: str) -> bool:
    is_media = codecs.is_image(name) or codecs.extension(name) in (*codecs.AUDIO_EXTENSIONS, *codecs.VIDEO_EXTENSIONS)
    return is_media or name.endswith("/")


@functools.lru_cache(maxsize=64)  # so that it is said once
def _name_left_out(folder: str, names: tuple[str, ...]) -> None:
    more = f", and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
    hint = " For subfolders, pass recursive=True." * any(name.endswith("/") for name in names)
    logging.getLogger("shardmr").warning(
        "%s: leaving out %s%s. To read any as a table, name it or match it with a glob.%s",
        folder, printable(", ".join(names[:_NAMED])), more, hint,
    )  # fmt: skip


def check_finished(location: Location, is_wanted: Callable[[str], bool] = is_table) -> None:
    """What a job has yet to finish, or has lost since, must not pass for the whole."""
    folder = Folder(location)
    if (array := JobArray.in_folder(folder)) and array.absent:
        raise JobError(array.refusal(folder, "or name the files that you want"))
    for job in folder.jobs:
        outputs = list(filter(is_wanted, job.header.outputs))
        if outputs and (folder.is_unfinished(job) or folder.first_halves or not folder.files.keys() >= set(outputs)):
            raise JobError(
                f"{location} holds an unfinished job, or has lost some of its {len(outputs):,} files, so reading it "
                "would miss some of the data. Run the job again, or name the files that you want."
            )


def _walk(folder: Location, recursive: bool, depth: int, others: list[str]) -> Iterator[Location]:
    """The tables in a folder. What else it has, and is not hidden, goes to `others`."""
    if depth > _MAX_DEPTH:
        raise UsageError(f"{folder} lies over {_MAX_DEPTH} folders deep. Remove the link that leads in a circle.")
    entries = {name: stat for name, stat in sorted(folder.entries().items()) if name[0] not in "._"}
    has_tables = any(
        is_table(name) and not stat.is_folder and not name.endswith(".json") for name, stat in entries.items()
    )
    for name, stat in entries.items():
        if not stat.is_folder and is_table(name):
            yield folder / name
        elif stat.is_folder and (recursive or ("=" in name and not has_tables)):
            yield from _walk(folder / name, recursive, depth + 1, others)
        else:
            others.append((folder / name).label + "/" * stat.is_folder)


def _partitions(files: Sequence[Location], depth: int) -> list[dict[str, Any]]:
    """Only folders below `depth` count. A column is of whole numbers if all its values are."""
    found: list[dict[str, Any]] = []
    for file in files:
        pairs = (name.partition("=") for name in file.label.split("/")[depth:-1] if not file.is_stream)
        found.append({unquote(name).lower(): unquote(value) for name, equals, value in pairs if name and equals})
    texts = {
        name for row in found for name, value in row.items() if not re.fullmatch(rf"0|-?[1-9][0-9]*|{_NULL}", value)
    }
    return [
        {name: None if value == _NULL else value if name in texts else int(value) for name, value in row.items()}
        for row in found
    ]
