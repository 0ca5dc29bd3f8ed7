"""Keeps the other users of a machine out: of our folders, and of the pages that we serve."""

import errno
import hmac
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def private_folder(path: str) -> str:
    """Make a folder that only this user can enter. One that another user could have filled is a `PermissionError`."""
    os.makedirs(parent := os.path.dirname(path), exist_ok=True)
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        found = os.lstat(path)
        # A network file system may give our files another owner, so ask it which.
        with tempfile.TemporaryFile(dir=parent) as probe:
            is_ours = found.st_uid == os.fstat(probe.fileno()).st_uid
        if not is_ours or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(errno.EACCES, f"{path} is a link, or belongs to another user") from None
        if found.st_mode & 0o077:
            _close_to_others(path, found.st_mode)
    return path


def _close_to_others(path: str, mode: int) -> None:
    with suppress(OSError):  # some file systems have no modes
        os.chmod(path, 0o700)
    if mode & 0o022 and not os.lstat(path).st_mode & 0o022:
        for folder, _, names in os.walk(path):
            for name in names:
                os.unlink(os.path.join(folder, name))


class Admission(NamedTuple):
    refusal: str | None = None
    """Why the request gets status 403, if it does."""
    cookie: str | None = None
    """A `Set-Cookie` header for the reply, so that the page's links need no token."""


class PageGuard:
    """Admits a request that names this host and has the token: in its query, in a cookie, or as its `Authorization`."""

    def __init__(self, other_hosts: Iterable[str] = ()) -> None:
        self.token = secrets.token_hex(24)
        self._hosts = {*_LOOPBACK_NAMES, *(name.lower() for name in other_hosts)}

    def admit(self, target: str, headers: Mapping[str, str]) -> Admission:
        """`target` is the path with its query. Any port will do in the `Host` header, since a tunnel has its own."""
        host = headers.get("Host", "")
        try:
            named = urlsplit(f"//{host}")
            cookie = f"shardmr-token-{named.port}"
        except ValueError:
            return Admission("This is no Host header.")
        # A web page elsewhere could point its own name at this machine, and then read from here.
        if named.hostname not in self._hosts:
            return Admission("Open this page as 127.0.0.1 or localhost, if need be through an SSH tunnel.")
        if any(map(self._is_token, parse_qs(target.partition("?")[2]).get("token", ()))):
            return Admission(cookie=f"{cookie}={self.token}; Path=/; HttpOnly; SameSite=Lax")
        if self._is_token(headers.get("Authorization", "").rpartition(" ")[2]):
            return Admission()
        pairs = (pair.strip().partition("=") for pair in headers.get("Cookie", "").split(";"))
        # A browser also sends the cookie for a page on another port, which another user may serve.
        is_own_page = headers.get("Origin", f"//{host}").partition("//")[2] == host
        if is_own_page and any(name == cookie and self._is_token(value) for name, _, value in pairs):
            return Admission()
        return Admission("This page needs its token. Open the whole address that shardmr printed, with ?token=.")

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(errors="replace"), self.token.encode())
