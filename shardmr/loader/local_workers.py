"""Where a loader's batches are built: in this process, or in children."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any

from shardmr.engine.processes.pickling import Parcel
from shardmr.engine.processes.pool import Pool, Raised, weigh
from shardmr.errors import ChildError, SampleError
from shardmr.loader.batch_builder import Built, Order, Recipe, Salt, generators_kept
from shardmr.loader.range_reader import Fetcher
from shardmr.loader.schedule import Row
from shardmr.loader.shard_set import Shelf
from shardmr.threads import Pace, bounded_map, read_ahead

Check = Callable[[], None]

_BATCHES_AHEAD = 16  # enough to work through a pause in training, such as its start or a checkpoint
_BYTES_AHEAD = 512 * 2**20


class Workers:
    """Builds batches in the calling thread. Only the fetching runs ahead."""

    runs_apart = False
    """Whether the user's code runs outside this process, so that any thread may ask for batches."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def batches(
        self, shelf: Shelf, rows: Iterator[Row], salt: Salt, start: int, check: Check
    ) -> Generator[Built, None, None]:
        """The collated batches of the rows, in order, from step `start`."""
        build = self._recipe()
        with closing(_orders(shelf, rows, salt, start, check)) as orders:
            for order in orders:
                with generators_kept() if self._recipe.runs_user_code else nullcontext():
                    batch = build(order)
                yield Built.of(batch, order)

    def close(self) -> None:
        pass


class Children(Workers):
    runs_apart = True

    def __init__(self, recipe: Recipe, size: int) -> None:
        super().__init__(recipe)
        self._size = size
        self._pool: Pool | None = None

    def batches(
        self, shelf: Shelf, rows: Iterator[Row], salt: Salt, start: int, check: Check
    ) -> Generator[Built, None, None]:
        pool = self._pool = self._pool or Pool(Parcel(self._recipe))
        return bounded_map(
            lambda order: Built.of(build_in(pool, order), order),
            _orders(shelf, rows, salt, start, check),
            Pace(self._size, max(2 * self._size + 1, _BATCHES_AHEAD), _BYTES_AHEAD),
            weigh=lambda item: weigh(item.batch) if isinstance(item, Built) else 0,
            check=check,
        )

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None


def build_in(pool: Pool, order: Order, check: Check = lambda: None) -> Any:
    for _ in range(2):  # the first death may have had nothing to do with this batch
        try:
            return pool.call(order, check=check)
        except Raised as raised:
            raised.caught.reraise("A loader's worker")
        except ChildError as error:
            death = str(error)
    shards = ", ".join(sorted({ticket.label for ticket in order[1]})[:3])
    raise SampleError(
        f"A loader's worker died twice on one batch, from {shards}. {death} To find the sample and set it aside, run "
        "the same ops with write(folder, max_failures=...)."
    )


def _orders(shelf: Shelf, rows: Iterator[Row], salt: Salt, start: int, check: Check) -> Generator[Order, None, None]:
    fetcher = Fetcher(shelf.fits_cache())
    fetched = (fetcher.fetch(row, shelf.parts, salt[1], check)[max(start - row.first_step, 0) :] for row in rows)
    with closing(read_ahead(fetched, 1, check)) as ahead:
        for steps in ahead:
            steps.reverse()
            while steps:
                yield salt, steps.pop()
