"""Hand batches over as NumPy arrays or as tensors, on a device if one is named."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from shardmr.errors import UsageError
from shardmr.ops import batches


class Delivery:
    def __init__(self, form: str, device: Any) -> None:
        if form not in ("torch", "numpy"):
            raise UsageError(f'format={form!r} must be "torch" or "numpy".')
        if form == "numpy" and device is not None:
            raise UsageError('NumPy batches stay on the CPU. Leave device out, or use format="torch".')
        self._form = form
        self._device = None if device is None else _checked_device(device)

    def stream(self, built: Generator[Any, None, None], salt: object, start: int) -> Generator[Any, None, None]:
        with closing(built):
            for batch in built:
                yield batches.deliver(batch, batches.to_numpy if self._form == "numpy" else self._to_device)

    def _to_device(self, array: Any, is_images: bool) -> Any:
        tensor = batches.to_tensor(array, is_images)
        return tensor if self._device is None or isinstance(tensor, list) else tensor.to(self._device)


def _checked_device(name: Any) -> Any:
    import torch

    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={name!r} is not a torch device: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f'device={name!r}, but PyTorch sees {torch.cuda.device_count()} CUDA GPUs here. Use device="cpu".'
        )
    return device
