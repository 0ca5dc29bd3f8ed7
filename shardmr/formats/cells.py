"""How a plain value keeps its type in a shard, where its field's extension does not say what it is.

Text, a number, a truth value, a list or a dict is stored with a *mark* in its tar header, and is read back as that
value. docs/formats.md has the stored form.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from shardmr.common.errors import FieldError
from shardmr.formats import table_values
from shardmr.formats.entries import Entries
from shardmr.formats.table_values import Nested, in_json

TEXT, JSON, MSGPACK = b"shardmr:text", b"shardmr:json", b"shardmr:msgpack"
NESTED, NPY, LIST = b"shardmr:nested", b"shardmr:npy", b"shardmr:list"
_SCALARS = {name: f"shardmr:{name}".encode() for name in table_values.SCALARS}

_NUMBER = re.compile(r"[-+]?(?!0\d)(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan", re.IGNORECASE | re.ASCII)
_WHOLE = re.compile(r"\s*-?\d+\s*", re.ASCII)


class Marked(NamedTuple):
    """A field as it is stored. Without a mark, it is plain bytes."""

    data: bytes
    mark: bytes | None = None


def can_mark(value: Any) -> bool:
    return isinstance(value, str | int | float | list | dict | Decimal) or getattr(value, "ndim", None) == 0


def marked(value: Any) -> Marked:
    """Text as it is, and all else as JSON, or as MessagePack if JSON would lose any of it."""
    if name := table_values.NAME_OF.get(type(value)):
        return Marked(table_values.text_of(value).encode(), _SCALARS[name])
    if isinstance(value, str):
        return Marked(value.encode(), TEXT)
    if isinstance(value, Nested):
        return Marked(table_values.packed(value), NESTED)
    try:
        return Marked(json.dumps(value, default=in_json).encode(), JSON)
    except TypeError:
        import msgpack

        return Marked(msgpack.packb(value, default=in_json), MSGPACK)


def marked_class(value: Any) -> Marked:
    """A value for a `cls` field. A number must be whole, and needs no mark; a name or a list keeps its type."""
    if isinstance(value, str) and _WHOLE.fullmatch(value):
        return Marked(value.encode())
    if isinstance(value, list | dict) or (isinstance(value, str) and (value.isalpha() or _as_float(value) is None)):
        return marked(value)
    if (whole := _whole_number(value)) is None:
        raise FieldError(f"{value} is not a whole number. Round it, or give the field another name.")
    return Marked(b"%d" % whole)


def marked_list(entries: Iterable[Marked | None]) -> Marked:
    import msgpack

    return Marked(msgpack.packb([own and ([own.mark, own.data] if own.mark else own.data) for own in entries]), LIST)


def readers(has_codec: Callable[[str], bool]) -> dict[bytes, Callable[[bytes, str], Any]]:
    """For each mark, the function from a member's bytes and its field to its value. Damage is a `ValueError`."""

    def reader(load: Callable[[bytes], Any]) -> Callable[[bytes, str], Any]:
        def read(data: bytes, field: str) -> Any:
            if has_codec(field):
                return data
            try:
                value = load(data)
            except (ArithmeticError, RecursionError, TypeError, IndexError, MemoryError) as error:
                raise ValueError(error) from None
            is_index = type(value) is not int and field.rpartition(".")[2] in ("index", "inx")
            return whole if is_index and (whole := _whole_number(value)) is not None else value

        return read

    loaders: dict[bytes, Callable[[bytes], Any]] = {
        TEXT: bytes.decode, JSON: _load_json, MSGPACK: _load_msgpack, NESTED: table_values.unpacked,
        NPY: table_values.load_array,
        **{_SCALARS[name]: functools.partial(_load_scalar, kind) for name, kind in table_values.SCALARS.items()},
    }  # fmt: skip

    def read_list(data: bytes, field: str) -> Entries:
        try:
            return Entries(
                own if own is None or type(own) is bytes else by_mark[own[0]](own[1], field)
                for own in _load_msgpack(data)
            )
        except (RecursionError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(error) from None

    by_mark = {LIST: read_list, **{mark: reader(load) for mark, load in loaders.items()}}
    return by_mark


def _load_scalar(kind: Callable[[str], Any], data: bytes) -> Any:
    return kind(data.decode())


def _load_json(data: bytes) -> Any:
    return int(data) if data.isdigit() else json.loads(data.decode())


def _load_msgpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, strict_map_key=False)


class FileHolder:
    """A struct or list with files in it, each of which is also one of the sample's `fields`."""

    fields: tuple[str, ...]
    rest: Any
    """The same without the files' bytes."""

    def to_write(self, sample: Mapping[str, Any]) -> Any:
        """The files are written once: here only if their own fields are gone."""
        are_kept = all(field in sample or field.rpartition(".")[2] in sample for field in self.fields)
        return self.rest if are_kept else self


class FileStruct(FileHolder, dict[str, Any]): ...


class FileList(FileHolder, list[Any]): ...


def as_json(text: str) -> bytes:
    """A table's text as a `json` field: as it is if it holds JSON, and otherwise as a JSON string."""
    try:
        json.loads(text)
    except ValueError:
        return json.dumps(text).encode()
    return text.encode()


def number_in(text: str) -> int | float | None:
    """The number that a cell of a CSV spells, if it does. "007" is text."""
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    return int(text) if text.lstrip("+-").isdigit() and len(text) < 100 else float(text)


def _whole_number(value: Any) -> int | None:
    """The whole number that a value is or spells, also as 3.0 or as true."""
    if isinstance(value, str) and _WHOLE.fullmatch(value):
        return int(value)
    number = _as_float(value)
    return None if number is None or not number.is_integer() else int(number if isinstance(value, str) else value)


def _as_float(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None
