"""The planner as a table. The sources name files that are not there, since planning reads nothing."""

import pytest

import shardmr as smr
from shardmr.plan.planner import Needs
from shardmr.plan.stages import stages_before

A, B, ROWS = smr.read("/nowhere/a/"), smr.read("/nowhere/b/"), smr.from_table("/nowhere/rows.csv")
CROP = smr.image.RandomCrop(8)
SPILLS, SHARDS, COLUMN, KEPT = (
    "spills",
    "shards, for this run",
    "a column, for this run",
    "a column, for later runs too",
)

# What each stage before the last stores: for a job, and for a loader. Text is part of a refusal.
PLANS = {
    "per-sample ops": (A.decode().map(CROP).shuffle(4).prefetch(2), [], []),
    "a mix": (smr.mix([A, B]), [], []),
    "a mix with ops": (smr.mix([A.decode(), B]), [SPILLS], []),
    "a mix in a mix": (smr.mix([smr.mix([A, B]), A]), [SPILLS], []),
    "a filter after a mix": (smr.mix([A, B]).filter(bool), [], [COLUMN, COLUMN]),
    "take after a mix": (smr.mix([A, B]).take(5), [], [SHARDS]),
    "a filter": (A.filter(bool), [], [COLUMN]),
    "a named column": (A.with_columns(n=len), [KEPT], [KEPT]),
    "take after a map": (A.map(dict).take(5), [], []),
    "take after a filter": (A.filter(bool).take(5), [SPILLS], [COLUMN]),
    "take after a shuffle": (A.shuffle(9).take(5), [], [SHARDS]),
    "a generator": (smr.from_generator(list), [], [SHARDS]),
    "a pipe": (smr.read("pipe:false"), [], [SHARDS]),
    "a table": (ROWS.map(CROP), [], [SHARDS]),
    "a table in a mix": (smr.mix([ROWS, A]), [SPILLS], [SHARDS]),
    "an exchange": (A.shuffle_all(), [SPILLS], [SPILLS, SHARDS]),
    "a join by key": (A.join(B), [SPILLS] * 3, []),
    "flat_map": (A.flat_map(list).map(CROP), [], [SHARDS]),
    "where after flat_map": (A.flat_map(list).where(bool), [SHARDS], [SHARDS]),
    "kept draws": (A.map(CROP).cache(), [], [SHARDS]),
    "draws before flat_map": (A.map(CROP).flat_map(list), [], "keep the draws"),
    "draws before a filter": (A.map(CROP).filter(bool), [], "is random"),
    "repeat": (A.repeat(2), [], "counts the epochs"),
    "an endless repeat": (A.repeat(), "never ends", "counts the epochs"),
    "batch": (A.batch(2), "Add unbatch", "makes the batches itself"),
}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("needs", [Needs("write", "shards"), Needs("loader", "any order")], ids=["job", "loader"])
def test_the_stages_of_a_pipeline(name, needs):
    dataset, expected = PLANS[name][0], PLANS[name][1 if needs.terminal == "write" else 2]
    if isinstance(expected, str):
        with pytest.raises(smr.ShardmrError, match=expected) as refusal:
            dataset._plan(needs)
        assert f"{needs.terminal}: refused. {refusal.value}" in dataset.explain()
        return
    stages = list(stages_before(dataset._plan(needs).pipeline.source))
    assert [stage.stores for stage in stages] == expected
    assert all(f"It stores {stage.stores}, since {stage.why}." in dataset.explain() for stage in stages)
