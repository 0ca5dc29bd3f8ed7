"""Distinct labels in a batch of 64, on shards that are sorted by class: 1,000 classes of 100 samples, in 100 shards."""

import random
import statistics
import tempfile

import torch
import webdataset as wds

import shardmr as smr

CLASSES, PER_CLASS, PER_SHARD, BATCH = 1000, 100, 1000, 64


def main() -> None:
    labels = [n // PER_CLASS for n in range(CLASSES * PER_CLASS)]
    with tempfile.TemporaryDirectory() as folder:
        ours = smr.from_items([{"cls": n} for n in labels], samples_per_shard=PER_SHARD).write(folder, progress=False)
        loader = ours.dataset.decode().to_tuple("cls").loader(BATCH)
        theirs = wds.WebDataset(sorted(ours.reasons), shardshuffle=100).shuffle(1000).decode().to_tuple("cls")
        random.Random(0).shuffle(labels)
        epochs = {
            "webdataset, buffer of 1,000": torch.utils.data.DataLoader(theirs, BATCH, num_workers=2, drop_last=True),
            "shardmr, a job's first epoch": loader,
            "shardmr, any other epoch": loader,
            "a full shuffle": torch.utils.data.DataLoader([(n,) for n in labels], BATCH, drop_last=True),
        }
        for name, batches in epochs.items():
            print(f"{name:30} {statistics.mean(len(set(batch.tolist())) for (batch,) in batches):.1f}")


if __name__ == "__main__":
    main()
