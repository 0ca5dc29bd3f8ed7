"""Clears removed samples out of what lies around the shards: failed samples, the jobs' files, old downloads and caches."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from shardmr.common.threads import map_io
from shardmr.formats.codecs import decode_stored
from shardmr.formats.compression import shard_suffix
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.formats.tar.writer import Archive, pack
from shardmr.run.jobs.retry import failed_at_of
from shardmr.run.tasks.failed_samples import ERROR_FIELD
from shardmr.storage import commits, removals
from shardmr.storage.backends.base import Stat, final_name
from shardmr.storage.cache import ShardCache, forget_all_of
from shardmr.storage.columns import StoredColumns, remove_clusters, remove_outdated
from shardmr.storage.commits import OURS, Commit
from shardmr.storage.job_files import Folder, JobFiles, io_threads
from shardmr.storage.location import Location
from shardmr.storage.removals import Cut, may_be_row_number
from shardmr.storage.shard_reader import ReadContext, StoredShard

_SUFFIX = ".failed.tar"
_OF_OTHER_TOOLS = ("_info.json", "info.json", "sizes.json")


def failed_samples(folder: Location, only: Collection[str] | None) -> Iterator[tuple[StoredShard, str]]:
    """Each file of failed samples, with the name of its shard. `only` names shards."""
    for name, stat in (folder / OURS / "failed").entries().items():
        if name.endswith(_SUFFIX) and (only is None or name.removesuffix(_SUFFIX) in only):
            yield StoredShard(folder / OURS / "failed" / name, stat), name.removesuffix(_SUFFIX)


def failed_key(sample: Mapping[str, Any]) -> str:
    """It may be stored under another, if the writer refused its own."""
    note = max((name for name in sample if name.endswith(ERROR_FIELD)), key=len, default=None)
    return str(decode_stored(note, sample[note])["key"] if note else sample["__key__"])


def clear_failed(file: StoredShard, keys: Collection[str]) -> None:
    """They still count as failed in the ledger."""
    folder = file.location.parent.parent.parent
    with file.location.create(commits.scratch_of(folder)) as made:
        archive = Archive(made.write, None)
        for at, sample in enumerate(file.samples()):
            if failed_key(sample) not in keys:
                is_refused = archive.refusal(packed := pack(sample))
                archive.extend([(pack({**sample, "__key__": f"failed-{at}"}) if is_refused else packed)[2]])
        archive.finish()
        made.publish()
    forget_all_of(file.location)


def clear_records(folder: Folder, names: Collection[str], keys: Collection[str]) -> None:
    """A record names its shard's first failures."""
    for name, commit in folder.commits(names).items():
        if any(own[0] in keys for own in commit.failures) and (
            record := commits.load_record(shard := folder.location / name)
        ):
            failures = tuple(own for own in commit.failures if own[0] not in keys)
            commits.save_record(shard, record[0]._replace(failures=failures), record[1], failed_at_of(shard), True)


def clear_job_files(job: JobFiles, unchanged: Mapping[str, Commit], keys: Collection[str]) -> None:
    """The manifest is made again, of the `unchanged` commits and the other shards' records."""
    state, names = job.state(), job.header.outputs
    if view := commits.load_json(job.file("view")):
        failures, earlier = view.get("failures", []), view.get("failed_earlier", 0)
        view |= {"failures": [own for own in failures if own[1] not in keys]}
        view |= {"failed_earlier": sum(own[1] not in keys for own in failures[:earlier])}
    if state and state.state == "done":
        rest = [name for name in names if name not in unchanged]
        loaded = map_io(lambda name: commits.load_commit(job.folder / name), rest, io_threads(job.folder))
        found = {**unchanged, **dict(zip(rest, loaded, strict=True))}
        present = {name: commit for name in names if (commit := found[name])}
        job.save_manifest(present.items())
        if view and "ledger" in view:
            total = commits.Ledger.total(commit.ledger for commit in present.values())
            view["ledger"] = commits.Ledger.from_json(job.header.upstream or {}).then(total).to_json()
    if view:
        job.save("view", view)


def clear_earlier_versions(
    folder: Folder, histories: Mapping[Location, Sequence[Cut]], cache: ShardCache | None
) -> None:
    """What was learned or copied of the shards before they were cut."""
    present = {folder.location / name: own.digest for name, own in folder.commits(folder.recorded).items()}
    for back in range(max(map(len, histories.values()), default=0)):
        remove_outdated({shard: cuts[back].content for shard, cuts in histories.items() if cuts[back:]}, present)
    for shard, cuts in histories.items():
        forget_all_of(shard)
        for cut in cuts if cache else ():
            cache.forget(shard, Stat(*cut.stat))  # type: ignore[union-attr]
    if histories:
        remove_clusters(folder.location)


def keys_set_aside(folder: Location, keys: Collection[str]) -> set[str]:
    """Those of the keys that the downloads of an earlier run have, unless they may be the numbers of rows."""
    root = folder / OURS / "earlier"
    files = [(root / code / name, stat) for code in root.entries() for name, stat in (root / code).entries().items()]
    found = (
        key for file, stat in files if file.name.endswith(".tar") for key in StoredShard(file, stat).keys(ReadContext())
    )
    return {key for key in found if key in keys and not may_be_row_number(key)}


def clear_set_aside(folder: Location, keys: Collection[str], urls: Collection[str]) -> None:
    """Downloads that a rerun has kept. Their keys are old ones, so a row's number does not count."""
    import numpy as np

    root, parse = folder / OURS / "earlier", SampleParser()
    for within in (root / code for code in root.entries()):
        names = within.entries()
        for stem in (name.removesuffix(".rows") for name in names if name.endswith(".rows")):
            if not (rows := StoredColumns.decode((within / f"{stem}.rows").read(), stem)):
                continue
            index, kept, ends = rows.arrays["index"].copy(), list[int](), [0]
            new = commits.short_hash(stem, sorted(urls), sorted(keys))
            with (within / f"{new}.tar").create(commits.scratch_of(folder)) as made:
                archive = Archive(made.write, None)
                for at, (high, low, *_, start, end) in enumerate(index.T.tolist()):
                    key = parse(data := (within / f"{stem}.tar").read(start, end), stem)["__key__"]
                    if removals.url_mark(high, low) not in urls and (may_be_row_number(key) or key not in keys):
                        archive.extend([data])
                        kept.append(at)
                        ends.append(archive.size)
                if len(kept) == index.shape[1]:
                    continue
                archive.finish()
                made.publish()
            index = index[:, kept]
            index[3], index[4], index[5], index[6] = int(new, 16), np.arange(len(kept)), ends[:-1], ends[1:]
            if f"{stem}.columns" in names and (own := StoredColumns.decode((within / f"{stem}.columns").read(), stem)):
                arrays = {name: values[kept] for name, values in own.arrays.items()}
                (within / f"{new}.columns").write(StoredColumns(arrays, own.notes).encode())
            (within / f"{new}.rows").write(StoredColumns({"index": index}, rows.notes).encode())
            (within / f"{stem}.rows").remove()
        names = within.entries()
        for name in (name for name in names if f"{name.partition('.')[0]}.rows" not in names):
            (within / name).remove()


def clear_unfinished(folder: Folder, names: Collection[str], changed: Collection[str]) -> None:
    """Files that a killed process was writing. A job that runs in the same folder keeps its own."""
    folder.location.abort_uploads(names, changed)
    is_idle = not any(
        (state := job.state()) and state.word == "running" for job in (*folder.jobs, *folder.first_halves)
    )
    for within in (commits.scratch_of(folder.location), folder.location / OURS / "columns"):
        for name in (name for name in within.entries() if name.endswith(".tmp")):
            if is_idle or re.sub(r"(\.failed\.tar|(\.pending)?\.json)$", "", final_name(name)) in names:
                (within / name).remove()


def warn_of_other_files(folder: Folder, shards: Collection[str]) -> None:
    stems = {name.removesuffix(shard_suffix(name)) for name in shards}
    others = [
        name
        for name in sorted(folder.files)
        if name in _OF_OTHER_TOOLS or (not shard_suffix(name) and re.sub(r"(_stats|\.tar)?\.\w+$", "", name) in stems)
    ]
    if others and shards:
        logging.getLogger("shardmr").warning(
            "%s has files that other tools made of the old shards, such as %s. They may still list the removed samples.",
            folder.location, ", ".join(others[:3]),
        )  # fmt: skip
