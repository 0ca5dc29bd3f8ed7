"""Train with DistributedDataParallel under torchrun, on shards with `jpg` and `cls`, even while a job makes them.

torchrun --nproc-per-node 2 jobs/train_ddp.py small/ --classes 1000 --checkpoint run.pt

Stop it at any time and start it again, on any number of ranks: it goes on from its last checkpoint.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import shardmr as smr
from shardmr.device import Normalize, RandomHorizontalFlip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--checkpoint", required=True, help="a file that every rank can read")
    parser.add_argument("--global-batch", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    dataset = smr.read(args.source, follow=True).map(smr.image.RandomResizedCrop(64)).decode().to_tuple("jpg cls")
    on_device = [RandomHorizontalFlip(), Normalize()]
    loader = dataset.loader(args.global_batch // dist.get_world_size(), device=device, on_device=on_device)

    layers = [nn.Conv2d(3, 32, 8, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, args.classes)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(args.checkpoint):
        for name, state in torch.load(args.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    def save() -> None:
        if dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{args.checkpoint}.new")
            os.replace(f"{args.checkpoint}.new", args.checkpoint)

    for epoch in range(loader.epoch, args.epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step % 100 == 0:
                save()
        save()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {len(loader)} steps, waited for data {loader.wait_share:.0%} of the time")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
