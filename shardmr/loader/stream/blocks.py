"""A *block* is the samples that a lane reads and shuffles together. This reads those of parts whose samples are numbered."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from shardmr.common.errors import ShardmrError
from shardmr.formats.tar_headers import BLOCK
from shardmr.loader.stream.dealing import Piece
from shardmr.ops.failures import Caught, Failure
from shardmr.processes.pool import weigh
from shardmr.sources.base import Part
from shardmr.storage.ranges import LocalFile, read_range
from shardmr.storage.shard_reader import StoredShard

Form = Literal["tar", "frozen", "sample", "ready"] | LocalFile
"""What a value is: the bytes of its members, what `freeze` made of a sample, a sample, or the result of all the ops. With a
file, it is the offset of those bytes there times `OFFSET_UNIT`, plus their size. The worker takes them from the page cache."""
OFFSET_UNIT = 2**48  # one number is quicker to make and to send than a pair

Size = Callable[[], int]
"""Gives the bytes that the next block should have."""


class Block(NamedTuple):
    start: Any
    """With its size, this reads it again. It is JSON."""
    values: Sequence[Any]
    numbers: Sequence[int]
    """They tell the part's samples apart, and seed their draws."""
    form: Form
    nbytes: int
    check: str
    """A hash of its content."""
    done: float
    """How much of the piece it completes, or 0 if that is not known."""
    failures: Sequence[Failure] = ()


class Opened:
    """A part that lanes can read pieces of. Any thread may use it."""

    is_numbered = False
    """Whether a block starts at a sample's number, which still means something if the part changes."""

    def blocks(self, piece: Piece, round: int, start: Any, size: Size) -> Iterator[Block]:
        """From the block with this `start` on, or from the first if that is None. This one is of a part without samples."""
        return iter(())


def cut_samples(data: bytes, base: int, edges: list[int], file: LocalFile | None) -> tuple[list[Any], Form]:
    """The values between some offsets of a tar. `data` has its bytes from `base` on."""
    if file:
        return [start * OFFSET_UNIT + end - start for start, end in pairwise(edges)], file
    return [data[start - base : end - base] for start, end in pairwise(edges)], "tar"


class Indexed(Opened):
    """A plain tar whose commit record says where each sample lies."""

    is_numbered = True

    def __init__(self, shard: StoredShard, lengths: Sequence[int], digest: str, file: LocalFile | None) -> None:
        self._shard, self._digest, self._offsets, self._file = shard, digest, BLOCK * np.cumsum([0, *lengths]), file

    def blocks(self, piece: Piece, round: int, start: Any, size: Size) -> Iterator[Block]:
        offsets, (low, high) = self._offsets, piece.within(len(self._offsets) - 1)
        at = max(start, low) if isinstance(start, int) else low
        while at < high:
            stop = min(max(int(offsets.searchsorted(offsets[at] + size(), "right")) - 1, at + 1), high)
            data = read_range(self._shard, int(offsets[at]), int(offsets[stop]), self._digest)
            values, form = cut_samples(data, int(offsets[at]), offsets[at : stop + 1].tolist(), self._file)
            block = Block(at, values, range(at, stop), form, len(data), hash_of(data), (stop - low) / (high - low))
            del data
            yield block
            at = stop


class Listed(Opened):
    """Items in memory, or loose files."""

    is_numbered = True

    def __init__(self, part: Part) -> None:
        self._part = part

    def blocks(self, piece: Piece, round: int, start: Any, size: Size) -> Iterator[Block]:
        low, high = piece.within(len(self._part.entries))
        at = max(start, low) if isinstance(start, int) else low
        while at < high:
            values, room = list[Any](), size()
            while room > 0 and at + len(values) < high:
                values.append(self._part.sample(at + len(values)))
                room -= weight_of(values[-1])
            numbers = range(at, at := at + len(values))
            yield Block(
                numbers[0], values, numbers, "sample", size() - room, outline_of(values[0]), (at - low) / (high - low)
            )


def weight_of(sample: Any) -> int:
    """Roughly its bytes in memory, wherever it is stored. Blocks end by it, so it must never change."""
    return weigh(sample) + 512 - (weigh(sample.get("__url__")) if isinstance(sample, dict) else 0)


def hash_of(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:8]


def outline_of(sample: Any) -> str:
    """A hash of what is plain in a sample, and the same wherever it is stored."""
    fields = sample.items() if isinstance(sample, Mapping) else [("", sample)]
    plain = [value for name, value in fields if name != "__url__" and type(value) in (bytes, str, int, float)]
    return hash_of(b"".join(value if type(value) is bytes else ascii(value).encode() for value in plain))


def damage(label: str, error: ShardmrError) -> Failure:
    """It has no key, since it stands for the rest of the shard."""
    return Failure(None, "", label, "Reading", Caught.of(error))
