"""Decides whether a commit record describes a shard that was copied, and so has lost its recorded version."""

import hashlib
from contextlib import ExitStack, suppress

from shardmr.common.errors import StorageError
from shardmr.formats.tar.writer import digest_of
from shardmr.storage import cache
from shardmr.storage.backends.base import Stat
from shardmr.storage.commits import Commit, load_json, save_json
from shardmr.storage.location import Location


def is_as_recorded(shard: Location, stat: Stat, commit: Commit, proves: bool = False) -> bool:
    """A local copy is read once on each host, for its digest.

    A remote one would have to be downloaded whole, so the first version that this host sees is taken for the recorded
    one, and only a later version is read. With `proves`, any file is read that has another version than the recorded.
    """
    if commit.describes(stat) or not (stat.size == commit.size if proves else commit.may_describe(shard, stat)):
        return commit.describes(stat)
    reads = proves or shard.is_local
    name = hashlib.sha256(repr((cache.cache_key(shard, Stat()), commit.digest, reads)).encode()).hexdigest()[:40]
    note = cache.kind_folder("copies") / f"{name}.json"
    with ExitStack() as stack:
        known = _load(note)
        if reads and (not known or known[0] != stat.version):
            stack.enter_context(cache.making(note))
            known = _load(note)
        if known and known[0] == stat.version:
            return known[1]
        matches = not (known or reads) or digest_of(shard.chunks(stat=stat)) == commit.digest
        with suppress(StorageError):
            save_json(note, {"version": stat.version, "matches": matches}, durable=False)
        return matches


def _load(note: Location) -> tuple[str | None, bool] | None:
    with suppress(StorageError, KeyError):
        if data := load_json(note):
            cache.mark_used(note.url)
            return data["version"], data["matches"]
    return None
