"""The values of an Arrow array in Python, and an array of such values. Nothing is rounded either way."""

import datetime
import uuid
from collections.abc import Sequence
from decimal import Decimal
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardmr.formats.kinds import ARRAY, tagged
from shardmr.formats.table_values import Date, Duration, Pairs, Time, Timestamp, Uuid, nested

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
NO_KEYS = pa.large_string()
"""The type of the keys of maps without any pairs, since Arrow allows no null there."""
_NOT_PLAIN = ("date", "time", "duration[", "decimal", "map<", "extension<")


def values_of(array: Any) -> list[Any]:
    """As `to_pylist`, but with the classes of `table_values`, and with arrays for tensors."""
    return list(map(nested, _values(array))) if _has_special_values(array.type) else array.to_pylist()


def _has_special_values(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return _has_special_values(kind.value_type)
    if kind.num_fields and not (pa.types.is_map(kind) or isinstance(kind, pa.BaseExtensionType)):
        return any(_has_special_values(kind.field(at).type) for at in range(kind.num_fields))
    return str(kind).startswith(_NOT_PLAIN)


def _values(array: Any) -> list[Any]:
    kind, types = array.type, pa.types
    if not _has_special_values(kind) or types.is_decimal(kind):
        return array.to_pylist()
    if isinstance(kind, pa.BaseExtensionType):
        return _of_extension(array)
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if types.is_duration(kind):
        return [None if n is None else Duration.of(n, _DIGITS[kind.unit]) for n in array.view(pa.int64()).to_pylist()]
    if types.is_temporal(kind):
        return _moments(array)
    if types.is_struct(kind):
        rows = zip(*map(_values, array.flatten()), strict=True)
        found: list[Any] = [dict(zip((field.name for field in kind), row, strict=True)) for row in rows]
    elif types.is_map(kind):
        pairs, edges = list(zip(_values(array.keys), _values(array.items), strict=True)), array.offsets.to_pylist()
        found = [Pairs(pairs[edges[at] : edges[at + 1]]) for at in range(len(array))]
    else:
        items = iter(_values(array.flatten()))
        found = [list(islice(items, len(scalar))) if scalar.is_valid else None for scalar in array]
    return [value if is_there else None for value, is_there in zip(found, array.is_valid().to_pylist(), strict=True)]


def _of_extension(array: Any) -> list[Any]:
    name = array.type.extension_name
    if name == "arrow.fixed_shape_tensor":
        tensors = iter(whole.to_numpy_ndarray() if len(whole := array.drop_null()) else ())
        return [tagged(next(tensors).copy(), ARRAY) if is_there else None for is_there in array.is_valid().to_pylist()]
    if name == "arrow.uuid":
        return [value and Uuid(value) for value in array.to_pylist()]
    return array.to_pylist() if name == "arrow.bool8" else _values(array.storage)


def _moments(array: Any) -> list[Any]:
    """`to_pylist` would need pandas for nanoseconds."""
    is_stamp = pa.types.is_timestamp(array.type)
    made = Timestamp if is_stamp else Date if pa.types.is_date(array.type) else Time
    if getattr(array.type, "unit", None) != "ns":
        return [None if moment is None else made(moment.isoformat()) for moment in array.to_pylist()]
    counts = array.view(pa.int64()).to_pylist()
    coarse = pa.timestamp("us", array.type.tz) if is_stamp else pa.time64("us")
    moments = pa.array([None if n is None else n // 1000 for n in counts], pa.int64()).view(coarse).to_pylist()

    def spelled(moment: Any, rest: int) -> str:
        if not rest:
            return moment.isoformat()
        whole, _, fraction = moment.isoformat(timespec="microseconds").partition(".")
        return f"{whole}.{fraction[:6]}{rest:03d}{fraction[6:]}"

    return [None if n is None else made(spelled(moment, n % 1000)) for moment, n in zip(moments, counts, strict=True)]


def array_of(values: Sequence[Any]) -> Any:
    """A `TypeError` if they are not of one type. Left to itself, Arrow would make them all like the first."""
    kinds = set(map(type, values)) - {type(None)}
    families = set(map(_family, kinds))
    if families == {Decimal, float} and float not in kinds:
        return pa.array(values)
    if len(families) != 1:
        return pa.nulls(len(values)) if not families else _refuse()
    family, is_null = families.pop(), [value is None for value in values]
    if family is dict:
        names = list(dict.fromkeys(name for value in values for name in value or ()))
        parts = [array_of([value and value.get(name) for value in values]) for name in names]
        return pa.StructArray.from_arrays(parts, names, mask=pa.array(is_null))
    if family in (list, Pairs):
        edges = list(accumulate((0 if value is None else len(value) for value in values), initial=0))
        edges = pa.array(edges, pa.int32(), mask=np.array([*is_null, False]))
        items = [item for value in values if value is not None for item in value]
        if family is list:
            return pa.ListArray.from_arrays(edges, array_of(items))
        keys, parts = array_of([key for key, _ in items]), array_of([part for _, part in items])
        return pa.MapArray.from_arrays(edges, keys if items else keys.cast(NO_KEYS), parts)
    if family is float:
        return _numbers(values, kinds)
    if family in (datetime.datetime, datetime.time, datetime.timedelta):
        return _temporal(values, family)
    if family is uuid.UUID:
        return pa.array([value and uuid.UUID(str(value)).bytes for value in values], pa.uuid())
    return pa.array([datetime.date.fromisoformat(own) if type(own) is Date else own for own in values])


_FAMILIES: list[tuple[Any, type]] = [
    (bool | np.bool_, bool), (Timestamp | datetime.datetime, datetime.datetime), (Date | datetime.date, datetime.date),
    (Time | datetime.time, datetime.time), (Duration | datetime.timedelta, datetime.timedelta),
    (Uuid | uuid.UUID, uuid.UUID), (np.timedelta64, np.timedelta64), (int | float | np.number, float), (Pairs, Pairs),
    (list | np.ndarray, list), (dict, dict),
]  # fmt: skip


def _family(kind: type) -> type:
    return next((family for members, family in _FAMILIES if issubclass(kind, members)), kind)


def _refuse() -> Any:
    raise TypeError("values of several types")


def _numbers(values: Sequence[Any], kinds: set[type]) -> Any:
    """They keep a NumPy type only if all have it."""
    if len(kinds) > 1 and not kinds <= {int, float}:
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    is_large = kinds != {float} and any(type(value) is int and value >= 2**63 for value in values)
    if is_large and any(isinstance(value, float) for value in values):
        _refuse()
    return pa.array(values, pa.uint64() if is_large else None)


def _temporal(values: Sequence[Any], family: type) -> Any:
    """In microseconds, or in nanoseconds if a value has any. Times with a zone are stored in UTC."""
    counts = [None if value is None else _nanoseconds(value, family) for value in values]
    zones = {is_zoned for _, is_zoned in filter(None, counts)}
    unit, size = ("ns", 1) if any(count % 1000 for count, _ in filter(None, counts)) else ("us", 1000)
    if len(zones) > 1 or (family is datetime.time and True in zones):
        _refuse()
    kind = pa.time64(unit) if family is datetime.time else pa.duration(unit)
    kind = pa.timestamp(unit, "UTC" if True in zones else None) if family is datetime.datetime else kind
    return pa.array([own and own[0] // size for own in counts], pa.int64()).view(kind)


def _nanoseconds(value: Any, family: Any) -> tuple[int, bool]:
    """Since 1970 or since midnight, and whether it has a zone."""
    if type(value) is Duration:
        return int(Decimal(value.text).scaleb(9)), False
    rest = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)  # as pandas has them
    if isinstance(value, str):
        whole, _, fraction = value.partition(".")
        rest = int(fraction[6:9]) if fraction[6:7].isdigit() else 0
        value = family.fromisoformat(f"{whole}.{fraction[:6]}{fraction[9:]}" if rest else str(value))
    is_zoned = getattr(value, "tzinfo", None) is not None
    start = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc if is_zoned else None)
    value = datetime.datetime.combine(start, value) if family is datetime.time else value
    since = value if family is datetime.timedelta else datetime.datetime.__sub__(value, start)
    return ((since.days * 86400 + since.seconds) * 10**6 + since.microseconds) * 1000 + rest, is_zoned


def widened(array: Any, kind: Any) -> Any:
    """As `cast`, which makes broken arrays of some nested types with nulls."""
    if array.type == kind or pa.types.is_null(array.type) or not len(array):
        return array if array.type == kind else pa.nulls(len(array), kind)
    if pa.types.is_struct(kind):
        own = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        parts = [widened(own.get(field.name, pa.nulls(len(array))), field.type) for field in kind]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=array.is_null())
    if not (pa.types.is_map(kind) or pa.types.is_list(kind)):
        return array.cast(kind)
    edges = pa.array(array.offsets.to_numpy(), mask=np.array([*array.is_null().to_pylist(), False]))
    if pa.types.is_list(kind):
        return pa.ListArray.from_arrays(edges, widened(array.values, kind.value_type), kind)
    return pa.MapArray.from_arrays(
        edges, widened(array.keys, kind.key_type), widened(array.items, kind.item_type), kind
    )
