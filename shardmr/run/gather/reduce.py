"""Reduce a dataset to one value. Chunks and shards are combined in a fixed order, whoever computed them."""

import functools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from shardmr.cluster.runners import TaskCall
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import MissingError
from shardmr.ops.base import Op
from shardmr.ops.chain import Chain, Chunk, Outcome
from shardmr.ops.fingerprint import fingerprint
from shardmr.ops.per_sample import Shuffle, gpus_of
from shardmr.ops.reductions import Fold
from shardmr.processes.chunk_runner import Program
from shardmr.processes.pickling import Pickled, pickle_by_value
from shardmr.processes.spawn import stopping_on_sigterm
from shardmr.run.exchange.coordinator import Exchange, Node
from shardmr.run.tasks.options import Options, planning_with
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.scratch import Scratch
from shardmr.run.tasks.stage_config import StageConfig, title_of
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.run.tasks.work import Work
from shardmr.sources.base import Part, Pipeline, Source
from shardmr.storage.commits import Ledger, short_hash
from shardmr.storage.location import Location

_ROOT = Location("/")


@dataclass(frozen=True)
class _Folding(Program):
    """Gives one value for a whole chunk, so that no sample has to come back from the pool."""

    def __call__(self) -> Callable[[Chunk], Outcome]:
        chain, fold = Chain(self.ops, self.first_draw), self.ops[-1]
        assert isinstance(fold, Fold)

        def run(chunk: Chunk) -> Outcome:
            started = time.perf_counter()
            with fold.folding() as state:
                outcome = chain.run(chunk, stop_at_failure=True)
            outcome.values, outcome.seconds = state if outcome.values else [], time.perf_counter() - started
            return outcome

        return run


@contextmanager
def exchanged(source: Source, options: Options) -> Iterator[tuple[Sequence[Part], Ledger]]:
    """The parts of a source with an exchange, for reading in this process. The spills go when the block ends."""
    scratch = Scratch(options, None)
    try:
        node = Node.of(source, lambda leaf: leaf.finished_parts(), None, _ROOT)
        with Work("exchange", title_of(source, ()), str(source)) as work:
            ready = Exchange(StageRunner(work, options, scratch, is_light=True, gpus=node.gpus)).prepare(node)
        yield ready.parts, ready.ledger
    finally:
        scratch.clear()


def reduce(source: Source, ops: Sequence[Op], fold: Fold, options: Options, is_light: bool = False) -> Any:
    with Work("reduction", str(fold), str(Pipeline(source, tuple(ops)))) as work:
        with planning_with(options), work.as_current():
            node = Node.of(source, lambda leaf: leaf.finished_parts(), None, _ROOT)
        return _reduce(work, node, ops, fold, options, is_light)


def _reduce(work: Work, node: Node, ops: Sequence[Op], fold: Fold, options: Options, is_light: bool) -> Any:
    code = [hashed for _, hashed in (*node.code, *fingerprint([*ops, fold], None))]
    scratch = Scratch(options, node.version and short_hash(node.version, code))
    try:
        with stopping_on_sigterm():
            stages = StageRunner(work, options, scratch, is_light=is_light, gpus=max(node.gpus, gpus_of(ops)))
            stages.start(node.leaves)
            parts = Exchange(stages).prepare(node).parts
            config = StageConfig.of(
                [op for op in ops if not isinstance(op, Shuffle)], fold, options, len(parts), _Folding
            )
            config = replace(config, is_steady=True)
            kept = scratch.folder if scratch.is_lasting else None
            calls = (
                TaskCall(part.name, (Pickled(part), kept and kept / f"{n}.partial")) for n, part in enumerate(parts)
            )
            weights, names = [part.weight for part in parts], [part.name for part in parts]
            results = stages.run(_reduce_part, config, calls, weights, str(fold), lambda result: result[0], names)
            value = _in_a_tree(((number, pickle.loads(result[1])) for number, result in results), fold)
    except BaseException as error:
        work.end(error)  # first, so that no task is left to write there
        if not scratch.is_lasting:
            scratch.clear()
        raise
    scratch.clear()
    return value


def _reduce_part(
    config: StageConfig, argument: tuple[Pickled[Part], Location | None], context: TaskContext
) -> tuple[int, bytes]:
    """How many samples a part has, and a pickled list of its value, or of none."""
    part, kept = argument[0].open(), argument[1]
    if kept:
        try:
            return 0, kept.read()
        except MissingError:
            pass
    fold = context.program(config.program).ops[-1]

    def attempt(in_one_pass: bool) -> tuple[int, bytes]:
        runner = PartRunner(config, part, context)
        with closing(runner.values(in_one_pass)) as values:
            partial = [functools.reduce(fold.combined, values, first) for first in islice(values, 1)]
        return runner.ledger().read, pickle_by_value(partial)

    result = with_retries([part], attempt)
    if kept:
        kept.write(result[1])
    return result


def _in_a_tree(results: Iterator[tuple[int, list[Any]]], fold: Fold) -> Any:
    """Combine neighbours pairwise. The tree depends on the number of parts alone, and few values are held at once."""
    early: dict[int, list[Any]] = {}
    stack: list[list[Any]] = []
    taken = 0

    def join_last_two() -> None:
        both = stack.pop(-2) + stack.pop()
        stack.append([fold.combined(*both)] if len(both) == 2 else both)

    for number, partial in results:
        early[number] = partial
        while taken in early:
            stack.append(early.pop(taken))
            taken += 1
            for _ in range((taken & -taken).bit_length() - 1):
                join_last_two()
    while len(stack) > 1:
        join_last_two()
    return stack[0][0] if stack and stack[0] else fold.start()
