"""How a member's name maps to a key and a field."""

import functools
import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

_LITTER = re.compile(rb"(^|/)(\._[^/]*|\.DS_Store|Thumbs\.db)$|(^|/)__MACOSX/|^__meta__(/|$)")
_SLASH = "%slash%"
NAME_FIELD = "name.txt"
"""Where a loose file's sample keeps its path, if its key had to differ."""


def is_litter(name: bytes) -> bool:
    """Whether a path is metadata, or something that an operating system left behind."""
    return _LITTER.search(name) is not None


def is_meta(field: str) -> bool:
    """Whether a sample's entry describes the sample, as `__key__` does, and is not a field."""
    return field.startswith("__") and field.endswith("__")


def is_stored(entry: str) -> bool:
    """Whether a sample's entry gets a member in a shard."""
    return entry == KEYS or not is_meta(entry)


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def matching(fields: Iterable[Any], pattern: str) -> list[str]:
    """The fields that a name or a pattern stands for. `;` separates alternatives, and "*.jpg" also matches "jpg"."""
    return [field for field in fields if _matches(field, pattern)]


@functools.lru_cache(maxsize=4096)
def _matches(field: Any, pattern: str) -> bool:
    if not isinstance(field, str) or is_meta(field):
        return False
    choices = pattern.lower().replace("[", "[[]").split(";")
    return any(fnmatchcase(dot + field.lower(), own) for own in choices for dot in ("", "." * own.startswith("*")))


def drop_dot_slash(name: bytes) -> bytes:
    while name.startswith(b"./"):
        name = name[2:]
    return name


def split_name(name: bytes) -> tuple[bytes, str] | None:
    """The key and the field of a member, or None if the member belongs to no sample."""
    name = drop_dot_slash(name)
    start = name.rfind(b"/") + 1
    dot = name.find(b".", start)
    if dot <= start or dot == len(name) - 1 or is_litter(name):
        return None
    field = text(name[dot + 1 :]).lower()
    field = field if ".." in field else field.replace(_SLASH, "/")
    return (name[:dot], field) if is_stored(field) else None


def suffix_of(field: str) -> str:
    """What follows the key in the name of a field's file."""
    return "." + field.replace("/", _SLASH)


def split_path(path: str) -> tuple[str, str]:
    """A loose file's stem and field. Unlike a member's name, it splits at its last dot."""
    is_zipped = path.lower().endswith(".gz") and "." in posixpath.basename(path[:-3])
    stem, extension = posixpath.splitext(path[:-3] if is_zipped else path)
    field = extension[1:].lower() + (".gz" if is_zipped else "")
    return stem, "jpg" if field == "jpeg" else field


def text(name: bytes) -> str:
    """A name as text. Bytes that are not UTF-8 survive the way back through `raw`."""
    return name.decode("utf-8", "surrogateescape")


def raw(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def numbered_key(number: int) -> str:
    return str(number).zfill(9)


MASK_NAME, BOXES_NAME = re.compile(r"(?!segments\.npy$)(mask|seg)\w*\.\w+"), re.compile(r"boxes(\.npy|\.json)?")
"""The usual names of such fields."""
COLUMNS = "__columns__"
"""The entry in which a sample carries the columns that a later `select` or `to_tuple` names."""
KEYS = "__keys__"
"""The keys of a packed row's samples."""
SIDES = "__sides__"
"""Holds the two samples of an aligned join, until they are joined."""
