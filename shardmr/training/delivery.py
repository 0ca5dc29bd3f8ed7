"""Hand batches over as NumPy arrays or as tensors, through the device stage if there is one."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from shardmr.errors import UsageError
from shardmr.ops import batches
from shardmr.training.build import Built

if TYPE_CHECKING:
    from shardmr.training.stage import Stage


class Delivery:
    def __init__(self, form: str, device: Any, on_device: Sequence[Any]) -> None:
        if form not in ("torch", "numpy"):
            raise UsageError(f'format={form!r} must be "torch" or "numpy".')
        if form == "numpy" and (device is not None or on_device):
            raise UsageError('NumPy batches stay on the CPU. Leave device and on_device out, or use format="torch".')
        self._convert = batches.to_numpy if form == "numpy" else batches.to_tensor
        self._stage: Stage | None = None
        if device is not None or on_device:
            from shardmr.training import stage  # loads torch

            self._stage = stage.Stage("cpu" if device is None else device, on_device)

    def stream(
        self, built: Generator[Built, None, None], ahead: bool, check: Callable[[], None]
    ) -> Generator[Any, None, None]:
        """The batches as the caller gets them. With `ahead`, `built` may be driven from another thread."""
        if self._stage:
            yield from self._stage.stream(built, ahead, check)
            return
        with closing(built):
            for item in built:
                yield batches.deliver(item.batch, self._convert)
