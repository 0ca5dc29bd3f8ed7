"""The task that keeps one copy of a model on a worker, and the handler through which batches reach it.

A request first asks for room, and its samples follow only then. So what waits for a busy model waits with its sender.
"""

import asyncio
import functools
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shardmr.cluster import dask_internals, gpus
from shardmr.cluster.task_context import TaskContext
from shardmr.processes.model_process import Model, ModelProcess

REQUEST = "shardmr_batch"
NEEDED, SPARE = 10**8, 10**7
"""The priority of a model's only copy, and of its others. A training rank's is higher, and a shard's lower."""

_FEW_BATCHES, _MOST_BATCHES = 2, 6
_LOOK_SECONDS = 0.5


@dataclass
class _Copy:
    process: ModelProcess
    samples: int = 0
    """How many it has promised room to, and not yet answered."""
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    def has_room(self, batches: int) -> bool:
        return self.process.is_ready and self.samples < batches * self.process.model.batch_size


class _GivingWay(Exception):
    pass


_copies: dict[str, _Copy] = {}


def host_model(models: Sequence[Model], argument: tuple[str, gpus.Place], context: TaskContext) -> None:
    """Serve until the stage ends. A copy that its driver can spare returns when other work needs its GPU."""
    from distributed import get_worker, secede

    (name, place), worker = argument, get_worker()
    model = models[place.model]

    def check() -> None:
        context.check()
        if name in (context.news or ()) and dask_internals.gpus_are_awaited(worker, NEEDED):
            raise _GivingWay

    secede()  # gives the worker's thread back, and keeps the GPU resource
    dask_internals.add_request_handler(worker, REQUEST, _handle)
    with gpus.using(worker.address, model.gpus, place.gpu, dask_internals.gpus_of(worker)) as environment:
        _copies[name] = _Copy(process := ModelProcess(model, environment))
        context.send("loading")
        try:
            with suppress(_GivingWay):
                process.serve(
                    check, functools.partial(context.send, "ready"), functools.partial(context.send, "warning")
                )
        finally:
            del _copies[name]


async def _handle(comm: Any, name: str, count: int, may_mix: bool, waits: bool) -> dict[str, Any]:
    """The answer has "parts" and "error", or "busy" with the length of the queue, or nothing if the copy is gone."""
    from distributed.protocol import to_serialize

    copy = _copies.get(name)
    if copy is None or not await _admit(copy, count, waits):
        return {"busy": copy.samples} if copy else {}
    try:
        await comm.write({"go": True})
        data = (await comm.read())["samples"]
        answer = await asyncio.wrap_future(copy.process.submit(data, count, may_mix))
    except OSError:  # the task has ended, or its worker
        return {}
    finally:
        async with copy.changed:
            copy.samples -= count
            copy.changed.notify_all()
    if answer is None:
        return {}
    return {"parts": [to_serialize(memoryview(part)) for part in answer.parts], "error": pickle.dumps(answer.caught)}


async def _admit(copy: _Copy, count: int, waits: bool) -> bool:
    """One that is still loading says no after a while, since another may be ready sooner."""
    for _ in range(20 * waits):
        if not copy.process.is_ready:
            await asyncio.sleep(_LOOK_SECONDS / 20)
    async with copy.changed:
        if waits and copy.process.is_ready:
            await copy.changed.wait_for(lambda: copy.has_room(_MOST_BATCHES))
        elif not copy.has_room(_FEW_BATCHES):
            return False
        copy.samples += count
        return True
