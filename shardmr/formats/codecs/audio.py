"""Audio files to float32 and back, through libsndfile. Its formats get the checks for a cut that it leaves out."""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import FieldError, import_extra
from shardmr.formats.codecs import video
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.kinds import ARRAY, tag_of

_WRITTEN = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "opus": ("OGG", "OPUS"),
    "ogg": ("OGG", "VORBIS"),
    "mp3": ("MP3", None),
}
_DEEP_SUBTYPES = {"PCM_24": 24, "ALAC_20": 24, "ALAC_24": 24, "PCM_32": 32, "FLOAT": 32, "DOUBLE": 32}
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
_UNKNOWN_SIZES = (0, 0x7FFFFFFF, 0x7FFFF000, 0xFFFFFFFF)  # what programs that write to a pipe put in a WAV header
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_WRITE_FRAMES = 2**15  # libsndfile's Vorbis encoder puts each write on the stack
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", re.DOTALL)  # with the MP3's number of bytes


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int


def soundfile() -> Any:
    return import_extra("soundfile", "audio", "Audio")


def header(data: bytes) -> Header:
    if _needs_ffmpeg(data):
        return Header(*video.audio_header(data))
    with _opened(data) as file:
        found = Header(file.frames, file.samplerate, file.channels)
    return Header(*video.audio_header(data)) if _lacks_length(found.frames) else found


def decode(data: bytes, span_of: Callable[[Header], tuple[int, int]] | None = None) -> tuple[Array, int]:
    """(frames, channels), and the rate. `span_of` gives the first frame that is wanted, and how many."""
    if not _needs_ffmpeg(data):
        with _opened(data) as file:
            if not _lacks_length(file.frames):
                found = Header(file.frames, file.samplerate, file.channels)
                start, count = span_of(found) if span_of else (0, found.frames)
                return _read(file, data, start, min(count, found.frames - start)), found.rate
    array, rate = video.decode_audio(data)
    start, count = span_of(Header(len(array), rate, array.shape[1])) if span_of else (0, len(array))
    return array[start : start + count], rate


def stored_bits(data: bytes) -> int | None:
    """24 or 32, if a file keeps more than 16 bits of each value."""
    if data.startswith(b"fLaC") and len(data) > 22:  # as a rule it has 16, which its first block tells quickly
        return 24 if (data[20] & 1) * 16 + (data[21] >> 4) >= 16 else None
    if _needs_ffmpeg(data) or data.startswith(b"OggS") or data[:1] == b"\xff":
        return None
    with soundfile().SoundFile(io.BytesIO(data)) as file:
        return _DEEP_SUBTYPES.get(file.subtype)


def _read(file: Any, data: bytes, start: int, count: int) -> Array:
    video.check_audio_size(count * file.channels)
    # These decoders give other values just after a seek, and soundfile seeks again after every read.
    lead = min(start, file.samplerate) if file.format in ("MP3", "OGG") else 0
    if start > lead:
        file.seek(start - lead)
    array = file.read(lead + count, "float32", always_2d=True)[lead:]
    is_estimate = file.format == "MP3" and not re.search(b"Xing|Info", data[(tag := _id3_size(data)) : tag + 200])
    if len(array) < count and not is_estimate:
        raise _cut(f"it has {start + len(array):,} of the {file.frames:,} frames that its header promises")
    return array


def resample(array: Array, rate: int, wanted: int) -> Array:
    video.check_audio_size(array.size * wanted // rate)
    return array if rate == wanted else import_extra("soxr", "audio", "Resampling").resample(array, rate, wanted)


def as_frames(value: Any) -> tuple[Array, int]:
    """Decoded audio as (frames, channels), and its rate."""
    if not (tag := tag_of(value)) or not tag.rate:
        raise FieldError("its rate is not known. Give it one with shardmr.audio.with_rate(array, rate).")
    array = as_array(value)
    if array.ndim not in (1, 2) or (array.ndim == 2 and array.shape[1] > max(len(array), 8)):
        raise FieldError(f"its shape is {array.shape}. Give (frames,) or (frames, channels).")
    if array.dtype.kind != "f" and array.dtype != np.int16:
        raise FieldError(f"its dtype is {array.dtype}. Give int16, or floats from -1 to 1.")
    array = array / np.float32(2**15) if array.dtype == np.int16 else array.astype(np.float32, copy=False)
    return array[:, None] if array.ndim == 1 else array, tag.rate


def encode(value: Any, extension: str) -> bytes:
    if extension not in _WRITTEN:
        raise FieldError(
            f"shardmr does not write {extension}. Rename the field to end in one of {', '.join(_WRITTEN)}."
        )
    (array, rate), (kind, subtype) = as_frames(value), _WRITTEN[extension]
    if not len(array) and kind != "WAV":
        raise FieldError("it has no frames. Filter the sample out.")
    if not (peak := np.abs(array).max(initial=0)) <= 2:  # a filter or a lossy codec overshoots a little
        raise FieldError(f"its values reach {peak}, and must lie from -1 to 1. Scale them.")
    if subtype == "OPUS":
        array = resample(array, rate, rate := next((own for own in _OPUS_RATES if own >= rate), _OPUS_RATES[-1]))
    if subtype == "PCM_16" and (bits := (tag_of(value) or ARRAY).stored_bits):
        subtype = "FLOAT" if (bits, kind) == (32, "WAV") else "PCM_24"
    if subtype == "PCM_24":
        array = np.rint(array * 2.0**23).clip(-(2**23), 2**23 - 1).astype(np.int32) << 8
    if subtype == "PCM_16":
        array = np.rint(array * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16)
    with soundfile().SoundFile(buffer := io.BytesIO(), "w", rate, array.shape[1], subtype, format=kind) as file:
        for start in range(0, len(array), _WRITE_FRAMES):
            file.write(array[start : start + _WRITE_FRAMES])
    if subtype == "FLOAT" and (at := buffer.getvalue().find(b"PEAK", 0, 100)) > 0:  # which has the time of writing
        buffer.getbuffer()[at + 12 : at + 16] = bytes(4)
    # An Ogg stream gets a random serial number, and a job's bytes must repeat.
    return (
        b"".join(_sealed(page[:14] + bytes(4) + page[18:]) for page in _ogg_pages(buffer.getvalue()))
        if kind == "OGG"
        else buffer.getvalue()
    )


def _needs_ffmpeg(data: bytes) -> bool:
    is_aac = data[:2] in (b"\xff\xf1", b"\xff\xf9")
    return is_aac or data[4:8] == b"ftyp" or data.startswith(b"\x1aE\xdf\xa3") or data[8:12] == b"AVI "


def _lacks_length(frames: int) -> bool:
    return frames >= 2**62


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    if data.startswith(b"RIFF"):
        _check_wav(data)
    elif data.startswith(b"OggS"):
        pages = list(_ogg_pages(data))
        if not pages[-1][5] & 4 or any(page != _sealed(page) for page in pages):
            raise _cut("an Ogg page fails its checksum, or the last is missing")
        if any(page[5] & 4 and later[5] & 2 for page, later in pairwise(pages)):
            raise _joined()
    elif data.startswith((b"FORM", b"RF64")):
        (size,) = struct.unpack_from(">4xI" if data[0] == ord("F") else "<20xQ", data.ljust(28))
        if size + 8 > len(data) + 1 and size not in _UNKNOWN_SIZES:  # a last byte of padding may be missing
            raise _cut(f"it has {len(data):,} of the {size + 8:,} bytes that its header promises")
    elif xing := _XING.search(data, tag := _id3_size(data), tag + 64):
        end = tag + int.from_bytes(xing[1], "big")
        if end > xing.end() and re.match(rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", data[end : end + 3]):
            raise _joined()
    library = soundfile()
    try:
        with library.SoundFile(io.BytesIO(data)) as file:
            yield file
    except library.LibsndfileError as error:
        raise _cut(f"{error.error_string.rstrip('.')}; its {len(data):,} bytes start with {data[:12]!r}") from None


def _check_wav(data: bytes) -> None:
    at = 12
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data":
            if size > len(data) - at - 8 and size not in _UNKNOWN_SIZES:
                raise _cut(f"it has {len(data) - at - 8:,} of the {size:,} bytes that its header promises")
            return
        at += 8 + size + size % 2


def _id3_size(data: bytes) -> int:
    return 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0


def _ogg_pages(data: bytes) -> Iterator[bytes]:
    at = 0
    while data.startswith(b"OggS", at):
        body = at + 27 + sum(data[at + 26 : at + 27])
        if (end := body + sum(data[at + 27 : body])) > len(data):
            raise _cut("its last Ogg page is not whole")
        yield data[at:end]
        at = end


def _sealed(page: bytes) -> bytes:
    """An Ogg page with its checksum, which is zlib's CRC with the bits the other way round, and no inversions."""
    crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return page[:22] + crc.to_bytes(4, "big").translate(_REVERSED_BITS) + page[26:]


def _cut(why: str) -> FieldError:
    return FieldError(f"it is damaged, cut short or no audio: {why}. Fetch it again.")


def _joined() -> FieldError:
    return FieldError("it is several files end to end, and only the first could be read. Encode it again as one.")
