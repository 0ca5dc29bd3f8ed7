"""A stream's position, and how it is saved and held against another stream. docs/formats.md describes the state."""

import base64
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.common.seeds import seed_of
from shardmr.loader.stream.reading import LOOSE, BlockName
from shardmr.loader.stream.rows import Record
from shardmr.loader.stream.sources import Measure, StreamSource
from shardmr.ops.base import OpKind
from shardmr.ops.outline import differ, outline
from shardmr.plan.for_stream import Branch
from shardmr.run.loops.mix import Name
from shardmr.storage.commits import short_hash

FORMAT = 1
_MOST_BYTES = 2**28
_UNEVEN = (OpKind.FILTER, OpKind.FLAT, OpKind.BATCH)
_LOOSELY = "pass strict=False, and each source goes on where it was"


@dataclass
class SourceState:
    name: Name
    shards: int
    names: str
    content: str
    """These are hashes of its shards' names, of what is known of their content, and of where they are."""
    home: str
    measure: Measure
    phases: int
    seed: int
    ops: str
    weights: str
    """Empty if the stream does not draw from it."""
    is_packed: bool
    seen: int = 0
    """Unless it is packed, its samples before the position."""
    records: list[Any] = field(default_factory=list)
    """A `Record` for each lane."""
    dealt_as: str = ""
    """After a removal, the `content` before it. Dealing by the new counts would move every lane."""


@dataclass
class Position:
    """All that is known of a stream at one step."""

    seed: int
    lanes: int
    buffer: int
    step: int
    samples: int
    sources: list[SourceState]
    rows: dict[str, list[Any]]
    """For each branch that packs, and each lane: the rows made, and the other two numbers of the branch's mark."""
    marked_at: list[int | None]
    """For each lane, the samples at which its records hold. It is that of the position, unless the lane's rank did not say
    in time. The lane then catches up when it starts. None if it is not known at all."""

    def source(self, name: Name) -> SourceState:
        return next(own for own in self.sources if own.name == name)

    def marks(self, branches: Sequence[Branch], lane: int) -> list[Any]:
        """A lane's, for each branch."""
        found = []
        for branch in branches:
            if branch.pack:
                made, given, seen = self.rows[str(branch.name)][lane]
                found.append(((made, [self.source(own.name).records[lane] for own in branch.members]), given, seen))
            else:
                found.append(self.source(branch.name).records[lane][0])
        return found

    def moved(self, branches: Sequence[Branch], lanes: Mapping[int, tuple[int, Sequence[Any]]]) -> "Position":
        """With the marks of some lanes, each with the samples at which it holds."""
        sources = {own.name: replace(own, records=list(own.records)) for own in self.sources}
        rows, marked_at = {name: list(own) for name, own in self.rows.items()}, list(self.marked_at)
        for lane, (marked_at[lane], marks) in lanes.items():
            for branch, mark in zip(branches, marks, strict=True):
                if branch.pack:
                    rows[str(branch.name)][lane] = mark[0][0], *mark[1:]
                for own, record in zip(
                    branch.members or [branch], mark[0][1] if branch.pack else [Record(mark, mark[2])], strict=True
                ):
                    sources[own.name].records[lane] = record
        return replace(self, sources=list(sources.values()), rows=rows, marked_at=marked_at)

    def save(self) -> dict[str, Any]:
        """It always has the same keys, since `torch.distributed.checkpoint` loads only those that a new stream has."""
        data = json.dumps(
            [self.buffer, list(map(vars, self.sources)), self.rows, self.marked_at], separators=(",", ":")
        )
        packed = base64.b64encode(zlib.compress(data.encode())).decode()
        return {
            "format": FORMAT,
            "seed": self.seed,
            "lanes": self.lanes,
            "step": self.step,
            "samples": self.samples,
            "stream": packed,
        }

    @classmethod
    def load(cls, state: Any) -> "Position":
        if (
            isinstance(state, Mapping)
            and "stream" in state
            and isinstance(state.get("format"), int)
            and state["format"] > FORMAT
        ):
            raise UsageError(f"This stream state has format {state['format']}, from a newer shardmr. Upgrade shardmr.")
        try:
            buffer, sources, rows, marked_at = json.loads(
                zlib.decompressobj().decompress(base64.b64decode(state["stream"]), _MOST_BYTES)
            )
            numbers = [int(state[name]) for name in ("seed", "lanes", "step", "samples")]
            if len(marked_at) != numbers[1] or any(own and own > numbers[3] for own in marked_at):
                raise ValueError
            return cls(
                numbers[0],
                numbers[1],
                buffer,
                numbers[2],
                numbers[3],
                [SourceState(**own) for own in sources],
                rows,
                marked_at,
            )
        except (KeyError, TypeError, ValueError, IndexError, zlib.error):
            raise UsageError(
                "This is not a stream's state. Pass what stream.state_dict() returned, or a list of those."
            ) from None


def at_start(
    branches: Sequence[Branch], sources: Mapping[Name, StreamSource], seed: int, lanes: int, buffer: int
) -> Position:
    states = [_new(outer, branch, sources[branch.name], seed, lanes) for outer, branch in _leaves(branches)]
    rows = {str(branch.name): [(0, 0, 0)] * lanes for branch in branches if branch.pack}
    return Position(seed, lanes, buffer, 0, 0, states, rows, [0] * lanes)


def merged(states: Any) -> Position:
    """One state, or those of all the ranks."""
    first, *others = map(Position.load, states if isinstance(states, list | tuple) and states else [states])
    for other in others:
        if (
            len(
                {
                    (own.seed, own.lanes, own.samples, str([(each.name, each.names) for each in own.sources]))
                    for own in (first, other)
                }
            )
            > 1
        ):
            raise UsageError(
                f"These states are of different streams or steps: one is at step {first.step:,}, and another at {other.step:,}. "
                "Pass those that the ranks saved at one step."
            )
        for lane, at in enumerate(other.marked_at):
            if at is not None and at > (-1 if first.marked_at[lane] is None else first.marked_at[lane] or 0):
                first.marked_at[lane] = at
                for mine, theirs in zip(first.sources, other.sources, strict=True):
                    mine.records[lane] = theirs.records[lane]
                for name, rows in first.rows.items():
                    rows[lane] = other.rows[name][lane]
    return first


def fitted(saved: Position, branches: Sequence[Branch], sources: Mapping[Name, StreamSource], strict: bool) -> Position:
    """The position for these branches. With `strict`, any difference is an error."""
    leaves, left, states = _leaves(branches), list(saved.sources), dict[Name, SourceState]()
    names, was = [branch.name for _, branch in leaves], [own.name for own in left if own.weights]
    if strict and Counter(names) != Counter(was):
        raise UsageError(
            f"This state was saved with the sources {was}, and this stream has {names}. Use those, or {_LOOSELY}."
        )
    # Sources without names may have moved up, so their shards decide too.
    for needs in ("name content home", "content home", "name content", "content", "name"):
        for outer, branch in leaves:
            source, others = (
                sources[branch.name],
                () if branch.name in states or (strict and "name" not in needs) else left,
            )
            if own := next((own for own in others if _is_same(own, branch.name, source, needs)), None):
                states[branch.name] = _going_on(
                    own, _new(outer, branch, source, saved.seed, saved.lanes, own), source, strict
                )
                left.remove(own)
    for outer, branch in leaves:
        if branch.name not in states:
            states[branch.name] = _new(outer, branch, sources[branch.name], saved.seed, saved.lanes)
            same_name = (
                own
                for own in left
                if own.name == branch.name and (strict or isinstance(own.name, str) or not states.keys() - {own.name})
            )
            _check_replaced(next(same_name, None), states[branch.name], strict)
    idle = [
        replace(own, name=f"{own.name} until step {saved.step}" if own.name in states else own.name, weights="")
        for own in left
    ]
    start = [(max(saved.samples - lane + saved.lanes - 1, 0) // saved.lanes, 0, 0) for lane in range(saved.lanes)]
    rows = {str(branch.name): saved.rows.get(str(branch.name), start) for branch in branches if branch.pack}
    position = replace(saved, sources=[*(states[name] for name in names), *idle], rows=rows)
    if [asdict(replace(own, records=[])) for own in position.sources] != [
        asdict(replace(own, records=[])) for own in saved.sources
    ]:
        position.marked_at = [
            at if strict or at is None else saved.samples for at in saved.marked_at
        ]  # it cannot catch up
    return position


def _leaves(branches: Sequence[Branch]) -> list[tuple[Branch, Branch]]:
    """Each source's branch, after the one that packs it, or after itself."""
    return [(branch, own) for branch in branches for own in branch.members or [branch]]


def _new(
    outer: Branch, branch: Branch, source: StreamSource, seed: int, lanes: int, like: SourceState | None = None
) -> SourceState:
    measure = like.measure if like and source.measured(like.measure) else source.measure()
    _, content = source.measured(measure) or ((), "")
    levels = (branch,) if outer is branch else (branch, outer)
    ops = outline([op for own in levels for op in (own.pack, *own.ops) if op])
    weights = short_hash(repr([(own.shares, own.seeds) for own in levels]))[:8]
    is_uneven = outer is not branch or any(op.kind in _UNEVEN and not op.is_per_sample for op in branch.ops)
    own_seed = like.seed if like else seed_of(seed, branch.seeds, branch.name) % 2**48
    return SourceState(
        branch.name,
        len(source.parts),
        source.names_hash,
        content,
        source.home_hash,
        measure,
        like.phases if like else source.phases(measure, is_uneven),
        own_seed,
        ops,
        weights,
        outer is not branch,
        0,
        [Record()] * lanes,
    )


def _is_same(saved: SourceState, name: Name, source: StreamSource, needs: str) -> bool:
    are_named = not any(re.match(r"[\d/]+( until|$)", str(own)) for own in (saved.name, name))
    return (
        saved.names == source.names_hash
        and (str(saved.name).partition(" until step ")[0] == str(name) or not ("name" in needs or are_named))
        and ("home" not in needs or saved.home == source.home_hash)
        and ("content" not in needs or _has_content(saved, source))
    )


def _has_content(saved: SourceState, source: StreamSource) -> bool:
    measured = source.measured(saved.measure)
    return measured is not None and (measured[1] == saved.content or not (measured[1] and saved.content))


def _going_on(saved: SourceState, new: SourceState, source: StreamSource, strict: bool) -> SourceState:
    where = f" for the source {new.name!r}" * (new.name != 0)
    has_content, has_other_ops = _has_content(saved, source), differ(saved.ops, new.ops)
    for differs, what in (
        (not has_content, f"on other data{where}: a shard of {source.label} has changed since. Restore it"),
        (has_other_ops, f"with other ops{where}. Use the same"),
        (saved.weights != new.weights, "with other weights, or another seed for the mix. Use the same"),
    ):
        if differs and strict:
            raise UsageError(f"This state was saved {what}, or {_LOOSELY}.")

    def kept(record: Record) -> Record:
        read, given, seen = record.mark
        if read and not strict:  # a block that has changed is then no error
            read = BlockName(*read[0])._replace(check=f"{LOOSE}{read[0][5].lstrip(LOOSE)}"), read[1]
        mark = read, 0 if has_other_ops else given, seen
        return record._replace(mark=mark) if saved.is_packed == new.is_packed else Record(mark, mark[2])

    dealt_as = saved.dealt_as or saved.content * (not has_content and saved.measure == "counts")
    return replace(new, seen=saved.seen, records=[kept(Record(*own)) for own in saved.records], dealt_as=dealt_as)


def _check_replaced(saved: SourceState | None, new: SourceState, strict: bool) -> None:
    if saved is None:
        return
    where = f" for the source {new.name!r}" * (new.name != 0)
    what = f"This state was saved on other data{where}: {saved.shards:,} shards that differ from these {new.shards:,}."
    if strict:
        raise UsageError(f"{what} Read the same shards, or pass strict=False to start these from their beginning.")
    logging.getLogger("shardmr").warning("%s They start from their beginning.", what)
