"""Batches for a detector: images of any size, each with its own boxes, and without the images that have none.

    python jobs/train_detection.py SHARDS

A sample has `jpg`, `boxes.npy` with pixel xyxy boxes, and `labels.npy`. A batch is a list of images and a list of
targets, as torchvision's detection models take them.
"""

import sys

import numpy as np

import shardmr as smr
from shardmr.image import RandomHorizontalFlip, Resize


def collate(samples):
    images = [sample["jpg"].transpose(2, 0, 1) for sample in samples]
    return images, [
        {"boxes": sample["boxes.npy"].astype(np.float32), "labels": sample["labels.npy"]} for sample in samples
    ]


def to_floats(batch):
    images, targets = batch
    return [image / 255 for image in images], targets


def make_loader(shards, batch_size=4, device="cpu"):
    data = smr.read(shards).decode(only="npy").filter(lambda sample: len(sample["labels.npy"]) > 0)
    data = data.map(Resize(800, max_size=1333, boxes="boxes.npy")).map(RandomHorizontalFlip())
    return data.loader(
        batch_size, device=device, collate=collate, on_batch=to_floats, on_error="replace", max_failures=100
    )


if __name__ == "__main__":
    loader = make_loader(sys.argv[1])
    boxes = sum(len(target["boxes"]) for _, targets in loader for target in targets)  # model(images, targets) goes here
    print(f"{len(loader)} steps, {boxes} boxes, {len(loader.failures)} replaced")
