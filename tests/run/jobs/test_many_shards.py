"""What keeps a job of very many shards quick: its manifest, and the pieces of that while it runs."""

import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, keys, make_shards, until, write_tar

import shardmr as smr
from shardmr.run.jobs import state_writer
from shardmr.storage import commits, job_files
from shardmr.storage.blobs import Blobs
from shardmr.storage.commit_table import CommitTable
from shardmr.storage.commits import Commit, Ledger, Origin, Tallies
from shardmr.storage.location import Location

counts = st.integers(0, 2**50)
any_commits = st.builds(
    Commit, counts, st.text(), st.none() | st.text(), st.sampled_from("ab"),
    st.builds(Ledger, counts, counts, counts, tallies=st.dictionaries(st.text(), counts).map(Tallies)), counts,
    st.builds(Origin, st.text(), st.none() | st.text()), st.sampled_from([(), (("map", "0"),)]), st.just(0.25),
    st.lists(st.tuples(st.text(), st.text(), st.text()), max_size=2).map(tuple), st.none() | st.text(),
)  # fmt: skip


@pytest.fixture
def records_read(monkeypatch):
    read, load = [], job_files.load_commit
    monkeypatch.setattr(job_files, "load_commit", lambda shard: read.append(shard.name) or load(shard))
    return read


@given(st.dictionaries(st.text(), any_commits, max_size=4))
def test_any_commits_come_back_from_a_manifest(tmp_path_factory, made):
    job, table = job_files.JobFiles(Location.of(tmp_path_factory.mktemp("out")), "0"), CommitTable()
    job.save_manifest(made.items())
    assert {name: table.get(number) for name, number in table.add_manifest(job.file("manifest"))} == made


@given(st.lists(st.tuples(st.text(), st.none() | st.text()), max_size=3), st.sampled_from([1, 1001]), st.text())
def test_the_quick_hashes_are_those_that_released_jobs_have(origins, times, name):
    assert commits.short_hash_of_list(iter(origins * times)) == commits.short_hash(origins * times)
    assert job_files.shuffled_place(name) == commits.short_hash(name)


def test_a_reader_opens_the_manifest_alone_and_notices_a_shard_that_changed(tmp_path, records_read):
    out = tmp_path / "out"
    smr.read(make_shards(tmp_path / "in", [1] * 20)).write(out, **INLINE)
    assert len(smr.read(out).loader(1, workers=0)) == 20 and not records_read
    size = os.path.getsize(out / "in-007.tar")
    write_tar(out / "in-007.tar", [{"__key__": key, "cls": b"1"} for key in "xy"])
    found = [batch["__key__"][0] for batch in smr.read(out).loader(1, workers=0, format="numpy")]
    assert sorted(found) == sorted(keys(smr.read(out))) and len(found) == 21
    assert os.path.getsize(out / "in-007.tar") == size and set(records_read) == {"in-007.tar"}


def test_a_stopped_job_and_its_rerun_read_the_pieces_and_not_the_records(tmp_path, monkeypatch, records_read):
    monkeypatch.setattr(state_writer, "_LEAST_PIECE", 1), monkeypatch.setattr(state_writer, "HEARTBEAT_SECONDS", 0.02)
    out, jobs = tmp_path / "out", tmp_path / "out/.shardmr/jobs"

    def stop_at_the_30th(sample):
        if len([*out.glob("*.tar")]) == 30 and not (tmp_path / "gate").exists():
            until(lambda: sum(own.read_text().count('"xxh3') for own in jobs.glob("*.manifest-*")) == 30)
            raise KeyboardInterrupt
        return time.sleep(0.002) or sample

    dataset = smr.read(make_shards(tmp_path / "in", [1] * 40)).map(stop_at_the_30th)
    with pytest.raises(KeyboardInterrupt):
        dataset.write(out, pool=0, **INLINE)
    assert smr.attach(out).status().written == 30
    (tmp_path / "gate").touch()
    report = dataset.write(out, pool=0, **INLINE)
    assert (
        (report.shards_run, report.written) == (10, 40) and not records_read and len([*jobs.glob("*.manifest*")]) == 1
    )


def test_more_shards_than_the_limit_are_refused_before_any_work(tmp_path, monkeypatch):
    shards = make_shards(tmp_path / "in", [1] * 4)
    monkeypatch.setattr(smr.limits, "shards", 3)
    for dataset in (
        smr.read(shards),
        smr.read(f"{shards}/in-{{000..003}}.tar"),
        smr.from_items([{"cls": 1}] * 4, samples_per_shard=1),
    ):
        with pytest.raises(smr.ShardmrError, match=r"has 4 shards, past the limit of 3.*limits\.shards"):
            dataset.write(tmp_path / "out", **INLINE)
    assert not (tmp_path / "out").exists()


@given(st.lists(st.binary(max_size=9) | st.just(b"x" * 70_000), min_size=1), st.lists(st.integers(0, 99)))
def test_spilled_blobs_come_back_in_any_order_while_more_are_added(made, places):
    blobs = Blobs(100)
    for count, blob in enumerate(made, 1):
        blobs.append(blob)
        assert [blobs[at % count] for at in places[:3]] == [made[at % count] for at in places[:3]]
    order = [*range(len(made)), *(at % len(made) for at in places)]
    assert [blobs[at] for at in order] == [made[at] for at in order]


def test_status_says_if_a_finished_job_has_lost_a_shard(tmp_path):
    smr.read(make_shards(tmp_path / "in", [1] * 3)).write(tmp_path / "out", **INLINE)
    assert "missing" not in repr(smr.attach(tmp_path / "out").status())
    (tmp_path / "out/in-001.tar").unlink()
    assert "1 shard went missing, such as in-001.tar" in repr(smr.attach(tmp_path / "out").status())
