"""Cases whose results a release has fixed for good: the loader's order, random draws, and finished jobs.

They use only public names, so that a release can record its own results:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released_cases.py tests/fixtures/vN

Add cases freely, but never record an old one again.
"""

import copy
import functools
import hashlib
import itertools
import json
import operator
import os
import random
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from support import INLINE, captions, encoded, photo, write_tar

import shardmr as smr
from shardmr.image import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize


def digest(value):
    return hashlib.sha256(json.dumps(value, default=lambda array: array.tolist()).encode()).hexdigest()[:16]


def numbers(count, per_shard, first=0):
    return smr.range(first, first + count, samples_per_shard=per_shard)


def written(folder, count, per_shard, *, stated_bytes=None, suffix=".tar"):
    """A job's output. With `stated_bytes`, its records say that each sample is so large, which is all that the order sees."""
    items = smr.from_items(captions(range(count)), samples_per_shard=per_shard)
    dataset = items.write(f"{folder}/%04d{suffix}", **INLINE).dataset
    if stated_bytes:
        for file in (folder / ".shardmr").glob("*.json"):
            record = json.loads(file.read_text())
            file.write_text(json.dumps({**record, "tar_bytes": stated_bytes * record["ledger"]["written"]}))
        for manifest in (folder / ".shardmr/jobs").glob("*.manifest.json"):
            manifest.unlink()
    return dataset.to_tuple("__key__")


def foreign(folder, shards, per_shard, size):
    for n in range(shards):
        write_tar(folder / f"{n}.tar", captions(range(n * per_shard, (n + 1) * per_shard), size))
    return smr.read(folder).to_tuple("__key__")


def epochs(dataset, batch_size, ranks=1, **options):
    """Two epochs of each rank's batches, and its state in the middle of the third."""
    found = []
    for rank in range(ranks):
        loader = dataset.loader(batch_size, workers=0, format="numpy", rank=rank, world_size=ranks, **options)
        found += [len(loader), list(loader), list(loader), next(iter(loader)), loader.state_dict()]
        found[-1].pop("mix", None)  # a note that the release did not write, and does not read
    return found


def three_datasets():
    return [numbers(900, 3), numbers(500, 50, 1000), numbers(70, 70, 2000)]


ORDERS = {
    "600 shards": lambda _: epochs(numbers(3001, 5), 16, seed=3),
    "long shards": lambda _: epochs(numbers(3001, 1000), 4),
    "a job's 12 shards": lambda folder: epochs(written(folder, 120, 10), 8),
    "a job's 420 shards": lambda folder: epochs(written(folder, 840, 2), 8, seed=1),
    "large samples": lambda folder: epochs(foreign(folder, 3, 40, 200_000), 2),
    "large samples, batches of 192": lambda folder: epochs(written(folder, 3000, 1000, stated_bytes=300_000), 192),
    "large samples, batches of 300": lambda folder: epochs(written(folder, 3000, 1000, stated_bytes=300_000), 300),
    "large compressed shards": lambda folder: epochs(written(folder, 200, 20, stated_bytes=10**8, suffix=".tgz"), 8),
    "a mix": lambda _: epochs(smr.mix(three_datasets(), [5, 3, 0.5], seed=2), 12, ranks=2, seed=5),
    "a mix until all": lambda _: epochs(smr.mix(three_datasets(), [2, 1, 1], until="all"), 10),
    "an unshuffled mix": lambda _: epochs(smr.mix(three_datasets()), 6, shuffle=False),
    "three ranks": lambda _: epochs(numbers(1000, 30), 7, ranks=3),
    "evaluation": lambda _: epochs(numbers(107, 10), 8, ranks=3, shuffle=False, drop_last=False),
    "evaluation, one sample left": lambda _: epochs(numbers(97, 10), 8, ranks=4, shuffle=False, drop_last=False),
    "a piece of a split": lambda _: epochs(numbers(500, 40).split(3, equal=True)[1], 8),
}


def grids():
    """Images whose pixels hold their own row and column, so that a result shows what was drawn."""
    grid = np.stack([*np.indices((40, 60)), np.full((40, 60), 255)], axis=2).astype(np.uint8)
    return smr.from_items([{"png": grid}] * 12, samples_per_shard=5)


def drawn(sample, rng):
    return {**sample, "json": [*sample.get("json", []), int(rng.integers(10**9))]}


def drawn_from_globals(sample):
    import torch

    return {"cls": [random.random(), np.random.random(), torch.rand(1).item()]}


def everywhere(dataset, folder):
    """What a loop of two epochs, a job and a loader make of a dataset."""
    stored = dataset.write(folder, **INLINE).dataset.decode()
    passes = dataset.to_torch()
    return [list(passes), list(passes), [{**sample, "__url__": 0} for sample in stored], epochs(dataset, 4, seed=7)]


def on_device(*names):
    ops = {
        "crop": smr.device.RandomCrop(16, padding=2),
        "flip": smr.device.RandomHorizontalFlip(),
        "jitter": smr.device.ColorJitter(brightness=0.5),
    }
    return list(grids().to_tuple("png").loader(4, workers=0, seed=2, on_device=[ops[name] for name in names]))


def shuffled_across(folder):
    dataset = smr.from_items(captions(range(100)), samples_per_shard=20).shuffle_all(4).write(folder, **INLINE).dataset
    return [(os.path.basename(sample["__url__"]), sample["__key__"]) for sample in dataset]


DRAWS = {
    "crop and flip": lambda folder: everywhere(
        grids().map(RandomCrop(16, padding=3, seed=1)).decode().map(RandomHorizontalFlip()), folder
    ),
    "resized crop": lambda folder: everywhere(grids().map(RandomResizedCrop(8, interpolation="nearest")), folder),
    "random_map": lambda folder: everywhere(grids().random_map(drawn).random_map(drawn, seed=9), folder),
    "after flat_map": lambda _: list(grids().flat_map(lambda sample: [sample] * 2).random_map(drawn)),
    "after repeat": lambda _: list(grids().repeat(3).random_map(drawn)),
    "after map_batches": lambda _: list(grids().map_batches(copy.copy, 4, format="list").random_map(drawn)),
    "global generators": lambda _: epochs(grids().map(drawn_from_globals), 4),
    "device ops": lambda _: [on_device("crop", "flip"), on_device("jitter")],
    "shuffle": lambda _: list(numbers(100, 30).repeat(2).shuffle(10, seed=1)),
    "shuffle_all": shuffled_across,
    "a mix in a loop": lambda _: list(smr.mix(three_datasets(), [3, 2, 1], seed=1)),
}


def make_inputs(folder):
    """Their times are whole seconds, which an archive keeps."""
    for n in range(2):
        samples = [{**sample, "jpg": encoded(photo(12, 16, n))} for sample in captions(range(2 * n, 2 * n + 2))]
        write_tar(folder / f"shards/{n}.tar", samples)
    for name in ("cat/a.txt", "cat/a.json", "dog/b.v2.txt"):
        (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "files" / name).write_text("1")
    (folder / "rows.csv").write_text("key;note\ns00001;one\ns00002;two\n")
    (folder / "rows.jsonl").write_text('{"txt": "a", "cls": 1}\n{"txt": "b", "cls": 2}\n')
    for make in (lambda: None, JOBS["cache at a path"]().count):
        make()
        for file in folder.rglob("*"):
            os.utime(file, (10**9, 10**9))


def shards():
    return smr.read("shards")


def items():
    """For a job that reads a whole stream, which would know stored shards by their absolute paths."""
    return smr.from_items(captions(range(4)), samples_per_shard=2)


def calls_shardmr(sample, resize=Resize(8), other=smr.range(3).map(abs).shuffle(2), kept=smr.range(2).fully_executed()):  # noqa: B008
    return {**resize(sample), "json": [sum(other), sum(kept), len(list(smr.read("shards")))]}


class Model:
    def __init__(self, suffix):
        self.suffix = suffix

    def __call__(self, sample):
        return {"txt": sample["txt"] + self.suffix}


def with_draw(sample, rng):
    return sample


# The standard library's functions are hashed by name, so these cases hold on every version of Python.
JOBS = {
    "copy": shards,
    "decode": lambda: shards().decode("pil", only="jpg cls", allow_pickle=True),
    "select and rename": lambda: shards().select("txt jpg;png").rename(text="txt"),
    "map and filter": lambda: shards().map(copy.copy, 2).filter(operator.itemgetter("txt")),
    "map_batches": lambda: shards().map_batches(copy.copy, 2, format="list").map_batches(copy.copy, 3),
    "tuples": lambda: (
        shards().to_tuple("__key__ txt").map_tuple(str, None).map(functools.partial(zip, ("__key__", "txt"))).map(dict)
    ),
    "flat_map": lambda: shards().flat_map(functools.partial(itertools.repeat, times=1)),
    "image ops": lambda: shards().map(Resize(10)).map(Resize((9, 9), "lanczos", field="jpg")).map(CenterCrop(8)),
    "random image ops": lambda: (
        shards().map(RandomCrop(9, 1, seed=2)).map(RandomResizedCrop(8, (0.5, 1))).map(RandomHorizontalFlip(0.3))
    ),
    "shell": lambda: shards().shell("true", base="x", on_error="skip"),
    "shuffle": lambda: shards().shuffle(3, seed=1),
    "reshard": lambda: shards().reshard(3).reshard(size=10**6, rekey=True),
    "shuffle_all and sort": lambda: shards().shuffle_all(1).sort("cls", reverse=True),
    "distinct and group_by": lambda: shards().distinct("txt", ordered=False).group_by("cls", list),
    "join of shards": lambda: shards().select("txt").join(shards().select("cls")),
    "join of a table": lambda: shards().join("rows.csv", how="left"),
    "take and skip": lambda: items().skip(1).take(2),
    "batch": lambda: items().batch(2, drop_remainder=True).unbatch(),
    "repeat": lambda: items().repeat(2).prefetch(2),
    "interleave": lambda: smr.from_items([["shards/0.tar"], ["shards/1.tar"]]).interleave(smr.read, 2),
    "mix": lambda: smr.mix([items(), smr.from_items(captions(range(4, 9)))], [1, 2], seed=3),
    "a piece of a split": lambda: shards().split(3)[1],
    "fully_executed": lambda: smr.from_items(captions(range(2))).fully_executed(),
    "cache at a path": lambda: shards().decode(only="cls").cache("cached"),
    "from_items": lambda: smr.from_items(captions(range(3)), samples_per_shard=2),
    "from_generator": lambda: smr.from_generator(copy.copy, [captions(range(2))]),
    "from_files": lambda: smr.from_files("files"),
    "from_table of CSV": lambda: smr.from_table("rows.csv", "key", delimiter=";", encoding="utf-8", header_line=1),
    "from_table of JSON Lines": lambda: smr.from_table("rows.jsonl"),
    "from_torch": lambda: smr.from_torch([("a", 1), ("b", 2)], "txt cls"),
    "from_torch of an iterable": lambda: smr.from_torch(frozenset([("a", 1)])),
}
# A user's function is hashed by its bytecode, which belongs to one version of Python.
JOBS_OF_PYTHON_3_11 = {
    "a lambda": lambda: shards().map(lambda sample: {**sample, "txt": sample["txt"].upper()}),
    "a class": lambda: shards().map(Model, init_kwargs={"suffix": b"!"}),
    "random_map": lambda: shards().random_map(with_draw, seed=4),
    "a function that calls shardmr": lambda: shards().map(calls_shardmr),
}


def run_job(name):
    return (JOBS | JOBS_OF_PYTHON_3_11)[name]().write(f"out/{name}/", **INLINE)


def record(fixtures):
    digests = {}
    for name, case in (ORDERS | DRAWS).items():
        with tempfile.TemporaryDirectory() as folder:
            digests[name] = digest(case(Path(folder)))
    (fixtures / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fixtures / "finished-jobs.tar.xz", "w:xz") as archive:
        os.chdir(folder)
        make_inputs(Path(folder))
        for name in JOBS | JOBS_OF_PYTHON_3_11:
            run_job(name)
        archive.add(folder, ".")


if __name__ == "__main__":
    import released_cases  # under its own name, as the tests import it

    released_cases.record(Path(sys.argv[1]).resolve())
