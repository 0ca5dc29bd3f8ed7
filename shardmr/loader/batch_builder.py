"""Reads, transforms and collates one batch's samples. This runs in the loader's workers, and never imports torch."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from shardmr.common import spans
from shardmr.common.errors import SampleError, ShardError, UsageError
from shardmr.common.seeds import seed_of
from shardmr.common.spans import Where
from shardmr.formats.kinds import Kind
from shardmr.formats.names import COLUMNS, is_meta
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.loader.column_decoding import ColumnDecoder
from shardmr.loader.order.batching import START, STARTS_ROW, STOP, Items
from shardmr.loader.order.places import Places
from shardmr.loader.range_reader import BatchRequest, Salt
from shardmr.loader.stored_rows import StoredRows
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.chain import Chain, Chunk, Outcome
from shardmr.ops.collate import Collator
from shardmr.ops.failures import Failure
from shardmr.ops.packing import Pack, Span
from shardmr.ops.padding import Pad
from shardmr.ops.per_sample import FunctionOp, ToTuple
from shardmr.ops.rewriting import fields_used, keeping_masks
from shardmr.processes.pool import weigh
from shardmr.processes.shared_memory import arena
from shardmr.sources.base import Pipeline
from shardmr.storage.ranges import LocalFiles, shard_changed_error


@dataclass(frozen=True)
class BuiltBatch:
    """A collated batch, and where its samples came from."""

    batch: Any
    salt: Salt
    parts: Mapping[int, tuple[Any, ...]]
    """Each starts with the part's label and name."""
    places: Places
    """For a packed row, its first span."""
    replaced: tuple[Failure, ...] = ()
    padding: float = 0
    spanned: int = 0
    """For packed rows, the items in all their spans."""

    @classmethod
    def of(cls, batch: Any, request: BatchRequest, replaced: tuple[Failure, ...] = ()) -> "BuiltBatch":
        places = request.places
        firsts = places[places[:, STARTS_ROW] > 0] if places.shape[1] > STARTS_ROW else places
        spanned = sum((places[:, STOP] - places[:, START]).tolist()) if places.shape[1] > START else 0
        batch, padding = (batch.value, batch.share) if isinstance(batch, Padded) else (batch, 0)
        return cls(batch, request.salt, request.parts, firsts, replaced, padding, spanned)

    @cached_property
    def seeds(self) -> Any:
        return np.array([seed_of(*place) for place in _draw_places(self.salt, self.parts, self.places)], np.uint64)


class BadSamples(NamedTuple):
    """In place of a batch, if the loader replaces them. Each failure has its sample's position in the request."""

    failures: list[Failure]


@dataclass(frozen=True)
class Collated:
    """What the user's `collate` returned."""

    value: Any

    @property
    def nbytes(self) -> int:
        return weigh(self.value, 4)


@dataclass(frozen=True)
class Padded(Collated):
    """A batch from `Pad`, and the share of it that is padding."""

    share: float


def _draw_places(salt: Salt, parts: Mapping[int, tuple[Any, ...]], places: Places) -> list[tuple[Any, ...]]:
    """What seeds each sample's draws. A repeat, or a later row of a packed sample, gets its own."""
    if not places[:, 2:].any():
        return [(salt, parts[number][1], place) for number, place in places[:, :2].tolist()]
    return [(salt, parts[number][1], place, *rest * any(rest)) for number, place, *rest in places.tolist()]


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed((seed >> 32) ^ 1)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed ^ 2)


class _SeedGlobals(Op, id="_SeedGlobals"):
    """Makes transforms that draw from global generators, as torchvision's do, repeat sample by sample."""

    kind = OpKind.SEEDED
    label = "seeding"

    def function(self) -> Callable[..., Any]:
        def seeded(sample: Any, seed: int) -> Any:
            seed_globals(seed)
            return sample

        return seeded


@dataclass(frozen=True)
class BatchBuilder:
    """A loader's ops, as they travel. Calling it gives the function from an order to a batch."""

    branches: tuple[tuple[Op, ...], ...]
    """All the ops for each dataset of a mix, or for the only one."""
    collator: Collator
    collate: Callable[[list[Any]], Any] | None
    replaces: bool
    on_rows: tuple[Op, ...]
    """A `Pack`, and the ops after it."""

    @classmethod
    def of(cls, pipeline: Pipeline, named: Mapping[Kind, Any], collate: Any, replaces: bool) -> "BatchBuilder":
        """`named` has the loader's `images=`, `masks=` and `boxes=`."""
        own = [branch.ops for branch in pipeline.source.branches] or [()]
        ops = (*own[0], *pipeline.ops)
        made_at = after_last(ops, lambda op: isinstance(op, ToTuple))
        slots: tuple[str, ...] = getattr(ops[made_at - 1], "fields", ()) if made_at else ()
        may_be_reordered = any(isinstance(op, FunctionOp) for op in ops[made_at:])
        declared: dict[str | int, Kind] = {}
        for kind, names in named.items():
            for name in names.split() if isinstance(names, str) else [names] if isinstance(names, int) else names or ():
                at = next((at for at, slot in enumerate(slots) if name in (slot, *slot.split(";"))), None)
                declared[name if at is None or may_be_reordered else at] = kind
        collator = Collator(slots, declared=declared, has_all_images=named[Kind.IMAGE] is not None)
        fields = {at: slots[at] if isinstance(at, int) and at < len(slots) else str(at) for at in declared}
        masks, boxes = ([fields[at] for at in declared if declared[at] is kind] for kind in (Kind.MASK, Kind.BOXES))
        cut = next((at for at, op in enumerate(pipeline.ops) if op.packs), len(pipeline.ops))
        branches = tuple(keeping_masks((*first, *pipeline.ops[:cut]), masks, boxes) for first in own)
        return cls(branches, collator, collate, replaces, pipeline.ops[cut:])

    @property
    def runs_user_code(self) -> bool:
        is_users = self.collate is not None and not isinstance(self.collate, Pad)
        return is_users or any(op.runs_user_code for ops in (*self.branches, self.on_rows) for op in ops)

    @property
    def needs_whole_batches(self) -> bool:
        """Whether a batch cannot be made in pieces, and collated elsewhere."""
        has_batch_op = any(op.kind is OpKind.BATCH for ops in self.branches for op in ops)
        return has_batch_op or self.replaces or bool(self.on_rows) or self.collate is not None

    def __call__(self) -> Callable[[BatchRequest], Any]:
        make_samples, collate, by_column = self.samples(), self.collating(), self.by_column(self.branches)
        parser = SampleParser(fields_used(self.branches[0]))
        rows = StoredRows(
            (*self.branches[0], *self.on_rows) if len(self.branches) == 1 and self.collate is None else ()
        )

        def build(request: BatchRequest) -> Any:
            if by_column.may_work and (batch := by_column(read_samples(request, parser))) is not None:
                return batch
            if rows.may_work and (batch := rows(read_samples(request, parser), request.places)):
                return batch
            samples = make_samples(request)
            rows.learn_from(batch := samples if isinstance(samples, BadSamples) else collate(samples, request))
            return batch

        return build

    def by_column(self, branches: Sequence[tuple[Op, ...]]) -> ColumnDecoder:
        is_plain = len(branches) == 1 and not self.on_rows and self.collate is None
        return ColumnDecoder(branches[0] if is_plain else (), self.collator)

    def collating(self) -> Callable[[list[Any], BatchRequest], Any]:
        collator = replace(self.collator, allocate=arena.empty)

        def collate(samples: list[Any], request: BatchRequest) -> Any:
            if isinstance(self.collate, Pad):
                samples, share = self.collate._padded(samples, collator.slots)
                return Padded(collator(samples), share)
            return _by_user(self.collate, samples, request) if self.collate else collator(samples)

        return collate

    def samples(self) -> Callable[[BatchRequest], Any]:
        seeds = any(op.runs_user_code for ops in self.branches for op in ops)
        makers = [_SampleMaker(ops, seeds, self.replaces) for ops in self.branches]

        def mixed(request: BatchRequest) -> Any:
            branches = request.branches()
            rows = {branch: np.flatnonzero(branches == branch) for branch in sorted(set(branches.tolist()))}
            made = {branch: makers[branch](request.take(own)) for branch, own in rows.items()}
            if bad := [(rows[branch], own) for branch, own in made.items() if isinstance(own, BadSamples)]:
                return BadSamples(
                    [replace(each, position=int(at[each.position])) for at, own in bad for each in own.failures]
                )
            streams = {branch: iter(own) for branch, own in made.items()}
            return [next(streams[branch]) for branch in branches.tolist()]

        make = mixed if len(makers) > 1 else makers[0]
        return _RowMaker(make, self.on_rows, self.replaces) if self.on_rows else make


def without_meta(value: Any) -> Any:
    """A sample or a batch without `__key__` and the like."""
    return {name: value[name] for name in value if not is_meta(str(name))} if isinstance(value, dict) else value


def _pads_every_field(collate: Any) -> bool:
    """Whether it is one of Hugging Face's collators, which fail on a key."""
    return any(own.__module__.startswith("transformers.") for own in type(collate).__mro__)


def _by_user(collate: Callable[[list[Any]], Any], samples: list[Any], request: BatchRequest) -> Collated:
    seed_globals(seed_of(_draw_places(request.salt, request.parts, request.places[:1]), "collate"))
    try:
        with spans.timing("collate", Where("", request.salt[1], "loader"), len(samples)):
            return Collated(collate(list(map(without_meta, samples)) if _pads_every_field(collate) else samples))
    except Exception as error:
        label = request.parts[int(request.places[0, 0])][0]
        first = {"__url__": label, "__key__": f"number {request.places[0, 1]}"}
        failure = Failure.of(0, {**first, **samples[0]} if isinstance(samples[0], Mapping) else first, "", error)
        raise SampleError(
            f'collate failed on a batch of {len(samples):,} samples, from "{failure.key}" of {failure.url} on: '
            f"{failure.caught.summary}"
        ) from error


def seeded_chain(ops: tuple[Op, ...], seeds_globals: bool, traces: bool = False) -> Chain:
    return Chain((_SeedGlobals(), *ops), -1, traces) if seeds_globals else Chain(ops, 0, traces)


def _values(chain: Chain, outcome: Outcome, count: int) -> list[Any]:
    if outcome.failures:
        raise outcome.failures[0].error(
            'A loader skips nothing, since ranks would fall out of step. Pass on_error="replace" to train on other '
            "samples instead, or set bad ones aside first, with write(folder, max_failures=...)."
        )
    if len(outcome.values) != count:
        op = next(op for op in chain.ops if op.kind is OpKind.BATCH)
        raise UsageError(
            f"{op} changes the number of samples, which a loader must know beforehand. Put cache(path) after it."
        )
    return outcome.values


class _SampleMaker:
    """Reads the samples of a request, and runs one dataset's ops on them."""

    def __init__(self, ops: tuple[Op, ...], seeds_globals: bool, replaces: bool) -> None:
        self._chain, self._replaces = seeded_chain(ops, seeds_globals), replaces
        self._is_used = fields_used(ops)
        self._parser = SampleParser(self._is_used)

    def __call__(self, request: BatchRequest) -> Any:
        had_torch = "torch" in sys.modules
        outcome = self._run(request, self._parser)
        # An op may have imported torch, too late for it to be seeded. And an error should know of all the fields.
        if had_torch != ("torch" in sys.modules) or (outcome.failures and self._is_used):
            outcome = self._run(request, SampleParser())
        if self._replaces and outcome.failures and all(each.position is not None for each in outcome.failures):
            return BadSamples(outcome.failures)
        return _values(self._chain, outcome, len(request.places))

    def _run(self, request: BatchRequest, parser: SampleParser) -> Outcome:
        places = _draw_places(request.salt, request.parts, request.places[:, :STARTS_ROW])
        where = Where(places[0][1], request.salt[1], "loader")
        with spans.timing("read", where, 0):
            samples = read_samples(request, parser)
        return self._chain.run(Chunk(None, 0, samples, scattered=places, where=where), not self._replaces)


class _RowMaker:
    """Puts spans together into packed rows, and runs the later ops on those."""

    def __init__(self, make_samples: Callable[[BatchRequest], Any], ops: tuple[Op, ...], replaces: bool) -> None:
        assert isinstance(ops[0], Pack)
        self._make_samples, self._pack, self._replaces = make_samples, ops[0], replaces
        self._chain = seeded_chain(ops[1:], any(op.runs_user_code for op in ops))

    def __call__(self, request: BatchRequest) -> Any:
        samples, edges = self._make_samples(request), Items.of(request.places).edges.tolist()
        if isinstance(samples, BadSamples):
            return samples
        spans = [(sample, *own) for sample, own in zip(samples, request.places[:, START:].tolist(), strict=True)]
        for low, high in pairwise(edges):
            self._check_sizes(spans[low:high])
        rows = [self._pack.row_from(spans[low:high]) for low, high in pairwise(edges)]
        if not self._chain.ops:
            return rows
        places = _draw_places(request.salt, request.parts, request.places[edges[:-1]])
        chunk = Chunk(None, 0, rows, scattered=places, where=Where(places[0][1], request.salt[1], "loader"))
        outcome = self._chain.run(chunk, stop_at_failure=not self._replaces)
        blamed = [
            replace(own, position=edges[at] + (own.position or 0))
            for failure in outcome.failures
            if (at := failure.position) is not None
            for own in failing_alone(self._chain, self._pack, spans[edges[at] : edges[at + 1]], places[at])
        ]
        if blamed and self._replaces:
            return BadSamples(blamed)
        return _values(self._chain, replace(outcome, failures=blamed or outcome.failures), len(rows))

    def _check_sizes(self, spans: Sequence[Span]) -> None:
        pack, amounts = self._pack, zip(*(sample.amounts for sample, _, _ in spans), strict=False)
        odd = [
            own.key
            for own, _, stop in spans
            if len(own.arrays[0]) < stop or (len(own.arrays[0]) > stop and not pack.splits)
        ]
        if odd or any(sum(own) > most for own, most in zip(amounts, pack.room[1:], strict=False)):
            keys = '" or "'.join(odd[:1] or (sample.key for sample, _, _ in spans))
            raise SampleError(
                f'Sample "{keys}" has another size than when it was measured. The ops before {pack} must give the same sizes '
                "each time. Move a random one after it, or use stream."
            )


def failing_alone(chain: Chain, pack: Pack, spans: Sequence[Span], place: tuple[Any, ...]) -> list[Failure]:
    """The samples of a failed row that also fail in a row of their own, each with its position among the spans."""
    rows = [{**pack.row_from([span]), "__key__": span[0].key, "__url__": span[0].url} for span in spans]
    return [
        replace(failure, position=at)
        for at, row in enumerate(rows)
        for failure in chain.run(Chunk(None, 0, [row], scattered=[place])).failures
    ]


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Leave the global generators as they were found."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def read_samples(request: BatchRequest, parse: SampleParser) -> list[Any]:
    samples, label = list[Any](), ""
    parts = list(map(request.parts.__getitem__, request.places[:, 0].tolist()))
    contents: Any = repeat(None) if request.contents is None else request.contents
    local = list(map(itemgetter(4), parts))
    with LocalFiles() as files:
        ranges = request.ranges if all(local) else request.ranges[list(map(bool, local))]
        read = iter(files.read_all(list(filter(None, local)), ranges))
        try:
            for (label, _, _, is_tar, file), content in zip(parts, contents, strict=False):
                content = next(read) if file else content
                samples.append(parse(content, label) if is_tar else content)
        except (ShardError, ValueError) as error:
            raise shard_changed_error(label) from error
    for at, place in enumerate(map(tuple, request.places[:, :2].tolist()) if request.columns else ()):
        if place in request.columns:
            samples[at] = {**samples[at], COLUMNS: request.columns[place]}
    return samples
