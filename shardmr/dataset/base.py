"""What the groups of `Dataset` methods share."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardmr.arguments import checked_count
from shardmr.errors import UsageError
from shardmr.ops.base import AUTOTUNE, Op, Parallel
from shardmr.ops.rewriting import appended
from shardmr.settings import check_environment
from shardmr.sources.base import Pipeline, Source
from shardmr.streaming import planning, subsets
from shardmr.streaming.iterate import iterate

if TYPE_CHECKING:
    from typing_extensions import Self


class DatasetBase:
    def __init__(self, _source: Source, _ops: tuple[Op, ...] = ()) -> None:
        if not isinstance(_source, Source):
            raise UsageError("A Dataset comes from shardmr.read, or from a function such as shardmr.from_items.")
        check_environment()
        self._source, self._ops = _source, _ops

    def __init_subclass__(cls) -> None:
        """Errors, and the hashes of users' code, know each method as `Dataset`'s, whichever group it is in."""
        for name, method in vars(cls).items() if cls.__module__.startswith("shardmr.") else ():
            for fn in (method, inspect.unwrap(method)) if inspect.isfunction(method) else ():
                fn.__module__, fn.__qualname__ = "shardmr.dataset", f"Dataset.{name}"

    def _then(self, op: Op) -> Self:
        return type(self)(self._source, appended(self._ops, op))

    def _pipeline(self) -> Pipeline:
        return subsets.attaching(Pipeline(self._source, self._ops))

    def _for_tasks(self, terminal: str) -> Pipeline:
        return planning.plan(self._pipeline(), terminal).pipeline

    def __iter__(self) -> Iterator[Any]:
        """The samples, in order. Leaving the loop ends every thread, process and task that it started."""
        return iterate(self._pipeline())


def tunable(name: str, value: int) -> int:
    return value if value == AUTOTUNE else checked_count(name, value)


def parallel_of(calls: int | None, processes: bool, ordered: bool) -> Parallel | None:
    if calls is None and not processes:
        return None
    return Parallel(AUTOTUNE if calls is None else tunable("num_parallel_calls", calls), processes, ordered)
