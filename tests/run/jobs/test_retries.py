import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INLINE, captions, keys, make_shards, read_tars, shard_bytes, write_tar

import shardmr as smr

bad, calls = set(), []


def flaky(sample):
    calls.append(number := int(sample["cls"]))
    if number in bad:
        raise KeyError(number)
    return sample


def run(dataset, out, failing=(), **options):
    bad.clear(), bad.update(failing), calls.clear()
    return dataset.write(out, **{"max_failures": 99, "version": 1, **INLINE, **options})


@settings(max_examples=25)
@given(st.sets(st.integers(0, 11)), st.sets(st.integers(0, 11)), st.sampled_from([None, 3]), st.booleans())
def test_retries_run_only_the_failed_samples_and_end_as_a_clean_run(
    tmp_path_factory, first, second, threads, is_zipped
):
    folder = tmp_path_factory.mktemp("retry")
    dataset = (
        smr.read(make_shards(folder / "in", [7, 5]))
        .filter(lambda sample: sample["cls"] != b"3", name="three")
        .map(flaky, threads)
        .flat_map(lambda sample: [{"cls": sample["cls"]}] * (int(sample["cls"]) % 3))
        .random_map(lambda sample, rng: {**sample, "txt": str(rng.random())})
    )
    name, columns = "%d.tar" + ".gz" * is_zipped, {"columns": {"label": "cls"}}
    clean = run(dataset, f"{folder}/clean/{name}", **columns)
    run(dataset, f"{folder}/out/{name}", first, **columns)
    report = run(dataset, f"{folder}/out/{name}", second, retry_failed=True, **columns)
    assert sorted(calls) == sorted(first - {3}) and report.failed == len(left := first & second - {3})
    assert report.failures_by_cause == ({"KeyError": len(left)} if left else {})
    report = run(dataset, f"{folder}/out/{name}", retry_failed=True, **columns)
    assert sorted(calls) == sorted(left) and report.filtered_by == {"three": 1}
    assert (report.read, report.added, report.written, report.filtered) == (
        12,
        clean.added,
        clean.written,
        clean.filtered,
    )
    assert [file.read_bytes() for file in sorted(folder.glob("out/*.tar*"))] == [
        file.read_bytes() for file in sorted(folder.glob("clean/*.tar*"))
    ]
    assert report.dataset.to_table() == clean.dataset.to_table()


def test_a_row_whose_file_was_missing_goes_back_to_its_place(tmp_path):
    (tmp_path / "a.csv").write_text("cls,path\n" + "".join(f"{n},{n}.bin\n" for n in range(6)))
    for n in (0, 2, 3, 5):
        (tmp_path / f"{n}.bin").write_text("x")
    dataset = smr.from_table(tmp_path / "a.csv", files={"bin": "path"}).map(flaky)
    assert run(dataset, tmp_path / "out", {3}).failures_by_cause == {"bad row": 2, "KeyError": 1}
    (tmp_path / "1.bin").write_text("x")
    assert run(dataset, tmp_path / "out", retry_failed=True).failed == 1 and calls == [1, 3]
    assert [int(sample["cls"]) for sample in read_tars(tmp_path / "out")] == [0, 1, 2, 3, 5]


def test_a_retry_that_stops_resumes_without_the_finished_samples(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [6])).map(flaky)
    run(dataset, tmp_path / "out", {2})
    with pytest.raises(smr.ShardmrError, match="s00002"):
        run(dataset, tmp_path / "out", {2}, retry_failed=True, max_failures=0)
    assert run(dataset, tmp_path / "out").written == 6 and calls == [2]
    assert read_tars(tmp_path / "out") == captions(range(6)) and not list(tmp_path.glob("out/.shardmr/retry/*"))


@pytest.mark.parametrize("change", ["input", "code", "output", "batches", "keep"])
def test_a_whole_shard_is_redone_where_a_merge_could_be_wrong(tmp_path, change, limit):
    dataset = smr.read(make_shards(tmp_path / "in", [6])).map(flaky)
    dataset = dataset.map_batches(lambda batch: batch, 2) if change == "batches" else dataset
    run(dataset, out := tmp_path / "out", {2})
    if change == "input":
        write_tar(tmp_path / "in/in-000.tar", captions(range(6), 600))
    if change == "output":
        (out / "in-000.tar").write_bytes((out / "in-000.tar").read_bytes().replace(b"caption 4", b"caption X"))
    options = {"code": {"version": 2}, "keep": {"version": 2, "existing": "keep"}}.get(change, {})
    run(dataset, out, retry_failed=True, **options)
    assert calls == ([2] if change == "keep" else [*range(6)]) and read_tars(out) == read_tars(tmp_path / "in")


def test_a_shard_added_in_the_middle_leaves_numbered_outputs_alone(tmp_path):
    make_shards(tmp_path / "in", [2, 2, 2])
    run(dataset := smr.read(tmp_path / "in").map(flaky), f"{tmp_path}/out/%d.tar")
    write_tar(tmp_path / "in/in-000a.tar", captions([9]))
    assert run(dataset, f"{tmp_path}/out/%d.tar").written == 7 and calls == [9]
    assert run(dataset, f"{tmp_path}/out/%d.tar").shards_run == 0
    assert keys(read_tars(tmp_path / "out"))[-1] == "s00009"


def test_parallel_calls_take_effect_in_a_job_and_change_no_byte(tmp_path, client):
    def meeting(sample):
        vars(threading).setdefault("meeting", threading.Barrier(4)).wait(60)
        return sample

    def dataset(*map_arguments):
        kept = smr.read(tmp_path / "in").filter(lambda sample: int(sample["cls"]) % 3).map(*map_arguments)
        return kept.random_map(lambda sample, rng: {**sample, "txt": str(rng.random())})

    make_shards(tmp_path / "in", [12])
    dataset(meeting, 4).write(tmp_path / "a", client=client)
    dataset(dict).write(tmp_path / "b", **INLINE)
    dataset(dict, smr.AUTOTUNE).write(tmp_path / "c", timeout=60, **INLINE)
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b") == shard_bytes(tmp_path / "c")


def test_named_filters_are_counted_wherever_they_stand(tmp_path):
    data = smr.read(make_shards(tmp_path / "in", [5, 5])).filter(lambda s: int(s["cls"]) > 2, name="low")
    data = data.filter(lambda s: s["cls"] != b"9").filter(lambda s: int(s["cls"]) % 2, name="even")
    for n, dataset in enumerate([data, data.shuffle_all(), data.skip(0), data.where(lambda c: c["cls"] > 0)]):
        report = dataset.write(tmp_path / str(n), **INLINE)
        assert (report.filtered, report.filtered_by) == (7, {"even": 3, "low": 3}) and "low (3)" in str(report)
    record = json.loads((tmp_path / "0/.shardmr/in-000.tar.json").read_text())
    assert record["ledger"]["tallies"] == {"filtered: low": 3, "filtered: even": 1}


def test_an_anti_join_keeps_the_samples_without_a_match(tmp_path):
    data = smr.read(make_shards(tmp_path / "in", [3, 3]))
    report = data.join({"key": ["s00001", "s00001", "s00004", "x"]}, how="anti").write(tmp_path / "out", **INLINE)
    assert read_tars(tmp_path / "out") == captions([0, 2, 3, 5]) and (report.filtered, report.added) == (2, 0)
    assert list(data.join(data, how="anti")) == []
