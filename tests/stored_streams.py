"""The cases of `fixtures/v3/stream-states.json`. `python tests/stored_streams.py` made it; never make it again."""

import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from released_cases import digest
from stream_support import run, states, stored

import shardmr as smr

FILE = Path(__file__).with_name("fixtures") / "v3" / "stream-states.json"


def unpacked(folder):
    with tarfile.open(FILE.with_name("streamed.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def tokens(sample):
    return {"ids.npy": np.arange(1 + int(sample["cls"]) % 11) + 20 * int(sample["cls"])}


def packed(folder, split):
    both = {"a": smr.read(folder / "tar"), "b": smr.from_table(folder / "parquet")}
    weights = smr.Schedule({0: [3, 1], 60: [1, 1]}, interpolate=True)
    return smr.mix(both, weights).map(tokens).pack_sequences("ids.npy", 16, split)


CASES = {
    "tar": lambda folder: smr.read(folder / "tar"),
    "tar.gz": lambda folder: smr.read(folder / "tar.gz"),
    "ours": lambda folder: smr.read(folder / "ours/out"),
    "parquet": lambda folder: smr.from_table(folder / "parquet"),
    "jsonl": lambda folder: smr.from_table(folder / "jsonl"),
    "csv": lambda folder: smr.from_table(folder / "csv"),
    "a mix": lambda folder: smr.mix([smr.read(folder / "tar"), smr.from_table(folder / "jsonl")], [5, 2]),
    "rows": lambda folder: packed(folder, True),
    "rows of whole samples": lambda folder: packed(folder, False),
}


def described(samples):
    return [[sample["__key__"], np.asarray(sample.get("ids.npy", ())).tolist()] for sample in samples]


def samples_after(name, folder, state):
    return digest(run(CASES[name](unpacked(folder)), 50, 8, 1, state, collate=described)[0])


def record():
    folder, saved = Path(tempfile.mkdtemp()), {}
    for kind in ("tar", "tar.gz", "ours", "parquet", "jsonl", "csv"):
        stored(kind, folder / kind, [40, 75, 33])
    with tarfile.open(FILE.with_name("streamed.tar.xz"), "w:xz") as archive:
        archive.add(folder, ".")
    for name, case in CASES.items():
        (state,) = states(run(case(folder), 9, 5, lanes=4, buffer=2**17, collate=described)[1])
        saved[name] = {"state": state, "then": samples_after(name, Path(tempfile.mkdtemp()), state)}
    FILE.write_text(json.dumps(saved) + "\n")


if __name__ == "__main__":
    record()
