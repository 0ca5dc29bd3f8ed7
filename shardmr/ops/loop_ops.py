"""The ops that work on the stream of samples, and not on each one. `run/loops` runs them."""

from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any, ClassVar

from shardmr.ops.base import Op, OpKind, Parallel, describe, shown
from shardmr.ops.per_sample import Map, Shuffle

KEPT_BYTES = 10**9


class StreamOp(Op, id="Step"):
    kind = OpKind.STREAM
    is_hint: ClassVar[bool] = False
    """Whether it changes only how a loop runs, so that other terminals can leave it out."""
    is_local: ClassVar[bool] = False
    """Whether it may as well be done to each piece of a split."""

    def is_endless(self, is_input_endless: bool) -> bool:
        return is_input_endless


class Take(StreamOp, id="Take"):
    count: int

    label = "take({count})"

    def is_endless(self, is_input_endless: bool) -> bool:
        return False


class Skip(StreamOp, id="Skip"):
    count: int

    label = "skip({count})"


class Batch(StreamOp, id="Batch"):
    size: int
    drop_remainder: bool = False
    format: str = "numpy"
    is_local = True

    def __str__(self) -> str:
        form = ", format='torch'" if self.format == "torch" else ""
        return f"batch({self.size}{', drop_remainder=True' if self.drop_remainder else ''}{form})"


class Unbatch(StreamOp, id="Unbatch"):
    is_local = True
    label = "unbatch()"


class Prefetch(StreamOp, id="Prefetch"):
    depth: int
    is_hint = is_local = True

    def __str__(self) -> str:
        return f"prefetch({shown(self.depth)})"


class Interleave(StreamOp, id="Interleave"):
    fn: Callable[[Any], Iterable[Any]]
    cycle_length: int
    block_length: int = 1
    parallel: Parallel | None = field(default=None, compare=False)
    runs_user_code = True

    def __str__(self) -> str:
        return f"interleave({describe(self.fn)}, cycle_length={self.cycle_length})"


class Cache(StreamOp, id="Cache"):
    """Holds `max_bytes` in memory, and the rest in a temporary file."""

    max_bytes: float = field(default=KEPT_BYTES, compare=False, kw_only=True)
    kept: dict[object, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """The blocks of the first whole pass."""
    is_hint = is_local = True
    label = "cache()"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "kept": {}}


class Repeat(Cache, id="Repeat"):
    times: int | None
    keeps: bool
    """The planner sets this, unless the input is cheap to make again, random, or kept already."""
    is_hint = False

    def __str__(self) -> str:
        return f"repeat({'' if self.times is None else self.times})"

    def is_endless(self, is_input_endless: bool) -> bool:
        return self.times is None or (is_input_endless and self.times > 0)


class Window(StreamOp, id="Window"):
    blocks: int | None
    bytes: float | None
    preserve_epoch: bool = True
    client: Any = field(default=None, compare=False, repr=False)
    known_epochs: int = field(default=0, compare=False)
    """If its blocks are the stored shards, so that the windows are known before the loop: how many epochs to log."""
    is_hint = is_local = True

    def __str__(self) -> str:
        limit = f"blocks_per_window={self.blocks}" if self.blocks else f"bytes_per_window={self.bytes:,.0f}"
        return f"window({limit}{'' if self.preserve_epoch else ', preserve_epoch=False'})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "client": "inline"}  # whoever it is sent to does the work


class InPool(StreamOp, id="InPool"):
    """Per-sample ops that run together in child processes, with their results in completion order."""

    ops: tuple[Op, ...]
    size: int


class Boxed(Map, id="Boxed"):
    """Boxes its result, which may be anything, so that it is not taken for a sample."""

    def __str__(self) -> str:
        return describe(self.fn)

    def function(self) -> Callable[..., Any]:
        return lambda sample: [self.fn(sample)]


def keeps_count(op: Op) -> bool:
    """Whether as many samples come out of an op as go in."""
    is_hint = isinstance(op, StreamOp) and op.is_hint
    return op.kind in (OpKind.MAP, OpKind.SEEDED) or op.is_per_sample or isinstance(op, Shuffle) or is_hint
