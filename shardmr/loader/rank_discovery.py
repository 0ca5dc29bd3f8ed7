"""Find out which rank this process is."""

import os
import sys

from shardmr.errors import UsageError


def from_process_group() -> tuple[int, int] | None:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return None


def resolve(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, else `torch.distributed`, else `RANK` and `WORLD_SIZE`, else one rank."""
    try:
        found = from_process_group() or (int(os.environ.get("RANK", -1)), int(os.environ.get("WORLD_SIZE", 1)))
    except ValueError:
        raise UsageError("RANK and WORLD_SIZE in the environment must be whole numbers.") from None
    world_size = found[1] if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else found[0]
    if not 0 <= rank < world_size:
        raise UsageError(f"With world_size={world_size}, the rank must be from 0 to {world_size - 1}. Pass both.")
    return rank, world_size


def on_this_host() -> int:
    """How many ranks share this host's cores."""
    return max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
