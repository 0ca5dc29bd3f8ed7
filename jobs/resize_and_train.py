"""One job from raw shards to a model: resize on Dask, and train on the results as they appear.

python jobs/resize_and_train.py raw/ run/ --classes 1000 --ranks 4 --gpus-per-rank 1 --scheduler tcp://head:8786

The shards need `jpg` and `cls`. Run it again after any failure, and both halves resume.
"""

import argparse
import functools

import torch
from torch import nn

import shardmr as smr
from shardmr.device import Normalize, RandomHorizontalFlip


def fit(context: smr.TrainContext, classes: int, batch_size: int, epochs: int) -> None:
    layers = [nn.Conv2d(3, 32, 8, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, classes)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(context.device))
    optimizer = torch.optim.Adam(model.parameters())
    loader = context.loader(batch_size, on_device=[RandomHorizontalFlip(), Normalize()])
    context.restore(model=model, optimizer=optimizer)
    while loader.epoch < epochs:
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step % 10 == 1:
                context.report(epoch=loader.epoch, step=loader.step, loss=loss, waiting=loader.wait_share)
            if loader.step % 100 == 0:
                context.save(model=model, optimizer=optimizer)
        context.save(model=model, optimizer=optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("out", help="gets the resized shards and the checkpoint")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gpus-per-rank", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default local clusters")
    args = parser.parse_args()

    job = smr.read(args.source).map(smr.image.Resize(80)).submit(f"{args.out}/shards", client=args.scheduler)
    trained = smr.train(
        functools.partial(fit, classes=args.classes, batch_size=args.batch_size, epochs=args.epochs),
        job.dataset.map(smr.image.RandomResizedCrop(64)).decode().to_tuple("jpg cls"),
        ranks=args.ranks,
        gpus_per_rank=args.gpus_per_rank,
        client=args.scheduler,
        checkpoint=f"{args.out}/model",
    )
    print(job.result(), trained, sep="\n")


if __name__ == "__main__":
    main()
