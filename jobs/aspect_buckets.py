"""Batches for an image generator: each has one shape, and every image goes to the shape that crops it least.

python jobs/aspect_buckets.py SHARDS
"""

import io
import math
import sys
from collections import Counter

from PIL import ExifTags, Image

import shardmr as smr
from shardmr.image import CenterCrop, Resize

SHAPES = [(384, 640), (448, 576), (512, 512), (576, 448), (640, 384)]


def upright_size(sample):
    """The height and the width, from the header alone."""
    image = Image.open(io.BytesIO(sample["jpg"]))
    return image.size if image.getexif().get(ExifTags.Base.Orientation, 1) > 4 else image.size[::-1]


def shape_of(sample):
    height, width = upright_size(sample)
    return min(SHAPES, key=lambda shape: abs(math.log(shape[0] / shape[1] * width / height)))


def fit(sample):
    size, shape = upright_size(sample), shape_of(sample)
    scale = max(shape[0] / size[0], shape[1] / size[1])
    return CenterCrop(shape)(Resize((math.ceil(size[0] * scale), math.ceil(size[1] * scale)))(sample))


def make_loader(shards, batch_size=4):
    return smr.read(shards).with_columns(shape=shape_of).map(fit).to_tuple("jpg").loader(batch_size, bucket_by="shape")


if __name__ == "__main__":
    for shape, count in sorted(Counter(tuple(images.shape) for (images,) in make_loader(sys.argv[1])).items()):
        print(f"{count} batches of {shape}")
