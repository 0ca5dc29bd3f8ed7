"""The errors that shardmr raises. Users catch `ShardmrError`; the subclasses steer the engine."""


class ShardmrError(Exception):
    """Base of every shardmr error. The message says what happened, where, and what to do."""


class UsageError(ShardmrError, ValueError):
    """An argument or a combination of ops that cannot work."""


class ShardError(ShardmrError):
    """A shard is damaged, ambiguous or past a limit."""


class TruncatedError(ShardError):
    """A shard ends early. What came before the cut is sound."""


class DisorderError(ShardError):
    """A shard's samples cannot be put together in one pass."""


class TableError(ShardmrError):
    """A table is damaged or ambiguous."""


class FieldError(ShardmrError):
    """A field is missing, or cannot be decoded or encoded."""


class SampleError(ShardmrError):
    """An op failed on a sample. The op's own exception is the cause."""


class StorageError(ShardmrError):
    """A store refused or failed a request."""


class MissingError(StorageError):
    """A file does not exist."""


class RefusedError(StorageError):
    """A store refused the credentials or the request."""


class TransientError(StorageError):
    """A storage failure that another try may cure."""

    retry_after: float = 0
    """How many seconds the server asked us to wait."""


class ChildError(ShardmrError):
    """A child process died, or was killed for its time or its memory."""


class ChildTimeoutError(ChildError):
    """A child process was killed for its time."""


class JobError(ShardmrError):
    """A job cannot start, was stopped, or did not finish."""


class StaleError(JobError):
    """A job's earlier outputs were made another way."""


class UnknownLengthError(ShardmrError, TypeError):
    """The length is not known yet. It is a `TypeError` so that `list` and progress bars carry on."""


class Terminated(SystemExit):
    """The process got SIGTERM."""


def needs_extra(extra: str, purpose: str) -> ShardmrError:
    """The error for a library that is not installed."""
    return ShardmrError(f'{purpose} needs the "{extra}" extra. In the shardmr checkout, run: pip install ".[{extra}]"')
