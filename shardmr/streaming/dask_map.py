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
from shardmr.engine.cluster.runners import DaskRunner, connect
from shardmr.engine.cluster.session import Session, is_on_worker
from shardmr.engine.cluster.task_context import Host
from shardmr.engine.cluster.workers import Needs, threads_of
from shardmr.engine.processes.pickling import Parcel
from shardmr.engine.tasks.options import Options
from shardmr.engine.tasks.part_runner import Pass, Work, with_retries
from shardmr.errors import JobError
from shardmr.ops.base import Op
from shardmr.ops.per_sample import gpus_of
from shardmr.ops.spool import Blobs, freeze
from shardmr.sources.base import Part
from shardmr.sources.memory import Kept
from shardmr.streaming.blocks import LINGER_SECONDS, Flow, Mark, Unread, Walk
from shardmr.streaming.ops.windows import held
from shardmr.streaming.parallel_map import in_turn
from shardmr.threads import Pace, bounded_map

_MOST_TASKS = 256


@dataclass(frozen=True)
class _Freeze(Op):
    def __str__(self) -> str:
        return "sending"

    def function(self) -> Any:
        return freeze


def on_cluster(ops: Sequence[Op], first_draw: int, client: Any, flow: Flow, walk: Walk) -> Flow:
    """One task a block. There is one window under way for each of the user's ops, besides the one being consumed."""

    client, gpus = walk.client or client, gpus_of(ops)
    if is_inline(client or ("inline" if is_on_worker() else default_client())):
        yield from in_turn(ops, first_draw, flow, walk)
        return
    work = Work.of(ops, _Freeze(), Options(pool=None if gpus else 0), 1, first_draw=first_draw)
    code_bytes = work.program.seal()
    with walk.lock:
        if id(client) not in walk.runners:
            walk.runners[id(client)] = walk.resources.enter_context(connect(client, gpus=gpus))
    runner = walk.runners[id(client)]
    assert isinstance(runner, DaskRunner)
    runner.prepare(Needs(gpus), walk.check)
    session = Session(runner.client, _run_block, work, code_bytes, work.title, is_our_cluster=bool(runner.own_workers))
    session.keep_warm()
    most = max(sum(op.runs_user_code for op in ops), 1) + 1
    pace = Pace(1, sys.maxsize)
    under_way: Counter[object] = Counter()
    room, ended = threading.Condition(), threading.Event()

    def check() -> None:
        walk.check()
        if ended.is_set():
            raise JobError("The loop has ended.")

    def admitted() -> Iterator[tuple[int, Mark, Part]]:
        counted = -1.0
        with closing(held(flow)) as blocks:
            for number, (mark, block) in enumerate(blocks):
                if time.monotonic() - counted > 1:
                    # With more tasks than threads, Dask may queue one behind another while a worker idles.
                    threads = runner.own_workers or sum(threads_of(runner.client).values())
                    pace.threads, counted = min(max(threads, 1), _MOST_TASKS), time.monotonic()
                with room:
                    while mark.window not in under_way and len(under_way) >= most:
                        room.wait(0.05)
                        check()
                    under_way[mark.window] += 1
                yield number, mark, block.part

    def run(entry: tuple[int, Mark, Part]) -> tuple[Mark, Kept]:
        number, mark, part = entry
        (parcel := Parcel(part)).seal()
        argument = parcel, (walk.salt(mark.epoch), mark.block), mark.where("window")
        resources = {"GPU": gpus} if gpus else None
        blobs = Blobs(float("inf"))
        blobs.extend(session.call(part.name, argument, check, priority=-number, resources=resources))
        return mark, Kept(mark.block, blobs)

    results = bounded_map(run, admitted(), pace, check=check, linger=LINGER_SECONDS)
    with closing(session), closing(results):
        try:
            for mark, part in results:
                yield mark, Unread(part, mark.where())
                with room:
                    under_way -= Counter([mark.window])
                    room.notify()
        finally:
            ended.set()


def _run_block(work: Work, argument: tuple[Parcel[Part], object, Any], host: Host) -> list[bytes]:

    part, salt, where = argument[0].open(), *argument[1:]
    return with_retries([part], lambda once: list(Pass(work, part, host, salt=salt, where=where).values(once)))
