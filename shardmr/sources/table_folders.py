"""Find the tables that a path names, and the columns that Hive-style folders such as `lang=en/` stand for."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from shardmr.common.errors import JobError, MissingError, UsageError
from shardmr.common.threads import map_io
from shardmr.sources.table_formats.choice import SUFFIXES
from shardmr.storage.job_files import Folder, io_threads
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard

_MAX_DEPTH = 40
_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_table(name: str) -> bool:
    return _unpacked(name).endswith(SUFFIXES)


def _unpacked(name: str) -> str:
    return name.lower().removesuffix(".gz").removesuffix(".zst")


def find_tables(items: Sequence[tuple[Location, bool]], recursive: bool) -> list[tuple[StoredShard, dict[str, Any]]]:
    """Each file, with the columns that its folders give it."""
    files: list[Location] = []
    roots, whole = [], set[Location]()
    for location, is_glob in items:
        is_folder = not is_glob and location.stat().is_folder
        found = location.glob() if is_glob else [location]
        if is_folder or (is_glob and recursive):
            found = [file for at in found for file in (_walk(at, recursive, 0) if at.stat().is_folder else [at])]
            found = [file for file in found if not file.name.endswith(".json")] or found  # those are side files
        if not found:
            hint = " For its subfolders, pass recursive=True." * (is_folder and not recursive)
            raise MissingError(f"{location} names no table. Check it, and the working directory.{hint}")
        files += found
        whole |= {file.parent for file in found if file.name.endswith(".parquet")} if is_folder or is_glob else set()
        fixed = re.split(r"[*?\[]", location.label)[0] if is_glob else location.label
        roots.append((fixed if is_folder else posixpath.dirname(fixed)).split("/"))
    map_io(_check_finished, whole, io_threads(files[0]))
    depth = len(posixpath.commonprefix(roots))
    stored = map_io(lambda file: StoredShard(file, file.stat()), files, 1 if files[0].is_local else 16)
    return list(zip(stored, _partitions(files, depth), strict=True))


def _check_finished(location: Location) -> None:
    """What `write_table` has yet to finish, or has lost since, must not pass for the whole."""
    folder = Folder(location)
    for job in folder.jobs:
        outputs = list(filter(is_table, job.header.outputs))
        if outputs and (folder.is_unfinished(job) or folder.first_halves or not folder.files.keys() >= set(outputs)):
            raise JobError(
                f"{location} holds an unfinished job, or has lost some of its {len(outputs):,} tables, so reading it "
                "would miss rows. Run the job again, or name the files that you want."
            )


def _walk(folder: Location, recursive: bool, depth: int) -> Iterator[Location]:
    if depth > _MAX_DEPTH:
        raise UsageError(f"{folder} lies over {_MAX_DEPTH} folders deep. Remove the link that leads in a circle.")
    entries = {name: stat for name, stat in sorted(folder.entries().items()) if name[0] not in "._"}
    has_tables = any(
        is_table(name) and not stat.is_folder and not name.endswith(".json") for name, stat in entries.items()
    )
    for name, stat in entries.items():
        if not stat.is_folder:
            yield from [folder / name] * is_table(name)
        elif recursive or ("=" in name and not has_tables):
            yield from _walk(folder / name, recursive, depth + 1)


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
