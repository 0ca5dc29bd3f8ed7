"""Map-reduce over WebDataset tar shards on Dask, streamed into PyTorch training.

The public API is the names in `__all__` here, and in the modules `image`, `text`, `audio`, `video`, `device` and
`transformers`.

Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardmr import audio, image, text, video
from shardmr.api import (
    WebDataset,
    attach,
    distributed_map_unordered,
    from_files,
    from_generator,
    from_items,
    from_table,
    from_tokens,
    from_torch,
    imap_unordered,
    map_shards,
    mix,
    read,
    remove,
)
from shardmr.api import range as range
from shardmr.common import settings
from shardmr.common.errors import ShardmrError
from shardmr.common.settings import limits
from shardmr.dataset import Dataset
from shardmr.ops.base import AUTOTUNE
from shardmr.ops.reductions import ChannelStats
from shardmr.run.loops.schedule import Schedule
from shardmr.storage.writers import ShardWriter, TarWriter

if TYPE_CHECKING:
    from shardmr import device as device
    from shardmr.loader.loader import Loader
    from shardmr.loader.stream.stream import Stream
    from shardmr.monitor.profiles import Profile, profile
    from shardmr.monitor.status import Status
    from shardmr.ops.attention import cumulative_lengths
    from shardmr.ops.padding import Pad
    from shardmr.run.jobs.handle import Job, Report
    from shardmr.run.removal.takedown import Removal
    from shardmr.training.context import TrainContext as TrainContext
    from shardmr.training.trainer import TrainReport, train
    from shardmr.viewing.description import Description
    from shardmr.viewing.grid import Grid

__version__ = settings.VERSION
# `device`, `TrainContext` and `range` are public too, but `import *` should neither load torch nor hide a built-in.
__all__ = [
    "AUTOTUNE",
    "ChannelStats",
    "Dataset",
    "Description",
    "Grid",
    "Job",
    "Loader",
    "Pad",
    "Profile",
    "Removal",
    "Report",
    "Schedule",
    "ShardWriter",
    "ShardmrError",
    "Status",
    "Stream",
    "TarWriter",
    "TrainReport",
    "WebDataset",
    "attach",
    "audio",
    "cumulative_lengths",
    "distributed_map_unordered",
    "from_files",
    "from_generator",
    "from_items",
    "from_table",
    "from_tokens",
    "from_torch",
    "image",
    "imap_unordered",
    "limits",
    "map_shards",
    "mix",
    "profile",
    "read",
    "remove",
    "text",
    "train",
    "video",
]

# Imported on first use, so that reading a shard starts at once.
_LAZY = {
    "cumulative_lengths": "ops.attention",
    "Description": "viewing.description",
    "Grid": "viewing.grid",
    "Job": "run.jobs.handle",
    "Loader": "loader.loader",
    "Pad": "ops.padding",
    "Profile": "monitor.profiles",
    "profile": "monitor.profiles",
    "Removal": "run.removal.takedown",
    "Report": "run.jobs.handle",
    "Status": "monitor.status",
    "Stream": "loader.stream.stream",
    "TrainContext": "training.context",
    "TrainReport": "training.trainer",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name == "device":
        return importlib.import_module("shardmr.device")
    if name not in _LAZY:
        raise AttributeError(f"module 'shardmr' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardmr.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "TrainContext", "device", "range", "__version__"]
