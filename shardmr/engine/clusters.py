"""The one way to say where work runs: what `client=`, `--scheduler` and `SHARDMR_CLUSTER` may name."""

import atexit
import importlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shardmr.engine.local_cluster import LocalCluster
from shardmr.engine.preflight import WAIT_SECONDS, local_gpus
from shardmr.errors import JobError, UsageError, needs_extra

VARIABLE = "SHARDMR_CLUSTER"
_KEYS = ("class", "options", "scale", "adapt", "address", "dask")
_EXTRAS = {"dask_jobqueue": "slurm", "dask_kubernetes": "kubernetes"}
_started: dict[str, Any] = {}
_starting = threading.Lock()


def default_client() -> Any:
    """The current Dask client, or what the environment names. None stands for a local cluster."""
    if "distributed" in sys.modules:  # otherwise there cannot be one, and the import is slow
        from distributed import Client

        with suppress(ValueError):
            if (client := Client.current()).status == "running":
                return client
    return os.environ.get(VARIABLE) or os.environ.get("DASK_SCHEDULER_ADDRESS") or None


def is_cluster_file(client: Any) -> bool:
    return isinstance(client, str | os.PathLike) and os.fspath(client).lower().endswith((".yaml", ".yml"))


def would_start(client: Any) -> bool:
    """Whether this is a cluster file whose cluster would live in this process, and is not yet running."""
    return is_cluster_file(client) and (path := os.path.abspath(client)) not in _started and "class" in _spec_in(path)


def load_early(client: Any) -> None:
    """Check a cluster file and import its class, before other threads take over: dask-jobqueue needs the main one."""
    if would_start(client):
        _class_in(path := os.path.abspath(client), _spec_in(path))


def is_local(client: Any) -> bool:
    return client is None or (isinstance(client, str) and client == "local")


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
            client = _cluster_in(os.path.abspath(client))
        elif isinstance(client, os.PathLike) or (
            isinstance(client, str) and (":" not in client or os.path.exists(client))
        ):
            client = _address_in(os.fspath(client), WAIT_SECONDS if timeout is None else timeout)
        import dask.config
        from distributed import Client

        if (
            isinstance(client, str)
            and client.startswith("tls://")
            and not dask.config.get("distributed.comm.tls.ca-file")
        ):
            raise JobError(f"{client} needs TLS certificates. Name them in Dask's distributed.comm.tls settings.")
        if not isinstance(client, Client):
            if not (local or isinstance(client, str) or hasattr(client, "scheduler_address")):
                raise UsageError(
                    f'client={client!r} must be a Dask client, a cluster, an address, a file, "local" or "inline".'
                )
            try:
                client = Client(local.address() if local else client, set_as_default=False)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise JobError(
                    f"Cannot reach the Dask scheduler at {client}: {error}. Check the address, and for tls:// Dask's "
                    "distributed.comm.tls settings."
                ) from None
            stack.callback(client.close)
        yield client, local.workers if local else 0


def _address_in(path: str, timeout: float) -> str:
    """A scheduler that was started a moment ago has yet to write its file."""
    started, has_said = time.monotonic(), False
    while True:
        try:
            with open(path, "rb") as file:
                return json.load(file)["address"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            if (
                not path.endswith(".json")
                or time.monotonic() - started > timeout
                or isinstance(error, KeyError | TypeError)
            ):
                raise JobError(
                    f"{path} is no scheduler file ({error}). Give an address such as tcp://head:8786, the file of `dask "
                    "scheduler --scheduler-file`, or a cluster file that ends in .yaml."
                ) from None
        if not has_said and (has_said := time.monotonic() - started > 1):
            print(f"shardmr: waiting up to {timeout:g} s for the scheduler file {path}", file=sys.stderr)
        time.sleep(0.1)


def _cluster_in(path: str) -> Any:
    """The cluster lasts as long as this process, so that a script's jobs queue for their workers once."""
    with _starting:
        if path not in _started:
            _started[path] = _start(path, _spec_in(path))
        return _started[path]


def _spec_in(path: str) -> dict[str, Any]:
    import yaml

    try:
        with open(path, "rb") as file:
            spec = yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the cluster file {path}: {error}") from None
    if not isinstance(spec, dict) or spec.keys() - set(_KEYS) or ("class" in spec) == ("address" in spec):
        raise UsageError(f"{path} must have either class or address, and no keys but {', '.join(_KEYS)}.")
    return spec


def _start(path: str, spec: dict[str, Any]) -> Any:
    import dask.config

    dask.config.update(dask.config.config, spec.get("dask") or {})
    if "address" in spec:
        return spec["address"]
    kind = _class_in(path, spec)
    try:
        cluster = kind(**spec.get("options") or {})
        atexit.register(cluster.close)
        for method in {"scale", "adapt"} & spec.keys():
            size = spec[method]
            getattr(cluster, method)(**size) if isinstance(size, dict) else getattr(cluster, method)(size)
    except Exception as error:
        if isinstance(error, ImportError) and "asyncssh" in str(error):
            raise needs_extra("ssh", f"The cluster of {path}") from None
        raise JobError(f"The cluster of {path} did not start: {type(error).__name__}: {error}") from error
    return cluster


def _class_in(path: str, spec: dict[str, Any]) -> Any:
    module, _, name = str(spec["class"]).rpartition(".")
    interrupt = signal.getsignal(signal.SIGINT)
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        if isinstance(error, ImportError) and (extra := _EXTRAS.get(module.partition(".")[0])):
            raise needs_extra(extra, f"The cluster of {path}") from None
        raise UsageError(f"{path} names the class {spec['class']}, which cannot be loaded: {error}") from error
    finally:
        if signal.getsignal(signal.SIGINT) != interrupt:  # dask-jobqueue would make Ctrl-C exit with 0
            signal.signal(signal.SIGINT, interrupt)
