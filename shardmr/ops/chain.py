"""The interpreter that runs per-sample ops on a chunk of samples. Loops, jobs and the loader all use it."""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice, pairwise, repeat
from types import CoroutineType
from typing import Any

from shardmr.common import spans
from shardmr.common.errors import FieldError, JobError, SampleError, StorageError, Terminated, UsageError
from shardmr.common.seeds import seed_of
from shardmr.common.spans import Where
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.formats.kinds import keeping_rates, keeping_tags, list_tags, naming_tags, restore_tags
from shardmr.formats.names import COLUMNS
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.failures import Caught, Failure
from shardmr.ops.per_sample import batch_size_of
from shardmr.ops.rewriting import fused

_MAP, _SEEDED, _FILTER, _COUNT = OpKind.MAP, OpKind.SEEDED, OpKind.FILTER, OpKind.COUNT
_QUICK_SECONDS, _QUICK_CHUNKS = 1e-4, 16  # where a sample takes under this, ops are timed in one chunk of so many

_Entry = tuple[int | None, Any, tuple[Any, ...]]
"""A sample's position in its shard, the sample, and the place that seeds its draws."""
_Batch = list[tuple[int | None, Any]]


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
    skipped: frozenset[int] = frozenset()
    """The positions of samples to leave out of a batch."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tags": list_tags(self.samples)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_tags(state["samples"], state.pop("tags"))
        vars(self).update(state)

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
    tallies: list[tuple[str, int]] = field(default_factory=list)
    origins: list[int | None] = field(default_factory=list)
    """If the chain traces them, the position of the sample that each value came from. None if it came from a batch."""
    places: list[tuple[Any, ...]] = field(default_factory=list)
    """And the place that seeds each value's draws."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tags": list_tags(self.values)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_tags(state["values"], state.pop("tags"))
        vars(self).update(state)

    def absorb(self, other: "Outcome") -> None:
        self.values += other.values
        self.failures += other.failures
        self.origins += other.origins
        self.places += other.places
        self.tallies += other.tallies
        self.added += other.added
        self.filtered += other.filtered
        self.nbytes += other.nbytes


class Chain:
    """Per-sample ops made ready to run, for one thread at a time.

    `first_draw` is the number of random ops before these. A random op's draws depend on its number among those, so
    adding a `decode` does not change them. `first_op` is the number of ops that were cut off before these, so that the
    keys of a batch function's new samples stay as they are.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        first_draw: int = 0,
        traces: bool = False,
        keeps_places: bool = False,
        first_op: int = 0,
    ) -> None:
        self._first_op = first_op
        self.ops = ops = fused(ops)
        self._labels = [str(op) for op in ops]
        for at, op in enumerate(ops):  # the last of fused ops does the work of all
            if getattr(op, "defers", False):
                self._labels[at + 1] = f"{self._labels[at]}.{self._labels[at + 1]}"
        self._steps: list[tuple[OpKind, Callable[..., Any], int]] = []
        self._awaiting: dict[int, tuple[Callable[[Any], Any], deque[Any]]] = {}
        """For each `async def`, what starts a call, and the calls whose results have yet to be taken."""
        # Tags are carried through the user's functions only as far as something reads them.
        tracked = after_last(ops, lambda op: op.reads_kinds) if ops and ops[-1].ends_samples else len(ops)
        for at, op in enumerate(ops):
            try:
                fn = self._replying(at, op) if op.awaits else op.function()
            except Exception as error:
                raise SampleError(f"{op} could not be set up: {Caught.of(error).summary}") from error
            if at < tracked and op.moves_values:
                fn = naming_tags(fn, tag_by_name)
            elif op.runs_user_code and op.kind not in (_FILTER, OpKind.BATCH) and (at < tracked or not op.ends_samples):
                fn = (keeping_tags if at < tracked else keeping_rates)(fn, tag_by_name, op.kind is OpKind.FLAT)
            self._steps.append((op.kind, self._sighting(op, fn) if op.sought else fn, first_draw))
            first_draw += op.kind is OpKind.SEEDED
        self._barriers = [at for at, op in enumerate(ops) if op.kind is OpKind.BATCH]
        self._traces, self._keeps_places = traces or bool(self._barriers), keeps_places
        self._at = self._untimed = 0
        self._seconds, self._tallies = [0.0] * len(ops), list[tuple[str, int]]()

    def _replying(self, at: int, op: Any) -> Callable[[Any], Any]:
        from shardmr.ops.awaiting import result_of

        self._awaiting[at] = op.starter(), (replies := deque[Any]())
        return lambda _: result_of(replies.popleft(), op.timeout)

    def _sighting(self, op: Op, fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(sample: Any, *rest: Any) -> Any:
            self._tallies += op.sightings(sample) if isinstance(sample, Mapping) else ()
            return fn(sample, *rest)

        return call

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
        names = [op.span_name if label == str(op) else label for op, label in zip(self.ops, self._labels, strict=True)]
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
        if self._barriers:
            return self._run_batched(chunk, stop_at_failure)
        return self._run_each(
            zip(count(chunk.first), chunk.samples, chunk.places()), 0, len(self._steps), stop_at_failure
        )

    def _run_each(self, entries: Iterable[_Entry], start: int, end: int, stop_at_failure: bool) -> Outcome:
        """All samples go as far as an `async def` first, so that its calls can run together."""
        stops = [at for at in self._awaiting if start <= at < end]
        if not stops:
            return self._run_in_turn(entries, start, end, stop_at_failure)
        entries, settings = list(entries), (self._traces, self._keeps_places)
        total, given = Outcome(), {position: sample for position, sample, _ in entries}
        self._traces = self._keeps_places = True
        try:
            for low, high in pairwise([start, *stops, end]):
                total.values, total.origins, total.places = [], [], []
                total.absorb(self._run_in_turn(entries, low, high, stop_at_failure))
                entries = list(zip(total.origins, total.values, total.places, strict=True))
                if high < end:
                    begin, replies = self._awaiting[high]
                    replies.extend(map(begin, total.values))
        finally:
            self._traces, self._keeps_places = settings
            for _, replies in self._awaiting.values():
                while replies:
                    replies.pop().cancel()
        failures = (own.of_sample(given.get(own.position)) for own in total.failures)
        total.failures = sorted(failures, key=lambda own: own.position or 0)
        total.origins, total.places = total.origins * settings[0], total.places * settings[1]
        return total

    def _run_in_turn(self, entries: Iterable[_Entry], start: int, end: int, stop_at_failure: bool) -> Outcome:
        outcome = Outcome()
        push, values, traces, self._tallies = self._push, outcome.values, self._traces, []
        for position, sample, place in entries:
            before = len(values), outcome.added, outcome.filtered, len(outcome.tallies)
            try:
                # Ops get a copy, since a sample that fails is kept as it was.
                push(sample.copy() if type(sample) is dict else sample, start, end, place, outcome)
            except (Exception, SystemExit) as error:
                del values[before[0] :], outcome.places[before[0] :], outcome.tallies[before[3] :]
                outcome.added, outcome.filtered = before[1:3]
                outcome.failures.append(Failure.of(position, sample, self._labels[self._at], error))
                if stop_at_failure:
                    break
            if traces:
                outcome.origins += [position] * (len(values) - before[0])
        outcome.tallies += self._tallies  # what a sample has counts even if it fails
        return outcome

    def _push(self, value: Any, start: int, end: int, place: tuple[Any, ...], outcome: Outcome) -> None:
        for at in range(start, end):
            kind, fn, draw = self._steps[at]
            self._at = at
            if kind is _MAP:
                if type(result := fn(value)) is CoroutineType:
                    result = _awaited(result)
            elif kind is _SEEDED:
                result = fn(value, seed_of(place, draw))
            elif kind is _FILTER:
                if _awaited(result) if type(result := fn(value)) is CoroutineType else result:
                    continue
                outcome.filtered += 1
                if tally := getattr(self.ops[at], "tally", None):
                    outcome.tallies.append((tally, 1))
                return
            elif kind is _COUNT:
                outcome.tallies.append(fn(value))
                continue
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
        if self._keeps_places:
            outcome.places.append(place)

    def _run_batched(self, chunk: Chunk, stop_at_failure: bool) -> Outcome:
        entries = {entry[0]: entry for entry in zip(count(chunk.first), chunk.samples, chunk.places())}
        wanted = (entry for position, entry in entries.items() if position not in chunk.skipped)
        outcome = self._run_each(wanted, 0, self._barriers[0], stop_at_failure)
        for at, end in pairwise([*self._barriers, len(self._steps)]):
            size, entering = self.ops[at].batch_size, list(zip(outcome.origins, outcome.values, strict=True))  # type: ignore[attr-defined]
            outcome.values, outcome.origins, outcome.places = [], [], []
            spare = zip(repeat(chunk.salt), repeat(chunk.first), count())
            new_places = chain(islice(chunk.places(), len(chunk.samples)), spare)
            for first in range(0, len(entering), size):
                if stop_at_failure and outcome.failures:
                    break
                batch, results = self._call_batch(at, entering[first : first + size], entries, outcome, stop_at_failure)
                origins = [origin for origin, _ in batch] if len(results) == len(batch) else [None] * len(results)
                key = _key_of(batch[0][1]) if batch else ""
                name = seed_of(entries[chunk.first][2], self._first_op + at, first, key)
                following = [
                    (None, _with_key(result, f"{name:016x}_{n}"), place)
                    if origin is None
                    else (origin, result, entries[origin][2])
                    for n, (origin, result, place) in enumerate(zip(origins, results, new_places, strict=False))
                ]
                outcome.added += max(len(results) - len(batch), 0)
                outcome.filtered += max(len(batch) - len(results), 0)
                outcome.absorb(self._run_each(following, at + 1, end, stop_at_failure))
        return outcome

    def _call_batch(
        self, at: int, batch: _Batch, entries: Mapping[Any, _Entry], outcome: Outcome, stop_at_failure: bool
    ) -> tuple[_Batch, list[Any]]:
        """The samples of a batch that are not bad, and what the function makes of them together."""
        op, fn = str(self.ops[at]), self._steps[at][1]
        results, error = _attempt(fn, [sample for _, sample in batch])
        if error is None:
            return batch, results

        def error_of(sample: Any) -> BaseException | None:
            """A sample is bad if it fails alone, and also in a full batch of its copies: some functions need full ones."""
            alone = _attempt(fn, [sample])[1]
            return alone if alone and _attempt(fn, [sample] * len(batch))[1] else None

        good = []
        errors = getattr(fn, "each", map)(error_of, [sample for _, sample in batch]) if len(batch) > 1 else [error]
        for (origin, sample), own_error in zip(batch, errors, strict=True):
            if own_error is None:
                good.append((origin, sample))
                continue
            outcome.failures.append(Failure.of(origin, sample if origin is None else entries[origin][1], op, own_error))
            if stop_at_failure:
                return [], []
        if good and len(good) < len(batch):
            if at == self._barriers[0]:  # made again, since the function may have changed them in place
                again = self._run_each([entries[origin] for origin in dict(good)], 0, at, False)
                good = list(zip(again.origins, again.values, strict=True)) if len(again.values) == len(good) else good
            results, error = _attempt(fn, [sample for _, sample in good])
        if good and error:
            raise batch_error(op, entries[min(entries)][1], len(good), error) from Caught.of(error).exception()
        return good, results if good else []


def _awaited(call: Any) -> Any:
    """For a plain function that returns what an `async def` gave it."""
    from shardmr.ops.awaiting import awaited

    return awaited(call)


def _attempt(fn: Callable[[list[Any]], list[Any]], samples: list[Any]) -> tuple[list[Any], BaseException | None]:
    try:
        return fn(samples), None
    except (JobError, StorageError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        return [], error


def batch_error(op: str, first: Any, size: int, error: BaseException) -> SampleError:
    failure = Failure.of(0, first, op, error)
    return SampleError(
        f'{op} failed on a batch of {size:,} samples, from "{failure.key}"{f" of {failure.url}" * bool(failure.url)} on, '
        f"though no single one is to blame: {failure.caught.summary}\nFix the function, or lower batch_size if it ran out "
        "of memory."
    )


def _key_of(sample: Any) -> Any:
    return sample.get("__key__") if isinstance(sample, Mapping) else None


def _with_key(sample: Any, key: str) -> Any:
    return {"__key__": key, **sample} if type(sample) is dict and "__key__" not in sample else sample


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
    columns = {COLUMNS: parent[COLUMNS]} if COLUMNS in parent else {}
    return {"__key__": parent["__key__"] if number is None else f"{parent['__key__']}_{number}", **result, **columns}


def run_chain(
    chain: Chain, samples: Iterable[Any], salt: object, where: Where, tally: Callable[[Any], object] = len
) -> Iterator[Any]:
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
        if outcome.tallies:
            tally(outcome.tallies)
        yield from outcome.values
        if outcome.failures or error:
            raise outcome.failures[0].error() if outcome.failures else error  # type: ignore[misc]
        if len(held) < size:
            return
        first += size
        if adapts:
            size = spans.group_size(size, time.time() - started)
