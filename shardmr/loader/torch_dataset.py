"""A dataset for PyTorch's stock `DataLoader`."""

import random
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from shardmr.common.seeds import seed_of
from shardmr.loader import rank_discovery
from shardmr.loader.frameworks import for_accelerate
from shardmr.ops.base import Op, after_last
from shardmr.ops.loop_ops import Skip, Take
from shardmr.ops.per_sample import Shuffle
from shardmr.plan.epochs import mixes_slices
from shardmr.run.loops.epochs import LoopSamples
from shardmr.run.loops.iterate import iterate
from shardmr.run.loops.whole_stream import with_parts
from shardmr.sources.base import Part, Pipeline, Source


class TorchDataset:
    """An `IterableDataset` that gives each rank and worker distinct shards. It has no exact resume.

    If the dataset shuffles, so does the order of shards. Each pass has new draws.
    """

    def __init__(self, source: Source, ops: Sequence[Op], share: tuple[int | None, int | None] | None) -> None:
        """`share` has the rank and the world size that the user gave. With None, only `torch.distributed` counts."""
        self._source, self._ops, self._share = source, ops, share
        self._epoch = 0
        self._found: tuple[int, int] | None = None
        """The rank of the process that has spawned this one."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # isinstance asks for this. Registering here, in place of subclassing, keeps torch out of CPU workers.
        if (data := sys.modules.get("torch.utils.data")) and not issubclass(type(self), data.IterableDataset):
            data.IterableDataset.register(type(self))
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        is_known = rank_discovery.from_process_group()  # a spawned worker has no group
        return {**vars(self), "_found": self._rank() if is_known else self._found}

    def __iter__(self) -> Iterator[Any]:
        return iterate(*self._next_pass(), is_whole=False)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's draws. Persistent workers miss this, but count passes by themselves."""
        self._epoch = epoch

    def _rank(self) -> tuple[int, int]:
        """Accelerate divides an `IterableDataset` among the ranks itself, so there each reads all of it."""
        if self._share in (None, (None, None)) and for_accelerate.divides_the_data():
            return 0, 1
        if self._found and not rank_discovery.from_process_group():
            return self._found
        return rank_discovery.resolve(*self._share) if self._share else rank_discovery.from_process_group() or (0, 1)

    def _next_pass(self) -> tuple[Pipeline, object]:
        rank, world_size = self._rank()
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        # A fresh worker has a copy of the first count, so the DataLoader's seed for this pass counts too.
        epoch = (
            (self._epoch, worker.seed - worker.id)
            if worker and not for_accelerate.divides_the_data(in_workers_only=True)
            else self._epoch
        )
        self._epoch += 1

        shares = world_size * (worker.num_workers if worker else 1)
        sizes = []

        def own_parts(source: Source) -> list[Part]:
            parts = list(source.parts())
            sizes.append(len(parts))
            parts = parts[rank::world_size]
            if seeds := [op.seed for op in self._ops if isinstance(op, Shuffle)]:
                random.Random(seed_of(seeds, epoch)).shuffle(parts)
            return parts[worker.id :: worker.num_workers] if worker else parts

        whole = Pipeline(self._source, tuple(self._ops))
        cut = after_last(whole.ops, lambda op: isinstance(op, Take | Skip))
        pipeline = whole if cut else with_parts(whole, own_parts)
        if cut or (len(sizes) > 1 and min(sizes) < shares) or mixes_slices(whole):
            # Dividing the shards would change the samples. Every reader goes through them all, and keeps its share.
            first, seed = rank + world_size * (worker.id if worker else 0), 0 if cut else self._epoch
            shared = Pipeline(whole.source, whole.ops[:cut])
            samples = LoopSamples(str(shared), lambda: islice(iterate(shared, seed, "inline"), first, None, shares))
            pipeline = Pipeline(samples, whole.ops[cut:])
        return pipeline, (epoch, rank, worker.id) if worker else (epoch, rank) if rank else epoch
