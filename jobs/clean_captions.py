"""Clean a caption dataset: join the captions, drop bad pairs and duplicate images, resize, shuffle and reshard.

python jobs/clean_captions.py images/ captions.csv clean/

The table needs the columns `key` and `caption`. Images that do not decode are set aside in clean/.shardmr/failed.
"""

import argparse
import html
import re

import shardmr as smr

PLACEHOLDER = re.compile(r"(?i)(img|dsc|image|photo|untitled)[\W\d_]*(jpe?g|png)?")


def tidy(row: dict) -> dict:
    text = html.unescape(re.sub(r"<[^>]+>|https?://\S+", " ", row.get("caption", "")))
    return {"txt": " ".join(text.split())}


def says_something(row: dict) -> bool:
    return len(row["txt"].split()) >= 2 and not PLACEHOLDER.fullmatch(row["txt"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="shards with a jpg field")
    parser.add_argument("captions", help="CSV, TSV, JSON Lines or Parquet")
    parser.add_argument("out")
    parser.add_argument("--size", type=int, default=256, help="the images' shorter side")
    parser.add_argument("--samples", type=int, default=10_000, help="in each shard")
    parser.add_argument("--max-failure-rate", type=float, default=0.05)
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default a local cluster")
    args = parser.parse_args()

    captions = (
        smr.from_table(args.captions, key="key").map(tidy).filter(says_something).distinct("__key__", ordered=False)
    )
    report = (
        smr.read(args.images)
        .select("jpg")
        .join(captions)
        .distinct("jpg", ordered=False)  # the shuffle decides the order
        .shuffle_all(seed=0)
        .reshard(samples=args.samples)
        .map(smr.image.Resize(args.size))
        .write(args.out, client=args.scheduler, max_failure_rate=args.max_failure_rate)
    )
    print(report)


if __name__ == "__main__":
    main()
