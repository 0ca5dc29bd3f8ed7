"""What the loader's options cost and give: padding, packing, subsets, and the plan for ten million samples.

python benchmarks/loader_options.py PHOTOS
"""

import shutil
import statistics
import subprocess
import sys
import time

import inputs
import numpy as np
import slow_store
from run import arguments

import shardmr as smr
from shardmr.storage.location import Location

HERE = {"workers": 0, "format": "numpy"}
AT_SCALE = """
import json, sys, time, shardmr as smr
peak = lambda: next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
options, data = eval(sys.argv[2]), smr.read(sys.argv[1]).where(lambda columns: columns["n"] > 20)
data = data.pack_sequences("ids.npy", 2048) if options["batch_size"] == 8 else data
before, started = peak(), time.monotonic()
loader = data.loader(**options, workers=0, format="numpy")
if state := sys.stdin.read():
    loader.load_state_dict(json.loads(state))
next(iter(loader))
print(f"{time.monotonic() - started:.1f} s, {(peak() - before) / 1000:.0f} MB")
if not state:
    loader.load_state_dict({**loader.state_dict(), "step": len(loader) - 2})
    print(json.dumps(loader.state_dict()))
"""


def log_normal(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5.5, 1, count).astype(int).clip(1, 4096)


def padding() -> None:
    """The samples are sorted by class, with 1,000 classes."""
    items = [{"n": int(n), "cls": at // 100} for at, n in enumerate(log_normal(100_000))]
    data = smr.from_items(items).to_tuple("n cls")
    for name, options in {
        "no option": {"batch_size": 64},
        "length": {"batch_size": 64, "length": "n"},
        "max_total": {"batch_size": None, "length": "n", "max_total": 25_000},
    }.items():
        batches = list(data.loader(**options, **HERE))
        real = sum(n.sum() for n, _ in batches) / sum(len(n) * n.max() for n, _ in batches)
        classes = np.mean([len(set(labels[:64])) for _, labels in batches if len(labels) >= 64])
        print(f"{name}: {real:.1%} of a padded batch is real; {classes:.1f} classes among 64 samples")
    documents = smr.from_items(
        [{"ids.npy": np.ones(n, np.int16)} for n in log_normal(30_000)], samples_per_shard=10_000
    )
    rows = documents.pack_sequences("ids.npy", 4096, split=False).to_tuple("ids.npy")
    in_loader, in_loop = (np.mean([row[0].mean() for row in own]) for own in (rows.loader(8, **HERE), rows))
    print(f"Rows of whole samples are {in_loader:.2%} full in a loader, and {in_loop:.2%} in a loop or a job")


def subset(folder, pairs: int) -> None:
    def rate(data) -> float:
        loader = data.map(smr.image.RandomResizedCrop(224)).to_tuple("jpg").loader(64, format="numpy")
        next(iter(loader))
        started = time.perf_counter()
        return sum(1 for _ in loader) / (time.perf_counter() - started)

    def third(data):
        return data.split_by_hash({"some": 0.3, "rest": 0.7})["some"]

    ratio = statistics.median(rate(third(smr.read(folder))) / rate(smr.read(folder)) for _ in range(pairs))
    with slow_store.serving(folder) as url:
        data, sizes, read = third(smr.read(f"{url}/{{0000..0003}}.tar")), [], Location.read
        data.count()
        Location.read = lambda *range: sizes.append(len(got := read(*range)) * range[0].url.endswith(".tar")) or got
        used = sum(len(jpeg) for batch in data.loader(64, **HERE) for jpeg in batch["jpg"])
        Location.read = read
    print(
        f"A 30% subset loads at {ratio:.2f} of the full rate, and over HTTP fetches {sum(sizes) / used:.2f} times its JPEGs"
    )


def at_scale(scratch) -> None:
    """The shards are hard links to one, so that ten million samples fit on a disk."""
    shutil.rmtree(folder := scratch / "ten-million", ignore_errors=True)
    items = [{"cls": int(n), "ids.npy": np.ones(n // 20 + 1, np.uint8)} for n in log_normal(10_000)]
    columns = {"n": "cls", "of_10": lambda item: item["cls"] % 10, "of_100": lambda item: item["cls"] % 100}
    smr.from_items(items, samples_per_shard=10_000).write(
        folder / "one", columns=columns, client="inline", progress=False
    )
    for count in (1000, 10_000):
        shutil.copytree(folder / "one/.shardmr/columns", folder / f"{count}/.shardmr/columns")
        for number in range(count):
            (folder / f"{count}/{number:05d}.tar").hardlink_to(folder / "one/shard-000000.tar")
            (folder / f"{count}/.shardmr/{number:05d}.tar.json").hardlink_to(
                folder / "one/.shardmr/shard-000000.tar.json"
            )
    sized, by_total = {"batch_size": 256}, {"batch_size": None, "length": "n", "max_total": 100_000}
    cases = [sized, *(sized | {name: "n"} for name in ("weights", "length")), by_total, sized | {"shuffle": "full"}]
    cases += [sized | {"bucket_by": name} for name in ("of_10", "of_100")] + [{"batch_size": 8}]
    for count, options in [*((1000, own) for own in cases), (10_000, sized)]:
        command = [sys.executable, "-c", AT_SCALE, folder / str(count), repr(options)]
        if options["batch_size"] == 8:  # packing, whose first run measures the samples
            subprocess.run(command, input=b"", capture_output=True, check=True)
        first, state = subprocess.check_output(command, text=True, input="").splitlines()
        resumed = subprocess.check_output(command, text=True, input=state).strip()
        print(f"{count:,} shards, {options}: first batch {first}; resuming at the end {resumed}", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()
    padding()
    at_scale(args.scratch)
    subset(inputs.photo_shards(args.photos, args.scratch / "photos"), args.pairs)
