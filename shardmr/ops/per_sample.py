"""The ops that a task can do to one shard: map, filter, decode, select and the like."""

import functools
import inspect
import logging
import math
import operator
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, TypeGuard

from shardmr.common.errors import FieldError, UsageError
from shardmr.common.seeds import seed_of
from shardmr.formats import codecs
from shardmr.formats.codecs.registry import tag_by_name
from shardmr.formats.entries import each_entry
from shardmr.formats.kinds import IMAGE, Kind, tag_of
from shardmr.formats.names import COLUMNS, is_meta, is_pattern, matching
from shardmr.image.followers import Followers
from shardmr.image.transforms import Context, ImageOp
from shardmr.ops.base import Op, OpKind, Parallel, describe
from shardmr.ops.sightings import tally

WAITS_FOR_ITSELF = (
    "An async function cannot wait for a dataset that has one, since both need the same event loop. Await the inner "
    "function itself, or loop over the dataset within asyncio.to_thread."
)
_BUILDING = threading.RLock()
_MOST_TUNED_CALLS = 256  # what AUTOTUNE stands for with an `async def`


class FunctionOp(Op, id="Call"):
    """An op around the user's function, or around a class that is constructed once a process."""

    fn: Any
    init_kwargs: Mapping[str, Any] | None = None
    parallel: Parallel | None = field(default=None, compare=False, kw_only=True)
    _built: list[Any] = field(default_factory=list, init=False, compare=False, repr=False)

    name: ClassVar[str]
    runs_user_code: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"{self.name} needs a function, and got {self.fn!r}.")
        if self.init_kwargs is not None and not self.is_factory:
            raise UsageError(f"init_kwargs is for a class with callable instances. For {self}, use functools.partial.")

    def __str__(self) -> str:
        return f"{self.name}({describe(self.fn)})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_built": []}

    def function(self) -> Callable[..., Any]:
        return self._callable()

    @property
    def is_factory(self) -> bool:
        return inspect.isclass(self.fn) and any("__call__" in vars(base) for base in self.fn.__mro__)

    def _callable(self) -> Callable[..., Any]:
        if not is_async(self.fn):
            return self._instance()
        from shardmr.ops.awaiting import blocking

        return blocking(self._instance())

    def _instance(self) -> Callable[..., Any]:
        if not self.is_factory:
            return self.fn
        with _BUILDING:
            if not self._built and is_async(self.fn):
                from shardmr.ops.awaiting import constructed

                self._built.append(constructed(functools.partial(self.fn, **self.init_kwargs or {}), self))
            elif not self._built:
                self._built.append(self.fn(**self.init_kwargs or {}))
        return self._built[0]


def is_async(fn: Any) -> bool:
    """Whether it is an `async def`, or an object or a class whose `__call__` is one."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    own = (fn, inspect.getattr_static(fn, "__call__", None))
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in own)


class Map(FunctionOp, id="Map"):
    name = "map"


class MapAsync(Map, id="MapAsync"):
    timeout: float | None = field(default=None, compare=False, kw_only=True)
    _starters: dict[int, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    awaits = True

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_starters": {}}

    @property
    def calls(self) -> int:
        return self.parallel.calls if self.parallel and self.parallel.calls > 0 else _MOST_TUNED_CALLS

    @property
    def threads(self) -> tuple[Parallel, int]:
        """How it runs on threads, and how many samples each takes. More calls than the bound wait, so that none of it is idle."""
        size = min(max(self.calls // 16, 1), 16)
        return Parallel(
            -(-min(size + 1, 4) * self.calls // size), False, not self.parallel or self.parallel.ordered, True
        ), size

    def starter(self) -> Callable[[Any], Any]:
        """What starts a call. All the threads of a process share its bound."""
        from shardmr.ops.awaiting import limited

        return self._starters.setdefault(os.getpid(), limited(self._instance(), self.calls, self.timeout))


class Filter(FunctionOp, id="Filter"):
    tally: str | None = None
    """What counts the samples that it drops, if it has a name."""

    name = "filter"
    kind = OpKind.FILTER


class FlatMap(FunctionOp, id="FlatMap"):
    name = "flat_map"
    kind = OpKind.FLAT


class RandomMap(FunctionOp, id="RandomMap"):
    seed: int = 0

    name = "random_map"
    kind = OpKind.SEEDED

    def function(self) -> Callable[..., Any]:
        from numpy.random import default_rng

        fn = self._callable()
        return lambda sample, seed: fn(sample, default_rng(seed_of(seed, self.seed)))


class MapImage(Map, id="MapImage"):
    decoded_by: "Decode | None" = field(default=None, compare=False, kw_only=True)
    """The `decode` that follows. The op decodes bytes to the mode that this wants."""
    defers: bool = field(default=False, compare=False, kw_only=True)
    """Whether it is fused with the next op."""
    is_stored: bool = field(default=False, compare=False, kw_only=True)
    followers: tuple[Followers, ...] = field(default=(), kw_only=True)

    runs_user_code, reads_kinds = False, True

    def function(self) -> Callable[..., Any]:
        if type(self.fn).__call__ is not ImageOp.__call__:  # a subclass with its own
            return self.fn
        return functools.partial(self.fn._seeded, seed=0, context=self._context())

    @property
    def sought(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(filter(is_pattern, self.fn._named().images))

    def sightings(self, sample: Any) -> list[tuple[str, int]]:
        """A sample without any image says nothing against a pattern."""
        found = {pattern: bool(matching(sample, pattern)) for pattern in self.sought}
        return [tally(*own) for own in found.items() if own[1] or any(tag_by_name(name) is IMAGE for name in sample)]

    def _context(self) -> Context:
        later = self.decoded_by

        @functools.lru_cache(maxsize=1024)
        def mode_of(name: str) -> str:
            return codecs.DECODERS[later.decoder][1] if later and later.wants(name) else "RGB"

        return Context(mode_of, self.defers, self.is_stored, self.followers)


class MapRandomImage(MapImage, id="MapRandomImage"):
    kind = OpKind.SEEDED

    def function(self) -> Callable[..., Any]:
        context = self._context()
        return lambda sample, seed: self.fn._seeded(sample, seed_of(seed, self.fn.seed), context)


class MapBatches(FunctionOp, id="MapBatches"):
    batch_size: int = 1
    format: str = "numpy"
    gpus: float = field(default=0, compare=False)
    across_shards: bool = False

    name = "map_batches"
    kind = OpKind.BATCH
    reads_kinds = True

    @property
    def is_model(self) -> bool:
        """Whether on a cluster it runs in processes of its own, to which the tasks send their batches."""
        return bool(self.gpus or self.across_shards)

    def function(self) -> Callable[..., Any]:
        if self.across_shards:
            _warn_of_unfilled_batches(str(self))
        return self.batch_function()

    def batch_function(self) -> Callable[..., Any]:
        from shardmr.ops.batch_function import BatchFunction

        return BatchFunction(self._callable(), self.format, str(self), self.is_model, self.across_shards)


@functools.cache
def _warn_of_unfilled_batches(op: str) -> None:
    logging.getLogger("shardmr").warning(
        "%s fills batches across shards only in Dask tasks. Here each batch has samples of one shard.", op
    )


class CallModel(MapBatches, id="CallModel"):
    """Stands in a task for a model that runs elsewhere."""

    shown: str = ""

    def __str__(self) -> str:
        return self.shown

    def function(self) -> Callable[..., Any]:
        return self.fn


class Decode(Op, id="Decode"):
    decoder: str
    only: tuple[str, ...] | None
    allow_pickle: bool
    own_codecs: tuple[tuple[str, Callable[[bytes], Any]], ...] = ()
    masks: tuple[str, ...] = ()
    """The fields that a later op names as masks. They keep their values, whatever the decoder."""

    reads_kinds = True

    def __str__(self) -> str:
        only = f", only={' '.join(self.only)!r}" if self.only is not None else ""
        return f"decode({self.decoder!r}{only})"

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return bool(self.own_codecs)

    def wants(self, name: str) -> bool:
        if self.only is None or name in self.only or codecs.extension(name) in self.only:
            return not is_meta(name)
        return any(matching([name], own) for own in self.only if is_pattern(own))

    def function(self) -> Callable[..., Any]:
        decoder_of = functools.lru_cache(maxsize=1024)(self._decoder_of)

        def decode(sample: Any) -> Any:
            return {
                name: (fn(value) if type(value) is bytes else entries(name, value, sample))
                if (fn := decoder_of(name))
                else value
                for name, value in _as_dict(sample).items()
            }

        def entries(name: str, value: Any, sample: Any) -> Any:
            if codecs.holds_entries(name, value):
                return each_entry(value, lambda at: entries(name, value[at], sample), sample)
            return decoder_of(name)(value)  # type: ignore[misc]

        return decode

    def _decoder_of(self, name: str) -> Callable[[Any], Any] | None:
        own = (
            dict(self.own_codecs).get(name) or dict(self.own_codecs).get(codecs.extension(name))
            if isinstance(name, str)
            else None
        )
        is_mask = name in self.masks and not own and codecs.kind_of(name) is Kind.IMAGE
        form, mode = codecs.DECODERS[self.decoder]

        def decode(value: Any) -> Any:
            if own and type(value) is str and not codecs.kind_of(name):  # text that was stored with its type
                value = value.encode()
            if isinstance(value, bytes):
                if not is_mask:
                    return codecs.decode(name, value, self.decoder, self.allow_pickle, own)
                value = codecs.images_module().decode_mask(value, name)
            elif type(value) is tuple and value and tag_of(value[0]):
                return tuple(map(decode, value))
            # The default decoder leaves alone what was decoded before an image op, as it does what was not touched.
            if (tag := tag_of(value)) and (tag.made_from == "bytes" or (tag.made_from and self.decoder != "rgb8")):
                return codecs.images_module().as_decoded(value, tag, form, mode)
            return value

        return decode if isinstance(name, str) and self.wants(name) else None


class Select(Op, id="Select"):
    fields: tuple[str, ...]

    def __str__(self) -> str:
        return f"select({' '.join(self.fields)!r})"

    @property
    def sought(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(filter(is_pattern, self.fields))

    def sightings(self, sample: Any) -> list[tuple[str, int]]:
        return [tally(pattern, bool(matching(sample, pattern))) for pattern in self.sought]

    def function(self) -> Callable[..., Any]:
        @functools.lru_cache(maxsize=1024)
        def kept_of(*present: str) -> list[str]:
            return [
                *filter(is_meta, present),
                *(
                    name
                    for names in self.fields
                    for name in (
                        matching(present, names)
                        if is_pattern(names)
                        else [codecs.find_field(dict.fromkeys(present), names)]
                    )
                ),
            ]

        def select(sample: Any) -> Any:
            if COLUMNS in _as_dict(sample):
                sample = {**sample, **_columns_of(sample)}
                del sample[COLUMNS]
            return {name: sample[name] for name in kept_of(*sample)}

        return select


class Rename(Op, id="Rename"):
    new_from_old: tuple[tuple[str, str], ...]

    moves_values = True

    def __str__(self) -> str:
        return f"rename({', '.join(f'{new}={old!r}' for new, old in self.new_from_old)})"

    def function(self) -> Callable[..., Any]:
        def rename(sample: Any) -> Any:
            sources = {new: codecs.find_field(sample, old) for new, old in self.new_from_old}
            kept = {name: value for name, value in sample.items() if name not in sources.values()}
            if clash := next((name for name in sources if name in kept and not is_meta(name)), None):
                raise FieldError(f'The sample already has a field "{clash}". Drop it with select, or rename it too.')
            return {**kept, **{new: sample[old] for new, old in sources.items()}}

        return rename


class ToTuple(Op, id="ToTuple"):
    fields: tuple[str, ...]

    moves_values = True

    def __str__(self) -> str:
        return f"to_tuple({' '.join(self.fields)!r})"

    def function(self) -> Callable[..., Any]:
        pick = operator.itemgetter(*self.fields) if len(self.fields) > 1 else None

        def to_tuple(sample: Any) -> tuple[Any, ...]:
            if type(sample) is dict:
                sample = {**sample, **_columns_of(sample)} if COLUMNS in sample else sample
                try:
                    if pick:
                        return pick(sample)
                except KeyError:
                    pass
            return tuple([sample[codecs.find_field(sample, names)] for names in self.fields])

        return to_tuple


class MapTuple(Op, id="MapTuple"):
    fns: tuple[Callable[[Any], Any] | None, ...]

    runs_user_code = True

    def __str__(self) -> str:
        return f"map_tuple({', '.join(describe(fn) if fn else 'None' for fn in self.fns)})"

    def function(self) -> Callable[..., Any]:
        fns = [Map(fn).function() if is_async(fn) else fn for fn in self.fns]

        def map_tuple(sample: Any) -> Any:
            if not isinstance(sample, tuple) or len(sample) < len(self.fns):
                raise FieldError(f"The sample is not a tuple of at least {len(self.fns)} values. Put to_tuple first.")
            done = (value if fn is None else fn(value) for fn, value in zip(fns, sample, strict=False))
            return (*done, *sample[len(self.fns) :])

        return map_tuple


class Shuffle(Op, id="Shuffle"):
    buffer: int | None
    seed: int

    kind = OpKind.STREAM
    label = "shuffle({buffer}, seed={seed})"

    def function(self) -> Callable[..., Any]:
        def shuffle(samples: Iterable[Any], salt: object) -> Iterator[Any]:
            rng = random.Random(seed_of(self.seed, salt))
            held: list[Any] = []
            for sample in samples:
                held.append(sample)
                if self.buffer and len(held) >= self.buffer:
                    at = rng.randrange(len(held))
                    held[at], held[-1] = held[-1], held[at]
                    yield held.pop()
            rng.shuffle(held)
            yield from held

        return shuffle


def is_model(op: Op) -> TypeGuard[MapBatches]:
    return isinstance(op, MapBatches) and op.is_model


def gpus_of(ops: Iterable[Op]) -> int:
    return whole_gpus([op.gpus for op in ops if isinstance(op, MapBatches)])


def whole_gpus(shares: Iterable[float]) -> int:
    """How many GPUs hold one copy of each model. A fraction lies on one GPU."""
    free: list[float] = []
    for share in sorted(filter(None, shares), reverse=True):
        if (at := next((at for at, room in enumerate(free) if room >= share - 1e-9), None)) is None:
            free += [max(1 - share, 0)] * math.ceil(share)
        else:
            free[at] -= share
    return len(free)


def _columns_of(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in sample[COLUMNS].keys() & sample.keys():
        field, column = sample[name], sample[COLUMNS][name]
        is_equal = (
            field.tolist() if hasattr(field, "tolist") else list(field) if type(field) is tuple else field
        ) == column
        if not (is_equal or (isinstance(field, bytes) and field == codecs.comparable(name, column))):
            raise FieldError(
                f'"{name}" is both a field ({field!r:.30}) and a column ({column!r:.30}). Give the column another name.'
            )
    return sample[COLUMNS]


def _as_dict(sample: Any) -> Mapping[str, Any]:
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise FieldError(
            f"The sample is a {type(sample).__name__}, not a dict. Have the function before this op return a dict, or put "
            "this op before to_tuple."
        )
    return sample


def batch_size_of(ops: Sequence[Op]) -> int | None:
    return max((op.batch_size for op in ops if isinstance(op, MapBatches)), default=None)
