"""Runs the first half of an exchange: each input is sorted into a spill, and the spills are cut into new parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmr.cluster.runners import TaskCall
from shardmr.common.errors import JobError, UsageError, printable
from shardmr.common.threads import map_io
from shardmr.monitor.empty_results import warn_if_nothing_matched
from shardmr.ops.base import Op
from shardmr.ops.exchange_ops import ExchangeOp, InOrder, Join, Reshard, Restore, matched_none
from shardmr.ops.fingerprint import digest, fingerprint
from shardmr.ops.near.op import DistinctNear
from shardmr.ops.per_sample import gpus_of
from shardmr.ops.task_ends import Rank
from shardmr.processes.pickling import Pickled
from shardmr.run.exchange import aligned_join, in_order, spills
from shardmr.run.exchange.boundaries import by_count, by_size, quantiles
from shardmr.run.exchange.leaf_evidence import LeafEvidence
from shardmr.run.exchange.offset_table import OffsetTable
from shardmr.run.exchange.spills import Bucket, Mapper, SpillSummary
from shardmr.run.tasks.failed_samples import ADVICE, RETRY_ADVICE, failure_limit_reason
from shardmr.run.tasks.stage_config import StageConfig
from shardmr.run.tasks.stage_runner import StageRunner
from shardmr.sources.base import Chosen, Part, Source
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.numbered_keys import check_same_rows
from shardmr.storage.commits import Code, Ledger, short_hash
from shardmr.storage.job_files import io_threads
from shardmr.storage.location import Location

if TYPE_CHECKING:
    from shardmr.run.exchange.near_duplicates import Found, Side

_MAPPERS = 256  # the cost is mappers times reducers, so past this many a mapper takes several parts
_MAPPER_BYTES = 10**9
_PROBES_IN_ALL = 2_000_000
_LEAST_SEARCHES = 8


@dataclass(frozen=True)
class Node:
    """A source with its inputs listed and hashed, which takes no work on samples."""

    source: Source
    leaves: Sequence[Part]
    inputs: tuple[Node, ...]
    code: Code
    version: str | None
    """Stands for all the data and code that go into it. None if a stream does."""

    @property
    def gpus(self) -> int:
        return max([0, *(gpus_of(branch.ops) for branch in self.source.branches), *(node.gpus for node in self.inputs)])

    @classmethod
    def of(cls, source: Source, parts_of: Callable[[Source], Sequence[Part]], version: object, home: Location) -> Node:
        if not isinstance(source, Exchanged):
            parts = parts_of(source)
            return cls(source, parts, (), (), _version_of(parts, home))
        inputs = tuple(cls.of(branch.source, parts_of, version, home) for branch in source.branches)
        if source.matches_by_key():
            check_same_rows(inputs[0].leaves, inputs[1].leaves, "join")
        code: Code = ()
        for node, branch in zip(inputs, source.branches, strict=True):
            code += (*node.code, *fingerprint(branch.ops, version))
        order = source.order
        # The user's version stands for functions. The exchange's plain arguments always count.
        given = [value for name, value in vars(order).items() if value or name not in order.hashed_if_set]
        plain = [value for value in (*given, source.rekey) if version is None or not callable(value)]
        code += ((str(order), digest((order.stable_id, plain, source.ordered))),)
        versions = [node.version for node in inputs]
        whole = None if None in versions else short_hash(versions, [hashed for _, hashed in code])
        return cls(source, [leaf for node in inputs for leaf in node.leaves], inputs, code, whole)


def _version_of(parts: Sequence[Part], home: Location) -> str | None:
    origins = [part.origin(home) for part in parts]
    return short_hash(origins) if all(origin.version for origin in origins) else None


@dataclass(frozen=True)
class Ready:
    """Parts that can be read, and the account of how they came about."""

    parts: Sequence[Part]
    ledger: Ledger


class Exchange:
    """`home` is the job's output folder, where failed samples are filed. Without one, any failure is an error."""

    def __init__(self, stages: StageRunner, home: Location | None = None, evidence: LeafEvidence | None = None) -> None:
        self._stages, self._home, self._evidence = stages, home, evidence or LeafEvidence((), stages.options)
        self._spilled = 0
        self.failed = 0

    def prepare(self, node: Node) -> Ready:
        source = node.source
        if not isinstance(source, Exchanged):
            return Ready(node.leaves, Ledger())
        self._stages.start(node.leaves)
        sides = [self.prepare(inner) for inner in node.inputs]
        if isinstance(source.order, Join) and (
            zipped := aligned_join.join(source, [side.parts for side in sides], self._stages, node.version)
        ):
            return Ready(zipped, sides[0].ledger)
        inputs = [(side.parts, branch.ops) for side, branch in zip(sides, source.branches, strict=True)]
        if isinstance(source.order, InOrder):
            counted = [
                in_order.Side(
                    str(branch),
                    side.parts,
                    side.ledger,
                    partial(self._counted, source.order, branch.ops, node),
                    bool(branch.ops),
                )
                for side, branch in zip(sides, source.branches, strict=True)
            ]
            return Ready(*in_order.parts_in_order(source.order, counted, node.version))
        if isinstance(source.order, DistinctNear):
            from shardmr.run.exchange.near_duplicates import kept_parts

            found = self.find_near(source.order, inputs[::-1])
            return Ready(kept_parts(source.order, sides[0].parts, found, node.version, source.rekey), sides[0].ledger)
        count = len(sides[0].parts)
        buckets, ledgers = self._exchange(source.order, inputs, node, count)
        ledger = sides[0].ledger.then(ledgers[0])
        # Of a join's other side only the failures count, so that the budget sees them.
        others = [*ledgers[1:], *(side.ledger for side in sides[1:])]
        ledger = Ledger.total([ledger, *(other.failures_alone() for other in others)])
        if source.order.groups and source.ordered:
            placed = [replace(bucket, keeps_places=True) for bucket in buckets]
            buckets, (merged,) = self._exchange(Restore(), [(placed, ())], node, count)
            warn_if_nothing_matched(merged.unmatched, ledger.written)
            ledger = ledger.then(merged)
        for bucket in buckets:
            bucket.rekey, bucket.label = source.rekey, str(source.order)
        return Ready(buckets, ledger)

    def _counted(
        self, order: InOrder, ops: Sequence[Op], node: Node, parts: Sequence[Part], enough: int | None
    ) -> tuple[in_order.Counted, Ledger]:
        """As `in_order.RunMappers`."""
        found, counted = self._map(order, 0, parts, ops, node, enough=enough), in_order.Counted()
        for spill in found:
            ends, ranks = spills.table_of(spill)
            start = 0
            for number, count in Counter(place >> spills.PLACE_BITS for _, place in ranks).items():
                low, high = ends[start], ends[start := start + count]
                results = Bucket(order, number, [(spill, low, high)], None, high - low)
                results.drawn_as = parts[number].draw_name
                counted.append((results, count))
        return counted, Ledger.total(summary.ledger for summary in found.values())

    def find_near(self, order: DistinctNear, sides: Sequence[Side]) -> Iterator[Found]:
        from shardmr.run.exchange.near_duplicates import find

        def regroup(by_bucket: ExchangeOp, parts: list[Part]) -> Sequence[Part]:
            node = Node(Chosen("signatures", parts), parts, (), (), None)
            return self._exchange(by_bucket, [(parts, ())], node, max(len(parts), _LEAST_SEARCHES))[0]

        return find(self._stages, order, sides, regroup)

    def _exchange(
        self, order: ExchangeOp, inputs: Sequence[tuple[Sequence[Part], Sequence[Op]]], node: Node, count: int
    ) -> tuple[list[Bucket], list[Ledger]]:
        before = self._spilled, self.failed
        sides = [self._map(order, side, parts, ops, node) for side, (parts, ops) in enumerate(inputs)]
        if len({summary.has_numbers for summary in sides[0].values() if summary.probes}) > 1:
            for spill in (spill for spill, summary in sides[0].items() if summary.has_numbers):
                spill.remove()
            self._spilled, self.failed = before
            sides = [self._map(order, 0, *inputs[0], node, keeps_text=True)]
        if isinstance(order, Join) and order.how == "inner":
            _check_any_match(order, sides)
        found = {spill: summary for side in sides for spill, summary in side.items()}
        files = list(found)
        rows = (
            self._cut_in_order(order, files, count)
            if isinstance(order, Reshard)
            else self._cut_by_rank(order, found, count)
        )
        table = OffsetTable(files, rows)
        buckets = [Bucket(order, n, table.ranges, node.version, size) for n, size in enumerate(table.sizes.tolist())]
        return buckets, [Ledger.total(summary.ledger for summary in side.values()) for side in sides]

    def _map(
        self,
        order: ExchangeOp,
        side: int,
        parts: Sequence[Part],
        ops: Sequence[Op],
        node: Node,
        keeps_text: bool = False,
        enough: int | None = None,
    ) -> dict[Location, SpillSummary]:
        stages, options = self._stages, self._stages.options
        self._spilled += 1
        stage, folder = self._spilled, stages.scratch.folder
        groups = _grouped(parts)
        code = [enough, *(hashed for _, hashed in node.code)]
        files = [
            folder
            / f"{stage}-{short_hash(first, _version_of(group, folder) or stages.scratch.nonce, code, len(parts))}.spill"
            for first, group in groups
        ]
        present = folder.entries()
        found = map_io(
            lambda file: spills.summary_of(file) if file.name in present else None, files, io_threads(folder)
        )
        for at, summary in enumerate(found):
            is_retried = summary and summary.ledger.failed and options.retry_failed
            if summary and (is_retried or not self._evidence.holds(groups[at][1], summary.evidence)):
                files[at].remove()
                found[at] = None
        done = [summary for summary in found if summary]
        to_run = [at for at, summary in enumerate(found) if summary is None]
        before = self.failed
        ledger = Ledger.total(summary.ledger for summary in done)
        self._count(done, ledger, before, len(groups))
        probes = min(max(_PROBES_IN_ALL // len(parts), 16), 256)

        def call(at: int) -> TaskCall:
            first, group = groups[at]
            filed = self._home / f"stage{stage}-{group[0].name}" if self._home else None
            allowance = options.failure_cap - self.failed
            return TaskCall(
                group[0].name,
                Mapper(Pickled(group), first, files[at], probes * len(group), allowance, filed, keeps_text, enough),
            )

        config = StageConfig.of(ops, Rank(order, side), replace(options, ordered=True), len(parts))
        weights = [sum(part.weight for part in groups[at][1]) for at in to_run]
        title = f"{order}{', the other side' * side}"
        calls = map(call, to_run)
        names, view = [group[0].name for _, group in groups], stages.work.view
        reused = [(name, summary) for name, summary in zip(names, found, strict=True) if summary]
        for name, own in reused:
            self._show_failures(name, own)
        results = stages.run(
            spills.run_mapper, config, calls, weights, title, lambda result: result.ledger.read,
            [names[at] for at in to_run], [(name, bool(own.ledger.failed)) for name, own in reused],
        )  # fmt: skip
        for number, summary in results:
            found[to_run[number]] = summary
            if summary.ledger.failed:
                view.stages[-1].mark_failures(number)
                self._show_failures(names[to_run[number]], summary)
            done.append(summary)
            self._count(done, ledger := Ledger.total([ledger, summary.ledger]), before, len(groups))
        for (_, group), summary in zip(groups, found, strict=True):
            assert summary
            self._evidence.note(group, summary.evidence)
        return {file: summary for file, summary in zip(files, found, strict=True) if summary}

    def _show_failures(self, name: str, summary: SpillSummary) -> None:
        view = self._stages.work.view
        view.note_failures(name, summary.failures)
        view.ledger, view.failed_earlier = (
            Ledger.total([view.ledger, summary.ledger.failures_alone()]),
            len(view.failures),
        )

    def _count(self, done: list[SpillSummary], ledger: Ledger, before: int, total: int) -> None:
        self.failed = before + ledger.failed
        if why := failure_limit_reason(
            self._stages.options, ledger._replace(failed=self.failed), len(done), len(done) / total
        ):
            shown = [
                printable(f'{op} failed on "{key}": {error}') for summary in done for key, op, error in summary.failures
            ]
            raise JobError("\n  ".join([why, *shown[:5]]) + f"\n{ADVICE} {RETRY_ADVICE}")

    def _cut_by_rank(
        self, order: ExchangeOp, found: dict[Location, SpillSummary], count: int
    ) -> Iterator[tuple[int, Any]]:
        """Each spill's number, with its offset of each boundary between parts."""
        probes = spills.in_order(
            (probe for summary in found.values() for probe in summary.probes), lambda probe: probe[0], order
        )
        order.review(rank for (rank, _), _ in probes)
        boundaries = quantiles(probes, count)
        if order.groups:  # this sorts before every sample of its group
            firsts = dict.fromkeys(rank[0] for rank, _ in boundaries if rank[0] != probes[0][0][0][0])
            boundaries = [((identity,),) for identity in firsts]
        pickled = Pickled(boundaries)
        calls = [TaskCall("cuts", spill) for spill in found]
        return self._stages.run(spills.find_cuts, pickled, calls, [1] * len(calls), None)

    def _cut_in_order(self, order: Reshard, files: list[Location], count: int) -> Iterator[tuple[int, Any]]:
        def load(spill: Location) -> tuple[Any, Any]:
            ends, ranks = spills.table_of(spill)
            return np.array(ends), np.array([size for size, _ in ranks], np.int64)

        tables = map_io(load, files, min(io_threads(files[0]), 4))
        sizes = np.concatenate([sizes for _, sizes in tables])
        most = order.samples or -(-len(sizes) // count) or 1
        edges = np.array(by_size(sizes, order.size, order.samples) if order.size else by_count(len(sizes), most))
        firsts = np.cumsum([0, *(len(sizes) for _, sizes in tables)])
        return enumerate(
            ends[np.clip(edges - first, 0, len(ends) - 1)] for (ends, _), first in zip(tables, firsts, strict=False)
        )


def _check_any_match(order: Join, sides: Sequence[dict[Location, SpillSummary]]) -> None:
    """The spills of both sides are read in turn, until some key is in both. Mostly the first two have one."""
    seen: list[list[Any]] = [[np.zeros(0, "V16")], [np.zeros(0, "V16")]]
    for step, pair in enumerate(zip_longest(*sides), 1):
        for known, spill in zip(seen, pair, strict=True):
            known += [np.array([rank[0] for rank, _ in spills.table_of(spill)[1]], "V16")] if spill else []
        is_due = step.bit_count() == 1 or step == max(map(len, sides))
        if is_due and len(np.intersect1d(np.concatenate(seen[0]), np.concatenate(seen[1]))):
            return
    if count := sum(map(len, seen[0])):
        raise UsageError(f"{order} {matched_none(count)}")


def _grouped(parts: Sequence[Part]) -> list[tuple[int, list[Part]]]:
    """Consecutive parts for each mapper, with the first one's number. This depends on the input alone."""
    most = -(-len(parts) // _MAPPERS)
    groups: list[tuple[int, list[Part]]] = []
    weight = 0
    for number, part in enumerate(parts):
        weight += part.weight
        if not groups or len(groups[-1][1]) == most or weight > _MAPPER_BYTES:
            groups.append((number, []))
            weight = part.weight
        groups[-1][1].append(part)
    return groups
