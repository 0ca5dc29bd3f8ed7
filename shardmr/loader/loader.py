"""The public `Loader`: it iterates epochs of batches, and saves and restores its position."""

import copy
import functools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain, pairwise, repeat
from typing import Any

from shardmr.common.arguments import checked_count
from shardmr.common.errors import SampleError, UnknownLengthError, UsageError, printable
from shardmr.common.threads import StopFlag
from shardmr.loader.base import Feed
from shardmr.loader.batch_builder import BatchBuilder, BuiltBatch
from shardmr.loader.changes import names_of
from shardmr.loader.delivery import Delivery
from shardmr.loader.keys import keys_of
from shardmr.loader.local_workers import EpochRest, InProcessWorkers
from shardmr.loader.order.attaching import Attacher
from shardmr.loader.order.options import OrderOptions
from shardmr.loader.order.places import FetchGroup
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.replacement import FailedSample, Replacer
from shardmr.loader.state import LoaderState, Plan, loaded
from shardmr.ops.base import Op
from shardmr.ops.failures import Failure
from shardmr.run.loops.mix import Name
from shardmr.sources.base import Part, Pipeline


class Loader(Feed):
    """Batches for training, from `Dataset.loader`.

    Iterating gives the rest of the present epoch. Only taking its last batch moves on to the next.
    """

    _has_epochs = True

    def __init__(
        self,
        pipeline: Pipeline,
        options: OrderOptions,
        *,
        builder: BatchBuilder,
        delivery: Delivery,
        seed: int,
        workers: Any,
        rank: int | None,
        world_size: int | None,
        on_batch: Callable[[Any], Any] | None,
        max_failures: int | None,
    ) -> None:
        super().__init__(seed, builder, delivery, workers, rank, world_size, on_batch)
        self._pipeline, self._options, self._batch_size = pipeline, options, options.batch_size
        self._max_failures, self._left_out = max_failures, 0
        self._failures: dict[tuple[str, str], FailedSample] = {}
        self._length: tuple[object, int] | None = None
        self._valid, self._is_padded = 0, False
        self._epochs_behind = 0
        """Of Lightning's count."""
        self._ended: LoaderState | None = None
        """The end of the epoch before, if a trainer has moved on from there and taken no batch since."""

    @property
    def epoch(self) -> int:
        """The epoch that iterating goes on with."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """How many batches of this epoch have been handed over."""
        return self._position.step

    @property
    def seen(self) -> dict[Name, int]:
        """The samples that all ranks have handed out, in all epochs, by the name or number of their source.

        A source of a nested mix is "outer/inner". A packed sample counts once all of it is out.
        """
        seen = self._position.seen_now(self._shards, self._size)
        return {name: seen[name] for name in (*names_of(self._shards), *seen)}

    @property
    def valid(self) -> int:
        """How many samples of the last batch handed over count. With `pad_last`, those after them are repeats."""
        return self._valid

    @property
    def failures(self) -> list[FailedSample]:
        """The samples that this rank has replaced, each once, with its `key`, `url` and `error`."""
        return list(self._failures.values())

    def __len__(self) -> int:
        """The number of batches in the whole of the present epoch."""
        options, position = self._options, self._position
        varies = options.max_total or options.pack or self._shards.mix or (options.regroups and options.is_weighted)
        is_changed = position.released or (position.origin and position.origin.epoch == self.epoch)
        key = self._rank, id(position), (varies or is_changed) and (self.epoch,)
        if self._length is None or self._length[0] != key:
            self._length = key, self._plan().length(*self._rank)
        return self._length[1]

    def __iter__(self) -> Iterator[Any]:
        return self._started(self._rest_of_epoch())

    def __repr__(self) -> str:
        (rank, world), size = self._rank, self._options.batch_size or f"{self._options.max_total:g} in all"
        return (
            f"Loader of {self._pipeline.source}: rank {rank} of {world}, batches of {size}, epoch {self.epoch}, "
            f"step {self.step}, {self.wait_share:.0%} of the time waiting for data"
        )

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the present one changes nothing, so a resumed loop can call this."""
        if checked_count("epoch", epoch, 0) != self.epoch:
            self._interrupt()
            if self._ended and self._ended.epoch == epoch and not self.step:
                self._position, self._ended = self._ended, None
            else:
                self._go_to(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as a small dict for JSON. It is the same on every rank."""
        return self._position.save(self._shards, self._size, max(self.step - self._unused(), 0))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved position, on any number of ranks that make the same global batch size.

        With `strict=False` the batch size, the subset, or a mix's weights and sources may differ, shards may have
        been added, and samples removed. Each source then goes on with the samples that it has not handed out yet.
        """
        shards = copy.copy(self._shards)  # the state may change how they are ordered
        position = loaded(state, shards, self._size, self._rank[1], strict)
        self._interrupt()
        self._shards = shards
        self._position, self._was_left, self._starts_over = position, False, False
        self._length, self._seed, self._is_loaded, self._ended = None, position.seed, True, None

    def batch_at(self, step: int, epoch: int | None = None) -> Any:
        """The batch that this rank gets at a step, with its random draws. The position does not move.

        `step` counts batches from 0, as `loader.step` does. The epoch is by default the present one.
        """
        epoch, groups = self._one_step(step, epoch, self._rank[0])
        with closing(self._delivered(epoch, iter(groups), InProcessWorkers(self._builder), lambda: None)) as batches:
            batch = next(batches)[0]
        return self._after_on_batch(batch, epoch, step) if self._on_batch else batch

    def keys_at(self, step: int, epoch: int | None = None) -> list[str]:
        """The keys of a step's samples on all ranks, rank by rank. No op runs, so a replaced sample has its own key."""
        found = [self._one_step(step, epoch, rank, may_lack=rank > 0)[1] for rank in range(self._rank[1])]
        return keys_of(self._shards, self._builder, [group.steps[0] for groups in found for group in groups])

    @functools.cached_property
    def _position(self) -> LoaderState:
        return LoaderState(self._seed, self._rank[1] * self._options.accumulate)

    @functools.cached_property
    def _shards(self) -> ShardSet:
        return ShardSet(self._pipeline, self._options)

    @property
    def _size(self) -> float:
        """The global batch size, or the global `max_total`."""
        total = (self._options.batch_size or self._options.max_total or 0) * self._rank[1] * self._options.accumulate
        return int(rounded) if (rounded := round(float(total), 6)).is_integer() else rounded

    def _datasets(self) -> Iterator[tuple[Callable[[], Sequence[Part]], Sequence[Op]]]:
        source = self._pipeline.source
        for (own, _), ops in zip(
            source.branches if self._shards.mix else [self._pipeline], self._builder.branches, strict=True
        ):
            yield own.parts, (*ops, *self._builder.on_rows)

    def _plan(self) -> Plan:
        return self._position.plan(self._shards, self._size)

    def _one_step(
        self, step: int, epoch: int | None, rank: int, may_lack: bool = False
    ) -> tuple[int, list[FetchGroup]]:
        epoch, world = self.epoch if epoch is None else checked_count("epoch", epoch, 0), self._rank[1]
        origin, times = self._position.origin, self._options.accumulate
        if origin and origin.turn and (epoch, checked_count("step", step, 0)) < (origin.epoch, origin.step * times):
            raise UsageError(
                f"The loader changed course at step {origin.step * times} of epoch {origin.epoch}. For an earlier step, "
                "ask a loader as it was then."
            )
        plan = self._position.plan(self._shards, self._size, epoch)
        group = next(plan.groups(rank, world, checked_count("step", step, 0), world * times, lambda: None), None)
        if not (group or may_lack):
            raise UsageError(f"Epoch {epoch} has no step {step}: it has {plan.length(rank, world):,}, counted from 0.")
        return epoch, [replace(group, steps=group.steps[:1])] if group else []

    def _go_to(self, epoch: int) -> None:
        self._position.go_to(epoch, self._shards if self.step else None, self._size)
        self._was_left, self._starts_over, self._ended = False, False, None

    def _leave_ended_epoch(self) -> None:
        """After an epoch's last batch, go to the next. Trainers that count steps expect no empty loop there."""
        with suppress(UnknownLengthError):
            if self.step and self.step >= len(self):
                self._interrupt()
                ended = copy.copy(self._position)
                self._go_to(self.epoch + 1)
                self._ended = ended

    def _rewind(self) -> None:
        self._interrupt()
        self._go_to(0)

    def _step_back(self, count: int) -> None:
        self._position.step -= count

    def _from_step(self, step: int) -> Iterator[Any]:
        """Step 0 after an epoch's last batch is that of the next epoch."""
        self._interrupt()
        if not step:
            self._leave_ended_epoch()
        self._position.step, self._was_left, self._starts_over = step, False, False
        return iter(self)

    def _samples_in_all(self) -> int:
        self._shards.check_complete()
        return self._plan().samples()

    def _for_evaluation(self) -> "Loader":
        """Another loader, which keeps the stored order, leaves out no sample and keeps the ranks in step."""
        (rank, world), options = self._rank, self._options
        return Loader(
            self._pipeline, replace(options, shuffle=False, drop_last=False, pad_last=options.pad_last or world > 1, accumulate=1),
            builder=self._builder, delivery=self._delivery, seed=self._seed, workers=self._given_workers, rank=rank,
            world_size=world, on_batch=self._on_batch, max_failures=self._max_failures,
        )  # fmt: skip

    def _rest_of_epoch(self) -> Generator[Any, None, None]:
        if self._starts_over:
            self._go_to(self.epoch)
        was_left, start = self._was_left, self.step
        yield from self._in_own_process(self._steps())
        if was_left and self.step == start:  # the last loop took every batch, and did not ask for one more
            self._go_to(self.epoch + 1)
            yield from self._in_own_process(self._steps())
        if not self.step and self._options.drop_last and (samples := self._plan().samples()):
            raise UsageError(f"{samples:,} samples fill no batch. Lower batch_size, or pass drop_last=False.")
        if not self.step and not self._plan().samples():
            raise UsageError(f"{self._pipeline.source} has no samples to load.")
        self._go_to(self.epoch + 1)

    def _steps(self) -> Generator[Any, None, None]:
        position, (rank, world), stop = self._position, self._rank, StopFlag()
        self._clock.start()
        with ExitStack() as stack:
            stack.push(self._end_workers_on_error)
            self._workers.start()  # first, so that they load while the shards are indexed
            self._check_sought()
            if self._options.regroups and world > 1 and not (self._options.drop_last or self._options.pad_last):
                with suppress(UnknownLengthError):
                    len(self)  # which raises now, and not at the epoch's end, if a short batch cannot serve every rank
            name = f"{self._pipeline}.loader({self._options.batch_size}, seed={position.seed})"
            timing = self._timing(name, self._shards.jobs(), lambda: {"epoch": position.epoch, "step": position.step})
            stack.enter_context(timing)
            groups = self._plan().groups(rank, world, position.step, position.ranks, stop.check)
            batches = stack.enter_context(closing(self._delivered(position.epoch, groups, self._workers, stop.check)))
            stack.callback(stop.set)
            # Accelerate must know the last batch for one, so there the next is waited for.
            pairs = pairwise(chain(batches, [None])) if self._is_prepared else zip(batches, repeat(True))
            for (batch, size, real, padding, failures), later in pairs:  # type: ignore[misc]
                self._note(failures)
                self._valid = size if real is None else min(max(real - rank * size, 0), size)
                self._padding += 1 - (1 - padding) * self._valid / (size or 1) if size else 0
                batch = self._after_on_batch(batch, self.epoch, self.step) if self._on_batch else batch
                position.step, position.ranks = position.step + 1, world * self._options.accumulate
                self._is_padded = real is not None
                with self._handing_over(size, position.epoch, not later, real):
                    yield batch
            self._shards.check_producers()

    def _delivered(
        self, epoch: int, groups: Iterator[FetchGroup], workers: InProcessWorkers, check: Callable[[], None]
    ) -> Generator[tuple[Any, int, int | None, float, tuple[Failure, ...]], None, None]:
        """Each batch with its size, how many samples of all ranks' count if not all, its padding, and its failures."""
        salt, attach, pack = (self._position.seed, epoch), Attacher(self._shards, check), self._options.pack
        real: deque[int | None] = deque()
        notes: deque[tuple[int, int | None, float, tuple[Failure, ...]]] = deque()

        def attached(group: FetchGroup) -> FetchGroup:
            real.extend(map(group.real.get, range(group.first_step, group.first_step + len(group.steps))))
            return attach(group)

        def noting(built: Generator[BuiltBatch, None, None]) -> Generator[BuiltBatch, None, None]:
            with closing(built):
                for item in built:
                    padding = 1 - item.spanned / (len(item.places) * pack.length or 1) if pack else item.padding
                    notes.append((len(item.places), real.popleft(), padding, item.replaced))
                    yield item

        replacer = Replacer(self._shards, salt, check) if self._builder.replaces else None
        rest = EpochRest(self._shards, map(attached, groups), salt, check, self._delivery.will_import_torch, replacer)
        with closing(self._delivery.stream(noting(workers.batches(rest)), workers.runs_apart, check)) as batches:
            for batch in batches:
                yield batch, *notes.popleft()

    def _note(self, failures: Sequence[Failure]) -> None:
        for failure in failures:
            self._count(failure.url, failure.key, failure.caught.summary, failure)
        for number, (name, error) in enumerate(self._shards.left_out(beyond=self._left_out).items(), 1):
            self._count(*name, error)
            self._left_out = number

    def _count(self, url: str, key: str, error: str, failure: Failure | None = None) -> None:
        """Without a `failure`, the sample was left out before the epoch began."""
        if (url, key) in self._failures:
            return
        what = (
            str(failure).rstrip(".") if failure else printable(f'Sample "{key}" of {url} failed: {error}').rstrip(".")
        )
        if self._max_failures is not None and len(self._failures) >= self._max_failures:
            advice = (
                f"That is bad sample {len(self._failures) + 1:,} on this rank, and more than max_failures allows. "
                "loader.failures lists the others. Fix the op, or raise max_failures."
            )
            raise failure.error(advice) if failure else SampleError(f"{what}.\n{advice}")
        self._failures[url, key] = FailedSample(key, url, error)
        self._failed = len(self._failures)
        fate = "Another sample takes its place" if failure and not self._options.pack else "It is left out"
        logging.getLogger("shardmr").warning("%s. %s.", what, fate)
