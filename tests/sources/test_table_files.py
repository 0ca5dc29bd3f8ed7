"""Folders of tables as jobs leave them, and the files that rows name."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pytest
from media_files import sound
from media_matrix import by_libsndfile, plain_sound
from support import INLINE

import shardmr as smr
from shardmr.formats.compression import _zstd


def manifest(folder, rows, name="manifest.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def test_every_file_of_a_folder_is_read_or_named(tmp_path, caplog):
    long_window = _zstd().ZstdCompressor(options={_zstd().CompressionParameter.window_log: 31})
    packers = {
        "gz": gzip.compress, "GZIP": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zst": _zstd().compress,
        "zstd": lambda data: long_window.compress(data) + long_window.flush(),
    }  # fmt: skip
    for ending, pack in packers.items():
        (tmp_path / f"part.jsonl.{ending}").write_bytes(pack(b'{"text": "%s"}\n' % ending.encode()))
    for name, data in {"e0.jsonl": b"", "e1.jsonl": b"\n", "e2.jsonl.gz": gzip.compress(b""), "_SUCCESS": b""}.items():
        (tmp_path / name).write_bytes(data)
    for name in ("info.json", "part.jsonl.lz4", "part-00007", "more/a.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    for dataset in (smr.from_table(tmp_path), smr.from_table(tmp_path, columns=["text"], samples_per_shard=1)):
        assert sorted(row["text"] for row in dataset) == sorted(packers)
    assert caplog.text.count("leaving out more/, part-00007, part.jsonl.lz4, info.json.") == 1


@pytest.mark.parametrize("delimiter", ["|", "\t", "^"])
def test_a_quotation_over_several_rows_is_not_taken_for_one_cell(tmp_path, delimiter):
    def texts(content, **options):
        (tmp_path / "list.txt").write_text(content.replace("|", delimiter))
        return [row["text"] for row in smr.from_table(tmp_path / "list.txt", names=["key", "text"], **options)]

    quotation = 'a|"The tide was out,\nb|and we went home."\nc|The end.\n'
    with pytest.raises(smr.ShardmrError, match="quoting="):
        texts(quotation, delimiter=delimiter)
    assert len(texts(quotation, delimiter=delimiter, quoting=False)) == 3
    assert texts('a|"Yes," he said.\nb|"No\n', delimiter=delimiter) == ['"Yes," he said.', '"No']
    assert texts('a|"x|y"\nb|"two\nlines"\n', delimiter=delimiter) == [f"x{delimiter}y", "two\nlines"]


def test_a_list_of_paths_gives_a_field_for_each_and_a_rerun_sees_their_change(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jpg").write_text(name)
    rows = manifest(tmp_path, [{"images": ["b.jpg", "a.jpg"]}, {"images": []}])
    two, none = smr.from_table(rows, files={"jpg": "images"}).write(tmp_path / "out", **INLINE).dataset
    assert (two["images.0.jpg"], two["images.1.jpg"], two["images"], none["images"]) == (
        b"b",
        b"a",
        ["b.jpg", "a.jpg"],
        [],
    )
    assert next(iter(smr.from_table(rows, files={"photo.jpg": "images"})))["photo.1.jpg"] == b"a"
    (tmp_path / "a.jpg").write_text("new")
    again = smr.from_table(rows, files={"jpg": "images"}).write(tmp_path / "out", **INLINE).dataset
    assert next(iter(again))["images.1.jpg"] == b"new"


@pytest.mark.parametrize("slots", [False, True])
def test_lists_of_numbers_are_padded(tmp_path, slots):
    rows = smr.from_table(manifest(tmp_path, [{"ids": [1, 2, 3]}, {"ids": []}, {"ids": [4]}]))
    stored = rows.write(tmp_path / "out", **INLINE).dataset
    for dataset in (rows, stored, stored.decode()):
        dataset = dataset.to_tuple("ids") if slots else dataset
        (batch,) = dataset.loader(3, shuffle=False, workers=0, collate=smr.Pad({"ids": -1}))
        assert batch[0 if slots else "ids"].tolist() == [[1, 2, 3], [-1, -1, -1], [4, -1, -1]]


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_manifests_rows_get_their_own_stretch_and_only_that_is_stored(tmp_path, format):
    (tmp_path / "talk").write_bytes(data := by_libsndfile(format))
    stretches = [(0, 1.5), (2.29, 0.5), ("12", None), (None, 0.25), (13.5, 0.7), (1, 0)]
    rows = [{"audio_filepath": "talk", "offset": offset, "duration": duration} for offset, duration in stretches]
    files = smr.from_table(manifest(tmp_path, rows), files={"flac": "audio_filepath"}, samples_per_shard=4)
    whole = plain_sound(data)[0][:, 0]
    stored = files.write(tmp_path / "out", **INLINE).dataset
    for sample, (offset, duration) in zip(stored.map(smr.audio.Decode()), stretches, strict=True):
        expected = whole[round(float(offset or 0) * 16000) :][: round((duration or 99) * 16000)]
        assert np.allclose(sample["flac"], expected, 0, 2**-15)


def test_a_manifest_of_whole_files_keeps_their_bytes(tmp_path):
    (tmp_path / "a.wav").write_bytes(data := sound(np.zeros(12345), 8000))
    (tmp_path / "bad.wav").write_bytes(b"no sound")
    rows = [
        {"audio_filepath": "a.wav", "duration": 1.5}, {"audio_filepath": "a.wav", "offset": 0, "duration": 1.54},
        {"audio_filepath": "a.wav", "duration": 9}, {"audio_filepath": "bad.wav", "duration": 1},
    ]  # fmt: skip
    found = smr.from_table(manifest(tmp_path, rows), files={"flac": "audio_filepath"})
    assert [sample["flac"] for sample in found] == [data, data, data, b"no sound"]


@pytest.mark.parametrize("offset", [1500, -1, "1,5", 1.2])
def test_a_stretch_that_is_not_in_the_file_fails_its_row(tmp_path, offset):
    (tmp_path / "a.wav").write_bytes(data := sound(np.zeros(12000), 8000))
    rows = manifest(tmp_path, [{"key": "k", "path": "a.wav", "offset": offset, "duration": 1}])
    with pytest.raises(smr.ShardmrError, match=r"line 1.*offset.*segments=False"):
        list(smr.from_table(rows, files={"wav": "path"}, columns=["key"]))
    assert next(iter(smr.from_table(rows, files={"wav": "path"}, segments=False)))["wav"] == data
