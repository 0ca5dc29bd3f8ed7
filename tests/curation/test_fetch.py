import hashlib
import json
import threading

import pandas as pd
import pytest
from servers import UrlServer, serving
from support import INLINE, cli, encoded, keys, photo, read_tars, shard_bytes, until

import shardmr as smr
from shardmr.ops.fetch.addresses import is_public
from shardmr.ops.fetch.replies import is_opted_out

IMAGES = {f"/{n}.jpg": encoded(photo(40, 50, n)) for n in range(60)}
JPEG = IMAGES["/0.jpg"]


@pytest.fixture
def server():
    with serving(UrlServer(dict(IMAGES))) as found:
        yield found


def fetching(server, paths, per_shard=1000, **options):
    rows = [{"url": server.url + path if path.startswith("/") else path, "txt": path} for path in paths]
    return smr.from_items(rows, samples_per_shard=per_shard).fetch(**{"allow_private": True, **options})


def test_many_requests_are_open_at_once_and_the_order_stays(tmp_path, server, client):
    server.replies["/0.jpg"] = lambda: until(lambda: len(server.requests) == 60) and JPEG  # the rest overtake it
    server.delay = 0.1
    fetching(server, IMAGES, concurrency=8).write(tmp_path / "out", client=client)
    assert [(sample["txt"].decode(), sample["jpg"]) for sample in read_tars(tmp_path / "out")] == [*IMAGES.items()]
    assert server.most_open == 8


def test_a_loop_fetches_within_the_limit_for_a_host_and_leaves_no_thread(server):
    server.delay = 0.05
    assert [sample["jpg"] for sample in fetching(server, IMAGES, per_host=5)] == [*IMAGES.values()]
    assert server.most_open == 5
    until(lambda: not any(thread.name.startswith(("shardmr-fetch", "shardmr-dns")) for thread in threading.enumerate()))


def test_each_kind_of_failure_has_its_cause(tmp_path, server):
    done = threading.Event()
    bad = {
        "/missing": ((404, {}, b""), "HTTP 404"),
        "/broken": ((500, {}, b""), "HTTP 500"),
        "/page": ((200, {"Content-Type": "image/jpeg"}, b"<html>Not found</html>"), "not an image"),
        "/empty": (b"", "not an image"),
        "/cut": ((200, {"Content-Length": len(JPEG)}, JPEG[:-50]), "cut short"),
        "/large": (JPEG + bytes(9000), "too large"),
        "/endless": ((200, {"Content-Length": None}, JPEG + bytes(90_000)), "too large"),
        "/circle": ((302, {"Location": "/circle"}, b""), "too many redirects"),
        "/to-file": ((302, {"Location": "file:///etc/hostname"}, b""), "bad URL"),
        "/noai": ((200, {"X-Robots-Tag": "nofollow, NoAI"}, JPEG), "opted out"),
        "/slow": (lambda: done.wait(60) and JPEG, "timeout"),
        **dict.fromkeys(
            ["file:///etc/hostname", "ftp://127.0.0.1/a", "a.jpg", "http://", "http://[x"], (b"", "bad URL")
        ),
        " ": (b"", "no URL"),
    }
    server.replies |= {path: reply for path, (reply, _) in bad.items()}
    server.replies |= {"/moved": (301, {"Location": "0.jpg"}, b""), "/caf%C3%A9%20a%2Fb.jpg?s=%2B+": JPEG}
    paths = ["/moved", "/café a%2Fb.jpg?s=%2B+#top", *bad]
    report = fetching(server, paths, timeout=2, retries=0, max_bytes=9000).write(tmp_path, max_failures=99, **INLINE)
    done.set()
    causes = [cause for _, cause in bad.values()]
    assert (report.written, report.failures_by_cause) == (2, {cause: causes.count(cause) for cause in causes})
    assert "bad URL (6)" in cli("status", tmp_path).stdout
    assert json.loads(cli("status", tmp_path, "--json").stdout)["failures_by_cause"] == report.failures_by_cause
    assert len(list(fetching(server, ["/noai"], honor_opt_outs=False))) == 1


def test_passing_trouble_is_tried_again_after_the_wait_that_was_asked_for(server):
    server.replies["/a"] = [(429, {"Retry-After": 1}, b""), (503, {}, b""), JPEG]
    assert len(list(fetching(server, ["/a"]))) == 1
    first, second, _ = (time for _, time in server.requests)
    assert second - first >= 1
    with pytest.raises(smr.ShardmrError, match="HTTP 404"):
        list(fetching(server, ["/missing"]))
    assert len(server.requests) == 4


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_the_own_host_is_refused_however_it_is_spelled(tmp_path, server, host):
    dataset = fetching(server, [f"http://{host}:{server.server_port}/0.jpg"], allow_private=False)
    report = dataset.write(tmp_path, max_failures=1, **INLINE)
    assert report.failures_by_cause.keys() <= {"private address", "bad URL"} and report.failed and not server.requests


def test_a_redirect_is_guarded_too_and_takes_no_secret_to_another_host(server, monkeypatch):
    server.replies["/away"] = (302, {"Location": f"http://localhost:{server.server_port}/0.jpg"}, b"")
    list(fetching(server, ["/away"], headers={"Authorization": "secret"}))
    assert [server.headers[path].get("Authorization") for path in ("/away", "/0.jpg")] == ["secret", None]
    answers = [True]  # only the first address counts as public
    monkeypatch.setattr("shardmr.ops.fetch.downloader.is_public", lambda _: bool(answers and answers.pop()))
    with pytest.raises(smr.ShardmrError, match=r"private address.*allow_private"):
        list(fetching(server, ["/away"], allow_private=False))
    assert [path for path, _ in server.requests[2:]] == ["/away"]


def test_credentials_in_headers_go_to_one_origin(server, tmp_path):
    paths, secret = [f"http://localhost:{server.server_port}/0.jpg", "/1.jpg"], {"X-Api-Key": "secret"}
    with pytest.raises(smr.ShardmrError, match="looks like a credential"):
        fetching(server, paths, headers=secret).write(tmp_path, max_failures=9, **INLINE)
    assert not server.requests
    with pytest.raises(smr.ShardmrError, match="looks like a credential"):
        list(fetching(server, paths, headers=secret))
    list(fetching(server, paths, headers={server.url: secret}))
    assert [server.headers[path].get("X-Api-Key") for path in ("/0.jpg", "/1.jpg")] == [None, "secret"]


def test_which_addresses_are_public():
    private = (
        "10.0.0.1 172.16.0.1 192.168.1.1 127.0.0.2 169.254.169.254 100.100.100.200 0.0.0.0 224.0.0.1 255.255.255.255 "
        "192.0.0.192 168.63.129.16 ::1 :: fe80::1 fd00:ec2::254 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 "
        "64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1 2130706433 010.0.0.1 name"
    )
    assert not any(map(is_public, private.split()))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]))


def test_an_opt_out_counts_unless_it_is_for_another_crawler():
    assert all(is_opted_out([tag]) for tag in ("noimageai", "a, NOINDEX", "shardmr: noai", "max-snippet: 9, noai"))
    assert not any(is_opted_out([tag]) for tag in ("nofollow", "googlebot: nofollow, noindex", ""))


def test_the_command_keeps_the_columns_verifies_checksums_and_resizes(tmp_path, server):
    sums = [hashlib.new(kind, IMAGES[f"/{n}.jpg"]).hexdigest() for n, kind in enumerate(["md5", "sha256", "sha1"])]
    rows = {"URL": [f"{server.url}/{n}.jpg" for n in (0, 1, 3)], "Hash": sums, "score": [0.5, 0.25, 1]}
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    flags = ["--into", "json", "--checksum", "hash", "--size", 20, "--allow-private", "--client", "inline"]
    assert "checksum mismatch (1)" in cli("fetch", tmp_path / "a.parquet", "-o", tmp_path / "out", *flags).stdout
    found = [(own["json"]["score"], own["jpg"].shape) for own in smr.read(tmp_path / "out").decode()]
    assert found == [(0.5, (20, 25, 3)), (0.25, (20, 25, 3))]


def test_a_retry_asks_only_for_what_failed_and_ends_with_the_bytes_of_a_clean_run(tmp_path, server):
    def dataset(**options):
        return fetching(server, IMAGES, 20, **options).map(smr.image.RandomCrop(16))

    dataset().write(tmp_path / "clean", **INLINE)
    server.replies |= dict.fromkeys(["/0.jpg", "/7.jpg", "/59.jpg"], (404, {}, b""))
    assert dataset().write(tmp_path / "out", max_failures=3, **INLINE).failed == 3
    server.replies, server.requests = dict(IMAGES), []
    report = dataset(timeout=30).write(tmp_path / "out", retry_failed=True, **INLINE)
    assert sorted(path for path, _ in server.requests) == ["/0.jpg", "/59.jpg", "/7.jpg"]
    assert (report.read, report.written, report.failures_by_cause) == (60, 60, {})
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "clean")


@pytest.mark.parametrize("per_shard", [None, 2])
def test_an_added_table_costs_only_its_own_rows(tmp_path, server, per_shard):
    (tmp_path / "in").mkdir()
    for number, name in enumerate("mazb"):
        (tmp_path / f"in/{name}.csv").write_text(
            "url\n" + "".join(f"{server.url}/{3 * number + n}.jpg\n" for n in range(3))
        )
        for _ in range(2):
            rows = smr.from_table(tmp_path / "in", samples_per_shard=per_shard)
            report = rows.fetch(allow_private=True).write(tmp_path / "out", **INLINE)
        assert len(server.requests) == len(set(keys(smr.read(tmp_path / "out")))) == report.written == 3 * number + 3


def test_what_would_download_twice_is_refused(server):
    with pytest.raises(smr.ShardmrError, match="a second time"):
        fetching(server, IMAGES).with_columns(size=len)
    assert len(list(fetching(server, [*IMAGES, "/0.jpg"]).distinct_near("jpg"))) == 60 and len(server.requests) == 61


def test_a_table_that_is_replaced_by_another_does_not_lose_its_downloads(tmp_path, server):
    def run(name, **options):
        (tmp_path / name).write_text(f"url\n{server.url}/0.jpg\n")
        return smr.from_table(tmp_path / name).fetch(allow_private=True).write(tmp_path / "out", **INLINE, **options)

    run("a.csv")
    (tmp_path / "a.csv").unlink()
    with pytest.raises(smr.ShardmrError, match=r"downloads from .*a\.csv"):
        run("b.csv")
    assert run("b.csv", existing="overwrite").shards_run == 1
