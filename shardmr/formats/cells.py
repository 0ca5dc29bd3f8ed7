"""A table's values, and how they keep their type in a shard. docs/formats.md has the stored form.

In memory, a value from a table is a `Cell`: a subclass of its own type. It can be written under any name, and comes
back from the shard as a `StoredCell`, which is bytes that know what they stand for.
"""

import json
import operator
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, ClassVar

from shardmr.errors import FieldError


class Cell:
    """A value from a table."""

    __slots__ = ()


class TextCell(Cell, str):
    __slots__ = ()


class _IntCell(Cell, int): ...


class _FloatCell(Cell, float): ...


class _ListCell(Cell, list[Any]): ...


class _DictCell(Cell, dict[str, Any]): ...


class BoolCell(Cell, int):
    def __repr__(self) -> str:
        return repr(bool(self))


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    name = f"__{compare.__name__}__"

    def method(self: Any, other: Any) -> Any:
        base = bytes if isinstance(self, bytes) else str
        if isinstance(other, base) and not isinstance(other, Spelled):
            return getattr(base, name)(self, other)
        ours, theirs = self.value, other.value if isinstance(other, Spelled) else other
        is_decimal = isinstance(self, DecimalCell | _StoredDecimal)
        return compare(float(ours) if is_decimal and isinstance(theirs, float) else ours, theirs)

    return method


def _arithmetic(name: str) -> Callable[[Any, Any], Any]:
    """A stored number adds and multiplies as a number, where bytes would be joined or repeated."""

    def method(self: Any, other: Any) -> Any:
        ours, theirs = self.value, other.value if isinstance(other, Spelled) else other
        if isinstance(ours, Number) and isinstance(theirs, Number):
            return getattr(operator, name.removeprefix("r"))(*(theirs, ours) if name[0] == "r" else (ours, theirs))
        return getattr(bytes, f"__{name}__", lambda *_: NotImplemented)(self, other)

    return method


class Spelled:
    """Text or bytes that spell out a `value`, and compare like it. Against plain text or bytes, they are just that."""

    __slots__ = ()

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )

    @property
    def value(self) -> Any:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return bool(self.value)


class DecimalCell(Spelled, TextCell):  # type: ignore[misc, unused-ignore]
    """A decimal number's exact digits."""

    __slots__ = ()
    __hash__ = str.__hash__

    @property
    def value(self) -> Any:
        return _decimal(self)


class StoredCell(Spelled, bytes):  # type: ignore[misc, unused-ignore]
    """A field that came from a table's cell."""

    __slots__ = ()
    __hash__ = bytes.__hash__

    mark: ClassVar[bytes]
    """The group name in its tar header."""

    __add__, __radd__, __sub__, __rsub__, __mul__, __rmul__, __truediv__, __rtruediv__, __mod__ = map(
        _arithmetic, ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "mod")
    )

    def __contains__(self, part: Any) -> bool:
        return part in (bytes(self) if isinstance(part, bytes | bytearray | memoryview) else self.value)


class StoredText(StoredCell):
    __slots__ = ()
    mark = b"shardmr:text"

    @property
    def value(self) -> str:
        return self.decode()


class _StoredJson(StoredCell):
    __slots__ = ()
    mark = b"shardmr:json"

    @property
    def value(self) -> Any:
        return json.loads(self.decode())


class _StoredDecimal(StoredCell):
    __slots__ = ()
    mark = b"shardmr:decimal"

    @property
    def value(self) -> Any:
        return _decimal(self.decode())


class _StoredMsgpack(StoredCell):
    __slots__ = ()
    mark = b"shardmr:msgpack"

    @property
    def value(self) -> Any:
        import msgpack

        return msgpack.unpackb(self, strict_map_key=False)


BY_MARK = {kind.mark: kind for kind in (StoredText, _StoredJson, _StoredDecimal, _StoredMsgpack)}


class FileHolder(Cell):
    """A struct or list with files in it, each of which is also one of the sample's `fields`."""

    fields: tuple[str, ...]
    rest: Any
    """The same without the files' bytes."""

    def to_write(self, sample: Mapping[str, Any]) -> Any:
        """The files are written once: here only if their own fields are gone."""
        are_kept = all(field in sample or field.rpartition(".")[2] in sample for field in self.fields)
        return cell(self.rest) if are_kept else self


class FileStruct(FileHolder, dict[str, Any]): ...


class FileList(FileHolder, list[Any]): ...


_CELLS: dict[type, type] = {
    str: TextCell, int: _IntCell, float: _FloatCell, list: _ListCell, dict: _DictCell, bool: BoolCell
}  # fmt: skip


def cell(value: Any) -> Any:
    """A table's value in a form that can be written under any name."""
    if kind := _CELLS.get(type(value)):
        return kind(value)
    if isinstance(value, bytes | Cell):
        return value
    return DecimalCell(plain(value)) if type(value).__name__ == "Decimal" else cell(plain(value))


def plain(value: Any) -> Any:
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


def stored(value: Cell) -> StoredCell:
    """A cell's bytes: text as it is, and all else as JSON, or as MessagePack if there are bytes in it."""
    if isinstance(value, str):
        return (_StoredDecimal if isinstance(value, DecimalCell) else StoredText)(value.encode())
    try:
        return _StoredJson(json.dumps(bool(value) if isinstance(value, BoolCell) else value, default=plain).encode())
    except TypeError:
        import msgpack

        return _StoredMsgpack(msgpack.packb(value, default=plain))


def whole_number(data: StoredCell) -> int | None:
    """The whole number that a cell spells, also as 3.0 or as true."""
    try:
        return int(data)
    except ValueError:
        number = _number(data)
    return int(number) if number is not None and number.is_integer() else None


def as_class(data: StoredCell) -> bytes:
    """A cell as a `cls` field. A number must be whole; a name or a list keeps its type."""
    if data.strip().lstrip(b"-").isdigit():
        return bytes(data)
    if (whole := whole_number(data)) is not None:
        return b"%d" % whole
    if _number(data) is not None and (isinstance(data, _StoredJson) or not data.isalpha()):
        raise FieldError(f"{data.decode()} is not a whole number. Round it, or give the column another name.")
    return data


def as_json(text: str) -> bytes:
    """A text cell as a `json` field: as it is if it holds JSON, and otherwise as a JSON string."""
    try:
        json.loads(text)
    except ValueError:
        return json.dumps(text).encode()
    return text.encode()


def _number(data: StoredCell) -> float | None:
    try:
        return float(data.value)
    except (TypeError, ValueError):
        return None


def _decimal(digits: str) -> Any:
    from decimal import Decimal

    return Decimal(digits)
