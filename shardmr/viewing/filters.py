"""The browser's filters, such as `score > 0.3 and lang = en`. Nothing in their text is run."""

import json
import operator
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import UsageError
from shardmr.formats.codecs.arrays import Array
from shardmr.storage.columns import is_text

_COMPARISONS = {
    "<=": operator.le, ">=": operator.ge, "!=": operator.ne, "==": operator.eq, "=": operator.eq, "<": operator.lt,
    ">": operator.gt, "contains": lambda values, text: np.array([text.lower() in each.lower() for each in values.tolist()], bool),
}  # fmt: skip
_CONDITION = re.compile(
    r"""\s*(([^\s<>=!]+)\s*(?:\sis\s+(not\s+)?(?:missing|null)|(<=|>=|!=|==|=|<|>|\bcontains\b)\s*"""
    r"""("(?:[^"\\]|\\.)*"|'[^']*'|[^\s"']+)))\s*(?:\band\b|$)""",
    re.IGNORECASE,
)


class Condition(NamedTuple):
    text: str
    name: str
    comparison: str
    """With "missing" and "present", there is no `value`."""
    value: str

    def keeps(self, values: Array) -> Array:
        if self.comparison in ("missing", "present"):
            return (values == "" if is_text(values) else ~np.isfinite(values)) == (self.comparison == "missing")
        return _COMPARISONS[self.comparison](values, self._like(values)) & (values == values)

    def _like(self, values: Array) -> Any:
        """What its value means beside these."""
        if is_text(values):
            return self.value
        if self.comparison != "contains":
            with suppress(ValueError):
                truth, text = {"true": 1, "false": 0}.get(self.value.lower()), self.value
                return truth if truth is not None else int(text) if re.fullmatch(r"-?\d{1,20}", text) else float(text)
        raise UsageError(f'The column "{self.name}" holds numbers. Compare it with one, as in: {self.name} > 0.3')


def conditions_in(where: str) -> list[Condition]:
    conditions, at = list[Condition](), 0
    while where[at:].strip():
        if not (match := _CONDITION.match(where, at)):
            raise UsageError(
                f'"{where[at:].strip()}" is no filter. Write one like: score > 0.3 and lang = en and txt contains "a cat" '
                "and width is missing"
            )
        whole, name, is_not, comparison, text = match.groups("")
        try:
            text = json.loads(text) if text[:1] == '"' else text[1:-1] if text[:1] == "'" else text
        except ValueError:
            text = text[1:-1]
        conditions.append(Condition(whole, name, comparison.lower() or ("present" if is_not else "missing"), text))
        at = match.end()
    return conditions


def narrowed(where: str, more: str) -> str:
    return " and ".join(dict.fromkeys(own.text for own in (*conditions_in(where), *conditions_in(more))))
