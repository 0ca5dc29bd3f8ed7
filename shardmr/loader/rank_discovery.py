"""Find out which rank this process is."""

import os
import re
import sys

from shardmr.common.errors import UsageError
from shardmr.processes.child import is_child


def from_process_group() -> tuple[int, int] | None:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return None


def check(rank: int | None, world_size: int | None) -> None:
    """As far as can be told now. Lightning's own launcher tells a process its rank only later."""
    if rank is not None or "RANK" in os.environ or "LOCAL_RANK" not in os.environ:
        resolve(rank, world_size)


def resolve(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, else `torch.distributed`, else the variables of torchrun or srun, else one rank."""
    try:
        names = ("SLURM_PROCID", "SLURM_NTASKS") if _is_under_srun() else ("RANK", "WORLD_SIZE")
        found = from_process_group() or (int(os.environ.get(names[0], -1)), int(os.environ.get(names[1], 1)))
    except ValueError:
        raise UsageError("RANK and WORLD_SIZE in the environment must be whole numbers.") from None
    world_size = found[1] if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else found[0]
    if rank == found[0] == -1 and "LOCAL_RANK" in os.environ:
        raise UsageError(
            "This process does not know its rank yet. Under Lightning, ask for a length in a hook such as "
            "configure_optimizers, or start the script with torchrun."
        )
    if not 0 <= rank < world_size:
        raise UsageError(f"With world_size={world_size}, the rank must be from 0 to {world_size - 1}. Pass both.")
    return rank, world_size


def _is_under_srun() -> bool:
    """A batch script, an interactive shell, a Dask worker and a pool's child have Slurm's variables too, and are no ranks."""
    env = os.environ
    if (
        is_child()
        or "WORLD_SIZE" in env
        or "SLURM_PTY_PORT" in env
        or not {"SLURM_PROCID", "SLURM_NTASKS"} <= env.keys()
    ):
        return False
    is_batch_script = "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env and env["SLURM_PROCID"] == "0"
    return not (is_batch_script or getattr(getattr(sys.modules.get("distributed"), "Worker", None), "_instances", None))


def own_cores(cores: int, neighbours: int = 1) -> int:
    """This rank's share of the cores that it can use. Unless a launcher says, so many ranks are on this host."""
    env = os.environ
    if env.get("LOCAL_WORLD_SIZE") or not _is_under_srun():
        return max(cores // max(int(env.get("LOCAL_WORLD_SIZE") or neighbours), 1), 1)
    listed = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_NTASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE")
    spread = -(-int(env["SLURM_NTASKS"]) // int(env.get("SLURM_NNODES") or 1))
    ranks = max(map(int, re.findall(r"(?:^|,)(\d+)", listed or "")), default=spread)
    # srun may have bound each rank to its own cores already.
    share = int(env.get("SLURM_CPUS_PER_TASK") or int(env.get("SLURM_CPUS_ON_NODE") or cores) // ranks)
    return max(min(share, cores), 1)
