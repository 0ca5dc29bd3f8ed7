"""Where a loader stands, and the saved form of that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardmr.errors import UsageError
from shardmr.loader.schedule import Share
from shardmr.loader.shard_set import Shelf

FORMAT = 1


@dataclass
class Position:
    seed: int
    shuffle: bool
    world_size: int
    """The number of ranks that took the last step."""
    epoch: int = 0
    step: int = 0

    def save(self, shelf: Shelf, share: Share) -> dict[str, Any]:
        known = shelf.known()
        return {
            "format": FORMAT, **vars(self), "global_batch_size": share.batch_size * share.world_size,
            "shards": len(shelf.parts), "shards_known": known, "data": shelf.identity(known),
        }  # fmt: skip

    def loaded(self, state: Mapping[str, Any], shelf: Shelf, share: Share) -> "Position":
        """The position in a saved state, if it makes sense for this loader. The seed comes from the state."""
        if isinstance(state, Mapping) and isinstance(state.get("format"), int) and state["format"] > FORMAT:
            raise UsageError(f"This loader state has format {state['format']}, from a newer shardmr. Upgrade shardmr.")
        try:
            saved = Position(*(state[name] for name in vars(self)))
            size, shards, known, data = (
                state[name] for name in ("global_batch_size", "shards", "shards_known", "data")
            )
            if min(saved.epoch, saved.step, saved.world_size - 1, size - 1, known, shards - known) < 0:
                raise TypeError
        except (KeyError, TypeError, IndexError):
            raise UsageError("This is not a loader's state. Pass what loader.state_dict() returned.") from None
        if saved.shuffle != self.shuffle:
            raise UsageError(f"This state was saved with shuffle={saved.shuffle}. Make the loader with that too.")
        if shards != len(shelf.parts) or data != shelf.identity(known):
            raise UsageError(
                f"This state was saved on other data: {shards:,} shards that differ in name, number or content from "
                f"these {len(shelf.parts):,}. Read the same shards, or start a new epoch here with set_epoch."
            )
        if saved.step and size != share.batch_size * share.world_size:
            per_rank, uneven = divmod(size, share.world_size)
            cure = f"a number of ranks that divides {size}" if uneven else f"batch_size={per_rank}"
            raise UsageError(
                f"This state was saved mid-epoch with a global batch size of {size}, and {share.world_size} ranks of "
                f"{share.batch_size} make {share.world_size * share.batch_size}. Use {cure}, or change the size "
                "between epochs."
            )
        return saved
