"""Decide when too many of a job's samples have failed."""

from shardmr.engine.tasks.options import Options
from shardmr.storage.commits import Ledger

HOPELESS_SAMPLES, HOPELESS_SHARDS = 200, 3
"""A job stops, whatever its budget, once this many samples in this many shards have failed and none has passed."""

ADVICE = (
    "Finished shards are kept. Fix the op or the data and run again, or set such samples aside with a higher "
    "max_failures (--max-failures)."
)
RETRY_ADVICE = "retry_failed=True (--retry-failed) redoes the shards that had failures."
_MARGIN = 1.5


def overdrawn(options: Options, ledger: Ledger, shards: int, share_done: float) -> str | None:
    """Why the job must stop, given the ledger of its committed shards and their share of the work; else None."""
    failed, rate = ledger.failed, options.max_failure_rate
    if failed > options.failure_cap:
        return f"{failed:,} of {ledger.read:,} samples have failed, more than max_failures={options.max_failures}."
    if rate is not None and failed:
        # Until the end the total is an estimate, so the job gets the benefit of the doubt.
        total = ledger.read if share_done >= 1 else _MARGIN * ledger.read / max(share_done, 1e-9)
        if failed > rate * total:
            return f"{failed:,} of {ledger.read:,} samples have failed, more than max_failure_rate={rate:g} allows."
    if shards >= HOPELESS_SHARDS and HOPELESS_SAMPLES <= failed == ledger.read and share_done < 1:
        return f"All {failed:,} samples so far have failed."
    return None
