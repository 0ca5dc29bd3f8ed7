"""A loader whose captions come from a table of ten million rows in random order, beside the same loader without.

python benchmarks/side_data.py PHOTOS
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import shardmr as smr

CAPTIONS = 10_000_000


def load(shards: str, table: str) -> None:
    dataset = smr.read(shards).map(lambda sample: {**sample, "txt": "the old caption"})
    dataset = dataset.join(table, how="left", replace=True) if table else dataset
    dataset = dataset.map(smr.image.RandomResizedCrop(224)).decode().to_tuple("jpg txt")
    started, counts = None, Counter()
    for _, captions in dataset.loader(64):
        started = started or time.perf_counter()
        counts.update(caption[:7] for caption in captions)
    print(json.dumps({"rate": counts.total() / (time.perf_counter() - started), "new": counts["A photo"]}))


def captions(path: Path) -> Path:
    """Nine in ten of the samples have one."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    numbers = np.random.default_rng(0).permutation(CAPTIONS * 10 // 9)
    if not path.exists():
        with pq.ParquetWriter(path, pa.schema({"key": pa.string(), "txt": pa.string()})) as writer:
            for own in np.array_split(numbers[numbers % 10 > 0], 100):
                texts = [
                    f"A photo of thing {n}, which stands in a field of long grass under a cloudy sky." for n in own
                ]
                writer.write_table(pa.table({"key": [f"{n:08d}" for n in own], "txt": texts}))
    return path


def timed(shards: Path, table: Path | str, cache: str) -> dict[str, float]:
    """Memory is the peak of all the processes' own, without what the page cache lends them."""
    import psutil

    started, peak, env = time.perf_counter(), 0.0, {**os.environ, "SHARDMR_CACHE": cache}
    with psutil.Popen([sys.executable, __file__, "load", shards, table], stdout=subprocess.PIPE, env=env) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                infos = [own.memory_info() for own in (process, *process.children(recursive=True))]
                peak = max(peak, sum(own.rss - own.shared for own in infos) / 1e6)
                process.wait(0.25)
        return {"seconds": time.perf_counter() - started, "memory": peak, **json.loads(process.stdout.read())}


def main() -> None:
    import inputs
    from run import arguments

    args = arguments(__doc__).parse_args()
    table = captions(args.scratch / "captions.parquet")
    sources = {
        "photos": inputs.photo_shards(args.photos, args.scratch / "photos"),
        "prepared photos": inputs.prepared_shards(args.photos, args.scratch / "prepared"),
    }
    with tempfile.TemporaryDirectory(dir=args.scratch) as cache:
        plain, first = (timed(sources["photos"], own, cache) for own in ("", table))
        size = sum(file.stat().st_size for file in Path(cache, "joins").rglob("*"))
        print(
            f"The index takes {first['seconds'] - plain['seconds']:.0f} s once, {size / 1e6:,.0f} MB of disk, and "
            f"{first['memory'] - plain['memory']:.0f} MB more memory at the peak"
        )
        for name, shards in sources.items():
            runs = [[timed(shards, own, cache) for own in ("", table)] for _ in range(args.pairs)]
            whole = statistics.median(plain["seconds"] / joined["seconds"] for plain, joined in runs)
            steady = statistics.median(joined["rate"] / plain["rate"] for plain, joined in runs)
            more = statistics.median(joined["memory"] - plain["memory"] for plain, joined in runs)
            print(
                f"{name}: {whole:.2f} of the plain rate, {steady:.2f} after the first batch; {more:.0f} MB more; "
                f"{runs[0][1]['new']:,} captions replaced"
            )


if __name__ == "__main__":
    load(*sys.argv[2:]) if sys.argv[1:2] == ["load"] else main()
