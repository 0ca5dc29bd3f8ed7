"""A rerun reuses downloads by URL. The oracle is a fresh run, from a time when no link had died."""

import random
import shutil

import pytest
from servers import UrlServer, serving
from support import INLINE, encoded, photo, read_tars, shard_bytes

import shardmr as smr

IMAGES = {f"/{n}.jpg": encoded(photo(24 + n % 3, 32, n)) for n in range(30)}
LATER = {
    "nothing": lambda dataset: dataset,
    "resize": lambda dataset: dataset.map(smr.image.Resize(16)),
    "filter": lambda dataset: dataset.decode().filter(lambda own: len(own["jpg"]) > 24),
    "map": lambda dataset: dataset.map(lambda own: {"bin": own["jpg"][:99], "txt": own["txt"].upper()}),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(UrlServer(dict(IMAGES))) as found:
        yield found


def fetched(server, numbers, has_keys=False, caption="picture"):
    lines = [f"{f'k{n},' * has_keys}{server.url}/{n}.jpg,{caption} {n}" for n in numbers]
    with open("urls.csv", "w") as file:
        file.write("\n".join(["key," * has_keys + "url,txt", *lines]))
    return smr.from_table("urls.csv", samples_per_shard=7).fetch(allow_private=True, retries=0)


def asked(server):
    paths = sorted(int(path[1:-4]) for path, _ in server.requests)
    server.requests.clear()
    return paths


@pytest.mark.parametrize("has_keys", [False, True])
@pytest.mark.parametrize("later", LATER)
def test_edits_give_what_a_fresh_run_would_and_ask_only_for_new_urls(later, has_keys, server, tmp_path):
    rng, had = random.Random(later), set()
    for edit in range(4):
        numbers = rng.sample(range(30), rng.randrange(22, 30))
        dataset = LATER[later](fetched(server, numbers, has_keys))
        server.replies = dict(IMAGES)
        dataset.write(f"fresh{edit}/", **INLINE)
        asked(server)
        server.replies = {path: data for path, data in IMAGES.items() if int(path[1:-4]) not in had}
        report = dataset.write("out/", **INLINE)
        assert asked(server) == sorted(set(numbers) - had)
        assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / f"fresh{edit}")
        assert (report.read, report.written + report.filtered) == (len(numbers), len(numbers))
        assert not (tmp_path / "out/.shardmr/earlier").exists()
        had = {n for n in numbers if later != "filter" or n % 3}


@pytest.mark.parametrize("later", ["nothing", "resize"])
def test_a_changed_caption_keeps_its_download(later, server, tmp_path, client):
    LATER[later](fetched(server, range(9))).write("out/%02d.tar.gz", client=client)
    dataset = LATER[later](fetched(server, range(9), caption="photo"))
    dataset.write("fresh/%02d.tar.gz", client=client)
    server.replies = {}
    dataset.write("out/%02d.tar.gz", client=client)
    assert read_tars(*sorted(tmp_path.glob("out/*.gz"))) == read_tars(*sorted(tmp_path.glob("fresh/*.gz"))) != []


def test_a_download_that_cannot_be_reused_or_had_again_stops_the_job_and_is_not_lost(server, tmp_path):
    LATER["map"](fetched(server, range(20))).write("out/", **INLINE)
    before = shard_bytes(tmp_path / "out")
    del server.replies["/8.jpg"]
    with pytest.raises(smr.ShardmrError, match=r"(?s)8\.jpg.*Put the row back"):
        LATER["map"](fetched(server, range(20), caption="photo")).write("out/", max_failures=9, **INLINE)
    server.replies = {}
    LATER["map"](fetched(server, range(20))).write("out/", **INLINE)
    assert shard_bytes(tmp_path / "out") == before


def test_a_result_that_holds_its_key_is_not_given_another(server, tmp_path):
    def job(numbers):
        return fetched(server, numbers).map(lambda own: {**own, "name.txt": own["__key__"]})

    job(range(5)).write("out/", **INLINE)
    job(range(1, 5)).write("out/", **INLINE)
    assert all(own["name.txt"].decode() == own["__key__"] for own in read_tars(tmp_path / "out"))


def test_a_table_that_was_cut_by_mistake_can_be_put_back(server, tmp_path, caplog):
    fetched(server, range(20)).write("out/", **INLINE)
    before, server.replies = shard_bytes(tmp_path / "out"), {}
    assert fetched(server, range(3)).write("out/", **INLINE).written == smr.read("out/").count() == 3
    assert "17 of 20 earlier downloads" in caplog.text
    fetched(server, range(20)).write("out/", **INLINE)
    assert shard_bytes(tmp_path / "out") == before and not (tmp_path / "out/.shardmr/earlier").exists()


@pytest.mark.parametrize("typo", [("picture 3", "picture 3, nice"), ("picture 3", "\udce9"), ("http", " ,")])
def test_a_row_that_is_broken_for_a_while_keeps_its_download(typo, server, tmp_path):
    dataset = fetched(server, range(9), has_keys=True)
    dataset.write("out/", **INLINE)
    before, table, server.replies = shard_bytes(tmp_path / "out"), tmp_path / "urls.csv", {}
    table.write_text(table.read_text().replace(*typo, 1), errors="surrogateescape")
    assert dataset.write("out/", max_failures=1, **INLINE).failed == 1
    fetched(server, range(9), has_keys=True).write("out/", **INLINE)
    assert shard_bytes(tmp_path / "out") == before


def test_an_overwrite_that_fails_keeps_the_downloads(server, tmp_path):
    dataset = fetched(server, range(9))
    dataset.write("out/", **INLINE)
    before, server.replies = shard_bytes(tmp_path / "out"), {}
    with pytest.raises(smr.ShardmrError, match="loses those that have died"):
        LATER["resize"](dataset).write("out/", **INLINE)
    with pytest.raises(smr.ShardmrError, match="HTTP 404"):
        LATER["resize"](dataset).write("out/", existing="overwrite", **INLINE)
    dataset.write("out/", **INLINE)
    assert shard_bytes(tmp_path / "out") == before


def test_downloads_of_a_retry_and_written_columns_are_reused_in_a_bucket(server, bucket):
    def run(numbers, **options):
        dataset = LATER["resize"](fetched(server, numbers))
        columns = {"width": lambda own: own["jpg"].shape[1]}
        out, given = f"{bucket.url}/out/", {"storage_options": bucket.options, "max_failures": 1, **options}
        return dataset.write(out, columns=columns, **INLINE, **given).dataset.to_table()["width"].to_pylist()

    del server.replies["/2.jpg"]
    run(range(9))
    server.replies = {"/2.jpg": IMAGES["/2.jpg"]}
    widths = run(range(9), retry_failed=True)
    server.replies = {}
    assert len(widths) == 9 and run(range(1, 9)) == widths[1:]
    assert not bucket.names("out/.shardmr/earlier")


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (LATER["nothing"], LATER["resize"]),
        (lambda dataset: dataset.shuffle_all(seed=1),) * 2,
        (lambda dataset: dataset.repeat(1),) * 2,
        (lambda dataset: dataset.flat_map(lambda own: [own]),) * 2,
        (LATER["nothing"], lambda dataset: smr.from_table("urls.csv", samples_per_shard=7)),
    ],
)
def test_downloads_that_cannot_be_reused_are_replaced_only_when_asked(first, then, server, tmp_path):
    first(fetched(server, range(9))).write("out/", **INLINE)
    before, dataset = shard_bytes(tmp_path / "out"), then(fetched(server, range(1, 9)))
    asked(server)
    with pytest.raises(smr.ShardmrError, match=r"holds downloads.*overwrite"):
        dataset.write("out/", **INLINE)
    assert (shard_bytes(tmp_path / "out"), asked(server)) == (before, [])
    assert dataset.write("out/", existing="overwrite", **INLINE).written in (7, 8)


def test_a_cache_of_downloads(server):
    pictures = [own["jpg"] for own in fetched(server, range(9), True).cache("cache/")]
    server.replies = {}
    assert [own["jpg"] for own in fetched(server, range(2, 9), True).cache("cache/")] == pictures[2:]
    with pytest.raises(smr.ShardmrError, match="Delete it"):
        list(LATER["resize"](fetched(server, range(2, 9), True)).cache("cache/"))


def test_a_damaged_shard_of_downloads_is_not_replaced_unasked(server, tmp_path):
    dataset = fetched(server, range(3))
    dataset.write("out/", **INLINE)
    shard = tmp_path / "out/shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"picture", b"PICTURE"))
    with pytest.raises(smr.ShardmrError, match="no longer matches its record"):
        dataset.write("out/", **INLINE)
    shutil.move(shard, tmp_path)
    assert dataset.write("out/", **INLINE).written == 3
