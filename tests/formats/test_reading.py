"""Shards as users bring them give the same samples on every path, or an error that names the shard."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, captions, entry, members_of, plain, tar_bytes

import shardmr as smr

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SAMPLES = captions(range(6))
MEMBERS = members_of(SAMPLES)
CLEAN = tar_bytes(MEMBERS)
LONG = "folder.v2/" + "d" * 90 + "/" + "n" * 60
COMPRESSORS = {"gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zstd": zstd.compress}


def with_header(data, at, value):
    """The tar with some bytes of its first header replaced, and the checksum made right."""
    header = bytearray(data[:512])
    header[at : at + len(value)] = value
    header[148:156] = b"%06o\0 " % (sum(header[:148]) + 256 + sum(header[156:]))
    return bytes(header) + data[512:]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def linked(kind, target):
    members = [("d/a.txt", b"one"), ("LICENSE", b"two"), ("d/b.cls", b"1"), entry("d/b.txt", kind, target)]
    return tar_bytes(members)


def link_result(data):
    return [{"__key__": "d/a", "txt": b"one"}, {"__key__": "d/b", "cls": b"1", "txt": data}]


LITTER = [
    "._s00000.cls",
    "d/._a.txt",
    "d/.DS_Store",
    "Thumbs.db",
    "d/Thumbs.db",
    "__MACOSX/a.txt",
    "d/__MACOSX/e/a.txt",
]
LITTER += ["README", "__meta__", "__meta__/a.txt", ".hidden.txt"]
NEAR_LITTER = [
    {"__key__": "__data__/0001", "jpg": b"1"},
    {"__key__": "__a__", "b__": b"2"},
    {"__key__": "Thumbs", "jpg": b"3"},
    {"__key__": "thumbs", "db": b"4"},
]
GOOD = {
    "clean": (CLEAN, SAMPLES),
    "empty": (tar_bytes([]), []),
    "unsorted": (tar_bytes(MEMBERS[::2] + MEMBERS[1::2]), SAMPLES),
    "litter": (
        tar_bytes([entry("d.x", tarfile.DIRTYPE), MEMBERS[0], *((n, b"x") for n in LITTER), *MEMBERS[1:]]),
        SAMPLES,
    ),
    "names near litter": (tar_bytes(members_of(NEAR_LITTER)), NEAR_LITTER),
    "dot slash": (tar_bytes([("./" * (n % 2) + name, data) for n, (name, data) in enumerate(MEMBERS)]), SAMPLES),
    "upper case": (tar_bytes([(name[:7] + name[7:].upper(), data) for name, data in MEMBERS]), SAMPLES),
    "hard link": (linked(tarfile.LNKTYPE, "./d/a.txt"), link_result(b"one")),
    "symlink": (linked(tarfile.SYMTYPE, "a.txt"), link_result(b"one")),
    "link to a skipped file": (linked(tarfile.SYMTYPE, "../LICENSE"), link_result(b"two")),
    "joined": (tar_bytes(MEMBERS[:4]) + tar_bytes([]) + tar_bytes(MEMBERS[4:]), SAMPLES),
    "returning keys": (CLEAN + CLEAN, SAMPLES + SAMPLES),
    "global header": (tar_bytes(MEMBERS, tarfile.PAX_FORMAT, pax_headers={"comment": "x"}), SAMPLES),
    "base-256 size": (with_header(CLEAN, 124, b"\x80" + (1).to_bytes(11, "big")), SAMPLES),
    "v7": (with_header(with_header(CLEAN, 257, bytes(8)), 156, b"\0"), SAMPLES),
    "named like bz2": (tar_bytes([("BZh91.txt", b"x")]), [{"__key__": "BZh91", "txt": b"x"}]),
    **{
        f"long name {format}": (tar_bytes([(f"{LONG}.seg.PNG", b"x")], format), [{"__key__": LONG, "seg.png": b"x"}])
        for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    },
    **{name: (pack(CLEAN[:700]) + pack(CLEAN[700:]), SAMPLES) for name, pack in COMPRESSORS.items()},
    "unsorted gzip": (gzip.compress(tar_bytes(MEMBERS[::2] + MEMBERS[1::2])), SAMPLES),
}
BAD = {
    "zero bytes": (b"", "empty"),
    "cut between samples": (CLEAN[:4096], "truncated"),
    "cut in a header": (CLEAN[:4200], "truncated"),
    "cut in the second of two": (CLEAN + CLEAN[:2048], "truncated"),
    "flipped bit": (flipped(CLEAN, 4098), "checksum"),
    "blanked header": (CLEAN[:4096] + bytes(512) + CLEAN[4608:], "damaged"),
    "rubbish after the end": (CLEAN + b"x" * 600, "damaged"),
    "gzip checksum": (flipped(gzip.compress(CLEAN), len(gzip.compress(CLEAN)) - 6), "checksum"),
    "error page": (b"<html>403 Forbidden</html>" * 40, "not a tar"),
    "field twice": (tar_bytes([("a.txt", b"1"), ("a.TXT", b"2")]), "a.txt.*twice"),
    "link outside": (linked(tarfile.SYMTYPE, "../../etc/passwd"), "outside"),
    "link in a circle": (linked(tarfile.SYMTYPE, "b.txt"), "nowhere"),
    "huge member": (with_header(CLEAN, 124, b"\x80" + (2**60).to_bytes(11, "big")), "limits.member_bytes"),
    "huge header": (with_header(with_header(CLEAN, 156, b"x"), 124, b"%011o" % 2**30), "limits.header_bytes"),
    **{f"cut {name}": (pack(CLEAN)[:-3], "truncated") for name, pack in COMPRESSORS.items()},
}


def by_iteration(source, tmp_path):
    return plain(smr.read(source))


def by_job(source, tmp_path):
    return plain(smr.read(source).write(tmp_path / "out", **INLINE).dataset)


def by_loader(source, tmp_path):
    loader = smr.read(source).loader(1, shuffle=False, workers=0, format="numpy")
    loader = loader if len(loader) else []  # an epoch of no batches is an error
    return plain({name: values[0] for name, values in batch.items()} for batch in loader)


PATHS = pytest.mark.parametrize("path", [by_iteration, by_job, by_loader])
PLACES = pytest.mark.parametrize("place", ["disk", "http"])


@pytest.fixture
def store(tmp_path, request, place):
    def put(data):
        (tmp_path / "shard.tar").write_bytes(data)
        return tmp_path / "shard.tar" if place == "disk" else f"{request.getfixturevalue('web').url}/shard.tar"

    return put


@PATHS
@PLACES
@pytest.mark.parametrize("kind", GOOD)
def test_sound_shards_give_their_samples(kind, path, store, tmp_path):
    data, expected = GOOD[kind]
    assert path(store(data), tmp_path) == expected


@PATHS
@PLACES
@pytest.mark.parametrize("kind", BAD)
def test_bad_shards_give_an_error_with_their_name_and_no_output(kind, path, store, tmp_path):
    data, words = BAD[kind]
    with pytest.raises(smr.ShardmrError, match=rf"shard\.tar.*{words}"):
        path(store(data), tmp_path)
    assert not list(tmp_path.glob("out/*.tar"))


def test_a_function_never_fails_for_a_field_that_comes_later_in_the_shard(tmp_path):
    (tmp_path / "a.tar").write_bytes(GOOD["unsorted"][0])
    needs_both = smr.read(tmp_path / "a.tar").select("cls txt")
    for budget in (0, 100):
        report = needs_both.write(tmp_path / f"out{budget}", max_failures=budget, **INLINE)
        assert (plain(report.dataset), report.failed) == (SAMPLES, 0)


def test_a_one_pass_stream_resolves_links_and_stops_at_disorder(tmp_path):
    for kind in ("hard link", "symlink", "zstd", "returning keys"):
        (tmp_path / "a.tar").write_bytes(GOOD[kind][0])
        assert plain(smr.read(f"pipe:cat {tmp_path}/a.tar")) == GOOD[kind][1]
    (tmp_path / "a.tar").write_bytes(GOOD["unsorted"][0])
    with pytest.raises(smr.ShardmrError, match=r"s00000.*sort"):
        list(smr.read(f"pipe:cat {tmp_path}/a.tar"))


def test_what_is_skipped_is_counted(tmp_path):
    (tmp_path / "a.tar").write_bytes(GOOD["litter"][0])
    assert smr.read(tmp_path / "a.tar").write(tmp_path / "out", **INLINE).skipped == len(LITTER) + 1


def test_a_shard_with_files_and_no_sample_says_so(tmp_path, caplog):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("0001", b"x"), ("0002", b"y")]))
    assert not list(smr.read(tmp_path / "a.tar")) and "no sample. All 2, such as '0001'" in caplog.text


sample_lists = st.lists(
    st.dictionaries(
        st.sampled_from(["txt", "cls", "seg.png"]),
        st.one_of(st.binary(max_size=20), st.sampled_from([511, 512, 513, 20_000, 300_000]).map(lambda n: b"\1" * n)),
        min_size=1,
    ),
    max_size=8,
).flatmap(
    lambda fields: st.sampled_from(["", "é ü/", "a.b/", "d" * 120 + "/"]).map(
        lambda folder: [{"__key__": f"{folder}k{n}", **sample} for n, sample in enumerate(fields)]
    )
)


@given(sample_lists, st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]), st.randoms())
def test_what_tarfile_writes_in_any_order_is_read(tmp_path, samples, format, rng):
    members = members_of(samples)
    rng.shuffle(members)
    (tmp_path / "a.tar").write_bytes(tar_bytes(members, format))
    first_seen = [name for name, _ in members]
    expected = sorted(samples, key=lambda sample: min(first_seen.index(name) for name, _ in members_of([sample])))
    assert plain(smr.read(tmp_path / "a.tar")) == expected


@given(sample_lists.filter(bool), st.sampled_from(["gnu", "pax", "oldgnu"]))
def test_what_gnu_tar_writes_is_read(tmp_path_factory, samples, format):
    folder = tmp_path_factory.mktemp("loose")
    for name, data in members_of(samples):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    subprocess.run(["tar", f"--format={format}", "-cf", f"{folder}.tar", "-C", folder, "."], check=True)
    assert sorted(plain(smr.read(f"{folder}.tar")), key=lambda sample: sample["__key__"]) == samples


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress])
def test_no_cut_before_the_end_reads_as_success_or_yields_a_broken_sample(tmp_path, pack):
    samples = [*captions(range(2)), {"__key__": "k" * 150, "bin": bytes(1536), "txt": b""}, *captions([3])]
    data = tar_bytes(members_of(samples), tarfile.PAX_FORMAT)
    end = -(-len(data.rstrip(b"\0")) // 512) * 512 + 1024
    whole = pack(data[:end])
    path = tmp_path / "a.tar"
    path.write_bytes(whole)
    assert plain(smr.read(path)) == samples
    for cut in reversed(range(len(whole))):
        os.truncate(path, cut)
        got = []
        with pytest.raises(smr.ShardmrError, match=r"a\.tar"):
            got.extend(smr.read(path))
        assert plain(got) == samples[: len(got)]


@given(sample_lists.filter(bool), st.floats(0, 1))
def test_no_cut_of_a_stream_reads_as_success(tmp_path, samples, share):
    data = tar_bytes(members_of(samples), tarfile.GNU_FORMAT)
    (tmp_path / "a.tar").write_bytes(data[: int(share * (len(data.rstrip(b"\0")) + 1000))])
    got = []
    with pytest.raises(smr.ShardmrError, match=r"truncated|empty"):
        got.extend(smr.read(f"pipe:cat {tmp_path}/a.tar"))
    assert plain(got) == samples[: len(got)]


@given(
    st.sampled_from(list(GOOD)),
    st.lists(st.tuples(st.integers(0, 511), st.binary(min_size=1, max_size=12)), max_size=3),
)
def test_any_header_with_a_valid_checksum_gives_samples_or_our_error(tmp_path, kind, edits):
    data = GOOD[kind][0].ljust(512, b"\0")
    for at, value in edits:
        data = with_header(data, at, value[: 512 - at])
    (tmp_path / "a.tar").write_bytes(data)
    try:
        assert all(sample["__key__"] and len(sample) > 2 for sample in smr.read(tmp_path / "a.tar"))
    except smr.ShardmrError as error:
        assert "a.tar" in str(error)
