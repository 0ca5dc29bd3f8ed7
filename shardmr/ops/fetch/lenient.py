"""Lets aiohttp take the replies that urllib and browsers take.

Its parser refuses a whole reply for a repeated length, a space in a header's name, or bytes after the end. So it is
shown a clean head with only the headers that matter, and no more of the body than was announced.
"""

import asyncio
import functools
import re
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

LONGEST_LINE = 2**17
_LONGEST_HEAD = 2**20
_HEAD = re.compile(rb"\s*HTTP/(\S+)[ \t]+(\d{3})[^\n]*\n(.*?)(?<=\n)\r?\n", re.DOTALL)
_HEADER = re.compile(rb"^([\w-]+)[ \t]*:(.*(?:\n[ \t].*)*)", re.MULTILINE)
_CONTROL = re.compile(rb"[\0-\x1f\x7f]+")
_KEPT = (b"location", b"retry-after", b"x-robots-tag", b"content-encoding", b"content-range", b"connection")
_LAST_CHUNK = b"\n0\r\n"


class _Handler(ResponseHandler):
    _head: bytes | None = None
    """What has come of the head, while one is due."""
    _left: int | None = None
    _ending: bytes | None = None
    """The last bytes of a body in chunks."""

    def set_response_params(self, **options: Any) -> None:
        self._head, self._left, self._ending = b"", None, None
        super().set_response_params(**options)

    def data_received(self, data: bytes) -> None:
        while self._head is not None and data:
            self._head += data
            if found := _HEAD.match(self._head):
                data, self._head = self._head[found.end() :], b"" if found[2].startswith(b"1") else None
                if self._head is None:
                    super().data_received(self._cleaned(*found.groups()))
            elif len(self._head) > _LONGEST_HEAD:
                data, self._head = self._head, None  # for aiohttp to refuse
            else:
                return
        if self._left is not None:
            if len(data) > self._left:
                self.force_close()
            data, self._left = data[: self._left], max(self._left - len(data), 0)
        if self._ending is not None:
            self._ending = (self._ending + data[-len(_LAST_CHUNK) :])[-len(_LAST_CHUNK) :]
        super().data_received(data)

    def connection_lost(self, error: BaseException | None) -> None:
        if isinstance(error, ConnectionError) and self._payload and self._left is None and self._ending is None:
            # Only a proper close ends a body that has no length. aiohttp takes a reset for one too.
            self._payload.set_exception(aiohttp.ClientPayloadError(f"The connection broke: {error}"))
        if self._ending == _LAST_CHUNK:
            super().data_received(b"\r\n")
        super().connection_lost(error)

    def _cleaned(self, version: bytes, status: bytes, lines: bytes) -> bytes:
        headers = [(name.lower(), _CONTROL.sub(b" ", value).strip()) for name, value in _HEADER.findall(lines)]
        kept = [b"%s: %s" % pair for pair in headers if pair[0] in _KEPT]
        lengths = {own.strip() for name, value in headers if name == b"content-length" for own in value.split(b",")}
        if any(name == b"transfer-encoding" and b"chunked" in value.lower() for name, value in headers):
            kept, self._ending = [*kept, b"transfer-encoding: chunked"], b""
        elif sizes := [int(own) for own in lengths if own.isdigit() and len(own) < 19]:
            self._left = max(sizes)  # of several, a smaller one could pass a part off as the whole
            kept.append(b"content-length: %d" % self._left)
        start = b"HTTP/%s %s OK" % (b"1.0" if version == b"1.0" else b"1.1", status)
        return b"\r\n".join([start, *dict.fromkeys(kept), b"", b""])


class Connector(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._factory: Any = functools.partial(_Handler, loop=asyncio.get_running_loop())
