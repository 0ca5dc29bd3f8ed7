"""`shardmr.train`: place ranks on a Dask cluster, and start them again when one is lost."""

import pickle
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shardmr.cluster.connect import default_client, is_inline
from shardmr.cluster.process_group import MemberFailedError, Slots, run_process_group
from shardmr.cluster.runners import DaskRunner
from shardmr.cluster.workers import Requirements, is_fixed, worker_wait_seconds
from shardmr.common import cleanup
from shardmr.common.arguments import checked_count
from shardmr.common.errors import JobError, SampleError, UsageError
from shardmr.dataset import Dataset
from shardmr.monitor.progress import StatusLine, counted, duration
from shardmr.ops.base import describe
from shardmr.ops.failures import Caught
from shardmr.processes.pickling import Pickled
from shardmr.processes.spawn import stopping_on_sigterm
from shardmr.run.tasks.work import Work
from shardmr.storage.location import Location, PathLike
from shardmr.training.rank_process import RankProgram

if TYPE_CHECKING:
    from shardmr.training.context import TrainContext

_REPLACEMENT_SECONDS = 15.0
_SHOW_SECONDS = 1.0


@dataclass(frozen=True, repr=False)
class TrainReport:
    """What `train` returns."""

    results: list[Any]
    """What `train_fn` returned on each rank."""
    metrics: list[dict[str, Any]]
    """Everything that was reported, with its "rank". Steps that were repeated after a restart appear again."""
    restarts: int
    seconds: float

    @property
    def result(self) -> Any:
        """What `train_fn` returned on rank 0."""
        return self.results[0]

    def __repr__(self) -> str:
        last = next((_line(metrics) for metrics in reversed(self.metrics) if metrics["rank"] == 0), None)
        head = f"Trained on {counted(len(self.results), 'rank')} in {duration(self.seconds)}"
        return f"{head}, with {counted(self.restarts, 'restart')}" + (f"\n  {last}" if last else "")


def train(
    train_fn: Callable[["TrainContext"], Any],
    dataset: Dataset,
    *,
    ranks: int = 1,
    gpus_per_rank: int = 0,
    client: Any = None,
    checkpoint: PathLike | None = None,
    max_restarts: int | None = None,
    worker_timeout: float | None = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TrainReport:
    """Run `train_fn(context)` on `ranks` processes on Dask workers, with `torch.distributed` set up.

    Ranks take no worker threads, so a job that feeds them goes on. If one fails or dies, all start again, from the
    checkpoint if `train_fn` restores it, and on fewer ranks if workers are gone.

        shardmr.train(train_fn, job.dataset.decode().to_tuple("jpg cls"), ranks=4, gpus_per_rank=1, checkpoint="run/")

    Args:
        gpus_per_rank: Taken from the workers' `GPU` resource. With 0, ranks use the CPU and gloo; otherwise NCCL.
        client: As for `Dataset.write`. "inline" runs one rank in this thread.
        checkpoint: A folder, in any store, that all ranks can reach.
        max_restarts: By default 3 with a checkpoint, and 0 without.
        worker_timeout: As for `Dataset.write`.
    """
    if not callable(train_fn) or not hasattr(dataset, "loader"):
        raise UsageError("train takes a function of a context, and then a shardmr Dataset.")
    ranks, gpus = checked_count("ranks", ranks), checked_count("gpus_per_rank", gpus_per_rank, 0)
    folder = None if checkpoint is None else Location.of(checkpoint, storage_options)
    budget = (3 if folder else 0) if max_restarts is None else checked_count("max_restarts", max_restarts, 0)
    work = Work("training", describe(train_fn), repr(dataset), "With a checkpoint, training again resumes.")
    run = _Run(RankProgram(train_fn, dataset, ranks, gpus, folder, 0), StatusLine(progress is not False), work)
    started = time.monotonic()
    client = default_client() if client is None else client
    if is_inline(client):
        results = run.inline()
    else:
        with stopping_on_sigterm(), ExitStack() as stack, work:
            runner = work.connect(client, 1, ranks * gpus, worker_timeout, run.progress.say)
            assert isinstance(runner, DaskRunner)
            if runner.own_workers:
                run.program = replace(run.program, meeting_folder=cleanup.temporary_folder())
                stack.callback(shutil.rmtree, str(run.program.meeting_folder), ignore_errors=True)
            results = run.on_cluster(runner, budget, worker_wait_seconds(runner.client, worker_timeout))
    return TrainReport(results, run.metrics, run.program.restarts, time.monotonic() - started)


@dataclass
class _Run:
    program: RankProgram
    progress: StatusLine
    work: Work
    metrics: list[dict[str, Any]] = field(default_factory=list)
    batches: set[int] = field(default_factory=set)
    shown: float = 0.0

    def inline(self) -> list[Any]:
        if self.program.ranks != 1:
            raise UsageError('client="inline" runs one rank. Pass ranks=1, or leave client out.')
        try:
            return [self.program.inline(lambda *note: self.hear(0, *note))]
        except Exception as error:
            Caught.of(error).reraise("Training")

    def on_cluster(self, runner: DaskRunner, budget: int, timeout: float) -> list[Any]:
        wanted, gpus = self.program.ranks, self.program.gpus
        places = Slots(runner.client, wanted, gpus)
        workers = places.now()
        if len(workers) < wanted and not is_fixed(runner.client):
            if not runner.own_workers:
                self.progress.say(f"shardmr: waiting up to {timeout:g} s for workers to run {counted(wanted, 'rank')}")
            workers = places.wait(wanted, max(timeout, 60) if runner.own_workers else timeout)
        if len(workers) < wanted:
            on_gpus = f'{counted(gpus, "GPU")} each. Start workers with --resources "GPU=N"'
            need = on_gpus if gpus else "a worker. Start one"
            raise JobError(
                f"The cluster has room for {len(workers)} of {counted(wanted, 'rank')}, which need {need}, ask for "
                "less, or raise worker_timeout."
            )
        runner.prepare(Requirements(timeout=timeout, say=self.progress.say, gpus=gpus))
        while True:
            try:
                chosen, check = workers[: self._size(len(workers))], self.work.tick
                results = run_process_group(runner.client, Pickled(self.program), chosen, gpus, self.hear, check)
                return [pickle.loads(result) for result in results]
            except MemberFailedError as failure:
                cause = failure.caught.exception()
                # A mistake in the use of shardmr, or a bad sample, would only happen again.
                if self.program.restarts == budget or isinstance(cause, UsageError | SampleError):
                    after = f"That was after {counted(self.program.restarts, 'restart')}, with max_restarts={budget}."
                    raise JobError(f"{failure}\n{after}") from cause
                workers = places.wait(wanted, min(timeout, _REPLACEMENT_SECONDS)) or places.wait(1, timeout)
                if not workers:
                    raise JobError(f"{failure}\nNo worker is left to restart on. Add some, and train again.") from cause
                self.work.view.ranks.clear()
                self.program = replace(self.program, restarts=self.program.restarts + 1)
                self.progress.say(f"shardmr: {failure} Restarting on {counted(self._size(len(workers)), 'rank')}.")

    def hear(self, rank: int, kind: str, value: Any) -> None:
        if kind == "speed":
            self.work.view.note_rank(value)
            return
        if kind == "batch":
            self.batches.add(value)
            return
        self.metrics.append({**value, "rank": rank})
        if rank == 0 and time.monotonic() - self.shown > _SHOW_SECONDS:
            self.shown = time.monotonic()
            self.progress.say(f"shardmr: {_line(value)}")

    def _size(self, room: int) -> int:
        """The most ranks that fit, and that every global batch divides among."""
        totals = self.batches or {self.program.ranks}
        return max(
            size for size in range(1, min(room, self.program.ranks) + 1) if not any(total % size for total in totals)
        )


def _line(metrics: Mapping[str, Any]) -> str:
    shown = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in metrics.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items() if name != "rank")
