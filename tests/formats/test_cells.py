"""A table's column keeps its type in a shard."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, plain, read_tars, shard_bytes, write_tar

import shardmr as smr
from shardmr.cli import main
from shardmr.plan.subsets import as_subset
from shardmr.viewing.queries import Samples

JOB = {**INLINE, "pool": 0}
ROWS = [
    {"width": 900, "score": 0.5, "ok": True, "lang": "en", "id": "007"},
    {"width": 1024, "score": 0.25, "ok": False, "lang": "de", "id": "123"},
    {"width": 64, "score": 1e-05, "ok": False, "lang": "en", "id": "train_0024"},
    {"width": 64.0, "score": 2, "ok": True, "lang": "en", "id": "7"},
]


def table(folder, rows):
    (folder / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return smr.from_table(folder / "t.jsonl")


def ids(dataset):
    return [sample["id"] for sample in dataset.decode()]


@pytest.fixture
def stored(tmp_path):
    first = table(tmp_path, ROWS).write(tmp_path / "a", **JOB).dataset
    return first.decode().shell(":").write(f"{tmp_path}/b/%d.tar.gz", **JOB).dataset


def test_ops_across_shards_see_the_types(stored, tmp_path):
    def done(dataset, name):
        return ids(dataset.write(tmp_path / name, **JOB).dataset)

    assert done(stored.sort("width"), "sorted") == ["train_0024", "7", "007", "123"]
    assert done(stored.distinct("width"), "distinct") == ["007", "123", "train_0024"]
    assert stored.count_by("width", **INLINE) == {900: 1, 1024: 1, 64: 2}
    assert stored.count_by("lang", **INLINE) == {"en": 3, "de": 1}
    assert done(stored.join(table(tmp_path, [{"n": 64}]), key="width", other_key="n"), "joined") == ["train_0024", "7"]
    assert done(stored.join(table(tmp_path, [{"n": "007"}]), key="id", other_key="n"), "by id") == ["007"]


def test_stored_values_are_the_plain_ones_that_went_in(stored):
    for dataset in (stored, stored.decode()):
        assert repr([{name: sample[name] for name in ROWS[0]} for sample in dataset]) == repr(ROWS)
    (batch,) = stored.decode().loader(4, shuffle=False, workers=0, format="numpy")
    assert (batch["id"], batch["ok"].tolist()) == ([row["id"] for row in ROWS], [True, False, False, True])


def test_the_sort_command_sees_numbers(stored, tmp_path):
    line = ["sort", str(tmp_path / "b"), "-s", "score", "-o", str(tmp_path / "s.tar")]
    assert CliRunner().invoke(main, line).exit_code == 0
    assert ids(smr.read(tmp_path / "s.tar")) == ["train_0024", "123", "007", "7"]


def test_an_id_from_elsewhere_is_still_a_number(tmp_path):
    assert ids(smr.read(write_tar(tmp_path / "a.tar", [{"__key__": "a", "id": b"007"}]))) == [7]


def test_a_class_is_whole_and_json_is_encoded_once(tmp_path):
    rows = [{"cls": 3.0, "json": '{"w": 3}'}, {"cls": "4.0", "json": "text"}, {"cls": 3.5}, {"cls": "3.5"}]
    report = table(tmp_path, rows).write(tmp_path / "out", max_failures=2, **JOB)
    assert [(s["cls"], s["json"]) for s in read_tars(tmp_path / "out")] == [(b"3", b'{"w": 3}'), (b"4", b'"text"')]
    assert report.failed == 2


VALUES = st.recursive(
    st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner | st.binary() | st.none()) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(["a", "b.c", "id", "wav"]), VALUES | st.decimals(allow_nan=False), min_size=1))
def test_any_plain_value_reads_back_with_its_type(tmp_path, fields):
    with smr.TarWriter(tmp_path / "a.tar") as writer:
        writer.write(sample := {"__key__": "k", **fields})
    line = ["cat", str(tmp_path / "a.tar"), "-o", str(tmp_path / "b.tar")]
    assert CliRunner().invoke(main, line).exit_code == 0 and len(set(shard_bytes(tmp_path).values())) == 1
    dataset = smr.read(tmp_path / "b.tar")
    for found in (plain(dataset), plain(dataset.decode()), plain([dataset.get("k")])):
        assert repr(found) == repr([sample]) and list(map(type, found[0].values())) == list(map(type, sample.values()))


def test_a_member_that_does_not_hold_what_its_mark_says_is_damage(tmp_path):
    with smr.TarWriter(path := tmp_path / "a.tar") as writer:
        writer.write({"__key__": "k", "score": 0.125})
    path.write_bytes(path.read_bytes().replace(b"0.125", b"0.1}5"))
    for source in (path, f"pipe:cat {path}"):
        with pytest.raises(smr.ShardmrError, match=r'a.tar is damaged: "k.score"'):
            list(smr.read(source))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("cells", "key"),
    [
        (["1000", "90", "256", "-1.5", "", "1e2"], lambda cell: float(cell or "-inf")),
        (["1000", "90", "256", "7", "wide", "8"], str),
        (["1000", "90", "256", "007"], str),
    ],
)
def test_a_csv_column_sorts_as_numbers_only_if_all_of_it_is_numbers(tmp_path, cells, key, reverse):
    (tmp_path / "t.csv").write_text("key,width\n" + "".join(f"k{n},{cell}\n" for n, cell in enumerate(cells)))
    rows = smr.from_table(tmp_path / "t.csv", samples_per_shard=2)
    for name, dataset in {"direct": rows, "stored": rows.write(tmp_path / "a", **JOB).dataset}.items():
        found = dataset.sort("width", reverse=reverse).write(tmp_path / name, **JOB).dataset
        assert [sample["width"] for sample in found] == sorted(cells, key=key, reverse=reverse)
    CliRunner().invoke(main, ["sort", str(tmp_path / "a"), "-s", "width", "-o", str(tmp_path / "s.tar")])
    assert [sample["width"] for sample in smr.read(tmp_path / "s.tar")] == sorted(cells, key=key)


def test_numbers_with_commas_are_not_sorted_as_text(tmp_path):
    (tmp_path / "t.csv").write_text("key;score\na;10,5\nb;9,5\n")
    with pytest.raises(smr.ShardmrError, match='"10,5", whose comma'):
        smr.from_table(tmp_path / "t.csv").sort("score").write(tmp_path / "out", **JOB)


def test_a_csv_column_of_numbers_is_described_and_browsed_as_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", "inline")
    (tmp_path / "t.csv").write_text("key,width,code\na,1000,1\nb,90,2\nc,,x\nd,256,4\n")
    stored = smr.from_table(tmp_path / "t.csv", samples_per_shard=1).write(tmp_path / "out", **JOB).dataset
    width, code = stored.describe().values()
    assert (width["min"], width["max"], width["not_finite"], code["distinct"]) == (90, 1000, 1, 4)
    numbers = json.loads(CliRunner().invoke(main, ["stats", str(tmp_path / "out"), "--json", "-q"]).stdout)["numbers"]
    assert list(numbers) == ["width"] and numbers["width"]["max"] == 1000
    subset = as_subset(stored._pipeline(), "browse")[0]
    page = Samples(subset.selector(subset.inner.parts())).page(0, 9, "width > 100", "width")
    assert [place.shard for place in page.places] == [3, 0]


def test_the_stored_form_of_each_type_opens():
    (sample,) = plain(smr.read(Path(__file__).parent.parent / "fixtures/v2/typed-cells.tar"))
    assert {name: value for name, value in sample.items() if name != "__key__"} == {
        "id": "007", "score": 0.5, "ok": False, "price": Decimal("1.50"), "blobs": [b"\xff"]
    }  # fmt: skip


def test_a_cache_keeps_the_types_of_a_table(tmp_path):
    row = {"Score": 0.5, "ok": True, "id": "007", "cls": 3, "tags": ["a", 1], "json": {"a": None}, "txt": "é"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    table = smr.from_table(tmp_path / "rows.jsonl")
    for name, dataset in {"direct": table, "cached": table.cache(tmp_path / "cache")}.items():
        assert list(dataset) == list(table)
        dataset.write(tmp_path / name, **INLINE)
    assert shard_bytes(tmp_path / "cached") == shard_bytes(tmp_path / "direct")


def test_stored_numbers_print_as_numbers(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"w": 9, "h": 10, "zero": 0, "no": false, "none": []}')
    table = smr.from_table(tmp_path / "rows.jsonl").map_batches(lambda batch: batch, 2)
    (sample,) = table.write(tmp_path / "out", **JOB).dataset
    assert sample["w"] * sample["h"] == 90
    printed = CliRunner().invoke(main, ["tsv", "--nokey", "--noheader", "-f", "zero no none", str(tmp_path / "out")])
    assert printed.output == "0\tfalse\t[]\n"
