"""Turn TFRecord files of tf.Example into shards, one of each. Needs `pip install tfrecord`, and no TensorFlow.

python jobs/import_tfrecord.py train-*.tfrecord -o shards/ --field jpg=image/encoded --field cls=image/class/label

Features that no --field names go into the field `json`, or if they are bytes into `NAME.bin`, and a list of bytes into
`NAME.msgpack`. A record that fails its CRC stops the job.
"""

import argparse
import functools
import gzip
import os
import struct

from tfrecord import example_pb2
from tfrecord.writer import TFRecordWriter

import shardmr as smr


def records_of(path: str):
    """A record is its length, that length's CRC, its data, and the data's CRC."""

    def checked(size: int) -> bytes:
        start, data = file.tell(), file.read(size)
        if len(data) < size or file.read(4) != TFRecordWriter.masked_crc(data):
            raise ValueError(f"{path} is damaged or cut at byte {start:,}. Fetch it again.")
        return data

    with open(path, "rb") as file:
        is_zipped = file.read(3) == b"\x1f\x8b\x08"
    with (gzip.open if is_zipped else open)(path, "rb") as file:
        while file.peek(1):
            yield checked(*struct.unpack("<Q", checked(8)))


def samples_of(file: tuple[int, str, int], names: dict[str, str]):
    number, path, _ = file
    for place, record in enumerate(records_of(path)):
        features = {
            name: list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []
            for name, feature in example_pb2.Example.FromString(record).features.feature.items()
        }
        sample = {"__key__": f"{number:05d}_{place:07d}"}
        for field, name in names.items():
            sample[field] = features[name][0] if len(features[name]) == 1 else features[name]
        for name in sorted(features.keys() - names.values()):
            values, stem = features[name], name.replace("/", "_")
            if values and isinstance(values[0], bytes):
                sample |= {f"{stem}.bin": values[0]} if len(values) == 1 else {f"{stem}.msgpack": values}
            else:
                sample.setdefault("json", {})[name] = values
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
