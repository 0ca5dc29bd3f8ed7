"""Frames and sound from video files, through FFmpeg.

Frames are found by their packets' timestamps, which takes no decoding and holds for any frame rate. Only the packets
from the keyframe before a wanted frame go to the decoder.
"""

import io
import math
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from shardmr.common.errors import FieldError, import_extra
from shardmr.common.settings import limits, past_limit
from shardmr.common.threads import own_threads
from shardmr.formats.codecs.arrays import Array

# Other formats, such as playlists, would have FFmpeg open the files and URLs that they name.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,aac,flac,mpegts,ogg", "protocol_whitelist": "none"}
_SLACK_SECONDS = 0.25  # between the end of the last packet and the duration that a header states


class NoTrackError(FieldError):
    pass


def av() -> Any:
    return import_extra("av", "video", "Video, and audio in m4a,")


def check_audio_size(samples: int) -> None:
    if samples > limits.audio_samples:
        raise FieldError(f"its {samples:,} audio samples are {past_limit('audio_samples')}")


@contextmanager
def _opened(data: bytes, kind: str) -> Iterator[Any]:
    """The file's first stream of a kind."""
    library = av()
    if (size := _stated_size(data)) > len(data):
        raise _damaged(f"it has {len(data):,} of the {size:,} bytes that its headers promise")
    try:
        with library.open(io.BytesIO(data), "r", container_options=_OPEN_OPTIONS, metadata_errors="replace") as file:
            streams = [
                own
                for own in getattr(file.streams, kind)
                if not own.disposition & library.stream.Disposition.attached_pic
            ]
            if not streams or streams[0].codec_context is None:
                raise NoTrackError(f"it has no {kind} track that FFmpeg can decode.")
            streams[0].codec_context.thread_count = own_threads() or 0
            streams[0].codec_context.options = {
                "err_detect": "explode",
                "max_pixels": str(min(limits.image_pixels, 2**31 - 1)),
            }
            yield streams[0]
    except library.FFmpegError as error:
        raise _damaged(f"{error.strerror}; its {len(data):,} bytes start with {data[:12]!r}") from None


def _stated_size(data: bytes) -> int:
    """Where a file's outermost boxes say that it ends. FFmpeg takes many a cut for the end."""
    at = 0
    if data[4:8] == b"ftyp":
        while re.fullmatch(rb"[a-z]{4}", data[at + 4 : at + 8]):
            size = int.from_bytes(data[at : at + 4], "big")
            size = int.from_bytes(data[at + 8 : at + 16], "big") if size == 1 else size
            if size < 8:  # it reaches to the end
                break
            at += size
    elif data.startswith(b"\x1aE\xdf\xa3"):
        for _ in ("header", "segment"):
            width = 9 - data[at + 4].bit_length() if at + 4 < len(data) else 1
            size = int.from_bytes(data[at + 4 : at + 4 + width], "big") % 2 ** (7 * width)
            at += 4 + width + size * (size != 2 ** (7 * width) - 1)  # all ones stand for "unknown"
    else:
        while (
            data.startswith(b"RIFF", at) and 0 < (size := int.from_bytes(data[at + 4 : at + 8], "little")) < 2**32 - 1
        ):
            at += 8 + size
    return at


def _upright(pixels: Array, matrix: Sequence[int]) -> Array:
    """Turned and mirrored as a display matrix says."""
    across, down = matrix[0], matrix[4]
    if abs(matrix[1]) > abs(across):
        pixels, across, down = pixels.transpose(1, 0, 2), matrix[3], matrix[1]
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


def _packets(stream: Any) -> list[Any]:
    """All of a stream's, after checking that the file is whole."""
    file, lasts, packets = stream.container, {}, []
    for packet in file.demux():
        if packet.size:
            if packet.is_corrupt:
                raise _damaged(f"the packet at byte {packet.pos or 0:,} is not whole")
            if packet.stream_index == stream.index:
                packets.append(packet)
            lasts[packet.stream_index] = packet
    if not packets:
        raise _damaged("it has no frames")
    if file.duration and ("matroska" in file.format.name or len(packets) < stream.frames):
        timed = [own for own in (*lasts.values(), *packets[-32:]) if own.pts is not None]
        end = max((float((own.pts + (own.duration or 0)) * own.time_base) for own in timed), default=math.inf)
        slack = _SLACK_SECONDS if "matroska" in file.format.name else 0.001
        if end < file.duration / 1e6 - slack or (len(packets) < stream.frames and _is_cut(stream)):
            raise _damaged(f"it ends after {len(packets):,} frames and {end:.2f} s, of {file.duration / 1e6:.2f} s")
    return packets


def _is_cut(stream: Any) -> bool:
    """Whether a file's index leads past its end."""
    return any(entry.pos >= stream.container.size for entry in getattr(stream, "index_entries", ())[-1:])


def _damaged(why: str) -> FieldError:
    return FieldError(f"it is damaged, cut short or of another format: {why}. Fetch it again.")


class Video:
    """An open file. Frames are numbered in the order in which they are shown."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._packets = stream, _packets(stream)
        # An AVI file has no times of showing, so its frames can only be counted from the start.
        self._is_timed = stream.container.format.name != "avi" and all(own.pts is not None for own in self._packets)
        shown = [at for at, own in enumerate(self._packets) if not own.is_discard]
        if not shown:
            raise _damaged("it shows no frames")
        if self._is_timed:
            shown.sort(key=lambda at: self._packets[at].pts)
            self.times = np.array([self._packets[at].pts for at in shown]) * float(stream.time_base)
        else:
            self.times = np.arange(len(shown)) / float(stream.average_rate or stream.guessed_rate or 25)
        self._shown = shown
        last = float((self._packets[shown[-1]].duration or 0) * stream.time_base)
        self.end = float(self.times[-1]) + (last or float(np.ptp(self.times)) / max(len(shown) - 1, 1) or 0.04)

    def __len__(self) -> int:
        return len(self._shown)

    @property
    def seconds(self) -> float:
        return self.end - float(self.times[0])

    def frames(self, numbers: Sequence[int]) -> Array:
        """Upright RGB, as (frames, height, width, 3). Numbers may repeat."""
        if len(numbers) > limits.video_frames:
            raise FieldError(f"a clip of {len(numbers):,} frames is {past_limit('video_frames')}")
        self._check_pixels(len(numbers), self._stream.codec_context)
        clip, size = None, dict[str, int]()
        to_rgb = av().video.reformatter.VideoReformatter()
        for number, frame in self._decoded(set(map(int, numbers))):
            self._check_pixels(len(numbers), frame)
            if not size:
                size, tag = {"width": frame.width, "height": frame.height}, frame.side_data.get("DISPLAYMATRIX")
                matrix = np.frombuffer(bytes(tag), np.int32).tolist() if tag else [1, 0, 0, 0, 1]
            pixels = _upright(to_rgb.reformat(frame, format="rgb24", **size).to_ndarray(), matrix)
            clip = np.empty((len(numbers), *pixels.shape), np.uint8) if clip is None else clip
            clip[np.equal(numbers, number)] = pixels
        assert clip is not None
        return clip

    def check(self) -> None:
        """Decode every frame, and keep none."""
        deque(self._decoded(set(range(len(self)))), 0)

    def _check_pixels(self, count: int, frame: Any) -> None:
        if count * frame.width * frame.height > limits.video_pixels:
            raise FieldError(
                f"{count:,} frames of {frame.width:,} x {frame.height:,} pixels are {past_limit('video_pixels')}"
            )

    def _decoded(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        """If the frames cannot be had from their keyframes, decoding from the start decides whether they are damaged."""
        by_time = {self._packets[self._shown[number]].pts: number for number in wanted}
        if self._is_timed and len(by_time) == len(wanted):
            with suppress(av().FFmpegError):
                yield from _taken(self._at_times(by_time), wanted)
        if wanted:
            yield from _taken(self._all(), wanted)
        if wanted:
            raise _damaged(f"frame {min(wanted):,} of {len(self):,} cannot be decoded")

    def _all(self) -> Iterator[tuple[int, Any]]:
        self._stream.codec_context.flush_buffers()
        self._stream.codec_context.skip_frame = "DEFAULT"
        return enumerate(frame for packet in (*self._packets, None) for frame in self._stream.decode(packet))

    def _at_times(self, numbers: dict[int, int]) -> Iterator[tuple[int, Any]]:
        packets, decoder = self._packets, self._stream.codec_context
        keyframes = [at for at, packet in enumerate(packets) if packet.is_keyframe] or [0]
        key_times = [packets[at].pts for at in keyframes]
        runs: list[list[int]] = []
        for time in sorted(numbers):
            first, last = keyframes[max(bisect_right(key_times, time) - 1, 0)], self._shown[numbers[time]]
            if runs and first <= runs[-1][1] + 1:
                runs[-1][1] = max(runs[-1][1], last)
            else:
                runs.append([first, last])
        for first, last in runs:
            decoder.flush_buffers()
            start = packets[first].pts if first else -math.inf  # what is shown before it refers to earlier frames
            for packet in (*(own for own in packets[first : last + 1] if own.pts >= start), None):
                # A frame that no other refers to is decoded only if it is wanted.
                decoder.skip_frame = "DEFAULT" if packet is None or packet.pts in numbers else "NONREF"
                yield from ((numbers.get(frame.pts, -1), frame) for frame in decoder.decode(packet))


def _taken(frames: Iterator[tuple[int, Any]], wanted: set[int]) -> Iterator[tuple[int, Any]]:
    """The wanted frames, whose numbers leave the set."""
    for number, frame in frames:
        if number in wanted and not frame.is_corrupt:
            wanted.remove(number)
            yield number, frame
        if not wanted or number in wanted:
            return


@contextmanager
def open_video(data: bytes) -> Iterator[Video]:
    with _opened(data, "video") as stream:
        yield Video(stream)


def audio_header(data: bytes) -> tuple[int, int, int]:
    """The frames, the rate and the channels of an audio track."""
    with _opened(data, "audio") as stream:
        if stream.duration and stream.container.format.name != "aac":
            return round(stream.duration * stream.time_base * stream.rate), stream.rate, stream.channels
    array, rate = decode_audio(data)
    return len(array), rate, array.shape[1]


def decode_audio(data: bytes, span: tuple[float, float] | None = None) -> tuple[Array, int]:
    """An audio track as (frames, channels), and its rate. A `span` of seconds has silence where the track has none."""
    with _opened(data, "audio") as stream:
        packets, rate, pieces, start = _packets(stream), stream.rate, [], None
        if span:  # a decoder needs some packets to settle
            packets = [
                own for own in packets if own.pts is None or span[0] - 0.5 <= own.pts * own.time_base <= span[1] + 0.1
            ]
        to_float, total = av().AudioResampler("fltp"), 0
        for frame in (frame for packet in (*packets, None) for frame in stream.decode(packet)):
            start, rate = frame.time or 0.0 if start is None else start, frame.rate
            pieces += [own.to_ndarray().T for own in to_float.resample(frame)]
            check_audio_size(total := total + frame.samples * len(frame.layout.channels))
        array = np.concatenate(pieces) if pieces else np.zeros((0, stream.channels), np.float32)
        if stream.duration and not span and "mov" in stream.container.format.name:  # without the encoder's padding
            array = array[: round(stream.duration * stream.time_base * rate)]
    if span:
        count, first = round((span[1] - span[0]) * rate), round((span[0] - (start or 0)) * rate)
        check_audio_size(count * array.shape[1])
        before = min(max(-first, 0), count)
        inside = array[max(first, 0) :][: count - before]
        array = np.pad(inside, ((before, count - before - len(inside)), (0, 0)))
    return np.ascontiguousarray(array), rate
