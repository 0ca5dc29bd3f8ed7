"""gzip, zstd, bz2 and xz: told by content when reading, and by name when writing."""

import io
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from isal import igzip_lib, isal_zlib

from shardmr.common.errors import ShardError, TruncatedError
from shardmr.formats import tar_headers as headers

_PIECE = 2**20
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"P*M\x18": "zstd", b"BZh": "bz2", b"\xfd7zXZ\0": "xz"}
_SUFFIXES = {
    ".tar.gz": "gzip", ".tgz": "gzip", ".tar.zst": "zstd", ".tar.zstd": "zstd", ".tzst": "zstd",
    ".tar.bz2": "bz2", ".tbz2": "bz2", ".tbz": "bz2", ".tar.xz": "xz", ".txz": "xz", ".tar": None,
}  # fmt: skip


def shard_suffix(name: str) -> str:
    """The ending that marks a name as a shard's, such as ".tar.gz", or ""."""
    if name.endswith(".tar"):
        return ".tar"
    lower = name.lower()
    return next((suffix for suffix in _SUFFIXES if lower.endswith(suffix)), "")


def by_name(name: str) -> str | None:
    return _SUFFIXES.get(shard_suffix(name))


def by_content(start: bytes) -> str | None:
    """The compression of a file, from its first block."""
    kind = next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None)
    # A plain tar starts with a member's name, which may be anything.
    return kind if kind and headers.parse(start[: headers.BLOCK]) is None else None


def sniff(chunks: Iterable[bytes]) -> tuple[str | None, Iterator[bytes]]:
    """The compression of a stream, and the stream from its start."""
    rest = iter(chunks)
    start = b""
    while len(start) < headers.BLOCK and (chunk := next(rest, None)) is not None:
        start += chunk
    return by_content(start), chain([start], rest)


def decompress(chunks: Iterable[bytes], kind: str | None, label: str) -> Iterator[bytes]:
    """The content of one or more compressed streams, in pieces of bounded size, with checksums verified."""
    if kind is None:
        yield from chunks
        return
    stream = None
    for data in chunks:
        while data or (stream is not None and not stream.needs_input):
            if stream is None:
                if not (data := data.lstrip(b"\0")):
                    break
                stream = _decompressor(kind)
            try:
                piece = stream.decompress(data, _PIECE)
            except Exception as error:  # each library has an error class of its own
                raise ShardError(
                    f"{label} is damaged: its {kind} data is corrupt or fails its checksum ({error}). Fetch it again."
                ) from None
            data = b""
            if stream.eof:
                data, stream = stream.unused_data, None
            if piece:
                yield piece
    if stream is not None:
        raise TruncatedError(
            f"{label} is truncated: its {kind} stream ends early. Fetch or write it again, "
            "or keep its whole samples with `shardmr cat --salvage`."
        )


def compressor(kind: str) -> Any:
    """An object with `compress` and `flush`. Its output holds no timestamp."""
    if kind == "gzip":
        return isal_zlib.compressobj(2, wbits=31)
    if kind == "zstd":
        zstd = _zstd()
        return zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
    if kind == "bz2":
        import bz2

        return bz2.BZ2Compressor()
    import lzma

    return lzma.LZMACompressor()


def drained(packer: Any, kind: str) -> bytes | None:
    """All that a compressor holds back, without ending its stream. None if its kind cannot do that."""
    if kind not in ("gzip", "zstd"):
        return None
    return packer.flush(isal_zlib.Z_SYNC_FLUSH if kind == "gzip" else packer.FLUSH_BLOCK)


def _decompressor(kind: str) -> Any:
    if kind == "gzip":
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if kind == "zstd":
        # `zstd --long=31` needs 2 GiB, but only for a file that asks for it.
        return _zstd().ZstdDecompressor(options={_zstd().DecompressionParameter.window_log_max: 31})
    if kind == "bz2":
        import bz2

        return bz2.BZ2Decompressor()
    import lzma

    return lzma.LZMADecompressor()


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


class ChunkReader:
    """`read(n)` over an iterator of chunks."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._chunk = b""
        self._at = 0
        self._error: TruncatedError | None = None

    def read(self, size: int) -> bytes:
        pieces = []
        while size:
            if self._at == len(self._chunk):
                try:
                    chunk = None if self._error else next(self._chunks, None)
                except TruncatedError as error:
                    self._error, chunk = error, None
                if chunk is None:
                    break
                self._chunk, self._at = chunk, 0
            pieces.append(self._chunk[self._at : self._at + size])
            self._at += len(pieces[-1])
            size -= len(pieces[-1])
        if self._error and size and not any(pieces):
            raise self._error  # only now, so that what came before the cut is delivered
        return b"".join(pieces)


def joined(pieces: Iterable[bytes]) -> bytes:
    """As `b"".join`, without holding all the pieces beside the whole."""
    rest = iter(pieces)
    first, second = next(rest, b""), next(rest, None)
    if second is None:
        return first
    (whole := io.BytesIO()).writelines(chain((first, second), rest))
    return whole.getvalue()
