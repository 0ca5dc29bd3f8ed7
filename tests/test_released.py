"""What a release computed stays as it was: users' saved states and finished jobs depend on it."""

import datetime
import json
import sys
import tarfile
import uuid
from pathlib import Path

import numpy as np
import pytest
import released_cases_2 as second
import stored_cases_3 as third
from released_cases import DRAWS, JOBS, JOBS_OF_PYTHON_3_11, ORDERS, digest, run_job

import shardmr as smr
from shardmr.common import seeds
from shardmr.loader import batch_builder
from shardmr.loader.device import ops as device_ops
from shardmr.loader.loader import Loader
from shardmr.loader.order import released
from shardmr.loader.state import LoaderState
from shardmr.ops import chain, exchange_ops, fingerprint, per_sample
from shardmr.ops.base import Op

FIXTURES = Path(__file__).with_name("fixtures") / "v1"
DIGESTS = json.loads((FIXTURES / "digests.json").read_text())
RESULTS = json.loads((FIXTURES.with_name("v2") / "results.json").read_text())
THIRD = json.loads((FIXTURES.with_name("v3") / "loader-states.json").read_text())
ALL_JOBS = [*JOBS, *(JOBS_OF_PYTHON_3_11 if sys.version_info[:2] == (3, 11) else ())]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(FIXTURES / "finished-jobs.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("finished"), filter="data")
    return folder


@pytest.fixture
def finished_jobs(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A fresh copy of what commit f8b87fa stored, as the working directory."""
    with tarfile.open(FIXTURES.with_name("v2") / "stored.tar.xz") as archive:
        archive.extractall(folder := tmp_path / "stored", filter="data")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    return folder


@pytest.fixture
def released_order(monkeypatch):
    """Every epoch is as if a release had begun it, and states are saved as it did."""

    def plan(position, shards, size, epoch=None):
        state = released.released_state(released.EpochPlan(shards, size, position.seed, position.epoch), 0, 1)
        return released.ReleasedEpoch(state, shards, size, 1, True)

    monkeypatch.setattr(LoaderState, "plan", plan)
    monkeypatch.setattr(Loader, "state_dict", lambda loader: loader._plan().state(loader.step, loader._position.ranks))


def files_in(folder, pattern):
    return {file: file.stat().st_mtime_ns for file in folder.rglob(pattern)}


@pytest.mark.parametrize("name", ORDERS)
def test_a_loader_has_the_released_order_and_state(name, tmp_path, released_order):
    assert digest(ORDERS[name](tmp_path)) == DIGESTS[name]


@pytest.mark.parametrize("name", DRAWS)
def test_random_draws_are_the_released_ones(name, tmp_path, released_order):
    assert digest(DRAWS[name](tmp_path)) == DIGESTS[name]


@pytest.mark.parametrize("name", ALL_JOBS)
def test_a_job_that_a_release_finished_is_reused(name, finished_jobs):
    report = run_job(name)
    assert (report.reasons, report.shards_run) == ({}, 0) and report.shards_reused


@pytest.mark.parametrize("name", second.STATES)
def test_a_saved_state_finishes_its_epoch_with_the_same_batches(name, stored):
    saved = RESULTS["states"][name]
    assert all(saved["then"]) and second.rest_of_epoch(name, saved["state"]) == saved["then"]


@pytest.mark.parametrize("name", second.STATES)
def test_a_state_of_format_3_finishes_its_epoch_with_the_same_batches(name, stored):
    saved = THIRD["states"][name]
    assert saved["state"]["format"] == 3 and digest(second.rest_of_epoch(name, saved["state"])) == saved["then"]


def test_the_orders_of_format_3_stay(tmp_path):
    assert third.orders(tmp_path) == THIRD["orders"]


@pytest.mark.parametrize("name", second.COLUMNS)
def test_stored_columns_are_read_and_not_computed_again(name, stored):
    before = files_in(stored, "*.columns")
    assert digest(second.COLUMNS[name]().to_table().to_pydict()) == RESULTS["columns"][name]
    is_redone = "table" in name or "near" in name  # a table has moved, and that release's comparison was too loose
    assert files_in(stored, "*.columns") == before or is_redone


@pytest.mark.parametrize("name", second.CACHES)
def test_a_stored_cache_is_reused_and_gives_the_same_values(name, stored):
    before = files_in(stored / "caches", "*.tar")
    assert digest(second.values(second.CACHES[name]())) == RESULTS["caches"][name]
    assert files_in(stored / "caches", "*.tar") == before


@pytest.mark.parametrize("name", second.JOBS)
def test_a_job_that_the_second_release_finished_is_reused(name, stored):
    report = second.run_job(name)
    assert (report.reasons, report.shards_run) == ({}, 0) and report.shards_reused


@pytest.mark.parametrize("name", ["fetch", "fetch and resize"])
def test_the_downloads_of_a_release_outlive_an_edit_of_their_table(name, stored):
    before = {sample["url"]: sample["jpg"] for sample in smr.read(f"out/{name}")}
    header, first, *rest = (stored / "urls.csv").read_text().splitlines()
    (stored / "urls.csv").write_text("\n".join([header, *(row for row in rest if any(url in row for url in before))]))
    second.run_job(name)
    after = {sample["url"]: sample["jpg"] for sample in smr.read(f"out/{name}")}
    assert after == {url: data for url, data in before.items() if url not in first} != {}


def test_typed_members_give_the_values_that_went_in(stored):
    expected = [{"__key__": row["key"], **{name: row[name] for name in row if name != "key"}} for row in second.ROWS]
    assert second.values(smr.read("out/JSON Lines").decode()) == expected
    first, other = second.values(smr.read("out/Parquet"))
    assert (first["price"], other["price"]) == tuple(second.PARQUET["price"])
    assert (first["day"], first["blobs"], other["blobs"]) == ("2024-02-29", *second.PARQUET["blobs"])


def test_a_checkpoint_restores_its_model_and_finishes_its_epoch(stored):
    assert second.run_training() == ({"best": 2}, 0.5, RESULTS["training"])


def test_the_formats_of_version_3_open(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES.with_name("v3") / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    assert third.named_files().shards_run == third.generated().shards_run == 0
    (tmp_path / "a.txt").write_text("b")
    assert third.named_files().shards_run == 1
    assert third.downloads(5).dataset.to_table()["n"].to_pylist() == list("01234")  # its server is gone
    before = files_in(tmp_path / "cache", "*.tar")
    with pytest.raises(smr.ShardmrError, match="more than 8 bits"), smr.TarWriter("cut.tar") as writer:
        writer.write(third.deep_image())
    assert files_in(tmp_path / "cache", "*.tar") == before


def test_an_unfinished_job_array_of_version_3_goes_on(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES.with_name("v3") / "array.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(smr.ShardmrError, match=r"--array=1\)"):
        list(smr.read("out"))
    pieces = smr.from_items([{"cls": n} for n in range(6)], samples_per_shard=2).split(3)
    assert [piece.write("out", client="inline").shards_run for piece in pieces] == [0, 1, 0]
    assert sorted(sample["cls"] for sample in smr.read("out").decode()) == list(range(6))


def test_removals_of_version_3_hold_and_a_killed_one_is_finished(tmp_path, monkeypatch):
    """k1 was removed after the state was saved, and the removal of k4 was killed as it had replaced its shard."""
    with tarfile.open(FIXTURES.with_name("v3") / "removed.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert smr.remove("out", ["k1", "k4"], client="inline").missing == []
    loader = smr.read("out").loader(1, shuffle=False, workers=0, format="numpy")
    loader.load_state_dict(json.loads((tmp_path / "state.json").read_text()), strict=False)
    assert [batch["__key__"][0] for batch in loader] == ["k3", "k5"]
    items = smr.from_items([{"__key__": f"k{n}", "cls": n} for n in range(6)], samples_per_shard=3)
    again = items.write("out", existing="overwrite", client="inline").dataset
    assert [sample["cls"] for sample in again.decode()] == [0, 2, 3, 5]
    tokens = smr.from_items([{"ids.npy": [5, 17, 0]}, {"ids.npy": [9]}]).write_tokens("tokens", client="inline")
    assert tokens.shards_run == 0 and [own["ids.npy"].tolist() for own in tokens.dataset.decode()] == [[5, 17, 0], [9]]


def other_seed(*parts):
    return seeds.seed_of(1, *parts)


@pytest.mark.parametrize(
    ("owner", "name", "value", "case"),
    [
        (released, "_WINDOW_SHARDS", 255, "a job's 420 shards"),
        (released, "_CELL_SAMPLES", 62, "long shards"),
        (released, "_CELL_BYTES", 2**20, "large samples"),
        (released, "_GROUP_BYTES", 2**29, "large samples, batches of 192"),
        (released, "_LEAST_CELL_BYTES", 2**19, "large samples, batches of 300"),
        (released, "_UNPACKED_BYTES", 2**31, "large compressed shards"),
        (released, "growing_edges", lambda total: [0, total], "a job's 12 shards"),
        (released, "permutation", lambda count, seed: np.arange(count), "600 shards"),
        (released.MixSchedule, "is_stratified", False, "a mix until all"),
        (
            released.RankSlice,
            "held_back",
            lambda _, left, world: np.arange(left, world) * 8,
            "evaluation, one sample left",
        ),
        (chain, "seed_of", other_seed, "crop and flip"),
        (per_sample, "seed_of", other_seed, "random_map"),
        (exchange_ops, "seed_of", other_seed, "shuffle_all"),
        (batch_builder, "seed_of", other_seed, "device ops"),
        (device_ops, "seed_of", other_seed, "device ops"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_digests_notice_a_change(monkeypatch, tmp_path, owner, name, value, case):
    monkeypatch.setattr(owner, name, value)
    assert digest((ORDERS | DRAWS)[case](tmp_path)) != DIGESTS[case]


def test_the_finished_jobs_notice_another_id_but_not_another_class_name(request, monkeypatch, finished_jobs):
    request.addfinalizer(lambda: setattr(per_sample.Decode, "__name__", "Decode"))
    per_sample.Decode.__name__ = "Renamed"
    assert run_job("decode").shards_reused == 2
    monkeypatch.setattr(per_sample.Decode, "stable_id", "Renamed")
    with pytest.raises(smr.ShardmrError, match="The code has changed"):
        run_job("decode")
    monkeypatch.setattr(fingerprint, "_RELEASED_NAMES", {})
    assert JOBS["from_torch of an iterable"]().write("out/from_torch of an iterable/", dry_run=True).reasons


def test_no_two_ops_have_one_id():
    def descendants(kind):
        return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]

    ids = [kind.stable_id for kind in descendants(Op)]
    assert len(set(ids)) == len(ids) > 30


def test_a_tables_dates_maps_and_tensors_open_with_their_types(tmp_path):
    import pyarrow.parquet as pq

    smr.read(FIXTURES.with_name("v3") / "table-values.tar.gz").write_table(tmp_path / "out", client="inline")
    day = datetime.date(2024, 5, 1)
    assert pq.read_table(tmp_path / "out").to_pylist() == [{
        "__key__": "000000000", "day": day, "at": datetime.datetime(2024, 5, 1, 12), "clock": datetime.time(1),
        "took": datetime.timedelta(seconds=1.5), "name": uuid.UUID(int=7), "a/b": [("k", {"on": day, "cost": 0.5})],
        "x": [[1], [1]],
    }]  # fmt: skip
