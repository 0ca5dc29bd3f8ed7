"""After a rerun, a folder holds what a fresh run would make from today's input, or the rerun stops."""

import os
import shutil
import time

import pandas as pd
import pytest
from servers import UrlServer, serving
from support import INLINE, captions, make_shards, read_tars, shard_bytes, tar_bytes, upper, write_tar

import shardmr as smr

SHAPES = {
    "plain": lambda dataset: dataset.map(upper),
    "exchange": lambda dataset: dataset.shuffle_all(seed=1),
    "two exchanges": lambda dataset: dataset.sort("txt").reshard(samples=2),
    "one stream": lambda dataset: dataset.skip(1),
    "other side of a join": lambda dataset: smr.from_items([{"__key__": "k1", "cls": 1}]).join(dataset),
    "near duplicates": lambda dataset: dataset.distinct_near("txt"),
}


def lines_of(path):
    for number, line in enumerate(path.read_text().split()):
        yield {"__key__": f"k{number}", "txt": line}


def store(kind, folder, words):
    """Changes nothing but what the input leads to."""
    if kind == "generator":
        (folder / "lines.txt").write_text("\n".join(words))
        return smr.from_generator(lines_of, [folder / "lines.txt"])
    if kind == "pipe":
        write_tar(folder / "in.tar", [{"__key__": f"k{n}", "txt": word.encode()} for n, word in enumerate(words)])
        return smr.read(f"pipe:cat {folder}/in.tar")
    for number, word in enumerate(words):
        if not (file := folder / f"{number}.txt").exists() or file.read_text() != word:
            file.write_text(word)
            os.utime(file, ns=(now := time.time_ns(), now))
    table = pd.DataFrame({"key": [f"k{n}" for n in range(3)], "path": [f"{n}.txt" for n in range(3)]})
    if not (folder / "files.csv").exists():
        table.to_csv(folder / "files.csv", index=False)
    return smr.from_table(table if kind == "frame" else folder / "files.csv", files={"txt": "path"})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["generator", "pipe", "table", "frame"])
def test_a_change_behind_the_input_is_noticed(kind, shape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(words, out="out/", **options):
        return SHAPES[shape](store(kind, tmp_path, words)).write(out, **INLINE, **options)

    if (kind, shape) == ("pipe", "near duplicates"):
        shape = "plain"
    run(["one", "two", "six"])
    assert run(["one", "two", "six"]).shards_run == 0
    assert run(["one", "ten", "six"], existing="keep").shards_run == 0
    assert run(["one", "ten", "six"]).shards_run
    run(["one", "ten", "six"], "fresh/")
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "fresh")
    assert run(["one", "ten", "six"]).shards_run == 0


@pytest.mark.parametrize("name", ["in.tar", "in.csv"])
def test_a_change_on_a_server_that_tells_no_version_is_noticed(name, tmp_path):
    with serving(UrlServer({})) as server:
        for word, runs in (("old", 1), ("old", 0), ("new", 1)):
            server.replies |= {"/in.tar": tar_bytes([("k.txt", word.encode())]), "/in.csv": f"txt,n\n{word},1".encode()}
            dataset = (smr.read if name == "in.tar" else smr.from_table)(f"{server.url}/{name}")
            assert dataset.write(tmp_path, **INLINE).shards_run == runs
            assert read_tars(tmp_path)[0]["txt"] == word.encode()


def test_only_the_shard_with_the_changed_file_is_made_again(tmp_path, client):
    store("table", tmp_path, ["a", "b", "c"])
    dataset = smr.from_table(tmp_path / "files.csv", files={"txt": "path"}, samples_per_shard=1)
    dataset.write(tmp_path / "out", client=client)
    store("table", tmp_path, ["a", "B", "c"])
    report = dataset.write(tmp_path / "out", client=client)
    assert (report.shards_run, [own["txt"] for own in read_tars(tmp_path / "out")]) == (1, [b"a", b"B", b"c"])


@pytest.mark.parametrize("shape", ["plain", "exchange"])
def test_a_generator_runs_once_for_a_job_and_not_at_all_with_a_version(shape, tmp_path):
    log = tmp_path / "calls"

    def samples():
        with log.open("a") as file:
            file.write("x")
        yield from captions(range(3))

    for _ in range(2):
        SHAPES[shape](smr.from_generator(samples)).write(tmp_path / "out", version=1, **INLINE)
        assert log.read_text() == "x"


@pytest.mark.parametrize("shape", ["plain", "exchange"])
def test_a_generator_that_is_used_up_or_broken_replaces_nothing(shape, tmp_path):
    dataset = SHAPES[shape](store("generator", tmp_path, ["a", "b"]))
    dataset.write(tmp_path / "out", **INLINE)
    before = shard_bytes(tmp_path / "out")
    (tmp_path / "lines.txt").write_text("")
    with pytest.raises(smr.ShardmrError, match="gives no samples now"):
        dataset.write(tmp_path / "out", **INLINE)
    (tmp_path / "lines.txt").unlink()
    with pytest.raises(smr.ShardmrError, match='existing="keep"'):
        dataset.write(tmp_path / "out", **INLINE)
    assert shard_bytes(tmp_path / "out") == before and smr.read(tmp_path / "out").count() == 2


@pytest.mark.parametrize("kind", ["generator", "table"])
def test_caches_and_columns_follow_too(kind, tmp_path):
    for words in (["a", "b", "c"], ["a", "bb", "c"]):
        dataset = store(kind, tmp_path, words)
        assert [own["txt"] for own in dataset.decode().cache(tmp_path / "cache")] == words
        assert dataset.with_columns(n=lambda own: len(own["txt"])).to_table()["n"].to_pylist() == [*map(len, words)]


def test_the_spill_of_an_unfinished_exchange_is_not_trusted(tmp_path):
    def fail_first(sample):
        assert (tmp_path / "go").exists()
        return sample

    with pytest.raises(smr.ShardmrError):
        store("generator", tmp_path, ["b", "a"]).sort("txt").map(fail_first).write(tmp_path / "out", **INLINE)
    (tmp_path / "go").touch()
    store("generator", tmp_path, ["d", "c"]).sort("txt").map(fail_first).write(tmp_path / "out", **INLINE)
    assert [own["txt"] for own in read_tars(tmp_path / "out")] == [b"c", b"d"]


@pytest.mark.parametrize("out", ["out/", "out/part-%03d.tar"])
@pytest.mark.parametrize("how", ["removed", "renamed"])
def test_the_output_of_an_input_that_is_gone_does_not_stay(how, out, tmp_path):
    source = make_shards(tmp_path / "in", [2, 2, 2])
    smr.read(source).write(f"{tmp_path}/{out}", **INLINE)
    (source / "in-002.tar").rename(source / "new.tar" if how == "renamed" else tmp_path / "away.tar")
    if how == "removed" or "%" not in out:
        with pytest.raises(smr.ShardmrError, match=r"in-002.tar, which is gone.*overwrite"):
            smr.read(source).write(f"{tmp_path}/{out}", **INLINE)
    smr.read(source).write(f"{tmp_path}/{out}", existing="overwrite", **INLINE)
    assert read_tars(tmp_path / "out") == read_tars(source) and smr.read(tmp_path / "out").count() == len(
        read_tars(source)
    )


def test_an_input_that_is_gone_from_a_bucket(tmp_path, bucket):
    bucket.upload(make_shards(tmp_path / "in", [2, 2]), "in")
    dataset = smr.read(f"{bucket.url}/in/", storage_options=bucket.options)
    dataset.write(f"{bucket.url}/out/", **INLINE)
    bucket.boto.delete_object(Bucket=bucket.name, Key="in/in-001.tar")
    with pytest.raises(smr.ShardmrError, match="which is gone"):
        dataset.write(f"{bucket.url}/out/", **INLINE)
    assert dataset.write(f"{bucket.url}/out/", existing="keep", **INLINE).shards_reused == 1
    assert sorted(bucket.shard_bytes("out")) == ["in-000.tar", "in-001.tar"]


def test_jobs_over_some_of_the_inputs_share_a_folder(tmp_path):
    source = make_shards(tmp_path / "in", [2, 2, 2])
    for names in ("in-00{0,1}.tar", "in-002.tar", "in-000.tar"):
        smr.read(f"{source}/{names}").write(tmp_path / "out", **INLINE)
    assert smr.read(tmp_path / "out").count() == 6


def labelled(label):
    return [{"__key__": f"k{n}", "cls": label} for n in range(4)]


def ones(dataset):
    return dataset.where(lambda columns: columns["c"] == 1).count()


def test_a_copy_is_trusted_for_its_content_and_not_for_its_size(tmp_path):
    for name, label in (("first", 0), ("other", 1)):
        smr.from_items(labelled(label)).write(tmp_path / name, columns={"c": "cls"}, **INLINE)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    job = smr.from_items(labelled(0))
    assert ones(smr.read(copy)) == 0 and job.write(copy, columns={"c": "cls"}, **INLINE).shards_run == 0
    shutil.copy(tmp_path / "other" / "shard-000000.tar", copy)
    assert ones(smr.read(copy).with_columns(c="cls")) == 4
    with pytest.raises(smr.ShardmrError, match='no column or field "c"'):
        ones(smr.read(copy))
    assert job.write(copy, columns={"c": "cls"}, **INLINE).shards_run == 1


def test_a_remote_copy_that_changes_loses_its_columns(tmp_path, bucket):
    for name, label in (("first", 0), ("other", 1)):
        smr.from_items(labelled(label)).write(tmp_path / name, columns={"c": "cls"}, **INLINE)
    bucket.upload(tmp_path / "first", "copy")
    dataset = smr.read(f"{bucket.url}/copy/", storage_options=bucket.options)
    assert ones(dataset) == 0
    bucket.boto.upload_file(str(tmp_path / "other/shard-000000.tar"), bucket.name, "copy/shard-000000.tar")
    assert ones(dataset.with_columns(c="cls")) == 4


def test_an_unfinished_job_is_refused_over_http_too(tmp_path, web):
    dataset = smr.read(make_shards(tmp_path / "in", [2, 2, 2]))
    dataset.write(tmp_path / "out", **INLINE)
    urls = f"{web.url}/out/in-00{{0..2}}.tar"
    assert smr.read(urls).count() == 6

    def stop_at_one(sample):
        assert not sample["__url__"].endswith("001.tar") or (tmp_path / "go").exists()
        return upper(sample)

    with pytest.raises(smr.ShardmrError):
        dataset.map(stop_at_one).write(tmp_path / "out", existing="overwrite", **INLINE)
    with pytest.raises(smr.ShardmrError, match="unfinished job"):
        smr.read(urls).count()
    (tmp_path / "go").touch()
    dataset.map(stop_at_one).write(tmp_path / "out", **INLINE)
    assert [own["txt"] for own in smr.read(urls)] == [own["txt"].upper() for own in dataset]


def test_columns_go_with_the_shards_that_they_were_for(tmp_path):
    def columns_after(label, count):
        items = smr.from_items([{"cls": label + n} for n in range(count)], samples_per_shard=1)
        made = items.write(tmp_path / "out", columns={"c": "cls"}, existing="overwrite", **INLINE).dataset
        assert made.with_columns(d="cls").to_table()["d"].to_pylist() == [label + n for n in range(count)]
        return len(list((tmp_path / "out/.shardmr/columns").glob("*.columns")))

    each = columns_after(0, 1)
    assert [columns_after(10, 3), columns_after(20, 3), columns_after(30, 1)] == [3 * each, 3 * each, each]


def test_the_columns_of_another_tools_shard_do_not_pile_up(tmp_path):
    counts = set()
    for size in range(1, 4):
        write_tar(tmp_path / "a.tar", captions(range(size)))
        assert len(smr.read(tmp_path / "a.tar").with_columns(t="txt").to_table()) == size
        counts.add(len(list((tmp_path / ".shardmr/columns").glob("*.columns"))))
    assert len(counts) == 1


def test_indexes_that_have_long_gone_unused_leave_the_cache(tmp_path, monkeypatch):
    source, month_ago = make_shards(tmp_path / "in", [1, 1]), time.time() - 31 * 24 * 3600
    monkeypatch.setenv("SHARDMR_CACHE", str(tmp_path / "cache"))
    smr.read(source).count()
    for file in (tmp_path / "cache/index").iterdir():
        os.utime(file, (month_ago, month_ago))
    smr.read(source / "in-000.tar").count()
    monkeypatch.setenv("SHARDMR_CACHE", str((tmp_path / "cache").rename(tmp_path / "a month on")))
    write_tar(tmp_path / "new.tar", captions([0]))
    smr.read(tmp_path / "new.tar").count()
    assert len(list((tmp_path / "a month on/index").glob("*.json"))) == 2
