"""Run a windowed loop's per-sample ops as Dask tasks, ahead of the consumer."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardmr.engine.cluster.connect import default_client, is_inline
from shardmr.engine.cluster.runners import DaskRunner, open_runner
from shardmr.engine.cluster.session import Session, is_on_worker
from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.cluster.workers import Requirements, threads_of
from shardmr.engine.processes.pickling import Pickled
from shardmr.engine.tasks.options import Options
from shardmr.engine.tasks.part_runner import PartRunner, StageConfig, with_retries
from shardmr.errors import JobError
from shardmr.ops.base import Op
from shardmr.ops.per_sample import gpus_of
from shardmr.ops.spool import Blobs, freeze
from shardmr.sources.base import Part
from shardmr.sources.memory import MemoryPart
from shardmr.streaming.blocks import LINGER_SECONDS, BlockId, Blocks, IterationContext, LazyBlock
from shardmr.streaming.ops.windows import held
from shardmr.streaming.parallel_map import in_turn
from shardmr.threads import Concurrency, bounded_map

_MOST_TASKS = 256


@dataclass(frozen=True)
class _Freeze(Op, id="_Freeze"):
    def __str__(self) -> str:
        return "sending"

    def function(self) -> Any:
        return freeze


def on_cluster(ops: Sequence[Op], first_draw: int, client: Any, flow: Blocks, context: IterationContext) -> Blocks:
    """One task a block. There is one window under way for each of the user's ops, besides the one being consumed."""

    client, gpus = context.client or client, gpus_of(ops)
    if is_inline(client or ("inline" if is_on_worker() else default_client())):
        yield from in_turn(ops, first_draw, flow, context)
        return
    config = StageConfig.of(ops, _Freeze(), Options(pool=None if gpus else 0), 1, first_draw=first_draw)
    code_bytes = config.program.seal()
    with context.lock:
        if id(client) not in context.runners:
            context.runners[id(client)] = context.resources.enter_context(open_runner(client, gpus=gpus))
    runner = context.runners[id(client)]
    assert isinstance(runner, DaskRunner)
    runner.prepare(Requirements(gpus), context.check)
    session = Session(
        runner.client, _run_block, config, code_bytes, config.title, is_our_cluster=bool(runner.own_workers)
    )
    session.keep_warm()
    most = max(sum(op.runs_user_code for op in ops), 1) + 1
    concurrency = Concurrency(1, sys.maxsize)
    under_way: Counter[object] = Counter()
    room, ended = threading.Condition(), threading.Event()

    def check() -> None:
        context.check()
        if ended.is_set():
            raise JobError("The loop has ended.")

    def admitted() -> Iterator[tuple[int, BlockId, Part]]:
        counted = -1.0
        with closing(held(flow)) as blocks:
            for number, (block_id, block) in enumerate(blocks):
                if time.monotonic() - counted > 1:
                    # With more tasks than threads, Dask may queue one behind another while a worker idles.
                    threads = runner.own_workers or sum(threads_of(runner.client).values())
                    concurrency.threads, counted = min(max(threads, 1), _MOST_TASKS), time.monotonic()
                with room:
                    while block_id.window not in under_way and len(under_way) >= most:
                        room.wait(0.05)
                        check()
                    under_way[block_id.window] += 1
                yield number, block_id, block.part

    def run(entry: tuple[int, BlockId, Part]) -> tuple[BlockId, MemoryPart]:
        number, block_id, part = entry
        (pickled := Pickled(part)).seal()
        argument = pickled, (context.salt(block_id.epoch), block_id.block), block_id.where("window")
        resources = {"GPU": gpus} if gpus else None
        blobs = Blobs(float("inf"))
        blobs.extend(session.call(part.name, argument, check, priority=-number, resources=resources))
        return block_id, MemoryPart(block_id.block, blobs)

    results = bounded_map(run, admitted(), concurrency, check=check, linger=LINGER_SECONDS)
    with closing(session), closing(results):
        try:
            for block_id, part in results:
                yield block_id, LazyBlock(part, block_id.where())
                with room:
                    under_way -= Counter([block_id.window])
                    room.notify()
        finally:
            ended.set()


def _run_block(config: StageConfig, argument: tuple[Pickled[Part], object, Any], context: TaskContext) -> list[bytes]:

    part, salt, where = argument[0].open(), *argument[1:]
    return with_retries(
        [part], lambda once: list(PartRunner(config, part, context, salt=salt, where=where).values(once))
    )
