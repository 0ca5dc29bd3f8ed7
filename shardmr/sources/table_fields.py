"""Turn a row's cells into fields: pick columns, take out embedded files, read named ones, and gather small values."""

import functools
import json
import os
import re
from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import xxhash

from shardmr.common.errors import MissingError, RefusedError, TableError
from shardmr.common.threads import Concurrency, bounded_map
from shardmr.formats import cells, codecs
from shardmr.formats.entries import Entries
from shardmr.formats.kinds import Kind
from shardmr.formats.names import is_meta, split_path
from shardmr.formats.table_values import Nested, Pairs, in_json, nested
from shardmr.sources.named_files import named_file
from shardmr.sources.segments import Segments, is_audio
from shardmr.sources.table_formats.table_file import Dialect, Row
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location

_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff", "png": rb"\x89PNG", "webp": rb"RIFF....WEBP", "gif": rb"GIF8", "tiff": rb"II\*\0|MM\0\*",
    "bmp": rb"BM....\0\0\0\0", "avif": rb"....ftypavi", "jp2": rb"....jP  ", "ppm": rb"P[1-6]\s+[\d#]",
    "wav": rb"RIFF....WAVE", "flac": rb"fLaC", "ogg": rb"OggS", "mp3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "mp4": rb"....ftyp", "pdf": rb"%PDF",
}  # fmt: skip


def fields_of(
    row: dict[str, Any], dialect: Dialect, binary: Collection[str], table: Location, cutter: Segments
) -> dict[str, Any]:
    """A row's fields. `binary` names the columns that may have bytes in them."""
    if not (binary or dialect.files or dialect.columns or dialect.into):
        return {name: field_of(name, value) for name, value in row.items() if value is not None}
    fields: dict[str, Any] = {}
    small = {}

    def add(name: str, value: Any) -> None:
        if name in fields:
            raise TableError(f'two columns give the field "{name}". Leave one out with columns=.')
        fields[name] = value

    for field, column in dialect.files:
        read = functools.partial(_file, column=column, table=table, roots=dialect.roots)
        cell = row.get(column)
        if "*" in field:
            is_none = cell is None or (isinstance(cell, str) and not cell.strip())
            for at, each in enumerate(cell if isinstance(cell, list) else [] if is_none else [cell]):
                add(field.replace("*", str(at)), read(each))
        elif isinstance(cell, list):
            stem, dot, extension = field.partition(".")
            for at, each in enumerate(cell):
                add(f"{stem}.{at}.{extension}" if dot else f"{column}.{at}.{field}", read(each))
        elif dialect.optional and is_audio(field):
            add(field, cutter.of(row, field, column, functools.partial(read, cell)))
        else:
            add(field, read(cell))
    taken = {column: row.pop(column, None) for column in {column for _, column in dialect.files}}
    for column, value in taken.items():
        path = value.get("path") if isinstance(value, dict) else value
        is_named = isinstance(path, str) or (isinstance(path, list) and all(isinstance(own, str) for own in path))
        if is_named and column not in fields:
            row[column] = path
    if dialect.columns:
        row = {name: row[name] for name in dialect.columns if name in row}
    for name, value in row.items():
        files: dict[str, bytes] = {}
        rest = _without_files(value, name, files) if name in binary else value
        for field, data in files.items():
            add(field, data)
        if name in files:
            continue
        if dialect.into and _is_small(name, rest, binary):
            small[name] = rest
        elif files:
            holder = cells.FileStruct(value) if isinstance(value, dict) else cells.FileList(value)
            holder.fields, holder.rest = tuple(files), nested(rest) if isinstance(value, Nested) else rest
            add(name, holder)
        elif value is not None:
            add(name, field_of(name, value))
    if dialect.into:
        add(dialect.into, small)
    return fields


def field_of(name: str, cell: Any) -> Any:
    """A cell's value as it is, unless the column's name promises text or JSON."""
    if isinstance(cell, str):
        return cells.as_json(cell) if _promises_json(name) else cell
    is_text = codecs.kind_of(name) is Kind.TEXT and cells.can_mark(cell) and not isinstance(cell, Entries)
    if is_text and isinstance(cell, Nested):
        return json.dumps(cell, default=in_json)
    return cells.marked(cell).data.decode(errors="surrogateescape") if is_text else cell


@functools.lru_cache(maxsize=4096)
def _promises_json(name: str) -> bool:
    return codecs.kind_of(name) is Kind.DATA and "js" in codecs.extension(name)


def _is_small(name: str, value: Any, binary: Collection[str]) -> bool:
    """Bytes stay fields of their own. So do columns named as text, a class, an array or an image."""
    if name.startswith("@"):  # paths in a plan for `shardmr create`
        return False
    if is_meta(name) or isinstance(value, bytes) or (name in binary and (value is None or _has_bytes(value))):
        return False
    return codecs.kind_of(name) in (None, Kind.DATA, Kind.INTEGER) and codecs.extension(name) != "cls"


def _has_bytes(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, bytes) or any(map(_has_bytes, parts))


def _is_file(value: Any) -> bool:
    """Whether it is a file as Hugging Face stores an image or a sound."""
    return isinstance(value, dict) and isinstance(value.get("bytes"), bytes)


def _without_files(value: Any, name: str, files: dict[str, bytes]) -> Any:
    """The value without the bytes of the files in it, which go to `files` by field."""
    if _is_file(value):
        is_named = codecs.is_image(name) or codecs.extension(name) in _SIGNATURES
        files[name if is_named else f"{name}.{_extension(value['bytes'], value.get('path'))}"] = value["bytes"]
        return {part: inner for part, inner in value.items() if part != "bytes"}
    if isinstance(value, dict):
        return {part: _without_files(inner, f"{name}.{part.lower()}", files) for part, inner in value.items()}
    if isinstance(value, list) and not isinstance(value, Pairs | Entries):
        return [_without_files(inner, f"{name}.{at}", files) for at, inner in enumerate(value)]
    return value


def _extension(data: bytes, path: Any) -> str:
    named = split_path(path)[1] if isinstance(path, str) else ""
    told = next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), "bin")
    is_sound = re.fullmatch(r"[a-z][a-z\d]{1,4}", named) and (codecs.is_image(named) or not codecs.is_image(told))
    return named if is_sound else told


def name_in(cell: Any) -> str | None:
    """The name of the file that a cell stands for, unless it holds the file itself."""
    name = cell.get("path") if isinstance(cell, dict) and not _is_file(cell) else cell
    return name.strip() or None if isinstance(name, str) else None


def _file(cell: Any, column: str, table: Location, roots: Sequence[str]) -> bytes:
    """The file that a cell holds, or names. A name never leads to a device."""
    if isinstance(cell, bytes) or _is_file(cell):
        return cell if isinstance(cell, bytes) else cell["bytes"]
    if not (name := name_in(cell)):
        raise TableError(f'the column "{column}" names no file. Give every row one.')
    file = named_file(name, table, roots)
    with suppress(MissingError):
        if not file.is_local or os.path.isfile(file.url):
            return file.read()
    raise TableError(
        f'the column "{column}" names {name!r:.200}, and there is no such file. Paths start at the table\'s folder, '
        "or for a local table also at root=."
    )


def versions_of_files(rows: Iterable[Row], dialect: Dialect, table: Location) -> "array[int]":
    """As `Part.file_versions`."""

    def version(name: str | None) -> object:
        with suppress(TableError, MissingError, RefusedError):  # reading the row reports it
            return name and named_file(name, table, dialect.roots).stat()[:2]
        return None

    def hashed(row: Row) -> int:
        named = [row.cells.get(column) for _, column in dialect.files if row.cells]
        versions = [version(name_in(each)) for cell in named for each in (cell if isinstance(cell, list) else [cell])]
        return xxhash.xxh3_64_intdigest(str(versions).encode())

    threads = io_threads(table)
    return array(
        "Q", map(hashed, rows) if threads == 1 else bounded_map(hashed, rows, Concurrency(threads, 2 * threads))
    )
