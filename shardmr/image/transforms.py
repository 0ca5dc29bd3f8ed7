"""The image ops. This module holds their geometry; `lazy_image` holds the pixels."""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

from shardmr.errors import FieldError, ShardmrError, UsageError
from shardmr.formats import codecs
from shardmr.formats.names import is_meta

if TYPE_CHECKING:
    from shardmr.formats.codecs.arrays import Array
    from shardmr.image.lazy_image import LazyImage

Size = int | tuple[int, int]

INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_PILLOW_CODES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


@dataclass(frozen=True, repr=False)
class ImageOp:
    """What the image ops share: finding the field, and the source of randomness."""

    _: KW_ONLY
    field: str | Sequence[str] | None = None

    _is_random: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if hasattr(self, "size"):
            object.__setattr__(self, "size", checked_size(self.size))
        if not isinstance(padding := getattr(self, "padding", 0), int) or padding < 0:
            raise UsageError(f"padding={padding!r} must be one whole number, for all four sides.")
        if hasattr(self, "interpolation"):
            object.__setattr__(self, "interpolation", _checked_interpolation(self.interpolation))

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

    def _seeded(self, sample: Any, seed: int) -> Any:
        if isinstance(sample, tuple):
            raise FieldError(f"{self!r} needs a dict sample or an image, not a tuple. Put it before to_tuple.")
        if not isinstance(sample, Mapping):
            return self._run("image", sample, seed)
        return {
            **sample,
            **{
                name: self._run(name, sample[name], seed)
                for name in image_fields(sample, self.field, type(self).__name__)
            },
        }

    def _run(self, name: str, value: Any, seed: int) -> Array:
        from shardmr.image.lazy_image import LazyImage

        try:
            if name.endswith(".gz") and isinstance(value, bytes):
                value = codecs.gunzip(name, value)
            return self._apply(LazyImage(value), seed)
        except (ShardmrError, OSError, SyntaxError, ValueError) as error:
            raise FieldError(f'Field "{name}" does not work as an image: {error}') from error

    def _apply(self, picture: LazyImage, seed: int) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class RandomImageOp(ImageOp):
    """An op whose draws, given to `map`, come from `seed`, the epoch and the sample. Its fields share the draws."""

    _: KW_ONLY
    seed: int = 0

    _is_random: ClassVar[bool] = True


@dataclass(frozen=True, repr=False)
class Resize(ImageOp):
    """Scale the shorter side to `size`, or the image to exactly `(height, width)`, with antialiasing."""

    size: Size
    interpolation: str = "bicubic"

    def _apply(self, picture: LazyImage, seed: int) -> Array:
        height, width = picture.height, picture.width
        size = self.size
        if isinstance(size, int):
            size = (size, size * width // height) if height <= width else (size * height // width, size)
        return picture.resize(0, 0, height, width, size, self.interpolation)


@dataclass(frozen=True, repr=False)
class CenterCrop(ImageOp):
    """Cut `size` from the middle. A smaller image is padded with black."""

    size: Size

    def _apply(self, picture: LazyImage, seed: int) -> Array:
        height, width = pair(self.size)
        return picture.crop(_centred(picture.height - height), _centred(picture.width - width), height, width)


@dataclass(frozen=True, repr=False)
class RandomCrop(RandomImageOp):
    """Cut `size` from a random place, after adding `padding` black pixels a side. A smaller image is padded."""

    size: Size
    padding: int = 0

    def _apply(self, picture: LazyImage, seed: int) -> Array:
        rng = random.Random(seed)
        height, width = pair(self.size)
        top, left = (
            rng.randint(*sorted((-self.padding, spare + self.padding)))
            for spare in (picture.height - height, picture.width - width)
        )
        return picture.crop(top, left, height, width)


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

    def _apply(self, picture: LazyImage, seed: int) -> Array:
        box = random_box(picture.height, picture.width, self.scale, self.ratio, random.Random(seed))
        return picture.resize(*box, pair(self.size), self.interpolation)


@dataclass(frozen=True, repr=False)
class RandomHorizontalFlip(RandomImageOp):
    """Mirror the image with probability `p`."""

    p: float = 0.5

    def _apply(self, picture: LazyImage, seed: int) -> Array:
        return picture.mirror() if seed / 2**64 < self.p else picture.pixels()


def image_fields(sample: Mapping[str, Any], field: str | Sequence[str] | None, op: str) -> Sequence[str]:
    """The fields that `field` names, or else the sample's one image field."""
    present = [name for name in sample if not is_meta(name)]
    if field is not None:
        wanted = field.split() if isinstance(field, str) else field
        return [codecs.find_field(sample, names) for names in wanted]
    found = [name for name in present if codecs.is_image(name)]
    if not found:
        from shardmr.formats.codecs.images import is_picture

        found = [name for name in present if is_picture(sample[name])]
    if len(found) != 1:
        raise FieldError(
            f"The sample has {'several image fields' if found else 'no image field'} among {', '.join(present)}. "
            f"Choose with field=, as in {op}(..., field={(found or ['jpg'])[0]!r})."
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
