"""A side table gives each sample its own row, or it is refused."""

import shutil

import pandas as pd
import pytest
from support import INLINE

import shardmr as smr


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(numbers, has_keys=False):
    table = pd.DataFrame({"key": [f"k{n}" for n in numbers], "txt": [f"picture {n}" for n in numbers], "n": numbers})
    table.drop(columns=[] if has_keys else "key").to_csv("rows.csv", index=False)
    smr.from_table("rows.csv").write("raw/", **INLINE)


def describe(source="raw/"):
    about = smr.read(source).decode().map(lambda sample: {"about": sample["txt"]})
    about.write_table("table/", **INLINE)
    about.write("shards/", **INLINE)


USES = {
    "with_columns": lambda source: smr.read(source).with_columns("table/"),
    "join": lambda source: smr.read(source).join("table/").write("joined/", **INLINE).dataset,
    "join of shards": lambda source: smr.read(source).join("shards/").write("joined/", **INLINE).dataset,
    "join in place": lambda source: smr.read(source).join("shards/").skip(0).subset([], exclude=True),
}


def is_right(dataset):
    pairs = list(dataset.decode().to_tuple("txt about"))
    return pairs and all(ours == theirs for ours, theirs in pairs)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", ["raw/", "copied/"])
def test_row_numbers_of_earlier_shards_are_refused(use, source):
    def make(numbers):
        pack(numbers)
        smr.read("raw/").write("copied/", **INLINE)

    make(range(9))
    describe()
    assert is_right(USES[use](source))
    make([*range(1, 9), 0])
    with pytest.raises(smr.ShardmrError, match=r"another version of .*raw/shard-000000\.tar.*row numbers"):
        is_right(USES[use](source))
    describe()
    assert is_right(USES[use](source))


def test_a_table_of_newer_shards_is_refused_for_a_copy_of_the_older():
    pack(range(9))
    shutil.copytree("raw", "older")
    pack([*range(1, 9), 0])
    describe()
    with pytest.raises(smr.ShardmrError, match="row numbers"):
        is_right(USES["with_columns"]("older/"))


def test_a_stored_csvs_numbers_are_numbers_in_where():
    pd.DataFrame({"w": [10, 9, 100], "h": [9, 10, 20], "zip": ["1", "2", "3"]}).to_csv("sizes.csv", index=False)
    stored = smr.from_table("sizes.csv").write("sizes/", **INLINE).dataset
    for condition, widths in (
        (lambda columns: columns["w"] > 9, ["10", "100"]),
        (lambda columns: columns["w"] < columns["h"], ["9"]),
        (lambda columns: columns["w"] * columns["h"] == 90, ["10", "9"]),
        (lambda columns: columns["h"] == 20, ["100"]),
        (lambda columns: columns["zip"] == "2", ["9"]),
    ):
        assert [sample["w"] for sample in stored.where(condition)] == widths


def test_real_keys_and_copies_need_no_proof(tmp_path, monkeypatch):
    pack(range(9), has_keys=True)
    describe()
    pack(range(1, 9), has_keys=True)
    assert is_right(USES["with_columns"]("raw/"))
    pack(range(9))
    describe()
    for name in ("raw", "table"):
        shutil.copytree(name, tmp_path / "copy" / name, copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path / "copy")
    assert is_right(USES["with_columns"]("raw/"))


def test_a_table_without_keys_fits_only_the_shards_that_were_made_of_it():
    pack(range(4))
    assert smr.read("raw/").with_columns("rows.csv").where(lambda columns: columns["n"] > 1).count() == 2
    scores = pd.DataFrame({"score": range(4)})
    scores.to_csv("scores.csv", index=False)
    with pytest.raises(smr.ShardmrError, match=r"scores\.csv has no column of keys"):
        smr.read("raw/").with_columns("scores.csv").to_table()
    for table in ("scores.csv", scores):
        with pytest.raises(smr.ShardmrError, match="no column of keys"):
            smr.read("raw/").join(table).write("joined/", **INLINE)


@pytest.mark.parametrize(
    "use",
    [
        list,
        lambda dataset: dataset.get("k3"),
        lambda dataset: list(dataset.loader(2, workers=0, format="numpy")),
        lambda dataset: dataset.write("out/", **INLINE),
    ],
)
def test_a_column_that_differs_from_the_field_of_its_name_is_an_error(use):
    pack(range(4), has_keys=True)
    table = pd.read_csv("rows.csv")
    use(smr.read("raw/").with_columns(table).decode())
    table.loc[3, "txt"] = "a better caption"
    for dataset in (smr.read("raw/").with_columns(table), smr.read("raw/").with_columns(txt="n")):
        with pytest.raises(smr.ShardmrError, match='"txt" is both a field and a column'):
            use(dataset.decode().map(dict))
