"""Warnings for work that had input, and gave no sample."""

import logging
from collections.abc import Sequence

from shardmr.monitor.progress import counted
from shardmr.ops.exchange_ops import matched_none
from shardmr.storage.commits import Commit, Ledger
from shardmr.storage.location import Location

logger = logging.getLogger("shardmr")


def warn_if_nothing_matched(unmatched: int, samples: int) -> None:
    """For a left or an anti join, where that can be right."""
    if 0 < unmatched == samples:
        logger.warning("The join %s", matched_none(samples))


def warn_if_empty(total: Ledger, commits: Sequence[tuple[Location, Commit | None]]) -> None:
    """For a job that is done."""
    empty = {
        shard: commit.ledger for shard, commit in commits if commit and commit.ledger.read and not commit.ledger.written
    }
    if total.read and not total.written:
        logger.warning("The job wrote no sample to %s: %s.", commits[0][0].parent, _why(total))
    elif empty:
        logger.warning(
            "%s of %s had input and got no sample, such as %s: %s.",
            f"{len(empty):,}", counted(len(commits), "shard"), next(iter(empty)), _why(Ledger.total(empty.values())),
        )  # fmt: skip


def _why(ledger: Ledger) -> str:
    unmatched = min(ledger.unmatched, ledger.filtered)
    causes = {
        "had no match in the join": unmatched,
        "were filtered, or dropped by another op": ledger.filtered - unmatched,
        "failed": ledger.failed,
    }
    return f"of {ledger.read:,} read, " + ", and ".join(
        f"{count:,} {cause}" for cause, count in causes.items() if count
    )
