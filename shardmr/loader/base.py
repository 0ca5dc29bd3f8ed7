"""What a loader and a stream share: their rank, their workers, their one loop at a time, and their reports."""

import functools
import inspect
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from shardmr.common import spans
from shardmr.common.arguments import checked_count
from shardmr.common.errors import UsageError
from shardmr.common.seeds import seed_of
from shardmr.loader import rank_discovery
from shardmr.loader.batch_builder import restoring_generators, seed_globals
from shardmr.loader.dask_workers import DaskWorkers
from shardmr.loader.delivery import Delivery
from shardmr.loader.frameworks import for_accelerate, for_lightning, internals
from shardmr.loader.frameworks.dataloader import Batches, Steps
from shardmr.loader.local_workers import ChildWorkers, InProcessWorkers
from shardmr.loader.probe import check_sought
from shardmr.loader.reporting import number_among, reporting
from shardmr.ops.base import Op
from shardmr.processes.spawn import cpu_count
from shardmr.sources.base import Part
from shardmr.storage.job_files import JobFiles

if TYPE_CHECKING:
    from typing_extensions import Self

_MOST_DEFAULT_WORKERS = 16
MOST_UNUSED = 2
_INHERITED: list[Any] = []


class Clock:
    """Tells the time that training waits for batches from the time that it spends on them."""

    def __init__(self) -> None:
        self.waited = self.elapsed = 0.0
        self.steps = 0
        self.start()

    def start(self) -> None:
        self._asked = self._counted_to = time.perf_counter()

    def reading(self) -> dict[str, float]:
        now = time.perf_counter()
        waiting = 0 if self._counted_to > self._asked else now - self._asked
        return {"steps": self.steps, "waited": self.waited + waiting, "seconds": self.elapsed + now - self._counted_to}

    @contextmanager
    def handing_over(self, size: int, epoch: int = 0) -> Iterator[None]:
        now, where = time.perf_counter(), spans.Where("", epoch, "loader")
        self.waited += now - self._asked
        self.elapsed += now - self._counted_to
        self.steps, self._counted_to = self.steps + 1, now
        with spans.timing("train", where, size):
            if spans.recording():
                spans.record("wait", time.time() - (now - self._asked), time.time(), where, size)
            yield
        self._asked = time.perf_counter()


class Feed:
    prefetch_factor = None
    """As in a `DataLoader` without workers of its own, for Accelerate."""
    _has_epochs: ClassVar[bool]
    _batch_size: int | None
    _builder: Any

    def __init__(
        self,
        seed: int,
        builder: Any,
        delivery: Delivery,
        workers: Any,
        rank: int | None,
        world_size: int | None,
        on_batch: Callable[[Any], Any] | None,
    ) -> None:
        if not hasattr(seed, "__index__"):
            raise UsageError(f"seed={seed!r} must be a whole number, the same on every rank.")
        self._seed, self._delivery, self._on_batch = int(seed), delivery, on_batch
        self._given_rank: tuple[int | None, int | None] = rank, world_size
        rank_discovery.check(rank, world_size)
        self._builder, self._given_workers, self._clock = builder, workers, Clock()
        if workers is not None:
            self._workers  # noqa: B018 - which checks them
        self._was_left = self._is_loaded = False
        """Whether the position is where one of its own loops stopped, and whether no batch has come since one was loaded."""
        self._starts_over = self._is_prepared = False
        """Whether Lightning wants the next loop whole, and whether Accelerate's `prepare` has had it."""
        self._before_loop: Callable[[], object] = int
        self._unused: Callable[[], int] = int
        """How many of the last batches handed over a trainer has yet to train on."""
        self._padding, self._failed, self._has_probed = 0.0, 0, False
        self._process: int | None = None
        """The one whose threads and workers serve it, if any do."""
        self._active: Callable[[], Generator[Any, None, None] | None] = lambda: None

    @property
    def wait_share(self) -> float:
        """The share of the time in its loops that training spent waiting for a batch."""
        return self._clock.waited / self._clock.elapsed if self._clock.elapsed else 0.0

    @property
    def sampler(self) -> Any:
        """For code that calls `sampler.set_epoch`."""
        return Steps(self)

    @property
    def batch_sampler(self) -> Any:
        """With `dataset` and `collate_fn`, what Lightning and Accelerate look for in a `DataLoader`."""
        return Steps(self)

    @property
    def dataset(self) -> Any:
        """Its `len` is the number of samples in an epoch, or in all of a stream's steps."""
        return Batches(self)

    @staticmethod
    def collate_fn(batches: list[Any]) -> Any:
        """Takes the one batch out of a list."""
        return batches[0]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Accelerate's `prepare` only asks for this, through isinstance, and then hands the object back.
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.accelerator":
            for_accelerate.prepare(self)
        return type(self)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, _: object) -> Any:
        raise TypeError(
            f"A {self._word} has batches, and is no dataset. Loop over it in place of a DataLoader, or give it to "
            "shardmr.transformers.Trainer."
        )

    def __reduce__(self) -> Any:
        raise UsageError(f"A {self._word} cannot be sent to another process. Send its dataset and its state_dict().")

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers, which otherwise stay for the next loop. It can still be used."""
        self._interrupt()
        if "_workers" in vars(self):
            self._workers.close()
        self._process = None

    @functools.cached_property
    def _workers(self) -> InProcessWorkers:
        """Chosen late, since the ranks that share this host's cores may be started after it is made."""
        workers = _choose_workers(self._given_workers, self._builder)
        weakref.finalize(self, workers.close)
        return workers

    @property
    def _word(self) -> str:
        return type(self).__name__.lower()

    @property
    def _rank(self) -> tuple[int, int]:
        """It holds from the time that there is a process group, which may be made after the loader, and end before it."""
        found = rank_discovery.resolve(*self._given_rank)
        if rank_discovery.from_process_group():
            self._given_rank = found
        return found

    def _datasets(self) -> Iterator[tuple[Callable[[], Sequence[Part]], Sequence[Op]]]:
        """For each source, what lists its parts, and all the ops that its samples go through."""
        raise NotImplementedError

    def _check_sought(self) -> None:
        if not self._has_probed:
            check_sought([(parts(), ops) for parts, ops in self._datasets() if any(op.sought for op in ops)])
        self._has_probed = True

    def _rewind(self) -> None:
        """Go back to the first batch."""
        raise NotImplementedError

    def _step_back(self, count: int) -> None:
        """Undo the last batches handed over."""
        raise NotImplementedError

    def _in_trainer(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """A batch that a trainer has taken early and then drops comes again."""
        clock, taken = self._clock, for_lightning.batches_trained(self)
        self._before_loop()
        first, self._before_loop = clock.steps, int
        self._unused = lambda: int(min(max(clock.steps - first - taken(), 0), MOST_UNUSED))
        try:
            yield from batches
        except GeneratorExit:
            if count := self._unused():
                self._step_back(count)
            raise
        finally:
            self._unused = int

    def _handing_over(self, size: int, epoch: int, is_last: bool, real: int | None = None) -> ExitStack:
        """Around the `yield` of a batch. If it is padded, so many of all ranks' samples are `real`."""
        self._was_left, self._starts_over, self._is_loaded = True, False, False
        with ExitStack() as stack:
            stack.enter_context(self._clock.handing_over(size, epoch))
            if self._is_prepared or real is not None:
                stack.enter_context(internals.accelerate_step(is_last or real is not None, real or 0))
            return stack.pop_all()

    def _started(self, batches: Generator[Any, None, None]) -> Iterator[Any]:
        """The new loop, after ending any other."""
        self._interrupt()
        self._process = os.getpid()
        batches = self._in_trainer(batches)
        self._active = weakref.ref(batches)  # weak, so that leaving a loop ends its threads and processes
        return batches

    def _check_process(self) -> None:
        if self._process not in (None, os.getpid()):
            raise UsageError(
                f"This {self._word} is at work in the process that this one was forked from. Make a new {self._word} here, and "
                "give it this one's state_dict(), or close() it before forking."
            )

    def _interrupt(self) -> None:
        self._check_process()
        batches = self._active()
        # A new one has yet to read the position.
        if batches and inspect.getgeneratorstate(batches) != inspect.GEN_CREATED:
            batches.close()

    def _in_own_process(self, steps: Generator[Any, None, None]) -> Generator[Any, None, None]:
        try:
            for batch in steps:
                yield batch
                self._check_process()
        finally:
            if self._process == os.getpid():
                steps.close()
            else:  # closing it would end the parent's workers
                _INHERITED.append(steps)

    @contextmanager
    def _timing(self, name: str, jobs: Iterable[JobFiles], position: Callable[[], dict[str, int]]) -> Iterator[Clock]:
        (rank, world), clock = self._rank, self._clock

        def measure() -> dict[str, Any]:
            others = {"rank": rank, "replaced": self._failed, "padding": self._padding / (clock.steps or 1)}
            return {**position(), **clock.reading(), **others}

        number = number_among(name, rank, self)
        with reporting(self._word, name[:2000], number, world, self._workers.client, jobs, measure):
            yield clock

    def _after_on_batch(self, batch: Any, *step: object) -> Any:
        assert self._on_batch
        with restoring_generators():
            seed_globals(seed_of(self._seed, *step, self._rank[0], "on_batch"))
            result = self._on_batch(batch)
        if result is None:
            raise UsageError("on_batch returned None. Return the batch.")
        return result

    def _end_workers_on_error(self, kind: type[BaseException] | None, *_: object) -> None:
        """After a `break` they stay, as they do between epochs."""
        if kind not in (None, GeneratorExit):
            self._workers.close()


def _choose_workers(workers: Any, builder: Any) -> InProcessWorkers:
    if workers is None:
        trainer = for_lightning.calling_trainer()
        cores = rank_discovery.own_cores(cpu_count(), trainer.num_devices if trainer else 1)
        cores = cores if any(builder.branches) or builder.collate else 0
        workers = min(cores, _MOST_DEFAULT_WORKERS)
    is_named = isinstance(workers, str | os.PathLike) and re.search(r":|\.(json|ya?ml)$", os.fspath(workers))
    if is_named or hasattr(workers, "scheduler_info"):
        return DaskWorkers(builder, workers)
    size = checked_count("workers", workers, 0)
    return ChildWorkers(builder, size) if size else InProcessWorkers(builder)
