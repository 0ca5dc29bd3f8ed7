"""Data in every form that a stream reads, and a plain way to take the steps of several ranks."""

import gzip
import io
import json
import tarfile
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
from support import INLINE

import shardmr as smr

HERE = {"workers": 0, "format": "numpy"}


def text_of(number):
    return f"{number} " + "é" * (number * 7919 % 1500)


def foreign_tar(file, numbers, prefix="", format=tarfile.GNU_FORMAT, stem=""):
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w", format=format) as tar:
        for number in numbers:
            for field, data in (("txt", text_of(number).encode()), ("cls", b"%d" % number)):
                info = tarfile.TarInfo(f"{stem}{prefix}{number}.{field}")
                info.size, info.mtime = len(data), 1.5
                tar.addfile(info, io.BytesIO(data))


def rows_of(numbers, prefix):
    return [{"key": f"{prefix}{n}", "txt": text_of(n), "cls": n} for n in numbers]


def items_of(numbers, prefix):
    return [{"__key__": row.pop("key"), **row} for row in rows_of(numbers, prefix)]


def stored(kind, folder, counts, prefix=""):
    """A dataset whose parts have these counts. Sample n has the key `prefix` and n, and n as its `cls`."""
    folder.mkdir()
    parts = [range(sum(counts[:at]), sum(counts[: at + 1])) for at in range(len(counts))]
    if kind == "items":
        return smr.from_items(items_of(range(sum(counts)), prefix), samples_per_shard=max(counts))
    if kind == "generator":
        return smr.from_generator(items_of, [range(sum(counts)), prefix])
    for at, numbers in enumerate(parts):
        file, rows = (
            folder / f"{at:03d}.{ {'pax': 'tar', 'piped': 'tar', 'ours': 'tar', 'ours.zst': 'tar'}.get(kind, kind) }",
            rows_of(numbers, prefix),
        )
        if kind == "parquet":
            schema = pa.schema([("key", pa.string()), ("txt", pa.string()), ("cls", pa.int64())])
            pq.write_table(pa.Table.from_pylist(rows, schema), file, row_group_size=17)
        elif kind.startswith("jsonl"):
            data = "".join(json.dumps(row, ensure_ascii=False) + "\n\n"[: 1 + row["cls"] % 2] for row in rows).encode()
            file.write_bytes(gzip.compress(data) if kind.endswith("gz") else data)
        elif kind == "csv":
            file.write_text(
                "\ufeffkey,txt,cls\r\n" + "".join(f'{row["key"]},"{row["txt"]}\n",{row["cls"]}\r\n' for row in rows)
            )
        else:
            foreign_tar(file, numbers, prefix, *(tarfile.PAX_FORMAT, "long" * 30 + "/") * (kind == "pax"))
    if kind.startswith("ours"):
        return smr.read(folder).write(f"{folder}/out/%03d.tar{kind[4:]}", **INLINE).dataset
    if kind == "piped":
        return smr.read([f"pipe:cat {file}" for file in sorted(folder.iterdir())])
    return smr.read(folder) if kind in ("tar", "pax", "tar.gz") else smr.from_table(folder)


KINDS = [
    "tar",
    "pax",
    "tar.gz",
    "ours",
    "ours.zst",
    "piped",
    "parquet",
    "jsonl",
    "jsonl.gz",
    "csv",
    "items",
    "generator",
]


def run(dataset, size, steps, world=1, state=None, strict=True, **options):
    """The next steps' samples in the order of the sequence, and each rank's stream. Batches must be lists."""
    streams = [dataset.stream(size, rank=rank, world_size=world, **HERE | options) for rank in range(world)]
    for stream in streams if state else ():
        stream.load_state_dict(json.loads(json.dumps(state)), strict=strict)
    first = streams[0].state_dict()["samples"]
    own = []
    for stream in streams:
        with stream:
            own.append([sample for batch in islice(stream, steps) for sample in batch])
    assert [len(samples) for samples in own] == [size * steps] * world
    return [own[(first + at) % world][at // world] for at in range(size * steps * world)], streams


def keys(dataset, size, steps, *arguments, **options):
    return run(dataset, size, steps, *arguments, collate=key_list, **options)


def key_list(samples):
    return [sample["__key__"].rpartition("/")[2] for sample in samples]


def states(streams):
    return [stream.state_dict() for stream in streams]
