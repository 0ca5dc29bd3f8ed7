"""Keeps a job's numbered outputs in their places when inputs are added, so that nothing finished is made again."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from shardmr.common.errors import StaleError
from shardmr.run.jobs.outputs import Target
from shardmr.sources.base import Part
from shardmr.sources.tables import TablePart
from shardmr.storage.job_files import Folder


class Inputs(NamedTuple):
    parts: Sequence[Part]
    was_extended: bool = False
    began_with_one: bool = False


def in_earlier_order(parts: Sequence[Part], target: Target, has_downloads: bool) -> Inputs:
    """The parts that an earlier run had, in its order, and then the new ones.

    Without one of the earlier inputs, outputs are numbered anew. That is refused if they are downloads.
    """
    tables = [part for part in parts if isinstance(part, TablePart)] if not parts[0].shard else []
    is_numbered = target.pattern or (target.folder and tables)
    if not is_numbered:
        return Inputs(parts)
    folder = Folder(target.first_folder())
    pattern = target.pattern.name if target.pattern else f"shard-%06d{target.sink.suffix}"
    headers = (job.header for job in folder.jobs if job.header.target == pattern)
    if (header := max(headers, key=lambda header: len(header.inputs), default=None)) is None:
        return Inputs(parts)
    names = [own.relative_to(folder.location) for part in parts if (own := part.location) and not own.is_stream]
    if len(names) < len(parts) or (names == header.inputs and not header.was_extended):
        return Inputs(parts)
    earlier = dict.fromkeys(header.inputs)
    files = {name: at for at, name in enumerate(dict.fromkeys([*earlier, *names]))}
    present = set(map(posixpath.basename, names))  # a folder of inputs may have moved
    if has_downloads and (gone := next((name for name in earlier if posixpath.basename(name) not in present), None)):
        raise StaleError(
            f"{folder.location} holds downloads from {gone}, which is no longer an input, and this job would replace them. "
            'Put that table back, or write elsewhere; or pass existing="overwrite" to download everything anew.'
        )
    is_listed_twice = len({part.file_number for part in tables} if tables else parts) > len(set(names))
    if is_listed_twice or len(files) > len(set(names)) or not (header.was_extended or len(files) > len(earlier)):
        return Inputs(parts)
    order = sorted(range(len(parts)), key=lambda at: files[names[at]])
    began_with_one = header.began_with_one or len(earlier) == 1
    if not tables:
        return Inputs([parts[at] for at in order], True)
    numbers = [None if began_with_one and not files[name] else files[name] for name in names]
    return Inputs([tables[at].renumbered(number, numbers[at]) for number, at in enumerate(order)], True, began_with_one)
