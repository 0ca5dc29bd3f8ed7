import subprocess
import sys

import numpy as np
from support import INLINE, ROOT, encoded, photo

import shardmr as smr


def run(recipe, samples, folder):
    smr.from_items(samples).write(folder, pool=0, **INLINE)
    return subprocess.check_output([sys.executable, ROOT / "jobs" / recipe, folder], text=True).splitlines()


def test_detection_leaves_out_empty_images_and_replaces_a_broken_one(tmp_path):
    samples = [
        {"jpg": encoded(photo(30 + n, 40)), "boxes.npy": np.ones((n % 2 * 3, 4)), "labels.npy": np.ones(n % 2 * 3, int)}
        for n in range(16)
    ]
    samples[3]["jpg"] = samples[3]["jpg"][:700]
    assert run("train_detection.py", samples, tmp_path) == ["2 steps, 24 boxes, 1 replaced"]


def test_aspect_buckets_give_each_batch_one_shape(tmp_path):
    samples = [{"jpg": encoded(photo(*size))} for size in [(30, 50), (31, 52), (40, 41)] * 4]
    assert run("aspect_buckets.py", samples, tmp_path) == [
        "2 batches of (4, 3, 384, 640)",
        "1 batches of (4, 3, 512, 512)",
    ]
