"""A loader's state as it is saved. docs/formats.md describes it.

It has the keys of format 1 and no others, since `torch.distributed.checkpoint` loads just those that a new loader has.
All else is JSON within "data".
"""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardmr.common.errors import UsageError
from shardmr.loader.order.draws import NONE, Cursor
from shardmr.loader.order.plan import Mark
from shardmr.loader.order.rows import Left
from shardmr.loader.order.source_order import Arrangement, Layout
from shardmr.run.loops.mix import Name

FORMAT = 3
_KEYS = (
    "format",
    "seed",
    "shuffle",
    "world_size",
    "epoch",
    "step",
    "global_batch_size",
    "shards",
    "shards_known",
    "data",
)
_MOST_BYTES = 2**28


class SavedSource(NamedTuple):
    name: Name
    weight: float
    """0 if the loader did not draw from it."""
    shards: int
    known: int
    content: str
    columns: str
    seen: int
    """Its samples that were handed out before the origin, or before this epoch if that is later."""
    used: int
    """Those of this epoch among them."""
    handed: int
    """And those since."""
    now: Cursor
    origin: Cursor
    used_at_origin: int


class Saved(NamedTuple):
    """What "data" holds."""

    options: list[str]
    accumulate: int
    ranks: int
    """Among how many the last step was shared, counting each accumulated batch."""
    mix: str
    """A hash of the mix's seed, and of how it ends."""
    origin: tuple[int, int, int]
    """Its epoch, step and turn."""
    mark: Mark
    sources: list[SavedSource]

    def as_text(self) -> str:
        step, count, (numbers, starts, opened) = self.mark
        sources = [[*own[:-3], _of_cursor(own.now), _of_cursor(own.origin), own.used_at_origin] for own in self.sources]
        return json.dumps([*self[:5], [step, count, _packed(numbers, starts), opened], sources], separators=(",", ":"))

    @classmethod
    def of(cls, text: str) -> "Saved":
        try:
            options, accumulate, ranks, mix, origin, (step, count, waiting, opened), listed = json.loads(text)
            sources = [SavedSource._make([*own[:-3], _cursor(own[-3]), _cursor(own[-2]), own[-1]]) for own in listed]
            return cls(
                options,
                accumulate,
                ranks,
                mix,
                tuple(origin),
                Mark(step, count, Left(*_unpacked(waiting), opened)),
                sources,
            )
        except (ValueError, TypeError, IndexError, zlib.error):
            raise not_a_state() from None


def check_state(state: Mapping[str, Any]) -> None:
    if isinstance(state, Mapping) and isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise UsageError(f"This loader state has format {state['format']}, from a newer shardmr. Upgrade shardmr.")
    try:
        _, _, _, world, epoch, step, size, shards, known, data = (state[name] for name in _KEYS)
        if min(epoch, step, world - 1, known, shards - known) < 0 or size <= 0 or not isinstance(data, str):
            raise TypeError
    except (KeyError, TypeError, IndexError):
        raise not_a_state() from None


def not_a_state() -> UsageError:
    return UsageError("This is not a loader's state. Pass what loader.state_dict() returned.")


def _of_cursor(cursor: Cursor) -> list[Any]:
    seed, round, layout, later, is_from_job, rings = cursor.arrangement
    return [seed, round, *layout, *later, int(is_from_job), rings, cursor.end, _packed(cursor.pending, cursor.starts)]


def _cursor(saved: list[Any]) -> Cursor:
    seed, round, width, share, later_width, later_share, is_from_job, rings, end, pending = saved
    layouts = Layout(width, share), Layout(later_width, later_share)
    return Cursor(
        Arrangement(seed, round, *layouts, bool(is_from_job), tuple(map(tuple, rings))), end, *_unpacked(pending)
    )


def _packed(numbers: Any, starts: Any) -> str:
    """The steps between the numbers, and the starts, byte by byte so that they compress well."""
    if not len(numbers):
        return ""
    values = np.concatenate([np.diff(numbers, prepend=0), starts]).astype("<i8")
    return base64.b64encode(zlib.compress(values.view(np.uint8).reshape(-1, 8).T.tobytes(), 6)).decode()


def _unpacked(text: str) -> tuple[Any, Any]:
    if not text:
        return NONE, NONE
    data = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)
    steps, starts = np.frombuffer(data, np.uint8).reshape(8, -1).T.copy().view("<i8").reshape(2, -1)
    return np.cumsum(steps), starts
