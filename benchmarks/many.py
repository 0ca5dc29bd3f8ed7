"""A job of 100,000 tiny shard pairs, beside no-op tasks on the same cluster.

python benchmarks/many.py [--shards 100000] [--scratch FOLDER]
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distributed import Client, LocalCluster, wait

import shardmr as smr

DRIVER = """
import glob, sys, time
import distributed, shardmr as smr
started = time.monotonic()
job = smr.read(sys.argv[1]).map(lambda sample: sample).submit(sys.argv[2], client=sys.argv[3], progress=False)
while not glob.glob(f"{sys.argv[2]}/.shardmr/*.json"):
    time.sleep(0.1)
first = time.monotonic() - started
job.result()
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(first, time.monotonic() - started, peak / 1000)
"""


def nothing(number: int) -> None:
    pass


def no_op_rate(client: Client, count: int) -> float:
    """In graphs of 1,000, two at a time, which is quicker than one large graph."""
    started, earlier = time.monotonic(), []
    for first in range(0, count, 1000):
        futures = client.map(nothing, range(first, min(first + 1000, count)), pure=False)
        wait(earlier)
        earlier = futures
    wait(earlier)
    return count / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "shardmr-benchmarks"))
    args = parser.parse_args()
    source, out = args.scratch / f"tiny-{args.shards}", args.scratch / "tiny-out"
    if not source.exists():
        source.mkdir(parents=True)
        with smr.TarWriter(data := io.BytesIO()) as writer:
            writer.write({"__key__": "a", "txt": "tiny"})
        for number in range(args.shards):
            (source / f"{number:06d}.tar").write_bytes(data.getvalue())
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        command = [sys.executable, "-c", DRIVER, source, out, cluster.scheduler_address]
        before = no_op_rate(client, args.shards // 10)
        (first, seconds, peak), (_, again, peak_again) = (
            map(float, subprocess.check_output(command).split()) for _ in range(2)
        )
        no_ops = (before + no_op_rate(client, args.shards // 10)) / 2
    assert smr.read(out).count() == args.shards
    print(
        f"{args.shards / seconds:.0f} shards/s, {args.shards / seconds / no_ops:.2f} of the {no_ops:.0f} no-op tasks/s; the first "
        f"commit after {first:.1f} s, {first / seconds:.1%} of {seconds:.0f} s; "
        f"a rerun takes {again:.1f} s, {again / seconds:.1%}; the driver peaks at {max(peak, peak_again):.0f} MB"
    )
    shutil.rmtree(out)


if __name__ == "__main__":
    main()
