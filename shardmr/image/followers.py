"""Finds the masks and boxes that an image op must move because another op has named them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardmr.common.errors import FieldError
from shardmr.formats.entries import Entries
from shardmr.formats.kinds import Kind, list_tags
from shardmr.formats.names import is_pattern, matching


class Followers(NamedTuple):
    """What another op named. Each name may have alternatives, as in "seg.png;mask.png"."""

    images: tuple[str, ...]
    """There are none if that op took the sample's one image."""
    masks: tuple[str, ...]
    boxes: tuple[str, ...]


def found_in(
    sample: Mapping[str, Any], named: Sequence[Followers], field: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The masks and boxes of the image that `field` names, or of the only one. They may have been renamed or dropped."""
    images = set(_present(sample, field))
    found: dict[Kind, list[str]] = {Kind.MASK: [], Kind.BOXES: []}
    all_named = _present(sample, [name for each in named for name in (*each.masks, *each.boxes)])
    for each in named:
        theirs = _present(sample, each.images)
        if (images and theirs and images.isdisjoint(theirs)) or (images and images <= set(all_named)):
            continue
        for kind, names in ((Kind.MASK, each.masks), (Kind.BOXES, each.boxes)):
            found[kind] += (present := _present(sample, names))
            if len(present) < len(names):
                found[kind] += [name for name in _tagged(sample, kind) if name not in all_named]
    masks, boxes = ([name for name in dict.fromkeys(names) if name not in images] for names in found.values())
    return masks, boxes


def _present(sample: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [
        name
        for own in names
        for name in (
            matching(sample, own) if is_pattern(own) else [name for name in own.split(";") if name in sample][:1]
        )
    ]


def _tagged(sample: Mapping[str, Any], kind: Kind) -> list[str]:
    paths = [path for path, tag in list_tags(dict(sample)) if tag.kind is kind]
    if nested := next((path for path in paths if path[1:] and not isinstance(sample[path[0]], tuple | Entries)), None):
        raise FieldError(
            f'The {kind.name.lower()} inside "{nested[0]}" would not move with the image. Keep masks and boxes as fields of '
            "their own until after the last image op, or pass masks=[] and boxes=[] to leave them."
        )
    return [path[0] for path in paths]
