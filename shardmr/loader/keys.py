"""The keys of some of a loader's samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardmr.formats.tar.single_sample import SampleParser
from shardmr.loader.batch_builder import BatchBuilder, read_samples
from shardmr.loader.order.places import FetchGroup, Places
from shardmr.loader.order.shard_set import ShardSet
from shardmr.loader.range_reader import RangeReader
from shardmr.ops.storing import LoadFromCache


def keys_of(shards: ShardSet, builder: BatchBuilder, batches: Sequence[Places]) -> list[str]:
    """A sample that is no dict stands for itself."""
    places = np.concatenate(batches)
    group = FetchGroup(0, [places], frozenset(places[:, 0].tolist()))
    (request,) = RangeReader().fetch(group, shards.parts, (0, 0), lambda: None)
    keys = []
    for sample, branch in zip(read_samples(request, SampleParser()), request.branches().tolist(), strict=True):
        first = next(iter(builder.branches[branch]), None)
        sample = first.function()(sample) if isinstance(first, LoadFromCache) else sample
        keys.append(str(sample.get("__key__") if isinstance(sample, Mapping) else sample))
    return keys
