"""A loader's position: its epoch and step, the origin that they are counted from, and the plan that follows."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.loader import changes
from shardmr.loader.order.draws import Course, Origin, goes_on, new_cursors
from shardmr.loader.order.options import different_options
from shardmr.loader.order.plan import EpochPlan, Mark
from shardmr.loader.order.released import ReleasedEpoch
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.saved_state import FORMAT, Saved, SavedSource, check_state, not_a_state
from shardmr.run.loops.mix import Name

Plan = EpochPlan | ReleasedEpoch


@dataclass
class LoaderState:
    seed: int
    ranks: int
    """How many took the last step. Each batch of an accumulated step counts as one."""
    epoch: int = 0
    step: int = 0
    """In batches."""
    origin: Origin | None = None
    """None stands for the very start."""
    mark: Mark | None = None
    released: ReleasedEpoch | None = None
    """This epoch's plan, if an earlier release began it."""
    seen: Counter[Name] = field(default_factory=Counter)
    """Before the present plan's first step."""
    idle: list[SavedSource] = field(default_factory=list)
    """The sources that were drawn from earlier. They go on where they were if they come back."""
    _plan: tuple[object, EpochPlan] | None = None

    def plan(self, shards: ShardSet, size: float, epoch: int | None = None) -> Plan:
        if self.released and epoch in (None, self.epoch):
            return self.released
        epoch, kept = self.epoch if epoch is None else epoch, self._plan and self._plan[1]
        if self._plan and self._plan[0] == (size, epoch):
            return self._plan[1]
        origin = self.origin
        if not (origin and (epoch >= origin.epoch if goes_on(shards) else epoch == origin.epoch)):
            first = 0 if goes_on(shards) else epoch
            seed, round = (self.seed, first) if shards.options.shuffle else (0, 0)
            origin = Origin(first, 0, new_cursors(shards, size, seed, round), [0] * len(shards.sources))
        is_same = kept and kept.course.size == size and kept.course.origin[:2] == origin[:2]
        course = kept.course if kept and is_same else Course(shards, size, origin)
        plan = EpochPlan(course, epoch, self.mark if epoch == self.epoch else None)
        if epoch == self.epoch:
            self._plan = (size, epoch), plan
        return plan

    def go_to(self, epoch: int, shards: ShardSet | None, size: float) -> None:
        """Without `shards`, no step of the present epoch has been taken."""
        if shards:
            self.seen = self.seen_now(shards, size)
        if (
            self.origin and self.origin.step and epoch <= self.origin.epoch
        ):  # its epoch cannot be had again from its start
            self.origin, self._plan = None, None
        self.epoch, self.step, self.mark, self.released = epoch, 0, None, None

    def seen_now(self, shards: ShardSet, size: float) -> Counter[Name]:
        handed = self.plan(shards, size).handed_out(self.step, self.ranks) if self.step else []
        return self.seen + Counter(dict(zip(changes.names_of(shards), handed, strict=False)))

    def save(self, shards: ShardSet, size: float, step: int) -> dict[str, Any]:
        plan, times, sources = self.plan(shards, size), shards.options.accumulate, []
        if isinstance(plan, ReleasedEpoch):
            data, known = json.dumps({"released": plan.state(step // times, self.ranks), "accumulate": times}), 0
        else:
            progress, mark = plan.progress(step, self.ranks)
            origin, handed = plan.course.origin, plan.draws.handed_out(*progress[:2])
            weights = shards.mix.weights if shards.mix else [1.0]
            for at, (name, now) in enumerate(zip(changes.names_of(shards), plan.cursors(progress), strict=False)):
                numbers, used = shards.sources[at], origin.used[at]
                sources.append(SavedSource(
                    name, weights[at], len(numbers), *changes.identity(shards, numbers, origin.cursors[at]),
                    self.seen[name], used * (origin.epoch == self.epoch), handed[at], now, origin.cursors[at], used,
                ))  # fmt: skip
            start = origin.epoch, origin.step, origin.turn
            saved = Saved(
                shards.options.signature(),
                times,
                self.ranks,
                changes.mix_hash(shards),
                start,
                mark,
                sources + self.idle,
            )
            data, known = saved.as_text(), sum(own.known for own in sources)
        return {
            "format": FORMAT, "seed": self.seed, "shuffle": bool(shards.options.shuffle), "world_size": -(-self.ranks // times),
            "epoch": self.epoch, "step": step, "global_batch_size": size, "shards": len(shards.parts),
            "shards_known": known, "data": data,
        }  # fmt: skip


def loaded(state: Mapping[str, Any], shards: ShardSet, size: float, world: int, strict: bool) -> LoaderState:
    """The position in a saved state, if it makes sense for this loader. The seed comes from the state."""
    check_state(state)
    options, times = shards.options, shards.options.accumulate
    is_free = not (strict or state["step"])
    if state["shuffle"] != bool(options.shuffle) and not is_free:
        raise UsageError(f"This state was saved with shuffle={state['shuffle']}. Make the loader with that too.")
    if state["format"] < FORMAT or state["data"].startswith("{"):
        return _of_a_release(state, shards, size, world * times, strict)
    saved = Saved.of(state["data"])
    if saved.options != options.signature() and not is_free:
        raise different_options(saved.options, options.signature())
    position = LoaderState(state["seed"], saved.ranks, state["epoch"])
    changes.look_before_removals(saved, shards)
    why = changes.difference(state, saved, shards, size, world * times)
    if why and strict:
        raise UsageError(why)
    is_same_order = (saved.options, state["shuffle"], state["global_batch_size"]) == (
        options.signature(),
        bool(options.shuffle),
        size,
    )
    if why or not is_same_order:
        return _changed(position, state, saved, shards, size, world * times)
    active, (epoch, step, turn) = [own for own in saved.sources if own.weight], saved.origin
    position.origin = Origin(epoch, step, [own.origin for own in active], [own.used_at_origin for own in active], turn)
    position.step, position.mark = state["step"] * times // saved.accumulate, saved.mark
    position.idle = [own for own in saved.sources if not own.weight]
    position.seen.update({own.name: own.seen for own in position.idle})
    position.seen.update(dict(zip(changes.names_of(shards), (own.seen for own in active), strict=False)))
    return position


def _changed(
    position: LoaderState, state: Mapping[str, Any], saved: Saved, shards: ShardSet, size: float, ranks: int
) -> LoaderState:
    """A new origin, where the state stands."""
    options, is_mid_epoch = shards.options, state["step"] > 0
    seed, round = (position.seed, 0 if goes_on(shards) else position.epoch) if options.shuffle else (0, 0)
    new = new_cursors(shards, size, seed, round)
    found, cursors = changes.matched(saved, shards, new, is_mid_epoch)
    kinds = [{"weights", "balance", 'shuffle="full"'} & {*own} for own in (saved.options, options.signature())]
    if kinds[0] != kinds[1] or state["shuffle"] != bool(options.shuffle):  # the positions were in another order
        cursors = new
    for name, own in zip(changes.names_of(shards), found, strict=False):
        position.seen[name] = own.seen + own.handed if own else 0
    position.idle = [
        own._replace(weight=0, seen=own.seen + own.handed, used=0, handed=0, origin=own.now)
        for own in saved.sources
        if all(own is not other for other in found)
        and shards.mix
        and own.name not in changes.names_of(shards)[: len(new)]
    ]
    position.seen.update({own.name: own.seen for own in position.idle})
    used = [own.used + own.handed if own else 0 for own in found]
    step = -(-state["step"] // saved.accumulate)
    position.origin = Origin(position.epoch, step, cursors, used, position.seen.total())
    position.step, position.ranks = step * options.accumulate, ranks
    return position


def _of_a_release(state: Mapping[str, Any], shards: ShardSet, size: float, ranks: int, strict: bool) -> LoaderState:
    times, step = shards.options.accumulate, state["step"] * shards.options.accumulate
    if state["format"] == FORMAT:
        try:
            inner = json.loads(state["data"])
            state, step = inner["released"], state["step"] * times // inner["accumulate"]
        except (ValueError, KeyError, TypeError):
            raise not_a_state() from None
        check_state(state)
    position = LoaderState(state["seed"], state["world_size"], state["epoch"], step)
    if strict or step:
        position.released = ReleasedEpoch(state, shards, size, ranks, strict)
    return position
