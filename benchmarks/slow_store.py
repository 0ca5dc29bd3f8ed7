"""A web server on loopback that waits 50 ms before every answer."""

import random
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LATENCY, STALL = 0.05, 10


class Server(ThreadingHTTPServer):
    """It counts the bytes `sent`, and holds back a share of the requests, `stalls`, for 10 s. copy7-a.tar is a.tar too."""

    request_queue_size, daemon_threads = 1024, True

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent, self.requests, self.stalls, self.rng = 0, 0, 0.0, random.Random(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self, has_body=True):
        server = self.server
        server.requests += 1
        time.sleep(STALL if server.rng.random() < server.stalls else LATENCY)
        path = server.folder / re.sub(r"^copy\d+-", "", Path(self.path).name)
        if not path.is_file():
            return self.send_error(404)
        size, asked = path.stat().st_size, self.headers.get("Range")
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", asked or "bytes=0-").groups()
        start, end = int(first), min(int(last or size) + 1, size)
        self.send_response(206 if asked else 200)
        self.send_header(*("Content-Range", f"bytes {start}-{end - 1}/{size}") if asked else ("Accept-Ranges", "bytes"))
        self.send_header("Content-Length", end - start)
        self.end_headers()
        if has_body:
            server.sent += end - start
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, end - start)

    def do_HEAD(self):
        self.do_GET(False)


@contextmanager
def running(folder: Path):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def serving(folder: Path):
    with running(folder) as server:
        yield server.url
