import pytest
from support import INLINE, captions, keys, make_shards, plain, write_tar

import shardmr as smr


def test_every_way_to_name_shards(tmp_path, monkeypatch):
    folder = make_shards(tmp_path / "in", [1, 1, 1])
    (folder / "in-000.parquet").write_text("a side file")
    (folder / "._in-000.tar").write_text("litter")
    monkeypatch.chdir(tmp_path)
    names = [f"in/in-00{n}.tar" for n in range(3)]
    patterns = ["in", "in/", "in/*.tar", "in/*", "**/in-00[0-2].tar", "in/in-{000..002}.tar", "in/in-00{0,{1..2}}.tar"]
    for source in [
        folder,
        names,
        iter(names),
        "::".join(names),
        f"file://{folder}",
        "pipe:cat in/in-00{0..2}.tar",
        *patterns,
    ]:
        assert plain(smr.read(source)) == captions(range(3)), source
    assert keys(smr.read("in/in-{002..000..2}.tar")) == ["s00002", "s00000"]


def test_a_path_or_an_existing_name_is_literal(tmp_path):
    path = write_tar(tmp_path / "a{1..2}[x]::b.tar", captions([1]))
    assert plain(smr.read(path)) == plain(smr.read(str(path))) == captions([1])


@pytest.mark.parametrize(
    ("name", "words"),
    [("in/in-{000..001}.tar", r"in-001\.tar.*not found"), ("in/*.tgz", "matches no file"), (".", "holds no shards")],
)
def test_a_source_that_is_not_all_there_fails_before_any_work(tmp_path, name, words):
    make_shards(tmp_path / "in", [1])
    with pytest.raises(smr.ShardmrError, match=words):
        smr.read(f"{tmp_path}/{name}").write(tmp_path / "out", **INLINE)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("pattern", ["{0..99999999999999999999999}.tar", "{0..9999}{0..9999}.tar", "{a,b}" * 40])
def test_a_pattern_of_too_many_names_is_refused(pattern):
    with pytest.raises(smr.ShardmrError, match="pattern_names"):
        smr.read(pattern)


def test_an_unfinished_job_is_refused_unless_asked_for(tmp_path):
    source = make_shards(tmp_path / "in", [1] * 6)
    seen = []

    def fail_third(sample):
        seen.append(sample["__key__"])
        assert len(seen) != 3
        return sample

    dataset = smr.read(source).map(fail_third)
    with pytest.raises(smr.ShardmrError):
        dataset.write(tmp_path / "out", version=1, **INLINE)
    done = sorted((tmp_path / "out").glob("*.tar"))
    for name in (tmp_path / "out", f"{tmp_path}/out/*.tar", f"{tmp_path}/out/in-{{000..005}}.tar", done[0]):
        with pytest.raises(smr.ShardmrError, match=r"unfinished job \(failed\): 2 of its 6.*follow=True"):
            smr.read(name).count()
    assert keys(smr.read(tmp_path / "out", partial=True)) == sorted(seen[:2])
    assert keys(smr.read(write_tar(tmp_path / "out" / "other.tar", captions([9])))) == ["s00009"]
    assert dataset.write(tmp_path / "out", version=1, **INLINE).shards_run == 4
    assert smr.read(tmp_path / "out").count() == 7


def test_a_shard_lost_from_a_finished_job_is_noticed(tmp_path):
    smr.read(make_shards(tmp_path / "in", [2, 2])).write(tmp_path / "out", **INLINE)
    (tmp_path / "out" / "in-001.tar").unlink()
    with pytest.raises(smr.ShardmrError, match=r"in-001\.tar is missing"):
        smr.read(tmp_path / "out").count()
    assert smr.read(tmp_path / "out", partial=True).count() == 2


def test_a_record_is_not_trusted_once_its_shard_has_changed(tmp_path):
    smr.read(make_shards(tmp_path / "in", [2])).write(tmp_path / "out", **INLINE)
    write_tar(tmp_path / "out" / "in-000.tar", captions(range(3)))  # padded to the same size
    assert smr.read(tmp_path / "out").count() == 3


def test_a_glob_over_folders_notices_a_job_without_shards(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [1]))
    dataset.write(tmp_path / "all" / "a", **INLINE)
    with pytest.raises(smr.ShardmrError):
        dataset.map(lambda sample: 1 / 0).write(tmp_path / "all" / "b", **INLINE)
    with pytest.raises(smr.ShardmrError, match="all/b holds an unfinished job"):
        smr.read(f"{tmp_path}/all/*/*.tar").count()


def test_a_failed_job_that_was_finished_in_pieces_reads(tmp_path):
    source = make_shards(tmp_path / "in", [1, 1])
    with pytest.raises(smr.ShardmrError):
        smr.read(source).map(lambda s: s if s["cls"] == b"0" else 1 / 0).write(tmp_path / "out", version=1, **INLINE)
    for shard in source.iterdir():
        smr.read(shard).write(tmp_path / "out", version=1, **INLINE)
    assert smr.read(tmp_path / "out").count() == 2
