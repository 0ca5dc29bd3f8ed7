"""What every op is: a frozen record that says how it acts on samples."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from typing_extensions import dataclass_transform

EVENT_LOOP = "async-functions"
"""The name of the thread that runs all async functions."""


class OpKind(Enum):
    MAP = "one sample to one"
    SEEDED = "one sample and a seed to one"
    FILTER = "one sample to whether it stays"
    FLAT = "one sample to any number"
    BATCH = "a list of samples to a list"
    COUNT = "one sample to a name and a number, for the ledger's tallies"
    STREAM = "an iterator to an iterator"


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op:
    """Each subclass is a frozen dataclass.

    It states an `id`, which stands for it in the hashes of commit records and so must never change.
    """

    stable_id: ClassVar[str]
    label: ClassVar[str]
    """How it prints, with its fields in braces."""
    kind: ClassVar[OpKind] = OpKind.MAP
    runs_user_code: ClassVar[bool] = False
    passes_key: ClassVar[bool] = True
    """Whether a dict that it returns without a key gets the sample's."""
    moves_values: ClassVar[bool] = False
    """Whether it takes the names of fields away. The user's code may, too."""
    reads_kinds: ClassVar[bool] = False
    """Whether what it does depends on the kinds of values."""
    ends_samples: ClassVar[bool] = False
    """Whether it makes something else of each sample, so that no kind matters after it."""

    encodes: ClassVar[bool] = False
    """Whether it turns fields into the bytes that a job stores."""

    is_per_sample: ClassVar[bool] = False
    """For an op on batches, whether it gives one result for each sample, which the others do not affect."""
    packs: ClassVar[bool] = False
    """Whether it makes rows of a shard's samples."""
    downloads: ClassVar[bool] = False
    """Whether it asks the network for each sample, so that a second pass is costly and may differ."""

    awaits: ClassVar[bool] = False
    """Whether it is an `async def`, whose calls for a whole chunk can start at once."""
    column_names: ClassVar[tuple[str, ...]] = ()
    """The names that it looks up in a sample, and that may be columns."""
    sought: ClassVar[tuple[str, ...]] = ()
    """The names and patterns that any one sample may lack, but not all. See `sightings`."""

    def __init_subclass__(cls, id: str) -> None:
        cls.stable_id = id
        dataclass(cls, frozen=True)

    def __str__(self) -> str:
        return self.label.format_map(vars(self))

    @property
    def span_name(self) -> str:
        """The op's name in a profile."""
        return str(self)

    def function(self) -> Callable[..., Any]:
        """What does the op's work, with the arguments that its kind says."""
        raise NotImplementedError

    def sightings(self, sample: Any) -> list[tuple[str, int]]:
        """The tallies of what a sample has of the `sought`."""
        return []


def describe(fn: Any) -> str:
    """A function's name, with its file and line."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if code := getattr(fn, "__code__", None):
        return f"{fn.__name__} at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return repr(fn) if type(fn).__module__.startswith("shardmr.") else getattr(fn, "__name__", type(fn).__name__)


AUTOTUNE = -1
"""In place of a number of calls or a buffer's depth: choose it while running."""


def shown(number: int) -> str:
    return "AUTOTUNE" if number == AUTOTUNE else str(number)


class Parallel(NamedTuple):
    """How a loop or a task runs an op. It has no bearing on the results, but for their order."""

    calls: int
    processes: bool = False
    ordered: bool = True
    has_stragglers: bool = False
    """Whether a call may take a hundred times as long as most, so that the others should get far ahead of it."""


def after_last(ops: Sequence[Op], is_wanted: Callable[[Op], bool]) -> int:
    return max((at + 1 for at, op in enumerate(ops) if is_wanted(op)), default=0)


def before_draws(ops: Sequence[Op]) -> int:
    """How many ops come before the first random one."""
    return next((at for at, op in enumerate(ops) if op.kind is OpKind.SEEDED), len(ops))


def count_draws(ops: Sequence[Op]) -> int:
    """The number of random ops among these, which is the number of the next one."""
    return sum(op.kind is OpKind.SEEDED for op in ops)


def stage_starts(ops: Sequence[Op]) -> list[int]:
    """Where to cut per-sample ops into stages, so that each `map_batches` gets full batches.

    A stage regroups the samples that the one before it left. It starts as early as it can, where they are smallest.
    """
    starts, start, seen = [0], 0, set[OpKind]()
    for at, op in enumerate(ops):
        if op.kind is OpKind.BATCH and seen & {OpKind.FLAT, OpKind.BATCH, *[OpKind.FILTER] * (not op.is_per_sample)}:
            starts.append(start)
        seen.add(op.kind)
        start = start if op.kind in (OpKind.MAP, OpKind.COUNT, OpKind.STREAM) else at + 1
    return starts
