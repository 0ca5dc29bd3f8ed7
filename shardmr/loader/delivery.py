"""Hand batches over as NumPy arrays or as tensors, through the device stage if there is one."""

import sys
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.formats.kinds import Kind
from shardmr.loader.batch_builder import BuiltBatch, Collated
from shardmr.ops.collate import CONVERTERS, BatchWatcher, deliver


class Delivery:
    def __init__(self, form: str, device: Any, on_device: Sequence[Any], named: Collection[Kind]) -> None:
        if form not in ("torch", "numpy"):
            raise UsageError(f'format={form!r} must be "torch" or "numpy".')
        if form == "numpy" and (device is not None or on_device):
            raise UsageError('NumPy batches stay on the CPU. Leave device and on_device out, or use format="torch".')
        self._convert, self._watcher = CONVERTERS[form], BatchWatcher()
        self._stage = None
        if device is not None or on_device:
            from shardmr.loader.device import transfer

            self._stage = transfer.DeviceTransfer("cpu" if device is None else device, on_device, named)

    @property
    def will_import_torch(self) -> bool:
        return self._convert is not CONVERTERS["numpy"] and "torch" not in sys.modules

    def stream(
        self, built: Generator[BuiltBatch, None, None], ahead: bool, check: Callable[[], None]
    ) -> Generator[Any, None, None]:
        """The batches as the caller gets them. With `ahead`, `built` may be driven from another thread."""
        if self._stage:
            yield from self._stage.stream(self._checked(built), ahead, check)
            return
        with closing(self._checked(built)) as checked:
            for item in checked:
                yield item.batch.value if isinstance(item.batch, Collated) else deliver(item.batch, self._convert)

    def _checked(self, built: Generator[BuiltBatch, None, None]) -> Generator[BuiltBatch, None, None]:
        with closing(built):
            for item in built:
                yield item if isinstance(item.batch, Collated) else replace(item, batch=self._watcher.check(item.batch))
