"""Time shardmr beside webdataset, and check that their outputs agree.

    python benchmarks/run.py PHOTOS [resize text scan-photos scan-text load]

Each figure is the median, over pairs of runs made in turn, of the ratio of whole-process wall times.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import inputs
import numpy as np
from PIL import Image

import shardmr as smr

WORKLOADS = {
    "resize": ("resize", "photos"),
    "text": ("text", "text"),
    "scan-photos": ("scan", "photos"),
    "scan-text": ("scan", "text"),
    "load": ("load", "photos"),
}


def timed(candidate: str, function: str, source: Path, out: Path) -> tuple[float, str]:
    """The seconds that a candidate takes from start to exit, and what it prints."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # so that nobody pays for the writes of the run before
    command = [sys.executable, Path(__file__).with_name(f"with_{candidate}.py"), function, source, out]
    with tempfile.TemporaryDirectory() as cache:  # empty, so that indexing is timed too
        started = time.perf_counter()
        run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "SHARDMR_CACHE": cache})
        seconds = time.perf_counter() - started
    if run.returncode:
        raise SystemExit(run.stderr)
    return seconds, run.stdout


def psnr(a, b) -> float:
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2), 1e-3))


def check_agreement(ours: Path, theirs: Path) -> None:
    """Same members in the first and last shard; same bytes, or for images nearly the same pixels."""
    names = sorted(path.name for path in theirs.glob("*.tar"))
    assert names == sorted(path.name for path in ours.glob("*.tar"))
    for name in (names[0], names[-1]):
        with tarfile.open(ours / name) as a, tarfile.open(theirs / name) as b:
            first, second = ({member.name: tar.extractfile(member).read() for member in tar} for tar in (a, b))
        assert first.keys() == second.keys()
        for member, data in first.items():
            if member.endswith(".jpg"):
                assert psnr(*(Image.open(io.BytesIO(jpeg)) for jpeg in (data, second[member]))) > 25, member
            else:
                assert data == second[member], member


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


def compare(workload: str, source: Path, scratch: Path, pairs: int) -> None:
    function = WORKLOADS[workload][0]
    for shard in source.glob("*.tar"):
        shard.read_bytes()  # into the page cache
    ours, theirs = [], []
    for _ in range(pairs):
        ours.append(timed("shardmr", function, source, scratch / "ours"))
        theirs.append(timed("webdataset", function, source, scratch / "theirs"))
        assert ours[-1][1] == theirs[-1][1], "the candidates counted different samples"
    if function in ("resize", "text"):
        check_agreement(scratch / "ours", scratch / "theirs")
    ratios = [peer / own for (own, _), (peer, _) in zip(ours, theirs, strict=True)]
    seconds = [statistics.median(run[0] for run in runs) for runs in (ours, theirs)]
    megabytes = sum(shard.stat().st_size for shard in source.glob("*.tar")) / 1e6
    notes = [f"{megabytes / seconds[0]:,.0f} MB/s read"]
    if function == "load":
        notes.append(f"{int(ours[0][1]) * 3 * 224 * 224 / 1e6 / seconds[0]:,.0f} MB/s delivered to one rank")
    if function == "resize":
        notes.append(resize_quality(source))
    print(
        f"{workload:12} {statistics.median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f})  "
        f"shardmr {seconds[0]:.1f} s, webdataset {seconds[1]:.1f} s; {'; '.join(notes)}",
        flush=True,
    )


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos")
    parser.add_argument("--pairs", type=int, default=3)
    default = Path(tempfile.gettempdir(), "shardmr-benchmarks")
    parser.add_argument("--scratch", type=Path, default=default, help="keeps the inputs between runs; needs 8 GB")
    return parser


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    args = parser.parse_args()
    for workload in args.workloads:
        if WORKLOADS[workload][1] == "photos":
            source = inputs.photo_shards(args.photos, args.scratch / "photos")
        else:
            source = inputs.text_shards(args.scratch / "text")
        compare(workload, source, args.scratch, args.pairs)


if __name__ == "__main__":
    main()
