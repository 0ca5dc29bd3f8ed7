"""Run whole commands as Dask tasks, with retries. What they print comes back, so logs need no shared file system."""

import os
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from shardmr.engine.cluster.runners import TaskCall, Tasks, open_runner
from shardmr.engine.cluster.task_context import TaskContext
from shardmr.engine.cluster.workers import Requirements
from shardmr.monitor.progress import Progress
from shardmr.ops.shell import outcome, run_command

_LOG_BYTES = 4 * 2**20


class CommandOptions(NamedTuple):
    folder: str
    retries: int
    timeout: float | None


class CommandResult(NamedTuple):
    problem: str | None
    log: bytes


def run_commands(
    commands: dict[str, Sequence[str]],
    plan: CommandOptions,
    client: Any,
    at_once: int | None,
    requirements: Requirements,
    progress: Progress,
) -> Generator[tuple[str, CommandResult], None, None]:
    names = list(commands)
    batch = Tasks(
        _run,
        plan,
        0,
        (TaskCall(*entry) for entry in commands.items()),
        len(names),
        progress.draw,
        title="each",
        requirements=requirements,
        most=at_once,
    )
    with open_runner(client, len(names), cores=at_once) as runner, closing(runner.run(batch)) as results:
        if runner.dashboard_link:
            progress.say(f"Dask dashboard: {runner.dashboard_link}")
        for number, ending in results:
            progress.finish(number, failed=bool(ending.problem))
            yield names[number], ending


def _run(plan: CommandOptions, arguments: Sequence[str], context: TaskContext) -> CommandResult:
    with tempfile.TemporaryFile("a+b", buffering=0) as log:
        for attempt in range(plan.retries + 1):
            time.sleep(min(0.25 * (2**attempt - 1), 10))
            try:
                status = run_command(
                    arguments, plan.folder if os.path.isdir(plan.folder) else None, log, plan.timeout, context.check
                )
                problem = None if status == 0 else outcome(status, plan.timeout)
            except OSError as error:
                problem = f"could not start {arguments[0]}: {error.strerror}"
            if problem is None:
                break
            log.write(f"shardmr: try {attempt + 1} of {plan.retries + 1} {problem}\n".encode(errors="replace"))
        skipped = log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        return CommandResult(
            problem, f"shardmr: {skipped:,} bytes are left out here\n".encode() * bool(skipped) + log.read()
        )
