"""Only its owner gets into a cluster, its pages and its scratch folders."""

import http.client
import json
import os
import socket
import ssl
import stat
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import pytest
import yaml
from servers import LOOPBACK, running
from support import INLINE, ROOT, cli, make_shards, until

import shardmr as smr
from shardmr.cluster.security import write_key


@contextmanager
def held_job(folder, **options):
    def wait(sample):
        (folder / "busy").touch()
        while not (folder / "go").exists():
            time.sleep(0.05)
        return sample

    job = smr.read(make_shards(folder / "in", [1])).map(wait).submit(folder / "out", progress=False, **options)
    try:
        until((folder / "busy").exists)
        yield job
    finally:
        (folder / "go").touch()
    assert job.result().written == 1


def listening_ports(pids):
    links = (link for pid in pids for link in psutil.Process(pid).net_connections())
    return {link.laddr.port for link in links if link.status == "LISTEN"}


def get(port, target, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", target, headers=headers)
    return connection.getresponse()


def greets(port, key=None):
    """Whether Dask sends its greeting over TLS, which it does as soon as a peer is admitted."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if key:
        context.load_cert_chain(key)
    try:
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60)) as connection:
            return bool(connection.recv(1))
    except OSError:
        return False


def check_is_closed(ports, link, folder):
    """Every port wants the cluster's key, except the dashboard's, which wants its token."""
    write_key(other_key := str(folder / "other.pem"))
    page, token = urlsplit(link).port, link.partition("?token=")[2]
    assert len(ports - {page}) >= 2 and len(token) >= 32
    for port in ports - {page}:
        with socket.create_connection(("127.0.0.1", port), 60) as plain, suppress(ConnectionResetError):
            plain.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            assert not plain.recv(4).startswith(b"HTTP")
        assert not greets(port) and not greets(port, other_key)
    for path in ("/", "/status", "/shardmr", "/shardmr.json", "/metrics", "/json/identity.json", "/status/ws"):
        assert get(page, path).status == get(page, f"{path}?token={token[:-1]}x").status == 403
        assert get(page, f"{path}?token={token}", Host="other.example").status == 403
    tunnel = {"Host": "localhost:9999"}
    cookie = get(page, f"/shardmr?token={token}", **tunnel).getheader("Set-Cookie").partition(";")[0]
    assert get(page, "/shardmr.json", Cookie=cookie, **tunnel).status == 200
    assert get(page, "/shardmr.json", Cookie=cookie, Origin="http://localhost:1234", **tunnel).status == 403
    assert b"shardmr_shards" in get(page, "/metrics", Authorization=f"Bearer {token}").read()


def test_the_default_cluster_admits_its_owner_alone(tmp_path):
    before = {child.pid for child in psutil.Process().children(recursive=True)}
    with held_job(tmp_path, client="local") as job:
        ports = listening_ports({child.pid for child in psutil.Process().children(recursive=True)} - before)
        check_is_closed(ports, link := job.dashboard_link, tmp_path)
        token = link.partition("?token=")[2]
        address = json.load(get(urlsplit(link).port, f"/json/identity.json?token={token}"))["address"]
        assert job.id in cli("jobs", "--scheduler", address).stdout  # the owner's other processes need no set-up
        assert until(lambda: smr.attach(tmp_path / "out").dashboard_link) == link
        assert not any(token in file.read_text() for file in (tmp_path / "out").rglob("*.json"))


def test_the_private_command_closes_a_stock_cluster(tmp_path, monkeypatch):
    private, file = ("shardmr", "private", "--", "dask"), tmp_path / "s.json"
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    with (
        running(*private, "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file, cwd=tmp_path) as scheduler,
        running(*private, "worker", *LOOPBACK, "--no-nanny", "--scheduler-file", file, cwd=tmp_path) as worker,
        held_job(tmp_path, client=file) as job,
    ):
        check_is_closed(listening_ports([scheduler.pid, worker.pid]), job.dashboard_link, tmp_path)
        assert greets(urlsplit(json.loads(file.read_text())["address"]).port, os.environ["SHARDMR_KEY"])
        (tmp_path / "job.py").write_text("import shardmr\nshardmr.from_items([{'cls': 1}]).write('submitted/')")
        (tmp_path / "go").touch()
        cli("submit", "job.py", "--scheduler", file, cwd=tmp_path)
    assert smr.read(tmp_path / "submitted").count() == 1
    assert stat.S_IMODE(os.stat(os.environ["SHARDMR_KEY"]).st_mode) == 0o600


def test_a_key_that_anyone_can_read_is_refused(tmp_path):
    write_key(key := str(tmp_path / "key.pem"))
    os.chmod(key, 0o644)
    assert "chmod 600" in cli("private", "--", "true", status=1, env={**os.environ, "SHARDMR_KEY": key}).stderr


def test_every_launch_file_starts_a_private_cluster():
    for path in (ROOT / "cluster").rglob("*.*"):
        text = "\n".join(line for line in path.read_text().splitlines() if not line.startswith("#"))
        if "ucx://" in text:  # which has no TLS
            assert path.name != "ucx.yaml" or "NOT PRIVATE" in path.read_text()
            assert path.name in ("ucx.yaml", "README.md")
        elif "class:" in text:
            assert yaml.safe_load(text)["private"] is True
        elif path.name == "compose.yaml":
            assert all("private" in service["entrypoint"] for service in yaml.safe_load(text)["services"].values())
        elif path.suffix != ".md":
            starts = [line.replace(",", "") for line in text.splitlines()]
            assert all("shardmr private --" in line for line in starts if "dask worker" in line or "dask sched" in line)


@pytest.mark.parametrize("where", ["out/.shardmr", "scratch"])
def test_spills_lie_in_a_private_folder_and_one_that_others_could_write_is_emptied(tmp_path, where):
    def shuffle(fn):
        dataset = smr.read(tmp_path / "in").shuffle_all().map(fn)
        return dataset.write(
            tmp_path / "out", version=1, scratch=tmp_path / where if where == "scratch" else None, **INLINE
        )

    make_shards(tmp_path / "in", [3, 3])
    with pytest.raises(smr.ShardmrError, match="division"):
        shuffle(lambda sample: 1 / 0)
    (folder,) = (tmp_path / where).glob("shardmr-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and any(folder.iterdir())
    folder.chmod(0o777)
    for spill in folder.iterdir():
        spill.write_bytes(bytes(spill.stat().st_size))
    assert shuffle(dict).written == 6


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_a_scratch_folder_of_another_user_is_refused(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [3, 3])).shuffle_all().map(lambda sample: 1 / 0)
    for message in ("division", "belongs to another user"):
        with pytest.raises(smr.ShardmrError, match=message):
            dataset.write(tmp_path / "out", **INLINE)
        os.chown(next((tmp_path / "out/.shardmr").glob("shardmr-*")), 65534, 65534)
