"""`remove`, and the files of keys that it takes."""

import gzip
import itertools
import json
import os
import random
import shutil
import subprocess
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import UrlServer, serving
from support import (
    INLINE,
    captions,
    cli,
    encoded,
    entry,
    keys,
    make_shards,
    members_of,
    photo,
    plain,
    read_tars,
    shard_bytes,
    tar_bytes,
)

import shardmr as smr
from shardmr.sources.key_files import key_line, keys_in
from shardmr.storage.backends.local import LocalBackend, LocalUpload
from shardmr.storage.shard_reader import StoredShard


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_text(texts, *folders):
    return [
        path for own in folders for path, data in files_in(own).items() if any(text.encode() in data for text in texts)
    ]


def picky(sample):
    assert sample["cls"] not in (b"3", b"9") or os.environ.get("IS_MENDED")
    return sample


def job(folder, **options):
    dataset = smr.read(folder / "in").map(picky)
    return dataset.write(folder / "out", max_failures=5, columns={"caption": "txt"}, **INLINE, **options)


def prepared(folder):
    make_shards(folder / "in", [6, 6, 6])
    job(folder)
    assert len(smr.read(folder / "out").with_columns(loud=lambda own: own["txt"].decode() + "!").to_table()) == 16
    return folder / "out"


GONE = ["s00001", "s00003", "s00014"]
TRACES = [*GONE, "caption 14"]


def check_gone(out):
    assert keys(read_tars(out)) == [f"s{n:05d}" for n in range(18) if n not in (1, 3, 9, 14)]
    assert not with_text(TRACES, out)
    assert smr.read(out).to_table()["caption"].to_pylist() == [own["txt"].decode() for own in read_tars(out)]
    status = smr.attach(out).status()
    assert (status.written, status.filtered_by, status.failed) == (14, {"remove": 2}, 2)


def test_samples_leave_every_file_and_no_rerun_brings_them_back(tmp_path, monkeypatch, caplog):
    out = prepared(tmp_path)
    smr.read(out).write(tmp_path / "later", **INLINE)
    list(smr.read(out, cache_dir=tmp_path / "cache"))
    before, untouched = files_in(out), (out / "in-001.tar").stat()
    dry = smr.remove(out, [*GONE, "nobody"], dry_run=True)
    assert (dry, dry.failed, dry.missing) == (2, 1, ["nobody"]) and files_in(out) == before
    (out / "in-000.tar").chmod(0o640)
    assert smr.remove(out, [*GONE, "nobody"]) == 2 and '"nobody"' in caplog.text
    assert (out / "in-001.tar").stat().st_mtime_ns == untouched.st_mtime_ns
    assert (out / "in-000.tar").stat().st_mode & 0o777 == 0o640
    check_gone(out)
    assert not with_text(TRACES, tmp_path / "cache") and with_text(["s00007"], tmp_path / "cache")
    assert keys(read_tars(out / ".shardmr/failed")) == ["s00009"]
    assert "3 against commit records" in cli("check", out).stdout
    assert (again := smr.remove(out, GONE)) == 0 and not again.missing

    assert smr.read(out).write(tmp_path / "later", **INLINE).shards_run == 2
    assert not with_text(TRACES, tmp_path / "later")
    cut = shard_bytes(out)
    assert job(tmp_path).shards_run == 0 and job(tmp_path, existing="overwrite").shards_run == 3
    assert shard_bytes(out) == cut
    check_gone(out)
    monkeypatch.setenv("IS_MENDED", "1")
    assert job(tmp_path, retry_failed=True).failed == 0
    assert keys(read_tars(out)) == [f"s{n:05d}" for n in range(18) if n not in (1, 3, 14)]


class Killed(BaseException):
    pass


def test_it_survives_a_kill_before_any_change_to_a_file(tmp_path, monkeypatch):
    prepared(tmp_path / "start")
    for steps in itertools.count():
        shutil.rmtree(folder := tmp_path / "copy", ignore_errors=True)
        out, left = shutil.copytree(tmp_path / "start", folder) / "out", itertools.count(steps, -1)

        def dying(real, left=left):
            def step(*arguments):
                if next(left) <= 0:
                    raise Killed
                return real(*arguments)

            return step

        with monkeypatch.context() as patch:
            patch.setattr(LocalUpload, "publish", dying(LocalUpload.publish))
            patch.setattr(LocalBackend, "remove", dying(LocalBackend.remove))
            patch.setattr(LocalUpload, "discard", lambda upload: upload._file.close())
            try:
                smr.remove(out, GONE)
                break
            except Killed:
                pass
        assert len(keys(smr.read(out))) in (14, 15, 16) and keys(smr.read(out)) == keys(read_tars(out))
        assert steps % 2 or job(folder).shards_run == 0
        assert not smr.remove(out, GONE).missing
        check_gone(out)
        assert job(folder).shards_run == 0
    assert steps > 20


def test_only_the_shards_with_the_keys_are_read_once_the_keys_are_stored(tmp_path, monkeypatch, client):
    smr.read(make_shards(tmp_path / "in", [4] * 6)).write(out := tmp_path / "out", **INLINE)
    assert smr.remove(out, ["s00000"], client=client) == 1
    opened = set()
    for name in ("table", "chunks"):
        real = getattr(StoredShard, name)
        monkeypatch.setattr(
            StoredShard, name, lambda own, *rest, real=real: opened.add(own.location.name) or real(own, *rest)
        )
    assert smr.remove(out, ["s00009"]) == 1 and opened == {"in-002.tar"}


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_another_tools_tar_keeps_all_its_other_members(tmp_path, form, suffix, caplog):
    long = "d/" + "x" * 120
    members = [("README", b"hello"), entry("d", tarfile.DIRTYPE), ("d/a.JPG", b"1"), (f"{long}.jpg", b"secret")]
    members += [(f"d/._{long[2:]}.jpg", b"secret"), ("d/b.jpg", b"2"), (f"{long}.txt", b"secret"), ("d/a.txt", b"3")]
    data = tar_bytes(members, form) + tar_bytes([("c.txt", b"4")], form)
    (shard := tmp_path / f"0{suffix}").write_bytes(gzip.compress(data) if "gz" in suffix else data)
    (tmp_path / "0_stats.json").write_text('{"successes": 4}')
    assert smr.remove(tmp_path, [long]) == 1 and "0_stats.json" in caplog.text
    listed = subprocess.run(["tar", "tif", shard], capture_output=True, text=True, check=True).stdout.split()
    assert listed == ["README", "d/", "d/a.JPG", "d/b.jpg", "d/a.txt", "c.txt"]
    assert keys(smr.read(tmp_path)) == ["d/a", "d/b", "c"] and not with_text(["xxxx", "secret"], tmp_path)


def test_what_cannot_be_removed_safely_is_refused_and_nothing_changes(tmp_path, web):
    (tmp_path / "linked.tar").write_bytes(tar_bytes([("a.txt", b"1"), entry("b.txt", tarfile.LNKTYPE, "a.txt")]))
    (tmp_path / "twins.tar").write_bytes(tar_bytes([("b.txt", b"1"), ("a.txt", b"2"), ("b.txt", b"3")]))
    (tmp_path / "alias.tar").symlink_to("twins.tar")
    smr.from_items([{"__key__": "a", "txt": "x" * 600}, {"__key__": "b", "txt": "y"}]).write(tmp_path / "job", **INLINE)
    stamp = (damaged := tmp_path / "job/shard-000000.tar").stat()
    damaged.write_bytes(damaged.read_bytes().replace(b"y\0", b"z\0"))
    os.utime(damaged, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    before = shard_bytes(tmp_path) | shard_bytes(tmp_path / "job")
    for source, words in (
        (tmp_path / "linked.tar", "is a link to a file of"), (tmp_path / "twins.tar", "would read as one"),
        (tmp_path / "alias.tar", "is a link, so"), (f"{web.url}/twins.tar", "cannot be written"),
        (damaged, "does not match its commit record"),
    ):  # fmt: skip
        with pytest.raises(smr.ShardmrError, match=words):
            smr.remove(source, ["a"])
    assert shard_bytes(tmp_path) | shard_bytes(tmp_path / "job") == before


def test_a_removal_from_some_shards_leaves_other_jobs_their_keys(tmp_path):
    data = smr.from_items(captions(range(4)))
    for name in ("train", "val"):
        data.write(tmp_path / f"{name}-%d.tar", **INLINE)
    assert smr.remove(f"{tmp_path}/train-*.tar", ["s00001"]) == 1
    assert [
        data.write(tmp_path / f"{name}-%d.tar", existing="overwrite", **INLINE).written for name in ("train", "val")
    ] == [3, 4]


def test_clusters_and_buckets_forget_a_sample_too(tmp_path, bucket):
    texts = [{"__key__": key, "txt": "the same few words, again and again"} for key in ("first", "second")]
    smr.from_items(texts, samples_per_shard=1).write(out := tmp_path / "out", **INLINE)
    assert smr.read(out).near_clusters("txt") == [["first", "second"]]
    assert smr.remove(out, ["first"]) == 1
    assert not any(b"\xa5first" in data for data in files_in(out).values())
    where = {"storage_options": bucket.options}
    smr.from_items(texts).write(f"{bucket.url}/out/%d.tar.zst", **INLINE, **where)
    assert smr.remove(f"{bucket.url}/out", ["first"], **where) == 1
    assert smr.from_items(texts).write(f"{bucket.url}/out/%d.tar.zst", **INLINE, **where).shards_run == 0
    assert keys(smr.read(f"{bucket.url}/out", **where)) == ["second"]


def test_a_download_stays_out_when_the_rows_get_other_numbers(tmp_path):
    replies = {f"/{n}": encoded(photo(seed=n)) for n in range(8) if n != 5}
    with serving(UrlServer(replies)) as server:

        def fetched(numbers):
            (tmp_path / "urls.csv").write_text("url,txt\n" + "".join(f"{server.url}/{n},photo {n}\n" for n in numbers))
            table = smr.from_table(tmp_path / "urls.csv", samples_per_shard=4).fetch("url", allow_private=True)
            return [int(own["txt"][6:]) for own in table.write(tmp_path / "out", max_failures=1, **INLINE).dataset]

        fetched(range(8))
        assert fetched([0, 1, 2]) == [0, 1, 2] and with_text(["photo 6"], tmp_path / "out")  # it was set aside
        fetched(range(8))
        assert smr.remove(tmp_path / "out", ["000000002", "000000005"]) == 1
        server.requests.clear()
        assert fetched(range(8)[::-1]) == [7, 6, 4, 3, 1, 0] and not server.requests
        assert fetched([3, 0]) == [3, 0]
        assert smr.remove(tmp_path / "out", ["000000000"]) == 1
        assert not with_text(["photo 2", "photo 5", "photo 3"], tmp_path / "out")
        assert fetched(range(8)) == [0, 1, 4, 6, 7] and not server.requests


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_download_stays_out_if_it_moves_to_another_shard_or_was_only_set_aside(tmp_path, has_keys):
    with serving(UrlServer({f"/{n}": encoded(photo(seed=n)) for n in range(8)})) as server:

        def fetched(numbers, **options):
            rows = "".join(f"k{n},{server.url}/{n},photo {n}\n" for n in numbers)
            (tmp_path / "urls.csv").write_text(f"{'key' if has_keys else 'other'},url,txt\n{rows}")
            table = smr.from_table(tmp_path / "urls.csv", samples_per_shard=4).fetch("url", allow_private=True)
            return [int(own["txt"][6:]) for own in table.write(out, **INLINE, **options).dataset]

        out = tmp_path / "out"
        fetched(range(8))
        assert smr.remove(out / "shard-000000.tar", ["k1" if has_keys else "000000001"]) == 1
        server.requests.clear()
        assert fetched(range(8)[::-1], existing="overwrite") == [7, 6, 5, 4, 3, 2, 0] and len(server.requests) == 7
        if has_keys:
            assert fetched([0, 2]) == [0, 2] and smr.remove(out, ["k6"]).missing == []
            assert not with_text(["photo 6"], out) and fetched(range(8)) == [0, 2, 3, 4, 5, 7]


def test_an_item_stays_out_if_it_moves_to_another_shard(tmp_path):
    items = captions(range(8))
    smr.from_items(items, samples_per_shard=4).write(tmp_path, **INLINE)
    smr.remove(tmp_path / "shard-000000.tar", ["s00001"])
    again = smr.from_items(items[::-1], samples_per_shard=4).write(tmp_path, **INLINE).dataset
    assert keys(again) == [key for key in keys(items[::-1]) if key != "s00001"]


def test_a_row_number_is_never_taken_for_another_sample(tmp_path):
    def written(numbers, **options):
        (tmp_path / "rows.csv").write_text("txt\n" + "".join(f"{n}{'.' * 80}\n" for n in numbers))
        return [
            int(own["txt"][:1]) for own in smr.from_table(tmp_path / "rows.csv").write(out, **INLINE, **options).dataset
        ]

    out = tmp_path / "out"
    written(range(4))
    smr.read(out).map(lambda own: {"n": 1}).write_table(tmp_path / "scores", **INLINE)
    smr.remove(out, ["000000003"])
    assert len(smr.read(out).with_columns(tmp_path / "scores").to_table()) == 3
    assert written(range(4), existing="overwrite") == [0, 1, 2]
    assert written(range(5)) == [0, 1, 2, 4] and written([1, 2, 3]) == [1, 2]
    with pytest.raises(smr.ShardmrError, match="unknown which sample must stay out"):
        written([0, 1, 2, 4])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["plain", "foreign", "mix", "subset", "full", "lengths"])
def test_a_saved_state_goes_on_with_the_samples_that_are_left(tmp_path, seed, kind):
    out, rng = make_shards((folder := tmp_path) / "in", [9, 14, 1, 12]), random.Random(seed)
    if kind != "foreign":
        smr.read(out).write(out := folder / "out", **INLINE)

    def loader():
        dataset = smr.read(out)
        dataset = dataset.where(lambda columns: columns["cls"] != 20) if kind == "subset" else dataset
        dataset = smr.mix({"only": dataset}) if kind == "mix" else dataset
        options = {"shuffle": "full"} if kind == "full" else {"length": "txt"} if kind == "lengths" else {}
        return dataset.loader(2, workers=0, format="numpy", drop_last=False, **options)

    def taken(feed, steps=None):
        return [key for batch in itertools.islice(feed, steps) for key in batch["__key__"]]

    def rest_of(feed):  # a mix's pass may end in its next epoch
        found = taken(feed) + taken(feed) if kind == "mix" else taken(feed)
        return [key for key in dict.fromkeys(found[: len(left) + 1]) if key in left] if kind == "mix" else found

    left, state = {f"s{n:05d}" for n in range(36) if (kind, n) != ("subset", 20)}, None
    for _ in range(3):
        feed = loader()
        state and feed.load_state_dict(state, strict=False)
        for key in taken(feed, rng.randint(1, 3)):
            left.remove(key)
        state = json.loads(json.dumps(feed.state_dict()))
        (same := loader()).load_state_dict(state)
        assert sorted(rest := rest_of(same)) == sorted(left) and rest == rest_of(feed)
        for _ in range(rng.randint(1, 2)):
            gone = {min(left), *rng.sample(keys(read_tars(out)), rng.randint(0, 2))}
            smr.remove(out, gone)
            left -= gone
        with pytest.raises(smr.ShardmrError, match="strict=False"):
            loader().load_state_dict(state)
    (feed := loader()).load_state_dict(state, strict=False)
    assert sorted(rest_of(feed)) == sorted(left)
    assert kind == "mix" or sorted(taken(feed)) == [
        key for key in keys(read_tars(out)) if (kind, key) != ("subset", "s00020")
    ]


def test_a_stream_goes_on_nearly_where_it_was_through_several_removals(tmp_path):
    smr.read(make_shards(tmp_path / "in", [100] * 20)).write(out := tmp_path / "out", **INLINE)
    seen, state, everything = [], None, keys(read_tars(out))
    for gone in (everything[3], everything[-1], None, None):
        stream = smr.read(out).stream(10, lanes=20, workers=0, format="numpy")
        state and stream.load_state_dict(state, strict=len(seen) > 1000)
        seen += [key for batch in itertools.islice(stream, 50) for key in batch["__key__"]]
        state = stream.state_dict()
        gone and smr.remove(out, [gone])
    assert len(set(seen)) > 1900


def test_a_stream_and_a_weighted_loader_go_on_too(tmp_path):
    smr.read(make_shards(tmp_path / "in", [40] * 3)).write(out := tmp_path / "out", **INLINE)
    options = {"workers": 0, "format": "numpy"}
    feeds = [
        lambda: smr.read(out).stream(8, 60, lanes=4, **options),
        lambda: smr.read(out).loader(8, weights="cls", **options),
    ]
    states = [(list(itertools.islice(feed := make(), 3)), feed.state_dict())[1] for make in feeds]
    smr.remove(out, gone := keys(read_tars(out))[::5])
    for make, state in zip(feeds, states, strict=True):
        (feed := make()).load_state_dict(state, strict=False)
        assert (seen := {key for batch in feed for key in batch["__key__"]}) and seen.isdisjoint(gone)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("keys.txt", "007\na b\n"), ("keys.txt", "\ufeff007\r\n\r\n a b \r\n\r\n"), ("keys", "\nKey\r007\ra b"),
        ("keys.csv", 'Takedowns of May\n\n"__key__"\n"007"\n"a b"\n'), ("keys.txt", "key\n007\na b\n".encode("utf-16")),
        ("keys.csv", "May 2026;\nReason;KEY\nasked;007\n;\nasked;a b\n"), ("keys.tsv", "id\twhy\n007\tx\na b\ty\n"),
        ("keys.csv", 'May report\n""\nkey\n007\na b\n'), ("keys.txt", "```text\n007\na b\n```\n"),
        ("keys.jsonl", '{"key": "007"}\n{"key": "a b"}\n'), ("keys.json", '["007", "a b"]'),
        ("keys.txt.gz", gzip.compress(b"007\na b\n")), ("keys.parquet", None),
    ],
    ids=itertools.count(),
)  # fmt: skip
def test_a_file_of_keys_reads_the_same_however_it_was_saved(tmp_path, name, content):
    if content is None:
        pq.write_table(pa.table({"key": ["007", "a b"]}), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    data = smr.from_items([{"__key__": key, "cls": 1} for key in ("7", "007", "key", "a b")])
    assert keys(data.subset(tmp_path / name)) == ["007", "a b"]
    assert keys(data.subset(str(tmp_path / name), exclude=True)) == ["7", "key"]


@given(st.sets(st.text('ab ",;\tkey\n{[', min_size=1, max_size=6) | st.just("key"), max_size=5))
def test_any_keys_come_back_from_their_file(tmp_path_factory, wanted):
    (file := tmp_path_factory.getbasetemp() / "keys.txt").write_text("".join(map(key_line, ["__key__", *wanted])))
    assert keys_in(file, "subset") == wanted


def test_the_command_says_what_it_did_and_what_it_did_not_find(tmp_path):
    (tmp_path / "in.tar").write_bytes(tar_bytes(members_of(captions(range(3)))))
    (tmp_path / "keys.txt").write_text("key\ns00001\nnobody\n")
    said = cli("remove", tmp_path / "in.tar", "--keys", tmp_path / "keys.txt", "--dry-run").stdout
    assert "Would remove 1 sample from 1 shard" in said and "Not found: nobody" in said
    assert "is no file" in cli("remove", tmp_path / "in.tar", "--keys", "s00001", status=1).stderr
    assert (
        "Removed 2 samples"
        in cli("remove", tmp_path / "in.tar", "--keys", tmp_path / "keys.txt", "-k", "s00002").stdout
    )
    assert plain(smr.read(tmp_path / "in.tar")) == captions([0])
