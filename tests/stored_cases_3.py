"""The cases of `fixtures/v3/stored.tar.xz`: evidence, notes of downloads, shards set aside, and cache notes of format 4.

`python tests/stored_cases_3.py FILE` makes that archive. Its functions come from libraries, so their hashes last.
`loader-states.json` beside it has `saved_state` and `rest_of_epoch` of released_cases_2, and what `orders` gives.
"""

import copy
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from released_cases import ORDERS, digest
from servers import UrlServer, serving
from support import INLINE, encoded, photo

import shardmr as smr


def named_files():
    return smr.from_table("named.csv", files={"txt": "path"}).write("named/", **INLINE)


def generated():
    return smr.from_generator(copy.copy, [[{"txt": "a", "n": 1}]]).write("generated/", **INLINE)


def downloads(rows):
    lines = Path("all urls.csv").read_text().splitlines()
    Path("urls.csv").write_text("\n".join(lines[: 1 + rows]))
    dataset = smr.from_table("urls.csv").fetch(allow_private=True, retries=0).map(copy.copy)
    return dataset.write("downloads/", columns={"n": "n"}, **INLINE)


def deep_image():
    data = encoded(np.full((2, 2), 40_000, np.uint16), "PNG")
    return next(iter(smr.from_items([{"png": data}]).decode("l8").cache("cache/", version=1)))


def orders(folder):
    return {name: digest(case(Path(tempfile.mkdtemp(dir=folder)))) for name, case in ORDERS.items()}


def record(archive):
    os.chdir(folder := tempfile.mkdtemp())
    os.environ["SHARDMR_CLUSTER"] = "inline"
    for name, text in {"named.csv": "n,path\n1,a.txt", "a.txt": "a"}.items():
        Path(name).write_text(text)
        os.utime(name, (1e9, 1e9))
    with serving(UrlServer({f"/{n}.jpg": encoded(photo(8, 8, n)) for n in range(5)})) as server:
        Path("all urls.csv").write_text("url,n\n" + "".join(f"{server.url}/{n}.jpg,{n}\n" for n in range(5)))
        downloads(5), downloads(1)  # which leaves the first run's shard set aside
    named_files(), generated(), deep_image()
    with tarfile.open(archive, "w:xz") as file:
        file.add(folder, ".")


if __name__ == "__main__":
    record(os.path.abspath(sys.argv[1]))
