"""The device stage: pin a batch, copy it on a side stream and run its ops there, all ahead of the training step."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import torch

from shardmr.errors import SampleError, ShardmrError, UsageError
from shardmr.image.transforms import ImageOp
from shardmr.loader.batch_builder import BuiltBatch
from shardmr.loader.device.ops import BadImageError, DecodeJpeg, DeviceOp, Draws
from shardmr.ops.collate import deliver, to_tensor
from shardmr.threads import read_ahead

_BATCHES_AHEAD = 2


class DeviceTransfer:
    def __init__(self, device: Any, ops: Sequence[Any]) -> None:
        self._device = _checked_device(device)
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

    def stream(
        self, built: Generator[BuiltBatch, None, None], ahead: bool, check: Callable[[], None]
    ) -> Generator[Any, None, None]:
        staged = self._staged(built)
        with closing(read_ahead(staged, _BATCHES_AHEAD, check) if ahead else staged) as ready:
            for batch, tensors, event in ready:
                current = self._streams.current_stream(self._device)
                current.wait_event(event)
                if self._is_cuda:
                    for tensor in tensors:
                        tensor.record_stream(current)  # or the side stream could reuse its memory during the step
                yield batch

    def _staged(
        self, built: Generator[BuiltBatch, None, None]
    ) -> Generator[tuple[Any, list[torch.Tensor], Any], None, None]:
        side = self._streams.Stream(self._device) if self._is_cuda else self._streams.Stream()
        with closing(built):
            for item in built:
                with self._streams.stream(side), torch.no_grad():
                    batch, tensors = self._move(item)
                    event = self._streams.Event()
                    event.record(side)
                yield batch, tensors, event

    def _move(self, item: BuiltBatch) -> tuple[Any, list[torch.Tensor]]:
        tensors: list[torch.Tensor] = []
        found_images = False

        def move(value: Any, is_images: bool) -> Any:
            nonlocal found_images
            if isinstance(value, list):  # encoded images
                if not self._decodes:
                    return value
            else:
                value = to_tensor(value, is_images)
                if isinstance(value, list):
                    return value
                value = (value.pin_memory() if self._is_cuda else value).to(self._device, non_blocking=self._is_cuda)
            if is_images and self._ops:
                found_images = True
                value = self._run_ops(value, item)
            tensors.append(value)
            return value

        batch = deliver(item.batch, move)
        if self._ops and not found_images:
            raise UsageError("on_device found no images in the batch. Decode them first, or begin with DecodeJpeg.")
        return batch, tensors

    def _run_ops(self, images: Any, item: BuiltBatch) -> torch.Tensor:
        for number, op in enumerate(self._ops):
            if isinstance(op, DecodeJpeg) and not isinstance(images, list):
                raise UsageError(
                    "DecodeJpeg got images that are decoded already. Use decode(only=...) for the other fields."
                )
            try:
                draws = Draws(item.seeds, number)
                images = op._apply(images, draws, self._device) if isinstance(op, DeviceOp) else op(images)
            except BadImageError as error:
                label, _, place = item.origins[error.place]
                raise SampleError(
                    f"{op} failed on sample number {place:,} of {label}: {error} `shardmr check --decode` names its key."
                ) from error
            except ShardmrError:
                raise
            except Exception as error:
                raise ShardmrError(f"The on_device op {op!r} failed: {type(error).__name__}: {error}") from error
        return images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images


def _checked_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={name!r} is not a torch device: {error}") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f'device={name!r}, but PyTorch sees {torch.cuda.device_count()} CUDA GPUs. Use device="cpu".')
    # The current device belongs to a thread, and the stage has a thread of its own.
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
