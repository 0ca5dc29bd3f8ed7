"""The ops that a task can do to one shard: map, filter, decode, select and the like."""

import functools
import inspect
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar

from shardmr.errors import FieldError, UsageError
from shardmr.formats import codecs
from shardmr.formats.names import is_meta
from shardmr.ops.base import Op, OpKind, Parallel, describe
from shardmr.seeds import seed_of

_BUILDING = threading.RLock()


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
        if not self.is_factory:
            return self.fn
        with _BUILDING:
            if not self._built:
                self._built.append(self.fn(**self.init_kwargs or {}))
        return self._built[0]


class Map(FunctionOp, id="Map"):
    name = "map"


class Filter(FunctionOp, id="Filter"):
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
    runs_user_code = False


class MapRandomImage(MapImage, id="MapRandomImage"):
    kind = OpKind.SEEDED

    def function(self) -> Callable[..., Any]:
        return lambda sample, seed: self.fn._seeded(sample, seed_of(seed, self.fn.seed))


class MapBatches(FunctionOp, id="MapBatches"):
    batch_size: int = 1
    format: str = "numpy"
    gpus: int = field(default=0, compare=False)

    name = "map_batches"
    kind = OpKind.BATCH

    def function(self) -> Callable[..., Any]:
        from shardmr.ops.collate import call_on_batch

        fn = self._callable()
        return lambda samples: call_on_batch(fn, samples, self.format)


class Decode(Op, id="Decode"):
    decoder: str
    only: tuple[str, ...] | None
    allow_pickle: bool

    def __str__(self) -> str:
        only = f", only={' '.join(self.only)!r}" if self.only is not None else ""
        return f"decode({self.decoder!r}{only})"

    def function(self) -> Callable[..., Any]:
        @functools.lru_cache(maxsize=1024)
        def wanted(name: str) -> bool:
            return not is_meta(name) and (self.only is None or name in self.only or codecs.extension(name) in self.only)

        def decode(sample: Any) -> Any:
            return {
                name: codecs.decode(name, value, self.decoder, self.allow_pickle)
                if isinstance(value, bytes) and wanted(name)
                else value
                for name, value in _as_dict(sample).items()
            }

        return decode


class Select(Op, id="Select"):
    fields: tuple[str, ...]

    def __str__(self) -> str:
        return f"select({' '.join(self.fields)!r})"

    def function(self) -> Callable[..., Any]:
        def select(sample: Any) -> Any:
            kept = [*filter(is_meta, _as_dict(sample)), *(codecs.find_field(sample, names) for names in self.fields)]
            return {name: sample[name] for name in kept}

        return select


class Rename(Op, id="Rename"):
    new_from_old: tuple[tuple[str, str], ...]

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

    def __str__(self) -> str:
        return f"to_tuple({' '.join(self.fields)!r})"

    def function(self) -> Callable[..., Any]:
        return lambda sample: tuple([sample[codecs.find_field(sample, names)] for names in self.fields])


class MapTuple(Op, id="MapTuple"):
    fns: tuple[Callable[[Any], Any] | None, ...]

    runs_user_code = True

    def __str__(self) -> str:
        return f"map_tuple({', '.join(describe(fn) if fn else 'None' for fn in self.fns)})"

    def function(self) -> Callable[..., Any]:
        def map_tuple(sample: Any) -> Any:
            if not isinstance(sample, tuple) or len(sample) < len(self.fns):
                raise FieldError(f"The sample is not a tuple of at least {len(self.fns)} values. Put to_tuple first.")
            done = (value if fn is None else fn(value) for fn, value in zip(self.fns, sample, strict=False))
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


def gpus_of(ops: Iterable[Op]) -> int:
    return max((op.gpus for op in ops if isinstance(op, MapBatches)), default=0)


def _as_dict(sample: Any) -> Mapping[str, Any]:
    if not isinstance(sample, Mapping):
        raise FieldError(f"The sample is a {type(sample).__name__}, not a dict. Put this op before to_tuple.")
    return sample


def batch_size_of(ops: Sequence[Op]) -> int | None:
    return max((op.batch_size for op in ops if isinstance(op, MapBatches)), default=None)
