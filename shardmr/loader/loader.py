"""The public `Loader`: it iterates epochs of batches, and saves and restores its position."""

import functools
import inspect
import os
import re
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from shardmr import spans
from shardmr.arguments import checked_count
from shardmr.engine.processes.spawn import cpu_count
from shardmr.errors import UsageError
from shardmr.formats.kinds import Kind
from shardmr.loader import rank_discovery
from shardmr.loader.batch_builder import BatchBuilder
from shardmr.loader.dask_workers import DaskWorkers
from shardmr.loader.delivery import Delivery
from shardmr.loader.local_workers import ChildWorkers, EpochRest, InProcessWorkers
from shardmr.loader.schedule import FetchGroup, RankSlice
from shardmr.loader.shard_set import ShardSet
from shardmr.loader.state import LoaderState
from shardmr.monitor import rank_speed
from shardmr.sources.base import Pipeline
from shardmr.threads import StopFlag

_MOST_DEFAULT_WORKERS = 16


class Loader:
    """Batches for training, from `Dataset.loader`.

    Iterating gives the rest of the present epoch. Only finishing it moves on to the next.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        workers: Any,
        drop_last: bool,
        rank: int | None,
        world_size: int | None,
        delivery: Delivery,
        named: Mapping[Kind, Any],
    ) -> None:
        if not hasattr(seed, "__index__"):
            raise UsageError(f"seed={seed!r} must be a whole number, the same on every rank.")
        self._rank_slice = RankSlice(
            *rank_discovery.resolve(rank, world_size), checked_count("batch_size", batch_size), drop_last
        )
        self._position = LoaderState(int(seed), bool(shuffle), self._rank_slice.world_size)
        self._source, self._delivery = pipeline.source, delivery
        self._workers = _choose_workers(workers, BatchBuilder.of(pipeline, named))
        self._active: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._waited = self._elapsed = 0.0
        weakref.finalize(self, self._workers.close)

    @property
    def epoch(self) -> int:
        """The epoch that iterating goes on with."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """How many batches of this epoch have been handed over."""
        return self._position.step

    @property
    def sampler(self) -> "Loader":
        """The loader itself, for code that calls `loader.sampler.set_epoch`, as Lightning does."""
        return self

    @property
    def wait_share(self) -> float:
        """The share of the time in this loader's loops that training spent waiting for a batch."""
        return self._waited / self._elapsed if self._elapsed else 0.0

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return self._rank_slice.length(self._shard_set.samples())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._interrupt()
        batches = self._rest_of_epoch()
        self._active = weakref.ref(batches)  # weak, so that leaving a loop ends its threads and processes
        return batches

    def __repr__(self) -> str:
        rank_slice = self._rank_slice
        return (
            f"Loader of {self._source}: rank {rank_slice.rank} of {rank_slice.world_size}, batches of {rank_slice.batch_size}, "
            f"epoch {self.epoch}, step {self.step}, {self.wait_share:.0%} of the time waiting for data"
        )

    def __reduce__(self) -> Any:
        raise UsageError("A loader cannot be sent to another process. Send its dataset and its state_dict().")

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the present one changes nothing, so a resumed loop can call this."""
        if checked_count("epoch", epoch, 0) != self.epoch:
            self._interrupt()
            self._position.epoch, self._position.step = int(epoch), 0

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as a small dict for JSON. It is the same on every rank."""
        return self._position.save(self._shard_set, self._rank_slice)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, on any number of ranks that make the same global batch size."""
        position = self._position.loaded(state, self._shard_set, self._rank_slice)
        self._interrupt()
        self._position = position

    def close(self) -> None:
        """End the workers, which otherwise stay for the next epoch. The loader can still be used."""
        self._interrupt()
        self._workers.close()

    @functools.cached_property
    def _shard_set(self) -> ShardSet:
        return ShardSet(self._source, self._position.shuffle)

    def _interrupt(self) -> None:
        batches = self._active()
        if (
            batches and inspect.getgeneratorstate(batches) != inspect.GEN_CREATED
        ):  # a new one has yet to read the position
            batches.close()

    def _rest_of_epoch(self) -> Generator[Any, None, None]:
        position = self._position
        asked = counted_to = time.perf_counter()
        stop = StopFlag()

        def measure() -> tuple[int, int, int, float]:
            waiting = 0 if counted_to > asked else time.perf_counter() - asked
            return self._rank_slice.rank, position.epoch, position.step, self._waited + waiting

        with ExitStack() as reporting, ExitStack() as on_break:
            on_break.callback(self._workers.close)
            self._workers.start()  # first, so that they load while the shards are indexed
            reporting.enter_context(rank_speed.reporting_speed(self._shard_set.jobs(), measure))
            salt, where = (position.seed, position.epoch), spans.Where("", position.epoch, "loader")
            built = self._workers.batches(
                EpochRest(
                    self._shard_set,
                    self._groups(stop.check),
                    salt,
                    position.step,
                    stop.check,
                    self._delivery.will_import_torch,
                )
            )
            batches = self._delivery.stream(built, self._workers.runs_apart, stop.check)
            on_break.enter_context(closing(batches))
            on_break.callback(stop.set)
            for batch in batches:
                now = time.perf_counter()
                self._waited += now - asked
                self._elapsed += now - counted_to
                position.step, position.world_size, counted_to = position.step + 1, self._rank_slice.world_size, now
                with spans.timing("train", where, self._rank_slice.batch_size):
                    if spans.recording():
                        spans.record(
                            "wait", time.time() - (now - asked), time.time(), where, self._rank_slice.batch_size
                        )
                    yield batch
                asked = time.perf_counter()
            self._shard_set.check_producers()
            on_break.pop_all()
        if not position.step and self._rank_slice.drop_last and (samples := self._shard_set.samples()):
            warnings.warn(
                f"{samples:,} samples fill no batch. Lower batch_size, or pass drop_last=False.", stacklevel=2
            )
        position.epoch, position.step = position.epoch + 1, 0

    def _groups(self, check: Callable[[], None]) -> Iterator[FetchGroup]:
        shard_set, rank_slice, position = self._shard_set, self._rank_slice, self._position
        schedule = shard_set.schedule(
            rank_slice.batch_size * rank_slice.world_size, position.seed, position.shuffle, check
        )
        start = position.step
        groups = rank_slice.groups(schedule, position.epoch * position.shuffle, start, position.world_size)
        return (group for group in groups if group.first_step + len(group.steps) > start)


def _choose_workers(workers: Any, builder: BatchBuilder) -> InProcessWorkers:
    if workers is None:
        cores = max(cpu_count() // rank_discovery.on_this_host(), 1) if any(builder.branches) else 0
        workers = min(cores, _MOST_DEFAULT_WORKERS)
    is_named = isinstance(workers, str | os.PathLike) and re.search(r":|\.(json|ya?ml)$", os.fspath(workers))
    if is_named or hasattr(workers, "scheduler_info"):
        return DaskWorkers(builder, workers)
    size = checked_count("workers", workers, 0)
    return ChildWorkers(builder, size) if size else InProcessWorkers(builder)
