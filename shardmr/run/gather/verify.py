"""Verify shards in parallel: their format, their records, and the jobs that wrote them."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from shardmr.cluster.connect import inline_if_small
from shardmr.cluster.runners import TaskCall, Tasks, run_tasks
from shardmr.cluster.task_context import TaskContext
from shardmr.common.errors import MissingExtraError, ShardmrError, printable
from shardmr.formats import codecs
from shardmr.formats.codecs.media import measure
from shardmr.formats.tar.writer import format_digest
from shardmr.monitor.progress import Progress
from shardmr.monitor.status import status_of
from shardmr.run.jobs.json_sink import JsonSink
from shardmr.run.jobs.sinks import TarSink
from shardmr.run.jobs.table_sink import TableSink
from shardmr.run.jobs.token_sink import TokenSink
from shardmr.storage.catalog import Catalog
from shardmr.storage.commits import load_commit, record_of
from shardmr.storage.job_arrays import JobArray
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

_SHOWN_PER_SHARD = 20


@dataclass
class Findings:
    shards: int
    samples: int
    with_records: int
    problems: list[str]


def verify(catalog: Catalog, client: Any, decode: bool, shown: bool) -> Findings:
    findings = Findings(0, 0, 0, [])
    shards = _find_shards(catalog, findings.problems)
    sizes = [shard.stat.size or 0 for shard in shards]
    progress = Progress(sizes, shown=shown, counts=lambda found: (found.samples, 0))
    if any(shard.is_once for shard in shards):
        client = "inline"
    elif not decode:  # only reading is about eight times as quick as running ops, and each file costs a little
        client = inline_if_small(client, sum(max(size, 4 * 2**20) for size in sizes) / 8)
    tasks = Tasks(
        _verify_shard, decode, [TaskCall(shard.location.name, shard) for shard in shards], len(shards), "check"
    )
    for _, result in sorted(dict(run_tasks(client, tasks, progress)).items()):
        findings.shards += 1
        findings.samples += result.samples
        findings.with_records += result.with_records
        findings.problems += result.problems
    return findings


def _find_shards(catalog: Catalog, problems: list[str]) -> list[StoredShard]:
    """The shards that are there. What is missing or unfinished is a finding, and no reason to stop."""
    lenient = replace(catalog, partial=True)
    try:
        shards = lenient.shards()
    except ShardmrError:
        shards = []
        for item in catalog.items:
            try:
                shards += replace(lenient, items=(item,)).shards()
            except ShardmrError as error:
                problems.append(str(error))
    named = {location for location, _ in catalog.items} | {shard.location for shard in shards}
    whole = {location for location, is_glob in catalog.items if not is_glob} - {shard.location for shard in shards}
    for location in sorted(whole | {location.parent for location in named if location.can_list}, key=str):
        problems += _job_problems(Folder(location), None if location in whole else named)
    return shards


def _job_problems(folder: Folder, named: set[Location] | None) -> Iterator[str]:
    if named is None and (array := JobArray.in_folder(folder)) and array.absent:
        yield array.refusal(folder, "and check again")
    for job in folder.jobs:
        outputs = [name for name in job.header.outputs if named is None or folder.location / name in named]
        if outputs and folder.is_unfinished(job):
            status = status_of(folder, job)
            yield (
                f"{folder.location} holds an unfinished job ({status.state}): {status.shards_done:,} of its "
                f"{status.shards:,} shards are done. Run the job again to finish it."
            )
            continue
        for name in outputs:
            if name not in folder.files:
                yield f"{folder.location / name} is missing, though a job wrote it. Run that job again to restore it."
            elif name not in folder.recorded:
                yield f"{folder.location / name} has lost its commit record. Run its job again to restore it."


def _verify_shard(decode: bool, shard: StoredShard, context: TaskContext) -> Findings:
    found = Findings(1, 0, 0, [])
    try:
        commit = None if shard.is_once else load_commit(shard.location)
        may_have_record = shard.location.can_list and not shard.is_once
        if (
            commit is None
            and may_have_record
            and Folder(shard.location.parent).can_list
            and record_of(shard.location).stat_or_none()
        ):
            found.problems.append(f"{shard.location} has a damaged commit record. Run its job again to restore it.")
        found.with_records = commit is not None
        others = (own for own in (TableSink(), JsonSink(), TokenSink()) if own.is_file(shard.location.name))
        state, sink = xxhash.xxh3_128(), next(others, TarSink())
        reading = ReadContext(check=context.check, watch=state.update)
        with closing(sink.read_back(shard, reading, commit is not None)) as samples:
            for sample in samples:
                found.samples += 1
                if decode and len(found.problems) < _SHOWN_PER_SHARD:
                    found.problems += _undecodable(sample)
                context.check()
                context.report(found.samples, reading.consumed / (shard.stat.size or float("inf")))
        if commit and (format_digest(state), found.samples) != (commit.digest, commit.ledger.written):
            found.problems.append(
                f"{shard.location} does not match its commit record: it has {found.samples:,} samples in "
                f"{reading.consumed:,} bytes with the digest {format_digest(state)}, and the record says "
                f"{commit.ledger.written:,} in {commit.size:,} with {commit.digest}. Remove it, and run its job again."
            )
    except MissingExtraError:
        raise
    except ShardmrError as error:
        found.problems.append(str(error))
    return found


def _undecodable(sample: dict[str, Any]) -> Iterator[str]:
    for name, value in sample.items():
        if isinstance(value, bytes) and codecs.kind_of(name) is not codecs.Kind.OBJECT:
            try:
                if codecs.is_image(name):
                    codecs.decode(name, value, "raw", False, codecs.images_module().load_every_frame)
                elif codecs.codec_of(name) or not measure(name, value, decodes=True):
                    codecs.decode(name, value, "raw", False)
            except MissingExtraError:
                raise
            except ShardmrError as error:
                yield printable(f'{sample["__url__"]}, sample "{sample["__key__"]}": {error}')
