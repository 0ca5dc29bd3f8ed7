"""Sound from audio and video files, as float32 (frames, channels). The measure of all is FFmpeg's plain decode.

No stated length is believed. It only shows that a file was cut.
"""

import functools
import io
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import numpy as np

from shardmr.formats.codecs import audio, cuts
from shardmr.formats.codecs.arrays import Array
from shardmr.formats.codecs.ffmpeg import RESET_SECONDS, av, codec_of, damaged, format_of, open_track, packets_of

_PLAIN_WAV = {"PCM_U8": None, "PCM_16": None, "ALAW": None, "ULAW": None, "PCM_24": 24, "PCM_32": 32, "FLOAT": 32}
_SEEKABLE = ("flac", "mp3", "vorbis", "opus")
"""These forget their past within `_LEAD_SECONDS`. AAC, for one, does not: its noise goes on from the start."""
_LEAD_SECONDS = 1.5
_SHORT_SECONDS = 8 * _LEAD_SECONDS
_STAND_IN_FRAMES = 2**28
_EDGE_PACKETS, _PAGE_PACKETS = 8, 260
_GAP_SECONDS = 0.01  # timestamps in Matroska are only good to a millisecond
_RESAMPLING_FRAMES, _LONGEST_PACKET = 512, 2048


class Recording:
    """An open file's sound."""

    rate: int
    channels: int
    bits: int | None = None
    """24 or 32, if the file keeps more than 16 bits of each value."""
    is_lossy = False

    @property
    def frames(self) -> int:
        raise NotImplementedError

    def read(self, start: int = 0, count: int | None = None) -> Array:
        """So many frames, or fewer at the end."""
        raise NotImplementedError


class Decoded(Recording):
    def __init__(self, array: Array, rate: int, bits: int | None) -> None:
        self._array, self.rate, self.channels, self.bits = array, rate, array.shape[1], bits

    @property
    def frames(self) -> int:
        return len(self._array)

    def read(self, start: int = 0, count: int | None = None) -> Array:
        return self._array[start:][:count]


class _PlainWav(Recording):
    """Uncompressed samples whose size is as stated. libsndfile opens these many times faster than FFmpeg."""

    def __init__(self, file: Any) -> None:
        self._file, self.rate, self.channels, self.bits = file, file.samplerate, file.channels, _PLAIN_WAV[file.subtype]

    @property
    def frames(self) -> int:
        return self._file.frames

    def read(self, start: int = 0, count: int | None = None) -> Array:
        start = min(start, self.frames)
        count = self.frames - start if count is None else min(count, self.frames - start)
        audio.check_size(count * self.channels)
        self._file.seek(start)
        return self._file.read(count, "float32", always_2d=True)


class _Track(Recording):
    """A stretch of a long file is decoded from a little before it, if each packet then gives the frames that it should."""

    def __init__(self, data: bytes, stream: Any) -> None:
        self._data, self._stream, self._packets = data, stream, packets_of(data, stream)
        decoder, codec = stream.codec_context, codec_of(stream)
        if not (self._packets and decoder.rate and decoder.channels):
            raise damaged("it has no sound")
        self.rate, self.channels, self._layout = decoder.rate, decoder.channels, decoder.layout
        self.is_lossy = not (decoder.codec.lossless or codec.startswith("pcm"))
        if not self.is_lossy and decoder.format.bits > 16:
            self.bits = 32 if re.match("pcm_.(32|64)", codec) else 24
        self._stated = round((stream.duration or 0) * stream.time_base * self.rate)
        # An editor that drops the start of a FLAC leaves its header as it was.
        self._least = self._stated if format_of(stream) == "flac" and not self._packets[0].pts else 0
        if codec.startswith("pcm") and format_of(stream) in ("au", "nistsphere"):
            self._least = self._stated if self._stated < _STAND_IN_FRAMES else 0
        if format_of(stream) == "mp3" and cuts.is_mp3_cut(data, self._packets[0].pos, len(self._packets)):
            raise damaged(f"it ends after {len(self._packets):,} MPEG frames, and its header promises more")

    @property
    def frames(self) -> int:
        return self._starts[-1] if self._starts else len(self._whole)

    def read(self, start: int = 0, count: int | None = None) -> Array:
        if count is not None and (starts := self._starts):
            audio.check_size(count * self.channels)
            first = max(bisect_right(starts, start - _LEAD_SECONDS * self.rate) - 3, 0)
            run = self._run(first, bisect_right(starts, start + count - 1))
            if (offset := self._offset_of(run, first, starts)) is not None and offset <= start:
                return self._joined(chain.from_iterable(run))[start - offset :][:count]
            self._starts = None
        return self._whole[start:][:count]

    def during(self, begin: float, end: float) -> Array:
        """The sound between two of the file's times, with silence where it has none."""
        audio.check_size((count := round((end - begin) * self.rate)) * self.channels)
        sound, position = np.zeros((count, self.channels), np.float32), -math.inf
        stretches: list[tuple[float, list[Any]]] = []
        shift = 0.0
        for frame in self._plainly_decoded():
            time = max(position, 0) if frame.time is None else frame.time + shift
            if time < position - RESET_SECONDS:
                time, shift = position, shift + position - time
            # A frame of Vorbis is dated up to its own length amiss, and the next makes up for that.
            is_gap = abs(time - position) > _GAP_SECONDS + 0.05 * (codec_of(self._stream) == "vorbis")
            time = time if is_gap else position
            position = time + frame.samples / frame.rate
            if time >= end:
                break
            if position > begin:
                stretches += [(time, [])] * (is_gap or not stretches)
                stretches[-1][1].append(frame)
        for time, frames in stretches:
            at = round((time - begin) * self.rate)
            piece = self._joined(frames)[max(-at, 0) :][: count - max(at, 0)]
            sound[max(at, 0) :][: len(piece)] = piece
        return sound

    @functools.cached_property
    def _whole(self) -> Array:
        array = self._joined(self._plainly_decoded())
        self._check_length(len(array))
        # These two state where the encoder's padding begins, within the last packet. Some versions of FFmpeg keep it.
        is_padded = format_of(self._stream) in ("mov", "ogg") and 0 < len(array) - self._stated < _LONGEST_PACKET
        return array[: self._stated] if is_padded and self._stated and self.is_lossy else array

    @functools.cached_property
    def _starts(self) -> list[int] | None:
        """The first frame of each packet, and the total. None if only decoding all can tell.

        A codec drops frames at both ends of a file, so those are decoded. Between them the packets' durations count,
        which for these codecs FFmpeg reads from the packets themselves. Their timestamps must agree.
        """
        stream, packets = self._stream, self._packets
        if codec_of(stream) not in _SEEKABLE or format_of(stream) not in ("flac", "mp3", "ogg") or self._is_joined():
            return None
        scale = float(stream.time_base) * self.rate
        sizes = [round((packet.duration or 0) * scale) for packet in packets]
        # FFmpeg misjudges the first packet on the last page of Vorbis.
        head, tail = _EDGE_PACKETS, len(packets) - (_PAGE_PACKETS if codec_of(stream) == "vorbis" else _EDGE_PACKETS)
        if sum(sizes) < _SHORT_SECONDS * self.rate or tail < 2 * head:
            return None
        if any(one.pts is None or one.pts + one.duration != other.pts for one, other in pairwise(packets[head:tail])):
            return None
        sizes[:head] = map(_count, self._run(0, head))
        sizes[tail:] = map(_count, self._run(tail - head, len(packets))[head:])
        self._check_length(sum(sizes))
        return [0, *accumulate(sizes)]

    def _is_joined(self) -> bool:
        """Whether it is several files end to end. Each of those drops frames, and may have its own rate."""
        if format_of(self._stream) == "ogg":
            return self._data.count(b"OggS\0\2") > 1
        packets = self._packets[:-1] if format_of(self._stream) == "mp3" else []
        return len({packet.duration for packet in packets}) > 1 or any(map(self._is_tag, packets))

    def _is_tag(self, packet: Any) -> bool:
        """Where MP3s were joined, their tags come with the next frame, which FFmpeg then passes over."""
        return format_of(self._stream) == "mp3" and self._data.startswith((b"ID3", b"TAG", b"APETAGEX"), packet.pos)

    def _offset_of(self, run: list[list[Any]], first: int, starts: Sequence[int]) -> int | None:
        """Where a run's frames start. None if a packet, after the two that a decoder needs, did not give what it should."""
        for number, frames in enumerate(run[2:], first + 2):
            if _count(frames) != starts[number + 1] - starts[number] or any(own.rate != self.rate for own in frames):
                return None
        return starts[first + 2] - _count(chain(*run[:2])) if first else 0

    def _run(self, first: int, stop: int) -> list[list[Any]]:
        """The frames of each of some packets, from a new decoder."""
        with open_track(self._data, "audio") as stream:
            if first:
                stream.codec_context.options = {}  # it lacks the packets before, which is no damage
            return [self._decode(stream, number) for number in range(first, min(stop, len(self._packets)))]

    def _plainly_decoded(self) -> Iterator[Any]:
        for number in range(len(self._packets)):
            yield from self._decode(self._stream, number)
        yield from self._stream.codec_context.decode(None)

    def _decode(self, stream: Any, number: int) -> list[Any]:
        """What follows the last frame of a file, such as a tag or half a sample, comes as a packet too."""
        is_end = number == len(self._packets) - 1 and (self._least or format_of(stream) in ("mp3", "wav", "aiff"))
        try:
            return stream.codec_context.decode(self._packets[number])
        except av("audio").FFmpegError:
            if not (is_end or self._is_tag(self._packets[number])):
                raise
            return []

    def _joined(self, frames: Iterable[Any]) -> Array:
        """Where the rate or the channels change, the rest is made like the start."""
        pieces, total = [np.zeros(0, np.float32)], 0
        for _, alike in groupby(frames, lambda frame: (frame.rate, frame.layout.name, frame.format.name)):
            convert = av("audio").AudioResampler("flt", self._layout, self.rate)
            for frame in (made for own in chain(alike, [None]) for made in convert.resample(own)):
                audio.check_size(total := total + frame.samples * self.channels)
                pieces.append(np.frombuffer(frame.planes[0], np.float32, frame.samples * self.channels))
        return np.concatenate(pieces).reshape(-1, self.channels)

    def _check_length(self, frames: int) -> None:
        if frames < self._least or not frames:
            raise damaged(f"it ends after {frames / self.rate:.2f} s, and its header promises more")


class _Resampled(Recording):
    """FFmpeg decodes Opus at 48 kHz, whatever rate it was made from."""

    is_lossy = True

    def __init__(self, track: Recording, rate: int) -> None:
        self._track, self._ratio, self.rate, self.channels = track, track.rate // rate, rate, track.channels

    @property
    def frames(self) -> int:
        return (self._track.frames + self._ratio // 2) // self._ratio

    def read(self, start: int = 0, count: int | None = None) -> Array:
        lead = min(start, _RESAMPLING_FRAMES)
        wanted = None if count is None else (lead + count + _RESAMPLING_FRAMES) * self._ratio
        found = self._track.read((start - lead) * self._ratio, wanted)
        return audio.resample(found, self._track.rate, self.rate)[lead:][:count]


def _count(frames: Iterable[Any]) -> int:
    return sum(frame.samples for frame in frames)


@contextmanager
def open_recording(data: bytes) -> Iterator[Recording]:
    with ExitStack() as stack:
        yield _plain_wav(data, stack) or _at_own_rate(
            data, _Track(data, stack.enter_context(open_track(data, "audio")))
        )


def sound_during(data: bytes, begin: float, end: float) -> tuple[Array, int]:
    """A video's sound between two of its times, and the rate."""
    with open_track(data, "audio") as stream:
        return (track := _Track(data, stream)).during(begin, end), track.rate


def _plain_wav(data: bytes, stack: ExitStack) -> Recording | None:
    start, size = cuts.wav_samples(data) if data.startswith(b"RIFF") and data[8:12] == b"WAVE" else (0, 0)
    if start and (0 < size <= len(data) - start or start == len(data) + size):
        with suppress(audio.soundfile().LibsndfileError):
            file = stack.enter_context(audio.soundfile().SoundFile(io.BytesIO(data)))
            return _PlainWav(file) if file.subtype in _PLAIN_WAV else None
    return None


def _at_own_rate(data: bytes, track: Recording) -> Recording:
    at = data.find(b"OpusHead", 0, 40) if data.startswith(b"OggS") else -1
    rate = audio.opus_rate(int.from_bytes(data[at + 12 : at + 16], "little") or track.rate) if at > 0 else track.rate
    return track if rate == track.rate else _Resampled(track, rate)
