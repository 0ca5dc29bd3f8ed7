"""What a stage stores lasts one run, and `take`, `skip`, `mix` and `group_by` run as a job's other ops do."""

import gc
import sys

import numpy as np
import pytest
import torch
from support import INLINE, captions, keys, make_shards, photo, read_tars, start_script, until

import shardmr as smr
from shardmr.device import Normalize, RandomHorizontalFlip

HERE = {"workers": 0, "format": "numpy", "drop_last": False}


@pytest.fixture
def data(tmp_path):
    return smr.read(make_shards(tmp_path / "in", [5] * 4))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMR_SCRATCH", str(folder := tmp_path / "scratch"))
    return folder


def loaded(loader):
    return sorted(key for batch in loader for key in batch["__key__"])


def picky(sample):
    if sample["__key__"] == "s00003":
        raise ValueError("bad")
    return sample


def test_the_users_code_runs_again_for_each_loader_unless_it_is_named(data, tmp_path):
    def is_allowed(sample):
        return sample["__key__"] not in (tmp_path / "blocked").read_text()

    held = []
    for blocked, left in (("s00000", 19), ("s00000 s00001 s00002", 17)):
        (tmp_path / "blocked").write_text(blocked)
        held.append(data.filter(is_allowed).loader(1, **HERE))
        assert len(held[-1]) == left
        assert len(set(loaded(data.loader(1, weights=is_allowed, **HERE)))) == left
        assert data.map(lambda own: {"ok": is_allowed(own)}).where(lambda columns: columns["ok"]).count() == left
        assert data.with_columns(ok=is_allowed).where(lambda columns: columns["ok"]).count() == 19
        assert data.with_columns(ok=is_allowed, version=left).where(lambda columns: columns["ok"]).count() == left


def test_a_stored_stage_resumes_in_another_run_and_goes_with_its_loader(data, scratch, capsys):
    def make():
        return data.flat_map(lambda own: [{"cls": 0}, {"cls": 1}]).loader(4, **HERE)

    first = make()
    next(batches := iter(first))
    state, rest = first.state_dict(), [batch["__key__"] for batch in batches]
    assert len(list(scratch.iterdir())) == 1 and str(scratch) in capsys.readouterr().err
    del first, batches
    gc.collect()
    assert not list(scratch.iterdir())
    (second := make()).load_state_dict(state)
    assert [batch["__key__"] for batch in second] == rest


RANK = """
import os, sys, time, shardmr as smr
from support import until
def noted(sample):
    with open("calls", "a") as file:
        file.write("x")
    return [sample]
open(f"started{sys.argv[1]}", "w").close()
until(lambda: os.path.exists("started0") and os.path.exists("started1"))
data = smr.read("in/").flat_map(noted).filter(noted)
loader = data.loader(2, workers=0, format="numpy", rank=int(sys.argv[1]), world_size=2)
while True:
    open(f"done{sys.argv[1]}", "a").write("x" * (sum(1 for _ in loader) == 5))
    time.sleep(0.05)
"""


def test_ranks_do_the_work_once_and_a_kill_leaves_nothing(data, tmp_path, scratch, support_in_scripts):
    def epochs(rank):
        return len(file.read_text()) if (file := tmp_path / f"done{rank}").exists() else 0

    ranks = [start_script(tmp_path, RANK, 0)]
    try:
        until((tmp_path / "started0").exists)  # it has read its script, which is now written again
        ranks.append(start_script(tmp_path, RANK, 1))
        until(lambda: (epochs(0) and epochs(1)) or any(rank.poll() for rank in ranks))
        assert not [rank.stderr.read() for rank in ranks if rank.poll()]
        assert len((tmp_path / "calls").read_text()) == 2 * 20
        ranks[0].kill()
        so_far = epochs(1)
        until(lambda: epochs(1) > so_far + 15)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    until(lambda: not list(scratch.iterdir()))


@pytest.mark.parametrize(
    ("make", "written"),
    [
        (lambda data: data.map(picky).skip(1), 18),
        (lambda data: data.map(picky).take(12), 11),
        (lambda data: data.filter(picky).take(12), 12),
        (lambda data: smr.mix([data.map(picky)]), 19),
        (lambda data: data.group_by("__key__", lambda group: picky(group[0])), 19),
        (lambda data: data.group_by("__key__", lambda group: picky(group[0]), ordered=False), 19),
    ],
)
def test_they_stay_parallel_and_obey_the_failure_budget(make, written, data, tmp_path, client):
    with pytest.raises(smr.ShardmrError, match="s00003"):
        make(data).write(tmp_path / "out", **INLINE)
    report = make(data).write(tmp_path / "out", max_failures=1, client=client)
    assert (report.read, report.written, report.failed) == (
        20,
        written,
        1,
    ) and report.shards_run + report.shards_reused > 2
    assert keys(smr.read(tmp_path / "out/.shardmr/failed")) == ["s00003"]


def test_take_reads_little_more_than_it_needs(tmp_path):
    seen = []
    data = smr.read(make_shards(tmp_path / "in", [4] * 30)).filter(lambda own: not seen.append(own["__key__"]))
    assert data.take(6).write(tmp_path / "out", version=1, **INLINE).filtered == 114 and len(seen) <= 12


def test_one_named_file_gets_one_shard_and_a_shorter_take_leaves_no_stale_one(data, tmp_path):
    data.take(12).write(tmp_path / "one.tar", **INLINE)
    assert read_tars(tmp_path / "one.tar") == captions(range(12))
    for count in (12, 3):
        data.take(count).write(tmp_path / "out", existing="overwrite", **INLINE)
    assert read_tars(tmp_path / "out") == captions(range(3))


def test_draws_and_packed_rows_after_take_are_those_of_a_loop(tmp_path):
    def drawn(sample, rng):
        return {"ids.npy": np.append(sample["ids.npy"], rng.integers(99))}

    texts = smr.from_items([{"ids.npy": np.arange(n)} for n in range(1, 20)], samples_per_shard=5)
    rows = texts.random_map(drawn).take(13).pack_sequences("ids.npy", 16)
    written = rows.write(tmp_path, **INLINE).dataset.decode()
    assert [(row["__key__"], row["ids.npy"].tolist()) for row in written] == [
        (row["__key__"], row["ids.npy"].tolist()) for row in rows
    ]


def test_a_filter_after_a_mix_lowers_the_weight_of_what_it_drops():
    ours, theirs = (smr.from_items([{"cls": n, "of": name} for n in range(40)]) for name in "ab")
    mixed = smr.mix([ours, theirs, ours.take(1).map(lambda own: {**own, "of": "c"})], [40, 40, 1])
    kept = mixed.filter(lambda own: own["of"] == "a" or (own["of"] == "b" and own["cls"] < 10))
    assert sorted(name for batch in kept.loader(5, **HERE) for name in batch["of"]) == ["a"] * 40 + ["b"] * 10


def test_get_and_subset_work_on_a_mix(data):
    mixed = smr.mix([data, smr.from_items([{"__key__": "other", "cls": 1}])], [20, 1], until="all").decode()
    assert mixed.get("other")["cls"] == 1 and set(keys(mixed.subset(["s00002", "other"]))) == {"s00002", "other"}
    with pytest.raises(smr.ShardmrError, match=r"subset.* has no samples to mix"):
        keys(mixed.subset(["s00002"]))


@pytest.mark.parametrize("make", [lambda data: data.filter(picky), lambda data: data.map(picky).filter(bool)])
def test_a_loaders_filter_leaves_out_bad_samples_within_the_budget(make, data):
    loader = make(data).loader(4, on_error="replace", **HERE)
    assert len(loaded(loader)) == 19 and [failure.key for failure in loader.failures] == ["s00003"]
    with pytest.raises(smr.ShardmrError, match="s00003"):
        list(make(data).loader(4, on_error="replace", max_failures=0, **HERE))


def test_packing_leaves_out_bad_samples(data):
    rows = data.map(picky).map(lambda own: {"ids.npy": np.ones(4, int)}).pack_sequences("ids.npy", 4)
    loader = rows.loader(1, on_error="replace", **HERE)
    assert len(list(loader)) == 19 and [failure.key for failure in loader.failures] == ["s00003"]


def test_on_device_finds_the_images_of_a_custom_collate():
    images = smr.from_items([{"png": photo(8, 9, n)} for n in range(4)]).to_tuple("png")
    options = {"workers": 0, "on_device": [RandomHorizontalFlip(), Normalize()]}

    def stacked(samples):
        return np.stack([image for (image,) in samples])

    assert torch.equal(
        next(iter(images.loader(4, collate=stacked, **options))), next(iter(images.loader(4, **options)))[0]
    )
    with pytest.raises(smr.ShardmrError, match="masks or boxes"):
        list(images.loader(4, collate=lambda samples: (stacked(samples), np.zeros((4, 8, 9))), **options))


def test_a_function_may_name_a_dataset_and_a_column_may_look_into_its_own(data, tmp_path):
    paired = data.map(lambda own: {**own, "first.txt": data.get("s00000")["txt"]})
    assert paired.write(tmp_path / "out", **INLINE).written == 20
    other = smr.read(tmp_path / "out")
    column = other.with_columns(same=lambda own: other.get("s00001")["cls"] == own["cls"])
    assert column.to_table()["same"].to_pylist() == [own["cls"] == other.get("s00001")["cls"] for own in other]


def test_one_long_text_does_not_widen_its_column():
    texts = ["word " * 20_000, *(f"text {n}" for n in range(999))]
    sizes = []

    def is_chosen(columns):
        sizes.append(columns["txt"].nbytes)
        return columns["txt"] == "text 7"

    dataset = smr.from_items([{"txt": text} for text in texts])
    assert dataset.where(is_chosen).count() == 1 and max(sizes) < 10**5
    assert dataset.with_columns(txt="txt").to_table()["txt"].to_pylist() == texts
    assert dataset.describe("txt")["txt"]["distinct"] == 1000


def test_a_job_leaves_a_workers_limits_and_path_as_they_were(data, tmp_path, client, limit, monkeypatch):
    def settings():
        return smr.limits.header_bytes == 12_345, str(tmp_path) in sys.path

    limit("header_bytes", 12_345)
    monkeypatch.syspath_prepend(tmp_path)
    data.map(dict).write(tmp_path / "out", client=client)
    until(lambda: set(client.run(settings).values()) == {(False, False)})


@pytest.mark.parametrize("kind", ["a CSV", "its shards", "a column of it"])
def test_a_tables_numbers_steer_a_loader(kind, tmp_path):
    (tmp_path / "rows.csv").write_text("n,w,word\n" + "20,1,7\n90,0,a\n" * 8)
    rows, length, weights = smr.from_table(tmp_path / "rows.csv"), "n", "w"
    if kind == "its shards":
        rows = rows.write(tmp_path / "out", **INLINE).dataset
    if kind == "a column of it":
        rows, length, weights = rows.with_columns(size=lambda own: int(own["n"]), share="w"), "size", "share"
    batches = list(rows.loader(None, length=length, max_total=200, **HERE))
    assert sorted(batch["n"] for batch in batches) == [["20"] * 8, *[["90"] * 2] * 4]
    assert set(batches[0]) == {"__key__", "__url__", "n", "w", "word"}
    assert [n for batch in rows.loader(4, weights=weights, **HERE) for n in batch["n"]] == ["20"] * 16
    assert len(rows.loader(None, length="word", max_total=16, **HERE)) == 1


def test_a_loader_takes_samples_with_the_same_key(data):
    twice = data.flat_map(lambda own: [own, own])
    items = smr.mix([smr.from_items([{"cls": n} for n in range(20)])] * 2).take(20)
    for dataset in (twice, twice.sort(), items):
        assert loaded(dataset.loader(4, **HERE)) == sorted(keys(dataset))


def test_a_where_that_catches_every_error_still_gets_its_column():
    def is_large(columns):
        try:
            return columns["n"] > 6
        except BaseException:
            return columns["__key__"] != ""

    data = smr.from_items([{"n": n} for n in range(10)], samples_per_shard=4)
    assert [sample["n"] for sample in data.where(is_large)] == [7, 8, 9]
