"""End-to-end time of resizing 100 shards and training for one epoch: while the job runs, and after it.

Each step sleeps, to stand in for a GPU: it takes time, and leaves the cores free.
"""

import shutil
import statistics
import time
from pathlib import Path

import inputs
from run import arguments

import shardmr as smr

SHARDS, PER_SHARD, STEP_SECONDS = 100, 80, 0.1


def run(source: Path, out: Path, live: bool) -> tuple[float, int, list[list[str]]]:
    """The seconds in all, the shards done at the first batch, and the batches' keys."""
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    job = smr.read(source).map(smr.image.Resize(256)).submit(out, progress=False)
    dataset = job.dataset if live else job.result().dataset
    batches, done = [], 0
    for _, keys in dataset.map(smr.image.RandomResizedCrop(224)).to_tuple("jpg __key__").loader(64, format="numpy"):
        done = done or job.status().shards_done
        batches.append(keys)
        time.sleep(STEP_SECONDS)
    job.result()
    return time.perf_counter() - started, done, batches


def main() -> None:
    args = arguments(__doc__).parse_args()
    source = inputs.photo_shards(args.photos, args.scratch / "photos-live", SHARDS, PER_SHARD)
    pairs = [[run(source, args.scratch / "ours", live) for live in (True, False)] for _ in range(args.pairs)]
    assert all(live[2] == after[2] for live, after in pairs), "the batches differ"
    live, after = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
    print(
        f"live {live:.1f} s, process then train {after:.1f} s: {statistics.median(b[0] / a[0] for a, b in pairs):.2f}x; "
        f"first batch with at most {max(pair[0][1] for pair in pairs)} of {SHARDS} shards done"
    )


if __name__ == "__main__":
    main()
