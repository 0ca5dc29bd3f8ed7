"""Whatever pyarrow reads from Parquet comes back from a shard and from `write_table`, with its type and shape."""

import datetime as dt
import os
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import INLINE, cli

import shardmr as smr


def moment(rng):
    return dt.datetime(1, 1, 2) + dt.timedelta(days=rng.randrange(3_652_000), microseconds=rng.randrange(86400 * 10**6))


def whole(low, high):
    return lambda rng: rng.choice([low, high - 1, rng.randrange(low, high)])


LEAVES = [
    (pa.bool_(), lambda rng: rng.random() < 0.5),
    (pa.int8(), whole(-128, 128)),
    (pa.int64(), whole(-(2**63), 2**63)),
    (pa.uint64(), whole(0, 2**64)),
    (pa.float32(), lambda rng: rng.choice([0.1, -0.0, 3.0, float("inf")])),
    (pa.float64(), lambda rng: rng.choice([rng.random(), 1e300, 2.0])),
    (pa.string(), lambda rng: rng.choice(["", "007", "null", "2024-05-01", "naïve 😀", '{"a": 1}'])),
    (pa.large_string(), lambda rng: "a\nb"),
    (pa.binary(), lambda rng: rng.randbytes(rng.randrange(4))),
    (pa.binary(3), lambda rng: rng.randbytes(3)),
    (pa.decimal128(20, 4), lambda rng: Decimal(rng.randrange(-(10**19), 10**19)).scaleb(-4)),
    (pa.date32(), lambda rng: moment(rng).date()),
    (pa.time64("us"), lambda rng: moment(rng).time()),
    (pa.time64("ns"), whole(0, 86400 * 10**9)),
    (pa.timestamp("ms"), lambda rng: moment(rng).replace(microsecond=0)),
    (pa.timestamp("us"), moment),
    (pa.timestamp("us", "Europe/Berlin"), whole(0, 2 * 10**15)),
    (pa.timestamp("ns"), whole(-(10**18), 2 * 10**18)),
    (pa.timestamp("ns", "UTC"), whole(0, 2 * 10**18)),
    (pa.duration("ms"), whole(-(10**12), 10**12)),
    (pa.duration("ns"), whole(-(2**62), 2**62)),
]


def drawn_type(rng, depth=2):
    """A type, and a function that draws a value of it."""
    shape = rng.choice(["leaf", "leaf", "list", "fixed", "struct", "map"] if depth else ["leaf"])
    if shape == "leaf":
        return rng.choice(LEAVES)
    (one, first), (two, second) = drawn_type(rng, depth - 1), drawn_type(rng, depth - 1)
    if shape == "struct":
        return pa.struct({"a": one, "B": two}), lambda rng: {"a": maybe(first, rng), "B": maybe(second, rng)}
    if shape == "map":
        keys, key = rng.choice([(pa.string(), str), (pa.int32(), int)])
        return pa.map_(keys, one), lambda rng: [(key(at), maybe(first, rng)) for at in range(rng.randrange(3))]
    if shape == "fixed" and not one.num_fields:
        return pa.large_list(one), lambda rng: [first(rng), first(rng)]
    return pa.list_(one), lambda rng: [maybe(first, rng) for _ in range(rng.randrange(3))]


def maybe(draw, rng):
    return None if rng.random() < 0.2 else draw(rng)


def exactly(scalar):
    """A value with its kind, whatever the width or the unit that holds it."""
    kind, types = scalar.type, pa.types
    if not scalar.is_valid:
        return None
    if types.is_map(kind):
        return "map", [(exactly(pair[0]), exactly(pair[1])) for pair in scalar.values]
    if types.is_struct(kind):
        return "struct", {name: own for name in scalar if (own := exactly(scalar[name]))}
    if kind.num_fields:
        return "list", list(map(exactly, scalar.values))
    if hasattr(kind, "unit"):
        count = scalar.value * {"ms": 10**6, "us": 1000, "ns": 1}[kind.unit]
        return str(kind)[:5], bool(getattr(kind, "tz", None)), count
    return type(scalar.as_py()), scalar.as_py()


@pytest.mark.parametrize("seed", range(int(os.environ.get("TESTS_SEEDS", 60))))
def test_any_schema_survives(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    rng, columns = random.Random(seed), {"n": range(6)}
    for name in ("a", "b", "scores/c"):
        kind, draw = drawn_type(rng)
        columns[name] = pa.array([draw(rng), *(maybe(draw, rng) for _ in range(5))], kind)
    pq.write_table(pa.table(columns), tmp_path / "in.parquet", row_group_size=4)
    expected = pq.read_table(tmp_path / "in.parquet")
    rows = smr.from_table(tmp_path / "in.parquet", samples_per_shard=rng.choice([1, 3, 6]))
    stored = (
        rng.choice([rows, rows.sort("n"), rows.cache(tmp_path / "cache")]).write(tmp_path / "tar", **INLINE).dataset
    )
    assert [{**own, "__url__": 0} for own in stored] == [{**own, "__url__": 0} for own in rows]
    for name, dataset in (("direct", rows), ("stored", stored.decode())):
        dataset.write_table(tmp_path / name, **INLINE)
        found = pq.read_table(tmp_path / name)
        for column in columns:
            assert list(map(exactly, found[column])) == list(map(exactly, expected[column])), (name, column)


def test_tensors_uuids_and_categories_survive(tmp_path):
    values, name = np.arange(48, dtype=np.float16).reshape(2, 2, 3, 4), uuid.UUID(int=7)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values.transpose(0, 2, 1, 3))
    columns = {
        "x": tensors, "inner": pa.StructArray.from_arrays([tensors], ["x"]), "name": pa.array([name.bytes] * 2, pa.uuid()),
        "day": pa.array([dt.date(2024, 5, 1)] * 2).dictionary_encode(),
    }  # fmt: skip
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    stored = smr.from_table(tmp_path / "in.parquet").write(tmp_path / "tar", **INLINE).dataset
    for dataset in (stored, stored.write_table(tmp_path / "out", **INLINE).dataset):
        for sample, expected in zip(dataset, values.transpose(0, 2, 1, 3), strict=True):
            assert sample["x"].dtype == np.float16 and np.array_equal(sample["x"], expected)
            assert np.array_equal(sample["inner"]["x"], expected)
            assert (sample["name"], sample["day"]) == (str(name), "2024-05-01")
    assert pq.read_table(tmp_path / "out")["name"][0].as_py() == name


def test_int96_keeps_all_years_and_its_nanoseconds(tmp_path):
    for name, array, expected in [
        ("far", pa.array([dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]), ["9999-12-31T00:00:00", "0001-01-01T00:00:00"]),
        ("fine", pa.array([1, 2], pa.timestamp("ns")), [f"1970-01-01T00:00:00.00000000{n}" for n in (1, 2)]),
    ]:  # fmt: skip
        table = pa.table({"at": array, "all": pa.ListArray.from_arrays([0, 1, 2], array)})
        pq.write_table(table, tmp_path / f"{name}.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
        assert [(row["at"], row["all"]) for row in smr.from_table(tmp_path / f"{name}.parquet")] == [
            (own, [own]) for own in expected
        ]


def test_the_footers_total_is_not_believed(tmp_path):
    pq.write_table(pa.table({"text": list("abcdef")}), path := tmp_path / "a.parquet")
    path.write_bytes(b"\x16\0\x19\x1c".join(path.read_bytes().rsplit(b"\x16\x0c\x19\x1c", 1)))
    assert pq.read_metadata(path).num_rows == 0
    assert smr.from_table(path).count() == smr.from_table(path, samples_per_shard=4).count() == 6


MIXED = [
    0, 2**24 + 1, 2**53 + 1, 2**63, -1, 0.1, True, np.float16(0.75), np.float32(0.1), np.int8(3), np.uint8(200), "1",
    b"1", Decimal("0.5"), dt.date(2024, 5, 1), dt.datetime(2024, 5, 1, 12, 30),
    dt.datetime(2024, 5, 1, 12, 30, tzinfo=dt.timezone.utc), dt.timedelta(1), dt.time(1),
]  # fmt: skip


@pytest.mark.parametrize("per_shard", [1, 2])
@pytest.mark.parametrize("first", MIXED, ids=repr)
def test_a_column_of_two_types_keeps_both_values_or_is_refused(first, per_shard, tmp_path):
    rng, written = random.Random(repr(first)), 0
    for at, second in enumerate(MIXED):
        wrap = rng.choice([lambda own: own, lambda own: [own], lambda own: {"a": own}])
        items = smr.from_items([{"x": wrap(first)}, {"x": wrap(second)}], samples_per_shard=per_shard)
        try:
            items.write_table(tmp_path / str(at), **INLINE)
        except smr.ShardmrError as error:
            assert 'column "x"' in str(error) and first is not second
            continue
        expected = [wrap(own.item() if isinstance(own, np.generic) else own) for own in (first, second)]
        assert pq.read_table(tmp_path / str(at))["x"].to_pylist() == expected
        written += 1
    assert written


@pytest.mark.parametrize(
    "bad", [{"t": "a\ud83d"}, {"t": ["\ud83d"]}, {"t": {"\ud83d": 1}}, {"\ud83d": 1}, {"__key__": "\ud83d"}]
)
def test_half_of_a_character_fails_its_own_row(bad, tmp_path):
    report = smr.from_items([{"n": 1}, bad, {"n": 3}]).write_table(tmp_path / "out", max_failures=1, **INLINE)
    assert (report.written, report.failed) == (2, 1)


def test_moments_sort_by_time_when_the_clocks_go_back():
    moments = pa.array([1729987200 + 1800 * n for n in (2, 0, 3, 1)], pa.timestamp("s", "Europe/Berlin"))
    assert [row["n"] for row in smr.from_table(pa.table({"at": moments, "n": [2, 0, 3, 1]})).sort("at")] == [0, 1, 2, 3]


def test_columns_that_are_named_like_extensions_or_an_index_keep_their_values(tmp_path):
    row = {"msg": "hello", "mp": 12.5, "pth": "a/b", "png": 3}
    pq.write_table(pa.Table.from_pylist([{**row, "__index_level_0__": "first"}]), tmp_path / "in.parquet")
    smr.from_table(tmp_path / "in.parquet").write_table(tmp_path / "out", **INLINE)
    assert pq.read_table(tmp_path / "out").to_pylist() == [{"__key__": "000000000", **row, "index_level_0": "first"}]


def test_a_table_is_printed_as_text(tmp_path):
    table = pa.table({"url": ["u"], "days": [[dt.date(2024, 5, 1)]]})
    smr.from_table(table).write(tmp_path / "out", **INLINE)
    assert cli("tsv", tmp_path / "out", "--nokey").stdout == 'url\tdays\nu\t["2024-05-01"]\n'
