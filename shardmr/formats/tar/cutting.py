"""Finds the bytes of some samples in another tool's tar, so that all the rest can be copied as it is."""

import posixpath
import re
import tarfile
from collections.abc import Collection
from typing import BinaryIO

from shardmr.common.errors import ShardError
from shardmr.formats.names import drop_dot_slash, raw, split_name, text
from shardmr.formats.tar_headers import padded

_SHADOW = re.compile(rb"^__MACOSX/|(?<![^/])\._")  # macOS keeps a file's attributes under such a name


def ranges_without(file: BinaryIO, keys: Collection[str], label: str) -> list[tuple[int, int]]:
    """The ranges of a sound, plain tar that hold all but these samples and the end marker."""
    ranges, start, end, links = [], 0, 0, []

    def key_of(name: str) -> str | None:
        found = split_name(_SHADOW.sub(b"", drop_dot_slash(raw(name))))
        return text(found[0]) if found else None

    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True, encoding="utf-8") as tar:
        for member in tar:
            end = member.offset_data + (padded(member.size) if member.isreg() else 0)
            if key_of(member.name) in keys and not member.isdir():
                ranges.append((start, member.offset))
                start = end
            elif member.islnk() or member.issym():
                links.append(member)
    for link in links:
        within = posixpath.dirname(link.name) if link.issym() else ""
        if (key := key_of(posixpath.normpath(posixpath.join(within, link.linkname)))) in keys:
            raise ShardError(
                f'In {label}, "{link.name}" is a link to a file of the sample "{key}", and so has the same content. Remove '
                "that sample too, or copy the shards with write(folder) first."
            )
    return [*ranges, (start, end)]
