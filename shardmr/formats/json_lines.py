"""A sample as a line of JSON."""

import json
from collections.abc import Mapping
from typing import Any

from shardmr.common.errors import FieldError
from shardmr.formats import codecs
from shardmr.formats.arrow_columns import decoded, key_of
from shardmr.formats.kinds import Kind
from shardmr.formats.names import is_stored
from shardmr.formats.table_values import in_json

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=in_json)
_LINE_ENDS = "\x85\u2028\u2029"  # JSON allows them, and `splitlines` splits at them


def line_of(sample: Mapping[str, Any]) -> bytes:
    row = {"__key__": key_of(sample)}
    for name, value in sample.items():
        if not isinstance(name, str) or (is_stored(name) and name.lower() in row):
            raise FieldError(f"{name!r} cannot name a column, or names two in lower case. Rename it.")
        if is_stored(name):
            row[name.lower()] = _value(name, value)
    try:
        line = _ENCODER.encode(row)
    except (TypeError, ValueError):
        raise _no_form(next(name for name in row if not _has_form(row[name]))) from None
    for end in () if line.isascii() else _LINE_ENDS:
        line = line.replace(end, f"\\u{ord(end):04x}")
    return f"{line}\n".encode(errors="backslashreplace")  # which is JSON's own way for half of a character


def _value(name: str, value: Any) -> Any:
    kind = codecs.kind_of(name)
    if kind is Kind.IMAGE and not isinstance(value, str | int | float | None):
        raise _no_form(name)
    if kind is Kind.DATA:
        return codecs.decode_stored(name, value)
    is_plain = kind in (Kind.TEXT, Kind.INTEGER) or codecs.extension(name) == "npy"
    return decoded(name, value) if is_plain and isinstance(value, bytes) else value


def _has_form(value: Any) -> bool:
    try:
        _ENCODER.encode(value)
    except (TypeError, ValueError):
        return False
    return True


def _no_form(name: str) -> FieldError:
    return FieldError(
        f'Field "{name}" is a file, or has bytes or objects that JSON cannot hold. Leave it out with select, or write Parquet.'
    )
