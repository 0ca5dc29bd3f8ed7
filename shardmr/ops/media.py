"""The ops that run what `shardmr.text`, `shardmr.audio` and `shardmr.video` offer, and that count tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardmr.common.arguments import checked_positive
from shardmr.common.errors import UsageError
from shardmr.common.seeds import seed_of
from shardmr.image.transforms import ImageOp, RandomImageOp
from shardmr.ops.base import Op, OpKind, Parallel
from shardmr.ops.per_sample import Map, MapAsync, MapBatches, MapImage, MapRandomImage, Rename, is_async
from shardmr.storage.commits import TOKENIZED
from shardmr.text import Tokenize
from shardmr.transform import Transform

_TOKENIZE_BATCH = 256
ASYNC_CALLS, _MOST_ASYNC_CALLS = 64, 4096


class MapTransform(Map, id="MapTransform"):
    runs_user_code, reads_kinds = False, True


class MapRandomTransform(MapTransform, id="MapRandomTransform"):
    kind = OpKind.SEEDED

    def function(self) -> Callable[..., Any]:
        return lambda sample, seed: self.fn._seeded(sample, seed_of(seed, self.fn.seed))


class MapTokenize(MapBatches, id="MapTokenize"):
    name = "map"
    is_per_sample, reads_kinds = True, False

    def function(self) -> Callable[..., Any]:
        return self.fn._of_batches()


def map_op(
    fn: Any, init_kwargs: Mapping[str, Any] | None, parallel: Parallel | None, timeout: float | None = None
) -> Op:
    """The op for `Dataset.map(fn)`."""
    if is_async(fn):
        assert parallel
        if parallel.processes or parallel.calls > _MOST_ASYNC_CALLS:
            raise UsageError(
                f"An async function runs up to {_MOST_ASYNC_CALLS:,} calls, in one process. Leave processes= out, or "
                "add workers."
            )
        timeout = timeout if timeout is None else checked_positive("timeout", timeout)
        return MapAsync(fn, init_kwargs, parallel=parallel, timeout=timeout)
    if timeout is not None:
        raise UsageError(
            "map's timeout= is for an `async def`. A plain function can be stopped in a job: write(timeout=)."
        )
    if type(fn) is Tokenize:
        return MapTokenize(fn, init_kwargs, _TOKENIZE_BATCH, parallel=parallel)
    if isinstance(fn, Transform):
        return (MapRandomTransform if fn._is_random else MapTransform)(fn, init_kwargs, parallel=parallel)
    kind = MapRandomImage if isinstance(fn, RandomImageOp) else MapImage if isinstance(fn, ImageOp) else Map
    return kind(fn, init_kwargs, parallel=parallel)


class CountTokens(Op, id="CountTokens"):
    name: str
    field: str
    kind = OpKind.COUNT
    label = "counting tokens"

    def function(self) -> Callable[..., Any]:
        def count(sample: Any) -> tuple[str, int]:
            ids = sample.get(self.field, ()) if type(sample) is dict else ()
            return self.name, 0 if isinstance(ids, bytes | str) or not hasattr(ids, "__len__") else len(ids)

        return count


def token_field(ops: Sequence[Op]) -> str | None:
    """The field that holds tokens after these ops, if one of them makes or packs any."""
    field = None
    for op in ops:
        if isinstance(op, MapTokenize):
            field = op.fn.to
        elif op.packs:
            field = op.fields[0]  # type: ignore[attr-defined]
        elif isinstance(op, Rename):
            field = next((new for new, old in op.new_from_old if field in old.split(";")), field)
    return field


def counting_tokens(ops: Sequence[Op]) -> list[Op]:
    """The ops, with a count after each `Tokenize`."""
    return [
        each
        for op in ops
        for each in ((op, CountTokens(TOKENIZED, op.fn.to)) if isinstance(op, MapTokenize) else (op,))
    ]
