"""Pickles the user's code for other processes, which may be unable to import it."""

import functools
import io
import marshal
import os
import pickle
import sys
import threading
import types
from typing import Any, Generic, TypeVar

import cloudpickle

from shardmr.common.errors import ShardmrError, UsageError
from shardmr.common.settings import VERSION, limits
from shardmr.ops.fingerprint import is_installed, is_users

T = TypeVar("T")

_VERSIONS = "Python {}.{} and shardmr {}".format(*sys.version_info[:2], VERSION)
_REGISTRY = threading.RLock()  # cloudpickle's list of by-value modules is global


_own_limits: dict[str, int] = {}
_added_paths: set[str] = set()


def restore_settings() -> None:
    """Undo what opening values has done to this process's limits and import path. A worker serves other jobs later."""
    while _own_limits:
        setattr(limits, *_own_limits.popitem())
    if _added_paths:
        sys.path[:] = [entry for entry in sys.path if entry not in _added_paths]
        _added_paths.clear()


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's own modules by value, as cloudpickle does with `__main__`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.registered: list[types.ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name from tracebacks
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            module = sys.modules.get(name)
            if module and is_users(name) and module.__name__ == name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
        return super().reducer_override(value)


def pickle_by_value(value: Any) -> bytes:
    """Pickle anything, the user's modules by value. If one of those holds a lock, say, it is imported instead."""
    pickler = _ByValue(buffer := io.BytesIO(), protocol=5)
    with _REGISTRY:
        try:
            pickler.dump(value)
            return buffer.getvalue()
        except Exception:
            pass
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
        try:
            return cloudpickle.dumps(value, protocol=5)
        except Exception as error:
            raise UsageError(
                f"The function or its data cannot be sent to another process: {error}. Create such objects inside the "
                'function, or in a class given to map. Or stay in this process, with client="inline" or workers=0.'
            ) from error


@functools.lru_cache(maxsize=4)
def _own_path(cwd: str, *path: str) -> list[str]:
    return [os.path.abspath(entry) for entry in path if not is_installed(entry)]


class Pickled(Generic[T]):
    """A value that crosses processes as opaque bytes, with the sender's limits and import path.

    Dask ends a worker that fails to unpickle a task. This one is opened inside the task, where that is only an error.
    """

    def __init__(self, value: T) -> None:
        self.token = os.urandom(16).hex()
        self._value: list[T] = [value]
        self._data: bytes | None = None
        self._limits = {name: getattr(limits, name) for name in limits.__slots__}
        self._versions = _VERSIONS
        self._path = _own_path(os.getcwd(), *sys.path)

    def __getstate__(self) -> dict[str, Any]:
        self.seal()
        return {**vars(self), "_value": []}

    def seal(self) -> int:
        """Pickle the value now, and return its size."""
        if self._data is None:
            self._data = pickle_by_value(self._value[0])
        return len(self._data)

    def adopt_settings(self) -> None:
        if self._versions != _VERSIONS:
            raise ShardmrError(
                f"A worker has {_VERSIONS}, and the job came from {self._versions}. Use the same on both."
            )
        for name, value in self._limits.items():
            if getattr(limits, name) != value:
                _own_limits.setdefault(name, getattr(limits, name))
                setattr(limits, name, value)
        added = [entry for entry in self._path if entry not in sys.path and os.path.isdir(entry)]
        _added_paths.update(added)
        sys.path += added

    def open(self) -> T:
        if not self._value:
            self.adopt_settings()
            try:
                self._value = [pickle.loads(self._data or b"")]
            except Exception as error:
                raise ShardmrError(
                    f"A worker cannot load the function: {type(error).__name__}: {error}. Install the same Python and "
                    "the same packages on the workers as here."
                ) from error
        return self._value[0]
