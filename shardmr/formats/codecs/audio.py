"""Decoded audio: its limits, resampling, and writing it through libsndfile. `recordings` reads files."""

import io
from typing import Any

import numpy as np

from shardmr.common.errors import FieldError, import_extra
from shardmr.common.settings import limits, past_limit
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.codecs.cuts import ogg_pages, sealed
from shardmr.formats.kinds import ARRAY, tag_of

_WRITTEN = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "opus": ("OGG", "OPUS"),
    "ogg": ("OGG", "VORBIS"),
    "mp3": ("MP3", None),
}
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
_WRITE_FRAMES = 2**15  # libsndfile's Vorbis encoder puts each write on the stack


def soundfile() -> Any:
    return import_extra("soundfile", "audio", "Audio")


def check_size(samples: int) -> None:
    if samples > limits.audio_samples:
        raise FieldError(f"its {samples:,} audio samples are {past_limit('audio_samples')}")


def opus_rate(rate: int) -> int:
    return next((own for own in _OPUS_RATES if own >= rate), _OPUS_RATES[-1])


def resample(array: Array, rate: int, wanted: int) -> Array:
    check_size(array.size * wanted // rate)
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
        array = resample(array, rate, rate := opus_rate(rate))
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
        b"".join(sealed(page[:14] + bytes(4) + page[18:]) for page in ogg_pages(buffer.getvalue()))
        if kind == "OGG"
        else buffer.getvalue()
    )
