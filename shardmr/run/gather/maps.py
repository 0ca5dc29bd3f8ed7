"""`imap_unordered` and `distributed_map_unordered`: a function over a pool of processes, or over a cluster."""

import functools
import os
import pickle
import reprlib
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import starmap
from typing import Any

from shardmr.cluster.connect import is_inline
from shardmr.cluster.runners import TaskCall, Tasks, run_tasks
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import ChildError, SampleError, ShardmrError
from shardmr.common.threads import bounded_map
from shardmr.monitor.progress import Progress
from shardmr.ops.base import describe
from shardmr.ops.failures import Caught, Raised
from shardmr.processes.pickling import Pickled, pickle_by_value
from shardmr.processes.pool import Pool, pool_concurrency, weigh
from shardmr.processes.spawn import stopping_on_sigterm
from shardmr.storage.backends.errors import scrub
from shardmr.storage.location import Location


def pooled(fn: Callable[[Any], Any], items: Iterable[Any], size: int) -> Generator[Any, None, None]:
    """`fn` over arbitrary items, one to a message, in completion order."""
    if size == 0:
        for item in items:
            try:
                result = fn(item)
            except Exception as error:
                raise _item_error(fn, item, Caught.of(error)) from error
            yield result
        return

    def call(item: Any) -> Any:
        try:
            return pool.call(item)
        except Raised as raised:
            raise _item_error(fn, item, raised.caught) from raised.caught.exception()
        except ChildError as error:
            raise _item_error(fn, item, Caught.of(error)) from None

    with closing(Pool(Pickled(functools.partial(_same, fn)))) as pool:
        yield from bounded_map(call, items, pool_concurrency(size), ordered=False, weigh=weigh)


def _same(value: Any) -> Any:
    return value


def _item_error(fn: Any, item: Any, caught: Caught) -> SampleError:
    is_sample = isinstance(item, dict) and "__key__" in item
    what = f'sample "{item["__key__"]}" of {item.get("__url__", "the input")}' if is_sample else reprlib.repr(item)
    return SampleError(f"{describe(fn)} failed on {scrub(what)}: {caught.summary}")


def distributed(fn: Callable[..., Any], calls: Sequence[tuple[Any, ...]], client: Any, shown: bool) -> list[Any]:
    """`fn(*arguments)` for each of `calls`, one Dask task each, in completion order."""
    if not calls:
        return []
    inline = is_inline(client)

    def call(number: int, arguments: tuple[Any, ...]) -> TaskCall:
        names = [value for value in arguments if isinstance(value, str | os.PathLike) and value]
        return TaskCall(Location.of(names[0]).name[-100:] if names else f"call-{number}", (Pickled(arguments), inline))

    title = describe(fn).split()[0].strip("<>")
    tasks = Tasks(_call, Pickled(fn), starmap(call, enumerate(calls)), len(calls), title)
    progress = Progress([1] * len(calls), shown=shown, noun="tasks")
    with stopping_on_sigterm(), closing(run_tasks(client, tasks, progress)) as results:
        return [result if inline else pickle.loads(result) for _, result in results]


def _call(
    function: Pickled[Callable[..., Any]], argument: tuple[Pickled[tuple[Any, ...]], bool], context: TaskContext
) -> Any:
    fn, arguments = context.program(function), argument[0].open()
    try:
        with context.serving():
            result = fn(*arguments)
    except Exception as error:
        shown = ", ".join(Location.of(value).label if _is_name(value) else reprlib.repr(value) for value in arguments)
        raise ShardmrError(f"{describe(fn)} failed on ({shown}): {Caught.of(error).summary}") from error
    return result if argument[1] else pickle_by_value(result)


def _is_name(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and (":" in value or value.startswith("/")))
