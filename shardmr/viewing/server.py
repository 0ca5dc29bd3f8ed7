"""The web server behind `shardmr browse`. No address names a file."""

import json
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from shardmr.common.access import PageGuard
from shardmr.viewing.browser import Browser, Reply

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; "
    "script-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MOST_POSTED_BYTES = 2**20


class Server(ThreadingHTTPServer):
    """Listens on loopback, and asks for the token in its `url`."""

    def __init__(self, browser: Browser, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.browser, self.guard = browser, PageGuard()
        self.url = f"http://127.0.0.1:{self.server_address[1]}/?token={self.guard.token}"


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        if self._is_admitted():
            path, _, query = self.path.partition("?")
            self._send(
                self.server.browser.answer(path, {name: text for name, text in parse_qsl(query) if name != "token"})
            )

    def do_POST(self) -> None:
        """The page's script says which keys were ticked, as an object of truth values."""
        if not self._is_admitted():
            return
        length = self.headers.get("Content-Length", "")
        with suppress(ValueError, RecursionError):
            fits = self.path == "/tick" and 0 <= int(length) <= _MOST_POSTED_BYTES
            if fits and isinstance(ticks := json.loads(self.rfile.read(int(length))), dict):
                return self._send(self.server.browser.tick(ticks))
        self.send_error(HTTPStatus.BAD_REQUEST)

    def _is_admitted(self) -> bool:
        refusal, self._cookie = self.server.guard.admit(
            self.path, {name.title(): text for name, text in self.headers.items()}
        )
        if refusal:
            self.send_error(HTTPStatus.FORBIDDEN, explain=refusal.rstrip("."))
        return not refusal

    def _send(self, reply: Reply) -> None:
        headers = {
            **_HEADERS,
            "Content-Type": f"text/{reply.kind}; charset=utf-8",
            "Content-Length": str(len(reply.body)),
        }
        headers |= {"Set-Cookie": self._cookie} if self._cookie else {}
        headers |= {"Content-Disposition": f'attachment; filename="{reply.file}"'} if reply.file else {}
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
