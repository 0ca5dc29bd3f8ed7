"""The ops that a stage's tasks run, and the settings that they run with."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

from shardmr.cluster.connect import is_inline
from shardmr.ops.base import Op, OpKind, Parallel, after_last, count_draws, stage_starts
from shardmr.ops.media import counting_tokens
from shardmr.ops.per_sample import Decode, FunctionOp, MapAsync, Shuffle, batch_size_of, is_model
from shardmr.ops.reductions import Fold
from shardmr.processes.chunk_runner import Program, names_of_ops
from shardmr.processes.model_process import Model
from shardmr.processes.pickling import Pickled
from shardmr.run.tasks.failed_samples import HOPELESS_SHARDS
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Source
from shardmr.sources.exchanged import Exchanged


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
    model: Model | None = None
    """If its one op is a model. On a cluster, `relay` with a `CallModel` then stands for `program`."""
    relay: Program | None = None
    title: str = "copy"
    """What Dask's dashboard calls the tasks."""
    is_steady: bool = False
    """Whether chunks must be cut the same way in every run."""
    earlier: tuple[StageConfig, ...] = ()
    """The ops before `program`, where a `map_batches` needs its samples regrouped, or a `map` runs on threads."""

    pack: Any = None
    """A `pack_sequences` that follows this earlier stage."""
    parallel: Parallel | None = None
    """If its calls mostly wait, how many run at once."""
    downloads: bool = False
    awaits: bool = False
    keeps_places: bool = False
    """Whether the next stage's draws are seeded as if the two were one."""
    is_traced: bool = False
    """Whether each result is known to come from one sample, whatever the others are, and in their order."""

    @classmethod
    def of(
        cls,
        ops: Sequence[Op],
        last: Op,
        options: Options,
        parts: int,
        program: type[Program] = Program,
        first_draw: int = 0,
        traces: bool = False,
    ) -> StageConfig:
        """`last` turns a sample into what the task wants of it, and runs in the pool too."""
        if at := after_last(ops, lambda op: op.packs):
            before = cls.of(ops[: at - 2], ops[at - 2], replace(options, ordered=True), parts, first_draw=first_draw)
            after = cls.of(ops[at:], last, options, parts, program, first_draw + count_draws(ops[:at]))
            return replace(
                after, earlier=(*before.earlier, replace(before, pack=ops[at - 1]), *after.earlier),
                early_shuffles=before.early_shuffles + before.shuffles, shuffles=after.early_shuffles + after.shuffles,
                is_traced=False,
            )  # fmt: skip
        ops = [replace(op, timeout=op.timeout or options.timeout) if isinstance(op, MapAsync) else op for op in ops]
        per_sample = (*counting_tokens([op for op in ops if op.kind is not OpKind.STREAM]), last)
        last_batch = max(
            (at for at, op in enumerate(ops) if op.kind is OpKind.BATCH and not op.is_per_sample), default=0
        )
        is_plain = options.pool is None and not ops and not last.runs_user_code
        regrouped, threaded = stage_starts(per_sample), _threaded(per_sample)
        models = [at for at, op in enumerate(per_sample) if is_model(op)]
        cuts = {*regrouped, *chain(*threaded), len(per_sample)}
        bounds = list(pairwise(sorted({*cuts, *models, *(at + 1 for at in models)})))
        traces = (traces or options.failure_cap >= 1) and all(map(is_by_sample, ops))

        def stage(start: int, end: int, kind: type[Program] = Program) -> StageConfig:
            own, draws = per_sample[start:end], first_draw + count_draws(per_sample[:start])
            model = Model.of(own[0], options.timeout) if is_model(own[0]) else None
            uses_places = count_draws(per_sample[end:]) > 0 or end in models
            keeps_places = end < len(per_sample) and end not in regrouped and uses_places
            asked = [each.calls for op in own if (each := getattr(op, "parallel", None)) and each.processes]
            is_idle = is_plain or (
                options.pool is None and bool(threaded) and own == (last,) and not last.runs_user_code
            )
            pool = max(*asked, options.pool or 0) if max(asked, default=0) > 0 else 0 if is_idle else options.pool
            parallel = next((own[-1].parallel for _, stop in threaded if stop == end), None)  # type: ignore[attr-defined]
            parallel, size = own[-1].threads if isinstance(own[-1], MapAsync) else (parallel, batch_size_of(own))
            first_op = start - max(cut for cut in cuts if cut <= start)
            made = kind(own, options.failure_cap < 1, draws, traces or len(bounds) > 1, keeps_places, first_op)
            if model:  # without a cluster it is loaded once, in this process or in one child
                pool = int(bool(options.pool) or (options.pool is None and not is_inline(options.client)))
            return cls(
                program=Pickled(made),
                model=model,
                relay=replace(made, ops=()) if model else None,
                parallel=parallel,
                downloads=own[-1].downloads,
                awaits=own[-1].awaits,
                keeps_places=keeps_places,
                is_traced=traces,
                # Per-sample ops do not care about order, so shuffles move to the end, where samples are plain bytes.
                # Those before a map_batches decide its batches, and move to the start.
                early_shuffles=tuple(op for op in ops[:last_batch] if isinstance(op, Shuffle)),
                shuffles=tuple(op for op in ops[last_batch:] if isinstance(op, Shuffle)),
                op_names=names_of_ops(own),
                batch_size=size,
                pool=pool,
                title=_title(per_sample),
                ordered=options.ordered or len(bounds) > 1,
                timeout=options.timeout,
                is_small=parts < HOPELESS_SHARDS,
            )

        return replace(stage(*bounds[-1], program), earlier=tuple(stage(*each) for each in bounds[:-1]))

    @property
    def models(self) -> list[Model]:
        return [config.model for config in (*self.earlier, self) if config.model]

    def __getstate__(self) -> dict[str, Any]:
        """The tasks that get it call a model and never load it, so its code and weights stay behind."""
        return {**vars(self), "program": None, "model": self.model.without_code()} if self.model else vars(self)

    def seal(self) -> None:
        """Pickle the user's code now, so that what cannot be sent is refused before any work starts."""
        for config in (*self.earlier, self):
            (config.model.make if config.model else config.program).seal()


def is_by_sample(op: Op) -> bool:
    """Whether what an op makes of a sample does not depend on the others."""
    return op.is_per_sample or op.kind not in (OpKind.BATCH, OpKind.STREAM)


def _threaded(ops: Sequence[Op]) -> list[tuple[int, int]]:
    """The bounds of each op that runs on threads. It takes along a `decode`, whose results are large to send."""
    found = []
    for at, op in enumerate(ops):
        parallel = getattr(op, "parallel", None)
        if parallel and not parallel.processes and (op.downloads or op.runs_user_code) and op.kind is not OpKind.BATCH:
            start = after_last(ops[:at], lambda own: own.runs_user_code or not isinstance(own, Decode))
            found.append((at if op.downloads or op.awaits else start, at + 1))
    return found


def _title(ops: Sequence[Op]) -> str:
    """The name of the function or class that does the most of the work."""
    doers = [
        (op, re.findall(r"\w+", str(op)))
        for op in ops
        if isinstance(op, FunctionOp) or op.runs_user_code or op.downloads
    ]
    # A lambda or a fold's first argument says less than the op's own name.
    names = [
        words[0] if isinstance(op, Fold) or op.downloads or words[1:2] == ["lambda"] else words[:2][-1]
        for op, words in doers
    ]
    return "+".join(list(dict.fromkeys(names))[:3]) or re.findall(r"\w+", str(ops[-1]))[0]


def title_of(source: Source, ops: Sequence[Op]) -> str:
    """A short name for a whole pipeline."""
    if not isinstance(source, Exchanged):
        return _title(ops) if ops else "copy"
    names = [title_of(*source.branches[0]), str(source.order).partition("(")[0], _title(ops) if ops else "copy"]
    return "+".join(name for name in names if name != "copy")
