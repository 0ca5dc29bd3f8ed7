"""Files in many containers and codecs, made as recorders and editors make them, and FFmpeg's plain decode of each."""

import functools
import io
import os
import struct
from fractions import Fraction

import av
import numpy as np
from media_files import sound

os.environ["SVT_LOG"] = "0"
FRAMES, FPS = 70, 25
X265 = "keyint=24:min-keyint=24:scenecut=0:b-adapt=0:bframes=3:log-level=none:pools=1:frame-threads=1"
ENCODERS = {
    "h264": ("libx264", {"g": "24", "bf": "3", "b_strategy": "0", "sc_threshold": "0"}),
    "h264 without B-frames": ("libx264", {"g": "24", "bf": "0"}),
    "h264 with open GOPs": ("libx264", {"g": "24", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"}),
    "h264 with intra refresh": ("libx264", {"g": "24", "bf": "0", "x264-params": "intra-refresh=1"}),
    "h264 interlaced": ("libx264", {"g": "24", "x264-params": "interlaced=1"}),
    "hevc": ("libx265", {"x265-params": X265}),
    "hevc in layers": ("libx265", {"x265-params": X265 + ":temporal-layers=3"}),
    "vp8": ("libvpx", {"g": "24"}),
    "vp9": ("libvpx-vp9", {"g": "24", "cpu-used": "8", "deadline": "realtime"}),
    "av1": ("libsvtav1", {"preset": "10", "g": "33"}),
    "mpeg4": ("mpeg4", {"g": "24", "bf": "2"}),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2"}),
    "ffv1": ("ffv1", {}),
}


class Pipe(io.RawIOBase):
    """A muxer cannot go back here to fill in sizes and counts."""

    data = b""

    def writable(self):
        return True

    def write(self, piece):
        self.data += bytes(piece)
        return len(piece)

    def getvalue(self):
        return self.data


def picture(number):
    """Its number as eight bars, above a moving texture."""
    pixels = np.roll(np.random.default_rng(0).integers(0, 255, (16, 32, 3), np.uint8), number, 1).repeat(4, 0)
    pixels = pixels.repeat(4, 1)
    pixels[:24] = (np.unpackbits(np.uint8(number)).repeat(16) * np.uint8(255))[:, None]
    return av.VideoFrame.from_ndarray(pixels, format="rgb24")


@functools.cache
def video(encoder, container="mp4", ticks=tuple(range(FRAMES))):
    """`ticks` are the frames' times, in 25ths of a second."""
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(ENCODERS[encoder][0], FPS, ENCODERS[encoder][1], width=128, height=64)
        for number, tick in enumerate(ticks):
            frame = picture(number)
            frame.pts, frame.time_base = tick, Fraction(1, FPS)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def remuxed(data, container, edit=list, into=io.BytesIO, **options):
    """Copied without encoding. `edit` changes the list of packets."""
    with av.open(io.BytesIO(data)) as source, av.open(buffer := into(), "w", container, options) as file:
        stream = file.add_stream_from_template(source.streams[0], opaque=True)
        for packet in edit([own for own in source.demux() if own.size]):
            packet.stream = stream
            file.mux(packet)
    return buffer.getvalue()


def from_second_keyframe(packets):
    return packets[[at for at, own in enumerate(packets) if own.is_keyframe][1] :]


def in_stored_order(packets):
    for at, packet in enumerate(packets):
        packet.pts = packet.dts = at * packet.duration
    return packets


def hiding_the_start(packets):
    """An mp4 gets an edit list for what lies before the time 0."""
    for packet in packets:
        packet.pts, packet.dts = packet.pts - 10 * packet.duration, packet.dts - 10 * packet.duration
    return packets


def all_keyframes(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


def with_subtitles(data):
    """They go on long after the last frame."""
    line = b"1\n00:00:00,000 --> 00:00:50,000\nHello\n\n2\n00:00:01,000 --> 00:00:02,000\nthere\n"
    sources = av.open(io.BytesIO(data)), av.open(io.BytesIO(line), format="srt")
    with sources[0], sources[1], av.open(buffer := io.BytesIO(), "w", "matroska") as file:
        streams = [file.add_stream_from_template(source.streams[0]) for source in sources]
        for source, stream in zip(sources, streams, strict=True):
            for packet in (own for own in source.demux() if own.size):
                packet.stream = stream
                file.mux(packet)
    return buffer.getvalue()


UNEVEN = tuple(np.cumsum([0, *[1, 7, 2] * 23]).tolist())
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
VIDEOS = {
    **{f"{name}, mkv": functools.partial(video, name, "matroska") for name in ENCODERS},
    **{f"{name}, mp4": functools.partial(video, name) for name in ENCODERS if name not in ("vp8", "ffv1")},
    **{f"{name}, ts": functools.partial(video, name, "mpegts") for name in ("h264", "hevc", "mpeg2")},
    **{f"{name}, avi": functools.partial(video, name, "avi") for name in ("h264", "mpeg4")},
    **{f"{name}, uneven": functools.partial(video, name, "mp4", UNEVEN) for name in ("h264", "vp9", "mpeg4")},
    **{
        f"{name}, {edit.__name__}, {container}": lambda own=(name, container, edit): remuxed(video(own[0]), *own[1:])
        for name in ("h264", "h264 with open GOPs", "hevc", "mpeg4", "av1")
        for container, edit in [
            ("matroska", from_second_keyframe), ("mp4", from_second_keyframe), ("mp4", in_stored_order),
            ("mp4", hiding_the_start), ("mp4", all_keyframes),
        ]
    },
    "dropped frames, avi": lambda: video("mpeg4", "avi", UNEVEN),
    "started between keyframes, ts": lambda: remuxed(video("h264"), "mpegts", lambda packets: packets[9:]),
    "fragments": lambda: remuxed(video("h264"), "mp4", **FRAGMENTS),
    "live mkv": lambda: remuxed(video("vp9"), "matroska", into=Pipe),
    "piped avi": lambda: remuxed(video("mpeg4", "avi"), "avi", into=Pipe),
    "long subtitles": lambda: with_subtitles(video("h264")),
    "text after an mp4": lambda: video("h264") + b"this was served by a proxy\n",
    "text after an mkv": lambda: video("h264", "matroska") + b"this was served by a proxy\n",
}  # fmt: skip


def plain_frames(data):
    """Each frame's pixels, and the frames' times in order."""
    with av.open(io.BytesIO(data)) as file:
        frames = list(file.decode(file.streams.best("video")))
        return np.stack([own.to_ndarray(format="rgb24", threads=1) for own in frames]), sorted(f.time for f in frames)


def speech(seconds, rate, channels=1):
    """A gliding tone with bursts of noise, so that no two stretches are alike and bit rates vary."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(0).normal(0, 0.1, (channels, len(time))) * np.sin(time * 3) ** 8
    return (0.3 * np.sin(2 * np.pi * (200 + 20 * time) * time) + noise).astype(np.float32)


@functools.cache
def audio(codec, container, rate=16000, channels=1, seconds=14, into=io.BytesIO, **options):
    layout = av.AudioLayout(f"{channels}c")
    with av.open(buffer := into(), "w", container, options) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(speech(seconds, rate, channels).T.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def by_libsndfile(format, subtype=None, rate=16000, channels=1):
    return sound(speech(14, rate, channels).T, rate, format, subtype)


def with_sizes(data, whole, samples):
    data = bytearray(data)
    struct.pack_into("<I", data, 4, whole)
    struct.pack_into("<I", data, data.index(b"data") + 4, samples)
    return bytes(data)


def with_count(flac, frames):
    return flac[:22] + frames.to_bytes(4, "big") + flac[26:]


ID3V1, ID3V2 = b"TAG" + b"a title".ljust(125), b"ID3\3\0\0\0\0\0\x20" + bytes(32)
BARE = {"write_xing": "0", "id3v2_version": "0"}
WAV_CODECS = ["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM"]
SOUNDS = {
    **{f"wav, {name}": functools.partial(by_libsndfile, "WAV", name) for name in WAV_CODECS},
    **{name: functools.partial(by_libsndfile, name) for name in ("WAVEX", "RF64", "W64", "AIFF", "FLAC", "MP3", "OGG")},
    "wav, GSM": lambda: by_libsndfile("WAV", "GSM610", 8000),
    "wav, G.726": lambda: audio("g726", "wav", 8000),
    "wav, MP3": lambda: audio("libmp3lame", "wav"),
    "wav, piped": lambda: audio("pcm_s16le", "wav", into=Pipe),
    **{
        f"wav, sizes of {size:#x}": lambda size=size: with_sizes(by_libsndfile("WAV"), size, size)
        for size in (0, 0x7FFFFFFF, 0x7FFFF000, 0x80000000, 0xFFFFFFDB)
    },
    "wav, the file's size twice": lambda: with_sizes(data := by_libsndfile("WAV"), len(data), len(data)),
    "wav, 8 channels": lambda: by_libsndfile("WAV", channels=8),
    "flac, 24 bits": lambda: by_libsndfile("FLAC", "PCM_24", channels=2),
    "flac, piped": lambda: audio("flac", "flac", into=Pipe),
    "flac, too low a count": lambda: with_count(by_libsndfile("FLAC"), 1000),
    "flac, tags at both ends": lambda: ID3V2 + by_libsndfile("FLAC") + ID3V1,
    "flac, its start removed": lambda: (data := by_libsndfile("FLAC"))[:42] + remuxed(data, "flac", lambda own: own[5:])[42:],
    "flac in ogg": lambda: audio("flac", "ogg"),
    "flac in mkv": lambda: audio("flac", "matroska"),
    "mp3, stereo": lambda: by_libsndfile("MP3", rate=44100, channels=2),
    "mp3, no Xing": lambda: audio("libmp3lame", "mp3", **BARE),
    "mp3, variable and no Xing": lambda: remuxed(by_libsndfile("MP3"), "mp3", **BARE),
    "mp3, tags and padding": lambda: ID3V2 + bytes(500) + by_libsndfile("MP3") + ID3V1,
    **{name: functools.partial(by_libsndfile, name) for name in ("AU", "CAF", "NIST")},
    "vorbis without an end mark": lambda: (data := by_libsndfile("OGG"))[: data.rindex(b"OggS")],
    "mp3, joined": lambda: 2 * by_libsndfile("MP3"),
    "mp3, a change of rate": lambda: audio("libmp3lame", "mp3", 44100, **BARE) + audio("libmp3lame", "mp3", 48000, **BARE),
    "mp3, a change of channels": lambda: b"".join(audio("libmp3lame", "mp3", 44100, n, **BARE) for n in (1, 2)),
    "vorbis, stereo": lambda: by_libsndfile("OGG", rate=44100, channels=2),
    "vorbis, chained": lambda: by_libsndfile("OGG") + by_libsndfile("OGG"),
    "vorbis, a tag at the end": lambda: by_libsndfile("OGG") + ID3V1,
    "vorbis in mkv": lambda: remuxed(by_libsndfile("OGG"), "matroska"),
    "opus": lambda: audio("libopus", "ogg", 48000),
    "opus by libsndfile": lambda: by_libsndfile("OGG", "OPUS", 48000, 2),
    "opus in webm": lambda: audio("libopus", "webm", 48000),
    "aac": lambda: audio("aac", "adts"),
    "aac, tags": lambda: ID3V2 + audio("aac", "adts") + ID3V1,
    "aac in m4a": lambda: audio("aac", "ipod"),
    "aac in m4a, 8 channels": lambda: audio("aac", "ipod", channels=8, seconds=2),
    "aac in mkv": lambda: audio("aac", "matroska"),
    "alac": lambda: audio("alac", "ipod"),
}  # fmt: skip


def plain_sound(data):
    """(frames, channels) at the rate and with the channels of the first, and that rate."""
    with av.open(io.BytesIO(data)) as file:
        pieces, form, first = [], None, None
        for frame in file.decode(audio=0):
            first = first or frame
            if form != (form := (frame.rate, frame.layout.name)):
                pieces += convert.resample(None) if pieces else []  # noqa: F821
                convert = av.AudioResampler("flt", first.layout, first.rate)
            pieces += convert.resample(frame)
        pieces += convert.resample(None)
        channels = first.layout.nb_channels
        return np.concatenate([own.to_ndarray().reshape(-1, channels) for own in pieces]), first.rate
