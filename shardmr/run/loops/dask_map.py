"""Run a windowed loop's per-sample ops as Dask tasks, ahead of the consumer."""

import sys
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from shardmr.cluster.cluster_map import cluster_map
from shardmr.cluster.connect import default_client, is_inline
from shardmr.cluster.runners import TaskCall, open_runner
from shardmr.cluster.session import is_on_worker
from shardmr.cluster.task_context import TaskContext
from shardmr.common.threads import StopFlag
from shardmr.ops.base import Op
from shardmr.ops.per_sample import gpus_of
from shardmr.ops.task_ends import Freeze
from shardmr.processes.pickling import Pickled
from shardmr.run.loops.blocks import BlockId, Blocks, IterationContext, LazyBlock
from shardmr.run.loops.parallel_map import in_turn
from shardmr.run.loops.windows import held
from shardmr.run.tasks.options import Options
from shardmr.run.tasks.part_runner import PartRunner, with_retries
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.sources.base import Part
from shardmr.sources.memory import MemoryPart
from shardmr.storage.blobs import Blobs

_MOST_TASKS = 256


def on_cluster(ops: Sequence[Op], first_draw: int, client: Any, stream: Blocks, context: IterationContext) -> Blocks:
    """One task a block. There is one window under way for each of the user's ops, besides the one being consumed."""

    client, gpus = context.client or client, gpus_of(ops)
    if is_inline(client or ("inline" if is_on_worker() else default_client())):
        yield from in_turn(ops, first_draw, stream, context)
        return
    config = StageConfig.of(ops, Freeze(), Options(pool=0), 1, first_draw=first_draw)
    config.seal()
    with context.lock:
        if id(client) not in context.runners:
            context.runners[id(client)] = context.resources.enter_context(open_runner(client, gpus=gpus))
    most = max(sum(op.runs_user_code for op in ops), 1) + 1
    under_way: deque[BlockId] = deque()
    room, ended = threading.Condition(), StopFlag()

    def check() -> None:
        context.stop.check()
        ended.check()

    def calls() -> Generator[TaskCall, None, None]:
        with closing(held(stream)) as blocks:
            for number, (block_id, block) in enumerate(blocks):
                with room:
                    while len({block_id.window, *(other.window for other in under_way)}) > most:
                        room.wait(0.05)
                        check()
                    under_way.append(block_id)
                argument = Pickled(block.part), (context.salt(block_id.epoch), block_id.block), block_id.where("window")
                yield TaskCall(block.part.name, argument, -number)

    def limits_for(threads: int) -> tuple[int, int]:
        return min(threads, _MOST_TASKS), sys.maxsize  # with more tasks than threads, Dask may let a worker idle

    results = cluster_map(context.runners[id(client)], _run_block, config, config.title, calls(), limits_for, check)
    with closing(results):
        try:
            for _, samples in results:
                block_id, blobs = under_way[0], Blobs(float("inf"))
                blobs.extend(samples)
                yield block_id, LazyBlock(MemoryPart(block_id.block, blobs), block_id.where())
                with room:
                    under_way.popleft()
                    room.notify()
        finally:
            ended.set()


def _run_block(config: StageConfig, argument: tuple[Pickled[Part], object, Any], context: TaskContext) -> list[bytes]:
    part, block = argument[0].open(), argument[1:]
    return with_retries([part], lambda once: list(PartRunner(config, part, context, _block=block).values(once)))
