"""A stage that a job stores as ordinary shards: `cache(path)`, or what a terminal needs and its input lacks."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardmr.common.errors import LossError, StaleError
from shardmr.monitor.progress import say, size
from shardmr.ops.base import Op
from shardmr.ops.fingerprint import digest
from shardmr.ops.storing import StoreInCache
from shardmr.run.loops.whole_stream import Streamed
from shardmr.run.tasks.options import Options, current_options
from shardmr.sources.base import Part, Pipeline, Source
from shardmr.sources.shards import Shards
from shardmr.storage.cache import locked
from shardmr.storage.catalog import Catalog, OwnOutputs
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location
from shardmr.storage.run_folders import RunFolder


@dataclass(frozen=True)
class Cached(Source):
    """It has a folder that the user named, and later programs reuse it."""

    pipeline: Pipeline
    """In the form that a job runs."""
    folder: Location
    version: object = None
    as_one_task: Pipeline | None = field(default=None, compare=False)
    _complete: list[Shards] = field(default_factory=list, init=False, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.as_one_task or self.pipeline}.cache({self.folder})"

    def home(self) -> Location:
        return self.folder

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        if not self._complete:
            self._complete.append(self._up_to_date())
        return self._complete[0].parts()

    def _up_to_date(self) -> Shards:
        from shardmr.run.jobs.earlier_downloads import downloads_in

        try:
            return _write(self.pipeline, self.folder, Options(version=self.version), self.as_one_task)
        except StaleError as error:
            if isinstance(error, LossError) or downloads_in(*self.pipeline):
                raise LossError(
                    f"The cache in {self.folder} is out of date, and holds what may not be had again. Delete it, "
                    f"or name another folder. {str(error).partition('. ')[0]}."
                ) from error
        logging.getLogger("shardmr").warning("The cache in %s is out of date, and is made anew.", self.folder)
        return _write(self.pipeline, self.folder, Options(version=self.version, existing="overwrite"))


@dataclass(frozen=True, eq=False)
class Stored(Source):
    """It lasts one run. Ranks that start together make it once."""

    pipeline: Pipeline
    """In the form that a job runs."""
    why: str
    max_failures: float = 0
    store: StoreInCache = StoreInCache()  # noqa: RUF009 - immutable
    _run: RunFolder = field(default_factory=RunFolder, compare=False, repr=False)

    def __str__(self) -> str:
        return str(self.pipeline)

    def home(self) -> Location:
        return self.pipeline.source.home()

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        if "shards" not in self._run.in_memory:
            self._run.in_memory["shards"] = self._made()
        parts = self._run.in_memory["shards"].parts()
        for part in parts:
            part.run_folder = self._run
        return parts

    def _made(self) -> Shards:
        version = Streamed(self.pipeline).parts()[0].origin(Location("/")).version
        folder = Location(
            self._run.path(digest((version, self.store, self.max_failures)) if version else os.urandom(8).hex())
        )
        with locked(f"{folder.url}/writing.lock", waiting_for=f"another process to store {self}"):
            jobs = Folder(folder).jobs
            if not any((state := job.state()) and state.state == "done" for job in jobs):
                say(f"Storing {self} in {folder} for this run, since {self.why}. cache(path) would keep it.")
                budget = (
                    Options(max_failure_rate=1)
                    if math.isinf(self.max_failures)
                    else Options(max_failures=int(self.max_failures))
                )
                _write(self.pipeline, folder, budget, store=self.store)
                say(f"Stored {size(sum(stat.size or 0 for stat in folder.entries().values()))}.")
        return Shards(Catalog(((folder, False),)))


def _write(
    pipeline: Pipeline, folder: Location, options: Options, as_one_task: Pipeline | None = None, store: Op | None = None
) -> Shards:
    from shardmr.cluster.connect import default_client, inline_if_small, is_inline
    from shardmr.cluster.session import is_on_worker
    from shardmr.processes.spawn import stopping_on_sigterm
    from shardmr.run.jobs.driver import Driver

    def storing(source: Source, ops: Sequence[Op]) -> Pipeline:
        return Pipeline(source, (*ops, store or StoreInCache()))

    def input_bytes(source: Source) -> int:
        if source.branches:
            return sum(input_bytes(branch.source) for branch in source.branches)
        return sum(part.nbytes() for part in source.parts())

    asked = current_options.get()
    client = "inline" if is_on_worker() else (asked and asked.client) or default_client()
    if not any(getattr(op, "parallel", None) for op in pipeline.ops):
        client = inline_if_small(client, input_bytes(pipeline.source))
    options = replace(options, client=client, progress=not is_inline(client), storage_options=folder.options)
    out, earlier_form = f"{folder.url}/shard-%06d.tar", as_one_task and storing(*as_one_task)
    driver = Driver(*storing(*pipeline), out, options, as_one_task=earlier_form)
    if not driver.was_finished():
        driver.open()
        with stopping_on_sigterm():
            driver.run()
    return Shards(Catalog(tuple((pair.output, False) for pair in driver.plan.pairs)))
