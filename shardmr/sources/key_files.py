"""Lists of keys, as `subset` and `remove` take them, and as the browser hands them out."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from shardmr.common.errors import TableError, UsageError
from shardmr.sources.table_formats.table_file import Dialect, TableFile, column_name
from shardmr.sources.tables import TablePart
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

_HEADERS = ("__key__", "key", "keys", "sample key", "sample_key", "id", "ids", "sample id", "sample_id")
_LINE = re.compile(r'^[ \t]*(?:"((?:[^"]|"")*)"|(.*?))[ \t]*$', re.MULTILINE)
_MOST_TITLE_LINES = 20
_MOST_BYTES = 2**31


def keys_in(given: Any, what: str, options: Mapping[str, Any] | None = None) -> frozenset[str]:
    """The keys in a list, or in the file that a path names."""
    if isinstance(given, str | os.PathLike) and given:
        location = Location.of(given, options)
        if (stat := location.stat_or_none()) is None or stat.is_folder:
            raise UsageError(
                f'{what} takes a list of keys, such as ["0050"], or a file of them. {location} is no file.'
            )
        if (stat.size or 0) > _MOST_BYTES:
            raise UsageError(f"{location} is over 2 GiB, which is too much for a list of keys. Use join, or split it.")
        return frozenset(_in_file(StoredShard(location, stat)))
    given = given.to_pylist() if hasattr(given, "to_pylist") else given
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [None]
    if hasattr(given, "columns") or not all(isinstance(key, str) for key in listed):
        raise UsageError(f'{what} takes a list of keys, as text, such as ["0050"]; got {given!r:.60}.')
    return frozenset(map(str, listed))


def key_line(key: str) -> str:
    """A key as a line of such a file. The first line should be that of "__key__"."""
    is_plain = key == key.strip() and not re.search('["\r\n]', key)
    return (key if is_plain else '"' + key.replace('"', '""') + '"') + "\n"


def _in_file(stored: StoredShard) -> Iterable[str]:
    with closing(TableFile(stored, None, ReadContext())) as file:
        if file.start.startswith((b"PAR1", b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            return _in_table(stored, Dialect())
        with file.lines() as content:
            text = re.sub(r"\r\n?", "\n", "".join(content).replace("\ufeff", ""))
    text = re.sub(r"(?m)^```\w*$", "", text)  # as pasted from a chat
    if "\0" in text:
        raise TableError(f"{stored.location} is not text. A file of keys has one on each line.")
    if re.search(r"\.(nd)?jsonl?(\.\w+)?$", stored.location.name.lower()) or re.match(r'\s*[\[{]\s*[{"]', text):
        with suppress(ValueError):
            if type(listed := json.loads(text)) is list and all(type(key) is str for key in listed):
                return listed
        return _in_table(stored, Dialect())
    lines = text.split("\n", _MOST_TITLE_LINES)
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        cells = list(map(column_name, re.split("[,;\t|]", line)))
        if header := next((name for name in _HEADERS if name in cells), None):
            if len(cells) > 1:
                return _in_table(stored, Dialect(header, header_line=number))
            text = "\n".join(lines[number:])
            break
        if re.fullmatch(r"\s*[^\s#:,;|]+\s*", line.replace('""', "")):  # a key, and no title
            break
    return [quoted.replace('""', '"') or plain for quoted, plain in _LINE.findall(text) if quoted or plain]


def _in_table(stored: StoredShard, dialect: Dialect) -> Iterable[str]:
    part = TablePart(stored, 0, dialect)
    keys = [row["__key__"] for row in part.samples(ReadContext())]
    if keys and part.lacks_keys():
        raise TableError(f'{stored.location} has no column of keys. Name that column "key".')
    return keys
