"""Links die, so a job never replaces downloads unasked. It sets their shards aside, for its tasks to reuse by URL."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import xxhash

from shardmr.common.errors import LossError, StaleError
from shardmr.common.threads import map_io
from shardmr.formats import compression
from shardmr.formats.tar_headers import BLOCK
from shardmr.ops.base import Op, OpKind
from shardmr.ops.fetch.op import AllowedByRobots
from shardmr.ops.per_sample import Decode, FunctionOp, MapImage
from shardmr.run.jobs.sinks import Sink, TarSink
from shardmr.run.tasks.download_reuse import UNCLAIMED, Downloads, Hashes, hashes_of
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Source
from shardmr.storage import commits
from shardmr.storage.columns import DOWNLOADS, WRITTEN, ColumnFiles, StoredColumns
from shardmr.storage.commits import OURS, Code, Commit, code_change, code_id
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

if TYPE_CHECKING:
    from shardmr.ops.fetch.op import Fetch

_BY_SAMPLE = (OpKind.MAP, OpKind.SEEDED, OpKind.FILTER, OpKind.COUNT)
_ANEW = (
    'Write elsewhere, or pass existing="overwrite" to download everything anew, and lose those whose links have died.'
)


def save_notes(shard: Location, digest: str, notes: Mapping[str, Hashes], keys: Sequence[str]) -> None:
    """Beside a shard, the hashes of each of its samples."""
    import numpy as np

    if all(key in notes for key in keys):
        hashes = np.array([notes[key] for key in keys], "<u8").reshape(-1, 3)
        ColumnFiles(digest, shard).publish(StoredColumns({"key": np.array(keys, str), "hashes": hashes}), DOWNLOADS)


def load_notes(shard: Location, digest: str) -> dict[str, Hashes]:
    stored = ColumnFiles(digest, shard).load(DOWNLOADS)
    return dict(zip(*(stored.arrays[name].tolist() for name in ("key", "hashes")), strict=True)) if stored else {}


def downloads_in(source: Source, ops: Sequence[Op]) -> bool:
    return any(op.downloads for op in (*source.earlier_ops(), *ops)) or any(
        downloads_in(*branch) for branch in source.branches
    )


def _changes_only_images(op: Op) -> bool:
    own = op.fn if isinstance(op, FunctionOp) and op.kind is OpKind.MAP else None
    is_ours = isinstance(op, MapImage) or type(own).__module__.startswith("shardmr.image.")
    return isinstance(op, Decode | AllowedByRobots) or (
        is_ours and not any(word in str(op) for word in ("masks=", "boxes="))
    )


class EarlierDownloads:
    def __init__(self, source: Source, ops: Sequence[Op], sink: Sink, options: Options, home: Location) -> None:
        self.has_any, self._overwrites = downloads_in(source, ops), options.existing == "overwrite"
        self._root, self._code = home / OURS / "earlier", cast(Code, ())
        places = [at for at, op in enumerate(ops) if op.downloads]
        self.for_tasks: Downloads | None = None
        """None unless each sample that the job writes is made of one row and its download."""
        self._keeps_rows = False
        is_by_sample = all(op.kind in _BY_SAMPLE and not op.packs for op in ops)
        if len(places) == 1 and is_by_sample and isinstance(sink, TarSink) and not downloads_in(source, ()):
            fetch, later = cast("Fetch", ops[places[0]]), ops[places[0] + 1 :]
            has_columns = sink.columns is not None
            is_plain = all(map(_changes_only_images, later)) and not (later and has_columns)
            self.for_tasks = Downloads(fetch, is_plain, has_columns)
            self._keeps_rows = fetch.to != fetch.url.lower() and all(
                op.kind is OpKind.FILTER or _changes_only_images(op) for op in later
            )

    @property
    def reuses(self) -> bool:
        return self.for_tasks is not None and not self._overwrites

    @property
    def _folder(self) -> Location:
        return self._root / code_id(self._code)

    def check(self, replaced: Iterable[tuple[Location, Commit]], code: Code) -> None:
        """Refuse to replace shards whose downloads would be lost."""
        self._code = code
        for shard, commit in () if self._overwrites else replaced:
            if not commit.ledger.written or not (self.has_any or _has_fetch(commit.code)):
                continue
            if change := code_change(commit.code, code):
                why = f"the code has changed: {change}"
            elif not self.for_tasks:
                why = "it can reuse them only if fetch is followed by map, filter and write alone"
            elif not (self._keeps_rows or ColumnFiles(commit.digest, shard).load(DOWNLOADS)):
                why = "it is not recorded which URL each came from"
            else:
                continue
            raise LossError(f"{shard} holds downloads, which this job would replace, and {why}. {_ANEW}")

    def explained(self, error: StaleError) -> StaleError:
        """An error that offers existing="overwrite", with what that would cost."""
        more = (
            ' This job downloads, and existing="overwrite" asks for every URL again, so it loses those that have died.'
        )
        advice = " To change what was downloaded, read this folder in a second job."
        return LossError(f"{error}{more}{advice}") if self.has_any else error

    def set_aside(self, replaced: Iterable[tuple[Location, Commit]], needs_index: bool) -> None:
        """Call this while the shards still have their records. What an unfinished run set aside counts too."""
        if self.for_tasks and self._overwrites and self._root.is_local:  # there it costs nothing, and the job may fail
            for shard, commit in replaced:
                with suppress(LossError):
                    self._keep(shard, commit)
        if not (self.for_tasks and self.reuses):
            return
        import numpy as np

        map_io(lambda pair: self._keep(*pair), replaced, 8)
        if needs_index and (kept := self._kept()):
            index = np.concatenate([own.arrays["index"] for own in kept.values()], axis=1)
            data = index[:, index[0].argsort(kind="stable")].tobytes()
            (file := self._folder / f"{xxhash.xxh3_64_hexdigest(data)}.index").write(data, durable=False)
            self.for_tasks = replace(self.for_tasks, index=file)

    def finish(self, shards: Iterable[tuple[Location, Commit]]) -> None:
        """Remove what was set aside, unless some of it is in no shard now, and that may be a mistake in the table."""
        if not self.has_any:
            return
        import numpy as np

        made = dict(shards)
        folder, names = Folder(self._root.parent.parent), {shard.name for shard in made}
        claimed = {name for job in folder.jobs if folder.is_unfinished(job) for name in job.header.outputs} - names
        for code in self._root.entries() if self._overwrites else [self._folder.name]:
            kept = {name: own for name, own in self._kept(code).items() if own.notes["shard"] not in claimed}
            if kept and not self._overwrites:
                earlier = np.unique(np.concatenate([own.arrays["index"][0] for own in kept.values()]))
                unused = np.setdiff1d(earlier, _urls_in(made.items()))
                is_doubtful = any(own.ledger.failed and UNCLAIMED in own.ledger.tallies for own in made.values())
                if len(unused) > (0 if is_doubtful else len(earlier) / 2):
                    logging.getLogger("shardmr").warning(
                        "%s of %s earlier downloads are in no shard now, since their rows are gone or have failed. Once "
                        "those are back, a rerun takes them from %s. Delete that folder to be rid of them.",
                        f"{len(unused):,}", f"{len(earlier):,}", self._folder,
                    )  # fmt: skip
                    continue
            self._remove(self._root / code, kept)

    def _keep(self, shard: Location, commit: Commit) -> None:
        import numpy as np

        assert self.for_tasks
        name, folder = commits.short_hash(shard.name, commit.digest), self._root / code_id(commit.code)
        record = commits.load_json(commits.record_of(shard)) or commits.load_json(commits.retry_record_of(shard))
        if not commit.ledger.written or (folder / f"{name}.rows").stat_or_none():
            return
        if not (record and record["digest"] == commit.digest and commits.confirm_commit(shard, commit)):
            raise LossError(
                f"{shard} holds downloads, and no longer matches its record. Restore it, or move it away so that its "
                "URLs are asked for again."
            )
        _copy_unpacked(shard, folder / f"{name}.tar")
        if self.for_tasks.has_columns:
            if (written := ColumnFiles(commit.digest, shard).load(WRITTEN)) is None:
                raise LossError(f"{shard} holds downloads, and has lost its columns. {_ANEW}")
            (folder / f"{name}.columns").write(written.encode())
        hashes = np.array(list(load_notes(shard, commit.digest).values()) or self._hashes_in(shard), "<u8").T
        ends = BLOCK * np.cumsum([0, *record["blocks"]], dtype="<u8")
        numbers = np.arange(len(ends) - 1, dtype="<u8")
        index = np.stack([*hashes, np.full_like(numbers, int(name, 16)), numbers, ends[:-1], ends[1:]])
        (folder / f"{name}.rows").write(StoredColumns({"index": index}, {"shard": shard.name}).encode())

    def _hashes_in(self, shard: Location) -> list[Hashes]:
        """For a shard without notes, the samples' other fields are the rows."""
        assert self.for_tasks
        fetch, found = self.for_tasks.fetch, []
        for sample in StoredShard(shard, shard.stat()).stream(ReadContext()):
            found.append(hashes := hashes_of(fetch, {name: sample[name] for name in sample if name != fetch.to}))
            if hashes is None:
                raise LossError(f'Sample "{sample["__key__"]}" of {shard} is a download without its URL. {_ANEW}')
        return cast(list[Hashes], found)

    def _kept(self, code: str | None = None) -> dict[str, StoredColumns]:
        folder = self._root / code if code else self._folder

        def load(name: str) -> StoredColumns:
            if (stored := StoredColumns.decode((folder / name).read(), name)) is None:
                raise LossError(f"{folder / name} is damaged. Delete it to go on without those downloads.")
            return stored

        names = sorted(name for name in folder.entries() if name.endswith(".rows"))
        return dict(zip((name.removesuffix(".rows") for name in names), map_io(load, names), strict=True))

    def _remove(self, folder: Location, kept: Collection[str]) -> None:
        entries = folder.entries()
        others = {name.removesuffix(".rows") for name in entries if name.endswith(".rows")}.difference(kept)
        for name in sorted(entries, key=lambda name: not name.endswith(".rows")):
            if not others or name.partition(".")[0] in kept:
                (folder / name).remove()
        for empty in (folder, self._root) if entries and folder.is_local else ():
            with suppress(OSError):
                os.rmdir(empty.url)


def _has_fetch(code: Code) -> bool:
    return any(description.startswith("fetch(") for description, _ in code)


def _urls_in(made: Iterable[tuple[Location, Commit]]) -> Any:
    import numpy as np

    found = map_io(lambda pair: ColumnFiles(pair[1].digest, pair[0]).load(DOWNLOADS), made)
    return np.concatenate([np.zeros(0, "<u8"), *(stored.arrays["hashes"][:, 0] for stored in found if stored)])


def _copy_unpacked(shard: Location, copy: Location) -> None:
    kind = compression.by_name(shard.name)
    if shard.is_local and copy.is_local and not kind:
        with suppress(OSError):  # a second name costs no room, where the file system has those
            os.makedirs(copy.parent.url, exist_ok=True)
            return os.link(shard.url, copy.url)
    with copy.create() as file:
        for piece in compression.decompress(shard.chunks(stat=shard.stat()), kind, shard.label):
            file.write(piece)
        file.publish()
    return None
