"""What a value is: an image, a mask, a plain array... Decoders and ops say so, and nothing later has to guess.

An array's `Tag` is kept beside it, in a table by identity, so users get ordinary arrays and tensors. `keeping_tags`
carries tags through a user's function, and `list_tags` to another process.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple

Path = tuple[Any, ...]
"""Where a value lies in a sample: a field's name or a slot's number, for each level."""


class Kind(Enum):
    TEXT = "text"
    INTEGER = "a whole number"
    DATA = "numbers, text, lists and dicts"
    OBJECT = "any Python object"
    ARRAY = "arrays that are no images"
    IMAGE = "an image"
    MASK = "a value for each pixel of an image"
    AUDIO = "sound, as (frames,) or (frames, channels)"
    VIDEO = "a clip, as (frames, height, width, 3)"
    BOXES = "boxes in an image, as (n, 4) pixel xyxy"


class Tag(NamedTuple):
    kind: Kind | None
    view: int = 0
    """Which of an image's `Views` it belongs to."""
    palette: bytes | None = None
    """The colours, if its values are indices into a palette."""
    is_converted: bool = False
    """Whether a decoder turned its stored values into other ones, as from indices into colours."""
    made_from: str | None = None
    """For an image op's result, which `decode` has yet to put in its form: "bytes" or "pixels"."""
    layout: tuple[bool, int] | None = None
    """For a batch that holds its samples in another layout: whether each was a tensor, and its dimensions."""
    rate: int | None = None
    """For audio, its frames a second. None if a function may have changed that."""
    stored_bits: int | None = None
    """The depth of the file that it came from, if that is more than usual: 8 bits for an image, and 16 for audio."""
    source: tuple[bytes, str, str] | None = None
    """For a grey or palette PNG that a decoder converted, since it may be a mask: its bytes, the form and the mode."""


ARRAY, IMAGE = Tag(Kind.ARRAY), Tag(Kind.IMAGE)

_tags: dict[int, tuple[Any, Tag]] = {}
_rates: set[int] = set()
"""The rates and depths that this process has met. While there are none, no encoder needs tags."""
_DEEPEST = 32  # what lies deeper is data such as JSON, and has no tags
_NUMBERS_AND_TEXT = frozenset({str, int, float, bool})
_SCALARS = _NUMBERS_AND_TEXT | {bytes, type(None)}


def tagged(value: Any, tag: Tag) -> Any:
    """The value, with this tag for as long as it lives. It must be ours alone; for a user's, tag its `alias`."""
    if tag.rate or tag.stored_bits:
        _rates.add(tag.rate or tag.stored_bits or 0)
    _tags[id(value)] = weakref.ref(value, functools.partial(_tags.pop, id(value))), tag
    return value


def tag_of(value: Any) -> Tag | None:
    entry = _tags.get(id(value))
    return entry and entry[1]


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, getattr(torch, "Tensor", ()))


def is_array(value: Any) -> bool:
    """Whether a value is a NumPy array or a tensor."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())) or is_tensor(value)


def alias(array: Any) -> Any:
    """Another object for the same memory."""
    return array[...].as_subclass(type(array)) if hasattr(array, "as_subclass") else array.view()


def list_tags(value: Any, path: Path = ()) -> list[tuple[Path, Tag]]:
    """The tags within a value, to send along with it."""
    if not _tags or type(value) in _SCALARS or len(path) > _DEEPEST:
        return []
    if isinstance(value, dict):
        return [found for name, part in value.items() for found in list_tags(part, (*path, name))]
    if isinstance(value, tuple) or (isinstance(value, list) and value and type(value[0]) not in _NUMBERS_AND_TEXT):
        return [found for at, part in enumerate(value) for found in list_tags(part, (*path, at))]
    return [(path, tag)] if (tag := tag_of(value)) else []


def restore_tags(value: Any, tags: list[tuple[Path, Tag]]) -> Any:
    for path, tag in tags:
        tagged(functools.reduce(lambda whole, step: whole[step], path, value), tag)
    return value


class _Known(NamedTuple):
    path: Path
    array: Any
    tag: Tag


def keeping_tags(
    fn: Callable[..., Any], by_name: Callable[[Any], Tag | None], is_flat: bool = False
) -> Callable[..., Any]:
    """`fn` of a sample, whose result's arrays keep the tags of those that they came from.

    An array without a tag first gets the one that `by_name` gives for its field, since `fn` may take that name away.
    """

    def call(sample: Any, *rest: Any) -> Any:
        known = []
        for path, array in _arrays(sample):
            if not (tag := tag_of(array)) and path and (tag := by_name(path[0])):
                sample = _replaced(sample, path, array := tagged(alias(array), tag))
            if tag:
                known.append(_Known(path, array, tag))
        slots = len(sample) if isinstance(sample, tuple) else None
        result = fn(sample, *rest)
        if not known:
            return result
        if is_flat and isinstance(result, list | tuple | Iterator):
            return (_inherited(each, known, slots) for each in result)
        return _inherited(result, known, slots)

    return call


def keeping_rates(fn: Callable[..., Any], by_name: Callable[[Any], Tag | None], is_flat: bool) -> Callable[..., Any]:
    """The same where only rates and depths can matter. Until this process has met one, it costs nothing."""
    careful = keeping_tags(fn, by_name, is_flat)
    return lambda *arguments: (careful if _rates else fn)(*arguments)


def naming_tags(fn: Callable[[Any], Any], by_name: Callable[[Any], Tag | None]) -> Callable[[Any], Any]:
    """The same for one of our functions that only moves a dict's values. Most of those have their tags already."""
    careful = keeping_tags(fn, by_name)

    def call(sample: Any) -> Any:
        if type(sample) is dict:
            for value in sample.values():
                if type(value) not in _SCALARS and id(value) not in _tags and type(value) is not dict:
                    break
            else:
                return fn(sample)
        return careful(sample)

    return call


def _arrays(value: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """The arrays in a sample's fields or slots, and in tuples within them."""
    if isinstance(value, tuple) or (not path and isinstance(value, dict)):
        found = []
        for step, part in value.items() if isinstance(value, dict) else enumerate(value):
            if type(part) not in _SCALARS and type(part) is not dict:
                found += _arrays(part, (*path, step))
        return found
    return [(path, value)] if id(value) in _tags or is_array(value) else []


def _replaced(whole: Any, path: Path, part: Any) -> Any:
    if not path:
        return part
    step, part = path[0], _replaced(whole[path[0]], path[1:], part)
    if isinstance(whole, dict):
        (whole := whole.copy())[step] = part
        return whole
    return getattr(whole, "_make", tuple)([*whole[:step], part, *whole[step + 1 :]])


def _inherited(result: Any, known: list[_Known], slots: int | None) -> Any:
    arrays = _arrays(result)
    for path, array in arrays:
        if id(array) not in _tags:
            has_same_places = slots == (len(result) if isinstance(result, tuple) else None)
            kept = {id(other) for _, other in arrays}
            in_place = next((old for old in known if has_same_places and old.path == path), None)
            if old := _origin(array, known, in_place, slots is not None and has_same_places, kept):
                is_alike = getattr(old.array, "dtype", None) == array.dtype and _shape(old.array) == array.shape
                tag = old.tag._replace(is_converted=False, made_from=old.tag.made_from if is_alike else None)
                tag = tag if _shape(old.array) == array.shape else tag._replace(layout=None)
                tag = tag._replace(rate=None) if tag.rate and not _keeps_rate(old.array, array) else tag
                result = _replaced(result, path, tagged(alias(array), tag))
    return result


def _keeps_rate(old: Any, new: Any) -> bool:
    """Audio that is as long as before, or is a plain slice, was not resampled."""
    if _shape(old) == _shape(new) or _shape(new) == _shape(old)[:1]:
        return True
    return not (is_tensor(old) or is_tensor(new)) and new.strides[:1] == old.strides[:1] and _share_memory(old, new)


def _origin(array: Any, known: list[_Known], in_place: _Known | None, in_slots: bool, kept: set[int]) -> _Known | None:
    """The known array that a new one was made from, where that is clear."""
    if in_place and (not in_slots or _shape(in_place.array) == array.shape):
        return in_place
    for old in known:  # a slice or another view. Bytes that are reshaped may well be meant as an image
        if (
            old.tag.kind in (Kind.ARRAY, Kind.AUDIO)
            and not str(array.dtype).endswith("uint8")
            and _share_memory(array, old.array)
        ):
            return old
    alike = [old for old in known if _shape(old.array) == array.shape]
    if len({old.tag[:2] for old in alike}) == 1 and (in_slots or alike[0].tag.kind is not Kind.ARRAY):
        return alike[0]
    if in_place and id(in_place.array) in kept:  # the slots were reordered, so their names say nothing
        gone = [old for old in known if id(old.array) not in kept]
        return gone[0] if len(gone) == 1 else in_place._replace(tag=Tag(None))
    return in_place


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else (value.height, value.width)


def _share_memory(first: Any, second: Any) -> bool:
    import numpy as np

    try:
        return np.may_share_memory(*(each.detach().numpy() if is_tensor(each) else each for each in (first, second)))
    except (TypeError, RuntimeError):  # a tensor that NumPy cannot see
        return False
