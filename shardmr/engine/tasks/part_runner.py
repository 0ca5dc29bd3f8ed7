"""Runs a dataset's ops over one part, in a pool, and counts what becomes of every sample."""

import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

from shardmr.engine.cluster.connect import is_inline
from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.processes.chunk_runner import Chunker, CrashIsolatingRunner, Program, name_of
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.processes.pool import pool_concurrency
from shardmr.engine.tasks.failed_samples import ADVICE, HOPELESS_SAMPLES, HOPELESS_SHARDS, Quarantine
from shardmr.engine.tasks.options import Options
from shardmr.errors import DisorderError, SampleError, ShardmrError
from shardmr.ops.base import Op, OpKind
from shardmr.ops.chain import Chunk, Outcome
from shardmr.ops.failures import Failure
from shardmr.ops.per_sample import FunctionOp, Shuffle, batch_size_of, gpus_of
from shardmr.ops.reductions import Fold
from shardmr.sources.base import Part
from shardmr.spans import Where
from shardmr.storage.backends.retry import retrying
from shardmr.storage.commits import Ledger
from shardmr.storage.shard_reader import ReadContext

T = TypeVar("T")

_POOL_PAYS_SECONDS = 1.0


@dataclass(frozen=True)
class StageConfig:
    """What all the tasks of one stage share."""

    program: Pickled[Program]
    early_shuffles: tuple[Shuffle, ...]
    shuffles: tuple[Shuffle, ...]
    op_names: str
    batch_size: int | None
    pool: int | None
    ordered: bool
    timeout: float | None
    is_small: bool
    """Whether there are too few shards for the driver to see in time that every sample fails."""
    gpus: int = 0
    title: str = "copy"
    """What Dask's dashboard calls the tasks."""
    is_steady: bool = False
    """Whether chunks must be cut the same way in every run."""

    @classmethod
    def of(
        cls,
        ops: Sequence[Op],
        last: Op,
        options: Options,
        parts: int,
        program: type[Program] = Program,
        first_draw: int = 0,
    ) -> "StageConfig":
        """`last` turns a sample into what the task wants of it, and runs in the pool too."""
        per_sample = (*(op for op in ops if op.kind is not OpKind.STREAM), last)
        last_batch = max((at for at, op in enumerate(ops) if op.kind is OpKind.BATCH), default=0)
        is_plain = options.pool is None and not ops and not last.runs_user_code
        needs_child = gpus_of(ops) and options.pool != 0 and not is_inline(options.client)
        return cls(
            program=Pickled(program(per_sample, options.failure_cap < 1, first_draw)),
            # Per-sample ops do not care about order, so shuffles move to the end, where samples are plain bytes.
            # Those before a map_batches decide its batches, and move to the start.
            early_shuffles=tuple(op for op in ops[:last_batch] if isinstance(op, Shuffle)),
            shuffles=tuple(op for op in ops[last_batch:] if isinstance(op, Shuffle)),
            op_names=name_of(per_sample),
            batch_size=batch_size_of(ops),
            pool=1 if needs_child else 0 if is_plain else options.pool,
            gpus=gpus_of(ops),
            title=_title(per_sample),
            ordered=options.ordered,
            timeout=options.timeout,
            is_small=parts < HOPELESS_SHARDS,
        )


def _title(ops: Sequence[Op]) -> str:
    """The name of the function or class that does the most of the work."""
    doers = [(op, re.findall(r"\w+", str(op))) for op in ops if isinstance(op, FunctionOp) or op.runs_user_code]
    # A lambda or a fold's first argument says less than the op's own name.
    names = [words[0] if isinstance(op, Fold) or words[1:2] == ["lambda"] else words[:2][-1] for op, words in doers]
    return "+".join(list(dict.fromkeys(names))[:3]) or re.findall(r"\w+", str(ops[-1]))[0]


def with_retries(parts: Sequence[Part], attempt: Callable[[bool], T]) -> T:
    """Call `attempt(in_one_pass)`, and again in two passes if a shard's members turn out to be out of order."""

    def both() -> T:
        try:
            return attempt(True)
        except DisorderError:
            if any(part.shard and part.shard.is_once for part in parts):
                raise
        return attempt(False)

    # A read resumes by itself, but an upload that fails must start over, which a one-pass input rules out.
    return retrying(both) if all(part.is_repeatable for part in parts) else both()


@dataclass
class PartRunner:
    _config: StageConfig
    _part: Part
    _context: TaskContext
    _allowance: float = 0
    _quarantine: Quarantine | None = None
    _block: tuple[object, Where] | None = None
    """For a loop: the salt of the draws, and where in the loop the part is."""

    def __post_init__(self) -> None:
        self._salt, self.where = self._block or ((0, self._part.draw_name), Where(self._part.name, 0, "job"))
        self._read_context = ReadContext(
            check=self._context.check, set_aside=self._reject if self._quarantine else None
        )
        self._rejected: deque[tuple[Failure, Any]] = deque()
        """Failures that another thread has met, which this one has yet to count."""
        self._rejections = 0
        self._started, self._children = time.monotonic(), 1
        self._read = self._added = self._filtered = self._failed = 0

    def values(self, in_one_pass: bool) -> Generator[Any, None, None]:
        """What the last op made of each sample."""
        samples = self._part.stream(self._read_context) if in_one_pass else self._part.samples(self._read_context)
        try:
            with closing(self._outcomes(samples)) as outcomes:
                values = self._account(outcomes)
                for shuffle in self._config.shuffles:
                    values = shuffle.function()(values, self._part.name)
                yield from values
        except SampleError:
            if in_one_pass:
                self._rule_out_disorder()
            raise

    def ledger(self) -> Ledger:
        """The account so far, with what the part itself dropped or added as it was read."""
        context = self._read_context
        return Ledger(
            self._read + context.filtered - context.added, self._added + context.added,
            self._read + self._added - self._filtered - self._failed, self._filtered + context.filtered, self._failed,
            context.skipped, context.unmatched, context.unmatched_other,
        )  # fmt: skip

    def _account(self, outcomes: Generator[tuple[Chunk, Outcome], None, None]) -> Generator[Any, None, None]:
        for chunk, outcome in outcomes:
            self._count_rejected()
            self._read += len(chunk.samples)
            self._context.seconds[self._config.title] += outcome.seconds / self._children
            self._added += outcome.added
            self._filtered += outcome.filtered
            for failure in outcome.failures:
                self._set_aside(failure, chunk.samples[failure.position - chunk.first])
            self._context.check()
            self._context.report(self._read, self._share_done())
            yield from outcome.values
        self._count_rejected()

    def _reject(self, sample: dict[str, Any], error: ShardmrError) -> None:
        self._rejections += 1
        if self._rejections > self._allowance:
            raise type(error)(f"{error}\n{ADVICE}")
        self._rejected.append((Failure.of(self._rejections, sample, "reading", error), sample))

    def _count_rejected(self) -> None:
        while self._rejected:
            self._read += 1
            self._set_aside(*self._rejected.popleft())

    def _set_aside(self, failure: Failure, sample: Any) -> None:
        failure = replace(failure, url=failure.url or self._part.label)
        self._failed += 1
        if self._quarantine is None:
            raise failure.error()
        if self._quarantine.count >= self._allowance:
            spent = f"That is failure {self._failed:,} in this shard, and more than max_failures allows. "
            raise failure.error(spent * (self._failed > 1) + ADVICE)
        if self._config.is_small and HOPELESS_SAMPLES <= self._failed == self._read and self._share_done() < 0.5:
            raise failure.error(f"So did all {self._failed:,} samples before it. Fix the op, and run again.")
        self._quarantine.add(failure, sample)

    def _outcomes(self, samples: Generator[Any, None, None]) -> Generator[tuple[Chunk, Outcome], None, None]:
        config, context = self._config, self._context
        chunker = Chunker(config.batch_size or (1 if config.timeout else None), config.is_steady)
        for shuffle in config.early_shuffles:
            samples = shuffle.function()(samples, self._part.name)
        chunks = self._timed(chunker.cut(samples, self._salt, self.where))
        size = max(context.pool_size(config.pool), config.timeout is not None)
        if size == 0:
            run = chunker.timed(context.program(config.program)())
            for chunk in chunks:
                yield run(chunk)
                # Near a job's end cores fall idle, and a shard with much left takes them.
                if (size := context.pool_size(config.pool)) > 1 and self._seconds_left() > _POOL_PAYS_SECONDS:
                    break
            else:
                return
        self._children = size
        pool = context.pool(config.program, config.gpus)
        guarded = CrashIsolatingRunner(pool, config.op_names, self._allowance < 1, config.timeout, context.check)
        first = list(islice(chunks, 2))
        if len(first) < 2:  # a tiny shard is not worth threads
            yield from map(chunker.timed(guarded), first)
            return
        yield from chunker.map(
            guarded, chain(first, chunks), pool_concurrency(size), ordered=config.ordered, check=context.check
        )

    def _timed(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        step, start = "open", time.time()
        for chunk in chunks:
            self._context.spent(step, start, self.where, len(chunk.samples))
            yield chunk
            step, start = "read", time.time()

    def _share_done(self) -> float:
        return min(self._read_context.consumed / self._part.weight, 1) if self._part.weight else 0

    def _seconds_left(self) -> float:
        share = self._share_done() or 0.5
        return (time.monotonic() - self._started) * (1 - share) / share

    def _rule_out_disorder(self) -> None:
        """A sample may have failed only for lack of a field that comes later in the shard."""
        part = self._part
        if part.shard and part.is_random_access and not part.shard.record():
            for _ in part.stream(ReadContext(check=self._context.check)):
                self._context.check()
