"""Images a second that reach one GPU as normalised batches of 256, alone and with ResNet-50 training on them.

The workload is `load`. Start-up is left out: the clock runs over the second and third epochs. Needs torchvision.
"""

import statistics
import time

import inputs
import torch
import torchvision
import webdataset as wds
import workloads
from run import arguments

import shardmr as smr
from shardmr.device import DecodeJpeg, Normalize, RandomHorizontalFlip

BATCH = 256


def cpu_decoding(source):
    dataset = smr.read(source).map(smr.image.RandomResizedCrop(224)).decode().to_tuple("jpg cls")
    return dataset.loader(BATCH, device="cuda", on_device=[RandomHorizontalFlip(), Normalize()])


def gpu_decoding(source):
    ops = [DecodeJpeg(224, scale=(0.08, 1)), RandomHorizontalFlip(), Normalize()]
    return smr.read(source).decode(only="cls").to_tuple("jpg cls").loader(BATCH, device="cuda", on_device=ops)


class Peer:
    def __init__(self, source):
        dataset = wds.WebDataset(workloads.shards(source), shardshuffle=100).shuffle(1000)
        self.loader = torch.utils.data.DataLoader(
            dataset.map(workloads.augment).batched(BATCH, partial=False),
            batch_size=None,
            num_workers=workloads.CORES,
            pin_memory=True,
            persistent_workers=True,
        )

    def __iter__(self):
        for images, labels in self.loader:
            images = images.cuda(non_blocking=True).permute(0, 3, 1, 2)
            yield images.float().sub_(116).div_(58), labels.cuda(non_blocking=True)


def trainer():
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(images, labels):
        with torch.autocast("cuda", torch.bfloat16):
            torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def rate(loader, step) -> float:
    for epoch in range(3):
        if epoch <= 1:
            torch.cuda.synchronize()
            count, started = 0, time.perf_counter()
        for images, labels in loader:
            step(images, labels)
            count += len(labels)
    torch.cuda.synchronize()
    return count / (time.perf_counter() - started)


def main() -> None:
    args = arguments(__doc__).parse_args()
    source = inputs.photo_shards(args.photos, args.scratch / "photos-gpu", 32)
    candidates = {"webdataset": Peer, "shardmr": cpu_decoding, "shardmr with DecodeJpeg": gpu_decoding}
    for name, step, rounds in (("loading", lambda *batch: None, args.pairs), ("ResNet-50", trainer(), 1)):
        rates = [[rate(make(source), step) for make in candidates.values()] for _ in range(rounds)]
        for at, candidate in enumerate(candidates):
            own = statistics.median(run[at] for run in rates)
            ratio = statistics.median(run[at] / run[0] for run in rates)
            print(
                f"{name:10} {candidate:24} {ratio:.2f}x {own:7,.0f} images/s, {own * 3 * 224**2 / 1e6:,.0f} MB/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
