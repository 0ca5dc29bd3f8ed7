"""Keys for sorting, grouping and joining. A key is a field's name or a function of the sample."""

import hashlib
from collections.abc import Callable
from typing import Any

from shardmr.errors import FieldError, UsageError
from shardmr.formats import codecs
from shardmr.formats.names import raw
from shardmr.ops.base import describe
from shardmr.ops.fingerprint import content_hash

Key = str | Callable[[Any], Any]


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
    if not isinstance(value, bytes) or not codecs.is_plain(field):
        return plain(value)
    try:
        return codecs.decode(field, value, "raw", False)
    except FieldError:
        if codecs.extension(field) == "cls":  # a class may be given by its name
            return codecs.decode("txt", value, "raw", False)
        raise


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
    return value


def content_of(key: Key, sample: Any) -> Any:
    """What makes two samples the same: a field as it is, or a function's result."""
    return sample[codecs.find_field(sample, key)] if isinstance(key, str) else plain(key(sample))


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
        data = b"o", content_hash(value)
    state = hashlib.sha256(data[0])
    state.update(data[1])
    return state.digest()[:16]


def as_text(value: Any) -> Any:
    """A key for joining: the number 7, the text "7" and those bytes all match. "007" does not."""
    if isinstance(value, tuple):
        return tuple(map(as_text, value))
    return raw(value) if isinstance(value, str) else b"%d" % value if isinstance(value, int) else value
