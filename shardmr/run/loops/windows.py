"""Cut a loop's blocks into windows."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import count, islice

from shardmr.monitor.progress import counted, say, size
from shardmr.ops.loop_ops import Window
from shardmr.ops.spool import freeze
from shardmr.processes.pool import weigh
from shardmr.run.loops.blocks import BlockId, Blocks, IterationContext, LazyBlock, MakeBlocks
from shardmr.sources.base import Part, Pipeline
from shardmr.sources.memory import MemoryPart
from shardmr.storage.blobs import Blobs

_BLOCK_SAMPLES = 1000


def windowed(op: Window, upstream: MakeBlocks, before: Pipeline, context: IterationContext, epoch: int) -> Blocks:
    cutter = _Cutter(op)
    with closing(held(upstream(epoch))) as blocks:
        for block_id, block in blocks:
            yield block_id._replace(window=cutter.place(block_id.epoch, _size_of(block.part))), block
    if not op.known_epochs and not epoch:
        cutter.log()


def log_windows(op: Window, parts: Sequence[Part]) -> None:
    cutter = _Cutter(op)
    for epoch in range(op.known_epochs):
        for part in parts:
            cutter.place(epoch, _size_of(part))
    cutter.log()


class _Cutter:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._sizes: list[int] = []
        self._epoch = self._blocks = 0

    def place(self, epoch: int, weight: int) -> object:
        """What stands for the next block's window."""
        limit = self._window
        is_full = self._blocks == limit.blocks or (
            limit.bytes and self._sizes and self._sizes[-1] + weight > limit.bytes
        )
        if not self._sizes or is_full or (limit.preserve_epoch and epoch != self._epoch):
            self._sizes.append(0)
            self._epoch, self._blocks = epoch, 0
        self._sizes[-1] += weight
        self._blocks += 1
        return self._epoch, len(self._sizes)

    def log(self) -> None:
        sizes, limit = self._sizes or [0], self._window.bytes
        line = (
            f"Created {counted(len(self._sizes), 'window')}: {size(min(sizes))} min, {size(max(sizes))} max, "
            f"{size(sum(sizes) / len(sizes))} mean"
        )
        if limit and max(sizes) > limit:
            line += ". Some shards alone are larger than bytes_per_window; reshard makes smaller ones"
        say(line)


def held(stream: Blocks) -> Generator[tuple[BlockId, LazyBlock], None, None]:
    """Blocks that can wait their turn, and travel. A stream is cut into blocks here."""
    with closing(stream):
        for block_id, block in stream:
            if isinstance(block, LazyBlock) and block.part.is_portable and block.part.is_bounded:
                yield block_id, block
                continue
            rest = iter(block)
            most = _BLOCK_SAMPLES if isinstance(block, LazyBlock) or block_id.window is None else None
            for number in count():
                blobs = Blobs(float("inf"))
                blobs.extend(map(freeze, islice(rest, most)))
                if not len(blobs):
                    break
                piece = block_id._replace(block=f"{block_id.block} +{number * _BLOCK_SAMPLES}") if number else block_id
                yield piece, LazyBlock(MemoryPart(piece.block, blobs), piece.where())


def _size_of(part: Part) -> int:
    """As stored, or for values in memory an estimate."""
    if part.nbytes() or not part.entries:
        return part.nbytes()
    probes = part.entries[:: len(part.entries) // 64 + 1]
    return sum(weigh(entry) or 8 for entry in probes) * len(part.entries) // len(probes)
