"""Tells from a media file's own framing that it was cut short. FFmpeg takes each of these cuts for the end."""

import re
import struct
import zlib
from collections.abc import Iterator

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
MATROSKA = b"\x1aE\xdf\xa3"
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](....)(....)", re.DOTALL)  # its packets and bytes


def why_cut(data: bytes) -> str | None:
    if data.startswith(b"OggS"):
        return _ogg_fault(data)
    size = _stated_size(data)
    return f"it has {len(data):,} of the {size:,} bytes that its headers promise" if size > len(data) else None


def ends_in_zeros(data: bytes, end: int) -> bool:
    """Whether zeros run from within the last packet, which stops at `end`, until far past it."""
    return len(data) - end > 256 and data.endswith(bytes(len(data) - end + 16))


def _stated_size(data: bytes) -> int:
    """Where a file says that it ends, or 0."""
    if len(data) < 28:
        return 0
    if data[4:8] == b"ftyp":
        return _end_of_mp4_index(data)
    if data.startswith(MATROSKA):
        return _end_of_matroska(data)
    if data.startswith(b"RF64"):
        return int.from_bytes(data[20:28], "little") + 7  # as below, a last byte of padding may be missing
    if data.startswith(b"riff"):  # Wave64
        return size - 7 if (size := int.from_bytes(data[16:24], "little")) < 2**62 else 0
    if data.startswith((b"FORM", b"RIFX")):
        return 0 if _is_stand_in(size := int.from_bytes(data[4:8], "big")) else size + 7
    if data[8:12] == b"WAVE":
        return _end_of_wav(data)
    at = 0
    while data.startswith(b"RIFF", at) and not _is_stand_in(size := int.from_bytes(data[at + 4 : at + 8], "little")):
        at += 8 + size
    return at


def _is_stand_in(size: int) -> bool:
    """A program that writes to a pipe cannot know the size. It states 0, or about the largest number that fits."""
    return size == 0 or any(abs(size - largest) <= 2**17 for largest in (0x7F000000, 2**31, 2**32))


def wav_samples(data: bytes) -> tuple[int, int]:
    """Where a WAV's samples start, and how many bytes it states for them."""
    at = 12
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data":
            return at + 8, size
        at += 8 + size + size % 2
    return 0, 0


def _end_of_wav(data: bytes) -> int:
    """Many writers get one of the two sizes wrong, or count the header in. Only a cut leaves both too large."""
    whole, (start, size) = int.from_bytes(data[4:8], "little"), wav_samples(data)
    is_unsure = _is_stand_in(size) or len(data) in (size, size + 8, whole + 8)
    return 0 if is_unsure else start + size


def is_mp3_cut(data: bytes, start: int, packets: int) -> bool:
    """By a Xing header near the first packet's `start`, which may count itself. Without one, FFmpeg only estimates."""
    found = _XING.search(data, max(start - 1500, 0), start + 64)
    return bool(
        found and (int.from_bytes(found[1], "big") > packets + 1 or int.from_bytes(found[2], "big") > len(data))
    )


def _end_of_mp4_index(data: bytes) -> int:
    """The end of the last box that lists samples. FFmpeg tells whether the samples themselves are there."""
    at = end = 0
    while at + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        size = int.from_bytes(data[at + 8 : at + 16], "big") if size == 1 else size
        if size < 8:  # it reaches to the end
            break
        at += size
        end = at if name in (b"moov", b"moof") else end
    return end


def _end_of_matroska(data: bytes) -> int:
    at = 0
    for _ in ("header", "segment"):
        width = 9 - data[at + 4].bit_length() if at + 4 < len(data) else 1
        size = int.from_bytes(data[at + 4 : at + 4 + width], "big") % 2 ** (7 * width)
        at += 4 + width + size * (size != 2 ** (7 * width) - 1)  # all ones stand for "unknown"
    return at


def _ogg_fault(data: bytes) -> str | None:
    """FFmpeg passes over a page that fails its checksum, and only logs that."""
    is_whole = all(page == sealed(page) for page in ogg_pages(data))
    return None if is_whole else "an Ogg page is not whole, or fails its checksum"


def ogg_pages(data: bytes) -> Iterator[bytes]:
    at = 0
    while (at := data.find(b"OggS\0", at)) >= 0:
        body = at + 27 + sum(data[at + 26 : at + 27])
        yield data[at : (at := body + sum(data[at + 27 : body]))]


def sealed(page: bytes) -> bytes:
    """An Ogg page with its checksum, which is zlib's CRC with the bits the other way round, and no inversions."""
    crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return page[:22] + crc.to_bytes(4, "big").translate(_REVERSED_BITS) + page[26:]
