"""What commit f8b87fa stored and handed out: loader states of format 2, columns, typed members, caches and jobs.

As in `released_cases`, the release records its own results, and an old case is never recorded again:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released_cases_2.py tests/fixtures/v2

All paths are relative to the folder that `stored.tar.xz` unpacks into.
"""

import copy
import datetime
import decimal
import json
import operator
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from media_files import movie, sound, tone, word_tokenizer
from released_cases import digest
from servers import UrlServer, serving
from support import INLINE, encoded, photo

import shardmr as smr

WORDS = ["red", "green", "blue", "fish", "bird", "stone", "river", "cloud"]
ROWS = [
    {"key": "a", "lang": "en", "n": 100, "score": 0.5, "ok": True, "id": "007", "tags": ["x", 1], "cls": 3.0},
    {"key": "b", "lang": "dé", "n": -2, "score": 1e-9, "ok": False, "id": 8, "tags": {"y": None}, "cls": "cat"},
]
PARQUET = {
    "price": [decimal.Decimal("1.50"), decimal.Decimal("-20.00")],
    "day": [datetime.date(2024, 2, 29), None],
    "blobs": [[b"\0", b"x"], []],
}


def document(number):
    return {
        "__key__": f"d{number:03d}",
        "ids.npy": np.arange(100 * number, 100 * number + 1 + number * 7 % 13, dtype=np.uint16),
        "cls": min(number % 7, 2),
        "json": {"w": 1 + number % 4, "shape": number % 3},
        "txt": " ".join(f"{word}{number % 50}" for word in WORDS),
    }


def make_inputs(server):
    import pyarrow.parquet

    for name, numbers in {"web": range(60), "books": range(60, 84), "more": range(84, 96)}.items():
        smr.from_items(map(document, numbers), samples_per_shard=12).write(f"{name}/", **INLINE)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    pyarrow.parquet.write_table(pyarrow.table(PARQUET), "rows.parquet")
    Path("widths.csv").write_text("key,width\na,1000\nb,90\nc,256\n")
    Path("scores.csv").write_text("key,score\n" + "".join(f"d{n:03d},{n % 10 / 10}\n" for n in range(96)))
    Path("urls.csv").write_text("key,url,txt\n" + "".join(f"k{n},{server.url}/{n},photo {n}\n" for n in range(7)))
    Path("named.csv").write_text("path,txt\nphotos/cat/0.jpg,one\nphotos/dog/1.jpg,two\n")
    for number, name in enumerate(["cat", "dog"]):
        Path(f"photos/{name}").mkdir(parents=True)
        Path(f"photos/{name}/{number}.jpg").write_bytes(encoded(photo(12, 16, number)))
    Path("described").mkdir()
    Path("described/a.txt").write_text("a")
    Path("described/metadata.jsonl").write_text(json.dumps({**ROWS[0], "file_name": "a.txt", "box": {"x": 1}}))
    Path("media").mkdir()
    Path("media/a.wav").write_bytes(sound(tone(0.05)))
    movie(Path("media/a.mp4"))
    word_tokenizer().save("tokenizer.json")


def web():
    return smr.read("web")


def books():
    return smr.read("books")


def keys(dataset):
    return dataset.to_tuple("__key__")


def mixed(weights=(3, 1), **options):
    return smr.mix([keys(web()), keys(books())], weights, **options)


def rows(dataset, **options):
    return dataset.pack_sequences("ids.npy", 16, **options).select("ids.npy segments.npy")


# Each gives the loaders that a run had in turn, as a dataset and options. It took two steps with each.
STATES = {
    "plain": lambda: [(keys(web()), {})],
    "a full shuffle": lambda: [(keys(web()), {"shuffle": "full"})],
    "a subset": lambda: [(keys(web().where(lambda columns: columns["json.w"] > 1)), {})],
    "a filter": lambda: [(keys(web().decode(only="cls").filter(operator.itemgetter("cls"))), {})],
    "an exclusion": lambda: [(keys(web().subset(["d003", "d040"], exclude=True)), {})],
    "a part of a split": lambda: [(keys(web().split_by_hash({"train": 0.8, "val": 0.2})["train"]), {})],
    "weights": lambda: [(keys(web()), {"weights": "json.w"})],
    "weights from a table": lambda: [(keys(web().with_columns("scores.csv")), {"weights": "score"})],
    "balance": lambda: [(keys(web()), {"balance": "cls"})],
    "buckets": lambda: [(keys(web()), {"bucket_by": "json.shape"})],
    "lengths": lambda: [(keys(web()), {"length": "ids.npy"})],
    "a budget": lambda: [(keys(web()), {"batch_size": None, "length": "ids.npy", "max_total": 20})],
    "a padded last batch": lambda: [(keys(web().take(23)), {"drop_last": False, "pad_last": True})],
    "packed": lambda: [(rows(web(), eos=0), {})],
    "packed whole": lambda: [(rows(web(), split=False), {})],
    "mixed": lambda: [(mixed(), {})],
    "mixed on each rank": lambda: [(mixed((1, 1), each_rank=True), {})],
    "mixed in buckets": lambda: [(mixed(), {"bucket_by": "json.shape"})],
    "mixed and packed": lambda: [(smr.mix([rows(web()), rows(books())], [3, 1]), {})],
    "another batch size": lambda: [(keys(web()), {}), (keys(web()), {"batch_size": 3})],
    "added shards": lambda: [(keys(web()), {}), (keys(smr.read(["web", "more"])), {})],
    "other weights, twice": lambda: [(mixed(), {}), (mixed((1, 1)), {}), (mixed((5, 1)), {})],
    "buckets of another size": lambda: [
        (keys(web()), {"bucket_by": "json.shape", "batch_size": size}) for size in (2, 1)
    ],
}


def loader(dataset, options, rank):
    return dataset.loader(**{"batch_size": 2, **options}, seed=5, workers=0, format="numpy", rank=rank, world_size=2)


def as_json(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def rest_of_epoch(name, state):
    """Each rank's batches, from a saved state."""
    batches = []
    for rank in range(2):
        resumed = loader(*STATES[name]()[-1], rank)
        resumed.load_state_dict(state)
        batches.append(as_json(list(resumed)))
    return batches


def saved_state(name):
    state = None
    for dataset, options in STATES[name]():
        current = loader(dataset, options, 0)
        current.load_state_dict(state, strict=False) if state else current.set_epoch(1)
        batches = iter(current)
        next(batches), next(batches)
        state = as_json(current.state_dict())
    return state


# The standard library's functions are hashed by name, so these cases hold on every version of Python.
COLUMNS = {
    "a path": lambda: web().with_columns(w="json.w"),
    "a function": lambda: books().with_columns(fields=len),
    "a table": lambda: web().with_columns("scores.csv"),
    "a table that a job wrote": lambda: books().with_columns("out/write_table"),
    "written": lambda: smr.read("out/written columns"),
    "near duplicates": lambda: web().distinct_near("txt").with_columns(w="json.w"),
}


def media():
    return smr.from_files("media", classes=False)


CACHES = {
    "typed members": lambda: smr.from_table("rows.jsonl").cache("caches/typed"),
    "stored typed members": lambda: smr.read("out/JSON Lines").cache("caches/stored"),
    "masks": lambda: (
        smr.from_items([{"png": photo(8, 8), "seg.png": np.eye(8, dtype=np.uint8)}])
        .map(smr.image.CenterCrop(4, field="png", masks="seg.png"))
        .cache("caches/masks")
    ),
    "audio and a clip": lambda: (
        media().map(smr.audio.Decode(field="wav")).map(smr.video.Clip(2)).select("wav mp4").cache("caches/media")
    ),
}


def values(dataset):
    """Without what depends on the folder. The release's stand-ins for a table's values count as those."""

    def plain(value):
        value = getattr(value, "value", value)
        return bool(value) if repr(value) in ("True", "False") else repr(value) if type(value) is bytes else value

    return [{name: plain(value) for name, value in sample.items() if name != "__url__"} for sample in dataset]


def downloads():
    return smr.from_table("urls.csv", samples_per_shard=3).fetch("url", to="jpg", allow_private=True)


JOBS = {
    "JSON Lines": lambda: smr.from_table("rows.jsonl"),
    "Parquet": lambda: smr.from_table("rows.parquet"),
    "CSV in spans": lambda: smr.from_table("widths.csv", samples_per_shard=2),
    "into": lambda: smr.from_table("rows.jsonl", columns=["lang", "n"], into="json"),
    "files of a table": lambda: smr.from_table("named.csv", files={"jpg": "path"}),
    "items from a table": lambda: smr.from_items(values(smr.from_table("widths.csv"))),
    "a copy of typed members": lambda: smr.read("out/JSON Lines").map(copy.copy),
    "a sort by a typed member": lambda: smr.read("out/JSON Lines").sort("n"),
    "class folders": lambda: smr.from_files("photos").map(smr.image.Resize(8, upscale=False)),
    "files with metadata": lambda: smr.from_files("described", metadata=True),
    "masks": lambda: (
        smr.from_items([{"png": photo(8, 8), "seg.png": np.eye(8, dtype=np.uint8)}])
        .map(smr.image.CenterCrop(4, field="png", masks="seg.png"))
        .map(smr.image.RandomHorizontalFlip(field="png"))
    ),
    "fetch": downloads,
    "fetch and resize": lambda: downloads().map(smr.image.Resize(8)),
    "tokens": lambda: books().map(smr.text.Tokenize("tokenizer.json", to="tokens.npy")).select("tokens.npy"),
    "packed rows": lambda: rows(books(), eos=0),
    "audio": lambda: media().select("wav").map(smr.audio.Decode(rate=8000, mono=True)),
    "a clip": lambda: media().map(smr.video.Clip(2, to="clip.npy")).select("clip.npy"),
    "a subset": lambda: web().where(lambda columns: columns["cls"] == 1),
    "near duplicates": lambda: web().distinct_near("txt"),
    "a join of a table": lambda: books().join("scores.csv"),
    "written columns": books,
    "write_table": lambda: books().select("cls txt"),
}
OPTIONS = {
    "fetch": {"max_failures": 1},
    "fetch and resize": {"max_failures": 1},
    "written columns": {"columns": {"w": "json.w"}},
}


def run_job(name):
    dataset = JOBS[name]()
    write = dataset.write_table if name == "write_table" else dataset.write
    return write(f"out/{name}/", **INLINE, **OPTIONS.get(name, {}))


def train(context):
    import torch

    model, batches = torch.nn.Linear(1, 1, bias=False), context.loader(4, workers=0, weights="json.w")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    if not (saved := context.restore(model=model, optimizer=optimizer)):
        torch.nn.init.constant_(model.weight, 0.5)
        next(iter(batches))
        context.save(model=model, optimizer=optimizer, best=2)
    return saved, model.weight.item(), [names for (names,) in batches]


def run_training():
    return smr.train(train, keys(web()), checkpoint="run", **INLINE).result


def settle_times():
    """Files get times in whole seconds, which an archive keeps, before anything records them."""
    for file in Path().rglob("*"):
        os.utime(file, (10**9, 10**9))


def record(fixtures):
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fixtures / "stored.tar.xz", "w:xz") as archive:
        os.environ.update(SHARDMR_CLUSTER="inline", SHARDMR_CACHE=f"{folder}/host")
        os.mkdir(f"{folder}/made")
        os.chdir(f"{folder}/made")
        with serving(UrlServer({f"/{n}": encoded(photo(12, 16, n)) for n in range(6)})) as server:
            make_inputs(server)
            settle_times()
            os.rename(f"{folder}/made", f"{folder}/moved")  # the release trusts a moved shard, whatever its time
            for name in JOBS:
                run_job(name)
                settle_times()
                os.rename(os.getcwd(), f"{folder}/{name}")
        states = {name: saved_state(name) for name in STATES}
        found = {
            "states": {name: {"state": state, "then": rest_of_epoch(name, state)} for name, state in states.items()},
            "columns": {name: digest(make().to_table().to_pydict()) for name, make in COLUMNS.items()},
            "caches": {name: digest(values(make())) for name, make in CACHES.items()},
            "training": run_training()[2],
        }
        archive.add(os.getcwd(), ".")
    lines = [
        f"{json.dumps(kind)}: {json.dumps(cases, separators=(',', ':'))}".replace(']]},"', ']]},\n "')
        for kind, cases in found.items()
    ]
    (fixtures / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import released_cases_2  # under its own name, as the tests import it

    released_cases_2.record(Path(sys.argv[1]).resolve())
