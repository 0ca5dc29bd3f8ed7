import random
import tempfile
import time
from contextlib import ExitStack
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import UsageError

_SHAPES = ("disc", "ring", "square", "triangle")
_PICTURES = 6000
_SHARDS = 60
_BATCH = 64


@click.command("demo")
@option("--images", "Use your own images: class folders, or one class a file.", metavar="FOLDER")
@option("-o --output out", "Keep the shards here. [default: a temporary folder]", metavar="FOLDER")
@option("--steps", "Training steps.", 300, type=click.IntRange(1))
@options.cluster
def command(images: str | None, out: str | None, steps: int, client: str | None, quiet: bool) -> None:
    """Pack some images, resize them on Dask, and train a small network while that job runs.

    $ shardmr demo
    """
    how: dict[str, Any] = {"client": client, "progress": False if quiet else None}
    with ExitStack() as stack:
        folder = Path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmr-demo-")))
        if images is None:
            click.echo(f"Drawing {_PICTURES:,} pictures of {', '.join(_SHAPES)}")
            _draw(folder / "images")
        source = images or folder / "images"
        per_shard = max(shardmr.from_files(source).count() // _SHARDS, 16)
        click.echo(f"\n1. Packing {source}")
        packed = shardmr.from_files(source, samples_per_shard=per_shard).write(folder / "packed", **how)
        click.echo(packed)
        labelled, classes = _labelled(packed.dataset)

        click.echo("\n2. Resizing on Dask, and training on the shards as they appear")
        trainer = _Trainer(classes)  # first, since torch is slow to load and the job should not get a head start
        job = labelled.map(shardmr.image.Resize(56)).submit(folder / "resized", client=client, progress=False)
        if not quiet and job.dashboard_link:
            click.echo(f"Dask dashboard: {job.dashboard_link}", err=True)
        stack.callback(job.cancel)
        trainer.train(job, min(_BATCH, packed.written), steps)
        report = job.result()
        click.echo(f"\nThe resize job, at {report.written / report.seconds:,.0f} images/s: {report}")


def _draw(folder: Path) -> None:
    from PIL import Image, ImageDraw

    rng = random.Random(0)
    for number in range(_PICTURES):
        shape = _SHAPES[number % len(_SHAPES)]
        path = folder / shape / f"{number:05d}.jpg"
        width, height = rng.randint(400, 500), rng.randint(360, 400)
        dark, light = (tuple(rng.randint(low, low + 100) for _ in range(3)) for low in (0, 155))
        x, y, radius = width / 2 + rng.randint(-40, 40), height / 2 + rng.randint(-40, 40), rng.randint(70, 120)
        if path.exists():
            continue
        image = Image.new("RGB", (width, height), dark)
        pen, box = ImageDraw.Draw(image), (x - radius, y - radius, x + radius, y + radius)
        if shape in ("disc", "ring"):
            pen.ellipse(box, light if shape == "disc" else None, light, radius // 4)
        else:
            pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, number % 30, light)
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


def _labelled(dataset: shardmr.Dataset) -> tuple[shardmr.Dataset, int]:
    """The images as `jpg` and `cls`, and the number of classes. Without class folders, each image is its own class."""
    from shardmr.formats.codecs.registry import is_image

    found = {sample["__key__"]: sample.get("cls") for sample in dataset if any(map(is_image, sample))}
    if not found:
        raise UsageError("The folder holds no images. Name one with JPEG or PNG files.")
    labels = {key: number if label is None else int(label) for number, (key, label) in enumerate(found.items())}

    def image_and_label(sample: dict[str, Any]) -> list[dict[str, Any]]:
        key = sample["__key__"]
        return [{"__key__": key, "jpg": sample[name], "cls": labels[key]} for name in sample if is_image(name)][:1]

    return dataset.flat_map(image_and_label), max(labels.values()) + 1


class _Trainer:
    def __init__(self, classes: int) -> None:
        import torch
        from torch import nn

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # the other cores prepare the data
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.model = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(256, classes))
        self.optimizer = torch.optim.Adam(self.model.to(self.device).parameters(), 2e-3)
        self.criterion = nn.CrossEntropyLoss()

    def train(self, job: "shardmr.Job[shardmr.Dataset]", batch_size: int, steps: int) -> None:
        from shardmr.device import Normalize, RandomHorizontalFlip

        dataset = job.dataset.map(shardmr.image.RandomCrop(48)).decode().to_tuple("jpg cls")
        loader = dataset.loader(batch_size, device=self.device, on_device=[RandomHorizontalFlip(), Normalize()])
        losses: list[float] = []
        every, started = max(steps // 10, 1), 0.0
        for images, labels in islice(chain.from_iterable(repeat(loader)), steps):
            if not losses:
                status, started = job.status(), time.perf_counter()
                click.echo(f"First batch, on {self.device}, with {status.shards_done} of {status.shards} shards done")
            loss = self.criterion(self.model(images), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
            if len(losses) % every == 0:
                rate, mean = len(losses) * batch_size / (time.perf_counter() - started), sum(losses[-every:]) / every
                click.echo(f"step {len(losses):4}  epoch {loader.epoch}  loss {mean:.3f}  {rate:,.0f} images/s")
        loader.close()
        click.echo(
            f"Loss went from {losses[0]:.3f} to {sum(losses[-every:]) / every:.3f}. "
            f"Training waited for data {loader.wait_share:.0%} of the time."
        )
