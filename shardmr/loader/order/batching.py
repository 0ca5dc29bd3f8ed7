"""Makes batches by bucket or by length. It is a pure function of the samples' order and columns."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import UsageError
from shardmr.loader.order.options import OrderOptions
from shardmr.loader.order.places import Places
from shardmr.loader.order.shuffles import evenly_shuffled, joined_ranges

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
        return Items(self.places[joined_ranges(self.edges[numbers], sizes)], edges=np.append(0, np.cumsum(sizes)))


class Steps(NamedTuple):
    """Global batches, each a stretch of `order`."""

    items: Items
    order: Any
    bounds: Any
    endings: Sequence[tuple[Any, Any, bool]] = ()
    """After the others come, for each bucket, its last full batch if it has one, and its short one. Each entry has
    those two, and whether it stands for the short one."""

    @property
    def length(self) -> int:
        return len(self.bounds) + len(self.endings)

    def numbers(self, step: int, world: int, pads: bool) -> tuple[Any, bool]:
        """The items of a step, and whether it is a short one. A short step borrows, so that each rank has an item."""
        if step < len(self.bounds):
            return self.order[slice(*self.bounds[step])], False
        full, short, is_short = self.endings[step - len(self.bounds)]
        kept = 0 if full is None else len(full) - (0 if pads else max(world - len(short), 0))
        if not pads and (len(short) if full is None else kept) < world:
            raise too_few_for_ranks(len(short), world)
        if not is_short:
            return full[:kept], False
        return (short if full is None else np.concatenate([full[kept:], short])), True


def too_few_for_ranks(count: int, world: int) -> UsageError:
    return UsageError(
        f"A last batch has {count} samples for {world} ranks, and no other can spare some. Pass pad_last=True."
    )


@dataclass
class Batcher:
    options: OrderOptions
    size: float
    """The global batch size, or the global `max_total`."""
    seed: int
    sources: Any = None
    """The number of each sample's."""

    def batches(self, items: Items, keeps_rest: bool) -> tuple[Steps, Any]:
        """The steps, and the items that are left for later ones."""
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
            if keeps_rest and len(rest):
                endings += [(held, rest, False)] * (held is not None) + [(held, rest, True)]
            left += [rest] if held is None else [held, rest]
            orders.append(order)
            bounds.append(full + passed)
            passed += len(order)
        order, steps = np.concatenate(orders), np.concatenate(bounds)
        if self.options.length and self.options.shuffle:
            steps = steps[self._order_of(order, steps)]
        elif len(buckets) > 1:  # in the order in which they fill, so that neighbours in a shard are read together
            steps = steps[np.argsort(order[steps[:, 1] - 1])]
        return Steps(items, order, steps, endings), np.concatenate(left)

    def _order_of(self, order: Any, steps: Any) -> Any:
        """Of batches that are sorted by length."""
        return self.spread(np.cumsum(np.append(0, self.sources[order]))[steps] @ [-1, 1] / (steps @ [-1, 1]))

    def spread(self, mean_sources: Any) -> Any:
        """An order of batches or rows in which any few have all sources, and among those of one source, all lengths."""
        return np.argsort(mean_sources, kind="stable")[evenly_shuffled(len(mean_sources), self.seed)]

    def _pivot(self, lengths: Any) -> int:
        """Where the samples that fill no batch lie. More short ones go into a batch, so fewer pivots fall among them."""
        ends = np.cumsum(lengths)
        return int(ends.searchsorted(ends[-1:].sum() * (self.seed % 2**32) / 2**32))

    def _cut(self, own: Any, lengths: Any, keeps_rest: bool) -> tuple[Any, Any, Any]:
        """One bucket's items in an order, the bounds of the full batches in that, and the items that are left."""
        size = int(self.size)
        used = len(own) if self.options.max_total else len(own) - len(own) % size
        if self.options.length:  # what is left over must not always be the shortest
            ordered = own if keeps_rest else own[:used]
            own = np.concatenate([ordered[_longest_first(lengths[ordered])], own[len(ordered) :]])
        if not self.options.max_total:
            return own, np.arange(0, used, size)[:, None] + [0, size], own[used:]
        pivot = len(own) if keeps_rest else self._pivot(lengths[own])
        bounds, rest = _within_budget(np.maximum(lengths[own], self.size / _LARGEST_BATCH), self.size, pivot)
        return own, bounds, own[rest]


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


def split_rows(spans: Places, length: int) -> tuple[Places, Places]:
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
