"""Runs a branch's ops on one lane's samples, ahead of need, and keeps each result's mark.

A branch's mark is that of its input, how many results of the next input it has given, and how many results in all.
"""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from shardmr.common.errors import ChildError, SampleError, UsageError
from shardmr.common.threads import Background, awaited
from shardmr.loader.stream.reading import EMPTY_PASSES, Reader
from shardmr.loader.stream.work import Item, Samples, sample_error
from shardmr.ops.base import Op, OpKind
from shardmr.ops.chain import Outcome
from shardmr.ops.failures import Failure

START = (None, 0, 0)
_CHUNK_SECONDS, _FIRST_CHUNK, _LARGEST_CHUNK = 0.03, 2, 512
_FEW_DROPPED, _MANY_DROPPED, _MOST_DROPPED = 2000, 20_000, 1_000_000


class Node(Protocol):
    round: int
    """The pass that it reads."""

    def start(self) -> None:
        """Ask for its first block, without waiting."""

    def prepare(self) -> None:
        """Set the workers going, so that the lanes' first chunks do not run one after the other."""

    def is_ready(self) -> bool:
        """False if `next` would have to wait for storage."""

    def next(self) -> Item: ...


@dataclass
class Mapping:
    """What all the lanes of a rank share for one branch."""

    number: int
    ops: Sequence[Op]
    label: str
    call: Callable[[Samples], Outcome]
    threads: Background | None
    """None if the ops run in the thread that asks for a sample."""
    depth: int
    """How many chunks a lane has under way."""
    chunk_bytes: int
    lanes: int
    budget: float
    """How many samples may fail. Below 0, a failure is an error."""
    check: Callable[[], None]
    own_lanes: int
    chunk: int = _LARGEST_CHUNK
    """The size that suits the last chunk's time and bytes. It has no bearing on the results."""
    has_warned: bool = False
    _waiting: deque[tuple[list[Item], Future[Outcome]]] = field(default_factory=deque)

    @functools.cached_property
    def calls(self) -> int:
        """If an op is async, how many calls it keeps in flight. Then the chunks of many lanes run as one."""
        return 0 if self.batch_size else max((getattr(op, "calls", 0) for op in self.ops if op.awaits), default=0)

    @property
    def runs_ahead(self) -> bool:
        return bool(self.threads or self.calls)

    def submit(self, items: list[Item]) -> Future[Outcome] | None:
        if not self.calls:
            return self.threads.submit(lambda: self.run(items)) if self.threads else None
        self._waiting.append((items, future := Future[Outcome]()))
        if self.threads:
            self.threads.submit(self._run_waiting)
        return future

    def outcome_of(self, items: list[Item], future: Future[Outcome] | None) -> Outcome:
        while future and not self.threads and not future.done():
            self._run_waiting()
        return awaited(future, self.check) if future else self.run(items)

    def _run_waiting(self) -> None:
        taken: list[tuple[int, list[Item], Future[Outcome]]] = []
        merged: list[Item] = []
        with suppress(IndexError):
            while len(merged) < self.calls:
                taken.append((len(merged), *self._waiting.popleft()))
                merged += taken[-1][1]
        try:
            outcome = self.run(merged) if merged else Outcome()
        except Exception as error:
            for *_, future in taken:
                future.set_exception(error)
            return
        for first, items, future in taken:
            future.set_result(_share_of(outcome, range(first, first + len(items))))

    @property
    def batch_size(self) -> int:
        """If the ops need their samples in fixed groups."""
        return max(
            (getattr(op, "batch_size", 0) for op in self.ops if op.kind is OpKind.BATCH and not op.is_per_sample),
            default=0,
        )

    def run(self, items: Sequence[Item]) -> Outcome:
        """If a worker dies, the samples run one by one, to find the cause."""
        try:
            outcome = self.call(Samples.of(self.number, items))
        except ChildError as error:
            if len(items) == 1 or self.batch_size:
                first, place = Samples.of(self.number, items[:1]).with_bytes(), items[0][1]
                value, (label, form) = first.chunk.samples[0], first.origins[0]
                key = (
                    value[:100].partition(b".")[0].decode(errors="replace") if form == "tar" else f"number {place[-1]}"
                )
                known = {"__key__": key, "__url__": label, **(value if isinstance(value, dict) else {})}
                return Outcome(failures=[Failure.of(0, known, "A worker", error)])
            outcome = Outcome()
            for at, own in enumerate(self.run([item]) for item in items):
                outcome.absorb(
                    replace(
                        own,
                        origins=[at] * len(own.values),
                        failures=[replace(each, position=at) for each in own.failures],
                    )
                )
            return outcome
        fits = min(_CHUNK_SECONDS / (outcome.seconds or 1e-9), self.chunk_bytes / (outcome.nbytes or 1))
        least = max((getattr(op, "calls", 0) for op in self.ops if op.awaits), default=_FIRST_CHUNK)
        if self.calls:  # between them, the lanes have two rounds of calls ready for each worker
            fits, least = 0, -(-2 * self.calls * (self.threads.most if self.threads else 1) // self.own_lanes)
        self.chunk = int(min(max(len(items) * fits, least), _LARGEST_CHUNK))
        return outcome


def _share_of(outcome: Outcome, own: range) -> Outcome:
    made = [
        (origin or 0, value) for origin, value in zip(outcome.origins, outcome.values, strict=True) if origin in own
    ]
    return Outcome(
        [value for _, value in made],
        [replace(each, position=(each.position or 0) - own.start) for each in outcome.failures if each.position in own],
        origins=[origin - own.start for origin, _ in made],
    )


class Passed:
    """A branch whose ops make one result of each sample, and so can wait until its batch is made."""

    def __init__(self, input: Node, mark: Any) -> None:
        self._input, self._seen, self.start = input, mark[2], input.start

    def prepare(self) -> None:
        self._input.prepare()

    def next(self) -> Item:
        value, place, origin, mark, failures = self._input.next()
        self._seen += 1
        return value, place, origin, (mark, 0, self._seen), failures

    def rest(self) -> Iterator[Item]:
        """In place of `next`."""
        return self._input.rest(self._seen) if isinstance(self._input, Reader) else iter(self.next, None)


class Mapped:
    def __init__(self, mapping: Mapping, input: Node, mark: Any) -> None:
        self._mapping, self._input, self.start = mapping, input, input.start
        self._before, self._given, self._seen = mark
        self._ready: deque[Any] = deque()
        self._coming: deque[tuple[list[Item], Future[Outcome] | None, Exception | None]] = deque()
        self._failures: dict[tuple[str, str], Failure] = {}
        self._size, self._fixed, self._dropped, self._found_in = _FIRST_CHUNK, mapping.batch_size, 0, input.round

    @property
    def round(self) -> int:
        return self._input.round

    def prepare(self) -> None:
        self._input.prepare()
        if self._mapping.runs_ahead and not self._coming:
            self._send()

    def _send_ahead(self, depth: int) -> bool:
        """Whether there was room and input for another chunk."""
        is_open = self._mapping.runs_ahead and len(self._coming) < depth and not (self._coming and self._coming[-1][2])
        if sends := bool(is_open and self._input.is_ready()):
            self._send()
        return sends

    def next(self) -> Item:
        while not self._ready:
            self._receive()
        if type(item := self._ready.popleft()) is not tuple:
            raise item
        return item

    def _send(self) -> None:
        mapping, error = self._mapping, None
        items: list[Item] = []
        try:
            while len(items) < (self._fixed or self._size) and (self._fixed or not items or self._input.is_ready()):
                items.append(self._input.next())
        except Exception as caught:  # it is raised in its turn
            items, error = [] if self._fixed else items, caught
        self._size = min(2 * self._size, mapping.chunk)
        future = mapping.submit(items) if items else None
        self._coming.append((items, future, error))

    def _receive(self) -> None:
        self._mapping.check()
        if not self._coming:
            self._send()
        threads, future = self._mapping.threads, self._coming[0][1]
        while (
            threads and future and not future.done() and threads.is_short_of_work and self._send_ahead(threads.most + 1)
        ):
            pass  # this lane is likely to need more, and the others have what they need
        items, future, error = self._coming.popleft()
        if items:
            self._take(items, self._mapping.outcome_of(items, future))
        if error:
            self._ready.append(error)
        while not error and self._send_ahead(self._mapping.depth):
            pass

    def _take(self, items: list[Item], outcome: Outcome) -> None:
        results: list[list[Any]] = [[] for _ in items]
        failed: dict[int, list[Failure]] = {}
        if self._fixed:  # the whole chunk is then one input
            items, results = [(*items[-1][:4], [own for item in items for own in item[4]])], [outcome.values]
        for origin, value in () if self._fixed else zip(outcome.origins, outcome.values, strict=True):
            results[origin or 0].append(value)
        for failure in outcome.failures:
            failed.setdefault(0 if self._fixed else failure.position or 0, []).append(failure)
        for at, ((_, place, (label, _), after, earlier), values) in enumerate(zip(items, results, strict=True)):
            if earlier or at in failed:
                self._failures |= {(own.url, own.key): own for own in (*earlier, *failed.get(at, ()))}
                if self._mapping.budget < 0:
                    return self._ready.append(sample_error(failed[at][0]))
            for given in range(self._given + 1, len(values) + 1):
                self._seen += 1
                mark = (after, 0, self._seen) if given == len(values) else (self._before, given, self._seen)
                self._ready.append((values[given - 1], place, (label, "ready"), mark, tuple(self._failures.values())))
                self._failures, self._dropped = {}, 0
            self._before, self._given, self._dropped = after, 0, self._dropped + (not values) * (self._fixed or 1)
        if self._ready:
            self._found_in = self.round
        else:
            self._check_some_pass()

    def _check_some_pass(self) -> None:
        mapping, failures = self._mapping, list(self._failures.values())
        if len(failures) > mapping.budget >= 0:
            raise too_many(failures[-1], len(failures))
        cause = f"The first failure: {failures[0]}" if failures else ""
        if self._dropped >= _FEW_DROPPED and not mapping.has_warned:
            mapping.has_warned = True
            why = cause or "If a filter drops whole files, name only the others."
            message = "The stream waits for a lane, whose ops have let none of %s samples of %s through. %s"
            logging.getLogger("shardmr").warning(message, f"{self._dropped:,}", mapping.label, why)
        if is_barren(self._dropped, self.round - self._found_in, mapping.lanes):
            why = cause or "Loosen the filter. If it rightly keeps so few, write those first."
            raise UsageError(
                f"A lane found no sample in {mapping.label}: its ops let none of {self._dropped:,} in a row through. {why}"
            )


def is_barren(dropped: int, passes: int, lanes: int) -> bool:
    """Whether to give up on a lane that has had nothing from so many samples and passes."""
    return dropped >= (_MANY_DROPPED if passes > 1 else _MOST_DROPPED) or passes > EMPTY_PASSES * lanes


def too_many(failure: Failure, count: int) -> SampleError:
    return sample_error(
        failure,
        f"That is failure {count:,}, and more than max_failures allows. stream.failures lists others. Fix them, or raise it.",
    )
