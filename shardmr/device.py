"""Batched image ops that run on the loader's device, for `loader(on_device=[...])`.

Each takes a batch of images as an NCHW tensor. Random draws come from the loader's seed, the epoch and the sample, so
they repeat on any number of ranks, and a sample's image fields share them. This module imports torch.

    loader = dataset.loader(256, device="cuda", on_device=[RandomCrop(224), RandomHorizontalFlip(), Normalize()])
"""

from shardmr.loader.device.ops import (
    CenterCrop,
    ColorJitter,
    DecodeJpeg,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
)

__all__ = ["CenterCrop", "ColorJitter", "DecodeJpeg", "Normalize", "RandomCrop", "RandomHorizontalFlip"]
