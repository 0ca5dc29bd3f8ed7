"""Reads, transforms and collates one batch's samples. This runs in the loader's workers, and never imports torch."""

import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmr import spans
from shardmr.errors import ShardError
from shardmr.formats.kinds import Kind
from shardmr.formats.tar.grouping import stream_samples
from shardmr.formats.tar.reader import Scanner
from shardmr.loader.range_reader import FileRange, SampleRef, TarBytes, check_unchanged, shard_changed_error
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.chain import Chain, Chunk
from shardmr.ops.collate import Collator
from shardmr.ops.per_sample import FunctionOp, ToTuple, keeping_masks
from shardmr.seeds import seed_of
from shardmr.sources.base import Pipeline
from shardmr.spans import Where
from shardmr.storage.backends.errors import storage_error
from shardmr.streaming.planning import not_one_to_one

Salt = tuple[int, int]
"""The seed and the epoch."""
BatchRequest = tuple[Salt, list[SampleRef]]
"""What makes one batch."""


@dataclass(frozen=True)
class BuiltBatch:
    """A collated batch, and the shard's label, the part's name and the place of each of its samples."""

    batch: Any
    salt: Salt
    origins: list[tuple[str, str, int]]

    @classmethod
    def of(cls, batch: Any, request: BatchRequest) -> "BuiltBatch":
        return cls(batch, request[0], [(ref.label, ref.name, ref.place) for ref in request[1]])

    @cached_property
    def seeds(self) -> Any:
        return np.array([seed_of(self.salt, name, place) for _, name, place in self.origins], np.uint64)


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
        make_samples = self.samples()
        return lambda request: self.collate(make_samples(request))

    def samples(self) -> Callable[[BatchRequest], list[Any]]:
        chains = [Chain((_SeedGlobals(), *ops), -1) if self.runs_user_code else Chain(ops) for ops in self.branches]

        def make(request: BatchRequest) -> list[Any]:
            salt, refs = request
            made = [
                iter(_run_ops(chain, salt, own) if (own := [t for t in refs if t.branch == branch]) else ())
                for branch, chain in enumerate(chains)
            ]
            return [next(made[ref.branch]) for ref in refs]

        return make


def _run_ops(chain: Chain, salt: Salt, refs: list[SampleRef]) -> list[Any]:
    where = Where(refs[0].name, salt[1], "loader")
    with spans.timing("read", where, 0):
        samples = _read_samples(refs)
    chunk = Chunk(None, 0, samples, scattered=[(salt, ref.name, ref.place) for ref in refs], where=where)
    had_torch = "torch" in sys.modules
    outcome = chain.run(chunk, stop_at_failure=True)
    if not had_torch and "torch" in sys.modules:  # an op imported it, too late for it to be seeded
        outcome = chain.run(chunk, stop_at_failure=True)
    if outcome.failures:
        raise outcome.failures[0].error(
            "A loader skips nothing, since ranks would fall out of step. Set bad samples aside first, with "
            "write(folder, max_failures=...)."
        )
    if len(outcome.values) != len(refs):
        raise not_one_to_one(next(op for op in chain.ops if op.kind is OpKind.BATCH))
    return outcome.values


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


def _read_samples(refs: list[SampleRef]) -> list[Any]:
    samples = []
    descriptors: dict[str, int] = {}
    with ExitStack() as stack:
        for label, *_, content in refs:
            if isinstance(content, FileRange):
                path = content.shard.location.url
                try:
                    if path not in descriptors:
                        descriptors[path] = os.open(path, os.O_RDONLY)
                        stack.callback(os.close, descriptors[path])
                        check_unchanged(content.shard, content.digest)
                    data = os.pread(descriptors[path], content.size, content.offset)
                except OSError as error:
                    raise storage_error(error, "read", label, {}) from None
                samples.append(_parse(data, label))
            else:
                samples.append(_parse(content.data, label) if isinstance(content, TarBytes) else content)
    return samples


def _parse(data: bytes, label: str) -> Any:
    pieces = [b"", data]
    scanner = Scanner(lambda size: pieces.pop() if pieces else b"", label, fragment=True)
    try:
        (sample,) = stream_samples(scanner, label, once=False)
    except (ShardError, ValueError) as error:
        raise shard_changed_error(label) from error
    return sample
