"""Plans a pipeline for a stream: branches that a lane takes turns among. No stage ends here, so nothing is read ahead."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from shardmr.common.errors import UsageError
from shardmr.ops.base import Op, after_last
from shardmr.ops.columns import HashKey
from shardmr.ops.loop_ops import Batch, Repeat, Skip, StreamOp, Take
from shardmr.ops.per_sample import Filter, Shuffle
from shardmr.plan.packed_mixes import packed_after_mixing
from shardmr.plan.side_data import looked_up
from shardmr.run.loops.mix import Mixed, Name
from shardmr.run.loops.schedule import Shares
from shardmr.run.views.steps import HashRange, KeyList
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Pipeline, Source
from shardmr.sources.exchanged import Exchanged

if TYPE_CHECKING:
    from shardmr.ops.packing import Pack


@dataclass(frozen=True, eq=False)
class Branch:
    """A source, or the rows that are packed from some `members`, with all the per-sample ops that follow."""

    name: Name
    ops: tuple[Op, ...]
    source: Source | None = None
    pack: "Pack | None" = None
    members: tuple["Branch", ...] = ()
    shares: tuple[tuple[Shares, int], ...] = ()
    """Its weight is the product of these: each mix that it is in, with its number there."""
    seeds: tuple[int, ...] = ()
    """Of those mixes."""

    def weight(self, samples: float, just_before: bool = False) -> float:
        weight = 1.0
        for shares, number in self.shares:
            weight *= shares.at(samples, just_before)[number]
        return weight


def for_stream(pipeline: Pipeline, name: Name | None = None, seeds: tuple[int, ...] = ()) -> tuple[Branch, ...]:
    """Nested mixes become one. The ops after a mix go into each branch, so the weights hold for what is handed out."""
    # Rows of tokens alone are equally full, so there the shares of rows are those of tokens already.
    pipeline = packed_after_mixing(looked_up(pipeline, True), lambda ops: cast("Pack", ops[-1]).fills_rows)
    source, ops = pipeline.source, tuple(op for op in pipeline.ops if _is_needed(op))
    own_name = 0 if name is None else name
    if cut := after_last(ops, lambda op: op.packs):
        members, pack = for_stream(Pipeline(source, ops[: cut - 1]), name, seeds), cast("Pack", ops[cut - 1])
        if any(member.pack for member in members):
            raise UsageError(f"A stream packs a sample only once, and {pack} follows rows. Leave one of the two out.")
        return (Branch(own_name, ops[cut:], pack=pack, members=members),)
    if not isinstance(source, Mixed):
        source, first = _on_the_fly(source)
        return (Branch(own_name, (*first, *ops), source, seeds=seeds),)
    shares = source.schedule or Shares(source.weights, source.weights)
    return tuple(
        replace(branch, ops=(*branch.ops, *ops), shares=(*branch.shares, (shares, at)))
        for at, (own, inner) in enumerate(zip(source.branches, source.names, strict=False))
        for branch in for_stream(own, _within(name, inner), (*seeds, source.seed))
    )


def source_names(source: Source, name: Name | None = None) -> Iterator[Name]:
    """Also of those that have no weight."""
    if not isinstance(source, Mixed):
        yield 0 if name is None else name
        return
    for at, inner in enumerate(source.names):
        is_used = at < len(source.branches)
        yield from source_names(source.branches[at].source, _within(name, inner)) if is_used else [_within(name, inner)]


def _within(outer: Name | None, inner: Name) -> Name:
    return inner if outer is None else f"{outer}/{inner}"


def _is_needed(op: Op) -> bool:
    """A stream has its own ways to shuffle, repeat and run ahead."""
    if isinstance(op, Batch):
        raise UsageError(f"A stream makes the batches itself. Leave {op} out.")
    if isinstance(op, Take | Skip):
        raise UsageError(
            f"{op} needs the samples in their stored order, which a stream does not keep. To end a stream, pass steps=. To "
            "hold samples out, use split_by_hash or name fewer shards."
        )
    if isinstance(op, Repeat) and op.times is not None:
        raise UsageError(f"A stream repeats its data for ever. Leave {op} out, and pass steps=.")
    if isinstance(op, StreamOp) and not (op.is_hint or isinstance(op, Repeat)):
        raise UsageError(f"A stream cannot resume within {op}. Use flat_map or mix, or put cache(path) after it.")
    return not isinstance(op, StreamOp | Shuffle)


def _on_the_fly(source: Source) -> tuple[Source, tuple[Op, ...]]:
    """A subset that goes by each sample's key alone becomes a filter."""
    inner = source.inner if isinstance(source, Subset) else source
    if isinstance(inner, Exchanged):
        raise UsageError(
            f"{inner.order} needs all the data before it gives a sample, and a stream makes no pass first. Put cache(path) "
            "after it, write its result, or use loader."
        )
    if not isinstance(source, Subset):
        return source, ()
    tests = [_key_test(step) for step in source.steps]
    if not all(tests):
        return source, ()
    return replace(source, steps=()), tuple(map(Filter, tests))


def _key_test(step: Any) -> Callable[[Any], bool] | None:
    if isinstance(step, KeyList) and step.excludes:
        keys = step.keys
        return lambda sample: sample["__key__"] not in keys
    if isinstance(step, HashRange):
        low, high, hashed = step.low, step.high, HashKey(step.seed).function()
        return lambda sample: low <= hashed(sample) < high
    return None
