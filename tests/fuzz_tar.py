"""Fuzz the tar reader: `pip install atheris`, then `python tests/fuzz_tar.py -max_total_time=600`.

Any exception that is not ours is a finding, and so is a difference between the one-pass and the two-pass reader.
"""

import io
import sys
import tarfile
import tempfile
from pathlib import Path

import atheris
from support import entry, tar_bytes, with_checksums

with atheris.instrument_imports(include=["shardmr.formats"]):
    from shardmr.common.errors import ShardmrError
    from shardmr.formats import compression
    from shardmr.formats.tar.grouping import MemberTable, stream_samples
    from shardmr.formats.tar.reader import Scanner


def one_pass(data, once):
    kind, chunks = compression.sniff([data])
    reader = compression.ChunkReader(compression.decompress(chunks, kind, "fuzz"))
    return list(stream_samples(Scanner(lambda size: reader.read(min(size, 2048)), "fuzz"), "", once=once))


def two_pass(data):
    file = io.BytesIO(data)
    table = MemberTable(Scanner(file.read, "fuzz", skip=lambda count: len(file.read(min(count, len(data))))))
    return list(table.samples(lambda size, offset: data[offset : offset + size], ""))


def attempt(read, *arguments):
    try:
        return read(*arguments)
    except ShardmrError:
        return None


def check(data):
    for variant in (data, with_checksums(data)):
        attempt(one_pass, variant, True)
        streamed, regrouped = attempt(one_pass, variant, False), attempt(two_pass, variant)
        assert streamed is None or compression.by_content(variant) or streamed == regrouped


def write_seeds(folder):
    members = [("d/a.txt", b"one"), ("b.cls", b"1"), ("d/a.cls", b"2"), ("n" * 120 + ".txt", b"")]
    links = [entry("c.txt", tarfile.LNKTYPE, "d/a.txt"), entry("d/e.txt", tarfile.SYMTYPE, "../b.cls")]
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        for number, some in enumerate([members[:2], members[1:], members + links]):
            data = tar_bytes(some, format).rstrip(b"\0")
            data += bytes(-len(data) % 512 + 1024)
            (folder / f"{format}{number}").write_bytes(data)
    for kind in ("gzip", "zstd", "bz2", "xz"):
        packer = compression.compressor(kind)
        (folder / kind).write_bytes(packer.compress(data) + packer.flush())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        write_seeds(Path(corpus))
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
