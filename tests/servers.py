"""Real servers on loopback."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import psutil
from support import until

# With Dask's own intervals, an idle cluster of two workers takes a seventh of a core to watch itself.
SLOW_TIMERS = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
}
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]


class WebServer(ThreadingHTTPServer):
    """Serves a folder and counts what it sends. Each request for a tar takes the next of `faults`.

    A fault is a status, "stall" to send nothing until `released`, or ("cut", n) to drop the connection after n bytes.
    """

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests = [], []
        self.ranges = self.lengths = True
        self.sent, self.released = 0, threading.Event()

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
        if fault == "stall":
            server.released.wait(30)
            return server.released.set()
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
def plain_cluster(folder, workers, *worker_options, is_full=False):
    """A client of a stock `dask scheduler` and `dask worker`, which cannot import the tests' modules.

    A full one has Dask's dashboard, and nannies that restart its workers. They double the cost of starting it.
    """
    from distributed import Client

    def address():
        with suppress(OSError, ValueError):
            return json.loads((folder / "scheduler.json").read_text())["address"]

    scheduler = ["--port", 0, "--scheduler-file", "scheduler.json", "--dashboard" if is_full else "--no-dashboard"]
    worker = ["--no-dashboard", "--nthreads", 1, "--local-directory", folder, *worker_options]
    with ExitStack() as stack:
        stack.enter_context(running("dask", "scheduler", *LOOPBACK, *scheduler, cwd=folder))
        for own in [["--nworkers", workers]] if is_full else [["--no-nanny"]] * workers:
            stack.enter_context(running("dask", "worker", until(address), *LOOPBACK, *worker, *own, cwd=folder))
        client = stack.enter_context(Client(address(), set_as_default=False))
        client.wait_for_workers(workers, timeout=120)
        yield client


class UrlServer(ThreadingHTTPServer):
    """Answers each path with `replies[path]`: bytes, a (status, headers, bytes), or a list with one of those a request."""

    request_queue_size = 256
    handle_error = WebServer.handle_error

    def __init__(self, replies, delay=0.0):
        super().__init__(("127.0.0.1", 0), _UrlHandler)
        self.replies, self.delay, self.url = replies, delay, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.headers, self.open, self.most_open, self.lock = [], {}, 0, 0, threading.Lock()


class _UrlHandler(_Handler):
    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, time.monotonic()))
            server.headers[self.path], server.open = self.headers, server.open + 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(server.delay)
        reply = server.replies.get(self.path, (404, {}, b"gone"))
        reply = (reply.pop(0) if reply[1:] else reply[0]) if isinstance(reply, list) else reply
        reply = reply() if callable(reply) else reply
        status, headers, body = (200, {}, reply) if isinstance(reply, bytes) else reply
        with server.lock:
            server.open -= 1
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection |= "Content-Length" in headers
