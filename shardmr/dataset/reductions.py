"""The methods of `Dataset` that reduce it to one value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from shardmr.dataset.base import DatasetBase, refuse_async
from shardmr.ops import reductions
from shardmr.ops.keys import Key, checked_key
from shardmr.ops.loop_ops import keeps_count
from shardmr.plan.planner import Needs
from shardmr.run.tasks.options import Options, planning_with
from shardmr.storage.location import PathLike


class ReductionMethods(DatasetBase):
    def count(self, *, client: Any = None, scratch: PathLike | None = None, progress: bool | None = None) -> int:
        """The number of samples. If no op changes it, this comes from records and indexes, and no op runs."""
        source, its_ops = self._plan(Needs("count")).pipeline
        with planning_with(options := Options(client, scratch=scratch, progress=progress)):
            known = source.count() if all(map(keeps_count, its_ops)) else None
        fold = reductions.Fold(int, reductions.add_one, operator.add, "count")
        return self._reduce(fold, options, is_light=True) if known is None else known

    def reduce(
        self,
        init: Callable[[], Any],
        step: Callable[[Any, Any], Any],
        combine: Callable[[Any, Any], Any],
        *,
        client: Any = None,
        pool: int | None = None,
        scratch: PathLike | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Fold runs of samples with `step(value, sample)`, each from `init()`, and join the runs with `combine(a, b)`.

        Runs are cut and joined in a fixed order, so the result is the same on any number of workers. With `scratch`,
        an interrupted reduction resumes.

            total = dataset.reduce(int, lambda total, sample: total + len(sample["txt"]), operator.add)
        """
        return self._reduce(
            reductions.Fold(init, step, combine), Options(client, pool, scratch=scratch, progress=progress)
        )

    def reduce_by(
        self,
        key: Key,
        init: Callable[[], Any],
        step: Callable[[Any, Any], Any],
        combine: Callable[[Any, Any], Any],
        *,
        client: Any = None,
        pool: int | None = None,
        scratch: PathLike | None = None,
        progress: bool | None = None,
    ) -> dict[Any, Any]:
        """`reduce` for each key, as a dict in the order of first appearance. No sample leaves its task."""
        return self._reduce(
            reductions.FoldBy(init, step, combine, key=checked_key(key)),
            Options(client, pool, scratch=scratch, progress=progress),
        )

    def count_by(
        self, key: Key = "cls", *, client: Any = None, scratch: PathLike | None = None, progress: bool | None = None
    ) -> dict[Any, int]:
        """The number of samples for each label, or for any other key."""
        fold = reductions.FoldBy(int, reductions.add_one, operator.add, "count_by", checked_key(key))
        return self._reduce(fold, Options(client, scratch=scratch, progress=progress), is_light=True)

    def channel_stats(
        self,
        field: str | None = None,
        *,
        client: Any = None,
        scratch: PathLike | None = None,
        progress: bool | None = None,
    ) -> reductions.ChannelStats:
        """Each channel's `mean` and `std`, from 0 to 1. Every pixel counts the same, whatever its image's size."""
        step = functools.partial(reductions.ChannelSums.with_image, field=field)
        return self._reduce(
            reductions.Fold(reductions.ChannelSums, step, operator.add, "channel_stats"),
            Options(client, scratch=scratch, progress=progress),
        ).stats()

    def _reduce(self, fold: reductions.Fold, options: Options, is_light: bool = False) -> Any:
        from shardmr.run.gather.reduce import reduce

        refuse_async(fold)
        return reduce(*self._plan(Needs(str(fold))).pipeline, fold, options, is_light)
