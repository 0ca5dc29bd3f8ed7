"""The workloads on webdataset, with Dask or a DataLoader: `python with_webdataset.py WORKLOAD INPUT OUTPUT`.

It gets one process a core, no decoding that the work does not need, and Pillow's scaled JPEG decoding.
"""

import os
import sys
from pathlib import Path

import webdataset as wds
from workloads import CORES, augment, shards, shrink, upper


def process_shard(fn, source, out):
    with wds.TarWriter(out, encoder=False) as writer:
        for sample in wds.WebDataset(source, shardshuffle=False):
            writer.write(fn(sample))


def on_dask(fn, source, out):
    import dask
    from distributed import Client, LocalCluster

    os.makedirs(out)
    tasks = [dask.delayed(process_shard)(fn, shard, f"{out}/{Path(shard).name}") for shard in shards(source)]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=CORES, threads_per_worker=1, **options) as cluster, Client(cluster):
        dask.compute(*tasks)


def resize(source, out):
    on_dask(shrink, source, out)


pillow = resize


def text(source, out):
    on_dask(upper, source, out)


def scan(source, _):
    print(sum(len(sample) > 2 for sample in wds.WebDataset(shards(source), shardshuffle=False)))


def load(source, _):
    import torch

    dataset = wds.WebDataset(shards(source), shardshuffle=100).shuffle(1000).map(augment).batched(64)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=CORES)
    print(sum(len(labels) for images, labels in loader if images.permute(0, 3, 1, 2).shape[1:] == (3, 224, 224)))


def load_arrays(source, _):
    import torch

    dataset = (
        wds.WebDataset(shards(source), shardshuffle=100).shuffle(1000).decode().to_tuple("npy", "cls").batched(256)
    )
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=CORES)
    print(sum(len(labels) for arrays, labels in loader if arrays.shape[1:] == (32, 32, 3)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
