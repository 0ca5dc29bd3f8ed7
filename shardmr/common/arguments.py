"""Checks of the arguments that many public functions share."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from shardmr.common.errors import UsageError


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


def checked_quality(quality: int) -> int:
    if not isinstance(quality, int) or not 1 <= quality <= 100:
        raise UsageError(f"quality={quality!r} must be a whole number from 1 to 100.")
    return quality


Fields = str | Iterable[str]

FieldsOrSlots = str | int | Sequence[str | int]
"""The names of fields, or the numbers of a tuple's slots."""


def checked_fields(groups: Iterable[Fields]) -> tuple[str, ...]:
    """Field names, given as words of one string, as separate arguments or as a list."""
    try:
        names = tuple(
            name for group in groups for text in ([group] if isinstance(group, str) else group) for name in text.split()
        )
    except (TypeError, AttributeError):
        names = ()
    if not names:
        raise UsageError('Name at least one field, as in "jpg cls". To keep samples by a function, use filter.')
    return names


def checked_positive(name: str, value: float) -> float:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise UsageError(f"{name}={value!r} must be a positive number.")
    return value


def checked_dtype(dtype: Any) -> str | None:
    """The name of a type for token ids."""
    import numpy as np

    with suppress(TypeError):
        if dtype is None or (np.dtype(dtype).kind in "iu" and np.dtype(dtype).isnative):
            return None if dtype is None else np.dtype(dtype).name
    raise UsageError(f'dtype={dtype!r} must be a type of whole numbers, such as "uint16" or "int32".')
