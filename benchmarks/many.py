"""A job of very many tiny shard pairs, beside no-op tasks on the same cluster. A loader and a stream then read its output.

    python benchmarks/many.py [--shards 100000] [--kill] [--scratch FOLDER]

With --kill, the driver is killed half way, and run again. A million shards need 30 GB of disk.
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
from urllib.request import urlopen

import psutil
from distributed import Client, LocalCluster, wait

import shardmr as smr

DRIVER = """
import sys, shardmr as smr
smr.read(sys.argv[1]).map(lambda sample: sample).write(sys.argv[2], client=sys.argv[3], progress=False)
"""
READER = """
import itertools, sys, time, shardmr as smr
dataset, steps = smr.read(sys.argv[1]).to_tuple("__key__"), int(sys.argv[3])
batches, keys = getattr(dataset, sys.argv[2])(50, format="numpy"), set()
for (own,) in itertools.islice(batches, steps):
    keys or print(flush=True)
    keys.update(own)
assert len(keys) == 50 * steps, len(keys)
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


def tiny_shards(folder: Path, count: int) -> Path:
    if not folder.exists():
        (partial := folder.with_suffix(".part")).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            with smr.TarWriter(data := io.BytesIO()) as writer:
                writer.write({"__key__": str(number), "txt": "tiny"})
            (partial / f"{number:06d}.tar").write_bytes(data.getvalue())
        partial.rename(folder)
    return folder


def peak_of(process: subprocess.Popen) -> float:
    """Waits for its end, and gives the most megabytes that it had."""
    peak = 0.0
    while process.poll() is None:
        peak = max(peak, high_water(process.pid))
        time.sleep(0.1)
    assert not process.returncode
    return peak


def high_water(process: int) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1000 for line in lines if line.startswith("VmHWM")), 0)


def tasks_begun(dask_scheduler) -> int:
    return dask_scheduler.n_tasks


def run_job(title: str, command: list, client: Client, kill_after: float = float("inf")) -> float:
    """Its seconds. The scheduler is in this process."""
    started, before, first, peak = time.monotonic(), client.run_on_scheduler(tasks_begun), None, 0.0
    scheduler, page = [], [0.0]
    with subprocess.Popen(command) as driver:
        while driver.poll() is None:
            peak, begun = max(peak, high_water(driver.pid)), client.run_on_scheduler(tasks_begun) - before
            first = first or (time.monotonic() - started if begun else None)
            if begun > 10_000 * (len(scheduler) + 1):
                scheduler.append(psutil.Process().memory_info().rss / 1e6)
                asked = time.monotonic()
                urlopen(client.dashboard_link.replace("/status", "/shardmr.json")).read()
                page.append(time.monotonic() - asked)
            if begun > kill_after:
                driver.kill()
            time.sleep(0.25)
    assert driver.returncode in (0, -9)
    seconds = time.monotonic() - started
    print(
        f"{title}: {seconds:.0f} s{f', and work starts after {first:.1f} s' if first else ''}; the driver peaks at {peak:.0f} MB"
    )
    if scheduler:
        memory = ", ".join(f"{scheduler[at]:.0f}" for at in (0, len(scheduler) // 2, -1))
        print(
            f"  the scheduler has {memory} MB at the start, middle and end; its page answers within {max(page):.2f} s"
        )
    return seconds


def show_status(out: Path) -> None:
    started = time.monotonic()
    said = subprocess.run([sys.executable, "-m", "shardmr", "status", out], capture_output=True, text=True).stdout
    print(f"  status takes {time.monotonic() - started:.1f} s: {said.splitlines()[0]}")


def read(out: Path, kind: str, shards: int) -> None:
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-c", READER, out, kind, str(shards // 50)], stdout=subprocess.PIPE
    ) as reader:
        reader.stdout.readline()
        first, peak = time.monotonic() - started, peak_of(reader)
    print(
        f"A {kind}: the first batch after {first:.1f} s, and each sample once in {time.monotonic() - started:.0f} s; {peak:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--kill", action="store_true")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "shardmr-benchmarks"))
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    source, out = tiny_shards(args.scratch / f"tiny-{args.shards}", args.shards), args.scratch / f"many-{args.shards}"
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        command, no_ops = (
            [sys.executable, "-c", DRIVER, source, out, cluster.scheduler_address],
            no_op_rate(client, 10_000),
        )
        seconds = 0.0
        if args.kill:
            seconds = run_job("Until it is killed", command, client, args.shards / 2)
            show_status(out)
        rate = args.shards / (seconds + run_job("The job", command, client))
        show_status(out)
        no_ops = (no_ops + no_op_rate(client, 10_000)) / 2
        print(f"  {rate:.0f} shards/s, {rate / no_ops:.2f} of the {no_ops:.0f} no-op tasks/s")
        run_job("The finished job again", command, client)
    for kind in ("loader", "stream"):
        read(out, kind, args.shards)


if __name__ == "__main__":
    main()
