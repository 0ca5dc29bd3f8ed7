import decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import INLINE, cli, encoded, keys, make_shards, photo, plain

import shardmr as smr

JPEG = encoded(photo())


def rich(n):
    return {
        "__key__": f"k{n}", "txt": f"café {n}", "cls": n, "json": {"a": [n], **({"b": None} if n % 2 else {})}, "jpg": JPEG,
        "emb.npy": np.arange(3, dtype="f4") + n, "boxes.npy": np.ones((n % 3, 4), "u2"), "half.npy": np.ones(2, "f2"),
    }  # fmt: skip


def test_stored_samples_become_typed_columns_that_read_back_equal(tmp_path, client):
    shards = smr.from_items(map(rich, range(7)), samples_per_shard=3).write(tmp_path / "in", **INLINE).dataset
    scored = shards.with_columns(score=lambda sample: int(sample["cls"]) / 2).select(" ".join(rich(0)), "score")
    report = scored.write_table(out := tmp_path / "out", client=client)
    table = pq.read_table(out)
    types = [table.schema.field(name).type for name in ("txt", "cls", "score", "jpg")]
    assert (
        types == [pa.string(), pa.int64(), pa.float64(), pa.binary()]
        and table["emb.npy"].type.value_type == pa.float32()
    )
    assert pd.read_parquet(out)["cls"].tolist() == [*range(7)]
    assert duckdb.sql(
        f"""select sum(score), max("emb.npy"[3]), sum(json.a[0]::int) from '{out}/*.parquet'"""
    ).fetchall() == [(10.5, 8, 21)]
    for dataset in (smr.from_table(out), report.dataset, smr.attach(out).dataset):
        np.testing.assert_equal(plain(dataset), [{**rich(n), "score": n / 2} for n in range(7)])
    assert [own.dtype for own in next(iter(report.dataset)).values() if hasattr(own, "dtype")] == ["f4", "u2", "f2"]
    assert (
        scored.write_table(out, **INLINE).shards_run == 0
        and "3 against commit" in cli("check", f"{out}/*.parquet").stdout
    )


def test_all_files_get_one_schema(tmp_path):
    items = [
        {"x": 1},
        {"x": 2, "late": None},
        {"x": 0.5, "late": "a", "tags": []},
        {"tags": ["t"], "npy": np.ones(1)},
        {},
    ]
    dataset = smr.from_items(items, samples_per_shard=1).filter(lambda sample: len(sample) > 1)
    dataset.write_table(tmp_path, **INLINE)
    assert len({pq.read_schema(file) for file in map(str, tmp_path.glob("*.parquet"))}) == 1
    assert duckdb.sql(f"select x, late from '{tmp_path}/*.parquet'").fetchall() == [
        (1, None),
        (2, None),
        (0.5, "a"),
        (None, None),
    ]
    assert dataset.write_table(tmp_path, **INLINE).shards_reused == 5 and cli("check", f"{tmp_path}/*.parquet")


@pytest.mark.parametrize("per_shard", [1, 9])
@pytest.mark.parametrize("other", ["one", True, [1]])
def test_a_column_of_two_types_is_refused_and_never_read_as_whole(tmp_path, per_shard, other):
    with pytest.raises(smr.ShardmrError, match=r'"x".*(000001).*one type'):
        smr.from_items([{"x": 1}, {"x": other}], samples_per_shard=per_shard).write_table(tmp_path, **INLINE)
    with pytest.raises(smr.ShardmrError, match=r"unfinished|no table"):
        list(smr.from_table(tmp_path))


def test_failed_samples_are_set_aside_and_merged_by_a_retry(tmp_path):
    def needs_file(sample):
        return {
            **sample,
            "more": {1} if sample["cls"] == 1 and not (tmp_path / "go").exists() else decimal.Decimal("1.5"),
        }

    dataset = smr.from_items(map(rich, range(4))).map(needs_file)
    assert dataset.write_table(tmp_path / "out", max_failures=1, **INLINE).failures_by_cause == {"bad field": 1}
    (tmp_path / "go").touch()
    dataset.write_table(tmp_path / "out", retry_failed=True, **INLINE)
    dataset.write_table(tmp_path / "clean", **INLINE)
    assert pq.read_table(tmp_path / "out") == pq.read_table(tmp_path / "clean")


def test_a_table_goes_to_a_bucket(tmp_path, bucket):
    report = smr.from_items([{"x": 1}, {"x": 0.5}], samples_per_shard=1).write_table(
        f"{bucket.url}/t/", storage_options=bucket.options, **INLINE
    )
    assert [sample["x"] for sample in report.dataset] == [1, 0.5]


def test_a_dataframe_works_wherever_its_file_does(tmp_path, client):
    frame = pd.DataFrame(
        {"Key": ["s00002", "s00000", "s00001"], "Score": [0.5, None, 1], "when": pd.Timestamp("2020-01-02")}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    for options in ({}, {"into": "json", "samples_per_shard": 2}, {"columns": ["score"]}):
        assert plain(smr.from_table(frame, **options)) == plain(smr.from_table(tmp_path / "a.parquet", **options))
    shards, indexed = smr.read(make_shards(tmp_path / "in", [3])), frame.set_index("Key").rename_axis(None)
    assert plain(shards.join(indexed)) == plain(shards.join(tmp_path / "a.parquet"))
    assert keys(
        smr.from_table(pa.table(frame), samples_per_shard=2).write(tmp_path / "out", client=client).dataset
    ) == [*frame["Key"]]
    frame.loc[2, "Score"] = 2
    assert smr.from_table(frame, samples_per_shard=2).write(tmp_path / "out", **INLINE).shards_run == 1
    with pytest.raises(smr.ShardmrError, match="no column"):
        smr.from_table(frame, key="id")


@pytest.mark.parametrize("per_shard", [1, 2])
def test_large_hashes_empty_dicts_and_arrays_of_any_name_read_back(tmp_path, per_shard):
    items = [
        {"hash": 2**63 + 5, "d": {}, "emb": np.ones(2, "f4")},
        {"hash": 3, "d": {"a": 1}, "emb": np.zeros(2, "f4")},
    ]
    first, second = smr.from_items(items, samples_per_shard=per_shard).write_table(tmp_path, **INLINE).dataset
    assert (first["hash"], second["hash"], second["d"], first["emb"].dtype) == (2**63 + 5, 3, {"a": 1}, "f4")
