"""Some of a part's samples, of which only those are read."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from shardmr.common.errors import ShardError
from shardmr.common.threads import Concurrency, bounded_map
from shardmr.formats.names import COLUMNS
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.formats.tar_headers import BLOCK
from shardmr.ops.fingerprint import digest
from shardmr.sources.base import Part, RandomAccessPart, Samples
from shardmr.sources.memory import MemoryPart
from shardmr.storage import index, ranges
from shardmr.storage.commits import Origin
from shardmr.storage.location import Location
from shardmr.storage.shard_reader import ReadContext, StoredShard

_STREAMED_SHARE = 0.8  # of a shard's samples, from which reading all of it is quicker


class Pick(NamedTuple):
    places: Any
    """Places in the whole part, in order: a range or an array."""
    among: int
    """How many samples they were picked from."""
    columns: Mapping[str, Any] = {}
    """Values that travel with the samples, for a `select` or `to_tuple` that names them."""
    tallies: Mapping[str, int] = {}
    """Of the samples that were left out."""


class Picked(Part):
    def __init__(self, part: Part, pick: Pick | Callable[[], Pick]) -> None:
        """A function gives the pick when it is needed, so that no list of all parts holds all picks."""
        self.name, self.label, self.location = part.name, part.label, part.location
        self.duplicate_index, self.epoch, self.is_merged = part.duplicate_index, part.epoch, part.is_merged
        self.is_portable, self.is_nearby, self.is_bounded = part.is_portable, part.is_nearby, part.is_bounded
        self.inner, self._pick = part, pick

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pick": self.pick}

    @property
    def pick(self) -> Pick:
        return self._pick if isinstance(self._pick, Pick) else self._pick()

    @property
    def length(self) -> int:  # type: ignore[override]
        return len(self.pick.places)

    @property
    def weight(self) -> int:
        return self.inner.unsliced()[0].weight

    def unsliced(self) -> tuple[Part, Any]:
        return self.inner.unsliced()[0], self.pick.places

    def nbytes(self) -> int:
        return self.inner.nbytes()

    def locations(self) -> list[Location]:
        return self.inner.locations()

    def origin(self, folder: Location) -> Origin:
        pick, (name, version) = self.pick, self.inner.origin(folder)
        if isinstance(places := pick.places, range):
            return Origin(name, version and f"{version}:{places.start}:{places.stop}")
        return Origin(name, version and f"{version}:{digest((places, dict(pick.columns)))}")

    def samples(self, context: ReadContext) -> Samples:
        places, among, columns, tallies = self.pick
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        with closing(samples_at(self.inner.unsliced()[0], places, context)) as samples:
            for sample in samples:
                yield {**sample, COLUMNS: dict(zip(columns, next(rows), strict=True))} if columns else sample
        context.filtered += among - len(places)
        context.tallies.update(tallies)


def sliced(part: Part, places: range) -> Part:
    """Some consecutive samples of a part."""
    if isinstance(part, MemoryPart):
        return part.sliced(places)
    own, (whole, chosen) = slice(places.start, places.stop), part.unsliced()
    if isinstance(part, Picked) and not isinstance(chosen, range):
        piece = Picked(part.inner, Pick(chosen[own], len(places), {n: c[own] for n, c in part.pick.columns.items()}))
        piece.name = sliced(part.inner, places).name
        return piece
    places = places if chosen is None else chosen[own]
    piece = Picked(whole, Pick(places, len(places)))
    piece.name = f"{whole.name.removesuffix('.tar')}-{places.start:07d}.tar"
    return piece


def samples_at(part: Part, places: Any, context: ReadContext) -> Samples:
    """The samples at these places, which are in order."""
    places = places.tolist() if hasattr(places, "tolist") else places
    if not places:
        return
    if isinstance(part, RandomAccessPart):
        for place in places:
            context.consumed += 1
            yield part.sample(place)
        return
    if (shard := part.shard) and shard.can_seek():
        found = index.index_of(shard)
        if found.summary.is_direct and len(places) < _STREAMED_SHARE * found.summary.count:
            yield from _by_ranges(shard, found, places, context)
            return
    wanted = places if isinstance(places, range) else set(places)
    with closing(part.samples(context)) as samples:
        for place, sample in enumerate(samples):
            if place in wanted:
                yield sample
            if place == places[-1]:
                return
    raise ShardError(f"{part.label} has fewer samples than when its columns were computed. Run again.")


def _by_ranges(shard: StoredShard, found: index.Index, places: Sequence[int], context: ReadContext) -> Samples:
    import numpy as np

    offsets, parse, label = BLOCK * np.cumsum([0, *found.blocks]), SampleParser(), shard.location.label

    def read(run: Sequence[int]) -> tuple[int, list[bytes]]:
        end = int(offsets[run[-1] + 1])
        return end, ranges.cut_run(
            ranges.read_range(shard, int(offsets[run[0]]), end, found.summary.digest), run, offsets
        )

    runs, position = ranges.runs_of(places, offsets), 0
    is_near = shard.location.is_local
    fetched = (
        (read(run) for run in runs) if is_near else bounded_map(read, runs, Concurrency(8, 8), check=context.check)
    )
    with closing(fetched):
        for end, pieces in fetched:
            context.consumed, position = context.consumed + end - position, end
            try:
                samples = [parse(piece, label) for piece in pieces]
            except (ShardError, ValueError) as error:
                raise ranges.shard_changed_error(label) from error
            yield from samples
