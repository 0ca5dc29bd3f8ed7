"""Audio ops for `Dataset.map`. They need the `audio` extra.

Each acts on the sample's audio field, or on the one that `field=` names. It takes a file's bytes or decoded audio, and
gives float32 from -1 to 1: (frames,) for one channel, and otherwise (frames, channels). That array keeps its rate, so
a job can write it to a `flac`, `wav`, `opus`, `ogg` or `mp3` field.

    shardmr.read("speech/").map(shardmr.audio.Decode(rate=16000, mono=True))
"""

import functools
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from shardmr.common.arguments import checked_count, checked_positive
from shardmr.common.errors import UsageError
from shardmr.formats.kinds import ARRAY, Kind, Tag, alias, is_array, tag_of, tagged
from shardmr.transform import Transform, media_field, reading

if TYPE_CHECKING:
    from shardmr.formats.codecs.recordings import Recording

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
        with _opened(sample, field) as recording:
            array, rate = self._read(recording, seed), given["rate"] or recording.rate
            if given["mono"] or array.shape[1] == 1:
                array = array.mean(axis=1) if array.shape[1] > 1 else array[:, 0]
            array = self._fitted(_codec().resample(array, recording.rate, rate), rate)
            tag = Tag(Kind.AUDIO, rate=rate, stored_bits=recording.bits)
            return {**sample, self.to or field: tagged(alias(array), tag)}

    def _read(self, recording: "Recording", seed: int) -> Any:
        return recording.read()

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

    def _read(self, recording: "Recording", seed: int) -> Any:
        count = round(self.seconds * recording.rate)
        return recording.read(random.Random(seed).randint(0, max(recording.frames - count, 0)), count)

    def _fitted(self, array: Any, rate: int) -> Any:
        import numpy as np

        count = round(self.seconds * rate)
        if not self.pad or len(array) >= count:
            return array[:count]
        _codec().check_size(count * math.prod(array.shape[1:]))
        return np.concatenate([array, np.zeros((count - len(array), *array.shape[1:]), array.dtype)])


def duration(sample: Mapping[str, Any], field: str | None = None) -> float:
    """The seconds that `Decode` would give. It is a column: `with_columns(seconds=shardmr.audio.duration)`."""
    with _opened(sample, media_field(sample, field, Kind.AUDIO)) as recording:
        return recording.frames / recording.rate


def rate_of(audio: Any) -> int | None:
    """The rate of decoded audio. None after a function of yours has made another length of it, other than by slicing."""
    return tag.rate if (tag := tag_of(audio)) else None


def with_rate(array: Any, rate: int) -> Any:
    """An array or a tensor of (frames,) or (frames, channels), as audio of this rate."""
    if not is_array(array):
        raise UsageError(f"with_rate takes an array or a tensor, and got a {type(array).__name__}.")
    bits = (tag_of(array) or ARRAY).stored_bits
    return tagged(alias(array), Tag(Kind.AUDIO, rate=checked_count("rate", rate), stored_bits=bits))


@contextmanager
def _opened(sample: Mapping[str, Any], field: str) -> Iterator["Recording"]:
    from shardmr.formats.codecs.recordings import Decoded, open_recording

    with reading(sample, field, Kind.AUDIO) as value:
        if isinstance(value, bytes):
            with open_recording(value) as recording:
                yield recording
        else:
            array, rate = _codec().as_frames(value)
            yield Decoded(array, rate, (tag_of(value) or ARRAY).stored_bits)


@functools.cache
def _codec() -> Any:
    from shardmr.formats.codecs import audio  # loads NumPy

    return audio
