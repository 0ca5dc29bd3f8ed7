import ctypes
import errno
import json
import os
import time

import pytest
from servers import plain_cluster
from support import INLINE, captions, cli, keys, make_shards, plain, read_tars, until, upper

import shardmr as smr


def failing_on(*numbers):
    def process(sample):
        sample["txt"] = b"changed in place"
        if int(sample["cls"]) in numbers:
            raise ValueError("unlucky")
        return sample

    return process


def quarantined(out):
    return list(smr.read(out / ".shardmr" / "failed").decode(only="error.json"))


@pytest.mark.parametrize("pool", [0, 2])
def test_a_failed_sample_is_kept_as_it_was_read(tmp_path, pool):
    dataset = smr.read(make_shards(tmp_path / "in", [5, 5])).map(failing_on(7)).filter(lambda s: s["cls"] != b"0")
    report = dataset.write(tmp_path / "out", max_failures=1, pool=pool, **INLINE)
    assert (report.read, report.written, report.filtered, report.failed) == (10, 8, 1, 1)
    assert "s00007" in str(report) and ".shardmr/failed" in str(report)
    (sample,) = plain(quarantined(tmp_path / "out"))
    note = sample.pop("error.json")
    assert [sample] == captions([7])
    assert note["op"].startswith("map(process") and 'raise ValueError("unlucky")' in note["traceback"]


def test_samples_that_cannot_be_written_are_kept_too(tmp_path):
    items = [{"__key__": "a.b", "txt": "dot"}, {"txt": None, "set": {1}}, {"txt": "fine"}, 5]
    report = smr.from_items(items).write(tmp_path, max_failures=3, **INLINE)
    assert (report.written, report.failed) == (1, 3)
    assert [sample["error.json"]["key"] for sample in quarantined(tmp_path)] == ["a.b", "000000001", "3"]


def test_retry_failed_redoes_only_the_shards_that_had_failures(tmp_path):
    def needs_file(sample):
        return sample if sample["cls"] != b"7" else {**sample, "txt": (tmp_path / "fix").read_bytes()}

    dataset = smr.read(make_shards(tmp_path / "in", [5, 5, 5])).map(needs_file)
    dataset.write(tmp_path / "out", max_failures=1, **INLINE)
    again = dataset.write(tmp_path / "out", max_failures=1, **INLINE)
    assert (again.shards_run, again.failed) == (0, 1)
    with pytest.raises(smr.ShardmrError, match="retry_failed"):
        dataset.write(tmp_path / "out", **INLINE)
    (tmp_path / "fix").write_bytes(b"caption 7")
    retried = dataset.write(tmp_path / "out", retry_failed=True, **INLINE)
    assert (retried.shards_run, retried.failed, read_tars(tmp_path / "out")) == (1, 0, captions(range(15)))
    assert not list(tmp_path.glob("out/.shardmr/failed/*"))


@pytest.mark.parametrize(
    ("budget", "passes"),
    [
        ({"max_failures": 4}, True),
        ({"max_failures": 3}, False),
        ({"max_failure_rate": 0.2}, True),
        ({"max_failure_rate": 0.15}, False),
    ],
)
def test_the_budget_is_the_whole_jobs(tmp_path, client, budget, passes):
    dataset = smr.read(make_shards(tmp_path / "in", [5] * 4)).map(failing_on(0, 5, 10, 15))
    if passes:
        assert dataset.write(tmp_path / "out", client=client, **budget).failed == 4
        return
    with pytest.raises(smr.ShardmrError, match=r"(?s)unlucky.*max_failures"):
        dataset.write(tmp_path / "out", client=client, **budget)
    assert list(tmp_path.glob("out/*.tar"))
    with pytest.raises(smr.ShardmrError, match="unfinished"):
        smr.read(tmp_path / "out").count()


@pytest.mark.parametrize("counts", [[50] * 40, [5000]])
@pytest.mark.parametrize("budget", [{"max_failures": 10**9}, {"max_failure_rate": 0.5}])
def test_a_function_that_fails_everywhere_stops_the_job_early(tmp_path, counts, budget):
    calls = []
    dataset = smr.read(make_shards(tmp_path / "in", counts)).map(lambda sample: calls.append(1) or 1 / 0)
    with pytest.raises(smr.ShardmrError, match="ZeroDivisionError"):
        dataset.write(tmp_path / "out", **budget, **INLINE)
    assert len(calls) < sum(counts) / 4


def test_an_io_error_is_retried_and_never_a_bad_sample(tmp_path, limit):
    errors = [errno.EIO, errno.EIO]

    def flaky(sample):
        if errors:
            raise OSError(errors.pop(), "disk trouble")
        return sample

    dataset = smr.read(make_shards(tmp_path / "in", [3])).map(flaky)
    report = dataset.write(tmp_path / "out", max_failures=9, **INLINE)
    assert (report.written, report.failed) == (3, 0)
    limit("io_retries", 1)
    errors += [errno.EIO] * 9
    with pytest.raises(smr.ShardmrError, match="disk trouble, in 2 tries"):
        dataset.write(tmp_path / "other", max_failures=9, **INLINE)


CRASHES = {
    "SIGSEGV": lambda: ctypes.string_at(0),
    "status 3": lambda: os._exit(3),
    "MemoryError": lambda: bytearray(2**60),
    "timeout": lambda: time.sleep(600),
}


@pytest.mark.parametrize(
    ("crash", "pool", "way"),
    [
        *((crash, pool, "local") for crash in CRASHES for pool in (0, 2)),
        ("SIGSEGV", None, "remote"),
        ("SIGSEGV", 0, "remote"),
    ],
)
def test_a_deadly_sample_costs_that_sample_alone(tmp_path, request, crash, pool, way):
    act = CRASHES[crash]
    dataset = smr.read(make_shards(tmp_path / "in", [20] * 4)).map(lambda s: act() if s["cls"] == b"33" else upper(s))
    client = request.getfixturevalue("client") if way == "remote" else None
    timeout = 1.5 if crash == "timeout" else None
    report = dataset.write(tmp_path / "out", max_failures=1, pool=pool, timeout=timeout, client=client)
    assert read_tars(tmp_path / "out") == [upper(sample) for sample in captions(range(80)) if sample["cls"] != b"33"]
    (sample,) = quarantined(tmp_path / "out")
    assert (report.failed, sample["__key__"]) == (1, "s00033") and crash in sample["error.json"]["error"]
    until(lambda: not client or not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_without_a_budget_a_deadly_sample_is_named(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [20] * 2)).map(
        lambda s: ctypes.string_at(0) if s["cls"] == b"33" else s
    )
    with pytest.raises(smr.ShardmrError, match=r'"s00033" of .*in-001.*SIGSEGV'):
        dataset.write(tmp_path / "out")


def test_a_child_is_held_to_its_workers_memory_limit(tmp_path):
    def greedy(sample):
        if sample["cls"] == b"3":
            held = b"x" * 700_000_000
            time.sleep(60 + len(held) * 0)
        return sample

    with plain_cluster(tmp_path, 1, "--memory-limit", "400MB", is_full=True) as client:
        workers = client.nthreads()
        report = (
            smr.read(make_shards(tmp_path / "in", [6]))
            .map(greedy)
            .write(tmp_path / "out", client=client, max_failures=1)
        )
        assert client.nthreads() == workers
    assert report.written == 5 and "out of memory" in quarantined(tmp_path / "out")[0]["error.json"]["error"]


def test_status_shows_the_ledger_from_storage_during_and_after_a_job(tmp_path, client):
    def gated(sample):
        if sample["cls"] == b"0":
            until((tmp_path / "go").exists)
        return [sample, {**sample, "__key__": sample["__key__"] + "b"}][: int(sample["cls"]) % 3]

    dataset = smr.read(make_shards(tmp_path / "in", [4, 4])).map(failing_on(5)).flat_map(gated)
    job = dataset.submit(tmp_path / "out", client=client, max_failures=1)
    until(lambda: job.status().shards_done)
    during = json.loads(cli("status", tmp_path / "out", "--json").stdout)
    assert (during["state"], during["shards"], during["shards_done"], during["read"]) == ("running", 2, 1, 4)
    assert "unfinished job (running)" in cli("check", tmp_path / "out", status=1).stdout
    (tmp_path / "go").touch()
    assert keys(job.result().dataset) == ["s00001", "s00002", "s00002b", "s00004", "s00007"]
    text = cli("status", tmp_path / "out", "--shards").stdout
    assert "done: 2 of 2 shards" in text and "8 read + 1 added = 5 written + 3 filtered + 1 failed" in text
    assert "in-001.tar: 4 read = 2 written + 1 filtered + 1 failed" in text
