"""Decode, a model and encode: how busy the model is, the job's time beside Ray Data's, and the memory for larger shards.

unshare -n sh -c 'ip link set lo up; python benchmarks/model_stage.py PHOTOS'   # only loopback, for Ray's sake

The model is a stand-in that sleeps, on a worker whose GPU is only a label. It returns an embedding and the pixels, which
are then encoded. Both tools run the same three functions.
"""

import importlib.util
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

BATCH, SECONDS, SAMPLES = 64, 0.3, 6400
CORES = len(os.sched_getaffinity(0))


def decode(sample):
    from PIL import Image

    image = Image.open(io.BytesIO(sample["jpg"]))
    image.draft("RGB", (224, 224))
    return {"__key__": sample["__key__"], "pixels": np.asarray(image.convert("RGB").resize((224, 224)))}


class Model:
    def __init__(self, log):
        self.log = log

    def __call__(self, batch):
        start = time.time()
        time.sleep(SECONDS * len(batch["pixels"]) / BATCH)
        with open(self.log, "a") as file:
            print(start, time.time(), file=file)
        return {**batch, "embedding": np.zeros((len(batch["pixels"]), 512), "f4")}


def encode(sample):
    from PIL import Image

    Image.fromarray(sample["pixels"]).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return {"__key__": sample["__key__"], "jpg": buffer.getvalue(), "bin": sample["embedding"].tobytes()}


@contextmanager
def cluster():
    from distributed import Client, Nanny, Scheduler, SpecCluster

    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    workers = {
        n: {
            "cls": Nanny,
            "options": {**local, "nthreads": 1, "silence_logs": 50, "resources": None if n else {"GPU": 1}},
        }
        for n in range(CORES + 1)
    }
    with SpecCluster(workers, {"cls": Scheduler, "options": local}, silence_logs=50) as started, Client(started):
        yield


def with_shardmr(source, out, log):
    import shardmr as smr

    with cluster():
        dataset = smr.read(source).map(decode).map_batches(Model, BATCH, gpus=1, init_kwargs={"log": log}).map(encode)
        dataset.write(out, progress=False)


def most_bytes():
    """Megabytes a second that reach a model which takes no time, when nothing has to be decoded."""
    import shardmr as smr

    def model(batch):
        return {"time.npy": np.full(len(batch["pixels"]), time.time())}

    items = smr.from_items([{"cls": 0}] * 4 * SAMPLES, samples_per_shard=SAMPLES)
    dataset = items.map(lambda _: {"pixels": np.ones((224, 224, 3), "u1")}).map_batches(model, BATCH, gpus=1)
    with cluster():
        times = dataset.count_by("time.npy", progress=False)
    return 4 * SAMPLES * 224 * 224 * 3 / np.ptp(list(times)) / 1e6


def with_ray(source, out, log):
    from with_ray import started

    def on_batches(fn):
        def call(batch):
            rows = [fn(dict(zip(batch, row, strict=True))) for row in zip(*batch.values(), strict=True)]
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            return {name: np.stack(own) if isinstance(own[0], np.ndarray) else own for name, own in columns.items()}

        return call

    # The quickest of the settings that were tried. With `map` and Ray's defaults, the job takes several times as long.
    with started(num_gpus=1, num_cpus=2 * CORES, object_store_memory=2 * 10**9) as ray:
        dataset = ray.data.read_webdataset(sorted(map(str, Path(source).glob("*.tar"))), decoder=None)
        dataset = dataset.map_batches(on_batches(decode), batch_size=BATCH).map_batches(
            Model, batch_size=BATCH, num_gpus=1, num_cpus=0, concurrency=1, fn_constructor_args=[log]
        )
        dataset.map_batches(on_batches(encode), batch_size=BATCH).write_webdataset(out, encoder=None)


def measure(tool, source, work):
    """The whole process's seconds, the model's busy share from its first call to its last, and the peak of memory."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        started, peak = time.perf_counter(), 0
        command = [sys.executable, __file__, tool, source, f"{folder}/out", f"{folder}/log"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [top := psutil.Process(process.pid), *top.children(recursive=True)]
                peak = max(peak, sum(own.memory_full_info().pss for own in tree))
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        seconds, calls = time.perf_counter() - started, np.loadtxt(f"{folder}/log")
        assert process.returncode == 0, command
    return seconds, np.diff(calls).sum() / np.ptp(calls), peak / 1e6


def main():
    import inputs
    from run import arguments

    args = arguments(__doc__).parse_args()
    tools = ["with_shardmr", *["with_ray"] * bool(importlib.util.find_spec("ray"))]
    print(f"A model that takes no time gets {statistics.median(most_bytes() for _ in range(args.pairs)):,.0f} MB/s")
    for shards in (20, 2, 1):
        source = inputs.photo_shards(args.photos, args.scratch / f"model-stage-{shards}", shards, SAMPLES // shards)
        runs = [{tool: measure(tool, source, args.scratch) for tool in tools} for _ in range(args.pairs)]
        for tool in tools:
            seconds, busy, memory = map(statistics.median, zip(*(run[tool] for run in runs), strict=True))
            ratio = statistics.median(run[tool][0] / run[tools[0]][0] for run in runs)
            print(
                f"{shards} shards of {SAMPLES // shards:,}, {tool}: {busy:.1%} busy, {memory:,.0f} MB, {seconds:.1f} s, "
                f"{ratio:.2f} times shardmr's",
                flush=True,
            )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:2] in (["with_shardmr"], ["with_ray"]) else main()
