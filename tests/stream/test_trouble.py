"""Damaged data, bad arguments and states, and stores that fail."""

import io
import logging
import os
import subprocess
import sys
import tarfile
from itertools import islice

import pytest
import stores
from stream_support import HERE, foreign_tar, key_list, keys, run, states, stored
from support import tar_bytes

import shardmr as smr


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def scribble(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"75.txt") + 150] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("kind", "harm"),
    [
        ("tar", cut), ("tar", scribble), ("tar", lambda file: file.write_bytes(b"")),
        ("tar", lambda file: file.write_text("<html>")),
        ("tar.gz", cut), ("parquet", cut), ("jsonl.gz", cut), ("piped", cut),
    ],
)  # fmt: skip
@pytest.mark.parametrize("lanes", [2, 12])
def test_a_damaged_shard_is_an_error_or_is_skipped_alike_on_any_ranks(kind, harm, lanes, tmp_path):
    data = stored(kind, tmp_path / "data", [50] * 3)
    harm(file := sorted((tmp_path / "data").iterdir())[1])
    with pytest.raises(smr.ShardmrError, match=rf'(?s){file.name}.*on_error="skip"'):
        keys(data, 50, 200, lanes=lanes)
    found, (stream,) = keys(data, 120, 10, lanes=lanes, on_error="skip")
    assert {int(key) for key in found} >= {*range(50), *range(100, 150)}
    assert [(own.key, file.name in own.url) for own in stream.failures] == [("", True)]
    first, streams = keys(data, 10, 7, 3, lanes=lanes, on_error="skip")
    assert first + keys(data, 10, 9, 2, states(streams), on_error="skip")[0] == found[:390]


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_bad_row_is_skipped_alone(lanes, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join('{"n": 1}\n' if n != 7 else "{oops\n" for n in range(20)))
    found, (stream,) = keys(smr.from_table(tmp_path / "a.jsonl"), 19, 9, lanes=lanes, on_error="skip")
    assert {int(key) for key in found} == set(range(20)) - {7}
    assert ["line 8" in own.error for own in stream.failures] == [True]


def fails_on_some(sample):
    return 1 / (int(sample["cls"]) % 25) and sample


def dies_on_one(sample):
    return os._exit(3) if sample["cls"] == b"7" else sample


@pytest.mark.parametrize("then", [lambda data: data, lambda data: data.filter(bool)])
def test_a_failing_sample_is_named_and_counts_once_against_the_budget(then, tmp_path):
    data = then(stored("tar", tmp_path / "data", [100]).map(fails_on_some))
    with pytest.raises(smr.ShardmrError, match=r'(?s)sample "\d+" of .*000.tar: ZeroDivision.*on_error="skip"'):
        keys(data, 10, 20, lanes=4)
    found, (stream,) = keys(data, 96, 5, lanes=4, on_error="skip", max_failures=4)
    assert len(set(found)) == 96 and {own.key for own in stream.failures} == {"0", "25", "50", "75"}
    with pytest.raises(smr.ShardmrError, match="failure 4, and more than max_failures"):
        keys(data, 96, 5, lanes=4, on_error="skip", max_failures=3)


def test_a_sample_that_kills_its_worker_is_found(tmp_path):
    data = stored("tar", tmp_path / "data", [12]).map(dies_on_one)
    found, (stream,) = keys(data, 12, 1, lanes=1, on_error="skip", workers=1)
    assert len(set(found)) == 11 and [own.key for own in stream.failures] == ["7"]


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda data: data.filter(lambda sample: False), {}, "let none of"),
        (lambda data: data.map(lambda sample: 1 / 0), {"on_error": "skip"}, "first failure.*ZeroDivision"),
        (lambda data: data.map(lambda sample: 1 / 0), {"on_error": "skip", "max_failures": 5}, "max_failures"),
        (lambda data: data.map(lambda sample: {"ids": []}).pack_sequences("ids", 8), {}, "are empty"),
        (lambda data: smr.from_generator(list), {}, "no sample in a whole pass"),
        (lambda data: smr.from_items([]), {}, "no samples"),
        (lambda data: data.shuffle_all(), {}, "needs all the data"),
        (lambda data: data.distinct("txt").filter(bool), {}, "needs all the data"),
        (lambda data: data.take(5), {}, "steps="),
        (lambda data: data.batch(5), {}, "batches itself"),
        (lambda data: data, {"on_error": "replace"}, '"raise" or "skip"'),
        (lambda data: data, {"max_failures": 3}, 'on_error="skip"'),
        (lambda data: data, {"lanes": 0}, "lanes"),
        (lambda data: smr.mix([data, data], smr.Schedule({5: [1, 1]})), {}, "from 0 on"),
        (lambda data: smr.mix([data, data], smr.Schedule({0: [1, 1], 5: [0, 0]})), {}, "not all 0"),
    ],
)
def test_what_cannot_work_is_an_error_and_no_hang(make, options, words, tmp_path):
    data = stored("tar", tmp_path / "data", [30, 30])
    with pytest.raises(smr.ShardmrError, match=words):
        next(iter(make(data).stream(4, **{"lanes": 4, **HERE, **options})))


def test_a_few_samples_feed_many_lanes():
    assert set(run(smr.range(9).filter(lambda n: n == 4), 96, 1, collate=list)[0]) == {4}


def test_steps_end_it_and_a_break_does_not(tmp_path):
    data = stored("ours", tmp_path / "data", [40])
    stream = data.stream(4, steps=6, collate=key_list, **HERE)
    found = [*islice(stream, 2), *stream]
    assert (len(stream), stream.step, list(stream)) == (6, 6, [])
    assert [key for batch in found for key in batch] == keys(data, 24, 1)[0]
    with pytest.raises(TypeError, match="steps="):
        len(data.stream(4))


@pytest.mark.parametrize("kind", ["tar", "ours", "jsonl", "parquet", "tar.gz"])
def test_a_state_is_refused_on_other_data_and_taken_on_a_copy(kind, tmp_path):
    data = stored(kind, tmp_path / "data", [40] * 4, "a")
    state = states(keys(data, 5, 3, lanes=2)[1])
    assert keys(stored(kind, tmp_path / "copy", [40] * 4, "a"), 5, 9, 1, state)[0] == keys(data, 5, 9, 1, state)[0]
    for at, other in enumerate([([40] * 5, "a"), ([40] * 4, "b"), ([41] * 4, "a")]):
        changed = stored(kind, tmp_path / str(at), *other)
        with pytest.raises(smr.ShardmrError, match=r"other data|has changed"):
            keys(changed, 5, 9, 1, state)
        assert {key[0] for key in keys(changed, 5, 9, 1, state, strict=False)[0]} == {other[1]}


def test_a_state_that_does_not_fit_says_why(tmp_path):
    data = stored("items", tmp_path / "data", [40])
    (first, second), later = states(keys(data, 2, 3, 2, lanes=4)[1]), states(keys(data, 2, 4, 2, lanes=4)[1])
    for state, other, options, words in [
        ([first, second], data, {"lanes": 8}, "lanes=4"),
        ([first, second], data, {"buffer": 10**6}, "buffer="),
        ([first, second], data.filter(lambda sample: True), {}, "other ops"),
        (first, data, {}, "states of all"),
        ([first, later[1]], data, {}, "different streams or steps"),
        (data.loader(2).state_dict(), data, {}, "not a stream's state"),
        ({**first, "format": 2}, data, {}, "newer"),
    ]:
        with pytest.raises(smr.ShardmrError, match=words):
            other.stream(2, **options).load_state_dict(state)
    data.stream(2, rank=0, world_size=2).load_state_dict(first)


def test_what_a_function_logs_to_does_not_make_it_another_op():
    calls = []

    def above(least):
        return smr.range(50).filter(lambda n: calls.append(n) or n > least)

    state = states(run(above(3), 2, 2, lanes=2, collate=list)[1])
    run(above(3), 2, 2, 1, state, collate=list)
    with pytest.raises(smr.ShardmrError, match="other ops"):
        run(above(4), 2, 2, 1, state, collate=list)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_a_tar_whose_samples_lie_apart_gives_whole_samples(suffix, tmp_path):
    with tarfile.open(tmp_path / f"a.{suffix}", "w:gz" if "gz" in suffix else "w") as tar:
        for field in ("txt", "cls"):
            for number in range(30):
                tar.addfile(tarfile.TarInfo(f"{number}.{field}"), io.BytesIO())
    found = run(smr.read(tmp_path), 30, 3, lanes=3, collate=list)[0]
    assert {(len(sample), sample["__key__"]) for sample in found} == {(4, str(n)) for n in range(30)}


def test_tars_within_samples_are_not_taken_for_samples(tmp_path):
    foreign_tar(tmp_path / "inner", range(100, 130))
    members = [(f"{n}.bin", (tmp_path / "inner").read_bytes()) for n in range(8)]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    assert set(keys(smr.read(tmp_path / "a.tar"), 8, 9, lanes=5)[0]) == set(map(str, range(8)))


def test_only_the_shards_in_use_are_asked_for_and_ranks_fetch_nothing_twice(web, tmp_path):
    stored("tar", tmp_path / "data", [300] * 10)
    far = smr.read([f"{web.url}/data/{n % 10:03d}.tar?{n}" for n in range(5000)])
    keys(far, 4, 1, lanes=4)
    assert len({path for path, _ in web.requests}) <= 8
    web.sent, data = 0, smr.read(f"{web.url}/data/{{000..009}}.tar")
    found = keys(data, 25, 30, 4, lanes=4, buffer=2**19)[0]
    assert web.sent < 1.1 * sum(file.stat().st_size for file in (tmp_path / "data").iterdir())
    assert found == keys(smr.read(tmp_path / "data"), 100, 30, lanes=4, buffer=2**19)[0]


@pytest.mark.parametrize("kind", ["tar", "ours", "jsonl", "parquet"])
def test_a_resume_fetches_only_where_it_stands(kind, web, tmp_path):
    stored(kind, tmp_path / "data", [3000])
    name = {"ours": "out/000.tar"}.get(kind, f"000.{kind}")
    data = (smr.read if name.endswith("tar") else smr.from_table)(f"{web.url}/data/{name}")
    found, streams = keys(data, 100, 25, lanes=1, buffer=10**5)
    state, web.requests[:] = states(streams), []
    assert keys(data, 10, 1, 1, state)[0] == keys(data, 2510, 1, lanes=1, buffer=10**5)[0][2500:]
    web.sent = 0
    keys(data, 10, 1, 1, state)
    assert web.sent < 0.5 * (tmp_path / "data" / name).stat().st_size and len(set(found)) == 2500


def test_trouble_with_storage_is_retried_and_never_skipped(web, tmp_path):
    local = stored("tar", tmp_path / "data", [200] * 3)
    data, web.faults = smr.read(f"{web.url}/data/{{000..002}}.tar"), [503, ("cut", 5000), 500, ("cut", 100)]
    assert keys(data, 50, 8, lanes=2, on_error="skip")[0] == keys(local, 50, 8, lanes=2)[0]
    with pytest.raises(smr.ShardmrError, match=r"003\.tar"):
        keys(smr.read([f"{web.url}/data/{n % 4:03d}.tar" for n in range(40)]), 50, 200, lanes=2, on_error="skip")


@pytest.mark.parametrize("counted", [True, False])
def test_a_request_that_stalls_is_sent_again(web, tmp_path, counted):
    local, web.faults = stored("tar", tmp_path / "data", [200]), ["stall"]
    assert keys(smr.read(f"{web.url}/data/000.tar"), 50, 2, lanes=2)[0] == keys(local, 50, 2, lanes=2)[0]
    assert not web.faults and not web.released.is_set()


def test_a_server_without_ranges_feeds_more_lanes_than_a_client_has_connections(web, tmp_path):
    stored("tar", tmp_path / "data", [3] * 120)
    web.ranges = False
    assert len(set(keys(smr.read(f"{web.url}/data/{{000..119}}.tar"), 120, 3, lanes=120)[0])) == 360


@pytest.mark.parametrize("kind", ["tar", "ours", "parquet"])
def test_a_bucket_gives_the_sequence_of_a_disk(kind, bucket, tmp_path):
    local, folder = stored(kind, tmp_path / "data", [60] * 3), tmp_path / "data" / ("out" if kind == "ours" else "")
    bucket.upload(folder, "data")
    remote = (smr.from_table if kind == "parquet" else smr.read)(f"{bucket.url}/data/", storage_options=bucket.options)
    assert keys(remote, 40, 5, lanes=4)[0] == keys(local, 40, 5, lanes=4)[0]


def test_ranks_that_do_not_divide_the_lanes_are_told(caplog):
    with caplog.at_level(logging.WARNING, "shardmr"):
        run(smr.range(50), 1, 1, 7, lanes=10, collate=list)
    assert "lanes=14" in caplog.text


@pytest.mark.parametrize("kind", ["tar", "parquet", "jsonl"])
def test_the_hub_gets_few_requests_for_a_file_however_many_blocks_are_read(kind, tmp_path):
    local = stored(kind, tmp_path / "hub", [300] * 4)
    with stores.hub(tmp_path / "hub") as hub:
        remote = (smr.read if kind == "tar" else smr.from_table)(hub.store.url, storage_options=hub.store.options)
        assert keys(remote, 100, 24, lanes=8, buffer=2**18)[0] == keys(local, 100, 24, lanes=8, buffer=2**18)[0]
        assert sum("/resolve/" in path for path, _ in hub.requests) <= 3 * 4 < len(hub.downloads.requests)


@pytest.mark.parametrize("end", ["batches.close()", "pass"])
def test_a_script_exits_cleanly_while_its_lanes_are_reading(end, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number in range(4):
        pq.write_table(pa.table({"text": [f"{n} " * 900 for n in range(8000)]}), tmp_path / f"{number}.parquet", 1000)
    script = f"""
import shardmr as smr
batches = iter(smr.from_table(".").stream(64, workers=0, format="numpy"))
[next(batches) for _ in range(20)]
{end}
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
