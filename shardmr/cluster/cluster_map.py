"""A bounded, ordered map whose calls are Dask tasks. Windowed loops and loaders stream their work through it."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from shardmr.cluster.runners import DaskRunner, Runner, TaskCall
from shardmr.cluster.session import Session, TaskFunction
from shardmr.cluster.workers import Requirements, threads_of
from shardmr.common.threads import LINGER_SECONDS, Concurrency, bounded_map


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
    assert isinstance(runner, DaskRunner)
    runner.prepare(Requirements(gpus), check)
    session = Session(runner.client, fn, shared, title, bool(runner.own_workers))
    concurrency, resources = Concurrency(1, 1), {"GPU": gpus} if gpus else None

    def admitted() -> Iterator[TaskCall]:
        counted_at = -1.0
        with closing(calls):
            for call in calls:
                if time.monotonic() - counted_at > 1:
                    threads, counted_at = (
                        runner.own_workers or sum(threads_of(runner.client).values()),
                        time.monotonic(),
                    )
                    concurrency.threads, concurrency.ahead = limits_for(max(threads, 1))
                yield call

    def run(call: TaskCall) -> tuple[TaskCall, Any]:
        return call, session.call(call.name, call.argument, check, priority=call.priority, resources=resources)

    with closing(session):
        session.keep_warm()
        yield from bounded_map(run, admitted(), concurrency, check=check, linger=LINGER_SECONDS)
