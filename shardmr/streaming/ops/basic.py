"""The streaming ops that need no more than the samples as they come."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from shardmr import spans
from shardmr.engine.processes.pool import weigh
from shardmr.errors import FieldError
from shardmr.ops.base import AUTOTUNE
from shardmr.sources.base import Branch
from shardmr.streaming.autotune import TunedDepth, shown
from shardmr.streaming.blocks import LINGER_SECONDS, Flow, Make, Mark, Pairs, Step, Walk, flattened, regrouped
from shardmr.threads import Pace, bounded_map


@dataclass(frozen=True)
class Take(Step):
    count: int

    def __str__(self) -> str:
        return f"take({self.count})"

    def is_endless(self, is_input_endless: bool) -> bool:
        return False

    def flow(self, upstream: Make, before: Branch, walk: Walk, epoch: int) -> Flow:
        return regrouped(_sliced(upstream(epoch), 0, self.count))


@dataclass(frozen=True)
class Skip(Step):
    count: int

    def __str__(self) -> str:
        return f"skip({self.count})"

    def flow(self, upstream: Make, before: Branch, walk: Walk, epoch: int) -> Flow:
        return regrouped(_sliced(upstream(epoch), self.count, None))


def _sliced(flow: Flow, start: int, stop: int | None) -> Pairs:
    with closing(flattened(flow)) as pairs:
        yield from islice(pairs, start, stop)


@dataclass(frozen=True)
class Batch(Step):
    size: int
    drop_remainder: bool = False
    is_local = True

    def __str__(self) -> str:
        return f"batch({self.size}{', drop_remainder=True' * self.drop_remainder})"

    def flow(self, upstream: Make, before: Branch, walk: Walk, epoch: int) -> Flow:
        return regrouped(self._batches(upstream(epoch), walk))

    def _batches(self, flow: Flow, walk: Walk) -> Pairs:
        from shardmr.ops.collate import collate, deliver, to_numpy

        with closing(flattened(flow)) as pairs:
            for _, rest in groupby(pairs, lambda pair: walk.by_epoch and pair[0].epoch):
                while len(held := list(islice(rest, self.size))) >= (self.size if self.drop_remainder else 1):
                    with spans.timing(self.span_name, held[0][0].where(), len(held)):
                        batch = collate([sample for _, sample in held], ragged=True)
                    yield held[0][0], deliver(batch, to_numpy)


@dataclass(frozen=True)
class Unbatch(Step):
    is_local = True

    def __str__(self) -> str:
        return "unbatch()"

    def flow(self, upstream: Make, before: Branch, walk: Walk, epoch: int) -> Flow:
        with closing(upstream(epoch)) as flow:
            for mark, block in flow:
                yield mark, _unbatched(block, mark)


def _unbatched(block: Iterable[Any], mark: Mark) -> Iterator[Any]:
    from shardmr.ops.collate import uncollate

    for batch in block:
        try:
            samples = uncollate(batch)
        except FieldError as error:
            raise FieldError(f"unbatch() failed in {mark.block}: {error}") from None
        yield from samples


@dataclass(frozen=True)
class Prefetch(Step):
    depth: int
    is_hint = is_local = True

    def __str__(self) -> str:
        return f"prefetch({shown(self.depth)})"

    def flow(self, upstream: Make, before: Branch, walk: Walk, epoch: int) -> Flow:
        pace = TunedDepth(walk.budget) if self.depth == AUTOTUNE else Pace(1, self.depth)
        pairs = flattened(upstream(epoch))
        return regrouped(
            bounded_map(
                lambda pair: pair,
                pairs,
                pace,
                weigh=lambda pair: weigh(pair[1]),
                check=walk.check,
                linger=LINGER_SECONDS,
            )
        )
