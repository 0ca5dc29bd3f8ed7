"""Removes 100 keys from 10,000 shards, and counts the shards that are opened for it.

python benchmarks/takedown.py
"""

import random
import sys
import tempfile
import time

import shardmr as smr

SHARDS, PER_SHARD, KEYS = 10_000, 100, 100


def shard_of(number: int) -> list[dict]:
    return [{"__key__": f"k{n}", "txt": "x" * 500} for n in range(number * PER_SHARD, (number + 1) * PER_SHARD)]


def main() -> None:
    opened: set[str] = set()
    sys.addaudithook(lambda event, details: event == "open" and opened.add(str(details[0])))
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        samples = smr.from_items([{"n": n} for n in range(SHARDS)], samples_per_shard=1)
        samples.flat_map(lambda own: shard_of(int(own["n"]))).write(folder, progress=False)
        for title in ("With no key column, which this stores", "With one"):
            numbers = rng.sample(range(SHARDS * PER_SHARD), KEYS)
            opened.clear()
            started = time.perf_counter()
            removal = smr.remove(folder, [f"k{n}" for n in numbers], client="inline", progress=False)
            seconds, read = time.perf_counter() - started, sum(path.endswith(".tar") for path in opened)
            assert removal == KEYS
            print(f"{title}: {seconds:.1f} s; {len(removal.shards)} shards hold the keys, and {read:,} were opened")


if __name__ == "__main__":
    main()
