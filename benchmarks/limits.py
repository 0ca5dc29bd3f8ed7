"""Peak memory at the limits, each at one size and at ten times that, with every process capped at 4 GB."""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import shardmr as smr

JOBS = {
    "copy": "data.write(out, client='inline', pool=0, progress=False)",
    "map in a pool": "data.map(lambda sample: sample).write(out, client='inline', pool=2, progress=False)",
    "shuffle": "data.shuffle_all(0).write(out, client='inline', pool=0, progress=False)",
    "a mapper a shard": "import shardmr.run.exchange.coordinator as c; c._MAPPERS = 10**6; "
    "data.shuffle_all(0).write(out, client='inline', pool=0, progress=False)",
    "sort": "data.sort().write(out, client='inline', pool=0, progress=False)",
    "loop": "for sample in data: pass",
}


def peak_kilobytes(pid: int) -> int:
    """Of that process alone. ru_maxrss would count the peak of its parent too."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def peak_megabytes(job: str, folder: Path) -> float:
    """Of the largest process."""
    code = f"import sys, shardmr as smr; data, out = smr.read(sys.argv[1]), sys.argv[2]\n{JOBS[job]}\n"
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    process = psutil.Popen(
        [sys.executable, "-c", code, folder / "in", folder / "out"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2),
    )
    peaks = [0]
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            peaks += [peak_kilobytes(child.pid) for child in process.children(recursive=True)]
        time.sleep(0.01)
    assert process.returncode == 0
    shutil.rmtree(folder / "out", ignore_errors=True)
    return max(*peaks, int(process.stdout.read())) * 1024 / 1e6


def measure(title: str, shards: int, sizes: list[int], jobs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for shard in range(shards):
            with smr.TarWriter(f"{folder}/in/{shard:05d}.tar") as writer:
                for number, size in enumerate(sizes):
                    writer.write({"__key__": f"{number:04d}_{shard:05d}", "bin": bytes(size)})
        print(f"{title}: {', '.join(f'{job} {peak_megabytes(job, Path(folder)):.0f} MB' for job in jobs)}", flush=True)


def main() -> None:
    every = ["copy", "map in a pool", "shuffle", "loop"]
    for megabytes in (20, 200):
        measure(f"One sample of {megabytes} MB", 1, [10, megabytes * 10**6, 10, 10], every)
        measure(f"Four samples of {megabytes} MB in a row", 1, [megabytes * 10**6] * 4, every)
    if "--samples" not in sys.argv:
        for shards in (10, 100):
            measure(f"{shards} shards with a sample of 10 MB each", shards, [10**7] + [10] * 39, ["copy", "sort"])
        for shards in (200, 2000):
            measure(
                f"{shards:,} shards of 20 small samples", shards, [10] * 20, ["copy", "shuffle", "a mapper a shard"]
            )


if __name__ == "__main__":
    main()
