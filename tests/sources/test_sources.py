import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from support import INLINE, keys, plain

import shardmr as smr
from shardmr.cli import main


def make_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return smr.from_files(folder, samples_per_shard=2)


def test_class_folders_are_numbered_in_sorted_order(tmp_path, caplog):
    names = ["dog/b.JPEG", "dog/more/c.png", "cat/a.jpg", "cat/a.json", "cat/.DS_Store", "cat/._a.jpg", "README.md"]
    assert plain(make_files(tmp_path, names)) == [
        {"__key__": "cat/a", "jpg": b"cat/a.jpg", "json": b"cat/a.json", "cls": b"0"},
        {"__key__": "dog/b", "jpg": b"dog/b.JPEG", "cls": b"1"},
        {"__key__": "dog/more/c", "png": b"dog/more/c.png", "cls": b"1"},
    ]
    assert "README.md" in caplog.text


def test_files_that_share_a_stem_make_one_sample(tmp_path):
    assert plain(make_files(tmp_path, ["a.jpg", "a-1.jpg", "a.txt.gz"])) == [
        {"__key__": "a-1", "jpg": b"a-1.jpg"},
        {"__key__": "a", "jpg": b"a.jpg", "txt.gz": b"a.txt.gz"},
    ]


def test_names_with_dots_get_unique_keys_and_keep_their_names(tmp_path):
    names = ["a.b.jpg", "a_b.jpg", "a_b.JPG", "a_b_2.jpg", "v1.2 final.jpg", "a.jpg"]
    samples = list(make_files(tmp_path / "in", names).write(tmp_path / "out", **INLINE).dataset)
    assert len(set(keys(samples))) == len(names)
    assert sorted(sample["name.txt"].decode() for sample in samples) == sorted(names)
    assert all(sample["jpg"] == sample["name.txt"] for sample in samples)


def test_packing_into_the_source_folder_does_not_pack_its_own_shards(tmp_path):
    dataset = make_files(tmp_path, ["a.txt", "b.txt", "c.txt"])
    dataset.write(tmp_path, **INLINE)
    again = dataset.write(tmp_path, **INLINE)
    assert (again.shards_reused, again.written) == (2, 3)


def test_a_folder_without_files_is_an_error(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(smr.ShardmrError, match=folder.name):
            list(smr.from_files(folder))


def test_a_torch_dataset_is_read_in_the_workers(tmp_path, client):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.arange(10.0).reshape(5, 2), torch.arange(5))
    report = smr.from_torch(dataset, samples_per_shard=3).write(tmp_path, client=client)
    assert [(s["npy"].tolist(), s["cls"]) for s in report.dataset.decode()] == [
        ([2 * n, 2 * n + 1], n) for n in range(5)
    ]


def test_torch_items_get_fields_by_type_or_by_name():
    item = (Image.new("RGB", (2, 2)), 1, np.zeros(2), np.ones(2), "text")
    assert list(next(iter(smr.from_torch([item])))) == ["__key__", "png", "cls", "npy", "3.npy", "txt"]
    assert list(next(iter(smr.from_torch([item[:2]], "jpg id")))) == ["__key__", "jpg", "id"]
    assert list(next(iter(smr.from_torch({"label": n} for n in range(2))))) == ["__key__", "label.cls"]


def test_an_empty_class_keeps_its_number_and_a_stray_image_costs_no_label(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    assert [sample["cls"] for sample in make_files(tmp_path, ["a/1.jpg", "c/1.jpg", "preview.png"])] == [b"0", b"2"]
    assert "preview.png" in caplog.text


def test_an_output_folder_inside_the_source_is_not_a_class(tmp_path):
    dataset = make_files(tmp_path, ["b/1.jpg", "c/1.jpg"])
    dataset.write(tmp_path / "a", **INLINE)
    assert dataset.write(tmp_path / "a", **INLINE).shards_reused == 1


def labels(dataset):
    return {sample["__key__"]: sample.get("cls") for sample in dataset}


def test_classes_below_splits_are_numbered_alike(tmp_path):
    dataset = make_files(tmp_path, ["train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg", "test/1.jpg"])
    assert labels(dataset) == {"test/1": None, "train/cat/1": b"0", "train/dog/1": b"1", "val/dog/1": b"1"}
    assert labels(smr.from_files(tmp_path / "val", classes=["cat", "dog"])) == {"dog/1": b"1"}
    assert labels(smr.from_files(tmp_path / "val", classes=False)) == {"dog/1": None}
    with pytest.raises(smr.ShardmrError, match=r"dog/1.*classes="):
        list(smr.from_files(tmp_path, classes=["cat"]))


def test_a_split_of_any_name_is_no_class_beside_one_with_the_same_classes(tmp_path):
    dataset = make_files(tmp_path, ["train/cat/1.jpg", "train/dog/1.jpg", "hard/dog/1.jpg"])
    assert labels(dataset) == {"hard/dog/1": b"1", "train/cat/1": b"0", "train/dog/1": b"1"}
    assert labels(make_files(tmp_path / "train/cat", ["bus/1.jpg", "train/1.jpg"]))["train/1"] == b"1"


@pytest.mark.parametrize(
    "folders",
    ["a/cat a/dog b/cat b/dog", "cat/train cat/val dog/train dog/val", "images/cat images/dog", "train val notes", "train/cat dog"],
)  # fmt: skip
def test_folders_that_could_be_classes_or_not_are_refused(tmp_path, folders):
    with pytest.raises(smr.ShardmrError, match="classes="):
        list(make_files(tmp_path, [f"{folder}/1.jpg" for folder in folders.split()]))
    assert set(labels(smr.from_files(tmp_path, classes=False)).values()) == {None}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.jpg a.Seg.png v1.2.jpg", {"a": "jpg name.txt seg.png", "v1_2": "jpg name.txt"}),
        ("a.png a.mask.png b.png b.mask.png", {"a": "mask.png png", "b": "mask.png png"}),
        ("a.l.jpg a.r.jpg b.l.jpg b.r.jpg", {"a": "l.jpg r.jpg", "b": "l.jpg r.jpg"}),
        ("a.jpg a.jpg.json", {"a": "jpg jpg.json"}),
        (
            "cat.0.jpg cat.1.jpg dog.0.jpg dog.1.jpg",
            dict.fromkeys(["cat_0", "cat_1", "dog_0", "dog_1"], "jpg name.txt"),
        ),
        ("St.Paul.jpg St.Louis.jpg Rome.jpg", dict.fromkeys(["St_Paul", "St_Louis", "Rome"], "jpg name.txt")),
        ("a.jpg a.0.png b.jpg b.0.png", None),
        ("a.left.jpg a.right.jpg", None),
    ],
)
def test_a_dotted_name_is_a_field_where_the_other_files_say_so(tmp_path, names, expected):
    dataset = make_files(tmp_path, names.split())
    if expected is None:
        with pytest.raises(smr.ShardmrError, match="dotted_fields=True"):
            list(dataset)
        assert len(list(smr.from_files(tmp_path, dotted_fields=True))) * 2 == len(names.split())
    else:
        assert {sample.pop("__key__"): " ".join(sorted(sample)) for sample in plain(dataset)} == expected
    assert len(list(smr.from_files(tmp_path, dotted_fields=False))) == len(names.split())


def test_every_file_is_in_a_sample_or_counted_as_skipped(tmp_path):
    names = ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/.DS_Store", "dog/notes", "README.md"]
    report = make_files(tmp_path / "in", names).write(tmp_path / "out", **INLINE)
    assert (report.written, report.skipped) == (3, 3)
    with pytest.raises(smr.ShardmrError, match=r"Most files.*have no extension"):
        list(make_files(tmp_path / "bare", ["a", "b", "c", "d.txt"]))


def test_metadata_is_no_sample_and_gives_its_columns(tmp_path):
    dataset = make_files(folder := tmp_path / "in", ["a.b.jpg", "a_b.jpg"])
    (table := folder / "metadata.csv").write_text("file_name,txt\na_b.jpg,cat\n./a.b.jpg,dog\n")
    line = ["pack", str(folder), "-o", str(tmp_path / "packed"), "--client", "inline"]
    assert CliRunner().invoke(main, line).exit_code == 0
    dataset.select("jpg name.txt").join(table, other_key="file_name").write(tmp_path / "joined", **INLINE)
    for name in ("packed", "joined"):
        assert {s["jpg"]: s["txt"] for s in smr.read(tmp_path / name)} == {b"a.b.jpg": b"dog", b"a_b.jpg": b"cat"}
    for text, words in {
        "name,txt\na_b.jpg,cat\n": "metadata=False",
        "file_name,txt\nx/a_b.jpg,cat\n": "No row",
    }.items():
        table.write_text(text)
        with pytest.raises(smr.ShardmrError, match=words):
            list(dataset)
