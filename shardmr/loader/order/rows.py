"""Makes steps of packed rows. It is a pure function of the samples' order and lengths."""

from bisect import bisect_right
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from shardmr.loader.order.batching import START, STARTS_ROW, STOP, Batcher, Items, Steps, split_rows
from shardmr.loader.order.places import Places
from shardmr.loader.order.shuffles import joined_ranges
from shardmr.loader.order.windows import Drawn
from shardmr.ops.fitting import best_fit, row_numbers
from shardmr.ops.packing import Pack


class Left(NamedTuple):
    """The samples that wait for later steps."""

    numbers: Any
    starts: Any
    """How many items of each have been packed."""
    opened: int = 0
    """How many of the first of them were cut by the end of a row."""


def packed_steps(batcher: Batcher, drawn: Drawn, waiting: Left, is_last: bool) -> tuple[Steps, Left]:
    """The spans have the samples' numbers in place of shards. `waiting` has all the samples, in their order."""
    pack, keeps_rest = batcher.options.pack, is_last and not batcher.options.drop_last
    assert pack
    spans = np.zeros((len(waiting.numbers), STOP + 1), np.int64)
    spans[:, 0], spans[:, START], spans[:, STOP] = waiting.numbers, waiting.starts, drawn.lengths[waiting.numbers]
    spans = spans[spans[:, STOP] > spans[:, START]]
    if not pack.splits:
        rows, rest = _whole(spans, drawn.amounts, pack, batcher, is_last)
    else:
        rows, rest, opened = spans[:0], spans, 0
        if batcher.options.shuffle:
            rows, rest, opened = _in_lanes(spans, waiting.opened, pack.length, int(batcher.size))
        if not (is_last or not batcher.options.shuffle):
            items = Items.of(rows)
            bounds = np.arange(0, items.size, int(batcher.size))[:, None] + [0, int(batcher.size)]
            return Steps(items, np.arange(items.size), bounds), Left(rest[:, 0], rest[:, START], opened)
        full, rest = split_rows(rest, pack.length)
        rows, rest = (
            (np.concatenate([rows, full, rest]), rest[:0]) if keeps_rest else (np.concatenate([rows, full]), rest)
        )
    steps, left = batcher.batches(items := Items.of(rows), keeps_rest)
    rest = np.concatenate([items.take(left[: len(left) * (not keeps_rest)]).places, rest])
    numbers, firsts = np.unique(rest[:, 0], return_index=True)
    in_order = np.argsort(firsts)
    return steps, Left(numbers[in_order], rest[firsts[in_order], START])


def _whole(spans: Places, amounts: Any, pack: Pack, batcher: Batcher, is_last: bool) -> tuple[Places, Places]:
    """Rows of whole samples, and the samples of the emptiest, which may find company later."""
    if not len(spans):
        return spans, spans
    if pack.limits:
        numbers = row_numbers(np.column_stack([spans[:, STOP], amounts[spans[:, 0]]]), pack.room)
        is_later = (numbers >= numbers.max() - 1) & (not is_last)
    else:
        numbers = best_fit(spans[:, STOP], pack.length)
        is_later = (numbers == np.bincount(numbers, spans[:, STOP]).argmin()) & (not is_last)
    rest, spans, numbers = spans[is_later], spans[~is_later], numbers[~is_later]
    spans = spans[order := np.argsort(numbers, kind="stable")]
    spans[:, STARTS_ROW] = np.diff(numbers[order], prepend=-1) != 0
    rows = Items.of(spans)
    if not (batcher.options.shuffle and len(spans)):
        return spans, rest
    sums = np.add.reduceat(batcher.sources[spans[:, 0]] * spans[:, STOP], rows.edges[:-1])
    return rows.take(batcher.spread(sums / np.add.reduceat(spans[:, STOP], rows.edges[:-1]))).places, rest


def _in_lanes(spans: Places, opened: int, length: int, size: int) -> tuple[Places, Places, int]:
    """The rows of as many whole steps as can be filled, the rest, and how many of that are `opened`.

    A sample that is cut by the end of a row goes on in a row of the next step, so that no step is all of one long sample.
    """
    sizes = spans[opened:, STOP] - spans[opened:, START]
    ends, firsts, stops = np.cumsum([0, *sizes]).tolist(), spans[:, START].tolist(), spans[:, STOP].tolist()
    queue, fresh = deque((at, firsts[at]) for at in range(opened)), 0
    rows: list[tuple[int, int, int, int, int, int]] = []
    """Each row's open sample with its start and stop, and then the range of its new samples with the last one's stop."""
    while True:
        before, ready = (list(queue), fresh, len(rows)), len(queue)
        for lane in range(size):
            at, start = queue.popleft() if lane < ready else (0, stops[0] if stops else 0)
            stop = min(stops[at], start + length) if stops else 0
            if room := length - (stop - start):
                last = bisect_right(ends, ends[fresh] + room - 1, fresh)
                if last == len(ends):
                    break
                cut = stops[opened + last - 1] - (ends[last] - ends[fresh] - room)
                rows.append((at, start, stop, fresh, last, cut))
                at, stop, fresh = opened + last - 1, cut, last
            else:
                rows.append((at, start, stop, fresh, fresh, 0))
            if stop < stops[at]:
                queue.append((at, stop))
        else:
            continue
        break
    waiting, fresh, count = before
    rest = spans[[*(at for at, _ in waiting), *range(opened + fresh, len(spans))]]
    rest[: len(waiting), START] = [start for _, start in waiting]
    return _spans_of(spans, np.array(rows[:count], np.int64).reshape(-1, 6), opened), rest, len(waiting)


def _spans_of(spans: Places, rows: Any, opened: int) -> Places:
    old, start, stop, low, high, cut = rows.T
    has_old = stop > start
    counts = has_old + high - low
    firsts, numbers = np.cumsum(counts) - counts, joined_ranges(opened + low - has_old, counts)
    numbers[firsts[has_old]] = old[has_old]
    found = spans[numbers]
    found[firsts, STARTS_ROW] = 1
    found[firsts[has_old], START], found[firsts[has_old], STOP] = start[has_old], stop[has_old]
    found[(firsts + counts - 1)[high > low], STOP] = cut[high > low]
    return found
