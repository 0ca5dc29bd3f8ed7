import pytest
from support import captions, make_shards, plain, start_script, write_tar

import shardmr as smr


def downloads(web):
    return [path for path, span in web.requests if span != "bytes=0-0"]


def held(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def test_a_shard_is_fetched_once_for_each_url_and_version(tmp_path, web):
    write_tar(tmp_path / "a" / "x.tar", captions([1]))
    write_tar(tmp_path / "b" / "x.tar", captions([2]))
    dataset = smr.read(f"{web.url}/{{a,b}}/x.tar", cache_dir=tmp_path / "cache")
    assert plain(dataset) == plain(dataset) == captions([1, 2])
    assert len(list(dataset.loader(1, format="numpy"))) == 2
    assert sorted(downloads(web)) == ["/a/x.tar", "/b/x.tar"]
    write_tar(tmp_path / "b" / "x.tar", captions([3]))
    assert plain(dataset) == captions([1, 3])


@pytest.mark.parametrize("size", [5_000, 25_000])
def test_the_cache_stays_within_its_size(tmp_path, web, size):
    make_shards(tmp_path, [2] * 6)
    cache = tmp_path / "cache"
    cache.mkdir()
    (cache / "not ours").touch()
    for _ in smr.read(f"{web.url}/in-{{000..005}}.tar", cache_dir=cache, cache_size=size):
        pass
    assert held(cache) == size // 10_240 * 10_240 and (cache / "not ours").exists()


def test_a_failed_download_leaves_nothing(tmp_path, web, limit):
    write_tar(tmp_path / "a.tar", captions(range(50)))
    limit("io_retries", 0)
    web.faults = [("cut", 30_000)]
    dataset = smr.read(f"{web.url}/a.tar", cache_dir=tmp_path / "cache")
    with pytest.raises(smr.ShardmrError):
        list(dataset)
    assert held(tmp_path / "cache") == 0
    assert plain(dataset) == captions(range(50))


def test_processes_share_one_download(tmp_path, web):
    make_shards(tmp_path, [200] * 3, 4000)
    source = f"print(len(list(smr.read('{web.url}/in-{{000..002}}.tar', cache_dir='cache'))))"
    assert [process.communicate()[0] for process in [start_script(tmp_path, source) for _ in range(3)]] == ["600\n"] * 3
    assert len(downloads(web)) == 3
