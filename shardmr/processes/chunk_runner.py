"""Cuts a stream of samples into chunks, and runs ops on them in a way that survives a crashing sample."""

import functools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardmr.common.errors import ChildError
from shardmr.common.spans import Where
from shardmr.common.threads import Concurrency, bounded_map
from shardmr.ops.base import Op, OpKind
from shardmr.ops.chain import Chain, Chunk, Outcome, batch_error
from shardmr.ops.failures import Failure
from shardmr.processes.pool import Pool, weigh

_CHUNK_SECONDS = 0.03
_CHUNK_BYTES = 2 * 2**20
_CHUNK_SAMPLES = 1024
_STEADY_SAMPLES = 256


@dataclass(frozen=True)
class Program:
    """Per-sample ops, as they travel. Calling it gives the function that runs them on a chunk."""

    ops: tuple[Op, ...]
    stop_at_failure: bool
    first_draw: int = 0
    traces: bool = False
    keeps_places: bool = False
    first_op: int = 0

    def __call__(self) -> Callable[[Chunk], Outcome]:
        chain = Chain(self.ops, self.first_draw, self.traces, self.keeps_places, self.first_op)
        return functools.partial(self._run, chain)

    def _run(self, chain: Chain, chunk: Chunk) -> Outcome:
        started, cpu_started = time.perf_counter(), time.thread_time()
        outcome = chain.run(chunk, self.stop_at_failure)
        outcome.seconds, outcome.cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_started
        probes = outcome.values[:: len(outcome.values) // 8 + 1]
        outcome.nbytes = weigh(probes, 4) * len(outcome.values) // max(len(probes), 1)
        return outcome


def one_for_each_thread(make: Callable[[], Callable[[Chunk], Outcome]]) -> Callable[[Chunk], Outcome]:
    own = threading.local()

    def run(chunk: Chunk) -> Outcome:
        if not hasattr(own, "run"):
            own.run = make()
        return own.run(chunk)

    return run


def names_of_ops(ops: Sequence[Op]) -> str:
    """What to blame when a process dies, and cannot say in which op."""
    return " or ".join(
        map(str, [op for op in ops if op.runs_user_code] or [op for op in ops if op.kind is not OpKind.STREAM])
    )


class Chunker:
    """Sizes chunks by how long the last ones took: large enough to hide the cost of sending, small enough to share.

    Results do not depend on the cuts, except under `map_batches`, which gets a `fixed` size, and in a
    reduction, whose cuts are steady: they depend on the samples alone.
    """

    def __init__(self, fixed: int | None = None, is_steady: bool = False) -> None:
        self._fixed, self._adapts = fixed, not fixed and not is_steady
        self._size = fixed or (_STEADY_SAMPLES if is_steady else 1)

    def cut(
        self, samples: Iterable[Any], salt: object, where: Where, place_of: Callable[[int], Any] | None = None
    ) -> Iterator[Chunk]:
        """`place_of` gives the place of the sample at a position, if those differ."""

        def made() -> Chunk:
            return Chunk(
                salt, first, held, weight, place_of and [*map(place_of, range(first, first + len(held)))], where
            )

        held: list[Any] = []
        first = weight = 0
        budget = float("inf") if self._fixed else _CHUNK_BYTES
        for sample in samples:
            held.append(sample)
            try:
                weight += sum(map(len, sample.values()))
            except (TypeError, AttributeError):
                weight += weigh(sample)
            if len(held) >= self._size or weight >= budget:
                chunk = made()
                held, first, weight, sample = [], first + len(held), 0, None
                yield chunk
        if held:
            yield made()

    def timed(
        self, run: Callable[[Chunk], Outcome], concurrency: Concurrency | None = None
    ) -> Callable[[Chunk], tuple[Chunk, Outcome]]:
        """`run`, with each call's time going into the next chunk's size and to the `concurrency` of its map."""

        def call(chunk: Chunk) -> tuple[Chunk, Outcome]:
            started = time.perf_counter()
            outcome = run(chunk)
            if concurrency:
                concurrency.worked(started, len(chunk.samples), outcome.seconds, outcome.cpu_seconds)
            if self._adapts:
                seconds = time.perf_counter() - started + 1e-6
                room = min(_CHUNK_SECONDS / seconds, 2 * _CHUNK_BYTES / (outcome.nbytes + 1), 4)
                self._size = max(1, min(int(len(chunk.samples) * room), _CHUNK_SAMPLES))
            return chunk, outcome

        return call

    def map(
        self, run: Callable[[Chunk], Outcome], chunks: Iterable[Chunk], concurrency: Concurrency, **options: Any
    ) -> Generator[tuple[Chunk, Outcome], None, None]:
        """Each chunk with its outcome, from several calls of `run` at once. The options are `bounded_map`'s."""
        return bounded_map(self.timed(run, concurrency), chunks, concurrency, weigh=weigh, **options)


@dataclass(frozen=True)
class CrashIsolatingRunner:
    """Runs chunks in a pool. When a child is lost, it finds the sample to blame, and the rest are not affected."""

    pool: Pool
    op_names: str
    stop_at_failure: bool
    timeout: float | None = None
    check: Callable[[], None] = lambda: None
    has_batches: bool = False

    def __call__(self, chunk: Chunk) -> Outcome:
        result = self._attempt(chunk)
        if isinstance(result, Outcome):
            return result
        outcome, deaths = Outcome(), []
        for single in chunk.singles():
            own = result if len(chunk.samples) == 1 else self._attempt(single)
            if isinstance(own, ChildError):
                deaths.append(Failure.of(single.first, single.samples[0], self.op_names, own))
                own = Outcome(failures=deaths[-1:])
            outcome.absorb(own)
            if self.stop_at_failure and (deaths if self.has_batches else outcome.failures):
                break
        if not self.has_batches:
            return outcome
        # What a batch function makes of single samples is not its result. The rest must run together.
        if deaths and (self.stop_at_failure or len(deaths) == len(chunk.samples)):
            return Outcome(failures=deaths)
        if deaths:
            result = self._attempt(replace(chunk, skipped=frozenset(death.position or 0 for death in deaths)))
        if isinstance(result, ChildError):
            raise batch_error(self.op_names, chunk.samples[0], len(chunk.samples) - len(deaths), result)
        result.failures += deaths
        return result

    def _attempt(self, chunk: Chunk) -> Outcome | ChildError:
        # Only a batch gets more time than one sample may take. A chunk that runs past it is run again sample by sample.
        timeout = self.timeout and self.timeout * (len(chunk.samples) if self.has_batches else 1)
        try:
            return self.pool.call_with_retry(chunk, self.op_names, timeout, self.check)
        except ChildError as error:
            return error.with_traceback(None)
