"""What was stored of packed rows that keep their images: tests/fixtures/v3/rows. Never run this again."""

import json
from itertools import islice
from pathlib import Path

import numpy as np

import shardmr as smr

FOLDER = Path(__file__).with_name("fixtures") / "v3" / "rows"


def rows():
    items = [
        {"ids.npy": np.arange(5 + n * 37 % 60), "score": n / 2, **{f"{at}.jpg": b"%d" % n for at in range(n % 4)}}
        for n in range(300)
    ]
    return smr.from_items(items, samples_per_shard=100).pack_sequences(
        "ids.npy", 128, keep="*.jpg score", limits={"*.jpg": 6}, positions=True
    )


def feeds():
    here = {"workers": 0, "format": "numpy"}
    return {"loader": rows().loader(4, **here), "stream": rows().stream(4, steps=22, lanes=4, **here)}


def rest_of(feed):
    return [" ".join(key.lstrip("0") for key in row) for batch in feed for row in batch["__keys__"]]


if __name__ == "__main__":
    from shardmr.formats.lossless import to_sample

    FOLDER.mkdir()
    for name, change in (("list.tar", dict), ("cache-5.tar", lambda row: to_sample(row, ""))):
        with smr.TarWriter(FOLDER / name) as writer:
            writer.write(change(next(iter(rows()))))
    saved = {}
    for name, feed in feeds().items():
        list(islice(feed, 9))
        saved[name] = {"state": feed.state_dict(), "then": rest_of(feed)}
    (FOLDER / "states.json").write_text(json.dumps(saved))
