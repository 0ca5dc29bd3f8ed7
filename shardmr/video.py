"""Video ops for `Dataset.map`, and columns for `with_columns`. They need the `video` extra.

An op takes the sample's video field, or the one that `field=` names, and decodes only what its clip needs. It gives
upright uint8 (frames, height, width, 3). Image ops then treat all the frames alike, and a loader makes NCTHW tensors.

    shardmr.read("videos/").map(shardmr.video.RandomClip(16, stride=4)).map(shardmr.image.RandomResizedCrop(224))
"""

import functools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from shardmr.common.arguments import checked_count, checked_positive
from shardmr.common.errors import FieldError, UsageError
from shardmr.common.settings import limits, past_limit
from shardmr.formats.kinds import Kind, Tag, tagged
from shardmr.transform import Transform, media_field, reading

__all__ = ["Clip", "RandomClip", "duration", "frame_count", "frame_rate", "size"]


@dataclass(frozen=True, repr=False)
class Clip(Transform):
    """`frames` frames, spread evenly from the video's first to its last. In a shorter video some of them repeat.

    `to` names another field for the clip. `audio` names a field for the sound from its first frame to the end of its last.
    """

    frames: int
    _: KW_ONLY
    field: str | None = None
    to: str | None = None
    audio: str | None = None

    def __post_init__(self) -> None:
        _codec().av()
        if checked_count("frames", self.frames) > limits.video_frames:
            raise UsageError(f"frames={self.frames:,} is {past_limit('video_frames')}")

    def _seeded(self, sample: Any, seed: int) -> Any:
        field, sound = media_field(sample, self.field, Kind.VIDEO), {}
        with _opened(sample, field) as (video, data):
            clip, numbers = video.clip(lambda video: self._numbers(video, seed))
            if self.audio:
                from shardmr.formats.codecs.recordings import sound_during

                begin, end = self._span(video, numbers)
                array, rate = sound_during(data, video.clock[numbers[0]], video.clock[numbers[0]] + end - begin)
                sound[self.audio] = tagged(array[:, 0] if array.shape[1] == 1 else array, Tag(Kind.AUDIO, rate=rate))
        return {**sample, self.to or field: tagged(clip, Tag(Kind.VIDEO)), **sound}

    def _numbers(self, video: Any, seed: int) -> list[int]:
        last = len(video) - 1
        return [round(at * last / (self.frames - 1)) for at in range(self.frames)] if self.frames > 1 else [last // 2]

    def _span(self, video: Any, numbers: list[int]) -> tuple[float, float]:
        following = max(numbers) + 1
        return video.times[numbers[0]], video.times[following] if following < len(video) else video.end


@dataclass(frozen=True, repr=False)
class RandomClip(Clip):
    """`frames` frames from a random start: every `stride`-th, or with `rate` those on screen so many times a second.

    A video that is too short starts at its first frame. Then `short` says what follows its end: "repeat" its last
    frame, "loop" from its first, or "error" for a failed sample.
    """

    stride: int = 1
    _: KW_ONLY
    rate: float | None = None
    short: Literal["repeat", "loop", "error"] = "repeat"
    seed: int = 0
    _is_random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if checked_count("stride", self.stride) > 1 and self.rate is not None:
            raise UsageError("stride counts frames, and rate goes by time. Give one of them.")
        if self.rate is not None:
            checked_positive("rate", self.rate)
        if self.short not in ("repeat", "loop", "error"):
            raise UsageError(f'short={self.short!r} must be "repeat", "loop" or "error".')

    def _numbers(self, video: Any, seed: int) -> list[int]:
        import numpy as np

        # Without a rate, the frames' numbers stand for their times.
        times, end = (video.times, video.end) if self.rate else (np.arange(len(video)), len(video))
        offsets = np.arange(self.frames) * (1 / self.rate if self.rate else self.stride) + 1e-6
        starts = int(np.searchsorted(times, end - offsets[-1]))
        if not starts and self.short == "error":
            raise FieldError(
                f"its {len(video):,} frames in {video.seconds:.2f} s are too few for {self!r}. Leave it out with where."
            )
        offsets = offsets % (end - times[0]) if self.short == "loop" else offsets
        moments = times[random.Random(seed).randrange(max(starts, 1))] + offsets
        return (np.searchsorted(times, moments, "right") - 1).tolist()

    def _span(self, video: Any, numbers: list[int]) -> tuple[float, float]:
        start, end = super()._span(video, numbers)
        return start, start + self.frames / self.rate if self.rate else end


def frame_count(sample: Mapping[str, Any], field: str | None = None) -> int:
    """The video's number of frames. As a rule only the first few are decoded."""
    return _measured(sample, field)[0]


def frame_rate(sample: Mapping[str, Any], field: str | None = None) -> float:
    """The video's frames a second, on average."""
    count, seconds, _ = _measured(sample, field)
    return round(count / seconds, 6)


def duration(sample: Mapping[str, Any], field: str | None = None) -> float:
    """The seconds from the video's first frame to the end of its last."""
    return round(_measured(sample, field)[1], 6)


def size(sample: Mapping[str, Any], field: str | None = None) -> tuple[int, int]:
    """The video's upright height and width."""
    return _measured(sample, field)[2]


def _measured(sample: Mapping[str, Any], field: str | None) -> tuple[int, float, tuple[int, int]]:
    with _opened(sample, field) as (video, _):
        upright = video.size()  # first, since it may correct the others
        return len(video), video.seconds, upright


@contextmanager
def _opened(sample: Mapping[str, Any], field: str | None) -> Iterator[tuple[Any, bytes]]:
    with reading(sample, media_field(sample, field, Kind.VIDEO), Kind.VIDEO) as data:
        if not isinstance(data, bytes):
            raise FieldError("it is decoded already. Put this before the op that takes a clip, or give that to=.")
        with _codec().open_video(data) as video:
            yield video, data


@functools.cache
def _codec() -> Any:
    from shardmr.formats.codecs import video  # loads NumPy

    return video
