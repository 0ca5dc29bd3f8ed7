"""What a chain of ops amounts to, and the form that each terminal needs it in. No sample is read here."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from shardmr.errors import ShardmrError, UsageError
from shardmr.formats.compression import shard_suffix
from shardmr.ops.base import Op, OpKind
from shardmr.ops.fingerprint import digest
from shardmr.ops.per_sample import Shuffle, gpus_of
from shardmr.sources.base import Part, Pipeline, RandomAccessPart, Samples, Source, numbered_name
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.memory import Generated
from shardmr.sources.shards import Shards
from shardmr.sources.subsets import Chosen
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext
from shardmr.streaming.autotune import shown
from shardmr.streaming.blocks import StreamOp
from shardmr.streaming.iterate import iterate
from shardmr.streaming.ops.basic import Batch, Skip, Take, Unbatch
from shardmr.streaming.ops.interleave import Interleave
from shardmr.streaming.ops.memory_cache import Cache, Repeat
from shardmr.streaming.ops.mix import Mixed
from shardmr.streaming.ops.windows import Window
from shardmr.threads import map_io

_LOGGED_EPOCHS = 100


def is_endless(pipeline: Pipeline) -> bool:
    source, endless = pipeline.source, False
    if isinstance(source, Mixed):
        endless = (any if source.until_all else all)(map(is_endless, source.branches))
    for op in pipeline.ops:
        endless = op.is_endless(endless) if isinstance(op, StreamOp) else endless
    return endless


def check_ends(pipeline: Pipeline, terminal: str) -> None:
    if is_endless(pipeline):
        raise UsageError(f"An endless repeat() never ends, so {terminal} cannot follow it. Use repeat(n), or take(n).")


def repeated(pipeline: Pipeline, times: int | None) -> Pipeline:
    """The ops before a repeat run once. A bare read runs again, if it can."""
    source, ops = pipeline
    work = [op for op in ops if isinstance(op, Cache) or not (isinstance(op, StreamOp) and op.is_hint)]
    is_once = isinstance(source, Shards) and any(location.is_stream for location, _ in source.catalog.items)
    is_cheap = isinstance(work[-1], Cache) if work else not (is_once or isinstance(source, Mixed | Exchanged))
    return Pipeline(source, (*ops, Repeat(times, not (is_cheap or times == 1 or is_endless(pipeline)))))


def windowed(pipeline: Pipeline, window: Window) -> Pipeline:
    """The first window goes before the per-sample ops that precede it, so that those run on the cluster too."""
    source, ops = pipeline
    earlier = [op for op in ops if isinstance(op, Window)]
    at = len(ops) if earlier else after_last(ops, lambda op: op.kind is OpKind.STREAM)
    window = replace(window, client=earlier[-1].client) if earlier and window.client is None else window
    # Where the blocks are the stored shards, the windows are known now. Otherwise the first pass logs them.
    if not isinstance(source, Mixed | Exchanged | Generated) and all(
        op.kind is not OpKind.STREAM or isinstance(op, Window | Repeat) for op in ops[:at]
    ):
        epochs = math.prod(op.times or 1 for op in ops[:at] if isinstance(op, Repeat))
        window.log([source.parts()] * (epochs if epochs <= _LOGGED_EPOCHS else 1))
        window = replace(window, is_logged=True)
    return Pipeline(source, (*ops[:at], window, *ops[at:]))


def for_tasks(pipeline: Pipeline, terminal: str) -> Pipeline:
    """A source of parts, and ops that a task can do to each part. What needs the whole stream becomes one part."""
    check_ends(pipeline, terminal)
    source, ops = pipeline
    cut = after_last(ops, lambda op: isinstance(op, StreamOp) and not op.is_hint)
    rest = tuple(op for op in ops[cut:] if not isinstance(op, StreamOp))
    return Pipeline(Streamed(Pipeline(source, ops[:cut])) if cut or isinstance(source, Mixed) else source, rest)


def for_writing(pipeline: Pipeline) -> Pipeline:
    last = after_last(pipeline.ops, lambda op: isinstance(op, Batch | Unbatch) or op.runs_user_code)
    if last and isinstance(pipeline.ops[last - 1], Batch):
        raise UsageError(
            f"A shard holds samples, and {pipeline.ops[last - 1]} makes batches. Add unbatch() before write."
        )
    return for_tasks(pipeline, "write")


def for_loader(pipeline: Pipeline) -> Pipeline:
    """Without the ops that only say how to run a loop, since the loader has its own way."""
    source, ops = pipeline
    for at, op in enumerate(ops):
        if isinstance(op, Repeat):
            raise UsageError(f"A loader counts the epochs itself: loop over it once for each. Leave {op} out.")
        if isinstance(op, Batch):
            raise UsageError(f"A loader makes the batches itself. Leave {op} out, or use to_torch().")
        if isinstance(op, Cache) and any(earlier.kind is OpKind.SEEDED for earlier in ops[:at]):
            raise UsageError("A loader cannot keep random draws in cache(). Store them first, with cache(path).")
    if isinstance(source, Mixed):
        source = replace(source, branches=tuple(map(for_loader, source.branches)))
    return Pipeline(source, tuple(op for op in ops if not (isinstance(op, StreamOp) and op.is_hint)))


def keeps_count(op: Op) -> bool:
    return (
        op.kind in (OpKind.MAP, OpKind.SEEDED) or isinstance(op, Shuffle) or (isinstance(op, StreamOp) and op.is_hint)
    )


def with_parts(pipeline: Pipeline, choose: Callable[[Source], Sequence[Part] | None]) -> Pipeline:
    """The same dataset on the parts that `choose` picks from each of its sources."""
    source = pipeline.source
    if isinstance(source, Mixed):
        return Pipeline(
            replace(source, branches=tuple(with_parts(inner, choose) for inner in source.branches)), pipeline.ops
        )
    parts = choose(source)
    return (
        pipeline
        if parts is None
        else Pipeline(Chosen(str(source), parts, source.options, source.protocol), pipeline.ops)
    )


def mixes_slices(pipeline: Pipeline) -> bool:
    inner = pipeline.source.branches if isinstance(pipeline.source, Mixed) else ()
    return any(mixes_slices(each) or any(isinstance(op, Take | Skip) for op in each.ops) for each in inner)


def after_last(ops: Sequence[Op], is_wanted: Callable[[Op], bool]) -> int:
    return max((at + 1 for at, op in enumerate(ops) if is_wanted(op)), default=0)


class Streamed(Source):
    """A whole loop as one part."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.options, self.protocol = pipeline, pipeline.source.options, pipeline.source.protocol

    def __str__(self) -> str:
        return str(self.pipeline)

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        from shardmr.engine.exchange.coordinator import Node

        nodes: list[Node] = []

        def pinned(source: Source) -> Sequence[Part] | None:
            nodes.append(Node.of(source, lambda leaf: leaf.parts(own), None, Location("/")))
            return None if isinstance(source, Exchanged) else nodes[-1].leaves

        pipeline, versions = with_parts(self.pipeline, pinned), [node.version for node in nodes]
        leaves = [leaf for node in nodes for leaf in node.leaves]
        named = _named_files(leaves) if any(isinstance(op, Interleave) for op in self.pipeline.ops) else []
        return [
            _Stream(pipeline, leaves, None if None in versions else digest((versions, named, _code(self.pipeline))))
        ]

    def count(self) -> int | None:
        return None


def _named_files(parts: Sequence[Part]) -> list[object]:
    """The versions of the files that items name, which `interleave` is likely to read."""
    items = (item for part in parts if isinstance(part, RandomAccessPart) for item in part.entries)
    names = [Location.of(item) for item in items if isinstance(item, str | os.PathLike) and item]

    def version(name: Location) -> object:
        with suppress(ShardmrError):
            return name.stat()[:2] if name.is_local or shard_suffix(name.name) else None
        return None

    return map_io(version, names)


def _code(pipeline: Pipeline) -> object:
    mix = pipeline.source
    inner = (mix.weights, mix.seed, mix.until_all, list(map(_code, mix.branches))) if isinstance(mix, Mixed) else ()
    return inner, [op for op in pipeline.ops if not (isinstance(op, StreamOp) and op.is_hint)]


class _Stream(Part):
    def __init__(self, pipeline: Pipeline, leaves: Sequence[Part], version: str | None) -> None:
        self.name, self.label = numbered_name(0), str(pipeline)
        self.is_portable = all(leaf.is_portable for leaf in leaves)
        self.is_repeatable = all(leaf.is_repeatable for leaf in leaves)
        self._pipeline, self._leaves, self._version = pipeline, leaves, version

    def nbytes(self) -> int:
        return sum(leaf.nbytes() for leaf in self._leaves)

    def locations(self) -> list[Location]:
        return [location for leaf in self._leaves for location in leaf.locations()]

    def origin(self, folder: Location) -> Origin:
        return Origin("", self._version)

    def samples(self, context: ReadContext) -> Samples:
        return iterate(self._pipeline, client="inline")


_NOTES = {
    OpKind.SEEDED: "random draws repeat",
    OpKind.FILTER: "drops samples",
    OpKind.FLAT: "changes the number of samples",
    OpKind.BATCH: "runs on batches within a shard",
}


class _Text(str):
    """Shows as itself in a notebook or at a prompt."""

    __repr__ = str.__str__


def explain(pipeline: Pipeline) -> str:
    lines = [str(pipeline.source)]
    if isinstance(pipeline.source, Exchanged):
        lines.append("  [an exchange: one Dask task a shard spills to scratch, and what follows reads the spills]")
    lines += [f"  {n}. {op}" + (f"  [{note}]" if (note := _note(op)) else "") for n, op in enumerate(pipeline.ops, 1)]
    return _Text(
        "\n".join([*lines, f"write: {_or_refusal(_writing, pipeline)}", f"loader: {_or_refusal(_loading, pipeline)}"])
    )


def _note(op: Op) -> str | None:
    if parallel := getattr(op, "parallel", None):
        return f"in a loop, on {shown(parallel.calls)} {'processes' if parallel.processes else 'threads'}"
    if isinstance(op, Repeat) and op.keeps:
        return "what comes before runs once, and is kept"
    return "in a loop, later per-sample ops run on Dask" if isinstance(op, Window) else _NOTES.get(op.kind)


def _or_refusal(describe: Callable[[Pipeline], str], pipeline: Pipeline) -> str:
    try:
        return describe(pipeline)
    except UsageError as error:
        return f"refused. {error}"


def _writing(pipeline: Pipeline) -> str:
    source, ops = for_writing(pipeline)
    numbers = [
        str(n) for n, op in enumerate(pipeline.ops, 1) if op.kind is not OpKind.STREAM and any(op is own for own in ops)
    ]
    work = (
        f"runs {', '.join(numbers)} and the encoding together in its pool" if numbers else "copies the fields untouched"
    )
    shuffles = ", then shuffles the shard" * any(isinstance(op, Shuffle) for op in ops)
    if gpus_of(ops):
        return "two Dask tasks a shard: one prepares the samples, and one on a GPU worker runs map_batches and writes"
    tasks = "one Dask task for the whole stream" if isinstance(source, Streamed) else "one Dask task a shard"
    return f"{tasks}, which {work}{shuffles}"


def _loading(pipeline: Pipeline) -> str:
    source, ops = for_loader(pipeline)
    obstacles = [op for op in ops if not keeps_count(op) and op.kind is not OpKind.BATCH]
    obstacle = source.order if isinstance(source, Exchanged) else next(iter(obstacles), None)
    return f"not past {obstacle}; write its result first" if obstacle else "exact and resumable"
