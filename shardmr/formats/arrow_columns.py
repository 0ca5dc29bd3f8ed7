"""Samples as the typed columns of an Arrow table, and back. docs/formats.md lists the types."""

import bisect
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from shardmr.common.errors import FieldError, import_extra
from shardmr.formats import cells, codecs
from shardmr.formats.entries import Entries
from shardmr.formats.kinds import ARRAY, Kind, is_array, tagged
from shardmr.formats.names import is_meta, is_stored
from shardmr.formats.table_values import NAME_OF, Pairs

_NOTE = b"shardmr"
"""In a column's metadata: "json", "entries", or "array" and the sizes of its arrays' later axes, if they all have the same."""


def pyarrow() -> Any:
    return import_extra("pyarrow", "parquet", "write_table")


def key_of(sample: Any) -> Any:
    if not isinstance(sample, Mapping) or not isinstance(key := sample.get("__key__"), str) or not key:
        raise FieldError("A row must be a dict with a __key__ that is text. Write before to_tuple, or map to a dict.")
    return str(key)


def row_of(sample: Any, quality: int) -> dict[str, Any]:
    """A sample's values in forms that Arrow has types for."""
    row: dict[str, Any] = {"__key__": _checked_text("__key__", key := key_of(sample))}
    for name, value in sample.items():
        if not isinstance(name, str) or not name or (name.lower() in row and not is_meta(name)):
            raise FieldError(f"{name!r} cannot name a column, or names two in lower case. Rename it.")
        if is_stored(name):
            value = value.to_write(sample) if isinstance(value, cells.FileHolder) else value
            row[_checked_text(name, name.lower())] = _value(name, value, quality, key)
    return row


def _value(name: str, value: Any, quality: int, key: str) -> Any:
    kind = codecs.kind_of(name)
    if kind is not Kind.DATA and codecs.holds_entries(name, value):
        return Entries(None if entry is None else _value(name, entry, quality, key) for entry in value)
    if kind is Kind.DATA:
        value = codecs.decode_stored(name, value)
        value = list(value) if isinstance(value, Entries) else value
        return codecs.encode("json", value, quality, key).decode() if _is_json(name) else _plain(name, value)
    if isinstance(value, bytes) and (kind in (Kind.TEXT, Kind.INTEGER) or codecs.extension(name) == "npy"):
        value = decoded(name, value)
    is_file = kind in (Kind.IMAGE, Kind.OBJECT) or codecs.extension(name) in (
        *codecs.AUDIO_EXTENSIONS,
        "npz",
        "ten",
        "tb",
    )
    if is_file and not isinstance(value, str | int | float | None):
        return bytes(codecs.encode(name, value, quality, key))
    return _plain(name, value)


def _is_json(name: str) -> bool:
    """A column called just "msg" or "mp" is a message or a number, whatever a shard makes of that name."""
    return codecs.kind_of(name) is Kind.DATA and name.lower() not in ("msg", "mp")


def decoded(name: str, data: bytes) -> Any:
    is_name = codecs.extension(name) == "cls" and not data.strip().lstrip(b"-").isdigit()
    return codecs.decode("txt" if is_name and not name.endswith(".gz") else name, data, "raw", False)


def _plain(name: str, value: Any) -> Any:
    if type(value) is str:
        return _checked_text(name, value)
    if value is None or type(value) in (float, bool, bytes) or type(value) in NAME_OF:
        return value
    if is_array(value):
        from shardmr.formats.codecs.arrays import as_array

        if (array := as_array(value)).dtype.kind not in "biuf":
            raise FieldError(f'Field "{name}" is an array of {array.dtype}, which a table cannot hold. Convert it.')
        return array.astype(array.dtype.newbyteorder("="), copy=False) if array.ndim else array[()]
    if isinstance(value, list | tuple):
        parts = [_plain(name, part) for part in value]
        return Pairs(parts) if isinstance(value, Pairs) else parts
    if isinstance(value, dict):
        entries = {_checked_text(name, str(part)): _plain(name, inner) for part, inner in value.items()}
        return entries or None  # Parquet has no empty struct
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise FieldError(f'Field "{name}" is past 64 bits. Make it text.')
    if kind := next((own for own in (int, float, str, bytes) if isinstance(value, own)), None):
        return _checked_text(name, str.__str__(value)) if kind is str else kind(value)
    if (
        hasattr(value, "dtype")
        or type(value).__module__ in ("datetime", "decimal", "uuid")
        or hasattr(value, "to_pydatetime")
    ):
        return value
    raise FieldError(
        f'Field "{name}" is a {type(value).__name__}, which a table cannot hold. Convert it, or select others.'
    )


def _checked_text(name: str, text: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        half = text[max(error.start - 20, 0) : error.end]
        raise FieldError(f"Field {name!a} has half of a character, in {half!a}. Replace or remove it.") from None
    return text


def table_of(rows: Sequence[Mapping[str, Any]]) -> Any:
    pa, fields, arrays = pyarrow(), [], []
    for name in dict.fromkeys(["__key__", *(name for row in rows for name in row)]):
        values = [row.get(name) for row in rows]
        try:
            array, note = _array(name, values)
        except (pa.ArrowException, OverflowError, ValueError, TypeError):
            raise _unlike(name, values, rows) from None
        arrays.append(array)
        fields.append(pa.field(name, array.type, metadata=note and {_NOTE: note}))
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _array(name: str, values: Sequence[Any]) -> tuple[Any, str | None]:
    import numpy as np

    from shardmr.formats.arrow_values import array_of

    pa, present = pyarrow(), [value for value in values if value is not None]
    if name == "__key__" or _is_json(name):
        return (pa.array(values, pa.string()), None) if name == "__key__" else (pa.array(values, pa.json_()), "json")
    if present and all(isinstance(value, np.ndarray) for value in present):
        return _nested(values, present)
    if present and all(isinstance(value, Entries) for value in present):
        return array_of([None if value is None else list(value) for value in values]), "entries"
    return array_of(values), None


def _nested(values: Sequence[Any], present: Sequence[Any]) -> tuple[Any, str]:
    """Arrays as lists, with a level for each axis."""
    import numpy as np

    pa, shapes = pyarrow(), np.array([value.shape for value in present])
    flat = [value.ravel() for value in present]
    items = np.concatenate([own for own in flat if own.size] or flat)
    if len({own.dtype for own in flat}) > 1 and any(
        own.dtype.kind in "iu" and own.astype(items.dtype).tolist() != own.tolist() for own in flat
    ):
        raise TypeError  # whole numbers would be rounded
    array = pa.array(items)
    for axis in range(shapes.shape[1] - 1, 0, -1):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        array = pa.ListArray.from_arrays(np.cumsum([0, *lengths]), array)
    edges = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    array = pa.ListArray.from_arrays(edges, array, mask=pa.array([value is None for value in values]))
    return array, " ".join(["array", *map(str, shapes[0, 1:] if (shapes[:, 1:] == shapes[0, 1:]).all() else ())])


def _unlike(name: str, values: Sequence[Any], rows: Sequence[Mapping[str, Any]]) -> FieldError:
    def fails(count: int) -> bool:
        try:
            _array(name, values[: count + 1])
        except Exception:
            return True
        return False

    at = min(bisect.bisect_left(range(len(values)), True, key=fails), len(values) - 1)
    first = next(value for value in values if value is not None)
    return FieldError(
        f'The column "{name}" begins with {first!r:.40}, and is {values[at]!r:.40} for sample "{rows[at]["__key__"]}". '
        'A column has one type: convert the values, or end its name in ".json".'
    )


def common_schema(schemas: Mapping[str, Any]) -> Any:
    """The schema that holds the columns of all these, which are given by the names of their tables."""
    pa, found = pyarrow(), dict[str, tuple[Any, str]]()
    for label, schema in schemas.items():
        for field in schema:
            known, source = found.setdefault(field.name, (field, label))
            if known.equals(field, check_metadata=True) or pa.types.is_null(field.type):
                continue
            try:
                both = _wider(known.type, field.type)
            except (pa.ArrowException, TypeError):
                raise FieldError(
                    f'The column "{field.name}" is {known.type} in {source}, and {field.type} in {label}. A column has '
                    'one type: convert the values, or end its name in ".json".'
                ) from None
            notes = {(own.metadata or {}).get(_NOTE) for own in (known, field)} - {None}
            note = notes.pop() if len(notes) == 1 else notes and b"array"
            found[field.name] = pa.field(field.name, both, metadata={_NOTE: note} if note else None), source
    return pa.schema([field for field, _ in found.values()])


def _wider(one: Any, other: Any) -> Any:
    """A type for the values of both. Arrow's own choice would make bytes of text, or round whole numbers."""
    from shardmr.formats.arrow_values import NO_KEYS

    pa = pyarrow()
    types = pa.types
    if types.is_struct(one) and types.is_struct(other):
        parts: dict[str, Any] = {}
        for field in (*one, *other):
            parts[field.name] = _wider(parts.get(field.name, pa.null()), field.type)
        return pa.struct(parts.items())
    if types.is_map(one) and types.is_map(other):
        keys = {one.key_type, other.key_type} - {NO_KEYS} or {NO_KEYS}
        return pa.map_(functools.reduce(_wider, keys), _wider(one.item_type, other.item_type))
    if types.is_list(one) and types.is_list(other):
        return pa.list_(_wider(one.value_type, other.value_type))
    if {one, other} == {pa.string(), pa.binary()}:
        raise TypeError
    if {one, other} == {pa.int64(), pa.uint64()}:
        return pa.uint64()
    both = pa.unify_schemas([pa.schema({"": own}) for own in (one, other)], promote_options="permissive")[0].type
    if types.is_floating(both) and any(map(types.is_decimal, (one, other))):
        raise TypeError
    return pa.float64() if types.is_floating(both) and any(map(types.is_integer, (one, other))) else both


def conformed(table: Any, schema: Any) -> Any:
    from shardmr.formats.arrow_values import widened

    pa, arrays = pyarrow(), []
    for field in schema:
        try:
            chunks = table[field.name].chunks if field.name in table.schema.names else [pa.nulls(len(table))]
            arrays.append(pa.chunked_array([widened(chunk, field.type) for chunk in chunks], field.type))
        except pa.ArrowException as error:
            raise FieldError(
                f'The column "{field.name}" is {field.type} elsewhere, which does not hold its values from sample '
                f'"{table["__key__"][0]}" on ({error}). Give all samples the same type.'
            ) from None
    return pa.Table.from_arrays(arrays, schema=schema)


def restored(field: Any, array: Any) -> list[Any]:
    """A column's values. Those that `table_of` made of arrays or JSON are that again."""
    import numpy as np

    from shardmr.formats.arrow_values import values_of

    kind, *axes = (field.metadata or {}).get(_NOTE, b"").split() or [b""]
    if kind == b"json" and (texts := values_of(array)):
        return [None if text is None else _parsed(text) for text in texts]
    if kind == b"entries":
        return [None if own is None else Entries(own) for own in values_of(array)]
    if kind != b"array":
        return values_of(array)
    inner, depth = field.type, 0
    while hasattr(inner, "value_type"):
        inner, depth = inner.value_type, depth + 1
    dtype = np.dtype({"halffloat": "f2", "float": "f4"}.get(str(inner), str(inner)))
    if depth == 1:
        found = (np.array(own.values.to_numpy(zero_copy_only=False), dtype) if own.is_valid else None for own in array)
    else:
        found = (None if own is None else np.array(own, dtype) for own in array.to_pylist())
    shaped = (own.reshape(0, *map(int, axes)) if own is not None and not len(own) else own for own in found)
    return [None if own is None else tagged(own, ARRAY) for own in shaped]


def _parsed(text: str) -> Any:
    """JSON that is only text stays as it is spelled, since a table's text in such a field is taken for JSON."""
    return text if isinstance(value := json.loads(text), str) else value
