"""Each recipe in jobs/ runs, on small inputs."""

import gzip
import re
import struct
import subprocess
import sys

import numpy as np
from support import ROOT, encoded, photo, write_tar

import shardmr as smr


def recipe(name, *arguments, launcher=()):
    command = [sys.executable, *launcher, ROOT / "jobs" / name, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=220)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_resize_images(tmp_path):
    write_tar(
        tmp_path / "in" / "a.tar", [{"__key__": "good", "jpg": encoded(photo())}, {"__key__": "bad", "jpg": b"?"}]
    )
    assert "1 failed" in recipe(
        "resize_images.py", tmp_path / "in", tmp_path / "out", "--size", 30, "--max-failures", 1
    )
    assert [sample["jpg"].shape for sample in smr.read(tmp_path / "out").decode()] == [(30, 40, 3)]


def test_fashion_mnist_learns_from_files_in_its_format(tmp_path):
    for split, count in (("train", 2560), ("t10k", 110)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels + 4] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    assert float(re.search(r"accuracy ([\d.]+) on 110 ", recipe("fashion_mnist.py", "--data", tmp_path))[1]) > 0.9
