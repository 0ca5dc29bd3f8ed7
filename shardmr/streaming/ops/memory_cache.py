"""`cache()` and `repeat`: they keep what one pass computed, for the later ones."""

from contextlib import closing
from dataclasses import field
from itertools import chain, count, islice
from typing import Any

from shardmr.ops.spool import Blobs, freeze
from shardmr.sources.base import Chosen, Pipeline, counts_of
from shardmr.sources.memory import MemoryPart
from shardmr.streaming.blocks import BlockId, Blocks, IterationContext, LazyBlock, MakeBlocks, StreamOp

KEPT_BYTES = 10**9


class Cache(StreamOp, id="Cache"):
    """Holds `max_bytes` in memory, and the rest in a temporary file."""

    max_bytes: float = field(default=KEPT_BYTES, compare=False, kw_only=True)
    _kept: dict[object, list[tuple[BlockId, MemoryPart]]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )
    is_hint = is_local = True
    label = "cache()"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": {}}

    def apply(self, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
        # A DataLoader's worker may get other shards in its next pass.
        share = frozenset(part.label for part in before.source.chosen) if isinstance(before.source, Chosen) else None
        if share not in self._kept:
            yield from self._first_pass(upstream(epoch), epoch, share)
            return
        for (later, window, block), part in self._kept[share]:
            block_id = BlockId(epoch + later, None if window is None else (epoch, window), block)
            yield block_id, LazyBlock(part, block_id.where())

    def _first_pass(self, stream: Blocks, epoch: int, share: object) -> Blocks:
        blobs, kept = Blobs(self.max_bytes), []

        def keeping(block: Any) -> Any:
            for sample in block:
                blobs.append(freeze(sample))
                yield sample

        with closing(stream):
            for block_id, block in stream:
                start = len(blobs)
                yield block_id, (samples := keeping(block))
                for _ in samples:  # what the consumer passed over
                    pass
                kept.append((block_id._replace(epoch=block_id.epoch - epoch), MemoryPart(block_id.block, blobs, start)))
        self._kept.clear()
        self._kept[share] = kept  # only now, so that a pass that was left early counts for nothing


class Repeat(Cache, id="Repeat"):
    times: int | None
    keeps: bool
    """False if the input is cheap to make again, or is kept already."""
    is_hint = False

    def __str__(self) -> str:
        return f"repeat({'' if self.times is None else self.times})"

    def is_endless(self, is_input_endless: bool) -> bool:
        return self.times is None or (is_input_endless and self.times > 0)

    def apply(self, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
        for _ in count() if self.times is None else range(self.times):
            has_samples = self.times is not None
            with closing(super().apply(upstream, before, context, epoch) if self.keeps else upstream(epoch)) as stream:
                for block_id, block in stream:
                    epoch = max(epoch, block_id.epoch)
                    if not has_samples:  # an endless repeat of nothing must end
                        block, has_samples = _peeked(block)
                    yield block_id, block
            if not has_samples:
                return
            epoch += 1


def _peeked(block: Any) -> tuple[Any, bool]:
    """The block, and whether it has any samples."""
    if isinstance(block, LazyBlock) and (counts := counts_of([block.part])):
        return block, counts[0] > 0
    first = list(islice(rest := iter(block), 1))
    return chain(first, rest), bool(first)
