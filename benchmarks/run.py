"""Time shardmr beside its peers, and check that their outputs agree.

    python benchmarks/run.py PHOTOS [WORKLOAD...] [--peers PEER...]

Each figure is the median, over rounds of runs made in turn, of the ratio of whole-process wall times. Peers that are
not installed are named and passed over. With Ray, run it where only loopback can be reached:

    unshare -n sh -c 'ip link set lo up; python benchmarks/run.py PHOTOS'
"""

import argparse
import importlib.util
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inputs
import numpy as np
import slow_store
from PIL import Image

import shardmr as smr

# Each workload's function, its input and its peers. The peer "disk" is shardmr's own resize of local shards, and
# "stream" is its stream in place of its loader.
WORKLOADS = {
    "resize": ("resize", "photos", ["webdataset", "pool", "ray", "tfdata", "bare"]),
    "pillow": ("pillow", "photos", ["webdataset"]),
    "text": ("text", "text", ["webdataset", "pool", "ray", "bare"]),
    "load": ("load", "photos", ["webdataset", "ray", "tfdata", "spdl", "dali", "turboloader", "bare", "stream"]),
    "load-small": ("load", "prepared", ["webdataset", "dali", "turboloader", "stream"]),
    "load-tiny": ("load_arrays", "arrays", ["webdataset", "stream"]),
    "scan-photos": ("scan", "photos", ["webdataset", "bare"]),
    "scan-text": ("scan", "text", ["webdataset", "bare"]),
    "shuffle-photos": ("shuffle", "photos", ["ray"]),
    "shuffle-text": ("shuffle", "text", ["ray"]),
    "latency": ("latency", "photos", ["disk"]),
    "tiny": ("tiny", "tiny", ["dask"]),
}
NEEDS = {"ray": "ray", "tfdata": "tensorflow", "spdl": "spdl", "dali": "nvidia.dali", "turboloader": "turboloader"}


def is_installed(module: str) -> bool:
    return all(map(importlib.util.find_spec, (module.partition(".")[0], module)))


def timed(candidate: str, function: str, source: Path, out: Path, **variables: str) -> tuple[float, str]:
    """The seconds that a candidate takes from start to exit, and what it prints."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # so that nobody pays for the writes of the run before
    command = [sys.executable, Path(__file__).with_name(f"with_{candidate}.py"), function, source, out]
    with tempfile.TemporaryDirectory() as cache:  # empty, so that indexing is timed too
        started = time.perf_counter()
        env = {**os.environ, "SHARDMR_CACHE": cache, **variables}
        run = subprocess.run(command, capture_output=True, text=True, env=env)
        seconds = time.perf_counter() - started
    if run.returncode:
        raise SystemExit(run.stderr)
    return seconds, run.stdout


def psnr(a, b) -> float:
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2), 1e-3))


def check_agreement(ours: Path, theirs: Path) -> None:
    """The same keys; and for a spread of them the same bytes, or for images nearly the same pixels."""

    def probe(folder: Path) -> dict:
        return {sample["__key__"]: sample if sample["__key__"].endswith("07") else {} for sample in smr.read(folder)}

    first, second = probe(ours), probe(theirs)
    assert first.keys() == second.keys()
    for key, sample in first.items():
        for field in sample.keys() - {"__url__"}:
            pair = sample[field], second[key][field]
            assert pair[0] == pair[1] or (
                field == "jpg" and psnr(*(Image.open(io.BytesIO(jpeg)) for jpeg in pair)) > 25
            ), key


def resize_quality(source: Path) -> str:
    resize = smr.image.Resize((256, 256))
    scores = [
        psnr(
            resize(sample["jpg"]),
            Image.open(io.BytesIO(sample["jpg"])).convert("RGB").resize((256, 256), Image.BICUBIC),
        )
        for sample in smr.read(source / "0000.tar")
    ]
    assert np.mean(scores) >= 45 and min(scores) >= 30
    return f"PSNR against Pillow: mean {np.mean(scores):.1f} dB, least {min(scores):.1f} dB"


def compare(workload: str, source: Path, peers: list[str], scratch: Path, rounds: int, earlier: str) -> None:
    function = WORKLOADS[workload][0]
    joined = [inputs.as_one_tar(source)] if "turboloader" in peers else []
    for shard in [*joined, *source.glob("*.tar")]:
        shard.read_bytes()  # into the page cache
    ours, theirs = [], {peer: [] for peer in peers}
    for number in range(rounds):
        seconds, printed = timed("shardmr", function, source, scratch / "ours")
        ours.append(seconds)
        for peer in peers:
            own = {"disk": "resize", "stream": f"{function}_streaming", "earlier": function}
            candidate = ("shardmr", own[peer]) if peer in own else (peer, function)
            variables = {"PYTHONPATH": earlier} if peer == "earlier" else {}
            seconds, theirs_printed = timed(*candidate, source, scratch / "theirs", **variables)
            theirs[peer].append(seconds)
            assert printed.split()[-1:] == theirs_printed.split()[-1:], f"{peer} counted other samples"
            if number == 0 and (scratch / "theirs").exists():
                check_agreement(scratch / "ours", scratch / "theirs")
    own = statistics.median(ours)
    notes = [f"{sum(shard.stat().st_size for shard in source.glob('*.tar')) / 1e6 / own:,.0f} MB/s read"]
    if function == "load":
        notes.append(f"{int(printed) * 3 * 224 * 224 / 1e6 / own:,.0f} MB/s delivered to one rank")
    if function == "resize":
        notes.append(resize_quality(source))
    print(f"{workload}: shardmr {own:.1f} s; {'; '.join(notes)}")
    for peer, times in theirs.items():
        ratios = [peer_seconds / seconds for seconds, peer_seconds in zip(ours, times, strict=True)]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {statistics.median(ratios):5.2f}x {peer:11} {spread} {statistics.median(times):.1f} s", flush=True)


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos")
    parser.add_argument("--pairs", type=int, default=3)
    default = Path(tempfile.gettempdir(), "shardmr-benchmarks")
    parser.add_argument("--scratch", type=Path, default=default, help="keeps the inputs between runs; needs 20 GB")
    return parser


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", help="only these")
    parser.add_argument("--earlier", default="", help="a built checkout of an earlier commit, as one more peer")
    args = parser.parse_args()
    missing = [peer for peer, module in NEEDS.items() if not is_installed(module)]
    if missing:
        print(f"Not installed: {', '.join(missing)}")
    sources = {
        "photos": lambda folder: inputs.photo_shards(args.photos, folder),
        "prepared": lambda folder: inputs.prepared_shards(args.photos, folder),
        "arrays": inputs.array_shards,
        "text": inputs.text_shards,
        "tiny": lambda folder: inputs.text_shards(folder, 1, 10),
    }
    with slow_store.serving(args.scratch / "photos") as os.environ["SLOW_STORE"]:
        for workload in args.workloads:
            _, source, peers = WORKLOADS[workload]
            peers = peers + ["earlier"] * bool(args.earlier)
            if peers := [peer for peer in peers if peer not in missing and peer in (args.peers or peers)]:
                compare(workload, sources[source](args.scratch / source), peers, args.scratch, args.pairs, args.earlier)


if __name__ == "__main__":
    main()
