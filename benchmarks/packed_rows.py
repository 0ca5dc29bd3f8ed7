"""Rows of chats with their images: how full they are, how fast they load beside Megatron-Energon, and in how much memory.

python benchmarks/packed_rows.py PHOTOS
"""

import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import inputs
import numpy as np
import psutil
from packed_rows_candidates import IMAGES, LENGTH
from run import arguments

import shardmr as smr

HERE = {"workers": 0, "format": "numpy"}
SAMPLES = 8000


def sizes(count: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The tokens and the images of each sample."""
    rng = np.random.default_rng(0)
    text, few = rng.lognormal(5, 0.9, count).astype(int).clip(8, 2000), rng.choice(4, count, p=[0.2, 0.6, 0.15, 0.05])
    tiles = rng.integers(0, 13, count)
    return {
        "0 to 3 images of 144 tokens": (text + 144 * few, few),
        "0 to 3 images of 576 tokens": (text + 576 * few, few),
        "0 to 3 images of 64 tokens": (text + 64 * few, few),
        "0 to 12 tiles of 160 tokens": (text + 160 * tiles, tiles),
        "any length up to a row's": (rng.integers(1, LENGTH + 1, count), few),
    }


def fill() -> None:
    """A row's share is of the limit that the data needs more of, so 100% is the most that any packer could reach."""
    for name, (tokens, images) in sizes(40_000).items():
        items = [{"ids.npy": np.ones(n, np.int8), "images": int(k)} for n, k in zip(tokens, images, strict=True)]
        rows = smr.from_items(items, samples_per_shard=10_000)
        rows = rows.pack_sequences("ids.npy", LENGTH, keep="images", limits={"images": IMAGES})
        rows = rows.map(lambda row: np.array([row["ids.npy"].sum() / LENGTH, sum(row["images"]) / IMAGES]))
        loader = rows.loader(8, **HERE)
        loader.keys_at(0)  # which measures the samples
        started = time.perf_counter()
        planning = len(loader) and (time.perf_counter() - started) / len(items)
        found = list(rows), np.concatenate(list(loader)), np.concatenate(list(islice(rows.stream(8, **HERE), 1500)))
        shares = (np.mean(own, 0).max() for own in found)
        print("{}: {:.1%} in a loop or a job, {:.1%} in a loader, {:.1%} in a stream".format(name, *shares), end="; ")
        print(f"len(loader) takes {planning * 1e6:.0f} µs a sample", flush=True)


def chat_shards(photos: Path, folder: Path) -> Path:
    jpegs = [path.read_bytes() for path in sorted(photos.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    tokens, images = next(iter(sizes(16_000).values()))

    def chat(n: int) -> dict:
        ids = np.arange(tokens[n], dtype=np.int32)
        files = {f"{at}.jpg": jpegs[(3 * n + at) % len(jpegs)] for at in range(images[n])}
        return {"ids.npy": ids, "labels.npy": ids, "json": json.dumps({"images": len(files)}).encode(), **files}

    return inputs._write(folder, 16, 1000, chat)


def timed(candidate: str, folder: Path, samples: int) -> dict[str, float]:
    """The whole process's seconds, and the most memory of its own that it and one of its workers had."""
    command = [sys.executable, Path(__file__).with_name("packed_rows_candidates.py"), candidate, folder, str(samples)]
    started, peaks = time.perf_counter(), Counter()
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            time.sleep(0.25)
            for own in [process, *process.children(recursive=True)] if process.poll() is None else ():
                try:
                    memory, who = own.memory_info(), "main" if own is process else "worker"
                except psutil.Error:
                    continue
                peaks[who] = max(peaks[who], (memory.rss - memory.shared) / 1e6)
        assert process.returncode == 0
        return {"seconds": time.perf_counter() - started, **peaks, **json.loads(process.stdout.read().splitlines()[-1])}


def speed(folder: Path, rounds: int) -> None:
    candidates = ["loader", "stream", *["energon"] * bool(importlib.util.find_spec("megatron"))]
    if "energon" in candidates and not (folder / ".nv-meta").exists():
        options = [
            "--non-interactive",
            "--split-ratio",
            "1,0,0",
            "--sample-type",
            "CrudeWebdataset",
            "--num-workers",
            "2",
        ]
        subprocess.check_output([Path(sys.executable).with_name("energon"), "prepare", folder, *options])
    timed("loader", folder, 1)  # which stores its index and its columns, as Energon's `prepare` has
    runs = [{name: timed(name, folder, SAMPLES) for name in candidates} for _ in range(rounds)]
    for name in candidates:
        own = {what: statistics.median(run[name][what] for run in runs) for what in runs[0][name]}
        line = "{seconds:.1f} s, {rate:.0f} images a second after the first batch, rows {fill:.1%} full".format(**own)
        if "energon" in candidates:
            whole = statistics.median(run["energon"]["seconds"] / run[name]["seconds"] for run in runs)
            steady = statistics.median(run[name]["rate"] / run["energon"]["rate"] for run in runs)
            line += f"; {whole:.2f} and {steady:.2f} times as fast as Energon"
        longer = timed(name, folder, 3 * SAMPLES)
        print(f"{name}: {line}")
        print(
            f"  a worker has {own['worker']:.0f} MB, and {longer['worker']:.0f} MB in three times the samples", end="; "
        )
        print(f"the training process {own['main']:.0f} and {longer['main']:.0f} MB", flush=True)


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()
    fill()
    speed(chat_shards(args.photos, args.scratch / "chats"), args.pairs)
