"""The compiled kernels. Each is optional: where one is None, portable code does the same work more slowly.

`setup.py` builds them if it can. `SHARDMR_PORTABLE=1` turns them off.
"""

import importlib
import os
from typing import Any


def _load(name: str) -> Any:
    try:
        return None if os.environ.get("SHARDMR_PORTABLE") == "1" else importlib.import_module(f"{__name__}.{name}")
    except ImportError:
        return None


image = _load("_image")
"""`render(source, out, rows, columns, filter, mirrors, shrink)` fills `out` from JPEG bytes or HWC pixels.

`rows` and `columns` are each an `Axis` of resample.h, without its count. It returns False if it declines.
"""

tar = _load("_tar")
"""`scan`, `parse_sample`, `alike_samples`, `index_file` and `pack`, for regular files with simple names. They leave all
else to Python."""

copy = _load("_copy")
"""`read_pieces(plan)` and `copy_pieces(out, sources, plan)`. A plan has a row of int64 for each piece: its file or its
place in `out`, its offset in the source, and its size. A read that fails or is short gives None."""

fit = _load("_fit")
"""`fill_row(sizes, room)` takes contiguous int64, and gives a byte for each sample."""

words = _load("_words")
"""`may_match(text, classes, sizes, may_have, hashes, shift)` takes a folded text, and the parts of a `RunIndex`."""


def summary() -> str:
    if image:
        return f"Images: native kernel, with {image.INSTRUCTIONS} and libjpeg-turbo {image.LIBJPEG_TURBO}"
    if os.environ.get("SHARDMR_PORTABLE") == "1":
        return "Images: portable path, with Pillow, since SHARDMR_PORTABLE=1 turns the faster kernel off"
    return "Images: portable path, with Pillow. The faster kernel needs a C compiler and libjpeg-turbo's headers at install"
