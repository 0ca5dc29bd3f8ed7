"""Clusters whose connections are UCX's. `make test-ucx` runs these."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
from servers import LOOPBACK, running
from support import INLINE, make_shards, read_tars, shard_bytes, until

import shardmr as smr

HAS_UCX = bool(importlib.util.find_spec("distributed_ucxx"))
needs_ucx = pytest.mark.skipif(not HAS_UCX or os.environ.get("UCX_TLS") != "tcp", reason="run make test-ucx")
OVER_UCX = [*LOOPBACK, "--no-dashboard", "--protocol", "ucx", "--scheduler-file", "scheduler.json"]


def worker(folder, *options):
    return running("dask", "worker", *OVER_UCX, "--no-nanny", "--nthreads", 1, *options, cwd=folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from distributed import Client

    folder = tmp_path_factory.mktemp("ucx")
    with running("dask", "scheduler", *OVER_UCX, "--port", 0, cwd=folder), worker(folder):
        until((folder / "scheduler.json").exists)
        with Client(scheduler_file=folder / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(1, timeout=120)
            assert all(address.startswith("ucx") for address in [client.scheduler.address, *client.nthreads()])
            client.folder = folder
            yield client


@pytest.mark.skipif(HAS_UCX, reason="the extra is installed")
def test_a_ucx_address_names_the_extra_that_it_needs(tmp_path):
    with pytest.raises(smr.ShardmrError, match='needs the "ucx" extra'):
        smr.from_items([{"cls": 1}]).write(tmp_path, client="ucx://127.0.0.1:1")


@needs_ucx
@pytest.mark.slow
def test_jobs_run_by_an_address_a_file_or_a_client(tmp_path, cluster):
    dataset = smr.read(make_shards(tmp_path / "in", [30, 0, 20])).map(lambda sample: {**sample, "bin": bytes(10**5)})
    dataset.shuffle_all().write(tmp_path / "inline", **INLINE)
    for at, client in enumerate([cluster.scheduler.address, cluster.folder / "scheduler.json", cluster]):
        dataset.shuffle_all().write(tmp_path / f"{at}", client=client)
        assert shard_bytes(tmp_path / f"{at}") == shard_bytes(tmp_path / "inline")
    with pytest.raises(smr.ShardmrError, match="missing port"):
        dataset.write(tmp_path / "out", client="ucx://127.0.0.1")


@needs_ucx
@pytest.mark.slow
def test_a_model_stage_goes_on_when_a_gpu_worker_dies(tmp_path, cluster):
    def pixels(sample):
        return {"cls": sample["cls"], "pixels.npy": np.full((300, 300, 3), int(sample["cls"]) % 256, "u1")}

    def model(batch):
        (tmp_path / f"{os.getppid()}").touch()
        time.sleep(0 if (tmp_path / "killed").exists() else 0.5)
        return {"pixels.npy": batch["pixels.npy"], "mean.cls": batch["pixels.npy"].mean((1, 2, 3)).astype(int)}

    dataset = smr.read(make_shards(tmp_path / "in", [150] * 4)).map(pixels).map_batches(model, 8, gpus=1)
    with worker(cluster.folder, "--resources", "GPU=1") as first, worker(cluster.folder, "--resources", "GPU=1"):
        cluster.wait_for_workers(3, timeout=120)
        job = dataset.select("mean.cls").submit(tmp_path / "out", client=cluster.scheduler.address)
        until((tmp_path / f"{first.pid}").exists)
        first.kill()
        (tmp_path / "killed").touch()
        job.result()
    assert [int(sample["mean.cls"]) for sample in read_tars(tmp_path / "out")] == [n % 256 for n in range(600)]


@needs_ucx
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_training_gets_the_same_batches_from_workers_on_the_cluster(tmp_path, cluster, kind):
    dataset = smr.read(make_shards(tmp_path / "in", [40] * 4)).decode()
    dataset = dataset.map(lambda sample: {"pixels.npy": np.full((100, 100), sample["cls"])})

    def batches(workers):
        feed = getattr(dataset, kind)(16, workers=workers, format="numpy")
        return [batch["pixels.npy"].mean((1, 2)).tolist() for _, batch in zip(range(10), feed, strict=False)]

    assert batches(cluster) == batches(cluster.scheduler.address) == batches(0)


@needs_ucx
@pytest.mark.slow
def test_the_cluster_file_runs_with_local_processes_for_batch_jobs(tmp_path):
    spec = yaml.safe_load((Path(__file__).parents[2] / "cluster/ucx.yaml").read_text())
    spec["class"], spec["adapt"]["maximum_jobs"] = "dask_jobqueue.local.LocalCluster", 1
    spec["options"] |= {"interface": "lo", "cores": 1, "processes": 1}
    del spec["options"]["walltime"]
    (tmp_path / "ucx.yaml").write_text(yaml.safe_dump(spec))
    make_shards(tmp_path / "in", [3, 4])
    script = """
import shardmr as smr
def where(sample):
    import psutil
    return {"txt": " ".join(part for own in psutil.Process().parents() for part in own.cmdline())}
smr.read("in").map(where).write("out", client="ucx.yaml", progress=True)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "?token=" in done.stderr, done.stderr
    assert [b" ucx://127.0.0.1:" in sample["txt"] for sample in read_tars(tmp_path / "out")] == [True] * 7
