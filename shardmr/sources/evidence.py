"""Notices a change in what a part's origin does not cover: the files that a table names, and what a program gives.

The task that reads a part records this *evidence*, and a rerun compares it with today's.
"""

import struct
from array import array
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

import xxhash

from shardmr.common.errors import LossError, ShardmrError
from shardmr.ops.fingerprint import content_hash
from shardmr.sources.base import Part
from shardmr.storage.commits import short_hash
from shardmr.storage.shard_reader import ReadContext

_SIZES = struct.Struct("<QQ")


def needs_evidence(part: Part) -> bool:
    whole = part.unsliced()[0]
    return whole.is_repeatable and (whole.names_files or whole.program is not None)


class Witness:
    """Gathers the evidence of one reading. Make it first, so that a file which changes meanwhile counts as changed."""

    def __init__(self, part: Part) -> None:
        whole = part.unsliced()[0]
        self._is_needed, self._hashes_samples = needs_evidence(part), whole.program is not None
        self._state = xxhash.xxh3_128()
        self._files = array("Q", whole.file_versions() if self._is_needed and whole.names_files else ())

    def watching(self, samples: Iterator[Any]) -> Iterator[Any]:
        return map(self._seen, samples) if self._is_needed and self._hashes_samples else samples

    def evidence(self, failed_rows: Collection[int] = ()) -> str | None:
        """A hash of it all. After a slash follows one without the files of the failed rows, which a retry reads anew."""
        if not self._is_needed:
            return None
        whole = short_hash(self._state.hexdigest(), xxhash.xxh3_128_hexdigest(self._files))
        if not (failed_rows and self._files) or self._hashes_samples:
            return whole
        others = array("Q", (own for row, own in enumerate(self._files) if row not in failed_rows))
        return f"{whole}/{xxhash.xxh3_64_hexdigest(others)}"

    def _seen(self, sample: Any) -> Any:
        for name, value in sample.items() if type(sample) is dict else [("", sample)]:
            data = value if type(value) is bytes else content_hash(value)
            self._state.update(_SIZES.pack(len(label := ascii(name).encode()), len(data)) + label)
            self._state.update(data)
        return sample


def evidence_now(part: Part) -> str | None:
    """Today's evidence. A program runs to its end for it."""
    witness = Witness(part)
    if needs_evidence(part) and part.unsliced()[0].program:
        try:
            with closing(part.samples(_lenient())) as samples:
                for _ in witness.watching(samples):
                    pass
        except ShardmrError as error:
            raise LossError(
                f'{error}\nSo it is unknown whether {part.label} has changed. Pass existing="keep" to trust what was '
                "made of it."
            ) from error
    return witness.evidence()


def still_holds(evidence: str, part: Part, retried_rows: Collection[int] = ()) -> bool:
    """Whether an earlier run's evidence is today's, but for rows that are to run again."""
    whole, _, others = evidence.partition("/")
    if retried_rows and others and part.names_files:
        return (Witness(part).evidence(retried_rows) or "").partition("/")[2] == others
    return evidence_now(part) == whole


def check_not_used_up(part: Part) -> None:
    """Before a result is replaced: a function that hands out one iterator has nothing left for a second pass."""
    if part.unsliced()[0].program == "function":
        with closing(part.samples(_lenient())) as samples:
            if not any(True for _ in samples):
                raise LossError(
                    f"{part.label} gives no samples now, and gave some to an earlier run. Make it start anew at each "
                    'call; or pass existing="keep" to keep that result, or existing="overwrite" to replace it.'
                )


def _lenient() -> ReadContext:
    return ReadContext(set_aside=lambda sample, error: None)
