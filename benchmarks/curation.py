"""Fetching beside img2dataset; near-deduplication and decontamination beside datatrove. Each ratio is the median of rounds.

    unshare -n sh -c 'ip link set lo up; python benchmarks/curation.py PHOTOS --img2dataset VENV --datatrove VENV'

Each peer has a venv of its own: `pip install img2dataset`, and `pip install "datatrove[processing]" spacy orjson`. The
texts are Debian's linux-doc-6.1 and dict-gcide. Peers that are not named are passed over.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from media import dictionary, kernel_docs

import shardmr as smr

LATENCY = 0.1
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled"}


def serve(listener: socket.socket, photos: list[bytes]) -> None:
    """Of 30 URLs, one is missing, one has a broken server, and one gives an error page as if it were the image."""
    failures = {0: (b"404 Not Found", b"gone"), 10: (b"500 Error", b"broken"), 20: (b"200 OK", b"<html>Gone</html>")}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            while True:
                request = await reader.readuntil(b"\r\n\r\n")
                number = int(request.split()[1][1:-4])
                status, body = failures.get(number % 30, (b"200 OK", photos[number % len(photos)]))
                await asyncio.sleep(LATENCY)
                head = b"HTTP/1.1 %s\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
                writer.write(head + body)
                await writer.drain()
        writer.close()

    async def main() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(main())


@contextmanager
def server(photos: Path) -> Iterator[str]:
    files = [file.read_bytes() for file in sorted(photos.iterdir()) if file.suffix.lower() in (".jpg", ".jpeg")]
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        (process := multiprocessing.get_context("fork").Process(target=serve, args=(listener, files))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def run(python: str, function: str, source: Path) -> tuple[float, float, Path]:
    """The seconds, the peak megabytes of the largest process, and the output."""
    shutil.rmtree(out := source.parent / f"out-{function}", ignore_errors=True)
    command = [python, Path(__file__).with_name("curation_candidates.py"), function, source, out]
    with tempfile.TemporaryFile() as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=log, stderr=log, env={**os.environ, **QUIET})
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *(own.memory_info().rss for own in [process, *process.children(recursive=True)]))
                process.wait(0.25)
        log.seek(0)
        assert not process.returncode, log.read().decode()[-3000:]
    return time.perf_counter() - started, peak / 1e6, out


def compare(title: str, source: Path, candidates: dict[str, list[str]], rounds: int, judge) -> None:
    runs, verdicts = [], {}
    for _ in range(rounds):
        runs.append({})
        for name, (python, function) in candidates.items():
            runs[-1][name] = run(python, function, source)
            verdicts[name] = verdicts.get(name) or judge(runs[-1][name][2])
    print(title)
    for name in candidates:
        seconds, peak = (statistics.median(own[name][at] for own in runs) for at in (0, 1))
        ratio = statistics.median(own[name][0] / own["shardmr"][0] for own in runs)
        print(f"  {name:20} {seconds:6.1f} s {ratio:5.2f}x {peak:5.0f} MB  {verdicts[name]}", flush=True)


def fetch(args: argparse.Namespace) -> None:
    def images(out: Path) -> str:
        sizes = [len(sample["jpg"]) for sample in smr.read(f"{out}/*.tar")]
        return f"{len(sizes):,} images of {statistics.mean(sizes) / 1e3:.1f} KB"

    ours = {"shardmr": [sys.executable, "fetch_shardmr"]}
    peers = {"img2dataset": [f"{args.img2dataset}/bin/python", "fetch_img2dataset"]} if args.img2dataset else {}
    with server(args.photos) as url:
        for count, candidates in ((2_000, ours), (20_000, ours | peers)):
            table = args.scratch / "urls.csv"
            table.write_text("url,txt\n" + "".join(f"{url}/{n}.jpg,Photo {n}\n" for n in range(count)))
            compare(f"Fetch and resize {count:,} URLs", table, candidates, args.rounds, images)


def documents(folder: Path, count: int) -> Path:
    """Runs of 50 to 500 words of real text. Every fifth document is the one before it with a word changed."""
    rng, words = random.Random(0), " ".join([*dictionary(), *kernel_docs()]).split()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    lines, text = [], []
    for number in range(count):
        if number % 5 == 4:
            text[rng.randrange(len(text))] = "changed"
        else:  # from five places, so that two documents seldom share much
            length = rng.randrange(10, 100)
            text = [word for at in rng.sample(range(len(words) - 100), 5) for word in words[at : at + length]]
        lines.append(json.dumps({"id": str(number), "text": " ".join(text)}) + "\n")
    for first in range(0, count, 5000):
        (folder / f"{first:09d}.jsonl").write_text("".join(lines[first : first + 5000]))
    return folder


def dedupe(args: argparse.Namespace) -> None:
    def recall(out: Path) -> str:
        rows = smr.from_table(f"{out}/kept/") if (out / "kept").exists() else smr.read(out).decode()
        kept = {int(row["id"]) for row in rows}
        found = sum(not {n - 1, n} <= kept for n in range(4, count, 5))
        return f"found {found / (count // 5):.2%} of the copies, dropped {count - len(kept) - found} others"

    ours = {"shardmr": [sys.executable, "dedupe_shardmr"]}
    peers = {"datatrove": [f"{args.datatrove}/bin/python", "dedupe_datatrove"]} if args.datatrove else {}
    for count, candidates in ((20_000, ours | peers), (200_000, ours)):
        source = documents(args.scratch / "documents", count)
        compare(f"Near-dedupe {count:,} documents", source, candidates, args.rounds, recall)


def copies(args: argparse.Namespace) -> None:
    for count in (100_000, 1_000_000):
        shutil.rmtree(folder := args.scratch / "copies", ignore_errors=True)
        folder.mkdir()
        for first in range(0, count, 50_000):
            (folder / f"{first:09d}.jsonl").write_text(f'{{"text": "{"One and the same sentence. " * 3}"}}\n' * 50_000)
        candidates = {"shardmr": [sys.executable, "dedupe_shardmr"]}
        compare(f"Near-dedupe {count:,} copies", folder, candidates, 1, lambda out: f"kept {smr.read(out).count()}")


def decontaminate(args: argparse.Namespace) -> None:
    decontaminate_so_many(args, 20_000, ["datatrove", "datatrove_on_spaces"])
    decontaminate_so_many(args, 200_000, ["datatrove_on_spaces"])


def decontaminate_so_many(args: argparse.Namespace, count: int, peers: list[str]) -> None:
    """Of 10,000 test items, 1,000 are 30 words of a document in capitals. The others are shuffled words."""
    source, rng = documents(args.scratch / "documents", count), random.Random(0)
    texts = [row["text"] for row in smr.from_table(source).decode()]
    items = [" ".join(text.split()[10:40]).upper() for text in rng.sample(texts, 1000)]
    items += [" ".join(rng.sample(text.split(), 50)) for text in rng.sample(texts, 9000)]
    Path(f"{source}-items.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in items))
    ours: set[int] = set()

    def dropped(out: Path) -> str:
        gone = set(range(count)) - {int(row["id"]) for row in smr.from_table(f"{out}/kept/")}
        ours.update(() if ours else gone)
        return f"dropped {len(gone):,}, of which shardmr dropped {len(gone & ours):,}"

    candidates = {"shardmr": [sys.executable, "decontaminate_shardmr"]}
    for name in peers if args.datatrove else ():
        candidates[name] = [f"{args.datatrove}/bin/python", f"decontaminate_{name}"]
    compare(f"Decontaminate {count:,} documents", source, candidates, args.rounds, dropped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("workloads", nargs="*", default=["fetch", "dedupe", "copies", "decontaminate"])
    parser.add_argument("--img2dataset")
    parser.add_argument("--datatrove")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "shardmr-benchmarks"))
    args = parser.parse_args()
    args.scratch.mkdir(exist_ok=True)
    for workload in args.workloads:
        globals()[workload](args)


if __name__ == "__main__":
    main()
