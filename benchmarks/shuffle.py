"""`shuffle_all` from tar to tar: beside Ray Data, at ten times the data, and on workers with little memory.

python benchmarks/shuffle.py PHOTOS [ray scale memory]

Run the comparison with Ray where it can reach nothing but loopback: unshare -n sh -c 'ip link set lo up; python ...'
"""

import os
import resource
import shutil
import statistics

import inputs
from distributed import Client, LocalCluster
from run import arguments, timed

import shardmr as smr

WORKERS, WORKER_BYTES = 2, 300e6


def beside_ray(args) -> None:
    sources = {
        "photos": inputs.photo_shards(args.photos, args.scratch / "photos"),
        "text": inputs.text_shards(args.scratch / "text"),
    }
    for name, source in sources.items():
        outs = {candidate: args.scratch / candidate for candidate in ("shardmr", "ray")}
        pairs = [
            [timed(candidate, "shuffle", source, out)[0] for candidate, out in outs.items()] for _ in range(args.pairs)
        ]
        ours, theirs = (sorted((s["__key__"], s["cls"]) for s in smr.read(out)) for out in outs.values())
        assert ours == theirs, "the outputs differ"
        own, peer = (statistics.median(pair[side] for pair in pairs) for side in (0, 1))
        print(
            f"{name:8} {statistics.median(b / a for a, b in pairs):.2f}x  shardmr {own:.1f} s, Ray Data {peer:.1f} s",
            flush=True,
        )
        for out in outs.values():
            shutil.rmtree(out)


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
        peak = max(client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss).values()) / 1000
    print(
        f"{size / 1e9:.1f} GB, {size / WORKERS / WORKER_BYTES:.1f} times the workers' memory, in {report.seconds:.0f} s; "
        f"no restart, and a worker peaked at {peak:.0f} MB"
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=["ray", "scale", "memory"])
    given = parser.parse_args()
    for part in given.parts:
        {"ray": beside_ray, "scale": scale, "memory": memory}[part](given)
