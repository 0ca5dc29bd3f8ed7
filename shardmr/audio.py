"""Audio ops for `Dataset.map`. They need the `audio` extra, and for m4a and the sound of videos the `video` extra.

Each acts on the sample's audio field, or on the one that `field=` names. It takes a file's bytes or decoded audio, and
gives float32 from -1 to 1: (frames,) for one channel, and otherwise (frames, channels). That array keeps its rate, so
a job can write it to a `flac`, `wav`, `opus`, `ogg` or `mp3` field.

    shardmr.read("speech/").map(shardmr.audio.Decode(rate=16000, mono=True))
"""

import functools
import math
import random
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from shardmr.common.arguments import checked_count, checked_positive
from shardmr.common.errors import UsageError
from shardmr.formats.kinds import ARRAY, Kind, Tag, alias, is_array, tag_of, tagged
from shardmr.transform import Transform, media_field, reading

__all__ = ["Decode", "RandomSegment", "duration", "rate_of", "with_rate"]


@dataclass(frozen=True, repr=False)
class _AudioOp(Transform):
    _: KW_ONLY
    field: str | None = None
    to: str | None = None

    def __post_init__(self) -> None:
        _codec().soundfile()
        if (rate := vars(self)["rate"]) is not None:
            checked_count("rate", rate)

    def _seeded(self, sample: Any, seed: int) -> Any:
        field, given = media_field(sample, self.field, Kind.AUDIO), vars(self)
        with reading(sample, field, Kind.AUDIO) as value:
            array, rate = self._read(value, seed)
            array = (
                array.mean(axis=1)
                if given["mono"] and array.shape[1] > 1
                else array[:, 0]
                if array.shape[1] == 1
                else array
            )
            array = _codec().resample(array, rate, rate := given["rate"] or rate)
            bits = _codec().stored_bits(value) if isinstance(value, bytes) else (tag_of(value) or ARRAY).stored_bits
            tag = Tag(Kind.AUDIO, rate=rate, stored_bits=bits)
            return {**sample, self.to or field: tagged(alias(self._fitted(array, rate)), tag)}

    def _read(self, value: Any, seed: int) -> tuple[Any, int]:
        return _codec().decode(value) if isinstance(value, bytes) else _codec().as_frames(value)

    def _fitted(self, array: Any, rate: int) -> Any:
        return array


@dataclass(frozen=True, repr=False)
class Decode(_AudioOp):
    """Decode the audio, resample it to `rate`, and with `mono` average its channels. `to` names another field for it."""

    rate: int | None = None
    mono: bool = False


@dataclass(frozen=True, repr=False)
class RandomSegment(_AudioOp):
    """As `Decode`, for `seconds` from a random place. Shorter audio gets silence at its end, unless `pad=False`."""

    seconds: float
    _: KW_ONLY
    rate: int | None = None
    mono: bool = False
    pad: bool = True
    seed: int = 0
    _is_random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_positive("seconds", self.seconds)

    def _read(self, value: Any, seed: int) -> tuple[Any, int]:
        def span_of(header: Any) -> tuple[int, int]:
            count = round(self.seconds * header.rate)
            return random.Random(seed).randint(0, max(header.frames - count, 0)), count

        if isinstance(value, bytes):
            return _codec().decode(value, span_of)
        array, rate = _codec().as_frames(value)
        start, count = span_of(_codec().Header(len(array), rate, array.shape[1]))
        return array[start : start + count], rate

    def _fitted(self, array: Any, rate: int) -> Any:
        import numpy as np

        count = round(self.seconds * rate)
        if not self.pad or len(array) >= count:
            return array[:count]
        _codec().video.check_audio_size(count * math.prod(array.shape[1:]))
        return np.concatenate([array, np.zeros((count - len(array), *array.shape[1:]), array.dtype)])


def duration(sample: Mapping[str, Any], field: str | None = None) -> float:
    """The audio's seconds, from its header. It is a column: `with_columns(seconds=shardmr.audio.duration)`."""
    with reading(sample, media_field(sample, field, Kind.AUDIO), Kind.AUDIO) as value:
        if isinstance(value, bytes):
            frames, rate, _ = _codec().header(value)
            return frames / rate
        array, rate = _codec().as_frames(value)
        return len(array) / rate


def rate_of(audio: Any) -> int | None:
    """The rate of decoded audio. None after a function of yours has made another length of it, other than by slicing."""
    return tag.rate if (tag := tag_of(audio)) else None


def with_rate(array: Any, rate: int) -> Any:
    """An array or a tensor of (frames,) or (frames, channels), as audio of this rate."""
    if not is_array(array):
        raise UsageError(f"with_rate takes an array or a tensor, and got a {type(array).__name__}.")
    bits = (tag_of(array) or ARRAY).stored_bits
    return tagged(alias(array), Tag(Kind.AUDIO, rate=checked_count("rate", rate), stored_bits=bits))


@functools.cache
def _codec() -> Any:
    from shardmr.formats.codecs import audio  # loads NumPy

    return audio
