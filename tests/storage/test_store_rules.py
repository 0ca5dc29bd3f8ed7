"""The rules of particular stores."""

import errno
import json
import os
import threading
import time
from contextlib import contextmanager

import pytest
import stores
from fsspec.implementations.memory import MemoryFileSystem
from support import INLINE, captions, cli, make_shards, plain, until, write_tar

import shardmr as smr
from shardmr.storage.backends import gcs, retry
from shardmr.storage.location import Location


@pytest.fixture
def hub(tmp_path):
    with stores.hub(make_shards(tmp_path / "hub", [100] * 2, 20_000)) as server:
        yield server


def test_a_rank_fetches_its_share_from_the_hub_and_the_token_stays_there(hub):
    def loader():
        dataset = smr.read(hub.store.url, storage_options=hub.store.options)
        return dataset.loader(5, workers=0, format="numpy", rank=0, world_size=4)

    len(loader())
    total, hub.downloads.sent = hub.downloads.sent, 0
    del hub.requests[:]
    assert len(list(loader())) == 10 and hub.downloads.sent < 0.6 * total
    assert not [path for path, _ in hub.requests if path.endswith(".tar")]
    assert {token for _, token in hub.requests} == {"Bearer hf_for_tests"}
    assert {token for _, token in hub.downloads.requests} == {None}


def test_the_hubs_throttle_is_honoured_and_an_expired_link_is_replaced(hub, caplog):
    file = hub.store / "in-000.tar"
    hub.faults = [429]
    stat = file.stat()
    assert "in-000.tar: the server is unavailable (HTTP 429). Waiting 1 s" in caplog.text
    data = file.read(stat=stat)
    hub.downloads.faults = [403]
    assert file.read(stat=stat) == data == (hub.folder / "in-000.tar").read_bytes()


def test_a_job_whose_records_have_no_version_of_the_hubs_is_reused_with_a_warning(hub, tmp_path, caplog):
    dataset = smr.read(hub.store.url, storage_options=hub.store.options)
    dataset.write(tmp_path / "out", **INLINE)
    for path in tmp_path.glob("out/.shardmr/*.json"):
        record = json.loads(path.read_text())
        record["input"]["version"] = record["input"]["version"].partition(":")[0] + ":None"
        path.write_text(json.dumps(record))
    assert dataset.write(tmp_path / "out", **INLINE).shards_reused == 2 and "know only the size" in caplog.text


@contextmanager
def s3_behind(rule):
    """moto, with `rule(request)` giving a status, an error's code and headers in place of its answer."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def application(request, start):
        if not (refusal := rule(request)):
            return moto(request, start)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start(f"{refusal[0]} Refused", list(refusal[2].items()))
        return [f"<Error><Code>{refusal[1]}</Code><Message>No</Message></Error>".encode()]

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
    finally:
        server.shutdown()


def test_a_bucket_that_grants_only_reading_works(tmp_path, bucket):
    def rule(request):
        return not request["PATH_INFO"].endswith(".tar") and (403, "AccessDenied", {})

    bucket.upload(make_shards(tmp_path / "in", [1] * 20), "in")
    with s3_behind(rule) as options:
        dataset = smr.read(f"{bucket.url}/in/in-{{000..019}}.tar", storage_options=options)
        assert plain(dataset) == captions(range(20)) and len(list(dataset.loader(5, workers=0, format="numpy"))) == 4
        assert dataset.write(tmp_path / "out", **INLINE).written == 20
        cli("check", f"{bucket.url}/in/in-000.tar", "--storage-options", json.dumps(options))
        with pytest.raises(smr.ShardmrError, match="forbidden"):
            smr.read(f"{bucket.url}/in/*.tar", storage_options=options).count()


def test_parts_are_equal_and_a_throttled_one_is_sent_again(bucket, caplog):
    sizes = []

    def rule(request):
        if "partNumber" in request["QUERY_STRING"]:
            sizes.append(int(request.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or request["CONTENT_LENGTH"]))
            return len(sizes) == 2 and (503, "SlowDown", {"Retry-After": "1"})

    with s3_behind(rule) as options, smr.TarWriter(f"{bucket.url}/a.tar", storage_options=options) as writer:
        for sample in captions(range(5), 7_000_001):
            writer.write(sample)
    assert sizes[:3] == [16 * 2**20] * 3 and len(sizes) == 4 and "Waiting 1 s, as it asks" in caplog.text


def test_s3_is_tried_as_often_as_the_manual_says_and_a_stall_is_logged(bucket, limit, caplog, monkeypatch):
    asked = []
    monkeypatch.setattr(retry, "_NOTICE_SECONDS", 0.1)
    limit("io_retries", 2)
    with (
        s3_behind(lambda request: asked.append(time.sleep(0.4)) or (503, "SlowDown", {})) as options,
        pytest.raises(smr.ShardmrError, match="in 3 tries"),
    ):
        Location.of(f"{bucket.url}/a.tar", options).read()
    assert len(asked) == 3 and f"{bucket.url}/a.tar has sent nothing" in caplog.text


def test_an_azure_container_is_no_password():
    assert Location.of("abfs://data@me.dfs.core.windows.net/a.tar").label == "abfs://data@me.dfs.core.windows.net/a.tar"
    assert "hush" not in Location.of("abfs://me:hush@data/a.tar?sig=hush").label


def test_in_a_zonal_bucket_a_file_is_renamed_when_it_is_whole(monkeypatch, tmp_path):
    class Zonal(MemoryFileSystem):
        def _open(self, path, mode="rb", autocommit=True, **options):
            if not autocommit:
                return type("ZonalFile", (), {"finalize_on_close": False})()
            assert mode == "rb" or options["finalize_on_close"]
            return super()._open(path, mode)

    fs = Zonal()
    monkeypatch.setattr(gcs.GcsBackend, "open", lambda self, url: (fs, url.removeprefix("gs:/")))
    target = Location.of(f"gs://{tmp_path.name}/a.bin")
    with target.create() as file:
        file.write(b"half")
    assert not target.parent.entries()
    target.write(b"whole")
    assert target.read() == b"whole" and len(target.parent.entries()) == 1


def test_a_follower_opens_the_folder_since_nfs_remembers_missing_names(tmp_path, monkeypatch):
    from support import held_before_its_last_shard

    missing, opened, scandir = set(), os.open, os.scandir

    def remembering(path, *arguments, **options):
        if path in missing or (str(path).endswith(".tar.json") and not os.path.exists(path)):
            missing.add(path)
            raise FileNotFoundError(errno.ENOENT, "No such file", path)
        return opened(path, *arguments, **options)

    def listing(folder="."):
        missing.difference_update([path for path in list(missing) if os.path.dirname(path) == folder])
        return scandir(folder)

    found = []
    with held_before_its_last_shard(
        smr.from_items(captions(range(4)), samples_per_shard=2), tmp_path / "out", 2
    ) as followed:
        monkeypatch.setattr(os, "open", remembering)
        monkeypatch.setattr(os, "scandir", listing)
        reader = threading.Thread(target=lambda: found.extend(followed))
        reader.start()
        while not missing:
            time.sleep(0.01)
    reader.join()
    assert len(found) == 4


def test_ranks_share_one_unpacked_copy_of_a_compressed_shard(tmp_path, web, monkeypatch):
    import gc
    import gzip
    import tempfile

    (tmp_path / "a.tgz").write_bytes(gzip.compress(write_tar(tmp_path / "a.tar", captions(range(4000))).read_bytes()))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset = smr.read(f"{web.url}/a.tgz")
    loaders = [dataset.loader(1, workers=0, format="numpy", rank=rank, world_size=4) for rank in range(4)]
    len(loaders[0])  # which makes the index
    web.sent, passes = 0, list(map(iter, loaders))
    assert len({next(each)["__key__"][0] for each in passes}) == 4
    assert web.sent < 1.1 * (tmp_path / "a.tgz").stat().st_size
    assert sum(1 for each in passes for _ in each) == 3996
    del loaders, passes
    gc.collect()
    assert not list(tmp_path.rglob("*.samples"))


def test_the_copies_of_shards_from_a_server_without_ranges_go_with_the_epoch(tmp_path, web, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for at in range(8):
        write_tar(tmp_path / f"{at}.tar", captions(range(20 * at, 20 * at + 20)))
    web.ranges = False
    batches = iter(smr.read(f"{web.url}/{{0..7}}.tar").loader(8, workers=0, collate=list))
    assert len(next(batches)) == 8 and list(tmp_path.rglob("*.samples"))
    assert len(list(batches)) == 19
    until(lambda: not list(tmp_path.rglob("*.samples")), 4)
