"""What a finished job says of itself."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardmr.monitor import pages
from shardmr.monitor.progress import counted, duration
from shardmr.monitor.status import ledger_line
from shardmr.storage.commits import Ledger

if TYPE_CHECKING:
    from shardmr.dataset import Dataset

_SHOWN = 50


@dataclass(frozen=True, repr=False)
class Report:
    """A job's ledger, over reused shards too: `read + added == written + filtered + failed`."""

    read: int
    added: int
    written: int
    filtered: int
    failed: int
    skipped: int
    """Tar members that belong to no sample, such as folders."""
    unmatched: int
    """Samples that a join found no partner for."""
    unmatched_other: int
    """Rows or samples of a join's other side that nothing matched."""
    shards_run: int
    shards_reused: int
    seconds: float
    dataset: "Dataset" = field(compare=False)
    """The output."""
    reasons: dict[str, str]
    """Why each output had to be made. After `dry_run=True`, these are the outputs that would be."""
    _is_dry: bool = False
    _lines: tuple[str, ...] = ()

    def _repr_html_(self) -> str:
        return pages.card(
            repr(self),
            self.shards_run + self.shards_reused,
            len(self.reasons) * self._is_dry + self.shards_run + self.shards_reused,
        )

    def __repr__(self) -> str:
        if self._is_dry:
            head = (
                f"Dry run: {counted(len(self.reasons), 'shard')} would run, and {self.shards_reused:,} would be reused"
            )
            lines = [f"{name}: {reason}" for name, reason in self.reasons.items()]
            lines[_SHOWN:] = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
        else:
            head = f"{counted(self.shards_run, 'shard')} run and {self.shards_reused:,} reused, in {duration(self.seconds)}"
            lines = [ledger_line(Ledger(*(getattr(self, name) for name in Ledger._fields)))]
        return "\n  ".join([head, *lines, *self._lines])
