"""`cache()` and `repeat`: they keep what one pass computed, for the later ones."""

from contextlib import closing
from itertools import chain, count, islice
from typing import Any

from shardmr.ops.loop_ops import Cache, Repeat
from shardmr.ops.spool import freeze
from shardmr.run.loops.blocks import BlockId, Blocks, IterationContext, LazyBlock, MakeBlocks
from shardmr.sources.base import Chosen, Pipeline, counts_of
from shardmr.sources.memory import MemoryPart
from shardmr.storage.blobs import Blobs


def cached(op: Cache, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
    # A DataLoader's worker may get other shards in its next pass.
    share = frozenset(part.label for part in before.source.chosen) if isinstance(before.source, Chosen) else None
    if share not in op.kept:
        yield from _first_pass(op, upstream(epoch), epoch, share)
        return
    for (later, window, block), part in op.kept[share]:
        block_id = BlockId(epoch + later, None if window is None else (epoch, window), block)
        yield block_id, LazyBlock(part, block_id.where())


def _first_pass(op: Cache, stream: Blocks, epoch: int, share: object) -> Blocks:
    blobs, kept = Blobs(op.max_bytes), []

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
    op.kept.clear()
    op.kept[share] = kept  # only now, so that a pass that was left early counts for nothing


def repeated(op: Repeat, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
    for _ in count() if op.times is None else range(op.times):
        has_samples = op.times is not None
        with closing(cached(op, upstream, before, context, epoch) if op.keeps else upstream(epoch)) as stream:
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
