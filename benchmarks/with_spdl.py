"""The load workload on SPDL's threads, with Pillow for the images. Needs `pip install spdl`.

SPDL's own decoder needs FFmpeg's libraries, and is not used.
"""

import sys

import numpy as np
import torch
from spdl.pipeline import PipelineBuilder
from workloads import CORES, augment, shards, shuffled


def collate(pairs):
    images, labels = zip(*pairs, strict=True)
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


def load(source, _):
    steps = PipelineBuilder().add_source(shuffled(shards(source))).pipe(augment, concurrency=2 * CORES)
    pipeline = steps.aggregate(64).pipe(collate).add_sink(4).build(num_threads=2 * CORES + 1)
    with pipeline.auto_stop():
        print(sum(len(labels) for _, labels in pipeline.get_iterator(timeout=60)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
