"""A loader's position, and its saved form. docs/formats.md describes that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.loader.order.plan import Earlier, EpochPlan
from shardmr.loader.order.shard_set import ShardSet

FORMAT = 2
_POSITION = ("seed", "shuffle", "world_size", "epoch", "step")
_PLAN = ("global_batch_size", "shards", "shards_known", "data")
_LOOSELY = "pass strict=False to go on with the samples that are left"


@dataclass
class LoaderState:
    seed: int
    shuffle: bool
    world_size: int
    """The number of ranks that took the last step."""
    epoch: int = 0
    step: int = 0
    changes: Sequence[Mapping[str, Any]] = ()
    """The states from which this epoch went on in another way."""
    earlier: Earlier | None = None
    """The last of those, as a plan."""

    def go_to(self, epoch: int) -> None:
        self.epoch, self.step, self.changes, self.earlier = epoch, 0, (), None

    def save(self, shards: ShardSet, size: float) -> dict[str, Any]:
        known = shards.known()
        state = {
            "format": 1, **{name: getattr(self, name) for name in _POSITION}, "global_batch_size": size,
            "shards": len(shards.parts), "shards_known": known, "data": shards.identity(known),
        }  # fmt: skip
        if shards.mix:
            state["mix"] = {"weights": list(shards.mix.weights), "shards": shards.sizes}
        if (options := _options(shards)) or self.changes:
            state |= {"format": 2, "options": options, "changes": list(self.changes)}
        return state

    def loaded(
        self, state: Mapping[str, Any], shards: ShardSet, size: float, world: int, strict: bool
    ) -> "LoaderState":
        """The position in a saved state, if it makes sense for this loader. The seed comes from the state."""
        saved = _parsed(state)
        if not (strict or saved.step):
            return replace(saved, shuffle=self.shuffle, changes=())
        if saved.shuffle != self.shuffle:
            raise UsageError(f"This state was saved with shuffle={saved.shuffle}. Make the loader with that too.")
        if (options := state.get("options", [])) != _options(shards):
            was, now = (
                ", ".join(own).replace("columns", "a subset or columns") or "no option that changes the order"
                for own in (options, _options(shards))
            )
            raise UsageError(
                f"This state was saved with {was}, and the loader has {now}. Make them agree, or change them between "
                "epochs, with strict=False."
            )
        if why := _difference(state, shards, size, world):
            if strict:
                raise UsageError(why)
            if shards.options.pack and shards.options.pack.splits:
                raise UsageError(f"{shards.options.pack} has begun many samples, so it can change only between epochs.")
            saved.changes = [
                *saved.changes,
                {name: state[name] for name in ("world_size", "step", *_PLAN, "mix") if name in state},
            ]
        saved.earlier = _rebuilt(saved.changes, shards, saved)
        return saved


def _options(shards: ShardSet) -> list[str]:
    return [
        *shards.options.signature(),
        *["each_rank"] * bool(shards.mix and shards.mix.each_rank),
        *["columns"] * shards.selects,
    ]


def _parsed(state: Mapping[str, Any]) -> LoaderState:
    if isinstance(state, Mapping) and isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise UsageError(f"This loader state has format {state['format']}, from a newer shardmr. Upgrade shardmr.")
    try:
        saved = LoaderState(*(state[name] for name in _POSITION))
        size, shards, known, _ = (state[name] for name in _PLAN)
        if min(saved.epoch, saved.step, saved.world_size - 1, known, shards - known) < 0 or size <= 0:
            raise TypeError
    except (KeyError, TypeError, IndexError):
        raise UsageError("This is not a loader's state. Pass what loader.state_dict() returned.") from None
    return replace(saved, changes=list(state.get("changes", ())))


def _is_on(state: Mapping[str, Any], shards: ShardSet) -> bool:
    return state["shards"] == len(shards.parts) and state["data"] == shards.identity(state["shards_known"])


def _difference(state: Mapping[str, Any], shards: ShardSet, size: float, world: int) -> str | None:
    """Why a state does not name a step of this loader's plan, if it does not."""
    if shards.mix and "mix" in state and (was := state["mix"]["weights"]) != list(shards.mix.weights):
        return f"This state was saved with the mix weights {was}, and not {list(shards.mix.weights)}. Use those, or {_LOOSELY}."
    if not _is_on(state, shards):
        also = ", or in their subset or columns" * shards.selects + ", or in the mix's weights or seed" * bool(
            shards.mix
        )
        return (
            f"This state was saved on other data: {state['shards']:,} shards that differ in name, number or content from "
            f"these {len(shards.parts):,}{also}. Read the same shards, or start a new epoch here with set_epoch. If "
            f"shards were added, {_LOOSELY}."
        )
    if not state["step"] or (was := state["global_batch_size"]) == size:
        return None
    if shards.options.max_total:
        what, cure = "max_total", f"max_total={was / world:g}"
    else:
        what, cure = (
            "batch size",
            f"a number of ranks that divides {was}" if was % world else f"batch_size={was // world}",
        )
    return (
        f"This state was saved mid-epoch with a global {what} of {was}, and {world} ranks of {size / world:g} make {size}. "
        f"Use {cure}, change the size between epochs, or {_LOOSELY}."
    )


def _rebuilt(changes: Sequence[Mapping[str, Any]], shards: ShardSet, position: LoaderState) -> Earlier | None:
    """The plan of the last of these states, on those of the shards that it had."""
    if not changes:
        return None
    state, pipeline = changes[-1], shards.pipeline
    sizes = state["mix"]["shards"] if "mix" in state else shards.sizes if shards.mix else [state["shards"]]
    if shards.mix and "mix" in state and len(sizes) == len(shards.sizes):
        pipeline = pipeline._replace(source=replace(shards.mix, weights=tuple(state["mix"]["weights"])))
    options = replace(shards.options, max_total=shards.options.max_total and state["global_batch_size"])
    added = [now - was for now, was in zip(shards.sizes, sizes, strict=False)]
    for offsets in ([0] * len(added), added) if len(sizes) == len(shards.sizes) and min(added) >= 0 else ():
        only = [
            slice(own.start + first, own.start + first + size)
            for own, first, size in zip(shards.only, offsets, sizes, strict=True)
        ]
        before = ShardSet(pipeline, options, only)
        if _is_on(state, before):
            earlier = _rebuilt(changes[:-1], before, position)
            plan = EpochPlan(before, state["global_batch_size"], position.seed, position.epoch, earlier)
            return Earlier(plan, state["step"], state["world_size"], offsets)
    raise UsageError(
        f"The {state['shards']:,} shards of this state, with their columns, are not the first or the last of these "
        f"{len(shards.parts):,}. Mid-epoch, shards can only be added: list the new ones after the old. A state that does "
        "not note its mix's weights needs the same ones. Or start a new epoch here, with set_epoch."
    )
