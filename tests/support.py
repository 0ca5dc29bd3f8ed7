"""Builders and oracles. They use tarfile and Pillow, not shardmr, so that they check it independently."""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

ROOT = Path(__file__).parent.parent
INLINE = {"client": "inline", "progress": False}


def tar_bytes(members, format=tarfile.USTAR_FORMAT, **options):
    """A tar of (name, bytes) pairs and `TarInfo`s."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, **options) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                tar.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def entry(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def with_checksums(data):
    """Mutations rarely keep a checksum right, and the interesting code lies behind it."""
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    return b"".join(
        block[:148] + b"%06o\0 " % (sum(block[:148]) + 256 + sum(block[156:])) + block[156:]
        if block[257:262] == b"ustar"
        else block
        for block in blocks
    )


def mutated(data, rng):
    """The data with a few bytes changed, cut out or repeated. Half of the changes fall among the first headers."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([700, len(data)])))
        if rng.random() < 0.85:
            data[at] = rng.choice([0, 1, 255, *b"./_07x", rng.randrange(256)])
        else:
            data[at + 1 : at + 1 + rng.choice([0, 512, len(data)])] = data[at : at + rng.choice([0, 3, 512])]
    return bytes(data)


def members_of(samples):
    return [(f"{s['__key__']}.{field}", data) for s in samples for field, data in s.items() if field != "__key__"]


def captions(numbers, size=0):
    return [{"__key__": f"s{n:05d}", "cls": b"%d" % n, "txt": (b"caption %d" % n).ljust(size)} for n in numbers]


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members_of(samples)))
    return path


def make_shards(folder, counts, size=0):
    """Shards of captions that are numbered throughout."""
    for shard, count in enumerate(counts):
        first = sum(counts[:shard])
        write_tar(folder / f"in-{shard:03d}.tar", captions(range(first, first + count), size))
    return folder


def read_tars(*paths):
    """The samples of shards, or of a folder's, by tarfile."""
    samples = []
    for shard in [shard for path in paths for shard in (sorted(path.glob("*.tar")) if path.is_dir() else [path])]:
        with tarfile.open(shard) as tar:
            for member in tar:
                key, field = member.name.split(".", 1)
                if not samples or samples[-1]["__key__"] != key:
                    samples.append({"__key__": key})
                samples[-1][field] = tar.extractfile(member).read()
    return samples


def plain(samples):
    return [{name: value for name, value in sample.items() if name != "__url__"} for sample in samples]


def keys(samples):
    return [sample["__key__"] for sample in samples]


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.glob("*.tar"))}


def leftovers(folder):
    return list(folder.rglob("*.tmp"))


def upper(sample):
    return {**sample, "txt": sample["txt"].upper()}


def photo(height=120, width=160, seed=0):
    """Smooth colour with some grain and an edge."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = np.asarray(coarse) + rng.normal(0, 4, (height, width, 1))
    pixels[: height // 3, : width // 4] *= 0.4
    return pixels.clip(0, 255).astype(np.uint8)


def encoded(image, format="JPEG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2), 1e-6))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def held_before_its_last_shard(dataset, out, shards, **options):
    """The output of a job that goes on when the block ends."""
    import shardmr as smr

    def all_but_one():
        return len([*out.glob(".shardmr/*.tar.json")]) == shards - 1

    go = threading.Event()
    held = dataset.map(lambda sample: [all_but_one() and go.wait(60), sample][1])
    with ThreadPoolExecutor() as thread:
        job = thread.submit(held.write, out, pool=0, **INLINE, **options)
        try:
            until(all_but_one)
            yield smr.read(out, follow=True)
        finally:
            go.set()
        job.result()


def stops_between(least, most, measure):
    """Waits for a growing number to reach `least` and come to rest, and checks that it never passes `most`.

    No event says that nothing more will happen, so rest is a pause. A slow machine cannot make that fail.
    """
    until(lambda: measure() >= least)
    last = None
    while (now := measure()) != last:
        assert least <= now <= most
        last = now
        time.sleep(0.25)


def outlast(started, times):
    """Takes `times` as long as everything since `started`, so that its share of the time is large on any machine."""
    time.sleep(0.2 + times * (time.monotonic() - started))


def first_time(marker):
    """True for exactly one caller, among all processes."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children():
    return {child.pid for child in psutil.Process().children(recursive=True) if not is_gone(child.pid)}


def start_script(folder, source, *arguments, **options):
    script = folder / "script.py"
    script.write_text("import os, sys, time\nimport shardmr as smr\n" + textwrap.dedent(source))
    command = [sys.executable, script, *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_script(folder, source, *arguments, **options):
    process = start_script(folder, source, *arguments, **options)
    out, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return out, errors


def cli(*arguments, status=0, text=True, **options):
    command = [sys.executable, "-m", "shardmr", *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=text, timeout=200, **options)
    assert run.returncode == status, (run.stdout[-2000:], run.stderr)
    assert "--verbose" in arguments or "Traceback" not in str(run.stderr)
    return run


def recipe(name, *arguments, launcher=()):
    command = [sys.executable, *launcher, ROOT / "jobs" / name, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=220)
    assert run.returncode == 0, run.stderr
    return run.stdout


# torchrun's store would listen on every interface. It reuses one that this process has already opened, on loopback.
TORCHRUN = """
import socket, sys, torch.distributed.run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
torch.distributed.run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


def torchrun(folder, ranks):
    """The `launcher` for a recipe."""
    (folder / "torchrun.py").write_text(TORCHRUN)
    return [folder / "torchrun.py", f"--nproc-per-node={ranks}"]


def fits_a_phone(page):
    page.set_viewport_size({"width": 400, "height": 800})
    return page.evaluate("document.documentElement.scrollWidth <= 400")
