"""A hash of some ops that tells a stream's state from another's.

Unlike a job's hash, it leaves out the objects that a function refers to, such as a list that it logs to, or a model. They may
differ between ranks and runs, while the position holds.
"""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

from shardmr.ops.base import Op
from shardmr.storage.commits import short_hash

_PYTHON = "{}.{}".format(*sys.version_info)


def outline(ops: Sequence[Op]) -> str:
    return f"{_PYTHON}:{short_hash([op.stable_id for op in ops])[:6]}:{short_hash(_plain(tuple(ops)))[:8]}"


def differ(one: str, other: str) -> bool:
    """Between two versions of Python, only the kinds of the ops can be compared."""
    first, second = one.split(":"), other.split(":")
    return first != second if first[0] == second[0] else first[1] != second[1]


def _plain(value: Any, depth: int = 8) -> Any:
    if value is None or type(value) in (bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, frozenset):
        return short_hash(sorted(str(_plain(own, 1)) for own in value))
    if not depth:
        return ""
    if isinstance(value, CodeType):
        constants = [own for own in value.co_consts if not isinstance(own, str) or "<locals>" not in own]
        parts: Any = value.co_code, value.co_names, *constants
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, *sorted(value.keywords.items())
    elif hasattr(value, "__code__"):
        cells = (cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith("empty>"))
        parts = value.__code__, value.__defaults__, *cells
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("shardmr."):
        given = [own.name for own in dataclasses.fields(value) if own.compare and _is_set(own, value)]
        parts = getattr(value, "stable_id", type(value).__name__), *given, *(getattr(value, name) for name in given)
    elif isinstance(value, tuple):
        parts = value
    else:
        return getattr(value, "__name__", type(value).__name__)
    return [_plain(own, depth - 1) for own in parts]


def _is_set(field: Any, owner: Any) -> bool:
    """So that a later release can add a field with a default."""
    return field.default is dataclasses.MISSING or _plain(getattr(owner, field.name)) != _plain(field.default)
