"""Turn samples into tar bytes, refusing whatever would not read back the same."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import xxhash
from isal.isal_zlib import adler32

from shardmr import native
from shardmr.common.errors import FieldError
from shardmr.formats import compression
from shardmr.formats import tar_headers as headers
from shardmr.formats.cells import FileHolder
from shardmr.formats.codecs.registry import encode_marked, plain_encoder
from shardmr.formats.names import is_stored, raw, split_name, suffix_of
from shardmr.formats.tar.grouping import KeyTable

Packed = tuple[str, tuple[str, ...], bytes]
"""A sample ready for a shard: its key, its fields, and its headers and payloads."""

_AFTER_CHECKSUM = b"0" + headers.AFTER_KIND
_FIXED_SUM = 8 * ord(" ") + sum(_AFTER_CHECKSUM)

_BLANK = headers.build(b"", 0)
_UNIQUE = "Make keys unique, as with a map that sets __key__."
_COMPRESS_BLOCK = 2**20
RECORD = 20 * headers.BLOCK


def pack(sample: Any, quality: int = 90) -> Packed:
    """Encode a sample's fields by their extensions, and put a header before each."""
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise FieldError(
            f"A sample to write must be a dict with a __key__, not a {type(sample).__name__}. "
            "Write before to_tuple, or map to a dict."
        )
    key: Any = sample.get("__key__")
    stem = raw(key) if type(key) is str and key.isalnum() and key != "Thumbs" else _checked_key(key, sample)
    entries, fields, suffixes = _layout(tuple(sample))
    if not fields:
        raise FieldError(f'Sample "{key}" has no fields, so it would vanish from the shard. Give it one, or filter it.')
    if native.tar and type(sample) is dict and (packed := native.tar.pack(_BLANK, stem, sample, suffixes)):
        return key, fields, packed
    payloads, marks = {}, {}
    for entry, field, _ in entries:
        payload = sample[entry]
        if dump := plain_encoder(field, payload.__class__):
            try:
                payload = dump(payload)
            except Exception:  # which the long way puts into words
                payload = encode_marked(field, payload, quality, key).data
        elif type(payload) is not bytes:
            if type(payload) is not str and isinstance(payload, FileHolder):
                payload = payload.to_write(sample)
            payload, mark = encode_marked(field, payload, quality, key)
            if mark:
                marks[entry] = mark
        payloads[entry] = payload
    if native.tar and not marks and (packed := native.tar.pack(_BLANK, stem, payloads, suffixes)):
        return key, fields, packed
    parts: list[bytes] = []
    for entry, _, suffix in entries:
        payload = payloads[entry]
        name = stem + suffix
        size = len(payload)
        if entry in marks:
            parts += (headers.build(name, size, marks[entry]), payload, bytes(-size % headers.BLOCK))
        elif len(name) > 100 or size >= 8**11:
            parts += (headers.build(name, size), payload, bytes(-size % headers.BLOCK))
        else:
            middle, total, padding = _sized(size)
            checksum = b"%06o\0 " % (total + (adler32(name, 0) & 0xFFFF))  # the low half of Adler-32 is a byte sum
            parts += (name.ljust(100, b"\0"), middle, checksum, _AFTER_CHECKSUM, payload, padding)
    return key, fields, b"".join(parts)


@lru_cache(maxsize=4096)
def _sized(size: int) -> tuple[bytes, int, bytes]:
    middle = headers.MODE_AND_OWNER + b"%011o\0" % size + headers.MTIME
    return middle, sum(middle) + _FIXED_SUM, bytes(-size % headers.BLOCK)


@lru_cache(maxsize=1024)
def _layout(entries: tuple[Any, ...]) -> tuple[list[tuple[str, str, bytes]], tuple[str, ...], dict[str, bytes]]:
    """Each entry that is a field, with the field as it will be read and the end of its member's name; and those apart."""
    fields: dict[str, str] = {}
    for entry in entries:
        if not isinstance(entry, str) or not entry or ("/" in entry and ".." in entry) or "\0" in entry:
            raise FieldError(f'{entry!r} cannot name a field. Use a word or an extension, such as "seg.png".')
        if is_stored(entry) and fields.setdefault(entry.lower(), entry) != entry:
            raise FieldError(
                f'The fields "{fields[entry.lower()]}" and "{entry}" are the same in lower case. Rename one of them.'
            )
    suffixes = {entry: raw(suffix_of(field)) for field, entry in fields.items()}
    return [(entry, field, suffixes[entry]) for field, entry in fields.items()], tuple(fields), suffixes


def _checked_key(key: Any, entries: Iterable[str]) -> bytes:
    if not isinstance(key, str) or not key:
        raise FieldError(f"A sample to write needs a __key__ that is text, and this one has {key!r}. Set one.")
    parts = key.split("/")
    if key.startswith("/") or ".." in parts or "\0" in key:
        raise FieldError(f'The key {key!r} is absolute, or holds ".." or a zero byte. Use a plain relative path.')
    if "." in parts[-1]:
        raise FieldError(f'The key "{key}" has a dot in its last part, where a reader would cut it. Replace the dot.')
    stem = raw(key)
    if not parts[-1] or key.startswith(".") or "__" in key or parts[-1].lower() == "thumbs":
        for _, field, suffix in _layout(tuple(entries))[0]:
            if split_name(stem + suffix) != (stem, field):
                raise FieldError(f'Readers would skip or rename "{key}.{field}". Give the sample another key.')
    return stem


def padded_length(length: int) -> int:
    """The size of a tar with this much content: GNU tar expects whole records."""
    return length + -length % RECORD


class Archive:
    """A shard being written: it takes packed samples and keeps what a commit record needs."""

    def __init__(self, write: Callable[[bytes], object], kind: str | None, *, is_recorded: bool = True) -> None:
        self.size = 0
        """Bytes stored so far, after compression."""
        self.blocks: list[int] = []
        """The length of each sample, in tar blocks."""
        self._write, self._kind, self._is_recorded = write, kind, is_recorded
        self._length = 0
        self._drained = 0, 0  # the length and the stored size, when the compressor last held nothing
        self._compressor = compression.compressor(kind) if kind else None
        self._pending = bytearray()
        self._hash = xxhash.xxh3_128()
        self._keys = KeyTable()
        self._last_key: str | None = None

    def refusal(self, packed: Packed) -> FieldError | None:
        """Admit a sample as the next one, or say why a reader would merge it into an earlier one."""
        key, fields, _ = packed
        if key == self._last_key:
            return FieldError(f'Two samples in a row have the key "{key}", so they would read as one. {_UNIQUE}')
        if self._keys.continues(key, fields):
            return FieldError(
                f'The key "{key}" returns with other fields, so a reader would merge the two samples. {_UNIQUE}'
            )
        self._last_key = key
        return None

    @property
    def has_samples(self) -> bool:
        return self._last_key is not None

    def has_key(self, key: str) -> bool:
        return key in self._keys

    def extend(self, samples: list[bytes]) -> None:
        """Append samples that were admitted."""
        if self._is_recorded:
            self.blocks += [len(sample) // headers.BLOCK for sample in samples]
        for data in samples if sum(map(len, samples)) > 8 * _COMPRESS_BLOCK else [b"".join(samples)]:
            self._add(data)

    def has_room(self, more: int, most: float) -> bool:
        """Whether the stored file would end within `most` bytes, even if the next `more` do not compress."""
        if self._compressor is None or self._kind is None:
            return padded_length(self._length + more + len(headers.END_MARKER)) <= most

        def fits() -> bool:
            return self._drained[1] + 1.01 * (self._length - self._drained[0] + more) + 1024 <= most

        if not fits():
            self._store(self._compressor.compress(bytes(self._pending)))
            self._pending.clear()
            if (rest := compression.drained(self._compressor, self._kind)) is not None:
                self._store(rest)
                self._drained = self._length, self.size
        return fits()

    def finish(self) -> str:
        """Write the end marker, and return the digest of the stored bytes."""
        length = self._length + len(headers.END_MARKER)
        self._add(headers.END_MARKER + bytes(padded_length(length) - length))
        if self._compressor:
            self._store(self._compressor.compress(bytes(self._pending)) + self._compressor.flush())
        return format_digest(self._hash)

    def _add(self, data: bytes) -> None:
        self._length += len(data)
        if self._compressor is None:
            return self._store(data)
        # Compressed bytes depend on how the input is cut, so it is always cut in the same places.
        for start in range(0, len(data), _COMPRESS_BLOCK):
            self._pending += data[start : start + _COMPRESS_BLOCK]
            if len(self._pending) >= _COMPRESS_BLOCK:
                self._store(self._compressor.compress(bytes(self._pending[:_COMPRESS_BLOCK])))
                del self._pending[:_COMPRESS_BLOCK]

    def _store(self, data: bytes) -> None:
        if data:
            if self._is_recorded:
                self._hash.update(data)
            self._write(data)
            self.size += len(data)


def digest_of(chunks: Iterable[bytes]) -> str:
    """The digest of stored bytes, as `Archive.finish` gives it."""
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return format_digest(state)


def format_digest(state: xxhash.xxh3_128) -> str:
    return f"xxh3-128:{state.hexdigest()}"
