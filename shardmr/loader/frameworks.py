"""What Lightning and Accelerate expect of a `DataLoader`. Neither is imported unless the user has done so."""

import inspect
import json
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardmr.storage.location import Location


def caller(module: str, *classes: str) -> Any:
    """The object of one of these classes whose method has led to this call, if there is one."""
    frame = inspect.currentframe() if module in sys.modules or f"pytorch_{module}" in sys.modules else None
    while frame:
        if (
            module in frame.f_globals.get("__name__", "")
            and type(found := frame.f_locals.get("self")).__name__ in classes
        ):
            return found
        frame = frame.f_back
    return None


class Steps:
    """The loader as a `dataset` and a `batch_sampler`, from which Accelerate's `skip_first_batches` builds its own."""

    def __init__(self, loader: Any) -> None:
        self.sampler, self._loader = self, loader

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this before each validation, which must start over even after a sanity check."""
        self._loader.set_epoch(epoch)
        self._loader._starts_over = True

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        return ([step] for step in range(len(self)))


class Batches:
    def __init__(self, loader: Any) -> None:
        self._loader, self._rest = loader, iter(())

    def __len__(self) -> int:
        """The number of samples in an epoch, on all ranks."""
        self._loader._shards.check_complete()
        return self._loader._plan().samples()

    def __getitem__(self, step: int) -> Any:
        if step != self._loader.step or (batch := next(self._rest, self)) is self:
            self._rest = self._loader._from_step(step)
            batch = next(self._rest)
        return batch


def save_with(accelerator: Any, loader: Any) -> None:
    """Make `save_state` and `load_state` include the loader's position. An older checkpoint without it still loads."""
    known = vars(accelerator).setdefault("_shardmr_loaders", [])
    if any(own() is loader for own in known):
        return
    known.append(reference := weakref.ref(loader))
    name = f"shardmr_loader_{len(known) - 1}.json"

    def save(_models: Any, _weights: Any, folder: str) -> None:
        if (own := reference()) and (accelerator.is_local_main_process):
            (Location.of(folder) / name).write(json.dumps(own.state_dict()).encode())

    def load(_models: Any, folder: str) -> None:
        if (own := reference()) and os.path.exists(os.path.join(folder, name)):
            own.load_state_dict(json.loads((Location.of(folder) / name).read()))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


class _PaddedStep:
    end_of_dataloader = True

    def __init__(self, remainder: int) -> None:
        self.remainder = remainder


@contextmanager
def dropping_padding(real: int) -> Iterator[None]:
    """Within this, Accelerate's `gather_for_metrics` keeps only the first `real` samples of the global batch."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.GradientState._shared_state:
        yield
        return
    module.GradientState()._add_dataloader(step := _PaddedStep(real))
    try:
        yield
    finally:
        module.GradientState()._remove_dataloader(step)
