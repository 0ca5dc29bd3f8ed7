"""The version, and the limits that turn hostile or broken input into a quick refusal."""

import os
from dataclasses import dataclass, fields

from shardmr.common.errors import UsageError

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
    shards: int = 2**20  # of one source or one job
    io_retries: int = 7
    autotune_bytes: int = 2**30  # for all the tuned buffers of one loop together


def _from_environment() -> tuple[Limits, str | None]:
    """The limits, and what is wrong with any of their variables."""
    found, problem = Limits(), None
    for field in fields(found):
        variable = f"SHARDMR_{field.name.upper()}"
        if text := os.environ.get(variable):
            try:
                if (number := int(float(text))) < (field.name != "io_retries"):
                    raise ValueError
                setattr(found, field.name, number)
            except (ValueError, OverflowError):
                problem = f"{variable}={text} is no limit. Give a positive number, such as 8e9, or unset it."
    return found, problem


limits, _problem = _from_environment()


def check_environment() -> None:
    """For the first use of shardmr. An error while importing it could not be shown as a command's is."""
    if _problem:
        raise UsageError(_problem)


def past_limit(name: str) -> str:
    """The end of a message about the limit `name`, with the way to raise it."""
    return f"past the limit of {getattr(limits, name):,}. To allow it, raise shardmr.limits.{name} or SHARDMR_{name.upper()}."
