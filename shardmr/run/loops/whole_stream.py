"""A whole loop as the one part of a source, for the ops that a task cannot do shard by shard."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from shardmr.common.errors import ShardmrError
from shardmr.common.threads import map_io
from shardmr.formats.compression import shard_suffix
from shardmr.ops.base import Op
from shardmr.ops.fingerprint import digest
from shardmr.ops.loop_ops import Interleave, StreamOp
from shardmr.ops.media import counting_tokens
from shardmr.ops.per_sample import gpus_of
from shardmr.run.loops.blocks import InputCount
from shardmr.run.loops.iterate import iterate
from shardmr.run.loops.mix import Mixed
from shardmr.sources.base import Chosen, Part, Pipeline, Samples, Source, numbered_name
from shardmr.storage.catalog import OwnOutputs
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext


def with_parts(pipeline: Pipeline, choose: Callable[[Source], Sequence[Part] | None]) -> Pipeline:
    """The same dataset on the parts that `choose` picks from each of its sources."""
    source = pipeline.source
    if isinstance(source, Mixed):
        return Pipeline(
            replace(source, branches=tuple(with_parts(inner, choose) for inner in source.branches)), pipeline.ops
        )
    parts = choose(source)
    return pipeline if parts is None else Pipeline(Chosen.of(source, parts), pipeline.ops)


class Streamed(Source):
    """A whole loop as one part."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def __str__(self) -> str:
        return str(self.pipeline)

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        from shardmr.run.exchange.coordinator import Node

        nodes: list[Node] = []

        def pinned(source: Source) -> Sequence[Part] | None:
            nodes.append(Node.of(source, lambda leaf: leaf.parts(own), None, Location("/")))
            return None if source.branches else nodes[-1].leaves

        pipeline, versions = with_parts(self.pipeline, pinned), [node.version for node in nodes]
        leaves = [leaf for node in nodes for leaf in node.leaves]
        named = _named_files(leaves) if any(isinstance(op, Interleave) for op in self.pipeline.ops) else []
        return [
            _Stream(pipeline, leaves, None if None in versions else digest((versions, named, _code(self.pipeline))))
        ]

    def earlier_ops(self) -> list[Op]:
        return [*self.pipeline.source.earlier_ops(), *self.pipeline.ops]

    def home(self) -> Location:
        return self.pipeline.source.home()


def _gpus_in(pipeline: Pipeline) -> int:
    inner = pipeline.source.branches if pipeline.source.is_mix else ()
    return max([gpus_of(pipeline.ops), *map(_gpus_in, inner)])


def _named_files(parts: Sequence[Part]) -> list[object]:
    """The versions of the files that items name, which `interleave` is likely to read."""
    items = (item for part in parts for item in part.entries)
    names = [Location.of(item) for item in items if isinstance(item, str | os.PathLike) and item]

    def version(name: Location) -> object:
        with suppress(ShardmrError):
            return name.stat()[:2] if name.is_local or shard_suffix(name.name) else None
        return None

    return map_io(version, names)


def _code(pipeline: Pipeline) -> object:
    mix = pipeline.source
    inner: Any = (
        (mix.weights, mix.seed, mix.until_all, list(map(_code, mix.branches))) if isinstance(mix, Mixed) else ()
    )
    inner += (repr(mix.schedule),) if isinstance(mix, Mixed) and mix.schedule else ()
    return inner, [op for op in pipeline.ops if not (isinstance(op, StreamOp) and op.is_hint)]


class _Stream(Part):
    def __init__(self, pipeline: Pipeline, leaves: Sequence[Part], version: str | None) -> None:
        self.name, self.label = numbered_name(0), str(pipeline)
        self.is_portable = all(leaf.is_portable for leaf in leaves)
        self.gpus = _gpus_in(pipeline)
        self.is_repeatable = all(leaf.is_repeatable for leaf in leaves)
        wholes = [leaf.unsliced()[0] for leaf in leaves]
        self._naming = [whole for whole in wholes if whole.names_files]
        self.names_files = bool(self._naming)
        self.program = min((whole.program for whole in wholes if whole.program), default=None)
        self._pipeline, self._leaves, self._version = pipeline, leaves, version

    def nbytes(self) -> int:
        return sum(leaf.nbytes() for leaf in self._leaves)

    def locations(self) -> list[Location]:
        return [location for leaf in self._leaves for location in leaf.locations()]

    def origin(self, folder: Location) -> Origin:
        return Origin("", self._version)

    def file_versions(self) -> Sequence[int]:
        return [version for whole in self._naming for version in whole.file_versions()]

    def samples(self, context: ReadContext) -> Samples:
        """What the loop's ops dropped, and what `take` left unread, counts as filtered."""
        count, given, rejected = InputCount(), 0, 0

        def set_aside(sample: dict[str, Any], error: ShardmrError) -> None:
            nonlocal rejected
            rejected += 1
            context.reject(sample, error)

        def add_up() -> None:
            while count.tallies:
                name, amount = count.tallies.pop()
                context.tallies[name] += amount

        pipeline = Pipeline(self._pipeline.source, tuple(counting_tokens(self._pipeline.ops)))
        with closing(iterate(pipeline, client="inline", input_count=count, set_aside=set_aside)) as samples:
            for sample in samples:
                given += 1
                add_up()
                yield sample
        add_up()
        context.filtered += max(max((count.known or 0) - rejected, count.seen) - given, 0)
