"""Where a loader's batches are built: in this process, or in children."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any

from shardmr.engine.options import checked_count
from shardmr.engine.pool import Pool, Raised, weigh
from shardmr.engine.processes import cpu_count
from shardmr.engine.shipping import Parcel
from shardmr.errors import ChildError, ShardmrError
from shardmr.ops.sources import ShardPart
from shardmr.threads import bounded_map, read_ahead
from shardmr.training import ranks
from shardmr.training.build import Order, Recipe, generators_kept
from shardmr.training.fetch import Fetcher
from shardmr.training.schedule import Row
from shardmr.training.shelf import Shelf

Check = Callable[[], None]

_MOST_DEFAULT_WORKERS = 16
_BYTES_AHEAD = 512 * 2**20


class Workers:
    """Builds batches in the calling thread. Only the fetching runs ahead."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._build: Callable[[Order], Any] | None = None

    def batches(
        self, shelf: Shelf, rows: Iterator[Row], salt: object, start: int, check: Check
    ) -> Generator[Any, None, None]:
        """The collated batches of the rows, in order, from step `start`."""
        self._build = self._build or self._recipe()
        with closing(_orders(shelf, rows, salt, start, check)) as orders:
            for order in orders:
                with generators_kept() if self._recipe.runs_user_code else nullcontext():
                    batch = self._build(order)
                yield batch

    def close(self) -> None:
        pass


class Children(Workers):
    def __init__(self, recipe: Recipe, size: int) -> None:
        super().__init__(recipe)
        self._size = size
        self._pool: Pool | None = None

    def batches(
        self, shelf: Shelf, rows: Iterator[Row], salt: object, start: int, check: Check
    ) -> Generator[Any, None, None]:
        pool = self._pool = self._pool or Pool(Parcel(self._recipe))

        def build(order: Order) -> Any:
            for _ in range(2):  # the first death may have had nothing to do with this batch
                try:
                    return pool.call(order)
                except Raised as raised:
                    raised.caught.reraise("A loader's worker")
                except ChildError as error:
                    death = error
            shards = ", ".join(sorted({ticket.label for ticket in order[1]})[:3])
            raise ShardmrError(
                f"A loader's worker died twice on one batch, from {shards}. {death} To find the sample and set it "
                "aside, run the same ops with write(folder, max_failures=...)."
            )

        orders = _orders(shelf, rows, salt, start, check)
        ahead = 2 * self._size + 1
        return bounded_map(
            build, orders, threads=self._size, ahead=ahead, max_bytes=_BYTES_AHEAD, weigh=weigh, check=check
        )

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None


def choose_workers(workers: Any, recipe: Recipe) -> Workers:
    if workers is None:
        workers = min(max(cpu_count() // ranks.on_this_host(), 1), _MOST_DEFAULT_WORKERS) if recipe.ops else 0
    size = checked_count("workers", workers, 0)
    return Children(recipe, size) if size else Workers(recipe)


def _orders(shelf: Shelf, rows: Iterator[Row], salt: object, start: int, check: Check) -> Generator[Order, None, None]:
    stored = [part.shard for part in shelf.parts if isinstance(part, ShardPart)]
    # A window is read all over at once, so a cache that cannot hold everything would only fetch shards again and again.
    fits = (
        all(shard.cache for shard in stored)
        and sum((shard.stat.size or 0) / shard.cache.limit for shard in stored if shard.cache) <= 1
    )
    fetcher = Fetcher(shelf.parts, fits, check)
    fetched = (fetcher.fetch(row)[max(start - row.first_step, 0) :] for row in rows)
    with closing(read_ahead(fetched, 1, check)) as ahead:
        for steps in ahead:
            steps.reverse()
            while steps:
                yield salt, steps.pop()
