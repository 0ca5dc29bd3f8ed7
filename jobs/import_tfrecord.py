"""Turn TFRecord files of tf.Example into shards, one of each. Needs `pip install tfrecord`, and no TensorFlow.

python jobs/import_tfrecord.py train-*.tfrecord -o shards/ --field jpg=image/encoded --field cls=image/class/label

Features that no --field names go into the field `json`, or if they are bytes into `NAME.bin`.
"""

import argparse
import functools
import os

import numpy as np
from tfrecord.reader import tfrecord_loader

import shardmr as smr


def samples_of(file: tuple[int, str, int], names: dict[str, str]):
    number, path, _ = file
    with open(path, "rb") as start:
        compression = "gzip" if start.read(3) == b"\x1f\x8b\x08" else None
    for place, features in enumerate(tfrecord_loader(path, None, compression_type=compression)):
        sample = {"__key__": f"{number:05d}_{place:07d}"}
        for field, name in names.items():
            value = features[name]
            sample[field] = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        for name in sorted(features.keys() - names.values()):
            value = features[name]
            if isinstance(value, bytes):
                sample[f"{name.replace('/', '_')}.bin"] = value
            elif value.dtype.kind == "S":
                sample[f"{name.replace('/', '_')}.npy"] = value
            else:
                sample.setdefault("json", {})[name] = value
        yield sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("-o", "--out", required=True)
    parser.add_argument("--field", action="append", default=[], metavar="FIELD=FEATURE")
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default a local cluster")
    args = parser.parse_args()

    # With its time of change in the item, a rerun notices a changed file.
    files = [(n, os.path.abspath(path), os.stat(path).st_mtime_ns) for n, path in enumerate(sorted(args.files))]
    convert = functools.partial(samples_of, names=dict(pair.split("=", 1) for pair in args.field))
    print(smr.from_items(files, samples_per_shard=1).flat_map(convert).write(args.out, client=args.scheduler))


if __name__ == "__main__":
    main()
