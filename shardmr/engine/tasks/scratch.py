"""The folder for the temporary files that tasks pass to each other."""

import os
import uuid
from contextlib import suppress

from shardmr import cleanup
from shardmr.engine.tasks.options import Options
from shardmr.errors import StorageError
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location
from shardmr.threads import map_io


class Scratch:
    """A folder for spills. One that the user named, or that lies with a job's output, is kept until the work succeeds."""

    def __init__(self, options: Options, name: str | None, beside: Location | None = None) -> None:
        chosen = options.scratch or os.environ.get("SHARDMR_SCRATCH")
        root = (
            Location.of(chosen, options.storage_options or (beside.options if beside else None)) if chosen else beside
        )
        self.is_lasting = root is not None and name is not None
        self._root, self._name = root, f"shardmr-{name}" if name else cleanup.owner_prefix() + uuid.uuid4().hex
        self._folder: Location | None = None
        self.nonce = uuid.uuid4().hex
        """Names the spills of a stream, which no later run may reuse."""

    @property
    def folder(self) -> Location:
        if self._folder is None:
            self._folder = self._root / self._name if self._root else Location.of(cleanup.temporary_folder())
            if self._root and not self.is_lasting:
                for name in filter(cleanup.is_abandoned, self._root.entries()):
                    _remove(self._root / name)
                if self._folder.is_local:
                    with suppress(OSError):  # the first spill reports it
                        os.makedirs(self._folder.url, exist_ok=True)
                    cleanup.remove_at_exit(self._folder.url)
        return self._folder

    def clear(self) -> None:
        if self._folder or self._root:
            _remove(self.folder)


def _remove(folder: Location) -> None:
    with suppress(StorageError):
        map_io(lambda name: (folder / name).remove(), folder.entries(), io_threads(folder))
        folder.abort_uploads(_Anything(), ())
    if folder.is_local:
        with suppress(OSError):
            os.rmdir(folder.url)


class _Anything(set[str]):
    def __contains__(self, name: object) -> bool:
        return True
