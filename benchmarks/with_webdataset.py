"""The workloads on webdataset, with Dask or a DataLoader: `python with_webdataset.py WORKLOAD INPUT OUTPUT`.

It gets one process a core, no decoding that the work does not need, and Pillow's scaled JPEG decoding.
"""

import io
import math
import os
import random
import sys
from pathlib import Path

import webdataset as wds
from PIL import Image

CORES = len(os.sched_getaffinity(0))


def shards(source):
    return sorted(map(str, Path(source).glob("*.tar")))


def rgb(image):
    return image if image.mode == "RGB" else image.convert("RGB")


def shrink(sample):
    image = Image.open(io.BytesIO(sample["jpg"]))
    image.draft("RGB", (256, 256))
    rgb(image).resize((256, 256), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return {"__key__": sample["__key__"], "jpg": buffer.getvalue(), "cls": sample["cls"]}


def upper(sample):
    sample["txt"] = sample["txt"].decode().upper().encode()
    return sample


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


def text(source, out):
    on_dask(upper, source, out)


def scan(source, _):
    print(sum(len(sample) > 2 for sample in wds.WebDataset(shards(source), shardshuffle=False)))


def random_box(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    return 0, 0, width, height


def augment(sample):
    import numpy as np

    image = rgb(Image.open(io.BytesIO(sample["jpg"])))
    image = image.resize((224, 224), Image.Resampling.BILINEAR, box=random_box(*image.size))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image), int(sample["cls"])


def load(source, _):
    import torch

    dataset = wds.WebDataset(shards(source), shardshuffle=100).shuffle(1000).map(augment).batched(64)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=CORES)
    print(sum(len(labels) for images, labels in loader if images.permute(0, 3, 1, 2).shape[1:] == (3, 224, 224)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
