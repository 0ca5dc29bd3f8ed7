"""How well each order mixes shards that are stored by class, and how well a model trains on it.

python benchmarks/mixing.py [FASHION_MNIST]

FASHION_MNIST is a folder with that data set's four files, as in Debian's package dataset-fashion-mnist.
"""

import gzip
import itertools
import random
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from torch import nn

import shardmr as smr

CLASSES, PER_CLASS, PER_SHARD, BATCH, SEEDS = 1000, 100, 1000, 64, 5
WRITE = {"client": "inline", "progress": False}
MODELS = {
    "a linear model, one epoch": (lambda: nn.Linear(784, 10), 1),
    "one hidden layer, two epochs": (lambda: nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), 2),
}


def labels_in_steps(folder: str) -> None:
    labels = [n // PER_CLASS for n in range(CLASSES * PER_CLASS)]
    ours = smr.from_items([{"cls": n} for n in labels], samples_per_shard=PER_SHARD).write(folder, **WRITE)
    loader = ours.dataset.decode().to_tuple("cls").loader(BATCH)
    theirs = wds.WebDataset(sorted(ours.reasons), shardshuffle=100).shuffle(1000).decode().to_tuple("cls")
    random.Random(0).shuffle(labels)
    epochs = {
        "webdataset, buffer of 1,000": torch.utils.data.DataLoader(theirs, BATCH, num_workers=2, drop_last=True),
        "shardmr, a job's first epoch": loader,
        "shardmr, any other epoch": loader,
        "a full shuffle": torch.utils.data.DataLoader([(n,) for n in labels], BATCH, drop_last=True),
    }
    print(f"{'Distinct labels':30}{'a step':>10}{'16 steps':>10}{'also in the next step':>24}")
    for name, batches in epochs.items():
        steps = [set(batch.tolist()) for (batch,) in batches]
        in_16 = statistics.mean(len(set().union(*steps[at : at + 16])) for at in range(0, len(steps) - 16, 16))
        shared = statistics.mean(len(own & then) / len(own) for own, then in itertools.pairwise(steps))
        print(f"{name:30}{statistics.mean(map(len, steps)):10.1f}{in_16:10.0f}{shared:24.0%}")


def fashion(source: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((source / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 784).copy(), labels.astype(np.int64)


def accuracy(make_model, batches, seed: int, test) -> float:
    """Plain SGD with a constant rate, which shows a poor order most."""
    torch.manual_seed(seed)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimizer.step()
    return float((model(torch.from_numpy(test[0]) / 255).argmax(1).numpy() == test[1]).mean() * 100)


def training(source: Path, folder: str) -> None:
    (images, labels), test = fashion(source, "train"), fashion(source, "t10k")
    items = [{"npy": images[at], "cls": int(labels[at])} for at in labels.argsort(kind="stable")]
    data = (
        smr.from_items(items, samples_per_shard=PER_SHARD).write(folder, **WRITE).dataset.decode().to_tuple("npy cls")
    )

    with smr.ShardWriter(f"{folder}-foreign/%03d.tar", maxcount=100) as writer:
        for at, item in enumerate(items):
            writer.write({"__key__": str(at), **item})
    foreign = smr.read(f"{folder}-foreign").decode().to_tuple("npy cls")

    def epochs(count: int, first: int = 0, **options):
        (loader := data.loader(BATCH, workers=0, **options)).set_epoch(first)
        return (batch for _ in range(count) for batch in loader)

    orders = {
        'shuffle="full"': lambda count, seed: epochs(count, seed=seed, shuffle="full"),
        "a loader": lambda count, seed: epochs(count, seed=seed, first=1),
        "a job's first epoch": lambda count, seed: epochs(count, seed=seed),
        "a stream": lambda count, seed: data.stream(BATCH, count * len(items) // BATCH, seed=seed, workers=0),
        "a stream, 600 shards": lambda count, seed: foreign.stream(
            BATCH, count * len(items) // BATCH, seed=seed, workers=0
        ),
    }
    torch.set_num_threads(1)
    for (model, (make, count)), (order, batches) in itertools.product(MODELS.items(), orders.items()):
        found = [accuracy(make, batches(count, seed), seed, test) for seed in range(SEEDS)]
        print(f"{model:30}{order:22}{statistics.mean(found):.2f}% ± {statistics.stdev(found):.2f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        labels_in_steps(f"{scratch}/labels")
        for given in sys.argv[1:]:
            training(Path(given), f"{scratch}/fashion")
