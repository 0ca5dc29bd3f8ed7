"""Counts and offsets that other tools leave beside their shards. Nothing here is known to be true: see `claims`."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shardmr.common.errors import MissingError, RefusedError
from shardmr.common.threads import map_io
from shardmr.formats.tar_headers import padded
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location

_MALFORMED = (ValueError, KeyError, IndexError, TypeError, AttributeError, struct.error)
_MOST_BYTES = 2**28
_THREADS = 48


class Published(NamedTuple):
    count: int  # type: ignore[assignment]  # shadows tuple.count
    file: Location


def counts_in(location: Location, names: Sequence[str]) -> dict[str, Published]:
    """For those of a folder's plain tars that have one. Files with offsets come first, since they also save the scan."""
    folder, found = Folder(location), dict[str, Published]()
    listing = folder.files if folder.can_list else None

    def beside(suffix: str, count_of: Callable[[bytes], Any]) -> None:
        def read(name: str) -> Published | None:
            file = location / f"{name.removesuffix('.tar')}{suffix}"
            count: Any = _parsed(file, count_of) if listing is None or file.name in listing else None
            return Published(count, file) if _is_count(count) else None

        # Where nothing can be listed, the first shard tells whether the others are worth asking for.
        if (left := [name for name in names if name not in found]) and (listing is not None or read(left[0])):
            found.update({name: own for name, own in zip(left, map_io(read, left, _THREADS), strict=True) if own})

    def listed(name: str, counts_of: Callable[[Any], Any]) -> None:
        if len(found) < len(names) and (listing is None or name in listing):
            counts = _parsed(file := location / name, lambda data: dict(counts_of(json.loads(data)))) or {}
            found.update(
                {own: Published(counts[own], file) for own in set(names) - found.keys() if _is_count(counts.get(own))}
            )

    beside(".tar.idx", lambda data: len(_energon_ends(data)))
    beside(".idx", lambda data: len(_dali_ends(data)))
    listed("_info.json", _timm_counts)
    listed("info.json", _timm_counts)
    listed("sizes.json", lambda sizes: ((name, int(str(count))) for name, count in sizes.items()))
    beside("_stats.json", lambda data: json.loads(data)["successes"])
    return found


def ends_in(file: Location) -> list[int] | None:
    """The byte at which each sample ends, if the file tells."""
    if not file.name.endswith(".idx"):
        return None
    return _parsed(file, _energon_ends if file.name.endswith(".tar.idx") else _dali_ends)


def _parsed(file: Location, parse: Callable[[bytes], Any]) -> Any:
    """A file that is something else is passed over, and the shards are then indexed."""
    with suppress(MissingError, RefusedError, *_MALFORMED):
        data = bytearray()
        for chunk in file.chunks():
            data += chunk
            if len(data) > _MOST_BYTES:
                return None
        return parse(bytes(data))
    return None


def _is_count(value: Any) -> bool:
    """A shard that is said to be empty would never be read, and so never checked."""
    return type(value) is int and value > 0


def _timm_counts(info: Any) -> Iterator[tuple[str, Any]]:
    for split in info["splits"].values():
        yield from zip(split["filenames"], split["shard_lengths"], strict=True)


def _energon_ends(data: bytes) -> list[int]:
    """The file has the start of each sample, and then the end of the last."""
    return list(struct.unpack(f"<{len(data) // 8}Q", data)[1:])


def _dali_ends(data: bytes) -> list[int]:
    head, *lines = map(bytes.split, data.splitlines())
    words = {b"v1.1": 3, b"v1.2": 4}[head[0]]  # for each member: its field, offset and size, and then its name
    return [padded(int(line[1 - words]) + int(line[2 - words])) for line in lines if line]
