"""One lane's way through one source: pass after pass, piece after piece, block after block."""

import functools
import itertools
import json
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

from shardmr.common import spans
from shardmr.common.errors import ShardError, UsageError
from shardmr.common.seeds import seed_of
from shardmr.common.threads import Background, awaited
from shardmr.loader.order.shuffles import permutation
from shardmr.loader.stream.blocks import Block
from shardmr.loader.stream.dealing import Dealer
from shardmr.loader.stream.sources import StreamSource
from shardmr.loader.stream.work import Item, sample_error
from shardmr.ops.failures import Failure

_FIRST_BYTES, _GROWTH = 2**16, 10
_AT_ONCE = 64
LOOSE = "?"
"""Before a block's `check`, it lets the block have changed."""
EMPTY_PASSES = 40  # for each lane. A lane may get none of a very small source for many passes, but not for so many


class BlockName(NamedTuple):
    """Names a block. A reader's mark is this, and how many of the block's samples it has given."""

    round: int
    piece: int
    start: Any
    size: int
    consumed: int
    """The bytes of the lane's earlier blocks. Blocks grow with it, so that a short run fetches little that it does not use."""
    check: str
    passes: float
    """How far the lane had come before it."""
    step: float
    """And how much further each sample takes it."""


@dataclass
class Reading:
    """What all the lanes of a rank share for one source."""

    source: StreamSource
    dealer: Dealer
    seed: int
    block_bytes: int
    lanes: int
    skips: bool
    threads: Background
    check: Callable[[], None]
    readers: list["Reader"] = field(default_factory=list)
    latest: "Reader | None" = None
    """The one that was last asked for a sample."""
    ahead: int = 0
    """The bytes that each lane keeps fetched. It grows if one turn of a lane, as with a filter, takes several blocks."""

    def close(self) -> None:
        while self.readers:
            self.readers.pop().close()


_Fetched = tuple[BlockName, Block, str, str, Sequence[Failure]]


class Reader:
    def __init__(self, reading: Reading, lane: int, mark: Any) -> None:
        position = BlockName(*mark[0]) if mark else None
        self._given: int = mark[1] if mark else 0
        self._resumed = position and position[:3]
        self._reading, self._lane, self.round = reading, lane, position.round if position else 0
        self._blocks, self._left = _blocks(reading, lane, position), list[int]()
        """Where the samples that it has yet to give are in its block, the next one last."""
        self._block: Any = None
        self._coming, self._lock = deque[Future[_Fetched]](), threading.Lock()
        self._fetch_at = self._bytes_in_turn = 0
        reading.readers.append(self)
        if position and position.piece < len(pieces := reading.dealer.pieces(position.round, lane)):
            reading.source.spools.expect(pieces[position.piece].part, position.round, position.start)

    def start(self) -> None:
        if not (self._coming or self._left):
            self._fetch(1)

    def prepare(self) -> None:
        pass

    def is_ready(self) -> bool:
        return bool(self._left or (self._coming and self._coming[0].done()))

    def _open_block(self) -> Any:
        if self._reading.latest is not self:
            self._reading.latest, self._bytes_in_turn = self, 0
        while not self._left:
            self._take_block()
        if len(self._left) == self._fetch_at:
            self._fetch(1)
        return self._block

    def next(self) -> Item:
        values, numbers, salt, name, origin, position, failures = self._open_block()
        at, given = self._left.pop(), len(values) - len(self._left)
        value, values[at] = values[at], None
        return value, (salt, name, numbers[at]), origin, (position, given), failures if given == 1 else ()

    def rest(self, seen: int) -> Iterator[Item]:
        """In place of `next`, and several times as quick. Its marks are those of `Passed`, which has `seen` so many."""
        counts = itertools.count(seen + 1)

        def some() -> Iterator[Item]:
            values, numbers, salt, name, origin, position, failures = self._open_block()
            left = len(self._left)
            stay, given = max(left - _AT_ONCE, self._fetch_at * (left > self._fetch_at)), len(values) - left + 1
            order = self._left[stay:][::-1]
            taken = list(map(values.__getitem__, order))
            del self._left[stay:]
            for at in order:
                values[at] = None
            places = zip(repeat(salt), repeat(name), map(numbers.__getitem__, order))
            marks = zip(zip(repeat(position), itertools.count(given)), repeat(0), counts)
            return zip(taken, places, repeat(origin), marks, itertools.chain([failures] * (given == 1), repeat(())))

        return itertools.chain.from_iterable(iter(some, None))

    def close(self) -> None:
        with suppress(ValueError):  # if it is running, it ends at its next check
            self._blocks.close()
        self._left, self._block = [], None
        self._coming.clear()

    def _fetch(self, least: int = 0) -> None:
        """One block after the other, until so many bytes are there."""
        with self._lock:
            coming = list(self._coming.copy())
            if coming and (not coming[-1].done() or coming[-1].exception()):
                return
            if sum(own.result()[1].nbytes + 1 for own in coming) >= max(self._reading.ahead, least):
                return
            self._coming.append(future := self._reading.threads.submit(self._blocks.__next__))
        future.add_done_callback(lambda _: self._fetch())

    def _take_block(self) -> None:
        reading = self._reading
        self.start()
        most = reading.block_bytes * (1 if reading.source.is_nearby else 3)
        if not self._coming[0].done() and (wanted := min(2 * self._bytes_in_turn, most)) > reading.ahead:
            reading.ahead = wanted
            for reader in reading.readers:
                if reader._coming or reader._left:
                    reader._fetch()
        position, block, label, name, failures = awaited(self._coming[0], reading.check)
        self._coming.popleft()
        self._bytes_in_turn += block.nbytes
        if failures and not self._reading.skips:
            raise sample_error(failures[0])
        values, salt = list(block.values), self._reading.seed + position.round
        order = permutation(len(values), seed_of(salt, self._lane, position.piece, position.consumed)).tolist()
        given = self._given if self._given and json.dumps(position[:3]) == json.dumps(self._resumed) else 0
        self._block, self._left = (
            (values, block.numbers, salt, name, (label, block.form), position, failures),
            order[given:][::-1],
        )
        self._given, self._fetch_at, self.round = 0, max(len(self._left) * 3 // 4, 1), position.round


def _blocks(reading: Reading, lane: int, resumed: BlockName | None) -> Generator[_Fetched, None, None]:
    """Those that have samples, each with the label and the name of its part, and the failures since the one before."""
    source, first = (
        reading.source,
        resumed or BlockName(0, 0, None, min(_FIRST_BYTES, reading.block_bytes), 0, "", 0, 0),
    )
    start, size, consumed, expected = first.start, first.size, first.consumed, first.check
    failures, found_in = dict[tuple[str, str], Failure](), first.round
    for round in itertools.count(first.round):
        pieces = reading.dealer.pieces(round, lane)
        edges = [0, *itertools.accumulate(piece.high - piece.low for piece in pieces)]
        for at in range(first.piece * (round == first.round), len(pieces)):
            part, passes = source.parts[pieces[at].part], round + edges[at] / edges[-1]
            passes, where = first.passes if expected else passes, spans.Where(part.name, round, "loader")
            with spans.timing("open", where):
                opened = source.open(pieces[at].part, reading.check)
            read = functools.partial(opened.blocks, pieces[at], round, size=lambda: size)  # noqa: B023 - it changes
            with closing(_timed(_checked(read, start, expected, part.label, opened.is_numbered), where)) as blocks:
                for block in blocks:
                    reading.check()
                    failures |= {(own.url, own.key): own for own in block.failures}
                    after = round + (edges[at] + block.done * (edges[at + 1] - edges[at])) / edges[-1]
                    if block.values or (failures and not reading.skips):
                        step = (after - passes) / max(len(block.values), 1)
                        position = BlockName(round, at, block.start, size, consumed, block.check, passes, step)
                        yield position, block, part.label, part.draw_name, tuple(failures.values())
                        failures, found_in = {}, round
                    consumed, passes, expected = consumed + block.nbytes, after, ""
                    size = min(max(consumed // _GROWTH, _FIRST_BYTES), reading.block_bytes)
            start, expected = None, ""
        source.check_producers()
        if round - found_in > 1 + EMPTY_PASSES * reading.lanes // len(source.parts):
            why = (
                f" The first failure: {next(iter(failures.values())).caught.summary}"
                if failures
                else " Check the source."
            )
            raise UsageError(f"A lane found no sample in a whole pass over {source.label}.{why}")


def _checked(
    read: Callable[..., Iterator[Block]], start: Any, expected: str, label: str, is_numbered: bool
) -> Iterator[Block]:
    """A piece's blocks from `start` on. If the first may have changed and has, offsets mean nothing, so the piece starts again."""
    blocks = read(start=start)
    if not expected:
        return blocks
    first = list(itertools.islice(blocks, 1))
    if (first and first[0].check == expected.lstrip(LOOSE)) or (expected.startswith(LOOSE) and is_numbered):
        return itertools.chain(first, blocks)
    if expected.startswith(LOOSE):
        return read(start=None)
    raise ShardError(
        f"{label} has changed since this state was saved, so the stream cannot tell which of its samples were used. Restore it, "
        "or pass strict=False to load_state_dict, and some may come twice."
    )


def _timed(blocks: Any, where: spans.Where) -> Generator[Block, None, None]:
    while True:
        with spans.timing("read", where):
            block = next(blocks, None)
        if block is None:
            return
        yield block
