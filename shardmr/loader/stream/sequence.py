"""One rank's part of the sequence, step by step.

Place n of the sequence is the next sample of lane n mod the lanes, and goes to rank n mod the ranks.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from itertools import compress, cycle, islice
from operator import itemgetter
from typing import Any, NamedTuple

from shardmr.common.threads import Background
from shardmr.loader.stream import mapping
from shardmr.loader.stream.reading import Reader, Reading
from shardmr.loader.stream.rows import Filling, Packer
from shardmr.loader.stream.sources import StreamSource
from shardmr.loader.stream.state import Position
from shardmr.loader.stream.turns import Turns
from shardmr.loader.stream.work import Item
from shardmr.ops.base import OpKind
from shardmr.ops.failures import Failure
from shardmr.ops.sequences import ReadSequences
from shardmr.plan.for_stream import Branch
from shardmr.run.loops.mix import Name

_LOCAL_THREADS, _DISTANT_THREADS = 4, 128
_ROUNDS_AHEAD = 8  # for which a lane of a mix has asked for its sources' first blocks
_LEAST_BLOCK = 2**12


class Step(NamedTuple):
    items: list[Item]
    branches: list[int]
    """Of each item."""
    places: range
    marks: dict[int, Sequence[Any]]
    """Those of this rank's lanes, after the step."""
    failures: list[tuple[int, Failure]]
    """Each with the place of the sample after it."""
    padding: float
    """The mean share of it in packed rows so far."""


class Workers(NamedTuple):
    call: Callable[[Any], Any]
    size: int
    """0 for the thread that takes the steps."""
    call_here: Callable[[Any], Any]


def numbered(branches: Sequence[Branch]) -> list[Branch]:
    """Those of the sequence itself come first."""
    return [*branches, *(member for branch in branches for member in branch.members)]


def own_lanes(lanes: int, rank: int, world: int) -> range:
    """If the ranks do not divide the lanes, several read a lane, and each takes its own samples."""
    return range(rank % math.gcd(lanes, world), lanes, math.gcd(lanes, world))


class Sequencer:
    def __init__(
        self, branches: Sequence[Branch], sources: Mapping[Name, StreamSource], start: Position, budget: float
    ) -> None:
        """`budget` is how many samples may fail. Below 0, a failure is an error."""
        self._branches, self._sources, self._start, self._budget = branches, sources, start, budget
        self._turns = Turns(branches, start.lanes) if len(branches) > 1 else None
        self._filling = Filling()

    def steps(
        self, size: int, rank: int, world: int, workers: Workers, check: Callable[[], None]
    ) -> Generator[Step, None, None]:
        """`size` is that of a step on all ranks."""
        start, count, turns = self._start, self._start.lanes, self._turns
        own = own_lanes(count, rank, world)
        marks = {lane: start.marks(self._branches, lane) for lane in own}
        with ExitStack() as stack:
            make = self._maker(stack, len(own), workers, check)
            lanes = {
                lane: [make(*each, lane) for each in zip(self._branches, marks[lane], strict=True)] for lane in own
            }

            def places(first: int, end: int) -> range:
                return range(first + (own.start - first) % own.step, end, own.step)

            first = min(start.marked_at[lane] or 0 for lane in own)
            ahead = count * (_ROUNDS_AHEAD if turns else 1)
            firsts = [lanes[place % count][turns.at(place) if turns else 0] for place in places(first, first + ahead)]
            for node in firsts:
                node.start()
            for node in dict.fromkeys(firsts[: len(own)]):
                node.prepare()
            for place in places(first, start.samples):
                if place >= (start.marked_at[lane := place % count] or 0):
                    at = turns.at(place) if turns else 0
                    marks[lane][at] = lanes[lane][at].next()[3]
            turn = [lanes[place % count][0] for place in places(start.samples, start.samples + count)]
            is_plain = not turns and own.step == world and isinstance(turn[0], mapping.Passed)
            in_turn = map(next, cycle([node.rest() for node in turn if is_plain]))
            for low in range(start.samples, 2**62, size):
                taken = range(low + (rank - low) % world, low + size, world)
                if is_plain:
                    items, branches = list(islice(in_turn, len(taken))), [0] * len(taken)
                    for place, item in zip(taken[-len(own) :], items[-len(own) :], strict=True):
                        marks[place % count][0] = item[3]
                else:
                    items, branches = [], []
                    for place in places(low, low + size):
                        at, nodes = 0, lanes[lane := place % count]
                        if turns:
                            nodes[turns.at(place + ahead)].start()
                            at = turns.at(place)
                        marks[lane][at] = (item := nodes[at].next())[3]
                        if place % world == rank:
                            items.append(item)
                            branches.append(at)
                check()
                failed = compress(zip(taken, items, strict=True), map(itemgetter(4), items))
                failures = [(place, failure) for place, item in failed for failure in item[4]]
                now: dict[int, Sequence[Any]] = dict(zip(marks, map(tuple, marks.values()), strict=True))
                yield Step(items, branches, taken, now, failures, self._filling.padding)

    def _maker(
        self, stack: ExitStack, own: int, workers: Workers, check: Callable[[], None]
    ) -> Callable[[Branch, Any, int], Any]:
        start, branches = self._start, numbered(self._branches)
        is_near = all(source.is_nearby for source in self._sources.values())
        readers = stack.enter_context(Background(_LOCAL_THREADS if is_near else _DISTANT_THREADS))
        callers = stack.enter_context(Background(workers.size)) if workers.size else None
        shares = {
            member: _most(branch) * (_most(member) if branch.pack else 1)
            for branch in self._branches
            for member in branch.members or [branch]
        }
        block_bytes = {
            branch: max(int(start.buffer / 2 / start.lanes * share / sum(shares.values())), _LEAST_BLOCK)
            for branch, share in shares.items()
        }
        readings, mappings = {}, {}
        for branch in shares:
            state, source = start.source(branch.name), self._sources[branch.name]
            dealer = source.dealer(state.measure, state.phases, state.seed, state.dealt_as)
            readings[branch] = Reading(
                source, dealer, state.seed, block_bytes[branch], start.lanes, self._budget >= 0, readers, check
            )
            stack.callback(readings[branch].close)
        for number, branch in enumerate(branches):
            if number >= len(self._branches) or not self._can_wait(branch):
                is_here = _is_only_packed(branch)
                mappings[branch] = mapping.Mapping(
                    number, branch.ops, str(branch.source or branch.pack), workers.call_here if is_here else workers.call,
                    None if is_here else callers, max(-(-2 * workers.size // own), 1),
                    block_bytes.get(branch, start.buffer // 2 // start.lanes) // 2, start.lanes, self._budget, check, own,
                )  # fmt: skip

        def make(branch: Branch, mark: Any, lane: int) -> Any:
            if branch.pack:
                members = [
                    make(member, record[0], lane) for member, record in zip(branch.members, mark[0][1], strict=True)
                ]
                node: Any = Packer(branch, members, lane, start.lanes, start.seed, mark[0], self._filling)
            else:
                node = Reader(readings[branch], lane, mark[0])
            return mapping.Mapped(mappings[branch], node, mark) if branch in mappings else mapping.Passed(node, mark)

        return make

    def _can_wait(self, branch: Branch) -> bool:
        """Whether a branch's ops can run as the batch is made, which saves a copy. They must not change which samples it has."""
        if branch.pack and not branch.ops:
            return True
        return self._budget < 0 and all(op.kind in (OpKind.MAP, OpKind.SEEDED) or op.is_per_sample for op in branch.ops)


def _is_only_packed(branch: Branch) -> bool:
    """Whether a worker would only send a sample's files back as they came."""
    return len(branch.ops) == 1 and isinstance(op := branch.ops[0], ReadSequences) and bool(op.pack.keep)


def _most(branch: Branch) -> float:
    return math.prod(max(point[number] for point in shares.points) for shares, number in branch.shares)
