"""Training on a job's output while it runs."""

import os
import signal
from itertools import islice

import pytest
from support import INLINE, first_time, make_shards, start_script, until

import shardmr as smr


def loader_of(dataset, **options):
    noisy = dataset.decode().random_map(lambda sample, rng: {**sample, "json": rng.random()})
    return noisy.to_tuple("cls json").loader(6, format="numpy", **options)


def as_lists(batches):
    return [[part.tolist() for part in batch] for batch in batches]


def test_a_live_run_starts_early_and_gets_the_finished_datasets_batches_though_a_worker_dies(tmp_path):
    def process(sample):
        # The job halts before a fifth of its shards are done, until the trainer has had a batch.
        until(lambda: len(list(tmp_path.glob("out/*.tar"))) < 17 - os.cpu_count() // 2 or (tmp_path / "go").exists())
        if (tmp_path / "go").exists() and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    source = make_shards(tmp_path / "in", [n % 7 + 2 for n in range(100)])
    job = smr.read(source).map(process).submit(tmp_path / "out", pool=0)
    loader = loader_of(job.dataset)
    with pytest.raises(TypeError, match="no length yet") as caught:
        len(loader)
    batches = iter(loader)
    live = [next(batches)]
    assert isinstance(caught.value, smr.ShardmrError) and job.status().shards_done < 20
    state = loader.state_dict()
    (tmp_path / "go").touch()
    live = as_lists([*live, *batches])
    job.result()
    finished = loader_of(smr.read(tmp_path / "out"), workers=0)
    assert live == as_lists(finished) and len(loader) == len(live) and (tmp_path / "killed").exists()
    assert as_lists(loader) == as_lists(finished) != live
    finished.load_state_dict(state)
    assert as_lists(finished) == live[1:]


PRODUCER = """
    def process(sample):
        while len(os.listdir("out")) > 8 and not os.path.exists("go"):
            open("stuck", "w")
            time.sleep(0.05)
        return sample
    smr.read("in").map(process).write("out", client="inline")
"""


def test_a_vanished_producer_is_an_error_and_a_resumed_one_carries_on(tmp_path):
    make_shards(tmp_path / "in", [6] * 30)
    loader = loader_of(smr.read(tmp_path / "out", follow=True, follow_timeout=9), workers=0)
    producer = start_script(tmp_path, PRODUCER)  # the reader comes first, and waits for the job to begin
    taken = [next(iter(loader))]
    until((tmp_path / "stuck").exists)
    producer.kill()
    producer.communicate()
    with pytest.raises(smr.ShardmrError, match=r"will not arrive.*vanished"):
        taken.extend(loader)
    (tmp_path / "go").touch()
    resumed = start_script(tmp_path, PRODUCER)
    taken.extend(loader)
    resumed.communicate()
    assert as_lists(taken) == as_lists(loader_of(smr.read(tmp_path / "out"), workers=0)) and len(taken) == 30


def test_a_reader_waits_through_a_restart(tmp_path):
    make_shards(tmp_path / "in", [2] * 12)
    producer = start_script(tmp_path, PRODUCER)
    until((tmp_path / "stuck").exists)
    producer.terminate()
    producer.communicate()
    (tmp_path / "go").touch()
    gap = next(n for n in range(12) if not (tmp_path / f"out/.shardmr/in-{n:03d}.tar.json").exists())
    samples = iter(smr.read(tmp_path / "out", follow=True).decode())
    head = list(islice(samples, 2 * gap))
    restarted = start_script(tmp_path, "    time.sleep(0.5)" + PRODUCER)  # meanwhile, the reader is at the gap
    assert [sample["cls"] for sample in [*head, *samples]] == list(range(24))
    restarted.communicate()


def test_a_failed_producers_error_reaches_the_trainer(tmp_path):
    def process(sample):
        until((tmp_path / "go").exists)
        return sample if sample["cls"] != b"50" else 1 / 0

    job = smr.read(make_shards(tmp_path / "in", [6] * 20)).map(process).submit(tmp_path / "out")
    loader = loader_of(job.dataset)
    (tmp_path / "go").touch()
    with pytest.raises(smr.ShardmrError, match=r"job that makes it failed.*s00050.*ZeroDivisionError"):
        list(loader)


def test_following_nothing_ends_in_an_error(tmp_path):
    with pytest.raises(smr.ShardmrError, match="No job began"):
        list(smr.read(tmp_path / "out", follow=True, follow_timeout=0.3))


def test_a_job_on_s3_can_be_followed(tmp_path, bucket, client):
    dataset = smr.read(make_shards(tmp_path / "in", [6] * 8)).map(
        lambda sample: until((tmp_path / "go").exists) and sample
    )
    job = dataset.submit(f"{bucket.url}/out", storage_options=bucket.options, client=client)
    loader = loader_of(smr.read(f"{bucket.url}/out", follow=True, storage_options=bucket.options), workers=0)
    with pytest.raises(TypeError, match="no length yet"):
        len(loader)
    (tmp_path / "go").touch()
    live = as_lists(loader)
    job.result()
    assert live == as_lists(loader_of(dataset.write(tmp_path / "out", **INLINE).dataset, workers=0))


def test_a_job_that_fails_its_budget_with_its_last_shard_fails_the_epoch(tmp_path, client):
    dataset = smr.read(make_shards(tmp_path / "in", [10, 10])).map(lambda s: s if int(s["cls"]) % 5 > 1 else 1 / 0)
    job = dataset.submit(tmp_path / "out", max_failure_rate=0.3, client=client)
    with pytest.raises(smr.ShardmrError, match="max_failure_rate"):
        list(loader_of(job.dataset, workers=0))
