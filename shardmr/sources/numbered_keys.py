"""Keys that are row numbers name other samples once the rows change. This refuses to match such keys wrongly."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from shardmr.common.errors import StaleError, TableError
from shardmr.formats.compression import shard_suffix
from shardmr.sources.base import Part
from shardmr.sources.tables import TablePart
from shardmr.storage.commits import Commit, home_of
from shardmr.storage.index import find_commits
from shardmr.storage.location import Location
from shardmr.storage.removals import REMOVED, history_of, may_be_row_number
from shardmr.storage.shard_reader import ReadContext, StoredShard

_MOST_STEPS = 8


class _Version(NamedTuple):
    """Of a shard, at the time when a file was made from it."""

    spellings: set[str]
    shard: str
    made: Location


def check_same_rows(samples: Sequence[Part], side: Sequence[Part], what: str) -> None:
    """Refuse a `side`, to be matched with the samples by key, whose numbers are not theirs."""
    samples, side = ([part.unsliced()[0] for part in parts] for parts in (samples, side))
    if not (side and side[0].is_repeatable):
        return
    ours, inputs = _history(samples)
    if side[0].lacks_keys() and not all(_is_among(part, samples, inputs) for part in side):
        raise TableError(
            f"{side[0].label} has no column of keys, so {what} cannot know which sample each row belongs to. Name that "
            'column "key", or pass from_table(..., key="its name").'
        )
    for name, (spellings, shard, made) in _history(side)[0].items() if ours else ():
        if name in ours and not _agree(spellings, ours[name].spellings):
            if _has_numbered_keys(side[0]):
                raise StaleError(
                    f"{made} was made from another version of {shard} than these samples. Its keys are row numbers, "
                    f"so {what} could give a sample another's values. Run the jobs that made the two again."
                )
            return


def _history(parts: Sequence[Part]) -> tuple[dict[str, _Version], set[str]]:
    """The shards that these files are, are copies of, or come from, as far as records tell; and their inputs' versions."""
    files = [StoredShard(part.location, stat) for part in parts if part.location and (stat := _stat_of(part))]
    found: dict[str, _Version] = {}
    inputs = set()
    for _ in range(_MOST_STEPS):
        earlier = []
        for file, commit in zip(files, find_commits(files), strict=True):
            shard = file.location
            commit = commit if commit and commit.may_describe(shard, file.stat) else None
            own = {_spelled(file.stat.size, version) for version in (file.stat.version, commit and commit.version)}
            own |= _before_removals(file, commit)
            known = found.setdefault(f"{home_of(shard)}/{shard.name}", _Version(own, shard.label, shard))
            if not (commit and commit.origin.version and _agree(own, known.spellings)):
                continue
            found.setdefault(f"{commit.home}/{shard.name}", known)
            inputs.add(commit.origin.version)
            source = Location(_input_of(shard, commit))
            if shard_suffix(source.url) and (name := f"{home_of(source)}/{source.name}") not in found:
                size, version, *_ = *commit.origin.version.split(":"), None
                is_copy = commit.home != home_of(shard)  # then its input may be one, with a new version
                found[name] = _Version({_spelled(size, "*" if is_copy else version)}, source.label, known.made)
                earlier += [source] if source.is_local else []  # a recorded name is never opened otherwise
        files = [StoredShard(each, stat) for each in earlier if (stat := each.stat_or_none())]
    return found, inputs


def _before_removals(file: StoredShard, commit: Commit | None) -> set[str]:
    """`remove` leaves the other samples their keys."""
    may_have_any = REMOVED in commit.ledger.tallies if commit else file.location.is_local
    found, digest = set(), commit and commit.digest
    for cut in reversed(history_of(file.location) if may_have_any else ()):
        if digest and cut.digest != digest:
            break
        found.add(_spelled(*cut.stat))
        digest = digest and cut.summary[2]
    return found


def _stat_of(part: Part) -> Any:
    file = part.file if isinstance(part, TablePart) else part.shard
    return file.stat if file and not (file.is_once or file.producer) else None


def _input_of(output: Location, commit: Commit) -> str:
    name = commit.origin.name
    return os.path.normpath(os.path.join(output.parent.url, name)) if output.is_local and ":" not in name else name


def _spelled(size: object, version: object) -> str:
    return f"{size}:{str(version).partition(':')[0]}"


def _agree(ours: Iterable[str], theirs: Iterable[str]) -> bool:
    pairs = [(one.partition(":"), other.partition(":")) for one in ours for other in theirs]
    return any(one[0] == other[0] and (one[2] == other[2] or "*" in (one[2], other[2])) for one, other in pairs)


def _is_among(table: Part, samples: Sequence[Part], inputs: set[str]) -> bool:
    """Whether the samples are the rows of this table as it is now, or were made from them."""
    if table.location and any(part.location == table.location for part in samples):
        return True
    version = (table.origin(Location("/")).version or "-").partition(":")[0]
    return any(own.partition(":")[0] == version for own in inputs)


def _has_numbered_keys(part: Part) -> bool:
    with closing(part.samples(ReadContext(set_aside=lambda sample, error: None))) as samples:
        first = next(samples, None)
    return first is not None and may_be_row_number(first["__key__"])
