"""Try again after a failure that may pass, with longer and longer pauses."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from shardmr.errors import StorageError, TransientError
from shardmr.settings import limits

T = TypeVar("T")

_LONGEST_WAIT = 600


def pause_after(failures: int, first: float = 0.1) -> None:
    """Sleep for about `first` seconds after one failure, and twice as long after each further one, up to 30."""
    if failures:
        time.sleep(min(first * 2 ** min(failures - 1, 20), 30) * random.SystemRandom().uniform(0.75, 1))


def back_off(error: TransientError, failures: int) -> None:
    """Wait before another try, or raise if there have been enough."""
    if failures > limits.io_retries:
        raise StorageError(f"{error}, in {failures} tries. Run again when it is back; a job resumes.") from None
    if error.retry_after > _LONGEST_WAIT:
        raise StorageError(
            f"{error}, and asks to wait {error.retry_after:,.0f} s. Run again then; a job resumes."
        ) from None
    if error.retry_after:
        logging.getLogger("shardmr").warning("%s. Waiting %.0f s, as it asks.", error, error.retry_after)
        time.sleep(error.retry_after)
    pause_after(failures)


def retrying(call: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return call()
        except TransientError as error:
            failures += 1
            back_off(error, failures)
