"""`map_batches(gpus=)`. Dask's GPU resource is only a label, so most of this needs no GPU."""

import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch
from servers import LOOPBACK, plain_cluster, running
from support import INLINE, make_shards, read_tars, shard_bytes, until

import shardmr as smr


@contextmanager
def gpu_worker(client, folder, gpus):
    count = len(client.nthreads())
    options = [*LOOPBACK, "--no-dashboard", "--no-nanny", "--nthreads", 1, "--resources", f"GPU={gpus}"]
    with running("dask", "worker", client.scheduler.address, *options, cwd=folder) as process:
        client.wait_for_workers(count + 1, timeout=120)
        yield process


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One CPU worker, and one with two GPUs."""
    folder = tmp_path_factory.mktemp("gpus")
    with plain_cluster(folder, 1) as client, gpu_worker(client, folder, 2) as process:
        client.gpu_pid = process.pid
        yield client


def note(log, **values):
    with open(log, "a") as file:
        print(json.dumps(values), file=file)


def notes(log, name):
    lines = log.read_text().splitlines() if log.exists() else []
    return [own[name] for own in map(json.loads, lines) if name in own]


class Model:
    def __init__(self, log, name="", seconds=0):
        self.log, self.seconds = log, seconds
        note(log, load=[name, os.getppid(), os.environ.get("CUDA_VISIBLE_DEVICES")])

    def __call__(self, batch):
        note(self.log, batch=batch["__key__"], worker=os.getppid())
        time.sleep(0 if self.log.with_name("go").exists() else self.seconds)
        return {**batch, "double.cls": [2 * int(own) for own in batch["cls"]]}


def with_model(dataset, folder, size=4, gpus=1, across_shards=False, **options):
    return dataset.map_batches(
        Model, size, gpus, across_shards=across_shards, init_kwargs={"log": folder / "log", **options}
    )


def doubles(folder):
    return [int(sample["double.cls"]) for sample in read_tars(folder)]


def test_gpu_workers_load_the_model_once_and_cpu_workers_do_the_rest(tmp_path, cluster):
    def prepare(sample):
        assert sample["cls"] != b"3"
        return {**sample, "before.cls": os.getppid()}

    dataset = smr.read(make_shards(tmp_path / "in", [6] * 8)).map(prepare).filter(lambda sample: sample["cls"] != b"4")
    dataset = with_model(dataset, tmp_path).map(lambda sample: {**sample, "after.cls": os.getppid()})
    report = dataset.write(tmp_path / "out", client=cluster, max_failures=1)
    assert (report.read, report.written, report.filtered, report.failed) == (48, 46, 1, 1)
    loads = sorted(notes(tmp_path / "log", "load"))
    assert loads in ([["", cluster.gpu_pid, gpu] for gpu in gpus] for gpus in ("01", "0", "1"))
    pids = {int(sample[name]) for sample in read_tars(tmp_path / "out") for name in ("before.cls", "after.cls")}
    assert len(pids) == 1 and cluster.gpu_pid not in pids
    assert [sample["cls"] for sample in smr.read(tmp_path / "out/.shardmr/failed")] == [b"3"]
    assert not psutil.Process(cluster.gpu_pid).children()
    assert {
        own.get("GPU") for own in cluster.run(lambda dask_worker: dask_worker.state.available_resources).values()
    } == {None, 2}
    (tmp_path / "out/in-005.tar").unlink()
    assert dataset.write(tmp_path / "out", client=cluster, max_failures=1).shards_run == 1


def test_the_model_overlaps_with_both_sides_of_one_shard_and_little_is_in_flight(tmp_path, cluster):
    log = tmp_path / "steps"

    def step(name):
        return lambda sample: note(log, step=name) or sample

    def widen(sample):
        return {**sample, "pixels.npy": np.zeros(2**20, "u1")}

    dataset = smr.read(make_shards(tmp_path / "in", [300])).map(widen).map(step(1))
    with_model(dataset, tmp_path, 2, seconds=0.02).map(step(-1)).select("cls").write(tmp_path / "out", client=cluster)
    in_flight = np.cumsum(notes(log, "step"))
    assert len(in_flight) == 600 and 4 < in_flight.max() < 70


def random_pipeline(rng, dataset, gpus):
    def draw(sample, rng):
        return {**sample, f"draw{len(sample)}.cls": int(rng.integers(10**6))}

    def sized(batch):
        return {**batch, f"size{len(batch)}.cls": [len(batch["txt"])] * len(batch["txt"])}

    def fewer_without_keys(samples):
        return [{name: value for name, value in own.items() if name != "__key__"} for own in samples[1:]]

    steps = [
        lambda own: own.random_map(draw),
        lambda own: own.filter(lambda sample: int(sample["cls"]) % 3),
        lambda own: own.flat_map(lambda sample: [{"txt": sample["txt"], "cls": sample["cls"]}] * 2),
        lambda own: own.shuffle(4),
        lambda own: own.map(dict, 2),
    ]
    models = [
        lambda own: own.map_batches(sized, 4, gpus),
        lambda own: own.map_batches(fewer_without_keys, 3, gpus, format="list"),
    ]
    chosen = [*rng.sample(steps, 3), *rng.sample(models, rng.randint(1, 2))]
    for step in rng.sample(chosen, len(chosen)):
        dataset = step(dataset)
    return dataset.random_map(draw)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TESTS_SEEDS", 40))))
def test_a_model_stage_writes_the_bytes_that_a_plain_batch_function_does(tmp_path, request, seed):
    source = smr.read(make_shards(tmp_path / "in", [7, 0, 13]))
    plain = random_pipeline(random.Random(seed), source, 0).write(tmp_path / "plain", **INLINE)
    where = {"client": request.getfixturevalue("cluster")} if seed % 20 == 1 else INLINE
    staged = random_pipeline(random.Random(seed), source, 1).write(tmp_path / "staged", **where)
    assert shard_bytes(tmp_path / "plain") == shard_bytes(tmp_path / "staged")
    assert (plain.read, plain.written, plain.filtered) == (staged.read, staged.written, staged.filtered)


def test_images_and_tensors_keep_their_kinds_and_a_reused_buffer_does_no_harm(tmp_path, cluster):
    class Brightness:
        def __init__(self):
            self.buffer = torch.zeros(4, 2)

        def __call__(self, batch):
            self.buffer[:, :] = batch["png"].flatten(1).float().mean(1, keepdim=True)
            return {"png": batch["png"], "mean.npy": self.buffer}

    items = smr.from_items([{"png": np.full((6, 9, 3), n, "u1")} for n in range(24)], samples_per_shard=24)
    dataset = items.write(tmp_path / "in", **INLINE).dataset.map(smr.image.Resize((4, 5)))
    dataset.map_batches(Brightness, 4, format="torch").write(tmp_path / "plain", **INLINE)
    for name, where in {"cluster": {"client": cluster}, "inline": INLINE}.items():
        made = dataset.map_batches(Brightness, 4, 2, format="torch").write(tmp_path / name, **where)
        assert [sample["mean.npy"].tolist() for sample in made.dataset.decode()] == [[n, n] for n in range(24)]
        assert shard_bytes(tmp_path / name) == shard_bytes(tmp_path / "plain")


def test_reductions_exchanges_and_windows_call_models_too(tmp_path, cluster):
    dataset = with_model(source := smr.read(make_shards(tmp_path / "in", [3, 0, 2])), tmp_path, gpus=2)
    assert dataset.count_by("double.cls", client=cluster) == dict.fromkeys(range(0, 10, 2), 1)
    with_model(dataset.sort("double.cls", reverse=True), tmp_path, gpus=2).write(tmp_path / "out", client=cluster)
    assert doubles(tmp_path / "out") == [8, 6, 4, 2, 0]
    windowed = with_model(source.window(2, client=cluster), tmp_path, gpus=2)
    assert [sample["double.cls"] for sample in windowed] == [0, 2, 4, 6, 8]
    assert set(notes(tmp_path / "log", "worker")) == {cluster.gpu_pid}
    in_one_task = (
        source.map_batches(lambda batch: {"pid.cls": [os.getpid()] * len(batch["cls"])}, 2, 1).batch(2).unbatch()
    )
    in_one_task.write(tmp_path / "whole", client=cluster)
    assert [int(sample["pid.cls"]) for sample in read_tars(tmp_path / "whole")] == [cluster.gpu_pid] * 5
    assert in_one_task.count_by("pid.cls", client=cluster) == {cluster.gpu_pid: 5}


@pytest.mark.parametrize(("first", "second", "copies"), [(1, 1, 1), (0.9, 0.1, 2)])
def test_models_in_a_row_have_their_own_gpus_or_share_them(tmp_path, cluster, first, second, copies):
    def until_all_are_loaded(sample):
        while len(notes(tmp_path / "log", "load")) < 2 * copies:
            time.sleep(0.05)
        return sample

    dataset = smr.read(make_shards(tmp_path / "in", [6, 5])).map(until_all_are_loaded)
    dataset = with_model(with_model(dataset, tmp_path, 4, first, name="a"), tmp_path, 3, second, name="b")
    dataset.write(tmp_path / "out", client=cluster)
    assert doubles(tmp_path / "out") == list(range(0, 22, 2))
    used = Counter()
    for name, _, gpu in notes(tmp_path / "log", "load"):
        used[gpu] += {"a": first, "b": second}[name]
    assert used == {"0": 1, "1": 1}


@pytest.mark.parametrize("gpus", [2, 0])
def test_batches_are_filled_across_shards(tmp_path, cluster, gpus):
    counts = [random.Random(n).randint(0, 12) for n in range(30)]
    dataset = with_model(smr.read(make_shards(tmp_path / "in", counts)), tmp_path, 16, gpus, across_shards=True)
    dataset.write(tmp_path / "out", client=cluster)
    assert doubles(tmp_path / "out") == list(range(0, 2 * sum(counts), 2))
    assert [len(read_tars(path)) for path in sorted((tmp_path / "out").glob("*.tar"))] == counts
    sizes = list(map(len, notes(tmp_path / "log", "batch")))
    assert sum(sizes) == sum(counts) and max(sizes) == 16 and sum(size < 16 for size in sizes) <= 3


def test_across_shards_needs_a_result_for_each_sample_and_says_where_it_has_no_effect(tmp_path, cluster, caplog):
    source = smr.read(make_shards(tmp_path / "in", [4, 4]))
    dataset = source.map_batches(lambda samples: samples[1:], 4, 2, across_shards=True, format="list")
    for where in ({"client": cluster}, INLINE):
        with pytest.raises(smr.ShardmrError, match=r"made 3 samples of 4.*one for each"):
            dataset.write(tmp_path / "out", max_failures=100, **where)
    backwards = source.map_batches(lambda samples: samples[::-1], 8, 2, across_shards=True, format="list")
    with pytest.raises(smr.ShardmrError, match="in another order"):
        backwards.write(tmp_path / "out", client=cluster, max_failures=100)
    assert "fills batches across shards only in Dask tasks" in caplog.text


@pytest.mark.parametrize("across_shards", [False, True])
def test_samples_that_break_the_model_fail_alone(tmp_path, cluster, across_shards):
    spoilt = []

    def model(samples):
        for sample in samples:
            sample["json"]["calls"] += 1
            assert not spoilt
            if sample["json"]["n"] == 2:
                raise KeyError("unlucky")
            if sample["json"]["n"] == 7 and not across_shards:
                os._exit(3)
            if sample["json"]["n"] == 9 and across_shards:
                spoilt.append(True)
                raise RuntimeError("CUDA error: device-side assert triggered")
        return samples

    items = smr.from_items([{"json": {"n": n, "calls": 0}} for n in range(12)], samples_per_shard=6)
    dataset = items.map_batches(model, 4, 2, across_shards=across_shards, format="list")
    report = dataset.write(tmp_path / "out", client=cluster, max_failures=2)
    bad = {2, 9 if across_shards else 7}
    assert [own["json"] for own in report.dataset.decode()] == [{"n": n, "calls": 1} for n in range(12) if n not in bad]
    assert report.failed == 2
    with pytest.raises(smr.ShardmrError, match=r"map_batches\(model.*sample .*2.*KeyError: 'unlucky'") as caught:
        items.take(4).map_batches(model, 4, 2, format="list").write(tmp_path / "strict", client=cluster)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_cuda_error_blames_no_other_sample_and_a_broken_gpu_none(tmp_path, cluster):
    def picky(batch):
        if {1, 6} & set(batch["cls"].tolist()):
            raise RuntimeError("CUDA error: device-side assert triggered")
        return batch

    def unlucky(batch):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "1":
            note(tmp_path / "log", broken=True)
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        until((tmp_path / "log").exists) if batch["cls"][0] == 0 else None
        return batch

    data = smr.read(make_shards(tmp_path / "in", [8, 8])).decode()
    report = data.map_batches(picky, 2, 2).write(tmp_path / "a", client=cluster, max_failures=2)
    assert [own["cls"] for own in report.dataset.decode()] == [n for n in range(16) if n not in (1, 6)]
    with pytest.raises(smr.ShardmrError, match=r"On GPU 0,1 of \S+: RuntimeError: CUDA error"):
        data.map_batches(picky, 2, 2).write(tmp_path / "b", client=cluster)
    assert data.map_batches(unlucky, 1, 1).write(tmp_path / "c", client=cluster).written == 16


def test_a_model_that_hangs_on_a_sample_is_stopped(tmp_path, cluster):
    def model(batch):
        time.sleep(100 * (b"1" in batch["cls"]))
        return batch

    dataset = smr.read(make_shards(tmp_path / "in", [3])).map_batches(model, 1, 2)
    report = dataset.write(tmp_path / "out", client=cluster, max_failures=1, timeout=1.5)
    assert [sample["cls"] for sample in report.dataset] == [b"0", b"2"]


@pytest.mark.parametrize("on_cluster", [True, False])
def test_a_batch_is_halved_when_the_gpu_runs_out_of_memory(tmp_path, cluster, on_cluster, caplog):
    def model(samples):
        note(tmp_path / "log", size=len(samples))
        for sample in samples:
            sample["json"].append("seen")
        if len(samples) > 5 or any(sample["json"][0] == 70 for sample in samples):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return samples

    items = smr.from_items([{"json": [n]} for n in range(71)], samples_per_shard=71)
    where = {"client": cluster} if on_cluster else INLINE
    report = items.map_batches(model, 16, 2, format="list").write(tmp_path / "out", max_failures=1, **where)
    assert [sample["json"] for sample in report.dataset.decode()] == [[n, "seen"] for n in range(70)]
    assert notes(tmp_path / "log", "size")[:18] == [16, 8, *[4] * 16]
    assert caplog.text.count("ran out of GPU memory on 16 samples") == 1


def test_a_model_that_cannot_load_is_one_error(tmp_path, cluster):
    class Missing:
        def __init__(self, crashes):
            os._exit(9) if crashes else open("no-weights.bin")  # noqa: SIM115

        def __call__(self, batch):
            return batch

    source = smr.read(make_shards(tmp_path / "in", [2] * 20))
    for crashes, reason in enumerate(["FileNotFoundError.*no-weights.bin", "exited with status 9"]):
        dataset = source.map_batches(Missing, 4, 1, init_kwargs={"crashes": crashes})
        with pytest.raises(smr.ShardmrError, match=rf"^map_batches\(Missing\) could not be set up: .*{reason}"):
            dataset.write(tmp_path / "out", client=cluster, max_failures=100)
    assert not list((tmp_path / "out").rglob("*.tar"))


def test_more_gpus_than_the_cluster_has_fail_with_that_reason(tmp_path, cluster):
    source = smr.read(make_shards(tmp_path / "in", [2]))
    for where in ({"client": cluster, "worker_timeout": 0.2}, {}):
        with pytest.raises(smr.ShardmrError, match="64 GPUs"):
            source.map_batches(dict, 4, gpus=64).write(tmp_path / "out", **where)
    three = source.map_batches(dict, 4, 0.6).map_batches(dict, 4, 0.6).map_batches(dict, 4, 0.6)
    with pytest.raises(smr.ShardmrError, match=r"3 GPUs \(0.6 for map_batches.*1 worker with 2 GPUs.*gpus=0.5"):
        three.write(tmp_path / "three", client=cluster, worker_timeout=0.2)


@pytest.mark.parametrize("adapts", [False, True])
def test_a_cluster_that_starts_its_own_workers_without_gpus_is_refused_at_once(tmp_path, adapts):
    from distributed import Client, Scheduler, SpecCluster, Worker

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    scheduler, worker = {"cls": Scheduler, "options": {**local, "dashboard": False}}, {"cls": Worker, "options": local}
    with SpecCluster({}, scheduler, worker) as cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(minimum=1, maximum=9) if adapts else cluster.scale(1)
        with pytest.raises(smr.ShardmrError, match="needs a worker with 1 GPU"):
            smr.from_items([{"cls": 1}]).map_batches(dict, 4, 0.5).write(tmp_path, client=client)


@pytest.mark.parametrize("gpus", [-1, 1.5, 0.001, True, "1", float("nan"), float("inf")])
def test_a_share_of_gpus_that_makes_no_sense_is_refused(gpus):
    with pytest.raises(smr.ShardmrError, match="whole number"):
        smr.from_items([{}]).map_batches(dict, 4, gpus)


def test_nothing_is_lost_or_doubled_when_workers_die(tmp_path):
    def has_served(process):
        return notes(tmp_path / "log", "worker").count(process.pid) >= 2

    def kill(process):
        process.send_signal(signal.SIGKILL)

    (logs := tmp_path / "cluster").mkdir()
    dataset = smr.read(make_shards(tmp_path / "in", [150] * 4))
    with plain_cluster(logs, 1) as client:
        (cpu_pid,) = client.run(os.getpid).values()
        with gpu_worker(client, logs, 1) as first, gpu_worker(client, logs, 1) as second:
            job = with_model(dataset, tmp_path, 2, seconds=0.1).submit(tmp_path / "out", client=client)
            until(lambda: has_served(first) and has_served(second))
            kill(first)
            served = len(notes(tmp_path / "log", "batch"))
            until(lambda: len(notes(tmp_path / "log", "batch")) > served + 4)
            kill(second)
        until(lambda: len(client.nthreads()) == 1)
        with gpu_worker(client, logs, 1) as third:
            until(lambda: has_served(third))
            os.kill(cpu_pid, signal.SIGKILL)  # which leaves the GPU worker to do it all
            (tmp_path / "go").touch()
            report = job.result()
    assert doubles(tmp_path / "out") == list(range(0, 1200, 2)) and (report.written, report.failed) == (600, 0)


def test_a_spare_copy_gives_its_gpu_to_other_work(tmp_path, cluster):
    def held_up(sample):
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return sample

    source = smr.read(make_shards(tmp_path / "in", [4]))
    job = with_model(source.map(held_up), tmp_path).submit(tmp_path / "out", client=cluster)
    until(lambda: len(notes(tmp_path / "log", "load")) == 2)
    assert cluster.submit(int, "7", resources={"GPU": 1}, priority=10**9).result(timeout=60) == 7
    until(lambda: len(notes(tmp_path / "log", "load")) == 3)
    (tmp_path / "go").touch()
    assert job.result().written == 4


@pytest.mark.slow
def test_a_loop_that_stands_still_gives_its_gpus_to_a_job(tmp_path, cluster):
    source = smr.read(make_shards(tmp_path / "in", [2] * 12))
    loop = iter(with_model(source.window(1, client=cluster), tmp_path, gpus=2))
    first = next(loop)
    assert with_model(source, tmp_path, gpus=2).write(tmp_path / "out", client=cluster).written == 24
    assert [sample["double.cls"] for sample in [first, *loop]] == list(range(0, 48, 2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_local_job_uses_the_gpu(tmp_path):
    def double(batch):
        return {"cls": batch["cls"].cuda() * 2}

    dataset = smr.read(make_shards(tmp_path / "in", [5, 5])).decode().map_batches(double, 4, gpus=1, format="torch")
    assert [sample["cls"] for sample in dataset.write(tmp_path / "out").dataset.decode()] == list(range(0, 20, 2))
