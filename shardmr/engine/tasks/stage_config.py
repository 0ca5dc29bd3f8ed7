"""The ops that a stage's tasks run, and the settings that they run with."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from shardmr.engine.cluster.connect import is_inline
from shardmr.engine.processes.chunk_runner import Program, names_of_ops
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.tasks.failed_samples import HOPELESS_SHARDS
from shardmr.engine.tasks.options import Options
from shardmr.ops.base import Op, OpKind, after_last, count_draws, stage_starts
from shardmr.ops.media import counting_tokens
from shardmr.ops.per_sample import FunctionOp, Shuffle, batch_size_of, gpus_of
from shardmr.ops.reductions import Fold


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
    earlier: tuple[StageConfig, ...] = ()
    """The ops before `program`, where a `map_batches` needs its samples regrouped."""

    pack: Any = None
    """A `pack_sequences` that follows this earlier stage."""

    @classmethod
    def of(
        cls,
        ops: Sequence[Op],
        last: Op,
        options: Options,
        parts: int,
        program: type[Program] = Program,
        first_draw: int = 0,
    ) -> StageConfig:
        """`last` turns a sample into what the task wants of it, and runs in the pool too."""
        if at := after_last(ops, lambda op: op.packs):
            before = cls.of(ops[: at - 2], ops[at - 2], replace(options, ordered=True), parts, first_draw=first_draw)
            after = cls.of(ops[at:], last, options, parts, program, first_draw + count_draws(ops[:at]))
            return replace(
                after, earlier=(*before.earlier, replace(before, pack=ops[at - 1]), *after.earlier), gpus=gpus_of(ops),
                early_shuffles=before.early_shuffles + before.shuffles, shuffles=after.early_shuffles + after.shuffles,
            )  # fmt: skip
        per_sample = (*counting_tokens([op for op in ops if op.kind is not OpKind.STREAM]), last)
        last_batch = max(
            (at for at, op in enumerate(ops) if op.kind is OpKind.BATCH and not op.is_per_sample), default=0
        )
        is_plain = options.pool is None and not ops and not last.runs_user_code
        bounds = list(pairwise([*stage_starts(per_sample), len(per_sample)]))

        def stage(start: int, end: int, kind: type[Program] = Program) -> StageConfig:
            own, draws = per_sample[start:end], first_draw + count_draws(per_sample[:start])
            needs_child = gpus_of(own) and options.pool != 0 and not is_inline(options.client)
            return cls(
                program=Pickled(kind(own, options.failure_cap < 1, draws, len(bounds) > 1)),
                # Per-sample ops do not care about order, so shuffles move to the end, where samples are plain bytes.
                # Those before a map_batches decide its batches, and move to the start.
                early_shuffles=tuple(op for op in ops[:last_batch] if isinstance(op, Shuffle)),
                shuffles=tuple(op for op in ops[last_batch:] if isinstance(op, Shuffle)),
                op_names=names_of_ops(own),
                batch_size=batch_size_of(own),
                pool=1 if needs_child else 0 if is_plain else options.pool,
                gpus=gpus_of(ops),
                title=_title(per_sample),
                ordered=options.ordered or len(bounds) > 1,
                timeout=options.timeout,
                is_small=parts < HOPELESS_SHARDS,
            )

        return replace(stage(*bounds[-1], program), earlier=tuple(stage(*each) for each in bounds[:-1]))

    def seal(self) -> None:
        """Pickle the user's code now, so that what cannot be sent is refused before any work starts."""
        for config in (*self.earlier, self):
            config.program.seal()


def _title(ops: Sequence[Op]) -> str:
    """The name of the function or class that does the most of the work."""
    doers = [(op, re.findall(r"\w+", str(op))) for op in ops if isinstance(op, FunctionOp) or op.runs_user_code]
    # A lambda or a fold's first argument says less than the op's own name.
    names = [words[0] if isinstance(op, Fold) or words[1:2] == ["lambda"] else words[:2][-1] for op, words in doers]
    return "+".join(list(dict.fromkeys(names))[:3]) or re.findall(r"\w+", str(ops[-1]))[0]
