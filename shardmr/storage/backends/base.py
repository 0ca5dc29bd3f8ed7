"""What every kind of store offers, and how its failures are worded and retried."""

import errno
import random
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from shardmr.errors import MissingError, RefusedError, StorageError, TransientError
from shardmr.settings import limits

T = TypeVar("T")

CHUNK = 256 * 1024
_URL = re.compile(r"(?P<scheme>\b[a-z][a-z0-9+]*://)(?:[^/\s?#]*@)?(?P<rest>[^\s?'\"]*)(?P<query>\?[^\s'\"]*)?")
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE}
FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class Stat(NamedTuple):
    size: int | None = None
    version: str | None = None
    """Changes whenever the content does: a modification time or an ETag."""
    is_folder: bool = False
    ranges: bool = True
    """Whether a part of the file can be fetched without what precedes it."""


class Upload(Protocol):
    """A file on its way to its final name. Until `publish`, nothing is under that name."""

    def write(self, data: bytes) -> object: ...

    def publish(self) -> str | None:
        """Make the file appear, whole. Returns its version, if that is known to be this upload's."""

    def discard(self) -> None: ...


class Store:
    """One kind of storage. Methods raise their library's own errors; `Location` words and retries them."""

    can_list = True

    def stat(self, url: str) -> Stat:
        raise NotImplementedError

    def chunks(self, url: str, start: int, end: int | None) -> Iterator[bytes]:
        raise NotImplementedError

    def entries(self, url: str) -> dict[str, Stat]:
        raise NotImplementedError

    def glob(self, pattern: str) -> list[str]:
        raise NotImplementedError

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        """Start a file. A store that needs a temporary name puts it in `scratch`, or beside the file."""
        raise NotImplementedError

    def put(self, url: str, data: bytes) -> bool:
        """Publish a small file in one request, if this store can."""
        return False

    def remove(self, url: str) -> None:
        raise NotImplementedError

    def abort_uploads(self, folder: str, names: Collection[str], likely: Collection[str]) -> None:
        """Drop unfinished uploads to `names`, on stores where these are not files. `likely` are the first to try."""


def temporary_name(name: str) -> str:
    return f".{name}.{random.SystemRandom().getrandbits(48):012x}.tmp"


def final_name(temporary: str) -> str:
    return temporary[1:].rsplit(".", 2)[0]


def scrub(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Text without passwords and signed queries in its URLs, and without the secrets among `options`."""

    def bare(url: re.Match[str]) -> str:
        signed = url["scheme"].startswith(("http", "webdav", "dav")) or "=" in (url["query"] or "")
        return url["scheme"] + url["rest"] + ("" if signed else url["query"] or "")

    for secret in _secrets(options or {}, False):
        text = text.replace(secret, "***")
    return _URL.sub(bare, text)


def _secrets(value: Any, hidden: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, hidden or bool(re.search("key|secret|token|pass|auth|header|cookie", str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, hidden)
    elif hidden and isinstance(value, str) and len(value) > 5:
        yield value


class StatusError(Exception):
    """An HTTP status other than success."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


def explain(error: BaseException, verb: str, label: str, options: Mapping[str, Any]) -> StorageError:
    """Our error for a library's. Raise it `from None`: the library's may show a signed URL."""
    status = _status(error)
    code = getattr(error, "errno", None)
    detail = scrub(getattr(error, "strerror", None) or str(error) or type(error).__name__, options)
    shown = f" (HTTP {status})" if status else ""
    if status in (404, 410) or (not status and isinstance(error, FileNotFoundError | NotADirectoryError)):
        return MissingError(
            f"Cannot {verb} {label}: not found{shown}. Check that the name is right and that it exists."
        )
    if status in (401, 403) or isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return RefusedError(
            f"Cannot {verb} {label}: access is forbidden{shown or f' ({detail})'}. "
            "Check the permissions, and the credentials in storage_options or the environment."
        )
    if code in FULL_ERRNOS or status == 507 or "StorageFull" in repr(error.__cause__):
        return StorageError(f"Cannot {verb} {label}: no space is left ({detail}). Free some, and run again to resume.")
    if status in (408, 429) or status >= 500:
        return TransientError(f"Cannot {verb} {label}: the server is unavailable{shown}")
    if not status and (code in _PASSING_ERRNOS or _is_network(error)):
        return TransientError(f"Cannot {verb} {label}: {detail}")
    return (RefusedError if status else StorageError)(f"Cannot {verb} {label}: {detail}.")


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int:
    for cause in _causes(error):
        if "Payload" in type(cause).__name__:  # aiohttp gives a body that was cut short the code 400
            break
        response = getattr(cause, "response", None)
        from_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        for value in (from_boto, *(getattr(cause, name, None) for name in ("status", "status_code", "code"))):
            if isinstance(value, int) and 400 <= value < 600:
                return value
    return 0


def _is_network(error: BaseException) -> bool:
    # By name, because each client library has classes of its own and none need be installed.
    names = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    return "Certificate" not in names and bool(
        re.search("Connect|Timeout|Payload|Incomplete|Streaming|Transport|HTTPClientError|Disconnected|gaierror", names)
    )


def back_off(error: TransientError, failures: int) -> None:
    """Wait before another try, or raise if there have been enough."""
    if failures > limits.io_retries:
        raise StorageError(f"{error}, in {failures} tries. Run again when it is back; a job resumes.") from None
    time.sleep(min(0.1 * 2 ** (failures - 1), 30) * random.SystemRandom().uniform(0.75, 1))


def retrying(call: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return call()
        except TransientError as error:
            failures += 1
            back_off(error, failures)
