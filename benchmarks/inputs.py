"""Build the benchmarks' input shards. webdataset writes them, so they are foreign to shardmr and have no records."""

import io
import json
import random
from pathlib import Path

SHARDS, PHOTOS_PER_SHARD, TEXTS_PER_SHARD = 16, 1000, 20_000


def photo_shards(photos: Path, folder: Path, shards: int = SHARDS, per_shard: int = PHOTOS_PER_SHARD) -> Path:
    images = [path.read_bytes() for path in sorted(photos.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not images:
        raise SystemExit(f"{photos} holds no JPEG files.")
    return _write(folder, shards, per_shard, lambda n: {"jpg": images[n % len(images)], "cls": n % len(images)})


def prepared_shards(photos: Path, folder: Path) -> Path:
    """Photos as a resize job leaves them: a shorter side of 256, JPEG quality 90, 4:2:0."""
    from PIL import Image

    def prepared(path: Path) -> bytes:
        image = Image.open(path).convert("RGB")
        size = [round(side * 256 / min(image.size)) for side in image.size]
        image.resize(size, Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()

    images = [prepared(path) for path in sorted(photos.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    return _write(folder, SHARDS, 3000, lambda n: {"jpg": images[n % len(images)], "cls": n % len(images)})


def array_shards(folder: Path) -> Path:
    import numpy as np

    rng = np.random.default_rng(0)
    return _write(folder, SHARDS, 20_000, lambda n: {"npy": rng.integers(0, 256, (32, 32, 3), np.uint8), "cls": n % 10})


def text_shards(folder: Path, shards: int = SHARDS, per_shard: int = TEXTS_PER_SHARD) -> Path:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)]

    def sample(n: int) -> dict:
        text = " ".join(rng.choices(words, k=200))[:600]
        return {"txt": text, "json": json.dumps({"id": n, "score": rng.random()}).encode(), "cls": n % 1000}

    return _write(folder, shards, per_shard, sample)


def as_one_tar(folder: Path) -> Path:
    """The samples of a folder's shards, in one file beside it."""
    import shardmr as smr

    if not (path := folder.with_suffix(".tar")).exists():
        with smr.TarWriter(path) as writer:
            for sample in smr.read(folder):
                writer.write(sample)
    return path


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
