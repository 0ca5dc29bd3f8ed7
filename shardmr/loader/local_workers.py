"""Where a loader's batches are built: in this process, or in children."""

import functools
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple

from shardmr.common.errors import ChildError, SampleError
from shardmr.common.threads import Concurrency, bounded_map, read_ahead
from shardmr.loader.batch_builder import BatchBuilder, BuiltBatch, restoring_generators
from shardmr.loader.order.places import FetchGroup
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.range_reader import BatchRequest, RangeReader, Salt
from shardmr.loader.replacement import Replacer
from shardmr.processes.pickling import Pickled
from shardmr.processes.pool import Pool, weigh
from shardmr.processes.shared_memory import Segments


class EpochRest(NamedTuple):
    """The batches of an epoch from some step on."""

    shard_set: ShardSet
    groups: Iterator[FetchGroup]
    salt: Salt
    check: Callable[[], None]
    will_import_torch: bool
    replacer: Replacer | None


class ReadAhead(Concurrency):
    """Handing over the first batch may have to import torch, which takes as long as hundreds of small batches do."""

    def __init__(self, workers: int, will_import_torch: bool) -> None:
        super().__init__(workers, max(2 * workers + 1, _BATCHES_AHEAD), _BYTES_AHEAD)
        self._usual, self._will_pause = self.ahead, will_import_torch

    def observe(self, waited: float, was_full: bool, weight: int) -> None:
        during_pause = min(_BYTES_AHEAD // 4 // (weight + 1), 256) if self._will_pause and weight else 0
        self.ahead, self._will_pause = max(self._usual, during_pause), False


_BATCHES_AHEAD = 16  # enough to work through a pause in training, such as its start or a checkpoint
_BYTES_AHEAD = 512 * 2**20

_BATCHES_IN_USE = 8  # that training may hold in shared memory. More are copied


class InProcessWorkers:
    """Builds batches in the calling thread. Only the fetching runs ahead."""

    runs_apart = False
    """Whether the user's code runs outside this process, so that any thread may ask for batches."""
    client: Any = None

    def __init__(self, builder: BatchBuilder) -> None:
        self._builder = builder

    def start(self) -> None:
        """Get ready for `batches`, without waiting."""

    def batches(self, rest: EpochRest) -> Generator[BuiltBatch, None, None]:
        """The collated batches, in order."""
        build = self._builder()
        with closing(_requests(rest)) as requests:
            for request in requests:
                with restoring_generators() if self._builder.runs_user_code else nullcontext():
                    built = (
                        rest.replacer.build(request, build) if rest.replacer else BuiltBatch.of(build(request), request)
                    )
                yield built

    @contextmanager
    def calling(self, check: Callable[[], None]) -> Iterator[tuple[Callable[[Any], Any], int]]:
        """A function that has a worker do one task, and how many calls of it can run at once. 0 stands for this thread."""
        run, seeds = self._builder(), self._builder.runs_user_code

        def call(task: Any) -> Any:
            with restoring_generators() if seeds else nullcontext():
                return run(task)

        yield call, 0

    def close(self) -> None:
        pass


class ChildWorkers(InProcessWorkers):
    runs_apart = True

    def __init__(self, builder: BatchBuilder, size: int) -> None:
        super().__init__(builder)
        self._size, self._room = size, threading.Semaphore(size)  # a loop that was left may still have calls running
        self._pool: Pool | None = None

    def start(self) -> Pool:  # type: ignore[override]
        if self._pool is None:
            segments = Segments(2 * self._size + _BATCHES_AHEAD + _BATCHES_IN_USE)
            self._pool = Pool(Pickled(self._builder), segments=segments)
            self._pool.launch(self._size, type(self._builder).__module__)
        return self._pool

    def batches(self, rest: EpochRest) -> Generator[BuiltBatch, None, None]:
        pool = self.start()

        def build(request: BatchRequest) -> BuiltBatch:
            with self._room:
                if rest.replacer:
                    return rest.replacer.build(request, functools.partial(call_in, pool))
                return BuiltBatch.of(build_in(pool, request), request)

        return bounded_map(
            build,
            _requests(rest),
            ReadAhead(self._size, rest.will_import_torch),
            weigh=lambda item: weigh(item.batch) if isinstance(item, BuiltBatch) else 0,
            check=rest.check,
        )

    @contextmanager
    def calling(self, check: Callable[[], None]) -> Iterator[tuple[Callable[[Any], Any], int]]:
        pool = self.start()

        def call(task: Any) -> Any:
            with self._room:
                return call_in(pool, task)

        yield call, self._size

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None


def call_in(pool: Pool, request: BatchRequest, check: Callable[[], None] = lambda: None) -> Any:
    return pool.call_with_retry(request, "A loader's worker", None, check)


def build_in(pool: Pool, request: BatchRequest, check: Callable[[], None] = lambda: None) -> Any:
    try:
        return call_in(pool, request, check)
    except ChildError as error:
        death = str(error)
    shards = ", ".join(sorted({part[0] for part in request.parts.values()})[:3])
    raise SampleError(
        f"A loader's worker died twice on one batch, from {shards}. {death} To find the sample and train on another, "
        'pass on_error="replace". To set it aside, run the same ops with write(folder, max_failures=...).'
    )


def _requests(rest: EpochRest) -> Generator[BatchRequest, None, None]:
    shard_set, groups, salt, check, *_ = rest
    reader = RangeReader()
    fetched = (reader.fetch(group, shard_set.parts, salt, check) for group in groups)
    with closing(reader), closing(read_ahead(fetched, 1, check)) as ahead:
        for steps in ahead:
            steps.reverse()
            while steps:
                yield steps.pop()
