"""Lets ops learn of their neighbours: to fuse, to keep masks in line, and to skip fields that none of them uses."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from shardmr.common.arguments import checked_fields
from shardmr.common.errors import UsageError
from shardmr.formats import codecs
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.formats.names import NAME_FIELD, is_pattern, matching
from shardmr.image.followers import Followers
from shardmr.image.transforms import ImageOp, Views
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.per_sample import Decode, Filter, MapImage, Rename, Select, Shuffle, ToTuple
from shardmr.ops.side_data import AddPartner

_KEEP_FIELDS = Decode | Filter | Shuffle


def fused(ops: Sequence[Op]) -> list[Op]:
    """The ops, with each image op that the next one can finish marked as `defers`. Hashes and draws stay as they are."""

    def fields_of(op: Op | None) -> object:
        is_plain = (
            isinstance(op, MapImage) and type(op.fn).__module__ == ImageOp.__module__ and not isinstance(op.fn, Views)
        )
        return (op.fn.field, op.fn.masks, op.followers) if is_plain else None  # type: ignore[union-attr]

    if ops and ops[-1].encodes:
        last_seen = after_last(
            ops, lambda op: isinstance(op, Decode) or (op.runs_user_code and not isinstance(op, Filter))
        )
        ops = [
            *ops[:last_seen],
            *(replace(op, is_stored=True) if isinstance(op, MapImage) else op for op in ops[last_seen:]),
        ]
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
            patterns = ";".join(filter(is_pattern, wanted))
            return lambda name: (
                name in wanted
                or bool(patterns and matching([name], patterns))
                or (has_images and tag_by_name(name) is not None and not codecs.is_plain(name))
            )
        if isinstance(op, Rename):
            names += itertools.chain.from_iterable(op.new_from_old)
        elif isinstance(op, MapImage) and type(op.fn).__module__ == ImageOp.__module__:
            names += checked_fields(["__key__", *filter(None, (op.fn.field, op.fn.masks, op.fn.boxes))])
            names += [name for each in op.followers for name in (*each.masks, *each.boxes)]
        elif isinstance(op, AddPartner) and op.order.replace and isinstance(op.order.key, str):
            names += [op.order.key, NAME_FIELD]
        elif not isinstance(op, Decode) or op.runs_user_code:
            break
    return None


def appended(ops: tuple[Op, ...], op: Op) -> tuple[Op, ...]:
    """The ops with one more. Image ops and `decode` learn of each other, so that their order loses nothing."""
    _check_images_are_kept(ops, op)
    told = list(with_followers_told(ops, op.fn._named()) if isinstance(op, MapImage) else ops)
    op, ops = _with_followers(op, ops), tuple(told)
    for at, earlier in reversed(list(enumerate(ops))):
        if isinstance(op, MapImage) and isinstance(earlier, Decode) and (masks := op.fn._mask_names()):
            told[at] = replace(earlier, masks=(*earlier.masks, *masks))
        elif isinstance(op, Decode) and isinstance(earlier, MapImage) and not earlier.decoded_by:
            told[at] = replace(earlier, decoded_by=op)
        elif isinstance(op, Decode) and earlier.runs_user_code and earlier.kind is not OpKind.FILTER:
            break  # the user's function has seen the op's result
    return (*told, op)


def _with_followers(op: Op, earlier: Sequence[Op]) -> Op:
    """An image op that names no masks or boxes moves those of the earlier ones, or they would fall out of line."""
    if not isinstance(op, MapImage):
        return op
    last = after_last(earlier, lambda each: isinstance(each, MapImage))
    before, is_near = (
        earlier[last - 1] if last else None,
        all(isinstance(each, _KEEP_FIELDS) for each in earlier[last:]),
    )
    if isinstance(before, MapImage) and is_near and op.fn.field == before.fn.field and not isinstance(op.fn, Views):
        roles = [role for role in ("masks", "boxes") if getattr(op.fn, role) is None and getattr(before.fn, role)]
        fn = replace(op.fn, **{role: getattr(before.fn, role) for role in roles}) if roles else op.fn
        return replace(op, fn=fn, followers=before.followers)
    named = (each for other in earlier if isinstance(other, MapImage) for each in (other.fn._named(), *other.followers))
    return replace(op, followers=tuple(each for each in dict.fromkeys(named) if _adds_to(op, each)))


def _adds_to(op: MapImage, named: Followers) -> bool:
    return bool((named.masks and op.fn.masks is None) or (named.boxes and op.fn.boxes is None))


def with_followers_told(ops: Sequence[Op], named: Followers) -> tuple[Op, ...]:
    """The ops, with those that a mask or boxes have been through moving them too, though only a later step names them."""
    start = after_last(ops, lambda op: op.runs_user_code and not isinstance(op, Filter | Decode))
    images = {name for op in ops[start:] if isinstance(op, MapImage) for name in op.fn._named().images}
    named = Followers(named.images, *(tuple(name for name in names if name not in images) for names in named[1:]))

    def told(op: Op) -> Op:
        return replace(op, followers=(*op.followers, named)) if isinstance(op, MapImage) and _adds_to(op, named) else op

    return (*ops[:start], *map(told, ops[start:]))


def keeping_masks(ops: Sequence[Op], masks: Sequence[str], boxes: Sequence[str]) -> tuple[Op, ...]:
    """The ops, for a loader that names masks and boxes: image ops move them, and `decode` leaves a mask's values."""
    names = [name for choices in masks for name in choices.split(";")]
    ops = with_followers_told(ops, Followers((), tuple(masks), tuple(boxes)))
    return tuple(replace(op, masks=(*op.masks, *names)) if names and isinstance(op, Decode) else op for op in ops)


def excusing_text(ops: Sequence[Op]) -> tuple[Op, ...]:
    """For a dataset of a mix that is checked by itself: it need not have the images that its pack keeps."""
    return tuple(replace(op, may_lack=True) if hasattr(op, "may_lack") else op for op in ops)  # type: ignore[type-var]


def _check_images_are_kept(ops: Sequence[Op], op: Op) -> None:
    at = after_last(ops, lambda own: own.packs or (own.runs_user_code and not isinstance(own, Filter)))
    if op.sought and isinstance(op, MapImage) and at and not getattr(ops[at - 1], "keep", True):
        raise UsageError(
            f'{op} would find no image, since {ops[at - 1]} leaves them out. Give that keep="{op.sought[0]}".'
        )
