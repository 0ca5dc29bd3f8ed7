"""A table's column keeps its type in a shard."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import INLINE, plain, read_tars, shard_bytes, write_tar

import shardmr as smr
from shardmr.cli import main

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


def test_stored_cells_are_bytes_that_compare_like_their_values(stored):
    assert ids(stored.filter(lambda s: s["score"] > 0.3 and s["ok"] and s["lang"] == "en")) == ["007", "7"]
    assert ids(stored.filter(lambda s: float(s["score"]) == 0.25 and s["width"] == b"1024")) == ["123"]
    (batch,) = stored.decode().loader(4, shuffle=False, workers=0, format="numpy")
    assert (batch["id"], batch["ok"]) == ([row["id"] for row in ROWS], [True, False, False, True])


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


def test_sorting_digits_as_text_names_the_way_out(tmp_path, caplog):
    table(tmp_path, [{"n": "09"}, {"n": "10"}]).sort("n").write(tmp_path / "a", **JOB)
    assert not caplog.text
    table(tmp_path, [{"n": "9"}, {"n": "10"}]).sort("n", reverse=True).write(tmp_path / "b", **JOB)
    assert "float(sample['n'])" in caplog.text


def test_the_stored_form_of_each_type_opens():
    (sample,) = plain(smr.read(Path(__file__).parent.parent / "fixtures/v2/typed-cells.tar"))
    assert {name: data.value for name, data in sample.items() if name != "__key__"} == {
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


def test_stored_numbers_print_and_calculate_as_numbers(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"w": 9, "h": 10, "zero": 0, "no": false, "none": []}')
    table = smr.from_table(tmp_path / "rows.jsonl").map_batches(lambda batch: batch, 2)
    (sample,) = table.write(tmp_path / "out", **JOB).dataset
    w, h = sample["w"], sample["h"]
    assert (w + h, w * 2, 2 * w, w * h, h - w, 1 - w, w / h, h % 4, b"w=" + w) == (
        19,
        18,
        18,
        90,
        1,
        -8,
        0.9,
        2,
        b"w=9",
    )
    printed = CliRunner().invoke(main, ["tsv", "--nokey", "--noheader", "-f", "zero no none", str(tmp_path / "out")])
    assert printed.output == "0\tfalse\t[]\n"
