"""The ops that work across shards. Each makes a new source, and is one exchange with its own order.

An exchange puts all samples in the order of their `rank`, and cuts that order into parts. `merge` then sees one part's
samples. Ties keep the input's order.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any, ClassVar

from shardmr.common.errors import FieldError, SampleError, TableError, printable, with_cause
from shardmr.common.seeds import seed_of
from shardmr.formats import codecs
from shardmr.formats.names import COLUMNS, SIDES, is_meta, raw
from shardmr.ops import keys
from shardmr.ops.base import Op, describe
from shardmr.ops.failures import Failure
from shardmr.ops.keys import Key
from shardmr.ops.loop_ops import Skip, Take
from shardmr.ops.sightings import KEY_ADVICE
from shardmr.ops.spool import Spool, thaw
from shardmr.ops.storing import loaded
from shardmr.storage.shard_reader import ReadContext

Entry = tuple[Any, int, bytes]
"""A sample's rank, its place in the input, and the frozen sample."""
Rekey = bool | Callable[[Any], str]

_GROUP_BYTES = 64 * 2**20
_HELD_RESULTS = 10_000  # of one group, so that a function that fails midway has given nothing


class ExchangeOp(Op, id="Order"):
    """What an exchange needs to know. This base keeps the input's order."""

    groups: ClassVar[bool] = False
    """Whether ranks are (identity, side), and a part must hold all of an identity or none."""
    sorts: ClassVar[bool] = True
    """False if ranks do not decide the order."""
    hashed_if_set: ClassVar[tuple[str, ...]] = ()
    """The fields that a release lacked. An exchange's others are hashed even at their defaults."""

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        """A sample's rank, and what to keep of it. This runs in the pool."""
        return 0, sample

    def placed(self, rank: Any, place: int) -> Any:
        return rank

    def as_numbers(self, ranks: list[Any]) -> list[Any] | None:
        """One mapper's ranks as numbers, if all of them are or spell one, and this is a sort that should take them so."""
        return None

    def review(self, ranks: Iterable[Any]) -> None:
        """Look at some of all the ranks, in the driver. It may raise."""

    def merge(self, entries: Iterable[Entry], context: ReadContext) -> Iterator[tuple[int, Any]]:
        """The resulting samples, each with the place of the input that it stands for."""
        return map(lambda entry: (entry[1], thaw(entry[2])), entries)  # noqa: C417 - a generator would hold the last one


class Reshard(ExchangeOp, id="Reshard"):
    samples: int | None
    size: int | None

    sorts = False

    def __str__(self) -> str:
        return f"reshard(samples={self.samples})" if self.size is None else f"reshard(size={self.size})"

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        """The rank is the sample's size in a tar. A reshard cuts by it, and does not sort."""
        from shardmr.formats.tar.writer import pack

        return len(pack(sample)[2]) if self.size else 0, sample


class Staged(Reshard, id="Staged"):
    """Moves samples to scratch as they are, into as many parts, so that they can be read twice."""

    def __str__(self) -> str:
        return "keeping the samples"


class InOrder(ExchangeOp, id="InOrder"):
    """The samples from `start` to `stop`: of one input, or with `weights` of a mix of several."""

    start: int = 0
    stop: int | None = None
    weights: tuple[float, ...] = ()
    seed: int = 0
    until_all: bool = False

    sorts = False

    @classmethod
    def of(cls, slices: Iterable[Take | Skip]) -> "InOrder":
        start, stop = 0, None
        for op in slices:
            end = start + op.count if stop is None else min(start + op.count, stop)
            start, stop = (start, end) if isinstance(op, Take) else (end, stop)
        return cls(start, stop)

    def __str__(self) -> str:
        take = None if self.stop is None else f"take({self.stop - self.start})"
        names = ["mix()" if self.weights else None, f"skip({self.start})" if self.start else None, take]
        return ".".join(filter(None, names)) or "skip(0)"


class ShuffleAll(ExchangeOp, id="ShuffleAll"):
    seed: int

    label = "shuffle_all(seed={seed})"

    def placed(self, rank: Any, place: int) -> Any:
        return seed_of(self.seed, place)


@functools.total_ordering
@dataclass(frozen=True, slots=True)
class _Descending:
    value: Any

    def __lt__(self, other: "_Descending") -> bool:
        return other.value < self.value


class Sort(ExchangeOp, id="Sort"):
    key: Key
    reverse: bool = False

    def __str__(self) -> str:
        return f"sort({keys.name_of(self.key)}{', reverse=True' * self.reverse})"

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        value = keys.sortable(keys.value_of(self.key, sample))
        return _Descending(value) if self.reverse else value, sample

    def as_numbers(self, ranks: list[Any]) -> list[Any] | None:
        if not keys.may_spell_numbers(self.key):
            return None
        numbers = []
        for rank in ranks:
            if (number := keys.spelled_number(rank.value if self.reverse else rank)) is None:
                return None
            numbers.append(_Descending(number) if self.reverse else number)
        return numbers

    def review(self, ranks: Iterable[Any]) -> None:
        if keys.may_spell_numbers(self.key):
            way_out = f'Give a function, such as lambda sample: float(sample[{self.key!r}].replace(",", ".")).'
            keys.check_no_commas((rank.value if self.reverse else rank for rank in ranks), str(self), way_out)


class Restore(ExchangeOp, id="Restore"):
    """Follows a grouping exchange, to bring its results back into the input's order."""

    label = "restoring the order"

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        return sample


def _groups(entries: Iterable[Entry]) -> Iterator[Iterator[Entry]]:
    return (group for _, group in groupby(entries, lambda entry: entry[0][0]))


class Distinct(ExchangeOp, id="Distinct"):
    key: Key

    groups = True

    def __str__(self) -> str:
        return f"distinct({keys.name_of(self.key)})"

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        return (keys.identity(keys.content_of(self.key, sample)), 0), sample

    def merge(self, entries: Iterable[Entry], context: ReadContext) -> Iterator[tuple[int, Any]]:
        for group in _groups(entries):
            _, place, blob = next(group)
            yield place, thaw(blob)
            context.filtered += sum(1 for _ in group)


class GroupBy(ExchangeOp, id="GroupBy"):
    key: Key
    fn: Callable[..., Any]

    groups = True

    def __str__(self) -> str:
        return f"group_by({keys.name_of(self.key)}, {describe(self.fn)})"

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        return (keys.identity(keys.value_of(self.key, sample)), 0), sample

    def merge(self, entries: Iterable[Entry], context: ReadContext) -> Iterator[tuple[int, Any]]:
        wants_key = _takes_two(self.fn)
        for group in _groups(entries):
            spool, size, first_place = Spool(_GROUP_BYTES), 0, -1
            for _, place, blob in group:
                spool.blobs.append(blob)
                size, first_place = size + len(blob), place if first_place < 0 else first_place
            first = spool[0]
            value = keys.value_of(self.key, first)
            samples = spool if size > _GROUP_BYTES else list(spool)
            made = 0
            try:
                result = self.fn(value, samples) if wants_key else self.fn(samples)
                several = isinstance(result, list | Iterator | Spool)
                results = iter(result if several else [] if result is None else [result])
                for sample in chain(list(islice(results, _HELD_RESULTS)), results):
                    if isinstance(sample, dict) and "__key__" not in sample and isinstance(first, Mapping):
                        sample = {"__key__": f"{first.get('__key__')}{f'_{made}' if several else ''}", **sample}
                    made += 1
                    yield first_place, sample
            except Exception as error:
                op = f"{self}, on the {len(spool):,} samples with the key {value!r:.200},"
                failure = Failure.of(0, first, op, error).error("Fix the function, and run again.")
                failure.__cause__ = error
                if made:
                    raise failure from error
                for sample in spool:  # a group fails as a whole
                    context.reject(sample, with_cause(failure, type(error).__name__))
                continue
            context.added += max(made - len(spool), 0)
            context.filtered += max(len(spool) - made, 0)


def _takes_two(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in, such as list
        pass
    return False


class Join(ExchangeOp, id="Join"):
    how: str
    key: Key
    other_key: Key
    replace: bool = False
    """Whether the other side's fields win. It may then have each key only once."""

    groups = True
    hashed_if_set = ("replace",)

    def __str__(self) -> str:
        return f"join(how={self.how!r}, key={keys.name_of(self.key)})"

    def key_of(self, sample: Any, side: int) -> Any:
        if type(sample) is not dict and not isinstance(sample, Mapping):
            raise FieldError(f"Only dicts can be joined, and this is a {type(sample).__name__}. Join before to_tuple.")
        key = self.other_key if side else self.key
        if type(key) is str and key == "__key__" and type(own := sample.get(key)) is str:
            return raw(own)
        if key == "key" and key not in sample:
            raise FieldError(
                'The sample has no field "key". A table\'s column of that name becomes its key, so join by "__key__", '
                "which is the default."
            )
        return keys.as_text(keys.value_of(key, sample))

    def rank(self, sample: Any, side: int) -> tuple[Any, Any]:
        rank = keys.identity(self.key_of(sample, side)), -side  # the other side comes first
        return rank, None if side and self.how == "anti" else sample

    def merge(self, entries: Iterable[Entry], context: ReadContext) -> Iterator[tuple[int, Any]]:
        for group in _groups(entries):
            others, is_used = Spool(_GROUP_BYTES), False
            for (_, side), place, blob in group:
                if side:
                    others.blobs.append(blob)
                    if self.replace and len(others) > 1:
                        where = others[1].get("__url__", "The other side")
                        raise self.twice_error(keys.value_of(self.other_key, others[1]), where)
                    continue
                sample, is_used = thaw(blob), True
                if self.how == "anti":
                    context.filtered += bool(others)
                else:
                    context.added += max(len(others) - 1, 0)
                    yield from ((place, self.joined(sample, other)) for other in others)
                if not others:
                    context.unmatched += 1
                    context.filtered += self.how == "inner"
                    yield from [] if self.how == "inner" else [(place, sample)]
            context.unmatched_other += 0 if is_used else len(others)

    def joined(self, sample: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
        new = {name: value for name, value in other.items() if not is_meta(name)}
        if self.replace and self.key == self.other_key and isinstance(self.key, str):
            new.pop(self.key, None)
        for name in () if self.replace else new.keys() & sample.keys():
            ours, theirs = (codecs.comparable(name, value) for value in (sample[name], new.pop(name)))
            if not (name == self.key == self.other_key) and keys.identity(ours) != keys.identity(theirs):
                raise SampleError(
                    f'{self}: both sides of sample "{sample.get("__key__")}" of {sample.get("__url__", "the input")} have '
                    f'a field "{name}", with different values. Pass replace=True to take the other side\'s, or use '
                    "rename or select on one side first."
                )
        return {**sample, **new}

    def twice_error(self, key: Any, where: str) -> TableError:
        return TableError(
            f'{where} has the key "{printable(str(key))}" more than once, so {self} cannot know which to take. Keep one of '
            "them, as distinct() does."
        )


def matched_none(samples: int) -> str:
    return f"matched none of its {samples:,} sample{'s' * (samples != 1)}. {KEY_ADVICE}"


class JoinSides(Op, id="JoinSides"):
    """Joins a sample of each of two aligned shards, after the ops of its side."""

    order: Join
    left: tuple[Op, ...]
    right: tuple[Op, ...]

    label = "join"

    def function(self) -> Callable[..., Any]:
        steps = [[op.function() for op in ops] for ops in (self.left, self.right)]

        def join(pair: Mapping[str, Any]) -> dict[str, Any]:
            if SIDES not in pair:
                return loaded(pair)
            sides = (
                functools.reduce(lambda value, fn: fn(value), own, side)
                for own, side in zip(steps, pair[SIDES], strict=True)
            )
            return self.order.joined(*sides) | ({COLUMNS: pair[COLUMNS]} if COLUMNS in pair else {})

        return join
