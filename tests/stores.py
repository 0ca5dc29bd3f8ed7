"""Each kind of store on loopback, behind one interface. `make test-stores` installs MinIO and Azurite."""

import base64
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import pytest
from servers import serving
from support import until

from shardmr.storage.location import Location


@dataclass
class Store:
    url: str
    options: dict = field(default_factory=dict)
    folder: Path | None = None
    """What a read-only store serves."""

    def __truediv__(self, name):
        return Location.of(f"{self.url}/{name}", self.options)

    def put(self, name, data):
        (Location.of(self.folder / name) if self.folder else self / name).write(data)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def program(name, port, *arguments, **environment):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    process = subprocess.Popen([name, *map(str, arguments)], env=os.environ | environment, stdout=subprocess.DEVNULL)
    try:
        until(listens)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def minio(folder):
    port = free_port()
    where = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
    settings = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": "tester-word",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "tester", "secret": "tester-word"}

    def new_bucket():
        import s3fs

        s3fs.S3FileSystem(**options).mkdir(name := uuid.uuid4().hex)
        return Store(f"s3://{name}", options)

    with program("minio", port, "server", "--quiet", *where, folder, **settings):
        yield new_bucket


@contextmanager
def azurite(folder):
    port, key = free_port(), base64.b64encode(b"a key for tests").decode()
    flags = [
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        port,
        "--location",
        folder,
        "--skipApiVersionCheck",
        "--disableTelemetry",
    ]
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tests;"
    )

    def new_container():
        from azure.storage.blob import BlobServiceClient

        BlobServiceClient.from_connection_string(connection).create_container(name := uuid.uuid4().hex)
        return Store(f"abfss://{name}@tests.dfs.core.windows.net", {"connection_string": connection})

    with program("azurite-blob", port, *flags, "--silent", AZURITE_ACCOUNTS=f"tests:{key}"):
        yield new_container


@contextmanager
def gcs_emulator(folder):
    port = free_port()
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "tests"}

    def new_bucket():
        import gcsfs

        gcsfs.GCSFileSystem(**options).mkdir(name := uuid.uuid4().hex)
        return Store(f"gs://{name}", options)

    with program("gcp-storage-emulator", port, "-d", folder, "start", "-H", "127.0.0.1", "--port", port, "-q", "-M"):
        yield new_bucket


class Hub(ThreadingHTTPServer):
    """A folder as the dataset `user/data`. As on the Hub, a file's address redirects to a signed one for its content."""

    def __init__(self, folder, downloads=None):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.folder, self.downloads, self.url = folder, downloads, f"http://127.0.0.1:{self.server_port}"
        self.blobs, self.faults, self.requests, self.sent = {}, [], [], 0

    def handle_error(self, request, client_address):
        pass


class _HubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"{}", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body)

    def entry(self, file):
        found = {"path": str(file.relative_to(self.server.folder)), "oid": "0" * 40}
        if file.is_dir():
            return {**found, "type": "directory"}
        lfs = {"oid": hashlib.sha256(file.read_bytes()).hexdigest(), "size": file.stat().st_size, "pointerSize": 130}
        return {**found, "type": "file", "size": lfs["size"], "lfs": lfs}

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        server.requests.append((self.path, self.headers.get("Authorization")))
        if server.faults:
            return self.reply(server.faults.pop(0), headers={"RateLimit": '"api";r=0;t=1'})
        if server.downloads is None:
            if query != "Signature=a%7Eb%2Fc%3D":
                return self.reply(403)
            data = server.blobs[path[1:]]
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            part = data[int(first) : int(last or len(data)) + 1]
            span = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
            return self.reply(206, part, {"Content-Range": span, "ETag": '"another-hash"'})
        if re.fullmatch("/api/datasets/user/data(/revision/main)?", path):
            return self.reply(200, json.dumps({"id": "user/data", "sha": "a" * 40}).encode())
        kind, _, name = unquote(path).partition("/main")
        file = server.folder / name.strip("/")
        if kind.endswith("/tree") and file.is_dir():
            files = file.rglob("*") if "recursive=true" in query.lower() else file.iterdir()
            return self.reply(200, json.dumps(list(map(self.entry, files))).encode())
        if kind.endswith("/resolve") and file.is_file():
            digest = hashlib.sha256(data := file.read_bytes()).hexdigest()
            server.downloads.blobs[digest] = data
            link = f"{server.downloads.url}/{quote(digest)}?Signature=a%7Eb%2Fc%3D"
            return self.reply(302, b"", {"Location": link, "X-Linked-ETag": f'"{digest}"'})
        self.reply(404, headers={"X-Error-Code": "EntryNotFound"})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200, b"[]")


@contextmanager
def hub(folder):
    with serving(Hub(folder)) as downloads, serving(Hub(folder, downloads)) as server:
        server.store = Store("hf://datasets/user/data", {"endpoint": server.url, "token": "hf_for_tests"}, folder)
        yield server
