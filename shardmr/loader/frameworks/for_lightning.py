"""Keeps Lightning's count of batches and a feed's position in line. Lightning saves and loads the position by itself."""

import importlib
import inspect
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardmr.loader.frameworks import internals


def calling_trainer() -> Any:
    return internals.caller("lightning.pytorch.Trainer", "pytorch_lightning.Trainer")


def batches_taken(feed: Any) -> Callable[[], float]:
    """What tells how many batches of the loop that starts now are in use. Without a length, Lightning takes each one early."""
    trainer = calling_trainer()
    if not (trainer and any(own is feed for own in _training_loaders(trainer))):
        return lambda: math.inf
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        return lambda: math.inf
    reference, before = weakref.ref(trainer), internals.batches_taken(trainer)
    return lambda: internals.batches_taken(own) - before if (own := reference()) else math.inf


def begin_epoch(feed: Any) -> None:
    """Lightning has named the epoch that it is about to train or to evaluate."""
    if not (trainer := calling_trainer()):
        return
    loaders = _training_loaders(trainer)
    if not (trainer.training and any(own is feed for own in loaders)):
        feed._starts_over = True
    elif feed._has_epochs:
        feed._starts_over = feed._was_left
        if feed.step and not feed._was_left and len(loaders) == 1:
            internals.set_batches_done(trainer, feed.step)
        with suppress(TypeError):  # if one has no length, Lightning needs none
            if math.isfinite(trainer.num_training_batches):
                internals.set_epoch_lengths(
                    trainer, [_limited(len(own), trainer.limit_train_batches) for own in loaders]
                )
    else:
        feed._starts_over = feed._was_left and not (trainer.global_step or trainer.current_epoch)


def _limited(length: int, limit: float) -> float:
    return min(length, limit) if isinstance(limit, int) else int(length * limit)


def _training_loaders(trainer: Any) -> list[Any]:
    library = "pytorch_lightning" if _is_from(trainer, "pytorch_lightning") else "lightning.pytorch"
    combined = importlib.import_module(f"{library}.utilities").CombinedLoader
    return [] if trainer.train_dataloader is None else combined(trainer.train_dataloader).flattened


def _is_from(thing: Any, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(thing).__mro__)
