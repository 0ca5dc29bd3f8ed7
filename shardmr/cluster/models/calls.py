"""How a task on a worker calls the models of its stage."""

import asyncio
import functools
import logging
import math
import pickle
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from shardmr.cluster import dask_internals
from shardmr.cluster.models.host import REQUEST
from shardmr.cluster.session import TaskFunction
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import JobError, StorageError
from shardmr.common.threads import Background, Concurrency, awaited, bounded_map, is_abandoned
from shardmr.ops.chain import Chunk
from shardmr.ops.failures import Raised
from shardmr.processes.model_process import Model, is_cuda_error, pack, unpack

T = TypeVar("T")

_IN_FLIGHT = 4  # batches, for each copy or else for each task
_MOST_IN_FLIGHT = 64
_COPIES_ASKED = 4
_MOST_LOSSES = 16
_MOST_GPU_FAULTS = 2
_MOST_TASKS_ASIDE = 128
_PATIENCE_SECONDS = 5.0


class Route(NamedTuple):
    worker: str
    gpu: int
    name: str


Routes = Mapping[str, Mapping[Route, bool]]
"""For each model by its id, the copies that have their GPUs, and whether each has loaded."""


@dataclass
class _Aside:
    """How much the tasks of one job hold that have given up their threads in this process, as a share of what they may."""

    share: float = 0
    changed: threading.Condition = field(default_factory=threading.Condition)


def with_models(fn: TaskFunction, shared: Any, argument: Any, context: TaskContext) -> Any:
    """Run a task that calls models. Once all its batches are on their way, its worker starts the next shard.

    Only a task's own thread can tell Dask that, so the work is done on another.
    """
    from distributed import get_worker, secede

    aside = context.keep("aside", _Aside)
    context.models = calls = ModelCalls(get_worker(), context, aside)

    def note(share: float = 0) -> None:
        with aside.changed:
            aside.share += share
            aside.changed.notify_all()

    with Background(1) as thread:
        result = thread.submit(lambda: fn(shared, argument, context))
        result.add_done_callback(lambda _: note())
        with aside.changed:
            aside.changed.wait_for(lambda: result.done() or calls.is_stuck or (calls.share and aside.share < 1))
            note(share := calls.share)
        try:
            if not result.done():
                secede()
            return result.result()
        finally:
            note(-share)


class ModelCalls:
    def __init__(self, worker: Any, context: TaskContext, aside: _Aside) -> None:
        self._worker, self._context, self._aside = worker, context, aside
        self._faults: Counter[tuple[str, int]] = context.keep("GPU faults", Counter)
        """How often each GPU had a CUDA error on a batch that another then ran."""
        self.share = 0.0
        """What it would add to `_Aside`, once it has sent everything."""
        self.is_stuck = False
        """Whether a model has long had no copy. One may be waiting for this task's thread."""

    def concurrency(self, model: Model) -> Concurrency:
        """For a task's batches. A few tasks must keep many copies busy, and those come and go."""
        calls = self

        class ByCopies(Concurrency):
            def observe(self, *_: Any) -> None:
                wanted = _IN_FLIGHT * math.ceil(calls._copies_for_each_task(model))
                self.threads = self.ahead = min(wanted, _MOST_IN_FLIGHT)

        (concurrency := ByCopies(1, 1)).observe()
        return concurrency

    def sending(self, models: Sequence[Model], chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """The chunks for the first of the task's models."""
        samples = 0
        for chunk in chunks:
            samples += len(chunk.samples)
            yield chunk
        mixing = [model for model in models if model.across_shards]
        model = max(mixing or models[:1], key=lambda own: own.batch_size)
        batches = min(samples / model.batch_size, _IN_FLIGHT)
        room = 2 * self._copies_for_each_task(model) * self._context.threads
        with self._aside.changed:
            self.share = max((batches if mixing else math.ceil(batches)) / room, 1 / _MOST_TASKS_ASIDE)
            self._aside.changed.notify_all()

    def function_for_one_batch(self, model: Model) -> Callable[[list[Any]], list[Any]]:
        return _BatchCaller(self, model)

    def call(self, model: Model, samples: list[Any], may_mix: bool) -> list[Any]:
        """What the model makes of a batch. Its exception is raised as `Raised`."""
        ask = functools.partial(self._ask, model, pack(samples), {"count": len(samples), "may_mix": may_mix})
        route, reply = ask({gpu for gpu, count in list(self._faults.items()) if count >= _MOST_GPU_FAULTS})
        caught, gpu = pickle.loads(reply["error"]), route[:2]
        if caught and is_cuda_error(caught) and not may_mix and any(own[:2] != gpu for own in self._copies(model)):
            _, reply = ask({gpu})  # so that no sample is blamed for a broken GPU
            first, caught = caught, pickle.loads(reply["error"])
            self._faults[gpu] += not caught
            if not caught and self._faults[gpu] == _MOST_GPU_FAULTS:
                logging.getLogger("shardmr").warning("A GPU seems broken, and gets no more batches. %s", first.summary)
        if caught is None:
            return [result for part in reply["parts"] for result in unpack(part)]
        if may_mix:  # another shard's sample may be the cause
            return self.call(model, samples, False)
        if isinstance(error := caught.exception(), JobError | StorageError | OSError):  # which may be no sample's fault
            raise error
        raise Raised(caught)

    def _copies(self, model: Model) -> Mapping[Route, bool]:
        routes: Routes = self._context.news
        return routes[model.id]

    def _copies_for_each_task(self, model: Model) -> float:
        return max(len(self._copies(model)) / max(self._context.running_tasks, 1), 1)

    def _check(self) -> None:
        self._context.check()
        if is_abandoned():
            raise JobError("The task has ended.")

    def _candidates(self, model: Model, avoided: Collection[tuple[str, int]]) -> Sequence[Route]:
        since = time.monotonic()
        self._check()
        while not (copies := self._copies(model)):
            time.sleep(0.05)
            self._check()
            if time.monotonic() - since > _PATIENCE_SECONDS:
                with self._aside.changed:
                    self.is_stuck = True
                    self._aside.changed.notify_all()
        own = [route for route in copies if route.worker == self._worker.address and not model.gpus] or list(copies)
        own = [route for route in own if route[:2] not in avoided] or own
        return [route for route in own if copies.get(route)] or own

    def _ask(
        self, model: Model, data: bytes, request: dict[str, Any], avoided: Collection[tuple[str, int]]
    ) -> tuple[Route, Mapping[str, Any]]:
        """Try a few copies for one with little to do, and else wait for the least busy. If it is lost, start over."""
        queues: dict[Route, float] = {}
        losses = 0
        while True:
            routes = self._candidates(model, avoided)
            untried = [route for route in routes if route not in queues]
            waits = len(routes) == 1 or not untried or len(queues) >= _COPIES_ASKED
            route = min(routes, key=lambda own: queues.get(own, math.inf)) if waits else random.choice(untried)
            try:
                reply = self._exchange(model, route, data, {**request, "name": route.name, "waits": waits})
            except OSError as error:
                reply, losses = {}, losses + 1
                if losses == _MOST_LOSSES:
                    raise JobError(
                        f"The worker {self._worker.address} keeps losing its connection to the workers of {model.label}, "
                        f"last to {route.worker}: {error}. Check that workers can reach each other, and look in their logs."
                    ) from None
            if "parts" in reply:
                return route, reply
            queues = {} if waits else {**queues, route: reply.get("busy", math.inf)}
            if waits and not reply:
                time.sleep(0.2)  # until the driver has noticed

    def _exchange(self, model: Model, route: Route, data: bytes, request: dict[str, Any]) -> Mapping[str, Any]:
        from distributed.protocol import to_serialize

        async def exchange() -> Any:
            async with dask_internals.connection(self._worker, route.worker) as comm:
                await comm.write({"op": REQUEST, **request})
                if "go" in (answer := await comm.read()):
                    await comm.write({"samples": to_serialize(memoryview(data))})
                    answer = await comm.read()
                return answer

        def check() -> None:
            self._check()
            if route not in self._copies(model):
                reply.cancel()

        reply = asyncio.run_coroutine_threadsafe(exchange(), self._worker.loop.asyncio_loop)
        try:
            return awaited(reply, check)
        except BaseException:
            if reply.cancelled():
                return {}
            raise
        finally:
            reply.cancel()


class _BatchCaller:
    """Stands for the model's function on one batch. Later calls look for the samples to blame, and run by themselves."""

    def __init__(self, calls: ModelCalls, model: Model) -> None:
        self._calls, self._model, self._may_mix = calls, model, model.across_shards

    def __call__(self, samples: list[Any]) -> list[Any]:
        may_mix, self._may_mix = self._may_mix, False
        return self._calls.call(self._model, samples, may_mix)

    def each(self, fn: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """As `map`. One at a time, each call would wait behind other shards' batches."""
        return bounded_map(fn, items, Concurrency(16, 16))
