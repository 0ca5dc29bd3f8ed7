"""The interpreter that runs per-sample ops on a chunk of samples. Loops, jobs and the loader all use it."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice, repeat
from typing import Any

from shardmr import spans
from shardmr.errors import FieldError, SampleError, UsageError
from shardmr.ops.base import Op, OpKind
from shardmr.ops.failures import Caught, Failure
from shardmr.ops.per_sample import batch_size_of
from shardmr.seeds import seed_of
from shardmr.spans import Where

_MAP, _SEEDED, _FILTER = OpKind.MAP, OpKind.SEEDED, OpKind.FILTER
_QUICK_SECONDS, _QUICK_CHUNKS = 1e-4, 16  # where a sample takes under this, ops are timed in one chunk of so many


@dataclass
class Chunk:
    """Consecutive samples of one shard. `salt` and a sample's place seed its random draws."""

    salt: object
    first: int
    samples: list[Any]
    nbytes: int = 0
    scattered: list[tuple[Any, ...]] | None = None
    """Each sample's place, if they are not consecutive after all."""
    where: Where = Where()  # noqa: RUF009 - immutable

    def places(self) -> Iterable[tuple[Any, ...]]:
        return self.scattered or zip(repeat(self.salt), count(self.first))

    def singles(self) -> list["Chunk"]:
        numbered = zip(count(self.first), self.samples, self.places())
        return [Chunk(self.salt, position, [sample], 0, [place], self.where) for position, sample, place in numbered]


@dataclass
class Outcome:
    """What became of some samples. A sample that fails gives no value and adds nothing to the counts."""

    values: list[Any] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    added: int = 0
    filtered: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def absorb(self, other: "Outcome") -> None:
        self.values += other.values
        self.failures += other.failures
        self.added += other.added
        self.filtered += other.filtered
        self.nbytes += other.nbytes


class Chain:
    """Per-sample ops made ready to run, for one thread at a time.

    `first_draw` is the number of random ops before these. A random op's draws depend on its number among those, so
    adding a `decode` does not change them.
    """

    def __init__(self, ops: Sequence[Op], first_draw: int = 0) -> None:
        self.ops = ops
        self._steps: list[tuple[OpKind, Callable[..., Any], int]] = []
        for op in ops:
            try:
                self._steps.append((op.kind, op.function(), first_draw))
            except Exception as error:
                raise SampleError(f"{op} could not be set up: {Caught.of(error).summary}") from error
            first_draw += op.kind is OpKind.SEEDED
        self._barriers = [at for at, op in enumerate(ops) if op.kind is OpKind.BATCH]
        self._at = self._untimed = 0
        self._seconds = [0.0] * len(ops)

    def run(self, chunk: Chunk, stop_at_failure: bool = False) -> Outcome:
        return (self._profile if spans.recording() and chunk.samples else self._run)(chunk, stop_at_failure)

    def _profile(self, chunk: Chunk, stop_at_failure: bool) -> Outcome:
        """Run a chunk, and share its time among the ops as they were last measured."""
        plain = self._steps
        if not self._untimed:
            self._seconds = [1e-9] * len(plain)
            self._steps = [(kind, self._timed(at, kind, fn), draw) for at, (kind, fn, draw) in enumerate(plain)]
        start = time.time()
        try:
            outcome = self._run(chunk, stop_at_failure)
        finally:
            self._steps = plain
        seconds, total = time.time() - start, sum(self._seconds)
        self._untimed = (self._untimed or _QUICK_CHUNKS) - 1 if seconds < _QUICK_SECONDS * len(chunk.samples) else 0
        for name, own in zip(self._names, self._seconds, strict=True):
            end = start + seconds * own / total
            spans.record(name, start, end, chunk.where, len(chunk.samples))
            start = end
        return outcome

    @functools.cached_property
    def _names(self) -> list[str]:
        names = [op.span_name for op in self.ops]
        return [f"{name} #{n + 1}" if (n := names[:at].count(name)) else name for at, name in enumerate(names)]

    def _timed(self, at: int, kind: OpKind, fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            try:
                result = fn(*arguments)
                if kind is OpKind.FLAT:
                    return [value.copy() if type(value) is dict else value for value in _several(result)]
                return result
            finally:
                self._seconds[at] += time.perf_counter() - start

        return call

    def _run(self, chunk: Chunk, stop_at_failure: bool) -> Outcome:
        outcome = Outcome()
        if self._barriers:
            try:
                return self._run_batched(chunk)
            except (Exception, SystemExit) as error:
                if len(chunk.samples) == 1:
                    return Outcome(failures=[self._failure(chunk.first, chunk.samples[0], error)])
            for single in chunk.singles():  # to find the samples that spoil the batch
                outcome.absorb(self._run(single, False))
                if stop_at_failure and outcome.failures:
                    break
            return outcome
        push, end, values = self._push, len(self._steps), outcome.values
        for position, sample, place in zip(count(chunk.first), chunk.samples, chunk.places()):
            before = len(values), outcome.added, outcome.filtered
            try:
                # Ops get a copy, since a sample that fails is kept as it was.
                push(sample.copy() if type(sample) is dict else sample, 0, end, place, outcome)
            except (Exception, SystemExit) as error:
                del values[before[0] :]
                outcome.added, outcome.filtered = before[1:]
                outcome.failures.append(self._failure(position, sample, error))
                if stop_at_failure:
                    break
        return outcome

    def _push(self, value: Any, start: int, end: int, place: tuple[Any, ...], outcome: Outcome) -> None:
        for at in range(start, end):
            kind, fn, draw = self._steps[at]
            self._at = at
            if kind is _MAP:
                result = fn(value)
            elif kind is _SEEDED:
                result = fn(value, seed_of(place, draw))
            elif kind is _FILTER:
                if fn(value):
                    continue
                outcome.filtered += 1
                return
            else:
                made = 0
                for made, result in enumerate(_several(fn(value)), 1):
                    result = _inherit(result.copy() if type(result) is dict else result, value, made - 1)
                    self._push(result, at + 1, end, (*place, made), outcome)
                    self._at = at
                outcome.added += max(made - 1, 0)
                outcome.filtered += not made
                return
            if result is None or (type(result) is dict and "__key__" not in result and self.ops[at].passes_key):
                result = _inherit(result, value, None)
            value = result
        outcome.values.append(value)

    def _run_batched(self, chunk: Chunk) -> Outcome:
        outcome = Outcome([sample.copy() if type(sample) is dict else sample for sample in chunk.samples])
        start = 0
        for end in [*self._barriers, len(self._steps)]:
            entering, outcome.values = outcome.values, []
            spare = zip(repeat(chunk.salt), repeat(chunk.first), count())
            for value, place in zip(entering, chain(islice(chunk.places(), len(chunk.samples)), spare), strict=False):
                self._push(value, start, end, place, outcome)
            if end < len(self._steps):
                self._at, size = end, self.ops[end].batch_size  # type: ignore[attr-defined]
                entering, outcome.values = outcome.values, []
                for first in range(0, len(entering), size):
                    batch = entering[first : first + size]
                    results = self._steps[end][1](batch)
                    outcome.values += results
                    outcome.added += max(len(results) - len(batch), 0)
                    outcome.filtered += max(len(batch) - len(results), 0)
            start = end + 1
        return outcome

    def _failure(self, position: int, sample: Any, error: BaseException) -> Failure:
        return Failure.of(position, sample, str(self.ops[self._at]), error)


def _several(results: Any) -> Any:
    if results is None or isinstance(results, Mapping):
        raise UsageError(
            f"It returned {'None' if results is None else 'one dict'}. Return a list of samples, or yield them."
        )
    return results


def _inherit(result: Any, parent: Any, number: int | None) -> Any:
    """A result, with its parent's key if it is a dict without one. Each of several gets a number, too."""
    if result is None:
        raise FieldError("It returned None. Return the sample; to drop samples, use filter or flat_map.")
    if type(result) is not dict or "__key__" in result or not isinstance(parent, Mapping) or "__key__" not in parent:
        return result
    return {"__key__": parent["__key__"] if number is None else f"{parent['__key__']}_{number}", **result}


def run_chain(chain: Chain, samples: Iterable[Any], salt: object, where: Where) -> Iterator[Any]:
    """What the chain makes of each sample. The first failure is raised."""
    fixed = batch_size_of(chain.ops)
    rest, first, size = iter(samples), 0, fixed or 1
    adapts = not fixed and spans.recording()
    while True:
        started, error = adapts and time.time(), None
        held: list[Any] = []
        try:
            held.extend(islice(rest, size))
        except Exception as caught:  # what came before the damage is still delivered
            error = caught
        outcome = chain.run(Chunk(salt, first, held, where=where), stop_at_failure=True)
        yield from outcome.values
        if outcome.failures or error:
            raise outcome.failures[0].error() if outcome.failures else error  # type: ignore[misc]
        if len(held) < size:
            return
        first += size
        if adapts:
            size = spans.group_size(size, time.time() - started)
