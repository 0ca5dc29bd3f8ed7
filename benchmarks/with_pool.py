"""The workloads on webdataset, with the samples of each shard spread over `Pool.imap_unordered`."""

import os
import sys
from multiprocessing import Pool
from pathlib import Path

import webdataset as wds
from workloads import CORES, shards, shrink, upper


def on_pool(fn, source, out, chunk):
    os.makedirs(out)
    with Pool(CORES) as pool:
        for shard in shards(source):
            with wds.TarWriter(f"{out}/{Path(shard).name}", encoder=False) as writer:
                for sample in pool.imap_unordered(fn, wds.WebDataset(shard, shardshuffle=False), chunk):
                    writer.write(sample)


def resize(source, out):
    on_pool(shrink, source, out, 8)


def text(source, out):
    on_pool(upper, source, out, 256)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
