"""Where a loader's batches are built: in this process, or in children."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.processes.pool import Pool, weigh
from shardmr.errors import ChildError, SampleError
from shardmr.loader.batch_builder import BatchBuilder, BatchRequest, BuiltBatch, Salt, restoring_generators
from shardmr.loader.range_reader import RangeReader
from shardmr.loader.schedule import FetchGroup
from shardmr.loader.shard_set import ShardSet
from shardmr.threads import Concurrency, bounded_map, read_ahead


class EpochRest(NamedTuple):
    """The batches of an epoch from step `start` on."""

    shard_set: ShardSet
    groups: Iterator[FetchGroup]
    salt: Salt
    start: int
    check: Callable[[], None]


_BATCHES_AHEAD = 16  # enough to work through a pause in training, such as its start or a checkpoint
_BYTES_AHEAD = 512 * 2**20


class InProcessWorkers:
    """Builds batches in the calling thread. Only the fetching runs ahead."""

    runs_apart = False
    """Whether the user's code runs outside this process, so that any thread may ask for batches."""

    def __init__(self, builder: BatchBuilder) -> None:
        self._builder = builder

    def batches(self, rest: EpochRest) -> Generator[BuiltBatch, None, None]:
        """The collated batches, in order."""
        build = self._builder()
        with closing(_requests(rest)) as requests:
            for request in requests:
                with restoring_generators() if self._builder.runs_user_code else nullcontext():
                    batch = build(request)
                yield BuiltBatch.of(batch, request)

    def close(self) -> None:
        pass


class ChildWorkers(InProcessWorkers):
    runs_apart = True

    def __init__(self, builder: BatchBuilder, size: int) -> None:
        super().__init__(builder)
        self._size = size
        self._pool: Pool | None = None

    def batches(self, rest: EpochRest) -> Generator[BuiltBatch, None, None]:
        pool = self._pool = self._pool or Pool(Pickled(self._builder))
        return bounded_map(
            lambda request: BuiltBatch.of(build_in(pool, request), request),
            _requests(rest),
            Concurrency(self._size, max(2 * self._size + 1, _BATCHES_AHEAD), _BYTES_AHEAD),
            weigh=lambda item: weigh(item.batch) if isinstance(item, BuiltBatch) else 0,
            check=rest.check,
        )

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None


def build_in(pool: Pool, request: BatchRequest, check: Callable[[], None] = lambda: None) -> Any:
    try:
        return pool.call_with_retry(request, "A loader's worker", None, check)
    except ChildError as error:
        death = str(error)
    shards = ", ".join(sorted({ref.label for ref in request[1]})[:3])
    raise SampleError(
        f"A loader's worker died twice on one batch, from {shards}. {death} To find the sample and set it aside, run "
        "the same ops with write(folder, max_failures=...)."
    )


def _requests(rest: EpochRest) -> Generator[BatchRequest, None, None]:
    shard_set, groups, salt, start, check = rest
    reader = RangeReader(shard_set.fits_cache())
    fetched = (
        reader.fetch(group, shard_set.parts, salt[1], check)[max(start - group.first_step, 0) :] for group in groups
    )
    with closing(read_ahead(fetched, 1, check)) as ahead:
        for steps in ahead:
            steps.reverse()
            while steps:
                yield salt, steps.pop()
