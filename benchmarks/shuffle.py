"""`shuffle_all` from tar to tar, at ten times the data, and on workers with little memory.

python benchmarks/shuffle.py PHOTOS [scale memory]
"""

import os
import shutil
import statistics

import inputs
from distributed import Client, LocalCluster
from limits import peak_kilobytes
from run import arguments, timed

import shardmr as smr

WORKERS, WORKER_BYTES = 2, 300e6


def scale(args) -> None:
    sources = [inputs.photo_shards(args.photos, args.scratch / f"photos-{shards}", shards) for shards in (3, 30)]
    pairs = [
        [timed("shardmr", "shuffle", source, args.scratch / "ours")[0] for source in sources] for _ in range(args.pairs)
    ]
    print(f"ten times the data takes {statistics.median(b / a for a, b in pairs):.1f} times as long", flush=True)


def memory(args) -> None:
    source = inputs.photo_shards(args.photos, args.scratch / "photos-30", 30)
    size = sum(shard.stat().st_size for shard in source.glob("*.tar"))
    shutil.rmtree(args.scratch / "ours", ignore_errors=True)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, memory_limit=WORKER_BYTES, **loopback) as cluster,
        Client(cluster) as client,
    ):
        before = client.run(os.getpid)
        report = smr.read(source).shuffle_all().write(args.scratch / "ours", progress=False)
        assert client.run(os.getpid) == before, "a worker was restarted"
        peak = max(map(peak_kilobytes, before.values())) / 1000
    print(
        f"{size / 1e9:.1f} GB, {size / WORKERS / WORKER_BYTES:.1f} times the workers' memory, in {report.seconds:.0f} s; "
        f"no restart, and a worker peaked at {peak:.0f} MB"
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=["scale", "memory"])
    given = parser.parse_args()
    for part in given.parts:
        {"scale": scale, "memory": memory}[part](given)
