"""Reads and writes the files that describe a job in its output folder: its header, state and manifest."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice, repeat
from json.encoder import encode_basestring_ascii
from typing import Any

import xxhash

from shardmr.common.errors import RefusedError
from shardmr.common.threads import map_io
from shardmr.storage.backends.base import Listing, Stat, final_name
from shardmr.storage.backends.retry import retrying
from shardmr.storage.commit_table import NONE, CommitTable, manifest_lines
from shardmr.storage.commits import (
    FORMAT,
    OURS,
    Commit,
    json_list,
    load_commit,
    load_json,
    save_json,
    scratch_of,
    short_hash,
)
from shardmr.storage.location import Location

HEARTBEAT_SECONDS = 2.0
SILENT_SECONDS = 30.0
_FEW, _AT_ONCE = 16, 200
_FIRST_HALF = "exchange-"
_ALL = "all.json"
_JOB_FILE = re.compile(r"(exchange-)?[0-9a-f]{16}\.(header|state)\.json")


def shuffled_place(name: str) -> str:
    """Sorting by this gives the order in which a job makes its shards, and a loader first takes them."""
    return xxhash.xxh3_64_hexdigest(f"[{encode_basestring_ascii(name)}]".encode())  # its short_hash, but quicker


@dataclass(frozen=True)
class Header:
    """What a job set out to write in one folder."""

    target: str
    """The numbered pattern that names the outputs, or "" if they are named one by one."""
    outputs: list[str]
    inputs: Sequence[str]
    order: Sequence[int]
    upstream: dict[str, int] | None = None
    """For the second half of an exchange, the ledger of what came before."""
    was_extended: bool = False
    """Whether inputs were added in a later run, so that `inputs` need not be in the source's order."""
    began_with_one: bool = False
    """Whether the first input was a lone table, whose keys have no number of a file."""
    task: dict[str, Any] | None = None
    """In a job array: its `number`, the `count` of tasks, and hashes of their `code` and of all their `inputs`."""


@dataclass(frozen=True)
class State:
    """What a job's driver last said. `state` is running, done, failed, cancelled or interrupted."""

    state: str
    code: str
    heartbeat: float
    started: float
    error: str | None = None
    dashboard: str | None = None
    in_progress: int = 0
    """Samples read so far of shards that are not committed yet."""
    run: str | None = None
    """The id of this run of the job."""
    reused: int = 0
    inputs: str | None = None
    """A hash of the inputs' names and versions."""
    stage: str | None = None
    """In the first half of an exchange, how far that is."""
    target: str | None = None
    """And the pattern of the job's outputs in this folder, or "" if it names them itself."""

    @property
    def word(self) -> str:
        """The state, allowing for a driver that died without saying so."""
        return "vanished" if self.state == "running" and time.time() - self.heartbeat > SILENT_SECONDS else self.state


@dataclass(frozen=True)
class JobFiles:
    folder: Location
    id: str

    def file(self, kind: str) -> Location:
        return self.folder / f"{OURS}/jobs/{self.id}.{kind}.json"

    @classmethod
    def of_first_half(cls, folder: Location, target: str) -> "JobFiles":
        """Until its exchange has run, a job does not know its outputs. So it has a state under this id, and no header."""
        return cls(folder, _FIRST_HALF + short_hash(target))

    @property
    def is_first_half(self) -> bool:
        return self.id.startswith(_FIRST_HALF)

    @cached_property
    def header(self) -> Header:
        return self._load("header", Header) or Header("", [], [], [])

    def state(self) -> State | None:
        return self._load("state", State)

    def save_header(self, header: Header) -> None:
        def pieces() -> Iterator[bytes]:  # a million names would take hundreds of megabytes at once
            rest = {"format": FORMAT, **vars(header)}
            for opening, name in zip("{,,", ("outputs", "inputs", "order"), strict=True):
                yield f'{opening}"{name}":'.encode()
                yield from json_list(rest.pop(name))
            yield f",{json.dumps(rest)[1:]}".encode()

        self._save_pieces("header", pieces, True)

    def save_state(self, state: State) -> None:
        self.save("state", asdict(state), durable=state.state != "running")

    def save_manifest(self, commits: Iterable[tuple[str, Commit]], piece: str = "") -> None:
        """That of a finished job, or one `piece` of it so far. For a retry, `commits` is iterated again."""
        self._save_pieces(f"manifest{piece and '-'}{piece}", lambda: manifest_lines(commits), not piece)

    def _save_pieces(self, kind: str, pieces: Callable[[], Iterable[bytes]], durable: bool) -> None:
        def attempt() -> None:
            with self.file(kind).create(scratch_of(self.folder), durable) as file:
                for piece in pieces():
                    file.write(piece)
                file.publish()

        retrying(attempt)

    def remove_manifests(self, kind: str = "manifest") -> None:
        jobs = self.folder / OURS / "jobs"
        found = [jobs / name for name in jobs.names() if name.startswith(f"{self.id}.{kind}")]
        map_io(Location.remove, found, io_threads(jobs))

    def ask_to_stop(self) -> None:
        """The request names the run, so it cannot stop a later one."""
        if (state := self.state()) and state.state == "running":
            self.save("cancel", {"run": state.run}, durable=False)

    def is_asked_to_stop(self, run: str | None) -> bool:
        request = load_json(self.file("cancel"))
        return request is not None and request["run"] == run

    def remove(self) -> None:
        self.remove_manifests()
        for kind in ("view", "cancel", "header", "state"):
            self.file(kind).remove()

    def _load(self, kind: str, record: Any) -> Any:
        data = load_json(self.file(kind))
        return record(**{name: data[name] for name in record.__dataclass_fields__ if name in data}) if data else None

    def save(self, kind: str, data: Mapping[str, Any], durable: bool = True) -> None:
        save_json(self.file(kind), data, scratch_of(self.folder), durable)


@dataclass
class Folder:
    """One look at a folder: each listing is made once, on first use."""

    location: Location
    table: CommitTable = field(default_factory=CommitTable)
    """Gets the commits that are read."""
    _read: dict[str, int] = field(default_factory=dict)

    @cached_property
    def files(self) -> Listing:
        return self.location.entries()

    @cached_property
    def jobs(self) -> list[JobFiles]:
        return [
            JobFiles(self.location, name.split(".")[0]) for name in self._job_names if name.endswith(".header.json")
        ]

    @cached_property
    def first_halves(self) -> list[JobFiles]:
        states = (
            JobFiles(self.location, name.split(".")[0]) for name in self._job_names if name.endswith(".state.json")
        )
        return [job for job in states if job.is_first_half]

    @property
    def can_list(self) -> bool:
        """A bucket may grant reading alone. It is then like a web server."""
        return self._listed_job_names is not None

    @cached_property
    def _job_names(self) -> list[str]:
        if self._listed_job_names is not None:
            return self._listed_job_names
        with suppress(RefusedError):
            names = (load_json(self.location / OURS / "jobs" / _ALL) or {}).get("files", ())
            return [name for name in names if isinstance(name, str) and _JOB_FILE.fullmatch(name)]
        return []

    @cached_property
    def _listed_job_names(self) -> list[str] | None:
        try:
            return sorted((self.location / OURS / "jobs").names()) if self.location.can_list else None
        except RefusedError:
            if self.location.is_local:
                raise
            return None

    @cached_property
    def recorded(self) -> set[str]:
        """The names of the shards that have a record."""
        return {name.removesuffix(".json") for name in (self.location / OURS).names() if name.endswith(".json")}

    @cached_property
    def listed(self) -> dict[str, int]:
        """The shards in the jobs' manifests, with the numbers of their commits in `table`."""
        files = (self.location / OURS / "jobs" / name for name in self._job_names if ".manifest" in name)
        return dict(entry for file in files for entry in self.table.add_manifest(file))

    def commits(self, names: Collection[str]) -> dict[str, Commit]:
        """The commits that these shards have."""
        return {name: commit for name, (_, commit) in zip(names, self.each_commit(names), strict=True) if commit}

    def each_commit(
        self, names: Collection[str], stats: Iterable[Stat | None] | None = None, trusts: bool = False
    ) -> Iterator[tuple[int, Commit | None]]:
        """Each with its number in `table`. Many are read from manifests, in place of one read each.

        Unless it `trusts` those, it reads the record of a shard that is not as its manifest says. `stats` saves a listing.
        """
        is_listed = len(names) > _FEW and self.can_list
        stats = repeat(None) if trusts or not is_listed else map(self.files.get, names) if stats is None else stats
        rest = zip(names, stats, strict=False)
        while some := list(islice(rest, _AT_ONCE)):
            found = [self._from_manifest(*own, trusts) for own in some] if is_listed else [None] * len(some)
            unread = [name for (name, _), own in zip(some, found, strict=True) if not (own or name in self._read)]
            read = map_io(lambda name: load_commit(self.location / name), unread, io_threads(self.location))
            self._read.update(zip(unread, (self.table.add(own) if own else NONE for own in read), strict=True))
            for (name, _), own in zip(some, found, strict=True):
                yield own or (self._read[name], self.table.get(self._read[name]))

    def _from_manifest(self, name: str, stat: Stat | None, trusts: bool) -> tuple[int, Commit | None] | None:
        if name not in self.recorded:
            return NONE, None
        commit = self.table.get(number := self.listed.get(name, NONE))
        is_sound = commit and (
            trusts or (stat and (commit.describes(stat) or commit.may_describe(self.location / name, stat)))
        )
        return (number, commit) if is_sound else None

    def missing(self, job: JobFiles) -> list[str]:
        """A job's outputs that have no commit yet."""
        recorded = self.recorded if self.can_list else self.commits(job.header.outputs)
        return [name for name in job.header.outputs if name not in recorded]

    def is_unfinished(self, job: JobFiles) -> bool:
        """A driver that died after its last commit has finished its job. One that found too many failures has not."""
        word = state.state if (state := job.state()) else None
        if word == "done" or self.missing(job):
            return word != "done"
        others = (
            other
            for other in self.jobs
            if (later := other.state()) and later.state == "done" and state and later.started > state.started
        )
        return word == "failed" and all(set(other.header.outputs).isdisjoint(job.header.outputs) for other in others)

    def sweep(self, names: Collection[str], likely: Collection[str] = (), only: JobFiles | None = None) -> None:
        """Remove what killed attempts at these outputs left behind, and at the files of any job, or `only` of one."""
        scratch = scratch_of(self.location)
        for temporary in scratch.entries():
            name = final_name(temporary).removesuffix(".json").removesuffix(".failed.tar")
            is_of_job = name == "all" or name.endswith((".header", ".state", ".view")) or ".manifest" in name
            if (
                name in names
                or name.replace(".idx", ".bin") in names
                or (is_of_job and (only is None or name.startswith(only.id)))
            ):
                (scratch / temporary).remove()
        if not self.location.is_local:
            self.location.abort_uploads({*names, *(f"{OURS}/failed/{name}.failed.tar" for name in names)}, likely)


def list_jobs(folder: Location) -> None:
    """Store the names of the jobs' files, for readers that cannot list the folder, as on a web server."""
    jobs = folder / OURS / "jobs"
    save_json(jobs / _ALL, {"files": sorted(filter(_JOB_FILE.fullmatch, jobs.names()))}, scratch_of(folder), False)


def io_threads(location: Location) -> int:
    """Threads hide a remote store's latency, and only cost time on a local disk."""
    return 1 if location.is_local else 16
