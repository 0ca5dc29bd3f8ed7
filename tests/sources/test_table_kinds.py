"""Tables as people have them read whole, in one task or in many."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, encoded, keys, photo, plain, write_tar

import shardmr as smr
from shardmr.cli import main

JOB = {**INLINE, "pool": 0}
JPEG, PNG = encoded(photo(8, 8)), encoded(photo(8, 8), "PNG")


@pytest.fixture
def put(tmp_path):
    def put(name, content, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path, **options)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return put


def column(dataset, name):
    return [sample.get(name) for sample in dataset]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "captions", [["a", "Blue mug | Home", "b"], ["cat|dog", "red|blue"], ["a; b", "c; d"], ["caption", "a"]]
)
def test_one_column_is_not_split_by_what_its_text_holds(put, captions):
    assert column(smr.from_table(put("t.csv", "\n".join(["caption", *captions]))), "caption") == captions


def test_the_index_that_pandas_writes_is_a_column(put):
    assert [list(row.values())[1:] for row in plain(smr.from_table(put("t.csv", ",label\na,dog\nb,cat\n")))] == [
        ["a", "dog"],
        ["b", "cat"],
    ]


@pytest.mark.parametrize("row", ["a dog\thttp://example.invalid/{}.jpg", "{}.jpg\tdog", "dog\t{}"])
def test_a_first_row_of_data_is_no_header(put, row):
    path = put("t.tsv", "".join(row.format(n) + "\n" for n in range(3)))
    with pytest.raises(smr.ShardmrError, match=r"line 1 holds data.*names="):
        list(smr.from_table(path))
    assert column(smr.from_table(path, names=["a", "B"]), "b") == [row.format(n).split("\t")[1] for n in range(3)]


def test_headings_of_groups_and_spaces_after_commas_are_passed_over(put):
    for text in ("Details,,Values\nname,txt,n\na,b,1\n", 'name, txt, n\na,"b", 1\n'):
        assert plain(smr.from_table(put("t.csv", text))) == [
            {"__key__": "000000000", "name": "a", "txt": "b", "n": "1"}
        ]


def test_quotes_far_down_a_tsv_merge_no_rows(put):
    captions = [*["a"] * 600, '"Sunset', "b", 'a pizza, 12"']
    path = put("t.tsv", "n\ttxt\n" + "".join(f"1\t{text}\n" for text in captions))
    with pytest.raises(smr.ShardmrError, match=r"line 602.*quoting=False"):
        list(smr.from_table(path))
    assert column(smr.from_table(path, quoting=False), "txt") == captions
    put("t.tsv", path.read_text() + '1\t"Hi" she said\n')
    for source in (path, f"pipe:cat {path}"):
        assert column(smr.from_table(source), "txt") == [*captions, '"Hi" she said']


@pytest.mark.parametrize(
    "rows", ["(untitled),unknown a,1 b,2", ",px a,1 b,2", "a,1 b,2 total,7", "a,1 Total,1 b,2", "a,1 Sum,"]
)
def test_no_row_is_dropped_for_what_it_says(put, rows):
    dataset = smr.from_table(put("t.csv", "\n".join(["name,width", *rows.split()])))
    assert [f"{row['name']},{row['width']}" for row in dataset] == rows.split()


@pytest.mark.parametrize("label", ["Total", "Grand total:", ""])
def test_a_last_row_that_adds_up_the_others_is_an_error_with_a_way_out(put, label):
    path = put("t.csv", f"name,width\na,1\nb,2.5\n{label},3.5\n")
    with pytest.raises(smr.ShardmrError, match=r"t.csv, line 4: this last row adds up.*names=.*header_line=1"):
        list(smr.from_table(path))
    assert column(smr.from_table(path, names="name width", header_line=1), "name") == ["a", "b", label]


@pytest.mark.parametrize("size", [None, 1, 2, 3])
def test_a_repeated_header_is_counted(put, tmp_path, size):
    report = smr.from_table(put("t.csv", "a,b\n1,x\n2,x\n" * 3), samples_per_shard=size).write(tmp_path / "o", **JOB)
    assert (report.written, report.skipped) == (6, 2)


def test_a_first_line_that_could_be_a_sample_is_refused(put):
    with pytest.raises(smr.ShardmrError, match=r"line 1 could be the header or a sample.*header_line=1"):
        list(smr.from_table(put("t.csv", "a cat on a mat,en\nein Hund,de\n")))
    assert column(smr.from_table(put("t.csv", "word,count\nword,5\nthe,9\n")), "count") == ["5", "9"]


def test_a_named_column_must_be_in_some_row_of_a_split_table(put):
    path = put("t.jsonl", lines([{"a": 1}, {"a": 2}, {"a": 3, "rare": 1}]))
    assert column(smr.from_table(path, columns="a rare", samples_per_shard=1), "rare") == [None, None, 1]
    with pytest.raises(smr.ShardmrError, match='no column "typo"'):
        list(smr.from_table(path, columns="a typo", samples_per_shard=1))


@pytest.mark.parametrize(
    "name", ["../private.txt", "{}/private.txt", "link.txt", "inner/../../private.txt", "../data2/a.txt"]
)
def test_a_table_names_no_file_outside_its_folder_unless_root_allows_it(put, tmp_path, name, monkeypatch):
    put("private.txt", "private"), put("data2/a.txt", "private"), put("data/inner/a.txt", "a")
    (tmp_path / "data/link.txt").symlink_to("../private.txt")
    cells = ["inner/a.txt", name.format(tmp_path)]
    path = put("data/t.csv", "\n".join(["@txt", *cells]))
    monkeypatch.chdir(path.parent)
    for table in (path, f"pipe:cat {path}", {"@txt": cells}):
        with pytest.raises(smr.ShardmrError, match=r"(line 3|row 2).*lies outside.*root="):
            list(smr.from_table(table, files={"txt": "@txt"}))
        assert column(smr.from_table(table, files={"txt": "@txt"}, root=tmp_path), "txt") == [b"a", b"private"]
    line = ["create", "t.csv", "--header-line", "1", "-o", "a.tar"]
    assert "--root" in CliRunner().invoke(main, line).output and not os.path.exists("a.tar")
    assert CliRunner().invoke(main, [*line, "--root", ".."]).exit_code == 0


@pytest.mark.parametrize("name", ["../private.txt", "/private.txt", "{}/data/%2e%2e/private.txt"])
def test_a_remote_table_names_no_file_outside_its_folder(put, web, name):
    put("private.txt", "private"), put("data/t.csv", f"key,path\na,{name.format(web.url)}\n")
    with pytest.raises(smr.ShardmrError, match="lies outside"):
        list(smr.from_table(f"{web.url}/data/t.csv", files={"txt": "path"}))
    assert not any("private" in path for path, _ in web.requests)
    assert column(smr.from_table(f"{web.url}/data/t.csv", files={"txt": "path"}, root=web.url), "txt") == [b"private"]


BAD = {
    "t.jsonl": b'{"a": "0"}\n\n{"a": "cut\n{"a": "2"}\n[3]\n{"a": "\xe9"}\n{"a": "5"}',
    "t.csv": b'a,b\n0,x\n"cut,x\n2,x\n3,x,y\n\xe9,x\n5,"x"',
}


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_row_is_a_failed_sample_with_its_line(put, tmp_path, name, size):
    report = smr.from_table(put(name, BAD[name]), samples_per_shard=size).write(tmp_path / "o", max_failures=3, **JOB)
    assert (report.read, keys(report.dataset)) == (6, ["000000000", "000000002", "000000005"])
    failed = list(smr.read(tmp_path / "o/.shardmr/failed"))
    for sample, line in zip(failed, (3, 5, 6), strict=True):
        assert f"line {line}:" in json.loads(sample["error.json"])["error"]
        assert sample["line.txt"].strip() == BAD[name].split(b"\n")[line - 1]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz", "wide.csv", "t.jsonl", "t.json", "t.parquet"])
def test_a_split_file_gives_the_same_samples(put, tmp_path, web, name):
    texts = [f'é "{n}"\n' for n in range(23)]
    writer = csv.writer(buffer := io.StringIO(), delimiter="\t" if "tsv" in name else ",")
    writer.writerows([["txt", "n"], *([text, "x"] for text in texts)])
    content = {
        "t.csv": buffer.getvalue().encode("utf-8-sig"),
        "t.tsv.gz": gzip.compress(buffer.getvalue().encode()),
        "wide.csv": buffer.getvalue().encode("utf-16"),
        "t.jsonl": lines({"txt": text} for text in texts),
        "t.json": json.dumps([{"txt": text} for text in texts]),
        "t.parquet": {"txt": texts},
    }
    whole = plain(smr.from_table(path := put(name, content[name], row_group_size=4)))
    assert column(whole, "txt") == texts == column(smr.from_table(f"{web.url}/{name}", samples_per_shard=5), "txt")
    report = smr.from_table(path, samples_per_shard=5).write(tmp_path / "out", **JOB)
    assert (report.shards_run, plain(report.dataset.decode())) == (5, whole)


def test_remote_parquet_is_fetched_by_row_group_and_column(put, web):
    put("t.parquet", {"n": range(40), "blob": [os.urandom(100_000) for _ in range(40)]}, row_group_size=4)
    assert column(smr.from_table(f"{web.url}/t.parquet", columns="n"), "n") == list(range(40)) and web.sent < 400_000
    assert len(list(smr.from_table(f"{web.url}/t.parquet", samples_per_shard=8))) == 40 and web.sent < 6e6


def test_nested_folders_and_partitions(put, tmp_path):
    for folder in ("web/a", "web/b/c"):
        put(f"{folder}/0.jsonl.gz", gzip.compress(lines([{"Text": folder, "id": "007", "more": 1}]).encode()))
    with pytest.raises(smr.ShardmrError, match="recursive=True"):
        list(smr.from_table(tmp_path / "web"))
    assert plain(smr.from_table(tmp_path / "web", recursive=True, columns=["text", "ID"]))[1] == {
        "__key__": "00001_000000000", "text": "web/b/c", "id": "007"
    }  # fmt: skip
    for folder in ("lang=en/year=9", "lang=pt%20BR/year=10"):
        put(f"run=1/{folder}/0.parquet", {"a": [1]})
    for source in (tmp_path / "run=1", f"{tmp_path}/run=1/*/*/*.parquet"):
        assert [list(row.values())[1:] for row in plain(smr.from_table(source))] == [[1, "en", 9], [1, "pt BR", 10]]


def test_embedded_files_are_written_once_under_a_name_that_decodes(put, tmp_path):
    image, mask = {"bytes": JPEG, "path": None}, {"bytes": PNG, "path": "m.png"}
    path = put("t.parquet", {"image": [image], "masks": [[mask, mask]]})
    table = smr.from_table(path)
    assert column(table, "image") == [image]
    (stored,) = table.write(tmp_path / "a", **JOB).dataset
    assert (stored["image.jpg"], stored["masks.1.png"], stored["image"]) == (JPEG, PNG, {"path": None})
    assert column(table.map(smr.image.Resize(4, field="image.jpg")), "image.jpg")[0].shape == (4, 4, 3)
    assert column(table.select("image").write(tmp_path / "b", **JOB).dataset, "image") == [image]
    assert column(table.select("image image.jpg").map(smr.image.Resize(4)), "image.jpg")[0].shape == (4, 4, 3)
    assert column(smr.from_table(path, files={"jpg": "image"}), "jpg") == [JPEG]


def test_small_columns_go_into_one_field(put, tmp_path):
    path = put(
        "t.parquet", {"URL": ["u"], "TEXT": ["a"], "WIDTH": [None], "day": [datetime.date(2020, 1, 2)], "b": [b"x"]}
    )
    assert plain(smr.from_table(path, into="json").write(tmp_path / "out", **JOB).dataset.decode()) == [
        {"__key__": "000000000", "text": "a", "b": b"x", "json": {"url": "u", "width": None, "day": "2020-01-02"}}
    ]


def test_a_manifest_names_only_files(put, tmp_path, web):
    put("set/clips/a b.flac", b"sound")
    put("set/m.jsonl", lines({"path": name} for name in ["clips/a b.flac", "gone.flac", "-", "pipe:echo x"]))
    for at, root in enumerate((tmp_path, web.url)):
        table = smr.from_table(f"{root}/set/m.jsonl", files={"flac": "path"})
        report = table.write(tmp_path / f"out{at}", max_failures=3, **JOB)
        assert (column(report.dataset, "flac"), report.failed) == ([b"sound"], 3)


MOMENT = "1970-01-01T00:00:01.000000001"
ARROW = [
    (pa.array([10**9 + 1], pa.timestamp("ns")), MOMENT),
    (pa.array([[10**9 + 1, None]], pa.large_list(pa.timestamp("ns", "UTC"))), [f"{MOMENT}+00:00", None]),
    (pa.array([{"t": 1}], pa.struct({"t": pa.time64("ns")})), {"t": "00:00:00.000000001"}),
    (pa.array([[("a", 1500)]], pa.map_(pa.string(), pa.duration("ms"))), [("a", 1.5)]),
    (pa.array([1], pa.duration("ns")), 1e-9),
    (pa.array([decimal.Decimal("1.50")]), decimal.Decimal("1.5")),
    (pa.array(["a"]).dictionary_encode(), "a"),
    (pa.array([{"a": [b"\xff"]}]), {"a": [b"\xff"]}),
    (pa.array([0.5]).cast(pa.float16()), 0.5),
    (pa.array([bytes(16)], pa.uuid()), "00000000-0000-0000-0000-000000000000"),
]


@pytest.mark.parametrize(("array", "value"), ARROW, ids=[str(array.type) for array, _ in ARROW])
def test_every_arrow_type_reads_and_is_stored_as_its_value(put, tmp_path, array, value):
    path = put("t.parquet", {"a": pa.concat_arrays([array, array.take(pa.nulls(1, pa.int8())), array]), "b": [0] * 3})
    stored = smr.from_table(path).write(tmp_path / "out", **JOB).dataset
    assert column(stored, "a") == [value, None, value]


def test_no_argument_is_ignored_in_silence(put, tmp_path):
    path = put("t.parquet", {"a": [1]})
    for options in (
        {"delimiter": ";"},
        {"root": "/"},
        {"names": "a"},
        {"quoting": False},
        {"columns": "b"},
        {"into": "txt"},
        {"files": {"jpg": "b"}},
    ):
        with pytest.raises(smr.ShardmrError, match=f"{next(iter(options))}="):
            list(smr.from_table(path, **options))
    for name in ("x-%06d.parquet", "x.csv", "x-{0..0}.jsonl.gz"):
        with pytest.raises(smr.ShardmrError, match="named as a table"):
            smr.from_table(path).write(tmp_path / name, **JOB)


TEXT = st.text("an\\'\"=,;|\t\n\r é\x01", max_size=6)


@given(st.lists(TEXT, min_size=1, max_size=5), st.sampled_from(["t.tsv", "t.csv"]))
def test_what_tsv_prints_reads_back(tmp_path, texts, name):
    write_tar(tmp_path / "a.tar", [{"__key__": f"k{n}", "txt": text.encode()} for n, text in enumerate(texts)])
    line = ["tsv", str(tmp_path / "a.tar"), "-o", str(tmp_path / name), *["--csv"] * (name == "t.csv")]
    assert CliRunner().invoke(main, line).exit_code == 0
    assert column(smr.from_table(tmp_path / name), "txt") == texts


@given(st.integers(1, 3), st.data(), st.sampled_from(["t.csv", "t.tsv"]), st.sampled_from([None, 2]))
def test_what_the_csv_module_writes_reads_back_or_is_refused_with_its_cause(tmp_path_factory, width, data, name, size):
    names = ["left", "middle", "right"][:width]
    rows = data.draw(st.lists(st.lists(TEXT.filter(str.strip), min_size=width, max_size=width), max_size=5))
    with open(path := tmp_path_factory.mktemp("csv") / name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, "excel-tab" if name == "t.tsv" else "excel").writerows([names, *rows])
    try:
        assert [[row[name] for name in names] for row in smr.from_table(path, samples_per_shard=size)] == rows
    except smr.ShardmrError as error:
        assert name == "t.tsv" and "quoting=True" in str(error)


LEAVES = [st.text(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.booleans()]
SHAPES = [lambda leaf: leaf, st.lists, lambda leaf: st.fixed_dictionaries({"x": leaf})]


@given(st.sampled_from([*LEAVES, st.binary()]), st.sampled_from(SHAPES), st.data(), st.sampled_from(["a", "id"]))
def test_what_json_and_pyarrow_write_reads_back_also_from_a_shard(put, tmp_path, leaf, shape, data, name):
    values = data.draw(st.lists(shape(leaf), min_size=1, max_size=3))
    paths = [put("t.parquet", {name: values})]
    paths += [put("t.jsonl", lines({name: value} for value in values))] if leaf in LEAVES else []
    for path in paths:
        assert column(smr.from_table(path), name) == values
        with smr.TarWriter(stream := io.BytesIO()) as writer:
            for sample in smr.from_table(path):
                writer.write(sample)
        assert column(smr.read(put("a.tar", stream.getvalue())), name) == values
