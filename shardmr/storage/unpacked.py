"""A temporary copy of a compressed or unsorted shard, whose samples can be read in any order.

The processes of one user on one host share it. Each holds a shared lock while it reads, and a copy without one is
removed. The file has the pickled samples, where each ends, and their number.
"""

import fcntl
import glob
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import BinaryIO

from shardmr.common import cleanup
from shardmr.common.access import private_folder
from shardmr.storage.backends.errors import storage_error
from shardmr.storage.cache import cache_key, locked
from shardmr.storage.commits import short_hash
from shardmr.storage.shard_reader import ReadContext, StoredShard


class UnpackedShard:
    def __init__(self, shard: StoredShard, digest: str, check: Callable[[], None]) -> None:
        try:
            folder = private_folder(f"{tempfile.gettempdir()}/shardmr-unpacked-{os.getuid()}")
            name = short_hash(cache_key(shard.location, shard.stat), digest)
            path = f"{folder}/{name}.samples"
            cleanup.remove_at_exit(path)
            with locked(f"{folder}/{name[:2]}.lock"):
                self._file = _open_shared(path) or _unpack(shard, path, check)
            for other in glob.glob(f"{glob.escape(folder)}/*.samples"):  # what killed processes have left
                cleanup.remove_unless_locked(other)
        except OSError as error:
            where = f"{shard.location} in {tempfile.gettempdir()} (set TMPDIR to use another folder)"
            raise storage_error(error, "unpack", where, {}) from None
        weakref.finalize(self, _release, self._file, path, os.getpid())
        end = os.fstat(self._file.fileno()).st_size - 8
        self.offsets = array("q", self.read(end - 8 * int.from_bytes(self.read(end, end + 8), "little"), end))

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)


def _open_shared(path: str) -> BinaryIO | None:
    """The copy, if it is there and whole. Its writer marks that by setting its execute bit."""
    with suppress(FileNotFoundError):
        file = open(path, "rb", buffering=0)  # noqa: SIM115 - closed by _release
        fcntl.flock(file, fcntl.LOCK_SH)
        if os.fstat(file.fileno()).st_mode & 0o100:
            return file
        file.close()
        os.unlink(path)
    return None


def _unpack(shard: StoredShard, path: str, check: Callable[[], None]) -> BinaryIO:
    file = open(path, "x+b")  # noqa: SIM115 - closed by _release
    try:
        fcntl.flock(file, fcntl.LOCK_SH)
        sizes = (file.write(pickle.dumps(sample)) for sample in shard.samples(ReadContext(check=check)))
        offsets = array("q", accumulate(sizes, initial=0))
        file.write(offsets.tobytes() + len(offsets).to_bytes(8, "little"))
        file.flush()
        os.fchmod(file.fileno(), 0o700)
    except BaseException:
        _release(file, path, os.getpid())
        raise
    return file


def _release(file: BinaryIO, path: str, owner: int) -> None:
    with suppress(OSError):
        file.close()
    if os.getpid() == owner:
        cleanup.remove_unless_locked(path)
