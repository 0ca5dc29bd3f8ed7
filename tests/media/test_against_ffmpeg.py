"""Whatever the container and the codec, clips and segments are those of FFmpeg's plain decode."""

import io
import random

import av
import numpy as np
import pytest
from media_matrix import FRAMES, SOUNDS, VIDEOS, audio, by_libsndfile, picture, plain_frames, plain_sound, video

import shardmr as smr
from shardmr.audio import Decode, RandomSegment
from shardmr.formats.codecs import recordings
from shardmr.video import Clip, RandomClip


def numbers_in(clip, frames):
    return [int(np.flatnonzero((frames == own).all(axis=(1, 2, 3)))[0]) for own in clip]


@pytest.mark.parametrize("name", VIDEOS)
def test_clips(name):
    sample = {"mp4": VIDEOS[name]()}
    frames, times = plain_frames(sample["mp4"])
    assert smr.video.frame_count(sample) == len(frames)
    assert 0 < smr.video.duration(sample) - (times[-1] - times[0]) < 0.3
    spread = [round(at * (len(frames) - 1) / 6) for at in range(7)]
    assert np.array_equal(Clip(7)(sample)["mp4"], frames[spread])
    for stride in (1, 4):
        for found in smr.from_items([sample] * 4).map(RandomClip(4, stride)):
            (start,) = numbers_in(found["mp4"][:1], frames)
            assert np.array_equal(found["mp4"], frames[start::stride][:4])
    numbers = numbers_in(next(iter(smr.from_items([sample]).map(RandomClip(5, rate=6))))["mp4"], frames)
    moments = times[numbers[0]] + np.arange(5) / 6 + 1e-6
    assert numbers == (np.searchsorted(times, moments, "right") - 1).tolist()


@pytest.mark.parametrize("name", ["h264, mp4", "hevc, mkv", "vp9, mp4", "av1, mp4", "mpeg4, mp4", "fragments"])
def test_an_ordinary_video_is_not_decoded_from_its_start(name, monkeypatch):
    monkeypatch.setattr("shardmr.formats.codecs.video.Video.count_frames", None)
    assert len(list(smr.from_items([{"mp4": VIDEOS[name]()}] * 10).map(RandomClip(4, 3)))) == 10


def test_a_recording_whose_clock_starts_over_keeps_its_order():
    sample = {"mp4": 2 * video("h264", "mpegts")}
    frames, _ = plain_frames(video("h264", "mpegts"))
    assert np.array_equal(Clip(140)(sample)["mp4"], [*frames, *frames]) and smr.video.duration(sample) == 5.6


def test_the_default_tracks_are_taken():
    with av.open(buffer := io.BytesIO(), "w", "matroska") as file:
        pictures = [file.add_stream("mpeg4", 25, width=width, height=32) for width in (64, 32)]
        sounds = [file.add_stream("pcm_s16le", rate, layout="mono") for rate in (16000, 8000)]
        pictures[1].disposition = sounds[1].disposition = av.stream.Disposition.default.value
        for stream in pictures:
            file.mux([*stream.encode(picture(0)), *stream.encode()])
        for stream in sounds:
            (frame := av.AudioFrame.from_ndarray(np.ones((1, 800), np.int16), "s16", "mono")).rate = stream.rate
            file.mux([*stream.encode(frame), *stream.encode()])
    found = Clip(1, audio="wav")({"mkv": buffer.getvalue()})
    assert found["mkv"].shape == (1, 32, 32, 3) and smr.audio.rate_of(found["wav"]) == 8000


@pytest.mark.parametrize(
    ("codec", "container"),
    [("aac", "mp4"), ("aac", "matroska"), ("aac", "mpegts"), ("libopus", "matroska"), ("libmp3lame", "matroska")],
)
@pytest.mark.parametrize("lost", [(), range(30, 55), [40]])
def test_a_clips_sound_is_at_its_time(codec, container, lost):
    sources = av.open(io.BytesIO(video("h264"))), av.open(io.BytesIO(audio(codec, "matroska", 48000, seconds=3)))
    with sources[0], sources[1], av.open(buffer := io.BytesIO(), "w", container) as file:
        streams = [file.add_stream_from_template(source.streams[0]) for source in sources]
        for source, stream in zip(sources, streams, strict=True):
            for at, packet in enumerate(source.demux()):
                if packet.size and (source is sources[0] or at not in lost):
                    packet.stream = stream
                    file.mux(packet)
    frames, times = plain_frames(data := buffer.getvalue())
    with av.open(io.BytesIO(data)) as file:
        heard = [(frame.time, frame.to_ndarray()[0]) for frame in file.decode(audio=0)]
    for found in smr.from_items([{"mp4": data}] * 4).map(RandomClip(30, audio="wav")):
        start, silent = times[numbers_in(found["mp4"][:1], frames)[0]], np.ones(len(found["wav"]), bool)
        assert len(found["wav"]) == 57600
        for time, values in heard:
            at = round((time - start) * 48000)
            silent[max(at - 50, 0) : max(at + len(values) + 50, 0)] = False
            if 50 <= at < 55000:  # the file's own times are rounded to a millisecond
                assert any(np.array_equal(found["wav"][at + by :][: len(values)], values) for by in range(-50, 51))
        assert not found["wav"][silent].any()


@pytest.mark.parametrize("name", SOUNDS)
def test_sound_and_its_segments(name):
    sample = {"wav": SOUNDS[name]()}
    expected, rate = plain_sound(sample["wav"])
    found = Decode()(sample)["wav"]
    padding = 1024 * ("m4a" in name)  # FFmpeg leaves it out from version 9 on
    assert smr.audio.rate_of(found) == rate and 0 <= len(expected) - len(found) <= padding
    assert np.array_equal(found.reshape(len(found), -1), expected[: len(found)])
    assert smr.audio.duration(sample) == len(found) / rate
    rng = random.Random(name)
    for start in (0, 100, len(found) - 5000, len(found) - 10, *(rng.randrange(len(found)) for _ in range(4))):
        with recordings.open_recording(sample["wav"]) as recording:
            segment = recording.read(start, 5000)
        assert np.allclose(segment, expected[: len(found)][start : start + 5000], 0, 1e-4 * ("opus" in name)), start


@pytest.mark.parametrize("name", ["FLAC", "MP3", "OGG", "opus", "mp3, variable and no Xing", "vorbis, stereo"])
def test_a_segment_of_a_long_file_does_not_decode_all_of_it(name, monkeypatch):
    monkeypatch.setattr(recordings._Track, "_plainly_decoded", None)
    assert len(list(smr.from_items([{"wav": SOUNDS[name]()}] * 8).map(RandomSegment(1)))) == 8


def test_opus_comes_back_at_the_rate_that_it_was_made_from():
    sample = {"opus": by_libsndfile("OGG", "OPUS", 16000)}
    whole = Decode()(sample)["opus"]
    assert smr.audio.rate_of(whole) == 16000 and len(whole) == 14 * 16000
    with recordings.open_recording(sample["opus"]) as recording:
        assert np.allclose(recording.read(100_001, 5000)[:, 0], whole[100_001:105_001], 0, 1e-3)


@pytest.mark.parametrize("name", ["MP3", "FLAC", "aac", "wav, PCM_16", "opus", "aac in m4a", "mp3, no Xing"])
@pytest.mark.parametrize("junk", [b"\n<!-- served in 3 ms -->\n", bytes(300), b"APETAGEX" + bytes(range(90))])
def test_what_follows_the_end_is_passed_over(name, junk):
    data = SOUNDS[name]()
    assert np.array_equal(Decode()({"wav": data + junk})["wav"], Decode()({"wav": data})["wav"])


CANNOT_TELL = ("piped", "sizes of", "no Xing", "change of", "joined", "low a count", "CAF")


@pytest.mark.parametrize("name", [name for name in SOUNDS if not any(own in name for own in CANNOT_TELL)])
def test_cut_sound_is_refused(name):
    data, rng = SOUNDS[name](), random.Random(name)
    for size in (rng.randrange(len(data) * 97 // 100) for _ in range(4)):
        for op in (Decode(), RandomSegment(1)):
            with pytest.raises(smr.ShardmrError, match=r"cut short|no audio track"):
                op({"wav": data[:size]})


@pytest.mark.parametrize("name", [name for name in VIDEOS if not any(own in name for own in ("live", "piped", "ts"))])
def test_a_cut_video_is_refused(name):
    data, rng = VIDEOS[name](), random.Random(name)
    for size in (rng.randrange(len(data) - 40) for _ in range(4)):
        with pytest.raises(smr.ShardmrError, match="cut short"):
            RandomClip(2)({"mp4": data[:size]})


def test_an_mp4_that_is_cut_between_two_packets_is_refused(tmp_path):
    with (
        av.open(io.BytesIO(video("h264"))) as source,
        av.open(tmp_path / "a.mp4", "w", None, {"movflags": "faststart"}) as file,
    ):
        stream = file.add_stream_from_template(source.streams[0])
        for packet in (own for own in source.demux() if own.size):
            packet.stream = stream
            file.mux(packet)
    with av.open(tmp_path / "a.mp4") as file:
        end = [packet.pos for packet in file.demux()][50]
    with pytest.raises(smr.ShardmrError, match="cut short"):
        smr.video.frame_count({"mp4": (tmp_path / "a.mp4").read_bytes()[:end]})


@pytest.mark.parametrize("name", ["FLAC", "OGG", "opus", "h264, mp4", "mpeg4, mp4"])
def test_damage_within_a_file_is_found(name):
    data = bytearray((SOUNDS | VIDEOS)[name]())
    data[len(data) // 2 : len(data) // 2 + 600] = random.Random(0).randbytes(600)
    with pytest.raises(smr.ShardmrError, match="damaged"):
        Decode()({"wav": bytes(data)}) if name in SOUNDS else Clip(FRAMES)({"mp4": bytes(data)})


@pytest.mark.parametrize("name", ["vp9, mkv", "mpeg4, avi", "fragments", "h264, mkv"])
def test_a_download_whose_end_is_still_zeros_is_refused(name):
    data = VIDEOS[name]()
    with pytest.raises(smr.ShardmrError, match="damaged"):
        smr.video.frame_count({"mp4": data[: len(data) * 6 // 10].ljust(len(data), b"\0")})
    assert av.logging.get_level() is None


def test_mp3s_that_were_joined_with_their_tags_are_read():
    sample = {"mp3": 2 * (b"ID3\3\0\0\0\0\0\x20" + bytes(32) + by_libsndfile("MP3"))}
    assert 28 <= smr.audio.duration(sample) == len(Decode()(sample)["mp3"]) / 16000 < 28.3
