"""Before a loader or a stream starts, finds a sample that has each name that an op seeks. See `ops.sightings`."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice, zip_longest
from typing import Any

from shardmr.common.errors import ShardError, TableError
from shardmr.formats.names import is_meta
from shardmr.loader.batch_builder import restoring_generators
from shardmr.ops.base import Op, OpKind, after_last
from shardmr.ops.chain import Chain, Chunk
from shardmr.ops.sightings import WITH, check_all_seen, never_seen
from shardmr.sources.base import Part
from shardmr.storage.job_files import shuffled_place
from shardmr.storage.shard_reader import ReadContext

_FIRST_PARTS, _FIRST_SAMPLES, _CHUNK = 256, 64, 8
_SLOW_SECONDS = 10


def check_sought(datasets: Sequence[tuple[Sequence[Part], Sequence[Op]]]) -> None:
    """Each dataset comes with all its ops. Most names are in the first sample, and only a wrong one needs all the data."""
    probes = [_Probe(parts, ops) for parts, ops in datasets]
    tallies, started = set[str](), time.monotonic()
    wanted = {WITH + name for probe in probes for op in probe.ops for name in op.sought}
    with restoring_generators():
        for is_all in (False, True):
            turns = zip_longest(*(probe.tallies(is_all) for probe in probes), fillvalue=())
            for found in chain.from_iterable(turns):
                tallies.update(found)
                if wanted <= tallies or (is_all and not never_seen(tallies)):
                    return
                if started and time.monotonic() - started > _SLOW_SECONDS and (missing := never_seen(tallies)):
                    message = 'No sample so far has "%s". Training waits until one does. Check how it is spelled.'
                    logging.getLogger("shardmr").warning(message, missing[0])
                    started = 0
            if not never_seen(tallies):
                return
    check_all_seen(tallies, next((probe.example for probe in probes if probe.example), ""))


class _Probe:
    def __init__(self, parts: Sequence[Part], ops: Sequence[Op]) -> None:
        self._parts = sorted((part for part in parts if part.is_repeatable), key=_job_order)
        self.ops, self.example = ops[: after_last(ops, lambda op: bool(op.sought))], ""
        cut = next((at for at, op in enumerate(self.ops) if op.packs), len(self.ops))
        self._pack: Any = next(iter(self.ops[cut:]), None)
        self._chains = [
            Chain([op for op in own if op.kind is not OpKind.STREAM]) for own in (self.ops[:cut], self.ops[cut + 1 :])
        ]

    def tallies(self, is_all: bool) -> Iterator[list[str]]:
        """For some samples at a time. Whatever fails here fails again in its turn."""
        for part in self._parts if is_all else self._parts[:_FIRST_PARTS]:
            with closing(part.stream(ReadContext())) as samples, suppress(ShardError, TableError):
                rest = islice(samples, None if is_all else _FIRST_SAMPLES)
                while some := list(islice(rest, _CHUNK)):
                    yield self._of(some)

    def _of(self, samples: list[Any]) -> list[str]:
        if not self.example and isinstance(first := samples[0], dict):
            fields = ", ".join(str(name) for name in first if not is_meta(str(name)))
            self.example = f'Sample "{first.get("__key__")}" is stored with {fields}. '
        outcome = self._chains[0].run(Chunk(0, 0, samples))
        if self._pack:
            outcome.absorb(self._chains[1].run(Chunk(0, 0, list(self._pack.rows(outcome.values, "")))))
        return [name for name, _ in outcome.tallies]


def _job_order(part: Part) -> Any:
    """So that no shard of a running job is waited for in vain."""
    return shuffled_place(part.shard.location.name if part.shard else part.name)
