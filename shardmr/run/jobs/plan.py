"""Decide which of a job's shards to make and which to reuse. Planning changes nothing in storage."""

import functools
import logging
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardmr.common.errors import JobError, MissingError, ShardmrError, StaleError, UsageError
from shardmr.common.threads import map_io
from shardmr.run.jobs.earlier_downloads import EarlierDownloads
from shardmr.run.jobs.outputs import Target
from shardmr.run.jobs.pairs import Pair, Pairs, PairTable
from shardmr.run.jobs.retry import Retry
from shardmr.run.jobs.sinks import Sink
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Part, Source, numbered_name
from shardmr.sources.evidence import check_not_used_up, still_holds
from shardmr.storage import patterns
from shardmr.storage.catalog import Names, check_shard_count
from shardmr.storage.commit_table import NONE
from shardmr.storage.commits import Code, Commit, Ledger, Origin, code_change, record_of, retry_record_of
from shardmr.storage.copies import is_as_recorded
from shardmr.storage.job_files import Folder, JobFiles
from shardmr.storage.location import Location

_INPUT_CHANGED = "its input changed"


@dataclass
class JobPlan:
    pairs: Pairs
    folders: dict[Location, tuple[Folder, Pairs]]
    code: Code
    pattern: str
    leftovers: list[Location]
    """Outputs of an earlier, longer run, which would read as part of this one."""

    upstream: Ledger = field(default_factory=Ledger)
    """The account of the exchanges that come before these pairs."""
    was_extended: bool = False
    began_with_one: bool = False
    task: dict[str, Any] | None = None
    superseded: list[JobFiles] = field(default_factory=list)
    """Earlier jobs that divided the same work in another way."""
    removed: dict[Location, Commit] = field(default_factory=dict)
    """Those of the leftovers that have a commit."""
    evidence: str | None = None
    """Of the inputs of those exchanges."""

    def to_run(self) -> Pairs:
        return self.pairs.having(self.pairs.table.reasons).in_order_of_work()

    def replaced(self, with_merged: bool = False) -> Iterator[tuple[Location, Commit]]:
        """The finished shards that the job will make anew or remove."""
        for pair in self.pairs.having(self.pairs.table.reasons):
            if (commit := pair.earlier) and (with_merged or not pair.merges):
                yield pair.output, commit
        yield from self.removed.items()


def target_of(source: Source, out: Names, options: Options, sink: Sink) -> Target:
    given = options.storage_options
    return Target(out, source.home().lent_options if given is None else given, sink)


def make_plan(
    parts: Sequence[Part],
    target: Target,
    code: Code,
    options: Options,
    downloads: EarlierDownloads,
    is_current: Callable[[Commit], bool] | None = None,
    task: dict[str, Any] | None = None,
) -> JobPlan:
    """After an exchange, `is_current` says whether a commit has the evidence of the exchange's inputs."""
    check_shard_count(len(parts), "The job")
    table = PairTable(parts, target.outputs(parts))
    folders = {own: (Folder(own, table.commits), Pairs(table, numbers)) for own, numbers in table.by_folder.items()}
    is_listed = parts[0].name == numbered_name(0) and not parts[0].shard and not task
    numbered = f"shard-%06d{target.sink.suffix}" if is_listed and target.folder else ""
    pattern = target.pattern.name if target.pattern else numbered
    plan = JobPlan(Pairs(table, range(len(parts))), folders, code, pattern, [], task=task)
    for folder, its_pairs in folders.values():
        try:
            _ReuseCheck(folder, its_pairs, code, options, is_current, bool(task), bool(pattern)).decide()
            _check_companions(folder, its_pairs, target.sink, options)
            if pattern and task and task["number"] + 1 < task["count"]:
                extra = []  # the last task knows where the outputs end
            elif pattern and (is_listed or task or any(pair.reason not in (None, "it is new") for pair in its_pairs)):
                extra = _leftovers(folder, its_pairs, pattern, options, downloads.reuses, target.first_number)
            else:
                extra = _orphans(folder, its_pairs, options)
        except StaleError as error:
            raise downloads.explained(error) from error.__cause__
        plan.leftovers += [*extra, *(file for own in extra for file in target.sink.companions(own, 0))]
        plan.removed |= {folder.location / name: own for name, own in folder.commits([e.name for e in extra]).items()}
    downloads.check(plan.replaced(), code)
    return plan


def input_parts(source: Source, target: Target) -> Sequence[Part]:
    try:
        parts = source.parts_for_job(target.own)
    except MissingError as error:
        try:
            source.parts()
        except ShardmrError:
            raise error from None
        raise UsageError(f"Every shard of {source} is also an output of this job. Write elsewhere.") from None
    if not parts:
        raise UsageError(f"{source} has no shards to process yet.")
    return parts


class _ReuseCheck:
    """Weighs each pair against what one folder holds."""

    def __init__(
        self,
        folder: Folder,
        pairs: Pairs,
        code: Code,
        options: Options,
        is_current: Callable[[Commit], bool] | None,
        is_task: bool,
        is_numbered: bool,
    ) -> None:
        self.is_task, self.is_numbered = is_task, is_numbered
        self.folder, self.pairs, self.code, self.options, self.is_current = folder, pairs, code, options, is_current
        self.unversioned, self.is_merged = 0, pairs[0].part.is_merged

    @functools.cached_property
    def inputs(self) -> set[str]:
        return {pair.origin.name for pair in self.pairs}

    @functools.cached_property
    def _named(self) -> set[str]:
        return _named(self.folder, self.pairs)

    def decide(self) -> None:
        # Files are listed before records and headers, since another driver writes them in the opposite order.
        files, recorded = self.folder.files, self.folder.recorded
        commits = self.folder.each_commit([name for name in self.pairs.names() if name in recorded])
        doubtful, retried = [], retry_record_of(self.pairs[0].output).parent.entries() if self.folder.jobs else {}
        for pair in self.pairs:
            stat = files.get(name := pair.name)
            number, commit = next(commits) if name in recorded else (NONE, None)
            if stat and stat.is_folder:
                raise UsageError(f"The output {pair.output} is a folder. Move it away, or write elsewhere.")
            if stat is None and commit:
                stat = pair.output.stat_or_none()
            if stat is None:
                pair.redo("it is missing" if commit else "it is new")
                continue
            pair.note_earlier(number)
            if self.options.existing == "overwrite":
                pair.redo('existing="overwrite"')
            elif commit is None and name not in self._named:
                raise _not_ours(pair.output)
            elif commit is None:
                pair.redo("it was never committed")
                if (record := retry_record_of(pair.output)).name in retried and (retry := Retry.load(record)):
                    pair.note_earlier(self.folder.table.add(retry.commit) if retry.commit.size == stat.size else NONE)
                    if self._can_merge(pair, retry.commit):
                        pair.redo("the retry of its failed samples did not finish", merges=True)
            elif self.options.retry_failed and commit.ledger.failed:
                pair.redo(f"{commit.ledger.failed:,} of its samples failed", self._can_merge(pair, commit))
            elif reason := self._reason_to_redo(pair, commit):
                pair.redo(reason)
            else:
                pair.reuse()
                doubtful += [] if commit.describes(stat) else [pair]
        map_io(_confirm, doubtful)
        pairs = self.pairs if self.is_current else self.pairs.having(self.pairs.table.with_evidence)
        self._weigh_evidence([pair for pair in pairs if pair.is_done or (pair.merges and pair.earlier)])
        if self.unversioned:
            logging.getLogger("shardmr").warning(
                "%s has %d shards whose records know only the size of their input on the Hub, so a change there can go "
                'unseen. existing="overwrite" makes them again, with versions.', self.folder.location, self.unversioned,
            )  # fmt: skip

    def _weigh_evidence(self, pairs: list[Pair]) -> None:
        """Last, since it may take a pass over the input."""

        def is_current(pair: Pair) -> bool:
            earlier = pair.earlier
            assert earlier
            if self.is_current:
                return self.is_current(earlier)
            records = (record_of(pair.output), retry_record_of(pair.output)) if pair.merges else ()
            retry = next(filter(None, map(Retry.load, records)), None)
            if not (evidence := earlier.evidence) or still_holds(evidence, pair.part, retry.failed_at if retry else ()):
                return True
            if earlier.ledger.read:
                check_not_used_up(pair.part)
            return False

        if not self.is_current:
            pairs = [pair for pair in pairs if self.options.rechecks(pair.part)]
            if unknown := sum(not (pair.earlier and pair.earlier.evidence) for pair in pairs):
                warn_of_no_evidence(self.folder.location, unknown)
        for pair, is_same in zip(pairs, map_io(is_current, pairs, 1 if self.is_current else 8), strict=True):
            if not is_same:
                pair.redo(_INPUT_CHANGED)

    def _reason_to_redo(self, pair: Pair, commit: Commit) -> str | None:
        if commit.origin.version and commit.origin == pair.origin and not commit.origin.name.startswith("hf://"):
            self._check_code(pair, commit)
            return None
        if self.is_merged and commit.origin.name == pair.origin.name:
            # One exchange's shards and another's do not add up, so not even existing="keep" can mix them.
            self._check_code(pair, commit)
            return None if commit.origin == pair.origin and pair.origin.version else _INPUT_CHANGED
        if self.options.existing == "keep" and not self.is_merged:
            # In an array, such an output may hold what is now another task's share.
            may_have_shifted = self.is_task and (self.is_numbered or not pair.part.shard)
            return _INPUT_CHANGED if may_have_shifted and commit.origin != pair.origin else None
        if commit.origin.name != pair.origin.name and self._is_anothers(commit.origin, pair):
            raise JobError(
                f"Output names collide: {pair.output} was made from {commit.origin.name or 'items or loose files'}, and "
                f'this job would make it from {pair.part.label}. Write elsewhere; or pass existing="keep" if that is '
                'the same data, or existing="overwrite" to replace it.'
            )
        if commit.origin.version == f"{pair.part.nbytes()}:None" and pair.origin.name.startswith("hf://"):
            self.unversioned += 1
            pair.origin = commit.origin
        is_shifted = commit.origin.name != pair.origin.name and commit.origin.name in self.inputs
        if pair.origin.version is None or commit.origin.version != pair.origin.version or is_shifted:
            return _INPUT_CHANGED if pair.origin.version else "its input is a stream"
        self._check_code(pair, commit)
        return None

    def _can_merge(self, pair: Pair, commit: Commit) -> bool:
        """With existing="keep", what the earlier code made is trusted, unless it was encoded another way."""
        compared = slice(-1 if self.options.existing == "keep" else 0, None)
        is_same_input = pair.origin.version is not None and commit.origin == pair.origin
        return is_same_input and not code_change(commit.code[compared], self.code[compared])

    def _check_code(self, pair: Pair, commit: Commit) -> None:
        if (
            self.options.existing == "check"
            and commit.code != self.code
            and (change := code_change(commit.code, self.code))
        ):
            raise StaleError(
                f'The code has changed since {pair.output} was made: {change}. Pass existing="overwrite" to redo every '
                'shard, or existing="keep" to keep the finished ones. To say yourself when the code changes, give version=.'
            )

    def _is_anothers(self, earlier: Origin, pair: Pair) -> bool:
        """Whether the output's earlier input is a different one, and not this one under its old name."""
        if earlier.name in self.inputs:
            return False
        if earlier.name.startswith("pipe:") or "://" in earlier.name or not self.folder.location.is_local:
            return earlier.version != pair.origin.version  # a recorded name is never opened, unless it is a local file
        return os.path.exists(os.path.join(self.folder.location.url, earlier.name))


def other_jobs(folder: Folder, pairs: Pairs) -> list[JobFiles]:
    """Without an earlier run to the same outputs, whose header may be large and would tell nothing new."""
    return [job for job in folder.jobs if job.id != pairs.job_id]


def _named(folder: Folder, pairs: Pairs) -> set[str]:
    """The files that some job has set out to write."""
    others = other_jobs(folder, pairs)
    own = pairs.names() if len(others) < len(folder.jobs) else ()
    return {*own, *(name for job in others for name in job.header.outputs)}


def warn_of_no_evidence(folder: Location, count: int) -> None:
    logging.getLogger("shardmr").warning(
        "%s has %d shards from an earlier release, which did not record the files that a table names, or what a "
        'generator or a command gave. A change there goes unseen until existing="overwrite" makes them again.',
        folder, count,
    )  # fmt: skip


def _check_companions(folder: Folder, pairs: Pairs, sink: Sink, options: Options) -> None:
    if not sink.companions(pairs[0].output, 0):
        return
    named = _named(folder, pairs)
    for pair in pairs:
        for file, size in sink.companions(pair.output, own.ledger.written if (own := pair.commit) else 0).items():
            stat = folder.files.get(file.name)
            if pair.is_done and (not stat or stat.size != size):
                pair.redo(f"its {file.name} is missing or damaged")
            elif stat and pair.output.name not in named and not pair.earlier and options.existing != "overwrite":
                raise _not_ours(file)


def _not_ours(file: Location) -> JobError:
    return JobError(
        f'{file} exists, and no shardmr job wrote it. Move it away, write elsewhere, or pass existing="overwrite" to replace it.'
    )


def _confirm(pair: Pair) -> None:
    assert pair.commit is not None
    if not (stat := pair.output.stat_or_none()) or not is_as_recorded(pair.output, stat, pair.commit, proves=True):
        pair.redo("it no longer matches its record")


def _orphans(folder: Folder, pairs: Pairs, options: Options) -> list[Location]:
    """Outputs of an earlier run whose inputs are gone. Other jobs may share the folder, and theirs stay."""
    others = other_jobs(folder, pairs) if options.existing != "keep" else []
    names = set(pairs.names() if others else ())
    jobs = [job for job in others if not names.issuperset(job.header.outputs)]
    if not jobs:
        return []
    sources = {posixpath.dirname(pair.origin.name): own.parent for pair in pairs if (own := pair.part.location)}
    present = functools.cache(lambda source: source.entries())

    def is_gone(name: str, is_same_job: bool) -> bool:
        if name == "an exchange":
            return is_same_job and pairs[0].part.is_merged
        parent, last = posixpath.split(name)
        if parent in sources:
            source = sources[parent]
            return last not in present(source) if source.can_list else (source / last).stat_or_none() is None
        is_path = is_same_job and folder.location.is_local and ":" not in name
        return is_path and not os.path.exists(os.path.join(folder.location.url, name)) and not any(
            source.is_local and last in present(source) for source in sources.values()
        )  # fmt: skip

    found: dict[str, str] = {}
    for job in jobs:
        earlier = dict(zip(job.header.outputs, job.header.inputs, strict=True))
        is_same_job = not names.isdisjoint(earlier)
        extra = earlier.keys() & folder.files.keys() - names
        found |= {name: earlier[name] for name in extra if earlier[name] and is_gone(earlier[name], is_same_job)}
    if found and options.existing == "check" and not pairs[0].part.is_merged:
        first, more = min(found), f", and so are those of {len(found) - 1:,} more" * (len(found) > 1)
        raise StaleError(
            f"{folder.location / first} was made from {found[first]}, which is gone{more}. Their samples would read as "
            'part of this run. Delete those shards, or pass existing="overwrite" to remove them and redo the others, or '
            'existing="keep" to keep them.'
        )
    return [folder.location / name for name in sorted(found)]


def _leftovers(
    folder: Folder, pairs: Pairs, pattern: str, options: Options, reuses: bool, first: int
) -> list[Location]:
    """The numbers before `first` are those of other tasks."""
    headers = (job.header for job in other_jobs(folder, pairs))
    earlier = {name for header in headers if header.target == pattern for name in header.outputs}
    earlier -= {patterns.numbered(pattern, number) for number in range(first)}
    names = sorted(earlier.intersection(folder.files) - set(pairs.names()))
    # After an exchange all shards are redone, and the earlier ones have no part in the result. Downloads are set aside.
    removes = options.existing == "overwrite" or pairs[0].part.is_merged or (reuses and options.existing == "check")
    if names and options.existing == "check" and not removes:
        raise StaleError(
            f"{folder.location} holds {len(names):,} more shards from an earlier run, from {names[0]} on. They would "
            'read as part of this one. Pass existing="overwrite" to remove them, or write elsewhere.'
        )
    return [folder.location / name for name in names] if removes else []
