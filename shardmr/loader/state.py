"""A loader's position, and its saved form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardmr.errors import UsageError
from shardmr.loader.schedule import RankSlice
from shardmr.loader.shard_set import ShardSet

FORMAT = 1


@dataclass
class LoaderState:
    seed: int
    shuffle: bool
    world_size: int
    """The number of ranks that took the last step."""
    epoch: int = 0
    step: int = 0

    def save(self, shard_set: ShardSet, rank_slice: RankSlice) -> dict[str, Any]:
        known = shard_set.known()
        return {
            "format": FORMAT, **vars(self), "global_batch_size": rank_slice.batch_size * rank_slice.world_size,
            "shards": len(shard_set.parts), "shards_known": known, "data": shard_set.identity(known),
        }  # fmt: skip

    def loaded(self, state: Mapping[str, Any], shard_set: ShardSet, rank_slice: RankSlice) -> "LoaderState":
        """The position in a saved state, if it makes sense for this loader. The seed comes from the state."""
        if isinstance(state, Mapping) and isinstance(state.get("format"), int) and state["format"] > FORMAT:
            raise UsageError(f"This loader state has format {state['format']}, from a newer shardmr. Upgrade shardmr.")
        try:
            saved = LoaderState(*(state[name] for name in vars(self)))
            size, shards, known, data = (
                state[name] for name in ("global_batch_size", "shards", "shards_known", "data")
            )
            if min(saved.epoch, saved.step, saved.world_size - 1, size - 1, known, shards - known) < 0:
                raise TypeError
        except (KeyError, TypeError, IndexError):
            raise UsageError("This is not a loader's state. Pass what loader.state_dict() returned.") from None
        if saved.shuffle != self.shuffle:
            raise UsageError(f"This state was saved with shuffle={saved.shuffle}. Make the loader with that too.")
        if shards != len(shard_set.parts) or data != shard_set.identity(known):
            raise UsageError(
                f"This state was saved on other data: {shards:,} shards that differ in name, number or content from "
                f"these {len(shard_set.parts):,}. Read the same shards, or start a new epoch here with set_epoch."
            )
        if saved.step and size != rank_slice.batch_size * rank_slice.world_size:
            per_rank, uneven = divmod(size, rank_slice.world_size)
            cure = f"a number of ranks that divides {size}" if uneven else f"batch_size={per_rank}"
            raise UsageError(
                f"This state was saved mid-epoch with a global batch size of {size}, and {rank_slice.world_size} ranks of "
                f"{rank_slice.batch_size} make {rank_slice.world_size * rank_slice.batch_size}. Use {cure}, or change the size "
                "between epochs."
            )
        return saved
