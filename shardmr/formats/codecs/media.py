"""Measures the fields that hold text, tokens, audio or video, for the commands that report on them."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from shardmr.common.errors import FieldError, MissingExtraError
from shardmr.formats import codecs
from shardmr.formats.kinds import Kind


class Measure(NamedTuple):
    amounts: Mapping[str, float]
    """By unit. They add up over samples."""
    form: str = ""
    """What samples have in common, such as a rate."""

    def __str__(self) -> str:
        return ", ".join([*amounts_in_words(self.amounts), *[self.form] * bool(self.form)])


def amounts_in_words(amounts: Mapping[str, float]) -> list[str]:
    return [f"{amount:,.{2 * isinstance(amount, float)}f} {unit}" for unit, amount in amounts.items()]


def measure(field: str, data: bytes, decodes: bool = False) -> Measure | None:
    """None for other fields. Unless it `decodes` all, it raises only for the damage that headers show."""
    extension = codecs.extension(field)
    if codecs.kind_of(field) is Kind.TEXT:
        return Measure(
            {"characters": len(text := codecs.decode(field, data, "raw", False)), "words": len(text.split())}
        )
    if extension == "npy" and re.search(rb"'descr': '.[iu]\d'.*'shape': \(\d+,\)", data[:128]):
        return Measure({"integers": len(array := codecs.decode(field, data, "raw", False))}, str(array.dtype))
    is_audio = extension in codecs.AUDIO_EXTENSIONS
    if not (is_audio or extension in codecs.VIDEO_EXTENSIONS):
        return None
    try:
        data = codecs.gunzip(field, data) if field.endswith(".gz") else data
        return _of_audio(data, decodes) if is_audio else _of_video(data, decodes)
    except FieldError as error:
        raise FieldError(f'Field "{field}" cannot be decoded: {error}') from None
    except MissingExtraError as error:
        if decodes:
            raise
        _warn(f'Fields such as "{field}" are passed over. {error}')
        return None


@functools.cache
def _warn(message: str) -> None:
    logging.getLogger("shardmr").warning("%s", message)


def _of_audio(data: bytes, decodes: bool) -> Measure:
    from shardmr.formats.codecs.recordings import open_recording

    with open_recording(data) as found:
        frames = len(found.read()) if decodes else found.frames
        channels = "mono" if found.channels == 1 else f"{found.channels} channels"
        return Measure({"seconds": frames / found.rate}, f"{found.rate:,} Hz, {channels}")


def _of_video(data: bytes, decodes: bool) -> Measure:
    from shardmr.formats.codecs import ffmpeg, video

    try:
        with video.open_video(data) as found:
            if decodes:
                found.count_frames()
            height, width = found.size()
            form = f"{width} x {height} at {len(found) / found.seconds:.4g} frames a second"
            return Measure({"seconds": found.seconds, "frames": len(found)}, form)
    except ffmpeg.NoTrackError:  # sound alone, in a video's container
        return _of_audio(data, decodes)
