"""Build the benchmarks' input shards. webdataset writes them, so they are foreign to shardmr and have no records."""

import json
import random
from pathlib import Path

SHARDS, PHOTOS_PER_SHARD, TEXTS_PER_SHARD = 16, 1000, 20_000


def photo_shards(photos: Path, folder: Path, shards: int = SHARDS, per_shard: int = PHOTOS_PER_SHARD) -> Path:
    images = [path.read_bytes() for path in sorted(photos.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not images:
        raise SystemExit(f"{photos} holds no JPEG files.")
    return _write(folder, shards, per_shard, lambda n: {"jpg": images[n % len(images)], "cls": n % len(images)})


def text_shards(folder: Path, shards: int = SHARDS, per_shard: int = TEXTS_PER_SHARD) -> Path:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)]

    def sample(n: int) -> dict:
        text = " ".join(rng.choices(words, k=200))[:600]
        return {"txt": text, "json": json.dumps({"id": n, "score": rng.random()}).encode(), "cls": n % 1000}

    return _write(folder, shards, per_shard, sample)


def _write(folder: Path, shards: int, per_shard: int, make) -> Path:
    import webdataset  # not at the top: Dask's workers import a benchmark again, and torch would fill their memory

    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        path = folder / f"{shard:04d}.tar"
        if not path.exists():
            with webdataset.TarWriter(str(path.with_suffix(".part"))) as writer:
                for n in range(shard * per_shard, (shard + 1) * per_shard):
                    writer.write({"__key__": f"{n:08d}", **make(n)})
            path.with_suffix(".part").rename(path)
    return folder
