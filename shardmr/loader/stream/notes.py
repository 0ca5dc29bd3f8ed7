"""Lets any rank know all the lanes, with no collective call: each leaves notes in the process group's store.

A rank notes its lanes' marks for a step as soon as it has worked that step out, which is mostly well before anyone asks.
"""

import json
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_KEPT_STEPS, _WAIT_SECONDS = 512, 5.0


def group_store() -> Any:
    group = sys.modules.get("torch.distributed")
    is_there = group and group.is_available() and group.is_initialized() and group.get_world_size() > 1
    return group.distributed_c10d._get_default_store() if group and is_there else None


class Notes:
    """The store may end before a rank does, so a note that cannot be left is no error."""

    def __init__(self, store: Any, name: str) -> None:
        self._store, self._name, self._steps = store, f"shardmr/{name}", deque[int]()

    def note(self, rank: int, step: int, marks: Mapping[int, Any]) -> None:
        with suppress(RuntimeError):
            self._store.set(f"{self._name}/{rank}/{step}", json.dumps(list(marks.items()), separators=(",", ":")))
            self._store.set(f"{self._name}/{rank}", str(step))
            if step % _KEPT_STEPS:
                self._steps.append(step)
            if len(self._steps) > _KEPT_STEPS:
                self._store.delete_key(f"{self._name}/{rank}/{self._steps.popleft()}")

    def marks(self, ranks: Sequence[int], step: int) -> dict[int, tuple[int, Any]]:
        """For each lane of these ranks, a step and its marks there. If a rank is slow to say, the step is an earlier one."""
        found, deadline = dict[int, tuple[int, Any]](), time.monotonic() + _WAIT_SECONDS
        for rank in ranks:
            while (latest := int(self._get(str(rank)) or -1)) < step and time.monotonic() < deadline:
                time.sleep(0.002)
            for own in (step, min(step, latest), step - step % _KEPT_STEPS):
                if marks := self._get(f"{rank}/{own}"):
                    found |= {lane: (own, each) for lane, each in json.loads(marks)}
                    break
        return found

    def add_failure(self, place: int, failure: Sequence[str]) -> int:
        """Returns how many the ranks have added. Several may add the same."""
        with suppress(RuntimeError):
            self._store.append(f"{self._name}/failures", json.dumps([place, *failure]) + "\n")
            return self._store.add(f"{self._name}/failed", 1)
        return 0

    def failures(self) -> list[list[Any]]:
        return list(map(json.loads, self._get("failures").splitlines()))

    def _get(self, key: str) -> bytes:
        with suppress(RuntimeError):
            if self._store.check([f"{self._name}/{key}"]):
                return self._store.get(f"{self._name}/{key}")
        return b""
