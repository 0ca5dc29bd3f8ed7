"""Turn a storage library's errors into ours, with no secrets in their text."""

import errno
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from shardmr.common.errors import MissingError, RefusedError, StorageError, TransientError

_URL = re.compile(r"(?P<scheme>\b[a-z][a-z0-9+]*://)(?P<user>[^/\s?#]*@)?(?P<rest>[^\s?'\"]*)(?P<query>\?[^\s'\"]*)?")


_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE}
# S3 and Azure send some passing trouble with a status that would otherwise be final. Their own clients try again.
_PASSING_CODES = {
    "RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "OperationAborted", "IncompleteBody", "BadDigest",
    "ConditionalRequestConflict", "Throttling", "ThrottlingException", "RequestLimitExceeded", "SlowDown", "Md5Mismatch",
}  # fmt: skip
FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def scrub(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Text without passwords and signed queries in its URLs, and without the secrets among `options`."""

    def bare(url: re.Match[str]) -> str:
        signed = url["scheme"].startswith(("http", "webdav", "dav")) or "=" in (url["query"] or "")
        is_container = url["scheme"] in ("abfs://", "abfss://", "az://") and ":" not in (url["user"] or ":")
        return (
            url["scheme"] + (url["user"] if is_container else "") + url["rest"] + ("" if signed else url["query"] or "")
        )

    for secret in _secrets(options or {}, False):
        text = text.replace(secret, "***")
    return _URL.sub(bare, text) if "@" in text or "?" in text else text


def _secrets(value: Any, hidden: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(
                inner,
                hidden
                or bool(re.search("key|secret|token|pass|auth|header|cookie|credential|connection_string", str(name))),
            )
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, hidden)
    elif hidden and isinstance(value, str) and len(value) > 5:
        yield value


class StatusError(Exception):
    """An HTTP status other than success."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.headers = status, headers


def storage_error(error: BaseException, verb: str, label: str, options: Mapping[str, Any]) -> StorageError:
    """Our error for a library's. Raise it `from None`: the library's may show a signed URL."""
    status = status_code(error)
    code = getattr(error, "errno", None)
    detail = scrub(getattr(error, "strerror", None) or str(error) or type(error).__name__, options)
    detail = "it redirects too many times" if type(error).__name__ == "TooManyRedirects" else detail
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
    if status in (408, 429) or status >= 500 or _store_code(error) in _PASSING_CODES:
        unavailable = TransientError(f"Cannot {verb} {label}: the server is unavailable{shown}")
        unavailable.retry_after = max(map(_seconds_asked, _causes(error)))
        return unavailable
    if not status and (code in _PASSING_ERRNOS or _is_network(error)):
        return TransientError(f"Cannot {verb} {label}: {detail}")
    return (RefusedError if status else StorageError)(f"Cannot {verb} {label}: {detail}.")


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def status_code(error: BaseException) -> int:
    for cause in _causes(error):
        if "Payload" in type(cause).__name__:  # aiohttp gives a body that was cut short the code 400
            break
        response = getattr(cause, "response", None)
        from_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        for value in (
            from_boto,
            getattr(response, "status_code", None),
            *(getattr(cause, name, None) for name in ("status", "status_code", "code")),
        ):
            if isinstance(value, int) and 400 <= value < 600:
                return value
    return 0


def _store_code(error: BaseException) -> str | None:
    """The name that a store gave the error."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        code = (
            response.get("Error", {}).get("Code") if isinstance(response, dict) else getattr(cause, "error_code", None)
        )
        if code:
            return getattr(code, "value", code)
    return None


def _seconds_asked(error: Any) -> float:
    response = getattr(error, "response", None)
    from_boto = response.get("ResponseMetadata", {}).get("HTTPHeaders") if isinstance(response, dict) else None
    return retry_after(from_boto or getattr(response, "headers", None) or getattr(error, "headers", None) or {})


def retry_after(headers: Mapping[str, str]) -> float:
    """`Retry-After` has a number of seconds, or a date. The Hugging Face Hub sends `RateLimit` in its place."""
    lower = {name.lower(): value.strip() for name, value in headers.items()}
    if (asked := lower.get("retry-after", "")).isdecimal():
        return int(asked)
    if date := parsedate_tz(asked):
        return max(mktime_tz(date) - time.time(), 0)
    spent = re.search(r"\br=0;\s*t=(\d+)", lower.get("ratelimit", ""))
    return int(spent[1]) if spent else 0


def _is_network(error: BaseException) -> bool:
    # By name, because each client library has classes of its own and none need be installed.
    names = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    return "Certificate" not in names and bool(
        re.search(
            "Connect|Timeout|Payload|Incomplete|Streaming|Transport|HTTPClientError|Disconnected|ServiceRe|ProtocolError|ReadError|gaierror",
            names,
        )
    )
