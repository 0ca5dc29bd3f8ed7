import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, plain

import shardmr as smr

ROWS = [["key", "caption", "score"], ["007", "NA", "1.50"], ["b", 'a "café", or; a\nbar', ""], ["c", "null", "0"]]
CLEAN = [{"__key__": key, "caption": caption, "score": score} for key, caption, score in ROWS[1:]]


def text(rows=ROWS, **options):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n", **options}).writerows(rows)
    return buffer.getvalue()


def load(tmp_path, data, name="t.csv", **options):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return plain(smr.from_table(tmp_path / name, **options))


LINES = "".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) + "\n" for row in ROWS[1:])
SAVED = {
    "clean": text(),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": text().encode("utf-16-be"),
    "semicolons": text(delimiter=";"),
    "sep line": "sep=|\n" + text(delimiter="|"),
    "crlf": text(lineterminator="\r\n"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "blank rows": "\n" + text([ROWS[0], [], ROWS[1], ["", "", ""], *ROWS[2:]]) + "\n\n",
    "title": "Captions, all of them\nExported today\n\n" + text(),
    "padded title": text([["Captions", "", ""], *ROWS], delimiter=";"),
    "header case and spaces": text([[" Key", "CAPTION ", "Score\xa0"], *ROWS[1:]]),
    "empty last column": text([[*row, ""] for row in ROWS]),
    "two files joined": text(ROWS[:2]) + text([ROWS[0], *ROWS[2:]]),
    "gzip": gzip.compress(text().encode()),
    "lines.jsonl": LINES,
    "windows.jsonl": ("\n" + LINES.replace('"key"', '"Key "').replace("\n", "\r\n\r\n")).encode("utf-16"),
    "array.json": json.dumps(list(map(json.loads, LINES.splitlines())), indent=2),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, form):
    assert load(tmp_path, SAVED[form], form if "." in form else "t.csv") == CLEAN


@pytest.mark.parametrize(
    ("data", "name", "words"),
    [
        (text().encode("cp1252"), "t.csv", "not utf-8 text near line 3.*cp1252"),
        ("key,caption\na,one\nb,two, three\nc,four\n", "t.csv", "line 3: the row has 3 cells"),
        ('key,caption\na,"one\nb,two\n', "t.csv", "line 2: its quotes"),
        ("key,a,A\n1,2,3\n", "t.csv", 'two columns "a"'),
        ("key,a\n,2\n", "t.csv", 'line 2: the column "key" is empty'),
        ("1,2\n3,4\n", "t.csv", "no header"),
        ("", "t.csv", "empty"),
        (b"PK\3\4", "t.csv", "spreadsheet"),
        (LINES[:-9], "t.jsonl", "line 3: this is not JSON"),
        (b"PAR1\x15\0 cut", "t.parquet", "damaged Parquet"),
    ],
)
def test_what_is_ambiguous_or_broken_gets_a_message_with_the_cause(tmp_path, data, name, words):
    with pytest.raises(smr.ShardmrError, match=rf"{name}.*{words}"):
        load(tmp_path, data, name)


def test_options_settle_what_cannot_be_worked_out(tmp_path):
    assert load(tmp_path, text().encode("cp1252"), encoding="cp1252") == CLEAN
    assert load(tmp_path, "Export,March\nid,text\n1,a\n", header_line=2, key="ID") == [{"__key__": "1", "text": "a"}]


def test_an_unquoted_tsv_keeps_its_quotes_and_rows_without_keys_are_numbered(tmp_path):
    assert load(tmp_path, 'a\tb\n"Hi" she said\t1\n', "t.tsv") == [
        {"__key__": "000000000", "a": '"Hi" she said', "b": "1"}
    ]


@given(
    st.lists(st.lists(st.text('ab,;\t"\n| é', min_size=1).filter(str.strip), min_size=2, max_size=2), max_size=6),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_is_read(tmp_path, cells, delimiter):
    rows = [["key", "x", "y"], *([f"k{n}", *row] for n, row in enumerate(cells))]
    assert load(tmp_path, text(rows, delimiter=delimiter)) == [
        {"__key__": key, "x": x, "y": y} for key, x, y in rows[1:]
    ]


def test_parquet_keeps_its_types_and_they_can_be_written(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "Key": ["007"],
        "score": [0.5],
        "ok": [True],
        "tags": [["a"]],
        "gone": [None],
        "emb.npy": [[1.0, 2.0]],
        "cls": [3],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    dataset = smr.from_table(tmp_path / "t.parquet")
    assert plain(dataset) == [
        {"__key__": "007", "score": 0.5, "ok": True, "tags": ["a"], "emb.npy": [1.0, 2.0], "cls": 3}
    ]
    (stored,) = dataset.write(tmp_path / "out", **INLINE).dataset.decode()
    assert (stored["score"], stored["ok"], stored["tags"], stored["emb.npy"].tolist(), stored["cls"]) == (
        0.5,
        True,
        ["a"],
        [1, 2],
        3,
    )
