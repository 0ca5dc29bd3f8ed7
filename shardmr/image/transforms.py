"""The image ops. Each says which box of an image to take, and `geometry` moves the pixels, the masks and the boxes."""

from __future__ import annotations

import functools
import math
import operator
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple

from shardmr.common.arguments import checked_count, checked_fields
from shardmr.common.errors import FieldError, UsageError
from shardmr.common.seeds import seed_of
from shardmr.formats import codecs
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.formats.entries import Entries, each_entry
from shardmr.formats.kinds import IMAGE, Kind, tag_of, tagged
from shardmr.formats.names import is_meta, is_pattern, matching
from shardmr.image.followers import Followers, found_in

Size = int | tuple[int, int]

_Names = tuple[Sequence[str], Sequence[str], Sequence[str]]
"""The fields that are images, masks and boxes."""


class Context(NamedTuple):
    """What an op knows of the ops that follow it."""

    mode_of: Callable[[str], str] = lambda name: "RGB"
    """The mode to decode a field to."""
    defers: bool = False
    """Whether the next op is fused with it, and will decode its JPEGs."""
    is_stored: bool = False
    """Whether a job encodes the result before any decoder or function of the user's sees it."""
    followers: tuple[Followers, ...] = ()
    """The masks and boxes that other ops have named."""


INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_PILLOW_CODES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")

_USUAL_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "ppm", "pgm", "tif", "tiff", "bmp", "gif", "avif")


@dataclass(frozen=True, repr=False)
class ImageOp:
    """What the image ops share: finding the fields, and the source of randomness."""

    _: KW_ONLY
    field: str | Sequence[str] | None = None
    masks: str | Sequence[str] | None = None
    boxes: str | Sequence[str] | None = None

    _is_random: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if hasattr(self, "size"):
            object.__setattr__(self, "size", checked_size(self.size))
        if not isinstance(padding := getattr(self, "padding", 0), int) or padding < 0:
            raise UsageError(f"padding={padding!r} must be one whole number, for all four sides.")
        if hasattr(self, "interpolation"):
            object.__setattr__(self, "interpolation", _checked_interpolation(self.interpolation))
        for names in (self.masks, self.boxes):
            if names is not None and not (isinstance(names, list | tuple) and not names):
                checked_fields([names])

    def __call__(self, sample: Any) -> Any:
        """Apply the op. Called by hand, a random op draws from Python's global generator."""
        return self._seeded(sample, random.getrandbits(64) if self._is_random else 0)

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={value!r}" if field.name != "size" else repr(value)
            for field in sorted(fields(self), key=lambda field: field.kw_only is True)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        """A user's subclass is hashed by this, so newer arguments count only if they are used."""
        newer = ("masks", "boxes", "mask_fill", "max_size", "upscale")
        return {
            name: value for name, value in vars(self).items() if name not in newer or value != getattr(type(self), name)
        }

    def _named(self) -> Followers:
        return Followers(*(tuple(_listed(names)) for names in (self.field, self.masks, self.boxes)))

    def _mask_names(self) -> list[str]:
        return [name for names in _listed(self.masks) for name in names.split(";")]

    def _seeded(self, sample: Any, seed: int, context: Context = Context()) -> Any:  # noqa: B008
        if isinstance(sample, tuple):
            raise FieldError(f"{self!r} needs a dict sample or an image, not a tuple. Put it before to_tuple.")
        if type(sample) is not dict and not isinstance(sample, Mapping):
            return self._changes({"image": sample}, (["image"], *self._followers(sample)), seed, context)["image"]
        patterns, named = ([own for own in _listed(self.field) if is_pattern(own) is kind] for kind in (True, False))
        matched = [name for pattern in patterns for name in matching(sample, pattern) if name not in self._mask_names()]
        if patterns and not (matched or named):
            return sample
        masks, boxes = self._followers(sample)
        if context.followers:
            more_masks, more_boxes = found_in(sample, context.followers, _listed(self.field))
            masks, boxes = more_masks if self.masks is None else masks, more_boxes if self.boxes is None else boxes
        changed = dict(sample)
        if named or not patterns:
            images = image_fields(sample, named if patterns else self.field, type(self).__name__, masks)
            changed |= self._of_entries(sample, (images, masks, boxes), seed, context)
            matched, masks, boxes = [name for name in matched if name not in (*images, *masks)], [], []
        if len(matched := [name for name in dict.fromkeys(matched) if name not in masks]) > 1 and (masks or boxes):
            raise FieldError(
                f'It is unclear which of {", ".join(matched)} "{(masks + boxes)[0]}" belongs to. Give each image an op '
                "of its own, with field= and its masks or boxes."
            )
        for name in matched:
            changed |= self._of_entries(sample, ([name], masks, boxes), seed_of(seed, name), context)
        return changed

    def _of_entries(self, sample: Mapping[str, Any], names: _Names, seed: int, context: Context) -> dict[str, Any]:
        """As `_changes`, also for fields that are lists of images. Each entry gets its own draws."""
        if not isinstance(first := sample[names[0][0]], list):
            return self._changes(sample, names, seed, context)
        lists = {name: sample[name] for own in names for name in own}
        if odd := next(
            (name for name, own in lists.items() if not isinstance(own, list) or len(own) != len(first)), None
        ):
            raise FieldError(f'"{names[0][0]}" is a list of {len(first)} images, and "{odd}" is not as long a list.')

        def changed(at: int) -> dict[str, Any]:
            entry = {name: own[at] for name, own in lists.items()}
            images, masks, boxes = ([name for name in own if entry[name] is not None] for own in names)
            return entry | (
                self._of_entries(entry, (images, masks, boxes), seed_of(seed, at), context) if images else {}
            )

        entries = each_entry(first, changed, sample)
        return {name: Entries(entry[name] for entry in entries) for name in lists}

    def _followers(self, sample: Any) -> tuple[list[str], list[str]]:
        if self.masks is self.boxes is None:
            return [], []
        masks, boxes = (
            [codecs.find_field(sample, each) for each in _listed(names)] for names in (self.masks, self.boxes)
        )
        return masks, boxes

    def _changes(self, sample: Mapping[str, Any], names: _Names, seed: int, context: Context) -> dict[str, Any]:
        """The new values of the fields. Each view of an image gets its own draws."""
        if isinstance(views := sample[names[0][0]], tuple):
            return _by_view(
                self._changes(
                    {name: _view(sample[name], at) for own in names for name in own}, names, seed_of(seed, at), context
                )
                for at in range(len(views))
            )
        geometry_of = functools.partial(self._geometry, seed=seed)
        fill = getattr(self, "mask_fill", 0)
        return _transform()(sample, names, geometry_of, context.mode_of, fill, context.defers, context.is_stored)

    def _geometry(self, height: int, width: int, seed: int) -> tuple[Any, ...]:
        """The fields of a `Geometry`, for an image of this size."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class RandomImageOp(ImageOp):
    """An op whose draws, given to `map`, come from `seed`, the epoch and the sample. Its fields share the draws."""

    _: KW_ONLY
    seed: int = 0

    _is_random: ClassVar[bool] = True


@dataclass(frozen=True, repr=False)
class Resize(ImageOp):
    """Scale the shorter side to `size`, or the image to exactly `(height, width)`, with antialiasing.

    With `max_size`, the longer side stays within that. With `upscale=False`, no side grows.
    """

    size: Size
    interpolation: str = "bicubic"
    _: KW_ONLY
    max_size: int | None = None
    upscale: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_size is not None and checked_count("max_size", self.max_size) and not isinstance(self.size, int):
            raise UsageError("max_size bounds the longer side, so size must be one number, for the shorter side.")

    def _geometry(self, height: int, width: int, seed: int) -> tuple[Any, ...]:
        size = self.size
        if isinstance(size, int):
            short, long = size, size * max(height, width) // min(height, width)
            if self.max_size and long > self.max_size:
                short, long = max(self.max_size * short // long, 1), self.max_size
            size = (short, long) if height <= width else (long, short)
        return (
            0,
            0,
            height,
            width,
            size if self.upscale else (min(size[0], height), min(size[1], width)),
            self.interpolation,
        )


@dataclass(frozen=True, repr=False)
class CenterCrop(ImageOp):
    """Cut `size` from the middle. A smaller image is padded with black."""

    size: Size
    _: KW_ONLY
    mask_fill: float = 0

    def _geometry(self, height: int, width: int, seed: int) -> tuple[Any, ...]:
        rows, columns = pair(self.size)
        return _centred(height - rows), _centred(width - columns), rows, columns


@dataclass(frozen=True, repr=False)
class RandomCrop(RandomImageOp):
    """Cut `size` from a random place, after adding `padding` black pixels a side. A smaller image is padded."""

    size: Size
    padding: int = 0
    _: KW_ONLY
    mask_fill: float = 0

    def _geometry(self, height: int, width: int, seed: int) -> tuple[Any, ...]:
        rng, (rows, columns) = random.Random(seed), pair(self.size)
        top, left = (
            rng.randint(*sorted((-self.padding, spare + self.padding))) for spare in (height - rows, width - columns)
        )
        return top, left, rows, columns


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(RandomImageOp):
    """Cut a random share `scale` of the area, with an aspect in `ratio`, and scale it to `size`."""

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (low, high) in (("scale", self.scale), ("ratio", self.ratio)):
            if not 0 < low <= high:
                raise UsageError(f"{name}={(low, high)} must be (least, greatest), both above 0.")

    def _geometry(self, height: int, width: int, seed: int) -> tuple[Any, ...]:
        return (
            *random_box(height, width, self.scale, self.ratio, random.Random(seed)),
            pair(self.size),
            self.interpolation,
        )


@dataclass(frozen=True, repr=False)
class RandomHorizontalFlip(RandomImageOp):
    """Mirror the image with probability `p`."""

    p: float = 0.5

    def _geometry(self, height: int, width: int, seed: int) -> tuple[Any, ...]:
        return 0, 0, height, width, None, "nearest", seed / 2**64 < self.p


@dataclass(frozen=True, repr=False, init=False)
class Views(RandomImageOp):
    """Turn the image into a tuple of `n` views. Each goes through the ops with draws of its own.

    The masks and boxes that the ops name become tuples too. `field`, `masks` and `boxes` given here hold for all the ops.

        dataset.map(Views(2, RandomResizedCrop(224), RandomHorizontalFlip()))
    """

    n: int
    ops: tuple[ImageOp, ...]

    def __init__(
        self,
        n: int,
        *ops: ImageOp,
        field: str | Sequence[str] | None = None,
        masks: str | Sequence[str] | None = None,
        boxes: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        if not ops or not all(isinstance(op, ImageOp) and not isinstance(op, Views) for op in ops):
            raise UsageError(
                "Views takes a number, and then ops from shardmr.image. Put other transforms in a later map."
            )
        shared = {"field": field, "masks": masks, "boxes": boxes}
        for name, value in shared.items():
            named = [each for each in (value, *(getattr(op, name) for op in ops)) if each is not None]
            if len({tuple(_listed(each)) for each in named}) > 1:
                raise UsageError(f"The ops of Views must agree on {name}=. Give it once, to Views itself.")
            shared[name] = next(iter(named), None)
        vars(self).update(shared, n=checked_count("n", n), ops=ops, seed=seed)

    def _changes(self, sample: Mapping[str, Any], names: _Names, seed: int, context: Context) -> dict[str, Any]:
        def view(number: int) -> dict[str, Any]:
            values = dict(sample)
            for at, op in enumerate(self.ops):
                own = context._replace(defers=at + 1 < len(self.ops))
                values = op._changes(values, names, seed_of(seed, number, at, getattr(op, "seed", 0)), own)
            return {
                name: tagged(value, (tag_of(value) or IMAGE)._replace(view=number)) for name, value in values.items()
            }

        if isinstance(sample[names[0][0]], tuple):
            raise FieldError(f'Field "{names[0][0]}" holds views already. Ask one Views for all of them.')
        return _by_view(map(view, range(self.n)))


def _by_view(views: Iterable[dict[str, Any]]) -> dict[str, Any]:
    listed = list(views)
    return {name: tuple(view[name] for view in listed) for name in listed[0]}


@functools.cache
def _transform() -> Callable[..., dict[str, Any]]:
    from shardmr.image.geometry import transform  # loads NumPy and Pillow

    return transform


def _view(value: Any, number: int) -> Any:
    return value[number] if isinstance(value, tuple) and value else value


def _listed(names: str | Sequence[str] | None) -> Sequence[str]:
    return names.split() if isinstance(names, str) else names or ()


def image_fields(
    sample: Mapping[str, Any], field: str | Sequence[str] | None, op: str, masks: Sequence[str] = ()
) -> Sequence[str]:
    """The fields that `field` names, or else the sample's one image field. `masks` are none of them."""
    if field is not None:
        named = [codecs.find_field(sample, names) for names in _listed(field)]
        if found := [name for name in named if name not in masks]:
            return found
        raise FieldError(f"{op} has no image to follow: field= names only masks. Name the image there.")
    named = [name for name in sample if tag_by_name(name) is IMAGE and name not in masks]
    if len(named) == 1 and not any(map(tag_of, sample.values())):
        return named
    present = [name for name in sample if not is_meta(name)]
    kinds = {name: tag.kind for name in present if (tag := tag_of(_view(sample[name], 0)) or tag_by_name(name))}
    found = [name for name, kind in kinds.items() if kind is Kind.IMAGE and name not in masks]
    # A name that is an image's comes first, and a usual format before a rare one.
    for is_likely in (codecs.is_image, lambda name: codecs.extension(name) in _USUAL_EXTENSIONS):
        found = list(filter(is_likely, found)) or found
    found += [name for name, kind in kinds.items() if kind is Kind.VIDEO and name not in masks]
    if not found:
        from shardmr.formats.codecs.images import is_picture

        found = [name for name in present if name not in masks and is_picture(_view(sample[name], 0))]
    if len(found) != 1:
        raise FieldError(
            f"The sample has {'several image fields' if found else 'no image field'} among {', '.join(present)}. "
            f"Choose with field=, as in {op}(..., field={(found or ['jpg'])[0]!r}), and name any masks with masks=. "
            "A pattern such as '*.jpg' takes any number of images."
        )
    return found


def random_box(
    height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float], rng: random.Random
) -> tuple[int, int, int, int]:
    """The top, left, height and width of a random box in an image."""
    for _ in range(10):
        area = height * width * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(*map(math.log, ratio)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns
    # The image is far from the allowed aspects: take the largest allowed box in its middle.
    rows, columns = min(height, max(1, round(width / ratio[0]))), min(width, max(1, round(height * ratio[1])))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _centred(spare: int) -> int:
    return round(spare / 2) if spare >= 0 else -(-spare // 2)


def checked_size(size: Any) -> Size:
    try:
        sides = [operator.index(side) for side in (size if isinstance(size, Sequence) else [size])]
    except TypeError:
        sides = []
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise UsageError(f"{size!r} is not a size. Give a positive whole number, or (height, width).")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _checked_interpolation(value: Any) -> str:
    """A filter's name, from a name or from Pillow's or torchvision's constant."""
    name = getattr(value, "value", value)
    name = _PILLOW_CODES[name] if name in range(len(_PILLOW_CODES)) else str(name).lower()
    if name not in INTERPOLATIONS:
        raise UsageError(f"There is no interpolation {value!r}. Use one of: {', '.join(INTERPOLATIONS)}.")
    return name
