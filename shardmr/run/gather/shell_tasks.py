"""Run whole commands as Dask tasks, with retries. What they print comes back, so logs need no shared file system."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardmr.cluster.runners import TaskCall, Tasks, run_tasks
from shardmr.cluster.task_context import TaskContext
from shardmr.cluster.workers import Requirements
from shardmr.monitor.progress import Progress
from shardmr.ops.shell import outcome, run_command
from shardmr.storage.backends.retry import pause_after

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
    options: CommandOptions,
    client: Any,
    at_once: int | None,
    timeout: float | None,
    shown: bool,
) -> Iterator[tuple[str, CommandResult]]:
    """Each command's name and result, as they end. `timeout` is the wait for a cluster's workers."""
    names, calls = list(commands), (TaskCall(*entry) for entry in commands.items())
    tasks = Tasks(_run, options, calls, len(names), "each", Requirements(timeout=timeout), most=at_once)
    progress = Progress([1] * len(names), shown=shown, noun="commands", counts=lambda result: (0, bool(result.problem)))
    return ((names[number], result) for number, result in run_tasks(client, tasks, progress))


def _run(options: CommandOptions, arguments: Sequence[str], context: TaskContext) -> CommandResult:
    with tempfile.TemporaryFile("a+b", buffering=0) as log:
        for attempt in range(options.retries + 1):
            pause_after(attempt, 0.25)
            try:
                folder = options.folder if os.path.isdir(options.folder) else None
                status = run_command(arguments, folder, log, options.timeout, context.check)
                problem = None if status == 0 else outcome(status, options.timeout)
            except OSError as error:
                problem = f"could not start {arguments[0]}: {error.strerror}"
            if problem is None:
                break
            log.write(f"shardmr: try {attempt + 1} of {options.retries + 1} {problem}\n".encode(errors="replace"))
        skipped = log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        return CommandResult(
            problem, f"shardmr: {skipped:,} bytes are left out here\n".encode() * bool(skipped) + log.read()
        )
