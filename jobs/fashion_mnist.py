"""Pack Fashion-MNIST (Zalando Research, MIT licence), process it on Dask, train on it and evaluate.

apt-get install dataset-fashion-mnist
python jobs/fashion_mnist.py
"""

import argparse
import gzip
import struct
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardmr as smr


def read_idx(folder: Path, name: str) -> np.ndarray:
    path = folder / f"{name}.gz"
    if not path.exists():
        raise SystemExit(f"{path} is missing. Install Debian's dataset-fashion-mnist, or name the files with --data.")
    data = gzip.decompress(path.read_bytes())
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def pack(data: Path, split: str, out: Path) -> smr.Dataset:
    images, labels = read_idx(data, f"{split}-images-idx3-ubyte"), read_idx(data, f"{split}-labels-idx1-ubyte")
    items = ({"png": image, "cls": label} for image, label in zip(images, labels, strict=True))
    return smr.from_items(items, samples_per_shard=2000).write(out).dataset


def prepare(sample: dict) -> dict:
    """Keep the pixels as an array, which loads faster than a PNG, with a channel axis in front."""
    return {"npy": sample["png"][None], "cls": sample["cls"]}


def network() -> nn.Module:
    layers = []
    for inputs, outputs in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))


def run(data: Path, work: Path, epochs: int) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    test = pack(data, "t10k", work / "packed-test").decode("l8").map(prepare)
    job = pack(data, "train", work / "packed-train").decode("l8").map(prepare).submit(work / "train")

    torch.manual_seed(0)
    model = network().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    loader = job.dataset.decode().to_tuple("npy cls").loader(128, device=device)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 2e-3 if epoch < epochs - 1 else 3e-4
        losses = []
        for images, labels in loader:  # the first epoch starts while the job is still running
            loss = nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    print(job.result())

    model.eval()
    right = total = 0
    with torch.no_grad():
        for images, labels in test.to_tuple("npy cls").loader(500, shuffle=False, drop_last=False, device=device):
            right += (model(images / 255).argmax(1) == labels).sum().item()
            total += len(labels)
    print(f"test accuracy {right / total:.4f} on {total} images")
    return right / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="the four .gz files")
    parser.add_argument("--out", type=Path, help="keep the shards here; by default in a temporary folder")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run(args.data, args.out or Path(temporary), args.epochs)


if __name__ == "__main__":
    main()
