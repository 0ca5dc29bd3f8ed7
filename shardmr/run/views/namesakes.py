"""A column does not replace a field. So one with a field's name must have its values, or a `map` would get the wrong ones."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from shardmr.common.errors import FieldError, ShardmrError
from shardmr.formats.cells import number_in
from shardmr.formats.names import is_meta
from shardmr.ops.base import Op
from shardmr.ops.columns import ColumnSpec, ReadPath, plain_value, value_at
from shardmr.ops.fingerprint import digest
from shardmr.sources.base import Part
from shardmr.sources.picked import samples_at
from shardmr.storage.shard_reader import ReadContext

if TYPE_CHECKING:
    from shardmr.run.views.selector import Rows, Selector


class _HashField(Op, id="HashField"):
    """A hash of a field's value, or "" if the sample has none."""

    name: str

    label = "{name}"

    def function(self) -> Callable[..., Any]:
        return lambda sample: _hashed(value_at(sample, self.name)) if self.name in sample else ""


def _hashed(value: Any) -> str:
    """The same for a number and for its text, which a table without types has."""
    with suppress(FieldError, UnicodeError):
        value = plain_value(value)
    if isinstance(value, str):
        number = {"true": 1, "false": 0}.get(value.strip().lower(), number_in(value.strip()))
        value = value if number is None else number
    return digest(int(value) if isinstance(value, int | float) and value % 1 == 0 else value)


def fields_of_first(parts: Sequence[Part]) -> set[str]:
    for part in parts[:4]:
        with suppress(ShardmrError), closing(samples_at(part.unsliced()[0], [0], ReadContext())) as samples:
            sample = next(samples)
            return {name for name in sample if not is_meta(str(name))} if isinstance(sample, Mapping) else set()
    return set()


def check_namesakes(selector: "Selector", numbers: Sequence[int], fields: set[str]) -> None:
    specs = {name: ColumnSpec(f"the field {name}", _HashField(name)) for name in fields}
    own = {step.name for step in selector.steps if isinstance(step, ColumnSpec) and step.reader != ReadPath(step.name)}

    def namesakes(rows: "Rows") -> list[str]:
        return sorted(fields & (own | rows.table_names()))

    def check(rows: "Rows") -> None:
        for name in namesakes(rows):
            column = rows.named(name).tolist()
            for at, field in enumerate(rows.computed(specs[name]).tolist()):
                if field and field != _hashed(column[at]):
                    raise FieldError(
                        f'"{name}" is both a field and a column, and they differ for sample "{rows.key(at)}" of '
                        f"{rows.part.label}. Give the column another name. To replace the field, leave it out with "
                        "select, then join the table and write the result."
                    )

    if selector.each(numbers[:1], namesakes)[0]:
        selector.each(numbers, check)
