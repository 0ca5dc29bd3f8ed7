"""Files of token ids as samples: Megatron's with their indexes, or flat ones."""

import functools
import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from shardmr.common.errors import MissingError, ShardError, UsageError
from shardmr.common.threads import map_io
from shardmr.formats.kinds import ARRAY, tagged
from shardmr.formats.names import numbered_key
from shardmr.formats.token_index import HEADER_BYTES, Layout
from shardmr.ops.fingerprint import digest
from shardmr.sources.base import Part, RandomAccessPart, Samples, Source
from shardmr.sources.table_folders import check_finished
from shardmr.storage.backends.base import Stat
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext

FIELD, SUFFIX = "ids.npy", ".bin"
_LENGTH = 2048
_PAGE, _READ_BYTES = 2**17, 2**23
_LLM_C = {20240520: "uint16", 20240801: "uint32"}
"""The types that the first number of llm.c's header stands for."""


def index_of(file: Location) -> Location:
    return file.parent / f"{file.name.removesuffix(SUFFIX)}.idx"


@dataclass(frozen=True)
class TokenFile:
    location: Location
    stat: Stat
    dtype: str
    count: int
    """Of its samples."""
    layout: Layout | None = None
    index_stat: Stat | None = None
    start: int = 0
    """Of a flat file's ids. Its samples end at `eos`, or have `length` ids."""
    eos: int | None = None
    length: int = _LENGTH

    @property
    def itemsize(self) -> int:
        return int(self.dtype.lstrip("uint")) // 8

    def misfit(self, why: str) -> ShardError:
        return ShardError(
            f"{index_of(self.location)} does not fit {self.location}: {why}. Fetch or write the two again."
        )

    def in_index(self, start: int, count: int, dtype: str) -> Any:
        import numpy as np

        end = start + count * np.dtype(dtype).itemsize
        return np.frombuffer(index_of(self.location).read(start, end, self.index_stat), dtype)


def open_tokens(
    location: Location, dtype: str | None = None, eos: int | None = None, length: int | None = None
) -> TokenFile:
    stat = location.stat()
    if stat.size is None or not stat.ranges:
        raise UsageError(f"{location} cannot be read in ranges, as a file of tokens must be. Copy it to a disk.")
    if (index_stat := index_of(location).stat_or_none()) is None:
        return _flat(location, stat, dtype, eos, length or _LENGTH)
    file = TokenFile(location, stat, "uint8", 0, None, index_stat)
    try:
        layout = Layout.of(index_of(location).read(0, min(HEADER_BYTES, index_stat.size or 0), index_stat))
    except ValueError as error:
        raise file.misfit(str(error)) from None
    if eos is not None or length or dtype not in (None, layout.dtype):
        raise UsageError(
            f"{location} has an .idx, which gives its documents and the type {layout.dtype}. Leave dtype, eos and length out."
        )
    file, count = replace(file, dtype=layout.dtype, count=layout.documents, layout=layout), layout.sequences
    if index_stat.size not in (layout.size, layout.size + count):  # a file for several modalities has a byte for each
        raise file.misfit(f"it has {index_stat.size:,} bytes, where its header needs {layout.size:,}")
    ends = (file.in_index(at, 1, kind)[0] for at, kind in ((layout.edges_at - 8, "<i8"), (layout.starts_at - 4, "<i4")))
    if (size := int(next(ends)) + int(next(ends)) * file.itemsize if count else 0) != stat.size:
        raise file.misfit(f"it lists {size:,} bytes of ids, and there are {stat.size:,}")
    if (file.in_index(layout.edges_at, 1, "<i8")[0], file.in_index(layout.size - 8, 1, "<i8")[0]) != (0, count):
        raise file.misfit("its documents do not cover its sequences")
    return file


def _flat(location: Location, stat: Stat, dtype: str | None, eos: int | None, length: int) -> TokenFile:
    import numpy as np

    size = stat.size or 0
    head, start, stated = location.read(0, min(size, 1024), stat), 0, None
    if head.startswith(b"\x93NUMPY\1"):
        (shape, _, kind), start = np.lib.format.read_array_header_1_0(buffer := io.BytesIO(head[8:])), 8 + buffer.tell()
        if len(shape) != 1 or kind.kind not in "iu" or not kind.isnative:
            raise ShardError(f"{location} holds {kind} of shape {shape}, and not a row of token ids. Flatten it.")
        stated = kind.name
    elif len(head) == 1024 and (stated := _LLM_C.get(struct.unpack_from("<i", head)[0])):
        start = 1024
    elif head[257:262] == b"ustar":
        raise ShardError(f"{location} is a tar, and not a file of token ids. Use read.")
    if stated and dtype not in (None, stated):
        raise UsageError(f"The header of {location} says that its ids are {stated}, and not {dtype}. Leave dtype out.")
    if not (dtype := stated or dtype):
        raise UsageError(
            f'{location} has no {index_of(location).name} beside it. If it is flat ids, give their type, such as dtype="uint16".'
        )
    file = TokenFile(location, stat, dtype, 0, start=start, eos=eos, length=length)
    ids, rest = divmod(size - start, file.itemsize)
    if rest or (start == 1024 and struct.unpack_from("<i", head, 8)[0] != ids):
        raise ShardError(
            f"{location} has {size:,} bytes, which do not fit its {dtype} ids. Check dtype, or fetch it again."
        )
    return replace(file, count=-(-ids // length) if eos is None else len(_document_edges(file)) - 1)


@functools.lru_cache(maxsize=8)
def _document_edges(file: TokenFile) -> Any:
    """It reads the whole file."""
    import numpy as np

    size, found = file.stat.size or 0, [np.array([file.start])]
    for at in range(file.start, size, _READ_BYTES):
        ids = np.frombuffer(file.location.read(at, min(at + _READ_BYTES, size), file.stat), file.dtype)
        found.append(at + (np.flatnonzero(ids == file.eos) + 1) * file.itemsize)
    if len(edges := np.concatenate(found)) == 1 and size > file.start:
        raise UsageError(f"{file.location} has no id {file.eos} as {file.dtype}. Check eos and dtype.")
    return edges if edges[-1] == size else np.append(edges, size)


@functools.lru_cache(maxsize=512)
def _edges(file: TokenFile, first: int, count: int) -> Any:
    """The first byte of so many samples, and the end of the last."""
    import numpy as np

    if (layout := file.layout) is None:
        return np.minimum(
            file.start + np.arange(first, first + count + 1) * file.length * file.itemsize, file.stat.size or 0
        )
    firsts = file.in_index(layout.edges_at + 8 * first, count + 1, "<i8")
    if (np.diff(firsts) < 0).any() or not 0 <= (low := int(firsts[0])) <= (high := int(firsts[-1])) <= layout.sequences:
        raise file.misfit(f"its documents from number {first:,} on are out of order")
    starts = file.in_index(layout.starts_at + 8 * low, min(high + 1, layout.sequences) - low, "<i8")
    starts = np.append(starts, file.stat.size or 0) if high == layout.sequences else starts
    lengths = file.in_index(HEADER_BYTES + 4 * low, high - low, "<i4").astype(np.int64)
    if (np.diff(starts) != lengths * file.itemsize).any() or (lengths < 0).any() or starts[0] * (not low):
        raise file.misfit(f"the sequences from number {low:,} on do not follow each other")
    return starts[firsts - low]


@functools.lru_cache(maxsize=512)
def _page(file: TokenFile, number: int) -> bytes:
    """Loaders and streams ask for runs of neighbours, one sample at a time."""
    return file.location.read(number * _PAGE, min((number + 1) * _PAGE, file.stat.size or 0), file.stat)


class TokenPart(RandomAccessPart):
    def __init__(self, file: TokenFile, number: int, samples: range, prefix: str = "") -> None:
        super().__init__("", number, samples, samples.start)
        self.label, self.location, self.is_nearby = file.location.label, file.location, file.location.is_local
        self.is_portable, self._file, self._prefix = file.location.protocol != "memory", file, prefix
        self._found = None if file.eos is None else _document_edges(file)[samples.start : samples.stop + 1]

    @property
    def _edges(self) -> Any:
        return _edges(self._file, self.first, len(self.entries)) if self._found is None else self._found

    def nbytes(self) -> int:
        return (self._file.stat.size or 0) * len(self.entries) // (self._file.count or 1)

    def locations(self) -> list[Location]:
        return [self._file.location, *[index_of(self._file.location)] * bool(self._file.layout)]

    def origin(self, folder: Location) -> Origin:
        file = self._file
        versions = file.stat[:2], file.index_stat and file.index_stat[:2]
        return Origin(file.location.relative_to(folder), digest((versions, self._shape)))

    @property
    def _shape(self) -> tuple[Any, ...]:
        return self._file.dtype, self._file.eos, self._file.length, self.first, len(self.entries), self._prefix

    @functools.cached_property
    def digest(self) -> str:  # type: ignore[override]
        """It outlasts a copy, so that a loader's state does."""
        return digest((self._file.stat.size, self._shape, _page(self._file, 0)[:4096] if self._file.stat.size else b""))

    def sample(self, at: int) -> Any:
        start, end = self._edges[at : at + 2].tolist()
        pages = (
            memoryview(_page(self._file, n))[max(start - n * _PAGE, 0) : end - n * _PAGE]
            for n in range(start // _PAGE, -(-end // _PAGE))
        )
        return self._made(at, bytearray().join(pages))

    def samples(self, context: ReadContext) -> Samples:
        edges, file, base, data = self._edges.tolist(), self._file, 0, memoryview(b"")
        for at, (start, end) in enumerate(pairwise(edges)):
            if end > base + len(data):
                context.check()
                base, data = (
                    start,
                    memoryview(file.location.read(start, max(min(start + _READ_BYTES, edges[-1]), end), file.stat)),
                )
            context.consumed += 1
            yield self._made(at, bytearray(data[start - base : end - base]))

    def _made(self, at: int, data: bytearray) -> dict[str, Any]:
        import numpy as np

        ids = tagged(np.frombuffer(data, self._file.dtype), ARRAY)
        return {"__key__": self._prefix + numbered_key(self.first + at), "__url__": self.label, FIELD: ids}


@dataclass(frozen=True)
class Tokens(Source):
    items: tuple[tuple[Location, bool], ...]
    dtype: str | None = None
    eos: int | None = None
    length: int | None = None
    per_shard: int = 20_000

    def __str__(self) -> str:
        return f"from_tokens({self.items[0][0]}{f' and {len(self.items) - 1:,} more' if self.items[1:] else ''})"

    def home(self) -> Location:
        return self.items[0][0]

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        found = [file for item in self.items for file in _files_named(*item)]
        are_indexed = map_io(lambda file: index_of(file).stat_or_none() is not None, found, io_threads(found[0]))
        if any(are_indexed) and not all(are_indexed):
            lacking = index_of(found[are_indexed.index(False)])
            raise MissingError(f"{lacking} is missing, and the other files have theirs. Fetch or write it again.")
        files = map_io(lambda file: open_tokens(file, self.dtype, self.eos, self.length), found, io_threads(found[0]))
        parts: list[Part] = []
        for number, file in enumerate(files):
            for first in range(0, file.count or 1, self.per_shard):
                samples = range(first, min(first + self.per_shard, file.count))
                parts.append(TokenPart(file, len(parts), samples, f"{number:05d}_" * bool(files[1:])))
        return parts


def _files_named(location: Location, is_glob: bool) -> list[Location]:
    """Megatron names a pair by what comes before its extensions."""
    stat = None if is_glob else location.stat_or_none()
    if not (is_glob or (stat and stat.is_folder)):
        is_named = stat and not location.name.endswith(".idx")
        return [
            location
            if is_named
            else location.parent / f"{location.name.removesuffix('.idx').removesuffix(SUFFIX)}{SUFFIX}"
        ]
    found = (
        location.glob()
        if is_glob
        else [location / name for name in sorted(location.entries()) if name.endswith((SUFFIX, ".idx"))]
    )
    found = [own.parent / f"{own.name[:-4]}{SUFFIX}" if own.name.endswith(".idx") else own for own in found]
    for folder in {own.parent for own in found} or ({location} if stat else ()):
        check_finished(folder, lambda name: name.endswith(SUFFIX))
    if not found:
        raise MissingError(f"{location} names no {SUFFIX} file. Check it, and the working directory.")
    return list(dict.fromkeys(found))
