"""Peak memory of any worker or pool process on the resize workload, with shards of 1,000 and of 10,000 photos."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import inputs
import psutil
from run import arguments


def peak_megabytes(source: Path, out: Path) -> float:
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, Path(__file__).with_name("with_shardmr.py"), "resize", source, out]
    job, peak = psutil.Popen(command), 0
    while job.poll() is None:
        with suppress(psutil.Error):
            peak = max([peak, *(child.memory_info().rss for child in job.children(recursive=True))])
        time.sleep(0.05)
    assert job.returncode == 0
    return peak / 1e6


def main() -> None:
    args = arguments(__doc__).parse_args()
    for shards in (1, psutil.cpu_count()):
        for size in (1000, 10_000):
            source = inputs.photo_shards(args.photos, args.scratch / f"photos-{shards}x{size}", shards, size)
            print(f"{shards} x {size:,} photos: {peak_megabytes(source, args.scratch / 'ours'):.0f} MB", flush=True)
            shutil.rmtree(source)


if __name__ == "__main__":
    main()
