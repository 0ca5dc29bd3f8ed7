"""Sort one stream in this process, on disk. An exchange would need a second pass over it, and memory for its keys."""

import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from shardmr.common.errors import StorageError
from shardmr.ops.spool import freeze
from shardmr.storage.blobs import Blobs

_MEMORY_BYTES = 8 * 2**20


def in_order(samples: Iterable[Any], rank: Callable[[Any], bytes | int | float]) -> Iterator[tuple[Any, Any]]:
    """Each sample with its rank. Ties keep their order."""
    blobs = Blobs(_MEMORY_BYTES)

    def ranks() -> Iterator[tuple[Any]]:
        for sample in samples:
            blobs.append(freeze(sample))
            yield (rank(sample),)

    try:
        with closing(sqlite3.connect("")) as database:  # without a name, it lies in a temporary file
            database.execute("CREATE TABLE ranks (rank)")
            database.executemany("INSERT INTO ranks VALUES (?)", ranks())
            for value, number in database.execute("SELECT rank, rowid FROM ranks ORDER BY rank, rowid"):
                yield value, pickle.loads(blobs[number - 1])
    except sqlite3.OperationalError as error:
        raise StorageError(f"Cannot sort on disk: {error}. Set TMPDIR to a folder with more room.") from None
