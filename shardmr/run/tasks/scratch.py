"""The folder for the temporary files that tasks pass to each other."""

import os
import uuid
from contextlib import suppress

from shardmr.common import cleanup
from shardmr.common.access import private_folder
from shardmr.common.errors import StorageError
from shardmr.common.threads import map_io
from shardmr.run.tasks.options import Options
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location
from shardmr.storage.origins import is_by_origin


class Scratch:
    """A folder for spills. One that the user named, or that lies with a job's output, is kept until the work succeeds."""

    def __init__(self, options: Options, name: str | None, beside: Location | None = None) -> None:
        chosen = options.scratch or os.environ.get("SHARDMR_SCRATCH")
        given = options.storage_options
        lent = beside.lent_options if beside and beside.options and not is_by_origin(given) else given
        root = Location.of(chosen, lent) if chosen else beside
        self.is_lasting = root is not None and name is not None
        self.is_in_memory = root is not None and root.protocol == "memory"
        self._root, self._name = root, f"shardmr-{name}" if name else cleanup.owner_prefix() + uuid.uuid4().hex
        self._folder: Location | None = None
        self.nonce = uuid.uuid4().hex
        """Names the spills of a stream, which no later run may reuse."""

    @property
    def folder(self) -> Location:
        if self._folder is None:
            folder = self._root / self._name if self._root else Location.of(cleanup.temporary_folder())
            if self._root and not self.is_lasting:
                for name in filter(cleanup.is_abandoned, self._root.entries()):
                    _remove(self._root / name)
            if self._root and folder.is_local:
                _make_private(folder)
                if not self.is_lasting:
                    cleanup.remove_at_exit(folder.url)
            self._folder = folder
        return self._folder

    def clear(self) -> None:
        if folder := self._folder or (self._root and self._root / self._name):
            _remove(folder)
        self._folder = None


def _make_private(folder: Location) -> None:
    """Spills are pickles, so whoever can write one can run code."""
    try:
        private_folder(folder.url)
    except OSError as error:
        raise StorageError(
            f"Cannot use the scratch folder {folder}: {error.strerror}. Remove it, or name another with scratch=."
        ) from None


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
