"""The device stage: pin a batch, copy it on a side stream and run its ops there, all ahead of the training step."""

import dataclasses
from collections.abc import Callable, Collection, Generator, MutableMapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
import torch

from shardmr.common.errors import SampleError, ShardmrError, UsageError
from shardmr.common.seeds import seed_of
from shardmr.common.threads import read_ahead
from shardmr.formats.kinds import Kind
from shardmr.image.transforms import ImageOp
from shardmr.loader.batch_builder import BuiltBatch, Collated
from shardmr.loader.device.ops import BadImageError, DecodeJpeg, DeviceOp, Draws, GeometricOp
from shardmr.ops.collate import Column, EncodedImages, deliver, to_tensor

_BATCHES_AHEAD = 2

_SIGNED = {
    f"torch.uint{bits}": getattr(torch, f"int{bits}") for bits in (16, 32, 64)
}  # most ops lack the unsigned ones


class DeviceTransfer:
    def __init__(self, device: Any, ops: Sequence[Any], named: Collection[Kind]) -> None:
        """`named` has masks or boxes if the user has listed them all."""
        self._device = self._given = _checked_device(device)
        self._sides: dict[torch.device, Any] = {}
        """One stream for each device, since PyTorch keeps freed memory for each stream apart."""
        self._is_cuda = self._device.type == "cuda"
        self._streams: Any = torch.cuda if self._is_cuda else torch.cpu  # torch.cpu's streams and events do nothing
        self._ops = list(ops) if isinstance(ops, Sequence) else [ops]
        for at, op in enumerate(self._ops):
            if isinstance(op, ImageOp) or not (isinstance(op, DeviceOp) or callable(op)):
                raise UsageError(
                    f"on_device takes ops from shardmr.device, or functions of a batch of images, not {op!r}."
                )
            if at and isinstance(op, DecodeJpeg):
                raise UsageError("DecodeJpeg must be the first op in on_device.")
        self._decodes = bool(self._ops) and isinstance(self._ops[0], DecodeJpeg)
        self._moves_pixels = self._decodes or any(isinstance(op, GeometricOp) for op in self._ops)
        self._named = named

    def stream(
        self, built: Generator[BuiltBatch, None, None], ahead: bool, check: Callable[[], None]
    ) -> Generator[Any, None, None]:
        if self._is_cuda and self._given.index is None:  # by now the rank has chosen its GPU, on this thread
            self._device = torch.device("cuda", torch.cuda.current_device())
        if self._device not in self._sides:
            self._sides[self._device] = self._streams.Stream(self._device) if self._is_cuda else self._streams.Stream()
        staged = self._staged(built)
        with closing(read_ahead(staged, _BATCHES_AHEAD, check) if ahead else staged) as ready:
            for batch, is_users, tensors, event in ready:
                if self._is_cuda:
                    current = self._streams.current_stream(self._device)
                    current.wait_event(event)
                    for tensor in tensors:
                        tensor.record_stream(current)  # or the side stream could reuse its memory during the step
                # What moves itself does so here, on the training's stream, since its tensors are not known.
                yield _with_tensors(batch, None, self._device) if is_users else batch

    def _staged(
        self, built: Generator[BuiltBatch, None, None]
    ) -> Generator[tuple[Any, bool, list[torch.Tensor], Any], None, None]:
        with closing(built):
            for item in built:
                # A new thread starts on GPU 0, and leaving a stream's block would select that.
                own = torch.cuda.device(self._device) if self._is_cuda else nullcontext()
                with own, self._streams.stream(side := self._sides[self._device]), torch.no_grad():
                    batch, tensors = self._move(item)
                    event = self._streams.Event()
                    event.record(side)
                yield batch, isinstance(item.batch, Collated), tensors, event

    def _move(self, item: BuiltBatch) -> tuple[Any, list[torch.Tensor]]:
        tensors: list[torch.Tensor] = []
        if isinstance(item.batch, Collated):
            return self._move_collated(item, tensors), tensors
        parts: list[Any] = []
        deliver(item.batch, parts.append)
        images = [part for part in parts if isinstance(part, Column) and part.is_images]
        # Indices into a palette are a mask, unless the batch has no other image.
        images = [column for column in images if not column.tag.palette] or images
        clips = [part for part in parts if isinstance(part, Column) and part.is_clips]
        if (
            self._ops
            and not images
            and not clips
            and not (self._decodes and any(isinstance(part, list) for part in parts))
        ):
            raise UsageError(
                "on_device found no images in the batch. Decode them first, begin with DecodeJpeg, or name them with images=. "
                "Those of packed rows need a collate= that stacks them."
            )

        def move(part: Any) -> Any:
            value = to_tensor(part)
            if not isinstance(value, list):
                value = self._sent(value)
            elif not (self._decodes and isinstance(part, EncodedImages)):
                return value
            if self._ops and (isinstance(value, list) or any(part is column for column in images)):
                value = self._run_ops(value, item, part.tag.view if isinstance(part, Column) else 0, 1, has_followers)
            elif self._ops and isinstance(part, Column) and part.is_clips:
                frames = self._run_ops(value.transpose(1, 2).flatten(0, 1), item, part.tag.view, value.shape[2])
                value = frames.unflatten(0, (len(value), -1)).transpose(1, 2)
            elif self._moves_pixels and isinstance(part, Column):
                value = self._follow(value, part, item, images)
            tensors.append(value)
            return value

        has_followers = any(isinstance(part, Column) and part.tag.kind in (Kind.MASK, Kind.BOXES) for part in parts)
        return deliver(item.batch, move), tensors

    def _move_collated(self, item: BuiltBatch, tensors: list[torch.Tensor]) -> Any:
        """What the user collated, on the device. Its images are its uint8 batches with 1, 3 or 4 channels."""
        images: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        counts: list[int] = []

        def count(tensor: torch.Tensor) -> torch.Tensor:
            counts.extend(tensor.shape[:1] * _may_be_images(tensor))
            return tensor

        value = _with_tensors(item.batch.value, count) if self._ops else item.batch.value
        has_one_each = len(item.places) in counts  # as packed rows have not

        def move(tensor: torch.Tensor) -> torch.Tensor:
            is_batch = (
                bool(self._ops) and _may_be_images(tensor) and (len(tensor) == len(item.places) or not has_one_each)
            )
            if is_batch and tensor.shape[1] not in (1, 3, 4) and tensor.shape[3] in (1, 3, 4):
                tensor = tensor.permute(0, 3, 1, 2)
            is_images = is_batch and tensor.shape[1] in (1, 3, 4)
            (images if is_images else others).append(tensor)
            tensor = self._sent(tensor)
            tensors.append(self._run_ops(tensor, item, 0, 1, False) if is_images else tensor)
            return tensors[-1]

        batch = _with_tensors(value, move)
        if self._ops and len(images) != 1:
            raise UsageError(
                f"on_device needs one batch of uint8 images, NCHW or NHWC, and collate gave {len(images)}. Use on_batch."
            )
        if self._moves_pixels and any(_may_follow(tensor, images[0]) for tensor in others):
            raise UsageError(
                "on_device would move the images without the masks or boxes that collate gave. Use on_batch."
            )
        return batch

    def _sent(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.pin_memory() if self._is_cuda else tensor).to(self._device, non_blocking=self._is_cuda)

    def _follow(self, value: torch.Tensor, column: Column, item: BuiltBatch, images: list[Column]) -> torch.Tensor:
        """Masks and boxes after the ops that move pixels, with the draws of their view. Anything else stays as it is."""
        kind, view = column.tag[:2]
        if self._decodes and kind in (Kind.MASK, Kind.BOXES):
            raise UsageError(
                "DecodeJpeg cannot move masks or boxes. Use an op from shardmr.image, with masks= and boxes=."
            )
        image = next((image for image in images if image.tag.view == view), images[0] if images else None)
        size = image.array.shape[1:3] if image else (0, 0)
        moves = [(op, _draws(item, number, view)) for number, op in enumerate(self._ops) if isinstance(op, GeometricOp)]
        label = f'The field "{column.name}"' if column.name else "A slot"
        is_like_boxes = kind is not Kind.BOXES and value.ndim == 3 and value.shape[2] == 4 and "box" in column.name
        if is_like_boxes and Kind.BOXES not in self._named:
            raise UsageError(
                f"{label} looks like boxes, and on_device would move the images without it. Name it with "
                "loader(boxes=...), or pass boxes=[]."
            )
        if kind is Kind.BOXES:
            for op, draws in moves:
                value, size = op._move_boxes(value, size, draws)
            return value
        is_last = value.ndim in (3, 4) and value.shape[-2:] == size
        if not is_last and not (value.ndim == 4 and value.shape[1:3] == size):
            if kind is Kind.MASK or column.is_images:
                raise UsageError(
                    f"A mask of shape {tuple(value.shape[1:])} does not fit images of {size}. Make them agree."
                )
            return value
        if kind not in (Kind.MASK, Kind.IMAGE):
            if Kind.MASK not in self._named:
                raise UsageError(
                    f"{label} has the size of the images, and on_device would move them without it. If it is a mask, name it "
                    "with loader(masks=...); if not, pass masks=[]."
                )
            return value
        planes = value[:, None] if value.ndim == 3 else value if is_last else value.permute(0, 3, 1, 2)
        planes = planes.view(_SIGNED.get(str(value.dtype), value.dtype))
        for op, draws in moves:
            planes = op._apply(planes, draws, self._device)
        planes = planes[:, 0] if value.ndim == 3 else planes if is_last else planes.permute(0, 2, 3, 1)
        return planes.contiguous().view(value.dtype)

    def _run_ops(
        self, images: Any, item: BuiltBatch, view: int, frames: int = 1, has_followers: bool = False
    ) -> torch.Tensor:
        """Each sample has so many `frames` in a row, which share its draws."""
        for number, op in enumerate(self._ops):
            if isinstance(op, DecodeJpeg) and not isinstance(images, list):
                raise UsageError(
                    "DecodeJpeg got images that are decoded already. Use decode(only=...) for the other fields."
                )
            try:
                draws = _draws(item, number, view, frames, len(images))
                before, images = (
                    images,
                    op._apply(images, draws, self._device) if isinstance(op, DeviceOp) else op(images),
                )
                if has_followers and not isinstance(op, DeviceOp) and images.shape[-2:] != before.shape[-2:]:
                    raise UsageError(
                        f"The on_device function {op!r} changes the images' size, and masks and boxes cannot follow. Use "
                        "an op from shardmr.device, or on_batch=, which gets the whole batch."
                    )
            except BadImageError as error:
                part, place = item.places[error.place, :2].tolist()
                label = item.parts[part][0]
                raise SampleError(
                    f"{op} failed on sample number {place:,} of {label}: {error} `shardmr check --decode` names its key."
                ) from error
            except ShardmrError:
                raise
            except Exception as error:
                raise ShardmrError(f"The on_device op {op!r} failed: {type(error).__name__}: {error}") from error
        return images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images


def _draws(item: BuiltBatch, op: int, view: int, frames: int = 1, count: int | None = None) -> Draws:
    """If there are `count` images and they are not the samples', each is seeded by its place in the batch."""
    seeds = item.seeds.repeat(frames)
    if count not in (None, len(seeds)):
        seeds = np.array([seed_of(int(seeds[0]), at) for at in range(count or 0)], np.uint64)
    return Draws(seeds, (op, view) if view else op)


def _may_be_images(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.ndim == 4


def _checked_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={name!r} is not a torch device: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f'device={name!r}, but PyTorch sees {torch.cuda.device_count()} CUDA GPUs. Use device="cpu".')
    return device


def _may_follow(tensor: torch.Tensor, images: torch.Tensor) -> bool:
    return tensor.shape[-2:] == images.shape[-2:] or (tensor.ndim > 1 and tensor.shape[-1] == 4)


def _with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor] | None, device: Any = None) -> Any:
    """The value with each array and tensor in its dicts, lists, tuples and dataclasses changed.

    With a `device`, each object that has a `to` method, as a `PackedSequence` does, is asked to move there instead.
    """
    if isinstance(value, np.ndarray) and change:
        value = to_tensor(np.require(value, requirements=["C", "W"]))
    if isinstance(value, torch.Tensor):
        return change(value) if change else value
    if isinstance(value, MutableMapping):
        value.update({name: _with_tensors(part, change, device) for name, part in value.items()})
    elif callable(getattr(value, "to", None)):
        moved = value if device is None else value.to(device)
        return value if moved is None else moved
    elif isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_with_tensors(part, change, device) for part in value])
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _with_tensors(getattr(value, field.name), change, device))
    return value
