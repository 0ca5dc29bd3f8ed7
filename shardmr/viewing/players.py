"""Sound and video in forms that a browser plays. A file goes to it as it is only if its codecs are known to work."""

import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from shardmr.audio import Decode
from shardmr.common.errors import MissingExtraError
from shardmr.formats.codecs.arrays import Array, as_array
from shardmr.formats.codecs.media import measure
from shardmr.formats.kinds import Kind, Tag, tagged
from shardmr.monitor.progress import size
from shardmr.video import Clip

Shown = tuple[str, Image.Image | None, tuple[str, bytes] | None]
"""Some words, a picture, and a media type with its file."""

_SOUNDS = {
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS.{24}(\x01vorbis|OpusHead)",
    "audio/mpeg": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
}
_CODECS = {
    "mp4": ("h264", "vp9", "av1", "aac", "mp3", "opus", "flac"), "webm": ("vp8", "vp9", "av1", "opus", "vorbis"),
}  # fmt: skip
_RATES = range(8000, 192_001)
_CLIP_FRAMES, _FRAME_MILLISECONDS = 16, 150
_WAVE_WIDTH = 320


def sound(name: str, value: Any, most_bytes: int) -> Shown:
    from shardmr.formats.codecs import audio

    fits = isinstance(value, bytes) and len(value) <= most_bytes
    played = next(
        ((kind, value) for kind, start in _SOUNDS.items() if fits and re.match(start, value, re.DOTALL)), None
    )
    try:
        frames, rate = audio.as_frames(Decode(field=name)({name: value})[name] if isinstance(value, bytes) else value)
    except MissingExtraError as error:
        return _untested(name, value, "audio", most_bytes, error)
    peaks = np.array([piece.max(initial=0) for piece in np.array_split(np.abs(frames), _WAVE_WIDTH)])
    is_wave = np.abs(np.linspace(-1, 1, _WAVE_WIDTH // 4 + 1))[:, None] <= peaks / (peaks.max() or 1)
    wave = Image.fromarray(np.where(is_wave[:, :, None], [59, 125, 216, 255], [128, 140, 160, 40]).astype(np.uint8))
    text = f"{len(frames) / rate:.1f} s, {rate:,} Hz"
    if not len(frames):
        return f"{text}; there is nothing to play", wave, None
    if played is None or rate not in _RATES or frames.shape[1] > 2:
        frames, rate = _playable(frames, rate)
        start = frames[: most_bytes // (2 * frames.shape[1])].clip(-1, 1)
        played = "audio/wav", audio.encode(tagged(start, Tag(Kind.AUDIO, rate=rate)), "wav")
        text += f"; the first {len(start) / rate:.0f} s play" * (len(start) < len(frames))
    return text, wave, played


def _playable(frames: Array, rate: int) -> tuple[Array, int]:
    frames = frames if frames.shape[1] <= 2 else frames.mean(axis=1, keepdims=True)
    if rate < _RATES[0]:
        return frames.repeat(times := -(-_RATES[0] // rate), axis=0), rate * times
    step = -(-rate // _RATES[-1])
    return frames[::step], rate // step


def clip(name: str, value: Any, most_bytes: int, fitted: Callable[[Array], Image.Image]) -> Shown:
    """What cannot be played becomes an animation of a few frames, with the reason."""
    from shardmr.formats.codecs import ffmpeg

    played, text = None, ""
    if isinstance(value, bytes):
        try:
            kind, why = _form_of(value)
            why = why or f"it is over {size(most_bytes)}" * (len(value) > most_bytes)
            text = f"{measure(name, value) or ''}{f'. Shown as frames without sound, since {why}' * bool(why)}".lstrip(
                ". "
            )
            played = None if why else (f"video/{kind}", value)
            value = Clip(1 if played else _CLIP_FRAMES, field=name)({name: value})[name]
        except ffmpeg.NoTrackError:
            return sound(name, value, most_bytes)
        except MissingExtraError as error:
            return _untested(name, value, "video", most_bytes, error)
    pixels: Array = as_array(value)
    pixels = pixels if pixels.shape[-1] in (1, 3) else pixels.transpose(1, 2, 3, 0)
    frames = list(map(fitted, pixels[:: -(-len(pixels) // (4 * _CLIP_FRAMES))]))
    if played is None:
        frames[0].save(
            buffer := io.BytesIO(),
            "WEBP",
            save_all=True,
            append_images=frames[1:],
            duration=_FRAME_MILLISECONDS,
            method=0,
        )
        played = "image/webp", buffer.getvalue()
    return text or f"{len(pixels)} frames", frames[len(frames) // 2], played


def _form_of(data: bytes) -> tuple[str, str]:
    """A video's container, and why browsers do not play it, if they do not."""
    from shardmr.formats.codecs import ffmpeg

    with ffmpeg.open_track(data, "video") as stream:
        kind = "mp4" if data[4:8] == b"ftyp" else "webm" if b"webm" in data[:64] else ffmpeg.format_of(stream)
        tracks = [
            own for own in (*stream.container.streams.video[:1], *stream.container.streams.audio) if own.codec_context
        ]
        odd = [codec for own in tracks if (codec := ffmpeg.codec_of(own)) not in _CODECS.get(kind, ())]
        if (pixels := stream.codec_context.pix_fmt) not in ("yuv420p", "yuvj420p"):
            odd.append(f"{ffmpeg.codec_of(stream)} with {pixels} pixels")
    return kind, f"browsers may not play {odd[0]} in {kind}" if odd else ""


def _untested(name: str, value: Any, media: str, most_bytes: int, error: MissingExtraError) -> Shown:
    if not isinstance(value, bytes) or len(value) > most_bytes:
        raise error
    return f"It may not play. {error}", None, (f"{media}/{name.rpartition('.')[2]}", value)
