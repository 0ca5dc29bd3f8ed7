"""Reads, transforms and collates one batch's samples. This runs in the loader's workers, and never imports torch."""

import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from shardmr import spans
from shardmr.engine.processes.shared_memory import arena
from shardmr.errors import ShardError
from shardmr.formats.kinds import Kind
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.loader.range_reader import BatchRequest, Salt, check_unchanged, shard_changed_error
from shardmr.loader.schedule import Places
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.chain import Chain, Chunk, Outcome
from shardmr.ops.collate import Collator
from shardmr.ops.per_sample import FunctionOp, ToTuple
from shardmr.ops.rewriting import fields_used, keeping_masks
from shardmr.seeds import seed_of
from shardmr.sources.base import Pipeline
from shardmr.spans import Where
from shardmr.storage.backends.base import Stat
from shardmr.storage.backends.errors import storage_error
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import StoredShard
from shardmr.streaming.planning import not_one_to_one


@dataclass(frozen=True)
class BuiltBatch:
    """A collated batch, and where its samples came from."""

    batch: Any
    salt: Salt
    parts: Mapping[int, tuple[Any, ...]]
    """Each starts with the part's label and name."""
    places: Places

    @classmethod
    def of(cls, batch: Any, request: BatchRequest) -> "BuiltBatch":
        return cls(batch, *request[:3])

    @cached_property
    def seeds(self) -> Any:
        return np.array([seed_of(self.salt, self.parts[n][1], place) for n, place in self.places.tolist()], np.uint64)


class _SeedGlobals(Op, id="_SeedGlobals"):
    """Makes transforms that draw from global generators, as torchvision's do, repeat sample by sample."""

    kind = OpKind.SEEDED
    label = "seeding"

    def function(self) -> Callable[..., Any]:
        def seed_globals(sample: Any, seed: int) -> Any:
            random.seed(seed)
            np.random.seed((seed >> 32) ^ 1)
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(seed ^ 2)
            return sample

        return seed_globals


@dataclass(frozen=True)
class BatchBuilder:
    """A loader's ops, as they travel. Calling it gives the function from an order to a batch."""

    branches: tuple[tuple[Op, ...], ...]
    """All the ops for each dataset of a mix, or for the only one."""
    collate: Collator

    @classmethod
    def of(cls, pipeline: Pipeline, named: Mapping[Kind, Any]) -> "BatchBuilder":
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
        masks = [
            slots[place] if isinstance(place, int) and place < len(slots) else str(place)
            for place, kind in declared.items()
            if kind is Kind.MASK
        ]
        alternatives = [name for names in masks for name in names.split(";")]
        return cls(tuple(keeping_masks((*first, *pipeline.ops), alternatives) for first in own), collator)

    @property
    def runs_user_code(self) -> bool:
        return any(op.runs_user_code for ops in self.branches for op in ops)

    def __call__(self) -> Callable[[BatchRequest], Any]:
        make_samples, collate = self.samples(), replace(self.collate, allocate=arena.empty)
        return lambda request: collate(make_samples(request))

    def samples(self) -> Callable[[BatchRequest], list[Any]]:
        makers = [_SampleMaker(ops, self.runs_user_code) for ops in self.branches]

        def mixed(request: BatchRequest) -> list[Any]:
            branches = request.branches().tolist()
            made = {branch: iter(makers[branch](request.of_branch(branch))) for branch in sorted(set(branches))}
            return [next(made[branch]) for branch in branches]

        return mixed if len(makers) > 1 else makers[0]


class _SampleMaker:
    """Reads the samples of a request, and runs one dataset's ops on them."""

    def __init__(self, ops: tuple[Op, ...], seeds_globals: bool) -> None:
        self._chain = Chain((_SeedGlobals(), *ops), -1) if seeds_globals else Chain(ops)
        self._is_used = fields_used(ops)
        self._parser = SampleParser(self._is_used)

    def __call__(self, request: BatchRequest) -> list[Any]:
        had_torch = "torch" in sys.modules
        outcome = self._run(request, self._parser)
        # An op may have imported torch, too late for it to be seeded. And an error should know of all the fields.
        if had_torch != ("torch" in sys.modules) or (outcome.failures and self._is_used):
            outcome = self._run(request, SampleParser())
        if outcome.failures:
            raise outcome.failures[0].error(
                "A loader skips nothing, since ranks would fall out of step. Set bad samples aside first, with "
                "write(folder, max_failures=...)."
            )
        if len(outcome.values) != len(request.places):
            raise not_one_to_one(next(op for op in self._chain.ops if op.kind is OpKind.BATCH))
        return outcome.values

    def _run(self, request: BatchRequest, parser: SampleParser) -> Outcome:
        salt, parts = request.salt, request.parts
        places = [(salt, parts[number][1], place) for number, place in request.places.tolist()]
        where = Where(places[0][1], salt[1], "loader")
        with spans.timing("read", where, 0):
            samples = _read_samples(request, parser)
        return self._chain.run(Chunk(None, 0, samples, scattered=places, where=where), stop_at_failure=True)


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


def _read_samples(request: BatchRequest, parse: SampleParser) -> list[Any]:
    samples, label = [], ""
    descriptors: dict[int, int] = {}
    contents: Any = repeat(None) if request.contents is None else request.contents
    try:
        for number, (offset, size), content in zip(
            request.places[:, 0].tolist(), request.ranges.tolist(), contents, strict=False
        ):
            label, _, _, is_tar, file = request.parts[number]
            if file:
                if number not in descriptors:
                    descriptors[number] = os.open(file[0], os.O_RDONLY)
                    _check_unchanged(descriptors[number], *file)
                content = os.pread(descriptors[number], size, offset)
            samples.append(parse(content, label) if is_tar else content)
    except OSError as error:
        raise storage_error(error, "read", label, {}) from None
    except (ShardError, ValueError) as error:
        raise shard_changed_error(label) from error
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)
    return samples


def _check_unchanged(descriptor: int, path: str, size: int | None, version: str | None, digest: str) -> None:
    found = os.fstat(descriptor)
    if (found.st_size, str(found.st_mtime_ns)) != (size, version):
        check_unchanged(StoredShard(Location(path), Stat(size, version)), digest)
