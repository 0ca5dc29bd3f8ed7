"""Finds the samples with some keys, and has their shards written again without them."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmr.cluster.connect import default_client, inline_if_small
from shardmr.cluster.runners import TaskCall, Tasks, run_tasks
from shardmr.common.errors import JobError, UsageError, printable
from shardmr.common.threads import map_io
from shardmr.formats.compression import shard_suffix
from shardmr.monitor.progress import Progress, counted
from shardmr.ops.columns import KEYS
from shardmr.processes.spawn import stopping_on_sigterm
from shardmr.run.jobs.earlier_downloads import load_notes
from shardmr.run.removal import traces
from shardmr.run.removal.rewrite import Rewrite, rewrite
from shardmr.run.tasks.options import Options, planning_with
from shardmr.run.views.selector import Rows, Selector
from shardmr.sources.base import Part
from shardmr.sources.picked import samples_at
from shardmr.sources.shards import Shards
from shardmr.storage import commits, pending_cuts, removals, shared_indexes
from shardmr.storage.cache import ShardCache, locked
from shardmr.storage.catalog import Catalog
from shardmr.storage.commits import OURS, short_hash
from shardmr.storage.job_files import Folder, io_threads
from shardmr.storage.location import Location
from shardmr.storage.removals import Cut, Numbered, Tombstones, key_hash, mark_of, may_be_row_number, payload_of
from shardmr.storage.shard_reader import ReadContext, StoredShard

_SHOWN = 20


class Removal(int):
    """The number of samples that `remove` took out of the shards, or in a dry run would."""

    shards: dict[str, int]
    """How many that is for each shard."""
    failed: int
    """How many more it took out of the failed samples."""
    missing: list[str]
    """The keys that no sample has, and that were not removed earlier."""


class _Found(NamedTuple):
    part: Part
    shard: StoredShard
    keys: dict[int, str]
    """By place."""
    cut: Cut


def remove(catalog: Catalog, keys: frozenset[str], options: Options, cache: ShardCache | None) -> Removal:
    with ExitStack() as stack, stopping_on_sigterm(), planning_with(options):
        for location in () if options.dry_run else sorted(_parts_by_folder(catalog), key=str):
            if location.is_local:
                os.makedirs((location / OURS).url, exist_ok=True)
                stack.enter_context(locked(f"{location.url}/{OURS}/remove.lock", waiting_for="another removal"))
            pending_cuts.finish_all(location, removals.folder_of(location).entries())
        began = time.time()
        folders = [_InFolder(Folder(own), parts, keys) for own, parts in _parts_by_folder(catalog).items()]
        for folder in folders:
            folder.search(began, options.dry_run)
        found = [own for folder in folders for own in folder.found]
        if not options.dry_run:
            for folder in folders:
                folder.begin()
            _rewrite(found, options)
            for folder in folders:
                folder.end(cache)
    removal = Removal(sum(len(own.keys) for own in found))
    removal.shards = {own.part.label: len(own.keys) for own in found}
    removal.failed = sum(len(samples) for folder in folders for _, _, samples in folder.failed)
    removal.missing = sorted(keys.difference(*(folder.known for folder in folders)))
    if missing := removal.missing:
        listed = ", ".join(f'"{printable(key)}"' for key in missing[:_SHOWN]) + " and others" * (len(missing) > _SHOWN)
        logging.getLogger("shardmr").warning(
            "%s not found in %s: %s.", counted(len(missing), "key"), catalog.label, listed
        )
    return removal


def _parts_by_folder(catalog: Catalog) -> dict[Location, list[Part]]:
    try:
        parts = {part.label: part for part in Shards(catalog).parts()}
    except JobError as error:
        raise JobError(
            f"{str(error).partition('. ')[0]}. Run that job to its end, and remove the samples then."
        ) from None
    folders: dict[Location, list[Part]] = {}
    for part in parts.values():
        assert part.shard
        location = part.shard.location
        if part.shard.is_once or not location.can_list or location.protocol == "hf":
            raise UsageError(
                f"{location} cannot be written again. Copy it with write(folder), and remove from the copy."
            )
        if location.is_local and os.path.islink(location.url):
            raise UsageError(
                f"{location} is a link, so the samples would stay in {os.path.realpath(location.url)}. Name that."
            )
        if not shard_suffix(location.name):
            raise UsageError(
                f"{location} is no tar shard. Remove from the shards that it was made of, and run its job again."
            )
        folders.setdefault(location.parent, []).append(part)
    return folders


@dataclass
class _InFolder:
    folder: Folder
    parts: Sequence[Part]
    keys: frozenset[str]

    def search(self, began: float, is_dry: bool) -> None:
        folder, keys = self.folder, self.keys
        self._shards = [part.shard.location for part in self.parts if part.shard]
        self._names = {shard.name for shard in self._shards}
        is_all = self._names.issuperset(name for name in folder.files if shard_suffix(name))
        self._only = None if is_all else self._names
        selector = Selector(self.parts, (), folder.location.label, {}, writes_beside=not is_dry)

        def search_shard(rows: Rows) -> _Found | None:
            listed, shard = rows.all_keys().tolist(), rows.part.shard
            if keys.isdisjoint(listed) or not shard:
                return None
            places = {place: key for place, key in enumerate(listed) if key in keys}
            cut = Cut(began, list(places), selector.summaries[rows.number], rows.content, shard.stat[:2], "")
            return _Found(rows.part, shard, places, cut)

        def search_failed(entry: tuple[StoredShard, str]) -> tuple[StoredShard, str, list[dict[str, Any]]]:
            return *entry, [sample for sample in entry[0].samples() if traces.failed_key(sample) in keys]

        self.found = [own for own in selector.each(range(len(self.parts)) if keys else (), search_shard) if own]
        files = traces.failed_samples(folder.location, self._only)
        self.failed = [own for own in map_io(search_failed, files, io_threads(folder.location)) if own[2]]
        self._present = {key for own in self.found for key in own.keys.values()}
        self._present |= {traces.failed_key(sample) for _, _, samples in self.failed for sample in samples}
        self._present |= traces.keys_set_aside(folder.location, keys)
        self._earlier = removals.tombstones_in(folder.location)
        self.known = self._present | {key for own in self._earlier for key in keys if own.has(key)}

    def begin(self) -> None:
        """From here on no job writes the samples again, and no manifest is out of date."""
        folder, self._urls = (
            self.folder,
            {url for own in self._earlier for each in own.numbered.values() for url in each.urls},
        )
        changed = {own.shard.location.name for own in self.found} | {name for _, name, _ in self.failed}
        recorded = folder.commits(folder.recorded) if self.known else {}
        self._unchanged = {
            name: commit
            for name, commit in recorded.items()
            if name not in changed and not any(own[0] in self.known for own in commit.failures)
        }
        if not self._present:
            return
        entries = self._entries(recorded)
        numbered = {key_hash(key): own for key, own in entries.items() if may_be_row_number(key)}
        named = {key_hash(key): list[str]() for key in self._present - entries.keys()}
        named |= {key_hash(key): [own.payload, *own.urls] for key, own in entries.items() if not may_be_row_number(key)}
        self._urls.update(url for own in numbered.values() for url in own.urls)
        inputs = [state.inputs for job in folder.jobs if (state := job.state()) and state.inputs]
        Tombstones(named, numbered, inputs, self._only).save(folder.location)
        for job in folder.jobs:
            job.remove_manifests()

    def _entries(self, recorded: Mapping[str, commits.Commit]) -> dict[str, Numbered]:
        """For the samples that a job has made, or failed to."""

        def entry(name: str, sample: Mapping[str, Any], urls: Sequence[str]) -> Numbered:
            origin = short_hash(recorded[name].origin.version) if name in recorded else None
            return Numbered(name, origin, mark_of(payload_of(sample)), urls)

        entries = {}
        for _, name, samples in self.failed:
            for sample in samples:
                row = {field: value for field, value in sample.items() if not field.endswith(traces.ERROR_FIELD)}
                entries[traces.failed_key(sample)] = entry(name, row, removals.url_marks_in(row))
        for own in (own for own in self.found if own.shard.location.name in recorded):
            notes = load_notes(location := own.shard.location, own.cut.content)
            for sample in samples_at(own.part, list(own.keys), ReadContext()):
                urls = [removals.url_mark(*hashes[:2]) for hashes in [notes.get(sample["__key__"])] if hashes]
                entries[sample["__key__"]] = entry(location.name, sample, urls)
        return entries

    def end(self, cache: ShardCache | None) -> None:
        """It also clears up after a call that was killed."""
        if not self.known:
            return
        location = self.folder.location
        for file, _, _ in self.failed:
            traces.clear_failed(file, self.known)
        traces.clear_records(Folder(location), self._names - self._unchanged.keys(), self.known)
        for job in self.folder.jobs:
            traces.clear_job_files(job, self._unchanged, self.known)
        histories = dict(zip(self._shards, removals.histories(self._shards), strict=True))
        traces.clear_earlier_versions(Folder(location), {shard: own for shard, own in histories.items() if own}, cache)
        traces.clear_set_aside(location, self.known, self._urls)
        traces.clear_unfinished(self.folder, self._names, [own.shard.location.name for own in self.found])
        traces.warn_of_other_files(self.folder, [own.shard.location.name for own in self.found])


def _rewrite(found: Sequence[_Found], options: Options) -> None:
    sizes = [own.part.nbytes() for own in found]
    calls = (
        TaskCall(own.part.name, Rewrite(own.shard, frozenset(own.keys.values()), own.cut, (KEYS.code(),)))
        for own in found
    )
    is_here = any(not own.part.is_portable for own in found)
    client = "inline" if is_here else inline_if_small(options.client or default_client(), sum(sizes) / 8)
    progress = Progress(sizes, shown=options.progress is not False and client != "inline", title="remove")
    entries: dict[Location, list[shared_indexes.Entry]] = {}
    try:
        for at, entry in (
            run_tasks(client, Tasks(rewrite, None, calls, len(found), "remove"), progress) if found else ()
        ):
            if entry:
                entries.setdefault(found[at].shard.location.parent / OURS / "index", []).append(entry)
    finally:
        for folder, listed in entries.items():
            shared_indexes.add_to_listing(folder, listed)
