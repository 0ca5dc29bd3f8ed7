"""Keeps a task from writing the samples that `remove` took out of its folder."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from shardmr.common.errors import JobError
from shardmr.formats.tar.single_sample import SampleParser
from shardmr.formats.tar.writer import Packed
from shardmr.storage import removals
from shardmr.storage.commits import Origin, short_hash
from shardmr.storage.location import Location
from shardmr.storage.removals import Tombstones, key_hash, mark_of, may_be_row_number, payload_of

_TELLING_BYTES = 64  # a smaller payload, such as a label, is shared by many samples


class RemovedSamples:
    """A key decides, unless it may be a row number and the input has changed. Then the URL or the content does."""

    def __init__(
        self, tombstones: Sequence[Tombstones], output: Location, origin: Origin, inputs: str | None, knows_urls: bool
    ) -> None:
        self.places: list[int] = []
        """Where the samples would have been."""
        self._output, self._here, self._knows_urls = output, (output.name, short_hash(origin.version)), knows_urls
        ours = [own for own in tombstones if own.is_for(output)]
        self._sure = [own.keys for own in ours] + [own.numbered for own in ours if inputs in own.inputs]
        self._doubtful = [own.numbered for own in ours if own.numbered and inputs not in own.inputs]
        # Once the input has changed, a sample may have moved here from the shard that it was removed from.
        moved = [own for own in tombstones if not own.is_for(output) and inputs not in own.inputs]
        self._moved, self._named = [own.keys for own in moved], [own.keys for own in (*ours, *moved)]
        doubtful = [entry for own in (*self._doubtful, *(own.numbered for own in moved)) for entry in own.values()]
        self._payloads = {entry.payload for entry in doubtful if not (knows_urls and entry.urls)}
        self._urls = {url for own in (*ours, *moved) for entry in own.numbered.values() for url in entry.urls}
        self._parse = SampleParser()

    def has_download(self, key: Any, url_marks: Collection[str]) -> bool:
        """Whether a row's URL was removed: under this key, or under one that may be a row's number."""
        marks = (mark for own in self._named for mark in own.get(key_hash(str(key)), ()))
        return not self._urls.isdisjoint(url_marks) or any(mark in url_marks for mark in marks)

    def others(self, encoded: Iterable[Any]) -> Iterator[Any]:
        """Each is packed, or is a pair of that and its columns."""
        for place, value in enumerate(encoded):
            if self._was_removed(value if len(value) == 3 else value[0]):
                self.places.append(place)
            else:
                yield value

    def _was_removed(self, packed: Packed) -> bool:
        hashed = key_hash(key := packed[0])
        if any(hashed in own for own in self._sure):
            return True
        if marks := [mark for own in self._moved for mark in own.get(hashed, ())]:
            return mark_of(payload_of(self._parse(packed[2], ""))) in marks
        if not ((self._doubtful or self._payloads) and may_be_row_number(key)):
            return False
        namesakes = [own[hashed] for own in self._doubtful if hashed in own]
        if any(entry[:2] == self._here for entry in namesakes):
            return True
        payload = payload_of(self._parse(packed[2], "")) if self._payloads else b""
        if len(payload) >= _TELLING_BYTES and mark_of(payload) in self._payloads:
            return True
        for entry in (entry for entry in namesakes if not (self._knows_urls and entry.urls)):
            if entry.payload != mark_of(payload):
                raise JobError(
                    f'A sample "{key}" was removed from {self._output.parent}, and this job makes another with that key. The '
                    "key may be a row's number, and the input has changed, so it is unknown which sample must stay out. Take "
                    f"the removed samples out of the input, and then delete {removals.folder_of(self._output.parent)}."
                )
            return True
        return False
