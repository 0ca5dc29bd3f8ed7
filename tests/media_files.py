"""Small sounds, videos and tokenizers for tests."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile
import tokenizers

WORDS = ["[UNK]", *(f"w{n}" for n in range(300)), "[END]"]


def tone(seconds=1.0, rate=8000, channels=1, pitch=440):
    wave = np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate).astype(np.float32) / 2
    return wave if channels == 1 else np.stack([wave / (n + 1) for n in range(channels)], 1)


def sound(array, rate=8000, format="WAV", subtype=None):
    soundfile.write(buffer := io.BytesIO(), array, rate, subtype, format=format)
    return buffer.getvalue()


def movie(
    path, frames=40, codec="libx264", times=None, audio=None, rotation=0, mirrors=False, options=None, **settings
):
    """The bytes of a video at 10 frames a second, or at `times` in ms. A bright bar moves through its frames."""
    with av.open(str(path), "w", options=options) as file:
        if frames:
            stream = file.add_stream(
                codec, 10, {"g": "12", "bf": "2", **settings}, width=64, height=48, pix_fmt="yuv420p"
            )
            if times:
                stream.codec_context.time_base = Fraction(1, 1000)
            if rotation or mirrors:
                stream.set_display_rotation(rotation, hflip=mirrors)
        track = None if audio is None else file.add_stream("aac", 8000, layout="mono")
        for number in range(frames):
            pixels = np.full((48, 64, 3), number * 4 % 256, np.uint8)
            pixels[:20, number % 64] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = (times[number], Fraction(1, 1000)) if times else (number, Fraction(1, 10))
            file.mux(stream.encode(frame))
        if frames:
            file.mux(stream.encode(None))
        if track:
            samples = av.AudioFrame.from_ndarray(audio[None], "fltp", "mono")
            samples.rate, samples.pts = 8000, 0
            file.mux([*track.encode(samples), *track.encode(None)])
    return path.read_bytes()


def all_frames(data):
    with av.open(io.BytesIO(data)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def word_tokenizer():
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer
