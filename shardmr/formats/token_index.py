"""The `.idx` beside one of Megatron's `.bin` files of token ids. docs/formats.md describes it."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
HEADER_BYTES = _HEADER.size
DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
"""By their codes. The others are for floats."""


class Layout(NamedTuple):
    dtype: str
    sequences: int
    documents: int

    @classmethod
    def of(cls, header: bytes) -> "Layout":
        """Raises a `ValueError` that says what is wrong."""
        if len(header) < HEADER_BYTES or not header.startswith(_MAGIC):
            raise ValueError("it does not start as Megatron's indexes do")
        _, version, code, sequences, edges = _HEADER.unpack_from(header)
        if version != 1 or code not in DTYPES or not edges:
            raise ValueError(f"it has the version {version} and the type {code}, and not version 1 with whole numbers")
        return cls(DTYPES[code], sequences, edges - 1)

    @property
    def starts_at(self) -> int:
        """The offset of the sequences' first bytes, in 64 bits each. Their lengths, in 32 bits, come before."""
        return HEADER_BYTES + 4 * self.sequences

    @property
    def edges_at(self) -> int:
        """The offset of the number of each document's first sequence, and of one more for the end."""
        return self.starts_at + 8 * self.sequences

    @property
    def size(self) -> int:
        return self.edges_at + 8 * (self.documents + 1)


def index_for(lengths: Sequence[int], dtype: str) -> bytes:
    """Each document is one sequence."""
    import numpy as np

    code, sizes = next(code for code in DTYPES if DTYPES[code] == dtype), np.array(lengths, "<i8")
    starts = (np.cumsum(sizes) - sizes) * np.dtype(dtype).itemsize
    arrays = sizes.astype("<i4"), starts.astype("<i8"), np.arange(len(sizes) + 1, dtype="<i8")
    return _HEADER.pack(_MAGIC, 1, code, len(sizes), len(sizes) + 1) + b"".join(own.tobytes() for own in arrays)
