"""The values of a table that Python's plain types would blur: dates, times, durations, UUIDs and maps.

Each is text, a float or a list to the user's code. Its class lets a shard and `write_table` keep its type.
"""

import io
import re
from collections.abc import Callable
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

from shardmr.formats.kinds import ARRAY, tagged


class Date(str):
    """In ISO 8601, as are the next two."""


class Time(str): ...


class Timestamp(str):
    def in_utc(self) -> str:
        """Text that sorts as the moments do, whatever their offsets."""
        found = re.fullmatch(r"(.{19})(\.\d+)?([-+].+)", self)
        if not found:
            return str(self)
        moment = datetime.fromisoformat(found[1] + found[3]).astimezone(timezone.utc)
        return f"{moment.isoformat()[:19]}{found[2] or ''}+00:00"


class Uuid(str): ...


class Duration(float):
    """Seconds. It is made from their exact decimal text, which has more digits than a float."""

    text: str

    def __new__(cls, text: str) -> "Duration":
        seconds = super().__new__(cls, text)
        seconds.text = text
        return seconds

    def __reduce__(self) -> tuple[Any, ...]:
        return Duration, (self.text,)

    @classmethod
    def of(cls, count: int, digits: int) -> "Duration":
        """From a count of units of which a second has 10 to the power of `digits`."""
        return cls(format(Decimal(count).scaleb(-digits), "f"))


class Nested:
    """A list or a dict that may hold any of these, or decimals or arrays, at any depth."""


class Pairs(Nested, list[Any]):
    """A map."""


class NestedList(Nested, list[Any]): ...


class NestedDict(Nested, dict[str, Any]): ...


SCALARS: dict[str, Callable[[str], Any]] = {
    "decimal": Decimal, "date": Date, "time": Time, "timestamp": Timestamp, "uuid": Uuid, "duration": Duration,
}  # fmt: skip
"""By the name under which each is stored. The order gives their numbers within MessagePack, and must stay."""
NAME_OF = {kind: name for name, kind in SCALARS.items()}
_PAIRS, _TUPLE, _ARRAY = range(64, 67)


def text_of(scalar: Any) -> str:
    return scalar.text if type(scalar) is Duration else format(scalar)


def packed(value: Any) -> bytes:
    """As MessagePack, with an extension type for each value that it lacks."""
    import msgpack

    def extended(value: Any) -> Any:
        if name := NAME_OF.get(type(value)):
            return msgpack.ExtType(list(SCALARS).index(name), text_of(value).encode())
        if isinstance(value, Pairs | tuple):
            return msgpack.ExtType(_PAIRS if isinstance(value, Pairs) else _TUPLE, packed(list(value)))
        if getattr(value, "ndim", 0):
            import numpy as np

            np.save(buffer := io.BytesIO(), value, allow_pickle=False)
            return msgpack.ExtType(_ARRAY, buffer.getvalue())
        plain = next((kind for kind in (list, dict, str, int, float) if isinstance(value, kind)), None)
        return plain(value) if plain and type(value) is not plain else in_json(value)

    return msgpack.packb(value, default=extended, strict_types=True)


def unpacked(data: bytes) -> Any:
    import msgpack

    def restored(number: int, data: bytes) -> Any:
        if number == _ARRAY:
            return load_array(data)
        if number in (_PAIRS, _TUPLE):
            return (Pairs if number == _PAIRS else tuple)(unpacked(data))
        return list(SCALARS.values())[number](data.decode())

    return nested(msgpack.unpackb(data, strict_map_key=False, ext_hook=restored))


def load_array(data: bytes) -> Any:
    import numpy as np

    return tagged(np.lib.format.read_array(io.BytesIO(data)), ARRAY)


def nested(value: Any) -> Any:
    return NestedList(value) if type(value) is list else NestedDict(value) if type(value) is dict else value


def in_json(value: Any) -> Any:
    """What stands in JSON for a value that JSON lacks."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    if type(value).__name__ in ("Decimal", "UUID"):  # their text is exact
        return format(value)
    raise TypeError(f"a {type(value).__name__} has no form in this format")
