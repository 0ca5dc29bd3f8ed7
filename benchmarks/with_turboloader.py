"""The load workload on TurboLoader: `python with_turboloader.py load INPUT OUTPUT`.

It reads one tar, which `run.py` joins beforehand. It gives no labels, and makes float32, which is more work than ours.
"""

import sys

from workloads import CORES


def load(source, _):
    import torch
    import turboloader

    options = {"output_format": "pytorch", "shuffle": True, "train_aug": True, "antialias": True}
    loader = turboloader.DataLoader(f"{source}.tar", batch_size=64, num_workers=CORES, image_size=224, **options)
    print(sum(len(images) for images, _ in loader if torch.as_tensor(images).shape[1:] == (3, 224, 224)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
