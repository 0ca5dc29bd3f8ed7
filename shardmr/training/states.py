"""Gathers the state of a model, an optimizer or the like from all ranks, and gives each rank its own back."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardmr.common.errors import UsageError
from shardmr.ops.fingerprint import content_hash


def unwrapped(thing: Any) -> Any:
    """The module inside DDP, so that a checkpoint also loads outside it."""
    return thing.module if isinstance(thing, torch.nn.parallel.DistributedDataParallel) else thing


def whole_state(name: str, thing: Any) -> Any:
    """A thing's `state_dict`, with each sharded tensor put together. Every rank must call it."""
    if hasattr(thing, "consolidate_state_dict"):  # a ZeroRedundancyOptimizer
        for rank in range(dist.get_world_size()):
            thing.consolidate_state_dict(rank)

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        if _is_sharded(tensor):
            return tensor.full_tensor().cpu()  # type: ignore[attr-defined]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UsageError(f"{name} holds a {type(tensor).__name__}, which save cannot put together. Use DTensor.")
        return tensor

    return _with_tensors(unwrapped(thing).state_dict(), whole)


def differences(state: Any) -> list[Any]:
    """For each rank, what it has that rank 0 has not: None, or `[whole value]`, or some entries of a dict.

    Every rank must call it. Only rank 0 gets the answer, and an empty one if all ranks agree.
    """
    if dist.get_world_size() == 1:
        return []
    is_dict = isinstance(state, Mapping)
    hashes = [{key: content_hash(state[key]) for key in state} if is_dict else content_hash(state)]
    ours = hashes[0]
    dist.broadcast_object_list(hashes)
    first = hashes[0]
    if isinstance(ours, dict) and isinstance(first, dict) and list(ours) == list(first):
        own: Any = {key: state[key] for key in ours if ours[key] != first[key]} or None
    else:
        own = None if ours == first else [state]
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(_with_tensors(own, torch.Tensor.cpu), gathered if dist.get_rank() == 0 else None)
    return gathered if any(each is not None for each in gathered) else []


def with_differences(state: Any, own: Any) -> Any:
    if isinstance(own, dict):
        state.update(own)
    return own[0] if isinstance(own, list) else state


def differs_only_in_buffers(thing: Any, differing: list[Any]) -> bool:
    """As the replicas of a model do in their running statistics. Those of rank 0 then serve for any number of ranks."""
    buffers = dict(thing.named_buffers()) if isinstance(thing, torch.nn.Module) else {}
    return all(own is None or (isinstance(own, dict) and own.keys() <= buffers.keys()) for own in differing)


def load_state(thing: Any, state: Any) -> None:
    """Load a whole state, and shard its tensors as the thing's own are."""
    if isinstance(thing, torch.optim.Optimizer) and isinstance(state, dict) and "param_groups" in state:
        parameters = (parameter for group in thing.param_groups for parameter in group["params"])
        numbers = (number for group in state["param_groups"] for number in group["params"])
        for number, parameter in zip(numbers, parameters, strict=False):
            if _is_sharded(parameter) and number in state["state"]:
                state["state"][number] = _with_tensors(state["state"][number], functools.partial(_like, parameter))
    elif _has_sharded_tensors():
        state = _sharded_as(thing.state_dict(), state)
    thing.load_state_dict(state)


def _has_sharded_tensors() -> bool:
    return "torch.distributed.tensor" in sys.modules


def _is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _sharded_as(present: Any, saved: Any) -> Any:
    if isinstance(present, Mapping) and isinstance(saved, dict):
        saved.update({key: _sharded_as(present[key], saved[key]) for key in saved if key in present})
    elif isinstance(present, list | tuple) and isinstance(saved, list | tuple) and len(present) == len(saved):
        return type(saved)(map(_sharded_as, present, saved))
    return _like(present, saved) if _is_sharded(present) and isinstance(saved, torch.Tensor) else saved


def _like(sharded: Any, whole: torch.Tensor) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, sharded.device_mesh, sharded.placements) if whole.shape == sharded.shape else whole


def _with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)  # a module's state has an attribute with its versions
        changed.update({key: _with_tensors(part, change) for key, part in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(part, change) for part in value)
    return change(value) if isinstance(value, torch.Tensor) else value
