"""Checks of a loader's arguments against each other."""

from collections.abc import Mapping
from typing import Any

from shardmr.common.arguments import checked_count
from shardmr.common.errors import UsageError
from shardmr.formats.kinds import Kind
from shardmr.ops.padding import Pad


def check_together(
    named: Mapping[Kind, Any],
    on_device: Any,
    collate: Any,
    on_batch: Any,
    on_error: str,
    most: Any,
    going_on: str = "replace",
) -> None:
    """Refuse the options of a loader or a stream that cannot work. `going_on` is its other value of `on_error`."""
    if on_error not in ("raise", going_on):
        why = (
            "Ranks could not skip samples in step, but a stream can."
            if going_on == "replace"
            else "A stream needs no replacements."
        )
        raise UsageError(f'on_error={on_error!r} must be "raise" or "{going_on}". {why}')
    if most is not None:
        checked_count("max_failures", most, 0)
        if on_error != going_on:
            raise UsageError(
                f'max_failures counts the samples that training goes on without. Pass on_error="{going_on}" too.'
            )
    if not all(fn is None or callable(fn) for fn in (collate, on_batch)):
        raise UsageError("collate takes a function of a list of samples, and on_batch one of a batch.")
    if collate and not isinstance(collate, Pad) and any(names is not None for names in named.values()):
        raise UsageError(
            "A custom collate cannot be combined with images, masks or boxes. Leave them out, or use on_batch."
        )
    first = on_device[0] if isinstance(on_device, list | tuple) and on_device else on_device
    if on_error == going_on and type(first).__name__ == "DecodeJpeg":
        raise UsageError("DecodeJpeg finds a bad image when its batch is made already. Use an op from shardmr.image.")
