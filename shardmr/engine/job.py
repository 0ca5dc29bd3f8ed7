"""The handle of a job that runs in the background."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from shardmr.engine.driver import Driver
from shardmr.engine.processes import stopping_on_sigterm
from shardmr.engine.report import Report
from shardmr.errors import JobError
from shardmr.monitor.status import Status
from shardmr.storage.catalog import Catalog

if TYPE_CHECKING:
    from shardmr.dataset import Dataset

_STOP_SECONDS = 15.0


class WaitTimeoutError(JobError, TimeoutError):
    """`Job.result` waited in vain. The job goes on."""


class Job:
    """A job from `Dataset.submit`. It needs the submitting process: if that ends, the job stops, ready to resume."""

    def __init__(self, driver: Driver, as_dataset: Callable[[Catalog], "Dataset"]) -> None:
        self._driver, self._as_dataset = driver, as_dataset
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
            threading.Thread(target=self._run, args=(BaseException,), name="shardmr-driver", daemon=True).start()

    def __repr__(self) -> str:
        return f"Job {self.status()!r}"

    @property
    def dataset(self) -> "Dataset":
        """The output, followed live: a reader waits for the shards that are yet to come."""
        return self._output(follow=True)

    @property
    def dashboard_link(self) -> str | None:
        """The Dask dashboard's address, once the cluster is up. None if the job needed no cluster."""
        self._driver.connected.wait()
        return self._driver.dashboard_link

    def result(self, timeout: float | None = None) -> Report:
        """Wait for the job, and return its report or raise its error. Ctrl-C or SIGTERM here stops the job."""
        with stopping_on_sigterm():
            try:
                is_done = self._done.wait(timeout)
            except (KeyboardInterrupt, SystemExit):
                self._stop("interrupted")
                raise
        if not is_done:
            raise WaitTimeoutError(f"The job is still running after {timeout:g} s. Wait again, or cancel it.")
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
        """Where the job stands now."""
        state = "running" if not self._done.is_set() else self._driver.stop_word or "failed" if self._error else "done"
        return Status._of(
            state, self._driver.commits(), str(self._error) if self._error else None, "", self._driver.plan.upstream
        )

    def cancel(self) -> None:
        """Stop the job, within seconds. Finished shards stay, and running it again resumes."""
        self._stop("cancelled")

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

    def _output(self, follow: bool) -> "Dataset":
        return self._as_dataset(Catalog(tuple((pair.output, False) for pair in self._driver.plan.pairs), follow=follow))
