"""The errors that shardmr raises. Users catch `ShardmrError`; the subclasses steer the engine."""

import importlib
import logging
import re
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: object, keep: str = "") -> str:
    """Text with escapes in place of control characters, so that a key cannot steer a terminal or forge a log's line."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
    )


class ShardmrError(Exception):
    """Base of every shardmr error. The message says what happened, where, and what to do."""

    _cause: str | None = None

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n\t")


class UsageError(ShardmrError, ValueError):
    """An argument or a combination of ops that cannot work."""


class MissingExtraError(ShardmrError):
    """An optional library is not installed."""


class ShardError(ShardmrError):
    """A shard is damaged, ambiguous or past a limit."""


class TruncatedError(ShardError):
    """A shard ends early. What came before the cut is sound."""


class DisorderError(ShardError):
    """A shard's samples cannot be put together in one pass."""


class TableError(ShardmrError):
    """A table is damaged or ambiguous."""

    _cause: str = "bad row"


class FieldError(ShardmrError):
    """A field is missing, or cannot be decoded or encoded."""

    _cause = "bad field"


class MissingValueError(FieldError):
    """A sample lacks a field, or a value within one."""


class SampleError(ShardmrError):
    """An op failed on a sample. The op's own exception is the cause."""


class StorageError(ShardmrError):
    """A store refused or failed a request."""


class MissingError(StorageError):
    """A file does not exist."""


class RefusedError(StorageError):
    """A store refused the credentials or the request."""


class ChangedError(StorageError):
    """A file is no longer the version whose reading began."""


class TransientError(StorageError):
    """A storage failure that another try may cure."""

    retry_after: float = 0
    """How many seconds the server asked us to wait."""


class ChildError(ShardmrError):
    """A child process died, was killed for its time or its memory, or cannot be sent its work."""

    _cause = "crash"


class ChildTimeoutError(ChildError):
    """A child process was killed for its time."""

    _cause = "timeout"


class JobError(ShardmrError):
    """A job cannot start, was stopped, or did not finish."""


class BlockedError(JobError):
    """An async function does not give its event loop back."""


class StaleError(JobError):
    """A job's earlier outputs were made another way."""


class LossError(StaleError):
    """A rerun would replace what it may not be able to make again."""


class UnknownLengthError(ShardmrError, TypeError):
    """The length is not known yet. It is a `TypeError` so that `list` and progress bars carry on."""


class Terminated(SystemExit):
    """The process got SIGTERM."""


def with_cause(error: ShardmrError, cause: str) -> ShardmrError:
    """The error, with the few words under which a report counts the samples that it fails."""
    error._cause = cause
    return error


def needs_extra(extra: str, purpose: str) -> ShardmrError:
    """The error for a library that is not installed."""
    return MissingExtraError(
        f'{purpose} needs the "{extra}" extra. In the shardmr checkout, run: pip install ".[{extra}]"'
    )


def changed_error(label: str) -> ChangedError:
    return ChangedError(f"{label} changed while it was being read. Run again once it is complete.")


def _escape_record(record: logging.LogRecord) -> bool:
    if (escaped := printable(message := record.getMessage())) != message:
        record.msg, record.args = escaped, ()
    return True


logging.getLogger("shardmr").addFilter(_escape_record)


def nested_error(sample: object) -> FieldError:
    which = f'Sample "{sample["__key__"]}"' if isinstance(sample, dict) and "__key__" in sample else "A sample"
    return FieldError(f"{which} is nested too deeply. Flatten it, or keep the field as bytes.")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise needs_extra(extra, purpose) from None
