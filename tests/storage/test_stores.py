import os
import socket

import pytest
from support import (
    INLINE,
    captions,
    cli,
    make_shards,
    plain,
    read_tars,
    shard_bytes,
    start_script,
    until,
    upper,
    write_tar,
)

import shardmr as smr


def test_a_job_reads_and_writes_s3_on_a_cluster(tmp_path, bucket, client):
    bucket.upload(make_shards(tmp_path / "in", [3] * 10), "in")
    smr.read(tmp_path / "in").map(upper).write(tmp_path / "out", **INLINE)
    for source in ("in", "in/", "in/*.tar", "in/in-{000..009}.tar"):
        dataset = smr.read(f"{bucket.url}/{source}", storage_options=bucket.options).map(upper)
        report = dataset.write(f"{bucket.url}/out", client=client)
        assert report.shards_run == (10 if source == "in" else 0)
    assert bucket.shard_bytes("out") == shard_bytes(tmp_path / "out")
    assert plain(report.dataset) == read_tars(tmp_path / "out")
    assert len(list(report.dataset.loader(5, format="numpy"))) == 6


def test_a_large_upload_appears_whole_or_not_at_all(bucket):
    samples = captions(range(20), 2**20)
    with pytest.raises(RuntimeError), smr.TarWriter(f"{bucket.url}/a.tar", storage_options=bucket.options) as writer:
        for sample in samples:
            writer.write(sample)
        assert bucket.open_uploads()
        raise RuntimeError
    assert not bucket.names() and not bucket.open_uploads()
    report = smr.from_items(samples).write(bucket.url, storage_options=bucket.options, **INLINE)
    assert plain(report.dataset) == samples


def test_a_missing_object_or_bucket_is_named(bucket):
    for url in (f"{bucket.url}/a.tar", "s3://no-such-bucket/a.tar"):
        with pytest.raises(smr.ShardmrError, match=r"a\.tar: not found"):
            smr.read(url, storage_options=bucket.options).count()


def test_a_job_reads_and_writes_webdav(tmp_path, webdav):
    make_shards(tmp_path / "in put", [3, 3])
    base = f"webdav://reader:open-sesame@{webdav}"
    dataset = smr.read(f"{base}/in put").map(upper)
    assert dataset.write(f"{base}/out/deep").written == 6
    assert dataset.write(f"{base}/out/deep", **INLINE).shards_reused == 2
    assert dataset.write(f"{base}/out/deep", existing="overwrite", **INLINE).shards_run == 2
    options = {"base_url": f"http://{webdav}", "auth": ("reader", "open-sesame")}
    assert plain(smr.read("webdav://out/deep/*.tar", storage_options=options)) == list(map(upper, captions(range(6))))
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.rglob("*.json"))
    with pytest.raises(smr.ShardmrError, match="forbidden") as caught:
        smr.read(f"webdav://reader:wrong-word@{webdav}/out/deep").count()
    assert "wrong-word" not in str(caught.value)


def test_any_fsspec_store_works(tmp_path):
    report = smr.from_items(captions(range(3))).write(f"memory://{tmp_path.name}")
    assert plain(smr.read(f"memory://{tmp_path.name}")) == plain(report.dataset) == captions(range(3))


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [
        ("s3://b/a.tar", "s3fs", "s3"),
        ("hf://datasets/a/b/a.tar", "huggingface_hub", "hf"),
        ("az://b/a.tar", "adlfs", "azure"),
        ("gs://b/a.tar", "gcsfs", "gcs"),
        ("http://127.0.0.1:9/a.tar", "aiohttp", "http"),
        ("webdav://127.0.0.1:9/a.tar", "webdav4", "webdav"),
    ],
)
def test_a_missing_driver_names_its_extra(tmp_path, url, module, extra):
    process = start_script(tmp_path, f"sys.modules[{module!r}] = None\nsmr.read({url!r}).count()")
    assert f'pip install ".[{extra}]"' in process.communicate()[1]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("lengths", [True, False])
def test_a_cut_connection_resumes_at_its_offset(tmp_path, web, ranges, lengths):
    path = write_tar(tmp_path / "a.tar", captions(range(100), 5000))
    web.ranges, web.lengths, web.faults = ranges, lengths, [("cut", 100_000), 503, ("cut", 200_000)]
    dataset = smr.read(f"{web.url}/a.tar")
    if not (ranges or lengths):  # nothing says how long the file is, so the end marker has to
        with pytest.raises(smr.ShardmrError, match="truncated"):
            dataset.write(tmp_path / "out", **INLINE)
        return
    assert dataset.write(tmp_path / "out", **INLINE).failed == 0
    assert read_tars(tmp_path / "out") == read_tars(path) and not web.faults
    assert not ranges or int(web.requests[-2][1].removeprefix("bytes=").partition("-")[0]) > 0


def test_a_file_that_changes_between_two_connections_is_refused(tmp_path, web):
    class ChangeOnRetry(list):
        def pop(self, at):
            if len(self) == 1:
                write_tar(tmp_path / "a.tar", captions(range(100, 200), 5000))
            return super().pop(at)

    write_tar(tmp_path / "a.tar", captions(range(100), 5000))
    web.faults = ChangeOnRetry([("cut", 102_400), 503])
    with pytest.raises(smr.ShardmrError, match=r"changed while|damaged"):
        list(smr.read(f"{web.url}/a.tar"))


@pytest.mark.parametrize(
    ("status", "words", "tries"), [(403, "forbidden", 1), (404, "not found", 1), (503, "unavailable", 3)]
)
def test_statuses_are_told_apart_and_signatures_stay_secret(tmp_path, web, limit, status, words, tries):
    write_tar(tmp_path / "a.tar", captions([1]))
    limit("io_retries", 2)
    web.faults = [status] * 9
    url = f"{web.url}/a.tar?Signature=hush%2Fhush".replace("//", "//user:hush@")
    with pytest.raises(smr.ShardmrError, match=rf"a\.tar.*{words}.*{status}") as caught:
        smr.read(url).write(tmp_path / "out", max_failures=9, **INLINE)
    assert len(web.faults) == 9 - tries and caught.value.__cause__ is None
    web.faults = []
    dataset = smr.read(url)
    report = dataset.write(tmp_path / "out", **INLINE)
    assert web.requests[-1][0] == "/a.tar?Signature=hush%2Fhush"
    shown = [caught.value, dataset, dataset.explain(), list(dataset), report, *map(os.fspath, tmp_path.rglob("*"))]
    assert "hush" not in str(shown) + "".join(path.read_text() for path in tmp_path.rglob("*.json"))


def test_a_refused_connection_is_not_a_missing_file(limit):
    limit("io_retries", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(smr.ShardmrError, match=r"Connect.*2 tries"):
            list(smr.read(f"http://127.0.0.1:{closed.getsockname()[1]}/a.tar"))


def test_reading_runs_ahead_of_processing(tmp_path, web):
    make_shards(tmp_path, [2, 2, 2, 2])
    samples = iter(smr.read(f"{web.url}/in-{{000..003}}.tar"))
    next(samples)
    fetched = until(lambda: [path for path, span in web.requests if span != "bytes=0-0"][1:])
    assert fetched == ["/in-001.tar"]


@pytest.mark.parametrize("command", ["cat {}; exit 3", "(cat {}; exit 3) | cat"])
def test_a_command_that_fails_after_its_last_byte_is_an_error(tmp_path, command):
    path = write_tar(tmp_path / "a.tar", captions([1]))
    with pytest.raises(smr.ShardmrError, match="exit status 3") as caught:
        smr.read("pipe:TOKEN=hush; " + command.format(path)).write(tmp_path / "out", **INLINE)
    assert "hush" not in str(caught.value) and not list(tmp_path.glob("out/*.tar"))


def test_a_writer_can_feed_a_command(tmp_path):
    with smr.TarWriter(f"pipe:gzip > {tmp_path}/a.tgz") as writer:
        writer.write(captions([1])[0])
    assert read_tars(tmp_path / "a.tgz") == captions([1])


def test_a_stored_name_never_runs_as_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tar(tmp_path / "in" / "pipe:touch ran;.tar", captions([1]))
    smr.read("in").write("out", **INLINE)
    for path in tmp_path.glob("out/.shardmr/**/*.json"):
        path.write_text(path.read_text().replace("../in/", ""))
    assert smr.read("in").write("out", **INLINE).written == smr.read("out").count() == 1
    cli("check", "out")
    assert not (tmp_path / "ran").exists()


def test_limits_come_from_the_environment_and_reach_the_workers(tmp_path, client, limit):
    make_shards(tmp_path / "in", [1], 5000)
    assert (
        "member_bytes"
        in cli("info", tmp_path / "in", env={**os.environ, "SHARDMR_MEMBER_BYTES": "1e3"}, status=1).stderr
    )
    limit("member_bytes", 1000)
    with pytest.raises(smr.ShardmrError, match="past the limit of 1,000"):
        smr.read(tmp_path / "in").write(tmp_path / "out", client=client)


def test_a_new_signature_is_the_same_input_and_another_query_is_not(tmp_path, web):
    write_tar(tmp_path / "a.tar", captions([1]))
    queries = ["part=1&X-Amz-Signature=a", "part=1&X-Amz-Signature=b", "part=2&X-Amz-Signature=b"]
    assert [smr.read(f"{web.url}/a.tar?{q}").write(tmp_path / "out", **INLINE).shards_run for q in queries] == [1, 0, 1]


def test_an_input_is_known_under_its_protocols_other_name(tmp_path, bucket):
    bucket.upload(make_shards(tmp_path, [1]), "in")
    with pytest.raises(smr.ShardmrError, match="same file as an input"):
        smr.read(f"{bucket.url}/in", storage_options=bucket.options).write(
            f"s3a://{bucket.name}/in", existing="overwrite"
        )
