"""A cluster file: YAML that names a running cluster, or says how to start one."""

import atexit
import importlib
import os
import signal
import threading
from typing import Any

from shardmr.cluster import dask_internals, security
from shardmr.cluster.batch_jobs import Keeper
from shardmr.common.errors import JobError, UsageError, needs_extra

_KEYS = {
    "class": str, "options": dict, "scale": int | dict, "adapt": dict, "private": bool, "address": str, "dask": dict,
}  # fmt: skip
_WANTED = {str: "text", bool: "true or false", dict: "a mapping", int | dict: "a number or a mapping"}
_EXTRAS = {"dask_jobqueue": "slurm", "dask_kubernetes": "kubernetes"}
_started: dict[str, Any] = {}
_starting = threading.Lock()


def is_cluster_file(client: Any) -> bool:
    return isinstance(client, str | os.PathLike) and os.fspath(client).lower().endswith((".yaml", ".yml"))


def would_start(client: Any) -> bool:
    """Whether this is a cluster file whose cluster would live in this process, and is not yet running."""
    path = os.path.abspath(client) if is_cluster_file(client) else None
    return path is not None and path not in _started and not _spec_in(path).get("address")


def load_early(client: Any) -> None:
    """Check a cluster file and import its class, before other threads take over: dask-jobqueue needs the main one."""
    if would_start(client):
        _class_in(path := os.path.abspath(client), _spec_in(path))


def cluster_in(path: str) -> Any:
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
    spec = {key: value for key, value in spec.items() if value is not None} if isinstance(spec, dict) else {}
    for key, value in spec.items():
        if key not in _KEYS:
            raise UsageError(
                f"{path} has the key {key}. It takes class or address, options, scale, adapt, private and dask."
            )
        if not isinstance(value, _KEYS[key]):
            raise UsageError(f"In {path}, {key} must be {_WANTED[_KEYS[key]]}, and is {value!r}.")
    if bool(spec.get("class")) == bool(spec.get("address")):
        raise UsageError(f"{path} must have a value for either class or address.")
    if spec.get("private") and spec.get("address"):
        raise UsageError(f"In {path}, private is for a cluster that the file starts. For a running one, give tls://.")
    if spec.get("private") and str(spec.get("options", {}).get("protocol")).startswith("ucx"):
        raise UsageError(
            f"The cluster of {path} cannot be private, since UCX has no TLS. Leave out private or protocol."
        )
    return spec


def _start(path: str, spec: dict[str, Any]) -> Any:
    import dask.config

    dask.config.update(dask.config.config, spec.get("dask", {}))
    if spec.get("address"):
        return spec["address"]
    kind = _class_in(path, spec)
    options, settings = spec.get("options", {}), {}
    if spec.get("private"):
        key = security.lasting_key()
        options, settings = {**options, "security": security.security_of(key)}, security.dask_settings(key)
    try:
        with dask.config.set(settings):
            cluster = kind(**options)
        atexit.register(lambda kept: cluster.close(), dask_internals.ucx_listeners(cluster))
        Keeper.of(cluster)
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
