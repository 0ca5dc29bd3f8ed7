"""What `Accelerator.prepare` does for a feed."""

import json
import os
import weakref
from typing import Any

from shardmr.loader.frameworks import internals
from shardmr.storage.location import Location

_PREPARED: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]" = weakref.WeakKeyDictionary()


def prepare(feed: Any) -> None:
    """Make `save_state` and `load_state` include the position. An older checkpoint without it still loads."""
    if (accelerator := internals.caller("accelerate.accelerator.Accelerator")) is None:
        return
    known, feed._is_prepared = _PREPARED.setdefault(accelerator, []), True
    if any(own() is feed for own in known):
        return
    known.append(reference := weakref.ref(feed))
    owner = weakref.ref(accelerator)
    name, is_saver = f"shardmr_loader_{len(known) - 1}.json", accelerator.is_local_main_process

    def save(_models: Any, _weights: Any, folder: str) -> None:
        if (own := reference()) and is_saver:
            (Location.of(folder) / name).write(json.dumps(own.state_dict()).encode())

    def load(_models: Any, folder: str) -> None:
        if (own := reference()) and os.path.exists(os.path.join(folder, name)):
            own.load_state_dict(json.loads((Location.of(folder) / name).read()))
            own._before_loop = count_anew
            if own._has_epochs:
                own._leave_ended_epoch()

    def count_anew() -> None:
        """After the hooks, Accelerate loads its count of batches, which may be that of another accumulation."""
        if (own := reference()) and (user := owner()) and own._has_epochs and own._options.accumulate > 1:
            user.step = own.step

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def divides_the_data(in_workers_only: bool = False) -> bool:
    """Whether Accelerate reads an `IterableDataset` whole, and gives each rank its share."""
    classes = ["IterableDatasetShard", *["DataLoaderDispatcher"] * (not in_workers_only)]
    return internals.caller(*(f"accelerate.data_loader.{name}" for name in classes)) is not None
