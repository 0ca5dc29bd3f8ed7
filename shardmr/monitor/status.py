"""Where a job stands, and its ledger, from what it has stored."""

import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from shardmr.common.errors import MissingError, printable
from shardmr.common.lazy import Lazy, collector_paused
from shardmr.monitor import pages
from shardmr.monitor.progress import Progress, counted, duration, size
from shardmr.monitor.view import StageView, WorkView
from shardmr.storage import patterns
from shardmr.storage.commits import (
    FAILED_BY,
    FILTERED_BY,
    PACKED,
    PADDED,
    TOKENIZED,
    TOKENS_WRITTEN,
    Commit,
    Ledger,
    Tallies,
    load_json,
    quarantine_of,
)
from shardmr.storage.job_files import Folder, JobFiles
from shardmr.storage.location import Location

_SHOWN_FAILURES, _SHOWN_STRAGGLERS = 5, 3
_OF_COMMITS = "state error shards shards_done per_cell names cells ledger to_come failures"
_OF_ANY_VIEW = "id name started seconds history samples_per_second bytes_per_second stages ranks"
_WORST_FIRST = ("failed", "vanished", "interrupted", "cancelled", "running", "done")


Outputs = Sequence[tuple[Location, Commit | None]]


def ledger_line(ledger: Ledger) -> str:
    added = f" + {ledger.added:,} added" if ledger.added else ""
    skipped = f" ({ledger.skipped:,} skipped, which are no part of a sample)" if ledger.skipped else ""
    if ledger.unmatched or ledger.unmatched_other:
        skipped += f"; unmatched in the join: {ledger.unmatched:,}, and {ledger.unmatched_other:,} on its other side"
    return (
        f"{ledger.read:,} read{added} = {ledger.written:,} written + {ledger.filtered:,} filtered + "
        f"{ledger.failed:,} failed{skipped}"
    )


def failure_line(shard: str, key: str, op: str, error: str) -> str:
    return printable(f'{shard}: {op} failed on "{key}": {error.partition(chr(10))[0]}')


def failure_lines(commits: Outputs, earlier: Sequence[Sequence[str]] = (), has_earlier: bool = False) -> list[str]:
    """The first few failed samples, and where all of them are kept. `earlier` ones failed before an exchange."""
    failed = list(islice(((shard, own) for shard, own in commits if own and own.ledger.failed), _SHOWN_FAILURES))
    own = [(shard.name, *failure) for shard, commit in failed for failure in commit.failures]
    lines = [failure_line(*failure) for failure in [*earlier, *own][:_SHOWN_FAILURES]]
    kept = [shard for shard, _ in failed[:1] or commits[:has_earlier]]
    return [*lines, *(f"Failed samples are kept in {quarantine_of(shard).parent}" for shard in kept)]


def straggler_lines(view: Mapping[str, Any]) -> list[str]:
    return [
        printable(f"Straggler: {name} in {stage}, {duration(seconds)}")
        + f"{' so far' * (worker not in ('', 'stopped'))} (usually {duration(usual)})"
        for seconds, name, worker, stage, usual in view.get("stragglers", ())[:_SHOWN_STRAGGLERS]
    ]


@dataclass(frozen=True)
class Counts:
    """A ledger as attributes of a status or a report."""

    read: int
    added: int
    written: int
    filtered: int
    failed: int
    skipped: int
    """Tar members that belong to no sample, such as folders."""
    unmatched: int
    """Samples that a join found no partner for."""
    unmatched_other: int
    """Rows or samples of a join's other side that nothing matched."""
    _tallies: Tallies

    @property
    def tokens_in(self) -> int:
        """The tokens that `Tokenize` made, or without it, those that went into `pack_sequences`."""
        return self._tallies.get(TOKENIZED) or self._tallies.get(PACKED, 0)

    @property
    def tokens_out(self) -> int:
        """The tokens that were written, with any `eos` and padding."""
        return self._tallies.get(TOKENS_WRITTEN, 0)

    @property
    def tokens_padded(self) -> int:
        """The padding that `pack_sequences` added."""
        return self._tallies.get(PADDED, 0)

    @property
    def failures_by_cause(self) -> dict[str, int]:
        """How many samples failed for each cause, such as "HTTP 404", or the class of your function's exception."""
        known = self._tallies.under(FAILED_BY)
        unknown = self.failed - sum(known.values())  # the records of earlier releases have no causes
        return {**known, "unknown": unknown} if unknown > 0 else known

    @property
    def filtered_by(self) -> dict[str, int]:
        """How many samples each filter with a `name` has dropped."""
        return self._tallies.under(FILTERED_BY)

    def _ledger_lines(self) -> list[str]:
        tokens = f"Tokens: {self.tokens_in:,} in, {self.tokens_out:,} out, {self.tokens_padded:,} of them padding"
        causes = [
            printable(f"{title}: " + ", ".join(f"{name} ({count:,})" for name, count in counts.items()))
            for title, counts in (("Filtered by", self.filtered_by), ("Failed by cause", self.failures_by_cause))
            if counts
        ]
        return [ledger_line(self._ledger()), *causes, *[tokens] * bool(self.tokens_in)]

    def _ledger(self) -> Ledger:
        return Ledger(*(getattr(self, name) for name in Ledger._fields[:-1]), self._tallies)  # type: ignore[call-arg]


@dataclass(frozen=True, repr=False)
class Status(Counts):
    """A job at one moment. The counts are those of its committed shards.

    `state` is "running", "done", "failed", "cancelled", "interrupted" (by a signal) or "vanished" (no heartbeat).
    """

    state: str
    shards: int
    shards_done: int
    error: str | None
    _commits: Outputs = field(compare=False)
    _bytes: int = field(compare=False)
    _note: str = field(default="", compare=False)
    _upstream: Ledger = field(default=Ledger(), compare=False)
    _views: Sequence[Mapping[str, Any]] = field(default=(), compare=False)

    @classmethod
    def _of(
        cls,
        state: str,
        commits: Outputs,
        error: str | None,
        note: str = "",
        upstream: Ledger = Ledger(),
        views: Sequence[Mapping[str, Any]] = (),
        quickly: Iterable[Commit | None] | None = None,
    ) -> "Status":
        """`quickly` gives the commits alone."""
        sizes = array("q")

        def ledgers() -> Iterator[Ledger]:
            for commit in filter(None, (own for _, own in commits) if quickly is None else quickly):
                sizes.append(commit.size)
                yield commit.ledger

        total = upstream.then(Ledger.total(ledgers()))
        return cls(*total, state, len(commits), len(sizes), error, commits, sum(sizes), note, upstream, views)

    @classmethod
    def _sum(cls, found: list["Status"]) -> "Status":
        if len(found) == 1:
            return found[0]
        worst = min(found, key=lambda status: _WORST_FIRST.index(status.state))
        commits = {shard: commit for status in found for shard, commit in status._commits}
        upstream, views = Ledger.total(own._upstream for own in found), [view for own in found for view in own._views]
        return cls._of(worst.state, list(commits.items()), worst.error, worst._note, upstream, views)

    def _earlier_failures(self) -> list[list[str]]:
        return [own for view in self._views for own in view.get("failures", [])[: view.get("failed_earlier", 0)]]

    def _failure_lines(self) -> list[str]:
        shards = self._commits if self.failed > self._upstream.failed else self._commits[:1]
        return failure_lines(shards, self._earlier_failures(), bool(self._upstream.failed))

    def _repr_html_(self) -> str:
        return pages.card(repr(self), self.shards_done, self.shards)

    def __repr__(self) -> str:
        stored = size(self._bytes)
        head, counts = f"{self.shards_done:,} of {counted(self.shards, 'shard')}, {stored}", self._ledger_lines()
        if not self.shards:  # the first half of an exchange, which has neither outputs nor a ledger yet
            head = (
                f"{counted(sum(view.get('samples', 0) for view in self._views), 'sample')} read, {self.failed:,} failed"
            )
            counts = counts[1:]
        lines = [
            f"{self.state}{self._note}: {head}",
            *counts,
            *self._failure_lines(),
            *(line for view in self._views for line in straggler_lines(view)),
            *(view["notice"] for view in self._views if view["notice"] and self.state == "running"),
            *(self.error or "").splitlines(),
        ]
        return "\n  ".join(lines)

    def to_json(self) -> dict[str, Any]:
        """The status as plain data, with each shard's own ledger under "outputs"."""
        outputs = [
            {"name": shard.name, "done": commit is not None}
            | ({**commit.ledger.to_json(), "bytes": commit.size, "input": commit.origin.name} if commit else {})
            | ({"quarantine": quarantine_of(shard).label} if commit and commit.ledger.failed else {})
            for shard, commit in self._commits
        ]
        named = {
            "failed_before_exchange": [
                dict(zip(("shard", "key", "op", "error"), own, strict=True)) for own in self._earlier_failures()
            ],
            "stragglers": [
                {"shard": name, "seconds": seconds, "stage": stage}
                for view in self._views
                for seconds, name, _, stage, _ in view.get("stragglers", ())
            ],
        }
        return {
            "state": self.state,
            **{name: value for name, value in vars(self).items() if name[0] != "_"},
            **{name: getattr(self, name) for name in ("tokens_in", "tokens_out", "tokens_padded") if self.tokens_in},
            **{name: counts for name in ("failures_by_cause", "filtered_by") if (counts := getattr(self, name))},
            **{name: own for name, own in named.items() if own},
            "outputs": outputs,
        }


def jobs_in(out: Location) -> tuple[Folder, list[JobFiles]]:
    """The jobs that write into a folder, or to a shard or a pattern in it."""
    folder = Folder(out)
    jobs = [*folder.first_halves, *folder.jobs]
    if not jobs:
        folder, names = Folder(out.parent), set(patterns.expand(out.name))
        jobs = [job for job in folder.jobs if job.header.target == out.name or not names.isdisjoint(job.header.outputs)]
        jobs = [job for job in folder.first_halves if job == JobFiles.of_first_half(out.parent, str(out))] + jobs
    if not jobs:
        raise MissingError(f"No shardmr job has written to {out}. Name a job's output folder.")
    return folder, jobs


@collector_paused()
def status_of(folder: Folder, job: JobFiles) -> Status:
    state, names, numbers, table = job.state(), job.header.outputs, array("i"), folder.table

    def commits() -> Iterator[Commit | None]:
        for number, commit in folder.each_commit(names, trusts=True):
            numbers.append(number)
            yield commit

    note = ""
    if state and state.state == "running":
        busy = f", {counted(state.in_progress, 'sample')} in open shards" if state.in_progress else ""
        note = f" (heartbeat {duration(max(time.time() - state.heartbeat, 0))} ago{busy})"
    note += f" in {state.stage}" if state and state.stage else ""
    if state and state.state == "done" and folder.can_list and (gone := set(names).difference(job.folder.names())):
        note += f", but {counted(len(gone), 'shard')} went missing, such as {printable(min(gone))}. Run the job again"
    by_shard = Lazy(lambda at: (job.folder / names[at], table.get(numbers[at])), range(len(names)))
    word, error = (state.word, state.error) if state else ("vanished", None)
    saved = load_json(job.file("view")) or {}
    # A rerun that had nothing to do leaves the view of the run before it. Those of the first release have no date.
    is_current = "as_of" in saved and state and (saved["id"] == state.run or saved["state"] == word == "done")
    upstream = Ledger.from_json(
        job.header.upstream or (saved.get("ledger", {}) if job.is_first_half and is_current else {})
    )
    return Status._of(word, by_shard, error, note, upstream, [saved] if is_current else [], commits())


def view_of(job: JobFiles) -> dict[str, Any]:
    """The dashboard's view of a job as its driver last saved it, with what has been committed since."""
    status = status_of(Folder(job.folder), job)
    saved = dict(status._views[0]) if status._views else {}
    is_whole = job.is_first_half or (saved.get("shards"), saved.get("shards_done")) == (
        status.shards,
        status.shards_done,
    )
    if saved and is_whole and saved["state"] == status.state:
        return saved
    found = _view_of_commits(job, status)
    if not saved:
        old = load_json(job.file("view")) or {}
        return found | {name: old[name] for name in _OF_ANY_VIEW.split() if name in old}
    if job.is_first_half:
        return saved | {"state": status.state, "error": status.error}
    if saved.get("per_cell") == 1:
        now = dict(zip(found["names"], found["cells"], strict=True))
        kept = {"ud", "xw", *["rw"] * (status.state == "running")}  # what the records alone cannot tell
        cells = (
            old if old + now[name] in kept else now[name]
            for name, old in zip(saved["names"], saved["cells"], strict=True)
        )
        found |= {"names": saved["names"], "cells": "".join(cells)}
    found["failures"] = status._earlier_failures() + found["failures"]
    found["to_come"] = status._upstream.written and max(
        status._upstream.written - sum(own.ledger.read for _, own in status._commits if own), 0
    )
    return saved | {name: found[name] for name in _OF_COMMITS.split()}


def _view_of_commits(job: JobFiles, status: Status) -> dict[str, Any]:
    names = [job.header.outputs[at] for at in job.header.order]  # in the order of work, as on the live page
    view = WorkView(id=job.id, kind="job", name="job", out=job.folder.label, files=[(job.folder.label, job.id)])
    view.stages.append(stage := StageView("write", names, Progress([], shown=False)))
    for number, (name, at) in enumerate(zip(names, job.header.order, strict=True)):
        if commit := status._commits[at][1]:
            stage.finish(number, commit)
            if commit.ledger.failed:
                stage.mark_failures(number)
            view.note_failures(name, commit.failures)
    view.state, view.error, view.ledger = status.state, status.error, status._ledger()
    return view.snapshot()
