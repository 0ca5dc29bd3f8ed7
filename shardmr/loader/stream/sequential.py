"""Reads blocks of parts that can only be read onwards: compressed tars, pipes, tables and generators.

Lanes that share such a part each take samples from all over it. A rank reads it once for all of its lanes, through a spool.
"""

import math
import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate, count, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import DisorderError, ShardError, ShardmrError, TableError, UsageError
from shardmr.common.seeds import seed_of
from shardmr.loader.order.shuffles import GOLDEN
from shardmr.loader.stream.blocks import Block, Opened, Size, damage, outline_of, weight_of
from shardmr.loader.stream.dealing import Piece
from shardmr.loader.stream.tar_blocks import out_of_order
from shardmr.ops.failures import Caught, Failure
from shardmr.ops.spool import freeze, thaw
from shardmr.sources.base import Part, Samples
from shardmr.sources.tables import TablePart
from shardmr.storage.blobs import Blobs
from shardmr.storage.shard_reader import ReadContext

_SEGMENT_BYTES, _SEGMENT_MEMORY, _SEGMENTS_BEHIND = 2**28, 2**16, 2
_KEPT_SPOOLS = 96

Entries = Generator[tuple[Any, Any], None, None]
"""Each sample or `Failure`, and what reading on from the next one needs besides its number."""
Read = Callable[[int, Any], Entries]


class _Share(NamedTuple):
    """A lane's share of a *section*: a stretch of a part that is read in one go."""

    first: int
    count: int | None  # type: ignore[assignment]  # shadows tuple.count
    piece: Piece

    def numbers(self, start: int, seed: int) -> Iterator[int]:
        """Any run of the section's samples has about its share of them."""
        _, low, high, whole = self.piece
        if self.count:
            (low, high), whole = self.piece.within(self.count), self.count
        step = next(own for own in count(int(whole * GOLDEN)) if math.gcd(own, whole) == 1)
        for base in count(start, size := min(max(8 * whole // max(high - low, 1), 256), 2**16)) if low < high else ():
            own = (np.arange(size) * step + (base * step + seed) % whole) % whole
            yield from (np.flatnonzero((low <= own) & (own < high)) + base).tolist()


class _Segment:
    def __init__(self, first: int) -> None:
        self.first, self.nbytes, self.blobs, self.weights = first, 0, Blobs(_SEGMENT_MEMORY), array("q")
        self.tokens, self.failures = array("q"), dict[int, Failure]()


class _Spool:
    """A section's samples, as far as any lane has asked. Those that lie well behind all its lanes are dropped."""

    def __init__(self, entries: Entries, first: int, round: int) -> None:
        self.round, self.end, self.error = round, first, None
        self.readers: dict[object, int] = {}
        self.lock, self.segments = threading.Lock(), deque([_Segment(first)])
        self._entries: Entries | None = entries

    def get(self, number: int, reader: object) -> tuple[Any, int, Any] | None:
        """A frozen sample or a failure, with its weight and its token. None after the last."""
        with self.lock:
            self.readers[reader] = number
            while number >= self.end and self._entries:
                self._extend(self._entries)
            if number >= self.end:
                if self.error:
                    raise self.error
                return None
            segment = next(own for own in reversed(self.segments) if own.first <= number)
            at = number - segment.first
            value = segment.failures.get(at) or segment.blobs[at]
            return value, segment.weights[at], segment.tokens[2 * at : 2 * at + 2].tolist()

    def _extend(self, entries: Entries) -> None:
        try:
            value, token = next(entries)
            blob = b"" if isinstance(value, Failure) else freeze(value)
        except Exception as error:
            self._entries, self.error = None, None if isinstance(error, StopIteration) else error  # type: ignore[assignment]
            return
        if (segment := self.segments[-1]).nbytes > _SEGMENT_BYTES:
            self.segments.append(segment := _Segment(self.end))
            while len(self.segments) > _SEGMENTS_BEHIND + 1 and self.segments[_SEGMENTS_BEHIND + 1].first <= min(
                self.readers.values()
            ):
                self.segments.popleft()
        if not blob:
            segment.failures[self.end - segment.first] = value
        segment.blobs.append(blob)
        segment.weights.append(weight_of(value))
        segment.tokens.extend(token or (0, 0))
        segment.nbytes, self.end = segment.nbytes + len(blob) + 256, self.end + 1


class Spools:
    """Those of one source on one rank. A small one is kept for later passes."""

    def __init__(self) -> None:
        self._lock, self._open = threading.Lock(), list[tuple[Hashable, _Spool]]()
        self._expected: dict[Hashable, Any] = {}
        self.hold_row_groups = True
        """Where few lanes share each, it costs less to let each read up to its own rows."""

    def expect(self, part: int, round: int, start: Any) -> None:
        """A lane is about to resume at this block. The spool then starts early enough for all that do."""
        if isinstance(start, list | tuple):
            key = part, start[0], round
            self._expected[key] = min(start, self._expected.get(key, start), key=lambda own: own[1])

    @contextmanager
    def reading(self, key: Hashable, round: int, start: Sequence[Any], read: Read) -> Iterator[Callable[[int], Any]]:
        (section, number, token), reader = start, object()
        with self._lock:
            spool = next(
                (own for name, own in self._open if name == key and self._join(own, reader, number, round)), None
            )
            if spool is None:
                earlier = self._expected.pop((key[0], section, round), start)  # type: ignore[index]
                _, first, token = earlier if earlier[1] <= number else start
                self._open.append((key, spool := _Spool(read(first, token), first, round)))
                spool.readers[reader] = number
        try:
            yield lambda at: spool.get(at, reader)
        finally:
            spool.readers = {other: at for other, at in spool.readers.copy().items() if other is not reader}
            self._forget()

    @staticmethod
    def _join(spool: _Spool, reader: object, number: int, round: int) -> bool:
        with spool.lock:
            is_sound = spool.error is None or isinstance(spool.error, ShardError | TableError)
            if (
                joins := is_sound
                and spool.segments[0].first <= number
                and (spool.round == round or number <= spool.end)
            ):
                spool.readers[reader] = number
            return joins

    def _forget(self) -> None:
        if self._lock.acquire(blocking=False):  # this also runs when a generator is collected, wherever that is
            idle = [own for _, own in self._open if not own.readers]
            gone = {*idle[:-_KEPT_SPOOLS], *(own for own in idle if own.segments[0].first or len(own.segments) > 1)}
            self._open = [entry for entry in self._open if entry[1] not in gone]
            self._lock.release()


class Sequential(Opened):
    def __init__(
        self, part: Part, spools: Spools, samples: Callable[[ReadContext], Samples], count: int | None
    ) -> None:
        self._part, self._spools, self._samples, self._count = part, spools, samples, count
        self._was_read = False

    def shares(self, piece: Piece) -> list[_Share]:
        return [_Share(0, self._count, piece)]

    def entries(self, share: _Share, number: int, token: Any) -> Entries:
        if self._was_read and not self._part.is_repeatable:
            raise UsageError(
                f"{self._part.label} can be read only once, and the stream has come to its end. Save it as a file, or name "
                "its command with pipe:."
            )
        self._was_read = True
        with closing(self._with_failures()) as values:
            yield from ((value, None) for value in islice(values, number, None))

    def blocks(self, piece: Piece, round: int, start: Any, size: Size) -> Iterator[Block]:
        shares = [] if isinstance(start, int) else self.shares(piece)
        for at, share in enumerate(shares):
            if start is None or share.first >= start[0]:
                own = start if start and share.first == start[0] else [share.first, 0, None]
                with closing(self._own_entries(share, round, own)) as entries:
                    for block in self._cut(entries, own, size, share):
                        yield block._replace(done=(at + block.done) / len(shares))
                        if block.failures and not block.failures[-1].key:
                            return

    def _cut(
        self, entries: Iterator[tuple[int, Any, int, Any]], start: Any, size: Size, share: _Share
    ) -> Iterator[Block]:
        is_shared, room = self._is_spooled(share), 0
        while room <= 0:
            values, numbers, failures, room, following = [], [], [], size(), start
            try:
                for number, value, weight, token in entries:
                    if isinstance(value, Failure):
                        failures.append(value)
                    else:
                        values.append(value)
                        numbers.append(share.first + number)
                    following = [share.first, number + 1, token]
                    if (room := room - weight) <= 0:
                        break
            except DisorderError as error:
                raise out_of_order(
                    self._part.label, str(error).partition(", and ")[2].rpartition(". Pipe")[0]
                ) from None
            except (ShardError, TableError) as error:
                failures.append(damage(self._part.label, error))
            check = "".join(outline_of(thaw(own) if is_shared else own) for own in values[:1] + values[-1:])
            done = 1 if room > 0 else following[1] / (share.count or math.inf)
            yield Block(
                start, values, numbers, "frozen" if is_shared else "sample", size() - room, check, done, failures
            )
            start = following

    def _is_spooled(self, share: _Share) -> bool:
        return not (share.piece.is_whole and self._part.is_repeatable)

    def _own_entries(self, share: _Share, round: int, start: Any) -> Generator[tuple[int, Any, int, Any], None, None]:
        def read(number: int, token: Any) -> Entries:
            return self.entries(share, number, token)

        if not self._is_spooled(share):
            with closing(read(*start[1:])) as entries:
                yield from ((at, value, weight_of(value), token) for at, (value, token) in enumerate(entries, start[1]))
            return
        with self._spools.reading((share.piece.part, *share[:2]), round, start, read) as get:
            for number in share.numbers(start[1], seed_of(round, share.first)):
                if (found := get(number)) is None:
                    return
                yield number, found[0], found[1], found[2]

    def _with_failures(self) -> Samples:
        bad: list[Failure] = []
        context = ReadContext(set_aside=lambda sample, error: bad.append(_failure(sample, error)))
        with closing(self._samples(context)) as samples:
            for sample in samples:
                while bad:
                    yield bad.pop(0)
                yield sample
        yield from bad


class Table(Sequential):
    """A stored table, which can be entered at a row. Of Parquet, lanes share only the row groups that a cut falls in."""

    def __init__(self, part: TablePart, spools: Spools) -> None:
        super().__init__(part, spools, part.samples, None)
        self._table = part.planned()
        self.groups = self._table.row_groups

    def shares(self, piece: Piece) -> list[_Share]:
        if self.groups is None:
            return super().shares(piece)
        (low, high), shares = piece.within(sum(self.groups)), list[_Share]()
        if not self._spools.hold_row_groups:
            return [_Share(low, high - low, Piece(piece.part, 0, 1, 1))] * (low < high)
        for first, end in pairwise(accumulate(self.groups, initial=0)):
            if max(low, first) < min(high, end):
                own = Piece(piece.part, max(low, first) - first, min(high, end) - first, end - first)
                if own.is_whole and shares and shares[-1].piece.is_whole:
                    first = shares.pop().first
                shares.append(_Share(first, end - first, own))
        return shares

    def entries(self, share: _Share, number: int, token: Any) -> Entries:
        left = None if share.count is None else share.count - number
        with closing(self._table.rows_from(share.first + number, left, token)) as rows:
            yield from ((_failure(sample, error) if error else sample, after) for sample, error, after in rows)


def _failure(sample: dict[str, Any], error: ShardmrError) -> Failure:
    return Failure(None, sample["__key__"], sample["__url__"], "Reading", Caught.of(error))
