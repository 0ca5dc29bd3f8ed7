"""`map_batches(gpus=1)`. Dask's GPU resource is only a label, so most of this needs no GPU."""

import os
import time

import pytest
import torch
from servers import LOOPBACK, plain_cluster, running
from support import INLINE, make_shards, read_tars, shard_bytes

import shardmr as smr


@pytest.fixture(scope="module")
def with_gpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    options = [*LOOPBACK, "--no-dashboard", "--no-nanny", "--nthreads", 2, "--resources", "GPU=2"]
    with plain_cluster(folder, 1) as client, running("dask", "worker", client.scheduler.address, *options, cwd=folder):
        client.wait_for_workers(2, timeout=120)
        yield client


class Model:
    def __init__(self, log):
        with open(log, "a") as file:
            print(os.getppid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)

    def __call__(self, batch):
        time.sleep(0.1)
        return {**batch, "size.cls": [len(batch["cls"])] * len(batch["cls"])}


def prepare(sample):
    assert sample["cls"] != b"3"
    return {**sample, "pid.cls": os.getppid()}


def test_gpu_workers_load_the_model_once_while_cpu_workers_prepare(tmp_path, with_gpus):
    shards = smr.read(make_shards(tmp_path / "in", [6] * 8))
    dataset = shards.map(prepare).filter(lambda sample: sample["cls"] != b"4")
    dataset = dataset.map_batches(Model, 4, gpus=1, init_kwargs={"log": tmp_path / "log"})
    report = dataset.write(tmp_path / "out", client=with_gpus, max_failures=1)
    assert (report.read, report.written, report.filtered, report.failed) == (48, 46, 1, 1)
    pids = with_gpus.run(lambda dask_worker: (bool(dask_worker.state.total_resources), os.getpid()))
    pids = {has_gpus: str(pid) for has_gpus, pid in pids.values()}
    assert sorted((tmp_path / "log").read_text().splitlines()) in (
        [f"{pids[True]} {n}" for n in range(k)] for k in (1, 2)
    )
    assert pids[False].encode() in {sample["pid.cls"] for sample in read_tars(tmp_path / "out")}
    assert len(list(smr.read(tmp_path / "out/.shardmr/failed"))) == 1 and not list(tmp_path.rglob("*.spill"))
    (tmp_path / "out/in-005.tar").unlink()
    assert dataset.write(tmp_path / "out", client=with_gpus, max_failures=1).shards_run == 1


def test_two_tasks_write_the_bytes_that_one_does(tmp_path, with_gpus):
    dataset = smr.read(make_shards(tmp_path / "in", [6, 0, 9])).map_batches(
        Model, 4, 1, init_kwargs={"log": os.devnull}
    )
    dataset.write(tmp_path / "a", client=with_gpus)
    dataset.write(tmp_path / "b", **INLINE)
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b")
    assert dataset.count_by("size.cls", client=with_gpus) == {4: 12, 2: 2, 1: 1}


def test_asking_for_gpus_that_no_worker_has_fails_with_that_reason(tmp_path, client):
    dataset = smr.read(make_shards(tmp_path / "in", [2])).map_batches(dict, 4, gpus=64)
    for where in ({"client": client, "worker_timeout": 0.5}, {}):
        with pytest.raises(smr.ShardmrError, match="64 GPUs"):
            dataset.write(tmp_path / "out", **where)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_local_job_uses_the_gpu(tmp_path):
    def double(batch):
        return {"cls": batch["cls"].cuda() * 2}

    dataset = smr.read(make_shards(tmp_path / "in", [5, 5])).decode().map_batches(double, 4, gpus=1, format="torch")
    assert [sample["cls"] for sample in dataset.write(tmp_path / "out").dataset.decode()] == list(range(0, 20, 2))
