"""What every backend must do."""

import random
import threading
from contextlib import ExitStack

import pytest
import stores
import stream_support
from stores import Store
from support import INLINE, captions, keys, members_of, plain, tar_bytes, upper

import shardmr as smr
from shardmr.common.errors import ChangedError, MissingError
from shardmr.storage.backends import object_store

WRITABLE = ["local", "moto", "webdav", "minio", "azurite", "gcs_emulator"]
LISTABLE = [*WRITABLE, "hub"]
ALL = [*LISTABLE, "http"]
DATA = random.Random(0).randbytes(9 * 2**20)


def on(kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    started = {}

    def server(kind):
        if kind not in started:
            started[kind] = stack.enter_context(getattr(stores, kind)(tmp_path_factory.mktemp(kind)))
        return started[kind]

    with ExitStack() as stack:
        yield server


@pytest.fixture
def store(request, tmp_path, servers):
    kind, fixture = request.param, request.getfixturevalue
    if kind == "hub":
        with stores.hub(tmp_path) as server:
            yield server.store
        return
    yield {
        "local": lambda: Store(str(tmp_path)),
        "moto": lambda: Store(fixture("bucket").url, fixture("bucket").options),
        "webdav": lambda: Store(f"webdav://{fixture('webdav')}", {"auth": ("reader", "open-sesame")}),
        "http": lambda: Store(fixture("web").url, folder=tmp_path),
    }.get(kind, lambda: servers(kind)())()


def shard(numbers, size=0):
    return tar_bytes(members_of(captions(numbers, size)))


@on(LISTABLE)
def test_a_listing_shows_files_folders_and_what_was_added_since(store):
    store.put("d/a b.tar", shard([0]))
    store.put("d/sub/c.tar", shard([2]))
    store.put("d2/other.tar", shard([3]))
    assert {name: stat.is_folder for name, stat in (store / "d").entries().items()} == {"a b.tar": False, "sub": True}
    store.put("d/b.tar", shard([1]))
    assert (store / "d").entries()["b.tar"] == (store / "d/b.tar").stat()
    assert (store / "d").stat().is_folder and (store / "absent").entries() == {}
    for source, count in (("d", 2), ("d/*.tar", 2), ("d/**/*.tar", 3), ("d*/*.tar", 3)):
        assert keys(smr.read(f"{store.url}/{source}", storage_options=store.options))[:2] == ["s00000", "s00001"]
        assert smr.read(f"{store.url}/{source}", storage_options=store.options).count() == count


@on(ALL)
def test_a_file_is_read_whole_and_by_ranges(store):
    store.put("a.bin", DATA)
    file = store / "a.bin"
    stat = file.stat()
    assert stat.size == len(DATA) and file.read() == file.read(stat=stat) == DATA
    for start, end in ((0, 1), (5, 2**22 + 77), (len(DATA) - 9, len(DATA)), (7, 7)):
        assert file.read(start, end, stat) == DATA[start:end]
    for call in ((store / "absent.bin").stat, (store / "absent.bin").read):
        with pytest.raises(MissingError, match=r"absent\.bin: not found"):
            call()


@on(ALL)
def test_no_byte_of_another_version_is_given(store):
    store.put("a.bin", DATA * 3)
    file = store / "a.bin"
    stat = file.stat()
    chunks = file.chunks(stat=stat)
    read = next(chunks)
    store.put("a.bin", bytes(3 * len(DATA)))
    assert file.stat().version not in (stat.version, None)
    for rest in (chunks, file.chunks(len(read), stat=stat)):
        got = read
        try:
            for chunk in rest:
                got += chunk
        except ChangedError as error:
            assert "a.bin changed" in str(error)
        else:
            assert len(got) == 3 * len(DATA)
        assert (DATA * 3).startswith(got)


@on(ALL)
def test_a_loader_never_mixes_two_versions_of_a_shard(store):
    store.put("a.tar", shard(range(100), 100))
    loader = smr.read(f"{store.url}/a.tar", storage_options=store.options).loader(10, workers=0, format="numpy")
    assert len(list(loader)) == 10
    store.put("a.tar", shard(range(100, 200), 100))
    try:
        assert max(key for batch in loader for key in batch["__key__"]) == "s00099"
    except smr.ShardmrError as error:
        assert "a.tar" in str(error) and "changed" in str(error)


@on(ALL)
def test_a_rerun_and_a_cache_notice_a_new_version_of_the_same_size(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    dataset = smr.read(f"{store.url}/a.tar", storage_options=store.options, cache_dir=folder / "cache")
    for number in (1, 2):
        store.put("a.tar", shard([number]))
        reports = [dataset.write(folder / "out", **INLINE) for _ in range(2)]
        assert [report.shards_run for report in reports] == [1, 0] and plain(reports[1].dataset) == captions([number])


@on(WRITABLE)
@pytest.mark.parametrize("copies", [0, 1, 2])
def test_a_file_appears_whole_or_not_at_all(store, copies, monkeypatch):
    monkeypatch.setattr(object_store, "PART", 5 * 2**20)
    target, data = store / "d/a.bin", DATA * copies
    target.write(b"old")
    for is_published in (False, True):
        with target.create() as file:
            file.write(data[:1000])
            file.write(data[1000:])
            assert target.read() == b"old"
            if is_published:
                assert file.publish() == target.stat().version
    assert target.read() == data and list(target.parent.entries()) == ["a.bin"]
    target.remove()
    assert target.stat_or_none() is None


@on(WRITABLE)
def test_a_reader_follows_a_job(store):
    dataset, found = smr.from_items(captions(range(6)), samples_per_shard=2).map(upper), []
    followed = smr.read(f"{store.url}/out", follow=True, storage_options=store.options)
    reader = threading.Thread(target=lambda: found.extend(followed))
    reader.start()
    options = {"storage_options": store.options, **INLINE}
    assert dataset.write(f"{store.url}/out", **options).shards_run == 3
    reader.join()
    assert plain(found) == list(dataset) and dataset.write(f"{store.url}/out", **options).shards_reused == 3
    assert smr.attach(f"{store.url}/out", storage_options=store.options).status().written == 6


@on(LISTABLE)
@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet", "jsonl", "csv"])
def test_a_stream_gives_the_sequence_of_a_disk_through_a_resume(store, kind, tmp_path_factory):
    local = stream_support.stored(kind, folder := tmp_path_factory.mktemp("streamed") / "data", [60] * 3)
    for file in folder.iterdir():
        store.put(f"d/{file.name}", file.read_bytes())
    remote = (smr.read if "tar" in kind else smr.from_table)(f"{store.url}/d/", storage_options=store.options)
    first, streams = stream_support.keys(remote, 10, 5, 2, lanes=4)
    rest, _ = stream_support.keys(remote, 20, 10, 1, stream_support.states(streams))
    assert first + rest == stream_support.keys(local, 300, 1, lanes=4)[0]
