"""The options of a job, checked once and carried as one record."""

import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar

from shardmr.common.arguments import checked_count, checked_quality
from shardmr.common.errors import UsageError
from shardmr.sources.base import Part
from shardmr.sources.evidence import needs_evidence

Existing = Literal["check", "keep", "overwrite"]

F = TypeVar("F", bound=Callable[..., Any])


class JobOptions(TypedDict, total=False):
    """The fields of `Options` as keywords, for type checkers."""

    client: Any
    pool: int | None
    ordered: bool
    max_failures: int
    max_failure_rate: float | None
    existing: Existing
    version: object
    quality: int
    timeout: float | None
    progress: bool | None
    retry_failed: bool
    dry_run: bool
    scratch: Any
    worker_timeout: float | None
    storage_options: Mapping[str, Any] | None
    columns: Mapping[str, Any] | None


@dataclass(frozen=True)
class Options:
    """See `Dataset.write`."""

    client: Any = None
    pool: int | None = None
    ordered: bool = True
    max_failures: int = 0
    max_failure_rate: float | None = None
    existing: Existing = "check"
    version: object = None
    quality: int = 90
    timeout: float | None = None
    progress: bool | None = None
    retry_failed: bool = False
    dry_run: bool = False
    scratch: Any = None
    worker_timeout: float | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    columns: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.client is None and os.environ.get("SHARDMR_CLUSTER") == "inline":
            object.__setattr__(self, "client", "inline")
        checked_quality(self.quality)
        checked_count("max_failures", self.max_failures, 0)
        if self.pool is not None:
            checked_count("pool", self.pool, 0)
        if not isinstance(self.columns or {}, Mapping):
            raise UsageError(f'columns={self.columns!r} must be a dict, such as {{"score": "json.score"}}.')
        if self.existing not in ("check", "keep", "overwrite"):
            raise UsageError(f'existing={self.existing!r} must be "check", "keep" or "overwrite".')
        if self.max_failure_rate is not None and not (
            isinstance(self.max_failure_rate, int | float) and 0 <= self.max_failure_rate <= 1
        ):
            raise UsageError(f"max_failure_rate={self.max_failure_rate!r} must be a share from 0 to 1, such as 0.01.")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise UsageError(f"timeout={self.timeout!r} must be a positive number of seconds, or None.")

    def rechecks(self, part: Part) -> bool:
        """Whether a rerun looks at the part's evidence. A generator is code, so a `version` vouches for it."""
        is_vouched = self.version is not None and part.unsliced()[0].program == "function"
        return needs_evidence(part) and self.existing != "keep" and not is_vouched

    @property
    def failure_cap(self) -> float:
        """How many samples may fail, whatever their share. A rate alone sets no such number."""
        return math.inf if self.max_failure_rate and not self.max_failures else self.max_failures


def lists_job_options(fn: F) -> F:
    """Make `help` show each option in place of a function's `**options`."""
    own, options = inspect.signature(fn), inspect.signature(Options).parameters.values()
    listed = [*[*own.parameters.values()][:-1], *(each.replace(kind=each.KEYWORD_ONLY) for each in options)]
    vars(fn)["__signature__"] = own.replace(parameters=listed)
    return fn


current_options: ContextVar[Options | None] = ContextVar("shardmr_options", default=None)


@contextmanager
def planning_with(options: Options) -> Iterator[None]:
    """Listing a subset's parts may have to compute its columns. Within this block, that runs where `options` say."""
    token = current_options.set(options)
    try:
        yield
    finally:
        current_options.reset(token)
