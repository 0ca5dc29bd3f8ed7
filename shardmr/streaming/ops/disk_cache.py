"""`cache(path)`: a job writes the samples as ordinary shards, from which they come back exactly as they were."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardmr.engine.tasks.options import Options
from shardmr.errors import LossError, StaleError
from shardmr.formats.codecs import lossless
from shardmr.ops.base import Op, OpKind
from shardmr.sources.base import Part, Pipeline, Source
from shardmr.sources.shards import Shards
from shardmr.storage.catalog import Catalog, OwnOutputs
from shardmr.storage.location import Location


class StoreInCache(Op, id="Store"):
    kind = OpKind.SEEDED  # for a key, where a value has none
    reads_kinds = True
    label = "storing the cache"

    def function(self) -> Callable[..., Any]:
        return lambda value, seed: lossless.to_sample(value, f"{seed:016x}")


class LoadFromCache(Op, id="Load"):
    passes_key = False
    label = "loading the cache"

    def function(self) -> Callable[..., Any]:
        return lossless.from_sample


@dataclass(frozen=True)
class Cached(Source):
    pipeline: Pipeline
    folder: Location
    version: object = None
    _complete: list[Shards] = field(default_factory=list, init=False, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.pipeline}.cache({self.folder})"

    def home(self) -> Location:
        return self.folder

    def can_seek(self) -> bool:
        return True

    def parts(self, own: OwnOutputs | None = None) -> Sequence[Part]:
        return self._shards().parts()

    def _shards(self) -> Shards:
        from shardmr.engine.jobs.earlier_downloads import downloads_in

        if not self._complete:
            try:
                self._complete.append(self._write(Options(version=self.version)))
            except StaleError as error:
                if isinstance(error, LossError) or downloads_in(*self.pipeline):
                    raise LossError(
                        f"The cache in {self.folder} is out of date, and holds what may not be had again. Delete it, "
                        f"or name another folder. {str(error).partition('. ')[0]}."
                    ) from error
                logging.getLogger("shardmr").warning("The cache in %s is out of date, and is made anew.", self.folder)
                self._complete.append(self._write(Options(version=self.version, existing="overwrite")))
        return self._complete[0]

    def _write(self, options: Options) -> Shards:
        from shardmr.engine.cluster.connect import default_client, inline_if_small, is_inline
        from shardmr.engine.cluster.session import is_on_worker
        from shardmr.engine.jobs.driver import Driver
        from shardmr.engine.processes.spawn import stopping_on_sigterm

        source, ops = self.pipeline
        client = "inline" if is_on_worker() else default_client()
        if not source.branches and not any(getattr(op, "parallel", None) for op in ops):
            client = inline_if_small(client, sum(part.nbytes() for part in source.parts()))
        options = replace(options, client=client, progress=not is_inline(client))
        out = f"{self.folder.url}/shard-%06d.tar"
        driver = Driver(source, (*ops, StoreInCache()), out, replace(options, storage_options=self.folder.options))
        if not driver.was_finished():
            driver.open()
            with stopping_on_sigterm():
                driver.run()
        return Shards(Catalog(tuple((pair.output, False) for pair in driver.plan.pairs)))
