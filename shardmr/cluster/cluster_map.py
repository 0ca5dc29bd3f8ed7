"""A bounded, ordered map whose calls are Dask tasks. Windowed loops and loaders stream their work through it."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from shardmr.cluster.models.copies import serving_models
from shardmr.cluster.runners import DaskRunner, Runner, TaskCall
from shardmr.cluster.session import Session, TaskFunction
from shardmr.cluster.workers import Requirements, threads_of
from shardmr.common.threads import LINGER_SECONDS, Concurrency, bounded_map


@contextmanager
def calls_on(
    runner: Runner, fn: TaskFunction, shared: Any, title: str, check: Callable[[], None]
) -> Iterator[tuple[Callable[[TaskCall], Any], Callable[[], int]]]:
    """A function that runs one task to its end, and one that counts the cluster's threads. Any thread may use them."""
    assert isinstance(runner, DaskRunner)
    runner.prepare(requirements := Requirements(getattr(shared, "models", ())), check)
    session = Session(runner.client, fn, shared, title, bool(runner.own_workers))

    def threads() -> int:
        if runner.own_workers:
            return runner.own_workers
        found = threads_of(runner.client)
        return max(sum(found.get(address, 0) for address in session.workers or found), 1)

    with closing(session), serving_models(session, requirements, check):
        session.keep_warm()
        yield (
            lambda call: session.call(call.name, call.argument, check, priority=call.priority),
            # A task that waits for a model has given its thread to the next.
            lambda: threads() * (2 if requirements.models else 1) + session.more_ahead,
        )


def cluster_map(
    runner: Runner,
    fn: TaskFunction,
    shared: Any,
    title: str,
    calls: Generator[TaskCall, None, None],
    limits_for: Callable[[int], tuple[int, int]],
    check: Callable[[], None],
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

    with calls_on(runner, fn, shared, title, check) as (run, threads):
        yield from bounded_map(
            lambda call: (call, run(call)), admitted(), concurrency, check=check, linger=LINGER_SECONDS
        )
