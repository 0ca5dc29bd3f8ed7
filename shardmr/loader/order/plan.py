"""The steps of one epoch. It is pure arithmetic, so any process can work out any step.

The epoch's draws are taken in *blocks*, and each block is cut into steps: as they come, by their columns, or into packed
rows. What fills no step waits for the next block. Saved states name a step of this, so any change needs a new format.

A *step* here is a global batch. With `accumulate`, each rank gets several batches of it, as if it were several ranks.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.seeds import seed_of
from shardmr.loader.order.batching import STARTS_ROW, STOP, Batcher, Items, Steps, too_few_for_ranks
from shardmr.loader.order.draws import NONE, Course, Cursor, Draws, Taken
from shardmr.loader.order.places import FetchGroup, Places, real_of_batches
from shardmr.loader.order.rows import Left, packed_steps
from shardmr.loader.order.shuffles import GOLDEN, joined_ranges
from shardmr.loader.order.source_order import Check, groups_of
from shardmr.loader.order.windows import lane_shape

_SORTED_STEPS, _LEAST_STEPS = 512, 32
_BLOCK_SAMPLES, _MOST_SAMPLES, _WHOLE_SAMPLES = 2**14, 2**19, 2**12
_FETCHED_STEPS = 64


class Mark(NamedTuple):
    """The start of a block: its step, the number of draws before it, and those of them that wait."""

    step: int
    drawn: int
    waiting: Left = Left(NONE, NONE)


class _Block(NamedTuple):
    mark: Mark
    steps: Steps
    """Its items' places have the samples' rows in `taken`."""
    numbers: Any
    taken: Taken
    next: Mark
    is_last: bool


class Progress(NamedTuple):
    """What has been handed out: so many draws, but for the pending, of which some have `starts` items packed."""

    drawn: int
    pending: Any = NONE
    starts: Any = NONE


class EpochPlan:
    """Any thread may use it."""

    def __init__(self, course: Course, epoch: int, mark: Mark | None = None) -> None:
        """A `mark` of an earlier plan spares working out the blocks before it."""
        self.course, self._options, self._size = course, course.shards.options, course.size
        self.draws, self._times = Draws(course, epoch), course.shards.options.accumulate
        self.first_step = course.origin.step * (epoch == course.origin.epoch)
        self._seed = seed_of([own.arrangement[:2] for own in course.origin.cursors], epoch - course.origin.epoch)
        self._marks = {own.step: own for own in (mark, Mark(self.first_step, 0)) if own}
        self._latest: _Block | None = None

    def samples(self) -> int:
        course = self.course
        if course.is_one_pass:
            return sum(map(course.shards.count, course.shards.sources[0]))
        return round(course.length(False))

    def length(self, rank: int, world: int) -> int:
        """In batches."""
        self.course.shards.check_complete()
        options, size, ranks = self._options, int(self._size), world * self._times
        if not options.regroups:
            steps, left = divmod(len(self.draws), size)
            is_even = options.pad_last or (steps and size > ranks)
            last = (
                0
                if options.drop_last or not left
                else self._times
                if is_even
                else len(range(rank, min(left, ranks), world))
            )
            return (self.first_step + steps) * self._times + last
        if options.pack and options.pack.splits and options.drop_last:
            return (self.first_step + self._items() // options.pack.length // size) * self._times
        for block in self._blocks(2**62, lambda: None):
            for step in range(len(block.steps.bounds), block.steps.length):
                block.steps.numbers(step, ranks, options.pad_last)  # which raises if ranks would fall out of step
        return block.next.step * self._times

    def groups(self, rank: int, world: int, start: int, earlier_world: int, check: Check) -> Iterator[FetchGroup]:
        """One rank's batches from `start` on. `earlier_world` ranks took the step before, counting those of accumulating."""
        options, times, ranks = self._options, self._times, world * self._times
        first = max(start // times, self.first_step)
        for block in self._blocks(first, check):
            steps, offset, together = block.steps, block.mark.step, self._fetched_together(block)
            for low in range(max(first - offset, 0), steps.length, together):
                own, real, sizes = list[Places](), dict[int, int](), dict[int, int]()
                for step in range(low, min(low + together, steps.length)):
                    numbers, is_short = self._numbers(steps, step, ranks)
                    if is_short and offset + step == first:
                        numbers = self._numbers(steps, step, earlier_world)[0]
                    if is_short and options.pad_last:
                        real[offset + step] = len(numbers)
                        numbers = np.resize(
                            numbers, len(numbers) + -len(numbers) % ranks if options.max_total else int(self._size)
                        )
                        sizes[offset + step] = len(numbers) // times
                    if len(numbers) < ranks and options.regroups:
                        raise too_few_for_ranks(len(numbers), ranks)
                    shares = (_share(numbers, at * world + rank, ranks) for at in range(times))
                    own += [self._places(block, share) for share in shares if len(share)]
                passed = max(start - (offset + low) * times, 0)
                if own[passed:]:
                    yield FetchGroup(
                        (offset + low) * times + passed, own[passed:], block.taken.open_shards,
                        real=real_of_batches(real, times, sizes.__getitem__), is_dense=self._is_dense,
                    )  # fmt: skip

    def progress(self, batches: int, ranks: int) -> tuple[Progress, Mark]:
        """After so many batches, the last of which was of a step in `ranks` shares. The mark is that of its block."""
        (step, within), options = divmod(batches, self._times), self._options
        if step < self.first_step or (step, within) == (self.first_step, 0):
            return Progress(0), Mark(self.first_step, 0)
        if not (options.regroups or within) and (options.drop_last or ranks == 1):
            count = (step - self.first_step) * int(self._size)
            return Progress(count if options.drop_last or self._has(count) else len(self.draws)), Mark(
                self.first_step, 0
            )
        block = self._block_of(step - (not within))
        steps, done = block.steps, min(step - block.mark.step, block.steps.length)
        bounds = steps.bounds[:done]
        handed = [steps.order[joined_ranges(bounds[:, 0], bounds[:, 1] - bounds[:, 0])]]
        handed += [self._numbers(steps, at, ranks)[0] for at in range(len(bounds), done)]
        if within:
            numbers, is_short = self._numbers(steps, done, ranks)
            padded = np.resize(numbers, len(numbers) + -len(numbers) % ranks if options.max_total else int(self._size))
            handed += [
                _share(padded if is_short and options.pad_last else numbers, at, ranks)
                for at in range(within * ranks // self._times)
            ]
        spans, starts = steps.items.take(np.concatenate(handed)).places, block.taken.starts.copy()
        if options.pack:
            np.maximum.at(starts, spans[:, 0], spans[:, STOP])
            is_pending = starts < block.taken.drawn.lengths
        else:
            is_pending = np.bincount(spans[:, 0], minlength=len(starts)) == 0
        rows = np.flatnonzero(is_pending)
        rows = rows[np.argsort(block.numbers[rows])]
        mark = block.mark if options.regroups else Mark(self.first_step, 0)
        return Progress(block.next.drawn, block.numbers[rows], starts[rows]), mark

    def cursors(self, progress: Progress) -> list[Cursor]:
        return self.draws.cursors_after(*progress)

    def handed_out(self, batches: int, ranks: int) -> list[int]:
        """The samples of each source since the epoch's start, or since the origin."""
        return self.draws.handed_out(*self.progress(batches, ranks)[0][:2])

    @property
    def _is_dense(self) -> bool:
        options = self._options
        return not (self.course.shards.selects or options.is_full or options.regroups)

    def _has(self, count: int) -> bool:
        """Whether there are so many draws. The last of them is waited for, and no later one."""
        return self.draws.reach(count - 1, lambda: None)[0] >= count

    def _numbers(self, steps: Steps, step: int, ranks: int) -> tuple[Any, bool]:
        """Without buckets, ranks end unevenly where they cannot all have a sample."""
        if step >= len(steps.bounds) and not self._options.regroups:
            full, short, is_short = steps.endings[step - len(steps.bounds)]
            if full is None or len(full) == ranks:
                return short if is_short else full, is_short
        return steps.numbers(step, ranks, self._options.pad_last)

    def _places(self, block: _Block, numbers: Any) -> Places:
        if not self._options.pack:
            return block.taken.drawn.places[numbers]
        spans = block.steps.items.take(numbers).places
        spans[:, :STARTS_ROW] = block.taken.drawn.places[spans[:, 0]]
        return spans

    def _fetched_together(self, block: _Block) -> int:
        if not (self._options.regroups and block.steps.length):
            return block.steps.length or 1
        run = self.course.shards.run(int(block.taken.drawn.places[0, 0]))
        samples = -(-len(block.steps.items.places) // block.steps.length)
        return min(math.prod(lane_shape(samples, run.bytes / run.length)), _FETCHED_STEPS)

    def _items(self) -> int:
        """The length of all that is packed."""
        course, count, total = self.course, len(self.draws), 0
        if course.is_one_pass and not course.origin.cursors[0].end:
            return int(sum(course.shards.totals(number).length for number in course.shards.sources[0]))
        for low in range(0, count, _MOST_SAMPLES):
            taken = self.draws.at(np.arange(low, min(low + _MOST_SAMPLES, count)), lambda: None)
            total += int((taken.drawn.lengths - taken.starts).sum())
        return total

    # Blocks

    def _block_of(self, step: int) -> _Block:
        if (block := self._latest) is None or not block.mark.step <= step < block.next.step:
            blocks = self._blocks(step, lambda: None)
            block = self._latest = next(own for own in blocks if step < own.next.step or own.is_last)
        return block

    def _blocks(self, step: int, check: Check) -> Iterator[_Block]:
        """From one that starts at this step or before."""
        if self._options.regroups:
            steps = sorted(self._marks.copy())
            mark = self._marks[steps[bisect_right(steps, step) - 1]]
        else:  # a short last step may borrow from the one before
            step = max(step - (not self._options.drop_last), self.first_step)
            mark = Mark(step, (step - self.first_step) * int(self._size))
        while True:
            check()
            yield (block := self._regrouped(mark, check) if self._options.regroups else self._as_they_come(mark, check))
            if block.is_last:
                return
            mark = block.next
            if self._options.regroups:
                self._marks.setdefault(mark.step, mark)

    def _as_they_come(self, mark: Mark, check: Check) -> _Block:
        size, held, end, is_last = int(self._size), not self._options.drop_last, mark.drawn, False
        while not is_last and (end - mark.drawn) // size <= held:
            end, is_last = self.draws.reach(end, check)
        count, left = divmod(max(end - mark.drawn, 0), size)
        count, left = (count, left * held) if is_last else (count - held, 0)
        numbers = np.arange(mark.drawn, mark.drawn + count * size + left)
        taken, order = self.draws.at(numbers, check), np.arange(len(numbers))
        if self._options.shuffle and count:
            order[: count * size] = _by_lane(taken, mark.step, count, size)
        bounds, endings = np.arange(0, count * size, size)[:, None] + [0, size], []
        if left:
            full, short = order[slice(*bounds[-1])] if count else None, order[-left:]
            bounds, endings = bounds[:-1], [(full, short, False)] * (count > 0) + [(full, short, True)]
        steps = Steps(Items(np.arange(len(numbers))[:, None]), order, bounds, endings)
        return _Block(mark, steps, numbers, taken, Mark(mark.step + steps.length, mark.drawn + len(numbers)), is_last)

    def _regrouped(self, mark: Mark, check: Check) -> _Block:
        options, (waiting, starts, opened) = self._options, mark.waiting
        wanted, end, is_last = mark.drawn + max(self._block_samples(), len(waiting)), mark.drawn, False
        while not is_last and end < wanted:
            end, is_last = self.draws.reach(end, check) if self.course.is_one_pass else (len(self.draws), True)
            if self.draws.ends_growing_window(end) and end - mark.drawn >= len(waiting):
                break  # so as not to wait for more of a running job
        end, is_last = min(end, wanted), is_last and end <= wanted
        numbers = np.concatenate([waiting, np.arange(mark.drawn, end)])
        taken, rows = self.draws.at(numbers, check), np.arange(len(numbers))
        taken.starts[: len(waiting)] = starts
        batcher = Batcher(options, self._size, seed_of(self._seed, mark.drawn), taken.sources)
        if options.pack:
            mix = self.course.shards.mix
            if mix and mix.by_length and len(numbers) > opened:
                rows[opened:] = opened + _by_items(
                    taken.sources[opened:], (taken.drawn.lengths - taken.starts)[opened:]
                )
            steps, left = packed_steps(batcher, taken.drawn, Left(rows, taken.starts[rows], opened), is_last)
        else:
            items = Items(rows[:, None], taken.drawn.lengths, taken.drawn.buckets)
            steps, rest = batcher.batches(items, is_last and not options.drop_last)
            left = Left(np.sort(rest), 0 * rest)
        following = Mark(mark.step + steps.length, end, left._replace(numbers=numbers[left.numbers]))
        return _Block(mark, steps, numbers, taken, following, is_last)

    def _block_samples(self) -> int:
        options, course = self._options, self.course
        if options.pack:
            return _BLOCK_SAMPLES if options.pack.splits else max(_WHOLE_SAMPLES, _LEAST_STEPS * int(self._size))
        step = (
            course.origin.cursors[0].arrangement.layout.width / course.weights[0] if options.max_total else self._size
        )
        most = min(max(_SORTED_STEPS * step * (1 + 7 * bool(options.max_total)), _BLOCK_SAMPLES), _MOST_SAMPLES)
        if options.length and course.shards.mix:  # sorting would bring a small source's repeats together
            shortest = min(count / weight for count, weight in zip(course.counts, course.weights, strict=True))
            most = min(most, max(shortest, _LEAST_STEPS * step))
        return math.ceil(most)


def _share(numbers: Any, rank: int, ranks: int) -> Any:
    """As `np.array_split`."""
    size, longer = divmod(len(numbers), ranks)
    return numbers[rank * size + min(rank, longer) : (rank + 1) * size + min(rank + 1, longer)]


def _by_lane(taken: Taken, first: int, steps: int, size: int) -> Any:
    """Each step's samples in an order in which a lane keeps to about one place, and each source lies evenly."""
    keys, sources = (own[: steps * size].reshape(steps, size) for own in (taken.drawn.lanes, taken.sources))
    order = np.argsort(sources + keys, axis=1, kind="stable") + np.arange(steps)[:, None] * size
    if not sources.any():
        return order.ravel()
    # Each source takes evenly spaced places among those that are left, from a start that moves on with each step.
    owners, phases = np.full((steps, size), -1), np.arange(first, first + steps)[:, None] * GOLDEN
    for source in np.unique(sources).tolist():
        ranks, count = np.cumsum(is_free := owners < 0, axis=1), (sources == source).sum(1, keepdims=True)
        free = np.maximum(ranks[:, -1:], 1)
        start = (phases * (source + 1) % 1 * free).astype(np.int64)
        owners[is_free & ((ranks * count + start) % free < count)] = source
    placed = np.empty_like(order)
    np.put_along_axis(placed, np.argsort(owners, axis=1, kind="stable"), order, 1)
    return placed.ravel()


def _by_items(sources: Any, lengths: Any) -> Any:
    """The samples in an order in which each source's items, and not its samples, lie evenly."""
    times = np.zeros(len(sources))
    for _, rows in groups_of(sources):
        times[rows] = (np.cumsum(lengths[rows]) - lengths[rows] / 2) / max(lengths[rows].sum(), 1)
    return np.argsort(times, kind="stable")
