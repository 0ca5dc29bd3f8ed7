"""Keeps Lightning's count of batches and a feed's position in line. Lightning saves and loads the position by itself."""

import importlib
import inspect
import logging
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.loader.frameworks import internals

_UNSET_EPOCHS = 1000
_WARNED: "weakref.WeakSet[Any]" = weakref.WeakSet()
_STARTS: "weakref.WeakKeyDictionary[Any, dict[str, tuple[int, int]]]" = weakref.WeakKeyDictionary()
"""For each trainer and each start of a stream, the first stream that it had from there, and in which epoch."""


def calling_trainer() -> Any:
    return internals.caller("lightning.pytorch.Trainer", "pytorch_lightning.Trainer")


def batches_trained(feed: Any) -> Callable[[], float]:
    """What tells how many batches of the loop that starts now have been trained on. Lightning may take one early."""
    trainer = calling_trainer()
    if not (trainer and any(own is feed for own in _training_loaders(trainer))):
        return lambda: math.inf
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        return lambda: math.inf
    reference, before = weakref.ref(trainer), internals.batches_trained(trainer)
    return lambda: internals.batches_trained(own) - before if (own := reference()) else math.inf


def begin_epoch(feed: Any, trainer: Any, epoch: int) -> None:
    """Lightning has named the epoch that it is about to train or to evaluate. It does so twice."""
    loaders = _training_loaders(trainer)
    is_trained_on = any(own is feed for own in loaders)
    if not (trainer.training and is_trained_on):
        if is_trained_on and trainer.state.fn == "fit" and feed.step < _limited(feed, trainer) and feed._was_left:
            raise UsageError(f"Validation would restart the {feed._word} in the middle of training. Make one for each.")
        _begin_evaluation(feed, epoch)
    elif feed._has_epochs:
        _begin_loaders_epoch(feed, trainer, epoch, loaders)
    else:
        _begin_streams_epoch(feed, trainer)


def _begin_evaluation(feed: Any, epoch: int) -> None:
    feed._starts_over = True
    if feed._has_epochs:
        feed.set_epoch(epoch)
        if feed._options.drop_last and feed not in _WARNED:
            _WARNED.add(feed)
            message = (
                "This loader may leave the last samples out of the evaluation. Pass shuffle=False, drop_last=False."
            )
            logging.getLogger("shardmr").warning(message)


def _begin_loaders_epoch(loader: Any, trainer: Any, epoch: int, loaders: list[Any]) -> None:
    """Lightning counts an epoch that it has stopped in as done. In a run of so many steps, the loader goes on with it."""
    lengths = [_limited(own, trainer) for own in loaders]
    leader = loaders[lengths.index(max(lengths))]  # the shorter ones go round
    leader = leader if isinstance(leader, type(loader)) else loader
    is_over = internals.is_after_last_batch(trainer)
    counts_steps = trainer.max_steps > 0 and trainer.max_epochs in (-1, None)
    is_resumed = loader._is_loaded and not is_over and (counts_steps or (epoch == leader.epoch and leader.step > 0))
    if loader._is_loaded:
        loader._epochs_behind = (epoch - leader.epoch - (is_over and leader.step > 0)) * counts_steps
    elif not trainer.global_step:
        loader._epochs_behind = 0
    if not (is_resumed or (loader._unused() and loader.epoch == epoch - loader._epochs_behind)):
        loader._interrupt()
        loader._go_to(epoch - loader._epochs_behind)
    if math.isfinite(trainer.num_training_batches):
        internals.set_epoch_lengths(trainer, [_limited(own, trainer) for own in loaders])
        if loader._is_loaded and loader is leader and (is_resumed or is_over):
            internals.set_batches_done(trainer, trainer.num_training_batches if is_over else loader.step)


def _begin_streams_epoch(stream: Any, trainer: Any) -> None:
    stream._starts_over = stream._was_left and not (trainer.global_step or trainer.current_epoch)
    start = stream._position(asks_others=False) and stream._start.save()
    earlier = _STARTS.setdefault(trainer, {}).setdefault(
        start["stream"] + str(start["seed"]), (id(stream), trainer.current_epoch)
    )
    is_made_anew = earlier[0] != id(stream) or not (stream.step or stream._is_loaded)
    if is_made_anew and earlier[1] < trainer.current_epoch and trainer.reload_dataloaders_every_n_epochs:
        raise UsageError(
            "This new stream would give the same batches as that of an earlier epoch. Make it once and return it each "
            "time, or give it the epoch as its seed."
        )
    has_epochs = (
        trainer.max_epochs not in (-1, None, 1, _UNSET_EPOCHS) and not trainer.reload_dataloaders_every_n_epochs
    )
    if has_epochs and stream._steps is not None and _limited(stream, trainer) == stream._steps:
        raise UsageError(
            f"steps={stream._steps:,} ends the stream for good, within the first of max_epochs={trainer.max_epochs}. Give "
            "it to Lightning instead, as limit_train_batches."
        )


def _limited(loader: Any, trainer: Any) -> float:
    """The batches of an epoch."""
    limit, length = trainer.limit_train_batches, math.inf
    with suppress(TypeError):
        length = len(loader)
    return min(length, limit) if isinstance(limit, int) else length if math.isinf(length) else int(length * limit)


def _training_loaders(trainer: Any) -> list[Any]:
    library = "pytorch_lightning" if _is_from(trainer, "pytorch_lightning") else "lightning.pytorch"
    combined = importlib.import_module(f"{library}.utilities").CombinedLoader
    return [] if trainer.train_dataloader is None else combined(trainer.train_dataloader).flattened


def _is_from(thing: Any, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(thing).__mro__)
