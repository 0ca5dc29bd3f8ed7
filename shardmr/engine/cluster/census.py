"""Ask a Dask scheduler about its workers, and notice when it is gone."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardmr.errors import JobError

_LOST = "The connection to the Dask scheduler is lost. Check that it runs, and run again; a job resumes."


def check_connection(client: Any) -> None:
    if client.status != "running":
        raise JobError(_LOST) from None


@contextmanager
def asking(client: Any) -> Iterator[None]:
    """Around a request to the scheduler. Dask has many errors for its being gone, and they become one."""
    check_connection(client)
    try:
        yield
    except OSError:
        raise JobError(_LOST) from None
    except (Exception, asyncio.CancelledError):
        check_connection(client)
        raise


def threads_of(client: Any) -> dict[str, int]:
    """Each worker's threads. On a large cluster this is a much smaller answer than a census."""
    with asking(client):
        return client.nthreads()


def census(client: Any) -> dict[str, tuple[int, float]]:
    """Each worker's threads and GPUs."""
    return {address: (info["nthreads"], info["resources"].get("GPU", 0)) for address, info in _workers(client).items()}


def is_paused(client: Any) -> bool:
    """Whether there are workers, and Dask has paused them all for their memory."""
    return {info["status"] for info in _workers(client).values()} == {"paused"}


def _workers(client: Any) -> dict[str, Any]:
    with asking(client):
        return client.sync(client.scheduler.identity, n_workers=-1)["workers"]
