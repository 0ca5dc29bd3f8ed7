"""What each format version stored must open, whole, in every later release. Never regenerate these fixtures."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_rows
from support import INLINE, captions, cli, plain

import shardmr as smr
from shardmr.formats.lossless import from_sample
from shardmr.ops.near.signatures import of_text, of_vector
from shardmr.storage import index
from shardmr.storage.commits import load_commit
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "v1", tmp_path / "stored")


def test_a_jobs_folder_reads_checks_and_resumes(stored):
    job = stored / "job"
    assert plain(smr.read(job)) == captions([n for n in range(14) if n != 4])
    assert "3 against commit records" in cli("check", job).stdout
    assert "14 read = 13 written + 0 filtered + 1 failed" in cli("status", job).stdout
    (failed,) = smr.read(job / ".shardmr" / "failed").decode()
    assert (failed["cls"], failed["error.json"]["error"]) == (4, "ValueError: unlucky")
    again = smr.from_items(captions(range(14)), samples_per_shard=5).write(job, version=1, retry_failed=True, **INLINE)
    assert (again.shards_reused, again.written) == (2, 14)


@pytest.mark.parametrize(
    ("source", "file", "size"), [("job", "loader.json", 3), ("foreign.tar", "foreign-loader.json", 1)]
)
def test_a_loader_state_continues_with_the_same_batches(stored, source, file, size):
    saved = json.loads((stored / file).read_text())
    loader = smr.read(stored / source).to_tuple("__key__").loader(size, workers=0, format="numpy")
    loader.load_state_dict(saved["state"])
    assert [keys for (keys,) in loader] == saved["then"][0]
    assert [len(keys) for (keys,) in loader] == list(map(len, saved["then"][1]))  # in today's order


@pytest.mark.parametrize(("name", "done"), [("finished", 20), ("stopped", 18)])
def test_a_manifest_of_format_2_has_the_commits_of_the_records(tmp_path, name, done):
    shutil.unpack_archive(FIXTURES / "v3" / "manifests-2.tar.xz", tmp_path)
    folder = Folder(Location.of(tmp_path / name))
    listed = {shard: folder.table.get(number)._replace(seconds=0) for shard, number in folder.listed.items()}
    assert listed == {shard: load_commit(folder.location / shard)._replace(seconds=0) for shard in folder.recorded}
    again = smr.from_items(captions(range(20)), samples_per_shard=1).write(tmp_path / name, version=1, **INLINE)
    assert (len(listed), again.shards_reused, again.written) == (done, done, 20)


def test_a_cached_index_is_used(stored):
    dataset = smr.read(stored / "foreign.tar", cache_dir=stored / "cache")
    dataset.count()
    (file,) = stored.glob("cache/index/*.json")
    shutil.copyfile(stored / "foreign-index.json", file)
    written = file.stat().st_mtime_ns
    (batch,) = dataset.loader(3, shuffle=False, format="numpy")
    assert (batch["cls"], file.stat().st_mtime_ns) == ([b"0", b"1", b"2"], written)


def test_a_shared_index_spares_the_scan(stored, web, monkeypatch):
    monkeypatch.setattr("shardmr.storage.claims.QUICK_BYTES", 0)
    shutil.copyfile(stored / "foreign.tar", stored / "first.tar")
    shutil.copytree(FIXTURES / "v3" / "shared-index-1", stored / ".shardmr" / "index")
    scanned, scan = [], index._scan
    (stored / "sizes.json").write_text('{"first.tar": 3}')  # the first shard with a claim is always scanned, as a check
    monkeypatch.setattr(index, "_scan", lambda shard, *rest: scanned.append(shard.location.name) or scan(shard, *rest))
    (batch,) = smr.read(f"{web.url}/stored/{{first,foreign}}.tar").loader(6, shuffle=False, format="numpy", workers=0)
    assert batch["cls"] == [b"0", b"1", b"2"] * 2 and scanned == ["first.tar"]


def test_a_checkpoint_restores(stored):
    import torch

    def train_fn(context):
        model, loader = torch.nn.Linear(1, 1, bias=False), context.loader(3, workers=0)
        return context.restore(model=model), model.weight.item(), loader.step

    assert smr.train(train_fn, smr.read(stored / "job"), checkpoint=stored / "run", **INLINE).result == (
        {"best": 2},
        0.5,
        1,
    )


def test_a_cache_at_a_path_gives_its_values_back(stored):
    first, second = map(from_sample, smr.read(stored / "cached"))
    assert first.pop("jpg").tolist() == [[1, 0], [0, 1]] and second == (1.5, [None])
    assert first == {"__key__": "000000000", "txt": "a", "cls": 1, "json": {"b": [2]}, "bin": b"x"}


def test_a_jobs_view_is_saved_as_a_page(stored):
    cli("status", stored / "watched", "--html", stored / "job.html")
    (view,) = stored.glob("watched/.shardmr/jobs/*.view.json")
    assert json.dumps(json.loads(view.read_text())["stages"]) in (stored / "job.html").read_text()


def test_a_cache_of_format_2_keeps_kinds_and_dtypes():
    (sample,) = smr.read(FIXTURES / "v2" / "cache-2.tar").map(from_sample).batch(1, format="torch")
    assert (sample["pose"].shape, str(sample["half"].dtype)) == ((1, 2, 2, 3), "torch.bfloat16")


def test_a_cache_of_format_3_keeps_audio_and_clips():
    (sample,) = smr.read(FIXTURES / "v2" / "cache-3.tar").map(from_sample)
    assert (smr.audio.rate_of(sample["wav"]), len(sample["wav"])) == (8000, 80)
    (batch,) = smr.read(FIXTURES / "v2" / "cache-3.tar").map(from_sample).batch(1, format="torch")
    assert batch["mp4"].shape == (1, 3, 2, 4, 4)


def test_failed_samples_of_a_stored_job_are_retried_alone_and_its_card_opens(tmp_path):
    job = shutil.copytree(FIXTURES / "v2" / "retry-1", tmp_path / "job")
    assert "ValueError (1)" in cli("status", job, "--html", tmp_path / "a.html").stdout
    assert '"cells": "f"' in (tmp_path / "a.html").read_text()
    calls = []
    dataset = smr.from_items(captions(range(4))).map(lambda sample: calls.append(sample["cls"]) or sample)
    report = dataset.write(job, version=1, retry_failed=True, **INLINE)
    assert calls == [b"2"] and plain(report.dataset) == captions(range(4))


def test_a_stored_table_gives_its_values_back_and_is_reused(tmp_path):
    table = shutil.copytree(FIXTURES / "v2" / "table-1", tmp_path / "table")
    (row,) = smr.from_table(table)
    assert (row["txt"], row["json"], row["emb.npy"].dtype, row["emb.npy"].tolist()) == ("a", {"b": [1]}, "f2", [[1, 2]])
    items = [{"txt": "a", "json": {"b": [1]}, "emb.npy": np.array([[1, 2]], "f2")}]
    assert smr.from_items(items).write_table(table, **INLINE).shards_reused == 1


def test_signatures_stay_the_same_since_they_decide_which_near_duplicates_are_kept():
    signatures = of_text("One fish, two fish; red fish, blue fish. दिन") + of_vector(np.arange(-5, 9))
    assert hashlib.sha256(signatures).hexdigest()[:16] == "5d455960af4ef670"


@pytest.mark.parametrize("name", ["list.tar", "cache-5.tar"])
def test_a_stored_row_has_its_lists(name):
    (row,) = smr.read(stored_rows.FOLDER / name).map(from_sample).decode(only="npy")
    numbers = list(map(int, row["__keys__"]))
    assert len(numbers) > 2 and row["score"] == [n / 2 for n in numbers] and row["segments.npy"].max() == len(numbers)
    assert row["1.jpg"] == [b"%d" % n if n % 4 > 1 else None for n in numbers]


def test_a_state_with_limits_goes_on_with_the_same_rows():
    saved = json.loads((stored_rows.FOLDER / "states.json").read_text())
    for name, feed in stored_rows.feeds().items():
        feed.load_state_dict(saved[name]["state"])
        assert stored_rows.rest_of(feed) == saved[name]["then"]
