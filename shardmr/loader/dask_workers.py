"""Build a loader's batches on the CPU workers of a Dask cluster.

A task takes some of a row's cells, fetches them itself and returns finished samples, so reads stay large and no byte is
fetched twice. The trainer only stacks them.
"""

import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import cloudpickle

from shardmr.engine.cluster.runners import DaskRunner, connect
from shardmr.engine.cluster.session import Session
from shardmr.engine.cluster.task_context import Host
from shardmr.engine.cluster.workers import Needs, threads_of
from shardmr.engine.processes.pickling import Parcel
from shardmr.loader.batch_builder import Built, Recipe, Salt
from shardmr.loader.local_workers import Check, Workers, build_in
from shardmr.loader.range_reader import Fetcher
from shardmr.loader.schedule import Row
from shardmr.loader.shard_set import Shelf
from shardmr.ops.base import Kind
from shardmr.sources.base import Part
from shardmr.threads import Pace, bounded_map

_TILE_SAMPLES = 128
_MOST_IN_FLIGHT = 64
_BEFORE_SHARD_TASKS = 1000


@dataclass(frozen=True)
class _Tile:
    row: Row
    parts: Parcel[dict[int, Part]]
    salt: Salt
    use_cache: bool
    is_last: bool
    """Whether it completes its row."""


class Remote(Workers):
    runs_apart = True

    def __init__(self, recipe: Recipe, client: Any) -> None:
        super().__init__(recipe)
        self._client = client

    def batches(
        self, shelf: Shelf, rows: Iterator[Row], salt: Salt, start: int, check: Check
    ) -> Generator[Built, None, None]:
        program = Parcel(self._recipe.samples)
        with connect(self._client) as runner:
            assert isinstance(runner, DaskRunner)
            runner.prepare(Needs(), check)
            size = min(2 * sum(threads_of(runner.client).values()) + 1, _MOST_IN_FLIGHT)
            session = Session(runner.client, _build_tile, program, program.seal(), "loader")

            def build(tile: _Tile) -> tuple[_Tile, list[list[Any]]]:
                return tile, pickle.loads(session.call("batches", tile, check, priority=_BEFORE_SHARD_TASKS))

            tiles = self._tiles(shelf, rows, salt, start)
            with closing(session), closing(bounded_map(build, tiles, Pace(size, size), check=check)) as results:
                held: list[tuple[_Tile, list[list[Any]]]] = []
                for tile, steps in results:
                    held.append((tile, steps))
                    if tile.is_last:
                        yield from self._stack(held, shelf, salt)
                        held = []

    def _tiles(self, shelf: Shelf, rows: Iterator[Row], salt: Salt, start: int) -> Iterator[_Tile]:
        needs_whole_batches = any(op.kind is Kind.BATCH for ops in self._recipe.branches for op in ops)
        for row in rows:
            steps = row.steps[max(start - row.first_step, 0) :]
            width = max(map(len, steps))
            count = 1 if needs_whole_batches else min(max(width * len(steps) // _TILE_SAMPLES, 1), width)
            for low, high in pairwise(width * edge // count for edge in range(count + 1)):
                cells = [step[low:high] for step in steps]
                parts = Parcel({n: shelf.parts[n] for step in cells for n in step[:, 0].tolist()})
                parts.seal()
                yield _Tile(Row(row.first_step, cells, row.open_shards), parts, salt, shelf.fits_cache(), high == width)

    def _stack(self, held: list[tuple[_Tile, list[list[Any]]]], shelf: Shelf, salt: Salt) -> Iterator[Built]:
        for step in range(len(held[0][1])):
            refs = [ref for tile, _ in held for ref in tile.row.steps[step].tolist()]
            batch = self._recipe.collate([sample for _, steps in held for sample in steps[step]])
            parts = [(shelf.parts[number], place) for number, place in refs]
            yield Built(batch, salt, [(part.label, part.draw_name, place) for part, place in parts])


def _build_tile(program: Parcel[Callable[[], Any]], tile: _Tile, host: Host) -> bytes:
    fetcher = host.keep("fetcher", lambda: Fetcher(tile.use_cache))
    steps = fetcher.fetch(tile.row, tile.parts.open(), tile.salt[1], host.check)
    # Always in a child: the ops seed global generators, which a worker's threads would share.
    pool = host.pool(program)
    return cloudpickle.dumps(
        [build_in(pool, (tile.salt, tickets), host.check) if tickets else [] for tickets in steps], 5
    )
