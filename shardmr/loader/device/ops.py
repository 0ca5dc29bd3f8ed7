"""The ops of `shardmr.device`. The same code runs on the CPU and on CUDA."""

import math
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardmr.common.errors import FieldError, UsageError, needs_extra
from shardmr.common.seeds import seed_of, split_mix
from shardmr.formats.codecs import jpeg
from shardmr.formats.codecs.images import decode_array
from shardmr.image.transforms import RandomResizedCrop, Size, checked_size, pair, random_box

_LUMA = (0.299, 0.587, 0.114)
_RGB_TO_YIQ = np.array([_LUMA, (0.596, -0.274, -0.322), (0.211, -0.523, 0.312)])


@dataclass(frozen=True)
class Draws:
    """The random numbers of one op for the samples of one batch."""

    seeds: Any
    op: object
    """The op's number, and for any view but the first, the view's too."""

    def uniform(self, number: int) -> Any:
        """The `number`th draw of each sample, from 0 up to 1."""
        return (split_mix(self.seeds + np.uint64(seed_of(self.op, number))) >> np.uint64(11)) / 2**53


class DeviceOp:
    def _apply(self, images: Any, draws: Draws, device: torch.device) -> Tensor:
        raise NotImplementedError


class GeometricOp(DeviceOp):
    """An op that only moves pixels, and so can move masks too."""

    def _move_boxes(self, boxes: Tensor, size: tuple[int, int], draws: Draws) -> tuple[Tensor, tuple[int, int]]:
        """(N, n, 4) boxes in images of this height and width, and the images' size afterwards."""
        raise NotImplementedError


def _cropped(boxes: Tensor, tops: Any, lefts: Any, size: tuple[int, int]) -> tuple[Tensor, tuple[int, int]]:
    corners = _send(np.stack([lefts, tops, lefts, tops], -1).reshape(-1, 1, 4), boxes.device, torch.int64)
    moved = (boxes - corners).clamp(min=0).minimum(_send([*size[::-1]] * 2, boxes.device, torch.int64))
    return moved.to(boxes.dtype), size


def _send(values: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = torch.as_tensor(np.asarray(values)).to(dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _unit(images: Tensor) -> Tensor:
    """A float32 copy, with integers scaled to 0..1."""
    return images.to(torch.float32, copy=True).div_(1 if images.is_floating_point() else torch.iinfo(images.dtype).max)


@dataclass(frozen=True)
class Normalize(DeviceOp):
    """Scale integer pixels to 0..1, subtract `mean` and divide by `std`. The defaults are ImageNet's."""

    mean: float | Sequence[float] = (0.485, 0.456, 0.406)
    std: float | Sequence[float] = (0.229, 0.224, 0.225)
    dtype: torch.dtype = torch.float32

    def _apply(self, images: Tensor, draws: Draws, device: torch.device) -> Tensor:
        mean, std = (_send(values, device, torch.float32).reshape(-1, 1, 1) for values in (self.mean, self.std))
        if {len(mean), len(std)} - {1, images.shape[1]}:
            raise FieldError(f"The images have {images.shape[1]} channels. Give Normalize a mean and a std for each.")
        return _unit(images).sub_(mean).div_(std).to(self.dtype)


@dataclass(frozen=True)
class CenterCrop(GeometricOp):
    """Cut `size` from the middle of each image."""

    size: Size

    def _apply(self, images: Tensor, draws: Draws, device: torch.device) -> Tensor:
        height, width = _fitting(self, self.size, images)
        top, left = round((images.shape[2] - height) / 2), round((images.shape[3] - width) / 2)
        return images[:, :, top : top + height, left : left + width]

    def _move_boxes(self, boxes: Tensor, size: tuple[int, int], draws: Draws) -> tuple[Tensor, tuple[int, int]]:
        height, width = pair(checked_size(self.size))
        return _cropped(boxes, round((size[0] - height) / 2), round((size[1] - width) / 2), (height, width))


@dataclass(frozen=True)
class RandomCrop(GeometricOp):
    """Cut `size` from a different random place in each image, after adding `padding` zeros a side."""

    size: Size
    padding: int = 0

    def _apply(self, images: Tensor, draws: Draws, device: torch.device) -> Tensor:
        images = F.pad(images, [self.padding] * 4) if self.padding else images
        height, width = _fitting(self, self.size, images)
        tops, lefts = (_send(each, device, torch.int64) for each in self._corners(images.shape[2:], draws))
        # A view of every possible crop, from which one gather takes each image's own.
        crops = images.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 4, 5, 1)
        return crops[torch.arange(len(images), device=device), tops, lefts].permute(0, 3, 1, 2)

    def _corners(self, padded: Sequence[int], draws: Draws) -> list[Any]:
        """Each crop's top and left, in images of this height and width."""
        sides = zip((2, 3), padded, pair(checked_size(self.size)), strict=True)
        return [(draws.uniform(axis) * (whole - side + 1)).astype(np.int64) for axis, whole, side in sides]

    def _move_boxes(self, boxes: Tensor, size: tuple[int, int], draws: Draws) -> tuple[Tensor, tuple[int, int]]:
        tops, lefts = self._corners([side + 2 * self.padding for side in size], draws)
        return _cropped(boxes, tops - self.padding, lefts - self.padding, pair(checked_size(self.size)))


@dataclass(frozen=True)
class RandomHorizontalFlip(GeometricOp):
    """Mirror each image with probability `p`."""

    p: float = 0.5

    def _apply(self, images: Tensor, draws: Draws, device: torch.device) -> Tensor:
        return torch.where(
            _send(draws.uniform(0) < self.p, device, torch.bool).view(-1, 1, 1, 1), images.flip(3), images
        )

    def _move_boxes(self, boxes: Tensor, size: tuple[int, int], draws: Draws) -> tuple[Tensor, tuple[int, int]]:
        left, top, right, bottom = boxes.unbind(-1)
        mirrored = torch.stack([size[1] - right, top, size[1] - left, bottom], -1)
        return torch.where(
            _send(draws.uniform(0) < self.p, boxes.device, torch.bool).view(-1, 1, 1), mirrored, boxes
        ), size


@dataclass(frozen=True)
class ColorJitter(DeviceOp):
    """Scale each image's brightness, contrast and saturation by up to these shares, and turn its hue by up to `hue`.

    `hue` is a share of the colour circle, 0.5 at most, and turns the chroma plane of YIQ. Put this before `Normalize`.
    """

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0

    def __post_init__(self) -> None:
        if min(self.brightness, self.contrast, self.saturation, self.hue) < 0 or self.hue > 0.5:
            raise UsageError(f"{self} needs amounts of 0 or more, and a hue of at most 0.5.")

    def _apply(self, images: Tensor, draws: Draws, device: torch.device) -> Tensor:
        if images.shape[1] not in (1, 3):
            raise FieldError(f"ColorJitter needs grey or RGB images, and these have {images.shape[1]} channels.")
        bright, contrast, saturation = (
            max(1 - amount, 0) + draws.uniform(number) * (1 + amount - max(1 - amount, 0))
            for number, amount in enumerate((self.brightness, self.contrast, self.saturation))
        )
        is_colour = images.shape[1] == 3
        values = _unit(images).mul_(_send(bright, device, torch.float32).view(-1, 1, 1, 1)).clamp_(0, 1)
        if self.contrast:
            grey = (values.mean((2, 3)) * _send(_LUMA if is_colour else [1], device, torch.float32)).sum(1)
            kept = _send(contrast, device, torch.float32)
            values = values.mul_(kept.view(-1, 1, 1, 1)).add_((grey * (1 - kept)).view(-1, 1, 1, 1)).clamp_(0, 1)
        if is_colour and (self.saturation or self.hue):
            angle = (2 * draws.uniform(3) - 1) * self.hue * 2 * math.pi
            turn = np.zeros((len(images), 3, 3))
            turn[:, 0, 0] = 1
            turn[:, 1, 1] = turn[:, 2, 2] = saturation * np.cos(angle)
            turn[:, 2, 1], turn[:, 1, 2] = saturation * np.sin(angle), -saturation * np.sin(angle)
            matrices = _send(np.linalg.inv(_RGB_TO_YIQ) @ turn @ _RGB_TO_YIQ, device, torch.float32)
            values = (values.permute(0, 2, 3, 1) @ matrices.mT[:, None]).permute(0, 3, 1, 2).clamp_(0, 1)
        if not images.is_floating_point():
            values = values.mul_(torch.iinfo(images.dtype).max).round_()
        return values.to(images.dtype)


@dataclass(frozen=True)
class DecodeJpeg(DeviceOp):
    """Decode image fields that are still bytes, with nvJPEG on CUDA, and scale them to `size`. It must come first.

    With `scale`, it takes a random box as `image.RandomResizedCrop` does; without, the largest box in the middle.
    Whatever is not an ordinary upright JPEG is decoded on the CPU. On CUDA it needs the "gpu" extra.
    """

    size: Size
    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] = RandomResizedCrop.ratio

    def __post_init__(self) -> None:
        RandomResizedCrop(self.size, self.scale or (1, 1), self.ratio)  # checks the arguments

    def _apply(self, images: list[bytes], draws: Draws, device: torch.device) -> Tensor:
        size = pair(checked_size(self.size))
        decoded = decode_ordinary(images, device) if device.type == "cuda" else {}
        results = []
        for at, data in enumerate(images):
            image = decoded[at] if at in decoded else _on_cpu(data, at).to(device)
            height, width = image.shape[1:]
            if self.scale:
                rng = random.Random(seed_of(int(draws.seeds[at]), draws.op))
                top, left, rows, columns = random_box(height, width, self.scale, self.ratio, rng)
            else:
                rows, columns = min(height, -(-width * size[0] // size[1])), min(width, -(-height * size[1] // size[0]))
                top, left = (height - rows) // 2, (width - columns) // 2
            box = image[None, :, top : top + rows, left : left + columns].float()
            results.append(F.interpolate(box, size, mode="bilinear", antialias=True))
        return torch.cat(results).round_().clamp_(0, 255).to(torch.uint8)


class BadImageError(FieldError):
    """The image at `place` in its batch cannot be decoded."""

    place = 0


def _on_cpu(data: bytes, place: int) -> Tensor:
    try:
        return torch.from_numpy(decode_array(data, "RGB")).permute(2, 0, 1)
    except (FieldError, OSError, SyntaxError, ValueError) as cause:
        error = BadImageError(f"The image cannot be decoded: {cause}")
        error.place = place
        raise error from cause


def decode_ordinary(images: list[bytes], device: torch.device) -> dict[int, Tensor]:
    """The ordinary upright JPEGs among the images, by their places, decoded in one call to TorchCodec."""
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, OSError) as error:
        raise needs_extra("gpu", "DecodeJpeg on CUDA") from error
    headers = map(jpeg.probe, images)
    places = [
        at for at, found in enumerate(headers) if found and found.orientation == 1 and found.data.endswith(b"\xff\xd9")
    ]
    # nvJPEG writes on a stream of its own, into memory that work queued on ours may still be using.
    torch.cuda.current_stream(device).synchronize()
    try:
        return dict(
            zip(places, decode_jpeg([images[at] for at in places], device=device) if places else [], strict=True)
        )
    except RuntimeError:  # one odd image fails the whole call; on the CPU it decodes, or is named
        warnings.warn("The GPU could not decode a batch of JPEGs, so the CPU does.", stacklevel=2)
        return {}


def _fitting(op: DeviceOp, size: Size, images: Tensor) -> tuple[int, int]:
    height, width = pair(checked_size(size))
    if height > images.shape[2] or width > images.shape[3]:
        raise FieldError(f"{op} does not fit in images of {tuple(images.shape[2:])}. Resize them to be larger first.")
    return height, width
