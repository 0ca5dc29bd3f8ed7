"""Runs only the failed samples of a shard again, and merges their results into it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardmr.run.tasks.row_trace import RowTrace
from shardmr.storage import commits
from shardmr.storage.commits import Commit, Ledger
from shardmr.storage.location import Location


def set_record_aside(shard: Location) -> None:
    """A shard that is being made has no record. This copy lets an interrupted retry resume."""
    if data := commits.load_json(commits.record_of(shard)):
        commits.save_json(commits.retry_record_of(shard), data, commits.scratch_of(shard.parent))


def failed_at_of(shard: Location) -> dict[int, int] | None:
    return retry.failed_at if (retry := Retry.load(commits.record_of(shard))) else None


@dataclass(frozen=True)
class Retry:
    """What an earlier run left of a shard."""

    commit: Commit
    failed_at: dict[int, int]

    @classmethod
    def load(cls, record: Location) -> "Retry | None":
        """None unless the record says where each failed sample belongs."""
        with suppress(KeyError, TypeError):
            if data := commits.load_json(record):
                return cls(Commit.from_json(data), dict(data["failed_at"]))
        return None

    def merged(self, old: Iterator[Any], new: Iterator[Any], trace: RowTrace) -> Iterator[Any]:
        taken = 0
        for at, value in enumerate(new):
            before = self.failed_at[trace.row(trace.origins[at])]
            yield from islice(old, max(before - taken, 0))
            taken = max(before, taken)
            yield value
        yield from old

    def ledger(self, new: Ledger) -> Ledger:
        old, failed = self.commit.ledger, self.commit.ledger.failures_alone()
        others = commits.Tallies({name: count for name, count in old.tallies.items() if name not in failed.tallies})
        return Ledger.total([old._replace(read=old.read - old.failed, failed=0, tallies=others), new])

    def still_failed_at(self, trace: RowTrace) -> dict[int, int]:
        return {row: self.failed_at[row] + before for row, before in trace.failed_at().items()}
