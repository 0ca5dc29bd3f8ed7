"""Reads blocks of a plain tar that has no index, by ranges of bytes.

Lanes that share such a tar cut it by bytes. A cut moves on to the next header, and from there to the end of the sample that
has the member after that. The lanes on both sides work that out from the same bytes, so they agree.
"""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations, compress, groupby, pairwise
from operator import itemgetter, ne
from typing import Any

from shardmr.common.errors import DisorderError, ShardError, TruncatedError
from shardmr.formats import compression, tar_headers
from shardmr.formats.names import text
from shardmr.formats.tar.grouping import KeyTable
from shardmr.formats.tar.reader import LINK, Member, Scanner, alike_samples
from shardmr.formats.tar_headers import BLOCK, padded
from shardmr.loader.stream.blocks import Block, Opened, Size, cut_samples, damage, hash_of
from shardmr.loader.stream.dealing import Piece
from shardmr.storage.index import index_of
from shardmr.storage.ranges import LocalFile
from shardmr.storage.shard_reader import StoredShard

_LOCAL_HEAD, _REMOTE_HEAD, _SMALL = 2**20, 2**14, 2**18
_MAGIC, _MAGIC_AT = b"ustar", 257
_STEP, _TAIL, _MOST_SHAPES = 2**13, 2**21, 256


class Head:
    """What the start of a tar says about how to read it."""

    def __init__(self, shard: StoredShard) -> None:
        size, label = shard.stat.size or 0, shard.location.label
        self.data = _read(
            shard, 0, size if size <= _SMALL else min(size, _LOCAL_HEAD if shard.location.is_local else _REMOTE_HEAD)
        )
        self.compression = compression.by_content(self.data)
        content = b""
        with suppress(ShardError):
            for piece in compression.decompress([self.data], self.compression, label):
                if len(content := content + piece) >= _LOCAL_HEAD:
                    break
        members = _members(content, 0, 2**62, label)[0]
        samples = [{member[1] for member in run} for _, run in groupby(members, itemgetter(0))]
        self.shapes = set(map(frozenset, samples[:-1]))
        """The sets of fields that its samples have."""
        self.is_in_order = LINK not in map(itemgetter(3), members) and (
            len(samples) < 3 or bool(set.intersection(*samples[:-1]))
        )
        """Whether each sample seems to be in one place."""
        has_tars = any(
            content.startswith(_MAGIC, member[2] + _MAGIC_AT) or member[1].endswith("tar") for member in members
        )
        self.can_cut = content.startswith(_MAGIC, _MAGIC_AT) and not has_tars
        """Whether what looks like a header is one."""


class _Window:
    """Some consecutive bytes of a shard, so that none is fetched twice."""

    def __init__(self, shard: StoredShard, head: bytes) -> None:
        self.shard, self.size, self.base, self.data = shard, shard.stat.size or 0, 0, head

    def cover(self, start: int, stop: int) -> None:
        """And forget what lies before."""
        stop, end = min(stop, self.size), self.base + len(self.data)
        if not self.base <= start <= end or (self.shard.location.is_local and stop - end > end - start):
            # From the page cache, reading a little again is quicker than joining.
            self.base, self.data, end = start, b"", start
        if stop > end:
            self.base, self.data = start, self.data[start - self.base :] + _read(self.shard, end, stop)

    def header_from(self, start: int, kept: int) -> int:
        """The offset of the first header from `start` on, or the size. The bytes from `kept` on stay."""
        at = start
        while at < self.size:
            self.cover(min(kept, start), at + max(_STEP, at - start))
            found = self.data.find(_MAGIC, at - self.base)
            while found >= 0:
                offset = found - _MAGIC_AT
                if (
                    offset >= at - self.base
                    and not offset % BLOCK
                    and tar_headers.parse(self.data[offset : offset + BLOCK])
                ):
                    return self.base + offset
                found = self.data.find(_MAGIC, found + 1)
            at = self.base + len(self.data)
        return self.size


class Unindexed(Opened):
    def __init__(self, shard: StoredShard, head: Head, file: LocalFile | None) -> None:
        self._shard, self._label, self._file = shard, shard.location.label, file
        self._head, self._first_shapes = head.data if len(head.data) <= _SMALL else b"", head.shapes
        self._shapes: set[frozenset[str]] = set()
        self._is_checked, self._lock = False, threading.Lock()

    def blocks(self, piece: Piece, round: int, start: Any, size: Size) -> Iterator[Block]:
        window, keys = _Window(self._shard, self._head), KeyTable()
        low, high = (min(padded(own), window.size) for own in piece.within(window.size))
        if low == high or not (start is None or (isinstance(start, int) and start < window.size and not start % BLOCK)):
            return
        while True:
            if start is None and low:
                window.cover(low, min(low + size(), high + _STEP))
            origin = start if start is not None else window.header_from(low, low) if low else 0
            if origin == window.size and low:
                return
            is_cut, error, is_last = start is None and low > 0, None, False
            if is_cut or not (edges := self._plain_edges(window, origin, high, size(), keys)):
                members, ends, first, error, is_last = self._samples(window, origin, is_cut, high, size())
                edges = [origin, *[padded(members[end - 1][2] + members[end - 1][3]) for end in ends]][first:]
                self._check_order(members, bounds := [0, *ends][first:], keys)
                if not (piece.is_whole or self._is_checked):
                    self._check_for_halves(_shapes_of(members[bounds[0] : bounds[-1]]))
                del members
            values, form = cut_samples(window.data, window.base, edges, self._file)
            check = (
                hash_of(memoryview(window.data)[edges[0] - window.base : edges[-1] - window.base]) + f"{window.size:x}"
            )
            done, failures = (
                min((edges[-1] - low) / max(high - low, 1), 1),
                [damage(self._label, error)] if error else (),
            )
            window.base, window.data = min(edges[-1], high), window.data[min(edges[-1], high) - window.base :]
            yield Block(start, values, edges[:-1], form, edges[-1] - edges[0], check, done, failures)
            if is_last:
                return
            start = edges[-1]

    def _plain_edges(self, window: _Window, origin: int, high: int, size: int, keys: KeyTable) -> list[int]:
        """What the long way would find, for a block of ordinary samples within a piece. Otherwise nothing."""
        if (stop := padded(origin + size)) > high or stop >= window.size:
            return []
        window.cover(origin, stop)
        found = alike_samples(window.data[origin - window.base : stop - window.base], origin, window.size)
        return [origin, *found[0]] if found and keys.add_alike(*found[1:]) else []

    def _samples(
        self, window: _Window, origin: int, is_cut: bool, high: int, size: int
    ) -> tuple[list[Member], list[int], int, ShardError | None, bool]:
        """A block's members, and where each sample ends among them. Then how many of those samples are another piece's, the
        damage after them, and whether it is the last."""
        stop = min(origin + size, max(origin, high) + _STEP)
        while True:
            window.cover(min(origin, high), stop := min(padded(stop), window.size))
            data = window.data[origin - window.base : stop - window.base]
            members, error = _members(data, origin, window.size, self._label)
            if isinstance(error, TruncatedError) and stop < window.size:
                error = None
            is_last = bool(error) or stop == window.size
            names = list(map(itemgetter(0), members))
            runs = list(compress(range(1, len(names) + 1), map(ne, names, [*names[1:], None])))
            whole = len(runs) - bool(runs and (error or not is_last))  # the last may have more members
            headers = [members[end - 1][2] - BLOCK for end in runs] if is_cut or stop > high else []
            first = bisect_right(headers, origin) + 1 if is_cut else 0
            if stop > high and (end := bisect_right(headers, self._cut(window, origin, high, members)) + 1) <= whole:
                return members, runs[:end], min(first, end), None, True
            if is_last or whole > first:
                return members, runs[:whole], min(first, whole), error, is_last
            _, _, offset, length, _ = members[-1] if members else (b"", "", origin, 0, None)
            stop = max(stop, offset + length) + max(_STEP, min(length, 2**18), (stop - origin) // 4)

    def _cut(self, window: _Window, origin: int, high: int, members: Sequence[Member]) -> int:
        header = window.header_from(high, origin)
        if inside := next(
            (own for own in members if own[2] <= header < own[2] + own[3] and header < window.size), None
        ):
            raise DisorderError(
                f'{self._label} has a tar within "{text(inside[0])}.{inside[1]}", so lanes cannot share it without an index, and '
                "one may have taken its files for samples. Copy the shards with write(folder), and stream those."
            )
        return header

    def _check_order(self, members: list[Member], edges: list[int], keys: KeyTable) -> None:
        if len(edges) < 2:
            return
        names, fields, sizes = (tuple(map(itemgetter(at), members[edges[0] : edges[-1]])) for at in (0, 1, 3))
        each = edges[1] - edges[0]
        are_alike = edges == list(range(edges[0], edges[-1] + 1, each)) and fields == fields[:each] * (len(edges) - 1)
        if are_alike and LINK not in sizes and keys.add_alike(names[::each], fields[:each]):
            return
        for start, end in pairwise(edge - edges[0] for edge in edges):
            if LINK in sizes[start:end] or keys.continues(names[start], fields[start:end]):
                raise out_of_order(self._label, f'the files of sample "{text(names[start])}" lie apart, or are links')

    def _check_for_halves(self, shapes: set[frozenset[str]]) -> None:
        """Another lane may have the rest of a sample. If the samples' fields hint at that, all of the shard is scanned.

        A download is only worth it once two samples have no field in common, as two halves would.
        """
        with self._lock:
            if self._is_checked or shapes <= self._shapes:
                return
            known = self._shapes | shapes | self._first_shapes
            if len(known) > 1 and not self._shard.location.is_local:
                known |= self._last_shapes
            may_be_halves = any(
                self._shard.location.is_local or not one & other for one, other in combinations(known, 2)
            )
            if may_be_halves or len(known) > _MOST_SHAPES:
                is_direct = True
                with suppress(ShardError):  # the lane that comes to the damage reports it
                    is_direct = index_of(self._shard).summary.is_direct
                if not is_direct:
                    raise out_of_order(self._label, "the files of some samples lie apart, or are links")
                self._is_checked = True
            self._shapes = known

    @cached_property
    def _last_shapes(self) -> set[frozenset[str]]:
        """Those of the shard's end, where `tar -r` adds files."""
        window = _Window(self._shard, b"")
        start = window.header_from(low := padded(max(window.size - _TAIL, 0)), low)
        window.cover(start, window.size)
        members = _members(window.data[start - window.base :], start, window.size, self._label)[0]
        return _shapes_of([own for own in members if own[0] != members[0][0]])  # the first sample may lack its start


def _shapes_of(members: Sequence[Member]) -> set[frozenset[str]]:
    return {frozenset(member[1] for member in run) for _, run in groupby(members, itemgetter(0))}


def out_of_order(label: str, what: str) -> DisorderError:
    return DisorderError(
        f"A stream reads {label} in one pass, and {what}. Copy the shards with write(folder), and stream those, or use loader."
    )


def _members(data: bytes, start: int, size: int, label: str) -> tuple[list[Member], ShardError | None]:
    """Those whose headers lie in some bytes of a tar of this size, and what ended them."""
    pieces, members, left = [b"", data], [], size - start - len(data)
    scanner = Scanner(
        lambda _: pieces.pop() if pieces else b"", label, skip=lambda count: count * (count <= left), start=start
    )
    try:
        for found in scanner:
            members += found
    except ShardError as error:
        return members, error.with_traceback(None)
    return members, None


def _read(shard: StoredShard, start: int, end: int) -> bytes:
    if copy := shard.cached():
        with copy:
            return os.pread(copy.fileno(), end - start, start)
    return shard.location.read(start, end, shard.stat)
