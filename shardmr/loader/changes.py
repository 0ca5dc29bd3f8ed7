"""Holds a saved state against a loader: what differs, and where each source goes on if that is allowed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.loader.order.draws import Cursor, goes_on, rearranged
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.saved_state import Saved, SavedSource
from shardmr.run.loops.mix import Name
from shardmr.storage.commits import short_hash

_LOOSELY = "pass strict=False to go on with the samples that are left"


def names_of(shards: ShardSet) -> Sequence[Name]:
    return shards.mix.names if shards.mix else (0,)


def mix_hash(shards: ShardSet) -> str:
    mix = shards.mix
    return short_hash(mix.seed, mix.until_all, str(mix.ending).count("True"), mix.by_length)[:6] if mix else ""


def identity(
    shards: ShardSet, numbers: Sequence[int], cursor: Cursor, known: int | None = None
) -> tuple[int, str, str]:
    """How many of a source's shards are known, and their hashes. A running job's come in its own order."""
    numbers = shards.in_job_order(numbers) if cursor.arrangement.is_from_job else numbers
    known = shards.known(numbers) if known is None else known
    return known, *shards.identity(numbers, known)


def _is_same(content: str, saved: str) -> bool:
    """Either may lack its second half, which is of the shards' digests."""
    return bool(content and saved) and (content.startswith(saved) or saved.startswith(content))


def look_before_removals(saved: Saved, shards: ShardSet) -> None:
    """Have each source's shards ordered as the state knew them, if `remove` has cut some since."""
    for numbers in shards.sources:

        def is_known(numbers: Sequence[int] = numbers) -> bool:
            return any(_offset_in(own, numbers, shards, False) is not None for own in saved.sources)

        if not is_known():
            shards.go_back(numbers, is_known)


def _offset_in(own: SavedSource, numbers: Sequence[int], shards: ShardSet, needs_columns: bool) -> int | None:
    """Where the saved shards lie among a source's, if they are its first or its last."""
    for first in dict.fromkeys((0, len(numbers) - own.shards)) if own.shards <= len(numbers) else ():
        _, content, columns = identity(shards, numbers[first : first + own.shards], own.now, own.known)
        if _is_same(content, own.content) and (columns == own.columns or not needs_columns):
            return first
    return None


def difference(state: Mapping[str, Any], saved: Saved, shards: ShardSet, size: float, ranks: int) -> str | None:
    """Why a state does not name a step of this loader, if it does not. `ranks` counts those of accumulating too."""
    active, mix = [own for own in saved.sources if own.weight], shards.mix
    was, now = (
        {own.name: own.weight for own in active},
        dict(zip(names_of(shards), mix.weights if mix else [1.0], strict=False)),
    )
    if was == now and list(was) != list(now):
        return f"This state was saved with the sources in the order {list(was)}, and not {list(now)}. Use that, or {_LOOSELY}."
    if list(was.values()) != list(now.values()):
        return f"This state was saved with the mix weights {was}, and not {now}. Use those, or {_LOOSELY}."
    for own, name, numbers in zip(active, now, shards.sources, strict=True):
        found = identity(shards, numbers, own.origin, own.known)[1:] if own.shards == len(numbers) else ("", "")
        where = f" for the source {name!r}" * bool(mix)
        if not _is_same(found[0], own.content):
            return (
                f"This state was saved on other data{where}: {own.shards:,} shards that differ in name, number or content "
                f"from these {len(numbers):,}. Read the same shards, or start a new epoch here with set_epoch. If shards "
                f"were added, {_LOOSELY}."
            )
        if found[1] != own.columns:
            return (
                f"This state was saved on other data{where}: its subset or columns differ, or samples were removed. "
                f"Use the same, or {_LOOSELY}."
            )
    if saved.mix != mix_hash(shards):
        return f"This state was saved with another seed or until= for the mix. Use the same, or {_LOOSELY}."
    if state["step"] and state["global_batch_size"] != size:
        return _other_size(state["global_batch_size"], size, ranks, shards)
    times, options = shards.options.accumulate, shards.options
    are_even = options.drop_last and not options.max_total  # else how a step is shared depends on the ranks
    fits = (saved.accumulate, saved.ranks) == (times, ranks) or (
        are_even and not state["step"] * times % saved.accumulate
    )
    if state["step"] % saved.accumulate and not fits:
        return (
            f"This state was saved within a step of {saved.accumulate} batches, where accumulate={times} has no batch's end. "
            f"Save after the optimiser's step, or {_LOOSELY}."
        )
    return None


def _other_size(was: Any, size: float, ranks: int, shards: ShardSet) -> str:
    times = shards.options.accumulate
    if shards.options.max_total:
        what, cure = "max_total", f"max_total={was / ranks:g}"
    else:
        what, cure = (
            "batch size",
            f"a number of ranks that divides {was}" if was % ranks else f"batch_size={was // ranks}",
        )
        cure += f" or accumulate={was * times // size}" if was * times % size == 0 else ""
    return (
        f"This state was saved mid-epoch with a global {what} of {was}, and {ranks // times} ranks of {size / ranks:g}"
        f"{f', accumulated {times} times,' * (times > 1)} make {size}. Use {cure}, change the size between epochs, or {_LOOSELY}."
    )


def matched(
    saved: Saved, shards: ShardSet, new: Sequence[Cursor], is_mid_epoch: bool
) -> tuple[list[SavedSource | None], list[Cursor]]:
    """For each of the loader's sources, the saved one that it goes on from, and its cursor. Others start with the `new`."""
    names, left = names_of(shards), list(saved.sources)
    found: list[SavedSource | None] = [None] * len(new)
    cursors = list(new)

    # Two sources may be subsets of the same shards, so names and then subsets decide first.
    for by_name, needs_columns in ((True, False), (False, True), (False, False)):
        for at, numbers in enumerate(shards.sources):
            for own in () if found[at] else left:
                is_named = isinstance(own.name, str) and not own.name.replace("/", "").isdigit()
                is_meant = is_named and own.name == names[at] if by_name else not (is_named and own.name in names)
                if is_meant and (first := _offset_in(own, numbers, shards, needs_columns)) is not None:
                    found[at], cursors[at] = own, _going_on(own, first, numbers, new[at], shards)
                    left.remove(own)
                    break
    lost = [own for own in left if own.weight and own.name in names[: len(new)] and isinstance(own.name, str)]
    if is_mid_epoch and (lost or not any(found)):
        own = (lost or left)[0]
        raise UsageError(
            f"The {own.shards:,} shards of this state{f' for the source {own.name!r}' * bool(lost)} are not the first or the "
            "last of these. Mid-epoch, shards can only be added: list the new ones after the old. To leave some out, "
            "use subset or where. Or start a new epoch here, with set_epoch."
        )
    if not (is_mid_epoch or goes_on(shards)):
        cursors = list(new)
    return found, cursors


def _going_on(own: SavedSource, first: int, numbers: Sequence[int], new: Cursor, shards: ShardSet) -> Cursor:
    cursor = own.now
    if shards.options.is_weighted:
        return cursor
    if own.shards == len(numbers):
        return rearranged(
            cursor, new, sum(shards.run(number).length for number in numbers) if shards.mix else cursor.end
        )

    def size_of(ring: tuple[int, int]) -> int:
        return sum(shards.run(number).length for number in numbers[ring[0] : ring[0] + ring[1]])

    # The pass ends the shards that it had before it takes the new ones. Rings that it has ended or not begun merge.
    rings = [(low + first, count) for low, count in (*cursor.arrangement.rings, (0, own.shards))]
    sizes = list(map(size_of, rings))
    is_within = cursor.pending < sizes[-1]
    end, pending = min(cursor.end, sizes[-1]), cursor.pending[is_within]
    begun = sum(size < end for size in [0, *sizes[:-1]])
    ended = max(sum(size <= pending.min(initial=end) for size in sizes) - 1, 0)
    arrangement = cursor.arrangement._replace(rings=tuple(rings[ended:begun]))
    return rearranged(
        replace(cursor, arrangement=arrangement, end=end, pending=pending, starts=cursor.starts[is_within]), new, end
    )
