"""Makes batches by bucket, by length or of packed rows. It is a pure function of the samples' order and columns.

Samples come in stretches of up to half a million. What does not fill a batch moves on to the next stretch.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import UsageError
from shardmr.common.seeds import seed_of
from shardmr.loader.order.options import OrderOptions
from shardmr.loader.order.schedule import Places, permutation
from shardmr.ops.packing import Pack, best_fit

STRETCH_SAMPLES = 2**19
_STRETCH_ROWS = 2**19
_LARGEST_BATCH = 2**20
STARTS_ROW, START, STOP = 3, 4, 5


class Items(NamedTuple):
    """What batches are made of: samples, or packed rows."""

    places: Places
    lengths: Any = None
    buckets: Any = None
    edges: Any = None
    """For rows, where the spans of each start in `places`, and where the last one's end."""

    @property
    def size(self) -> int:
        return len(self.places) if self.edges is None else len(self.edges) - 1

    @classmethod
    def of(cls, places: Places) -> "Items":
        if places.shape[1] <= STARTS_ROW:
            return cls(places)
        return cls(places, edges=np.append(np.flatnonzero(places[:, STARTS_ROW]), len(places)))

    def take(self, numbers: Any) -> "Items":
        if self.edges is None:
            return Items(self.places[numbers], *(None if values is None else values[numbers] for values in self[1:]))
        sizes = self.edges[numbers + 1] - self.edges[numbers]
        edges = np.append(0, np.cumsum(sizes))
        return Items(
            self.places[np.repeat(self.edges[numbers] - edges[:-1], sizes) + np.arange(edges[-1])], edges=edges
        )

    def after(self, earlier: "Items | None") -> "Items":
        if earlier is None:
            return self
        both = (
            None if own is None else np.concatenate([old, own]) for old, own in zip(earlier[:3], self[:3], strict=True)
        )
        return Items(*both) if self.edges is None else Items.of(next(both))  # type: ignore[arg-type]


class Steps(NamedTuple):
    """Global batches, each a stretch of `order`."""

    items: Items
    order: Any
    bounds: Any
    endings: Sequence[tuple[Any, Any]] = ()
    """After the others come, for each bucket, its last full batch if it has one, and its short one."""

    @property
    def length(self) -> int:
        return len(self.bounds) + sum(1 + (full is not None) for full, _ in self.endings)

    def numbers(self, step: int, world: int, pads: bool) -> tuple[Any, bool]:
        """The items of a step, and whether it is a short one. A short step borrows, so that each rank has an item."""
        if step < len(self.bounds):
            return self.order[slice(*self.bounds[step])], False
        step -= len(self.bounds)
        for full, short in self.endings:
            if (step := step - 1 - (full is not None)) < 0:
                kept = 0 if full is None else len(full) - (0 if pads else max(world - len(short), 0))
                if not pads and (len(short) if full is None else kept) < world:
                    raise too_few_for_ranks(len(short), world)
                if step == -2:
                    return full[:kept], False
                return (short if full is None else np.concatenate([full[kept:], short])), True
        raise IndexError(step)


def too_few_for_ranks(count: int, world: int) -> UsageError:
    return UsageError(
        f"A last batch has {count} samples for {world} ranks, and no other can spare some. Pass pad_last=True."
    )


@dataclass
class Batcher:
    """One epoch's. Give it the stretches in order."""

    options: OrderOptions
    size: float
    """The global batch size, or the global `max_total`."""
    seed: int
    _left: Items | None = None
    _unfinished_row: Places | None = None

    def steps(self, samples: Items, is_last: bool) -> Iterator[Steps]:
        pack = self.options.pack
        pieces = max(int(samples.lengths.sum()) // (pack.length * _STRETCH_ROWS), 1) if pack else 1
        for low, high in pairwise(samples.size * edge // pieces for edge in range(pieces + 1)):
            self.seed, ends = seed_of(self.seed), is_last and high == samples.size
            items = self._rows(pack, samples.take(slice(low, high)), ends) if pack else samples
            yield self._batches(items.after(self._left), ends and not self.options.drop_last)

    def _batches(self, items: Items, keeps_rest: bool) -> Steps:
        buckets = [np.arange(items.size)]
        if items.buckets is not None:
            numbers = np.unique(items.buckets, return_inverse=True)[1]
            by_bucket = np.argsort(numbers.astype(np.min_scalar_type(numbers.max(initial=0))), kind="stable")
            buckets = np.split(by_bucket, np.cumsum(np.bincount(numbers))[:-1])
        orders, bounds, left, endings, passed = [], [], [], [], 0
        for own in buckets:
            order, full, rest = self._cut(own, items.lengths, keeps_rest)
            held = None
            if len(full) and not self.options.drop_last and (len(rest) or not keeps_rest):
                held, full = order[slice(*full[-1])], full[:-1]  # for the short batch to borrow from
            endings += [(held, rest)] * (keeps_rest and len(rest) > 0)
            left += [rest] if held is None else [held, rest]
            orders.append(order)
            bounds.append(full + passed)
            passed += len(order)
        order, steps, self._left = np.concatenate(orders), np.concatenate(bounds), items.take(np.concatenate(left))
        if self.options.length and self.options.shuffle:
            steps = steps[permutation(len(steps), self.seed)]
        elif len(buckets) > 1:  # in the order in which they fill, so that neighbours in a shard are read together
            steps = steps[np.argsort(order[steps[:, 1] - 1])]
        return Steps(items, order, steps, endings)

    def _cut(self, own: Any, lengths: Any, keeps_rest: bool) -> tuple[Any, Any, Any]:
        """One bucket's items in an order, the bounds of the full batches in that, and the items that are left."""
        size = int(self.size)
        used = len(own) if self.options.max_total else len(own) - len(own) % size
        if self.options.length:  # what is left over must not always be the shortest
            ordered = own if keeps_rest else own[:used]
            own = np.concatenate([ordered[_longest_first(lengths[ordered])], own[len(ordered) :]])
        if not self.options.max_total:
            return own, np.arange(0, used, size)[:, None] + [0, size], own[used:]
        pivot = len(own) if keeps_rest else self.seed % (len(own) + 1)
        bounds, rest = _within_budget(np.maximum(lengths[own], self.size / _LARGEST_BATCH), self.size, pivot)
        return own, bounds, own[rest]

    def _rows(self, pack: Pack, samples: Items, is_last: bool) -> Items:
        spans = np.zeros((samples.size, STOP + 1), np.int64)
        spans[:, :STARTS_ROW], spans[:, STOP] = samples.places, samples.lengths
        spans = spans[samples.lengths > 0]
        if pack.splits:
            spans = spans if self._unfinished_row is None else np.concatenate([self._unfinished_row, spans])
            spans, self._unfinished_row = _split(spans, pack.length)
            spans = np.concatenate([spans, self._unfinished_row]) if is_last and not self.options.drop_last else spans
        else:
            numbers = best_fit(spans[:, STOP], pack.length)
            spans = spans[order := np.argsort(numbers, kind="stable")]
            spans[:, STARTS_ROW] = np.diff(numbers[order], prepend=-1) != 0
        rows = Items.of(spans)
        return rows.take(permutation(rows.size, self.seed)) if self.options.shuffle else rows


def _longest_first(lengths: Any) -> Any:
    small = lengths.clip(0, 2**16 - 1).astype(np.uint16)  # these sort several times as fast
    return np.argsort(~small if np.array_equal(small, lengths) else -lengths, kind="stable")


def _within_budget(lengths: Any, budget: float, pivot: int) -> tuple[Any, slice]:
    """Cut falling lengths into batches, from both ends towards the pivot. What is left there would fit one more."""
    bounds, low, high, length = [], 0, len(lengths), lengths.item
    slack = budget * (1 + 1e-12)
    while low < min(pivot, high) and low + (count := int(slack / length(low))) <= high:
        bounds.append((low, low := low + count))
    while low < high and (high - low) * length(low) > slack:
        most = min(int(slack / length(high - 1)), high - low)
        count = bisect_right(range(1, most + 1), slack, key=lambda count: count * length(high - count))
        bounds.append((high - count, high))
        high -= count
    return np.array(bounds, np.int64).reshape(-1, 2), slice(low, high)


def _split(spans: Places, length: int) -> tuple[Places, Places]:
    """Lay spans end to end, and cut them every `length` items: the spans of the full rows, and those after them."""
    sizes = spans[:, STOP] - spans[:, START]
    begins = np.cumsum(sizes) - sizes
    first_rows = begins // length
    pieces = (begins + sizes - 1) // length - first_rows + 1
    owners = np.repeat(np.arange(len(spans)), pieces)
    row_begins = (np.arange(len(owners)) + (first_rows - np.cumsum(pieces) + pieces)[owners]) * length
    cut, within = spans[owners], row_begins - begins[owners]
    cut[:, STARTS_ROW] = within >= 0
    cut[:, STOP] = np.minimum(cut[:, STOP], cut[:, START] + within + length)
    cut[:, START] += np.maximum(within, 0)
    full = np.searchsorted(row_begins, sizes.sum() // length * length)
    return cut[:full], cut[full:]
