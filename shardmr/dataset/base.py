"""What the groups of `Dataset` methods share."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardmr.common.arguments import checked_count
from shardmr.common.errors import UsageError
from shardmr.common.settings import check_environment
from shardmr.ops.base import AUTOTUNE, EVENT_LOOP, Op, Parallel, describe
from shardmr.ops.dataset_ops import WithColumns
from shardmr.ops.per_sample import WAITS_FOR_ITSELF, FunctionOp, MapTuple, is_async
from shardmr.plan.planner import Needs, Plan, plan
from shardmr.plan.side_data import looked_up, prepared
from shardmr.plan.sources import followed_by
from shardmr.plan.subsets import attaching
from shardmr.run.loops.iterate import iterate
from shardmr.sources.base import Pipeline, Source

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
        """The dataset with one more op. Planning reads no data, so it is done at once, and a mistake is raised here."""
        refuse_async(op)
        return type(self)(*followed_by(Pipeline(self._source, self._ops), op))

    def _pipeline(self) -> Pipeline:
        """The form that a loop runs."""
        return attaching(looked_up(Pipeline(self._source, self._ops)))

    def _plan(self, needs: Needs) -> Plan:
        return plan(attaching(Pipeline(self._source, self._ops)), needs)

    def __iter__(self) -> Iterator[Any]:
        """The samples, in order. Leaving the loop ends every thread, process and task that it started."""
        if threading.current_thread().name == EVENT_LOOP and any(is_async(getattr(op, "fn", None)) for op in self._ops):
            raise UsageError(WAITS_FOR_ITSELF)
        return iterate(prepared(self._pipeline()))


def refuse_async(op: Op) -> None:
    """Only the ops on single samples and batches await their functions."""
    for value in () if isinstance(op, FunctionOp | MapTuple | WithColumns) else vars(op).values():
        for own in value.values() if type(value) is dict else [value]:
            if isinstance(own, Op):
                refuse_async(own)
            elif callable(own) and is_async(own):
                raise UsageError(
                    f"{describe(own)} is an async function, and this op needs a plain one. Call it in a map before, which "
                    "puts its result in a field."
                )


def tunable(name: str, value: int) -> int:
    return value if value == AUTOTUNE else checked_count(name, value)


def parallel_of(calls: int | None, processes: bool, ordered: bool) -> Parallel | None:
    if calls is None and not processes:
        return None
    return Parallel(AUTOTUNE if calls is None else tunable("num_parallel_calls", calls), processes, ordered)
