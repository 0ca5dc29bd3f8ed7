"""Keeps failed samples in a quarantine tar, and decides when too many of them have failed."""

import functools
import pickle
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from shardmr.common.errors import FieldError
from shardmr.formats import codecs
from shardmr.formats.names import is_meta
from shardmr.formats.tar.writer import Archive, pack
from shardmr.ops.failures import Failure
from shardmr.run.tasks.options import Options
from shardmr.storage.commits import Ledger, quarantine_of, scratch_of
from shardmr.storage.location import Location, PendingFile
from shardmr.storage.removals import tombstones_in

ERROR_FIELD = "error.json"
_SHOWN = 5


class Quarantine:
    def __init__(self, output: Location, stack: ExitStack) -> None:
        self.count = 0
        self.first: list[Failure] = []
        self._output, self._stack = output, stack
        self._version: str | None = None
        self._tombstones = functools.cache(lambda: [own for own in tombstones_in(output.parent) if own.is_for(output)])
        self._open: tuple[PendingFile, Archive] | None = None

    def add(self, failure: Failure, sample: Any) -> None:
        if self._open is None:
            file = quarantine_of(self._output).create(scratch_of(self._output.parent))
            self._open = self._stack.enter_context(file), Archive(file.write, None)
        if any(own.has(failure.key) for own in self._tombstones()):
            self.count += 1
            return
        archive = self._open[1]
        fields = _as_bytes(sample)
        note = {"key": failure.key, "shard": failure.url, "position": failure.position, "op": failure.op}
        note |= {"error": failure.caught.summary, "traceback": failure.caught.traceback}
        name = ERROR_FIELD
        while name in fields:
            name = "shardmr." + name
        # The sample's own key may be what the writer refused.
        for key in (failure.key, f"failed-{failure.position or 0:09d}-{self.count}"):
            with suppress(FieldError, UnicodeError):
                packed = pack({"__key__": key, **fields, name: note})
                if archive.refusal(packed) is None:
                    archive.extend([packed[2]])
                    break
        self.count += 1
        if len(self.first) < _SHOWN:
            self.first.append(failure)

    def summary(self) -> tuple[tuple[str, str, str], ...]:
        return tuple((failure.key, failure.op, failure.caught.summary[:500]) for failure in self.first)

    def publish(self, may_exist: bool = False) -> None:
        """If it is empty and an earlier one `may_exist`, that is removed."""
        if self._open:
            self._open[1].finish()
            self._version = self._open[0].publish()
        elif may_exist:
            quarantine_of(self._output).remove()

    def is_replaced(self) -> bool:
        """Whether another run of the task has published its own since."""
        if self._version is None:
            return False
        stat = quarantine_of(self._output).stat_or_none()
        return stat is None or stat.version != self._version


class NotedFailures(list[Failure]):
    """In place of a quarantine, for a pass that only has to know which samples fail."""

    count: Any = property(len)

    def add(self, failure: Failure, sample: Any) -> None:
        self.append(replace(failure, caught=replace(failure.caught, error=None)))


def _as_bytes(sample: Any) -> dict[str, bytes]:
    """A sample's fields as bytes. Those of stored samples already are; for other values the best form is found."""
    fields = {}
    entries = sample.items() if isinstance(sample, Mapping) else [("item.json", sample)]
    for number, (name, value) in enumerate(entries):
        if not isinstance(name, str) or not name or ".." in name or not name.isprintable() or name.lower() in fields:
            name = f"field{number}.json"
        if not is_meta(name):
            try:
                fields[name.lower()] = codecs.encode(name, value, 100, "")
            except FieldError:
                try:
                    fields[f"{name.lower()}.pkl"] = pickle.dumps(value)
                except Exception:
                    fields[f"{name.lower()}.txt"] = repr(value).encode(errors="replace")
    return fields


HOPELESS_SAMPLES, HOPELESS_SHARDS = 200, 3
"""A job stops, whatever its budget, once this many samples in this many shards have failed and none has passed."""

ADVICE = (
    "Finished shards are kept. Fix the op or the data and run again, or set such samples aside with a higher "
    "max_failures (--max-failures)."
)
RETRY_ADVICE = "retry_failed=True (--retry-failed) runs the failed samples again."
_MARGIN = 1.5


def failure_limit_reason(options: Options, ledger: Ledger, shards: int, share_done: float) -> str | None:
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
