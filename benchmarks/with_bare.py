"""The workloads as bare loops, one process a core, with no scheduler, digests, checks or waiting for the disk."""

import os
import random
import sys
from itertools import islice
from multiprocessing import Pool
from pathlib import Path

from workloads import CORES, open_rgb, random_box, read, shards, shuffled, upper, write


def scaled(jpeg, choose_box, side, filter, mirrors):
    """By shardmr's kernel alone. The few files that it declines go to Pillow."""
    import numpy as np

    from shardmr import native
    from shardmr.formats.codecs.jpeg import probe

    out = np.empty((side, side, 3), np.uint8)
    if header := probe(jpeg):
        left, top, right, bottom = choose_box(header.width, header.height)
        by = next(by for by in (8, 4, 2, 1) if by == 1 or 2 * side * by <= min(right - left, bottom - top))
        rows, columns = (top / by, (bottom - top) / by, side, 0), (left / by, (right - left) / by, side, 0)
        if native.image.render(jpeg, out, rows, columns, filter, mirrors, by):
            return out
    return np.asarray(open_rgb(jpeg).resize((side, side)))


def shrink(sample):
    import simplejpeg

    pixels = scaled(sample["jpg"], lambda width, height: (0, 0, width, height), 256, 1, False)
    return {**sample, "jpg": simplejpeg.encode_jpeg(pixels, 90, "RGB", "420", False)}


def process(fn, shard, out):
    write(f"{out}/{Path(shard).name}", map(fn, read(shard)))


def on_all_cores(fn, source, out):
    os.makedirs(out)
    with Pool(CORES) as pool:
        pool.starmap(process, [(fn, shard, out) for shard in shards(source)], 1)


def resize(source, out):
    on_all_cores(shrink, source, out)


def text(source, out):
    on_all_cores(upper, source, out)


def scan(source, _):
    print(sum(len(sample) > 2 for shard in shards(source) for sample in read(shard)))


def augment(sample):
    return scaled(sample["jpg"], random_box, 224, 0, random.random() < 0.5)


def batches(paths):
    """They stay in their process, and torch is never loaded."""
    import numpy as np

    images, count = map(augment, shuffled(paths)), 0
    while batch := list(islice(images, 64)):
        count += len(np.stack(batch))
    return count


def load(source, _):
    with Pool(CORES) as pool:
        print(sum(pool.map(batches, [shards(source)[core::CORES] for core in range(CORES)])))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
