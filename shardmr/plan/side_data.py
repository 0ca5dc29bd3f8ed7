"""Plans a `join` as a lookup for each sample, where that saves copying the samples."""

from dataclasses import replace

from shardmr.ops.exchange_ops import Join
from shardmr.ops.side_data import AddPartner, HasPartner
from shardmr.run.loops.whole_stream import Streamed
from shardmr.sources.base import Pipeline
from shardmr.sources.exchanged import Exchanged


def looked_up(pipeline: Pipeline, is_any: bool = False) -> Pipeline:
    """Each join with `replace=True`, or with `is_any` every one, that the pipeline starts from."""
    source, ops = pipeline
    if source.is_mix and is_any:
        return Pipeline(replace(source, branches=tuple(looked_up(own, True) for own in source.branches)), ops)  # type: ignore[type-var]
    if not (isinstance(source, Exchanged) and isinstance(order := source.order, Join)):
        return pipeline
    if source.rekey or not (order.replace or is_any):
        return pipeline
    from shardmr.run.side_data import SideData

    left = source.branches[0]
    if isinstance(left.source, Streamed):
        left = Pipeline(left.source.pipeline.source, (*left.source.pipeline.ops, *left.ops))
    inner, made = looked_up(left, is_any)
    partners = SideData(source)
    own = [HasPartner(order, partners)] * (order.how != "left") + [AddPartner(order, partners)] * (order.how != "anti")
    return Pipeline(inner, (*made, *own, *ops))


def prepared(pipeline: Pipeline) -> Pipeline:
    """Index the other sides now, so that their errors come first and workers find the files."""
    for branch in pipeline.source.branches if pipeline.source.is_mix else ():
        prepared(branch)
    for op in pipeline.ops:
        if isinstance(op, HasPartner | AddPartner):
            len(op.partners)
    return pipeline
