"""One tar header, in any dialect: v7, ustar, GNU and PAX."""

from functools import cache
from typing import NamedTuple

from isal.isal_zlib import adler32

BLOCK = 512
ZERO_BLOCK = bytes(BLOCK)
END_MARKER = bytes(2 * BLOCK)
GROUP = slice(297, 329)
"""Where a header has its group name."""


class Header(NamedTuple):
    name: bytes
    size: int
    kind: bytes
    link: bytes
    group: bytes


def padded(size: int) -> int:
    return (size + BLOCK - 1) & -BLOCK


def number(field: bytes) -> int:
    """An octal or base-256 number. Raises ValueError for anything else."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip(b" ")
    if digits and not digits.isdigit():
        raise ValueError(field)
    return int(digits or b"0", 8)


def parse(block: bytes) -> Header | None:
    """The header in a block, or None if its checksum or its size is wrong."""
    if len(block) != BLOCK:
        return None
    try:
        stated, size = number(block[148:156]), number(block[124:136])
    except ValueError:
        return None
    summed = block[:148] + b"        " + block[156:]
    unsigned = sum(summed)
    # Some old writers summed signed characters.
    if stated != unsigned and stated != unsigned - 256 * sum(byte > 127 for byte in summed):
        return None
    name = _string(block[:100])
    if block[257:263] == b"ustar\0" and block[345]:
        name = _string(block[345:500]) + b"/" + name
    return Header(name, size, block[156:157], _string(block[157:257]), _string(block[GROUP]))


def parse_pax(data: bytes) -> dict[bytes, bytes]:
    """The records of a PAX header. Raises ValueError if they are malformed."""
    records = {}
    at = 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        name, equals, value = data[space + 1 : end - 1].partition(b"=")
        if end <= space or not equals or data[end - 1 : end] != b"\n":
            raise ValueError(data[at:end])
        records[name] = value
        at = end
    return records


def build(name: bytes, size: int, group: bytes = b"") -> bytes:
    """The header of a file: plain ustar, behind a PAX header if the name or the size needs one."""
    records = b""
    if len(name) > 100:
        records += _pax_record(b"path", name)
    if size >= 8**11:
        records += _pax_record(b"size", b"%d" % size)
    header = _ustar(name[:100], size if size < 8**11 else 0, b"0", group)
    if not records:
        return header
    return _ustar(b"PaxHeader", len(records), b"x") + records.ljust(padded(len(records)), b"\0") + header


# What follows the name is fixed but for the size, the checksum and the kind, so that output bytes repeat.
MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
MTIME = b"00000000000\0"
AFTER_KIND = (bytes(100) + b"ustar\x0000").ljust(BLOCK - 157, b"\0")


def _ustar(name: bytes, size: int, kind: bytes, group: bytes = b"") -> bytes:
    before = name.ljust(100, b"\0") + MODE_AND_OWNER + b"%011o\0" % size + MTIME
    after, total = _after_checksum(kind, group)
    return before + b"%06o\0 " % ((adler32(before, 0) & 0xFFFF) + total) + after  # Adler-32's low half is a byte sum


@cache
def _after_checksum(kind: bytes, group: bytes) -> tuple[bytes, int]:
    after = ((kind + AFTER_KIND)[: GROUP.start - 156] + group).ljust(BLOCK - 156, b"\0")
    return after, 8 * ord(" ") + sum(after)


def _pax_record(name: bytes, value: bytes) -> bytes:
    body = b" " + name + b"=" + value + b"\n"
    length = len(body) + len(str(len(body)))
    return b"%d" % (len(body) + len(str(length))) + body


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]
