"""Runs a dataset's ops over one part, in a pool, and counts what becomes of every sample."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import DisorderError, SampleError, ShardmrError
from shardmr.common.settings import limits
from shardmr.common.spans import Where
from shardmr.common.threads import Concurrency
from shardmr.ops.base import Parallel
from shardmr.ops.chain import Chunk, Outcome
from shardmr.ops.failures import Failure
from shardmr.ops.per_sample import CallModel
from shardmr.processes.autotune import concurrency_of
from shardmr.processes.chunk_runner import Chunker, CrashIsolatingRunner, one_for_each_thread
from shardmr.processes.model_process import Model
from shardmr.processes.pool import pool_concurrency
from shardmr.run.tasks.download_reuse import DownloadReuse
from shardmr.run.tasks.failed_samples import ADVICE, HOPELESS_SAMPLES, Quarantine
from shardmr.run.tasks.row_trace import RowTrace
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.sources.base import Part
from shardmr.sources.evidence import Witness
from shardmr.storage.backends.retry import retrying
from shardmr.storage.commits import FAILED_BY, PADDED, Ledger, Tallies
from shardmr.storage.removals import REMOVED
from shardmr.storage.shard_reader import ReadContext

T = TypeVar("T")

_POOL_PAYS_SECONDS = 1.0
_ISOLATED_CALLS = 1024
_LARGE_BYTES = 128 * 2**20  # such a sample is run alone, since each costs three times its size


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


class _Counts(NamedTuple):
    read: int
    added: int
    filtered: int
    seconds: float
    failed: list[tuple[Failure, Any]]
    tallies: Sequence[tuple[str, int]] = ()


@dataclass(eq=False)
class _Input:
    """A sample as it was read."""

    sample: Any
    position: int
    has_failed: bool = False


_Pair = tuple[_Input | None, Any, tuple[Any, ...] | None]
"""A value between two stages, with the sample that it came from, and the place for its draws if that is kept."""


def _failed_sample(failure: Failure, chunk: Chunk) -> Any:
    return failure.made if failure.position is None else chunk.samples[failure.position - chunk.first]


@dataclass
class PartRunner:
    _config: StageConfig
    _part: Part
    _context: TaskContext
    _allowance: float = 0
    _quarantine: Quarantine | None = None
    _block: tuple[object, Where] | None = None
    """For a loop: the salt of the draws, and where in the loop the part is."""
    _only: Collection[int] | None = None
    """The rows to run, if not all."""
    _witness: Witness | None = None
    _reuse: DownloadReuse | None = None

    def __post_init__(self) -> None:
        self._salt, self.where = self._block or ((0, self._part.draw_name), Where(self._part.name, 0, "job"))
        self._read_context = ReadContext(
            check=self._context.check, set_aside=None if self._quarantine is None else self._reject
        )
        self._queued: deque[_Counts] = deque()
        """What any thread has done, and the consumer's has yet to count."""
        self._rejections = 0
        self.trace = RowTrace(self._only) if self._config.is_traced else None
        self._tallies: Counter[str] = Counter()
        self._started, self._children = time.monotonic(), 1
        self._read = self._added = self._filtered = self._failed = 0

    def values(self, in_one_pass: bool) -> Generator[Any, None, None]:
        """What the last op made of each sample."""
        samples: Iterator[Any] = (
            self._part.stream(self._read_context) if in_one_pass else self._part.samples(self._read_context)
        )
        samples = self._witness.watching(samples) if self._witness else samples
        samples, self._consumer = self.trace.entering(samples) if self.trace else samples, threading.get_ident()
        for shuffle in self._config.early_shuffles:
            samples = shuffle.function()(samples, self._part.name)
        try:
            with closing((self._in_stages if self._config.earlier else self._in_one_stage)(samples)) as made:
                values: Iterator[Any] = made
                for shuffle in self._config.shuffles:
                    values = shuffle.function()(values, self._part.name)
                yield from values
            if self._block is None and self._part.shard:
                self._part.shard.check_version()
        except SampleError:
            if in_one_pass:
                self._rule_out_disorder()
            raise

    def ledger(self) -> Ledger:
        """The account so far, with what the part itself dropped or added as it was read."""
        context = self._read_context if self._only is None else ReadContext()
        unclaimed = self._reuse.unclaimed(self._failed) if self._reuse else {}
        return Ledger(
            self._read + context.filtered - context.added, self._added + context.added,
            self._read + self._added - self._filtered - self._failed, self._filtered + context.filtered, self._failed,
            context.skipped, context.unmatched, context.unmatched_other, Tallies(self._tallies) + context.tallies + unclaimed,
        )  # fmt: skip

    def _in_one_stage(self, samples: Iterator[Any]) -> Generator[Any, None, None]:
        with closing(self._outcomes(self._config, samples, self._place if self._only else None)) as outcomes:
            for chunk, outcome in outcomes:
                failed = [(self._traced(own, own.position), _failed_sample(own, chunk)) for own in outcome.failures]
                self._queued.append(
                    _Counts(
                        len(chunk.samples), outcome.added, outcome.filtered, outcome.seconds, failed, outcome.tallies
                    )
                )
                self._count_queued()
                chunk.samples.clear()  # each step on the way here still holds its last chunk
                if self.trace:
                    self.trace.origins.extend(outcome.origins)  # type: ignore[arg-type]
                yield from outcome.values
                outcome.values.clear()
        self._count_queued()

    def _place(self, position: int) -> tuple[Any, ...]:
        return self._salt, self.trace.number(position) if self.trace else position

    def _traced(self, failure: Failure, position: int | None) -> Failure:
        if not self.trace or position is None:
            return failure
        self.trace.fail(position)
        return replace(failure, position=self.trace.number(position))

    def _in_stages(self, samples: Iterator[Any]) -> Generator[Any, None, None]:
        """As in one stage, a sample that fails anywhere gives no value, also if a `flat_map` made several of it."""
        with ExitStack() as stack:
            pairs: Iterator[_Pair] = (
                (_Input(sample, at), sample, self._place(at)) for at, sample in enumerate(samples)
            )
            for at, config in enumerate([*self._config.earlier, self._config]):
                if config.downloads and self._reuse:
                    pairs = self._reuse.to_download(pairs, partial(self._count_withheld, is_first=not at))
                pairs = stack.enter_context(closing(self._stage(config, pairs, is_first=not at)))
                pairs = self._packed(config.pack, self._of_sound_samples(pairs)) if config.pack else pairs
            for value in self._of_sound_samples(self._reuse.with_reused(pairs) if self._reuse else pairs):
                self._count_queued()
                yield value
        self._count_queued()

    def _count_withheld(self, was_removed: bool, is_first: bool) -> None:
        self._context.check()
        self._queued.append(_Counts(int(is_first), 0, was_removed, 0, [], [(REMOVED, 1)] * was_removed))

    def _of_sound_samples(self, pairs: Iterator[_Pair]) -> Iterator[Any]:
        for origin, group in groupby(pairs, itemgetter(0)):
            values: Any = map(itemgetter(1), group)
            values = list(values) if origin else values
            if origin and origin.has_failed:
                self._queued.append(_Counts(0, -len(values), 0, 0, []))
                continue
            if self.trace and origin:
                self.trace.origins.extend([origin.position] * len(values))
            yield from values

    def _packed(self, pack: Any, samples: Iterator[Any]) -> Iterator[_Pair]:
        """The samples that go in count as filtered, and the rows as added."""

        def count(tallies: list[tuple[str, int]]) -> None:
            is_row = tallies[0][0] == PADDED
            self._queued.append(_Counts(0, is_row, not is_row, 0, [], tallies))

        return ((None, row, None) for row in pack.tallied_rows(samples, self._part.drawn_as or self._part.name, count))

    def _stage(self, config: StageConfig, pairs: Iterator[_Pair], is_first: bool) -> Generator[_Pair, None, None]:
        """This may run on the thread that feeds the next stage, so it only queues what there is to count."""
        inputs: dict[int, tuple[_Input | None, tuple[Any, ...] | None]] = {}

        def entering() -> Iterator[Any]:
            for position, (origin, value, place) in enumerate(pairs):
                inputs[position] = origin, place
                yield value

        with closing(self._outcomes(config, entering(), lambda at: inputs[at][1] or (self._salt, at))) as outcomes:
            for chunk, outcome in outcomes:
                own: dict[int | None, _Input | None] = {
                    position: inputs.pop(position)[0]
                    for position in range(chunk.first, chunk.first + len(chunk.samples))
                }
                failed = []
                for failure in outcome.failures:
                    if self._reuse and (origin := own.get(failure.position)):
                        self._reuse.note_failure(origin.position, failure, config.downloads)
                    if self._quarantine is None or self._allowance < 1:
                        self._set_aside(failure, None)  # which raises
                    if not (origin := own.get(failure.position)):
                        failed.append((failure, _failed_sample(failure, chunk)))
                    elif not origin.has_failed:
                        failed.append((self._traced(failure, origin.position), origin.sample))
                        origin.has_failed = True
                added = outcome.added - (len(outcome.failures) - len(failed))
                self._queued.append(
                    _Counts(
                        len(chunk.samples) * is_first, added, outcome.filtered, outcome.seconds, failed, outcome.tallies
                    )
                )
                self._check()
                yield from zip_longest(
                    map(own.get, outcome.origins[: len(outcome.values)]), outcome.values, outcome.places
                )

    def _check(self) -> None:
        """Also counts, since while every sample fails or is filtered, no value comes to the consumer."""
        self._context.check()
        if threading.get_ident() == self._consumer:
            self._count_queued()

    def _reject(self, sample: dict[str, Any], error: ShardmrError) -> None:
        if self.trace and not self.trace.reject():
            return
        self._rejections += 1
        if self._rejections > self._allowance:
            raise type(error)(f"{error}\n{ADVICE}") from error.__cause__
        self._queued.append(_Counts(1, 0, 0, 0, [(Failure.of(self._rejections, sample, "reading", error), sample)]))

    def _count_queued(self) -> None:
        while self._queued:
            read, added, filtered, seconds, failed, tallies = self._queued.popleft()
            for name, count in tallies:
                self._tallies[name] += count
            self._read, self._added, self._filtered = self._read + read, self._added + added, self._filtered + filtered
            self._context.seconds[self._config.title] += seconds / self._children
            for failure, sample in failed:
                self._set_aside(failure, sample)
            self._context.check()
            self._context.report(self._read, self._share_done())

    def _set_aside(self, failure: Failure, sample: Any) -> None:
        failure = replace(failure, url=failure.url or self._part.label)
        self._failed += 1
        if self._quarantine is None:
            raise failure.error()
        if self._quarantine.count >= self._allowance:
            spent = f"That is failure {self._failed:,} in this shard, and more than max_failures allows. "
            raise failure.error(spent * (self._failed > 1) + ADVICE)
        is_watched = self._config.is_small and self._only is None
        if is_watched and HOPELESS_SAMPLES <= self._failed == self._read and self._share_done() < 0.5:
            raise failure.error(f"So did all {self._failed:,} samples before it. Fix the op, and run again.")
        self._tallies[FAILED_BY + failure.caught.cause] += 1
        self._quarantine.add(failure, sample)
        failure.caught.release_frames()

    def _outcomes(
        self, config: StageConfig, samples: Iterator[Any], place_of: Callable[[int], tuple[Any, ...]] | None
    ) -> Generator[tuple[Chunk, Outcome], None, None]:
        context = self._context
        if config.downloads:
            yield from self._downloading(config, samples, place_of)
            return
        chunker = Chunker(config.batch_size or (config.parallel and 1), config.is_steady)
        chunks = chunker.cut(samples, self._salt, self.where, place_of)
        chunks = self._timed(chunks) if config is (*self._config.earlier, self._config)[0] else chunks
        if config.model and context.models:
            yield from self._on_model(config, config.model, chunker, chunks)
            return
        if config.awaits and context.is_isolating:  # one child, which starts a whole chunk's calls at once
            isolated, whole = (
                self._in_children(replace(config, timeout=None, batch_size=None)),
                Chunker(_ISOLATED_CALLS),
            )
            yield from map(whole.timed(isolated), whole.cut(samples, self._salt, self.where, place_of))
            return
        if config.parallel:
            yield from self._on_threads(config, config.parallel, chunker, chunks)
            return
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
        guarded, concurrency = self._in_children(config, size), pool_concurrency(size)
        concurrency.lone_bytes = max(concurrency.max_bytes, _LARGE_BYTES)
        first = list(islice(chunks, 1))
        while first and first[0].nbytes > _LARGE_BYTES:
            yield chunker.timed(guarded)(first.pop())
            first += islice(chunks, 1)
        first += islice(chunks, 1)
        if len(first) < 2:  # a tiny shard is not worth threads
            yield from map(chunker.timed(guarded), first)
            return
        yield from chunker.map(guarded, chain(first, chunks), concurrency, ordered=config.ordered, check=self._check)

    def _in_children(self, config: StageConfig, size: int | None = None) -> Callable[[Chunk], Outcome]:
        pool, check = self._context.pool(config.program, size), self._context.check
        return CrashIsolatingRunner(
            pool, config.op_names, self._allowance < 1, config.timeout, check, bool(config.batch_size)
        )

    def _on_model(
        self, config: StageConfig, model: Model, chunker: Chunker, chunks: Iterator[Chunk]
    ) -> Generator[tuple[Chunk, Outcome], None, None]:
        calls, models = self._context.models, self._config.models

        def run(chunk: Chunk) -> Outcome:
            assert config.relay
            op = CallModel(calls.function_for_one_batch(model), None, model.batch_size, shown=model.label)
            outcome = replace(config.relay, ops=(op,))()(chunk)
            outcome.seconds /= concurrency.threads
            return outcome

        concurrency = calls.concurrency(model)
        chunks = calls.sending(models, chunks) if model is models[0] else chunks
        return chunker.map(run, chunks, concurrency, check=self._check)

    def _on_threads(
        self, config: StageConfig, parallel: Parallel, chunker: Chunker, chunks: Iterator[Chunk]
    ) -> Generator[tuple[Chunk, Outcome], None, None]:
        """Only a child can be stopped for its time, or crash alone. Where that matters, each thread has one."""
        is_guarded = not config.awaits and (config.timeout or self._context.pool_size(0))
        run = self._in_children(config) if is_guarded else one_for_each_thread(self._context.program(config.program))
        concurrency = concurrency_of(config.op_names, parallel, limits.autotune_bytes)
        with closing(chunker.map(run, chunks, concurrency, check=self._check)) as outcomes:
            for chunk, outcome in outcomes:
                outcome.seconds /= concurrency.threads
                yield chunk, outcome

    def _downloading(
        self, config: StageConfig, samples: Iterator[Any], place_of: Callable[[int], tuple[Any, ...]] | None
    ) -> Generator[tuple[Chunk, Outcome], None, None]:
        """Downloads go on, a few chunks ahead, while later stages work."""
        program, chunker = self._context.program(config.program), Chunker()

        def chunks() -> Generator[Chunk, None, None]:
            with closing(program.ops[-1].downloaded(samples)) as downloaded:
                yield from self._timed(chunker.cut(downloaded, self._salt, self.where, place_of), "fetch", "fetch")

        return chunker.map(program(), chunks(), Concurrency(1, 4), check=self._check)

    def _timed(self, chunks: Iterator[Chunk], step: str = "open", later: str = "read") -> Iterator[Chunk]:
        start = time.time()
        for chunk in chunks:
            self._context.spent(step, start, self.where, len(chunk.samples))
            yield chunk
            step, start = later, time.time()

    def _share_done(self) -> float:
        return min(self._read_context.consumed / self._part.weight, 1) if self._part.weight else 0

    def _seconds_left(self) -> float:
        share = self._share_done() or 0.5
        return (time.monotonic() - self._started) * (1 - share) / share

    def _rule_out_disorder(self) -> None:
        """A sample may have failed only for lack of a field that comes later in the shard."""
        part = self._part
        if part.shard and part.is_random_access and not part.shard.is_known_in_order():
            for _ in part.stream(ReadContext(check=self._context.check)):
                self._context.check()
