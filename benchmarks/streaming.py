"""The stream, against a server with 50 ms of latency.

    python benchmarks/streaming.py PHOTOS [start|ranks|photos|tokens|resume]...

`tokens` needs Debian's linux-doc-6.1 and `pip install datasets`.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import inputs
import slow_store
from run import arguments


def run(*arguments, **environment) -> tuple[float, list[float]]:
    """The seconds from start to exit, and the numbers that it prints."""
    command = [sys.executable, Path(__file__).with_name("streaming_candidates.py"), *map(str, arguments)]
    started, done = (
        time.perf_counter(),
        subprocess.run(command, capture_output=True, text=True, env=os.environ | environment),
    )
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, list(map(float, done.stdout.split()))


def start(args) -> None:
    folder = inputs.photo_shards(args.photos, args.scratch / "few-photos", 1, 50)
    with slow_store.running(folder) as server:
        for count in (4000, 40_000):
            server.sent, source = 0, f"{server.url}/copy{{1..{count}}}-0000.tar"
            first, share = run("raw", source, 256, 1)[1][0], server.sent / count / (folder / "0000.tar").stat().st_size
            peaks = [run("raw", source, 256, steps)[1][2] for steps in (100, 1000)[: 1 + (count == 4000)]]
            print(
                f"{count:,} shards: first batch in {first:.2f} s, after {share:.3%} of the bytes; peaks of {peaks} MB",
                flush=True,
            )


def ranks(args) -> None:
    with slow_store.running(inputs.photo_shards(args.photos, args.scratch / "photos")) as server:
        for source in ("{0000..0015}.tar", "copy{1..100}-{0000..0015}.tar"):
            server.sent = 0
            used = sum(run("raw", f"{server.url}/{source}", 64, 62, rank, 4)[1][1] for rank in range(4))
            print(
                f"Four ranks on {source} fetch {server.sent / used:.3f} times the {used / 1e9:.1f} GB that they use",
                flush=True,
            )


def in_turn(candidates: dict, rounds: int) -> None:
    """Each one's time over the first's."""
    runs = [{name: candidate() for name, candidate in candidates.items()} for _ in range(rounds)]
    assert len({own[name][1][0] for own in runs for name in own}) == 1, "they gave different amounts"
    for name in candidates:
        ratio = statistics.median(own[name][0] / next(iter(own.values()))[0] for own in runs)
        print(f"  {name:34} {statistics.median(own[name][0] for own in runs):5.1f} s {ratio:5.2f}x", flush=True)


def photos(args) -> None:
    with slow_store.running(folder := inputs.photo_shards(args.photos, args.scratch / "photos")) as server:

        def load(candidate, source=f"{server.url}/{{0000..0015}}.tar", stalls=0.0, **environment):
            server.stalls = stalls
            return run(f"photos_{candidate}", source, 250, **environment)

        print("16,000 photos")
        candidates = {
            "stream": lambda: load("shardmr"),
            'stream, on_error="skip"': lambda: load("shardmr", ON_ERROR="skip"),
            "stream, 1% of requests stall": lambda: load("shardmr", stalls=0.01),
            "stream, from disk": lambda: load("shardmr", folder),
            "webdataset": lambda: load("webdataset"),
        }
        in_turn(candidates, args.pairs)


def tokens(args) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from media import kernel_docs

    if not (folder := args.scratch / "parquet").exists():
        folder.mkdir()
        texts = [text[at : at + 4000] for text in kernel_docs() for at in range(0, len(text), 4000)]
        for number in range(16):
            own = [f"{number} {copy} {text}" for copy in range(2) for text in texts]
            pq.write_table(pa.table({"text": own}), folder / f"{number:02d}.parquet", row_group_size=1000)
    with slow_store.serving(folder) as url:
        urls = [f"{url}/{number:02d}.parquet" for number in range(16)]
        print("Parquet to 200 million packed tokens")
        in_turn(
            {name: lambda name=name: run(f"tokens_{name}", 12_000, *urls) for name in ("shardmr", "datasets")},
            args.pairs,
        )


def resume(args) -> None:
    """The run up to there is from disk."""
    folder, state = inputs.text_shards(args.scratch / "text"), args.scratch / "stream-state.json"
    state.unlink(missing_ok=True)
    run("raw", folder, 8, 200_000, 0, 1, state)
    with slow_store.serving(folder) as url:
        first = run("raw", f"{url}/{{0000..0015}}.tar", 8, 200_100, 0, 1, state)[1][0]
    print(
        f"A resume at step 200,000 gives its first batch in {first:.2f} s, from a state of {state.stat().st_size:,} bytes"
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("workloads", nargs="*", default=["start", "ranks", "photos", "tokens", "resume"])
    args = parser.parse_args()
    for workload in args.workloads:
        globals()[workload](args)
