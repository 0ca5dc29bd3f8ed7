"""The Python code is the oracle: with the kernel, every result and every error is the same."""

import io
import os
import random
import tarfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import entry, mutated, tar_bytes, with_checksums

from shardmr import native
from shardmr.common.errors import ShardmrError
from shardmr.formats.tar import writer
from shardmr.formats.tar.grouping import stream_samples
from shardmr.formats.tar.reader import Scanner
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.loader.stream.dealing import Piece
from shardmr.loader.stream.tar_blocks import Head, Unindexed
from shardmr.storage import index
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard

pytestmark = pytest.mark.skipif(native.tar is None, reason="the tar kernel is not built")

KEYS = ["a", "b", "./c", "d/e", "f.g/h", "__i__/j", "._k", "é", "l" * 97, "m" * 120, "Thumbs", ".n/o", "p/"]
FIELDS = ["txt", "TXT", "cls", "seg.png", "db", "__x__", "q/r.s", ""]
members = st.lists(
    st.tuples(
        st.builds("{}.{}".format, st.sampled_from(KEYS[:2] * 9 + KEYS), st.sampled_from(FIELDS[:1] * 4 + FIELDS)),
        st.sampled_from([b"", b"x", bytes(512), b"y" * 700]),
    ),
    max_size=5,
)


def same_both_ways(function, *arguments):
    def outcome():
        try:
            return function(*arguments)
        except (ShardmrError, ValueError) as error:
            return repr(error)

    with mock.patch.object(native, "tar", None):
        expected = outcome()
    assert outcome() == expected
    return expected


def streamed(data, size=3000):
    pieces = [b"", *(data[at : at + size] for at in reversed(range(0, len(data), size)))]
    samples = stream_samples(Scanner(lambda size: pieces.pop() if pieces else b"", "shard"), "shard", once=False)
    return [*map(typed, samples)]


def typed(sample):
    return {name: (type(value), repr(value)) for name, value in sample.items()}


def indexed(path):
    location = Location(str(path))
    return index._scan(StoredShard(location, location.stat()))


def blocks_of(path, size):
    shard = StoredShard(location := Location(str(path)), location.stat())
    blocks = Unindexed(shard, Head(shard), None).blocks(Piece(0, 0, 1, 1), 0, None, lambda: size)
    return [block._replace(failures=[own.caught.summary for own in block.failures]) for block in blocks]


def compare(data, path):
    path.write_bytes(data)
    same_both_ways(indexed, path)
    end = len(data.rstrip(b"\0"))
    same_both_ways(lambda: typed(SampleParser()(data[: end + -end % 512], "shard")))
    same_both_ways(lambda: list(Scanner((file := io.BytesIO(data)).read, "", skip=lambda n: len(file.read(n)))))
    same_both_ways(streamed, data, 9000)
    for size in (2560, 5120, 7168):
        same_both_ways(blocks_of, path, size)
    return same_both_ways(streamed, data)


@given(members, st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_reading_and_indexing_agree_with_python(tmp_path_factory, members, format):
    compare(tar_bytes(members, format), tmp_path_factory.getbasetemp() / "kernel.tar")


@given(st.lists(st.tuples(st.integers(0, 6), members), max_size=4), st.booleans())
def test_runs_of_plain_samples_between_any_members_agree_with_python(tmp_path_factory, stretches, is_timed):
    made = []
    for number, (count, others) in enumerate(stretches):
        made += [(f"{key}.{field}", b"x") for key in [*range(number, number + count), "a"] for field in ("txt", "cls")]
        made += others
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in made:
            (info := tarfile.TarInfo(name)).size, info.mtime = len(data), 1.5 if is_timed else 1
            tar.addfile(info, io.BytesIO(data))
    compare(file.getvalue(), tmp_path_factory.getbasetemp() / "kernel.tar")


def test_mutated_tars_agree_with_python(tmp_path):
    rng, failed = random.Random(0), 0
    plain = [("a.txt", b"x" * 20), ("a.cls", b"1"), ("b.txt", b"y" * 600)]
    timed = entry("a.empty", tarfile.REGTYPE)
    timed.mtime = 1700000000.5
    files = [tar_bytes(plain[:2]), tar_bytes(plain), tar_bytes([timed, *plain], tarfile.PAX_FORMAT)]
    files.append(writer.pack({"__key__": "a", "score": 0.5, "lang": "en"})[2] + bytes(1024))
    for _ in range(rounds := int(os.environ.get("FUZZ_ROUNDS", 500))):
        data = with_checksums(mutated(rng.choice(files)[:5632], rng))
        failed += isinstance(compare(data, tmp_path / "shard.tar"), str)
    assert 0.1 * rounds < failed < 0.9 * rounds
    run = b"".join(writer.pack({"__key__": key, "score": 0.5})[2] for key in "abcd") + bytes(1024)
    for _ in range(rounds // 4):
        compare(with_checksums(mutated(run, rng)), tmp_path / "shard.tar")


@given(st.sampled_from(KEYS), st.dictionaries(st.sampled_from(FIELDS), st.binary(max_size=600) | st.text(max_size=3)))
def test_writing_agrees_with_python(key, fields):
    same_both_ways(writer.pack, {"__key__": key, **fields})
