"""The public `Stream`: it hands over the steps of the sequence as batches, and saves and restores its position."""

import functools
import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from shardmr.common.errors import ChildError, SampleError, UnknownLengthError, UsageError, printable
from shardmr.common.threads import StopFlag, bounded_map
from shardmr.formats.kinds import Kind
from shardmr.loader.base import MOST_UNUSED, Feed
from shardmr.loader.batch_builder import BatchBuilder, BuiltBatch
from shardmr.loader.delivery import Delivery
from shardmr.loader.local_workers import ReadAhead
from shardmr.loader.range_reader import BatchRequest
from shardmr.loader.replacement import FailedSample
from shardmr.loader.stream import state
from shardmr.loader.stream.mapping import too_many
from shardmr.loader.stream.notes import Notes, group_store
from shardmr.loader.stream.sequence import Sequencer, Step, Workers, numbered, own_lanes
from shardmr.loader.stream.sources import StreamSource
from shardmr.loader.stream.turns import Turns
from shardmr.loader.stream.work import Batch, Samples, StreamBuilder, collated_here
from shardmr.ops.base import Op
from shardmr.ops.failures import Failure
from shardmr.ops.padding import Pad
from shardmr.plan.for_stream import for_stream, source_names
from shardmr.processes.pool import weigh
from shardmr.run.loops.mix import Name
from shardmr.sources.base import Part, Pipeline, Source
from shardmr.storage.commits import short_hash

LANES, BUFFER = 96, 2**28
_MOST_LANES = 2**16


class Stream(Feed):
    """Batches of one endless sequence, from `Dataset.stream`. After a `break`, the next loop goes on with the next batch."""

    _has_epochs = False
    _batch_size: int

    def __init__(
        self,
        pipeline: Pipeline,
        batch_size: int,
        *,
        steps: int | None,
        seed: int,
        lanes: int | None,
        buffer: int | None,
        budget: float,
        named: Mapping[Kind, Any],
        collate: Any,
        delivery: Delivery,
        workers: Any,
        rank: int | None,
        world_size: int | None,
        on_batch: Callable[[Any], Any] | None,
    ) -> None:
        """`budget` is how many samples may fail. Below 0, a failure is an error."""
        if lanes and lanes > _MOST_LANES:
            raise UsageError(
                f"lanes={lanes:,} is more than the {_MOST_LANES:,} that a stream can have. Use one for each rank, or a few."
            )
        self._pipeline, self._batch_size, self._steps, self._budget = pipeline, batch_size, steps, budget
        self._branches, self._given = for_stream(pipeline), (lanes, buffer)
        builders = [BatchBuilder.of(Pipeline(Source(), own.ops), named, collate, False) for own in self._branches]
        members = numbered(self._branches)[len(builders) :]
        self._builder = StreamBuilder(
            (*(own.branches[0] for own in builders), *(own.ops for own in members)),
            builders[0],
            {at: own.pack for at, own in enumerate(self._branches) if own.pack and own.pack.lists_samples},
        )
        super().__init__(seed, self._builder, delivery, workers, rank, world_size, on_batch)
        self._listed: tuple[int, dict[Name, StreamSource]] | None = None
        self._start: state.Position | None = None
        """Where this stream began, or what it loaded."""
        self._step = self._samples = 0
        self._marks: dict[int, Sequence[Any]] = {}
        """Those of this rank's lanes, if it has taken a step since."""
        self._before: deque[tuple[int, int, dict[int, Sequence[Any]]]] = deque(maxlen=MOST_UNUSED)
        """Those three, at the last few steps."""
        self._notes: Notes | None = None
        self._failures: dict[tuple[str, str], tuple[int, FailedSample]] = {}

    @property
    def step(self) -> int:
        """How many batches have been handed over."""
        return self._step

    @property
    def seen(self) -> dict[Name, int]:
        """What all ranks have handed out, by the name or number of its source: samples, or tokens where rows are packed."""
        position = self._position(any(branch.pack for branch in self._branches))
        return dict.fromkeys(source_names(self._pipeline.source), 0) | {
            own.name: sum(record[3] for record in own.records) if own.is_packed else own.seen
            for own in position.sources
        }

    @property
    def passes(self) -> dict[Name, float]:
        """About how many times each source has been read through."""

        def passes_of(mark: Any) -> float:
            return mark[0][-2] + mark[0][-1] * mark[1] if mark else 0.0

        position = self._position()
        lanes = [lane for lane, at in enumerate(position.marked_at) if at is not None]
        return dict.fromkeys(source_names(self._pipeline.source), 0.0) | {
            own.name: sum(passes_of(own.records[lane][0][0]) for lane in lanes) / len(lanes) for own in position.sources
        }

    @property
    def failures(self) -> list[FailedSample]:
        """What has been left out since the stream was made, each once, with its `key`, `url` and `error`.

        The rest of a damaged shard has the key "". Without a process group, it lists what fell to this rank.
        """
        others = ((place, FailedSample(*own)) for place, *own in (self._notes.failures() if self._notes else ()))
        found: dict[tuple[str, str], FailedSample] = {}
        for place, own in sorted([*self._failures.values(), *others], key=lambda pair: pair[0]):
            if place < self._samples:
                found.setdefault((own.url, own.key), own)
        return list(found.values())

    def __len__(self) -> int:
        """`steps`, however many of them have been taken."""
        if self._steps is None:
            raise UnknownLengthError("This stream never ends, so it has no length. Pass steps=.")
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        return self._started(self._in_own_process(self._batches()))

    def __repr__(self) -> str:
        return (
            f"Stream of {self._pipeline.source}: rank {self._rank[0]} of {self._rank[1]}, batches of {self._batch_size}, step "
            f"{self.step}, {self.wait_share:.0%} of the time waiting for data"
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as a dict for JSON.

        Under `torch.distributed` it is whole on any rank, and no other rank has to call this. Otherwise it has this rank's lanes.
        """
        now = self._step, self._samples, self._marks
        try:
            if count := self._unused():
                self._step_back(count)
            return self._position().save()
        finally:
            self._step, self._samples, self._marks = now

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]], strict: bool = True) -> None:
        """Continue from a saved position, with any ranks, workers and batch size. It brings its seed and its lanes.

        If the state was saved without a process group, pass those of all the ranks, in a list. With `strict=False` the ops,
        weights and sources may differ, and each source goes on where it was.
        """
        saved, (lanes, buffer) = state.merged(state_dict), self._given
        if lanes not in (None, saved.lanes):
            raise UsageError(
                f"This state was saved with lanes={saved.lanes}, and not {lanes}. Leave lanes= out: the state brings it."
            )
        if buffer not in (None, saved.buffer) and strict:
            raise UsageError(
                f"This state was saved with buffer={saved.buffer}, which decides the order. Use that, or pass strict=False."
            )
        position = state.fitted(
            replace(saved, buffer=buffer or saved.buffer), self._branches, self._sources(saved.lanes), strict
        )
        self._check_has_lanes(position)
        self._go_to(position)
        self._is_loaded = True

    def _go_to(self, position: state.Position) -> None:
        self._interrupt()
        self._start, self._step, self._samples, self._seed = position, position.step, position.samples, position.seed
        self._marks, self._notes, self._was_left, self._starts_over = {}, None, False, False

    def _rewind(self) -> None:
        if self._start:
            self._go_to(self._start)

    def _step_back(self, count: int) -> None:
        self._step, self._samples, self._marks = self._before[-count]

    def _from_step(self, step: int) -> Iterator[Any]:
        if step != self._step:
            raise UsageError(
                f"The stream is at step {self._step:,}, and cannot go to step {step:,}. Load its state instead."
            )
        return iter(self)

    def _samples_in_all(self) -> int:
        return len(self) * self._batch_size * self._rank[1]

    def _sources(self, lanes: int) -> dict[Name, StreamSource]:
        if not self._listed or self._listed[0] != lanes:
            self._listed = (
                lanes,
                {own.name: StreamSource(own.source, lanes) for own in numbered(self._branches) if own.source},
            )
        return self._listed[1]

    def _datasets(self) -> Iterator[tuple[Callable[[], Sequence[Part]], Sequence[Op]]]:
        sources = self._sources(self._position(asks_others=False).lanes)
        for branch in self._branches:
            for own in branch.members or [branch]:
                ops = (*own.ops, branch.pack, *branch.ops) if branch.pack else own.ops
                yield functools.partial(list, sources[own.name].parts), ops

    def _position(self, asks_others: bool = True) -> state.Position:
        if self._start is None:
            count, buffer = self._given[0] or LANES, self._given[1] or BUFFER
            self._start = state.at_start(self._branches, self._sources(count), self._seed, count, buffer)
        start, world = self._start, self._rank[1]
        if not self._marks:
            return start
        lanes = {lane: (self._samples, marks) for lane, marks in self._marks.items()}
        if self._notes and asks_others:
            others = [other for other in range(math.gcd(start.lanes, world)) if other not in self._marks]
            size = self._batch_size * world
            for lane, (step, marks) in self._notes.marks(others, self._step).items():
                lanes[lane] = self._samples - (self._step - step) * size, marks
        position = replace(start.moved(self._branches, lanes), step=self._step, samples=self._samples)
        if not self._notes:
            position.marked_at = [at if lane in lanes else None for lane, at in enumerate(position.marked_at)]
        turns = Turns(self._branches, start.lanes)
        for branch, now, before in zip(
            self._branches, turns.counts(self._samples), turns.counts(start.samples), strict=True
        ):
            if not branch.pack:
                position.source(branch.name).seen += now - before
        return position

    def _check_has_lanes(self, position: state.Position) -> None:
        if any(position.marked_at[lane] is None for lane in own_lanes(position.lanes, *self._rank)):
            raise UsageError(
                "This state has only the lanes of some ranks, since it was saved without a process group. Pass the states of all "
                "the ranks, as in load_state_dict([state_0, state_1])."
            )

    def _batches(self) -> Generator[Any, None, None]:
        if self._starts_over and self._start:
            self._step, self._samples, self._marks, self._notes = self._start.step, self._start.samples, {}, None
        (rank, world), stop = self._rank, StopFlag()
        size, left = self._batch_size * world, None if self._steps is None else max(self._steps - self._step, 0)
        if left == 0:
            return
        self._clock.start()
        with ExitStack() as stack:
            stack.push(self._end_workers_on_error)
            self._workers.start()  # first, so that they load while the sources are listed
            position = self._position(asks_others=False)
            self._check_has_lanes(position)
            self._check_sought()
            if position.lanes % world:
                _warn_of_shared_lanes(position.lanes, world)
            name = f"{self._pipeline}.stream({self._batch_size}, seed={position.seed})"
            if not (self._notes or self._marks) and world > 1 and (store := group_store()):
                described = [{**vars(own), "records": None} for own in position.sources]
                self._notes = Notes(
                    store,
                    short_hash(
                        described, position.lanes, position.buffer, position.step, position.samples, size, world
                    ),
                )
            sources = self._sources(position.lanes)
            for source in sources.values():
                source.is_shared = self._workers.client is None
            jobs = {job for source in sources.values() for job in source.jobs}
            stack.enter_context(self._timing(name, jobs, lambda: {"epoch": 0, "step": self._step}))
            workers = Workers(*stack.enter_context(self._workers.calling(stop.check)), self._builder.runner())
            steps = Sequencer(self._branches, sources, position, self._budget).steps(
                size, rank, world, workers, stop.check
            )
            taken: list[Step] = []
            built = self._built(self._noted(steps, left), workers, taken, stop.check)
            batches = stack.enter_context(closing(self._delivery.stream(built, self._workers.runs_apart, stop.check)))
            stack.callback(stop.set)
            for batch in batches:
                step = taken.pop(0)
                for failure in step.failures:
                    self._count(*failure)
                batch = self._after_on_batch(batch, "stream", self._samples) if self._on_batch else batch
                self._before.append((self._step, self._samples, self._marks))
                self._step, self._samples, self._marks = self._step + 1, self._samples + size, step.marks
                with self._handing_over(self._batch_size, 0, self._step == self._steps):
                    yield batch

    def _noted(self, steps: Generator[Step, None, None], count: int | None) -> Generator[Step, None, None]:
        notes, first, rank = self._notes, self._step + 1, self._rank[0]

        def noted() -> Generator[Step, None, None]:
            with closing(steps):
                for number, step in enumerate(islice(steps, count), first):
                    if notes and rank in step.marks:
                        notes.note(rank, number, step.marks)
                    yield step

        return noted()

    def _built(
        self, steps: Generator[Step, None, None], workers: Workers, taken: list[Step], check: Callable[[], None]
    ) -> Generator[BuiltBatch, None, None]:
        """Each step goes into `taken` before its batch comes out."""
        here, seed = collated_here(self._builder), self._seed
        is_users = self._builder.collate is not None and not isinstance(self._builder.collate, Pad)

        def build(step: Step) -> tuple[Step, BuiltBatch]:
            task = _as_task(step, seed)
            try:
                is_ready = not is_users and all(group.origins[0][1] == "ready" for group in task.groups)
                return step._replace(items=[]), BuiltBatch.of((here if is_ready else workers.call)(task), task.request)
            except ChildError as error:
                shards = ", ".join(label for label, _ in islice(task.request.parts.values(), 3))
                raise SampleError(
                    f"A worker died twice on one batch, from {shards}. {error} "
                    'To find the sample and leave it out, pass on_error="skip".'
                ) from None

        def weight(item: Any) -> int:
            return weigh(item.items[0][0]) * len(item.items) if isinstance(item, Step) else weigh(item[1].batch)

        ahead = ReadAhead(workers.size, self._delivery.will_import_torch)
        built = (
            bounded_map(build, steps, ahead, weigh=weight, check=check)
            if workers.size
            else (build(step) for step in steps)
        )
        with closing(steps if not workers.size else built), closing(built):
            for step, batch in built:
                taken.append(step)
                self._padding += batch.padding or step.padding
                yield batch

    def _count(self, place: int, failure: Failure) -> None:
        if (failure.url, failure.key) in self._failures:
            return
        own = FailedSample(failure.key, failure.url, failure.caught.summary)
        count = self._notes.add_failure(place, list(vars(own).values())) if self._notes else 0
        if max(count, len(self._failures) + 1) > self._budget:
            others = self._notes.failures() if self._notes else ()
            if (
                len(distinct := {*self._failures, (own.url, own.key), *((url, key) for _, key, url, _ in others)})
                > self._budget
            ):
                raise too_many(failure, len(distinct))
        self._failures[own.url, own.key] = place, own
        self._failed = len(self._failures)
        what, fate = (str(failure), "It") if own.key else (printable(own.error), "The rest of it")
        logging.getLogger("shardmr").warning("%s. %s is left out.", what.rstrip("."), fate)


def _as_task(step: Step, seed: int) -> Batch:
    groups: dict[int, list[Any]] = {branch: [] for branch in dict.fromkeys(step.branches)}
    if len(groups) == 1:
        groups[step.branches[0]] = step.items
    else:
        for branch, item in zip(step.branches, step.items, strict=True):
            groups[branch].append(item)
    numbers, labels = {branch: at for at, branch in enumerate(groups)}, [item[2][0] for item in step.items]
    shards = {label: at for at, label in enumerate(dict.fromkeys(labels))}
    places = np.array([list(map(shards.__getitem__, labels)), list(step.places)]).T
    parts = {at: (f"the stream ({label})", "stream") for label, at in shards.items()}
    request = BatchRequest((seed, 0), parts, places, places[:0], None, {})
    return Batch([Samples.of(*own) for own in groups.items()], list(map(numbers.__getitem__, step.branches)), request)


@functools.cache
def _warn_of_shared_lanes(lanes: int, world: int) -> None:
    logging.getLogger("shardmr").warning(
        "%d ranks do not divide the stream's %d lanes, so each reads %d times what it uses. The samples are right. "
        "For a new run, pass lanes=%d.",
        world, lanes, world // math.gcd(lanes, world), -(-lanes // world) * world,
    )  # fmt: skip
