"""Keys for sorting, grouping and joining. A key is a field's name or a function of the sample."""

import hashlib
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Set
from numbers import Number
from typing import Any

from shardmr.common.errors import FieldError, UsageError
from shardmr.formats import codecs
from shardmr.formats.cells import number_in
from shardmr.formats.codecs.registry import keeps_type
from shardmr.formats.names import NAME_FIELD, is_meta, raw, split_path, text
from shardmr.formats.table_values import Timestamp
from shardmr.ops.base import describe
from shardmr.ops.fingerprint import content_hash

Key = str | Callable[[Any], Any]

_LOOSE_NUMBER = re.compile(r"\s*([-+]?\d[\d.,]*)?\s*")


class ByFileName(str):
    """The name of a key whose values are compared as files' names, without their extensions. It hashes as text."""


def checked_key(key: Any) -> Key:
    if not (callable(key) or (isinstance(key, str) and key)):
        raise UsageError(f'The key {key!r} must be a field\'s name, such as "cls", or a function of the sample.')
    return key


def name_of(key: Key) -> str:
    return repr(key) if isinstance(key, str) else describe(key)


def value_of(key: Key, sample: Any) -> Any:
    """The key's value. A field is decoded by its extension, so `cls` sorts as a number; an image stays bytes."""
    if not isinstance(key, str):
        return plain(key(sample))
    field = codecs.find_field(sample, key)
    value = sample[field]
    if type(key) is ByFileName and isinstance(value, str | bytes):
        return _stem(value, sample.get(NAME_FIELD) if field == "__key__" else None)
    if not isinstance(value, bytes) or not codecs.is_plain(field):
        return plain(value)
    try:
        return plain(codecs.decode(field, value, "raw", False))
    except FieldError:
        if codecs.extension(field) == "cls":  # a class may be given by its name
            return codecs.decode("txt", value, "raw", False)
        raise


def _stem(name: str | bytes, original: Any) -> str:
    """A key that was made safe for a tar stands for the `original` path that it was made from."""
    name = name if isinstance(name, str) else text(name)
    if isinstance(original, str | bytes):
        stem = _stem(original, None)
        if name.replace(".", "_").startswith(stem.replace(".", "_")):
            return stem
    return split_path(posixpath.normpath(name))[0]


def plain(value: Any) -> Any:
    """A NumPy or torch scalar as a Python one, also within tuples."""
    if type(value) is tuple:
        return tuple(map(plain, value))
    return value.item() if getattr(value, "shape", None) == () else value


def sortable(value: Any) -> Any:
    if any(
        part is None or (isinstance(part, float) and part != part)
        for part in (value if type(value) is tuple else [value])
    ):
        raise FieldError(f"Its key is {value!r}, which has no place in an order. Give a default, or filter the sample.")
    if isinstance(value, dict | set | frozenset) or hasattr(value, "shape"):
        raise FieldError(
            f"Its key is a {type(value).__name__}, which has no order. Give a function that picks a value."
        )
    return tuple(map(_by_time, value)) if type(value) is tuple else _by_time(value)


def _by_time(value: Any) -> Any:
    return value.in_utc() if type(value) is Timestamp else value


def may_spell_numbers(key: Key) -> bool:
    """Whether a key is a field that may have come from a CSV's column of numbers, which is text."""
    return isinstance(key, str) and not is_meta(key) and all(map(keeps_type, key.split(";")))


def spelled_number(value: Any) -> Any:
    """A number as it is, or the one that text spells. An empty cell comes before all numbers. None for other values."""
    if not isinstance(value, str | bytes):
        return value if isinstance(value, Number) else None
    spelled = (value if isinstance(value, str) else text(value[:200])).strip()
    number = number_in(spelled) if spelled else math.nan
    return number if number == number else -math.inf


def check_no_commas(values: Iterable[Any], what: str, way_out: str) -> None:
    """Refuse to sort numbers such as "1,5" or "1,500" as text. The comma may stand for a point, or for nothing."""
    texts = [text(value) if isinstance(value, bytes) else value for value in values]
    are_numbers = all(isinstance(cell, str) and _LOOSE_NUMBER.fullmatch(cell) for cell in texts)
    if are_numbers and (example := next((cell for cell in texts if "," in cell), None)):
        raise UsageError(f'{what} has numbers such as "{example}", whose comma can mean several things. {way_out}')


def content_of(key: Key, sample: Any) -> Any:
    """What makes two samples the same: a field as it is, or a function's result."""
    if not isinstance(key, str):
        return plain(key(sample))
    value = sample[field := codecs.find_field(sample, key)]
    is_typed = may_spell_numbers(field) and isinstance(value, str | Number)
    return as_text(value) if is_typed else value  # so that it equals its twin in a shard from elsewhere


def identity(value: Any) -> bytes:
    """128 bits that are equal for values that Python finds equal, in every process. `hash` differs by process."""
    if isinstance(value, bytes):
        data = b"b", value
    elif isinstance(value, str):
        data = b"s", raw(value)
    elif isinstance(value, int | float):
        data = b"n", repr(int(value) if isinstance(value, int) or value.is_integer() else float(value)).encode()
    elif isinstance(value, tuple | list):
        data = b"t" if isinstance(value, tuple) else b"l", b"".join(identity(plain(part)) for part in value)
    elif isinstance(value, dict):
        data = b"d", b"".join(sorted(map(identity, value.items())))
    elif hasattr(value, "dtype") and hasattr(value, "tobytes"):
        data = f"{value.dtype}{value.shape}".encode(), value.tobytes()
    else:
        _check_has_content(value)
        data = b"o", content_hash(value)
    state = hashlib.sha256(data[0])
    state.update(data[1])
    return state.digest()[:16]


def _check_has_content(value: Any) -> None:
    """All values that pickle cannot look into, such as generators, would have the same hash."""
    try:
        if not (isinstance(value, Set | memoryview) or callable(value)):
            value.__reduce_ex__(4)
    except TypeError:
        raise FieldError(
            f"Its key is a {type(value).__name__}, which cannot be compared. Return text, bytes, a number or a tuple of them."
        ) from None


def as_text(value: Any) -> Any:
    """A key for joining: the numbers 7 and 7.0, the text "7" and those bytes all match. "007" does not."""
    if isinstance(value, tuple):
        return tuple(map(as_text, value))
    if isinstance(value, float):
        return b"%d" % value if value.is_integer() else b"%r" % float(value)
    if type(value).__name__ == "Decimal":
        return b"%d" % value if value == int(value) else raw(format(value))
    return raw(value) if isinstance(value, str) else b"%d" % value if isinstance(value, int) else value
