"""What a stream's workers do: run a branch's ops on some samples, or make a whole batch. It never imports torch."""

import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

from shardmr.common.errors import SampleError, ShardError
from shardmr.common.spans import Where
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.loader.batch_builder import BatchBuilder, failing_alone, seeded_chain
from shardmr.loader.range_reader import BatchRequest
from shardmr.loader.stream.blocks import OFFSET_UNIT
from shardmr.ops.base import Op
from shardmr.ops.chain import Chunk, Outcome
from shardmr.ops.failures import Failure
from shardmr.ops.packing import Pack
from shardmr.ops.rewriting import fields_used
from shardmr.ops.spool import thaw
from shardmr.processes.pool import weigh
from shardmr.storage.ranges import LocalFiles

Item = tuple[Any, tuple[Any, ...], tuple[str, Any], Any, Sequence[Failure]]
"""What a lane passes on: a value; what seeds its draws; its shard's label and its `Form`; the *mark* from which to go on after
it; and the failures since the item before."""


class Samples(NamedTuple):
    """Some items of one branch. For a value that is ready, the branch does not matter."""

    branch: int
    chunk: Chunk
    origins: Sequence[tuple[str, Any]]

    @classmethod
    def of(cls, branch: int, items: Sequence[Item]) -> "Samples":
        values, places, origins, _, _ = zip(*items, strict=True)
        where = Where(origins[0][0].rpartition("/")[2], 0, "loader")
        return cls(branch, Chunk(places[0], 0, list(values), scattered=list(places), where=where), origins)

    def with_bytes(self) -> "Samples":
        """With what is in local files read."""
        values, origins = list(self.chunk.samples), list(self.origins)
        if local := [at for at, (_, form) in enumerate(origins) if type(form) is tuple]:
            ranges = [divmod(values[at], OFFSET_UNIT) for at in local]
            with LocalFiles() as files:
                for at, data in zip(local, files.read_all([origins[at][1] for at in local], ranges), strict=True):
                    values[at], origins[at] = data, (origins[at][0], "tar")
        return Samples(self.branch, replace(self.chunk, samples=values), origins)


class Batch(NamedTuple):
    groups: Sequence[Samples]
    order: Sequence[int]
    """The group of each sample."""
    request: BatchRequest
    """For the seed of `collate`."""


@dataclass(frozen=True)
class StreamBuilder:
    """A stream's ops, as they travel. Calling it gives the function that does a task."""

    branches: tuple[tuple[Op, ...], ...]
    batches: BatchBuilder
    packs: Mapping[int, Pack]
    """Of the branches whose ops get rows that list their samples."""

    @property
    def collate(self) -> Any:
        return self.batches.collate

    @property
    def runs_user_code(self) -> bool:
        return replace(self.batches, branches=self.branches).runs_user_code

    def runner(self) -> Callable[[Samples], Outcome]:
        """It sets a branch's ops up only if it gets that branch's samples."""
        runner_of = functools.cache(lambda at: _Runner(self.branches[at], self.packs.get(at)))
        return lambda task: runner_of(task.branch)(task)

    def __call__(self) -> Callable[[Samples | Batch], Any]:
        runner, collate, by_column = self.runner(), self.batches.collating(), self.batches.by_column(self.branches)
        parse = SampleParser(fields_used(self.branches[0]) if by_column.may_work else None)

        def quickly(group: Samples) -> Any:
            values, origins = (group := group.with_bytes()).chunk.samples, group.origins
            with suppress(ShardError, ValueError):
                if set(map(itemgetter(1), origins)) == {"tar"}:
                    return by_column(list(map(parse, values, map(itemgetter(0), origins))))
            return None

        def values_of(group: Samples) -> list[Any]:
            if group.origins[0][1] == "ready":
                return group.chunk.samples
            outcome = runner(group)
            if outcome.failures:
                raise sample_error(outcome.failures[0])
            return outcome.values

        def run(task: Samples | Batch) -> Any:
            if isinstance(task, Samples):
                return runner(task)
            if by_column.may_work and (batch := quickly(task.groups[0])) is not None:
                return batch
            groups = [iter(values_of(group)) for group in task.groups]
            return collate([next(groups[at]) for at in task.order], task.request)

        return run


def collated_here(builder: StreamBuilder) -> Callable[[Batch], Any]:
    """For samples that are ready, so that they need not go to a worker again."""
    return replace(builder, branches=())()


def sample_error(failure: Failure, advice: str = "") -> SampleError:
    advice = (
        advice
        or f'To leave out {"such samples" if failure.key else "the rest of a damaged shard"}, pass on_error="skip".'
    )
    error = failure.error(advice)
    error.args = error.args if failure.key else (f"{failure.caught.summary}\n{advice}",)
    return error


class _Runner:
    def __init__(self, ops: tuple[Op, ...], pack: Pack | None) -> None:
        self._pack = pack
        self._chain, self._is_used = (
            seeded_chain(ops, any(op.runs_user_code for op in ops), traces=True),
            fields_used(ops),
        )
        self._parser = SampleParser(self._is_used)

    def __call__(self, task: Samples) -> Outcome:
        started, had_torch, task = time.perf_counter(), "torch" in sys.modules, task.with_bytes()
        outcome = self._run(task, self._parser)
        if had_torch != ("torch" in sys.modules):  # an op has imported it, too late for it to be seeded
            outcome = self._run(task, self._parser)
        if outcome.failures and self._is_used:  # an error should know of all the fields
            failed = [own.position or 0 for own in outcome.failures]
            again = self._run(task, SampleParser(), failed).failures
            outcome.failures = again if len(again) == len(failed) else outcome.failures
        if outcome.failures and self._pack:
            outcome = self._without_bad_samples(task, self._pack, outcome.failures)
        outcome.seconds, outcome.nbytes = (
            time.perf_counter() - started,
            weigh(outcome.values[:4], 4) * len(outcome.values) // 4,
        )
        return outcome

    def _without_bad_samples(self, task: Samples, pack: Pack, failures: Sequence[Failure]) -> Outcome:
        """Runs the rows again. One that failed now lacks the samples that are to blame, if it has others."""
        rows, blamed, lost = list(task.chunk.samples), list[Failure](), set[int]()
        for at in {own.position or 0 for own in failures}:
            spans = pack.spans_of(rows[at])
            bad = {
                own.position: own for own in failing_alone(self._chain, pack, spans, (task.chunk.scattered or ())[at])
            }
            blamed += [replace(own, position=at) for own in bad.values()]
            if len(bad) < len(spans):
                rows[at] = pack.row(rows[at]["__key__"], [own for n, own in enumerate(spans) if n not in bad])
            else:
                lost.add(at)
        outcome = self._run(task._replace(chunk=replace(task.chunk, samples=rows)), self._parser)
        others = (own for own in outcome.failures if own.position not in lost)
        return replace(outcome, failures=sorted([*blamed, *others], key=lambda own: own.position or 0))

    def _run(self, task: Samples, parse: SampleParser, only: Sequence[int] = ()) -> Outcome:
        chunk, samples, kept, bad = task.chunk, [], [], []
        for at in only or range(len(chunk.samples)):
            value, (label, form) = chunk.samples[at], task.origins[at]
            try:
                samples.append(parse(value, label) if form == "tar" else thaw(value) if form == "frozen" else value)
                kept.append(at)
            except (ShardError, ValueError) as error:
                why = (
                    error
                    if isinstance(error, ShardError)
                    else ShardError(f"{label} is damaged, or is not as its record says.")
                )
                key = value[:100].partition(b".")[0].strip(b"\0").decode(errors="replace") or "unknown"
                bad.append(Failure.of(at, {"__key__": key, "__url__": label}, "Reading", why))
        places = [(chunk.scattered or ())[at] for at in kept]
        outcome = self._chain.run(replace(chunk, samples=samples, scattered=places)) if samples else Outcome()
        if len(kept) < len(chunk.samples):
            outcome.origins = [None if at is None else kept[at] for at in outcome.origins]
        for failure in outcome.failures:
            at, sample = kept[own := failure.position or 0], samples[own]
            key = failure.key if isinstance(sample, Mapping) and "__key__" in sample else f"number {places[own][-1]}"
            bad.append(replace(failure, position=at, key=key, url=failure.url or task.origins[at][0], made=None))
        outcome.failures = sorted(bad, key=lambda own: own.position or 0)
        return outcome
