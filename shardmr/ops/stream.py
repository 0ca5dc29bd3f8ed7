"""Iterate a dataset in this process."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardmr.errors import JobError
from shardmr.ops.chain import Chain, Chunk
from shardmr.ops.ops import Kind, MapBatches, Op
from shardmr.ops.sources import Part, ShardPart
from shardmr.storage.stored import Tally
from shardmr.threads import bounded_map


@dataclass(frozen=True)
class Tail:
    """The per-sample ops at the end of a dataset, and the runs of samples that enter them, each with its salt."""

    ops: tuple[Op, ...]
    first_draw: int
    runs: Generator[tuple[object, Iterable[Any]], None, None]


def batch_size_of(ops: Sequence[Op]) -> int | None:
    return max((op.batch_size for op in ops if isinstance(op, MapBatches)), default=None)


def iterate(parts: Sequence[Part], ops: Sequence[Op], epoch: object = 0) -> Generator[Any, None, None]:
    tail = split_tail(parts, ops, epoch)
    with closing(tail.runs):
        chain = Chain(tail.ops, tail.first_draw) if tail.ops else None
        for salt, samples in tail.runs:
            yield from _apply(chain, iter(samples), salt, batch_size_of(tail.ops) or 1) if chain else samples


def split_tail(parts: Sequence[Part], ops: Sequence[Op], epoch: object) -> Tail:
    cut = max((at + 1 for at, op in enumerate(ops) if op.kind is Kind.STREAM), default=0)
    runs = _through(ops[cut - 1], iterate(parts, ops[: cut - 1], epoch), epoch) if cut else _read(parts, epoch)
    return Tail(tuple(ops[cut:]), sum(op.kind is Kind.SEEDED for op in ops[:cut]), runs)


def _through(op: Op, samples: Generator[Any, None, None], epoch: object) -> Generator[tuple[object, Any], None, None]:
    with closing(samples), closing(op.function()(samples, epoch)) as results:
        yield epoch, results


def _read(parts: Sequence[Part], epoch: object) -> Generator[tuple[object, Any], None, None]:
    for part, samples in zip(parts, _opened_ahead(parts), strict=False):
        with closing(samples):
            yield (epoch, part.draw_name), samples


def _opened_ahead(parts: Sequence[Part]) -> Iterator[Generator[Any, None, None]]:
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

    def start(part: Part) -> Generator[Any, None, None]:
        samples = part.samples(Tally(check=check))
        return _resume(list(islice(samples, 1)), samples)

    try:
        yield from bounded_map(start, parts, threads=1, ahead=1)
    finally:
        stop.set()


def _resume(first: list[Any], rest: Generator[Any, None, None]) -> Generator[Any, None, None]:
    yield from first
    yield from rest


def _apply(chain: Chain, samples: Iterator[Any], salt: object, size: int) -> Iterator[Any]:
    first = 0
    while held := list(islice(samples, size)):
        outcome = chain.run(Chunk(salt, first, held), stop_at_failure=True)
        yield from outcome.values
        if outcome.failures:
            raise outcome.failures[0].error()
        first += len(held)
