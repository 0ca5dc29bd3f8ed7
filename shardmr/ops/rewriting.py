"""Lets ops learn of their neighbours: to fuse, to keep masks in line, and to skip fields that none of them uses."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from shardmr.arguments import checked_fields
from shardmr.formats import codecs
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.image.transforms import ImageOp, Views
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.per_sample import Decode, Filter, MapImage, Rename, Select, Shuffle, ToTuple


def fused(ops: Sequence[Op]) -> list[Op]:
    """The ops, with each image op that the next one can finish marked as `defers`. Hashes and draws stay as they are."""

    def fields_of(op: Op | None) -> object:
        is_plain = (
            isinstance(op, MapImage) and type(op.fn).__module__ == ImageOp.__module__ and not isinstance(op.fn, Views)
        )
        return (op.fn.field, op.fn.masks) if is_plain else None  # type: ignore[union-attr]

    return [
        replace(op, defers=True)
        if isinstance(op, MapImage) and fields_of(op) and fields_of(op) == fields_of(later)
        else op
        for op, later in pairwise([*ops, None])
        if op
    ]


def fields_used(ops: Sequence[Op]) -> Callable[[str], bool] | None:
    """Which stored fields can matter to the result, if only built-in ops see them before a `select` or `to_tuple`."""
    names: list[str] = []
    for op in ops:
        if isinstance(op, Select | ToTuple):
            wanted = {name for each in (*names, *op.fields) for name in each.split(";")}
            has_images = any(isinstance(op, MapImage) for op in ops)
            return lambda name: (
                name in wanted or (has_images and tag_by_name(name) is not None and not codecs.is_plain(name))
            )
        if isinstance(op, Rename):
            names += itertools.chain.from_iterable(op.new_from_old)
        elif isinstance(op, MapImage) and type(op.fn).__module__ == ImageOp.__module__:
            names += checked_fields(["__key__", *filter(None, (op.fn.field, op.fn.masks, op.fn.boxes))])
        elif not isinstance(op, Decode) or op.runs_user_code:
            break
    return None


def appended(ops: tuple[Op, ...], op: Op) -> tuple[Op, ...]:
    """The ops with one more. Image ops and `decode` learn of each other, so that their order loses nothing."""
    told, op = list(ops), _with_followers(op, ops)
    for at, earlier in reversed(list(enumerate(ops))):
        if isinstance(op, MapImage) and isinstance(earlier, Decode) and (masks := op.fn._mask_names()):
            told[at] = replace(earlier, masks=(*earlier.masks, *masks))
        elif isinstance(op, Decode) and isinstance(earlier, MapImage) and not earlier.decoded_by:
            told[at] = replace(earlier, decoded_by=op)
        elif isinstance(op, Decode) and earlier.runs_user_code and earlier.kind is not OpKind.FILTER:
            break  # the user's function has seen the op's result
    return (*told, op)


def _with_followers(op: Op, earlier: Sequence[Op]) -> Op:
    """An image op that names no masks or boxes moves those of the image op before it, or they would fall out of line."""
    last = after_last(earlier, lambda each: isinstance(each, MapImage))
    before = earlier[last - 1] if last else None
    if not (isinstance(op, MapImage) and isinstance(before, MapImage)) or op.fn.field != before.fn.field:
        return op
    named = {role: names for role in ("masks", "boxes") if (names := getattr(before.fn, role))}
    if not (named := {role: names for role, names in named.items() if getattr(op.fn, role) is None}):
        return op
    if all(isinstance(each, Decode | Filter | Shuffle) for each in earlier[last:]) and not isinstance(op.fn, Views):
        return replace(op, fn=replace(op.fn, **named))
    logging.getLogger("shardmr").warning("%s will not move %s with the image. Name them on it, too.", op, named)
    return op


def keeping_masks(ops: Sequence[Op], names: Sequence[str]) -> tuple[Op, ...]:
    """The ops, with each `decode` leaving the values of these fields as they are."""
    return tuple(replace(op, masks=(*op.masks, *names)) if names and isinstance(op, Decode) else op for op in ops)
