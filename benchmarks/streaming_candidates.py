"""What streaming.py runs, each in a process of its own: `python streaming_candidates.py FUNCTION ARGUMENT...`."""

import json
import os
import sys
import time

TOKENIZER, LENGTH, ROWS = "openai-community/gpt2", 2048, 8


def peak() -> float:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


def raw(source, size, steps, rank="0", world="1", state=""):
    """Prints the seconds to the first batch, the bytes of the samples' members, and the peak memory."""
    import shardmr as smr

    def tar_bytes(samples):
        return sum(
            1536 + -(-len(value) // 512) * 512 for own in samples for name, value in own.items() if name[0] != "_"
        )

    started, total, first = time.perf_counter(), 0, 0.0
    stream = smr.read(source).stream(
        int(size), int(steps), rank=int(rank), world_size=int(world), workers=0, collate=tar_bytes
    )
    if os.path.exists(state):
        with open(state) as file:
            stream.load_state_dict(json.load(file))
    for batch in stream:
        total, first = total + batch, first or time.perf_counter() - started
    if state and not os.path.exists(state):
        with open(state, "w") as file:
            json.dump(stream.state_dict(), file)
    print(first, total, peak())


def photos_shardmr(source, steps):
    import shardmr as smr

    dataset = smr.read(source).map(smr.image.RandomResizedCrop(224)).map(smr.image.RandomHorizontalFlip())
    stream = dataset.decode().to_tuple("jpg cls").stream(64, int(steps), on_error=os.environ.get("ON_ERROR", "raise"))
    print(sum(len(labels) for images, labels in stream if images.shape[1:] == (3, 224, 224)))


def photos_webdataset(source, _):
    import torch
    import webdataset as wds
    from workloads import CORES, augment

    dataset = wds.WebDataset(source, shardshuffle=100).shuffle(1000).map(augment).batched(64)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=CORES)
    print(sum(len(labels) for images, labels in loader if images.permute(0, 3, 1, 2).shape[1:] == (3, 224, 224)))


def tokens_shardmr(steps, *urls):
    import shardmr as smr

    tokens = smr.from_table(list(urls)).map(smr.text.Tokenize(TOKENIZER, field="text"))
    rows = tokens.pack_sequences("ids.npy", LENGTH, eos=50256).stream(ROWS, int(steps))
    print(sum(batch["ids.npy"].numel() for batch in rows))


def tokens_datasets(steps, *urls):
    """Batched tokenising and packing in one map, on a DataLoader's workers, with NumPy and no Python lists of ids."""
    from itertools import islice

    import datasets
    import numpy as np
    import torch
    from workloads import CORES

    import shardmr as smr

    tokenize = smr.text.Tokenize(TOKENIZER, field="text")

    def packed(batch):
        encoded = tokenize._of_batches()([{"text": text} for text in batch["text"]])
        ids = np.concatenate([np.append(own["ids.npy"], 50256) for own in encoded])
        return {"ids": list(ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    os.environ["OMP_NUM_THREADS"] = "1"
    texts = datasets.load_dataset("parquet", data_files=list(urls), split="train", streaming=True)
    rows = texts.shuffle(seed=0, buffer_size=10_000).map(packed, batched=True, remove_columns=["text"])
    loader = torch.utils.data.DataLoader(rows, batch_size=ROWS, num_workers=CORES)
    print(sum(batch["ids"].numel() for batch in islice(loader, int(steps))))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
