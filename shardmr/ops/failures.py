"""A failed sample, in a form that crosses processes and can be stored."""

import errno
import pickle
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from shardmr.common.errors import BlockedError, SampleError, ShardmrError, StorageError, Terminated, printable
from shardmr.formats.names import KEYS
from shardmr.storage.backends.errors import FULL_ERRNOS, scrub, storage_error

_IO_ERRNOS = {*FULL_ERRNOS, errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE}


class RemoteTraceback(Exception):
    """Shows the traceback of an exception that was raised in another process."""

    def __str__(self) -> str:
        return f"\n{self.args[0]}"


@dataclass(frozen=True)
class Caught:
    """An exception with its traceback. One that cannot be pickled still has its text."""

    summary: str
    traceback: str
    error: BaseException | bytes | None
    cause: str = ""
    """A few words that many failures share."""

    @classmethod
    def of(cls, error: BaseException) -> "Caught":
        if isinstance(error, Raised):
            return error.caught
        summary = str(error) if isinstance(error, ShardmrError) else f"{type(error).__name__}: {error}"
        root, cause = error, getattr(error, "_cause", None)
        while root.__cause__:
            root = root.__cause__
            cause = getattr(root, "_cause", None) or cause
        cause = cause if isinstance(error, ShardmrError) else None
        text = root.args[0] if isinstance(root, RemoteTraceback) else "".join(traceback.format_exception(error))
        return cls(
            printable(scrub(summary), "\n\t"), printable(scrub(text), "\n\t"), error, cause or type(error).__name__
        )

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle

        packed = self.error if isinstance(self.error, bytes) else None
        if isinstance(self.error, BaseException):
            chain: list[BaseException] = [self.error]
            while isinstance(chain[-1], ShardmrError) and chain[-1].__cause__:
                if isinstance(chain[-1].__cause__, RemoteTraceback):
                    break
                chain.append(chain[-1].__cause__)
            # Pickling drops causes, so each one down to the user's own exception travels by itself.
            packed = pickle.dumps([_try(cloudpickle.dumps, error) for error in chain])
        return {**vars(self), "error": packed}

    def exception(self) -> BaseException:
        if isinstance(self.error, BaseException):
            return self.error
        cause: BaseException = RemoteTraceback(self.traceback)
        for data in reversed(pickle.loads(self.error) if self.error else []):
            if isinstance(error := _try(pickle.loads, data), BaseException):
                error.__cause__, cause = cause, error
        return cause

    def release_frames(self) -> None:
        """A traceback holds a whole chunk of samples, in a cycle that the collector is slow to find. Its text stays."""
        pending = [self.error]
        for error in pending:  # which grows on the way
            if isinstance(error, BaseException):
                error.__traceback__ = None
                pending += [
                    own for own in (error.__cause__, error.__context__) if not any(own is seen for seen in pending)
                ]

    def reraise(self, what: str) -> NoReturn:
        """Raise the exception itself if it is ours, and otherwise ours about `what`, caused by it."""
        error = self.exception()
        if isinstance(error, ShardmrError):
            raise error from error.__cause__
        raise ShardmrError(f"{what} failed: {self.summary}") from error


class Raised(Exception):
    """A function raised in another process. `caught` is its exception."""

    def __init__(self, caught: Caught) -> None:
        super().__init__(caught.summary)
        self.caught = caught


def _try(call: Any, value: Any) -> Any:
    with suppress(Exception):
        return call(value)
    return None


@dataclass(frozen=True)
class Failure:
    position: int | None
    """The sample's place in its shard. None for one that a batch function made."""
    key: str
    url: str
    op: str
    caught: Caught
    made: Any = None
    """That sample, if it has no place."""
    holds: tuple[str, ...] = ()
    """The keys of its samples, if it is a packed row."""

    @classmethod
    def of(cls, position: int | None, sample: Any, op: str, error: BaseException) -> "Failure":
        """The failure of a sample. Trouble with storage is not the sample's fault, and is raised."""
        if isinstance(error, BlockedError | StorageError | Terminated):
            raise error
        known = sample if isinstance(sample, Mapping) else {}
        key, url = str(known.get("__key__", position)), str(known.get("__url__", ""))
        if isinstance(error, OSError) and error.errno in _IO_ERRNOS:
            raise storage_error(error, f"run {op} on", f'sample "{key}"', {}) from error
        holds = tuple(map(str, known[KEYS])) if isinstance(known.get(KEYS), list) and known[KEYS] != [key] else ()
        return cls(position, key, url, op, Caught.of(error), sample if position is None else None, holds)

    def of_sample(self, sample: Any) -> "Failure":
        """Named for the sample that the value which failed was made from."""
        if self.position is None or not isinstance(sample, Mapping) or "__key__" not in sample:
            return self
        return replace(self, key=str(sample["__key__"]), url=str(sample.get("__url__", "")))

    def __str__(self) -> str:
        sample = printable(f'"{self.key}"{f" of {self.url}" if self.url else ""}')
        sample += printable(f", a row of {', '.join(self.holds):.300}") * bool(self.holds)
        return f"{self.op} failed on sample {sample}: {self.caught.summary}"

    def error(self, advice: str = "Fix the op, or filter the sample out before it.") -> SampleError:
        error = SampleError(f"{self}\n{advice}")
        error.__cause__ = self.caught.exception()
        return error
