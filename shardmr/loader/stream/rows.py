"""Packs one lane's samples into rows. It also chooses among the members of a mix, since their weights count tokens.

Its mark is its number of rows, and a `Record` for each member. A resume reads each member again from its oldest sample that is
not wholly in a row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import UsageError
from shardmr.loader.order.shuffles import GOLDEN
from shardmr.loader.stream.mapping import START, Mapped, is_barren
from shardmr.loader.stream.work import Item
from shardmr.ops.failures import Failure
from shardmr.ops.fitting import fill_row, wants_more
from shardmr.ops.packing import Sequences, Span
from shardmr.plan.for_stream import Branch

_WAITING_ROWS, _WAITING_SAMPLES = 4, 32  # that whole samples are chosen from
_MORE_WAITING, _MOST_WAITING, _FULL = 8, 96, 0.95


class Record(NamedTuple):
    """Where one lane stands in one source."""

    mark: Any = START
    taken: int = 0
    """How many of the branch's results have been taken."""
    owed: float = 0
    """The tokens by which it is behind its weight."""
    tokens: int = 0
    waiting: Sequence[Sequence[int]] = ()
    """For each result that is not wholly in a row: its age among all members', its number, and its tokens that are."""


@dataclass(slots=True)
class _Waiting:
    member: int
    number: int
    before: Any
    """Its member's mark."""
    sample: Sequences
    start: int
    left: int


@dataclass
class Filling:
    """Of all the rows that a rank has made."""

    used: int = 0
    room: int = 0

    @property
    def padding(self) -> float:
        return 1 - self.used / self.room if self.room else 0


class Packer:
    def __init__(
        self, branch: Branch, members: Sequence[Mapped], lane: int, lanes: int, seed: int, mark: Any, filling: Filling
    ) -> None:
        assert branch.pack
        self._filling = filling
        self._branch, self._pack, self._members, self._lane, self._lanes = branch, branch.pack, members, lane, lanes
        self._rows, self._salt = mark[0], (seed, str(branch.name), lane)
        records = [Record(*own) for own in mark[1]]
        self._unread: list[Record] | None = records
        self._marks, self._owed = [own.mark for own in records], [own.owed for own in records]
        self._tokens = [own.tokens for own in records]
        self._heads: list[Item | None] = [None] * len(members)
        self._waiting, self._failures = list[_Waiting](), list[Failure]()
        # Each lane takes a sample at another point of the stretch in which it is due, so a rare source comes in no lumps.
        self._phases = [(lane * GOLDEN * (2 * at + 1) + 0.5) % 1 for at in range(len(members))]
        self._weights = self._weights_now()

    @property
    def round(self) -> int:
        return max(member.round for member in self._members)

    def start(self) -> None:
        for member in self._in_use():
            member.start()

    def prepare(self) -> None:
        for member in self._in_use():
            member.prepare()

    def is_ready(self) -> bool:
        return True

    def next(self) -> Item:
        if self._unread:
            self._read_again(self._unread)
        self._weights, self._unread = self._weights_now(), None
        spans = self._split() if self._pack.splits else self._fitted()
        row, self._rows = self._pack.row_from(spans), self._rows + 1
        self._filling.used += sum(stop - start for _, start, stop in spans)
        self._filling.room += self._pack.length
        failures, self._failures = self._failures, []
        form = "sample" if self._branch.ops else "ready"
        return row, (*self._salt, self._rows), (str(self._pack), form), (self._rows, self._records()), failures

    def _in_use(self) -> list[Mapped]:
        return [member for member, weight in zip(self._members, self._weights, strict=True) if weight]

    def _weights_now(self) -> list[float]:
        return [member.weight(self._rows * self._lanes + self._lane) for member in self._branch.members]

    def _split(self) -> list[Span]:
        """The rest of a long sample waits until its member is due again, so the weights hold from row to row."""
        spans, room, waiting = [], self._pack.length, self._waiting

        def first_of(member: int) -> int:
            while (at := next((at for at, own in enumerate(waiting) if own.member == member), None)) is None:
                self._take(member)
            return at

        while room:
            member = self._most_due(lambda own: min(waiting[first_of(own)].left, room))  # noqa: B023 - called at once
            spans.append(span := self._place(at := first_of(member), min(waiting[at].left, room)))
            self._charge(member, span[2] - span[1])
            room -= span[2] - span[1]
        return spans

    def _fitted(self) -> list[Span]:
        """The oldest sample starts the row, so that none waits long."""
        waiting, pack = self._waiting, self._pack
        self._take_until(_WAITING_SAMPLES)
        if pack.fills_rows:
            chosen = self._filling_samples()
        else:  # the longest that fits comes next, again and again
            chosen, room = [], pack.length
            for at in [0, *sorted(range(1, len(waiting)), key=lambda at: -waiting[at].left)]:
                if waiting[at].left <= room or not at:
                    chosen.append(at)
                    room -= min(waiting[at].left, room)
        return [self._place(at, min(waiting[at].left, pack.length)) for at in sorted(chosen, reverse=True)][::-1]

    def _filling_samples(self) -> list[int]:
        """More samples wait only where the rows need it, since they hold their images."""
        room = np.array(self._pack.room)
        while True:
            sizes = np.minimum([(own.left, *own.sample.amounts) for own in self._waiting], room)
            are_chosen = fill_row(sizes, room)
            if len(sizes) >= _MOST_WAITING or (sizes[are_chosen].sum(0) / room).max() >= _FULL:
                return np.flatnonzero(are_chosen).tolist()
            self._take_until(len(sizes) + _MORE_WAITING)

    def _take_until(self, count: int) -> None:
        waiting, room = self._waiting, self._pack.room
        total = [
            sum(own.left for own in waiting),
            *(sum(own.sample.amounts[at] for own in waiting) for at in range(len(room) - 1)),
        ]
        while wants_more(len(waiting), total, room, _WAITING_ROWS, count):
            member = self._most_due(lambda own: self._head(own)[0].size[0])
            self._charge(member, self._take(member))
            total = list(map(add, total, waiting[-1].sample.size))

    def _place(self, at: int, count: int) -> Span:
        own = self._waiting[at]
        span, own.start, own.left = (own.sample, own.start, own.start + count), own.start + count, own.left - count
        self._tokens[own.member] += count
        if not own.left:
            del self._waiting[at]
        return span

    def _head(self, member: int) -> Item:
        head = self._heads[member] = self._heads[member] or self._members[member].next()
        return head

    def _take(self, member: int) -> int:
        """Add a member's next sample that has tokens to those that wait. Returns their number."""
        empty, first = 0, None
        while True:
            (sample, _, _, mark, failures), self._heads[member] = self._head(member), None
            before, self._marks[member], size = self._marks[member], mark, len(sample[1][0])
            self._failures += failures
            if size:
                break
            empty, first = empty + 1, self.round if first is None else first
            if is_barren(empty, self.round - first, self._lanes):
                what = "too long" if sample.is_skipped else "empty"
                raise UsageError(
                    f'A lane found nothing for {self._pack}: {empty:,} samples in a row are {what}, such as "{sample[0]}".'
                )
        self._waiting.append(_Waiting(member, mark[2], before, sample, 0, size))
        return size

    def _charge(self, member: int, size: int) -> None:
        if len(self._members) > 1:
            self._owed = [
                owed + weight * size if weight else 0 for owed, weight in zip(self._owed, self._weights, strict=True)
            ]
            self._owed[member] -= size

    def _most_due(self, size_of: Callable[[int], int]) -> int:
        def due(member: int) -> float:
            size = size_of(member)
            return (self._phases[member] * size - self._owed[member]) / self._weights[member] - size / 2

        return min((at for at, weight in enumerate(self._weights) if weight), key=due) if len(self._members) > 1 else 0

    def _records(self) -> list[Any]:
        waiting: list[list[tuple[int, int, int]]] = [[] for _ in self._members]
        marks = list(self._marks)
        for age, own in enumerate(self._waiting):
            marks[own.member] = marks[own.member] if waiting[own.member] else own.before
            waiting[own.member].append((age, own.number, own.start))
        return list(zip(marks, (mark[2] for mark in self._marks), self._owed, self._tokens, waiting, strict=True))

    def _read_again(self, records: list[Record]) -> None:
        found = []
        for at, record in enumerate(records):
            wanted = {number: (age, start) for age, number, start in record.waiting}
            while self._marks[at][2] < record.taken:
                sample, _, _, mark, _ = self._members[at].next()
                age, start = wanted.get(mark[2], (0, len(sample[1][0])))
                if start < len(sample[1][0]):
                    found.append(
                        (age, _Waiting(at, mark[2], self._marks[at], sample, start, len(sample[1][0]) - start))
                    )
                self._marks[at] = mark
        self._waiting = [own for _, own in sorted(found, key=lambda pair: pair[0])]
