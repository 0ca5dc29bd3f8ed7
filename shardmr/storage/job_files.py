"""Reads and writes the files that describe a job in its output folder: its header, state and manifest."""

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from shardmr.common.errors import RefusedError
from shardmr.common.threads import map_io
from shardmr.storage.backends.base import Stat, final_name
from shardmr.storage.commits import OURS, Commit, load_commit, load_json, save_json, scratch_of, short_hash
from shardmr.storage.location import Location

HEARTBEAT_SECONDS = 2.0
SILENT_SECONDS = 30.0
_FEW = 16
_FIRST_HALF = "exchange-"
_ALL = "all.json"
_JOB_FILE = re.compile(r"(exchange-)?[0-9a-f]{16}\.(header|state)\.json")


def shuffled_place(name: str) -> str:
    """Sorting by this gives the order in which a job makes its shards, and a loader first takes them."""
    return short_hash(name)


@dataclass(frozen=True)
class Header:
    """What a job set out to write in one folder."""

    target: str
    """The numbered pattern that names the outputs, or "" if they are named one by one."""
    outputs: list[str]
    inputs: list[str]
    order: list[int]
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
        return self.folder / OURS / "jobs" / f"{self.id}.{kind}.json"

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

    def manifest(self) -> dict[str, Commit]:
        # Each entry becomes a commit as it is parsed, since 100,000 of them are large as dicts.
        data = load_json(
            self.file("manifest"),
            lambda entry: Commit.from_json(entry) if "tar_bytes" in entry and "ledger" in entry else entry,
        )
        return data["shards"] if data else {}

    def save_header(self, header: Header) -> None:
        self.save("header", vars(header))

    def save_state(self, state: State) -> None:
        self.save("state", asdict(state), durable=state.state != "running")

    def save_manifest(self, commits: Mapping[str, Commit]) -> None:
        self.save("manifest", {"shards": commits})

    def ask_to_stop(self) -> None:
        """The request names the run, so it cannot stop a later one."""
        if (state := self.state()) and state.state == "running":
            self.save("cancel", {"run": state.run}, durable=False)

    def is_asked_to_stop(self, run: str | None) -> bool:
        request = load_json(self.file("cancel"))
        return request is not None and request["run"] == run

    def remove(self) -> None:
        for kind in ("manifest", "view", "cancel", "header", "state"):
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
    _commits: dict[str, Commit | None] = field(default_factory=dict)

    @cached_property
    def files(self) -> dict[str, Stat]:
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
            return sorted((self.location / OURS / "jobs").entries()) if self.location.can_list else None
        except RefusedError:
            if self.location.is_local:
                raise
            return None

    @cached_property
    def recorded(self) -> set[str]:
        """The names of the shards that have a record."""
        return {name.removesuffix(".json") for name in (self.location / OURS).entries() if name.endswith(".json")}

    def commits(self, names: Collection[str]) -> dict[str, Commit]:
        """The commits that these shards have. Many are read from manifests, in place of one read each."""
        wanted = [name for name in names if name not in self._commits]
        if len(wanted) > _FEW and self.can_list:
            merged = {name: commit for job in self.jobs for name, commit in job.manifest().items()}
            for name in wanted:
                commit, stat = merged.get(name), self.files.get(name)
                if name not in self.recorded:
                    self._commits[name] = None
                elif commit and stat and commit.may_describe(self.location / name, stat):
                    self._commits[name] = commit
            wanted = [name for name in wanted if name not in self._commits]
        found = map_io(lambda name: load_commit(self.location / name), wanted, io_threads(self.location))
        self._commits.update(zip(wanted, found, strict=True))
        return {name: commit for name in names if (commit := self._commits[name])}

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
            is_of_job = name == "all" or name.endswith((".header", ".state", ".manifest", ".view"))
            if (
                name in names
                or name.replace(".idx", ".bin") in names
                or (is_of_job and (only is None or name.startswith(only.id)))
            ):
                (scratch / temporary).remove()
        quarantines = [f"{OURS}/failed/{name}.failed.tar" for name in names]
        self.location.abort_uploads({*names, *quarantines}, likely)


def list_jobs(folder: Location) -> None:
    """Store the names of the jobs' files, for readers that cannot list the folder, as on a web server."""
    jobs = folder / OURS / "jobs"
    save_json(jobs / _ALL, {"files": sorted(filter(_JOB_FILE.fullmatch, jobs.entries()))}, scratch_of(folder), False)


def io_threads(location: Location) -> int:
    """Threads hide a remote store's latency, and only cost time on a local disk."""
    return 1 if location.is_local else 16
