"""The evidence of an exchange's inputs. Mappers report it as they read, so that no generator runs only for that."""

import functools
from collections.abc import Sequence

from shardmr.common.threads import map_io
from shardmr.run.tasks.options import Options
from shardmr.sources.base import Part
from shardmr.sources.evidence import check_not_used_up, evidence_now, needs_evidence
from shardmr.storage.commits import Commit, short_hash


class LeafEvidence:
    def __init__(self, leaves: Sequence[Part], options: Options) -> None:
        self._leaves, self._options = list(filter(needs_evidence, leaves)), options
        self.is_checked = bool(self._leaves) and all(map(options.rechecks, self._leaves))
        self._known: dict[int, str | None] = {}
        self._is_current = functools.cache(self._matches)

    def of(self, part: Part) -> str | None:
        if id(part) not in self._known:
            self._known[id(part)] = evidence_now(part)
        return self._known[id(part)]

    def note(self, parts: Sequence[Part], evidence: Sequence[str | None]) -> None:
        """What a mapper has found."""
        self._known |= {id(part): own for part, own in zip(parts, evidence, strict=True) if own}

    def holds(self, parts: Sequence[Part], evidence: Sequence[str | None]) -> bool:
        """Whether what a mapper of an earlier run found is still true."""
        pairs = zip(parts, evidence, strict=True)
        return all(self.of(part) == own for part, own in pairs if self._options.rechecks(part))

    def combined(self) -> str:
        return short_hash(map_io(self.of, self._leaves, 8))

    def may_be_current(self, commit: Commit) -> bool:
        return not (self.is_checked and commit.evidence) or self._is_current(commit.evidence)

    def _matches(self, evidence: str | None) -> bool:
        if evidence == self.combined():
            return True
        for leaf in self._leaves:
            check_not_used_up(leaf)
        return False
