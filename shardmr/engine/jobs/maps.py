"""The engine's two maps, for use by hand: over a pool of processes, and over a Dask cluster."""

import functools
import os
import pickle
import reprlib
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardmr.engine.cluster.connect import is_inline
from shardmr.engine.cluster.runners import TaskCall, Tasks, open_runner
from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.cluster.workers import Requirements
from shardmr.engine.processes.chunk_runner import Chunker, CrashIsolatingRunner, Program, name_of
from shardmr.engine.processes.pickling import Pickled, pickle_by_value
from shardmr.engine.processes.pool import Pool, Raised, imap
from shardmr.engine.processes.spawn import stopping_on_sigterm
from shardmr.errors import ChildError, SampleError, ShardmrError
from shardmr.monitor.progress import Progress
from shardmr.ops.base import describe
from shardmr.ops.failures import Caught
from shardmr.ops.per_sample import Map, batch_size_of
from shardmr.storage.backends.errors import scrub
from shardmr.storage.location import Location
from shardmr.streaming.blocks import Tail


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
        yield from imap(call, items, size, ordered=False)


@dataclass(frozen=True)
class _Apply(Map, id="_Apply"):
    """Boxes its result, which may be anything, so that it is not taken for a sample."""

    def __str__(self) -> str:
        return describe(self.fn)

    def function(self) -> Callable[..., Any]:
        return lambda sample: [self.fn(sample)]


def pooled_over_dataset(fn: Callable[[Any], Any], tail: Tail, size: int) -> Generator[Any, None, None]:
    """`fn` over a dataset, whose last ops move into the children too: encoded bytes are far cheaper to send."""
    ops = (*tail.ops, _Apply(fn))
    chunker = Chunker(batch_size_of(ops))
    chunks = (chunk for salt, where, samples in tail.runs for chunk in chunker.cut(samples, salt, where))
    with closing(Pool(Pickled(Program(ops, True, tail.first_draw)))) as pool:
        for _, outcome in imap(
            chunker.timed(CrashIsolatingRunner(pool, name_of(ops), True)), chunks, size, ordered=False
        ):
            yield from (boxed[0] for boxed in outcome.values)
            if outcome.failures:
                raise outcome.failures[0].error()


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
    progress = Progress([1] * len(calls), shown=shown, noun="tasks")
    function = Pickled(fn)

    def make_calls() -> Generator[TaskCall, None, None]:
        for number, arguments in enumerate(calls):
            pickled = Pickled(arguments)
            if not inline:
                pickled.seal()
            names = [value for value in arguments if isinstance(value, str | os.PathLike) and value]
            yield TaskCall(Location.of(names[0]).name[-100:] if names else f"call-{number}", (pickled, inline))

    batch = Tasks(
        _call,
        function,
        0 if inline else function.seal(),
        make_calls(),
        len(calls),
        progress.draw,
        title=describe(fn).split()[0].strip("<>"),
        requirements=Requirements(say=progress.say),
    )
    results = []
    with (
        stopping_on_sigterm(),
        closing(progress),
        open_runner(client, len(calls)) as runner,
        closing(runner.run(batch)) as finished,
    ):
        if runner.dashboard_link:
            progress.say(f"Dask dashboard: {runner.dashboard_link}")
        for number, result in finished:
            progress.finish(number)
            results.append(result if inline else pickle.loads(result))
    return results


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
