"""Turn an LMDB database, such as one of LSUN's, into shards. Needs `pip install lmdb`.

python jobs/import_lmdb.py bedroom_train_lmdb shards/ --field webp

Each value becomes that field, byte for byte. LMDB keys can be any bytes, so they go into the field `key.bin`.
"""

import argparse
import os

import lmdb

import shardmr as smr


def open_database(path: str):
    return lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False)


class Lookup:
    """Opened once a process."""

    def __init__(self, path: str, field: str) -> None:
        self.database, self.field = open_database(path), field

    def __call__(self, sample: dict) -> dict:
        with self.database.begin() as transaction:
            return {**sample, self.field: transaction.get(sample["key.bin"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("database")
    parser.add_argument("out")
    parser.add_argument("--field", default="bin", help="the values' extension, such as jpg")
    parser.add_argument("--samples", type=int, default=10_000, help="in a shard")
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default a local cluster")
    args = parser.parse_args()

    path = os.path.abspath(args.database)
    with open_database(path) as database, database.begin() as transaction:
        keys = [{"key.bin": key} for key in transaction.cursor().iternext(values=False)]
    dataset = smr.from_items(keys, samples_per_shard=args.samples)
    print(dataset.map(Lookup, init_kwargs={"path": path, "field": args.field}).write(args.out, client=args.scheduler))


if __name__ == "__main__":
    main()
