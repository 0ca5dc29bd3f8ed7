"""The workloads on tf.data, which has no tar reader and gets the lean one. Needs `pip install tensorflow-cpu`."""

import os
import sys
from itertools import islice
from pathlib import Path

from workloads import read, shards, shuffled, write

os.environ["NO_GCE_CHECK"] = "true"
import tensorflow as tf

TEXT, AUTOTUNE = tf.TensorSpec([None], tf.string), tf.data.AUTOTUNE


def fields_of(samples):
    """In groups, since each call into Python costs tf.data much."""

    def groups():
        while group := list(islice(samples, 64)):
            yield tuple([sample[field] for sample in group] for field in ("__key__", "jpg", "cls"))

    return tf.data.Dataset.from_generator(groups, output_signature=(TEXT,) * 3).unbatch()


def resize(source, out):
    @tf.function
    def shrink(key, data, label):
        image = tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE")
        small = tf.saturate_cast(tf.round(tf.image.resize(image, (256, 256), "bicubic", antialias=True)), tf.uint8)
        return key, tf.io.encode_jpeg(small, quality=90), label

    os.makedirs(out)
    for shard in shards(source):
        batches = fields_of(read(shard)).map(shrink, AUTOTUNE).batch(64).prefetch(AUTOTUNE).as_numpy_iterator()
        rows = (row for batch in batches for row in zip(*batch, strict=True))
        write(
            f"{out}/{Path(shard).name}", ({"__key__": key.decode(), "jpg": jpg, "cls": cls} for key, jpg, cls in rows)
        )


def augment(_, data, label):
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(data), tf.zeros([1, 0, 4]), min_object_covered=0, aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1), max_attempts=10, use_image_if_no_bounding_boxes=True,
    )  # fmt: skip
    region = tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), 3, dct_method="INTEGER_ACCURATE")
    image = tf.cast(tf.image.resize(region, (224, 224), antialias=True) + 0.5, tf.uint8)
    return tf.image.random_flip_left_right(image), tf.strings.to_number(label, tf.int32)


def load(source, _):
    batches = fields_of(shuffled(shards(source))).map(augment, AUTOTUNE).batch(64).prefetch(AUTOTUNE)
    print(sum(len(labels) for _, labels in batches))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
