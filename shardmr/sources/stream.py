"""Read parts, and run per-sample ops on them, in this thread."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardmr import spans
from shardmr.errors import JobError
from shardmr.ops.chain import Chain, Chunk
from shardmr.ops.per_sample import MapBatches, Op
from shardmr.sources.base import Part, Samples, ShardPart
from shardmr.spans import Where
from shardmr.storage.shard_reader import Tally
from shardmr.threads import Pace, bounded_map


@dataclass(frozen=True)
class Tail:
    """The per-sample ops at the end of a dataset, and the runs of samples that enter them, each with its salt."""

    ops: tuple[Op, ...]
    first_draw: int
    runs: Generator[tuple[object, Where, Iterable[Any]], None, None]


def batch_size_of(ops: Sequence[Op]) -> int | None:
    return max((op.batch_size for op in ops if isinstance(op, MapBatches)), default=None)


def opened_ahead(parts: Sequence[Part]) -> Generator[Samples, None, None]:
    """Each part's samples. While one is read, the next is opened on a thread if that takes a download."""

    def is_slow(part: Part) -> bool:
        return isinstance(part, ShardPart) and not (part.is_nearby or part.shard.is_once or part.shard.producer)

    if len(parts) < 2 or not all(map(is_slow, parts)):
        yield from (part.samples(Tally()) for part in parts)
        return
    stop = threading.Event()

    def check() -> None:
        if stop.is_set():
            raise JobError("The reader has left.")

    def start(part: Part) -> Samples:
        samples = part.samples(Tally(check=check))
        return _resume(list(islice(samples, 1)), samples)

    with closing(bounded_map(start, parts, Pace(1, 1))) as opened:
        try:
            yield from (samples for samples in opened)
        finally:
            stop.set()


def _resume(first: list[Any], rest: Samples) -> Samples:
    yield from first
    yield from rest


def run_chain(chain: Chain, samples: Iterable[Any], salt: object, where: Where) -> Iterator[Any]:
    """What the chain makes of each sample. The first failure is raised."""
    fixed = batch_size_of(chain.ops)
    rest, first, size = iter(samples), 0, fixed or 1
    adapts = not fixed and spans.recording()
    while True:
        started, error = adapts and time.time(), None
        held: list[Any] = []
        try:
            held.extend(islice(rest, size))
        except Exception as caught:  # what came before the damage is still delivered
            error = caught
        outcome = chain.run(Chunk(salt, first, held, where=where), stop_at_failure=True)
        yield from outcome.values
        if outcome.failures or error:
            raise outcome.failures[0].error() if outcome.failures else error  # type: ignore[misc]
        if len(held) < size:
            return
        first += size
        if adapts:
            size = spans.group_size(size, time.time() - started)
