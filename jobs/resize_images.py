"""Resize the images in tar shards. Run it again after any failure, and it does only what is missing.

python jobs/resize_images.py 's3://bucket/original-{0000..0999}.tar' s3://bucket/small/ --size 256
"""

import argparse

import shardmr as smr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="shards: a folder, a glob or a brace pattern")
    parser.add_argument("out", help="a folder, or a pattern with a number in it")
    parser.add_argument("--size", type=int, default=256, help="the shorter side")
    parser.add_argument("--max-failures", type=int, default=0, help="how many broken images to set aside")
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default a local cluster")
    args = parser.parse_args()

    resized = smr.read(args.source).map(smr.image.Resize(args.size))
    print(resized.write(args.out, client=args.scheduler, max_failures=args.max_failures))


if __name__ == "__main__":
    main()
