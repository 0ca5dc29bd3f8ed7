"""The public `Job` and `Report`. A job either runs in this process's background, or is watched from outside."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from shardmr.cluster.scripts import PARENT_VARIABLE
from shardmr.cluster.security import with_token
from shardmr.common.errors import JobError, printable
from shardmr.monitor import pages
from shardmr.monitor.progress import counted, duration
from shardmr.monitor.status import Counts, Status, jobs_in, status_of, view_of
from shardmr.processes.spawn import stop_on_sigterm, stopping_on_sigterm
from shardmr.run.jobs.driver import Driver
from shardmr.storage.catalog import Catalog
from shardmr.storage.job_arrays import JobArray
from shardmr.storage.job_files import Folder, JobFiles, State
from shardmr.storage.location import Location, PathLike

_STOP_SECONDS = 15.0

_SHOWN = 50
D = TypeVar("D")
"""The `Dataset` class, which is built on this module and so cannot be imported here."""


class WaitTimeoutError(JobError, TimeoutError):
    """`Job.result` waited in vain. The job goes on."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"The job is still running after {seconds} s. Wait again, or cancel it.")


@dataclass(frozen=True, repr=False)
class Report(Counts, Generic[D]):
    """A job's ledger, over reused shards too: `read + added == written + filtered + failed`."""

    shards_run: int
    shards_reused: int
    seconds: float
    dataset: D = field(compare=False)
    """The output."""
    reasons: dict[str, str]
    """Why each output had to be made. After `dry_run=True`, these are the outputs that would be."""
    _is_dry: bool = False
    _lines: tuple[str, ...] = ()

    def _repr_html_(self) -> str:
        done = self.shards_run + self.shards_reused
        return pages.card(repr(self), done, done + len(self.reasons) * self._is_dry)

    def __repr__(self) -> str:
        if self._is_dry:
            head = (
                f"Dry run: {counted(len(self.reasons), 'shard')} would run, and {self.shards_reused:,} would be reused"
            )
            lines = [printable(f"{name}: {reason}") for name, reason in self.reasons.items()]
            lines[_SHOWN:] = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
        else:
            head = f"{counted(self.shards_run, 'shard')} run and {self.shards_reused:,} reused, in {duration(self.seconds)}"
            lines = self._ledger_lines()
        return "\n  ".join([head, *lines, *self._lines])


def _may_run(files: JobFiles, state: State | None) -> bool:
    return state.word == "running" if state else files.is_first_half


class Job(Generic[D]):
    """A job from `Dataset.submit` or `shardmr.attach`. If the process that submitted it ends, it stops, ready to resume."""

    def __init__(self, _files: list[JobFiles], _as_dataset: Callable[[Catalog], D], _id: str | None = None) -> None:
        self._found, self._as_dataset, self._id = _files, _as_dataset, _id

    @property
    def _files(self) -> list[JobFiles]:
        """The files of an exchange's first half give way to those of the second."""
        if self._found[0].is_first_half and self._found[0].state() is None:
            self._found = jobs_in(self._found[0].folder)[1]
        return self._found

    def _array(self) -> tuple[JobArray, Folder] | None:
        """The job array that a folder's job is, as it stands now."""
        if self._id or self._files[0].is_first_half or not self._files[0].header.task:
            return None
        if array := JobArray.in_folder(folder := Folder(self._files[0].folder)):
            self._found = list(array.tasks.values())
        return array and (array, folder)

    def _check_all_have_begun(self) -> None:
        if (found := self._array()) and found[0].absent:
            raise JobError(found[0].refusal(found[1], "or read the folder with follow=True"))

    def __repr__(self) -> str:
        return f"Job {self.status()!r}"

    def _repr_html_(self) -> str:
        status, state = self.status(), self._files[0].state()
        link = with_token(state.dashboard) if state and status.state == "running" else None
        return pages.card(f"Job {status!r}", status.shards_done, status.shards, link)

    @property
    def id(self) -> str | None:
        """What `shardmr jobs` calls this run of the job."""
        return self._id or (state.run if (state := self._files[0].state()) else None)

    @property
    def dataset(self) -> D:
        """The output, followed live: a reader waits for the shards that are yet to come."""
        while self._files[0].is_first_half:  # which does not know the outputs yet
            if self._wait(0.5):
                return self.result().dataset
        self._check_all_have_begun()
        return self._output(follow=True)

    @property
    def dashboard_link(self) -> str | None:
        """The Dask dashboard's address, once the cluster is up. None if the job needed no cluster."""
        state = self._files[0].state()
        return with_token(state.dashboard) if state else None

    def result(self, timeout: float | None = None) -> Report[D]:
        """Wait for the job, and return its report or raise its error. In the submitter, Ctrl-C or SIGTERM stops the job."""
        if not self._wait(timeout):
            raise WaitTimeoutError(timeout)
        self._check_all_have_begun()
        status, state = self.status(), self._files[0].state()
        if status.state != "done" or state is None:
            raise JobError(
                f"The job in {self._files[0].folder} is {status.state}. {status.error or 'Run it again to resume.'}"
            )
        return Report(
            *status._ledger(), shards_run=status.shards - state.reused,
            shards_reused=state.reused, seconds=state.heartbeat - state.started, dataset=self._output(follow=False),
            reasons={}, _lines=tuple(status._failure_lines()),
        )  # fmt: skip

    def status(self) -> Status:
        """Where the job stands now."""
        self._check_run()
        found = self._array()
        total = Status._sum([status_of(found[1] if found else Folder(files.folder), files) for files in self._files])
        return replace(total, state="interrupted") if found and found[0].absent and total.state == "done" else total

    def cancel(self) -> None:
        """Stop the job, within seconds. Finished shards stay, and running it again resumes."""
        self._check_run()
        self._array()
        for files in self._files:
            files.ask_to_stop()
        if not self._wait(_STOP_SECONDS):
            raise JobError(
                f"The job in {self._files[0].folder} was asked to stop, and has not answered. Its process may be gone."
            )

    def save_html(self, path: PathLike) -> None:
        """Save the dashboard's view of the job as one file. It needs no cluster."""
        Location.of(path).write(pages.page(self._views(), is_live=False).encode())

    def _views(self) -> list[dict[str, Any]]:
        return list(map(view_of, self._files))

    def _check_run(self, state: State | None = None) -> None:
        """A folder keeps the state of its latest run alone. Pass a state that was just read, to save a request."""
        if self._id and (state := state or self._files[0].state()) and state.run != self._id:
            folder = self._files[0].folder
            raise JobError(
                f"The run {self._id} is over, and {folder} now belongs to the run {state.run}. Attach to that id, or to "
                f"the folder. `shardmr status {self._id}` shows how this one ended."
            )

    def _wait(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

        def is_running() -> bool:
            for files in self._files:
                if _may_run(files, state := files.state()):
                    self._check_run(state)
                    return True
            return False

        while is_running() or (self._array() and is_running()):  # more tasks may have begun
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1 if self._files[0].folder.is_local else 1)
        return True

    def _outputs(self) -> list[Location]:
        return [files.folder / name for files in self._files for name in files.header.outputs]

    def _output(self, follow: bool) -> D:
        return self._as_dataset(Catalog(tuple((output, False) for output in self._outputs()), follow=follow))


class OwnJob(Job[D]):
    def __init__(self, driver: Driver, as_dataset: Callable[[Catalog], D]) -> None:
        super().__init__(driver.files, as_dataset, None if driver.options.dry_run else driver.id)
        self._driver = driver
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._seconds = 0.0
        self._owner = os.getpid()
        if driver.options.dry_run:
            driver.connected.set()
            self._done.set()
            return
        driver.open()
        if driver.is_inline:
            with stopping_on_sigterm():
                self._run(Exception)
        else:
            atexit.register(self._at_exit)
            if PARENT_VARIABLE in os.environ:  # `shardmr cancel` sends it, perhaps while the script trains
                stop_on_sigterm()
            threading.Thread(target=self._run, args=(BaseException,), name="shardmr-driver", daemon=True).start()

    @property
    def dashboard_link(self) -> str | None:
        self._driver.connected.wait()
        return self._driver.dashboard_link

    def result(self, timeout: float | None = None) -> Report[D]:
        with stopping_on_sigterm():
            try:
                is_done = self._done.wait(timeout)
            except (KeyboardInterrupt, SystemExit):
                self._stop("interrupted")
                raise
        if not is_done:
            raise WaitTimeoutError(timeout)
        if self._error:
            raise self._error
        driver = self._driver
        is_dry = driver.options.dry_run
        return Report(
            *driver.ledger,
            shards_run=0 if is_dry else len(driver.to_run),
            shards_reused=len(driver.plan.pairs) - len(driver.to_run),
            seconds=self._seconds,
            dataset=self._output(follow=False),
            reasons={pair.output.label: pair.reason for pair in driver.plan.pairs if pair.reason},
            _is_dry=is_dry,
            _lines=tuple(driver.failure_lines()),
        )

    def status(self) -> Status:
        state = "running" if not self._done.is_set() else self._driver.stop_word or "failed" if self._error else "done"
        error, driver = str(self._error) if self._error else None, self._driver
        return Status._of(state, driver.plan.pairs.commits(), error, "", driver.plan.upstream, [driver.view.snapshot()])

    def cancel(self) -> None:
        self._stop("cancelled")

    def _views(self) -> list[dict[str, Any]]:
        return super()._views() if self._done.is_set() else [self._driver.view.snapshot()]

    def _run(self, kept: type[BaseException]) -> None:
        try:
            self._driver.run()
        except kept as error:
            self._error = error
        finally:
            self._seconds = time.monotonic() - self._driver.started
            atexit.unregister(self._at_exit)
            self._done.set()

    def _stop(self, word: str) -> None:
        if not self._done.is_set():
            self._driver.stop_word = self._driver.stop_word or word
            self._done.wait(_STOP_SECONDS)

    def _at_exit(self) -> None:
        if os.getpid() == self._owner and not self._done.is_set():
            if self._driver.progress.done < self._driver.progress.total:
                self._driver.progress.say(
                    "shardmr: Python is exiting, so the job stops. Call job.result() to wait for it."
                )
                self._stop("interrupted")
            self._done.wait(_STOP_SECONDS)

    def _outputs(self) -> list[Location]:
        return [pair.output for pair in self._driver.plan.pairs]
