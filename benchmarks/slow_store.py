"""A web server on loopback that waits 50 ms before every answer."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LATENCY = 0.05


@contextmanager
def serving(folder: Path):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def log_message(self, *_):
            pass

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self):
            time.sleep(LATENCY)
            path = folder / Path(self.path).name
            if not path.is_file():
                return self.send_error(404)
            size = path.stat().st_size
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            start, end = int(first), min(int(last or size) + 1, size)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.send_header("Content-Length", end - start)
            self.end_headers()
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, end - start)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
