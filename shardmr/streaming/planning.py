"""What a chain of ops amounts to, and the form that each terminal needs it in. No sample is read here."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from shardmr.errors import ShardmrError, UsageError
from shardmr.formats.compression import shard_suffix
from shardmr.ops.base import Kind, Op
from shardmr.ops.fingerprint import digest
from shardmr.ops.per_sample import Shuffle, gpus_of
from shardmr.sources.base import Branch, Listed, Part, Samples, Source, numbered_name
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.memory import Generated
from shardmr.sources.shards import Shards
from shardmr.sources.subsets import Chosen
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import Tally
from shardmr.streaming.autotune import shown
from shardmr.streaming.blocks import Step
from shardmr.streaming.iterate import iterate
from shardmr.streaming.ops.basic import Batch, Skip, Take, Unbatch
from shardmr.streaming.ops.interleave import Interleave
from shardmr.streaming.ops.memory_cache import Cache, Repeat
from shardmr.streaming.ops.mix import Mixed
from shardmr.streaming.ops.windows import Window
from shardmr.threads import map_io

_LOGGED_EPOCHS = 100


def is_endless(branch: Branch) -> bool:
    source, endless = branch.source, False
    if isinstance(source, Mixed):
        endless = (any if source.until_all else all)(map(is_endless, source.branches))
    for op in branch.ops:
        endless = op.is_endless(endless) if isinstance(op, Step) else endless
    return endless


def check_ends(branch: Branch, terminal: str) -> None:
    if is_endless(branch):
        raise UsageError(f"An endless repeat() never ends, so {terminal} cannot follow it. Use repeat(n), or take(n).")


def repeated(branch: Branch, times: int | None) -> Branch:
    """The ops before a repeat run once. A bare read runs again, if it can."""
    source, ops = branch
    work = [op for op in ops if isinstance(op, Cache) or not (isinstance(op, Step) and op.is_hint)]
    is_once = isinstance(source, Shards) and any(location.is_stream for location, _ in source.catalog.items)
    is_cheap = isinstance(work[-1], Cache) if work else not (is_once or isinstance(source, Mixed | Exchanged))
    return Branch(source, (*ops, Repeat(times, not (is_cheap or times == 1 or is_endless(branch)))))


def windowed(branch: Branch, window: Window) -> Branch:
    """The first window goes before the per-sample ops that precede it, so that those run on the cluster too."""
    source, ops = branch
    earlier = [op for op in ops if isinstance(op, Window)]
    at = len(ops) if earlier else after_last(ops, lambda op: op.kind is Kind.STREAM)
    window = replace(window, client=earlier[-1].client) if earlier and window.client is None else window
    # Where the blocks are the stored shards, the windows are known now. Otherwise the first pass logs them.
    if not isinstance(source, Mixed | Exchanged | Generated) and all(
        op.kind is not Kind.STREAM or isinstance(op, Window | Repeat) for op in ops[:at]
    ):
        epochs = math.prod(op.times or 1 for op in ops[:at] if isinstance(op, Repeat))
        window.log([source.parts()] * (epochs if epochs <= _LOGGED_EPOCHS else 1))
        window = replace(window, is_logged=True)
    return Branch(source, (*ops[:at], window, *ops[at:]))


def for_tasks(branch: Branch, terminal: str) -> Branch:
    """A source of parts, and ops that a task can do to each part. What needs the whole stream becomes one part."""
    check_ends(branch, terminal)
    source, ops = branch
    cut = after_last(ops, lambda op: isinstance(op, Step) and not op.is_hint)
    rest = tuple(op for op in ops[cut:] if not isinstance(op, Step))
    return Branch(Streamed(Branch(source, ops[:cut])) if cut or isinstance(source, Mixed) else source, rest)


def for_writing(branch: Branch) -> Branch:
    last = after_last(branch.ops, lambda op: isinstance(op, Batch | Unbatch) or op.runs_user_code)
    if last and isinstance(branch.ops[last - 1], Batch):
        raise UsageError(
            f"A shard holds samples, and {branch.ops[last - 1]} makes batches. Add unbatch() before write."
        )
    return for_tasks(branch, "write")


def for_loader(branch: Branch) -> Branch:
    """Without the ops that only say how to run a loop, since the loader has its own way."""
    source, ops = branch
    for at, op in enumerate(ops):
        if isinstance(op, Repeat):
            raise UsageError(f"A loader counts the epochs itself: loop over it once for each. Leave {op} out.")
        if isinstance(op, Batch):
            raise UsageError(f"A loader makes the batches itself. Leave {op} out, or use to_torch().")
        if isinstance(op, Cache) and any(earlier.kind is Kind.SEEDED for earlier in ops[:at]):
            raise UsageError("A loader cannot keep random draws in cache(). Store them first, with cache(path).")
    if isinstance(source, Mixed):
        source = replace(source, branches=tuple(map(for_loader, source.branches)))
    return Branch(source, tuple(op for op in ops if not (isinstance(op, Step) and op.is_hint)))


def keeps_count(op: Op) -> bool:
    return op.kind in (Kind.MAP, Kind.SEEDED) or isinstance(op, Shuffle) or (isinstance(op, Step) and op.is_hint)


def with_parts(branch: Branch, choose: Callable[[Source], Sequence[Part] | None]) -> Branch:
    """The same dataset on the parts that `choose` picks from each of its sources."""
    source = branch.source
    if isinstance(source, Mixed):
        return Branch(
            replace(source, branches=tuple(with_parts(inner, choose) for inner in source.branches)), branch.ops
        )
    parts = choose(source)
    return branch if parts is None else Branch(Chosen(str(source), parts, source.options, source.protocol), branch.ops)


def mixes_slices(branch: Branch) -> bool:
    inner = branch.source.branches if isinstance(branch.source, Mixed) else ()
    return any(mixes_slices(each) or any(isinstance(op, Take | Skip) for op in each.ops) for each in inner)


def after_last(ops: Sequence[Op], is_wanted: Callable[[Op], bool]) -> int:
    return max((at + 1 for at, op in enumerate(ops) if is_wanted(op)), default=0)


class Streamed(Source):
    """A whole loop as one part."""

    def __init__(self, branch: Branch) -> None:
        self.branch, self.options, self.protocol = branch, branch.source.options, branch.source.protocol

    def __str__(self) -> str:
        return str(self.branch)

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        from shardmr.engine.exchange.coordinator import Node

        nodes: list[Node] = []

        def pinned(source: Source) -> Sequence[Part] | None:
            nodes.append(Node.of(source, lambda leaf: leaf.parts(own), None, Location("/")))
            return None if isinstance(source, Exchanged) else nodes[-1].leaves

        branch, versions = with_parts(self.branch, pinned), [node.version for node in nodes]
        leaves = [leaf for node in nodes for leaf in node.leaves]
        named = _named_files(leaves) if any(isinstance(op, Interleave) for op in self.branch.ops) else []
        return [_Stream(branch, leaves, None if None in versions else digest((versions, named, _code(self.branch))))]

    def count(self) -> int | None:
        return None


def _named_files(parts: Sequence[Part]) -> list[object]:
    """The versions of the files that items name, which `interleave` is likely to read."""
    items = (item for part in parts if isinstance(part, Listed) for item in part.entries)
    names = [Location.of(item) for item in items if isinstance(item, str | os.PathLike) and item]

    def version(name: Location) -> object:
        with suppress(ShardmrError):
            return name.stat()[:2] if name.is_local or shard_suffix(name.name) else None
        return None

    return map_io(version, names)


def _code(branch: Branch) -> object:
    mix = branch.source
    inner = (mix.weights, mix.seed, mix.until_all, list(map(_code, mix.branches))) if isinstance(mix, Mixed) else ()
    return inner, [op for op in branch.ops if not (isinstance(op, Step) and op.is_hint)]


class _Stream(Part):
    def __init__(self, branch: Branch, leaves: Sequence[Part], version: str | None) -> None:
        self.name, self.label = numbered_name(0), str(branch)
        self.is_portable = all(leaf.is_portable for leaf in leaves)
        self.is_repeatable = all(leaf.is_repeatable for leaf in leaves)
        self._branch, self._leaves, self._version = branch, leaves, version

    def nbytes(self) -> int:
        return sum(leaf.nbytes() for leaf in self._leaves)

    def locations(self) -> list[Location]:
        return [location for leaf in self._leaves for location in leaf.locations()]

    def origin(self, folder: Location) -> Origin:
        return Origin("", self._version)

    def samples(self, tally: Tally) -> Samples:
        return iterate(self._branch, client="inline")


_NOTES = {
    Kind.SEEDED: "random draws repeat",
    Kind.FILTER: "drops samples",
    Kind.FLAT: "changes the number of samples",
    Kind.BATCH: "runs on batches within a shard",
}


class _Text(str):
    """Shows as itself in a notebook or at a prompt."""

    __repr__ = str.__str__


def explain(branch: Branch) -> str:
    lines = [str(branch.source)]
    if isinstance(branch.source, Exchanged):
        lines.append("  [an exchange: one Dask task a shard spills to scratch, and what follows reads the spills]")
    lines += [f"  {n}. {op}" + (f"  [{note}]" if (note := _note(op)) else "") for n, op in enumerate(branch.ops, 1)]
    return _Text(
        "\n".join([*lines, f"write: {_or_refusal(_writing, branch)}", f"loader: {_or_refusal(_loading, branch)}"])
    )


def _note(op: Op) -> str | None:
    if parallel := getattr(op, "parallel", None):
        return f"in a loop, on {shown(parallel.calls)} {'processes' if parallel.processes else 'threads'}"
    if isinstance(op, Repeat) and op.keeps:
        return "what comes before runs once, and is kept"
    return "in a loop, later per-sample ops run on Dask" if isinstance(op, Window) else _NOTES.get(op.kind)


def _or_refusal(describe: Callable[[Branch], str], branch: Branch) -> str:
    try:
        return describe(branch)
    except UsageError as error:
        return f"refused. {error}"


def _writing(branch: Branch) -> str:
    source, ops = for_writing(branch)
    numbers = [
        str(n) for n, op in enumerate(branch.ops, 1) if op.kind is not Kind.STREAM and any(op is own for own in ops)
    ]
    work = (
        f"runs {', '.join(numbers)} and the encoding together in its pool" if numbers else "copies the fields untouched"
    )
    shuffles = ", then shuffles the shard" * any(isinstance(op, Shuffle) for op in ops)
    if gpus_of(ops):
        return "two Dask tasks a shard: one prepares the samples, and one on a GPU worker runs map_batches and writes"
    tasks = "one Dask task for the whole stream" if isinstance(source, Streamed) else "one Dask task a shard"
    return f"{tasks}, which {work}{shuffles}"


def _loading(branch: Branch) -> str:
    source, ops = for_loader(branch)
    obstacles = [op for op in ops if not keeps_count(op) and op.kind is not Kind.BATCH]
    obstacle = source.order if isinstance(source, Exchanged) else next(iter(obstacles), None)
    return f"not past {obstacle}; write its result first" if obstacle else "exact and resumable"
