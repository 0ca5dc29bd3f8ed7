"""What a column is: one small value for each sample, from a field, a JSON path or a function."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardmr.common.errors import FieldError, MissingValueError, StorageError, UsageError
from shardmr.common.seeds import seed_of
from shardmr.formats import codecs
from shardmr.formats.cells import number_in
from shardmr.formats.kinds import Kind
from shardmr.formats.names import COLUMNS, is_meta
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.failures import Caught
from shardmr.ops.fingerprint import digest, has_user_code
from shardmr.ops.per_sample import Decode, Map, MapImage, Select, ToTuple
from shardmr.storage.columns import text_array
from shardmr.storage.run_folders import RunFolder

Definition = str | Callable[[Any], Any]
"""A field's name, a path into a JSON field, or a function of the sample."""

_DECODED = (Kind.TEXT, Kind.INTEGER, Kind.DATA, Kind.ARRAY)


class ReadPath(Op, id="ReadPath"):
    path: str

    label = "{path}"

    def function(self) -> Callable[..., Any]:
        return lambda sample: value_at(sample, self.path)


class ReadLength(ReadPath, id="ReadLength"):
    """A number as it is, and the length of anything else."""

    def function(self) -> Callable[..., Any]:
        return lambda sample: len(value) if hasattr(value := _scalar(value_at(sample, self.path)), "__len__") else value


class ReadNumber(ReadPath, id="ReadNumber"):
    """The number that a text spells, and NaN for anything else."""

    def function(self) -> Callable[..., Any]:
        def read(sample: Any) -> float:
            number = number_in(value) if isinstance(value := value_at(sample, self.path), str) else None
            return math.nan if number is None else float(number)

        return read


class DropColumns(Op, id="DropColumns"):
    """Takes away the columns that were stored with the samples for a loader's options."""

    label = "dropping the columns"

    def function(self) -> Callable[..., Any]:
        return lambda sample: (
            {name: sample[name] for name in sample if name != COLUMNS} if type(sample) is dict else sample
        )


class HashKey(Op, id="HashKey"):
    """A number from 0 up to 1."""

    seed: int

    label = "hashing the key"

    def function(self) -> Callable[..., Any]:
        return lambda sample: (seed_of(self.seed, str(value_at(sample, "__key__"))) >> 11) / 2**53


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    reader: Op
    """Its function takes a sample, and gives the value."""
    ops: tuple[Op, ...] = ()
    """What is done to a stored sample first."""
    is_named: bool = False
    """Whether the user asked for it by `with_columns`."""
    version: object = None
    """Stands for its code, if the user gave one."""
    may_fail: bool = False
    """Whether a sample that fails gets False, and is noted."""
    run: RunFolder = field(default_factory=RunFolder, init=False, compare=False, repr=False)

    @property
    def is_lasting(self) -> bool:
        """Whether a later run may reuse it. The user's code may read files that no hash sees."""
        return self.is_named or not (self.may_fail or any(map(has_user_code, (*self.ops, self.reader))))

    def named(self, version: object) -> "ColumnSpec":
        return replace(self, is_named=True, version=version)

    def code(self) -> str:
        return digest((self.ops, self.reader) if self.version is None else (self.name, str(self.version)))

    @classmethod
    def of(cls, name: str, definition: Any, earlier: Sequence[Op], path: type[ReadPath] = ReadPath) -> "ColumnSpec":
        """The column of samples as the `earlier` ops leave them."""
        ops = tuple(op for op in earlier if op.kind is not OpKind.STREAM)
        if download := next((op for op in ops if op.downloads), None):
            raise UsageError(
                f'"{name}" would run {download} a second time. Store its result first, with write(folder).'
            )
        if isinstance(definition, str) and definition:
            return cls(name, path(definition), _ops_that_make_fields(ops))
        if not (callable(definition) or isinstance(definition, Op)):
            raise UsageError(
                f'The column "{name}" must be a field, a path such as "json.score", or a function; got {definition!r}.'
            )
        reader = definition if isinstance(definition, Op) else Map(definition)
        if random := next((op for op in ops if op.kind is OpKind.SEEDED), None):
            what = reader if reader.kind is OpKind.FILTER else f'The column "{name}"'
            raise UsageError(
                f"{what} is computed once, and follows {random}, which is random. Put it before the random op."
            )
        return cls(name, reader, ops)


KEYS = ColumnSpec("__key__", ReadPath("__key__"))


def _ops_that_make_fields(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """A field is taken before the first random op or `to_tuple`, and no image is decoded for nothing."""
    ops = ops[: next((at for at, op in enumerate(ops) if op.kind is OpKind.SEEDED or isinstance(op, ToTuple)), None)]

    def may_change_fields(op: Op) -> bool:
        return (
            op.runs_user_code
            or getattr(op, "allow_pickle", False)
            or not isinstance(op, Decode | MapImage | Select | DropColumns)
        )

    return ops[: after_last(ops, may_change_fields)]


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name or is_meta(name) or {" ", ";"} & {*name}:
        raise UsageError(f'{name!r} cannot name a column. Use a plain word, such as "score".')
    return name


def value_at(sample: Any, path: str) -> Any:
    """A field, decoded by its extension, or a value within it."""
    if not isinstance(sample, Mapping):
        raise FieldError(f'The sample is a {type(sample).__name__}, not a dict, so it has no "{path}".')
    if COLUMNS in sample and path in sample[COLUMNS]:
        return sample[COLUMNS][path]
    field, rest = _longest_name(sample, path, True)
    if field is None:
        have = ", ".join(name for name in map(str, sample) if not is_meta(name))
        raise MissingValueError(
            f'There is no column or field "{path}". The fields are {have}; with_columns adds columns.'
        )
    value = codecs.decode_stored(field, sample[field]) if codecs.kind_of(field) in _DECODED else sample[field]
    while rest:
        within = dict(zip(map(str, range(len(value))), value, strict=True)) if isinstance(value, list) else value
        name, later = _longest_name(within, rest, False) if isinstance(within, Mapping) else (None, rest)
        if name is None:
            have = f"only {', '.join(map(str, within))}" if isinstance(within, Mapping) else f"a {type(value).__name__}"
            raise MissingValueError(f'"{path}" is missing: where "{rest}" should be, there is {have[:200]}.')
        value, rest = within[name], later
    return value


def _longest_name(values: Mapping[Any, Any], path: str, is_field: bool) -> tuple[str | None, str]:
    """The longest start of a dotted path that names one of the values, and the rest of the path."""
    name = path
    while name:
        for spelling in (name, name.lower()) if is_field else (name,):
            if spelling in values:
                return spelling, path[len(name) + 1 :]
        name = name.rpartition(".")[0]
    return None, path


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def plain_value(value: Any) -> Any:
    """A number, a bool, text, or a list of numbers."""
    if type(value) in (int, float, bool, str):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if type(value).__name__ == "Decimal":
        return float(value)
    if isinstance(value, list | tuple) and all(isinstance(_scalar(each), int | float) for each in value):
        return [plain_value(each) for each in value]
    if isinstance(value, bytes) and len(value) < 2**16 and b"\0" not in value:
        return value.decode()
    what = "null" if value is None else f"a {type(value).__name__}"
    raise FieldError(f"It is {what}, and not a number, text or a tuple of numbers. Give a function that makes one.")


class _DecodedOnUse(dict[Any, Any]):
    def __init__(
        self, stored: Mapping[Any, Any], decode: Callable[[Any], Any], done: dict[Any, Any] | None = None
    ) -> None:
        super().__init__(stored)
        self._stored, self._decode, self._done = stored, decode, {} if done is None else done

    def __getitem__(self, name: Any) -> Any:
        if (value := super().__getitem__(name)) is not self._stored.get(name):  # the function has set it
            return value
        if name not in self._done:
            self._done[name] = self._decode({name: value})[name]
        return self._done[name]

    def __iter__(self) -> Iterator[Any]:  # so that `{**sample}` goes through `__getitem__`
        return super().__iter__()

    def copy(self) -> "_DecodedOnUse":
        copy = _DecodedOnUse(dict(super().items()), self._decode, self._done)
        copy._stored = self._stored
        return copy

    def pop(self, name: Any, *default: Any) -> Any:
        return [self[name], super().pop(name)][0] if name in self else super().pop(name, *default)

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]


class EvaluateColumns(Op, id="EvaluateColumns"):
    """Makes a tuple of each sample: its key, and its value in each column."""

    readers: tuple[tuple[str, Op], ...]
    decode: Decode | None = None
    """Done first, but only to the fields that are used. So no image is decoded for a label, and a bad one does no harm."""

    runs_user_code = ends_samples = True
    label = "columns"

    def function(self) -> Callable[..., Any]:
        readers = [(name, reader.function(), reader.kind is OpKind.FILTER) for name, reader in self.readers]
        decode = self.decode and self.decode.function()

        def evaluate(sample: Any) -> tuple[Any, ...]:
            row = [sample.get("__key__") if isinstance(sample, Mapping) else None]
            sample = _DecodedOnUse(sample, decode) if decode and type(sample) is dict else sample
            for name, read, is_filter in readers:
                try:
                    value = read(sample.copy() if isinstance(sample, dict) else sample)
                    row.append(bool(value) if is_filter else plain_value(value))
                except StorageError:
                    raise
                except Exception as error:
                    what = name if is_filter else f'The column "{name}"'
                    raise FieldError(f"{what} has no value. {Caught.of(error).summary}") from error
            return tuple(row)

        return evaluate

    def arrays(self, rows: Sequence[tuple[Any, ...]], label: str) -> list[Any]:
        keys, *columns = zip(*rows, strict=True) if rows else [()] * (len(self.readers) + 1)
        return [as_array(name, own, keys, label) for (name, _), own in zip(self.readers, columns, strict=True)]


def as_array(name: str, values: Sequence[Any], keys: Sequence[Any], label: str) -> Any:
    """Plain values as one array. They must all be of one kind."""
    import numpy as np

    kinds = [
        "text" if type(value) is str else f"{len(value)} numbers" if type(value) is list else "a number"
        for value in values
    ]
    if len(set(kinds)) > 1:
        at = next(at for at, kind in enumerate(kinds) if kind != kinds[0])
        raise FieldError(
            f'The column "{name}" of {label} is {kinds[0]} for sample "{keys[0]}" ({values[0]!r:.40}), and {kinds[at]} '
            f'for "{keys[at]}" ({values[at]!r:.40}). Give a function that makes them alike.'
        )
    array = text_array(values) if kinds[:1] == ["text"] else np.array(values)
    if array.dtype.kind in "fO" and values and all(type(value) is int for value in values):
        if not 0 <= min(values) <= max(values) < 2**64:
            key = keys[values.index(max(values, key=abs))]
            raise FieldError(f'The column "{name}" of {label} is past 64 bits for sample "{key}". Make it text.')
        return np.array(values, np.uint64)
    return array
