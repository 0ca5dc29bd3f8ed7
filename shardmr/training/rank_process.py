"""The process of one rank: join the group, then call the user's function."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardmr.cluster.process_group import Member
from shardmr.cluster.workers import host_of
from shardmr.common.errors import UsageError
from shardmr.dataset import Dataset
from shardmr.monitor import rank_speed
from shardmr.processes import child
from shardmr.processes.pickling import pickle_by_value
from shardmr.storage.location import Location


@dataclass(frozen=True)
class RankProgram:
    train_fn: Callable[..., Any]
    dataset: Dataset
    ranks: int
    gpus: int
    checkpoint: Location | None
    restarts: int
    meeting_folder: str | None = None
    """A private folder that all ranks share. They then meet in a file there, since anyone could join them at a port."""

    def __call__(self) -> Callable[[Member], bytes]:
        return lambda member: pickle_by_value(self._in_own_process(member))

    def inline(self, notify: Callable[..., None]) -> Any:
        import torch.distributed as dist

        if dist.is_initialized():
            raise UsageError("torch.distributed is set up already. Use dataset.loader directly, or leave client out.")
        before = dict(os.environ)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface("127.0.0.1") or "lo")
        try:
            return self._run(dist.HashStore(), 0, 1, 0, notify)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
            if "GLOO_SOCKET_IFNAME" not in before:
                del os.environ["GLOO_SOCKET_IFNAME"]

    def _in_own_process(self, member: Member) -> Any:
        # Everything listens on the worker's own address: left alone, torch would take every interface.
        address = host_of(member.worker).strip("[]")
        listener = None
        if member.meeting is None:
            listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
            child.notify("meeting", address, listener.getsockname()[1])
        host, port = listener.getsockname()[:2] if listener else member.meeting or ("", 0)
        if interface := _interface(address):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, interface)
        for name in ("rank", "world_size", "local_rank", "local_world_size"):
            os.environ[name.upper()] = str(getattr(member, name))
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))

        import torch
        import torch.distributed as dist

        if self.meeting_folder:
            store: Any = dist.FileStore(f"{self.meeting_folder}/store-{self.restarts}", member.world_size)
            if listener:
                listener.close()
        else:
            descriptor = listener.detach() if listener else None
            store = dist.TCPStore(host, port, member.world_size, descriptor is not None, master_listen_fd=descriptor)
        # Workers that share a host's GPUs without dividing them up each count from 0, so there the host's count is used.
        is_undivided = self.gpus and "CUDA_VISIBLE_DEVICES" not in os.environ
        sees_all = is_undivided and torch.cuda.device_count() >= self.gpus * member.local_world_size
        gpu = member.local_rank * self.gpus if sees_all else member.first_gpu
        rank_speed.listeners.append(lambda speed: child.notify("speed", speed))
        result = self._run(store, member.rank, member.world_size, gpu, child.notify)
        if dist.is_initialized():
            dist.barrier()  # a rank that left early would look like a failure to the others
        return result

    def _run(self, store: Any, rank: int, world_size: int, gpu: int, notify: Callable[..., None]) -> Any:
        import torch

        from shardmr.training import checkpoints
        from shardmr.training.context import TrainContext

        device = torch.device("cuda", gpu) if self.gpus else torch.device("cpu")
        if self.gpus:
            if gpu + self.gpus > torch.cuda.device_count():
                raise UsageError(
                    f"Rank {rank} needs GPU {gpu + self.gpus - 1}, but PyTorch sees {torch.cuda.device_count()} on its "
                    "worker. Check the worker's GPU resource, its driver, and that PyTorch is a CUDA build."
                )
            torch.cuda.set_device(device)
        torch.distributed.init_process_group(
            "nccl" if self.gpus else "gloo", store=store, rank=rank, world_size=world_size
        )
        if self.checkpoint and rank == 0:
            checkpoints.sweep(self.checkpoint)
        context = TrainContext(
            self.dataset, device, rank, world_size, self.restarts, self.ranks, self.checkpoint, notify
        )
        return self.train_fn(context)


def _interface(address: str) -> str | None:
    import psutil

    return next(
        (name for name, found in psutil.net_if_addrs().items() if any(a.address == address for a in found)), None
    )
