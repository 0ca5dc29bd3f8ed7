"""Chooses how `distinct_near` runs: as a step of a subset, or as an exchange that reads its input twice."""

from contextlib import suppress

from shardmr.columns.subset import Subset
from shardmr.curation.near import DistinctNear
from shardmr.errors import UsageError
from shardmr.formats import codecs
from shardmr.ops.base import Op, OpKind
from shardmr.ops.exchange_ops import Rekey, Staged
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.shards import Shards
from shardmr.streaming import subsets


def distinct_near(pipeline: Pipeline, order: DistinctNear, against: Pipeline | None, rekey: Rekey) -> Pipeline:
    source, ops = pipeline
    may_be_column = isinstance(order.key, str) and not codecs.kind_of(order.key) and isinstance(source, Shards)
    has_columns = isinstance(source, Subset) and source.steps
    if not rekey and (has_columns or may_be_column) and source.can_reread():
        with suppress(UsageError):  # the ops do not leave the stored samples one to one
            return Pipeline(*subsets.with_near(pipeline, order, against))
    if not (all(map(_is_repeatable, ops)) and (source.can_reread() or isinstance(source, Exchanged))):
        pipeline, ops = _staged(pipeline), ()
    if against and not all(map(_is_repeatable, against.ops)):
        against = _staged(against)
    return Pipeline(Exchanged((pipeline, *([against] if against else [])), order, rekey), ops)


def _is_repeatable(op: Op) -> bool:
    """Whether it may as well run a second time, on the samples that are kept."""
    return op.kind is OpKind.FILTER or (op.kind is OpKind.MAP and not (op.runs_user_code or op.downloads))


def _staged(pipeline: Pipeline) -> Pipeline:
    return Pipeline(Exchanged((pipeline,), Staged(None, None)), ())
