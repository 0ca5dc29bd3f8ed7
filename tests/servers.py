"""Real servers on loopback."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import psutil
from support import until

# With Dask's own intervals, an idle cluster of two workers takes a seventh of a core to watch itself.
SLOW_TIMERS = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__INTERVAL": "1s",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
}


class WebServer(ThreadingHTTPServer):
    """Serves a folder and counts what it sends. Each request for a tar takes the next of `faults`.

    A fault is a status, or ("cut", n) to drop the connection after n bytes.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests = [], []
        self.ranges = self.lengths = True
        self.sent = 0

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        path = server.folder / unquote(self.path.partition("?")[0]).lstrip("/")
        is_shard = ".shardmr" not in self.path
        asked = self.headers.get("Range")
        fault = server.faults.pop(0) if is_shard and server.faults and asked != "bytes=0-0" else None
        if is_shard:
            server.requests.append((self.path, asked))
        if isinstance(fault, int) or not path.is_file():
            return self.send_error(fault if isinstance(fault, int) else 404)
        data = path.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", asked or "") if server.ranges else None
        self.send_response(206 if span else 200)
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        if span:
            start, end = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(data)}")
            data = data[start:end]
        self.send_header(*("Content-Length", len(data)) if server.lengths else ("Connection", "close"))
        self.end_headers()
        if fault:
            data, self.close_connection = data[: fault[1]], True
        server.sent += len(data)
        self.wfile.write(data)


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def running(*arguments, cwd):
    command = [sys.executable, "-m", *map(str, arguments)]
    with open(cwd / "log", "a") as log:
        process = subprocess.Popen(command, cwd=cwd, stdout=log, stderr=log, env={**SLOW_TIMERS, **os.environ})
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
        process.wait()


@contextmanager
def plain_cluster(folder, workers, *worker_options):
    """A client of a stock `dask scheduler` and `dask worker`, which cannot import the tests' modules."""
    from distributed import Client

    def address():
        with suppress(OSError, ValueError):
            return json.loads((folder / "scheduler.json").read_text())["address"]

    loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    with ExitStack() as stack:
        stack.enter_context(
            running("dask", "scheduler", *loopback[:-1], "--port", 0, "--scheduler-file", "scheduler.json", cwd=folder)
        )
        options = [*loopback, "--nworkers", workers, "--nthreads", 1, "--local-directory", folder, *worker_options]
        stack.enter_context(running("dask", "worker", until(address), *options, cwd=folder))
        client = stack.enter_context(Client(address(), set_as_default=False))
        client.wait_for_workers(workers, timeout=120)
        yield client
