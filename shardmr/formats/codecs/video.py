"""Frames from video files. The measure of all is FFmpeg's plain decode from start to end.

In most files each packet is one frame, and its timestamp gives that frame's place. Then only the packets from the
keyframe before a wanted frame go to the decoder, and what comes out is checked against them. A file that gives any
reason for doubt is decoded from its start.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import numpy as np

from shardmr.common.errors import FieldError
from shardmr.common.settings import limits, past_limit
from shardmr.formats.codecs.arrays import Array
from shardmr.formats.codecs.ffmpeg import RESET_SECONDS, av, codec_of, damaged, format_of, open_track, packets_of

_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mpeg4")
_EMPTY_MPEG4_BYTES = 20  # a packet of at most this size may say that no frame was coded
_SKIPPING = ("h264", "mpeg4")  # no frame can depend on one that these call a non-reference
_REORDERED_FRAMES = 16
_INTERLACED = 2  # FFmpeg's first field order that is neither unknown nor progressive
_KEPT_PIXELS = 2**26

Numbered = Iterator[tuple[int, Any]]


class _NotAsStatedError(Exception):
    """The decoder did not give the frames that the packets stand for."""


class Video:
    """An open file. Frames are numbered in the order in which a plain decode gives them."""

    times: Array
    """When each frame is shown, in seconds."""
    end: float
    clock: Array
    """The same by the file's own timestamps, which go back a little where parts were joined. The sound goes by them."""

    def __init__(self, data: bytes, stream: Any) -> None:
        self._data, self._stream, self._packets = data, stream, packets_of(data, stream)
        self._kept: list[Any] = []
        """The first frames of a plain decode, as many as fit."""
        shown = [at for at, packet in enumerate(self._packets) if not packet.is_discard]
        self._shown = sorted(shown, key=lambda at: self._packets[at].pts) if self._may_seek(shown) else None
        """The packet of each frame, while they can be trusted."""
        if self._shown:
            self._set_times([self._packets[at].pts for at in self._shown], self._packets[self._shown[-1]].duration)
        else:
            self.count_frames()

    def __len__(self) -> int:
        return len(self.times)

    @property
    def seconds(self) -> float:
        return self.end - float(self.times[0])

    def clip(self, choose: Callable[["Video"], Sequence[int]]) -> tuple[Array, Sequence[int]]:
        """Upright RGB, as (frames, height, width, 3), and the frames' numbers, which may repeat.

        `choose` gives those. It is asked again if the video turns out to have other frames than it seemed.
        """
        if self._shown:
            with suppress(_NotAsStatedError, av().FFmpegError):
                return self._pixels(numbers := choose(self), self._from_keyframes(self._shown, set(numbers))), numbers
            self.count_frames()
        return self._pixels(numbers := choose(self), self._from_start(set(numbers))), numbers

    def size(self) -> tuple[int, int]:
        """The upright height and width. Decoding the first frames also tests whether the packets can be trusted."""
        return self.clip(lambda video: [0, min(len(video) - 1, 3)])[0].shape[1:3]

    def count_frames(self) -> None:
        """Decode every frame, and from now on go by those."""
        stamps, pixels, duration = [], 0, None
        self._shown, self._kept = None, []
        for frame in self._plainly_decoded():
            stamps.append(frame.dts if frame.pts is None else frame.pts)
            pixels, duration = pixels + frame.width * frame.height, frame.duration
            self._kept += [frame] * (pixels <= _KEPT_PIXELS)
        if not stamps:
            raise damaged("it shows no frames")
        self._set_times(stamps, duration)

    def _may_seek(self, shown: list[int]) -> bool:
        packets, decoder, codec = self._packets, self._stream.codec_context, codec_of(self._stream)
        stamps = [packet.pts for packet in packets]
        if not shown or None in stamps or len(set(stamps)) < len(stamps) or not packets[0].is_keyframe:
            return False
        if decoder.codec.intra_only:
            return stamps == sorted(stamps)
        self._is_reordered = stamps != sorted(stamps)
        return (
            codec in _FRAME_A_PACKET
            and format_of(self._stream) != "avi"  # which has no times of showing
            and (codec != "mpeg4" or min(packet.size for packet in packets) > _EMPTY_MPEG4_BYTES)
            and (self._is_reordered or not decoder.has_b_frames)  # else the times were made up in stored order
            and min(stamps[at] for at in shown) >= stamps[0]  # else frames may refer to what was cut away
            and getattr(decoder, "field_order", 0) < _INTERLACED  # else each field may be a packet
            and _in_order(stamps) is not None
        )

    def _set_times(self, stamps: Sequence[int | None], last_duration: int | None) -> None:
        """Where timestamps are missing, repeat or jump back, a frame lasts as long as most do."""
        base = float(self._stream.time_base)
        times = np.array(stamps if None in stamps else _in_order(stamps) or stamps, float) * base
        steps = np.diff(times)
        is_sound = steps > 0
        usual = float(np.median(steps[is_sound])) if is_sound.any() else 1 / float(self._stream.guessed_rate or 25)
        self.clock = times
        if not is_sound.all() or math.isnan(times[0]):
            self.clock = np.cumsum([np.nan_to_num(times[0]), *np.where(steps > -RESET_SECONDS, steps, usual)])
            times = np.cumsum([np.nan_to_num(times[0]), *np.where(is_sound, steps, usual)])
        self.times, self.end = times, float(times[-1]) + ((last_duration or 0) * base or usual)

    def _pixels(self, numbers: Sequence[int], frames: Numbered) -> Array:
        if len(numbers) > limits.video_frames:
            raise FieldError(f"a clip of {len(numbers):,} frames is {past_limit('video_frames')}")
        _check_pixels(len(numbers), self._stream.codec_context)
        clip, size = None, dict[str, int]()
        to_rgb = av().video.reformatter.VideoReformatter()
        for number, frame in frames:
            _check_pixels(len(numbers), frame)
            if not size:
                size, tag = {"width": frame.width, "height": frame.height}, frame.side_data.get("DISPLAYMATRIX")
                matrix = np.frombuffer(bytes(tag), np.int32).tolist() if tag else [1, 0, 0, 0, 1]
            pixels = _upright(to_rgb.reformat(frame, format="rgb24", threads=1, **size).to_ndarray(), matrix)
            clip = np.empty((len(numbers), *pixels.shape), np.uint8) if clip is None else clip
            clip[np.equal(numbers, number)] = pixels
        assert clip is not None
        return clip

    def _plainly_decoded(self) -> Iterator[Any]:
        """With a new decoder. A recording that starts between two keyframes has no frames until the next."""
        with open_track(self._data, "video") as stream:
            has_begun = False
            for packet in (*packets_of(self._data, stream), None):
                has_begun = has_begun or packet is None or packet.is_keyframe
                with suppress(*[av().FFmpegError] * (not has_begun)):
                    for frame in stream.decode(packet):
                        if frame.is_corrupt:
                            raise damaged(f"the frame at {frame.time or 0:.2f} s cannot be decoded")
                        yield frame

    def _from_start(self, wanted: set[int]) -> Numbered:
        frames = self._kept if max(wanted) < len(self._kept) else self._plainly_decoded()
        return ((at, frame) for at, frame in zip(range(max(wanted) + 1), frames, strict=False) if at in wanted)

    def _from_keyframes(self, shown: list[int], wanted: set[int]) -> Numbered:
        packets = self._packets
        keyframes = [at for at, packet in enumerate(packets) if packet.is_keyframe]
        key_times, numbers = [packets[at].pts for at in keyframes], {packets[shown[at]].pts: at for at in wanted}
        runs: list[list[int]] = []
        for time in sorted(numbers):
            first, last = keyframes[max(bisect_right(key_times, time) - 1, 0)], shown[numbers[time]]
            if runs and first <= runs[-1][1] + 1:
                runs[-1][1] = max(runs[-1][1], last)
            else:
                runs.append([first, last])
        for first, last in runs:
            yield from ((numbers.pop(own.pts), own) for own in self._run(first, last, numbers) if own.pts in numbers)
        if numbers:
            raise _NotAsStatedError

    def _run(self, first: int, last: int, wanted: dict[int, int]) -> Iterator[Any]:
        """The frames of some packets, of which the first is a keyframe. They must come as their timestamps say."""
        decoder, start = self._stream.codec_context, self._packets[first].pts
        skips = codec_of(self._stream) in _SKIPPING and not decoder.codec.intra_only and self._is_reordered
        ahead = 0 if skips or decoder.codec.intra_only else 2  # which show whether the order was hidden
        # What is shown before a keyframe refers to earlier frames.
        packets = [own for own in self._packets[first : last + 1 + ahead] if own.pts >= start or not first]
        expected = iter(sorted(own.pts for own in packets if not own.is_discard))
        is_first = first > 0
        decoder.flush_buffers()
        for packet in (*packets, None):
            if skips:
                decoder.skip_frame = "DEFAULT" if packet is None or packet.pts in wanted else "NONREF"
            for frame in decoder.decode(packet):
                is_next = frame.pts in expected if skips else frame.pts == next(expected, None)
                if frame.is_corrupt or not is_next or (is_first and not (frame.key_frame and frame.pts == start)):
                    raise _NotAsStatedError
                is_first = False
                yield frame


def _in_order(stamps: Sequence[Any]) -> list[int] | None:
    """The timestamps sorted, if they are distinct and only as far out of order as B-frames make them."""
    order = sorted(range(len(stamps)), key=stamps.__getitem__)
    times = [stamps[at] for at in order]
    is_near = all(abs(at - place) <= 2 * _REORDERED_FRAMES for place, at in enumerate(order))
    return times if is_near and all(earlier < later for earlier, later in pairwise(times)) else None


def _check_pixels(count: int, frame: Any) -> None:
    if count * frame.width * frame.height > limits.video_pixels:
        raise FieldError(
            f"{count:,} frames of {frame.width:,} x {frame.height:,} pixels are {past_limit('video_pixels')}"
        )


def _upright(pixels: Array, matrix: Sequence[int]) -> Array:
    """Turned and mirrored as a display matrix says."""
    across, down = matrix[0], matrix[4]
    if abs(matrix[1]) > abs(across):
        pixels, across, down = pixels.transpose(1, 0, 2), matrix[3], matrix[1]
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


@contextmanager
def open_video(data: bytes) -> Iterator[Video]:
    with open_track(data, "video") as stream:
        yield Video(data, stream)
