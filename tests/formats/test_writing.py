import io
import subprocess
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import captions, keys, members_of, photo, plain, read_tars, run_script

import shardmr as smr


def write(path, samples, **options):
    with smr.TarWriter(path, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return path


key_lists = st.lists(st.text("abXY09-_é日 ", min_size=1, max_size=130), unique=True, max_size=6)
fields = st.dictionaries(st.sampled_from(["txt", "a.b.c", "bin"]), st.binary(max_size=1200), min_size=1)


@given(key_lists, st.data(), st.sampled_from([".tar", ".tgz", ".tar.bz2", ".tar.xz"]))
def test_tarfile_and_gnu_tar_read_what_is_written(tmp_path_factory, names, data, suffix):
    folder = tmp_path_factory.mktemp("written")
    samples = [{"__key__": f"d/k{name}", **data.draw(fields)} for name in names]
    samples = [sample for sample in samples if len(sample["__key__"].encode()) < 240]
    path = write(folder / f"a{suffix}", samples)
    assert read_tars(path) == plain(smr.read(path)) == samples
    run = subprocess.run(["tar", "-xf", path, "-C", folder], capture_output=True, check=True)
    assert b"lone" not in run.stderr
    assert all((folder / name).read_bytes() == content for name, content in members_of(samples))


def test_webdataset_and_shardmr_read_each_other(tmp_path):
    import webdataset as wds

    array = np.arange(12, dtype="f4").reshape(3, 4)
    sample = {"__key__": "a/b", "txt": "é", "cls": 3, "json": {"a": [1]}, "npy": array, "ten": [array], "png": photo()}
    sample |= {"mp": {"x": 1}, "npz": {"x": array}, "txt.gz": "zipped"}
    with wds.TarWriter(str(tmp_path / "theirs.tar")) as writer:
        writer.write(dict(sample))
    write(tmp_path / "ours.tar", [sample])
    readers = smr.read(tmp_path / "theirs.tar"), wds.WebDataset(str(tmp_path / "ours.tar"), shardshuffle=False)
    for reader in readers:
        (got,) = reader.decode("rgb8")
        np.testing.assert_equal({name: dict(got[name]) if name == "npz" else got[name] for name in sample}, sample)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.zst"])
def test_the_same_samples_give_the_same_bytes(tmp_path, suffix):
    samples = [{"__key__": "a", "npz": {"x": np.ones(3)}, "txt.gz": "x"}]
    first = write(tmp_path / f"a{suffix}", samples).read_bytes()
    assert first == write(tmp_path / f"b{suffix}", samples).read_bytes()
    assert first.startswith(b"a.npz") == (suffix == ".tar")
    assert suffix != ".tar.gz" or first[4:8] == bytes(4)


def test_headers_are_plain_ustar_unless_a_name_is_long(tmp_path):
    path = write(tmp_path / "a.tar", [{"__key__": "a", "txt": "x"}, {"__key__": "b" * 200, "txt": "x"}])
    with tarfile.open(path) as tar:
        found = [(member.mode, member.uid, member.mtime, list(member.pax_headers)) for member in tar]
    assert found == [(0o644, 0, 0, []), (0o644, 0, 0, ["path"])]


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"__key__": "a.b", "txt": "x"}, "dot"),
        ({"__key__": "/a", "txt": "x"}, "absolute"),
        ({"__key__": "a/../b", "txt": "x"}, r"\.\."),
        ({"__key__": "./a", "txt": "x"}, "rename"),
        ({"__key__": "__MACOSX/a", "txt": "x"}, "skip"),
        ({"__key__": "Thumbs", "db": b"x"}, "skip"),
        ({"__key__": "d/", "txt": "x"}, "skip"),
        ({"__key__": "s00001", "txt": "x"}, "in a row"),
        ({"__key__": "s00000", "json": 1}, "merge"),
        ({"__key__": "a", "txt": "x", "TXT": "y"}, "lower case"),
        ({"__key__": "a", "txt": None}, "None"),
        ({"__key__": "a", "x/../y": b""}, "cannot name"),
        ({"__key__": "a"}, "no fields"),
        ({"__key__": 7, "txt": "x"}, "__key__"),
        ({"txt": "x"}, "__key__"),
        ({"__key__": "a", "cls": 1.5}, "cls"),
        ({"__key__": "a", "label": {1, 2}}, "label.npy"),
        ({"__key__": "a", "png": np.full((4, 4, 3), 200.0)}, "outside 0 to 1"),
        (("a", 1), "dict"),
    ],
)
def test_what_would_not_read_back_is_refused_and_the_shard_stays_sound(tmp_path, sample, words):
    with smr.TarWriter(tmp_path / "a.tar") as writer:
        for good in captions(range(2)):
            writer.write(good)
        with pytest.raises(smr.ShardmrError, match=rf"a\.tar.*{words}"):
            writer.write(sample)
    assert read_tars(tmp_path / "a.tar") == captions(range(2))


def test_a_failed_writer_leaves_the_old_file_and_nothing_else(tmp_path):
    path = write(tmp_path / "a.tar", captions([1]))
    with pytest.raises(RuntimeError), smr.TarWriter(path) as writer:
        writer.write(captions([2])[0])
        raise RuntimeError
    assert (list(tmp_path.iterdir()), read_tars(path)) == ([path], captions([1]))


def test_a_forgotten_writer_keeps_its_samples_under_another_name(tmp_path, bucket):
    path = write(tmp_path / "a.tar", captions([1]))
    for url in (path, f"{bucket.url}/out/a.tar"):
        with pytest.warns(UserWarning, match=r"never closed.*a.tar.unclosed"):
            smr.TarWriter(url, storage_options=bucket.options).write(captions([3])[0])
    assert (read_tars(tmp_path), read_tars(tmp_path / "a.tar.unclosed")) == (captions([1]), captions([3]))
    assert bucket.shard_bytes("out") == {"a.tar.unclosed": (tmp_path / "a.tar.unclosed").read_bytes()}
    script = "writer = smr.ShardWriter('b-%d.tar', 2)\nfor n in range(3): writer.write({'__key__': str(n), 'cls': n})"
    assert "b-1.tar.unclosed" in run_script(tmp_path, script)[1]
    assert len(read_tars(tmp_path / "b-0.tar", tmp_path / "b-1.tar.unclosed")) == 3


@pytest.mark.parametrize("out", ["%05d.bin", "{0..1}.npy", "{shard:03d}.tfrecord", ["a.zip"]])
def test_a_tar_gets_no_name_of_another_format(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    for write_to in (smr.from_items(captions([1])).write, smr.from_items(captions([1])).write_table):
        with pytest.raises(smr.ShardmrError, match="under another name"):
            write_to(out, client="inline")
    assert not list(tmp_path.iterdir())


def test_a_failed_stream_does_not_read_as_complete_even_to_tarfile():
    stream = io.BytesIO()
    with pytest.raises(RuntimeError), smr.TarWriter(stream) as writer:
        writer.write(captions([1])[0])
        raise RuntimeError
    with pytest.raises(tarfile.ReadError), tarfile.open(fileobj=io.BytesIO(stream.getvalue())) as tar:
        tar.getmembers()


@pytest.mark.parametrize("pattern", ["x-%03d.tar", "x-{shard:03d}.tar"])
def test_shard_writer_cuts_by_count(tmp_path, pattern):
    posted = []
    with smr.ShardWriter(tmp_path / pattern, maxcount=4, post=posted.append, start_shard=7) as writer:
        for sample in captions(range(8)):
            writer.write(sample)
    assert posted == writer.shards == [str(tmp_path / "x-007.tar"), str(tmp_path / "x-008.tar")]
    assert read_tars(tmp_path) == captions(range(8))


def test_shard_writer_counts_bytes_on_disk(tmp_path):
    with smr.ShardWriter(tmp_path / "%d.tar", maxsize=25_000) as writer:
        for sample in captions(range(30)):
            writer.write(sample)
    assert {path.stat().st_size for path in tmp_path.iterdir()} == {10_240, 20_480}
    assert keys(read_tars(tmp_path)) == keys(captions(range(30)))
