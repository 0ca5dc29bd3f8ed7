"""Megatron's files of tokens, held to its own reader and writer, and JSON Lines as an output."""

import bz2
import gzip
import importlib.util
import itertools
import json
import lzma
import os
import random
import shutil
import struct
import sys
import types

import numpy as np
import pyarrow as pa
import pytest
from support import INLINE, cli, encoded, photo

import shardmr as smr


@pytest.fixture
def megatron(monkeypatch):
    """Its reader and writer, without the package's start-up, which imports every model."""
    root = importlib.util.find_spec("megatron").submodule_search_locations[0]
    for name in ("core", "core.datasets"):
        package = types.ModuleType(f"megatron.{name}")
        package.__path__ = [f"{root}/{name.replace('.', '/')}"]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setitem(sys.modules, "megatron.core.utils", types.SimpleNamespace(log_single_rank=lambda *_: None))
    return importlib.import_module("megatron.core.datasets.indexed_dataset")


def documents(count, seed=0, most=60_000):
    rng = random.Random(seed)
    return [
        [rng.randrange(1, most) for _ in range(rng.choice([1, 5, 90, 90, 70_000 * (n == 3) + 2]))] for n in range(count)
    ]


def ids_of(dataset):
    return [sample["ids.npy"].tolist() for sample in dataset]


def items(docs, dtype=None):
    return smr.from_items([{"ids.npy": np.array(own, dtype)} for own in docs], samples_per_shard=9)


@pytest.mark.parametrize(
    ("given", "asked", "stored"), [("uint16", None, "uint16"), ("int64", None, "int32"), ("int64", np.uint16, "uint16")]
)
def test_megatron_reads_what_a_job_wrote(tmp_path, megatron, client, given, asked, stored):
    docs = [*documents(20), []]
    report = items(docs, given).write_tokens(tmp_path, dtype=asked, client=client)
    theirs = [megatron.IndexedDataset(str(path)[:-4]) for path in sorted(tmp_path.glob("*.bin"))]
    assert [own[at].tolist() for own in theirs for at in range(len(own))] == docs == ids_of(report.dataset)
    assert {np.dtype(own.index.dtype).name for own in theirs} == {stored}
    assert theirs[0].document_indices.tolist() == list(range(10)) and report.written == 21
    assert "21 samples" in cli("check", tmp_path, "--client", "inline").stdout


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_every_terminal_reads_what_megatron_wrote(tmp_path, megatron, bucket, dtype):
    import torch

    docs, builder = documents(30), megatron.IndexedDatasetBuilder(str(tmp_path / "corpus.bin"), dtype)
    for doc in docs:
        for sentence in filter(None, (doc[:2], doc[2:])):
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(str(tmp_path / "corpus.idx"))
    bucket.upload(tmp_path, "tokens")
    for name in ("corpus", "corpus.bin", "corpus.idx", "", "corpus*"):
        assert ids_of(smr.from_tokens(f"{tmp_path}/{name}", samples_per_shard=7)) == docs
    assert ids_of(smr.from_tokens(f"{bucket.url}/tokens", storage_options=bucket.options)) == docs
    data = smr.from_tokens(tmp_path / "corpus", samples_per_shard=7)
    assert data.count() == 30 and data.get("000000003")["ids.npy"].tolist() == docs[3]
    for feed in (data.loader(1, workers=0, format="numpy"), data.stream(1, 30, lanes=1, workers=0, format="numpy")):
        assert sorted(batch["ids.npy"][0].tolist() for batch in feed) == sorted(docs)
    rows = data.pack_sequences("ids.npy", 64).loader(2, workers=1)
    next(iter(rows))
    for suffix in ("bin", "idx"):
        shutil.copy(tmp_path / f"corpus.{suffix}", tmp_path / f"copy.{suffix}")
    (
        again := smr.from_tokens(tmp_path / "copy", samples_per_shard=7)
        .pack_sequences("ids.npy", 64)
        .loader(2, workers=0)
    ).load_state_dict(rows.state_dict())
    assert next(iter(again))["ids.npy"].tolist() == rows.batch_at(1)["ids.npy"].tolist()


def test_flat_ids_are_cut_by_length_or_at_an_end_mark(tmp_path):
    docs = [[*own, 0] for own in documents(12)]
    (flat := np.array([*itertools.chain(*docs), 7], "uint16")).tofile(tmp_path / "flat.bin")
    np.save(tmp_path / "numpy.npy", flat)
    (tmp_path / "llm.bin").write_bytes(struct.pack("<3i", 20240520, 1, len(flat)).ljust(1024, b"\0") + flat.tobytes())
    for name, dtype in (("flat.bin", "uint16"), ("numpy.npy", None), ("llm.bin", None), ("llm.bin", "u2")):
        assert ids_of(smr.from_tokens(tmp_path / name, dtype, eos=0, samples_per_shard=5)) == [*docs, [7]]
        cut = ids_of(smr.from_tokens(tmp_path / name, dtype, samples_per_shard=5))
        assert cut == [flat[at : at + 2048].tolist() for at in range(0, len(flat), 2048)]
    for name, dtype, words in (
        ("flat.bin", None, "give their type"),
        ("llm.bin", "int32", "header"),
        ("flat.bin", "f4", "whole"),
    ):
        with pytest.raises(smr.ShardmrError, match=words):
            list(smr.from_tokens(tmp_path / name, dtype))


def test_an_index_that_does_not_fit_is_refused_wherever_it_is_damaged(tmp_path):
    docs = [[1, 2, 3], [4], [5, 6]]
    items(docs).write_tokens(tmp_path / "a.bin", **INLINE)
    index, data = (tmp_path / "a.idx").read_bytes(), (tmp_path / "a.bin").read_bytes()
    flipped = [index[:at] + bytes([index[at] ^ 8]) + index[at + 1 :] for at in range(len(index))]
    for at, (own_index, own_data) in enumerate(
        [(index[:-8], data), (index, data[:-4]), (index, data * 2), (b"", data), *((own, data) for own in flipped)]
    ):
        (tmp_path / f"{at}.idx").write_bytes(own_index)
        (tmp_path / f"{at}.bin").write_bytes(own_data)
        with pytest.raises(smr.ShardmrError, match="does not fit"):
            list(smr.from_tokens(tmp_path / f"{at}"))


def test_ids_that_do_not_fit_fail_and_a_rerun_mends_what_is_lost(tmp_path, monkeypatch):
    for bad, words in (
        ([1, 70_000], 'too large for uint16. Pass dtype="int32"'),
        ([-100], "negative"),
        ([0.5], "not a row of token"),
    ):
        with pytest.raises(smr.ShardmrError, match=f'"000000001".*{words}'):
            items([[1], bad]).write_tokens(tmp_path / "bad", dtype="uint16", **INLINE)
        assert not [*(tmp_path / "bad").glob("*.bin"), *(tmp_path / "bad").glob("*.idx")]
    with pytest.raises(smr.ShardmrError, match="unfinished job"):
        list(smr.from_tokens(tmp_path / "bad"))
    docs, out = documents(20), tmp_path / "out"
    data = items(docs).map(lambda own: own if own["__key__"] != "000000004" or os.environ.get("IS_MENDED") else 1 / 0)
    assert data.write_tokens(out, max_failures=1, **INLINE).written == 19
    (out / "shard-000001.idx").unlink()
    monkeypatch.setenv("IS_MENDED", "1")
    report = data.write_tokens(out, retry_failed=True, **INLINE)
    assert report.shards_run == 2 and ids_of(smr.from_tokens(out)) == docs
    items(docs[:3]).write_tokens(out, existing="overwrite", **INLINE)
    assert sorted(path.name for path in out.glob("shard*")) == ["shard-000000.bin", "shard-000000.idx"]


@pytest.mark.parametrize("packing", ["", ".gz", ".zst", ".bz2", ".xz"])
def test_json_lines_read_back_with_other_tools(tmp_path, packing, monkeypatch):
    rows = [
        {
            "__key__": f"k{n}",
            "txt": f'é\u2028"{n}"\n' * 10**5 * (n == 1),
            "cls": n,
            "json": {"a": [n, None]},
            "v.npy": [n, 2],
            "half.json": ["\ud83d"],
        }
        for n in range(5)
    ]
    stored = smr.from_items([{**row, "v.npy": np.array(row["v.npy"])} for row in rows], samples_per_shard=2)
    data = stored.write(tmp_path / "in", **INLINE).dataset.filter(lambda own: own["__key__"] != "k4")
    data = data.map(lambda own: own if own["__key__"] != "k0" or os.environ.get("IS_MENDED") else 1 / 0)
    data.write_table(out := f"{tmp_path}/out/%05d.jsonl{packing}", max_failures=1, **INLINE)
    monkeypatch.setenv("IS_MENDED", "1")
    assert data.write_table(out, retry_failed=True, **INLINE).shards_run == 1
    unpack = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress, "": bytes}.get(packing)
    files = sorted((tmp_path / "out").glob("0*"))
    text = b"".join(
        unpack(own.read_bytes()) if unpack else pa.input_stream(own, "zstd").read() for own in files
    ).decode()
    assert list(map(json.loads, text.splitlines())) == rows[:4]
    report = data.write_table(tmp_path / "folder", format=f"jsonl{packing}", **INLINE)
    assert [own.read_bytes() for own in sorted((tmp_path / "folder").glob("sh*"))] == [
        own.read_bytes() for own in files
    ]
    assert [own["txt"] for own in report.dataset] == [row["txt"] for row in rows[:4]]
    assert packing not in ("", ".zst") or "4 samples" in cli("check", tmp_path / "folder").stdout
    files[1].unlink()
    with pytest.raises(smr.ShardmrError, match="has lost some"):
        list(smr.from_table(tmp_path / "out"))


def test_what_json_cannot_hold_is_refused(tmp_path):
    for sample in ({"jpg": encoded(photo())}, {"jpg": photo()}, {"blob": b"x"}, {"json": {"a": b"x"}}):
        with pytest.raises(smr.ShardmrError, match=f'"{next(iter(sample))}" is a file, or has bytes'):
            smr.from_items([sample]).write_table(tmp_path / "a.jsonl", **INLINE)
    for out, form in (("a.jsonl", "parquet"), ("a.parquet", "jsonl"), ("a/", "csv"), ("a.json", None)):
        with pytest.raises(smr.ShardmrError, match=r"format=|named as a table"):
            smr.from_items([{"cls": 1}]).write_table(f"{tmp_path}/{out}", format=form, **INLINE)


def test_a_lost_half_of_a_pair_and_an_eos_that_never_comes_are_refused(tmp_path):
    smr.from_items([{"ids.npy": np.arange(9, dtype="u2")}] * 4, samples_per_shard=2).write_tokens(tmp_path, **INLINE)
    shutil.rmtree(tmp_path / ".shardmr")
    (tmp_path / "shard-000001.bin").rename(flat := tmp_path / "flat")
    with pytest.raises(smr.ShardmrError, match=r"shard-000001\.bin"):
        list(smr.from_tokens(tmp_path))
    for eos in (9, 70_000):
        with pytest.raises(smr.ShardmrError, match=f"has no id {eos}"):
            list(smr.from_tokens(flat, "uint16", eos=eos))
    flat.rename(tmp_path / "shard-000001.bin"), (tmp_path / "shard-000001.idx").unlink()
    with pytest.raises(smr.ShardmrError, match=r"shard-000001\.idx is missing"):
        list(smr.from_tokens(tmp_path, "uint16"))
