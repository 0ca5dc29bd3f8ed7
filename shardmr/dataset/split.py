"""Divide a dataset into pieces that do their own share of the work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise

from shardmr.common.errors import UsageError
from shardmr.ops.base import Op, after_last
from shardmr.ops.loop_ops import StreamOp, Unbatch, Window, keeps_count
from shardmr.plan.epochs import is_endless
from shardmr.plan.subsets import with_own_caches
from shardmr.run.loops.epochs import executed
from shardmr.sources.base import Chosen, Part, Piece, Pipeline, Split, counts_of
from shardmr.sources.memory import MemoryPart
from shardmr.sources.picked import sliced
from shardmr.storage.blobs import Blobs


def split(pipeline: Pipeline, pieces: int, equal: bool) -> list[Pipeline]:
    """The ops that a piece cannot do alone run here, once, and each piece holds its share of their results."""
    source, ops = pipeline

    def needs_all(op: Op) -> bool:
        if isinstance(op, StreamOp):
            return not op.is_local or (equal and isinstance(op, Unbatch))
        return equal and not keeps_count(op)

    cut = after_last(ops, needs_all)
    parts = None if cut or source.branches else source.parts()
    has_enough = parts is not None and not equal and len(parts) >= pieces and not parts[-1].epoch
    by_part = has_enough and all(part.is_portable for part in parts or ())
    counts = None if parts is None or by_part else counts_of(parts)
    if parts is None or (counts is None and not by_part):
        whole = Pipeline(source, ops[:cut])
        if is_endless(whole):
            raise UsageError(
                f"split would first have to run all of {whole}, which is endless. Split before the repeat."
            )
        parts = executed(whole)
        counts = counts_of(parts)
        ops = (*[op for op in ops[:cut] if isinstance(op, Window)][-1:], *ops[cut:])
    shares = list(_by_part(parts, pieces) if counts is None else _by_epoch(parts, counts, pieces, equal))
    divided = Split([[part.name for part in share] for share in shares], list(chain(*shares)))

    def source_of(number: int) -> Chosen:
        chosen = Chosen.of(source, shares[number], f"piece {number + 1} of {pieces} of {source}")
        return replace(chosen, piece=Piece(number, divided) if pieces > 1 else None)

    return [Pipeline(source_of(number), with_own_caches(ops)) for number in range(len(shares))]


def _by_part(parts: Sequence[Part], pieces: int) -> Iterator[Sequence[Part]]:
    edges = [len(parts) * piece // pieces for piece in range(pieces + 1)]
    return (parts[low:high] for low, high in pairwise(edges))


def _by_epoch(parts: Sequence[Part], counts: list[int], pieces: int, equal: bool) -> Iterator[Sequence[Part]]:
    epochs = [list(group) for _, group in groupby(range(len(parts)), lambda at: parts[at].epoch)]
    divided = (_by_sample([parts[at] for at in own], [counts[at] for at in own], pieces, equal) for own in epochs)
    for shares in zip(*divided, strict=True):
        yield [part for share in shares for part in share] or [MemoryPart(parts[0].name, Blobs(0))]


def _by_sample(parts: Sequence[Part], counts: list[int], pieces: int, equal: bool) -> Iterator[Sequence[Part]]:
    starts = list(accumulate(counts, initial=0))
    total = starts[-1] - starts[-1] % pieces * equal
    for low, high in pairwise(-(-total * piece // pieces) for piece in range(pieces + 1)):
        ranges = (range(max(low - start, 0), min(high, end) - start) for start, end in pairwise(starts))
        yield [
            part if len(places) == count else sliced(part, places)
            for part, count, places in zip(parts, counts, ranges, strict=True)
            if places
        ]
