"""What a loader saves on shards without records: shared indexes, published counts and offsets, and a small cache."""

import json
import shutil
import struct
import tarfile
from itertools import count, groupby, islice

import pytest
from stream_support import foreign_tar, key_list
from support import cli, tar_bytes

import shardmr as smr
from shardmr.storage import claims

COUNTS = [30, 41, 25, 33]
_HOSTS = count()


@pytest.fixture
def new_host(tmp_path, monkeypatch):
    def forget():
        monkeypatch.setenv("SHARDMR_CACHE", str(tmp_path / f"host{next(_HOSTS)}"))

    forget()
    return forget


@pytest.fixture
def data(tmp_path, new_host, monkeypatch):
    monkeypatch.setattr(claims, "QUICK_BYTES", 0)
    (folder := tmp_path / "data").mkdir()
    for at, size in enumerate(COUNTS):
        foreign_tar(folder / f"{at}.tar", range(100 * at, 100 * at + size))
    return folder


def urls(web, folder="data"):
    return f"{web.url}/{folder}/{{0..3}}.tar"


def loader_on(source, **options):
    return smr.read(source, **options).loader(8, workers=0, collate=key_list, drop_last=False)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.tar"))


def samples_in(file):
    with tarfile.open(file) as tar:
        return [list(own) for _, own in groupby(tar.getmembers(), lambda member: member.name.partition(".")[0])]


def timm(folder):
    split = {"name": "train", "filenames": [f"{at}.tar" for at in range(4)], "shard_lengths": COUNTS}
    (folder / "_info.json").write_text(json.dumps({"splits": {"train": split}}))


def open_clip(folder):
    (folder / "sizes.json").write_text(json.dumps({f"{at}.tar": str(n) for at, n in enumerate(COUNTS)}), "utf-8-sig")


def img2dataset(folder):
    for at, size in enumerate(COUNTS):
        (folder / f"{at}_stats.json").write_text(json.dumps({"count": 50, "successes": size}))


def energon(folder):
    for file in folder.glob("*.tar"):
        samples = samples_in(file)
        end = samples[-1][-1].offset_data + -(-samples[-1][-1].size // 512) * 512
        offsets = [*(own[0].offset for own in samples), end]
        file.with_suffix(".tar.idx").write_bytes(struct.pack(f"<{len(offsets)}Q", *offsets))


def dali(folder):
    for file in folder.glob("*.tar"):
        lines = [" ".join(f"{m.name[-3:]} {m.offset_data} {m.size} {m.name}" for m in own) for own in samples_in(file)]
        file.with_suffix(".idx").write_text("\n".join([f"v1.2 {len(lines)}", *lines, ""]))


def copied_index(folder):
    shutil.copytree(folder, original := folder.with_name("original"))
    cli("index", original, "--beside")
    shutil.copytree(original / ".shardmr", folder / ".shardmr")


WITH_OFFSETS = [energon, dali, copied_index]
PUBLISHERS = [timm, open_clip, img2dataset, *WITH_OFFSETS]


@pytest.mark.parametrize("publish", PUBLISHERS)
def test_published_counts_start_a_loader_after_one_shard_with_the_same_batches_and_states(publish, data, web, new_host):
    plain = loader_on(data)
    head, state = list(islice(plain, 5)), plain.state_dict()
    rest = list(plain)
    publish(data), new_host()
    loader = loader_on(urls(web))
    assert len(loader) == 17 and web.sent < 0.3 * size_of(data)
    assert list(islice(loader, 5)) == head
    plain.load_state_dict(loader.state_dict())
    assert list(plain) == list(loader) == rest
    loader.load_state_dict(state)
    assert list(loader) == rest
    web.sent = 0
    new_host()
    assert list(loader_on(urls(web))) == head + rest
    assert (web.sent < 1.35 * size_of(data)) == (publish in WITH_OFFSETS)


@pytest.mark.parametrize("publish", PUBLISHERS)
@pytest.mark.parametrize("change", [-1, 1, 9])
def test_a_shard_that_is_not_as_published_is_an_error_with_ways_out(publish, change, data, web, new_host):
    publish(data), new_host()
    foreign_tar(data / "2.tar", range(200, 225 + change))
    if (
        publish is not copied_index
        or (data / "2.tar").stat().st_size == (data.parent / "original/2.tar").stat().st_size
    ):
        with pytest.raises(smr.ShardmrError, match=r"2.tar is not as .*data/.* says.*index=False"):
            list(loader_on(urls(web)))
    assert smr.read(urls(web)).count() == sum(map(len, loader_on(urls(web), index=False))) == sum(COUNTS) + change
    cli("index", data, "--beside"), new_host()
    assert sum(map(len, loader_on(urls(web)))) == sum(COUNTS) + change


@pytest.mark.parametrize("names", [["a.txt", "b.txt", "c.txt", "c.cls"], ["a.txt", "b.txt", "a.cls", "c.txt"]])
def test_offsets_that_cover_a_shard_but_miss_its_samples_are_an_error(names, data, web):
    (data / "1.tar").write_bytes(tar_bytes([(name, b"1") for name in names]))
    energon(data)
    (data / "1.tar.idx").write_bytes(struct.pack("<5Q", *range(0, 5000, 1024)))
    with pytest.raises(smr.ShardmrError, match=r"1.tar is not as .*1.tar.idx says: .*lie apart"):
        list(loader_on(urls(web)))
    (data / "1.tar.idx").write_bytes(struct.pack("<3Q", 0, 2048, 4096))
    with pytest.raises(smr.ShardmrError, match="lie elsewhere"):
        list(loader_on(urls(web)))


@pytest.mark.parametrize(
    "text", ["<html>", "[]", '{"0.tar": 31, "1.tar": 5}', '{"1.tar": 0, "2.tar": true, "3.tar": 1.5}', ""]
)
def test_files_that_are_something_else_or_wrong_from_the_start_change_nothing(text, data, web):
    for name in ("sizes.json", "_info.json", "0.idx", "0.tar.idx", "0_stats.json"):
        (data / name).write_text(text)
    assert list(loader_on(urls(web))) == list(loader_on(data, index=False))


def test_published_counts_are_used_only_for_large_data(data, monkeypatch):
    timm(data)
    foreign_tar(data / "2.tar", range(200, 210))
    with pytest.raises(smr.ShardmrError, match="it has 10 samples, and not 25"):
        list(loader_on(data))
    monkeypatch.setattr(claims, "QUICK_BYTES", size_of(data) + 1)
    assert sum(map(len, loader_on(data))) == 114


def test_an_index_beside_a_buckets_shards_serves_every_host(data, bucket, new_host, monkeypatch):
    foreign_tar(data / "4.tar.gz", range(400, 420))
    expected, options = list(loader_on(data)), {"storage_options": bucket.options}
    bucket.upload(data, "data")
    arguments = ["index", f"{bucket.url}/data/", "--beside", "--storage-options", json.dumps(bucket.options)]
    assert "5 shards and 149 samples" in cli(*arguments).stdout
    new_host()
    with monkeypatch.context() as patch:
        patch.setattr("shardmr.storage.index._scan", None)
        assert list(loader_on(f"{bucket.url}/data/", **options)) == expected
    foreign_tar(data / "1.tar", range(100, 110))
    bucket.boto.upload_file(str(data / "1.tar"), bucket.name, "data/1.tar")
    assert list(loader_on(f"{bucket.url}/data/", **options)) == list(loader_on(data))


def test_a_cluster_fills_a_folder_of_indexes_once(data, web, client, tmp_path, new_host):
    arguments = ["index", urls(web), "-o", tmp_path / "indexes", "--scheduler", client.scheduler.address]
    cli(*arguments), new_host()
    web.sent = 0
    cli(*arguments), new_host()
    assert smr.read(urls(web), index=tmp_path / "indexes").count() == sum(COUNTS) and web.sent < 2000
    assert list(loader_on(urls(web), index=tmp_path / "indexes")) == list(loader_on(data))
    assert web.sent < 1.01 * size_of(data)
    assert "-o" in cli("index", urls(web), "--beside", status=1).stderr


def test_a_named_folder_keeps_what_a_loader_indexed_and_tells_namesakes_apart(data, web, tmp_path, new_host):
    shutil.copytree(data, tmp_path / "other")
    foreign_tar(tmp_path / "other/0.tar", range(29, -1, -1))
    with pytest.raises(smr.ShardmrError, match="no folder of indexes"):
        smr.read(data, index=tmp_path / "indexes")
    (tmp_path / "indexes").mkdir()
    expected = [list(loader_on(urls(web, name), index=tmp_path / "indexes")) for name in ("data", "other")]
    new_host()
    web.sent = 0
    assert [list(loader_on(urls(web, name), index=tmp_path / "indexes")) for name in ("data", "other")] == expected
    assert web.sent < 2.02 * size_of(data) and expected[0] != expected[1]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("use", [lambda data: data.loader(8, workers=0, collate=list), list], ids=["loader", "loop"])
def test_a_cache_of_half_the_size_saves_about_half_the_fetches(use, ranges, tmp_path, web, new_host):
    (folder := tmp_path / "data").mkdir()
    for at in range(8):
        (folder / f"{at}.tar").write_bytes(tar_bytes([(f"{at}_{n}.txt", b"x" * 5000) for n in range(20)]))
    web.ranges, sent = ranges, []
    for _ in range(3):
        web.sent = 0
        list(use(smr.read(f"{web.url}/data/{{0..7}}.tar", cache_dir=tmp_path / "c", cache_size=size_of(folder) / 2)))
        sent.append(web.sent / size_of(folder) - (not ranges))  # it then answers a question for the size with the file
    assert all(0.45 < share < 0.55 for share in sent[1:]), sent
