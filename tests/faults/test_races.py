"""Two drivers, or one task running twice, leave records that describe the files, however their steps fall."""

import json
import os
import time

import pytest
from support import INLINE, cli, first_time, start_script, until

import shardmr as smr
from shardmr.run.jobs import state_writer
from shardmr.storage import commits
from shardmr.storage.location import Location, PendingFile


def check(output):
    options = json.dumps(output.options.get("storage_options", {}))
    run = cli("check", output.url, "--storage-options", options, "--scheduler", "inline")
    assert "OK: checked 3 shards (3 against" in run.stdout


def test_two_drivers_on_one_output_leave_records_that_describe_the_files(tmp_path, output):
    source = """
        import json, random
        def unrepeatable(sample):
            time.sleep(0.02)
            return {**sample, "txt": os.urandom(random.randrange(2000))}
        open(f"ready{os.getpid()}", "w")
        while len([name for name in os.listdir() if name.startswith("ready")]) < 2:
            time.sleep(0.001)
        print(smr.read("in").map(unrepeatable).write(sys.argv[1], client="inline", **json.loads(sys.argv[2])).written)
    """
    drivers = [start_script(tmp_path, source, output.url, json.dumps(output.options)) for _ in range(2)]
    for driver in drivers:
        out, errors = driver.communicate()
        assert out == "30\n", errors
    check(output)


def test_a_run_that_records_after_another_has_published_does_not_leave_a_false_record(tmp_path, output, monkeypatch):
    publish = PendingFile.publish

    def then_lose_the_race(draft):
        version = publish(draft)
        if draft.location.name == "in-001.tar" and first_time(tmp_path / "raced"):
            draft.location.write((tmp_path / "in" / "in-001.tar").read_bytes())  # the same size, and other bytes
        return version

    monkeypatch.setattr(PendingFile, "publish", then_lose_the_race)
    output.rerun_and_compare()
    assert (tmp_path / "raced").exists()


def test_a_driver_with_other_code_takes_over_and_the_first_stops(tmp_path, on_disk, client):
    def gated(sample):
        (tmp_path / "busy").touch()
        until((tmp_path / "go").exists)
        return sample

    output = on_disk
    first = smr.read(tmp_path / "in").map(gated).submit(output.url, client=client)
    until((tmp_path / "busy").exists)
    output.rerun_and_compare()
    (tmp_path / "go").touch()
    with pytest.raises(smr.ShardmrError, match="taken over"):
        first.result()
    assert output.rerun_and_compare().shards_run == 0


@pytest.fixture
def rival(tmp_path, output, monkeypatch):
    """A second run, which keeps half of the samples, publishes a shard just before the job ends."""
    halved = smr.read(tmp_path / "in").filter(lambda sample: int(sample["cls"]) % 2)
    halved.write(tmp_path / "rival", version=1, **INLINE)
    theirs = Location.of(tmp_path / "rival" / "in-001.tar")
    shard = Location.of(f"{output.url}/in-001.tar", output.options.get("storage_options"))
    close = state_writer.JobStateWriter.close

    def publish_then_close(*arguments):
        if first_time(tmp_path / "published"):
            shard.write(theirs.read())
        close(*arguments)

    monkeypatch.setattr(state_writer.JobStateWriter, "close", publish_then_close)
    return lambda: commits.save_record(shard, *commits.load_record(theirs))


def test_a_job_that_ends_between_a_rivals_shard_and_its_record_reports_that_shard(tmp_path, output, rival, monkeypatch):
    load = commits.load_record

    def look_too_early(shard):
        found = load(shard)
        if (tmp_path / "published").exists() and first_time(tmp_path / "recorded"):
            rival()
        return found

    monkeypatch.setattr(commits, "load_record", look_too_early)
    report = output.dataset.write(output.url, version=1, **INLINE, **output.options)
    assert (report.written, report.filtered) == (25, 5)
    assert len(list(smr.read(output.url, **output.options))) == 25
    check(output)


def test_a_rival_that_dies_before_its_record_fails_the_job_and_a_rerun_mends_it(output, rival, monkeypatch):
    monkeypatch.setattr(state_writer, "_RECORD_SECONDS", 0.2)
    with pytest.raises(smr.ShardmrError, match=r"in-001\.tar was removed or replaced .* Run the job again"):
        output.dataset.write(output.url, version=1, **INLINE, **output.options)
    with pytest.raises(smr.ShardmrError, match="failed"):
        smr.read(output.url, **output.options).count()
    assert output.rerun_and_compare().shards_run == 1


def test_files_written_in_one_tick_of_the_kernels_clock_have_different_versions(tmp_path):
    shard, tick = Location.of(tmp_path / "shard.tar"), time.time_ns()
    with shard.create() as first, shard.create() as second:
        first.write(b"1" * 2**20)
        second.write(b"2" * 2**20)
        for temporary in tmp_path.iterdir():
            os.utime(temporary, ns=(tick, tick))
        assert first.publish() != second.publish() == shard.stat().version
