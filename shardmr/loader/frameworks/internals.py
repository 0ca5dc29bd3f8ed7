"""All that shardmr uses of Lightning, Accelerate and Transformers beyond their public names.

Each is looked up before it is used, so that a version without it is an error and not a wrong run.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from shardmr.common.errors import UsageError

TESTED = {"lightning": "2.6", "pytorch_lightning": "2.6", "accelerate": "1.16", "transformers": "5.27"}


def caller(*classes: str) -> Any:
    """The object whose method has led to this call, if it is of one of these public classes, such as "accelerate.Accelerator".

    Neither library tells a data loader who uses it.
    """
    modules = {name: sys.modules.get(name.rpartition(".")[0]) for name in classes}
    kinds = tuple(private(module, name.rpartition(".")[2]) for name, module in modules.items() if module)
    frame = inspect.currentframe() if kinds else None
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] in TESTED and isinstance(
            found := frame.f_locals.get("self"), kinds
        ):
            return found
        frame = frame.f_back
    return None


def private(owner: Any, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        homes = [owner.__name__] if inspect.ismodule(owner) else [kind.__module__ for kind in type(owner).__mro__]
        library = next(name for home in homes if (name := home.partition(".")[0]) in TESTED)
        raise _unsupported(library, f'"{path}"') from None


def _unsupported(library: str, what: str) -> UsageError:
    return UsageError(
        f"This version of {library} has no {what}, which shardmr needs. Install {library} {TESTED[library]}, or a newer shardmr."
    )


def _replace(owner: Any, path: str, value: Any) -> None:
    private(owner, path)
    parent, _, name = path.rpartition(".")
    setattr(attrgetter(parent)(owner) if parent else owner, name, value)


# Lightning


def batches_trained(trainer: Any) -> int:
    """In all epochs."""
    return private(trainer, "fit_loop.epoch_loop.batch_progress.total.processed")


def is_after_last_batch(trainer: Any) -> bool:
    progress = private(trainer, "fit_loop.epoch_loop.batch_progress")
    return private(progress, "is_last_batch") and private(progress, "current.processed") == private(
        progress, "current.ready"
    )


def set_epoch_lengths(trainer: Any, lengths: list[float]) -> None:
    """Lightning reads the lengths of its training loaders only once."""
    _replace(trainer, "fit_loop._combined_loader.limits", lengths)
    _replace(trainer, "fit_loop._combined_loader._iterator.limits", lengths)
    _replace(trainer, "fit_loop.max_batches", total := len(private(trainer, "fit_loop._combined_loader")))
    _replace(trainer, "fit_loop._data_fetcher.length", total)
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
        _replace(trainer, "val_check_batch", max(int(total * trainer.val_check_interval), 1))


def set_batches_done(trainer: Any, count: int) -> None:
    """Those of the present epoch. A checkpoint has them as they were counted with its own accumulation."""
    path = "fit_loop.epoch_loop.batch_progress.current"
    shift = count - private(trainer, f"{path}.processed")
    for name in ("ready", "started", "processed", "completed"):
        _replace(trainer, f"{path}.{name}", private(trainer, f"{path}.{name}") + shift)


# Accelerate


class _Step:
    def __init__(self, is_last: bool, real: int) -> None:
        self.end_of_dataloader, self.remainder = is_last, real


@contextmanager
def accelerate_step(is_last: bool, real: int) -> Iterator[None]:
    """Within a last step, `accumulate` steps the optimiser, and `gather_for_metrics` keeps `real` samples, or with 0 all."""
    module = sys.modules.get("accelerate.state")
    if module is None or not private(module, "GradientState._shared_state"):
        yield
        return
    state, step = module.GradientState(), _Step(is_last, real)
    private(state, "_add_dataloader")(step)
    try:
        if (private(state, "end_of_dataloader"), private(state, "remainder")) != (is_last, real):
            raise _unsupported("accelerate", "way to hear of a data loader's last batch")
        yield
    finally:
        if state.initialized:
            private(state, "_remove_dataloader")(step)


# Transformers


def collator_of(trainer: Any) -> Any:
    """Its `data_collator`, behind `remove_unused_columns`."""
    return private(trainer, "_get_collator_with_removed_columns")(trainer.data_collator)
