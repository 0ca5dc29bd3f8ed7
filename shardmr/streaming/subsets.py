"""Turns the ops that only choose samples into the steps of a subset, which reads nothing but what they keep."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from shardmr.columns.near import Near
from shardmr.columns.paired import paired
from shardmr.columns.steps import Filtered, HashRange, KeyList, Slice
from shardmr.columns.subset import Subset
from shardmr.columns.tables import TableColumns
from shardmr.curation.near import DistinctNear, Sign
from shardmr.errors import UsageError
from shardmr.formats import codecs
from shardmr.formats.names import is_meta
from shardmr.ops.base import Op, OpKind
from shardmr.ops.chain import Chain, Chunk
from shardmr.ops.columns import ColumnSpec
from shardmr.ops.exchange_ops import Staged
from shardmr.ops.fingerprint import digest
from shardmr.ops.per_sample import Select, Shuffle, ToTuple
from shardmr.sources.base import Part, Pipeline
from shardmr.sources.evidence import evidence_now, needs_evidence
from shardmr.sources.exchanged import Exchanged, keeps_keys
from shardmr.sources.numbered_keys import check_same_rows
from shardmr.sources.picked import Pick, Picked
from shardmr.sources.shards import Shards
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext
from shardmr.streaming.ops.basic import Prefetch, Skip, Take
from shardmr.streaming.ops.memory_cache import Cache
from shardmr.streaming.ops.mix import Mixed


def chooses(op: Op) -> bool:
    return op.kind is OpKind.FILTER or isinstance(op, Take | Skip)


def as_subset(pipeline: Pipeline, what: str) -> tuple[Subset, tuple[Op, ...]]:
    """The same samples, as a subset and the ops that make one sample of each. `what` is the caller, for errors."""
    source, ops = pipeline
    if source.is_mix:
        raise UsageError(f"{what} after a mix would change its weights. Use it on each dataset, and then mix them.")
    if isinstance(source, Exchanged) and isinstance(source.order, DistinctNear) and not source.rekey:
        inner, *against = map(_unstaged, source.branches)
        source, first = with_near(inner, source.order, against[0] if against else None)
        ops = (*first, *ops[len(pipeline.source.branches[0].ops) :])  # its own ops begin with those again
    elif isinstance(source, Exchanged):
        source, first = paired(source)
        ops = (*first, *ops)
    subset, kept = source if isinstance(source, Subset) else Subset(source), []
    for op in ops:
        if op.kind in (OpKind.MAP, OpKind.SEEDED, OpKind.BATCH) or isinstance(op, Shuffle | Prefetch | Cache):
            kept.append(op)
        elif op.kind is OpKind.FILTER:
            subset = subset.then(Filtered(ColumnSpec.of(str(op), op, kept)))
        elif isinstance(op, Take | Skip) and not any(isinstance(each, Shuffle) for each in kept):
            subset = subset.then(Slice(0, op.count) if isinstance(op, Take) else Slice(op.count, None))
        else:
            after = " after a shuffle" * isinstance(op, Take | Skip)
            raise UsageError(
                f"{what} works on stored samples, and {op}{after} changes which there are. Put {what} before it, or "
                "store its result first, with write(folder)."
            )
    return subset, with_own_caches(kept)


def with_near(pipeline: Pipeline, order: DistinctNear, against: Pipeline | None) -> tuple[Subset, tuple[Op, ...]]:
    def side(own: Pipeline) -> tuple[Subset, tuple[Op, ...]]:
        subset, ops = as_subset(own, str(order))
        return subset, ColumnSpec.of(str(order), Sign(order.key), ops).ops

    subset, ops = as_subset(pipeline, str(order))
    return subset.then(Near(order, side(pipeline)[1], side(against) if against else None)), ops


def _unstaged(pipeline: Pipeline) -> Pipeline:
    source = pipeline.source
    return source.branches[0] if isinstance(source, Exchanged) and isinstance(source.order, Staged) else pipeline


def with_own_caches(ops: Iterable[Op]) -> tuple[Op, ...]:
    """The ops for other samples, which must not come from the same `cache()`."""
    return tuple(replace(op) if isinstance(op, Cache) else op for op in ops)


def with_steps(pipeline: Pipeline, what: str, make: Callable[[Sequence[Op]], Iterable[Any]]) -> Pipeline:
    """The pipeline with more steps, which `make` builds from the ops before them."""
    source, ops = pipeline
    if isinstance(source, Mixed) and what == "with_columns" and not any(map(chooses, ops)):
        branches = (with_steps(branch, what, lambda own: make((*own, *ops))) for branch in source.branches)
        return Pipeline(replace(source, branches=tuple(branches)), ops)
    subset, kept = as_subset(pipeline, what)
    return Pipeline(subset.then(*make(kept)), kept)


def attaching(pipeline: Pipeline, later: Sequence[Op] = ()) -> Pipeline:
    """The pipeline, with its source knowing the names in the first `select` or `to_tuple`, since they may be columns."""
    source, ops = pipeline
    if isinstance(source, Mixed):
        return Pipeline(replace(source, branches=tuple(attaching(own, (*ops, *later)) for own in source.branches)), ops)
    fields = next((op.fields for op in (*ops, *later) if isinstance(op, Select | ToTuple)), ())
    names = tuple(name for each in fields for name in each.split(";") if not is_meta(name))
    if isinstance(source, Shards) and not all(map(codecs.kind_of, names)):  # their job may have written columns
        source = Subset(source)
    return Pipeline(replace(source, attached=names), ops) if isinstance(source, Subset) else pipeline


def table_columns(table: Pipeline, rows: Callable[[], Iterable[Any]]) -> TableColumns:
    def version() -> str:
        parts = table.source.parts()
        origins = [part.origin(Location("/")) for part in parts]
        unseen = [evidence_now(part) for part in parts if needs_evidence(part)]
        unseen += [secrets.token_hex() for origin in origins if origin.version is None]
        return digest((origins, table.ops, *unseen))

    def is_all_text() -> bool:
        return all(re.search(r"\.[ct]sv(\.\w+)?$", part.label.lower()) for part in table.source.parts())

    def check(parts: Sequence[Part]) -> None:
        if keeps_keys(table.ops):
            check_same_rows(parts, table.source.parts(), "with_columns")

    return TableColumns(str(table), rows, version, is_all_text, check)


def key_list(keys: Any, excludes: bool) -> KeyList:
    keys = keys.to_pylist() if hasattr(keys, "to_pylist") else keys
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [None]
    if not all(isinstance(key, str) for key in listed):
        raise UsageError(f'subset takes a list of keys, as text, such as ["0050"]; got {keys!r:.60}.')
    return KeyList(frozenset(map(str, listed)), bool(excludes))


def hash_ranges(shares: Mapping[str, float], seed: int, subset: Subset) -> dict[str, HashRange]:
    """A part of an earlier split has only some of the hashes, and those are divided."""
    are_shares = isinstance(shares, Mapping) and all(isinstance(n, int | float) and n >= 0 for n in shares.values())
    if not are_shares or abs(sum(shares.values()) - 1) > 1e-6:
        raise UsageError(f'split_by_hash takes shares that add up to 1, as in {{"train": 0.9, "val": 0.1}}: {shares}')
    earlier = [step for step in subset.steps if isinstance(step, HashRange) and step.seed == seed]
    low, high = (earlier[-1].low, earlier[-1].high) if earlier else (0.0, 1.0)
    names = sorted(shares, key=str)
    sums = [0, *accumulate(shares[name] for name in names)]
    edges = (high if own == sums[-1] else low + (high - low) * own / sums[-1] for own in sums)
    bounds = dict(zip(names, pairwise(edges), strict=True))
    return {name: HashRange(seed, *bounds[name], name) for name in shares}


def get(pipeline: Pipeline, key: str) -> Any:
    """The sample with that key, with the draws that it has in a loop over all."""
    subset, ops = as_subset(attaching(pipeline), "get")
    selector = subset.then(key_list([key], False)).selector(subset.inner.finished_parts())
    subset.check_names(selector.parts)
    picks = selector.each(
        range(len(selector.parts)),
        lambda rows: Pick(rows.places, 0, subset.columns_to_attach(rows)) if len(rows.places) else None,
    )
    found = [Picked(part, pick) for part, pick in zip(selector.parts, picks, strict=True) if pick]
    if (count := sum(part.length for part in found)) != 1:
        raise UsageError(
            f'{count:,} samples have the key "{key}", in {", ".join(part.label for part in found[:3])}. Use subset([key]).'
            if count
            else f'The sample "{key}" is not among those of {subset}.'
        )
    chunk = Chunk((0, found[0].draw_name), int(found[0].pick.places[0]), list(found[0].samples(ReadContext())))
    outcome = Chain([op for op in ops if op.kind is not OpKind.STREAM]).run(chunk, stop_at_failure=True)
    if outcome.failures:
        raise outcome.failures[0].error()
    return outcome.values[0]
