"""The workloads as bare loops, one process a core, with no scheduler, digests, checks or waiting for the disk."""

import os
import random
import sys
from itertools import islice
from multiprocessing import Pool
from pathlib import Path

from workloads import CORES, random_box, read, shards, shuffled, upper, write


def scaled(pixels, side, name):
    import cykooz_resizer as simd
    import numpy as np

    target = simd.ImageData(side, side, simd.PixelType.U8x3)
    source = simd.ImageData(*pixels.shape[1::-1], simd.PixelType.U8x3, pixels.tobytes())
    simd.Resizer().resize(
        source, target, simd.ResizeOptions(simd.ResizeAlg.convolution(getattr(simd.FilterType, name)))
    )
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(side, side, 3)


def shrink(sample):
    import simplejpeg

    pixels = simplejpeg.decode_jpeg(sample["jpg"], min_height=512, min_width=512, min_factor=2)
    return {**sample, "jpg": simplejpeg.encode_jpeg(scaled(pixels, 256, "catmull_rom"), 90, "RGB", "420", False)}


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
    import simplejpeg

    pixels = simplejpeg.decode_jpeg(sample["jpg"])
    left, top, right, bottom = random_box(*pixels.shape[1::-1])
    return scaled(pixels[top:bottom, left:right], 224, "bilinear")[:, :: random.choice([1, -1])]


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
