"""Reads the members of a tar stream, and verifies every header and the end marker."""

import logging
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from isal.isal_zlib import adler32

from shardmr import native
from shardmr.common.errors import ShardError, TruncatedError
from shardmr.common.settings import limits, past_limit
from shardmr.formats import tar_headers as headers
from shardmr.formats.codecs.registry import BY_MARK
from shardmr.formats.compression import joined
from shardmr.formats.names import drop_dot_slash, split_name, text
from shardmr.formats.tar_headers import BLOCK, ZERO_BLOCK, padded

Member = tuple[bytes, str, int, int, Any]
"""Key, field, offset of the payload, its size, and the payload. If that was not asked for, a typed member has its mark."""

LINK = -1
"""The size of a member that is a link. Its payload is then (is symbolic, the target's name)."""

COMING = -2
"""The size in a notice that a large member of this key is next. Its reader can let go of the sample before it first."""

WHOLE = -3
"""The size of an entry whose payload is a list of samples that the kernel has grouped. It has the last one's key."""
_BUFFER = 256 * 1024
_SALVAGE = ", or keep its whole samples with `shardmr cat --salvage`."
_HOP = 8192
_LARGEST_READ = 4 * 2**20
_MEMO_ENTRIES = 1 << 16
_unpack = struct.Struct("100s24x12s12x8sB147xB40xB").unpack_from
_FILE = ord("0")
_MTIME_ONLY = re.compile(rb"(\d\d mtime=)[\d.]+\n")


class Memo(dict[bytes, Any]):
    """Headers repeat their parts, so what each part means is worked out once."""

    def __init__(self, meaning: Callable[[bytes], Any]) -> None:
        self._meaning = meaning

    def __missing__(self, part: bytes) -> Any:
        if len(self) > _MEMO_ENTRIES:
            self.clear()
        meaning = self[part] = self._meaning(part)
        return meaning


def plain_field(rest: bytes) -> str:
    """The field in what follows a name's first dot. Raises ValueError if the whole name has to decide."""
    field = rest.partition(b"\0")[0]
    parts = split_name(b"key." + field)
    if parts is None or b"/" in field or field == b"db":  # as in Thumbs.db
        raise ValueError(rest)
    return parts[1]


def _group(buffer: bytes, start: int) -> bytes:
    """The group name in the header that ends at `start`."""
    return buffer[start - BLOCK + headers.GROUP.start : start - BLOCK + headers.GROUP.stop].rstrip(b"\0")


def marked_value(payload: bytes | None, group: bytes, label: str, key: bytes, field: str) -> Any:
    """A member's value. Without its payload, that is the mark of its type, or None."""
    if group not in BY_MARK:
        return payload
    try:
        return group if payload is None else BY_MARK[group](payload, field)
    except ValueError:
        raise ShardError(
            f'{label} is damaged: "{text(key)}.{field}" is marked {text(group)}, and holds {payload!r:.60}. Fetch or write '
            "it again."
        ) from None


_sizes, _fields = Memo(headers.number), Memo(plain_field)
# The low half of Adler-32 is a quick sum of bytes. This gives its value for a sound header with a given checksum field.
_sums = Memo(lambda checksum: (1 + headers.number(checksum) - 8 * ord(" ") + sum(checksum)) % 65521)


def plain_sample_ends(descriptor: int) -> list[int] | None:
    """The block at which each sample of a file ends, without the GIL. None unless it is an ordinary, sound, sorted tar."""
    found = native.tar and native.tar.index_file(descriptor, limits.member_bytes)
    if not found:
        return None
    pairs, names = memoryview(found[0]).cast("Q"), [found[1][at : at + 100] for at in range(0, len(found[1]), 100)]
    with suppress(ValueError):
        if len(set(map(plain_field, names))) == len(names) and len(set(pairs[1::2])) == len(pairs) // 2:
            return pairs[::2].tolist()
    return None


def alike_samples(data: bytes, start: int, size: int) -> tuple[list[int], list[bytes], tuple[str, ...]] | None:
    """For bytes from the middle of a tar of this size: the ends, keys and fields of all samples but the last.

    None unless there are some, and all are plain and have the same fields.
    """
    found = native.tar and native.tar.alike_samples(data, start, size, limits.member_bytes)
    with suppress(ValueError):
        if found and found[0]:
            return found[0], found[1], tuple(map(_fields.__getitem__, found[2]))
    return None


class Scanner:
    """The members of one tar stream, or of several joined end to end, in lists.

    `read(n)` gives fewer than n bytes only at the end. With `skip`, which moves on and returns how far it got,
    payloads are passed over. A `fragment` is a range of whole samples, and so needs no end marker.
    Offsets count from `start`.
    """

    def __init__(
        self,
        read: Callable[[int], bytes],
        label: str,
        *,
        skip: Callable[[int], int] | None = None,
        fragment: bool = False,
        start: int = 0,
    ) -> None:
        self.label = label
        self.skipped = 0
        self.url: str | None = None
        """If this is set, the lists may also have `WHOLE` samples, with this as their `__url__`."""
        self.others: dict[bytes, tuple[int, int]] = {}  # files outside any sample, which a link may point to
        self._read, self._skip, self._fragment = read, skip, fragment
        self._buffer, self._is_partial = b"", start > 0
        self._base, self._at = start, 0  # where the buffer starts in the stream, and where we are in the buffer
        self._next_read = _BUFFER
        self._zero_blocks = 0
        self._last_key = b""
        self._coming: tuple[bytes, str, int, int, bytes] | None = None
        self._idle_pax: tuple[bytes, ...] = ()  # tarfile puts a header with only an mtime before every file

    def __iter__(self) -> Iterator[list[Member]]:
        while self._fill():
            members: list[Member] = []
            base = self._base
            try:
                while self._base == base and self._at < len(self._buffer) and not self._coming:
                    if not self._zero_blocks:
                        self._take_plain_files(members)
                    if self._base == base and self._at < len(self._buffer) and not self._coming:
                        self._take_anything(members)
            except ShardError:
                yield members
                raise
            yield members
            if self._coming:
                (key, field, offset, size, group), self._coming = self._coming, None
                yield [(key, field, offset, size, marked_value(self._payload(size), group, self.label, key, field))]
        if self._zero_blocks < 2 and not self._fragment:
            raise self._truncated()
        if self.others and not self._last_key and not self._is_partial:
            logging.getLogger("shardmr").warning(
                "%s has files but gives no sample. All %d, such as %r, are skipped as litter or for lack of a name "
                "like KEY.EXTENSION.", self.label, len(self.others), text(next(iter(self.others))),
            )  # fmt: skip

    def _take_plain_files(self, members: list[Member]) -> None:
        """The quick path: take files with simple names, and stop at anything else or after the buffer's last."""
        buffer, at, base = self._buffer, self._at, self._base
        if native.tar:
            at = native.tar.scan(
                buffer, at, base, limits.member_bytes, _fields, BY_MARK, self._skip is None, self.url, members
            )
            self._last_key = members[-1][0] if at > self._at else self._last_key
        end, largest, idle_pax = len(buffer), limits.member_bytes, self._idle_pax
        sizes, sums, fields, append = _sizes, _sums, _fields, members.append
        payloads = self._skip is None
        last_key = b"."  # no key holds a dot here
        try:
            while True:
                if idle_pax and buffer.startswith(idle_pax, at) and at + 1024 < end:
                    at += 1024
                name, size, checksum, kind, in_group, prefixed = _unpack(buffer, at)
                start = at + 512
                if kind != _FILE or prefixed or adler32(buffer[at:start]) & 0xFFFF != sums[checksum]:
                    break
                key, _, field = name.partition(b".")
                size, field = sizes[size], fields[field]
                if key != last_key:
                    if not key or key[-1] == 47 or 0 in key or (95 in key and key.find(b"__") >= 0):  # "/", "_"
                        break
                    last_key = key
                if size > largest:
                    break
                at = (start + size + 511) & -512
                if at > end:
                    break
                if in_group != 58:  # the ":" of a type's mark
                    append((last_key, field, base + start, size, buffer[start : start + size] if payloads else None))
                else:
                    payload = buffer[start : start + size] if payloads else None
                    value = marked_value(payload, _group(buffer, start), self.label, last_key, field)
                    append((last_key, field, base + start, size, value))
        except (ValueError, struct.error):
            pass
        self._last_key = self._last_key if last_key == b"." else last_key
        self._at = at if at <= end else start
        if at > end:
            append(self._member(last_key, field, base + start, size, _group(buffer, start)))

    def _take_anything(self, members: list[Member]) -> None:
        """The careful path: take one entry of any kind, with the long-name and PAX headers before it."""
        header = self._header()
        if header is None:
            return
        name, size, kind, link, group = header
        is_file = kind in b"0\x007" and not name.endswith(b"/")
        parts = split_name(name) if is_file or kind in b"12" else None
        if parts is not None:
            self._last_key = parts[0]
        if kind in b"123456":
            size = 0
        offset = self._base + self._at
        if parts is None:
            self._pass(size)
            self.skipped += 1
            if is_file:
                self.others[drop_dot_slash(name)] = (offset, size)
        elif not is_file:
            members.append((*parts, offset, LINK, (kind == b"2", link)))
        elif size > limits.member_bytes:
            raise ShardError(
                f'{self.label} has a member "{text(name)}" of {size:,} bytes, {past_limit("member_bytes")}'
            )
        else:
            members.append(self._member(*parts, offset, size, group))

    def _member(self, key: bytes, field: str, offset: int, size: int, group: bytes) -> Member:
        if self._skip is not None:
            self._pass(size)
            return key, field, offset, size, marked_value(None, group, self.label, key, field)
        if size > _LARGEST_READ:
            self._coming = key, field, offset, size, group
            return key, field, offset, COMING, None
        return key, field, offset, size, marked_value(self._payload(size), group, self.label, key, field)

    def _header(self) -> headers.Header | None:
        """The next entry's header with its extensions applied, or None for padding."""
        extended: dict[bytes, bytes] = {}
        awaited = False
        while True:
            if not self._fill():
                raise self._truncated()
            offset = self._base + self._at
            block = self._buffer[self._at : self._at + BLOCK]
            self._at += len(block)
            if not awaited and ZERO_BLOCK.startswith(block):
                self._zero_blocks += len(block) == BLOCK
                if self._zero_blocks == 2 and self._buffer.count(0, self._at) == len(self._buffer) - self._at:
                    self._at = len(self._buffer)  # the padding, all at once
                return None
            header = headers.parse(block)
            if header is None or (self._zero_blocks == 1 and not self._fragment):
                raise self._bad_header(block, offset)
            self._zero_blocks = 0
            if header.kind not in b"xXgLK":
                return self._extend(header, extended, offset)
            extended.update(self._extension(block, header, offset))
            if header.kind == b"g" and not awaited:
                return None
            awaited = True

    def _extension(self, block: bytes, header: headers.Header, offset: int) -> dict[bytes, bytes]:
        if header.size > limits.header_bytes:
            raise ShardError(
                f"{self.label} has a header of {header.size:,} bytes at byte {offset:,}, {past_limit('header_bytes')}"
            )
        data = self._payload(header.size)
        if header.kind in b"LK":
            return {b"path" if header.kind == b"L" else b"linkpath": data.partition(b"\0")[0]}
        if header.kind == b"x" and (found := _MTIME_ONLY.fullmatch(data)):
            self._idle_pax = (block + found[1], *self._idle_pax[:3])
        try:
            records = headers.parse_pax(data)
        except ValueError:
            raise self._damaged(f"the PAX header at byte {offset:,} is malformed") from None
        return {} if header.kind == b"g" else records

    def _extend(self, header: headers.Header, extended: dict[bytes, bytes], offset: int) -> headers.Header:
        name = extended.get(b"path") or header.name
        if header.kind in b"SM" or any(record.startswith(b"GNU.sparse") for record in extended):
            raise ShardError(
                f'{self.label} stores "{text(extended.get(b"GNU.sparse.name", name))}" as a sparse or multi-volume '
                "member. Pack it again without --sparse and --multi-volume."
            )
        size = extended.get(b"size") or b"%d" % header.size
        if not size.isdigit() or len(size) > 30:
            raise self._damaged(f"the PAX header before byte {offset:,} has a bad size")
        return header._replace(name=name, size=int(size), link=extended.get(b"linkpath") or header.link)

    def _fill(self) -> bool:
        """Make sure that the buffer has something left. False at the end of the stream."""
        if self._at == len(self._buffer):
            self._base += self._at
            self._buffer, self._at = self._read(self._next_read), 0
            self._next_read = min(_BUFFER, 4 * self._next_read)
        return bool(self._buffer)

    def _payload(self, size: int) -> bytes:
        pieces = [self._buffer[self._at : self._at + size]]
        self._at += len(pieces[0])
        missing = size - len(pieces[0])
        payload = (b"".join if missing <= _LARGEST_READ else joined)(chain(pieces, self._pieces(missing)))
        self._advance(padded(size) - size)
        return payload

    def _pieces(self, missing: int) -> Iterator[bytes]:
        while missing:
            if not (piece := self._read(min(missing, _LARGEST_READ))):
                raise self._truncated()
            self._base += len(piece)
            missing -= len(piece)
            yield piece

    def _pass(self, size: int) -> None:
        self._advance(padded(size))
        if self._skip is not None and size > 4 * _HOP:
            self._next_read = _HOP

    def _advance(self, count: int) -> None:
        inside = min(count, len(self._buffer) - self._at)
        self._at += inside
        count -= inside
        while count:
            moved = self._skip(count) if self._skip else len(self._read(min(count, _BUFFER)))
            if not moved:
                raise self._truncated()
            self._base += moved
            count -= moved

    def _truncated(self) -> ShardError:
        end = self._base + len(self._buffer)
        if not end:
            return TruncatedError(f"{self.label} is empty: it has 0 bytes, not even an end marker. Fetch it again.")
        return TruncatedError(
            f"{self.label} is truncated: it ends at byte {end:,}{self._where('in or after')}, with no end marker. "
            f"Fetch or write it again{_SALVAGE}"
        )

    def _bad_header(self, block: bytes, offset: int) -> ShardError:
        if offset == 0 and block[257:262] != b"ustar":
            start = block.lstrip()[:40]
            if start.startswith((b"<", b"{")):
                return ShardError(
                    f"{self.label} is not a tar file: it looks like an HTML, XML or JSON error page ({start!r}). "
                    "Check the address and the credentials, and fetch it again."
                )
            return ShardError(
                f"{self.label} is not a tar file, or is truncated or damaged in its first header: it starts with "
                f"{start.rstrip(ZERO_BLOCK)!r}. Check the name, and fetch it again."
            )
        if len(block) < BLOCK:
            return self._truncated()
        if self._zero_blocks == 1:
            return self._damaged(f"the header at byte {offset - BLOCK:,} is blank")
        return self._damaged(f"the header at byte {offset:,} fails its checksum")

    def _damaged(self, what: str) -> ShardError:
        return ShardError(f"{self.label} is damaged: {what}{self._where('after')}. Fetch or write it again{_SALVAGE}")

    def _where(self, relation: str) -> str:
        return f', {relation} sample "{text(self._last_key)}"' if self._last_key else ""
