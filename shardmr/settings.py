"""The version, and the limits that turn hostile or broken input into a quick refusal."""

import logging
import os
from dataclasses import dataclass, fields

VERSION = "0.1.0"


@dataclass(slots=True)
class Limits:
    """The limits of this process. Jobs and loaders carry them to their workers.

    Set one in Python, or in the environment as `SHARDMR_` and the name in capitals:

        shardmr.limits.member_bytes = 16 * 2**30
    """

    member_bytes: int = 4 * 2**30
    header_bytes: int = 2**20
    image_pixels: int = 178_956_970  # where Pillow, too, refuses an image
    decompressed_bytes: int = 2**30
    audio_samples: int = 2**29  # in all channels; 2 GiB as float32
    video_frames: int = 10_000  # of one clip
    video_pixels: int = 2**29  # in all frames of one clip
    pattern_names: int = 2_000_000
    io_retries: int = 7
    autotune_bytes: int = 2**30  # for all the tuned buffers of one loop together


def _from_environment() -> Limits:
    found = Limits()
    for field in fields(found):
        variable = f"SHARDMR_{field.name.upper()}"
        if text := os.environ.get(variable):
            try:
                setattr(found, field.name, int(float(text)))
            except (ValueError, OverflowError):
                logging.getLogger("shardmr").warning("Ignoring %s=%s: give a number, such as 8e9.", variable, text)
    return found


limits = _from_environment()


def past_limit(name: str) -> str:
    """The end of a message about the limit `name`, with the way to raise it."""
    return f"past the limit of {getattr(limits, name):,}. To allow it, raise shardmr.limits.{name} or SHARDMR_{name.upper()}."
