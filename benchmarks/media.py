"""Text, speech and video beside their peers. Each ratio is the median of three rounds of whole processes.

    python benchmarks/media.py [tokenize|packed|speech|video]...

It needs Debian's dict-gcide, linux-doc-6.1 and asterisk-core-sounds-en-wav, `--video` (any mp4 to build the videos
from), and `pip install datatrove orjson lhotse`. Peers that are missing are passed over.
"""

import argparse
import gzip
import importlib.metadata
import importlib.util
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import shardmr as smr


def corpus(folder: Path, texts: list[str], copies: int) -> Path:
    if not folder.exists():
        folder.mkdir(parents=True)
        for part in range(8):
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[part::8])
            (folder / f"{part}.jsonl").write_text(lines * copies)
    return folder


def dictionary() -> list[str]:
    return re.split(
        r"\n\n(?=\S)", gzip.decompress(Path("/usr/share/dictd/gcide.dict.dz").read_bytes()).decode(errors="replace")
    )


def kernel_docs() -> list[str]:
    files = sorted(Path("/usr/share/doc/linux-doc-6.1/html/_sources").rglob("*.txt"))
    return [file.read_text(errors="replace") for file in files]


def compare(title: str, function: str, source: Path, peers: list[str], rounds: int) -> None:
    def run(candidate: str) -> tuple[float, str]:
        shutil.rmtree(out := source.parent / f"out-{candidate}", ignore_errors=True)
        started, script = time.perf_counter(), Path(__file__).with_name("media_candidates.py")
        said = subprocess.run(
            [sys.executable, script, f"{function}_{candidate}", source, out], capture_output=True, text=True
        )
        assert said.returncode == 0, said.stderr
        return time.perf_counter() - started, said.stdout.splitlines()[-1]

    peers = [peer for peer in peers if peer in ("alone", "bare") or importlib.util.find_spec(peer)]
    runs = [{candidate: run(candidate) for candidate in ["shardmr", *peers]} for _ in range(rounds)]
    print(title)
    for candidate, (_, said) in runs[0].items():
        ratio = statistics.median(own[candidate][0] / own["shardmr"][0] for own in runs)
        print(
            f"  {candidate:11} {statistics.median(own[candidate][0] for own in runs):5.1f} s {ratio:5.2f}x  {said}",
            flush=True,
        )


def tokenize(args: argparse.Namespace) -> None:
    """datatrove needs version 0 of tokenizers. That is many times slower than version 1, so it gets less text."""
    is_old = importlib.metadata.version("tokenizers").startswith("0.")
    for name, texts, copies in (
        ("kernel", kernel_docs, 2 if is_old else 40),
        ("dictionary", dictionary, 1 if is_old else 5),
    ):
        source = corpus(args.scratch / f"{name}-{copies}", texts(), copies)
        size = sum(file.stat().st_size for file in source.iterdir())
        compare(
            f"Tokenise the {name}, {size / 1e6:.0f} MB",
            "tokenize",
            source,
            ["alone", *["datatrove"] * is_old],
            args.rounds,
        )


def packed(args: argparse.Namespace) -> None:
    rng, folder = np.random.default_rng(0), args.scratch / "documents"
    items = [{"ids.npy": rng.integers(0, 50000, rng.integers(500, 1501), np.uint16)} for _ in range(100_000)]
    documents = smr.from_items(items, samples_per_shard=10_000).write(folder, client="inline", progress=False).dataset
    np.concatenate([item["ids.npy"] for item in items]).tofile(folder / "flat.bin")
    loader = documents.pack_sequences("ids.npy", 2048).loader(16, workers=0, format="numpy")
    flat, steps = np.memmap(folder / "flat.bin", np.uint16, "r"), len(loader)

    def from_memmap():
        for rows in rng.permutation(steps * 16).reshape(-1, 16) * 2048:
            yield {"ids.npy": np.stack([flat[start : start + 2048] for start in rows])}

    for name, batches in (("shardmr", lambda: loader), ("a memmap", from_memmap)):
        rates = []
        for _ in range(args.rounds):
            started = time.process_time()
            rates.append(sum(batch["ids.npy"].size for batch in batches()) / (time.process_time() - started))
        print(f"Packed rows from {name}: {statistics.median(rates) / 1e6:.1f} million tokens a second of CPU")


def speech(args: argparse.Namespace) -> None:
    files, folder = sorted(Path("/usr/share/asterisk/sounds/en_US_f_Allison").rglob("*.wav")), args.scratch / "speech"
    if not folder.exists():
        sounds = smr.from_items([{"wav": file.read_bytes()} for file in files] * 60, samples_per_shard=2000)
        sounds.write(folder, columns={"seconds": smr.audio.duration}, progress=False)
    if importlib.util.find_spec("lhotse") and not (folder / "cuts.jsonl").exists():
        import lhotse

        cuts = [lhotse.Recording.from_file(file).to_cut() for file in files]
        lhotse.CutSet.from_cuts(cut.with_id(str(n)) for n, cut in enumerate(cuts * 60)).to_file(folder / "cuts.jsonl")
    compare("Speech, from 8 to 16 kHz, in batches of 200 s", "speech", folder, ["lhotse"], args.rounds)


def video(args: argparse.Namespace) -> None:
    import av

    if not (folder := args.scratch / "videos").exists():
        with av.open(args.video) as file:
            frames = [frame.reformat(456, 256).to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        with av.open(minute := args.scratch / "minute.mp4", "w") as file:
            stream = file.add_stream("libx264", 30, width=456, height=256, pix_fmt="yuv420p")
            for number in range(1800):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frames[number % len(frames)])))
            file.mux(stream.encode(None))
        smr.from_items([{"mp4": minute.read_bytes()}] * 128, samples_per_shard=16).write(
            folder, client="inline", progress=False
        )
    compare("Random clips of 16 frames", "video", folder, ["webdataset", "bare"], args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["tokenize", "packed", "speech", "video"])
    parser.add_argument("--video")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "shardmr-benchmarks"))
    args = parser.parse_args()
    for workload in args.workloads:
        globals()[workload](args)


if __name__ == "__main__":
    main()
