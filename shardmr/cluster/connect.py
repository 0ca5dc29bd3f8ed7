"""Turns what `client=`, `--scheduler` or `SHARDMR_CLUSTER` names into a Dask client."""

import importlib.util
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shardmr.cluster.config_file import cluster_in, is_cluster_file, would_start
from shardmr.cluster.local import LocalCluster
from shardmr.cluster.security import security_for
from shardmr.cluster.workers import WAIT_SECONDS, local_gpus
from shardmr.common.errors import JobError, UsageError, needs_extra
from shardmr.common.threads import Concurrency, bounded_map

CLUSTER_VARIABLE = "SHARDMR_CLUSTER"
_UCX_SCHEMES = ("ucx", "ucxx")
_SMALL_BYTES = 32 * 2**20


def default_client() -> Any:
    """The current Dask client, or what the environment names. None stands for a local cluster."""
    if "distributed" in sys.modules:  # otherwise there cannot be one, and the import is slow
        from distributed import Client

        with suppress(ValueError):
            if (client := Client.current()).status == "running":
                return client
    return os.environ.get(CLUSTER_VARIABLE) or os.environ.get("DASK_SCHEDULER_ADDRESS") or None


def is_local(client: Any) -> bool:
    return client is None or (isinstance(client, str) and client == "local")


def inline_if_small(client: Any, nbytes: float) -> Any:
    """The client, or "inline" for a local cluster that would take longer to start than ops take on so many bytes."""
    return "inline" if is_local(client) and nbytes < _SMALL_BYTES else client


@contextmanager
def dask_client(
    client: Any, workers: int = 1, gpus: int = 0, timeout: float | None = None
) -> Iterator[tuple[Any, int]]:
    """A Dask client, and if the cluster was started for it alone, with `workers` and `gpus`, its number of threads."""
    with ExitStack() as stack:
        local = None
        if is_local(client):
            local = LocalCluster(workers, gpus and local_gpus(gpus))
            stack.callback(local.close)
        elif is_cluster_file(client):
            client = cluster_in(os.path.abspath(client))
        if not local and _is_scheduler_file(client):
            client = _address_in(os.fspath(client), WAIT_SECONDS if timeout is None else timeout)
        from distributed import Client

        if not isinstance(client, Client):
            if not (local or isinstance(client, str) or hasattr(client, "scheduler_address")):
                raise UsageError(
                    f'client={client!r} must be a Dask client, a cluster, an address, a file, "local" or "inline".'
                )
            try:
                if local:
                    client = local.client()
                elif isinstance(client, str):
                    client = Client(client, security=_probe_scheduler(client), set_as_default=False)
                else:
                    client = Client(client, set_as_default=False)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise JobError(
                    f"Cannot reach the Dask scheduler at {client}: {error}. Check the address, which looks like "
                    "tcp://head:8786 and is not the dashboard's. A private cluster's starts with tls://, and needs its key "
                    "or Dask's distributed.comm.tls settings."
                ) from None
            stack.callback(client.close)
        yield client, local.workers if local else 0


def _is_scheduler_file(client: Any) -> bool:
    return isinstance(client, os.PathLike) or (
        isinstance(client, str) and (":" not in client or os.path.exists(client))
    )


def _probe_scheduler(address: str) -> Any:
    """The `Security` with which a scheduler answers at this address.

    Dask's client waits for ever on a port that speaks something else, and for a minute after a malformed address.
    """
    import asyncio

    import dask.config
    from dask.utils import parse_timedelta
    from distributed.comm import connect, normalize_address, parse_host_port

    scheme, _, place = normalize_address(address).partition("://")
    if scheme in ("http", "https"):
        raise ValueError("that is a web page")
    if scheme in _UCX_SCHEMES and not importlib.util.find_spec("distributed_ucxx"):
        raise needs_extra("ucx", f"The address {address}")
    if scheme not in ("tcp", "tls", *_UCX_SCHEMES):
        return None
    parse_host_port(place)
    security = security_for(f"{scheme}://{place}")
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))

    async def shake_hands() -> None:
        connecting = connect(address, seconds, **security.get_connection_args("client"))
        try:
            await (await asyncio.wait_for(connecting, seconds + 1)).close()
        except asyncio.TimeoutError:
            raise OSError("what listens there does not answer as a scheduler does") from None

    # On a thread, since a notebook's has a loop already.
    list(bounded_map(asyncio.run, [shake_hands()], Concurrency(1, 1)))
    return security


def _address_in(path: str, timeout: float) -> str:
    """A scheduler that was started a moment ago has yet to write its file."""
    started, has_said = time.monotonic(), False
    while True:
        try:
            with open(path, "rb") as file:
                return json.load(file)["address"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            may_come = path.endswith(".json") and not isinstance(error, KeyError | TypeError)
            if not may_come or time.monotonic() - started > timeout:
                raise JobError(
                    f"{path} is no scheduler file ({error}). Give an address such as tcp://head:8786, the file of `dask "
                    "scheduler --scheduler-file`, or a cluster file that ends in .yaml."
                ) from None
        if not has_said and (has_said := time.monotonic() - started > 1):
            print(f"shardmr: waiting up to {timeout:g} s for the scheduler file {path}", file=sys.stderr)
        time.sleep(0.1)


def is_inline(client: Any) -> bool:
    return isinstance(client, str) and client == "inline"


def is_running_apart(client: Any) -> bool:
    """Whether this names a cluster that is there already, and not one that would have to be started."""
    return not (is_local(client) or is_inline(client) or would_start(client))
