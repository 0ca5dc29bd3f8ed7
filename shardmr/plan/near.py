"""Chooses how `distinct_near` runs: as a step of a subset, or as an exchange that reads its input twice."""

from contextlib import suppress

from shardmr.common.errors import UsageError
from shardmr.formats import codecs
from shardmr.ops.base import Op, OpKind
from shardmr.ops.exchange_ops import Rekey, Staged
from shardmr.ops.near.op import DistinctNear
from shardmr.plan import subsets
from shardmr.run.views.subset import Subset
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged
from shardmr.sources.shards import Shards


def distinct_near(pipeline: Pipeline, order: DistinctNear, against: Pipeline | None, rekey: Rekey) -> Pipeline:
    source, ops = pipeline
    names = [name for name in (order.key, order.keep) if isinstance(name, str)]
    is_field = [
        codecs.kind_of(name) or (name is order.keep and codecs.kind_of(name.partition(".")[0])) for name in names
    ]
    may_be_column = not all(is_field) and isinstance(source, Shards)
    has_columns = isinstance(source, Subset) and source.steps
    are_direct = all(subsets.is_direct(side) for side in (pipeline, against) if side)
    if not rekey and (has_columns or may_be_column) and source.can_reread() and are_direct:
        with suppress(UsageError):  # a column cannot follow a download or a random op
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
