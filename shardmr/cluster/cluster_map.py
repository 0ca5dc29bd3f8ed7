"""A bounded, ordered map whose calls are Dask tasks. Windowed loops and loaders stream their work through it."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from shardmr.cluster.runners import DaskRunner, Runner, TaskCall
from shardmr.cluster.session import Session, TaskFunction
from shardmr.cluster.workers import Requirements, threads_of
from shardmr.common.threads import LINGER_SECONDS, Concurrency, bounded_map


@contextmanager
def calls_on(
    runner: Runner, fn: TaskFunction, shared: Any, title: str, check: Callable[[], None], gpus: int = 0
) -> Iterator[tuple[Callable[[TaskCall], Any], Callable[[], int]]]:
    """A function that runs one task to its end, and one that counts the cluster's threads. Any thread may use them."""
    assert isinstance(runner, DaskRunner)
    runner.prepare(Requirements(gpus), check)
    resources = {"GPU": gpus} if gpus else None
    with closing(Session(runner.client, fn, shared, title, bool(runner.own_workers))) as session:
        session.keep_warm()
        yield (
            lambda call: session.call(call.name, call.argument, check, priority=call.priority, resources=resources),
            lambda: max(runner.own_workers or sum(threads_of(runner.client).values()), 1),
        )


def cluster_map(
    runner: Runner,
    fn: TaskFunction,
    shared: Any,
    title: str,
    calls: Generator[TaskCall, None, None],
    limits_for: Callable[[int], tuple[int, int]],
    check: Callable[[], None],
    gpus: int = 0,
) -> Generator[tuple[TaskCall, Any], None, None]:
    """Yield each call with its result, in order. `calls` is read on a thread, and may wait.

    `limits_for(threads)` says how many calls to run at once on a cluster with so many threads, and how many may be
    ahead of the consumer.
    """
    concurrency = Concurrency(1, 1)

    def admitted() -> Iterator[TaskCall]:
        counted_at = -1.0
        with closing(calls):
            for call in calls:
                if time.monotonic() - counted_at > 1:
                    (concurrency.threads, concurrency.ahead), counted_at = limits_for(threads()), time.monotonic()
                yield call

    with calls_on(runner, fn, shared, title, check, gpus) as (run, threads):
        yield from bounded_map(
            lambda call: (call, run(call)), admitted(), concurrency, check=check, linger=LINGER_SECONDS
        )
