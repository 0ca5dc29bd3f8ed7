"""The workloads, as a user of shardmr writes them: `python with_shardmr.py WORKLOAD INPUT OUTPUT`."""

import os
import sys

from workloads import shrink, upper

import shardmr as smr


def resize(source, out):
    smr.read(source).map(smr.image.Resize((256, 256))).write(out, quality=90)


def pillow(source, out):
    smr.read(source).map(shrink).write(out)


def latency(source, out):
    resize(f"{os.environ['SLOW_STORE']}/{{0000..0015}}.tar", out)


def tiny(source, out):
    text(source, out)


def text(source, out):
    smr.read(source).map(upper).write(out)


def shuffle(source, out):
    smr.read(source).shuffle_all(0).write(out)


def scan(source, _):
    print(sum(len(sample) > 2 for sample in smr.read(source)))


def load(source, _, batches=lambda dataset: dataset.loader(64)):
    dataset = smr.read(source).map(smr.image.RandomResizedCrop(224)).map(smr.image.RandomHorizontalFlip())
    loader = batches(dataset.decode().to_tuple("jpg cls"))
    print(sum(len(labels) for images, labels in loader if images.shape[1:] == (3, 224, 224)))


def load_streaming(source, _):
    load(source, _, lambda dataset: dataset.stream(64, steps=(48_000 if source.endswith("prepared") else 16_000) // 64))


def load_arrays(source, _, batches=lambda dataset: dataset.loader(256)):
    loader = batches(smr.read(source).decode().to_tuple("npy cls"))
    print(sum(len(labels) for arrays, labels in loader if arrays.shape[1:] == (32, 32, 3)))


def load_arrays_streaming(source, _):
    load_arrays(source, _, lambda dataset: dataset.stream(256, steps=320_000 // 256))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
