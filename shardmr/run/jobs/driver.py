"""Runs a job from the user's process: plans it, submits a task for each shard, and adds up the results."""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from shardmr.cluster.config_file import load_early
from shardmr.cluster.connect import CLUSTER_VARIABLE, default_client, is_inline
from shardmr.cluster.runners import InlineRunner, Runner, TaskCall, Tasks, run_tasks
from shardmr.cluster.scripts import PARENT_VARIABLE
from shardmr.cluster.security import without_token
from shardmr.cluster.workers import Requirements
from shardmr.common.errors import JobError, ShardmrError, UsageError
from shardmr.common.lazy import Lazy
from shardmr.monitor import rank_speed
from shardmr.monitor.empty_results import warn_if_empty, warn_if_nothing_matched
from shardmr.monitor.progress import Listener, Progress
from shardmr.monitor.status import failure_lines
from shardmr.monitor.view import StageView
from shardmr.ops.base import Op
from shardmr.ops.fingerprint import fingerprint
from shardmr.ops.media import CountTokens, token_field
from shardmr.ops.per_sample import gpus_of
from shardmr.ops.sightings import check_all_seen
from shardmr.processes.pickling import Pickled
from shardmr.processes.spawn import cpu_count, stopping_on_sigterm
from shardmr.run.jobs.added_inputs import Inputs, in_earlier_order
from shardmr.run.jobs.array_task import as_task, replace_earlier_layout
from shardmr.run.jobs.earlier_downloads import EarlierDownloads
from shardmr.run.jobs.first_half import FirstHalf
from shardmr.run.jobs.one_task import wants_one_task
from shardmr.run.jobs.plan import input_parts, make_plan, target_of
from shardmr.run.jobs.sinks import Sink, TarSink
from shardmr.run.jobs.state_writer import JobStateWriter
from shardmr.run.jobs.write_task import WriteTask, run_write_task
from shardmr.run.tasks.failed_samples import ADVICE, RETRY_ADVICE, failure_limit_reason
from shardmr.run.tasks.options import Options, planning_with
from shardmr.run.tasks.scratch import Scratch
from shardmr.run.tasks.stage_config import StageConfig, title_of
from shardmr.run.tasks.stage_runner import first_inputs
from shardmr.run.tasks.work import Work
from shardmr.sources.base import Piece, Pipeline, Source
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.shards import ShardPart
from shardmr.storage import pending_cuts, removals
from shardmr.storage.catalog import Names
from shardmr.storage.columns import remove_outdated
from shardmr.storage.commits import OURS, TOKENS_WRITTEN, Commit, Ledger, quarantine_of
from shardmr.storage.job_files import Folder, JobFiles
from shardmr.storage.location import Location


class Driver(Listener):
    """Constructing one plans the job and checks it. `open` claims the outputs, and `run` makes them."""

    def __init__(
        self,
        source: Source,
        ops: Sequence[Op],
        out: Names,
        options: Options,
        sink: Sink | None = None,
        as_one_task: Pipeline | None = None,
        piece: Piece | None = None,
    ) -> None:
        """`as_one_task` is the form to run if `out` names one shard, or holds what that form made.

        With a `piece`, it is one task of a job array.
        """
        self._piece = piece
        self._first_half: FirstHalf | None = None
        self._work = Work(
            "job",
            title_of(source, ops),
            str(Pipeline(source, tuple(ops))),
            "Finished shards are kept: run it again to resume.",
        )
        self.view = self._work.view
        try:
            with planning_with(options), self._work.as_current():
                if as_one_task and wants_one_task(
                    as_one_task, target_of(source, out, options, sink or TarSink()), options
                ):
                    source, ops = as_one_task
                self._prepare(source, ops, out, options, sink)
        except BaseException as error:
            word = self._work.end(error)
            if self._first_half:
                self._first_half.fail(word, error)
            raise
        if options.dry_run or not self.to_run:
            self._work.end(None)

    def _prepare(self, source: Source, ops: Sequence[Op], out: Names, options: Options, sink: Sink | None) -> None:
        self.started = time.monotonic()
        self.options, self.id, self._is_piece = options, self._work.id, bool(source.piece)
        self._sink = sink or TarSink.of(options)
        write = self._sink.encoder()
        code = (*fingerprint(ops, options.version), *fingerprint([write], None))
        target = target_of(source, out, options, self._sink)
        self._scratch: Scratch | None = None
        folder = target.first_folder()
        self.view.identity |= {"out": folder.label, "failed_in": quarantine_of(folder / "any").parent.label}
        self._removed = functools.cache(lambda location: removals.folder_of(location).entries())
        if not options.dry_run and folder.can_list and not (folder.is_local and os.path.isfile(folder.url)):
            pending_cuts.finish_all(folder, self._removed(folder))
        self._downloads = downloads = EarlierDownloads(source, ops, self._sink, options, folder)
        if isinstance(source, Exchanged):
            from shardmr.run.jobs.exchange_plan import plan_exchange

            self._first_half = FirstHalf(target, self._work)
            with stopping_on_sigterm():
                self.plan, self._scratch = plan_exchange(
                    source, target, code, options, self._first_half, gpus_of(ops), downloads
                )
        else:
            inputs = Inputs(input_parts(source, target))
            task = self._piece and as_task(self._piece, inputs.parts, target, code, options)
            if options.existing != "overwrite" and not task:
                inputs = in_earlier_order(inputs.parts, target, any(op.downloads for op in ops))
            self.plan = make_plan(inputs.parts, target, code, options, downloads, task=task)
            self.plan.was_extended, self.plan.began_with_one = inputs[1:]
            replace_earlier_layout(self.plan, self._piece, target, options)
        self.to_run = self.plan.to_run()
        self.stop_word: str | None = None
        """Set this to "cancelled" or "interrupted", from any thread, to stop the job."""
        self.dashboard_link: str | None = None
        self.connected = threading.Event()
        self.is_inline = is_inline(options.client) or self._must_stay_here()
        self._client = options.client or default_client()
        load_early(self._client)
        self._state_writer = JobStateWriter(self.plan, self.id, self._on_beat)
        self.files = list(self._state_writer.jobs.values())
        if field := token_field([*source.earlier_ops(), *ops]):
            ops = (*ops, CountTokens(TOKENS_WRITTEN, field))
        merges = bool(self.plan.pairs.table.merging)
        self._config = StageConfig.of(
            ops, write, options, len(self.plan.pairs), first_draw=source.earlier_draws(), traces=merges
        )
        self._part_gpus = max((pair.part.gpus for pair in self.to_run[:1]), default=0)
        self._gpus = gpus_of(ops) + self._part_gpus
        if self.to_run and not self.is_inline:
            self._config.seal()
        reused = len(self.plan.pairs) - len(self.to_run)
        weights, shown = self.to_run.weights(), options.progress is not False
        self.progress = Progress(
            weights, reused, shown=shown, counts=lambda made: (made.ledger.read, made.ledger.failed)
        )
        self._add_stage()
        self._weight = sum(own or 1 for own in self.plan.pairs.table.weights)
        self._weight_done = self._weight - sum(own or 1 for own in weights)
        self._check_budget()

    def _add_stage(self) -> None:
        reused, have_failures = self.plan.pairs.done(), bytearray()

        def ledgers() -> Iterator[Ledger]:
            for pair, commit in reused.made():
                have_failures.append(commit.ledger.failed > 0)
                if commit.failures:
                    self.view.note_failures(pair.name, commit.failures)
                yield commit.ledger

        self._own_ledger, names = Ledger.total(ledgers()), reused.names()
        marks = Lazy(lambda at: (names[at], bool(have_failures[at])), range(len(names)))
        self._stage = StageView("write", self.to_run.names(), self.progress, marks)
        self._stage.tasks_id, self._stage.gpus = self.id, max((model.gpus for model in self._config.models), default=0)
        self._show_ledger()
        self.view.stages.append(self._stage)
        if not self._first_half:
            self.view.identity["name"] = self._config.title

    def _show_ledger(self) -> None:
        self.view.ledger, self.view.to_come = self.ledger, max(self.plan.upstream.written - self._own_ledger.read, 0)

    @property
    def ledger(self) -> Ledger:
        return self.plan.upstream.then(self._own_ledger) if any(self.plan.upstream) else self._own_ledger

    def failure_lines(self) -> list[str]:
        earlier, shards = self.view.failures[: self.view.failed_earlier], self.plan.pairs.commits()
        return failure_lines(
            shards if self._own_ledger.failed else shards[:1], earlier, bool(self.plan.upstream.failed)
        )

    def was_finished(self) -> bool:
        """Whether an earlier run has left nothing to do, not even in the job's files."""
        states = (job.state() for job in self._state_writer.jobs.values())
        return not (self.to_run or self.plan.leftovers or self.plan.superseded) and all(
            state and state.state == "done" for state in states
        )

    def open(self) -> None:
        try:
            self._downloads.set_aside(self.plan.replaced(), bool(self.to_run))
            self._state_writer.open()
        except BaseException as error:
            self._work.end(error)
            raise
        finally:
            self._work.save_to([])
            if self._first_half:
                self._first_half.remove()
        self._work.save_to(self.files)
        if not self.to_run:
            self._work.save_to([])  # the view of the run that did the work stays

    def run(self) -> None:
        try:
            self._make_outputs()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit):
                self.stop_word = self.stop_word or "interrupted"
            self._collect_ranks(is_last=True)
            with suppress(ShardmrError):
                self._count_late_commits()
            word = self._work.end(error, self.stop_word)
            with suppress(ShardmrError):
                self._state_writer.close(word, self.view.error)
            raise
        finally:
            self.connected.set()
        with self._work:
            self._collect_ranks(is_last=True)
            self._work.conclude(None)
            self._state_writer.close("done")
        # Where a task ran twice, the shard that stayed counts.
        self._own_ledger = Ledger.total(commit.ledger for _, commit in self.plan.pairs.made())
        warn_if_nothing_matched(self._own_ledger.unmatched, self.plan.upstream.written)
        warn_if_empty(self.ledger, self.plan.pairs.commits())
        self._clear_up()

    def _made(self) -> Iterator[tuple[Location, Commit]]:
        return ((pair.output, commit) for pair, commit in self.plan.pairs.made())

    def _clear_up(self) -> None:
        self._downloads.finish(self._made())
        have_columns = functools.cache(lambda folder: any((folder / OURS / "columns").names()))
        if earlier := {shard: own.digest for shard, own in self.plan.replaced(True) if have_columns(shard.parent)}:
            remove_outdated(earlier, {shard: own.digest for shard, own in self._made()})
        if self._scratch:
            self._scratch.clear()

    def _make_outputs(self) -> None:
        if self.to_run:
            self._run_on(self._runner())
        elif PARENT_VARIABLE in os.environ and self._client == os.environ.get(CLUSTER_VARIABLE):
            self._runner()  # a submitted script's job is listed even if nothing was left to do
        if not self._is_piece:
            check_all_seen(self._own_ledger.tallies)
        changed = self._sink.finish(self._made())
        for pair in self.plan.pairs if changed else ():
            if commit := changed.get(pair.output):
                pair.commit = commit

    def _run_on(self, runner: Runner) -> None:
        self.dashboard_link = runner.dashboard_link
        self._state_writer.state = replace(self._state_writer.state, dashboard=without_token(self.dashboard_link))
        self.connected.set()
        tasks = Tasks(
            run_write_task, (self._config, self.plan.code), self._calls(), len(self.to_run), self._config.title,
            self._requirements(), id=self.id, seconds=self._stage.seconds,
        )  # fmt: skip
        deque(run_tasks(runner, tasks, self.progress, self._stage, self), 0)

    def finish(self, task: int, result: Commit) -> None:
        self._count(task, result)
        self._check_budget()

    def _count_late_commits(self) -> None:
        """Of the tasks that finished as the job stopped, and whose results never came."""
        folders = {location: Folder(location) for location in self.plan.folders}
        for task, pair in enumerate(() if self._state_writer.lost else self.to_run):
            if not pair.is_done and (name := pair.name) in (folder := folders[pair.folder]).recorded:
                for commit in folder.commits([name]).values():
                    self._stage.finish(task, commit)
                    self._count(task, commit)

    def _count(self, task: int, result: Commit) -> None:
        pair = self.to_run[task]
        pair.commit = result
        self._state_writer.note_commit(pair)
        self._own_ledger = Ledger.total([self._own_ledger, result.ledger])
        self._stage.bytes += result.size
        self._show_ledger()
        if result.ledger.failed:
            self._stage.mark_failures(task)
            self.view.note_failures(pair.name, result.failures)
        self._weight_done += pair.weight or 1

    def _collect_ranks(self, is_last: bool = False) -> None:
        if self._state_writer.lost:
            self._work.save_to([])
        elif self.to_run:
            with suppress(ShardmrError):  # it is only for show
                for report in rank_speed.collect(self.files[0], self.id, removes=is_last):
                    self.view.note_rank(report)

    def _on_beat(self, job: JobFiles) -> None:
        if job.is_asked_to_stop(self.id):
            self._work.cancelled.set()
        if job is self.files[0]:
            self._collect_ranks()
            self._work.save()

    def _requirements(self) -> Requirements:
        job = self._state_writer.jobs[self.to_run[0].folder]
        readable = [*first_inputs([self.to_run[0].part]), job.file("state")]  # which shows that the folder is the same
        return Requirements(
            self._config.models, self.options.worker_timeout, readable, [job.folder], gpus=self._part_gpus
        )

    def _calls(self) -> Iterator[TaskCall]:
        downloads = Pickled(self._downloads.for_tasks) if self._downloads.for_tasks else None
        tombstones = functools.cache(lambda folder: removals.tombstone_names(self._removed(folder)))
        for pair in self.to_run:
            allowance = self.options.failure_cap - self.plan.upstream.failed - self._own_ledger.failed
            job = self._state_writer.jobs[pair.folder]
            task = WriteTask(
                part if type(part := pair.part) is ShardPart and not part.shard.location.options else Pickled(part),
                pair.output,
                pair.origin,
                job,
                allowance,
                self._sink,
                self._state_writer.state.inputs,
                pair.merges,
                self.plan.evidence,
                downloads,
                tombstones(pair.folder) if isinstance(self._sink, TarSink) else (),
            )
            yield TaskCall(pair.name, task)

    def tick(self) -> None:
        if self._work.cancelled.is_set():
            self.stop_word = self.stop_word or "cancelled"
        if self.stop_word:
            raise JobError(f"The job was {self.stop_word}. Finished shards are kept: run it again to resume.")
        if self._state_writer.lost:
            raise self._state_writer.lost
        if self._state_writer.state.in_progress != self.progress.in_progress:
            self._state_writer.state = replace(self._state_writer.state, in_progress=self.progress.in_progress)

    def _check_budget(self) -> None:
        # An exchange has read all its input by now, and checked that against the budget.
        own = self._own_ledger if any(self.plan.upstream) and self._weight_done < self._weight else self.ledger
        why = failure_limit_reason(self.options, own, self.progress.done, self._weight_done / self._weight)
        if why:
            advice = f"{ADVICE} {RETRY_ADVICE}"
            raise JobError("\n  ".join([why, *self.failure_lines()]) + f"\n{advice}")

    def _runner(self) -> Runner:
        if self.is_inline:
            return InlineRunner(use_cores=not is_inline(self.options.client))
        workers = min(len(self.to_run), -(-cpu_count() // (self.options.pool or 1))) or None
        return self._work.connect(self._client, workers, self._gpus, self.options.worker_timeout, self.progress.say)

    def _must_stay_here(self) -> bool:
        bound = next(iter(self.to_run.having(self.plan.pairs.table.bound)), None)
        if bound and self.options.client is not None:
            raise UsageError(
                f"Only this process can reach {bound.part.label} or {bound.output}. Leave client out, or use files."
            )
        return bound is not None
